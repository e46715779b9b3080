"""What the quantised ops share: operands with their scales, and the two ways to round a result."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from core_ir.compute import Tensor, Weights, pointwise, reduce, table
from core_ir.dim import Dim
from core_ir.expr import Expr, apply, as_expr, clamp, select
from core_ir.fixed_point import GREATEST, Multiplier, Rescaling, divide_away, multiplier_and_shift
from core_ir.op import Definition, find_op, primitive
from core_ir.ops._checks import require, require_choice, require_kind
from core_ir.ops.quantisation import BYTES, ONNX, ROUNDINGS, TFLITE, limits, quantised
from core_ir.shapes import broadcast, same
from core_ir.types import Array, DType, Shape, TensorType

FLOAT, SUM = DType.FLOAT32, DType.INT32
LARGEST_STEP = 255
"""The furthest that a byte can be from its zero point."""
_ROUNDER = 1.5 * 2**23
"""Near this float32 the step is 1, and its low 22 bits are 0."""
ADD_HEADROOM = 20
"""The bits by which a fixed-point sum shifts its terms to the left, before it rescales them."""
ACTIVATIONS: dict[str, tuple[str, ...]] = {}
"""For each quantised op, the names of the operands whose scales are its attributes."""
_RESULT_ATTRS = {"y_scale": float, "y_zero": int, "low": int, "high": int}
_FAR = 2**29
"""A number of steps that saturates any result, and of which two add up without overflow."""


def quantised_op(name: str, *activations: str) -> Callable[[Definition], Definition]:
    """Declare a primitive op from bytes to bytes, with the attributes that all of those have.

    The definition gets its first operands, the `activations`, as `QuantisedTensor`s, and a
    `Requantisation` as its first keyword, `y`. `**attrs` stands for the float op's attributes.
    """

    def declare(definition: Definition) -> Definition:
        @functools.wraps(definition)
        def with_scales(*operands: Any, rounding: str = ONNX, **attrs: Any) -> Any:
            require_kind("iu", *operands[: max(len(activations), 1)])
            sides = [
                QuantisedTensor(x, attrs.pop(f"{side}_scale"), attrs.pop(f"{side}_zero"))
                for side, x in zip(activations, operands, strict=False)
            ]
            scale, zero, low, high = map(attrs.pop, _RESULT_ATTRS)
            y = Requantisation(operands[0].dtype, scale, zero, low, high, rounding)
            return definition(*sides, *operands[len(sides) :], y=y, **attrs)

        parameters = _parameters(name, inspect.signature(definition), activations)
        with_scales.__dict__["__signature__"] = inspect.Signature(parameters)
        with_scales.__annotations__ = {p.name: p.annotation for p in parameters}
        ACTIVATIONS[name] = activations
        primitive(name)(with_scales)
        return definition

    return declare


def _parameters(
    op: str, own: inspect.Signature, activations: Sequence[str]
) -> list[inspect.Parameter]:
    """A definition's parameters, with the attributes that `quantised_op` reads in place of `y`."""
    parameters, y = list(own.parameters.values()), own.parameters["y"]
    if "attrs" in own.parameters:
        of_floats = find_op(op.removeprefix("Q")).signature.parameters.values()
        parameters[-1:] = [p for p in of_floats if p.kind == p.KEYWORD_ONLY]
    grid = {"scale": float, "zero": int}
    types = {f"{side}_{part}": type_ for side in activations for part, type_ in grid.items()}
    scales = [y.replace(name=name, annotation=t) for name, t in (types | _RESULT_ATTRS).items()]
    rounding, at = y.replace(name="rounding", annotation=str, default=ONNX), parameters.index(y)
    return [*parameters[:at], *scales, *parameters[at + 1 :], rounding]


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

    def steps(self, element: Expr) -> Expr:
        """An element as an int32, less the zero point."""
        return element.cast(SUM) - self.zero

    def padded_steps(self, index: Shape) -> Expr:
        """The `steps` of the element at `index`. Padding gives 0."""
        return self.steps(self.tensor.read(index, outside=self.zero))

    def real(self, element: Expr, unit: float = 1) -> Expr:
        """Dequantise an element, in multiples of `unit`."""
        return (element.cast(FLOAT) - self.zero) * (self.scale / unit)


@dataclass(frozen=True)
class Requantisation:
    """How a result becomes integers."""

    dtype: DType
    scale: float
    zero: int
    low: int
    high: int
    rounding: str

    def __post_init__(self) -> None:
        _require_levels(self.dtype, self.scale, self.zero, self.low, self.high)
        require(self.low <= self.high, f"low is {self.low}, over {self.high}")
        require_choice("rounding", self.rounding, ROUNDINGS)

    @property
    def is_fixed_point(self) -> bool:
        return self.rounding == TFLITE

    def of(self, steps: Expr) -> Expr:
        """Round a number of steps of the scale, add the zero point, and saturate."""
        least, greatest = self.low - self.zero, self.high - self.zero
        if steps.dtype == SUM:
            level = clamp(steps, least, greatest) + self.zero
        elif not self.is_fixed_point:
            # The addition rounds, and leaves the integer in the low bits: no libm, no conversion.
            raised = select(steps > least, steps, least)
            rounded = select(raised < greatest, raised, greatest) + _ROUNDER
            level = rounded.bitcast(SUM) + self.zero
        else:
            level = quantised(steps, self.zero, self.low, self.high, self.rounding)
        return level.cast(self.dtype)

    def of_real(self, real: Expr) -> Expr:
        return self.of(real / self.scale)

    def rescaled(self, total: Expr, factor: Multiplier) -> Expr:
        """The result for an int32 that `factor` turns into steps of the scale."""
        return self.of(Rescaling.of(factor)(total, drops_negatives=self.low >= self.zero))

    def converted(self, x: QuantisedTensor, element: Expr) -> Expr:
        """The result that means what an element of `x` does."""
        if x.scale == self.scale:
            return self.of(x.steps(element))
        if self.is_fixed_point:
            return self.rescaled(x.steps(element), multiplier_and_shift(x.scale / self.scale))
        return self.of_real(x.real(element))

    def converted_tensor(self, x: QuantisedTensor) -> Tensor:
        """The results that mean what the elements of `x` do."""
        if (x.scale, x.zero, *limits(self.dtype)) == (self.scale, self.zero, self.low, self.high):
            return x.tensor
        return pointwise(lambda element: self.converted(x, element), x.tensor)

    def through_floats(self, op: str, x: QuantisedTensor, **attrs: Any) -> Tensor:
        """Dequantise `x`, apply a float op and quantise its result, as ONNX does."""
        return pointwise(self.of_real, *find_op(op).tensors([pointwise(x.real, x.tensor)], attrs))

    def averaged(self, x: QuantisedTensor, total: Expr, count: Dim, most: int) -> Expr:
        """The mean of `count` elements, whose steps add up to `total`. `most` bounds the count."""
        ratio = x.scale / self.scale
        if not self.is_fixed_point:
            return self.of(total.cast(FLOAT) * ratio / count)
        if isinstance(count, int):
            return self.rescaled(total, mean_multiplier(ratio, count))
        spare = max(30 - (most * LARGEST_STEP).bit_length(), 0)
        mean = divide_away(apply("shl", total, spare), as_expr(count, SUM))
        return self.rescaled(mean, multiplier_and_shift(ratio / 2**spare))


def mean_multiplier(ratio: float, count: int) -> Multiplier:
    """The factor of a mean's sum. TensorFlow Lite divides the multiplier, and not the sum."""
    multiplier, shift = map(int, multiplier_and_shift(ratio))
    bits = min(max(count, 1).bit_length() - 1, 31 + shift)
    parts = (multiplier << bits) // max(count, 1), shift - bits
    return Multiplier(*(np.array(part, np.int32) for part in parts))


def sum_multipliers(a_scale: float, b_scale: float, y_scale: float) -> list[Multiplier]:
    """The factors of a sum's two terms, once they have their headroom, and that of the sum."""
    unit = 2 * max(a_scale, b_scale)
    factors = a_scale / unit, b_scale / unit, unit / (2**ADD_HEADROOM * y_scale)
    return list(map(multiplier_and_shift, factors))


def layer_multipliers(op: str, x_scale: float, w_scale: Array, y_scale: float) -> Multiplier:
    """The factors of a product's sums, one for each scale of its weights."""
    # TensorFlow Lite rounds the unit of the sum to float32 in this one case.
    dtype = np.float32 if op == "QMatMul" and w_scale.size == 1 else np.float64
    return multiplier_and_shift(np.multiply(w_scale, x_scale, dtype=dtype).astype(float) / y_scale)


@dataclass(frozen=True)
class QuantisedLayer:
    """What a convolution and a matrix product share: all but the indices."""

    op: str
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
            ("w_scale", self.w_scale, [FLOAT]),
            ("bias", self.bias, [SUM, FLOAT]),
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
            weight = self.w[in_w].cast(SUM)
            if self.w_zero is not None:
                weight -= self.w_zero.broadcast_at([channel]).cast(SUM)
            return self.x.padded_steps(in_x) * weight

        total = reduce("add", extents, term)
        real_bias = self.bias if self.bias is not None and self.bias.dtype == FLOAT else None
        if self.bias is not None and real_bias is None:
            total += self.bias[channel]
        if not self.y.is_fixed_point:
            multiplier = self.w_scale.broadcast_at([channel]) * (self.x.scale / self.y.scale)
            steps = total.cast(FLOAT) * multiplier
            return self.y.of(steps + real_bias[channel] / self.y.scale if real_bias else steps)
        if real_bias is None:
            return self.y.of(self._rescaling(channel)(total, self.y.low >= self.y.zero))
        before, after = self._integer_bias(real_bias, channel, math.prod(extents))
        return self.y.of(clamp(self._rescaling(channel)(total + before), -_FAR, _FAR) + after)

    def _rescaling(self, channel: Dim) -> Rescaling:
        def part(name: str, dtype: DType, choose: Callable[[Multiplier], Array]) -> Expr | int:
            def make(w_scale: Array) -> Array:
                return choose(layer_multipliers(self.op, self.x.scale, w_scale, self.y.scale))

            return _by_channel(name, dtype, channel, make, self.w_scale)

        return Rescaling(
            part("left_shifts", DType.INT8, lambda factor: factor.shift.clip(min=0)),
            part("multipliers", SUM, lambda factor: factor.multiplier),
            part("right_shifts", DType.INT8, lambda factor: (-factor.shift).clip(min=0)),
        )

    def _integer_bias(self, bias: Tensor, channel: Dim, depth: Dim) -> list[Expr | int]:
        """Split a float bias: as many units of the sum as fit beside it, and steps of `y`."""
        room = max(GREATEST - depth * LARGEST_STEP**2, 0) if isinstance(depth, int) else 0

        def part(position: int, real: Array, w_scale: Array) -> Array:
            unit = w_scale.astype(np.float64) * self.x.scale
            units = np.rint(real / unit)
            kept = units.clip(-room, room)
            steps = np.rint((units - kept) * unit / self.y.scale).clip(-_FAR, _FAR)
            return np.asarray((kept, steps)[position])

        makers = (functools.partial(part, position) for position in range(2))
        return [_by_channel("biases", SUM, channel, make, bias, self.w_scale) for make in makers]


def _by_channel(
    name: str, dtype: DType, channel: Dim, make: Callable[..., Array], *vectors: Tensor
) -> Expr | int:
    """A channel's entry in a `table`: an int32, or a number if it is known to be that for all."""
    made = table(name, TensorType(dtype, broadcast(*(v.shape for v in vectors))), make, *vectors)
    if isinstance(made, Weights) and (values := np.unique(made.constant.data)).size == 1:
        return int(values.item())
    return made.broadcast_at([channel]).cast(SUM)
