"""The overlapping pieces of a model that are worth timing, and the cheapest cover by them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from operator import or_
from typing import TypeAlias

from byoc.placement.composites import is_heavy, offer_whole_then_in_parts
from byoc.placement.outline import model_of
from byoc.placement.targets import TargetSet
from core_ir.dim import Symbol
from core_ir.graph import EXECUTOR_OPS, IRModule, Node, Origin
from core_ir.traversal import post_order

_NEIGHBOURHOOD = 4
"""A block ends at a cut that no cut within this many fused groups is narrower than."""
Piece: TypeAlias = int
"""A set of positions, as the bits of an integer."""
WIDTH = 64
"""The states that are followed from each position. It makes the time linear in the pieces."""


class Pieces:
    """Proposes pieces of a model: sets of the nodes of `main`, in an order that keeps chains.

    A plan knows nodes by their ONNX names, so a piece holds all the nodes that share one, or none.
    Control flow, and what has a size that only a run can tell, is in no piece.
    """

    def __init__(self, module: IRModule, sizes: Mapping[Symbol, int]) -> None:
        self.sizes = sizes
        self._module, self._main = module, module.main
        ends = filter(None, map(self._main.producers.get, self._main.results))
        self._nodes = post_order(ends, self._main.sources)
        self._position = {node: i for i, node in enumerate(self._nodes)}
        self._unit_of = _units(self._nodes)
        opaque = (n for n in self._nodes if n.op in EXECUTOR_OPS or not {*n.sizes} <= {*sizes})
        self.untimeable = union(self._unit_at(self._position[node]) for node in opaque)
        self.whole: Piece = (1 << len(self._nodes)) - 1 & ~self.untimeable
        self.units = self._distinct(map(self._unit_at, members(self.whole)))
        """The smallest pieces."""
        self.groups = self._fused_groups()

    def is_whole_model(self, piece: Piece) -> bool:
        return piece == self.whole and not self.untimeable

    def names(self, piece: Piece) -> list[str]:
        return list(dict.fromkeys(n for i in members(piece) for n in _onnx_names(self._nodes[i])))

    def model(self, piece: Piece) -> IRModule:
        return model_of([self._nodes[i] for i in members(piece)], self._main)

    def of(self, origins: Iterable[Origin]) -> Piece:
        return union(self._unit_of.get(origin.node, 0) for origin in origins) & self.whole

    def matches(self, target_set: TargetSet) -> list[Piece]:
        """List the pieces that each target's rules take when it is the only one."""
        matchers = (
            offer_whole_then_in_parts(self._module, [t], target_set)[1] for t in target_set.targets
        )
        found = (claim.match.nodes for matcher in matchers for claim in matcher.claims.values())
        return self._distinct(self.of(o for n in nodes for o in n.origins) for nodes in found)

    def blocks(self) -> list[Piece]:
        """List the runs of groups between the narrowest cuts, such as residual blocks."""
        ends = [group.bit_length() for group in self.groups]
        crossing = self._values_crossing()
        widths = [crossing[end] for end in accumulate(ends[:-1], max)]
        cuts = [
            i + 1
            for i, width in enumerate(widths)
            if width == min(widths[max(i - _NEIGHBOURHOOD, 0) : i + _NEIGHBOURHOOD + 1])
        ]
        bounds = pairwise([0, *cuts, len(self.groups)])
        return self._distinct(union(self.groups[start:stop]) for start, stop in bounds)

    def _fused_groups(self) -> list[Piece]:
        """Group each unit with the chain of light ops that alone read it, as a host fuses them."""
        groups: list[Piece] = []
        for unit in self.units:
            nodes = [self._nodes[i] for i in members(unit)]
            if groups and not any(map(is_heavy, nodes)) and self._readers(groups[-1]) == unit:
                groups[-1] |= unit
            else:
                groups.append(unit)
        return groups

    def _readers(self, piece: Piece) -> Piece:
        values = (value for i in members(piece) for value in self._nodes[i].outputs)
        readers = (node for value in values for node in self._main.readers.get(value, ()))
        return union(self._unit_at(self._position[node]) for node in readers) & ~piece

    def _values_crossing(self) -> list[int]:
        """Count, for each position, the values that are computed before it and still live."""
        changes = [0] * (len(self._nodes) + 1)
        for value, producer in self._main.producers.items():
            if readers := self._main.readers.get(value):
                changes[self._position[producer] + 1] += 1
                changes[max(self._position[reader] for reader in readers) + 1] -= 1
        return list(accumulate(changes))

    def _unit_at(self, position: int) -> Piece:
        origins = self._nodes[position].origins
        return self._unit_of[origins[0].node] if origins else 1 << position

    def _distinct(self, pieces: Iterable[Piece]) -> list[Piece]:
        return sorted(dict.fromkeys(filter(None, pieces)), key=first_of)


def union(pieces: Iterable[Piece]) -> Piece:
    return reduce(or_, pieces, 0)


def _units(nodes: list[Node]) -> dict[str, Piece]:
    """Map each ONNX name to all the nodes that are tied to it by names that they share."""
    units: dict[str, Piece] = {}
    for position, node in enumerate(nodes):
        unit = union([1 << position, *(units.get(name, 0) for name in _onnx_names(node))])
        units.update((name, unit) for i in members(unit) for name in _onnx_names(nodes[i]))
    return units


def _onnx_names(node: Node) -> Iterator[str]:
    functions = (inner for body in node.bodies for inner in body.with_bodies())
    origins = (*node.origins, *(origin for function in functions for origin in function.origins))
    return (origin.node for origin in origins)


@dataclass(frozen=True)
class Edge:
    """A piece on a target with its cost: an edge of the shortest-path problem."""

    piece: Piece
    target: str
    cost: float


@dataclass(frozen=True)
class _Path:
    cost: float
    last: Edge | None = None
    before: _Path | None = None


def members(piece: Piece) -> Iterator[int]:
    while piece:
        yield first_of(piece)
        piece &= piece - 1


def first_of(piece: Piece) -> int:
    return (piece & -piece).bit_length() - 1


def cheapest_cover(whole: Piece, edges: Iterable[Edge], width: int = WIDTH) -> list[Edge] | None:
    """Find the cheapest disjoint edges that cover `whole`, in order, or None if none do.

    A state is what is left to cover, and the next edge must cover the first position of that. So
    each cover is one path, and states are settled in order. Pieces without gaps give one state at
    each position. The result is exact unless pieces with gaps give more than `width` at one.
    """
    starting: dict[int, list[Edge]] = defaultdict(list)
    for edge in edges:
        if not edge.piece & ~whole:
            starting[first_of(edge.piece)].append(edge)
    states: dict[int, dict[Piece, _Path]] = defaultdict(dict)
    states[first_of(whole)][whole] = _Path(0.0)
    for position in members(whole):
        for left, path in _beam(states.pop(position, {}), width).items():
            for edge in starting[position]:
                if not edge.piece & ~left:
                    rest, cost = left & ~edge.piece, path.cost + edge.cost
                    known = states[first_of(rest)]
                    if rest not in known or cost < known[rest].cost:
                        known[rest] = _Path(cost, edge, path)
    end = states[first_of(0)].get(0)
    return None if end is None else list(_edges_backwards(end))[::-1]


def _beam(paths: dict[Piece, _Path], width: int) -> dict[Piece, _Path]:
    """Keep the cheapest paths, and the one with most left, which single positions can finish."""
    if len(paths) <= width:
        return paths
    cheapest = heapq.nsmallest(width, paths, key=lambda left: paths[left].cost)
    return {left: paths[left] for left in (*cheapest, max(paths))}


def _edges_backwards(path: _Path) -> Iterator[Edge]:
    while path.last and path.before:
        yield path.last
        path = path.before
