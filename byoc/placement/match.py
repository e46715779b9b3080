"""Offering a function's unplaced nodes to backends: who claims what, and why the rest is left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from byoc.backend import EachOp, Reject, Rule
from byoc.placement.devices import device_constraints
from byoc.placement.targets import Candidate, Reason, TargetSet, ops_of
from core_ir.errors import PluginError
from core_ir.graph import EXECUTOR_OPS, IF, WHILE, Function, Node
from core_ir.pattern import Match, matches
from json_runtime.plugin.errors import blaming

_NO_RULE = Reason("no rule", "no rule for this op")


@dataclass(frozen=True)
class Claim:
    target: str
    rule: Rule | EachOp
    match: Match


class RuleMatcher:
    """Matches each candidate's rules, in turn, on the nodes that the earlier ones left.
    It covers a function and its bodies."""

    def __init__(
        self, function: Function, tier: Sequence[Candidate], target_set: TargetSet
    ) -> None:
        self.function = function
        self.claims: dict[Node, Claim] = {}
        """By each node of the match."""
        self.declined: dict[Node, dict[str, Reason]] = {}
        """The reason of each target that was asked about a node and did not take it."""
        self._target_set = target_set
        self._constraints = device_constraints(function)
        bodies = [b for node in function.all_nodes if node.op in (IF, WHILE) for b in node.bodies]
        self._homes = {node: home for home in (function, *bodies) for node in home.nodes}
        # A pinned node goes first, before anyone takes a neighbour that its match needs.
        for candidate in tier if target_set.pins else ():
            self._ask(candidate, pinned_only=True)
        pinned = dict(self.claims)
        for candidate in tier:
            pinned = {n: claim for n, claim in pinned.items() if claim.target != candidate.name}
            for node, claim in pinned.items():
                reason = Reason("not offered", f"pinned to {claim.target}")
                self.declined.setdefault(node, {})[candidate.name] = reason
            self._explain(candidate, self._ask(candidate, pinned_only=False))

    def free_nodes(self) -> list[Node]:
        return [node for node in self.function.all_nodes if self._is_free(node)]

    def _is_free(self, node: Node) -> bool:
        return is_unplaced(node) and node not in self.claims

    def _ask(self, candidate: Candidate, pinned_only: bool) -> dict[Node, Reason]:
        """Record the candidate's claims, and return what its checks said of other nodes."""
        refusals: dict[Node, Reason] = {}
        for claim in sorted(self._possible(candidate), key=lambda claim: -len(claim.match.nodes)):
            nodes = claim.match.nodes
            if not all(map(self._is_free, nodes)):
                continue
            if pinned_only and not any(map(self._target_set.pins_on, nodes)):
                continue
            if (reason := _refusal(claim)) is None:
                self.claims.update(dict.fromkeys(nodes, claim))
            else:
                refusals.update(dict.fromkeys(nodes, reason))
        return refusals

    def _possible(self, candidate: Candidate) -> Iterator[Claim]:
        """Every match among the nodes that the candidate may have, by rule and then by position."""
        allowed = {node: None for node in self.free_nodes() if not self._objection(node, candidate)}
        for rule in candidate.rules:
            for root in allowed:
                if isinstance(rule, EachOp):
                    yield Claim(candidate.name, rule, Match((root,)))
                    continue
                for match in matches(rule.pattern, self._homes[root], root):
                    if all(node in allowed for node in match.nodes):
                        yield Claim(candidate.name, rule, match)

    def _objection(self, node: Node, candidate: Candidate) -> Reason | None:
        """Why the candidate is not even asked about this node, if it is not."""
        text = self._target_set.objection(node, candidate, self._constraints.get(node))
        return Reason("not offered", text) if text else None

    def _explain(self, candidate: Candidate, refusals: dict[Node, Reason]) -> None:
        """Record why the candidate left each node that is still free."""
        no_match = {
            op: Reason("no match", f"the rule {rule.name!r} has this op, but does not match here")
            for rule in reversed(candidate.rules)
            if isinstance(rule, Rule)
            for op in ops_of(rule.pattern)
        }
        for node in self.free_nodes():
            self.declined.setdefault(node, {})[candidate.name] = (
                self._objection(node, candidate)
                or refusals.get(node)
                or no_match.get(node.op, _NO_RULE)
            )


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
