"""The backends of one build, in the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

from byoc import registry
from byoc.backend import Backend, EachOp, Rewrite, Rule
from byoc.placement.devices import DeviceConstraint
from byoc.support.arguments import DEFAULT_HOST
from byoc.target import Target
from core_ir.errors import OptionError, PluginError
from core_ir.graph import Function, Node, Origin
from core_ir.pattern import Either, Omitted, OpPattern, Pattern, ValuePattern
from json_runtime.plugin.errors import blaming
from json_runtime.plugin.options import fill

T = TypeVar("T")
Exclusions: TypeAlias = dict[tuple[str, tuple[Origin, ...]], str]
"""Why a target is not offered the nodes with these origins: it rejected or failed on them."""


@dataclass(frozen=True)
class Reason:
    """Why a target does not take a node."""

    kind: Literal["not offered", "no rule", "no match", "refused"]
    """It was not asked; no rule has the op; one has, but does not fit here; or a check said no."""
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Candidate:
    """A backend, ready to be offered nodes."""

    target: Target
    backend: Backend
    rules: tuple[Rule | EachOp, ...]
    rewrites: tuple[Rewrite, ...]

    @property
    def name(self) -> str:
        return self.target.name


@dataclass(frozen=True)
class Assignment:
    """A target for each ONNX node, which alone is offered it: what a search or a plan decides.
    Unlike a pin, it binds nobody: the host takes the nodes, and parts, that targets leave."""

    targets: Mapping[str, str]
    """By the node's name."""
    why: Callable[[str, str], str] = lambda name, refused: ""
    """What to add to the reason for which a node is not offered to a target."""
    _unnamed: Mapping[Node, frozenset[str]] = field(default_factory=dict)

    def over(self, function: Function) -> Assignment:
        """Extend it to the nodes that have no origin: they may go where a neighbour goes."""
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
        """Why the assignment keeps a node from this target, or None if it does not."""
        targets = self.targets_of(node)
        if targets == {target} or (target in targets and not node.origins):
            return None
        other = next((o.node for o in node.origins if self.targets.get(o.node) != target), None)
        if other is None or other not in self.targets:
            return "the plan does not give it to this target"
        if target in targets:
            return f"it is one op with {other!r}, which the plan puts on {self.targets[other]}"
        return f"the plan puts it on {self.targets[other]}{self.why(other, target)}"


@dataclass(frozen=True)
class TargetSet:
    """The targets, the host and the fallback of a build, and the limits on what each is offered."""

    targets: tuple[Candidate, ...]
    host: Candidate
    fallback: Candidate | None = None
    no_fallback: str = "there is no fallback"
    """Why `fallback` is None, if it is."""
    pins: Mapping[str, str] = field(default_factory=dict)
    exclusions: Exclusions = field(default_factory=dict)
    assigned: Assignment | None = None
    """Without it, each target is offered whatever the earlier ones left."""

    @classmethod
    def of(
        cls,
        targets: Iterable[Target | str] = (),
        host: Target | str = DEFAULT_HOST,
        fallback: Target | str | None = None,
        pins: Mapping[str, str] | None = None,
    ) -> TargetSet:
        """Find the backends, and validate all that the user said about them."""
        if isinstance(targets, str | Target) or not isinstance(targets, Iterable):
            example = targets if isinstance(targets, str | Target) else "json"
            raise OptionError(f"targets must be a list, such as [{example!r}]")
        if not isinstance(pins, Mapping | None):
            raise OptionError(f"pin must map the names of nodes to targets, not be {pins!r}")
        listed = [Target.of(target) for target in targets]
        names = [target.name for target in listed]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise OptionError(f"the target {twice!r} is listed twice")
        spare, no_fallback = _usable_fallback(fallback)
        candidates = list(_instantiate([*listed, Target.of(host), *spare]))
        first, (as_host, *as_fallback) = candidates[: len(listed)], candidates[len(listed) :]
        if as_host.backend.host_runtime is None:
            raise OptionError(f"the backend {as_host.name!r} cannot be the host")
        target_set = cls(
            tuple(first), as_host, next(iter(as_fallback), None), no_fallback, dict(pins or {})
        )
        for node, target in target_set.pins.items():
            target_set.require_known(target, f"pin {node!r} to")
        return target_set

    @property
    def host_runtime(self) -> str:
        return str(self.host.backend.host_runtime)

    @property
    def tiers(self) -> list[tuple[Candidate, ...]]:
        """The targets, the host and the fallback. Each tier is asked in full before the next."""
        tiers = [self.targets, (self.host,), (self.fallback,) if self.fallback else ()]
        return [tier for tier in tiers if tier]

    @property
    def backends(self) -> dict[str, Backend]:
        """Each backend once, by priority."""
        return {candidate.name: candidate.backend for tier in self.tiers for candidate in tier}

    @property
    def spellings(self) -> dict[str, str]:
        """Each backend's target, options and all, as a user would write it."""
        return {each.name: str(each.target) for tier in reversed(self.tiers) for each in tier}

    def require_known(self, name: object, action: str) -> None:
        """Raise "cannot `action` `name`" unless the build has a backend of that name."""
        if not isinstance(name, str) or name not in self.backends:
            has = ", ".join(self.backends)
            raise OptionError(
                f"cannot {action} {name!r}, which is not in this build. It has: {has}."
            )

    def pins_on(self, node: Node) -> list[tuple[str, str]]:
        """The pinned ONNX nodes that went into this node, each with its target."""
        return [(o.node, self.pins[o.node]) for o in node.origins if o.node in self.pins]

    def objection(
        self, node: Node, candidate: Candidate, constraint: DeviceConstraint | None
    ) -> str | None:
        """Why the candidate's rules are not even asked about this node."""
        for _, target in self.pins_on(node):
            if target != candidate.name:
                return f"pinned to {target}"
        if not candidate.target.allows(node.op):
            return "left out by ops="
        is_elsewhere = constraint and constraint.device != candidate.backend.device
        if constraint and is_elsewhere and (constraint.binds_host or candidate is not self.host):
            return constraint.reason
        if not candidate.backend.takes_symbolic_sizes and node.sizes:
            return f"it depends on the size {node.sizes[0].text}, and only fixed sizes are taken"
        if reason := self.exclusions.get((candidate.name, node.origins)):
            return reason
        is_forced = self.pins_on(node) or (constraint and constraint.binds_host)
        if self.assigned and candidate in self.targets and not is_forced:
            return self.assigned.objection(node, candidate.name)
        if self.assigned and self.fallback and candidate is self.host and not is_forced:
            spare, earlier = self.fallback.name, [t.name for t in (*self.targets, candidate)]
            if spare not in earlier and self.assigned.targets_of(node) == {spare}:
                return f"the plan puts it on {spare}"
        return None

    def over(self, function: Function) -> TargetSet:
        """Copy the set, with its assignment extended to this function's nodes."""
        return replace(self, assigned=self.assigned.over(function)) if self.assigned else self

    def is_divided(self, node: Node) -> bool:
        """Whether the ONNX nodes that went into this one are assigned to several targets."""
        return self.assigned is not None and len(self.assigned.targets_of(node)) > 1


def _usable_fallback(fallback: Target | str | None) -> tuple[list[Target], str]:
    """The fallback, or why it is unusable. A broken one must not sink builds that never need it."""
    if fallback is None:
        return [], TargetSet.no_fallback
    target = Target.of(fallback)
    if problem := registry.find(target.name).why_unusable():
        return [], f"the fallback {target.name!r} cannot be used: {problem}"
    return [target], ""


def _instantiate(targets: list[Target]) -> Iterator[Candidate]:
    """Make the backends. One with several roles is made once, with the options given in any."""
    made: dict[str, Candidate] = {}
    for target in targets:
        if target.name not in made:
            kind = registry.backend_class(target.name)
            given = [t.options for t in targets if t.name == target.name and t.options] or [{}]
            with blaming(target.name, "setting up"):
                options, *others = (
                    fill(kind.Options, each, f"target {target.name!r}") for each in given
                )
                if any(other != options for other in others):
                    raise OptionError(f"the backend {target.name!r} is given two sets of options")
                backend = kind(options)
                rules = _checked("rule", backend.rules(), (Rule, EachOp))
                rewrites = _checked("rewrite", backend.rewrites(), (Rewrite,))
                made[target.name] = Candidate(target, backend, rules, rewrites)
        yield replace(made[target.name], target=target)


def _checked(kind: str, given: Iterable[T], classes: tuple[type, ...]) -> tuple[T, ...]:
    """Check what a backend's `rules()` or `rewrites()` gave."""
    for each in (listed := tuple(given)):
        if not isinstance(each, classes):
            raise PluginError(f"{kind}s() gave {each!r}, which is not a {kind.title()}")
        if isinstance(each, Rule | Rewrite) and not ops_of(each.pattern):
            raise PluginError(f"the pattern of the {kind} {each.name!r} has no op")
    return listed


def ops_of(pattern: Pattern) -> set[str]:
    """The ops that a pattern mentions."""
    match pattern:
        case OpPattern(op=op, operands=operands):
            return {op}.union(*map(ops_of, operands))
        case Either(alternatives=alternatives):
            return set().union(*map(ops_of, alternatives))
        case ValuePattern() | Omitted():
            return set()
    raise PluginError(f"{pattern!r} is not a pattern: make one with op, value or const")
