"""Timing pieces on every target, and finding the cheapest cover of the model by them."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from byoc.placement.plan import Part
from byoc.placement.targets import TargetSet
from byoc.search.measurer import Measurer
from byoc.search.pieces import Edge, Piece, Pieces, cheapest_cover, union
from byoc.search.timing import Cost, Dropped, Entry, Trial
from core_ir.types import HOST

TIE = 1.03
"""A placement must be this many times quicker than a simpler one, or the simpler one is taken."""
_HOPELESS = 4
"""A run is not timed if its parts, less a call each, take this many times the best cover of it."""
_UNTIMED = 1e9
"""The cost of leaving a unit where it is, so that a cover always exists and seldom does that."""
_ROUNDS = 3
_COLDEST_BYTES = 64 << 20
_WARM_BYTES = 256 << 10


class Explorer:
    """Times pieces of a model on each target, and finds the cheapest covers by them.

    A piece is timed as a model of its own. So its cost holds all that a cut around it costs:
    copies to and from a device, changes of layout, lost fusion and the call.
    """

    def __init__(
        self,
        pieces: Pieces,
        target_set: TargetSet,
        measurer: Measurer,
        targets: Sequence[str],
        weights: int,
    ) -> None:
        self._pieces, self._target_set, self._measurer = pieces, target_set, measurer
        self._host = target_set.host.name
        self._targets = list(dict.fromkeys([self._host, *targets]))
        self._cold_bytes = _cold_bytes(weights)
        self._costs: dict[tuple[Piece, str], Cost] = {}
        self._tried: set[tuple[Piece, str]] = set()
        self._small: list[Piece] = []
        self._deadline = math.inf
        self.failures: dict[tuple[str, str], list[str]] = {}
        """By target and reason, the first node of each piece that was dropped."""
        self.untimed = self.pruned = 0

    def best_covers(
        self, regions: Iterable[tuple[Piece, str]], budget: float
    ) -> dict[str, dict[str, str]]:
        """Time pieces and `regions` within the budget, and give each best cover's node targets.

        A call costs more alone than among others, so a second cover counts calls as free.
        """
        pieces, self._deadline = self._pieces, time.monotonic() + budget
        self._small = [*pieces.groups, *pieces.matches(self._target_set), *pieces.units]
        self._time_everywhere(self._small, "Timing matches")
        runs = self._merged_neighbours(fine := self._cover(self._inner_edges()))
        self._time_everywhere(blocks := pieces.blocks(), "Timing blocks")
        runs += self._merged_neighbours(self._cover(e for e in self._edges() if e.piece in blocks))
        self._time([*runs, *regions], "Timing runs")
        # Neighbours on one target will be one region, with no cut between them.
        for _ in range(_ROUNDS):
            self._time(self._merged_neighbours(self._cover(self._edges())), "Timing runs")
        cheapest = self._cover(self._edges())
        return {"mixed": self._targets_of(cheapest), "mixed finely": self._targets_of(fine)}

    def parts(self, targets: Mapping[str, str]) -> Iterator[Part]:
        """Yield a placement as a plan's parts: small pieces of one target, with their times."""

        def fits(edge: Edge) -> bool:
            used = {targets[name] for name in self._pieces.names(edge.piece)}
            return edge.target in used and used <= {edge.target, self._host}

        small = set(self._small)
        for edge in self._cover(e for e in self._edges() if e.piece in small and fits(e)):
            costs = {t: c for t in self._targets if (c := self._costs.get((edge.piece, t)))}
            yield Part(
                ms={target: milliseconds(cost) for target, cost in costs.items()},
                estimated=tuple(target for target, cost in costs.items() if cost.is_estimate),
                nodes={name: targets[name] for name in self._pieces.names(edge.piece)},
            )

    def _targets_of(self, cover: list[Edge]) -> dict[str, str]:
        entries = (self._entry(edge.piece, edge.target) for edge in cover if edge.target)
        return {name: target for entry in entries for name, target in entry.targets.items()}

    def _edges(self) -> list[Edge]:
        return [
            Edge(piece, target, cost.seconds * (1 if target == self._host else TIE))
            for (piece, target), cost in self._costs.items()
        ]

    def _inner_edges(self) -> list[Edge]:
        """List the pieces' costs less that of a call, which a target's cheapest piece tells."""
        edges = self._edges()
        calls: dict[str, float] = {}
        for edge in edges:
            calls[edge.target] = min(edge.cost, calls.get(edge.target, math.inf))
        return [replace(edge, cost=edge.cost - calls[edge.target]) for edge in edges]

    def _cover(self, edges: Iterable[Edge]) -> list[Edge]:
        spare = [Edge(unit, "", _UNTIMED) for unit in self._pieces.units]
        return cheapest_cover(self._pieces.whole, [*edges, *spare]) or []

    def _merged_neighbours(self, cover: list[Edge]) -> list[tuple[Piece, str]]:
        runs = groupby(cover, lambda edge: edge.target)
        return [(union(edge.piece for edge in run), target) for target, run in runs if target]

    def _time_everywhere(self, pieces: Iterable[Piece], doing: str) -> None:
        self._time([(piece, target) for piece in pieces for target in self._targets], doing)

    def _time(self, candidates: Iterable[tuple[Piece, str]], doing: str) -> None:
        """Time the pieces that are new. The whole model on one target is left to the end."""
        is_hopeless = self._pruner()
        wanted: dict[Piece, list[str]] = {}
        for piece, target in candidates:
            if (
                piece
                and not self._pieces.is_whole_model(piece)
                and (piece, target) not in self._tried
            ):
                self._tried.add((piece, target))
                if is_hopeless(piece, target):
                    self.pruned += 1
                elif target in self._targets:
                    wanted.setdefault(piece, []).append(target)
        trials = [self._trial(piece, targets) for piece, targets in wanted.items()]
        results = self._measurer.outcomes(trials, doing, self._deadline)
        for (piece, targets), outcomes in zip(wanted.items(), results, strict=True):
            for target, outcome in zip(targets, outcomes, strict=True):
                match outcome:
                    case Cost():
                        self._costs[piece, target] = outcome
                    case Dropped("failed" | "uncompiled", reason):
                        where = self.failures.setdefault((target, reason), [])
                        where += self._pieces.names(piece)[:1]
                    case None:
                        self.untimed += 1

    def _pruner(self) -> Callable[[Piece, str], bool]:
        """Make a test for hopeless pieces. It spares a device's, whose small ones are copies."""
        edges, inner = self._edges(), self._inner_edges()

        def is_hopeless(piece: Piece, target: str) -> bool:
            if target == self._host or self._target_set.backends[target].device != HOST:
                return False
            own = cheapest_cover(piece, (edge for edge in inner if edge.target == target))
            best = cheapest_cover(piece, edges)
            return bool(own and best and _total_cost(own) > _HOPELESS * _total_cost(best))

        return is_hopeless

    def _trial(self, piece: Piece, targets: list[str]) -> Trial:
        entries = tuple(self._entry(piece, target) for target in targets)
        return Trial(self._pieces.model(piece), entries, cold_bytes=self._cold_bytes)

    def _entry(self, piece: Piece, target: str) -> Entry:
        target_set = self._target_set
        excluded = {o.node for name, some in target_set.exclusions if name == target for o in some}
        targets = {
            name: target_set.pins.get(name, self._host if name in excluded else target)
            for name in self._pieces.names(piece)
        }
        return Entry(targets, None if target == self._host else target)


def milliseconds(cost: Cost) -> float:
    return float(f"{cost.seconds * 1e3:.4g}")


def _total_cost(cover: list[Edge]) -> float:
    return sum(edge.cost for edge in cover)


def _cold_bytes(weights: int) -> int:
    """Size the cache flush before a run: a power of two, so that like models share times."""
    return 0 if weights <= _WARM_BYTES else min(1 << (weights - 1).bit_length(), _COLDEST_BYTES)
