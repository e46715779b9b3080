"""The numbers in a case's inputs and weights.

They are multiples of a quarter. So sums of products are exact in any order, a backend's rounding
cannot flip a comparison, and people can check a failure by hand.
"""

import zlib
from dataclasses import dataclass
from typing import cast

import numpy as np

from core_ir.types import Array, DType, TensorType


@dataclass(frozen=True)
class ValueRange:
    """The values from `low` to `high`, both included."""

    low: float
    high: float
    step: float = 0.25
    has_zero: bool = True

    def draw(self, type_: TensorType, seed: str) -> Array:
        values = np.arange(self.low, self.high + self.step / 2, self.step)
        if type_.dtype == DType.BOOL:
            values = np.array([0, 1])
        elif type_.dtype.is_integer:
            values = np.unique(np.ceil(values) if type_.dtype.is_signed else np.abs(values) // 1)
        if not self.has_zero:
            values = values[values != 0]
        random = np.random.default_rng(zlib.crc32(seed.encode()))
        return np.array(random.choice(values, cast(tuple[int], type_.shape)), type_.dtype.numpy)


SPANS = (ValueRange(-8, 8), ValueRange(0.25, 8), ValueRange(0.25, 0.75), ValueRange(1, 1.25))
"""A case uses the first in which its results are finite. Log and Acos need the later ones."""
