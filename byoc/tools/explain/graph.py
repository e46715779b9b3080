"""A partitioned model as one flat graph, and its ops as plain data."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from byoc.placement.partition import Partitioned
from byoc.placement.remarks import Cut, Declined
from byoc.placement.targets import Reason
from core_ir.cost import at_sizes, operation_count
from core_ir.dim import Symbol
from core_ir.graph import (
    CALL,
    DEVICE_COPY,
    EXECUTOR_OPS,
    FUSED,
    IF,
    WHILE,
    Constant,
    Function,
    Node,
    Value,
)
from core_ir.rewrite import origins_of, parts_of, rewired
from core_ir.text.literals import attribute_text
from core_ir.types import Origin

_BODIES = {IF: ("first branch", "second branch"), WHILE: ("body",)}


@dataclass(frozen=True)
class Location:
    """Where a node is."""

    region: str | None = None
    """None for what the executor does itself."""
    body: tuple[str, ...] = ()
    """The bodies of control flow around it, from the outermost."""
    rule: str | None = None
    match: tuple[Node, ...] = ()
    """All that the rule matched."""


class PlacedGraph:
    """A partitioned model with its regions, matches and bodies inlined, and copies left out.

    Control flow follows the nodes of its bodies, and reads their results. So each region is a run
    of consecutive nodes. Amounts are at `sizes`, and any other open size counts as 1.
    """

    def __init__(self, partitioned: Partitioned, sizes: Mapping[Symbol, int]) -> None:
        self.module, self.sizes = partitioned.module, sizes
        self.declined = [r for r in partitioned.remarks if isinstance(r, Declined)]
        self.cuts = {r.region: r.reason for r in partitioned.remarks if isinstance(r, Cut)}
        self.locations: dict[Node, Location] = {}
        self._aliases: dict[Value, Value] = {}
        main = self.module.main
        results = self._inline(main, ())
        self.copies = [n for n in main.all_nodes if n.op == DEVICE_COPY]
        self.function = Function(main.name, main.params, tuple(self.locations), tuple(results))
        self.nodes = self.function.nodes
        self.position = {node: i for i, node in enumerate(self.nodes)}

    def _inline(self, function: Function, body: tuple[str, ...]) -> list[Value]:
        for original in function.nodes:
            node = rewired(original, self._aliases)
            if node.op == DEVICE_COPY:
                self._aliases[node.output] = node.operands[0]
            elif node.op == CALL:
                self._inline_region(node, body)
            else:
                inputs = list(node.operands[:1])
                for inner, kind in zip(node.bodies, _BODIES.get(node.op, ()), strict=True):
                    self._aliases.update(zip(inner.params, node.operands[1:], strict=True))
                    inputs += self._inline(inner, (*body, f"the {kind} of {node.shown}"))
                self.locations[replace(node, inputs=tuple(inputs), bodies=())] = Location(body=body)
        return [self._aliases.get(value, value) for value in function.results]

    def _inline_region(self, call: Node, body: tuple[str, ...]) -> None:
        region = self.module.functions[call.attrs["callee"]]
        for node in parts_of(replace(call, op=FUSED, bodies=(region,))):
            if node.op == FUSED:
                match = tuple(parts_of(node))
                location = Location(region.name, body, node.attrs["rule"], match)
                self.locations |= dict.fromkeys(match, location)
            else:
                self.locations[node] = Location(region.name, body)

    @cached_property
    def regions(self) -> Mapping[str, list[Node]]:
        """Map each region to its nodes, in the order in which they run."""
        regions: dict[str, list[Node]] = {}
        for node, location in self.locations.items():
            if location.region is not None:
                regions.setdefault(location.region, []).append(node)
        return regions

    @cached_property
    def operations(self) -> Mapping[Node, int]:
        return {node: at_sizes(operation_count(node), self.sizes) for node in self.nodes}

    def bytes_of(self, values: Iterable[Value]) -> int:
        return sum(at_sizes(value.type.nbytes, self.sizes) for value in values)

    def share_of(self, nodes: Iterable[Node]) -> float:
        """Give some nodes' share of the model's arithmetic."""
        return sum(self.operations[node] for node in nodes) / max(sum(self.operations.values()), 1)

    @cached_property
    def crossings(self) -> Mapping[tuple[Value, str], str]:
        """Map each value, with each other target that reads it, to the target that computes it."""
        return {
            (value, node.target): source.target
            for node in self.nodes
            for value in node.operands
            if (source := self.function.producers.get(value))
            and node.target
            and source.target
            and source.target != node.target
        }

    @cached_property
    def reasons(self) -> Mapping[Node, Mapping[str, Reason]]:
        """Map each node to why each target declined it or, if it was not offered as it is now,
        the ONNX node that it is a part of."""
        exact: dict[object, dict[str, Reason]] = {}
        of_origin: dict[Origin, dict[str, Reason]] = {}
        present = {_identity(node) for node in self.nodes}
        for remark in self.declined:
            if _identity(remark.node) in present:
                exact.setdefault(_identity(remark.node), {})[remark.target] = remark.reason
                continue
            for origin in remark.node.origins:
                of_origin.setdefault(origin, {})[remark.target] = remark.reason
        reasons = {}
        for node in self.nodes:
            said = {t: why for o in node.origins for t, why in of_origin.get(o, {}).items()}
            said |= exact.get(_identity(node), {})
            reasons[node] = {target: why for target, why in said.items() if target != node.target}
        return reasons

    def origins(self, node: Node) -> tuple[Origin, ...]:
        """Give a node's origins. One that has none may finish what a node of its op began: when
        attention is recognised and expanded again, the file's one Transpose becomes two."""
        begun = (s for s in self.sources(node) if s.op == node.op and _is_interim(s))
        return node.origins or origins_of(begun)

    def sources(self, node: Node) -> list[Node]:
        """List what a node waits for. A body does not wait for the loop that binds its sizes."""
        return [s for s in self.function.sources(node) if self.position[s] < self.position[node]]


def _is_interim(node: Node) -> bool:
    """Whether a node's result is no tensor of the file, and so has the name that a builder gave."""
    return node.outputs[0].name == f"_{node.op.lower()}"


def _identity(node: Node) -> object:
    """Make a key for a node that stays the same when partitioning copies it."""
    return node.op, node.origins, tuple(value.name for value in node.outputs)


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


def offered_ops(
    graph: PlacedGraph, misses: Mapping[str, Mapping[Node, str]]
) -> Iterator[OfferedOp]:
    for node, location in graph.locations.items():
        attrs = {} if node.op in EXECUTOR_OPS else node.attrs
        yield OfferedOp(
            op=node.op,
            nodes=[origin.node for origin in graph.origins(node)],
            ops=[origin.op for origin in graph.origins(node)],
            target=node.target,
            region=location.region,
            inside=list(location.body),
            rule=location.rule,
            match=[graph.position[each] for each in location.match],
            attributes={name: attribute_text(value) for name, value in attrs.items()},
            inputs=[tensor_info(graph, value) for value in node.operands],
            outputs=[tensor_info(graph, value) for value in node.outputs],
            operations=graph.operations[node],
            declined={target: why.text for target, why in graph.reasons[node].items()},
            near_misses={target: own[node] for target, own in misses.items() if node in own},
        )


def tensor_info(graph: PlacedGraph, value: Value, name: str | None = None) -> TensorInfo:
    producer = graph.function.producers.get(value)
    source = None if producer is None else graph.position[producer]
    is_constant = isinstance(value, Constant)
    nbytes = graph.bytes_of([value])
    return TensorInfo(name or value.name, str(value.type), nbytes, source, is_constant)
