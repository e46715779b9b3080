"""`require=`: the demand that one target take the whole model."""

from byoc.placement.partition import Partitioned
from byoc.placement.targets import TargetSet
from byoc.report import by_reason, rejections_of
from byoc.support.wording import counted, tally
from core_ir.errors import OptionError, UnsupportedError

_MOST_REASONS = 12


def require_known_target(target_set: TargetSet, target: str | None) -> None:
    if target is not None and not target_set.has(target):
        raise OptionError(
            f"cannot require {target!r}, which is not in this build."
            f" It has: {', '.join(target_set.backends)}."
        )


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
