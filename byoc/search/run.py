"""The search from end to end: compare whole placements, and make a plan of the fastest."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NoReturn

from byoc.building.generation import by_target, checked_codegen
from byoc.building.strategy import SearchResult
from byoc.cache.disk import is_enabled
from byoc.placement.partition import Partitioned
from byoc.placement.plan import Finalist, Part, SearchOutcome, SearchSummary
from byoc.placement.replay import PartitionInput, node_names, targets_in
from byoc.placement.targets import Assignment, TargetSet
from byoc.running.inputs import Inputs, LoadOptions, arrays_of
from byoc.running.workload import Workload
from byoc.search.explore import TIE, Explorer, milliseconds
from byoc.search.measurer import Measurer
from byoc.search.pieces import Pieces
from byoc.search.settings import Search
from byoc.search.timing import Cost, Dropped, Entry, Setup, Trial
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
_HOW_TO_GIVE_INPUTS = "byoc.Search(inputs=...) or --strategy search:inputs=FILE.npz"


def find_plan(model: PartitionInput, search: Search) -> SearchResult:
    """Time candidate placements of a model, and return the plan of the fastest."""
    model = replace(model, module=replace(model.module, states={}))  # it times the plain graph
    start, target_set, module = time.monotonic(), model.target_set, model.module
    greedy = model.place(None)  # raises what any build would
    feeds, sizes = _timing_inputs(module, search.inputs)
    setup = Setup(
        targets=tuple(candidate.target for candidate in target_set.targets),
        host=target_set.host.target,
        fallback=target_set.fallback.target if target_set.fallback else None,
        pins=target_set.pins,
        exclusions=target_set.exclusions,
        executor="auto" if model.executor == "debug" else model.executor,
        load_options=_checked_load_options(search, target_set),
        sizes=sizes,
        cache=is_enabled(),
    )
    pieces = Pieces(module, sizes)
    with closing(Measurer(setup, target_set, search, model.strict)) as measurer:
        comparison = EndToEndComparison(model, measurer, feeds)
        names = node_names(module)
        for target in dict.fromkeys(c.name for c in (target_set.host, *target_set.targets)):
            comparison.add(_single_target_name(target), dict.fromkeys(names, target))
        comparison.add("greedy", targets_in(greedy, target_set))
        best = comparison.compare(comparison.placements)
        weights = sum(constant.data.nbytes for constant in module.constants.values())
        available = _available_targets(target_set, comparison)
        explorer = Explorer(pieces, target_set, measurer, available, weights)
        if available:
            regions = [r for p in comparison.placements for r in p.partitioned.module.regions]
            large = [(pieces.of(region.origins), str(region.target)) for region in regions]
            base, covers = best.targets if best else {}, explorer.best_covers(large, search.budget)
            if mixed := [p for name, c in covers.items() if (p := comparison.add(name, base | c))]:
                best = comparison.compare_with_best(mixed)
    if best is None:
        _give_up(comparison, greedy, target_set, has_inputs=bool(feeds))
    processor, cores = measurer.machine
    verdict = SearchOutcome(processor, search.threads or cores, best.name, comparison.finalists())
    summary = SearchSummary(
        verdict=verdict,
        seconds=round(time.monotonic() - start, 2),
        measured=measurer.measured,
        cached=measurer.cached,
        pruned=explorer.pruned,
        notes=tuple(_notes(search, pieces, comparison)),
    )
    plan = model.plan(_plan_parts(best, explorer), verdict)
    return plan, summary, tuple(_warnings(best, comparison, explorer, measurer))


def _give_up(
    comparison: EndToEndComparison, greedy: Partitioned, target_set: TargetSet, has_inputs: bool
) -> NoReturn:
    """Raise why no placement ran. A worker's failed codegen is rerun here, for recovery."""
    if any(why.kind == "uncompiled" for why in comparison.dropped.values()):
        for name, regions in by_target(greedy.module, target_set).items():
            checked_codegen(target_set.backends[name], regions)
    reasons = "".join(f"\n  {name}: {why.reason}" for name, why in comparison.dropped.items())
    hint = "" if has_inputs else f"\nIf it needs real inputs, use {_HOW_TO_GIVE_INPUTS}"
    raise UnsupportedError(f"the search could run no placement of the model:{reasons}{hint}")


def _checked_load_options(search: Search, target_set: TargetSet) -> LoadOptions:
    """Check the devices' options, or a device with a wrong one would seem to be absent."""
    load_options = LoadOptions.of(search.threads, search.devices)
    present = {backend.device for backend in target_set.backends.values()} - {HOST}
    for name, options in load_options.devices.items():
        if name not in present:
            raise OptionError(f"there are options for the device {name!r}, which no target has")
        fill(DEVICES.find(name, None).Options, options, f"the device {name!r}")
    return load_options


def _single_target_name(target: str) -> str:
    return f"{target} alone"


def _available_targets(target_set: TargetSet, comparison: EndToEndComparison) -> list[str]:
    """List the targets that can be timed or estimated."""
    absent = {name for name, why in comparison.dropped.items() if why.kind == "absent"}
    return [c.name for c in target_set.targets if _single_target_name(c.name) not in absent]


def _plan_parts(best: Placement, explorer: Explorer) -> list[Part]:
    parts = list(explorer.parts(best.targets))
    listed = {name for part in parts for name in part.nodes}
    rest = {name: target for name, target in best.targets.items() if name not in listed}
    return [*parts, Part(nodes=rest)] if rest else parts


def _notes(search: Search, pieces: Pieces, comparison: EndToEndComparison) -> Iterator[str]:
    """Yield what limits the meaning of the times."""
    for name, why in comparison.dropped.items():
        if why.kind == "declined":
            yield f"{name} is not possible: {why.reason}"
    if comparison.was_busy:
        yield (
            "the machine was busy, so a close result may be wrong. To time again when it is idle,"
            " use --no-cache or cache=False"
        )
    if pieces.sizes:
        sizes = ", ".join(f"{size.text}={value}" for size, value in pieces.sizes.items())
        yield f"sizes stay open, and were timed at {sizes}"
    if held := pieces.names(pieces.untimeable):
        inputs = "made-up inputs" if search.inputs is None else "the given inputs"
        yield (
            "control flow, and nodes whose sizes depend on data, were timed only within whole"
            f" models, on {inputs}: {held[0]!r}{and_more(held)}"
        )


def _warnings(
    best: Placement, comparison: EndToEndComparison, explorer: Explorer, measurer: Measurer
) -> Iterator[str]:
    for name, why in comparison.dropped.items():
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
    if comparison.costs[best].is_estimate:
        yield "the search's choice rests on estimates, for hardware that is not here"
    if measurer.store.problem:
        yield measurer.store.problem


@dataclass(frozen=True, eq=False)
class Placement:
    name: str
    targets: dict[str, str]
    """They are settled: placing by them gives them back, so a plan of them replays."""
    partitioned: Partitioned


class EndToEndComparison:
    """Collects placements of the whole model, and times them against each other."""

    def __init__(
        self, model: PartitionInput, measurer: Measurer, feeds: Mapping[str, Array] | None
    ) -> None:
        self._model, self._target_set = model, model.target_set
        self._measurer, self._feeds = measurer, feeds
        self._names = node_names(model.module)
        self.placements: list[Placement] = []
        self.costs: dict[Placement, Cost] = {}
        self.dropped: dict[str, Dropped] = {}
        """By the placement's name."""

    def add(self, name: str, targets: Mapping[str, str]) -> Placement | None:
        """Add a placement, unless it is impossible or not new. Nodes left out go to the host."""
        host = self._target_set.host.name
        for _ in range(_SETTLING_ROUNDS):
            targets = {node: targets.get(node, host) for node in self._names}
            if any(targets == other.targets for other in self.placements):
                return None
            try:
                partitioned = self._model.place(Assignment(targets))
            except (OptionError, UnsupportedError) as error:
                self.dropped[name] = Dropped("declined", " ".join(str(error).split()))
                return None
            if (found := targets | targets_in(partitioned, self._target_set)) == targets:
                self.placements.append(Placement(name, targets, partitioned))
                return self.placements[-1]
            targets = found
        self.dropped[name] = Dropped("declined", "its backends do not settle on what they take")
        return None

    def compare(self, placements: Sequence[Placement]) -> Placement | None:
        """Time placements by turns, and return the simplest of those that tie with the fastest."""
        entries = tuple(Entry(placement.targets) for placement in placements)
        trial = Trial(self._model.module, entries, is_whole=True, feeds=self._feeds)
        (outcomes,) = self._measurer.outcomes([trial], "Timing whole models")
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

    def compare_with_best(self, newcomers: Sequence[Placement]) -> Placement | None:
        return self.compare([*self._contenders(), *newcomers])

    @property
    def was_busy(self) -> bool:
        """Whether a placement that could have won had to wait for a core."""
        return any(self.costs[placement].is_disturbed for placement in self._contenders())

    def finalists(self) -> tuple[Finalist, ...]:
        """List the placements that were timed, the fastest first."""
        ranked = sorted(self.costs.items(), key=lambda item: item[1].seconds)
        return tuple(
            Finalist(p.name, len(p.partitioned.module.regions), milliseconds(c), c.is_estimate)
            for p, c in ranked
        )

    def _contenders(self) -> list[Placement]:
        limit = _CLOSE * min((cost.seconds for cost in self.costs.values()), default=0)
        return [placement for placement, cost in self.costs.items() if cost.seconds <= limit]

    def _complexity(self, placement: Placement) -> tuple[int, int]:
        others = set(placement.targets.values()) - {self._target_set.host.name}
        return len(others), len(placement.partitioned.module.regions)


def _timing_inputs(
    module: IRModule, inputs: Inputs | None
) -> tuple[dict[str, Array] | None, Mapping[Symbol, int]]:
    """Check the inputs to time on, None for synthetic ones, and give the sizes that they set."""
    params = module.main.params
    if inputs is None:
        if unsized := next((param for param in params if not param.type.is_static), None):
            raise OptionError(
                f"a search must know what sizes to time, and the input {unsized.name!r} is"
                f" {unsized.type}. Fix its sizes with shapes= or --shape, or keep them open and"
                f" give typical inputs with {_HOW_TO_GIVE_INPUTS}"
            )
        return None, {}
    try:
        work = Workload.with_inputs(module, arrays_of(inputs))
    except InputError as error:
        raise InputError(f"the inputs for the search do not fit: {error}") from None
    return work.feeds, work.sizes
