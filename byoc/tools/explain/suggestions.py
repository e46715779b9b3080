"""What to implement next. No prediction is an estimate: the model is placed again for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.filesize import decimal

from byoc.building.build import Build
from byoc.support import progress
from byoc.support.wording import counted, percent
from byoc.tools.explain.graph import PlacedGraph
from byoc.tools.explain.splits import obstacles_of
from byoc.tools.explain.trials import Addition, Outcome, WhatIf, WhatIfPlacer
from core_ir.graph import IRModule
from core_ir.near_miss import listed

_MOST_OPS_AT_ONCE = 3
_MOST_COMBINATIONS = 4
_NOTABLE_SHARE = 0.005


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
    """The best first. With no target, they are for the host."""
    trials = WhatIfPlacer(build, module, graph)
    names = [candidate.name for candidate in build.target_set.targets or (build.target_set.host,)]
    before = {name: Outcome.of(trials.baseline, name) for name in names}
    declined = trials.baseline.declined
    lacks = dict.fromkeys((r.target, r.node.op) for r in declined if r.target in names)
    alone = {lack: trials.of_one_op(*lack) for lack in progress.track(lacks, "Trying ops")}
    found = [trial for trial in alone.values() if trial.gained]
    found += _combinations(trials, alone, before)
    found.sort(key=lambda trial: _merit(before[trial.addition.target], trial), reverse=True)
    return list(_accumulated(trials, found, before))


def _combinations(
    trials: WhatIfPlacer, alone: Mapping[tuple[str, str], WhatIf], before: Mapping[str, Outcome]
) -> Iterator[WhatIf]:
    """A few ops that lie between two regions, if together they save more than each does."""
    blocking = Counter(
        (target, ops)
        for target, nodes in obstacles_of(trials.baseline)
        if 1 < len(ops := tuple(sorted({node.op for node in nodes}))) <= _MOST_OPS_AT_ONCE
        and all((target, op) in alone for op in ops)
    )
    for (target, ops), _ in blocking.most_common(_MOST_COMBINATIONS):
        singles = [alone[target, op] for op in ops]
        with_rules = frozenset(op for single in singles for op in single.addition.with_rules)
        trial = trials.run(Addition(target, ops, with_rules))
        if _saved(before[target], trial) > sum(_saved(before[target], s) for s in singles):
            yield trial


def _saved(before: Outcome, trial: WhatIf) -> int:
    return max(before.regions - trial.outcome.regions, 0)


def _merit(before: Outcome, trial: WhatIf) -> tuple[float, int, int]:
    """For each op, the share of the arithmetic that moves plus the share of the regions saved."""
    after = trial.outcome
    gain = after.operation_share - before.operation_share + _saved(before, trial) / before.regions
    less_crossing = before.crossing_bytes - after.crossing_bytes
    return round(gain / len(trial.addition.ops), 3), less_crossing, len(trial.gained)


def _accumulated(
    trials: WhatIfPlacer, ranked: list[WhatIf], before: Mapping[str, Outcome]
) -> Iterator[Suggestion]:
    so_far: dict[str, WhatIf] = {}
    suggested: set[tuple[str, str]] = set()
    for trial in progress.track(ranked, "Trying ops together"):
        target, ops = trial.addition.target, list(trial.addition.ops)
        if not suggested.isdisjoint(lacks := [(target, op) for op in ops]):
            continue
        suggested.update(lacks)
        above = so_far.get(target)
        so_far[target] = together = trials.run(trial.addition, above) if above else trial
        summary = f"With {listed(ops, 'and')}, {_changes(before[target], trial.outcome)}."
        if above and together.outcome.regions < min(above.outcome.regions, trial.outcome.regions):
            summary += f" With those above too, {counted(together.outcome.regions, 'region')}."
        outcomes = before[target], trial.outcome, together.outcome
        yield Suggestion(target, ops, trial.gained, summary, *outcomes, trial.caveat)


def _changes(before: Outcome, after: Outcome) -> str:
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
