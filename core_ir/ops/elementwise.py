"""Arithmetic, comparisons and logic. Operands broadcast, and have one element type."""

import functools
import math
import operator
from collections.abc import Callable

from core_ir.compute import Tensor, cast, pointwise
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.graph import Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import require, require_choice, require_kind
from core_ir.ops._common import converted, formula, wide_type
from core_ir.spelling import Results, Use, needs_opset, reads
from core_ir.types import DType


def _unary(name: str, kinds: str, element: Callable[[Expr], Expr], doc: str) -> None:
    def definition(x: Tensor) -> Tensor:
        require_kind(kinds, x)
        return pointwise(element, x)

    primitive(name, doc)(definition)


def _binary(name: str, kinds: str, element: Callable[[Expr, Expr], Expr], doc: str) -> None:
    def definition(a: Tensor, b: Tensor) -> Tensor:
        require_kind(kinds, a, b)
        return pointwise(element, a, b)

    primitive(name, doc)(definition)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, x) if x.dtype.is_signed else x)


_FUNCTIONS = "Sqrt Exp Expm1 Log Log1p Erf Floor Ceil Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh"
for _name in [*_FUNCTIONS.split(), "Asinh", "Acosh", "Atanh"]:
    _unary(_name, "f", functools.partial(apply, _name.lower()), f"`{_name.lower()}(x)`.")
_unary("Round", "f", functools.partial(apply, "round"), "Halves go to the even side.")
_unary("Reciprocal", "f", lambda x: 1 / x, "`1 / x`.")
_unary("Abs", "iuf", operator.abs, "`abs(x)`.")
_unary("Neg", "if", operator.neg, "`-x`.")
_unary("Sign", "iuf", _sign, "-1, 0 or 1. NaN stays NaN.")
_unary("IsNaN", "f", lambda x: x.ne(x), "`x != x`.")
_unary("Not", "b", operator.invert, "`not x`.")
_unary("BitwiseNot", "iu", operator.invert, "`~x`.")

_binary("Add", "iuf", operator.add, "`a + b`. Integers wrap.")
_binary("Sub", "iuf", operator.sub, "`a - b`.")
_binary("Mul", "iuf", operator.mul, "`a * b`.")
_binary("Div", "iuf", operator.truediv, "`a / b`. Integers round towards zero; `a / 0` is 0.")
_binary("Equal", "biuf", Expr.eq, "`a == b`.")
_binary("Less", "iuf", operator.lt, "`a < b`.")
_binary("LessOrEqual", "iuf", operator.le, "`a <= b`.")
_binary("Greater", "iuf", operator.gt, "`a > b`.")
_binary("GreaterOrEqual", "iuf", operator.ge, "`a >= b`.")
_binary("And", "b", operator.and_, "`a and b`.")
_binary("Or", "b", operator.or_, "`a or b`.")
_binary("Xor", "b", operator.xor, "`a != b`, of two bools.")
_binary("BitwiseAnd", "iu", operator.and_, "`a & b`.")
_binary("BitwiseOr", "iu", operator.or_, "The bits that are set in either.")
_binary("BitwiseXor", "iu", operator.xor, "`a ^ b`.")


@reads("Erf")
def _read_erf(use: Use, x: Value) -> Results:
    """Older opsets take integers too."""
    wide = x if x.dtype.is_float else converted(use.builder, x, DType.FLOAT64)
    return converted(use.builder, use.emit(wide)[0], x.dtype)


@primitive("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    """`direction` is "LEFT" or "RIGHT". A shift by the width or more shifts every bit out."""
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return pointwise(functools.partial(apply, "shl" if direction == "LEFT" else "shr"), a, b)


@primitive("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    """The remainder, with the sign of `b` or, under `fmod`, of `a`."""

    def floored(x: Expr, y: Expr) -> Expr:
        rest = apply("rem", x, y)
        moved = select((rest < 0) ^ (y < 0), rest + y, rest)
        return select(rest.eq(0), _sign(y) * 0, moved)  # a float's zero has a sign too

    return pointwise(functools.partial(apply, "rem") if fmod else floored, a, b)


@needs_opset("Mod")
def _opset_of_mod(node: Node) -> int:
    return 28 if node.output.dtype.is_float and not node.attrs["fmod"] else 10


@primitive("Pow")
def power(a: Tensor, b: Tensor) -> Tensor:
    """`a ** b`, in the type of `a`. The type of `b` may differ."""
    require_kind("if", a)
    require_kind("iuf", b)
    if a.dtype.is_integer and b.dtype.is_integer:
        return pointwise(_integer_power, a, b)
    needs_double = a.dtype.is_integer or b.dtype == DType.FLOAT64
    dtype = DType.FLOAT64 if needs_double else wide_type(a.dtype)
    return pointwise(lambda x, y: apply("pow", x.cast(dtype), y.cast(dtype)).cast(a.dtype), a, b)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """An integer power, by squaring.

    Past six bits of exponent, only the powers of 1 and -1 are not 0 or too big.
    """
    result, square = as_expr(1, base.dtype), base
    for bit in range(6):
        result = select((exponent & (1 << bit)).ne(0), result * square, result)
        square = square * square
    return select(apply("shr", exponent, 6).eq(0) | abs(base).eq(1), result, 0)


@primitive("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    """Whether `x` is an infinity of a sign that is asked for."""
    require_kind("f", x)
    return pointwise(
        lambda e: (e.eq(-math.inf) & detect_negative) | (e.eq(math.inf) & detect_positive), x
    )


@primitive("Max")
def largest(first: Tensor, *others: Tensor) -> Tensor:
    """The largest operand. NaN is passed on."""
    return pointwise(_folded("max"), first, *others)


@primitive("Min")
def smallest(first: Tensor, *others: Tensor) -> Tensor:
    """The smallest operand. NaN is passed on."""
    return pointwise(_folded("min"), first, *others)


@primitive("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    """The sum of the operands."""
    return formula(_folded("add"), first, *others)


@primitive("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    """The mean of the operands."""
    return formula(lambda *xs: _folded("add")(*xs) / len(xs), first, *others)


_RUN = 8


def _folded(function: str) -> Callable[..., Expr]:
    """Fold operands with `function`, a few at a time: a chain of hundreds is too deep to emit."""

    def fold(*xs: Expr) -> Expr:
        if len(xs) <= _RUN:
            return functools.reduce(functools.partial(apply, function), xs)
        return fold(*(fold(*xs[at : at + _RUN]) for at in range(0, len(xs), _RUN)))

    return fold


@primitive("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a if condition else b`."""
    return pointwise(select, condition, a, b)


@primitive("Identity")
def identity(x: Tensor) -> Tensor:
    """`x` itself."""
    return x


@reads("OptionalGetElement")
def _read_optional_get_element(use: Use, x: Value) -> Results:
    """An Identity, if its input is a plain tensor."""
    return use.builder.add("Identity", x)


@reads("OptionalHasElement")
def _read_optional_has_element(use: Use, x: Value | None = None) -> Results:
    """A constant, if its input is a plain tensor or is left out."""
    return use.builder.add("ConstantOfShape", shape=(), value=x is not None, dtype=DType.BOOL)


@primitive("Cast")
def convert(x: Tensor, *, to: DType) -> Tensor:
    """Floats become integers by dropping the fraction."""
    return cast(x, DType(to))


@primitive("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    """The same bits, as another type of the same width."""
    dtype = DType(to)
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    if DType.BOOL in (x.dtype, dtype):
        return cast(x, dtype)
    return pointwise(lambda element: element.bitcast(dtype), x)


@reads("Cast")
def _read_cast(use: Use, x: Value, *, to: DType, **_only_for_8_bit_floats: object) -> Results:
    return use.emit(x, to=to)


@reads("CastLike")
def _read_cast_like(use: Use, x: Value, like: Value, **_only_for_8_bit_floats: object) -> Results:
    """A Cast."""
    return use.builder.add("Cast", x, to=like.dtype)
