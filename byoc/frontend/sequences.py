"""Sequences whose length is known at build time. They are lists of values, and leave no trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from byoc.frontend.topology import FileNode
from core_ir.builder import Builder
from core_ir.dim import Dim, ceil_div, minimum
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Value
from core_ir.ops.generate import DIMS
from core_ir.shapes import normal_axis

if TYPE_CHECKING:
    from byoc.frontend.scope import Scope

Items: TypeAlias = tuple[Value, ...]

MAX_ITEMS = 1 << 16


def _construct(scope: Scope, node: FileNode, **_: Any) -> Items:
    return tuple(map(scope.value, node.proto.input))


def _split(scope: Scope, node: FileNode, *, axis: int, keepdims: int) -> Items:
    x, split = scope.value(node.proto.input[0]), _optional(scope, node, 1)
    axis = normal_axis(axis, x.rank)
    extents = scope.elements(split, "split") if split else (1,)
    if split is None or split.rank == 0:
        extents = _chunks(x.shape[axis], extents[0])
    builder = Builder((node.origin,))
    pieces = builder.node("Split", [x], {"axis": axis, "split": extents}).outputs if extents else ()
    if split is None and not keepdims:
        pieces = tuple(builder.add("Squeeze", piece, axes=(axis,)) for piece in pieces)
    scope.keep(builder.nodes)
    return pieces


def _chunks(size: Dim, chunk: Dim) -> tuple[Dim, ...]:
    if isinstance(chunk, int) and chunk <= 0:
        raise ModelError(f"it cannot cut pieces of {chunk}")
    count = ceil_div(size, chunk)
    if not isinstance(count, int) or count > MAX_ITEMS:
        raise UnsupportedError(f"it makes {count} pieces, not a fixed number up to {MAX_ITEMS}")
    return tuple(minimum(chunk, size - i * chunk) for i in range(count))


def _at(scope: Scope, node: FileNode) -> Value:
    items = _items(scope, node)
    return scope.add(node, "Identity", items[_position(scope, node, 1, items, len(items) - 1)])


def _insert(scope: Scope, node: FileNode) -> Items:
    items = _items(scope, node)
    at = _position(scope, node, 2, items, len(items))
    return (*items[:at], scope.value(node.proto.input[1]), *items[at:])


def _erase(scope: Scope, node: FileNode) -> Items:
    items = _items(scope, node)
    at = _position(scope, node, 1, items, len(items) - 1)
    return (*items[:at], *items[at + 1 :])


def _length(scope: Scope, node: FileNode) -> Value:
    return scope.add(node, DIMS, values=(len(_items(scope, node)),), shape=())


def _concat(scope: Scope, node: FileNode, *, axis: int, new_axis: int) -> Value:
    if not (items := _items(scope, node)):
        raise ModelError("its sequence is empty")
    axis = normal_axis(axis, items[0].rank + bool(new_axis))
    if new_axis:
        items = tuple(scope.add(node, "Unsqueeze", item, axes=(axis,)) for item in items)
    return scope.add(node, "Concat", *items, axis=axis)


def _items(scope: Scope, node: FileNode) -> Items:
    return scope.sequence(node.proto.input[0])


def _optional(scope: Scope, node: FileNode, place: int) -> Value | None:
    names = node.proto.input
    return scope.value(names[place]) if any(names[place : place + 1]) else None


def _position(scope: Scope, node: FileNode, place: int, items: Items, last: int) -> int:
    """Read an index into a sequence: from the back if negative, and `last` if it is omitted."""
    given = _optional(scope, node, place)
    at, *others = (scope.elements(given, "position") or [None]) if given else [last]
    if others or not isinstance(at, int):
        raise UnsupportedError("its position is not one fixed number")
    if not -len(items) <= at <= last:
        raise ModelError(f"position {at} is out of range for a sequence of {len(items)}")
    return at + len(items) if at < 0 else at


SEQUENCE_READERS: Mapping[str, Callable[..., Value | Items]] = {
    "SequenceEmpty": _construct,
    "SequenceConstruct": _construct,
    "SplitToSequence": _split,
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceLength": _length,
    "ConcatFromSequence": _concat,
}
"""Each takes the scope, the node and its attributes, and gives its one result."""
