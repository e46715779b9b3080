"""What several families of ops share: checks on operands, working types, and groups of nodes."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from core_ir.builder import Builder
from core_ir.compute import Tensor, pointwise
from core_ir.dim import Dim, minimum, proves_at_most
from core_ir.errors import ModelError
from core_ir.expr import Expr, apply
from core_ir.graph import Value
from core_ir.shapes import normal_axis, same
from core_ir.types import DType, Shape, Typed

T = TypeVar("T")

_KINDS = {"b": "bool", "i": "signed integer", "u": "unsigned integer", "f": "floating-point"}


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def require_kind(kinds: str, first: Typed, *others: Typed | None) -> None:
    """Check that the operands have one element type, which is of one of these NumPy kinds."""
    expected = " or ".join(_KINDS[kind] for kind in kinds)
    require(first.dtype.numpy.kind in kinds, f"expected {expected} elements, not {first.dtype}")
    for other in filter(None, others):
        require(
            other.dtype == first.dtype,
            f"operands must have one element type, not {first.dtype} and {other.dtype}",
        )


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{name} is {value!r}, not one of {', '.join(choices)}")


def require_length(length: int, **lists: Sequence[object]) -> None:
    for name, values in lists.items():
        require(len(values) == length, f"{name} needs {length} values, not {list(values)}")


def require_axes(axes: Sequence[int], rank: int) -> None:
    """Check that axes are in canonical form: ascending, distinct and not negative."""
    require(
        list(axes) == [axis for axis in range(rank) if axis in axes],
        f"expected distinct ascending axes in range({rank}), not {list(axes)}",
    )


def require_at_most(a: Dim, b: Dim, what: str) -> None:
    """Check that `a <= b`. What cannot be decided now is left to a run."""
    require(not proves_at_most(b + 1, a), f"{what} is {a}, over {b}")
    same(minimum(a, b), a, what)


def require_positive(size: Dim, what: str) -> None:
    require(not proves_at_most(size, 0), f"{what} must be 1 or more, not {size}")
    same(minimum(size, 1), 1, what)


def require_shape(x: Typed, shape: Shape, what: str) -> None:
    require(x.rank == len(shape), f"{what} must have the shape {list(shape)}, not {list(x.shape)}")
    for axis, (given, needed) in enumerate(zip(x.shape, shape, strict=True)):
        same(given, needed, f"axis {axis} of {what} and what is needed there")


def require_channels(x: Typed) -> None:
    require(x.rank >= 2, f"expected a batch and channels, not {x.type}")


def require_broadcasts_to(x: Typed, shape: Shape, what: str) -> None:
    """Check that `x` broadcasts to `shape`, and leaves that as it is."""
    require(x.rank <= len(shape), f"{what} is {x.type}, which does not fit {list(shape)}")
    for dim, target in zip(reversed(x.shape), reversed(shape), strict=False):
        if dim != 1:
            same(dim, target, f"an extent of {what} and the one that it meets")


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted(normal_axis(axis, rank) for axis in axes))


def by_axis(axes: Sequence[int], rank: int, values: Sequence[T], name: str) -> dict[int, T]:
    """Pair ONNX's axes, which may be negative and unsorted, with their values, in axis order."""
    require_length(len(axes), **{name: values})
    require_axes(normal_axes(axes, rank), rank)
    paired = {normal_axis(axis, rank): value for axis, value in zip(axes, values, strict=True)}
    return {axis: paired[axis] for axis in sorted(paired)}


def only(values: Sequence[Any], name: str) -> Any:
    """The one element of a list, which must have no other."""
    require_length(1, **{name: values})
    return values[0]


def replaced(items: Sequence[T], position: int, item: T) -> tuple[T, ...]:
    """A copy of `items` with `item` at `position`."""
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
    """Add a Cast, unless `x` has the type already."""
    return x if x.dtype == dtype else builder.add("Cast", x, to=dtype)


def reshaped(builder: Builder, x: Value, shape: Shape) -> Value:
    """Add a Reshape, unless `x` has the shape already."""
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
    """Add a Slice along one axis."""
    return builder.add("Slice", x, axes=(axis,), starts=(start,), ends=(end,), steps=(step,))


def split_heads(builder: Builder, x: Value, heads: int, attribute: str) -> Value:
    """Reshape [batch, length, heads * depth] to [batch, length, heads, depth]."""
    require(heads > 0, f"for {x.type}, {attribute} must be 1 or more")
    batch, length, hidden = x.shape
    same(hidden % heads, 0, "the elements left over by the heads and zero")
    return reshaped(builder, x, (batch, length, heads, hidden // heads))
