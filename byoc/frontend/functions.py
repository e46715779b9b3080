"""Inlining functions: a model's own, and those in ONNX's schemas.

A call becomes a graph of its own, which reads and defines the caller's values by their names.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto
from onnx.defs import OpSchema

from byoc.frontend.protos import domain_of, subgraphs, value_info, with_nested
from byoc.frontend.topology import FileGraph, FileNode, read_graph
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Origin, Value
from core_ir.names import UniqueNames
from core_ir.traversal import post_order

MAX_INLINED_NODES = 1_000_000
"""For one call. A few functions that each call the next twice would otherwise never end."""

LAYERS = ("RNN", "GRU", "LSTM")
"""These are read as their parts too, and a target may likewise want them whole."""

_Key: TypeAlias = tuple[str, str, str]


class FunctionTable:
    """The functions of one model, checked for recursion and for their size once inlined."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions: dict[_Key, FunctionProto] = {}
        for function in functions:
            key = (domain_of(function), function.name, function.overload)
            if self._functions.setdefault(key, function) != function:
                raise ModelError(f"the function {function.name!r} is defined twice")
        self._sizes: dict[_Key, int] = {}
        for key in post_order(self._functions, self._callees):
            if not all(callee in self._sizes for callee in self._callees(key)):
                raise ModelError(f"the function {key[1]!r} calls itself, directly or not")
            nodes = with_nested(self._functions[key].node)
            self._sizes[key] = sum(self._sizes.get(_callee(node), 1) for node in nodes)

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        if self._sizes.get(_callee(node), 0) > MAX_INLINED_NODES:
            raise ModelError(f"its function comes to more than {MAX_INLINED_NODES:,} nodes")
        return self._functions.get(_callee(node))

    def needed_by(self, node: NodeProto) -> list[FunctionProto]:
        """The functions that a node calls, directly or not, each before its callers."""
        return [self._functions[key] for key in post_order(self._calls([node]), self._callees)]

    def _callees(self, key: _Key) -> list[_Key]:
        return self._calls(self._functions[key].node)

    def _calls(self, nodes: Sequence[NodeProto]) -> list[_Key]:
        return [key for key in map(_callee, with_nested(nodes)) if key in self._functions]


def _callee(node: NodeProto) -> _Key:
    return domain_of(node), node.op_type, node.overload


def schema_function(
    schema: OpSchema, opset: int, node: NodeProto, inputs: Sequence[Value | None]
) -> FunctionProto | None:
    """ONNX's own definition of this use of an op, if it has one."""
    known: Any = schema  # its stubs lack these members
    fixed = [n for n in known.function_opset_versions if n <= opset]
    tailored = [n for n in known.context_dependent_function_opset_versions if n <= opset]
    if tailored:
        types = [value_info("", value.type).type if value else TypeProto() for value in inputs]
        try:
            text = known.get_context_dependent_function_with_opset_version(
                max(tailored), node.SerializeToString(), [t.SerializeToString() for t in types]
            )
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(str(error)) from None
    else:
        text = known.get_function_with_opset_version(max(fixed)) if fixed else b""
    function = FunctionProto.FromString(text)
    defaults = [(name, a.default_value) for name, a in schema.attributes.items()]
    for name, default in defaults:
        if default.type:
            function.attribute_proto.append(default)
            function.attribute_proto[-1].name = name
    return function if function.node else None


def body_of(call: FileNode, function: FunctionProto, wanted: Collection[str]) -> FileGraph:
    """Instantiate a function for a call, as a graph whose values and nodes are named after it.
    Its outputs are those of the call's that are `wanted`, in order."""
    proto, prefix = call.proto, call.origin.node
    if len(proto.input) > len(function.input) or len(proto.output) > len(function.output):
        raise ModelError(
            f"its function has only {len(function.input)} inputs and {len(function.output)} outputs"
        )
    names = {
        formal: name for formal, name in zip(function.output, proto.output, strict=False) if name
    }
    names |= dict.fromkeys(["", *function.input], "")
    names.update(zip(function.input, proto.input, strict=False))
    taken = UniqueNames([*call.reads, *proto.output])
    results = zip(function.output, proto.output, strict=False)
    graph = GraphProto(
        node=function.node,
        value_info=function.value_info,
        output=[ValueInfoProto(name=formal) for formal, name in results if name in wanted],
    )
    rename_values(
        graph, cache(lambda old: names[old] if old in names else taken.fresh(f"{prefix}/{old}"))
    )
    graph.input.extend(ValueInfoProto(name=name) for name in dict.fromkeys(call.reads))
    arguments = {a.name: a for a in (*function.attribute_proto, *proto.attribute)}
    for position, node in enumerate(list(with_nested(graph.node))):
        node.name = f"{prefix}/{node.name or f'{node.op_type}_{position}'}"
        _bind_attributes(node, arguments)
    return read_graph(graph)


def _bind_attributes(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> None:
    """Fill in a node's references to the call's attributes. Drop those that the call omits."""
    for position, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[position]


def credited_to(origin: Origin, graph: FileGraph) -> FileGraph:
    """Copy a graph, giving every node in it this origin."""

    def credited(node: FileNode) -> FileNode:
        held = {name: credited_to(origin, inner) for name, inner in node.subgraphs.items()}
        return replace(node, origin=origin, subgraphs=held)

    return replace(graph, nodes=list(map(credited, graph.nodes)))


def rename_values(outer: GraphProto, new_name: Callable[[str], str]) -> None:
    """Rename every value, those of subgraphs too."""
    nested = [inner for node in with_nested(outer.node) for inner in subgraphs(node)]
    for graph in (outer, *nested):
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = new_name(value.name)
        for node in graph.node:
            node.input[:] = [new_name(name) for name in node.input]
            node.output[:] = [new_name(name) for name in node.output]
