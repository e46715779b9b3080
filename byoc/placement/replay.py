"""Placing a model as a plan says, or saying where the two part ways."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from byoc.passes.manager import PassManager
from byoc.placement.partition import Partitioned, partition
from byoc.placement.place import Declined
from byoc.placement.plan import FORMAT_VERSION, Part, Plan, SearchOutcome
from byoc.placement.targets import Assignment, TargetSet
from byoc.target import Target
from core_ir.errors import OptionError
from core_ir.graph import EXECUTOR_OPS, IRModule


@dataclass(frozen=True)
class PartitionInput:
    module: IRModule
    """It has been through `with_origins`."""
    target_set: TargetSet
    executor: str
    shapes: Mapping[str, Sequence[int]]
    strict: bool
    pass_manager: PassManager

    def place(self, assigned: Assignment | None, *, is_final: bool = False) -> Partitioned:
        """Greedily, if there is no assignment. Only the final placement's IR is dumped."""
        target_set = replace(self.target_set, assigned=assigned) if assigned else self.target_set
        apart = target_set.host.name if self.executor == "debug" else None
        return partition(
            self.module, target_set, self.pass_manager if is_final else PassManager(), apart
        )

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


_MISFITS_SHOWN = 8


def targets_needed(plan: Plan) -> list[Target]:
    """Those of the plan's targets that it uses. The others need not even be installed."""
    used = {*plan.nodes.values(), Target.of(plan.host).name}
    return [target for target in map(Target.of, plan.targets) if target.name in used]


def replay(plan: Plan, partition_input: PartitionInput) -> Partitioned:
    targets, target_set = plan.nodes, partition_input.target_set
    if strangers := list(_strangers(plan, node_names(partition_input.module), target_set)):
        _refuse([*other_shapes(plan, partition_input), *strangers])
    parts = {name: part for part in plan.parts for name in part.nodes}

    def why(name: str, refused: str) -> str:
        part, chosen = parts[name], targets[name]
        if chosen not in part.ms or refused not in part.ms:
            return ""
        there, here = part.cost_text(chosen), part.cost_text(refused)
        return f": timed alone, its part takes {there} there and {here} here"

    partitioned = partition_input.place(Assignment(targets, why), is_final=True)
    if unplaced := list(_unplaced(targets, partitioned, target_set)):
        _refuse([*other_shapes(plan, partition_input), *unplaced])
    return partitioned


def other_shapes(plan: Plan, partition_input: PartitionInput) -> Iterator[str]:
    for param in partition_input.module.main.params:
        if plan.shapes.get(param.name, param.shape) != param.shape:
            shape = list(plan.shapes[param.name])
            yield f"the plan was made for {param.name!r} of shape {shape}, and it is {param.type}"


def plan_of(greedy: Partitioned, partition_input: PartitionInput) -> Plan:
    """A plan without costs, with a part for each region."""
    targets = dict.fromkeys(
        node_names(partition_input.module), partition_input.target_set.host.name
    )
    targets |= targets_in(greedy, partition_input.target_set)
    if (
        partition_input.place(Assignment(targets)).module.functions.keys()
        != greedy.module.functions.keys()
    ):
        raise OptionError(
            "no plan gives this greedy placement, which divides an ONNX node among targets."
            " A search makes only placements that a plan can hold"
        )
    groups = [*([o.node for o in region.origins] for region in greedy.module.regions), [*targets]]
    parts = ({name: targets.pop(name) for name in group if name in targets} for group in groups)
    return partition_input.plan([Part(nodes=nodes) for nodes in parts if nodes])


def node_names(module: IRModule) -> list[str]:
    """The ONNX nodes that a plan must place."""
    nodes = [node for node in module.main.all_nodes if node.op not in EXECUTOR_OPS]
    return list(dict.fromkeys(origin.node for node in nodes for origin in node.origins))


def targets_in(partitioned: Partitioned, target_set: TargetSet) -> dict[str, str]:
    """Where each ONNX node went. One that is divided counts for the host last of all."""
    names = list(target_set.backends)
    ranked = sorted(
        partitioned.module.regions,
        key=lambda region: (region.target == target_set.host.name, names.index(str(region.target))),
    )
    return {o.node: str(region.target) for region in reversed(ranked) for o in region.origins}


def _strangers(plan: Plan, names: list[str], target_set: TargetSet) -> Iterator[str]:
    """What the plan and the build do not have in common."""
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
