"""`byoc.explain`: why a model is split as it is. It is partitioned, and no code is generated."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from byoc.building.build import Build
from byoc.building.strategy import require_everything
from byoc.building.warnings import warnings_of
from byoc.driver import configure
from byoc.frontend.source import Source
from byoc.placement.partition import Partitioned
from byoc.placement.targets import TargetSet
from byoc.report import (
    Rejection,
    RejectionGroup,
    ReportedRegion,
    by_reason,
    regions_of,
    rejections_of,
    warn_of,
)
from byoc.support import arguments
from byoc.target import Target
from byoc.tools.explain.file_nodes import WrittenNode, written_nodes
from byoc.tools.explain.graph import (
    OfferedOp,
    PlacedGraph,
    TensorInfo,
    offered_ops,
    tensor_info,
)
from byoc.tools.explain.page import write_page
from byoc.tools.explain.reasons import RegionSplit, nearest_misses, splits_of
from byoc.tools.explain.suggestions import Suggestion, suggestions_for
from byoc.tools.explain.times import ProfileSource, SavedProfile, Times
from byoc.tools.explain.transpositions import Transposition, transpositions_of
from core_ir.dim import Symbol, symbols
from core_ir.errors import OptionError
from core_ir.graph import Node
from core_ir.rewrite import origins_of
from json_runtime.plugin.errors import did_you_mean, nearest

__all__ = ["Explanation", "explain"]


def explain(
    model: Source,
    targets: Iterable[Target | str] = (),
    *,
    profile: ProfileSource | None = None,
    **options: Any,
) -> Explanation:
    """Say where each node would run, why, and what to implement next.

    Args:
        profile: Times for the page. It must be of this model with these options.
        options: Those of `partition_and_build`. It fails as that does if `require` is not met.
    """
    build = configure(targets, **options)
    partitioned, explanation = explanation_of(model, build, profile)
    require_everything(partitioned, build.require)
    warn_of(explanation.warnings)
    return explanation


def explanation_of(
    model: Source, build: Build, profile: ProfileSource | None, suggest: bool = True
) -> tuple[Partitioned, Explanation]:
    """Partition a model and explain it, at a profile's sizes. Suggesting is the slow part."""
    saved = None if profile is None else SavedProfile.of(profile)
    build, module = saved.read(model, build) if saved else (build, build.read(model))
    partitioned, target_set = build.partition(module), build.target_set
    if saved:
        saved.require_same_build(build, regions_of(partitioned.module))
    sizes = {Symbol(name): size for name, size in saved.open_sizes.items()} if saved else {}
    graph = PlacedGraph(partitioned, sizes)
    candidates = {candidate.name: candidate for tier in target_set.tiers for candidate in tier}
    misses = {name: nearest_misses(graph, candidate) for name, candidate in candidates.items()}
    steps = list(offered_ops(graph, misses))
    running = {origin.node for origin in origins_of(graph.nodes)}
    names = partitioned.module.output_names or [value.name for value in module.main.results]
    values = [*graph.function.params, *graph.function.producers]
    open_sizes = symbols(*(dim for value in values for dim in value.shape))
    written = written_nodes(model)
    return partitioned, Explanation(
        model=Path(model).name if isinstance(model, str | os.PathLike) else "model",
        nodes=_count_placed_nodes(graph.nodes),
        operations=sum(graph.operations.values()),
        open_sizes=[size.text for size in open_sizes if size not in sizes],
        targets=list(_shares(graph, target_set)),
        regions=list(_region_costs(graph)),
        crossings=[
            Crossing(value.name, source, target, graph.bytes_of([value]))
            for (value, target), source in graph.crossings.items()
        ],
        copies=[
            Crossing(
                copy.output.name, copy.operands[0].device, copy.device, graph.bytes_of(copy.outputs)
            )
            for copy in graph.copies
        ],
        rejected=by_reason(rejections_of(partitioned.remarks)),
        near_misses=by_reason(dict.fromkeys(_near_misses(steps))),
        splits=[split for split, _ in splits_of(graph)],
        transpositions=[transposition for _, transposition in transpositions_of(graph)],
        suggestions=suggestions_for(build, module, graph) if suggest else [],
        warnings=warnings_of(partitioned, target_set),
        inputs=[tensor_info(graph, value) for value in graph.function.params],
        outputs=[tensor_info(graph, *r) for r in zip(graph.function.results, names, strict=True)],
        steps=steps,
        written={name: node for name, node in written.items() if name in running},
        removed={name: node.op for name, node in written.items() if name not in running},
        times=Times.of(saved, steps) if saved else None,
    )


def _count_placed_nodes(nodes: Iterable[Node]) -> int:
    return len(origins_of(node for node in nodes if node.target))


def _shares(graph: PlacedGraph, target_set: TargetSet) -> Iterator[TargetShare]:
    """Yield what each target took, by priority. A fallback that was not needed is left out."""
    roles = {target_set.host.name: "host"} | {c.name: "target" for c in target_set.targets}
    all_nodes = _count_placed_nodes(graph.nodes)
    for name, backend in target_set.backends.items():
        own = [node for node in graph.nodes if node.target == name]
        if own or name in roles:
            nodes, operations = (
                _count_placed_nodes(own),
                sum(graph.operations[node] for node in own),
            )
            yield TargetShare(
                target=name,
                role=roles.get(name, "fallback"),
                device=backend.device,
                regions=len({graph.locations[node].region for node in own}),
                nodes=nodes,
                node_share=nodes / max(all_nodes, 1),
                operations=operations,
                operation_share=graph.share_of(own),
            )


def _region_costs(graph: PlacedGraph) -> Iterator[RegionCost]:
    for region in regions_of(graph.module):
        function = graph.module.functions[region.symbol]
        yield RegionCost(
            **vars(region),
            operations=sum(graph.operations[node] for node in graph.regions[region.symbol]),
            bytes_in=graph.bytes_of(function.params),
            bytes_out=graph.bytes_of(function.results),
        )


def _near_misses(steps: list[OfferedOp]) -> Iterator[Rejection]:
    for step in steps:
        for target, miss in step.near_misses.items():
            for node, op in zip(step.nodes, step.ops, strict=True):
                yield Rejection(node, op, target, miss)


@dataclass(frozen=True)
class TargetShare:
    """What one target took. An ONNX node that is split between two counts for both."""

    target: str
    role: str
    """The first that it has of "target", "host" and "fallback"."""
    device: str
    regions: int
    nodes: int
    node_share: float
    operations: int
    operation_share: float


@dataclass(frozen=True)
class RegionCost(ReportedRegion):
    operations: int
    bytes_in: int
    """Constants do not count."""
    bytes_out: int


@dataclass(frozen=True)
class Crossing:
    """A tensor on its way from one target or device to another."""

    value: str
    source: str
    target: str
    bytes: int


@dataclass(frozen=True)
class NodeStory:
    """What became of one ONNX node."""

    node: str
    op: str
    steps: dict[int, OfferedOp]
    """By their positions. There are none if no run computes it."""


@dataclass(frozen=True)
class Explanation:
    """Where each node of a model runs, why, and what would change that."""

    model: str
    nodes: int
    """How many of the model's nodes run on a backend."""
    operations: int
    open_sizes: list[str]
    """Each counts as 1 in every figure."""
    targets: list[TargetShare]
    regions: list[RegionCost]
    crossings: list[Crossing]
    """Between targets."""
    copies: list[Crossing]
    """Between devices, the model's inputs and outputs included."""
    rejected: list[RejectionGroup]
    near_misses: list[RejectionGroup]
    splits: list[RegionSplit]
    transpositions: list[Transposition] = field(default_factory=list, kw_only=True)
    suggestions: list[Suggestion]
    warnings: list[str]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    steps: list[OfferedOp]
    written: dict[str, WrittenNode] = field(default_factory=dict, kw_only=True)
    """The ONNX nodes that the steps came from, as the file has them, by name."""
    removed: dict[str, str]
    """The types of the ONNX nodes that were folded, simplified away or never needed, by name."""
    times: Times | None = None
    """What the profile measured, if one was given."""

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as plain data, ready for `json.dumps`."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    def node(self, name: str) -> NodeStory:
        """Tell what became of the ONNX node with this name."""
        arguments.of_type("a node", name, str, "given by its name")
        steps = {i: step for i, step in enumerate(self.steps) if name in step.nodes}
        for step in steps.values():
            return NodeStory(name, step.ops[step.nodes.index(name)], steps)
        if name in self.removed:
            return NodeStory(name, self.removed[name], {})
        raise OptionError(f"the model has no node {name!r}{self._suggest_nodes(name)}")

    def save_html(
        self, path: str | os.PathLike[str], seconds: Mapping[str, float] | None = None
    ) -> None:
        """Write one page that needs no network. `seconds` has estimates by ONNX node."""
        times = self.times if seconds is None else Times.by_node(seconds, self.steps)
        write_page(path, replace(self, times=times).to_dict())

    def _suggest_nodes(self, name: str) -> str:
        names = list(dict.fromkeys(node for step in self.steps for node in step.nodes))
        makers = [s for s in self.steps if any(tensor.name == name for tensor in s.outputs)]
        close = [node for step in makers for node in step.nodes[-1:]]
        close = close or [node for node, written in self.written.items() if name in written.outputs]
        close = close or [node for node in names if name in node][:3]
        close = close or nearest(name, names, count=3)
        return f". {did_you_mean(close)}" if close else ""
