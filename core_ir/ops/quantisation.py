"""ONNX's own ops on quantised tensors. Between floats and integers, the scale and the zero point
have one element, or one for each position along `axis`, or one for each block of `block_size`
positions along it. Products of 8-bit integers are summed exactly in int32, and leave out a zero
point that the file fixes at 0."""

import math
from typing import Any

from core_ir.builder import Builder
from core_ir.compute import Combiner, Tensor, compute, pointwise, reduce, reduce_axes, reshape
from core_ir.dim import Dim, ceil_div
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, Operand, apply, as_expr, identity_of, select
from core_ir.graph import Attrs, Constant, Node, Value
from core_ir.op import Implied, primitive
from core_ir.ops._checks import (
    require,
    require_axes,
    require_broadcasts_to,
    require_choice,
    require_kind,
    require_shape,
)
from core_ir.ops._common import converted, replaced, reshaped
from core_ir.ops._window import Slide, convolution_window, convolved, read_convolution, under_window
from core_ir.ops.linear import as_matrices, matrix_product, without_added_axes
from core_ir.reference import evaluate_tensors
from core_ir.shapes import normal_axis
from core_ir.spelling import Results, Use, needs_opset, reads, writes, written_as
from core_ir.types import DType, Shape

BYTES = (DType.INT8, DType.UINT8)
ONNX, TFLITE = Implied("onnx"), "tflite"
ROUNDINGS = (ONNX, TFLITE)
"""Whose arithmetic a quantised op follows."""
FLOAT8_FORMATS = {"e4m3fn": (3, 7), "e4m3fnuz": (3, 8), "e5m2": (2, 15), "e5m2fnuz": (2, 16)}
"""The bits of each one's fraction, and the bias of its exponent."""
_SUM = DType.INT32


@primitive("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 0,
    block_size: int = 0,
    output_dtype: DType = DType.UINT8,
    rounding: str = ONNX,
) -> Tensor:
    """`round(x / scale) + zero_point`, saturated. Halves go to the even side or, with the
    `rounding` "tflite", away from 0. NaN goes to the least integer."""
    require_choice("rounding", rounding, ROUNDINGS)
    dtype = DType(output_dtype)
    require(dtype.is_integer and dtype.itemsize <= 2, f"cannot quantise to {dtype}")
    if zero_point is not None:
        require(zero_point.dtype == dtype, f"the zero point is {zero_point.dtype}, not {dtype}")

    def element(*index: Dim) -> Expr:
        step, zero = (_parameter(p, x, index, axis, block_size) for p in (scale, zero_point))
        steps = x[index].cast(DType.FLOAT32) / step
        return quantised(steps, zero, *limits(dtype), rounding).cast(dtype)

    return compute(x.shape, element)


@primitive("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 0,
    block_size: int = 0,
) -> Tensor:
    """`(x - zero_point) * scale`. It is never folded, so that weights stay small."""
    require_kind("iu", x, zero_point)
    require_kind("f", scale)

    def element(*index: Dim) -> Expr:
        step, zero = (_parameter(p, x, index, axis, block_size) for p in (scale, zero_point))
        return ((x[index].cast(DType.FLOAT32) - zero) * step).cast(scale.dtype)

    return compute(x.shape, element)


@primitive("DequantizeFloat8")
def dequantize_float8(
    x: Tensor, scale: Tensor, *, kind: str, axis: int = 0, block_size: int = 0
) -> Tensor:
    """`x * scale`, where each uint8 of `x` is an 8-bit float of the `kind` "e4m3fn", "e4m3fnuz",
    "e5m2" or "e5m2fnuz". It is never folded either."""
    require_choice("kind", kind, FLOAT8_FORMATS)
    require(x.dtype == DType.UINT8, f"expected uint8 elements, not {x.dtype}")
    require_kind("f", scale)

    def element(*index: Dim) -> Expr:
        step = _parameter(scale, x, index, axis, block_size)
        return (_float8(x[index].cast(DType.INT32), kind) * step).cast(scale.dtype)

    return compute(x.shape, element)


def _float8(byte: Expr, kind: str) -> Expr:
    (fraction, bias), magnitude = FLOAT8_FORMATS[kind], byte & 0x7F
    normal = (apply("shl", magnitude, 23 - fraction) + (127 - bias << 23)).bitcast(DType.FLOAT32)
    subnormal = magnitude.cast(DType.FLOAT32) * 2.0 ** (1 - bias - fraction)
    real = select(magnitude < 1 << fraction, subnormal, normal)
    if kind == "e5m2":
        real, is_nan = select(magnitude.eq(0x7C), math.inf, real), magnitude > 0x7C
    else:
        is_nan = byte.eq(0x80) if kind.endswith("uz") else magnitude.eq(0x7F)
    return select(is_nan, math.nan, select(byte < 0x80, real, -real))


@written_as("DequantizeFloat8")
def _write_float8(builder: Builder, node: Node) -> Value:
    """Spell it as a lookup among all 256 values, times the scale of each element."""
    (x, scale), spread = node.operands, dict(node.attrs)
    kind = spread.pop("kind")
    values = compute([256], lambda n: _float8(as_expr(n, DType.INT32), kind))
    table = Constant.of(f"float8({kind})", evaluate_tensors([values], {})[0])
    reals = builder.add("Gather", table, builder.add("Cast", x, to=DType.INT32))
    ones = builder.add("Expand", builder.scalar(1, DType.INT8), shape=x.shape)
    steps = builder.add(
        "DequantizeLinear", ones, converted(builder, scale, DType.FLOAT32), **spread
    )
    return converted(builder, builder.add("Mul", reals, steps), scale.dtype)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    return int(identity_of("max", dtype)), int(identity_of("min", dtype))


def quantised(steps: Expr, zero: Operand, low: int, high: int, rounding: str = ONNX) -> Expr:
    """The whole number from `low` to `high` that is nearest to `steps` above `zero`."""
    nearest = apply("round", steps)
    if rounding == TFLITE:
        away = steps + select(steps < 0, as_expr(-0.5, steps.dtype), 0.5)
        nearest = select(abs(steps - nearest).eq(0.5), away, nearest)
    level = nearest + zero
    return select(level > low, apply("min", level, high), low)


def _parameter(table: Tensor | None, x: Tensor, index: Shape, axis: int, block: int) -> Operand:
    """The scale or the zero point for one element of `x`, as a float32."""
    if table is None:
        return 0
    if table.type.size == 1:
        return reshape(table, ())[()].cast(DType.FLOAT32)
    require_axes([axis], x.rank)
    require(block >= 0, f"block_size must be 0 or more, not {block}")
    shape: Shape = (x.shape[axis],)
    at: Shape = (index[axis],)
    if block:
        shape = replaced(x.shape, axis, ceil_div(x.shape[axis], block))
        at = replaced(index, axis, index[axis] // block)
    require_shape(table, shape, "the scales and zero points")
    return table[at].cast(DType.FLOAT32)


@reads("QuantizeLinear")
def _read_quantize(
    use: Use,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    output_dtype: DType | None = None,
    precision: int = 0,
    saturate: int = 1,  # only for 8-bit floats
    **spread: int,
) -> Results:
    if precision:
        raise UnsupportedError("it sets the precision of its division")
    dtype = output_dtype or (zero_point.dtype if zero_point else DType.UINT8)
    return use.emit(x, scale, zero_point, output_dtype=dtype, **_spread(x, scale, **spread))


@reads("DequantizeLinear")
def _read_dequantize(
    use: Use,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    output_dtype: DType | None = None,
    **spread: int,
) -> Results:
    if output_dtype not in (None, scale.dtype):
        raise UnsupportedError(f"its scale is {scale.dtype}, but its result {output_dtype}")
    if kind := use.narrow_type.partition("float8")[2]:
        if zero_point and not (isinstance(zero_point, Constant) and not zero_point.data.any()):
            raise UnsupportedError("the zero point of 8-bit floats must be 0")
        return use.builder.add(
            "DequantizeFloat8", x, scale, kind=kind, **_spread(x, scale, **spread)
        )
    return use.emit(x, scale, zero_point, **_spread(x, scale, **spread))


def _spread(x: Value, scale: Value, axis: int = 1, block_size: int = 0) -> dict[str, Any]:
    """The attributes that say how scales are spread over `x`. A single scale needs none."""
    if scale.type.size == 1:
        return {}
    return {"axis": normal_axis(axis, x.rank), "block_size": block_size}


@writes("QuantizeLinear", "DequantizeLinear")
def _write(node: Node) -> Attrs:
    """Write the attributes, less those that go without saying and would need a later opset."""
    require_onnx_rounding(node)
    implied = {"block_size": 0, "output_dtype": (node.inputs[2:] and node.output.dtype) or "uint8"}
    return {name: value for name, value in node.attrs.items() if value != implied.get(name)}


def require_onnx_rounding(node: Node) -> None:
    """Refuse to write a node as ONNX ops that would give other bits."""
    if rounding := node.attrs.get("rounding"):
        raise UnsupportedError(f"ONNX has no ops with the rounding {rounding!r}")


@needs_opset("QuantizeLinear")
def _opset_of_quantize(node: Node) -> int:
    x, scale, *_ = node.operands
    return 13 if x.dtype == scale.dtype else 23


@primitive("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8, with the scale and the zero point that span its values and 0. If all of them
    are 0, the scale is 1."""
    require(x.dtype == DType.FLOAT32, f"expected float32 elements, not {x.dtype}")
    least, greatest = limits(DType.UINT8)

    def extreme(end: Combiner) -> Tensor:
        by_row = reduce_axes(end, x, range(x.rank)[-1:])  # so that threads can share the work
        return reshape(reduce_axes(end, by_row, range(x.rank)), ())

    low, high = extreme("min"), extreme("max")

    def step(low: Expr, high: Expr) -> Expr:
        span = apply("max", high, 0) - apply("min", low, 0)
        return select(span.eq(0), 1, span / greatest)

    def level(steps: Expr, zero: Expr | int) -> Expr:
        return quantised(steps, zero, least, greatest).cast(DType.UINT8)

    scale = pointwise(step, low, high)
    zero = pointwise(lambda low, s: level(-low / s, 0), low, scale)
    return pointwise(lambda e, s, z: level(e / s, z.cast(x.dtype)), x, scale, zero), scale, zero


@primitive("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)`. A zero point has one element, or one for each row
    of `a` or column of `b`: as a vector, or in a shape that broadcasts to its matrices."""
    _require_bytes((a, a_zero_point), (b, b_zero_point))
    left, right = as_matrices(a, b)
    if a_zero_point is not None and a_zero_point.rank == 1:
        a_zero_point = reshape(a_zero_point, (*a_zero_point.shape, 1))
    _require_fit(a_zero_point, (*left.shape[:-1], 1))
    _require_fit(b_zero_point, (*right.shape[:-2], 1, right.shape[-1]))

    def term(i: Shape, j: Shape) -> Expr:
        return _above(left[i], a_zero_point, i) * _above(right[j], b_zero_point, j)

    return without_added_axes(matrix_product(left, right, term), a, b)


@primitive("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """`Conv` of `x - x_zero_point` and `w - w_zero_point`. The first zero point has one element,
    and the second one or else one for each filter."""
    _require_bytes((x, x_zero_point), (w, w_zero_point))
    window = convolution_window(x, w, strides, dilations, pads, group)
    filters, depth, *kernel = w.shape
    _require_fit(x_zero_point, (1,))
    _require_fit(w_zero_point, (filters,))
    if x_zero_point is not None and any(pad != 0 for pad in pads):
        x = _padded(x, window, x_zero_point)
        window = convolution_window(x, w, strides, dilations, (0,) * len(pads), group)

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        channel = g * (filters // group) + m

        def term(c: Dim, *tap: Dim) -> Expr:
            pixel = x.read((n, g * depth + c, *under_window(window, position, tap)), outside=0)
            weight = _above(w[channel, c, *tap], w_zero_point, (channel,))
            return _above(pixel, x_zero_point, (0,)) * weight

        return reduce("add", [depth, *kernel], term)

    return convolved(x, filters, group, window, element)


def _require_bytes(*pairs: tuple[Tensor, Tensor | None]) -> None:
    for x, zero in pairs:
        require(x.dtype in BYTES, f"expected int8 or uint8 elements, not {x.dtype}")
        if zero is not None:
            require(zero.dtype == x.dtype, f"the zero point is {zero.dtype}, not {x.dtype}")


def _require_fit(zero: Tensor | None, shape: Shape) -> None:
    if zero is not None:
        require_broadcasts_to(zero, shape, "the zero point")


def _above(element: Expr, zero: Tensor | None, index: Shape) -> Expr:
    """An element as an int32, less its zero point."""
    wide = element.cast(_SUM)
    return wide if zero is None else wide - zero.broadcast_at(index).cast(_SUM)


def _padded(x: Tensor, window: list[Slide], fill: Tensor) -> Tensor:
    """`x` with the window's padding, filled with a value that only a run can tell."""

    def element(n: Dim, c: Dim, *place: Dim) -> Expr:
        at = [i - slide.before for i, slide in zip(place, window, strict=True)]
        value = x.read((n, c, *at), outside=0)
        for i, slide in zip(map(as_expr, at), window, strict=True):
            value = select((i >= 0) & (i < slide.size), value, fill.broadcast_at((0,)))
        return value

    return compute((*x.shape[:2], *(s.before + s.size + s.after for s in window)), element)


@reads("MatMulInteger")
def _read_matmul(use: Use, a: Value, b: Value, *zeros: Value | None) -> Results:
    return use.emit(a, b, *_unless_zero(use, *zeros))


@reads("ConvInteger")
def _read_conv(use: Use, x: Value, w: Value, *zeros: Value | None, **attrs: Any) -> Results:
    return use.emit(x, w, *_unless_zero(use, *zeros), **read_convolution(x, w, **attrs))


def _unless_zero(use: Use, *zeros: Value | None) -> list[Value | None]:
    """The zero points, with None for each that is a constant 0.

    Asking for the elements of one that is left out notes that the build relies on them.
    """
    return [
        None if isinstance(z, Constant) and not z.data.any() and use.known(z) else z for z in zeros
    ]


@reads("QLinearMatMul")
def _read_quantised_matmul(use: Use, *operands: Value) -> Value:
    """MatMul between DequantizeLinear and QuantizeLinear or, if that would not become `QMatMul`,
    MatMulInteger and a rescaling."""
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    builder = use.builder
    if _is_static(operands) and b.rank == 2 and a.rank >= 2:
        reals = (
            _dequantised(builder, a, a_scale, a_zero),
            _dequantised(builder, b, b_scale, b_zero, axis=1),
        )
        return _quantised(builder, builder.add("MatMul", *reals), y_scale, y_zero)
    sums = builder.add("MatMulInteger", a, b, *_unless_zero(use, a_zero, b_zero))
    if a_scale.rank == 1 and sums.rank > 1:
        a_scale = reshaped(builder, a_scale, (*a_scale.shape, 1))
    return _rescaled(builder, sums, a_scale, b_scale, y_scale, y_zero)


@reads("QLinearConv")
def _read_quantised_conv(use: Use, *operands: Value, **attrs: Any) -> Value:
    """Conv between DequantizeLinear and QuantizeLinear or, if that would not become `QConv`,
    ConvInteger and a rescaling."""
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = operands[:8]
    biases = [bias for bias in operands[8:] if bias]
    builder, attrs = use.builder, read_convolution(x, w, **attrs)
    if _is_static(operands):
        unit = builder.add("Mul", x_scale, w_scale)
        reals = [
            _dequantised(builder, x, x_scale, x_zero),
            _dequantised(builder, w, w_scale, w_zero),
        ]
        reals += [_dequantised(builder, bias, unit, None) for bias in biases]
        return _quantised(builder, builder.add("Conv", *reals, **attrs), y_scale, y_zero)

    def by_filter(vector: Value) -> Value:
        return reshaped(builder, vector, (vector.type.size, *[1] * (x.rank - 2)))

    sums = builder.add("ConvInteger", x, w, *_unless_zero(use, x_zero, w_zero), **attrs)
    for bias in biases:
        sums = builder.add("Add", sums, by_filter(bias))
    return _rescaled(builder, sums, x_scale, by_filter(w_scale), y_scale, y_zero)


def _is_static(operands: tuple[Value, ...]) -> bool:
    """Whether all but the input are constants, and the activations have one type and one scale."""
    x, x_scale, *_, y_scale, y_zero = operands[:8]
    is_uniform = x_scale.type.size == y_scale.type.size == 1 and x.dtype == y_zero.dtype
    is_fixed = all(isinstance(value, Constant) for value in operands[1:] if value)
    return is_fixed and is_uniform and x_scale.dtype == DType.FLOAT32


def _dequantised(
    builder: Builder, x: Value, scale: Value, zero: Value | None, axis: int = 0
) -> Value:
    return builder.add("DequantizeLinear", x, scale, zero, axis=axis)


def _quantised(builder: Builder, real: Value, scale: Value, zero: Value) -> Value:
    return builder.add("QuantizeLinear", real, scale, zero, output_dtype=zero.dtype)


def _rescaled(
    builder: Builder, sums: Value, x_scale: Value, w_scale: Value, y_scale: Value, y_zero: Value
) -> Value:
    """Requantise int32 sums, from the scales of their factors to that of the result."""
    total, x_unit, w_unit, y_unit = (
        converted(builder, v, DType.FLOAT32) for v in (sums, x_scale, w_scale, y_scale)
    )
    multiplier = builder.add("Div", builder.add("Mul", x_unit, w_unit), y_unit)
    steps = builder.add("Mul", total, multiplier)
    return _quantised(builder, steps, builder.scalar(1, DType.FLOAT32), y_zero)
