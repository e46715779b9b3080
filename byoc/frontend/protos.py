"""ONNX's messages in our own terms, and checking a node against the schema of its op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.defs import OpSchema

from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Value
from core_ir.types import Array, DType, ModelMetadata, TensorType

ONNX_DOMAIN = "ai.onnx"
"""What ONNX's own domain is called in the IR. Files may also call it ""."""
OLDEST_OPSET = 7
IR_VERSION = 10
"""The version of ONNX's format that the models made here have."""
ELEMENT_TYPES: Mapping[DType, int] = {
    dtype: helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType
}
_DTYPES = {code: dtype for dtype, code in ELEMENT_TYPES.items()}
_ReadTensor = Callable[[TensorProto], Array]
_ELEMENT_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "output_datatype")
_PLAIN = (
    *(AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING),
    *(AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS),
)


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code and code in TensorProto.DataType.values():
        raise UnsupportedError(f"the element type {element_name(code)} is not supported")
    raise ModelError(f"{code} is not an element type")


def element_name(code: int) -> str:
    return str(TensorProto.DataType.Name(code)).lower()


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    def text(field: str | bytes) -> str:  # protobuf gives bytes for what is not UTF-8
        return field.decode(errors="replace") if isinstance(field, bytes) else field

    return ModelMetadata(
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        domain=text(model.domain),
        description=text(model.doc_string),
        graph_description=text(model.graph.doc_string),
        version=model.model_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in model.metadata_props},
    )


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
    """Look up the schema of an op of ONNX's own domain, in an opset."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def first_schema_from(op: str, opset: int) -> OpSchema | None:
    """Look up an op in an opset, or else in the first later one that has it.
    onnxruntime's optimiser writes LayerNormalization into files of any opset."""
    later = range(opset, max(opset, newest_opset(ONNX_DOMAIN)) + 1)
    return next(filter(None, (schema_of(op, version) for version in later)), None)


def newest_opset(domain: str) -> int:
    """The version of a domain that a model does not import, as onnxruntime takes it."""
    if domain == onnx.defs.ONNX_ML_DOMAIN:
        return onnx.defs.onnx_ml_opset_version()
    return onnx.defs.onnx_opset_version() if domain == ONNX_DOMAIN else 1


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
    """Prefix `subject` to any `ModelError` or `UnsupportedError` that is raised inside."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{subject}: {error}") from None


def plain_attributes(node: NodeProto) -> dict[str, Any]:
    """The attributes that are numbers, strings or lists of those."""
    return {a.name: _plain(a) for a in node.attribute if a.type in _PLAIN}


def _plain(attribute: AttributeProto) -> Any:
    def decoded(value: object) -> object:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    value = helper.get_attribute_value(attribute)
    return tuple(map(decoded, value)) if isinstance(value, list) else decoded(value)


def attributes(node: NodeProto, schema: OpSchema, read: _ReadTensor) -> dict[str, Any]:
    """Check and convert a node's attributes, with the opset's defaults and without subgraphs."""
    declared = schema.attributes
    given = {name: a.default_value for name, a in declared.items() if a.default_value.type}
    for attribute in node.attribute:
        if attribute.name.startswith("__"):  # ONNX leaves such names to tools
            continue
        if attribute.name not in declared:
            raise ModelError(f"there is no attribute {attribute.name!r} in this opset")
        expected: Any = declared[attribute.name].type
        if attribute.type != expected.value:
            raise ModelError(f"the attribute {attribute.name!r} must be of type {expected.name}")
        given[attribute.name] = attribute
    for name in sorted(declared):
        if declared[name].required and name not in given:
            raise ModelError(f"the attribute {name!r} is missing")
    return {
        name: _converted(name, given[name], read)
        for name in sorted(given)
        if given[name].type != AttributeProto.GRAPH
    }


def _converted(name: str, attribute: AttributeProto, read: _ReadTensor) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return read(attribute.t)
    if attribute.type not in _PLAIN:
        raise UnsupportedError(f"the attribute {name!r} is not a number, a string or a tensor")
    if name == "output_dtype":  # its default, 0, stands for no type
        return dtype_of(attribute.i) if attribute.i else None
    return dtype_of(attribute.i) if name in _ELEMENT_TYPE_ATTRIBUTES else _plain(attribute)


def input_names(schema: OpSchema, inputs: Sequence[Value | None]) -> list[str]:
    """Check the number and types of a node's inputs, and return ONNX's names for them."""
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    formals = formal_inputs(schema, len(inputs))
    for formal, value in zip(formals, inputs, strict=True):
        if value is None:
            if formal.option != OpSchema.FormalParameterOption.Optional:
                raise ModelError(f"its input {formal.name!r} is missing")
        elif not takes(formal, value):
            raise ModelError(f"its input {formal.name!r} cannot be {value.type} in this opset")
    return [formal.name for formal in formals]


def formal_inputs(
    schema: OpSchema, count: int, without: Collection[str] = ()
) -> list[OpSchema.FormalParameter]:
    """List an op's first `count` formal inputs, but for `without`. A variadic one repeats."""
    formals = [formal for formal in schema.inputs if formal.name not in without]
    return (formals + formals[-1:] * count)[:count]


def takes(formal: OpSchema.FormalParameter, value: Value) -> bool:
    """Whether a formal input accepts the element type of this value."""
    return f"tensor({element_name(ELEMENT_TYPES[value.dtype])})" in formal.types
