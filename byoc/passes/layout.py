"""Layout conversion: computing some of a function's nodes channels last.

A converted node reads and defines twins of its values, whose channels are moved. A Transpose is
added only where one of a pair is defined and the other is read, so there is none between two
converted nodes:

    Conv → Relu → Softmax      becomes      Transpose → Conv' → Relu' → Transpose → Softmax

A layout-sensitive op gets the attribute `channels_last`. Any other has its axes renumbered.
"""

from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from byoc.passes.canonicalise import join_rearrangements
from core_ir.channels_last import (
    CHANNELS_LAST,
    IMAGE_OPERANDS,
    LEAST_RANK,
    is_channels_last,
    is_layout_sensitive,
    to_first,
    to_last,
)
from core_ir.cost import at_sizes
from core_ir.graph import ON_DEVICE, Attrs, Constant, Function, IRModule, Node, Value
from core_ir.names import UniqueNames
from core_ir.op import all_ops, find_op
from core_ir.ops import activation, elementwise
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.rewrite import Site, rewrite
from core_ir.traversal import post_order
from core_ir.types import Shape, TensorType

_ELEMENTWISE_FAMILIES = (elementwise.__name__, activation.__name__)
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
_ALONG_AXES = (
    *("Concat", "Split", "Slice", "Pad", "Tile", "Resize"),
    *("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "ArgMax", "ArgMin"),
)
"""With the reductions, the ops whose attributes say all that they know of axes."""
_PER_AXIS = ("starts", "ends", "steps", "pads", "repeats", "scales", "sizes", "roi")
"""The attributes with an entry, or a start and an end, for each of `axes`, or else of all axes."""


@dataclass(frozen=True)
class Conversion:
    """What changes when a node computes channels last."""

    rank: int
    attrs: Attrs
    positions: tuple[int, ...]
    """Those of the operands whose channels move."""
    moves_results: bool = True

    def operands(self, node: Node) -> list[Value]:
        return [x for position, x in enumerate(node.inputs) if x and position in self.positions]

    def results(self, node: Node) -> tuple[Value, ...]:
        return node.outputs if self.moves_results else ()


def conversion_of(node: Node) -> Conversion | None:
    """Say how a node would compute channels last, or None if it cannot."""
    if not node.operands or (node.op not in all_ops() and node.op != ON_DEVICE):
        return None
    rank = max(node.operands[0].rank, node.outputs[0].rank)
    if rank < LEAST_RANK or is_channels_last(node):
        return None
    if is_layout_sensitive(node):
        positions = tuple(range(IMAGE_OPERANDS[node.op]))
        return Conversion(rank, {**node.attrs, CHANNELS_LAST: True}, positions)
    op = node.op.removeprefix("Q") if node.op in QUANTISED_OPS else node.op
    if op == ON_DEVICE or find_op(op).definition.__module__ in _ELEMENTWISE_FAMILIES:
        varying = tuple(i for i, x in enumerate(node.inputs) if x and not _is_scalar(x, rank))
        return Conversion(rank, node.attrs, varying)
    if op in _QUANTISERS and not node.attrs["block_size"]:
        has_axis = node.operands[1].type.size != 1
        return Conversion(rank, _renumbered(node.attrs, rank) if has_axis else node.attrs, (0,))
    if op not in _ALONG_AXES and not op.startswith("Reduce"):
        return None
    attrs, positions = _renumbered(node.attrs, rank), tuple(range(len(node.operands)))
    if attrs.get("keepdims", True):
        return Conversion(rank, attrs, positions)
    reduced = attrs["axes"] if "axes" in attrs else (attrs["axis"],)
    kept = [axis for at, axis in enumerate(to_last(rank)) if at not in reduced]
    return Conversion(rank, attrs, positions, moves_results=False) if kept == sorted(kept) else None


def _is_scalar(operand: Value, rank: int) -> bool:
    """Whether an operand is one element that stands for itself in both layouts."""
    return operand.type.size == 1 and (operand.rank < rank or isinstance(operand, Constant))


def _renumbered(attrs: Attrs, rank: int) -> Attrs:
    """The attributes of an op, for the same work on a tensor whose channels are last."""
    moved = to_first(rank)
    axes = [moved[axis] for axis in attrs.get("axes", range(rank))]
    order = sorted(range(len(axes)), key=axes.__getitem__)

    def renumbered(name: str, old: Any) -> Any:
        if name in _PER_AXIS and old:
            return tuple(old[start + i] for start in range(0, len(old), len(axes)) for i in order)
        return moved[old] if name == "axis" else tuple(sorted(axes)) if name == "axes" else old

    return {name: renumbered(name, old) for name, old in attrs.items()}


def connected(function: Function, seeds: Iterable[Node], through: Container[Node]) -> list[Node]:
    """List some nodes, and those of `through` that could follow them to channels last."""

    def neighbours(node: Node) -> list[Node]:
        own = _conversion(node)
        sources = (function.producers.get(value) for value in own.operands(node))
        readers = (r for value in own.results(node) for r in function.readers.get(value, ()))
        near = (other for other in (*sources, *readers) if other and other in through)
        return [other for other in near if follows_layout(other) and _share_an_image(node, other)]

    return post_order(seeds, neighbours)


def follows_layout(node: Node) -> bool:
    """Whether a node can take the layout of its neighbours."""
    return not is_layout_sensitive(node) and conversion_of(node) is not None


def _share_an_image(first: Node, second: Node) -> bool:
    """Whether one's result would reach the other channels last, if both were converted."""
    a, b = _conversion(first), _conversion(second)
    forwards = {*a.results(first)} & {*b.operands(second)}
    backwards = {*b.results(second)} & {*a.operands(first)}
    return a.rank == b.rank and bool(forwards or backwards)


def _conversion(node: Node) -> Conversion:
    conversion = conversion_of(node)
    assert conversion is not None
    return conversion


def worth_converting(
    function: Function, converted: Collection[Node], spare: Iterable[Node]
) -> set[Node]:
    """Add to `converted` each connected set of `spare` nodes with which less is transposed."""
    chosen, left = set(converted), dict.fromkeys(filter(follows_layout, spare))
    for node in function.nodes:  # a request is about what its operand's producer gives
        if node.op == ON_DEVICE and function.producers.get(node.operands[0]) in chosen:
            chosen.update(filter(follows_layout, [node]))
    for node in list(left):
        if node in left:
            group = connected(function, [node], left)
            values = {value for member in group for value in (*member.operands, *member.outputs)}
            before = _bytes_transposed(function, values, chosen)
            chosen.update(group)
            if _bytes_transposed(function, values, chosen) >= before:
                chosen.difference_update(group)
            for member in group:
                del left[member]
    return chosen


def _bytes_transposed(function: Function, values: Iterable[Value], chosen: Container[Node]) -> int:
    """Count the bytes of those values that are needed in both layouts, if `chosen` is converted.
    The model's own transposition to or from channels last counts as a converted node."""

    def is_last(node: Node | None, value: Value, own: tuple[int, ...]) -> bool:
        if node is None or node not in chosen:
            return node is not None and node.op == "Transpose" and node.attrs["perm"] == own
        conversion = _conversion(node)
        return value in (*conversion.operands(node), *conversion.results(node))

    def layouts(value: Value) -> set[bool]:
        made = is_last(function.producers.get(value), value, to_first(value.rank))
        read = (is_last(r, value, to_last(value.rank)) for r in function.readers.get(value, ()))
        return {made, *read, made and value not in function.returned}

    images = (v for v in values if not isinstance(v, Constant) and v.rank >= LEAST_RANK)
    moved = (v for v in images if not _keeps_order(v.shape, to_last(v.rank)))
    return sum(at_sizes(value.type.nbytes) for value in moved if len(layouts(value)) > 1)


class LayoutConverter:
    """Converts nodes to channels last. A node, or a value, has the same twin each time."""

    def __init__(self, constant_names: UniqueNames) -> None:
        self._constant_names = constant_names
        self._nodes: dict[Node, Node] = {}
        self._twins: dict[tuple[Value | str, int], Value] = {}
        self._adapters: dict[Value, Node] = {}
        """By the value or the twin that each would define, from the other."""

    def function(self, function: Function, chosen: Container[Node]) -> Function:
        """Convert the chosen nodes of a function, and add the transpositions that this needs."""
        converted = [self.node(node) if node in chosen else node for node in function.nodes]
        defined = {*function.params, *(value for node in converted for value in node.outputs)}

        def adapters(values: Iterable[Value]) -> Iterator[Node]:
            for value in values:
                if value not in defined and not isinstance(value, Constant):
                    defined.add(value)
                    yield from adapters(self._adapters[value].operands)
                    yield self._adapters[value]

        nodes = [each for node in converted for each in (*adapters(node.operands), node)]
        return replace(function, nodes=(*nodes, *adapters(function.results)))

    def node(self, node: Node) -> Node:
        if node not in self._nodes:
            change = _conversion(node)
            inputs = tuple(
                self._twin(value, change.rank) if value and i in change.positions else value
                for i, value in enumerate(node.inputs)
            )
            outputs = tuple(self._twin(v, v.rank) for v in change.results(node)) or node.outputs
            self._nodes[node] = replace(node, inputs=inputs, outputs=outputs, attrs=change.attrs)
        return self._nodes[node]

    def _twin(self, value: Value, rank: int) -> Value:
        """The value with its channels last, as an operand that broadcasts to `rank` axes."""
        key = value.name if isinstance(value, Constant) else value, rank
        if key not in self._twins:
            self._twins[key] = self._new_twin(value, rank)
        return self._twins[key]

    def _new_twin(self, value: Value, rank: int) -> Value:
        name, missing = f"{value.name}.nhwc", rank - value.rank
        has_channels = missing <= 1
        perm = tuple(axis - missing for axis in to_last(rank) if axis >= missing)
        if isinstance(value, Constant):
            data = value.data.transpose(perm) if has_channels else value.data[..., np.newaxis]
            return Constant.of(self._constant_names.fresh(name), data)
        shape = tuple(value.shape[axis] for axis in perm) if has_channels else (*value.shape, 1)
        twin = Value(name, TensorType(value.dtype, shape))
        op, attrs = ("Transpose", {"perm": perm}) if has_channels else ("Reshape", {"shape": shape})
        self._adapters[twin] = Node(op, (value,), (twin,), attrs)
        if not missing:
            self._adapters[value] = Node(op, (twin,), (value,), {"perm": to_first(rank)})
        return twin


def cancel_transpositions(module: IRModule) -> IRModule:
    """Cancel unplaced transpositions against each other. One that byoc added, and that moves only
    axes of extent 1, becomes a Reshape, which costs nothing."""
    return join_rearrangements(rewrite(join_rearrangements(module), _as_reshape))


def _as_reshape(site: Site) -> Value | None:
    node = site.root
    if node.op != "Transpose" or node.origins or node.target:
        return None
    (x,) = node.operands
    is_free = _keeps_order(x.shape, node.attrs["perm"])
    return site.add("Reshape", x, shape=node.output.shape) if is_free else None


def _keeps_order(shape: Shape, perm: tuple[int, ...]) -> bool:
    varying = [axis for axis in perm if shape[axis] != 1]
    return varying == sorted(varying)
