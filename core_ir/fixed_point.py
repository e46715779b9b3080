"""Fixed-point arithmetic in int32, with the bits of TensorFlow Lite's reference kernels.

A number in the format Qm.n has m whole bits and n bits of fraction, after its sign. Q31 is Q0.31.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from core_ir.expr import Apply, Expr, Operand, apply, as_expr, clamp, select
from core_ir.types import Array, DType

_WORD = DType.INT32
LEAST, GREATEST = -(2**31), 2**31 - 1
FIXED_POINT = ("mul_q31", "shr_round")
"""The functions of an `Apply` that this module adds. DSPs have an instruction for each."""
EXP_FRACTION = 26
"""The bits of fraction in the argument of `exp_of_negative`."""


class Multiplier(NamedTuple):
    """Factors as `multiplier / 2**31 * 2**shift`. Both are int32 arrays, of one shape."""

    multiplier: Array
    """From 2**30 up to 2**31, or 0 for a factor under 2**-32."""
    shift: Array
    """From -31 to 31. A positive one is to the left."""


def multiplier_and_shift(factors: ArrayLike) -> Multiplier:
    """Write factors as a Q31 multiplier and a shift each, as TensorFlow Lite does."""
    reals = np.asarray(factors, np.float64)
    if not (reals >= 0).all():
        raise ValueError(f"a factor must be 0 or more, not {reals.min()}")
    fraction, shift = np.frexp(np.minimum(reals, GREATEST))
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carries = multiplier > GREATEST
    multiplier, shift = np.where(carries, 2**30, multiplier), shift + carries
    return Multiplier(*(np.where(shift < -31, 0, x).astype(np.int32) for x in (multiplier, shift)))


def mul_q31(a: Operand, b: Operand) -> Expr:
    """`a * b / 2**31`, with halves rounded up. They must not both be the least int32."""
    return _of_words("mul_q31", a, b)


def shr_round(x: Expr, count: Expr | int) -> Expr:
    """`x / 2**count`, with halves rounded up. The count is from 0 to 31."""
    return x if count == 0 else _of_words("shr_round", x, count)


def _of_words(function: str, *operands: Operand) -> Expr:
    arguments = tuple(as_expr(operand, _WORD) for operand in operands)
    assert all(argument.dtype == _WORD for argument in arguments)
    return Apply(_WORD, function, arguments, lanes=max(a.lanes for a in arguments))


def shr_away(x: Expr, count: Expr | int) -> Expr:
    """`x / 2**count`, with halves rounded away from 0. `x` is not the least int32."""
    if isinstance(count, int):
        return shr_round(x + apply("shr", x, 31), count) if count else x
    return shr_round(x + apply("shr", x & -count, 31), count)


def shl_saturating(x: Expr, count: Expr | int) -> Expr:
    """`x * 2**count`. Where that does not fit, the nearest multiple of `2**count` that does."""
    if isinstance(count, int):
        return apply("shl", clamp(x, LEAST >> count, GREATEST >> count), count) if count else x
    least, greatest = (apply("shr", limit, count) for limit in (LEAST, GREATEST))
    return apply("shl", clamp(x, least, greatest), count)


def divide_away(x: Expr, divisor: Expr) -> Expr:
    """Divide by a positive number, with halves rounded away from 0."""
    half = apply("shr", divisor, 1)
    return (x + select(x > 0, half, -half)) / divisor


class Rescaling(NamedTuple):
    """A multiplication by a positive factor: a shift to the left, a Q31, a shift to the right."""

    left: Expr | int
    multiplier: Expr | int
    right: Expr | int

    @classmethod
    def of(cls, factor: Multiplier) -> "Rescaling":
        multiplier, shift = (int(part.item()) for part in factor)
        return cls(max(shift, 0), multiplier, max(-shift, 0))

    def __call__(self, x: Expr, drops_negatives: bool = False) -> Expr:
        """Rescale `x`. It costs less if the caller `drops_negatives`, as a ReLU does."""
        high = mul_q31(shl_saturating(x, self.left), self.multiplier)
        return shr_round(high, self.right) if drops_negatives else shr_away(high, self.right)


def exp_of_negative(x: Expr) -> Expr:
    """e to the power of a Q5.26 that is at most 0, as a Q31.

    A Taylor series about -1/8 gives that of `x` modulo 1/4. Each bit of the rest is a factor.
    """
    quarter = 1 << EXP_FRACTION - 2
    part = (x & quarter - 1) - quarter
    h = apply("shl", part, 31 - EXP_FRACTION) + _fixed(1 / 8)
    square = mul_q31(h, h)
    higher = shr_away(mul_q31(square, square), 2) + mul_q31(square, h)
    series = h + shr_away(mul_q31(higher, _fixed(1 / 3)) + square, 1)
    power = mul_q31(series, _fixed(math.exp(-1 / 8))) + _fixed(math.exp(-1 / 8))
    for bit in range(EXP_FRACTION - 2, 31):
        factor = _fixed(math.exp(-(2.0 ** (bit - EXP_FRACTION))))
        power = select(((part - x) & 1 << bit).ne(0), mul_q31(power, factor), power)
    return select(x.eq(0), GREATEST, power)


def normalised(x: Expr) -> tuple[Expr, Expr]:
    """A positive int32 or int64 as `(1 + fraction) * 2**exponent`: the Q31, and the exponent."""
    width = 8 * x.dtype.itemsize
    exponent = as_expr(width - 2, _WORD)
    for step in (step for step in (32, 16, 8, 4, 2, 1) if step < width):
        has_room = x < 1 << width - 1 - step
        x = select(has_room, apply("shl", x, step), x)
        exponent = select(has_room, exponent - step, exponent)
    return apply("shr", x + x, width - 32).cast(_WORD) & GREATEST, exponent


def reciprocal_of_one_plus(x: Expr) -> Expr:
    """`1 / (1 + x)` as a Q31, of a Q31 that is at least 0, by three steps of Newton's method."""
    half = apply("shr", x, 1) + _fixed(1 / 2)
    guess = mul_q31(half, _fixed(-32 / 17, 29)) + _fixed(48 / 17, 29)
    for _ in range(3):
        guess += apply("shl", mul_q31(guess, _fixed(1, 29) - mul_q31(half, guess)), 2)
    return select(guess < 2**30, guess + guess, GREATEST)


def _fixed(real: float, fraction: int = 31) -> int:
    return round(math.ldexp(real, fraction))
