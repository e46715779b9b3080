"""Placements of the whole model, and the end-to-end check among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byoc.placement.assignment import Assignment
from byoc.placement.partition import Partitioned
from byoc.placement.replay import PartitionInput, node_names, targets_in
from byoc.placement.search_summary import Finalist
from byoc.search.explore import TIE, milliseconds
from byoc.search.measurer import Measurer
from byoc.search.trial import Cost, Dropped, Entry, Trial
from core_ir.errors import OptionError, UnsupportedError
from core_ir.types import Array

_SETTLING_ROUNDS = 8
_TIE_WHEN_BUSY = 1.15
_CLOSE = 2
"""One that is this many times slower than the best is not run again beside a newcomer."""


@dataclass(frozen=True, eq=False)
class Placement:
    name: str
    targets: dict[str, str]
    """They are settled: placing by them gives them back, so a plan of them replays."""
    partitioned: Partitioned


class EndToEndComparison:
    def __init__(
        self, partition_input: PartitionInput, bench: Measurer, feeds: Mapping[str, Array] | None
    ) -> None:
        self._partition_input, self._target_set = partition_input, partition_input.target_set
        self._bench, self._feeds = bench, feeds
        self._names = node_names(partition_input.module)
        self.placements: list[Placement] = []
        self.costs: dict[Placement, Cost] = {}
        self.dropped: dict[str, Dropped] = {}
        """By the placement's name."""

    def add(self, name: str, targets: Mapping[str, str]) -> Placement | None:
        """Nodes that are left out go to the host. None if it is impossible, or is not new."""
        host = self._target_set.host.name
        for _ in range(_SETTLING_ROUNDS):
            targets = {node: targets.get(node, host) for node in self._names}
            if any(targets == other.targets for other in self.placements):
                return None
            try:
                partitioned = self._partition_input.place(Assignment(targets))
            except (OptionError, UnsupportedError) as error:
                self.dropped[name] = Dropped("declined", " ".join(str(error).split()))
                return None
            if (found := targets | targets_in(partitioned, self._target_set)) == targets:
                self.placements.append(Placement(name, targets, partitioned))
                return self.placements[-1]
            targets = found
        self.dropped[name] = Dropped("declined", "its backends do not settle on what they take")
        return None

    def race(self, placements: Sequence[Placement]) -> Placement | None:
        """Time them by turns. Of those that tie with the quickest, the simplest wins."""
        entries = tuple(Entry(placement.targets) for placement in placements)
        trial = Trial(self._partition_input.module, entries, is_whole=True, feeds=self._feeds)
        (outcomes,) = self._bench.outcomes([trial], "Timing whole models")
        times = {}
        for placement, outcome in zip(placements, outcomes, strict=True):
            self.costs.pop(placement, None)
            if isinstance(outcome, Cost):
                self.costs[placement], times[placement] = outcome, outcome.seconds
            elif outcome:
                self.dropped[placement.name] = outcome
        tie = _TIE_WHEN_BUSY if self.was_busy else TIE
        tied = [p for p, seconds in times.items() if seconds <= tie * min(times.values())]
        return min(tied, key=self._complexity, default=None)

    def challenge(self, newcomers: Sequence[Placement]) -> Placement | None:
        return self.race([*self._close(), *newcomers])

    @property
    def was_busy(self) -> bool:
        """Whether a placement that could have won had to wait for a core."""
        return any(self.costs[placement].is_disturbed for placement in self._close())

    def finalists(self) -> tuple[Finalist, ...]:
        """The quickest first."""
        ranked = sorted(self.costs.items(), key=lambda item: item[1].seconds)
        return tuple(
            Finalist(p.name, len(p.partitioned.module.regions), milliseconds(c), c.is_estimate)
            for p, c in ranked
        )

    def _close(self) -> list[Placement]:
        limit = _CLOSE * min((cost.seconds for cost in self.costs.values()), default=0)
        return [placement for placement, cost in self.costs.items() if cost.seconds <= limit]

    def _complexity(self, placement: Placement) -> tuple[int, int]:
        others = set(placement.targets.values()) - {self._target_set.host.name}
        return len(others), len(placement.partitioned.module.regions)
