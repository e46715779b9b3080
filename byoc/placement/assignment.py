"""A target for each ONNX node, decided beforehand: what a search tries, and what a plan holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from core_ir.graph import Function, Node


@dataclass(frozen=True)
class Assignment:
    """A node is offered to its own target and to no other. Unlike a pin, this binds nobody: the
    host takes the nodes, and the parts of nodes, that their targets leave."""

    targets: Mapping[str, str]
    """By the node's name."""
    why: Callable[[str, str], str] = lambda name, refused: ""
    """What to add to the reason for which a node is not offered to a target."""
    _unnamed: Mapping[Node, frozenset[str]] = field(default_factory=dict)

    def over(self, function: Function) -> Assignment:
        """A node that stands for no ONNX node may go where one of its neighbours goes."""
        unnamed: dict[Node, frozenset[str]] = {}
        for body in function.with_bodies():
            nodes = [node for node in body.nodes if not node.origins]
            for node in (*nodes, *reversed(nodes)):
                readers = [r for value in node.outputs for r in body.readers.get(value, ())]
                near = [node, *body.sources(node), *readers]
                found = (unnamed.get(n, self.targets_of(n)) for n in near)
                unnamed[node] = frozenset().union(*found)
        return replace(self, _unnamed=unnamed)

    def targets_of(self, node: Node) -> frozenset[str]:
        named = (self.targets[o.node] for o in node.origins if o.node in self.targets)
        return self._unnamed.get(node) or frozenset(named)

    def objection(self, node: Node, target: str) -> str | None:
        targets = self.targets_of(node)
        if targets == {target} or (target in targets and not node.origins):
            return None
        other = next((o.node for o in node.origins if self.targets.get(o.node) != target), None)
        if other is None or other not in self.targets:
            return "the plan does not give it to this target"
        if target in targets:
            return f"it is one op with {other!r}, which the plan puts on {self.targets[other]}"
        return f"the plan puts it on {self.targets[other]}{self.why(other, target)}"
