"""Nodes that have no definition. They keep their ONNX form, as a model of their own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TypeGuard

import onnx
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, numpy_helper

from byoc.frontend.files import TensorReader
from byoc.frontend.functions import FunctionTable
from byoc.frontend.protos import (
    IR_VERSION,
    OLDEST_OPSET,
    ONNX_DOMAIN,
    domain_of,
    newest_opset,
    opset_imports,
    opsets_of,
    subgraphs,
    value_info,
    with_nested,
)
from byoc.frontend.topology import FileNode
from core_ir.graph import Constant, Value

MAX_INFERENCE_ELEMENTS = 256
"""Inference is shown the contents of the constants that are no larger than this."""


def feeds_inference(value: Value) -> TypeGuard[Constant]:
    """Whether the types of an opaque node may rest on the contents of this operand."""
    return isinstance(value, Constant) and value.data.size <= MAX_INFERENCE_ELEMENTS


@dataclass(frozen=True)
class Excerpt:
    """Some nodes of the file as a model with no outputs yet, and the values that it takes."""

    model: ModelProto
    inputs: tuple[Value | None, ...]
    """Those of a single node are in its own order, with None for one that it omits."""

    @property
    def operands(self) -> dict[str, Value]:
        """By the names of the model's inputs."""
        names = (value.name for value in self.model.graph.input)
        return dict(zip(names, filter(None, self.inputs), strict=True))

    def probe(self, outputs: Iterable[str]) -> ModelProto:
        """Copy the model for inference: with untyped outputs, and its small constants inside."""
        probe = copy(self.model)
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        del probe.graph.input[:]
        for name, value in self.operands.items():
            if feeds_inference(value):
                probe.graph.initializer.append(numpy_helper.from_array(value.data, name))
            else:
                probe.graph.input.append(value_info(name, value.type))
        return probe


class Excerpts:
    """Cuts excerpts from one model."""

    def __init__(self, model: ModelProto, tensors: TensorReader) -> None:
        self._opsets = opsets_of(model)
        self.functions = FunctionTable(model.functions)
        self._tensors = tensors

    def within(self, function: FunctionProto) -> Excerpts:
        """Copy this for the nodes of a function, which imports its own opsets."""
        inner = copy(self)
        inner._opsets = self._opsets | opsets_of(function)
        return inner

    def of(
        self, nodes: Sequence[FileNode], values: Mapping[str, Value], held: Iterable[TensorProto]
    ) -> Excerpt:
        """Make a model of nodes that read `values`, and the initializers that it is to hold."""
        called = {id(f): f for node in nodes for f in self.functions.needed_by(node.proto)}
        model = ModelProto(ir_version=IR_VERSION, functions=called.values())
        graph = model.graph
        graph.name = nodes[0].origin.op
        graph.initializer.extend(held)
        for node in nodes:
            graph.node.append(node.proto)
            graph.node[-1].name = node.origin.node
            graph.node[-1].output[:] = node.outputs
        inputs: dict[str, Value | None] = dict(values)
        if len(nodes) == 1 and not graph.initializer:
            inputs = _by_position(graph.node[0], nodes[0].captures, values)
        graph.input.extend(value_info(name, v.type) for name, v in inputs.items() if v)
        self._make_self_contained(model)
        listed = list(inputs.values())
        present = max((i + 1 for i, value in enumerate(listed) if value), default=0)
        return Excerpt(model, tuple(listed[:present]))

    def _make_self_contained(self, model: ModelProto) -> None:
        """Give a model the opsets of its nodes, and the data of its external tensors."""
        opsets = {d: version for f in model.functions for d, version in opsets_of(f).items()}
        opsets[ONNX_DOMAIN] = self._opsets.get(ONNX_DOMAIN, OLDEST_OPSET)
        for domain in map(domain_of, with_nested(model.graph.node)):
            opsets[domain] = self._opsets.get(domain) or newest_opset(domain)
        model.opset_import.extend(opset_imports(opsets))
        held = list(model.graph.initializer)
        for node in with_nested([*model.graph.node, *(n for f in model.functions for n in f.node)]):
            if node.domain == ONNX_DOMAIN:
                node.ClearField("domain")
            held += [t for a in node.attribute for t in ([a.t] if a.HasField("t") else a.tensors)]
            held += [tensor for graph in subgraphs(node) for tensor in graph.initializer]
        for tensor in held:
            self._tensors.embed(tensor)


def _by_position(
    node: NodeProto, captures: Sequence[str], values: Mapping[str, Value]
) -> dict[str, Value | None]:
    """Give each operand of a node a name of its own, even where it reads one value twice."""
    inputs: dict[str, Value | None] = {}
    for i, name in enumerate(node.input):
        own = name if name and name not in inputs else f"{name}#{i}"
        inputs[own], node.input[i] = values.get(name), name and own
    return inputs | {name: values[name] for name in captures}
