"""The arithmetic that the quantised ops share: from bytes to what they stand for, and back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from core_ir.compute import Tensor, reduce
from core_ir.dim import Dim
from core_ir.expr import Expr
from core_ir.ops._common import require
from core_ir.ops.quantisation import BYTES, limits, quantised
from core_ir.shapes import same
from core_ir.types import DType, Shape

_FLOAT, _SUM = DType.FLOAT32, DType.INT32


def _require_levels(dtype: DType, scale: float, *levels: int) -> None:
    require(dtype in BYTES, f"expected int8 or uint8 elements, not {dtype}")
    require(0 < scale < math.inf, f"a scale must be positive and finite, not {scale}")
    least, greatest = limits(dtype)
    for level in levels:
        require(least <= level <= greatest, f"the zero point or bound {level} is no {dtype}")


@dataclass(frozen=True)
class Levels:
    """An operand, with what its integers stand for."""

    tensor: Tensor
    scale: float
    zero: int

    def __post_init__(self) -> None:
        _require_levels(self.tensor.dtype, self.scale, self.zero)

    def steps(self, index: Shape) -> Expr:
        """How far an element lies above zero. Padding is zero."""
        return self.tensor.read(index, outside=self.zero).cast(_SUM) - self.zero

    def real(self, element: Expr, unit: float = 1) -> Expr:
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
        return quantised(steps, self.zero, self.low, self.high).cast(self.dtype)


@dataclass(frozen=True)
class Layer:
    """What a convolution and a matrix product share: all but the indices."""

    x: Levels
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
        """`indices` says where `x` and `w` are read for each term of the sum."""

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
