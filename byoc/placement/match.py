"""Offering a function's unplaced nodes to backends: who claims what, and why the rest is left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from byoc.backend import EachOp, Reject, Rewrite, Rule
from byoc.placement.adaptation import Adaptation, Form, needs_conversion
from byoc.placement.devices import device_constraints
from byoc.placement.rewrites import Rewritten, possible_rewrites
from byoc.placement.targets import Candidate, Reason, TargetSet, ops_of
from core_ir.channels_last import is_channels_last
from core_ir.errors import PluginError
from core_ir.graph import EXECUTOR_OPS, Function, Node
from core_ir.pattern import Match, matches
from json_runtime.plugin.errors import blaming

_NO_RULE = Reason("no rule", "no rule for this op")


@dataclass(frozen=True)
class Claim:
    target: str
    rule: Rule | EachOp
    match: Match
    """Of the nodes as they were offered."""
    rewrite: Rewrite | None = None
    """The backend's rewrite that gave them, if one did."""


class RuleMatcher:
    """Matches each candidate's rules, in turn, on the nodes that the earlier ones left.
    It covers a function and its bodies."""

    def __init__(
        self, function: Function, tier: Sequence[Candidate], target_set: TargetSet
    ) -> None:
        self.function = function
        self.claims: dict[Node, Claim] = {}
        """By each of the function's nodes that the match stands for."""
        self.declined: dict[Node, dict[str, Reason]] = {}
        """The reason of each target that was asked about a node and did not take it."""
        self.adaptation = Adaptation(function)
        self.adapted: dict[Node, Claim] = {}
        """The claims that hold only once `adaptation` is applied, by each node of the match."""
        self._target_set = target_set
        self._constraints = device_constraints(function)
        # A pinned node goes first, before anyone takes a neighbour that its match needs.
        for candidate in tier if target_set.pins else ():
            self._ask(candidate, pinned_only=True)
        pinned = dict(self.claims)
        for candidate in tier:
            pinned = {n: claim for n, claim in pinned.items() if claim.target != candidate.name}
            reasons = {n: Reason("not offered", f"pinned to {c.target}") for n, c in pinned.items()}
            for node, reason in (reasons | self._ask(candidate, pinned_only=False)).items():
                self.declined.setdefault(node, {})[candidate.name] = reason

    def free_nodes(self) -> list[Node]:
        return [n for n in self.function.all_nodes if is_unplaced(n) and n not in self.claims]

    def _ask(self, candidate: Candidate, pinned_only: bool) -> dict[Node, Reason]:
        """Record the candidate's claims, and return why it leaves each other free node.

        It is offered the forms that it asks for, and again without those that it did not take.
        """
        free, adaptation = dict.fromkeys(self.free_nodes()), self.adaptation
        tried = possible_rewrites(candidate, adaptation.functions, free, adaptation.constant_names)
        failures = {each: each.refusal for each in tried if not each.nodes}
        withdrawn: dict[Node, Reason] = {}
        while True:
            rewrites = (each for each in tried if each not in failures)
            forms = adaptation.offer(free, rewrites, candidate.backend.channels_last, withdrawn)
            claims, reasons = self._match(candidate, forms, pinned_only)
            left = {node: (forms[node], why) for node, why in reasons.items()}
            failed = {
                form.rewritten: f"as for its {node.op}: {why}"
                for node, (form, why) in left.items()
                if form.rewritten and node.origins
            }
            unconverted = {
                form.channels_first: why
                for node, (form, why) in left.items()
                if needs_conversion(form.channels_first) and node is not form.channels_first
                if not pinned_only or self._target_set.pins_on(node)
            }
            if failed:
                failures |= failed
            elif unconverted:
                withdrawn |= unconverted
            else:
                break
        self._record(claims, forms)
        said = withdrawn | {form.channels_first: why for form, why in left.values()}
        return _with_failures({n: said[n] for n in free if n not in self.claims}, failures)

    def _match(
        self, candidate: Candidate, forms: Mapping[Node, Form], pinned_only: bool
    ) -> tuple[dict[Node, Claim], dict[Node, Reason]]:
        """Find the candidate's claim on each node that it is offered, or else its reason."""
        objections = {node: self._objection(node, form, candidate) for node, form in forms.items()}
        allowed = {node: form for node, form in forms.items() if not objections[node]}
        claims: dict[Node, Claim] = {}
        refusals: dict[Node, Reason] = {}
        for claim in sorted(_possible(candidate, allowed), key=lambda c: -len(c.match.nodes)):
            nodes = claim.match.nodes
            if not claims.keys().isdisjoint(nodes):
                continue
            if pinned_only and not any(map(self._target_set.pins_on, nodes)):
                continue
            if (reason := _refusal(claim)) is None:
                claims.update(dict.fromkeys(nodes, claim))
            elif reason is not _NO_RULE or nodes[0] not in refusals:  # a plain no says least
                refusals.update(dict.fromkeys(nodes, reason))
        no_match = {
            op: Reason("no match", f"the rule {rule.name!r} has this op, but does not match here")
            for rule in reversed(candidate.rules)
            if isinstance(rule, Rule)
            for op in ops_of(rule.pattern)
        }
        return claims, {
            node: objections[node] or refusals.get(node) or no_match.get(node.op, _NO_RULE)
            for node in forms
            if node not in claims
        }

    def _objection(self, node: Node, form: Form, candidate: Candidate) -> Reason | None:
        """Why the candidate is not even asked about this node, if it is not."""
        if is_channels_last(node) and not candidate.backend.channels_last:
            return Reason("not offered", "it is channels last, and the target is not")
        constraint = self._constraints.get(form.sources[-1])
        text = self._target_set.objection(node, candidate, constraint)
        return Reason("not offered", text) if text else None

    def _record(self, claims: Mapping[Node, Claim], forms: Mapping[Node, Form]) -> None:
        for node, claim in claims.items():
            form = forms[node]
            self.adaptation.take(node, form)
            if form.rewritten and not node.origins:  # it only rearranges, and may yet cancel
                continue
            claim = replace(claim, rewrite=form.rewritten.rewrite) if form.rewritten else claim
            self.claims |= dict.fromkeys(form.sources, claim)
            if node not in form.sources:
                self.adapted |= dict.fromkeys(claim.match.nodes, claim)


def _possible(candidate: Candidate, allowed: Mapping[Node, Form]) -> Iterator[Claim]:
    """Every match among the nodes that the candidate may have, by rule and then by position."""
    for rule in candidate.rules:
        for root, form in allowed.items():
            if isinstance(rule, EachOp):
                yield Claim(candidate.name, rule, Match((root,)))
                continue
            for match in matches(rule.pattern, form.function, root):
                if all(node in allowed for node in match.nodes):
                    yield Claim(candidate.name, rule, match)


def _with_failures(
    reasons: dict[Node, Reason], failures: Mapping[Rewritten, str | None]
) -> dict[Node, Reason]:
    """Add to each node's reason why the rewrites of it do not hold."""
    for rewritten, failure in failures.items():
        for node in filter(reasons.__contains__, rewritten.replaced):
            note = f"; with the rewrite {rewritten.rewrite.name!r}, {failure}"
            if not reasons[node].text.endswith(note):
                reasons[node] = replace(reasons[node], text=reasons[node].text + note)
    return reasons


def is_unplaced(node: Node) -> bool:
    return node.target is None and node.op not in EXECUTOR_OPS


def _refusal(claim: Claim) -> Reason | None:
    """Run a claim's check, and return its reason for refusing. None means that it accepts."""
    rule, root = claim.rule, claim.match.root
    with blaming(claim.target, f"checking {root}"):
        if isinstance(rule, EachOp):
            return refusal_in(rule.check(root), _NO_RULE)
        if rule.check is None:
            return None
        plain_no = Reason("refused", f"the check of the rule {rule.name!r} said no")
        return refusal_in(rule.check(claim.match), plain_no)


def refusal_in(verdict: object, default: Reason) -> Reason | None:
    """The reason in a check's answer, or None if the answer is yes."""
    if verdict is None or isinstance(verdict, str):  # a forgotten `return`, or `Reject`
        raise PluginError(f"a check must answer True, False or Reject(reason), not {verdict!r}")
    if isinstance(verdict, Reject) and str(verdict.reason):
        return Reason("refused", str(verdict.reason))
    return None if verdict else default
