"""The elementary functions, in arithmetic that vectorises: a range reduction, then a polynomial.

Coefficients come lowest power first. Those for float32 are minimax fits for relative error, and
each function is within 6e-7 of the true value, relatively. Those for float64 are Taylor's, and each
function is within 5e-16, or 1e-27 absolutely where a sine or a cosine crosses zero.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np

from core_ir.expr import PRIMITIVES, Apply, Expr, apply, as_expr, clamp, select
from core_ir.types import DType

_SINGLE, _DOUBLE = DType.FLOAT32, DType.FLOAT64
_BITS = {_SINGLE: DType.INT32, _DOUBLE: DType.INT64}

# exp(r) = 1 + r + r^2 * p(r), for |r| <= ln(2) / 2
_EXP = {
    _SINGLE: (0.499999982, 0.166665437, 0.0416671997, 0.00836651396, 0.00138825224),
    _DOUBLE: tuple(1 / math.factorial(n) for n in range(2, 14)),
}
_EXP_RANGE = {_SINGLE: (-86.6, 89.0), _DOUBLE: (-707.0, 710.0)}
# So few bits that multiples of it are exact.
_LN2_HIGH = {_SINGLE: 355 / 512, _DOUBLE: round(math.log(2) * 2**32) / 2**32}

# log(1 + r) = r + r^2 * p(r), for 1 + r within a factor of sqrt(2) of 1
_LOG = (
    *(-0.499999916, 0.333339502, -0.250017552, 0.19962072),
    *(-0.16570509, 0.149179758, -0.143075162, 0.0873482969),
)

# sin(r) = r * p(r^2) and cos(r) = p(r^2), for |r| <= pi / 4
_SIN = {
    _SINGLE: (1.0, -0.166666549, 0.00833217814, -0.000195172988),
    _DOUBLE: tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(9)),
}
_COS = {
    _SINGLE: (1.0, -0.499999997, 0.0416666233, -0.00138867638, 2.43904505e-05),
    _DOUBLE: tuple((-1) ** n / math.factorial(2 * n) for n in range(9)),
}
# pi / 2 as a sum. Multiples of the first two terms are exact, for angles up to the widest.
_HALF_PI_HIGH = math.floor(math.pi * 2**31) / 2**32
_HALF_PI = (_HALF_PI_HIGH, math.pi / 2 - _HALF_PI_HIGH, math.cos(math.pi / 2))
_WIDEST_ANGLE = 2.0**17

# f(x) = x * p(x^2), for x up to 1 and up to 1/2
_ATAN = (
    *(1.0, -0.33333167, 0.199941372, -0.142142087, 0.106789386),
    *(-0.0758057434, 0.0435534937, -0.0165811555, 0.00297458318),
)
_ASIN = (1.0, 0.166667539, 0.0749524177, 0.0454770987, 0.0241476019, 0.042218565)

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
    """e to the x. Results near the subnormals become 0, which spares slow arithmetic on those."""
    half_power, r = _over_ln2(x)
    doubled = _polynomial([2 * c for c in (1.0, 1.0, *_EXP[x.dtype])], r)
    return select(x < _EXP_RANGE[x.dtype][0], 0.0, doubled * half_power)


def expm1(x: Expr) -> Expr:
    half_power, r = _over_ln2(x)
    near_zero = r * _polynomial((1.0, *_EXP[x.dtype]), r)
    scaled = apply("fma", near_zero, half_power, half_power - 0.5) * 2
    return select(abs(x) < np.finfo(x.dtype.numpy).epsneg.item(), x, scaled)


def _over_ln2(x: Expr) -> tuple[Expr, Expr]:
    """Write `x` as `n ln(2) + r`, and give `2^(n-1)` and `r`. `2^n` itself could overflow."""
    info, high = np.finfo(x.dtype.numpy), _LN2_HIGH[x.dtype]
    bounded, offset = clamp(x, *_EXP_RANGE[x.dtype]), _rounder(x.dtype) + info.maxexp - 2
    biased = apply("fma", bounded, math.log2(math.e), offset)
    half_power = apply("shl", _bits(biased), info.nmant).bitcast(x.dtype)
    low = float(Decimal(2).ln() - Decimal(high))
    return half_power, _less_multiple(bounded, biased - offset, (high, low))


def log(x: Expr) -> Expr:
    is_subnormal = x < np.finfo(np.float32).smallest_normal.item()
    exponent, significand = _frexp(select(is_subnormal, x * 2.0**24, x))
    n, r = select(is_subnormal, exponent - 24, exponent), significand - 1
    near_one = apply("fma", r * r, _polynomial(_LOG, r), r)
    return _at_limits_of_log(x, apply("fma", n, math.log(2), near_one))


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected to first order for the rounding."""
    u = x + 1
    correction = select((u > 0) & (u < math.inf), (x - (u - 1)) / u, 0.0)
    return select(u.eq(1), x, log(u) + correction)


def power(x: Expr, y: Expr) -> Expr:
    """`exp(y log(x))`, in float64 since that magnifies the logarithm's error, with C's signs."""
    base = abs(x).cast(_DOUBLE)
    n, significand = _frexp(base)
    s = (significand - 1) / (significand + 1)
    near_one = s * _polynomial([2 / odd for odd in range(1, 13, 2)], s * s)  # 2 atanh(s)
    logarithm = _at_limits_of_log(base, apply("fma", n, math.log(2), near_one))
    size = select(y.eq(0) | abs(x).eq(1), 1.0, exp(logarithm * y.cast(_DOUBLE)).cast(x.dtype))
    is_whole, is_even = (apply("floor", part).eq(part) for part in (y, y * 0.5))
    signed = select(is_whole & ~is_even, _with_sign_of(x, size), size)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def _frexp(x: Expr) -> tuple[Expr, Expr]:
    """Write a normal `x` above 0 as `2^n m`, with `m` within a factor of sqrt(2) of 1."""
    fraction_bits = np.finfo(x.dtype.numpy).nmant
    n = apply("shr", _bits(x) - _bits(as_expr(math.sqrt(0.5), x.dtype)), fraction_bits)
    significand = (_bits(x) - apply("shl", n, fraction_bits)).bitcast(x.dtype)
    return n.cast(DType.INT32).cast(x.dtype), significand


def _at_limits_of_log(x: Expr, logarithm: Expr) -> Expr:
    """A logarithm that holds for a finite `x` above 0, extended to every `x`."""
    otherwise = select(x.eq(0), as_expr(-math.inf, x.dtype), select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, otherwise)


def sin(x: Expr) -> Expr:
    return _sine(*_over_half_pi(x))


def cos(x: Expr) -> Expr:
    quadrant, sine, cosine = _over_half_pi(x)
    return _sine(quadrant + 1, sine, cosine)


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _over_half_pi(x)
    return _sine(quadrant, sine, cosine) / _sine(quadrant + 1, sine, cosine)


def _over_half_pi(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Write `x` as `n pi/2 + r`, by Cody and Waite's method. Give `n` modulo 4, sin r and cos r."""
    biased = apply("fma", x, 2 / math.pi, _rounder(x.dtype))
    n = (biased - _rounder(x.dtype)).cast(_DOUBLE)
    r = _less_multiple(x.cast(_DOUBLE), n, _HALF_PI).cast(x.dtype)
    square = r * r
    return _bits(biased), r * _polynomial(_SIN[x.dtype], square), _polynomial(_COS[x.dtype], square)


def _sine(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    """The sine of an angle that is some quarter turns past one with this sine and cosine."""
    value = select((quadrant & 1).eq(0), sine, cosine)
    return select((quadrant & 2).eq(0), value, -value)


def atan(x: Expr) -> Expr:
    is_steep = abs(x) > 1
    r = select(is_steep, 1 / abs(x), abs(x))
    angle = r * _polynomial(_ATAN, r * r)
    return _with_sign_of(x, select(is_steep, math.pi / 2 - angle, angle))


def asin(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    return _with_sign_of(x, select(is_steep, math.pi / 2 - angle * 2, angle))


def acos(x: Expr) -> Expr:
    is_steep, angle = _small_arcsine(x)
    near_ends = select(x < 0, math.pi - angle * 2, angle * 2)
    return select(is_steep, near_ends, math.pi / 2 - _with_sign_of(x, angle))


def _small_arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether `|x|` is over 1/2; and if so `acos(|x|) / 2`, or else `asin(|x|)`."""
    is_steep = abs(x) > 0.5
    square = select(is_steep, (1 - abs(x)) * 0.5, x * x)
    return is_steep, select(is_steep, apply("sqrt", square), abs(x)) * _polynomial(_ASIN, square)


def sinh(x: Expr) -> Expr:
    t = expm1(abs(x))
    return _with_sign_of(x, (t + t / (t + 1)) * 0.5)


def cosh(x: Expr) -> Expr:
    t = exp(abs(x))
    return (t + 1 / t) * 0.5


def asinh(x: Expr) -> Expr:
    square = x * x
    return _with_sign_of(x, log1p(abs(x) + square / (apply("sqrt", square + 1) + 1)))


def acosh(x: Expr) -> Expr:
    t = x - 1
    return select(t < 0, math.nan, log1p(t + apply("sqrt", t * (x + 1))))


def atanh(x: Expr) -> Expr:
    return _with_sign_of(x, log1p(abs(x) * 2 / (1 - abs(x))) * 0.5)


def tanh(x: Expr) -> Expr:
    return _odd_sigmoid(x, *_TANH, limit=9.0)


def erf(x: Expr) -> Expr:
    return _odd_sigmoid(x, *_ERF, limit=4.0)


def _odd_sigmoid(x: Expr, p: Sequence[float], q: Sequence[float], limit: float) -> Expr:
    """The rational approximation `x * p(x^2) / q(x^2)`, clamped to [-1, 1].

    Past the limit the quotient grows with x, so the clamp makes it exactly 1 or -1.
    """
    square = apply("min", x * x, limit**2)
    return clamp(x * _polynomial(p, square) / _polynomial(q, square), -1.0, 1.0)


def fmod(x: Expr, y: Expr) -> Expr:
    """The remainder by one division in float64, which is exact while the quotient is short."""
    a, b = abs(x).cast(_DOUBLE), abs(y).cast(_DOUBLE)
    return _with_sign_of(x, (a - apply("floor", a / b) * b).cast(x.dtype))


_Function = Callable[..., Expr]
_OF_SINGLE: list[_Function] = [exp, expm1, log, log1p, erf, sin, cos, tan, asin, acos, atan]
_OF_SINGLE += [sinh, cosh, tanh, asinh, acosh, atanh]
_APPROXIMATIONS: dict[tuple[DType, str], _Function] = {
    **{(_SINGLE, function.__name__): function for function in _OF_SINGLE},
    **{(_DOUBLE, function.__name__): function for function in (exp, sin, cos)},
    (_SINGLE, "pow"): power,
    (_SINGLE, "rem"): fmod,
}


def expanded(expr: Apply) -> Expr | None:
    """A function that CPUs lack, in terms of simpler ones; or None, to emit it or call libm."""
    if expr.dtype == DType.FLOAT16 and PRIMITIVES.get(expr.function) == "f":
        wide = (argument.cast(DType.FLOAT32) for argument in expr.arguments)
        return apply(expr.function, *wide).cast(expr.dtype)
    function = _APPROXIMATIONS.get((expr.dtype, expr.function))
    return function(*expr.arguments) if function else None


def needs_libm(expr: Apply) -> Expr | None:
    """The test for the rare arguments at which `expanded(expr)` does not hold, if there are any."""
    if (expr.dtype, expr.function) not in _APPROXIMATIONS:
        return None
    match expr.function, expr.arguments:
        case "sin" | "cos" | "tan", (x,):
            return abs(x) > _WIDEST_ANGLE
        case "sinh" | "cosh", (x,):
            return abs(x) > 87  # exp overflows before they do
        case "asinh" | "acosh", (x,):
            return abs(x) > 2.0**63  # the square overflows
        case "rem", (x, y):
            return ~((abs(x) < abs(y) * 2.0**28) & (abs(y) < math.inf))
        case "exp", (x,) if x.dtype == _DOUBLE:
            return (x < _EXP_RANGE[_DOUBLE][0]) & (x > -746)  # float64 keeps its subnormals
    return None


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """Evaluate a polynomial by Horner's rule."""
    total = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total


def _less_multiple(x: Expr, n: Expr, parts: Sequence[float]) -> Expr:
    """`x` less `n` times a constant that is given as a sum, to more bits than a float has."""
    for part in parts:
        x = apply("fma", n, -part, x)
    return x


def _rounder(dtype: DType) -> float:
    """The number that, added to a float, leaves the nearest integer in the lowest bits."""
    return 1.5 * 2.0 ** np.finfo(dtype.numpy).nmant


def _bits(x: Expr) -> Expr:
    return x.bitcast(_BITS[x.dtype])


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    """A `size` that is not negative, with the sign of `x`."""
    return (_bits(size) | (_bits(x) ^ _bits(abs(x)))).bitcast(x.dtype)
