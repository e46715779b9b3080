"""Gathering and scattering at indices that are data. A negative one counts from the back, and one
that is out of range fails the run.

A scatter writes into a copy of `x`. Its `reduction` is how an update meets what is there: "none"
(the last one wins), "add", "mul", "max", "min" or "mean". A mean counts the old element once, and
that of integers rounds down.
"""

import math
from collections.abc import Sequence

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable, cast, checked, compute, reshape
from core_ir.dim import Dim, maximum, product
from core_ir.errors import ModelError
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._checks import (
    only,
    require,
    require_at_most,
    require_axes,
    require_choice,
    require_kind,
    require_shape,
)
from core_ir.ops._common import converted, replaced, reshaped
from core_ir.reference import COMBINERS
from core_ir.shapes import broadcast_index, flatten, normal_axis, same
from core_ir.spelling import Contents, Results, Use, needs_opset, reads, reads_computed, writes
from core_ir.types import Array, DType, Shape

_FIRST_OPSETS = {"none": 11, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


@primitive("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """NumPy's `take`: the axes of `indices` stand in place of `axis`."""
    require_kind("i", indices)
    require_axes([axis], x.rank)
    after = axis + indices.rank

    def element(*index: Dim) -> Expr:
        return x[*index[:axis], _position(indices[index[axis:after]], x, axis), *index[after:]]

    return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)


@primitive("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """NumPy's `take_along_axis`: the result has the shape of `indices`."""
    _require_element_indices(x, indices, axis)

    def element(*index: Dim) -> Expr:
        return x[*index[:axis], _position(indices[index], x, axis), *index[axis + 1 :]]

    return compute(indices.shape, element)


@primitive("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """Each row of `indices` picks a slice of `x`, after the `batch_dims` axes that they share."""
    require_kind("i", indices)
    require_axes([batch_dims], min(x.rank, indices.rank))
    *rows, depth = indices.shape
    if not isinstance(depth, int) or batch_dims + depth > x.rank:
        raise ModelError(f"the rows of {indices.type} cannot index {x.type}")
    for axis in range(batch_dims):
        if x.shape[axis] != 1:
            same(rows[axis], x.shape[axis], f"the extents of batch axis {axis}")

    def element(*index: Dim) -> Expr:
        row, rest = index[: len(rows)], index[len(rows) :]
        batch = broadcast_index(row[:batch_dims], x.shape[:batch_dims])
        picked = [_position(indices[*row, k], x, batch_dims + k) for k in range(depth)]
        return x[*batch, *picked, *rest]

    return compute((*rows, *x.shape[batch_dims + depth :]), element)


@primitive("OneHot")
def one_hot(indices: Tensor, values: Tensor, *, depth: Dim, axis: int) -> Tensor:
    """A new axis that holds `values[1]` at each index, and `values[0]` elsewhere. Here an index out
    of range is no fault, and picks nothing."""
    require_kind("iuf", indices)
    require_axes([axis], indices.rank + 1)
    pair = reshape(values, [2])

    def element(*index: Dim) -> Expr:
        hot = indices[*index[:axis], *index[axis + 1 :]].cast(DType.INT64)
        from_back = hot.eq(index[axis] - depth) & (indices.dtype != DType.UINT64)
        return select(hot.eq(index[axis]) | from_back, pair[1], pair[0])

    return compute((*indices.shape[:axis], depth, *indices.shape[axis:]), element)


@reads("OneHot")
def _read_one_hot(
    use: Use, indices: Value, values: Value, *, depth: Sequence[Dim | float], axis: int
) -> Results:
    size = only(depth, "depth")
    require(not isinstance(size, float) or math.isfinite(size), f"depth is {size}")
    size = int(size) if isinstance(size, float) else size
    return use.emit(indices, values, depth=size, axis=normal_axis(axis, indices.rank + 1))


@reads_computed("OneHot")
def _read_computed_one_hot(
    use: Use, indices: Value, depth: Value, values: Value, *, axis: int
) -> Results:
    sizes = use.bind(converted(use.builder, reshaped(use.builder, depth, ()), DType.INT64))
    return _read_one_hot(use, indices, values, depth=sizes, axis=axis)


@writes("OneHot")
def _write_one_hot(node: Node) -> Attrs:
    return {**node.attrs, "depth": Contents.scalar(node.attrs["depth"])}


@primitive("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    """Reverse the first `lengths[i]` steps of batch `i`. The two axes are 0 and 1, either way."""
    require({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "its axes must be the first two")
    require(lengths.rank == 1 and lengths.dtype == DType.INT64, f"the lengths are {lengths.type}")
    same(lengths.shape[0], x.shape[batch_axis], "the numbers of lengths and of batches")
    steps = x.shape[time_axis]

    def element(*index: Dim) -> Expr:
        length, time = lengths[index[batch_axis]], as_expr(index[time_axis])
        source = select(time < length, length - 1 - time, time)
        fits = (length >= 0) & (length <= steps)
        source = checked(source, fits, f"a length is not between 0 and {steps}")
        return x[*index[:time_axis], source, *index[time_axis + 1 :]]

    return compute(x.shape, element)


def _position(index: Expr, x: Tensor, axis: int) -> Expr:
    """An index from data as a position along an axis of `x`, with a check of its range."""
    index, size = index.cast(DType.INT64), x.shape[axis]
    at = select(index < 0, index + size, index)
    message = f"an index is out of range for axis {axis}, whose size is {size}"
    return checked(at, (at >= 0) & (at < size), message)


@primitive("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """NumPy's `put_along_axis`: `updates` has the shape of `indices`."""
    _require_element_indices(x, indices, axis)
    _require_updates(x, updates, indices.shape)

    def row(*index: Dim) -> Expr:
        along = _position(indices[index], x, axis) * product(x.shape[axis + 1 :])
        return along + flatten(replaced(index, axis, 0), x.shape)

    return _scatter(x, x.rank, compute(indices.shape, row), updates, reduction)


@reads("Scatter")
def _read_scatter(use: Use, x: Value, indices: Value, updates: Value, *, axis: int) -> Results:
    """A ScatterElements."""
    return use.builder.add("ScatterElements", x, indices, updates, axis=normal_axis(axis, x.rank))


@primitive("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """Each row of `indices` picks the slice of `x` that its slice of `updates` goes to."""
    require_kind("i", indices)
    depth = indices.shape[-1] if indices.rank else None
    if not isinstance(depth, int) or depth > x.rank:
        raise ModelError(f"the rows of {indices.type} cannot index {x.type}")
    _require_updates(x, updates, (*indices.shape[:-1], *x.shape[depth:]))

    def row(*index: Dim) -> Expr:
        total = as_expr(0)
        for axis in range(depth):
            total = total * x.shape[axis] + _position(indices[*index, axis], x, axis)
        return total

    return _scatter(x, depth, compute(indices.shape[:-1], row), updates, reduction)


@needs_opset("ScatterElements", "ScatterND")
def _opset_of_scatter(node: Node) -> int:
    has_narrow_indices = node.op == "ScatterND" and node.operands[1].dtype != DType.INT64
    return _FIRST_OPSETS["mean" if has_narrow_indices else node.attrs["reduction"]]


@primitive("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str = "linear"
) -> Tensor:
    """`update` replaces a stretch of `axis`, which begins at `starts[i]`, or 0, in batch `i`. It
    must fit if `mode` is "linear", and wraps round if that is "circular"."""
    require_choice("mode", mode, ("linear", "circular"))
    require(0 < axis < cache.rank == update.rank, f"it cannot update axis {axis} of {cache.type}")
    size, length = cache.shape[axis], update.shape[axis]
    _require_updates(cache, update, replaced(cache.shape, axis, length))
    require_at_most(length, size, "the length of the update")
    if starts:
        require(starts.rank == 1 and starts.dtype == DType.INT64, f"the starts are {starts.type}")
        same(starts.shape[0], cache.shape[0], "the number of starts and of batches")
    if length == 0:
        return cache
    # One more element, so that there is something to read where an open length is 0.
    readable = update if isinstance(length, int) else _with_one_more(update, axis)

    def element(*index: Dim) -> Expr:
        start = starts[index[0]] if starts else as_expr(0)
        if mode == "linear":
            fits = (start >= 0) & (start <= size - length)
            step = index[axis] - checked(start, fits, f"the update does not fit in axis {axis}")
        else:
            step = apply("rem", index[axis] - apply("rem", start, size) + size, size)
        is_new = (step >= 0) & (step < length)
        new = readable[*index[:axis], select(is_new, step, 0), *index[axis + 1 :]]
        return select(is_new, new, cache[index])

    return compute(cache.shape, element)


def _with_one_more(x: Tensor, axis: int) -> Tensor:
    shape = replaced(x.shape, axis, maximum(x.shape[axis], 1))
    return compute(shape, lambda *index: x.read(index, outside=0))


def _require_element_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    require_kind("i", indices)
    require_axes([axis], x.rank)
    require(indices.rank == x.rank, f"the indices are {indices.type}, but the data is {x.type}")
    for other in range(x.rank):
        if other != axis:
            require_at_most(indices.shape[other], x.shape[other], f"axis {other} of the indices")


def _require_updates(x: Tensor, updates: Tensor, shape: Shape) -> None:
    require_kind("biuf", x, updates)
    require_shape(updates, shape, "the updates")


def _scatter(x: Tensor, depth: int, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Scatter updates into `rows`, which are positions among the first `depth` axes of `x`."""
    require_choice("reduction", reduction, _FIRST_OPSETS)
    count, width = rows.type.size, product(x.shape[depth:])
    matrix = reshape(x, (product(x.shape[:depth]), width))
    rows, updates = reshape(rows, [count]), reshape(updates, (count, width))
    if reduction == "mean":
        return reshape(_mean(matrix, rows, updates), x.shape)
    if x.dtype == DType.BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return reshape(_update_rows(matrix, rows, updates, reduction), x.shape)


def _update_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """A copy of the matrix `x`, with each update combined into its row, in order."""
    height, width = x.shape

    def reference(array: Array, at: Array, new: Array) -> Array:
        result = array.copy()
        if reduction == "none":
            result[at] = new
        else:
            with np.errstate(all="ignore"):
                COMBINERS[reduction].at(result, at, new)
        return result

    def write(
        loops: LoopBuilder, output: Writable, old: Readable, at: Readable, new: Readable
    ) -> None:
        with loops.loop(height) as i, loops.loop(width) as j:
            output.store((i, j), old.load((i, j)))
        with loops.loop(rows.shape[0]) as n:
            row = loops.index(at.load((n,)), height)
            with loops.loop(width) as j:
                value = new.load((n, j))
                if reduction != "none":
                    value = apply(reduction, output.load((row, j)), value)
                output.store((row, j), value)

    return Procedure(x.type, (x, rows, updates), reference, write)


def _mean(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """Scatter by the mean. Each term is divided before it is added, so that no sum overflows."""
    require_kind("iuf", x)
    wide = DType.FLOAT64 if x.dtype.is_float else DType.INT64 if x.dtype.is_signed else DType.UINT64
    ones = [compute((t.shape[0], 1), lambda *_: as_expr(1, wide)) for t in (x, updates)]
    counts = _update_rows(ones[0], rows, ones[1], "add")

    def total(function: str) -> Tensor:
        old = compute(x.shape, lambda i, j: apply(function, x[i, j].cast(wide), counts[i, 0]))
        new = compute(
            updates.shape,
            lambda n, j: apply(function, updates[n, j].cast(wide), counts[rows[n], 0]),
        )
        return _update_rows(old, rows, new, "add")

    quotients = total("div")
    if x.dtype.is_float:
        return cast(quotients, x.dtype)
    rests = total("rem")

    def element(i: Dim, j: Dim) -> Expr:
        rest, count = rests[i, j], counts[i, 0]
        rounded_up = (apply("rem", rest, count) < 0).cast(wide)
        return (quotients[i, j] + rest / count - rounded_up).cast(x.dtype)

    return compute(x.shape, element)
