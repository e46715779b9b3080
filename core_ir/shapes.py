"""Arithmetic on shapes and on the indices into them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias

from core_ir.dim import Dim, Symbol, bounds, product, proves_at_most
from core_ir.errors import ModelError
from core_ir.types import Shape

Assumption: TypeAlias = tuple[Dim, Literal["==", "stretches to"], Dim]

_assumed: ContextVar[list[Assumption] | None] = ContextVar("assumed", default=None)


@contextmanager
def recording_assumptions() -> Iterator[list[Assumption]]:
    """Collect the relations between sizes that could not be proved, to be checked at run time."""
    assumed: list[Assumption] = []
    token = _assumed.set(assumed)
    try:
        yield assumed
    finally:
        _assumed.reset(token)


def same(a: Dim, b: Dim, what: str) -> Dim:
    """Require two dimensions to be equal, and return the simpler one."""
    if a == b:
        return a
    low, high = bounds(a - b)
    if low > 0 or high < 0:
        raise ModelError(f"{what} must be equal, but are {a} and {b}")
    if (assumed := _assumed.get()) is not None:
        assumed.append((a, "==", b))
    return min(a, b, key=lambda dim: (not isinstance(dim, int), len(str(dim)), str(dim)))


def require_extent_broadcasts(extent: Dim, target: Dim, what: str) -> None:
    """Require `extent` to be 1 or else `target`."""
    if extent in (1, target):
        return
    if isinstance(extent, int) or proves_at_most(2, extent):
        same(extent, target, what)
    elif (assumed := _assumed.get()) is not None:
        assumed.append((extent, "stretches to", target))


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these broadcast to, as in NumPy. A symbol must equal what it meets."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1:
                result[axis] = same(result[axis], dim, "dimensions that broadcast")
    return tuple(result)


def broadcast_index(index: Sequence[Dim], shape: Shape) -> Shape:
    """Where a tensor of `shape` is read for the element `index` of what it is broadcast to."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if dim == 1 else i for i, dim in zip(trailing, shape, strict=True))


def normal_axis(axis: int, rank: int) -> int:
    """Check an axis, which may count from the back, and return it counted from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index`."""
    position: Dim = 0
    for i, dim in zip(index, shape, strict=True):
        position = position * dim + i
    return position


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major position, which must lie inside the shape."""
    if 0 in shape:
        return (0,) * len(shape)
    index: list[Dim] = []
    outer: Dim = 0
    for axis, dim in enumerate(shape):
        through_axis = outer if dim == 1 else position // product(shape[axis + 1 :])
        index.append(through_axis - outer * dim)
        outer = through_axis
    return tuple(index)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair the shortest runs of axes that hold the same elements before and after a reshape."""
    groups = []
    old_start = new_start = 0
    for old_end in range(1, len(old)):
        size = product(old[old_start:old_end])
        ends = range(new_start + 1, len(new))
        new_end = next((end for end in ends if product(new[new_start:end]) == size), None)
        if new_end is not None and size != 0:
            groups.append((slice(old_start, old_end), slice(new_start, new_end)))
            old_start, new_start = old_end, new_end
    return [*groups, (slice(old_start, len(old)), slice(new_start, len(new)))]


def reshape_index(index: Sequence[Dim], old: Shape, new: Shape) -> Shape:
    """Where the element at `index` of the shape `old` is after a reshape to `new`."""
    return tuple(
        i
        for before, after in reshape_groups(old, new)
        for i in unflatten(flatten(index[before], old[before]), new[after])
    )


def extents(axes: Iterable[Symbol]) -> Shape:
    return tuple(axis.extent for axis in axes if axis.extent is not None)


def size_of(axes: Iterable[Symbol]) -> Dim:
    """How many points a loop nest over these axes visits."""
    return product(extents(axes))


def point_at(axes: Sequence[Symbol], position: Dim) -> dict[Symbol, Dim]:
    """The value of each axis at a row-major position among them."""
    return dict(zip(axes, unflatten(position, extents(axes)), strict=True))


def index_over(axes: Iterable[Symbol]) -> Shape:
    """The index that these axes make, in which one of extent 1 is 0."""
    return tuple(0 if axis.extent == 1 else axis.dim for axis in axes)
