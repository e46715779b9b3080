"""Placing a model again, as if a target took more ops."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

from byoc.backend import Rule
from byoc.building.build import Build
from byoc.placement.targets import Candidate, TargetSet
from byoc.target import Target
from byoc.tools.explain.graph import PlacedGraph, bytes_of
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.graph import IRModule
from core_ir.rewrite import origins_of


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
            crossing_bytes=bytes_of(value for value, _ in graph.crossings),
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
    addition: Addition
    target_set: TargetSet
    outcome: Outcome
    gained: list[str]
    caveat: str | None


class WhatIfPlacer:
    """All are greedy, since a search cannot time kernels that nobody has written."""

    def __init__(self, build: Build, module: IRModule, graph: PlacedGraph) -> None:
        self._build, self._module = build, module
        is_greedy = not (build.strategy.search or build.strategy.plan)
        self.baseline = graph if is_greedy else self._placed(build.target_set)
        self._caveat = None if is_greedy else "Both figures are the greedy strategy's."

    def of_one_op(self, target: str, op: str) -> WhatIf:
        """If `ops=` held the op back, the target's own rules for it are tried first."""
        if not _candidate(self._build.target_set, target).target.allows(op):
            trial = self.run(Addition(target, (op,), frozenset()))
            if trial.gained:
                return trial
        return self.run(Addition(target, (op,), frozenset([op])))

    def run(self, addition: Addition, on_top_of: WhatIf | None = None) -> WhatIf:
        target_set = on_top_of.target_set if on_top_of else self._build.target_set
        target, caveat = addition.target, self._caveat
        candidate = _extended(_candidate(target_set, target), addition)
        try:
            graph = self._placed(target_set := _with_candidate(target_set, candidate))
        except PluginError as error:  # a check met an op that it has never had to deal with
            caveat = f"This assumes that each region is accepted, since {error}"
            graph = self._placed(
                target_set := _with_candidate(target_set, _accepting_regions(candidate))
            )
        except (OptionError, UnsupportedError):  # it breaks a pin, or leaves a part that all lack
            unchanged = WhatIf(addition, target_set, Outcome.of(self.baseline, target), [], None)
            return on_top_of or unchanged
        had = {(n.op, n.origins) for n in self.baseline.nodes if n.target == target}
        new = [n for n in graph.nodes if n.target == target and (n.op, n.origins) not in had]
        gained = [origin.node for origin in origins_of(new)] or [n.outputs[0].name for n in new]
        return WhatIf(addition, target_set, Outcome.of(graph, target), gained, caveat)

    def _placed(self, target_set: TargetSet) -> PlacedGraph:
        return PlacedGraph(self._build.greedy_with(target_set).partition(self._module))


def _candidate(target_set: TargetSet, name: str) -> Candidate:
    return next(c for c in (*target_set.targets, target_set.host) if c.name == name)


def _with_candidate(target_set: TargetSet, new: Candidate) -> TargetSet:
    if not target_set.targets:
        return replace(target_set, host=new)
    return replace(
        target_set, targets=tuple(new if c.name == new.name else c for c in target_set.targets)
    )


def _extended(candidate: Candidate, addition: Addition) -> Candidate:
    ops, options = candidate.target.ops, candidate.target.options
    target = Target(candidate.name, None if ops is None else (*ops, *addition.ops), **options)
    rule = Rule.each_op(lambda node: node.op in addition.with_rules)
    return replace(candidate, target=target, rules=(*candidate.rules, rule))


def _accepting_regions(candidate: Candidate) -> Candidate:
    backend = copy.copy(candidate.backend)
    vars(backend)["check_region"] = lambda region: True
    return replace(candidate, backend=backend)
