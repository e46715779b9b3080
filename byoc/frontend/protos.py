"""Small translations between ONNX's messages and our own terms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.defs import OpSchema

from core_ir.errors import ModelError, UnsupportedError
from core_ir.types import DType, TensorType

ONNX_DOMAIN = "ai.onnx"
"""What ONNX's own domain is called in the IR. Files may also call it ""."""
OLDEST_OPSET = 7
IR_VERSION = 10
"""The version of ONNX's format that the models made here have."""

ELEMENT_TYPES: Mapping[DType, int] = {
    dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType
}
_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code and code in TensorProto.DataType.values():
        raise UnsupportedError(f"the element type {element_name(code)} is not supported")
    raise ModelError(f"{code} is not an element type")


def element_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower()


def value_info(name: str, type_: TensorType) -> ValueInfoProto:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in type_.shape]
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[type_.dtype], shape)


def domain_of(item: NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return item.domain or ONNX_DOMAIN


def opsets_of(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in model.opset_import}


def opset_imports(opsets: Mapping[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [
        helper.make_opsetid("" if domain == ONNX_DOMAIN else domain, version)
        for domain, version in opsets.items()
    ]


@cache
def schema_of(op: str, opset: int) -> OpSchema | None:
    """What an op of ONNX's own domain is in an opset."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        pending += [inner for graph in subgraphs(node) for inner in graph.node][::-1]


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Say what any fault of the model that is found inside is a fault of."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{subject}: {error}") from None
