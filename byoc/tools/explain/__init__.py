"""Why a model is split as it is. It is partitioned as a build would, and no code is generated."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from byoc.building.build import Build
from byoc.building.strategy import require_everything
from byoc.building.warnings import warnings_of
from byoc.driver import configure
from byoc.frontend.source import Source, file_nodes
from byoc.placement.partition import Partitioned
from byoc.placement.targets import TargetSet
from byoc.report import Rejection, by_reason, regions_of, rejections_of, warn_of
from byoc.target import Target
from byoc.tools.explain.facts import Crossing, Explanation, TargetShare, WeighedRegion
from byoc.tools.explain.graph import OfferedOp, PlacedGraph, bytes_of, steps_of, tensor_of
from byoc.tools.explain.reasons import nearest_misses, splits_of
from byoc.tools.explain.suggestions import suggestions_for
from core_ir.dim import symbols
from core_ir.graph import IRModule, Node
from core_ir.rewrite import origins_of

__all__ = ["Explanation", "explain"]


def explain(model: Source, targets: Iterable[Target | str] = (), **options: Any) -> Explanation:
    """Say where each node would run, why, and what to implement next.

    It takes the arguments of `partition_and_build`, and fails as that does if `require` is not met.
    """
    build = configure(targets, **options)
    module = build.read(model)
    partitioned = build.partition(module)
    require_everything(partitioned, build.require)
    explanation = explanation_of(model, build, module, partitioned)
    warn_of(explanation.warnings)
    return explanation


def explanation_of(
    model: Source, build: Build, module: IRModule, partitioned: Partitioned, suggest: bool = True
) -> Explanation:
    """`module` is the model as `build` read it. Suggestions take most of the time."""
    graph, target_set = PlacedGraph(partitioned), build.target_set
    candidates = {candidate.name: candidate for tier in target_set.tiers for candidate in tier}
    misses = {name: nearest_misses(graph, candidate) for name, candidate in candidates.items()}
    steps = list(steps_of(graph, misses))
    running = {origin.node for origin in origins_of(graph.nodes)}
    names = partitioned.module.output_names or [value.name for value in module.main.results]
    values = [*graph.function.params, *graph.function.producers]
    return Explanation(
        model=Path(model).name if isinstance(model, str | os.PathLike) else "model",
        nodes=_placed_nodes(graph.nodes),
        operations=sum(graph.operations.values()),
        open_sizes=[size.text for size in symbols(*(dim for v in values for dim in v.shape))],
        targets=list(_shares(graph, target_set)),
        regions=list(_regions(graph)),
        crossings=[
            Crossing(value.name, source, target, bytes_of([value]))
            for (value, target), source in graph.crossings.items()
        ],
        copies=[
            Crossing(copy.output.name, copy.operands[0].device, copy.device, bytes_of(copy.outputs))
            for copy in graph.copies
        ],
        rejected=by_reason(rejections_of(partitioned.remarks)),
        near_misses=by_reason(dict.fromkeys(_near_misses(steps))),
        splits=list(splits_of(graph)),
        suggestions=suggestions_for(build, module, graph) if suggest else [],
        warnings=warnings_of(partitioned, target_set),
        inputs=[tensor_of(graph, value) for value in graph.function.params],
        outputs=[tensor_of(graph, *r) for r in zip(graph.function.results, names, strict=True)],
        steps=steps,
        removed={o.node: o.op for o in file_nodes(model) if o.node not in running},
    )


def _placed_nodes(nodes: Iterable[Node]) -> int:
    return len(origins_of(node for node in nodes if node.target))


def _shares(graph: PlacedGraph, target_set: TargetSet) -> Iterator[TargetShare]:
    """By priority. A fallback that was not needed is left out."""
    roles = {target_set.host.name: "host"} | {
        candidate.name: "target" for candidate in target_set.targets
    }
    all_nodes = _placed_nodes(graph.nodes)
    for name, backend in target_set.backends.items():
        own = [node for node in graph.nodes if node.target == name]
        if own or name in roles:
            nodes, operations = _placed_nodes(own), sum(graph.operations[node] for node in own)
            yield TargetShare(
                target=name,
                role=roles.get(name, "fallback"),
                device=backend.device,
                regions=len({graph.homes[node].region for node in own}),
                nodes=nodes,
                node_share=nodes / max(all_nodes, 1),
                operations=operations,
                operation_share=graph.share_of(own),
            )


def _regions(graph: PlacedGraph) -> Iterator[WeighedRegion]:
    for region in regions_of(graph.module):
        function = graph.module.functions[region.symbol]
        yield WeighedRegion(
            **vars(region),
            operations=sum(graph.operations[node] for node in graph.regions[region.symbol]),
            bytes_in=bytes_of(function.params),
            bytes_out=bytes_of(function.results),
        )


def _near_misses(steps: list[OfferedOp]) -> Iterator[Rejection]:
    for step in steps:
        for target, miss in step.near_misses.items():
            for node, op in zip(step.nodes, step.ops, strict=True):
                yield Rejection(node, op, target, miss)
