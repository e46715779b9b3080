"""Ops from int8 to int8, or from uint8 to uint8, which ONNX does not have. Each stands for a float
op between DequantizeLinear and QuantizeLinear: see [quantisation](quantisation.md). An element `q`
of `x` means `(q - x_zero) * x_scale`. The result `y` is likewise, and lies from `low` to `high`."""


# A sum and its requantisation share one `compute`, so that no wide tensor is ever stored.

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core_ir.builder import Builder
from core_ir.compute import Tensor, compute, pointwise, reduce, reduce_axes
from core_ir.dim import Dim
from core_ir.expr import Expr, apply
from core_ir.graph import Node, Value
from core_ir.op import find_op, primitive
from core_ir.ops._checks import require, require_axes, require_kind
from core_ir.ops._window import (
    convolution_window,
    convolved,
    counted_taps,
    pooled_shape,
    slides,
    under_window,
)
from core_ir.ops.quantisation import BYTES, limits, quantised
from core_ir.shapes import broadcast, broadcast_index, same
from core_ir.spelling import written_as
from core_ir.types import DType, Shape

_FLOAT, _SUM = DType.FLOAT32, DType.INT32
QUANTISED_OPS = ("QConv", "QMatMul", "QAdd", "QAveragePool", "QMaxPool", "QSoftmax")


def _require_levels(dtype: DType, scale: float, *levels: int) -> None:
    require(dtype in BYTES, f"expected int8 or uint8 elements, not {dtype}")
    require(0 < scale < math.inf, f"a scale must be positive and finite, not {scale}")
    least, greatest = limits(dtype)
    for level in levels:
        require(least <= level <= greatest, f"the zero point or bound {level} is no {dtype}")


@dataclass(frozen=True)
class QuantisedTensor:
    """An operand of bytes, with its scale and its zero point."""

    tensor: Tensor
    scale: float
    zero: int

    def __post_init__(self) -> None:
        _require_levels(self.tensor.dtype, self.scale, self.zero)

    def steps(self, index: Shape) -> Expr:
        """An element as an int32, less the zero point. Padding gives 0."""
        return self.tensor.read(index, outside=self.zero).cast(_SUM) - self.zero

    def real(self, element: Expr, unit: float = 1) -> Expr:
        """Dequantise an element, in multiples of `unit`."""
        return (element.cast(_FLOAT) - self.zero) * (self.scale / unit)


@dataclass(frozen=True)
class Requantisation:
    """How a result becomes integers."""

    dtype: DType
    scale: float
    zero: int
    low: int
    high: int

    def __post_init__(self) -> None:
        _require_levels(self.dtype, self.scale, self.zero, self.low, self.high)
        require(self.low <= self.high, f"low is {self.low}, over {self.high}")

    def of(self, steps: Expr) -> Expr:
        """Round a number of steps of the scale, add the zero point, and saturate."""
        return quantised(steps, self.zero, self.low, self.high).cast(self.dtype)


@dataclass(frozen=True)
class QuantisedLayer:
    """What a convolution and a matrix product share: all but the indices."""

    x: QuantisedTensor
    w: Tensor
    channels: Dim
    w_scale: Tensor
    bias: Tensor | None
    w_zero: Tensor | None
    y: Requantisation

    def __post_init__(self) -> None:
        require(self.w.dtype in BYTES, f"expected int8 or uint8 weights, not {self.w.dtype}")
        for name, vector, dtypes in (
            ("w_scale", self.w_scale, [_FLOAT]),
            ("bias", self.bias, [_SUM, _FLOAT]),
            ("w_zero", self.w_zero, [self.w.dtype]),
        ):
            if vector is not None:
                is_right = vector.dtype in dtypes and vector.rank == 1
                require(is_right, f"{name} is {vector.type}, not a vector of {' or '.join(dtypes)}")
                if vector is self.bias or vector.shape != (1,):
                    same(vector.shape[0], self.channels, f"the length of {name} and the channels")

    def element(
        self, channel: Dim, extents: Sequence[Dim], indices: Callable[..., tuple[Shape, Shape]]
    ) -> Expr:
        """One requantised result. `indices` says where `x` and `w` are read for each term."""

        def term(*inner: Dim) -> Expr:
            in_x, in_w = indices(*inner)
            weight = self.w[in_w].cast(_SUM)
            if self.w_zero is not None:
                weight -= self.w_zero.broadcast_at([channel]).cast(_SUM)
            return self.x.steps(in_x) * weight

        total = reduce("add", extents, term)
        multiplier = self.w_scale.broadcast_at([channel]) * (self.x.scale / self.y.scale)
        if self.bias is not None and self.bias.dtype == _SUM:
            total += self.bias[channel]
        steps = total.cast(_FLOAT) * multiplier
        if self.bias is not None and self.bias.dtype == _FLOAT:
            steps += self.bias[channel] / self.y.scale
        return self.y.of(steps)


@primitive("QConv")
def conv(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    x_scale: float,
    x_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """`Conv`, summed in int32. `w_scale` and `w_zero` have one element, or one for each filter. An
    int32 `bias` counts in units of `x_scale * w_scale`; a float32 one is added as it is."""
    window = convolution_window(x, w, strides, dilations, pads, group)
    filters, depth, *kernel = w.shape
    y = Requantisation(x.dtype, y_scale, y_zero, low, high)
    layer = QuantisedLayer(
        QuantisedTensor(x, x_scale, x_zero), w, filters, w_scale, bias, w_zero, y
    )

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        channel = g * (filters // group) + m

        def indices(c: Dim, *tap: Dim) -> tuple[Shape, Shape]:
            return (n, g * depth + c, *under_window(window, position, tap)), (channel, c, *tap)

        return layer.element(channel, [depth, *kernel], indices)

    return convolved(x, filters, group, window, element)


@primitive("QMatMul")
def matmul(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    x_scale: float,
    x_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
) -> Tensor:
    """`MatMul` of matrices or batches of them. Each column is as a filter of `QConv`."""
    require(min(x.rank, w.rank) >= 2, f"expected matrices, not {x.type} and {w.type}")
    depth = same(x.shape[-1], w.shape[-2], "the inner dimensions")
    y = Requantisation(x.dtype, y_scale, y_zero, low, high)
    layer = QuantisedLayer(
        QuantisedTensor(x, x_scale, x_zero), w, w.shape[-1], w_scale, bias, w_zero, y
    )

    def element(*index: Dim) -> Expr:
        *outer, row, column = index
        in_x, in_w = (broadcast_index(outer, t.shape[:-2]) for t in (x, w))
        return layer.element(column, [depth], lambda k: ((*in_x, row, k), (*in_w, k, column)))

    return compute((*broadcast(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1]), element)


@primitive("QAdd")
def add(
    a: Tensor,
    b: Tensor,
    *,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
) -> Tensor:
    """`Add`, worked in float32."""
    require_kind("iu", a, b)
    left, right = QuantisedTensor(a, a_scale, a_zero), QuantisedTensor(b, b_scale, b_zero)
    y = Requantisation(a.dtype, y_scale, y_zero, low, high)
    return pointwise(lambda p, q: y.of(left.real(p, y_scale) + right.real(q, y_scale)), a, b)


@primitive("QAveragePool")
def average_pool(
    x: Tensor,
    *,
    x_scale: float,
    x_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """`AveragePool`, summed in int32."""
    source, y = (
        QuantisedTensor(x, x_scale, x_zero),
        Requantisation(x.dtype, y_scale, y_zero, low, high),
    )
    window = slides(x, kernel_shape, strides, dilations, pads)

    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def term(*tap: Dim) -> Expr:
            return source.steps((n, c, *under_window(window, position, tap)))

        count = counted_taps(window, position, count_include_pad)
        total = reduce("add", kernel_shape, term).cast(DType.FLOAT32)
        return y.of(total * (x_scale / y_scale) / count)

    return compute(pooled_shape(x, window, ceil_mode), element)


@primitive("QMaxPool")
def max_pool(
    x: Tensor,
    *,
    x_scale: float,
    x_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
) -> Tensor:
    """`MaxPool`."""
    source, y = (
        QuantisedTensor(x, x_scale, x_zero),
        Requantisation(x.dtype, y_scale, y_zero, low, high),
    )
    window = slides(x, kernel_shape, strides, dilations, pads)

    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def term(*tap: Dim) -> Expr:
            return x.read((n, c, *under_window(window, position, tap)), limits(x.dtype)[0])

        return y.of(source.real(reduce("max", kernel_shape, term), y_scale))

    return compute(pooled_shape(x, window, ceil_mode), element)


@primitive("QSoftmax")
def softmax(
    x: Tensor,
    *,
    x_scale: float,
    x_zero: int,
    y_scale: float,
    y_zero: int,
    low: int,
    high: int,
    axis: int,
) -> Tensor:
    """`Softmax`, worked in float32."""
    require_axes([axis], x.rank)
    source, y = (
        QuantisedTensor(x, x_scale, x_zero),
        Requantisation(x.dtype, y_scale, y_zero, low, high),
    )
    powers = pointwise(
        lambda e, top: apply("exp", source.real(e) - source.real(top)),
        x,
        reduce_axes("max", x, [axis]),
    )
    totals = reduce_axes("add", powers, [axis])
    return pointwise(lambda power, total: y.of(power / total / y_scale), powers, totals)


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
    attrs, dtype = node.attrs, node.output.dtype
    if (levels := (attrs["low"], attrs["high"])) != limits(dtype):
        reals = [(level - attrs["y_zero"]) * attrs["y_scale"] for level in levels]
        y = builder.add("Clip", y, *(builder.scalar(real, DType.FLOAT32) for real in reals))
    scale, zero = _scale_and_zero(builder, node, "y")
    return builder.add("QuantizeLinear", y, scale, zero, output_dtype=dtype)
