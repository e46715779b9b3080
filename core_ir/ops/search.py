"""Ops that search, sort or choose among boxes, in loops of their own. In a sort, equal elements
keep their order, and NaN counts as the greatest."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from core_ir.builder import Builder
from core_ir.compute import (
    Procedure,
    Readable,
    Tensor,
    Writable,
    compute,
    pointwise,
    reduce,
    reshape,
)
from core_ir.dim import MAX_SIZE, Dim, bounds, maximum, product
from core_ir.errors import RunError, UnsupportedError
from core_ir.expr import Expr, apply, as_expr, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.loops.ir import Fail
from core_ir.op import primitive
from core_ir.ops._checks import (
    only,
    require,
    require_at_most,
    require_axes,
    require_kind,
    require_shape,
)
from core_ir.ops._common import converted, counting, cut, integers, replaced, reshaped
from core_ir.reference import FUNCTIONS
from core_ir.shapes import flatten, normal_axis
from core_ir.spelling import Results, Use, flag, reads, reads_computed, writes
from core_ir.types import Array, DType, TensorType

_MISCOUNTED = "count is not the number of elements that are not zero"


@primitive("NonZero")
def non_zero(x: Tensor, *, count: Dim) -> Tensor:
    """A column for the index of each element that is not zero, in row-major order. `count` is how
    many there are, which earlier nodes have worked out."""
    require(x.rank > 0, "it needs at least one axis")

    def reference(array: Array) -> Array:
        if np.count_nonzero(array) != count:
            raise RunError(_MISCOUNTED)
        return np.array(np.nonzero(array), np.int64)

    def write(loops: LoopBuilder, output: Writable, operand: Readable) -> None:
        found = loops.variable(as_expr(0))
        with ExitStack() as nest:
            index = tuple(nest.enter_context(loops.loop(extent)) for extent in x.shape)
            nest.enter_context(loops.when(operand.load(index).ne(0)))
            with loops.when(found < count):
                column = loops.index(found, count)
                for axis, i in enumerate(index):
                    output.store((axis, column), as_expr(i))
            loops.assign(found, found + 1)
        with loops.when(found.ne(count)):
            loops.emit(Fail(_MISCOUNTED))

    return Procedure(TensorType(DType.INT64, (x.rank, count)), (x,), reference, write)


@reads("NonZero")
def _read_non_zero(use: Use, x: Value) -> Results:
    if x.rank == 0:
        raise UnsupportedError("ONNX and onnxruntime give a scalar's indices different shapes")
    return _indices_of_non_zero(use, x)


def _indices_of_non_zero(use: Use, x: Value) -> Value:
    """Add a NonZero, after the nodes that count its columns."""
    b = use.builder
    ones = b.add("Cast", converted(b, x, DType.BOOL), to=DType.INT64)
    (count,) = use.bind(b.add("ReduceSum", ones, axes=tuple(range(x.rank)), keepdims=False))
    return b.add("NonZero", x, count=count)


def _true_positions(use: Use, vector: Value) -> Value:
    return use.builder.add("Squeeze", _indices_of_non_zero(use, vector), axes=(0,))


@reads("Compress")
def _read_compress(use: Use, x: Value, condition: Value, *, axis: int | None = None) -> Results:
    """NonZero and Gather."""
    require(condition.rank == 1, f"the condition is {condition.type}, not a vector")
    if axis is None:
        x, axis = reshaped(use.builder, x, (x.type.size,)), 0
    picked = _true_positions(use, condition)
    return use.builder.add("Gather", x, picked, axis=normal_axis(axis, x.rank))


@writes("NonZero")
def _write_non_zero(node: Node) -> Attrs:
    return {}


@primitive("TopK")
def top_k(x: Tensor, *, k: Dim, axis: int, largest: bool = True) -> list[Tensor]:
    """The `k` greatest or least elements along an axis, always sorted, and their int64 indices."""
    require_axes([axis], x.rank)
    require_at_most(k, x.shape[axis], "k")
    others = (*x.shape[:axis], *x.shape[axis + 1 :])

    def key(*index: Dim) -> Expr:
        ascending = _sort_key(x[*index[:axis], index[-1], *index[axis:-1]])
        return ~ascending if largest else ascending

    keys = reshape(compute((*others, x.shape[axis]), key), (product(others), x.shape[axis], 1))
    order = _first_in_order(keys, k)

    def place(*index: Dim) -> Expr:
        return order[flatten((*index[:axis], *index[axis + 1 :]), others), index[axis]]

    shape = replaced(x.shape, axis, k)
    values = compute(shape, lambda *index: x[*index[:axis], place(*index), *index[axis + 1 :]])
    return [values, compute(shape, place)]


@reads("TopK")
def _read_top_k(
    use: Use,
    x: Value,
    *,
    axis: int,
    K: Sequence[Dim] = (),  # noqa: N803 - ONNX's name
    k: Dim | None = None,
    largest: int = 1,
    sorted: int = 1,
) -> Results:
    count = only(K, "K") if k is None else k
    return use.emit(x, k=count, axis=normal_axis(axis, x.rank), largest=largest)


@reads_computed("TopK")
def _read_computed_top_k(use: Use, x: Value, k: Value, **attrs: int) -> Results:
    require(k.type.size == 1, f"K needs 1 value, but is {k.type}")
    return _read_top_k(use, x, K=use.bind(k), **attrs)


@writes("TopK")
def _write_top_k(node: Node) -> Attrs:
    return {"K": (node.attrs["k"],), "axis": node.attrs["axis"], "largest": node.attrs["largest"]}


@primitive("SortRows")
def sort_rows(x: Tensor) -> list[Tensor]:
    """Not in ONNX. The int64 order that sorts the rows of a matrix, and for each row in that
    order, whether it is the first of its kind."""
    require(x.rank == 2, f"expected a matrix, not {x.type}")
    rows, columns = x.shape
    keys = pointwise(_sort_key, x)
    order = reshape(_first_in_order(reshape(keys, (1, rows, columns)), rows), [rows])

    def is_new(i: Dim) -> Expr:
        here, before = order[i], order[maximum(i - 1, 0)]
        differs = reduce("max", [columns], lambda j: keys[here, j].ne(keys[before, j]))
        return differs | as_expr(i).eq(0)

    return [order, compute([rows], is_new)]


@reads("Unique")
def _read_unique(use: Use, x: Value, *, sorted: int, axis: int | None = None) -> Results:
    """SortRows, NonZero and gathers. All NaNs are one value."""
    b = use.builder
    if axis is None:
        x, axis = reshaped(b, x, (x.type.size,)), 0
    axis = normal_axis(axis, x.rank)
    others = [other for other in range(x.rank) if other != axis]
    rows = b.add("Transpose", x, perm=(axis, *others))
    rows = reshaped(b, rows, (x.shape[axis], product(x.shape[other] for other in others)))
    order, is_new = b.node("SortRows", [rows], {}).outputs
    starts = _true_positions(use, is_new)
    firsts, counts = b.add("Gather", order, starts), _run_lengths(b, starts, x.shape[axis])
    ordinals = b.add("CumSum", b.add("Cast", is_new, to=DType.INT64), axis=0)
    kinds = b.add("Sub", ordinals, b.scalar(1, DType.INT64))
    if not flag("sorted", sorted):
        by_position = {"k": starts.shape[0], "axis": 0, "largest": False}
        firsts, moves = b.node("TopK", [firsts], by_position).outputs
        numbers = counting(b, starts.shape[0])
        kinds = b.add("Gather", b.add("ScatterElements", moves, moves, numbers), kinds)
        counts = b.add("Gather", counts, moves)
    inverse = b.add("ScatterElements", order, order, kinds)
    return b.add("Gather", x, firsts, axis=axis), firsts, inverse, counts


def _run_lengths(b: Builder, starts: Value, end: Dim) -> Value:
    edges = b.add("Concat", starts, integers(b, [end]), axis=0)
    return b.add("Sub", cut(b, edges, 0, 1, edges.shape[0]), starts)


def _sort_key(x: Expr) -> Expr:
    """An integer that is ordered as `x` is. The two zeros are equal, and NaN is the greatest."""
    if not x.dtype.is_float:
        return x.cast(DType.UINT8) if x.dtype == DType.BOOL else x
    dtype = DType.INT64 if x.dtype == DType.FLOAT64 else DType.INT32
    x = x if x.dtype == DType.FLOAT64 else x.cast(DType.FLOAT32)
    greatest = identity_of("min", dtype)
    magnitude = x.bitcast(dtype) & greatest
    return select(x.ne(x), greatest, select(x < 0, -magnitude, magnitude))


def _first_in_order(keys: Tensor, count: Dim, eligible: Tensor | None = None) -> Tensor:
    """For each row of `keys`, the positions of its `count` least items, least first.

    `keys` is [rows, items, columns], and a later column only breaks ties. Equal items keep their
    order. Items that are not `eligible` are left out, and -1 fills a row that then falls short.
    """
    rows, items, _ = keys.shape

    def reference(array: Array, mask: Array | None = None) -> Array:
        mask = np.ones(array.shape[:2], bool) if mask is None else mask
        order = np.lexsort([*np.moveaxis(array, 2, 0)[::-1], ~mask])[:, :count]
        return np.where(np.take_along_axis(mask, order, 1), order, -1).astype(np.int64)

    def write(
        loops: LoopBuilder, out: Writable, values: Readable, mask: Readable | None = None
    ) -> None:
        with loops.loop(rows) as row:
            heap = _Heap(loops, out, values, row, count, items, keys.shape[2])
            heap.sort(heap.select(mask))

    operands = (keys, eligible) if eligible else (keys,)
    return Procedure(TensorType(DType.INT64, (rows, count)), operands, reference, write)


@dataclass(frozen=True)
class _Heap:
    """Heapsort in one row of the output: a heap of positions, the greatest item at its root."""

    loops: LoopBuilder
    output: Writable
    keys: Readable
    row: Dim
    capacity: Dim
    items: Dim
    columns: Dim

    def select(self, mask: Readable | None) -> Expr:
        """Make it a heap of the least items, and return how many it holds."""

        def is_eligible(item: Dim) -> Expr:
            return mask.load((self.row, item)) if mask else as_expr(True, DType.BOOL)

        loops = self.loops
        size, seen = loops.variable(as_expr(0)), loops.variable(as_expr(0))
        with loops.loop(self.capacity) as slot:
            self.output.store((self.row, slot), as_expr(-1))
        with loops.loop(self.items) as i, loops.when(is_eligible(i) & (size < self.capacity)):
            self._put(size, as_expr(i))
            loops.assign(size, size + 1)
            loops.assign(seen, as_expr(i + 1))
        with loops.loop(self.capacity // 2) as step:
            parent = as_expr(self.capacity // 2 - 1 - step)
            with loops.when(parent < size):
                self._sink(self._get(parent), parent, size)
        with (
            loops.loop(self.items) as i,
            loops.when(is_eligible(i) & (seen <= i) & (size > 0)),
            loops.when(self._precedes(as_expr(i), self._get(as_expr(0)))),
        ):
            self._sink(as_expr(i), as_expr(0), size)
        return size

    def sort(self, size: Expr) -> None:
        with self.loops.loop(self.capacity) as step:
            last = as_expr(self.capacity - 1 - step)
            with self.loops.when((last > 0) & (last < size)):
                item = self._get(last)
                self._put(last, self._get(as_expr(0)))
                self._sink(item, as_expr(0), last)

    def _sink(self, item: Expr, start: Expr, size: Expr) -> None:
        """Sift an item down from `start`. The loop IR has no `break`, so `end` drops to 0."""
        loops = self.loops
        hole, end = loops.variable(start), loops.variable(size)
        levels = int(min(bounds(self.capacity)[1], MAX_SIZE)).bit_length()
        with loops.loop(levels), loops.when(hole * 2 + 1 < end):
            child = loops.variable(hole * 2 + 1)
            with loops.when(child + 1 < end):
                is_less = self._precedes(self._get(child), self._get(child + 1))
                loops.assign(child, select(is_less, child + 1, child))
            greater = self._get(child)
            sinks = self._precedes(item, greater)
            with loops.when(sinks):
                self._put(hole, greater)
                loops.assign(hole, child)
            loops.assign(end, select(sinks, end, 0))
        self._put(hole, item)

    def _precedes(self, a: Expr, b: Expr) -> Expr:
        """Whether the item at `a` sorts before that at `b`: by their keys, and then by position."""
        verdict = self.loops.variable(a < b)
        pair = [self.loops.index(item, self.items) for item in (a, b)]
        with self.loops.loop(self.columns) as step:
            x, y = (self.keys.load((self.row, i, self.columns - 1 - step)) for i in pair)
            self.loops.assign(verdict, select(x.eq(y), verdict, x < y))
        return verdict

    def _get(self, slot: Expr) -> Expr:
        return self.output.load((self.row, self.loops.index(slot, self.capacity)))

    def _put(self, slot: Expr, item: Expr) -> None:
        self.output.store((self.row, self.loops.index(slot, self.capacity)), item)


@primitive("SelectBoxes")
def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    """Not in ONNX: NonMaxSuppression with a result of fixed size. For each batch and class, the
    int64 indices of the boxes that are kept, best first, and then -1s. The limits are scalars."""
    require_kind("f", boxes, scores, iou_threshold, score_threshold)
    require(boxes.rank == scores.rank == 3, f"the boxes are {boxes.type}, the scores {scores.type}")
    require(most.dtype == DType.INT64, f"the most boxes for a class is {most.type}")
    batches, classes, count = scores.shape
    require_shape(boxes, (batches, count, 4), "the boxes")
    rows = reshape(scores, (batches * classes, count))
    keys = compute((*rows.shape, 1), lambda row, i, _: ~_sort_key(rows[row, i]))
    floor = reshape(score_threshold, ())[()] if score_threshold else None
    eligible = None if floor is None else compute(rows.shape, lambda *at: rows[at] > floor)
    order = reshape(_first_in_order(keys, count, eligible), scores.shape)
    limits = (reshape(most, ()), reshape(iou_threshold, ()))
    operands = (_corners(boxes, center_point_box), order, *limits)
    return Procedure(order.type, operands, _keep_in_numpy, partial(_keep_in_loops, scores.shape))


def _corners(boxes: Tensor, is_centred: bool) -> Tensor:
    """For each box, its least and greatest coordinate along each of two axes."""

    def element(batch: Dim, box: Dim, axis: Dim, side: Dim) -> Expr:
        a, b = boxes[batch, box, axis], boxes[batch, box, axis + 2]
        low, high = (
            (a - b / 2, a + b / 2) if is_centred else (apply("min", a, b), apply("max", a, b))
        )
        return select(as_expr(side).eq(0), low, high)

    return reshape(compute((*boxes.shape[:2], 2, 2), element), boxes.shape)


def _overlaps(call: Callable[..., Any], a: Sequence[Any], b: Sequence[Any], limit: Any) -> Any:
    """Whether two boxes' intersection over union exceeds `limit`.

    It works on expressions or on arrays, whichever `call` applies functions to.
    """
    height, width = (call("min", a[i + 1], b[i + 1]) - call("max", a[i], b[i]) for i in (0, 2))
    areas = [(box[1] - box[0]) * (box[3] - box[2]) for box in (a, b)]
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (areas[0] + areas[1] - shared) > limit)


def _keep_in_numpy(corners: Array, order: Array, most: Array, limit: Array) -> Array:
    """Greedy non-maximum suppression in NumPy, over boxes in order of their scores."""

    def call(name: str, *arrays: Array) -> Array:
        return FUNCTIONS[name](*arrays)

    kept = np.full(order.shape, -1, np.int64)
    for batch, kind in np.ndindex(order.shape[:2]):
        left, count = order[batch, kind][order[batch, kind] >= 0], 0
        while left.size and count < most:
            kept[batch, kind, count] = left[0]
            best, *_ = boxes = corners[batch, left]
            with np.errstate(all="ignore"):
                left, count = left[1:][~_overlaps(call, best, list(boxes[1:].T), limit)], count + 1
    return kept


def _keep_in_loops(
    shape: Sequence[Dim],
    loops: LoopBuilder,
    kept: Writable,
    corners: Readable,
    order: Readable,
    most: Readable,
    limit: Readable,
) -> None:
    """Greedy non-maximum suppression in the loop IR, over boxes in order of their scores."""
    batches, classes, boxes = shape

    def box(number: Expr) -> list[Expr]:
        row = loops.index(number, boxes)
        return [corners.load((batch, row, side)) for side in range(4)]

    with loops.loop(batches) as batch, loops.loop(classes) as kind:
        count = loops.variable(as_expr(0))
        with loops.loop(boxes) as turn:
            kept.store((batch, kind, turn), as_expr(-1))
            number = order.load((batch, kind, turn))
            with loops.when((number >= 0) & (count < most.load(()))):
                own, is_clear = box(number), loops.variable(as_expr(True, DType.BOOL))
                slot = loops.index(count, boxes)
                with loops.loop(slot) as earlier, loops.when(is_clear):
                    other = box(kept.load((batch, kind, earlier)))
                    loops.assign(is_clear, ~_overlaps(apply, other, own, limit.load(())))
                with loops.when(is_clear):
                    kept.store((batch, kind, slot), number)
                    loops.assign(count, count + 1)


@reads("NonMaxSuppression")
def _read_non_max_suppression(
    use: Use, boxes: Value, scores: Value, *given: Value | None, center_point_box: int
) -> Results:
    """SelectBoxes, NonZero and a gather."""
    b = use.builder
    limits = [reshaped(b, x, ()) if x and x.type.size != 0 else None for x in given]
    most, overlap, score = (*limits, None, None, None)[:3]
    none, zero = b.scalar(0, DType.INT64), b.scalar(0, boxes.dtype)
    form = {"center_point_box": flag("center_point_box", center_point_box)}
    kept = b.add("SelectBoxes", boxes, scores, most or none, overlap or zero, score, **form)
    places = _indices_of_non_zero(use, b.add("GreaterOrEqual", kept, none))
    places = b.add("Transpose", places, perm=(1, 0))
    numbers = b.add("Unsqueeze", b.add("GatherND", kept, places), axes=(1,))
    return b.add("Concat", cut(b, places, 1, 0, 2), numbers, axis=1)
