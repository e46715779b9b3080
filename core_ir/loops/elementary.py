"""exp, tanh and erf of float32, in arithmetic that vectorises.

The coefficients, lowest power first, are minimax fits for relative error. Evaluated in float32,
each function is within 6e-7 of the true value, relatively.
"""

import math
from collections.abc import Callable, Sequence

from core_ir.expr import PRIMITIVES, Apply, Expr, apply, as_expr, clamp, select
from core_ir.types import DType

# exp(r) = 1 + r + r^2 * p(r), for |r| <= ln(2) / 2
_EXP = (0.499999996, 0.166665772, 0.0416668536, 0.00836316225, 0.00139012993)
_LN2_HIGH = 355 / 512  # so few bits that multiples of it are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_EXP_LOWEST, _EXP_HIGHEST = -86.6, 89.0

# f(x) = x * p(x^2) / q(x^2), up to where f is 1 in float32
_TANH = (
    (0.999999979, 0.133810257, 0.00349558821, 2.06090835e-05, 1.33546625e-08),
    (1.0, 0.467143413, 0.0258769825, 0.000328563495, 7.77655886e-07),
)
_ERF = (
    (1.12837914, 0.19354578, 0.0531018451, 0.00388337668, 0.000284566968, 1.98678082e-06),
    (1.0, 0.504858037, 0.115350301, 0.0152073153, 0.00118557974, 3.74202157e-05),
)


def exp(x: Expr) -> Expr:
    """e to the x. Results under 2.5e-38 become 0, which spares slow arithmetic on subnormals."""
    bounded = clamp(x, _EXP_LOWEST, _EXP_HIGHEST)
    # The exponent is one short and the polynomial doubled, so that 2^128 need not be formed.
    biased = apply("fma", bounded, math.log2(math.e), _ROUNDER + 126)
    half_power = apply("shl", biased.bitcast(DType.INT32), 23).bitcast(DType.FLOAT32)
    n = biased - (_ROUNDER + 126)
    r = apply("fma", n, _LN2_HIGH - math.log(2), apply("fma", n, -_LN2_HIGH, bounded))
    doubled = _polynomial([2 * c for c in (1.0, 1.0, *_EXP)], r)
    return select(x < _EXP_LOWEST, 0.0, doubled * half_power)


def tanh(x: Expr) -> Expr:
    return _odd_sigmoid(x, *_TANH, limit=9.0)


def erf(x: Expr) -> Expr:
    return _odd_sigmoid(x, *_ERF, limit=4.0)


_APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {"exp": exp, "tanh": tanh, "erf": erf}


def expanded(expr: Apply) -> Expr | None:
    """A function that CPUs lack, in terms of simpler ones; or None, to emit it or call libm."""
    if expr.dtype == DType.FLOAT16 and PRIMITIVES.get(expr.function) == "f":
        wide = (argument.cast(DType.FLOAT32) for argument in expr.arguments)
        return apply(expr.function, *wide).cast(expr.dtype)
    if expr.dtype == DType.FLOAT32 and expr.function in _APPROXIMATIONS:
        return _APPROXIMATIONS[expr.function](*expr.arguments)
    return None


def _odd_sigmoid(x: Expr, p: Sequence[float], q: Sequence[float], limit: float) -> Expr:
    """The rational approximation `x * p(x^2) / q(x^2)`, clamped to [-1, 1].

    Past the limit the quotient grows with x, so the clamp makes it exactly 1 or -1.
    """
    square = apply("min", x * x, limit**2)
    return clamp(x * _polynomial(p, square) / _polynomial(q, square), -1.0, 1.0)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """Evaluate a polynomial by Horner's rule."""
    total = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total
