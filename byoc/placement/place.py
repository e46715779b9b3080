"""Giving every node a target, and turning what rules matched into fused nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from byoc.backend import Rule
from byoc.passes.layout import cancel_transpositions
from byoc.placement.composites import offer_whole_then_in_parts
from byoc.placement.match import Claim, RuleMatcher, is_unplaced
from byoc.placement.outline import extract
from byoc.placement.remarks import Declined, FellBack, Remark
from byoc.placement.targets import Candidate, TargetSet
from byoc.support.wording import and_more
from core_ir.errors import OptionError, UnsupportedError
from core_ir.graph import FUSED, Function, IRModule, Node, Value
from core_ir.pattern import Match
from core_ir.rewrite import map_functions


def place(
    module: IRModule,
    target_set: TargetSet,
    on_remarks: Callable[[list[Remark]], None] = lambda _: None,
) -> IRModule:
    """Give each node a target. `on_remarks` is told the reasons, and changes nothing."""
    declined: list[Declined] = []
    fell_back: list[FellBack] = []
    for tier in target_set.tiers:
        if not any(map(is_unplaced, module.main.all_nodes)):
            break
        module, taken = _place_on(tier, module, target_set, declined)
        if tier[0] is target_set.fallback:
            fell_back = [FellBack(node) for node in taken if not target_set.pins_on(node)]
    _require_all_placed(module.main, declined, target_set)
    on_remarks([*_not_taken_later(declined, module.main), *fell_back])
    return module


def _place_on(
    tier: tuple[Candidate, ...], module: IRModule, target_set: TargetSet, declined: list[Declined]
) -> tuple[IRModule, list[Node]]:
    """Place what a tier takes, list those nodes, and add the tier's reasons to `declined`.

    What it takes rewritten or channels last is placed first. The transpositions and reshapes that
    this adds then cancel where they can, and are offered with the rest.
    """
    taken: list[Node] = []
    module, matcher = offer_whole_then_in_parts(module, tier, target_set)
    while matcher.adapted:
        placed = [n for n, claim in matcher.claims.items() if claim.match.root in matcher.adapted]
        taken += placed
        declined += _declined(matcher, placed)
        module = matcher.adaptation.applied(module, set(matcher.free_nodes()))
        module = map_functions(module, partial(_with_claims, matcher.adapted))
        module, matcher = offer_whole_then_in_parts(cancel_transpositions(module), tier, target_set)
    declined += _declined(matcher, matcher.declined)
    _require_pins(matcher, tier, target_set)
    return map_functions(module, partial(_with_claims, matcher.claims)), [*taken, *matcher.claims]


def leaves(node: Node) -> tuple[Node, ...]:
    """The nodes that a rule matched, if this is a fused node, or else the node itself."""
    return node.bodies[0].nodes if node.op == FUSED else (node,)


def _declined(matcher: RuleMatcher, nodes: Iterable[Node]) -> Iterator[Declined]:
    for node in nodes:
        reasons = matcher.declined.get(node, {})
        yield from (Declined(node, target, reason) for target, reason in reasons.items())


def _not_taken_later(declined: list[Declined], main: Function) -> list[Declined]:
    """Drop the refusals of nodes that the same backend then took as the host or the fallback."""
    placed = {
        (leaf.op, leaf.origins, node.target) for node in main.all_nodes for leaf in leaves(node)
    }
    return [d for d in declined if (d.node.op, d.node.origins, d.target) not in placed]


def _with_claims(claims: Mapping[Node, Claim], function: Function) -> Function:
    nodes = []
    for node in function.nodes:
        if (claim := claims.get(node)) is None:
            nodes.append(node)
        elif node is claim.match.root:
            placed = _fused(claim.rule, claim.match) if isinstance(claim.rule, Rule) else node
            nodes.append(replace(placed, target=claim.target))
    return replace(function, nodes=tuple(nodes))


def _fused(rule: Rule, match: Match) -> Node:
    params = [(Value(name, value.type), value) for name, value in match.inputs.items()]
    body = extract(rule.name, params, match.nodes, match.root.outputs)
    inputs = tuple(match.inputs.values())
    return Node(FUSED, inputs, match.root.outputs, {"rule": rule.name}, body.origins, (body,))


def _require_pins(matcher: RuleMatcher, tier: tuple[Candidate, ...], target_set: TargetSet) -> None:
    """Fail once a pinned node's target has had its last chance."""
    tiers = target_set.tiers
    later = {candidate.name for rest in tiers[tiers.index(tier) + 1 :] for candidate in rest}
    for node in matcher.free_nodes():
        for name, target in target_set.pins_on(node):
            if target in matcher.declined[node] and target not in later:
                origin = next(origin for origin in node.origins if origin.node == name)
                reason = matcher.declined[node][target].text + offered_as(node, origin.op)
                raise OptionError(f"cannot pin {name!r} to {target!r}: {reason}")


def offered_as(node: Node, onnx_op: str) -> str:
    """The suffix " (offered as Op)" for a reason, if the node is not the op that the file has."""
    return "" if node.op.rpartition("::")[2] == onnx_op else f" (offered as {node.op})"


def _require_all_placed(main: Function, declined: list[Declined], target_set: TargetSet) -> None:
    unplaced: dict[str, list[Node]] = {}
    for node in filter(is_unplaced, main.all_nodes):
        unplaced.setdefault(node.op, []).append(node)
    if not unplaced:
        return
    and_no_fallback = "" if target_set.fallback else f", and {target_set.no_fallback}"
    lines = [f"no backend takes these ops{and_no_fallback}"]
    for op, nodes in unplaced.items():
        first = nodes[0]
        where = f" at {first.origins[0].node!r}" if first.origins else ""
        lines.append(f"  {op}{where}{and_more(nodes)}")
        reasons = {e.target: e.reason.text for e in declined if e.node.outputs == first.outputs}
        lines += [f"    {target}: {reason}" for target, reason in reasons.items()]
        if first.foreign and not any(first.foreign.reason in line for line in reasons.values()):
            lines.append(f"    ({first.foreign.reason})")
    raise UnsupportedError("\n".join(lines))
