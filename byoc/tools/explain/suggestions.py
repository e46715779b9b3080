"""What to implement next, found by placing the model again as if a target took more ops."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rich.filesize import decimal

from byoc.backend import Rule
from byoc.building.build import Build
from byoc.placement.targets import Candidate, TargetSet
from byoc.support import progress
from byoc.support.wording import counted, percent
from byoc.target import Target
from byoc.tools.explain.graph import PlacedGraph
from byoc.tools.explain.reasons import splits_of
from byoc.tools.explain.transpositions import transpositions_of
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.graph import IRModule
from core_ir.near_miss import listed
from core_ir.rewrite import origins_of

_MOST_OPS_AT_ONCE = 3
_MOST_COMBINATIONS = 4
_NOTABLE_SHARE = 0.005


@dataclass(frozen=True)
class Outcome:
    """A placement in figures. The first two are one target's, and the rest the whole model's."""

    nodes: int
    operation_share: float
    regions: int
    crossing_bytes: int
    copies: int

    @classmethod
    def of(cls, graph: PlacedGraph, target: str) -> Outcome:
        own = [node for node in graph.nodes if node.target == target]
        return cls(
            nodes=len(origins_of(own)),
            operation_share=graph.share_of(own),
            regions=len(graph.regions),
            crossing_bytes=graph.bytes_of(value for value, _ in graph.crossings),
            copies=len(graph.copies),
        )


@dataclass(frozen=True)
class Addition:
    target: str
    ops: tuple[str, ...]
    """They join the target's `ops=`, if it has that."""
    with_rules: frozenset[str]
    """Those of them that also get a rule, which takes every use."""


@dataclass(frozen=True)
class WhatIf:
    """The outcome of placing the model with an `Addition` of ops to a target."""

    addition: Addition
    target_set: TargetSet
    outcome: Outcome
    gained: list[str]
    caveat: str | None


class WhatIfPlacer:
    """Places a model as if a target took more ops: greedily, as unwritten kernels have no times."""

    def __init__(self, build: Build, module: IRModule, graph: PlacedGraph) -> None:
        self._build, self._module, self._sizes = build, module, graph.sizes
        is_greedy = not (build.strategy.search or build.strategy.plan)
        self.baseline = graph if is_greedy else self._placed(build.target_set)
        self._caveat = None if is_greedy else "Both figures are the greedy strategy's."

    def of_one_op(self, target: str, op: str) -> WhatIf:
        """Try adding one op. If `ops=` held it back, the target's own rules for it go first."""
        if not _candidate(self._build.target_set, target).target.allows(op):
            trial = self.run(Addition(target, (op,), frozenset()))
            if trial.gained:
                return trial
        return self.run(Addition(target, (op,), frozenset([op])))

    def run(self, addition: Addition, on_top_of: WhatIf | None = None) -> WhatIf:
        target_set = on_top_of.target_set if on_top_of else self._build.target_set
        target, caveat = addition.target, self._caveat
        candidate = _with_addition(_candidate(target_set, target), addition)
        try:
            graph = self._placed(target_set := _with_candidate(target_set, candidate))
        except PluginError as error:  # a check met an op that it has never had to deal with
            caveat = f"This assumes that each region is accepted, since {error}"
            target_set = _with_candidate(target_set, _without_region_check(candidate))
            graph = self._placed(target_set)
        except (OptionError, UnsupportedError):  # it breaks a pin, or leaves a part that all lack
            unchanged = WhatIf(addition, target_set, Outcome.of(self.baseline, target), [], None)
            return on_top_of or unchanged
        had = {(n.op, n.origins) for n in self.baseline.nodes if n.target == target}
        new = [n for n in graph.nodes if n.target == target and (n.op, n.origins) not in had]
        gained = [origin.node for origin in origins_of(new)] or [n.outputs[0].name for n in new]
        return WhatIf(addition, target_set, Outcome.of(graph, target), gained, caveat)

    def _placed(self, target_set: TargetSet) -> PlacedGraph:
        partitioned = self._build.greedy_with(target_set).partition(self._module)
        return PlacedGraph(partitioned, self._sizes)


def _candidate(target_set: TargetSet, name: str) -> Candidate:
    return next(c for c in (*target_set.targets, target_set.host) if c.name == name)


def _with_candidate(target_set: TargetSet, new: Candidate) -> TargetSet:
    if not target_set.targets:
        return replace(target_set, host=new)
    targets = tuple(new if c.name == new.name else c for c in target_set.targets)
    return replace(target_set, targets=targets)


def _with_addition(candidate: Candidate, addition: Addition) -> Candidate:
    ops, options = candidate.target.ops, candidate.target.options
    target = Target(candidate.name, None if ops is None else (*ops, *addition.ops), **options)
    rule = Rule.each_op(lambda node: node.op in addition.with_rules)
    return replace(candidate, target=target, rules=(*candidate.rules, rule))


def _without_region_check(candidate: Candidate) -> Candidate:
    backend = copy.copy(candidate.backend)
    vars(backend)["check_region"] = lambda region: True
    return replace(candidate, backend=backend)


@dataclass(frozen=True)
class Suggestion:
    """What would change if a target took one more op, or a few that only help together."""

    target: str
    ops: list[str]
    nodes: list[str]
    """The ONNX nodes that it would gain, whole or in part."""
    summary: str
    before: Outcome
    after: Outcome
    with_those_above: Outcome
    """If it also took all that ranks higher."""
    caveat: str | None


def suggestions_for(build: Build, module: IRModule, graph: PlacedGraph) -> list[Suggestion]:
    """Rank the ops that each target, or with none the host, could take next, the best first."""
    placer = WhatIfPlacer(build, module, graph)
    names = [candidate.name for candidate in build.target_set.targets or (build.target_set.host,)]
    before = {name: Outcome.of(placer.baseline, name) for name in names}
    declined = placer.baseline.declined
    lacks = dict.fromkeys((r.target, r.node.op) for r in declined if r.target in names)
    alone = {lack: placer.of_one_op(*lack) for lack in progress.track(lacks, "Trying ops")}
    found = [trial for trial in alone.values() if trial.gained]
    found += _combinations(placer, alone, before)
    found.sort(key=lambda trial: _merit(before[trial.addition.target], trial), reverse=True)
    return list(_ranked_suggestions(placer, found, before))


def _combinations(
    placer: WhatIfPlacer, alone: Mapping[tuple[str, str], WhatIf], before: Mapping[str, Outcome]
) -> Iterator[WhatIf]:
    """Yield sets of a few ops between two regions, if together they save more than each does."""
    added = dict(transpositions_of(placer.baseline))  # these go once the ops between them are taken
    blocking = Counter(
        (split.target, ops)
        for split, nodes in splits_of(placer.baseline)
        if 1
        < len(ops := tuple(sorted({n.op for n in nodes if n not in added})))
        <= _MOST_OPS_AT_ONCE
        and all((split.target, op) in alone for op in ops)
    )
    for (target, ops), _ in blocking.most_common(_MOST_COMBINATIONS):
        singles = [alone[target, op] for op in ops]
        with_rules = frozenset(op for single in singles for op in single.addition.with_rules)
        trial = placer.run(Addition(target, ops, with_rules))
        together, *apart = (_regions_saved(before[target], each) for each in (trial, *singles))
        if together > sum(apart):
            yield trial


def _regions_saved(before: Outcome, trial: WhatIf) -> int:
    return max(before.regions - trial.outcome.regions, 0)


def _merit(before: Outcome, trial: WhatIf) -> tuple[float, int, int]:
    """Score a trial: for each op, the share of arithmetic that moves plus that of regions saved."""
    after = trial.outcome
    gain = (
        after.operation_share
        - before.operation_share
        + _regions_saved(before, trial) / before.regions
    )
    less_crossing = before.crossing_bytes - after.crossing_bytes
    return round(gain / len(trial.addition.ops), 3), less_crossing, len(trial.gained)


def _ranked_suggestions(
    placer: WhatIfPlacer, ranked: list[WhatIf], before: Mapping[str, Outcome]
) -> Iterator[Suggestion]:
    so_far: dict[str, WhatIf] = {}
    suggested: set[tuple[str, str]] = set()
    for trial in progress.track(ranked, "Trying ops together"):
        target, ops = trial.addition.target, list(trial.addition.ops)
        if not suggested.isdisjoint(lacks := [(target, op) for op in ops]):
            continue
        suggested.update(lacks)
        above = so_far.get(target)
        so_far[target] = together = placer.run(trial.addition, above) if above else trial
        summary = f"With {listed(ops, 'and')}, {_describe_changes(before[target], trial.outcome)}."
        if above and together.outcome.regions < min(above.outcome.regions, trial.outcome.regions):
            summary += f" With those above too, {counted(together.outcome.regions, 'region')}."
        outcomes = before[target], trial.outcome, together.outcome
        yield Suggestion(target, ops, trial.gained, summary, *outcomes, trial.caveat)


def _describe_changes(before: Outcome, after: Outcome) -> str:
    changes = []
    if after.regions != before.regions:
        start = counted(before.regions, "region becomes", "regions become")
        changes.append(f"{start} {after.regions}")
    if (saved := before.copies - after.copies) > 0:
        changes.append(counted(saved, "copy goes", "copies go"))
    elif saved:
        changes.append(counted(-saved, "copy comes", "copies come"))
    if less := before.crossing_bytes - after.crossing_bytes:
        changes.append(f"{decimal(abs(less))} {'less' if less > 0 else 'more'} crosses")
    if abs(after.operation_share - before.operation_share) >= _NOTABLE_SHARE:
        old, new = percent(before.operation_share), percent(after.operation_share)
        changes.append(f"its share of the arithmetic goes from {old} to {new}")
    return listed(changes, "and") or f"the model still has {counted(after.regions, 'region')}"
