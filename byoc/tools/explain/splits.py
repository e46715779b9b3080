"""Why a region did not merge with its target's previous one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from byoc.support.wording import tally
from byoc.tools.explain.graph import PlacedGraph
from core_ir.graph import Node
from core_ir.rewrite import origins_of


@dataclass(frozen=True)
class RegionSplit:
    """Two regions of one target, with none of that target between them."""

    target: str
    first: str
    second: str
    reason: str
    between: list[str]
    """The ONNX nodes that keep them apart."""


def splits_of(graph: PlacedGraph) -> Iterator[RegionSplit]:
    for target, first, second in _neighbours(graph):
        reason, between = _obstacle(graph, graph.regions[first], graph.regions[second])
        yield RegionSplit(target, first, second, reason, [o.node for o in origins_of(between)])


def obstacles_of(graph: PlacedGraph) -> Iterator[tuple[str, list[Node]]]:
    """For each split, its target and the nodes that keep its regions apart."""
    for target, first, second in _neighbours(graph):
        yield target, _obstacle(graph, graph.regions[first], graph.regions[second])[1]


def _neighbours(graph: PlacedGraph) -> Iterator[tuple[str, str, str]]:
    previous: dict[str, str] = {}
    for symbol, nodes in graph.regions.items():
        if (target := str(nodes[0].target)) in previous:
            yield target, previous[target], symbol
        previous[target] = symbol


def _obstacle(graph: PlacedGraph, first: list[Node], second: list[Node]) -> tuple[str, list[Node]]:
    if graph.homes[first[0]].body != graph.homes[second[0]].body:
        return "they are not in the same body of control flow", []
    gap = graph.nodes[graph.position[first[-1]] + 1 : graph.position[second[0]]]
    after_first = set(first)
    for node in gap:
        if not after_first.isdisjoint(graph.sources(node)):
            after_first.add(node)
    needed = {source for node in second for source in graph.sources(node)}
    for node in reversed(gap):
        if node in needed:
            needed.update(graph.sources(node))
    if path := [node for node in gap if node in after_first and node in needed]:
        return f"a path from one to the other leads through {_described(path)}", path
    if awaited := [node for node in gap if node in needed]:
        reason = f"the second needs {_described(awaited)}, in a region that waits for the first"
        return reason, awaited
    if gap:
        return "the regions between them depend on the first, and the second on those", []
    return "the debug executor gives each of the host's ops a region", []


def _described(nodes: list[Node]) -> str:
    places = dict.fromkeys(node.target or "the executor" for node in nodes)
    return " and ".join(
        f"{tally(n.op for n in nodes if (n.target or 'the executor') == place)} on {place}"
        for place in places
    )
