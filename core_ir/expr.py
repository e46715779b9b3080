"""Element expressions: the arithmetic that op definitions and the loop IR have in common.

Expressions are immutable and compare by identity; reuse one to share its result. Every operand is
always evaluated, both sides of `select` included.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from core_ir.dim import Dim, Symbolic
from core_ir.errors import ModelError
from core_ir.traversal import post_order
from core_ir.types import DType

Scalar: TypeAlias = bool | int | float

_FLOAT_FUNCTIONS = (
    "sqrt exp expm1 log log1p erf floor ceil round pow fma "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
PRIMITIVES: dict[str, str] = {
    **dict.fromkeys(["add", "sub", "mul", "div", "rem", "neg", "abs"], "iuf"),
    **dict.fromkeys(["min", "max", "lt", "le", "eq", "ne"], "biuf"),
    **dict.fromkeys(["and", "or", "xor", "not"], "biu"),
    **dict.fromkeys(["shl", "shr"], "iu"),
    **dict.fromkeys(_FLOAT_FUNCTIONS.split(), "f"),
}
"""The functions of `apply`, each with the NumPy kinds that it takes.

Integers wrap. Integer `div` rounds towards zero, `rem` has the sign of the dividend, and both give
0 for a divisor of 0. A shift by the width or more shifts every bit out. `min` and `max` pass NaN
on. `round` takes halves to the even side.
"""
COMPARISONS = ("lt", "le", "eq", "ne")


def _operator(function: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(function, a, b)


def _reflected(function: str) -> Callable[[Expr, Operand], Expr]:
    return lambda a, b: apply(function, b, a)


@dataclass(frozen=True, eq=False)
class Expr:
    """One element or, in the loop IR, a vector of `lanes` elements."""

    dtype: DType
    lanes: int = field(default=1, kw_only=True)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def cast(self, dtype: DType) -> Expr:
        """Convert the value. Floats become integers by dropping the fraction."""
        return self if dtype == self.dtype else Apply(dtype, "cast", (self,), lanes=self.lanes)

    def bitcast(self, dtype: DType) -> Expr:
        """Read the same bits as another type of the same width."""
        return Apply(dtype, "bitcast", (self,), lanes=self.lanes)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while it is built: use select()")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    eq, ne = _operator("eq"), _operator("ne")


Operand: TypeAlias = Expr | Scalar | Symbolic


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    """A number that `dtype` holds exactly."""

    value: Scalar


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    """The value of an index or a size, as an int64."""

    dim: Dim


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """One of `PRIMITIVES`, or `select`, `cast` or `bitcast`. A scalar operand fills every lane."""

    function: str
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments


def as_expr(operand: Operand, dtype: DType = DType.INT64) -> Expr:
    """Give a number or a dimension the type `dtype`. An expression keeps its own."""
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, Symbolic):
        return IndexValue(DType.INT64, operand).cast(dtype)
    with np.errstate(over="ignore"):
        return Literal(dtype, dtype.numpy.type(operand).item())


def apply(function: str, *operands: Operand) -> Expr:
    """Apply one of `PRIMITIVES`. Plain numbers take the type of the other operands."""
    arguments = _of_one_type(operands)
    dtype = arguments[0].dtype
    if dtype.numpy.kind not in PRIMITIVES[function]:
        raise ModelError(f"{function} is not defined on {dtype}")
    result = DType.BOOL if function in COMPARISONS else dtype
    return Apply(result, function, arguments, lanes=max(a.lanes for a in arguments))


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    if condition.dtype != DType.BOOL:
        raise ModelError(f"a condition must be bool, not {condition.dtype}")
    arguments = (condition, *_of_one_type((if_true, if_false)))
    return Apply(arguments[1].dtype, "select", arguments, lanes=max(a.lanes for a in arguments))


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    """`a * b + total`. For floats, the product may go unrounded."""
    return apply("fma", a, b, total) if total.dtype.is_float else a * b + total


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return apply("min", apply("max", x, low), high)


def identity_of(combiner: str, dtype: DType) -> Scalar:
    """The identity element of `add`, `mul`, `min` or `max` in a type."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return int(limits.max if combiner == "min" else limits.min)
    if dtype.is_float:
        return math.inf if combiner == "min" else -math.inf
    return combiner == "min"


def walk(root: Expr) -> list[Expr]:
    """Every expression under `root`, once, with operands before their users."""
    return post_order([root], lambda expr: expr.operands)


def _of_one_type(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    dtypes = list(dict.fromkeys(x.dtype for x in operands if isinstance(x, Expr))) or [DType.INT64]
    if len(dtypes) > 1:
        raise ModelError(f"operands must have one element type, not {' and '.join(dtypes)}")
    return tuple(as_expr(operand, dtypes[0]) for operand in operands)
