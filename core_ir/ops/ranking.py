"""Ops that sort. Equal elements keep their order, and NaN counts as the greatest."""

from collections.abc import Sequence
from dataclasses import dataclass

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
from core_ir.expr import Expr, as_expr, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._common import (
    counting,
    cut,
    integers,
    only,
    replaced,
    require,
    require_at_most,
    require_axes,
    reshaped,
)
from core_ir.ops.search import true_positions
from core_ir.shapes import flatten, normal_axis
from core_ir.spelling import Results, Use, flag, reads, reads_computed, writes
from core_ir.types import Array, DType, TensorType


@primitive("TopK")
def top_k(x: Tensor, *, k: Dim, axis: int, largest: bool = True) -> list[Tensor]:
    """The `k` greatest or least elements along an axis, always sorted, and their int64 indices."""
    require_axes([axis], x.rank)
    require_at_most(k, x.shape[axis], "k")
    others = (*x.shape[:axis], *x.shape[axis + 1 :])

    def key(*index: Dim) -> Expr:
        ascending = sort_key(x[*index[:axis], index[-1], *index[axis:-1]])
        return ~ascending if largest else ascending

    keys = reshape(compute((*others, x.shape[axis]), key), (product(others), x.shape[axis], 1))
    order = first_in_order(keys, k)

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
    keys = pointwise(sort_key, x)
    order = reshape(first_in_order(reshape(keys, (1, rows, columns)), rows), [rows])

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
    starts = true_positions(use, is_new)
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


def sort_key(x: Expr) -> Expr:
    """An integer that is ordered as `x` is. The two zeros are equal, and NaN is the greatest."""
    if not x.dtype.is_float:
        return x.cast(DType.UINT8) if x.dtype == DType.BOOL else x
    dtype = DType.INT64 if x.dtype == DType.FLOAT64 else DType.INT32
    x = x if x.dtype == DType.FLOAT64 else x.cast(DType.FLOAT32)
    greatest = identity_of("min", dtype)
    magnitude = x.bitcast(dtype) & greatest
    return select(x.ne(x), greatest, select(x < 0, -magnitude, magnitude))


def first_in_order(keys: Tensor, count: Dim, eligible: Tensor | None = None) -> Tensor:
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
