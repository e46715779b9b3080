"""Running a backend's own rewrites, each on one match, with the model left as it is."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from byoc.backend import Reject, Rewrite
from byoc.placement.targets import Candidate
from core_ir.errors import PluginError
from core_ir.evaluate import evaluate_op
from core_ir.graph import Constant, Function, Node, Value
from core_ir.names import UniqueNames
from core_ir.pattern import Match, matches
from core_ir.rewrite import Site, constants_replaced, defining, origins_of, without_dead_nodes
from json_runtime.plugin.errors import blaming

_REARRANGEMENTS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity")


@dataclass(frozen=True, eq=False)
class Rewritten:
    """What one of a backend's rewrites would put in place of one match."""

    rewrite: Rewrite
    replaced: tuple[Node, ...]
    nodes: tuple[Node, ...] = ()
    """Those that the backend must take have the match's origins. The others only rearrange."""
    refusal: str | None = None
    """Why there are no nodes, if there are none."""

    @property
    def baked(self) -> Iterable[str]:
        return constants_replaced(self.replaced, self.nodes)


def possible_rewrites(
    candidate: Candidate, functions: Sequence[Function], free: Container[Node], names: UniqueNames
) -> list[Rewritten]:
    """Run a backend's rewrites on each match among the free nodes. The longest come first."""
    found = [
        _run(candidate.name, rewrite, match, _FoldingSite(function, match.root, names))
        for rewrite in candidate.rewrites
        for function in functions
        for match in _free_matches(rewrite, function, free)
    ]
    return sorted(found, key=lambda each: -len(each.replaced))


def _free_matches(rewrite: Rewrite, function: Function, free: Container[Node]) -> Iterator[Match]:
    # What adapting a model added has no origin. It is never rewritten, so adapting comes to an end.
    for root in (node for node in function.nodes if node in free and node.origins):
        found = matches(rewrite.pattern, function, root)
        yield from (match for match in found if all(node in free for node in match.nodes))


def _run(target: str, rewrite: Rewrite, match: Match, site: Site) -> Rewritten:
    with blaming(target, f"rewriting {match.root} by {rewrite.name!r}"):
        given: Any = rewrite.replace(site, match)
        if isinstance(given, Reject):
            return Rewritten(rewrite, match.nodes, refusal=str(given.reason))
        results = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(result, Value) for result in results):
            raise PluginError(f"a rewrite must give values or Reject(reason), not {given!r:.60}")
    outputs = match.root.outputs
    new, old = (", ".join(str(value.type) for value in values) for values in (results, outputs))
    if new != old:
        return Rewritten(rewrite, match.nodes, refusal=f"it gives {new}, not {old}")
    body = Function(rewrite.name, (), tuple(defining(site, results, outputs)), outputs)
    nodes = without_dead_nodes(body).nodes
    essential = [node for node in nodes if node.op not in _REARRANGEMENTS] or nodes
    origins = origins_of(match.nodes)
    credited = (replace(node, origins=origins if node in essential else ()) for node in nodes)
    return Rewritten(rewrite, match.nodes, tuple(credited))


class _FoldingSite(Site):
    """Computes at once what reads only constants, so that a reshaped weight is still a weight."""

    def add(self, op: str, /, *inputs: Value | None, **attrs: Any) -> Value:
        node = self.node(op, inputs, attrs)
        arrays = [value.data if isinstance(value, Constant) else None for value in node.inputs]
        if node.sizes or not inputs or not all(isinstance(v, Constant) for v in node.operands):
            return node.output
        self.nodes.pop()
        (data,) = evaluate_op(op, arrays, node.attrs)
        return self.constant(f"{node.operands[0].name}.{op.lower()}", data)
