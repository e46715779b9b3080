"""Ops from int8 to int8, or from uint8 to uint8, which ONNX does not have. Each stands for a float
op between DequantizeLinear and QuantizeLinear: see [quantisation](quantisation.md). An element `q`
of `x` means `(q - x_zero) * x_scale`. The result `y` is likewise, and lies from `low` to `high`."""


# A sum and its requantisation share one `compute`, so that no wide tensor is ever stored.

import math
from dataclasses import replace
from typing import Any

import numpy as np

from core_ir.compute import Tensor, cast, compute, pointwise, reduce, reduce_axes, reshape, table
from core_ir.dim import Dim, product, proves_at_most
from core_ir.errors import ModelError
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.fixed_point import (
    EXP_FRACTION,
    Rescaling,
    divide_away,
    exp_of_negative,
    mul_q31,
    multiplier_and_shift,
    normalised,
    reciprocal_of_one_plus,
    shr_round,
)
from core_ir.ops import layout, resize, slicing
from core_ir.ops._checks import require, require_axes, require_kind, require_length
from core_ir.ops._requantisation import (
    ACTIVATIONS,
    ADD_HEADROOM,
    FLOAT,
    SUM,
    QuantisedLayer,
    QuantisedTensor,
    Requantisation,
    quantised_op,
    sum_multipliers,
)
from core_ir.ops._window import (
    convolution_window,
    convolved,
    counted_taps,
    pooled_shape,
    slides,
    under_window,
)
from core_ir.ops.quantisation import limits
from core_ir.reference import evaluate_tensors
from core_ir.shapes import broadcast, broadcast_index, same
from core_ir.types import DType, Shape

INDIVISIBLE_OPS = ("QConv", "QMatMul", "QAdd", "QAveragePool", "QMaxPool", "QSoftmax")
"""These are offered only whole. A backend that lacks any other is offered ONNX's nodes for it."""
LONGEST_MEAN = 2**23
"""The most bytes whose sum is sure to fit an int32."""
_SOFTMAX_WHOLE_BITS = 12
"""Of the fixed-point sum of a row's powers."""


@quantised_op("QConv", "x")
def conv(
    x: QuantisedTensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    y: Requantisation,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """`Conv`, summed in int32. `w_scale` and `w_zero` have one element, or one for each filter. An
    int32 `bias` counts in units of `x_scale * w_scale`; a float32 one is added as it is."""
    window = convolution_window(x.tensor, w, strides, dilations, pads, group)
    filters, depth, *kernel = w.shape
    layer = QuantisedLayer("QConv", x, w, filters, w_scale, bias, w_zero, y)

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        channel = g * (filters // group) + m

        def indices(c: Dim, *tap: Dim) -> tuple[Shape, Shape]:
            return (n, g * depth + c, *under_window(window, position, tap)), (channel, c, *tap)

        return layer.element(channel, [depth, *kernel], indices)

    return convolved(x.tensor, filters, group, window, element)


@quantised_op("QMatMul", "x")
def matmul(
    x: QuantisedTensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    y: Requantisation,
) -> Tensor:
    """`MatMul` of matrices or batches of them. Each column is as a filter of `QConv`."""
    a = x.tensor
    require(min(a.rank, w.rank) >= 2, f"expected matrices, not {a.type} and {w.type}")
    depth = same(a.shape[-1], w.shape[-2], "the inner dimensions")
    layer = QuantisedLayer("QMatMul", x, w, w.shape[-1], w_scale, bias, w_zero, y)

    def element(*index: Dim) -> Expr:
        *outer, row, column = index
        in_x, in_w = (broadcast_index(outer, t.shape[:-2]) for t in (a, w))
        return layer.element(column, [depth], lambda k: ((*in_x, row, k), (*in_w, k, column)))

    return compute((*broadcast(a.shape[:-2], w.shape[:-2]), a.shape[-2], w.shape[-1]), element)


@quantised_op("QAdd", "a", "b")
def add(a: QuantisedTensor, b: QuantisedTensor, *, y: Requantisation) -> Tensor:
    """`Add`."""
    if y.is_fixed_point:
        return _in_one_unit("add", a, b, y)
    return pointwise(lambda p, q: y.of(a.real(p, y.scale) + b.real(q, y.scale)), a.tensor, b.tensor)


@quantised_op("QSub", "a", "b")
def subtract(a: QuantisedTensor, b: QuantisedTensor, *, y: Requantisation) -> Tensor:
    """`Sub`."""
    if y.is_fixed_point:
        return _in_one_unit("sub", a, b, y)
    return pointwise(lambda p, q: y.of_real(a.real(p) - b.real(q)), a.tensor, b.tensor)


def _in_one_unit(
    function: str, a: QuantisedTensor, b: QuantisedTensor, y: Requantisation
) -> Tensor:
    """The sum or the difference of two tensors, once both are rescaled to one fine unit."""
    of_a, of_b, of_sum = sum_multipliers(a.scale, b.scale, y.scale)

    def element(p: Expr, q: Expr) -> Expr:
        left = Rescaling.of(of_a)(apply("shl", a.steps(p), ADD_HEADROOM))
        right = Rescaling.of(of_b)(apply("shl", b.steps(q), ADD_HEADROOM))
        return y.rescaled(apply(function, left, right), of_sum)

    return pointwise(element, a.tensor, b.tensor)


@quantised_op("QMul", "a", "b")
def multiply(a: QuantisedTensor, b: QuantisedTensor, *, y: Requantisation) -> Tensor:
    """`Mul`."""
    if not y.is_fixed_point:
        return pointwise(lambda p, q: y.of_real(a.real(p) * b.real(q)), a.tensor, b.tensor)
    factor = multiplier_and_shift(a.scale * b.scale / y.scale)
    return pointwise(lambda p, q: y.rescaled(a.steps(p) * b.steps(q), factor), a.tensor, b.tensor)


@quantised_op("QAveragePool", "x")
def average_pool(
    x: QuantisedTensor,
    *,
    y: Requantisation,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """`AveragePool`, summed in int32."""
    window = slides(x.tensor, kernel_shape, strides, dilations, pads)

    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def term(*tap: Dim) -> Expr:
            return x.padded_steps((n, c, *under_window(window, position, tap)))

        total = reduce("add", kernel_shape, term)
        count = counted_taps(window, position, count_include_pad)
        if y.is_fixed_point and (x.scale, x.zero) == (y.scale, y.zero):
            # TensorFlow Lite averages the bytes as they are, so halves go away from the byte 0.
            divisor = as_expr(count, SUM)
            return y.of(divide_away(total + divisor * x.zero, divisor) - x.zero)
        return y.averaged(x, total, count, math.prod(kernel_shape))

    return compute(pooled_shape(x.tensor, window, ceil_mode), element)


@quantised_op("QMaxPool", "x")
def max_pool(
    x: QuantisedTensor,
    *,
    y: Requantisation,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
) -> Tensor:
    """`MaxPool`."""
    window = slides(x.tensor, kernel_shape, strides, dilations, pads)

    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def term(*tap: Dim) -> Expr:
            return x.tensor.read((n, c, *under_window(window, position, tap)), limits(y.dtype)[0])

        return y.converted(x, reduce("max", kernel_shape, term))

    return compute(pooled_shape(x.tensor, window, ceil_mode), element)


@quantised_op("QSoftmax", "x")
def softmax(x: QuantisedTensor, *, y: Requantisation, axis: int) -> Tensor:
    """`Softmax`."""
    require_axes([axis], x.tensor.rank)
    tops = reduce_axes("max", x.tensor, [axis])
    if y.is_fixed_point:
        return _fixed_point_shares(_fixed_point_powers(x, tops), y, axis)
    powers = pointwise(lambda e, top: apply("exp", x.real(e) - x.real(top)), x.tensor, tops)
    totals = reduce_axes("add", powers, [axis])
    return pointwise(lambda power, total: y.of_real(power / total), powers, totals)


def _fixed_point_powers(x: QuantisedTensor, tops: Tensor) -> Tensor:
    """e to the power of each element less the top of its row, as a Q31."""
    rescaling = Rescaling.of(multiplier_and_shift(x.scale * 2**EXP_FRACTION))
    assert isinstance(rescaling.left, int)
    radius = 31 << EXP_FRACTION >> rescaling.left

    def power(element: Expr, top: Expr) -> Expr:
        below = element.cast(SUM) - top.cast(SUM)
        return select(below >= -radius, exp_of_negative(rescaling(below)), 0)

    return pointwise(power, x.tensor, tops)


def _fixed_point_shares(powers: Tensor, y: Requantisation, axis: int) -> Tensor:
    """Each Q31 divided by the sum of its row, and requantised."""
    terms: Tensor = pointwise(lambda power: shr_round(power, _SOFTMAX_WHOLE_BITS), powers)
    if not proves_at_most(powers.shape[axis], 2**_SOFTMAX_WHOLE_BITS - 1):
        terms = cast(terms, DType.INT64)
    totals = reduce_axes("add", terms, [axis])
    multiplier, shift = map(int, multiplier_and_shift(1 / y.scale))
    is_power_of_two = multiplier == 2**30  # then TensorFlow Lite only shifts, and so rounds once
    offset = _SOFTMAX_WHOLE_BITS - shift + is_power_of_two

    def share(power: Expr, reciprocal: Expr, count: Expr) -> Expr:
        part = mul_q31(power, reciprocal)
        part = part if is_power_of_two else mul_q31(part, multiplier)
        return y.of(select(count < 32, shr_round(part, count & 31), 0))

    reciprocals = pointwise(lambda total: reciprocal_of_one_plus(normalised(total)[0]), totals)
    counts = pointwise(lambda total: normalised(total)[1] + offset, totals)
    return pointwise(share, powers, reciprocals, counts)


@quantised_op("QReduceMean", "x")
def mean(
    x: QuantisedTensor, *, y: Requantisation, axes: tuple[int, ...], keepdims: bool = True
) -> Tensor:
    """`ReduceMean` of a fixed number of elements, summed in int32."""
    require_axes(axes, x.tensor.rank)
    count = product(x.tensor.shape[axis] for axis in axes)
    if not isinstance(count, int) or not 0 < count <= LONGEST_MEAN:
        raise ModelError(f"it can average from 1 to {LONGEST_MEAN} elements, not {count}")
    totals = reduce_axes("add", pointwise(x.steps, x.tensor), axes)
    means = pointwise(lambda total: y.averaged(x, total, count, count), totals)
    return reshape(means, (n for axis, n in enumerate(means.shape) if keepdims or axis not in axes))


def _activation(op: str) -> None:
    """Declare the quantised form of an activation function, which in fixed point is a table."""

    def definition(x: QuantisedTensor, *, y: Requantisation, **attrs: Any) -> Tensor:
        if not y.is_fixed_point:
            return y.through_floats(op, x, **attrs)
        least = limits(y.dtype)[0]
        levels = replace(x, tensor=compute([256], lambda i: as_expr(i + least).cast(y.dtype)))
        results = y.through_floats(op, levels, **attrs)
        known = table(op.lower(), results.type, lambda: evaluate_tensors([results], {})[0])
        return pointwise(lambda element: known[element.cast(DType.INT64) - least], x.tensor)

    definition.__doc__ = f"`{op}`."
    quantised_op(f"Q{op}", "x")(definition)


for _op in ("Sigmoid", "Tanh", "HardSigmoid", "HardSwish"):
    _activation(_op)


@quantised_op("QLeakyRelu", "x")
def leaky_relu(x: QuantisedTensor, *, y: Requantisation, alpha: float = 0.01) -> Tensor:
    """`LeakyRelu`."""
    if not y.is_fixed_point:
        return y.through_floats("LeakyRelu", x, alpha=alpha)
    # TensorFlow Lite works these two factors out in float32.
    slopes = np.array([1, abs(alpha)], np.float32) * x.scale / y.scale
    above, below = (Rescaling.of(multiplier_and_shift(slope)) for slope in slopes)

    def element(level: Expr) -> Expr:
        steps = x.steps(level)
        return y.of(select(steps < 0, below(-steps if alpha < 0 else steps), above(steps)))

    return pointwise(element, x.tensor)


@quantised_op("QIdentity", "x")
def identity(x: QuantisedTensor, *, y: Requantisation) -> Tensor:
    """The same numbers at another scale, or within bounds: a Relu or a Clip by itself."""
    return y.converted_tensor(x)


@quantised_op("QConcat")
def concat(
    first: Tensor,
    *others: Tensor,
    y: Requantisation,
    x_scales: tuple[float, ...],
    x_zeros: tuple[int, ...],
    axis: int,
) -> Tensor:
    """`Concat`, with a scale and a zero point for each operand."""
    require_kind("iu", first, *others)
    require_length(1 + len(others), x_scales=x_scales, x_zeros=x_zeros)
    parts = map(QuantisedTensor, (first, *others), x_scales, x_zeros)
    return layout.concat(*map(y.converted_tensor, parts), axis=axis)


@quantised_op("QSlice", "x")
def slice_of(x: QuantisedTensor, *, y: Requantisation, **attrs: Any) -> Tensor:
    """`Slice`, or one of the results of a `Split`."""
    return y.converted_tensor(replace(x, tensor=slicing.slice_of(x.tensor, **attrs)))


@quantised_op("QPad", "x")
def pad(x: QuantisedTensor, *, y: Requantisation, **attrs: Any) -> Tensor:
    """`Pad`. `value` is a real number, which is quantised as the result is."""
    fill = compute((), lambda: y.of_real(as_expr(attrs["value"], FLOAT)))
    (level,) = evaluate_tensors([fill], {})
    return slicing.pad(y.converted_tensor(x), **attrs | {"value": level.item()})


@quantised_op("QResize", "x")
def resized(x: QuantisedTensor, *, y: Requantisation, **attrs: Any) -> Tensor:
    """`Resize`. One that interpolates or crops is worked in float32, whatever the rounding."""
    if attrs["mode"] != "nearest" or attrs["roi"] is not None:
        return y.through_floats("Resize", x, **attrs)
    return resize.resize(y.converted_tensor(x), **attrs)


QUANTISED_OPS = dict(ACTIVATIONS)
"""Each, with the names of the operands whose scales are its attributes."""
ROUNDING_OPS = frozenset([*QUANTISED_OPS, "QuantizeLinear"])
"""The ops that round to a quantised type: each has a `rounding`, and gets a tolerance."""
