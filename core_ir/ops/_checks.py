"""The checks on operands and attributes that several families of ops share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

from core_ir.dim import Dim, minimum, proves_at_most
from core_ir.errors import ModelError
from core_ir.shapes import normal_axis, same
from core_ir.types import Shape, Typed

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
    require_length(1, **{name: values})
    return values[0]
