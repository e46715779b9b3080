"""Ops that rearrange or repeat elements. A `shape` is the result's, with no 0 or -1 to resolve."""

from collections.abc import Sequence
from itertools import zip_longest

from core_ir.builder import Builder
from core_ir.compute import Tensor, compute, join, reshape, transpose
from core_ir.dim import Dim, Symbolic, minimum, product, proves_at_most
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, as_expr, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import composite, primitive
from core_ir.ops._checks import normal_axes, require, require_axes, require_choice, require_length
from core_ir.ops._common import reshaped
from core_ir.shapes import broadcast, normal_axis, require_extent_broadcasts, same
from core_ir.spelling import Results, Use, reads, writes
from core_ir.types import Shape, require_rank

REARRANGEMENTS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
"""The ops whose results hold only elements of their first operand, or of any of a Concat's."""


@primitive("Reshape")
def reshape_to(x: Tensor, *, shape: tuple[Dim, ...]) -> Tensor:
    """The same elements, in row-major order, under another shape. A symbolic size that turns out
    to be 0 stays 0, where ONNX would copy the extent of `x`."""
    return reshape(x, shape)


@reads("Reshape")
def _read_reshape(use: Use, x: Value, *, shape: Shape, allowzero: int = 0) -> Results:
    require(shape.count(-1) <= 1, f"the shape {list(shape)} has -1 more than once")
    copied = [axis for axis, dim in enumerate(shape) if dim == 0 and not allowzero]
    require(max(copied, default=-1) < x.rank, f"{list(shape)} copies an axis beyond {x.type}")
    sizes = [x.shape[axis] if axis in copied else dim for axis, dim in enumerate(shape)]
    if -1 in shape:
        # The copied axes cancel, so that -1 has its usual meaning where they are empty.
        old, new = (
            product(dim for axis, dim in enumerate(dims) if axis not in copied and dim != -1)
            for dims in (x.shape, shape)
        )
        require(new != 0, f"with allowzero, the shape {list(shape)} cannot have both 0 and -1")
        sizes[shape.index(-1)] = old // new
    return use.emit(x, shape=tuple(sizes))


@writes("Reshape")
def _write_reshape(node: Node) -> Attrs:
    return {**node.attrs, "allowzero": True}


@primitive("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    """A matrix whose rows are the axes before `axis`."""
    require_axes([axis], x.rank + 1)
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@reads("Flatten")
def _read_flatten(use: Use, x: Value, *, axis: int) -> Results:
    return use.emit(x, axis=axis if axis == x.rank else normal_axis(axis, x.rank))


@primitive("Squeeze")
def squeeze(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Remove these axes, each of extent 1."""
    require(len(axes) > 0, "it needs at least one axis")
    require_axes(axes, x.rank)
    for axis in axes:
        same(x.shape[axis], 1, f"the extent of axis {axis} and 1")
    return reshape(x, (dim for axis, dim in enumerate(x.shape) if axis not in axes))


@reads("Squeeze")
def _read_squeeze(use: Use, x: Value, *, axes: Sequence[int] | None = None) -> Results:
    if not axes:
        if not x.type.is_static:
            raise UnsupportedError(f"its rank depends on which sizes of {x.type} are 1")
        if 1 not in x.shape:
            return use.builder.add("Identity", x)
        if axes is not None:
            raise UnsupportedError("ONNX and onnxruntime read an empty list of axes differently")
        axes = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    return use.emit(x, axes=normal_axes(axes, x.rank))


@primitive("Unsqueeze")
def unsqueeze(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    """Insert axes of extent 1, at these positions of the result."""
    rank, dims = x.rank + len(axes), iter(x.shape)
    require_rank(rank)
    require_axes(axes, rank)
    return reshape(x, (1 if axis in axes else next(dims) for axis in range(rank)))


@reads("Unsqueeze")
def _read_unsqueeze(use: Use, x: Value, *, axes: Sequence[int]) -> Results:
    return use.emit(x, axes=normal_axes(axes, x.rank + len(axes)))


@primitive("Transpose")
def transpose_by(x: Tensor, *, perm: tuple[int, ...]) -> Tensor:
    """Axis `i` of the result is axis `perm[i]` of `x`."""
    require(sorted(perm) == list(range(x.rank)), f"{list(perm)} does not permute {x.type}")
    return transpose(x, perm)


@reads("Transpose")
def _read_transpose(use: Use, x: Value, *, perm: Sequence[int] = ()) -> Results:
    return use.emit(x, perm=tuple(perm or reversed(range(x.rank))))


@primitive("Expand")
def expand(x: Tensor, *, shape: tuple[Dim, ...]) -> Tensor:
    """Broadcast `x` to `shape`. Here alone, a symbolic extent broadcasts if it proves to be 1."""
    require(x.rank <= len(shape), f"the input is {x.type}, which does not fit {list(shape)}")
    first = len(shape) - x.rank
    for extent, target in zip(x.shape, shape[first:], strict=True):
        require_extent_broadcasts(
            extent, target, "an extent of the input and the one that it meets"
        )
    if x.rank and _may_repeat(x.shape[-1], shape[-1]):
        x = _with_rows_of(x, shape[-1])

    def source(index: Dim, extent: Dim, target: Dim) -> Dim:
        if _may_repeat(extent, target):
            return minimum(index, extent - 1)
        return index if extent == target or not proves_at_most(extent, 1) else 0

    return compute(shape, lambda *i: x.read(list(map(source, i[first:], x.shape, shape[first:]))))


def _may_repeat(extent: Dim, target: Dim) -> bool:
    """Whether only a run can tell if an axis is broadcast."""
    return isinstance(extent, Symbolic) and extent != target and not proves_at_most(extent, 1)


def _with_rows_of(x: Tensor, length: Dim) -> Tensor:
    """Broadcast the last axis by choosing between two reads, so that both stay vectors."""

    def element(*index: Dim) -> Expr:
        return select(as_expr(x.shape[-1]).eq(1), x[(*index[:-1], 0)], x.read(index, outside=0))

    return compute((*x.shape[:-1], length), element)


@reads("Expand")
def _read_expand(use: Use, x: Value, *, shape: Shape) -> Results:
    return use.emit(x, shape=expanded_shape(x, shape))


def expanded_shape(x: Value, shape: Shape) -> Shape:
    """The shape of an Expand's result. To ONNX, a 1 in `shape` keeps the extent that `x` has."""
    pairs = zip_longest(reversed(x.shape), reversed(shape), fillvalue=1)
    extents = [
        wanted if isinstance(own, Symbolic) and wanted != 1 else broadcast((own,), (wanted,))[0]
        for own, wanted in pairs
    ]
    return tuple(reversed(extents))


@primitive("Tile")
def tile(x: Tensor, *, repeats: tuple[Dim, ...]) -> Tensor:
    """Repeat the whole of `x` along each axis."""
    require_length(x.rank, repeats=repeats)
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = compute((dim for pair in pairs for dim in pair), lambda *index: x[index[1::2]])
    return reshape(copies, map(product, pairs))


@composite("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    """Spread channels over square blocks of pixels. A channel's place in its block is the major
    part of its number if `mode` is "DCR", and the minor part if that is "CRD"."""
    batch, channels, height, width = _image(x, blocksize, mode)
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    split = (depth, *block) if mode == "CRD" else (*block, depth)
    perm = (0, 1, 4, 2, 5, 3) if mode == "CRD" else (0, 3, 4, 1, 5, 2)
    moved = b.add("Transpose", reshaped(b, x, (batch, *split, height, width)), perm=perm)
    return reshaped(b, moved, (batch, depth, height * blocksize, width * blocksize))


@composite("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    """The inverse of DepthToSpace."""
    batch, channels, *pixels = _image(x, blocksize, mode)
    height, width = (extent // blocksize for extent in pixels)
    blocks = reshaped(b, x, (batch, channels, height, blocksize, width, blocksize))
    perm = (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4)
    moved = b.add("Transpose", blocks, perm=perm)
    return reshaped(b, moved, (batch, channels * blocksize**2, height, width))


@writes("SpaceToDepth")
def _write_space_to_depth(node: Node) -> Attrs:
    """Only recent opsets have a mode."""
    return {name: a for name, a in node.attrs.items() if (name, a) != ("mode", "DCR")}


def _image(x: Value, blocksize: int, mode: str) -> Shape:
    """Check a use of DepthToSpace or SpaceToDepth, and return the shape of `x`."""
    require(x.rank == 4, f"the input is {x.type}, which does not have four axes")
    require(blocksize > 0, f"blocksize is {blocksize}")
    require_choice("mode", mode, ("DCR", "CRD"))
    return x.shape


@primitive("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    """Lay the operands end to end along an axis."""
    require_axes([axis], first.rank)
    return join((first, *others), axis)
