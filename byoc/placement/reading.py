"""Reading a model for a set of targets, whose claims decide what stays opaque, and its types."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from onnx import ModelProto, TypeProto

from byoc.backend import Backend, EachOp, Rule
from byoc.frontend.contrib import ONNXRUNTIME_OPS
from byoc.frontend.qlinear import QLINEAR_OPS
from byoc.frontend.queries import BackendQueries
from byoc.passes.decoders import DECODER_OPS
from byoc.placement.composites import is_divisible, parts_in
from byoc.placement.match import Claim, RuleMatcher
from byoc.placement.targets import TargetSet, ops_of
from core_ir.graph import IRModule, Node, Origin, Value
from core_ir.types import Array
from json_runtime.plugin.errors import blaming

_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


def read_for_targets(
    read: Callable[[BackendQueries], IRModule], target_set: TargetSet, needs_fixed_sizes: bool
) -> IRModule:
    """Read a model so that the targets get the opaque nodes that they claim, as the file has them.

    A call that a target names is left whole, and an opaque node keeps its declared sizes. Where no
    target then claims it, the model is read again: the call is inlined, so that it takes part in
    folding, and the sizes are left to the run, unless the executor `needs_fixed_sizes`.
    """
    targets = target_set.targets
    rules = [rule for target in targets for rule in target.rules if isinstance(rule, Rule)]
    named = {op for rule in rules for op in ops_of(rule.pattern)}
    has_checks = any(isinstance(rule, EachOp) for target in targets for rule in target.rules)
    listing = [each.target for each in targets if each.target.ops is not None]
    runners = {name: b for name, b in target_set.backends.items() if _runs_onnx(b)}
    kept: set[Origin] = set()
    declined: set[Origin] = set()

    def is_kept(origin: Origin, may_be_wanted: bool) -> bool:
        if may_be_wanted:
            kept.add(origin)
        return may_be_wanted and origin not in declined

    def is_named(op: str) -> bool:
        return op in named or any(target.allows(op) for target in listing)

    def is_wanted(node: Node, claim: Claim | None) -> bool:
        """Whether a target claims it. One that takes any op does better with a quantised group."""
        if claim and node.op in QLINEAR_OPS and not is_named(node.op):
            with blaming(claim.target, f"checking {node}"):
                stranger = replace(node, op="unknown::Op")
                return isinstance(claim.rule, EachOp) and not claim.rule.check(stranger)
        return claim is not None

    def is_kept_whole(op: str, origin: Origin) -> bool:
        return is_kept(origin, is_named(op) or (op in ONNXRUNTIME_OPS and has_checks))

    def keeps_declared_sizes(origin: Origin) -> bool:
        return needs_fixed_sizes or is_kept(origin, any(t.name not in runners for t in targets))

    def result_types(
        model: ModelProto, feeds: Mapping[str, Array] | None
    ) -> Mapping[str, TypeProto] | None:
        for name, backend in runners.items():
            with blaming(name, "typing an opaque node"):
                if (types := backend.result_types(model, feeds)) is not None:
                    return types
        return None

    queries = BackendQueries(is_kept_whole, keeps_declared_sizes, result_types if runners else None)
    while True:
        module = read(queries)
        whole = [n for n in module.main.all_nodes if n.foreign and kept.intersection(n.origins)]
        claims = RuleMatcher(module.main, targets, target_set).claims if whole else {}
        left = {o for node in whole if not is_wanted(node, claims.get(node)) for o in node.origins}
        if left <= declined:
            return module
        declined |= left


def wanted_apart(target_set: TargetSet, apart: IRModule, grouped: IRModule) -> set[Value]:
    """The results of the nodes that quantised grouping must leave as the file has them.

    Those are what a pattern matches, and each divisible group of which a target claims the op with
    a quantiser, unless that target or an earlier one takes the group whole.
    """
    targets = target_set.targets
    claims = RuleMatcher(apart.main, targets, target_set).claims
    if not any(node.op in _QUANTISERS for node in claims):
        return set()
    whole = RuleMatcher(grouped.main, targets, target_set).claims
    producers = {value: node for node in apart.main.all_nodes for value in node.outputs}

    def is_wanted(group: Node) -> bool:
        parts = parts_in(producers, group)
        for name in (target.name for target in targets):
            if group in whole and whole[group].target == name:
                return False
            taken = [p.op in _QUANTISERS for p in parts if p in claims and claims[p].target == name]
            if any(taken) and (not all(taken) or len(taken) == len(parts)):
                return True
        return False

    matched = {v for node, claim in claims.items() if claim.match.nodes[1:] for v in node.outputs}
    groups = {group.output: group for group in filter(is_divisible, grouped.main.all_nodes)}
    return (matched - groups.keys()) | {v for v, group in groups.items() if is_wanted(group)}


def wanted_long_hand(
    target_set: TargetSet, planned: Mapping[str, str], before: IRModule, after: IRModule
) -> set[Value]:
    """The results of the idioms that must stay as the file spells them.

    Those are the ones that pins or a plan divide, and each of which a target claims a part, unless
    that target or an earlier one takes the op whole.
    """
    targets, old = target_set.targets, set(before.main.all_nodes)
    parts, whole = (RuleMatcher(m.main, targets, target_set).claims for m in (before, after))
    takers = {(o, claim.target) for node, claim in parts.items() for o in node.origins}

    def is_wanted(node: Node) -> bool:
        homes = (target_set.pins.get(o.node) or planned.get(o.node) for o in node.origins)
        if len(set(homes)) > 1:
            return True
        for name in (target.name for target in targets):
            if node in whole and whole[node].target == name:
                return False
            if any((origin, name) in takers for origin in node.origins):
                return True
        return False

    made = (node for node in after.main.all_nodes if node.op in DECODER_OPS and node not in old)
    return {node.output for node in made if is_wanted(node)}


def _runs_onnx(backend: Backend) -> bool:
    return type(backend).result_types is not Backend.result_types
