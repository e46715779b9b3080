"""The ops of a placed model, one by one, as plain data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from byoc.tools.explain.graph import PlacedGraph, bytes_of
from core_ir.graph import EXECUTOR_OPS, Constant, Node, Value
from core_ir.text.literals import attribute_text


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    bytes: int
    source: int | None
    """The position of the step that computes it. None for an input or a constant."""
    is_constant: bool


@dataclass(frozen=True)
class OfferedOp:
    """An op as backends were offered it. It may be part of an ONNX node, or stand for several."""

    op: str
    nodes: list[str]
    ops: list[str]
    """The types of `nodes`."""
    target: str | None
    """None for what the executor does itself. Then `region` is None too."""
    region: str | None
    inside: list[str]
    """The bodies of control flow around it."""
    rule: str | None
    match: list[int]
    """The positions of the steps that the rule matched, its own among them."""
    attributes: dict[str, str]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operations: int
    declined: dict[str, str]
    near_misses: dict[str, str]
    """Both are by target."""


def steps_of(graph: PlacedGraph, misses: Mapping[str, Mapping[Node, str]]) -> Iterator[OfferedOp]:
    for node, home in graph.homes.items():
        attrs = {} if node.op in EXECUTOR_OPS else node.attrs
        yield OfferedOp(
            op=node.op,
            nodes=[origin.node for origin in node.origins],
            ops=[origin.op for origin in node.origins],
            target=node.target,
            region=home.region,
            inside=list(home.body),
            rule=home.rule,
            match=[graph.position[each] for each in home.match],
            attributes={name: attribute_text(value) for name, value in attrs.items()},
            inputs=[tensor_of(graph, value) for value in node.operands],
            outputs=[tensor_of(graph, value) for value in node.outputs],
            operations=graph.operations[node],
            declined=dict(graph.reasons[node]),
            near_misses={target: own[node] for target, own in misses.items() if node in own},
        )


def tensor_of(graph: PlacedGraph, value: Value, name: str | None = None) -> TensorInfo:
    producer = graph.function.producers.get(value)
    source = None if producer is None else graph.position[producer]
    is_constant = isinstance(value, Constant)
    return TensorInfo(name or value.name, str(value.type), bytes_of([value]), source, is_constant)
