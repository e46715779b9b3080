"""What several families of ops compute alike: working types, formulas, and groups of nodes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from core_ir.builder import Builder
from core_ir.compute import Tensor, pointwise
from core_ir.dim import Dim
from core_ir.expr import Expr, apply
from core_ir.graph import Value
from core_ir.ops._checks import require, require_kind
from core_ir.shapes import same
from core_ir.types import DType, Shape

T = TypeVar("T")


def replaced(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def wide_type(dtype: DType) -> DType:
    """The type for arithmetic of several steps, so that a float16 result is rounded once."""
    return DType.FLOAT32 if dtype == DType.FLOAT16 else dtype


def float_type(dtype: DType) -> DType:
    """The type for arithmetic that has fractions, even if its operands do not."""
    return wide_type(dtype) if dtype.is_float else DType.FLOAT64


def raised(x: Expr, exponent: float) -> Expr:
    """`x ** exponent`, with no call of `pow` for the usual exponents."""
    if exponent in (1, 2):
        return x if exponent == 1 else x * x
    if exponent in (0.5, 0.75):
        root = apply("sqrt", x)
        return root if exponent == 0.5 else root * apply("sqrt", root)
    return apply("pow", x, exponent)


def formula(element: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """`pointwise` on floats of one type, worked in `wide_type`."""
    require_kind("f", *tensors)
    dtype = tensors[0].dtype
    return pointwise(
        lambda *xs: element(*(x.cast(wide_type(dtype)) for x in xs)).cast(dtype), *tensors
    )


def converted(builder: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else builder.add("Cast", x, to=dtype)


def reshaped(builder: Builder, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else builder.add("Reshape", x, shape=shape)


def widened_float(builder: Builder, x: Value) -> Value:
    """Check that `x` is of floats, and convert it to its `wide_type`."""
    require_kind("f", x)
    return converted(builder, x, wide_type(x.dtype))


def integer(builder: Builder, size: Dim) -> Value:
    """A size as an int64 scalar."""
    if isinstance(size, int):
        return builder.scalar(size, DType.INT64)
    return builder.add("Dims", values=(size,), shape=())


def integers(builder: Builder, sizes: Sequence[Dim]) -> Value:
    """Sizes as an int64 vector."""
    return builder.add("Dims", values=tuple(sizes), shape=(len(sizes),))


def counting(builder: Builder, count: Dim, rank: int = 1) -> Value:
    """`range(count)`, along the first of `rank` axes."""
    numbers = builder.add("Range", start=0, limit=count, delta=1, dtype=DType.INT64)
    return reshaped(builder, numbers, (count, *[1] * (rank - 1)))


def cut(builder: Builder, x: Value, axis: int, start: Dim, end: Dim, step: int = 1) -> Value:
    return builder.add("Slice", x, axes=(axis,), starts=(start,), ends=(end,), steps=(step,))


def split_heads(builder: Builder, x: Value, heads: int, attribute: str) -> Value:
    """Reshape [batch, length, heads * depth] to [batch, length, heads, depth]."""
    require(heads > 0, f"for {x.type}, {attribute} must be 1 or more")
    batch, length, hidden = x.shape
    same(hidden % heads, 0, "the elements left over by the heads and zero")
    return reshaped(builder, x, (batch, length, heads, hidden // heads))
