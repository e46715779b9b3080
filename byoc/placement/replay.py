"""Replaying a plan, and making one from a placement."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from byoc.passes.manager import PassManager
from byoc.passes.state import update_in_place
from byoc.placement.partition import Partitioned, partition
from byoc.placement.plan import FORMAT_VERSION, Part, Plan, SearchOutcome
from byoc.placement.remarks import Declined
from byoc.placement.targets import Assignment, TargetSet
from byoc.target import Target
from core_ir.errors import OptionError
from core_ir.graph import EXECUTOR_OPS, IRModule

_MISFITS_SHOWN = 8


@dataclass(frozen=True)
class PartitionInput:
    """A module and its targets, ready to be placed greedily, by an assignment or by a plan."""

    module: IRModule
    """It has been through `with_origins`."""
    target_set: TargetSet
    executor: str
    shapes: Mapping[str, Sequence[int]]
    strict: bool
    pass_manager: PassManager

    def place(self, assigned: Assignment | None, *, is_final: bool = False) -> Partitioned:
        """Partition by an assignment, or else greedily. Only the final placement's IR is dumped."""
        target_set = replace(self.target_set, assigned=assigned) if assigned else self.target_set
        apart = target_set.host.name if self.executor == "debug" else None

        def place(module: IRModule, *, is_dumped: bool = is_final) -> Partitioned:
            manager = self.pass_manager if is_dumped else PassManager()
            return partition(module, target_set, manager, apart)

        module, stateless = self.module, replace(self.module, states={})
        if not module.states:
            return place(module)
        if self.executor == "aot":  # as in exported C, state is on the host and is written whole
            placed = place(stateless)
            return replace(placed, module=replace(placed.module, states=module.states))
        spared = set(target_set.pins)
        if target_set.targets:  # one that takes a Concat, but no Slice, keeps it
            before, after = (
                targets_in(place(each, is_dumped=False), target_set)
                for each in (stateless, update_in_place(module, spared))
            )
            spared.update(name for name, target in after.items() if before.get(name) != target)
        return place(update_in_place(module, spared))

    def plan(self, parts: Iterable[Part], verdict: SearchOutcome | None = None) -> Plan:
        inputs = (p for p in self.module.main.params if p.name not in self.module.defaults)
        fixed = {param.name: param.shape for param in inputs if param.type.is_static}
        shapes: Mapping[str, Sequence[Any]] = {**fixed, **self.shapes}
        return Plan(
            version=FORMAT_VERSION,
            host=str(self.target_set.host.target),
            targets=tuple(str(candidate.target) for candidate in self.target_set.targets),
            shapes={name: tuple(map(int, shape)) for name, shape in shapes.items()},
            search=verdict,
            parts=tuple(parts),
        )

    def replay(self, plan: Plan) -> Partitioned:
        """Partition as a plan says, or raise an error that lists where it does not fit."""
        targets, target_set = plan.nodes, self.target_set
        if mismatches := list(_mismatches(plan, node_names(self.module), target_set)):
            _refuse([*self.other_shapes(plan), *mismatches])
        parts = {name: part for part in plan.parts for name in part.nodes}

        def why(name: str, refused: str) -> str:
            part, chosen = parts[name], targets[name]
            if chosen not in part.ms or refused not in part.ms:
                return ""
            there, here = part.cost_text(chosen), part.cost_text(refused)
            return f": timed alone, its part takes {there} there and {here} here"

        partitioned = self.place(Assignment(targets, why), is_final=True)
        if unplaced := list(_unplaced(targets, partitioned, target_set)):
            _refuse([*self.other_shapes(plan), *unplaced])
        return partitioned

    def other_shapes(self, plan: Plan) -> Iterator[str]:
        """Warn of each input whose shape is not the one that the plan was made for."""
        for param in self.module.main.params:
            if plan.shapes.get(param.name, param.shape) != param.shape:
                planned = f"{param.name!r} of shape {list(plan.shapes[param.name])}"
                yield f"the plan was made for {planned}, and it is {param.type}"

    def plan_of(self, greedy: Partitioned) -> Plan:
        """Write a greedy placement as a plan without costs, with a part for each region."""
        targets = dict.fromkeys(node_names(self.module), self.target_set.host.name)
        targets |= targets_in(greedy, self.target_set)
        replayed = self.place(Assignment(targets)).module
        if replayed.functions.keys() != greedy.module.functions.keys():
            raise OptionError(
                "no plan gives this greedy placement, which divides an ONNX node among"
                " targets. A search makes only placements that a plan can hold"
            )
        groups = [*([o.node for o in r.origins] for r in greedy.module.regions), [*targets]]
        parts = ({name: targets.pop(name) for name in group if name in targets} for group in groups)
        return self.plan([Part(nodes=nodes) for nodes in parts if nodes])


def targets_needed(plan: Plan) -> list[Target]:
    """The targets that a plan gives nodes to. Its others need not even be installed."""
    used = {*plan.nodes.values(), Target.of(plan.host).name}
    return [target for target in map(Target.of, plan.targets) if target.name in used]


def node_names(module: IRModule) -> list[str]:
    """The ONNX nodes that a plan must place."""
    nodes = [node for node in module.main.all_nodes if node.op not in EXECUTOR_OPS]
    return list(dict.fromkeys(origin.node for node in nodes for origin in node.origins))


def targets_in(partitioned: Partitioned, target_set: TargetSet) -> dict[str, str]:
    """Find the target of each ONNX node. One that is divided counts for the host last of all."""
    names = list(target_set.backends)
    ranked = sorted(
        partitioned.module.regions,
        key=lambda region: (region.target == target_set.host.name, names.index(str(region.target))),
    )
    return {o.node: str(region.target) for region in reversed(ranked) for o in region.origins}


def _mismatches(plan: Plan, names: list[str], target_set: TargetSet) -> Iterator[str]:
    """Describe each target or node that the plan and the build do not have in common."""
    targets, present = plan.nodes, set(names)
    if (host := Target.of(plan.host).name) != target_set.host.name:
        yield f"its host is {host!r}, and this build's is {target_set.host.name!r}"
        return
    for target, name in {target: name for name, target in reversed(targets.items())}.items():
        if target not in target_set.backends:
            has = ", ".join(target_set.backends)
            yield f"it puts {name!r} on {target!r}, which is not in this build (it has {has})"
    for name in targets:
        if name not in present:
            yield f"it places {name!r}: the model has no such node, or it was simplified away"
    yield from (f"it has no target for the node {name!r}" for name in names if name not in targets)


def _unplaced(
    targets: Mapping[str, str], partitioned: Partitioned, target_set: TargetSet
) -> Iterator[str]:
    """Describe each node that did not go where the plan puts it."""
    found = targets_in(partitioned, target_set)
    declined = [remark for remark in partitioned.remarks if isinstance(remark, Declined)]
    reasons = {(o.node, d.target): d.reason.text for d in declined for o in d.node.origins}
    for name, target in targets.items():
        if (actual := found.get(name, target)) != target:
            reason = reasons.get((name, target), f"{actual!r} comes first. Name it as a target")
            yield f"it puts {name!r} on {target!r}, which does not take it: {reason}"


def _refuse(misfits: list[str]) -> NoReturn:
    hidden = len(misfits) - _MISFITS_SHOWN
    lines = misfits[:_MISFITS_SHOWN] + [f"and {hidden} more"] * (hidden > 0)
    raise OptionError("\n  ".join(["the plan does not fit; edit it, or search again:", *lines]))
