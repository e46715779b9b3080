"""Keeping an op that is a function in one piece, for a target that wants it so."""

from collections.abc import Callable

from byoc.backend import Rule
from byoc.frontend.functions import KEPT_WHOLE, IsKeptWhole
from byoc.placement.match import RuleMatcher
from byoc.placement.targets import TargetSet, ops_of
from core_ir.graph import IRModule, Origin


def read_for_targets(read: Callable[[IsKeptWhole], IRModule], target_set: TargetSet) -> IRModule:
    """Read a model with those calls left opaque that a target names, and then claims.

    The others are inlined while reading, where they can still take part in folding and in
    simplification. So the model is read again whenever a target declines one.
    """
    rules = [
        rule for target in target_set.targets for rule in target.rules if isinstance(rule, Rule)
    ]
    named = {op for rule in rules for op in ops_of(rule.pattern)}
    listing = [each.target for each in target_set.targets if each.target.ops is not None]
    declined: set[Origin] = set()

    def is_kept_whole(op: str, origin: Origin) -> bool:
        is_named = op in named or any(target.allows(op) for target in listing)
        return is_named and origin not in declined

    while True:
        module = read(is_kept_whole)
        whole = [n for n in module.main.all_nodes if n.foreign and n.foreign.reason == KEPT_WHOLE]
        claims = RuleMatcher(module.main, target_set.targets, target_set).claims if whole else {}
        left = {origin for node in whole if node not in claims for origin in node.origins}
        if left <= declined:
            return module
        declined |= left
