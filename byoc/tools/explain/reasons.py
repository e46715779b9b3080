"""Why a placement is as it is: the rules that nearly matched, and what keeps regions apart."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from byoc.backend import Rule
from byoc.placement.targets import Candidate, ops_of
from byoc.support.wording import tally
from byoc.tools.explain.graph import PlacedGraph
from core_ir.graph import Constant, Node
from core_ir.near_miss import NearMiss, near_misses
from core_ir.pattern import matches
from core_ir.rewrite import origins_of


def nearest_misses(graph: PlacedGraph, candidate: Candidate) -> dict[Node, str]:
    """Describe, for each node that no pattern of a target fits, the rule that came nearest."""
    left = {
        node
        for node, reasons in graph.reasons.items()
        if (reason := reasons.get(candidate.name)) and reason.kind in ("no rule", "no match")
    }
    nearest: dict[Node, tuple[Rule, NearMiss]] = {}
    for rule in candidate.rules:
        if not isinstance(rule, Rule):
            continue
        roots = _possible_roots(graph, left, ops_of(rule.pattern))
        misses = near_misses(rule.pattern, graph.function, roots)
        for miss in [*_lost_matches(graph, candidate, rule, roots, left), *misses]:
            for node in _nodes_explained(graph, miss, left):
                if node not in nearest or _nearness(miss) > _nearness(nearest[node][1]):
                    nearest[node] = rule, miss
    return {node: f"the rule {rule.name!r} {miss}" for node, (rule, miss) in nearest.items()}


def _possible_roots(graph: PlacedGraph, left: set[Node], ops: set[str]) -> list[Node]:
    """List the nodes at which a near miss can end that involves a node which was left."""
    involved = {node for node in left if node.op in ops}
    roots = []
    for node in graph.nodes:
        sources = graph.sources(node)
        follows = not involved.isdisjoint(sources)
        if follows and node.op in ops:
            involved.add(node)
        if follows or node in involved or (node in left and any(s.op in ops for s in sources)):
            roots.append(node)
    return roots


def _lost_matches(
    graph: PlacedGraph, candidate: Candidate, rule: Rule, roots: Iterable[Node], left: set[Node]
) -> Iterator[NearMiss]:
    """Yield the matches that are whole, but of which the target could not have every node."""
    for root in roots:
        for match in matches(rule.pattern, graph.function, root):
            for node in match.nodes:
                if node not in left:
                    fate = _why_not_taken(graph, candidate.name, node)
                    yield NearMiss(match.nodes, root, f"{node.op} {fate}")


def _why_not_taken(graph: PlacedGraph, target: str, node: Node) -> str:
    if reason := graph.reasons[node].get(target):
        return f"was declined: {reason}"
    return "went into another match" if node.target == target else f"went to {node.target}"


def _nodes_explained(graph: PlacedGraph, miss: NearMiss, left: set[Node]) -> list[Node]:
    """List the nodes that were left because of this near miss."""
    if len({graph.locations[node].body for node in (*miss.matched, miss.at)}) > 1:
        return []
    concerned = [node for node in miss.matched if node in left]
    # Some op follows every match, and few are near to the one that is wanted.
    if miss.at in left and (miss.found != miss.at.op or _is_like_an_epilogue(graph, miss.at)):
        concerned.append(miss.at)
    return concerned


def _is_like_an_epilogue(graph: PlacedGraph, node: Node) -> bool:
    shapes = [value.shape for value in node.operands if not isinstance(value, Constant)]
    return shapes == [node.outputs[0].shape] and graph.operations[node] > 0


def _nearness(miss: NearMiss) -> int:
    return len({*miss.matched, miss.at}) + len(miss.matched)


@dataclass(frozen=True)
class RegionSplit:
    """Two regions of one target, with none of that target between them."""

    target: str
    first: str
    second: str
    reason: str
    between: list[str]
    """The ONNX nodes that keep them apart."""


def splits_of(graph: PlacedGraph) -> Iterator[tuple[RegionSplit, list[Node]]]:
    """Yield each pair of neighbouring regions of a target, with the nodes that keep them apart."""
    previous: dict[str, str] = {}
    for symbol, nodes in graph.regions.items():
        if first := previous.get(target := str(nodes[0].target)):
            reason, between = _obstacle(graph, graph.regions[first], nodes)
            names = [origin.node for origin in origins_of(between)]
            yield RegionSplit(target, first, symbol, reason, names), between
        previous[target] = symbol


def _obstacle(graph: PlacedGraph, first: list[Node], second: list[Node]) -> tuple[str, list[Node]]:
    """Say why two regions of a target did not merge, and which nodes are in the way."""
    if graph.locations[first[0]].body != graph.locations[second[0]].body:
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
        return f"a path from one to the other leads through {_ops_by_target(path)}", path
    if awaited := [node for node in gap if node in needed]:
        reason = f"the second needs {_ops_by_target(awaited)}, in a region that waits for the first"
        return reason, awaited
    if gap:
        return "the regions between them depend on the first, and the second on those", []
    if cut := graph.cuts.get(str(graph.locations[first[0]].region)):
        return cut, []
    return "the debug executor gives each of the host's ops a region", []


def _ops_by_target(nodes: list[Node]) -> str:
    places = dict.fromkeys(node.target or "the executor" for node in nodes)
    return " and ".join(
        f"{tally(n.op for n in nodes if (n.target or 'the executor') == place)} on {place}"
        for place in places
    )
