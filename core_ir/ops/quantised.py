"""Ops from int8 to int8, or from uint8 to uint8, which ONNX does not have. Each stands for a float
op between DequantizeLinear and QuantizeLinear: see [quantisation](quantisation.md). An element `q`
of `x` means `(q - x_zero) * x_scale`. The result `y` is likewise, and lies from `low` to `high`."""


# A sum and its requantisation share one `compute`, so that no wide tensor is ever stored.

import math

from core_ir.builder import Builder
from core_ir.compute import Tensor, cast, compute, pointwise, reduce, reduce_axes
from core_ir.dim import Dim, proves_at_most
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
from core_ir.graph import Node, Value
from core_ir.op import find_op
from core_ir.ops._checks import require, require_axes
from core_ir.ops._requantisation import (
    ACTIVATIONS,
    ADD_HEADROOM,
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
from core_ir.ops.quantisation import limits, require_onnx_rounding
from core_ir.shapes import broadcast, broadcast_index, same
from core_ir.spelling import written_as
from core_ir.types import DType, Shape

QUANTISED_OPS = ACTIVATIONS.keys()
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
    return _combined("add", a, b, y)


def _combined(function: str, a: QuantisedTensor, b: QuantisedTensor, y: Requantisation) -> Tensor:
    """The sum or the difference of two tensors, once both count in one unit."""
    of_a, of_b, of_sum = sum_multipliers(a.scale, b.scale, y.scale)

    def element(p: Expr, q: Expr) -> Expr:
        if not y.is_fixed_point:
            return y.of(apply(function, a.real(p, y.scale), b.real(q, y.scale)))
        left = Rescaling.of(of_a)(apply("shl", a.steps(p), ADD_HEADROOM))
        right = Rescaling.of(of_b)(apply("shl", b.steps(q), ADD_HEADROOM))
        return y.rescaled(apply(function, left, right), of_sum)

    return pointwise(element, a.tensor, b.tensor)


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
    return pointwise(lambda power, total: y.of(power / total / y.scale), powers, totals)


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


@written_as("QAdd", "QAveragePool", "QMaxPool", "QSoftmax")
def _write_unweighted(builder: Builder, node: Node) -> Value:
    """Spell an op as ONNX does: a float op between DequantizeLinear and QuantizeLinear."""
    named = zip(find_op(node.op).signature.parameters, node.operands, strict=False)
    operands = [_dequantised(builder, node, name, value) for name, value in named]
    return _requantised(builder, node, _float_op(builder, node, *operands))


@written_as("QConv", "QMatMul")
def _write_layer(builder: Builder, node: Node) -> Value:
    """Spell a product likewise, with its weights and its bias dequantised too."""
    x, w, w_scale = node.operands[:3]
    bias, w_zero = (*node.inputs[3:], None, None)[:2]
    if w_zero is not None and w_zero.shape != w_scale.shape:
        shape = broadcast(w_scale.shape, w_zero.shape)
        w_scale, w_zero = (builder.add("Expand", v, shape=shape) for v in (w_scale, w_zero))
    axis = 0 if node.op == "QConv" else w.rank - 1
    operands = [
        _dequantised(builder, node, "x", x),
        builder.add("DequantizeLinear", w, w_scale, w_zero, axis=axis),
    ]
    if bias is not None and bias.dtype == DType.INT32:
        unit = builder.add("Mul", w_scale, builder.scalar(node.attrs["x_scale"], DType.FLOAT32))
        bias = builder.add("DequantizeLinear", bias, unit)
    if node.op == "QConv" or bias is None:
        return _requantised(builder, node, _float_op(builder, node, *operands, bias))
    unbiased = _float_op(builder, node, *operands)
    return _requantised(builder, node, builder.add("Add", unbiased, bias))


def _float_op(builder: Builder, node: Node, *operands: Value | None) -> Value:
    op = find_op(node.op.removeprefix("Q"))
    attrs = {name: a for name, a in node.attrs.items() if name in op.signature.parameters}
    return builder.add(op.name, *operands, **attrs)


def _scale_and_zero(builder: Builder, node: Node, name: str) -> tuple[Value, Value]:
    scale, zero = node.attrs[f"{name}_scale"], node.attrs[f"{name}_zero"]
    return builder.scalar(scale, DType.FLOAT32), builder.scalar(zero, node.output.dtype)


def _dequantised(builder: Builder, node: Node, name: str, value: Value) -> Value:
    return builder.add("DequantizeLinear", value, *_scale_and_zero(builder, node, name))


def _requantised(builder: Builder, node: Node, y: Value) -> Value:
    require_onnx_rounding(node)
    attrs, dtype = node.attrs, node.output.dtype
    if (levels := (attrs["low"], attrs["high"])) != limits(dtype):
        reals = [(level - attrs["y_zero"]) * attrs["y_scale"] for level in levels]
        y = builder.add("Clip", y, *(builder.scalar(real, DType.FLOAT32) for real in reals))
    scale, zero = _scale_and_zero(builder, node, "y")
    return builder.add("QuantizeLinear", y, scale, zero, output_dtype=dtype)
