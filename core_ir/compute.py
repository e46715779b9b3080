"""The language that ops are defined in: tensors whose elements are expressions of their index.

Result types, the NumPy reference, fusion and loops are all read off this structure. None of them
knows an op by its name.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol, TypeAlias

import numpy as np

from core_ir.dim import Dim, Symbol, bounds, product
from core_ir.errors import ModelError, UnsupportedError
from core_ir.expr import Expr, Scalar, as_expr, walk
from core_ir.graph import Constant
from core_ir.shapes import broadcast, broadcast_index, index_over, same
from core_ir.traversal import post_order
from core_ir.types import Array, DType, Shape, TensorType, Typed

Combiner: TypeAlias = Literal["add", "mul", "min", "max"]
Index: TypeAlias = Dim | Expr
"""An expression is for an index that depends on data. It is an int64, and must be in range."""

_axis_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Tensor(Typed):
    """A tensor inside a definition. Indexing it gives an element."""

    type: TensorType

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """The tensors that it is made from."""
        return ()

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Expr:
        return self.read(index if isinstance(index, tuple) else (index,))

    def read(self, index: Sequence[Index], outside: Scalar | None = None) -> Expr:
        """The element at `index`. With `outside`, that value stands wherever there is none."""
        if len(index) != self.rank:
            raise ModelError(f"expected a tensor of rank {len(index)}, not {self.type}")
        return Read(self.dtype, self, tuple(index), outside)

    def broadcast_at(self, index: Sequence[Dim]) -> Expr:
        """The element for `index` of a larger shape that this tensor is broadcast to."""
        return self.read(broadcast_index(index, self.shape))


@dataclass(frozen=True, eq=False)
class Placeholder(Tensor):
    """An operand, whose elements come from outside."""


@dataclass(frozen=True, eq=False)
class Weights(Placeholder):
    """An operand that is known at build time."""

    constant: Constant


@dataclass(frozen=True, eq=False)
class Computed(Tensor):
    """A tensor whose element at `axes` is `body`."""

    axes: tuple[Symbol, ...]
    body: Expr

    @cached_property
    def index(self) -> Shape:
        """The index that `body` was written for: an axis of extent 1 appears as 0."""
        return index_over(self.axes)

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(expr for expr in walk(self.body) if isinstance(expr, Read))

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(read.tensor for read in self.reads))


@dataclass(frozen=True, eq=False)
class Reshaped(Tensor):
    """The elements of `source`, in row-major order, under another shape."""

    source: Tensor

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Joined(Tensor):
    """Tensors laid end to end along an axis."""

    parts: tuple[Tensor, ...]
    axis: int

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.parts))


@dataclass(frozen=True, eq=False)
class Read(Expr):
    tensor: Tensor
    index: tuple[Index, ...]
    outside: Scalar | None

    @property
    def operands(self) -> tuple[Expr, ...]:
        return tuple(i for i in self.index if isinstance(i, Expr))


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """`body` combined over every value of `axes`, in any order."""

    combiner: Combiner
    axes: tuple[Symbol, ...]
    body: Expr

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value`, where `condition` holds. Anywhere else the run fails with `message`."""

    value: Expr
    condition: Expr
    message: str

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.condition, self.value)


def compute(shape: Iterable[Dim], element: Callable[..., Expr]) -> Computed:
    """The tensor whose element at an index is `element(*index)`."""
    shape = tuple(shape)
    axes = _fresh_axes(shape)
    body = element(*index_over(axes))
    return Computed(TensorType(body.dtype, shape), axes, body)


def reduce(combiner: Combiner, extents: Iterable[Dim], element: Callable[..., Expr]) -> Expr:
    """Combine `element(*index)` over every index below `extents`."""
    axes = _fresh_axes(tuple(extents))
    body = element(*index_over(axes))
    return Reduce(body.dtype, combiner, axes, body)


def checked(value: Expr, condition: Expr, message: str) -> Expr:
    """`value`, with a check that fails the run with `message` where `condition` is false."""
    return Checked(value.dtype, value, condition, message)


def pointwise(element: Callable[..., Expr], *tensors: Tensor) -> Computed:
    """Apply `element` to matching elements of tensors that broadcast together."""
    shape = broadcast(*(tensor.shape for tensor in tensors))
    return compute(shape, lambda *index: element(*(t.broadcast_at(index) for t in tensors)))


def reduce_axes(combiner: Combiner, x: Tensor, axes: Collection[int]) -> Computed:
    """Combine `x` along `axes`, which stay in the shape with extent 1."""
    reduced = sorted(axes)

    def element(*index: Dim) -> Expr:
        def term(*inner: Dim) -> Expr:
            replaced = dict(zip(reduced, inner, strict=True))
            return x.read([replaced.get(axis, i) for axis, i in enumerate(index)])

        return reduce(combiner, [x.shape[axis] for axis in reduced], term)

    return compute([1 if axis in reduced else dim for axis, dim in enumerate(x.shape)], element)


def reshape(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    _require_non_negative(shape)
    same(x.type.size, product(shape), "the element counts before and after reshaping")
    if x.type.size == 0 and product(shape) != 0:  # no kernel would write a view of nothing
        return compute(shape, lambda *_: as_expr(0, x.dtype))
    return Reshaped(TensorType(x.dtype, shape), x.source if isinstance(x, Reshaped) else x)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `perm[i]` of `x`."""
    return compute(
        (x.shape[axis] for axis in perm),
        lambda *index: x.read([index[perm.index(axis)] for axis in range(x.rank)]),
    )


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate tensors along an axis."""
    first = parts[0]
    shape = list(first.shape)
    for part in parts[1:]:
        if (part.dtype, part.rank) != (first.dtype, first.rank):
            raise ModelError(f"cannot join {first.type} and {part.type}")
        shape = [
            a + b if i == axis else same(a, b, f"the extents of axis {i}")
            for i, (a, b) in enumerate(zip(shape, part.shape, strict=True))
        ]
    return Joined(TensorType(first.dtype, tuple(shape)), tuple(parts), axis)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else pointwise(lambda element: element.cast(dtype), x)


def widened(x: Tensor) -> Tensor:
    """`x` in the type that long sums of it are kept in."""
    return cast(x, DType.FLOAT32) if x.dtype == DType.FLOAT16 else x


def stages(results: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that `results` are made from, once, in topological order."""
    return post_order(results, lambda tensor: tensor.sources)


def _fresh_axes(shape: Shape) -> tuple[Symbol, ...]:
    _require_non_negative(shape)
    # Padded, so that the order of terms does not depend on how many axes were made before.
    return tuple(Symbol(f"axis{next(_axis_numbers):012}", extent) for extent in shape)


def _require_non_negative(shape: Shape) -> None:
    if any(bounds(dim)[1] < 0 for dim in shape):
        raise ModelError(f"the shape {list(shape)} has a negative dimension")


class Readable(Protocol):
    def load(self, index: Shape) -> Expr: ...


class Writable(Readable, Protocol):
    def store(self, index: Shape, value: Expr) -> None: ...


@dataclass(frozen=True, eq=False)
class Procedure(Tensor):
    """A tensor whose loops are written by hand, since no expression of the index gives it.

    It has two definitions, which must agree, and gets a kernel of its own.
    """

    operands: tuple[Tensor, ...]
    reference: Callable[..., Array]
    """`reference(*arrays)` gives its elements in NumPy, or raises a `RunError`."""
    write: Callable[..., None]
    """`write(loops, output, *operands)` adds scalar statements to a `LoopBuilder`. They store every
    element of a `Writable`, and load from each `Readable` at any index."""
    scratch: TensorType | None = None
    """Memory for `write` to work in, which it gets as a last `Writable`."""

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(self.operands))


def table(name: str, type_: TensorType, make: Callable[..., Array], *operands: Tensor) -> Tensor:
    """The tensor that `make(*arrays)` works out in NumPy, and that no kernel computes.

    It is `Weights` if its operands are. If not, it can be typed and evaluated, but not lowered.
    """

    def reference(*arrays: Array) -> Array:
        return np.array(make(*arrays), type_.dtype.numpy, order="C")

    def refuse(*_: object) -> None:
        raise UnsupportedError(f"a table of {name} can be made only from constants")

    known = [operand.constant.data for operand in operands if isinstance(operand, Weights)]
    if len(known) < len(operands):
        return Procedure(type_, operands, reference, refuse)
    data = reference(*known)
    digest = hashlib.sha256(str(type_).encode() + data.tobytes()).hexdigest()[:12]
    return Weights(type_, Constant.of(f"{name}#{digest}", data))
