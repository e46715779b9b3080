"""Reading at indices that are data. A negative one counts from the back, and one that is out of
range fails the run."""

import math
from collections.abc import Sequence

from core_ir.compute import Tensor, checked, compute, reshape
from core_ir.dim import Dim
from core_ir.errors import ModelError
from core_ir.expr import Expr, as_expr, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._common import (
    converted,
    only,
    require,
    require_at_most,
    require_axes,
    require_kind,
    reshaped,
)
from core_ir.shapes import broadcast_index, normal_axis, same
from core_ir.spelling import Contents, Results, Use, reads, reads_computed, writes
from core_ir.types import DType


@primitive("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """NumPy's `take`: the axes of `indices` stand in place of `axis`."""
    require_kind("i", indices)
    require_axes([axis], x.rank)
    after = axis + indices.rank

    def element(*index: Dim) -> Expr:
        return x[*index[:axis], position(indices[index[axis:after]], x, axis), *index[after:]]

    return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)


@primitive("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """NumPy's `take_along_axis`: the result has the shape of `indices`."""
    require_kind("i", indices)
    require_axes([axis], x.rank)
    require(indices.rank == x.rank, f"the indices are {indices.type}, but the data is {x.type}")
    for other in range(x.rank):
        if other != axis:
            require_at_most(indices.shape[other], x.shape[other], f"axis {other} of the indices")

    def element(*index: Dim) -> Expr:
        return x[*index[:axis], position(indices[index], x, axis), *index[axis + 1 :]]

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
        picked = [position(indices[*row, k], x, batch_dims + k) for k in range(depth)]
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


def position(index: Expr, x: Tensor, axis: int) -> Expr:
    """An index from data as a position along an axis of `x`, with a check of its range."""
    index, size = index.cast(DType.INT64), x.shape[axis]
    at = select(index < 0, index + size, index)
    message = f"an index is out of range for axis {axis}, whose size is {size}"
    return checked(at, (at >= 0) & (at < size), message)
