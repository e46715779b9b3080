"""Nodes that have no definition. Each keeps its ONNX form, and is typed as well as ONNX can."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TypeGuard

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, TypeProto, numpy_helper

from byoc.frontend.files import TensorReader
from byoc.frontend.functions import FunctionTable
from byoc.frontend.protos import (
    IR_VERSION,
    ONNX_DOMAIN,
    domain_of,
    dtype_of,
    opset_imports,
    opsets_of,
    plain_attributes,
    subgraphs,
    value_info,
    with_nested,
)
from byoc.frontend.topology import FileNode
from core_ir.dim import Dim
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Constant, Foreign, Node, Value
from core_ir.types import TensorType

MAX_INFERENCE_ELEMENTS = 256
"""ONNX's inference is shown the contents of the constants that are no larger than this."""


class OpaqueNodes:
    """Makes the opaque nodes of one model. `sizes` is what its named dimensions stand for."""

    def __init__(self, model: ModelProto, tensors: TensorReader, sizes: Mapping[str, Dim]) -> None:
        self._opsets = opsets_of(model)
        self.functions = FunctionTable(model.functions)
        self._tensors = tensors
        self._sizes = sizes

    def within(self, function: FunctionProto) -> OpaqueNodes:
        """Copy this for the nodes of a function, which imports its own opsets."""
        inner = copy(self)
        inner._opsets = self._opsets | opsets_of(function)
        return inner

    def make(
        self,
        node: FileNode,
        inputs: Sequence[Value | None],
        reason: str,
        declared: Mapping[str, TypeProto],
    ) -> Node:
        """Make an opaque node, typed by ONNX's inference or else as its graph has `declared`.
        `inputs` are the node's own, and then its captures."""
        operands = [value for value in inputs if value]
        model = self._single_node_model(node, operands)
        inferred = _inferred_types(model, operands)
        sizes = {**self._sizes, **{str(dim): dim for value in operands for dim in value.shape}}
        outputs = []
        for output in model.graph.output:
            evidence = [t[output.name] for t in (inferred, declared) if output.name in t]
            try:
                outputs.append(Value(output.name, _merged(evidence, sizes)))
            except UnsupportedError as error:
                problem = f"{reason}, and its output {output.name!r} cannot be typed: {error}"
                raise UnsupportedError(problem) from None
            output.CopyFrom(value_info(output.name, outputs[-1].type))
        present = max((i + 1 for i, value in enumerate(inputs) if value), default=0)
        return Node(
            f"{domain_of(node.proto)}::{node.proto.op_type}",
            tuple(inputs[:present]),
            tuple(outputs),
            plain_attributes(node.proto),
            (node.origin,),
            foreign=Foreign(model.SerializeToString(deterministic=True), reason),
        )

    def _single_node_model(self, node: FileNode, operands: Sequence[Value]) -> ModelProto:
        """Make a model of this one node, whose outputs have no types yet."""
        model = ModelProto(ir_version=IR_VERSION, functions=self.functions.needed_by(node.proto))
        model.graph.name = node.origin.op
        model.graph.node.append(node.proto)
        proto = model.graph.node[0]
        proto.name = node.origin.node
        for i, name in enumerate(proto.input):
            if name and name in proto.input[:i]:
                proto.input[i] = f"{name}#{i}"  # each operand is an input of its own
        names = [*filter(None, proto.input), *node.captures]
        model.graph.input.extend(map(value_info, names, (value.type for value in operands)))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
        opsets = {
            domain: version for f in model.functions for domain, version in opsets_of(f).items()
        }
        opsets |= {d: version for d, version in self._opsets.items() if d == ONNX_DOMAIN}
        for inner in with_nested([proto]):
            domain = domain_of(inner)
            if domain not in self._opsets:
                raise ModelError(f"the model imports no opset for the domain {domain!r}")
            opsets[domain] = self._opsets[domain]
        for inner in with_nested([proto, *(n for f in model.functions for n in f.node)]):
            self._make_self_contained(inner)
        model.opset_import.extend(opset_imports(opsets))
        return model

    def _make_self_contained(self, node: NodeProto) -> None:
        if node.domain == ONNX_DOMAIN:
            node.ClearField("domain")
        held = [t for a in node.attribute for t in ([a.t] if a.HasField("t") else a.tensors)]
        for tensor in (*held, *(t for graph in subgraphs(node) for t in graph.initializer)):
            self._tensors.embed(tensor)


def _inferred_types(model: ModelProto, operands: Sequence[Value]) -> dict[str, TypeProto]:
    probe = ModelProto()
    probe.CopyFrom(model)
    for declared, value in zip(model.graph.input, operands, strict=True):
        if feeds_inference(value):
            probe.graph.initializer.append(numpy_helper.from_array(value.data, declared.name))
    try:
        inferred = onnx.shape_inference.infer_shapes(probe, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(str(error).strip()) from None
    return {output.name: output.type for output in inferred.graph.output}


def feeds_inference(value: Value) -> TypeGuard[Constant]:
    """Whether the types of an opaque node may rest on the contents of this operand."""
    return isinstance(value, Constant) and value.data.size <= MAX_INFERENCE_ELEMENTS


def _merged(evidence: Sequence[TypeProto], sizes: Mapping[str, Dim]) -> TensorType:
    """Take the element type and each dimension from the first of these that tells it."""
    if any(t.WhichOneof("value") not in (None, "tensor_type") for t in evidence):
        raise UnsupportedError("it is not a tensor")
    codes = [t.tensor_type.elem_type for t in evidence if t.tensor_type.elem_type]
    shapes = [t.tensor_type.shape.dim for t in evidence if t.tensor_type.HasField("shape")]
    if not codes or not shapes:
        raise UnsupportedError("neither ONNX's inference nor the model's value_info tells its type")
    shape: list[Dim] = []
    for axis, dims in enumerate(zip(*(s for s in shapes if len(s) == len(shapes[0])), strict=True)):
        told = [
            dim.dim_value if dim.HasField("dim_value") else sizes[dim.dim_param]
            for dim in dims
            if (dim.HasField("dim_value") and dim.dim_value >= 0) or dim.dim_param in sizes
        ]
        if not told:
            raise UnsupportedError(
                f"neither ONNX's inference nor the model's value_info tells the size of axis {axis}"
                " (if that follows from open sizes of the inputs, give their shapes)"
            )
        shape.append(told[0])
    return TensorType(dtype_of(codes[0]), tuple(shape))
