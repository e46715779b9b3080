"""The one sort, which TopK, Unique and NonMaxSuppression share: a heap of positions."""

from dataclasses import dataclass

import numpy as np

from core_ir.compute import Tensor
from core_ir.dim import MAX_SIZE, Dim, bounds
from core_ir.expr import Expr, as_expr, identity_of, select
from core_ir.loops.builder import LoopBuilder
from core_ir.procedure import Procedure, Readable, Writable
from core_ir.types import Array, DType, TensorType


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
    """One row of the output, with the greatest of its items at the root."""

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
        """Put an item at `start` or below. The loop IR has no `break`, so `end` drops to 0."""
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
