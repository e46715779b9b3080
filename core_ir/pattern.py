"""Patterns: trees of ops over named values, and the places in a function where they match.

    product = op("MatMul", value("x"), const("w", rank=2))
    dense = maybe("Relu", maybe("Add", product, const("bias")))

A pattern is plain data, so tools can print it, make graphs from it and say how near it came.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, TypeAlias

from core_ir.graph import Attrs, Constant, Function, Node, Value
from core_ir.types import DType

__all__ = [
    "COMMUTATIVE",
    "Either",
    "Match",
    "Omitted",
    "OpPattern",
    "Pattern",
    "TypeConstraint",
    "ValuePattern",
    "const",
    "either",
    "extend",
    "is_self_contained",
    "matches",
    "maybe",
    "op",
    "operand_orders",
    "optional",
    "value",
]

COMMUTATIVE = frozenset(
    {"Add", "Mul", "Max", "Min", "Sum", "Mean", "Equal", "And", "Or", "Xor"}
    | {"BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)
"""The ops whose two operands match in either order."""

DTypes: TypeAlias = str | Iterable[str]
Ranks: TypeAlias = int | Iterable[int]


@dataclass(frozen=True)
class TypeConstraint:
    """The element types and the ranks that a value may have. Empty means any."""

    dtypes: tuple[DType, ...] = ()
    ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, dtype: DTypes, rank: Ranks) -> TypeConstraint:
        dtypes = [dtype] if isinstance(dtype, str) else dtype
        ranks = [rank] if isinstance(rank, int) else rank
        return cls(tuple(sorted(map(DType, dtypes))), tuple(sorted(ranks)))

    def admits(self, found: Value) -> bool:
        has_dtype = not self.dtypes or found.dtype in self.dtypes
        return has_dtype and (not self.ranks or found.rank in self.ranks)


@dataclass(frozen=True)
class ValuePattern:
    """A value that comes from outside the match."""

    name: str
    type: TypeConstraint
    is_constant: bool | None
    """None admits constants and other values alike."""

    def admits(self, found: Value) -> bool:
        return self.is_constant in (None, isinstance(found, Constant)) and self.type.admits(found)


@dataclass(frozen=True)
class OpPattern:
    """The first result of a node, which becomes part of the match."""

    op: str
    operands: tuple[Pattern, ...]
    attrs: Attrs
    type: TypeConstraint
    name: str | None

    def admits(self, node: Node) -> bool:
        """Whether the node itself fits, whatever its operands are."""
        return (
            node.op == self.op
            and self.type.admits(node.outputs[0])
            and all(item in node.attrs.items() for item in self.attrs.items())
        )


@dataclass(frozen=True)
class Either:
    alternatives: tuple[Pattern, ...]


@dataclass(frozen=True)
class Omitted:
    """An optional operand that the node leaves out."""


Pattern: TypeAlias = ValuePattern | OpPattern | Either | Omitted


def value(
    name: str, *, dtype: DTypes = (), rank: Ranks = (), constant: bool | None = None
) -> Pattern:
    """Any value, captured as `name`. A name that is used twice means the same value."""
    return ValuePattern(name, TypeConstraint.of(dtype, rank), constant)


def const(name: str, *, dtype: DTypes = (), rank: Ranks = ()) -> Pattern:
    """A value that is known at build time."""
    return value(name, dtype=dtype, rank=rank, constant=True)


def op(
    op_name: str,
    /,
    *operands: Pattern,
    name: str | None = None,
    dtype: DTypes = (),
    rank: Ranks = (),
    **attrs: Any,
) -> Pattern:
    """A node with exactly these operands, and at least these attributes.

    `name`, `dtype` and `rank` are about its result.
    """
    return OpPattern(op_name, operands, attrs, TypeConstraint.of(dtype, rank), name)


def either(*alternatives: Pattern) -> Pattern:
    """Any of these. Among matches of one length, an earlier alternative comes first."""
    return Either(alternatives)


def maybe(op_name: str, inner: Pattern, /, *operands: Pattern, **constraints: Any) -> Pattern:
    """`inner`, with or without this op applied to it."""
    return either(op(op_name, inner, *operands, **constraints), inner)


def optional(operand: Pattern) -> Pattern:
    """An operand that the node may leave out."""
    return either(operand, Omitted())


@dataclass(frozen=True)
class Match:
    """One way in which a pattern fits. `match["w"]` is the value that was captured as "w"."""

    nodes: tuple[Node, ...] = ()
    """In dependency order, so the root is last."""
    inputs: Mapping[str, Value] = field(default_factory=dict)
    """What `value` and `const` captured, in the pattern's order: all that the nodes read from
    outside. Two names may have captured one value."""
    named_nodes: Mapping[str, Node] = field(default_factory=dict)
    """What `op(..., name=...)` captured."""

    @property
    def root(self) -> Node:
        return self.nodes[-1]

    def get(self, name: str) -> Value | None:
        """The captured value, or None if its part of the pattern took no part in the match."""
        node = self.named_nodes.get(name)
        return node.outputs[0] if node else self.inputs.get(name)

    def __getitem__(self, name: str) -> Value:
        if (captured := self.get(name)) is None:
            raise KeyError(name)
        return captured

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def constant(self, name: str) -> Constant:
        """What `const` captured, with its `data`."""
        if not isinstance(captured := self[name], Constant):
            raise TypeError(f"the capture {name!r} is not a constant")
        return captured


def matches(pattern: Pattern, function: Function, root: Node) -> list[Match]:
    """Every match that ends at `root`, longest first. Only the root's results are used outside."""
    found: list[Match] = []
    for match in extend(Match(), pattern, root.outputs[0], function) if root.outputs else ():
        if match.nodes and match not in found and _is_closed(match, function):
            found.append(match)
    return sorted(found, key=lambda match: -len(match.nodes))


def extend(
    match: Match, pattern: Pattern, found: Value | None, function: Function
) -> Iterator[Match]:
    """Each way to grow `match` so that `pattern` stands for `found`."""
    if isinstance(pattern, Either):
        for alternative in pattern.alternatives:
            yield from extend(match, alternative, found, function)
    elif found is None or isinstance(pattern, Omitted):
        if found is None and isinstance(pattern, Omitted):
            yield match
    elif pattern.name is not None and pattern.name in match:
        is_allowed = isinstance(pattern, OpPattern) or pattern.admits(found)
        if is_allowed and _is_same(match[pattern.name], found):
            yield match
    elif isinstance(pattern, ValuePattern):
        if pattern.admits(found):
            yield replace(match, inputs={**match.inputs, pattern.name: found})
    elif (node := function.producers.get(found)) and found is node.outputs[0]:
        yield from _extend_by_node(match, pattern, node, function)


def _extend_by_node(
    match: Match, pattern: OpPattern, node: Node, function: Function
) -> Iterator[Match]:
    if not pattern.admits(node):
        return
    named = {} if pattern.name is None else {pattern.name: node}
    for inputs in operand_orders(node):
        partial = [match]
        for operand, found in zip_longest(pattern.operands, inputs):
            wanted = operand or Omitted()
            partial = [grown for m in partial for grown in extend(m, wanted, found, function)]
        for grown in partial:
            nodes = tuple(dict.fromkeys((*grown.nodes, node)))
            yield Match(nodes, grown.inputs, {**grown.named_nodes, **named})


def operand_orders(node: Node) -> list[Sequence[Value | None]]:
    """The orders in which a pattern may meet the node's operands."""
    can_swap = node.op in COMMUTATIVE and len(node.inputs) == 2
    return [node.inputs, node.inputs[::-1]] if can_swap else [node.inputs]


def _is_same(a: Value, b: Value) -> bool:
    return a is b or (isinstance(a, Constant) and isinstance(b, Constant) and a.name == b.name)


def _is_closed(match: Match, function: Function) -> bool:
    """Whether a match can become one node: it captures no result of its own, and none escapes."""
    reads_itself = any(function.producers.get(v) in match.nodes for v in match.inputs.values())
    return not reads_itself and is_self_contained(match.nodes, function)


def is_self_contained(nodes: Sequence[Node], function: Function) -> bool:
    """Whether the rest of the function uses no results but those of the last of these nodes."""
    return all(
        inner not in function.results
        and all(reader in nodes for reader in function.readers.get(inner, ()))
        for node in nodes[:-1]
        for inner in node.outputs
    )
