"""How a build's placement is decided (greedily, by a search or by a plan), and `require=`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from byoc.frontend.contrib import ONNXRUNTIME_OPS
from byoc.frontend.queries import BackendQueries
from byoc.frontend.source import Shapes, Source, read_model
from byoc.placement.partition import Partitioned
from byoc.placement.plan import Plan, SearchSummary, check_destination, read_plan
from byoc.placement.replay import PartitionInput
from byoc.report import by_reason, rejections_of
from byoc.support.arguments import PathLike, optional_path
from byoc.support.wording import counted, tally
from byoc.target import Target
from core_ir.errors import OptionError, UnsupportedError
from core_ir.graph import IRModule, Origin

SearchResult: TypeAlias = tuple[Plan, SearchSummary, tuple[str, ...]]
"""The plan that a search found, how it went, and what to warn of."""
FindPlan: TypeAlias = Callable[[PartitionInput], SearchResult]
"""A search. It makes builds of its own, so it is handed in from above."""

_MOST_REASONS = 12


@dataclass(frozen=True)
class Strategy:
    """A search to run or a plan to replay. With neither, placement is greedy."""

    search: FindPlan | None = None
    plan: Plan | None = None
    save_plan: Path | None = None

    @classmethod
    def of(
        cls, search: FindPlan | None, plan: PathLike | None, save_plan: PathLike | None
    ) -> Strategy:
        """Check a build's arguments and read its plan, before a search spends minutes."""
        if search and plan is not None:
            raise OptionError("a plan is replayed with no search: give one or the other")
        source, destination = optional_path("plan", plan), optional_path("save_plan", save_plan)
        if destination:
            check_destination(destination)
        return cls(search, read_plan(source) if source else None, destination)

    def read(
        self, model: Source, shapes: Shapes, freeze: bool, queries: BackendQueries
    ) -> IRModule:
        """Read a model, with the plan's shapes if none are given and its sizes are still open."""
        if self.plan:
            is_kept_whole = partial(_is_kept_whole, self.plan, queries.is_kept_whole)
            queries = replace(queries, is_kept_whole=is_kept_whole)
        if shapes or not self.plan or (isinstance(model, IRModule) and not model.main.sizes):
            return read_model(model, shapes, freeze, queries)
        try:
            return read_model(model, self.plan.shapes, freeze, queries)
        except OptionError as error:
            raise OptionError(f"the plan's shapes do not fit the model: {error}") from None

    def partition(self, given: PartitionInput) -> Partitioned:
        """Partition, and save the plan if asked. A search ends by replaying its own plan."""
        plan, summary = self.plan, None
        warnings = tuple(given.other_shapes(plan)) if plan else ()
        if self.search:
            plan, summary, warnings = self.search(given)
        partitioned = given.replay(plan) if plan else given.place(None, is_final=True)
        if self.save_plan:
            (plan or given.plan_of(partitioned)).save(self.save_plan)
        return replace(partitioned, search=summary, warnings=warnings, is_planned=bool(plan))


def _is_kept_whole(
    plan: Plan, is_wanted: Callable[[str, Origin], bool], op: str, origin: Origin
) -> bool:
    """Also keep an op of onnxruntime's that a plan gives to the fallback, as older plans do."""
    named = {Target.of(target).name for target in (plan.host, *plan.targets)}
    is_on_fallback = op in ONNXRUNTIME_OPS and plan.nodes.get(origin.node) not in {None, *named}
    return is_on_fallback or is_wanted(op, origin)


def require_everything(partitioned: Partitioned, target: str | None) -> None:
    """Fail if any region is another target's, and say why each of its nodes is."""
    others = [region for region in partitioned.module.regions if region.target != target]
    if target is None or not others:
        return
    left = {origin: region.target for region in others for origin in region.origins}
    names = {origin.node for origin in left}
    said = [r for r in rejections_of(partitioned.remarks) if r.target == target and r.node in names]
    lines = [f"{group.subject}: {group.reason}" for group in by_reason(said)]
    lines[_MOST_REASONS:] = lines[_MOST_REASONS:] and ["... and more, which `byoc explain` lists"]
    names.difference_update(rejection.node for rejection in said)
    for taker in dict.fromkeys(region.target for region in others):
        if ops := [o.op for o, home in left.items() if home == taker and o.node in names]:
            lines.append(f"{tally(ops)}: went to {taker}, which is asked earlier")
    amount = counted(len(left), "node") if left else counted(len(others), "region")
    headline = f"the target {target!r} is required to take everything, but left {amount}"
    raise UnsupportedError("\n  ".join([headline, *lines]))
