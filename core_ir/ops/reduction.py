"""Reductions and running totals. `axes` lists every reduced axis, so an empty list reduces nothing.
In a running total, `exclusive` leaves each element out of its own, and `reverse` starts from the
back. Totals of float16 are kept in float32."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from core_ir.compute import (
    Procedure,
    Readable,
    Tensor,
    Writable,
    cast,
    compute,
    pointwise,
    reduce_axes,
    reshape,
    widened,
)
from core_ir.dim import Dim, maximum, minimum, product
from core_ir.expr import Expr, apply, as_expr, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._checks import normal_axes, only, require_axes, require_kind, require_positive
from core_ir.ops._common import float_type
from core_ir.reference import COMBINERS
from core_ir.shapes import normal_axis
from core_ir.spelling import Contents, Results, Use, fixed, flag, reads, writes
from core_ir.types import Array, DType

Axes = Sequence[int]
Reducer = Callable[[Tensor, Axes], Tensor]
"""Leaves the reduced axes in place, and may leave the result in a wider type."""


def _read_reduction(
    use: Use, x: Value, *, keepdims: int, axes: Axes = (), noop_with_empty_axes: int = 0
) -> Results:
    is_explicit = flag("noop_with_empty_axes", noop_with_empty_axes) or axes
    chosen = axes if is_explicit else range(x.rank)
    return use.emit(x, axes=tuple(dict.fromkeys(normal_axes(chosen, x.rank))), keepdims=keepdims)


def _write_reduction(node: Node) -> Attrs:
    return {**node.attrs, "noop_with_empty_axes": not node.attrs["axes"]}


def _reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Declare a reduction op, with its reader and its writer."""

    def register(reducer: Reducer) -> Reducer:
        def definition(x: Tensor, *, axes: tuple[int, ...], keepdims: bool = True) -> Tensor:
            require_axes(axes, x.rank)
            return _finished(cast(reducer(x, axes), x.dtype), axes, keepdims)

        primitive(name, reducer.__doc__)(definition)
        reads(name)(_read_reduction)
        writes(name)(_write_reduction)
        return reducer

    return register


def _finished(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """Drop the reduced axes, unless `keepdims`."""
    return reshape(x, (dim for axis, dim in enumerate(x.shape) if keepdims or axis not in axes))


def _fractional(x: Tensor) -> Tensor:
    return cast(x, float_type(x.dtype))


@_reduction("ReduceSum")
def total(x: Tensor, axes: Axes) -> Tensor:
    """The sum. That of float16 is kept in float32."""
    require_kind("iuf", x)
    return reduce_axes("add", widened(x), axes)


@_reduction("ReduceMean")
def mean(x: Tensor, axes: Axes) -> Tensor:
    """The sum, divided by the count. That of integers is kept in 64 bits."""
    count = product(x.shape[axis] for axis in axes)
    if x.dtype.is_integer:
        x = cast(x, DType.INT64 if x.dtype.is_signed else DType.UINT64)
    return pointwise(lambda e: e / count, total(x, axes))


@_reduction("ReduceProd")
def _product(x: Tensor, axes: Axes) -> Tensor:
    """The product."""
    require_kind("iuf", x)
    return reduce_axes("mul", widened(x), axes)


@_reduction("ReduceMax")
def largest(x: Tensor, axes: Axes) -> Tensor:
    """The largest element. NaN is passed on."""
    return reduce_axes("max", x, axes)


@_reduction("ReduceMin")
def _smallest(x: Tensor, axes: Axes) -> Tensor:
    """The smallest element. NaN is passed on."""
    return reduce_axes("min", x, axes)


@_reduction("ReduceL1")
def _l1(x: Tensor, axes: Axes) -> Tensor:
    """`sum(abs(x))`."""
    return total(pointwise(abs, x), axes)


@_reduction("ReduceSumSquare")
def _sum_square(x: Tensor, axes: Axes) -> Tensor:
    """`sum(x * x)`."""
    return total(pointwise(lambda e: e * e, widened(x)), axes)


@_reduction("ReduceL2")
def _l2(x: Tensor, axes: Axes) -> Tensor:
    """`sqrt(sum(x * x))`."""
    return pointwise(functools.partial(apply, "sqrt"), _sum_square(_fractional(x), axes))


@_reduction("ReduceLogSum")
def _log_sum(x: Tensor, axes: Axes) -> Tensor:
    """`log(sum(x))`."""
    return pointwise(functools.partial(apply, "log"), total(_fractional(x), axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    x = _fractional(x)
    shift = pointwise(lambda top: select(abs(top) < math.inf, top, 0), largest(x, axes))
    powers = pointwise(lambda e, s: apply("exp", e - s), x, shift)
    return pointwise(lambda e, s: e + s, _log_sum(powers, axes), shift)


def _position_of(name: str, extreme: Reducer, doc: str) -> None:
    """Declare ArgMax or ArgMin."""

    def definition(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        require_axes([axis], x.rank)
        require_positive(x.shape[axis], f"the extent of axis {axis}")
        best = extreme(x, [axis])
        elsewhere = 0 if select_last_index else x.shape[axis] - 1

        def candidate(*index: Dim) -> Expr:
            element = x[index]
            is_best = element.eq(best.broadcast_at(index)) | element.ne(element)
            return select(is_best, as_expr(index[axis]), elsewhere)

        pick = largest if select_last_index else _smallest
        return _finished(pick(compute(x.shape, candidate), [axis]), [axis], keepdims)

    primitive(name, doc)(definition)


_position_of("ArgMax", largest, "Where the largest element is, or a NaN, as int64.")
_position_of("ArgMin", _smallest, "Where the smallest element is, or a NaN, as int64.")


def _cumulative(name: str, combiner: str, doc: str) -> None:
    def definition(
        x: Tensor, *, axis: int, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        require_kind("iuf", x)
        require_axes([axis], x.rank)
        shape = (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :]))
        totals = _totals(reshape(widened(x), shape), combiner, reverse)
        if exclusive:
            totals = _shifted(totals, combiner, 1 if reverse else -1)
        return cast(reshape(totals, x.shape), x.dtype)

    primitive(name, doc)(definition)


def _shifted(x: Tensor, combiner: str, step: int) -> Tensor:
    nothing = identity_of(combiner, x.dtype)
    return compute(x.shape, lambda i, t, j: x.read((i, t + step, j), nothing))


def _totals(x: Tensor, combiner: str, reverse: bool) -> Tensor:
    """The running totals along the middle one of three axes."""
    outer, length, inner = x.shape

    def reference(array: Array) -> Array:
        combine, step = COMBINERS[combiner], -1 if reverse else 1
        with np.errstate(all="ignore"):
            return np.asarray(combine.accumulate(array[:, ::step], 1, array.dtype)[:, ::step])

    def write(loops: LoopBuilder, output: Writable, terms: Readable) -> None:
        def at(time: Dim) -> tuple[Dim, ...]:
            return i, length - 1 - time if reverse else time, j

        with loops.loop(outer) as i:
            with loops.loop(minimum(length, 1)), loops.loop(inner) as j:
                output.store(at(0), terms.load(at(0)))
            with loops.loop(maximum(length - 1, 0)) as t, loops.loop(inner) as j:
                output.store(at(t + 1), apply(combiner, output.load(at(t)), terms.load(at(t + 1))))

    return Procedure(x.type, (x,), reference, write)


_cumulative("CumSum", "add", "The running sum.")
_cumulative("CumProd", "mul", "The running product.")


@reads("CumSum", "CumProd")
def _read_cumulative(use: Use, x: Value, *, axis: Sequence[Dim], **flags: int) -> Results:
    return use.emit(x, axis=normal_axis(fixed("axis", only(axis, "axis")), x.rank), **flags)


@writes("CumSum", "CumProd")
def _write_cumulative(node: Node) -> Attrs:
    return {**node.attrs, "axis": Contents.scalar(node.attrs["axis"])}
