"""The search from end to end: compare whole placements, and make a plan of the fastest."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NoReturn

from byoc.building.generation import by_target, checked_codegen
from byoc.building.strategy import SearchResult
from byoc.cache.disk import is_enabled
from byoc.placement.partition import Partitioned
from byoc.placement.plan import Finalist, Part, SearchOutcome, SearchSummary
from byoc.placement.replay import PartitionInput, node_names, targets_in
from byoc.placement.targets import Assignment, TargetSet
from byoc.running.arrays import Inputs, arrays_of
from byoc.running.loading import LoadOptions
from byoc.running.workload import Workload
from byoc.search.explore import TIE, Explorer, milliseconds
from byoc.search.measurer import Measurer
from byoc.search.pieces import Pieces
from byoc.search.settings import Search
from byoc.search.trial import Cost, Dropped, Entry, Setup, Trial
from byoc.support.wording import and_more
from core_ir.dim import Symbol
from core_ir.errors import InputError, OptionError, UnsupportedError
from core_ir.graph import IRModule
from core_ir.types import HOST, Array
from json_runtime.plugin.discovery import DEVICES
from json_runtime.plugin.options import fill

_FAILURES_SHOWN = 5
_SETTLING_ROUNDS = 8
_TIE_WHEN_BUSY = 1.15
_CLOSE = 2
"""One that is this many times slower than the best is not run again beside a newcomer."""
HOW_TO_GIVE_INPUTS = "byoc.Search(inputs=...) or --strategy search:inputs=FILE.npz"


def find_plan(partition_input: PartitionInput, search: Search) -> SearchResult:
    """Time candidate placements of a model, and return the plan of the fastest."""
    start, target_set, module = time.monotonic(), partition_input.target_set, partition_input.module
    greedy = partition_input.place(None)  # raises what any build would
    feeds, sizes = sample_of(module, search.inputs)
    setup = Setup(
        targets=tuple(candidate.target for candidate in target_set.targets),
        host=target_set.host.target,
        fallback=target_set.fallback.target if target_set.fallback else None,
        pins=target_set.pins,
        exclusions=target_set.exclusions,
        executor="auto" if partition_input.executor == "debug" else partition_input.executor,
        loading=_checked(LoadOptions.of(search.threads, search.devices), target_set),
        sizes=sizes,
        cache=is_enabled(),
    )
    pieces = Pieces(module, sizes)
    with closing(Measurer(setup, target_set, search, partition_input.strict)) as bench:
        finals = EndToEndComparison(partition_input, bench, feeds)
        names = node_names(module)
        for target in dict.fromkeys(c.name for c in (target_set.host, *target_set.targets)):
            finals.add(_alone(target), dict.fromkeys(names, target))
        finals.add("greedy", targets_in(greedy, target_set))
        best = finals.race(finals.placements)
        weights = sum(constant.data.nbytes for constant in module.constants.values())
        explorer = Explorer(pieces, target_set, bench, _present(target_set, finals), weights)
        if _present(target_set, finals):
            regions = [r for p in finals.placements for r in p.partitioned.module.regions]
            large = [(pieces.of(region.origins), str(region.target)) for region in regions]
            base, covers = best.targets if best else {}, explorer.best_covers(large, search.budget)
            if mixed := [p for name, c in covers.items() if (p := finals.add(name, base | c))]:
                best = finals.challenge(mixed)
    if best is None:
        _give_up(finals, greedy, target_set, has_inputs=bool(feeds))
    verdict = SearchOutcome(
        bench.machine[0], search.threads or bench.machine[1], best.name, finals.finalists()
    )
    summary = SearchSummary(
        verdict=verdict,
        seconds=round(time.monotonic() - start, 2),
        measured=bench.measured,
        cached=bench.cached,
        pruned=explorer.pruned,
        notes=tuple(_notes(search, pieces, finals)),
    )
    plan = partition_input.plan(_parts(best, explorer), verdict)
    return plan, summary, tuple(_warnings(best, finals, explorer, bench))


def _give_up(
    finals: EndToEndComparison, greedy: Partitioned, target_set: TargetSet, has_inputs: bool
) -> NoReturn:
    """A codegen that failed in the worker is made to fail here, where the build can recover."""
    if any(why.kind == "uncompiled" for why in finals.dropped.values()):
        for name, regions in by_target(greedy.module, target_set).items():
            checked_codegen(target_set.backends[name], regions)
    reasons = "".join(f"\n  {name}: {why.reason}" for name, why in finals.dropped.items())
    hint = "" if has_inputs else f"\nIf it needs real inputs, use {HOW_TO_GIVE_INPUTS}"
    raise UnsupportedError(f"the search could run no placement of the model:{reasons}{hint}")


def _checked(loading: LoadOptions, target_set: TargetSet) -> LoadOptions:
    """Or a device with a wrong option would seem to be absent."""
    present = {backend.device for backend in target_set.backends.values()} - {HOST}
    for name, options in loading.devices.items():
        if name not in present:
            raise OptionError(f"there are options for the device {name!r}, which no target has")
        fill(DEVICES.find(name, None).Options, options, f"the device {name!r}")
    return loading


def _alone(target: str) -> str:
    return f"{target} alone"


def _present(target_set: TargetSet, finals: EndToEndComparison) -> list[str]:
    """The targets that can be timed or estimated."""
    absent = {name for name, why in finals.dropped.items() if why.kind == "absent"}
    return [target.name for target in target_set.targets if _alone(target.name) not in absent]


def _parts(best: Placement, explorer: Explorer) -> list[Part]:
    parts = list(explorer.parts(best.targets))
    listed = {name for part in parts for name in part.nodes}
    rest = {name: target for name, target in best.targets.items() if name not in listed}
    return [*parts, Part(nodes=rest)] if rest else parts


def _notes(search: Search, pieces: Pieces, finals: EndToEndComparison) -> Iterator[str]:
    """What limits the meaning of the times."""
    for name, why in finals.dropped.items():
        if why.kind == "declined":
            yield f"{name} is not possible: {why.reason}"
    if finals.was_busy:
        yield (
            "the machine was busy, so a close result may be wrong. To time again when it is idle,"
            " use --no-cache or cache=False"
        )
    if pieces.sizes:
        sizes = ", ".join(f"{size.text}={value}" for size, value in pieces.sizes.items())
        yield f"sizes stay open, and were timed at {sizes}"
    if held := pieces.names(pieces.held):
        inputs = "made-up inputs" if search.inputs is None else "the given inputs"
        yield (
            "control flow, and nodes whose sizes depend on data, were timed only within whole"
            f" models, on {inputs}: {held[0]!r}{and_more(held)}"
        )


def _warnings(
    best: Placement, finals: EndToEndComparison, explorer: Explorer, bench: Measurer
) -> Iterator[str]:
    for name, why in finals.dropped.items():
        if why.kind != "declined":
            yield f"the search dropped the placement {name!r}: {why.reason}"
    failures = list(explorer.failures.items())
    for (target, reason), nodes in failures[:_FAILURES_SHOWN]:
        count = "the piece" if len(nodes) == 1 else f"{len(nodes)} pieces, the first"
        yield f"the search dropped {count} at {nodes[0]!r} on {target!r}: {reason}"
    if rest := sum(len(nodes) for _, nodes in failures[_FAILURES_SHOWN:]):
        yield f"the search dropped {rest} more pieces, for other reasons"
    if explorer.untimed:
        yield (
            f"the search's budget ran out with {explorer.untimed} candidates not timed. With the"
            " cache on, another search goes on from there"
        )
    if finals.costs[best].is_estimate:
        yield "the search's choice rests on estimates, for hardware that is not here"
    if bench.store.problem:
        yield bench.store.problem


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


def sample_of(
    module: IRModule, inputs: Inputs | None
) -> tuple[dict[str, Array] | None, Mapping[Symbol, int]]:
    """The checked inputs, or None if values are to be made up, and what they make of each size."""
    params = module.main.params
    if inputs is None:
        if unsized := next((param for param in params if not param.type.is_static), None):
            raise OptionError(
                f"a search must know what sizes to time, and the input {unsized.name!r} is"
                f" {unsized.type}. Fix its sizes with shapes= or --shape, or keep them open and"
                f" give typical inputs with {HOW_TO_GIVE_INPUTS}"
            )
        return None, {}
    try:
        work = Workload.fed(module, arrays_of(inputs))
    except InputError as error:
        raise InputError(f"the inputs for the search do not fit: {error}") from None
    return work.feeds, work.sizes
