"""What a build warns of: weights as inputs, stray floats, the fallback, idle targets and typos."""

from collections import Counter
from collections.abc import Iterator

from byoc.backend import Rule
from byoc.frontend.fallback import OWN_DOMAIN
from byoc.placement.partition import Partitioned
from byoc.placement.remarks import Declined, FellBack
from byoc.placement.targets import Candidate, TargetSet, ops_of
from byoc.support.wording import and_more, tally
from core_ir.graph import IRModule, Value
from core_ir.op import all_ops
from core_ir.ops.quantised import ROUNDING_OPS
from core_ir.rewrite import origins_of
from core_ir.types import HOST
from json_runtime.plugin.errors import did_you_mean, nearest

_REASONS_SHOWN = 3


def warnings_of(partitioned: Partitioned, target_set: TargetSet) -> list[str]:
    """List all that a build should warn of, given its placement."""
    return [
        *_weights_as_inputs(partitioned.module),
        *partitioned.warnings,
        *_fallen_back(partitioned, target_set),
        *idle_targets(partitioned, target_set),
        *misspelt_ops(partitioned.module, target_set),
    ]


def _weights_as_inputs(module: IRModule) -> Iterator[str]:
    if weights := [name for name, default in module.defaults.items() if default.data.size > 1]:
        yield (
            f"the model lists weights among its inputs ({weights[0]!r}{and_more(weights)}), so they"
            " cannot be folded, packed or matched as constants. If no run will replace them, build"
            " with freeze=True or --freeze"
        )


def floats_between_integers(simplified: IRModule) -> Iterator[str]:
    """Warn of the ops that are asked for TensorFlow Lite's bits, but are worked in floats."""
    dequantised: set[Value] = set()
    left = []
    for node in simplified.main.all_nodes:
        is_after = node.op == "DequantizeLinear" or not dequantised.isdisjoint(node.operands)
        dequantised.update(value for value in node.outputs if is_after and value.dtype.is_float)
        interpolates = node.op == "QResize" and node.attrs["mode"] != "nearest"
        if "rounding" in node.attrs and node.op in ROUNDING_OPS and (is_after or interpolates):
            left.append(node)
    if left:
        yield (
            f"{left[0]}{and_more(left)} rounds what was worked out in floats, so it needs floating"
            " point and may not give TensorFlow Lite's bits"
        )


def _fallen_back(partitioned: Partitioned, target_set: TargetSet) -> Iterator[str]:
    nodes = [remark.node for remark in partitioned.remarks if isinstance(remark, FellBack)]
    grouped = [node for node in nodes if node.op.startswith(f"{OWN_DOMAIN}::")]
    ops = [node.op for node in nodes if node not in grouped] + [o.op for o in origins_of(grouped)]
    if ops and target_set.fallback:
        yield f"the fallback {target_set.fallback.name!r} runs what the host lacks: {tally(ops)}"


def idle_targets(partitioned: Partitioned, target_set: TargetSet) -> Iterator[str]:
    """Say why a target has no region. A plan's choice, and a failure that has its own warning,
    count only if they leave a device idle."""
    open_inputs = [p.name for p in partitioned.module.main.params if not p.type.is_static]
    busy = {region.target for region in partitioned.module.regions}
    failed = {name for name, _ in target_set.exclusions}
    for target in (target for target in target_set.targets if target.name not in busy):
        if not target.backend.takes_symbolic_sizes and open_inputs:
            yield (
                f"the target {target.name!r} got nothing. It takes only fixed sizes: fix those of"
                f" the input {open_inputs[0]!r} with shapes= or --shape"
            )
        elif (device := target.backend.device) != HOST:
            why = _why_idle(partitioned, target.name)
            yield f"the target {target.name!r} has no code for the device {device!r}: {why}"
        elif not partitioned.is_planned and target.name not in failed:
            yield f"the target {target.name!r} takes no node: {_why_idle(partitioned, target.name)}"


def _why_idle(partitioned: Partitioned, target: str) -> str:
    declined = (r for r in partitioned.remarks if isinstance(r, Declined) and r.target == target)
    counts = Counter(f"{remark.node.op} ({remark.reason})" for remark in declined)
    if counts:
        shown = ", ".join(reason for reason, _ in counts.most_common(_REASONS_SHOWN))
        rest = ", and more that the report lists" if len(counts) > _REASONS_SHOWN else ""
        return f"it declined {shown}{rest}"
    if partitioned.module.regions:
        return "each node went to an earlier target, or matches none of its rules"
    return "the model computes nothing at run time"


def misspelt_ops(module: IRModule, target_set: TargetSet) -> Iterator[str]:
    for target in target_set.targets:
        yield from _in_patterns(target)
        yield from _in_list(target, module)


def _in_patterns(target: Candidate) -> Iterator[str]:
    """Warn of undefined ops in rules. Those are offered only with a domain, as in "acme::Mix"."""
    for rule in (rule for rule in target.rules if isinstance(rule, Rule)):
        for op in sorted(op for op in ops_of(rule.pattern) - all_ops().keys() if "::" not in op):
            yield (
                f"the rule {rule.name!r} of {target.name!r} names {op!r}, which is never offered. "
                + (_hint(op) or "An op that byoc does not define needs its domain: 'ai.onnx::Op'")
            )


def _in_list(target: Candidate, module: IRModule) -> Iterator[str]:
    """Warn of names in `ops=` that look misspelt. Any other may be an op without its domain."""
    if not (undefined := set(target.target.ops or ()) - all_ops().keys()):
        return
    nodes = (node for function in module.functions.values() for node in function.all_nodes)
    present = {node.op.rpartition("::")[2] for node in nodes}
    for op in sorted(undefined - present):
        if "::" not in op and (hint := _hint(op)):
            yield f"ops= of {target.name!r} lists {op!r}, which is never offered. {hint}"


def _hint(op: str) -> str:
    return did_you_mean(nearest(op, all_ops(), cutoff=0.85))
