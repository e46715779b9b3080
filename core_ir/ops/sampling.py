"""Ops that read an image at coordinates, or over boxes, that are data."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from core_ir.compute import Combiner, Tensor, cast, checked, compute, reduce, reshape, widened
from core_ir.dim import Dim, maximum, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, apply, as_expr, clamp, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import (
    require,
    require_choice,
    require_kind,
    require_positive,
    require_shape,
)
from core_ir.ops._common import cut, reshaped, widened_float
from core_ir.ops._window import convolution_window, convolved, read_convolution
from core_ir.ops.linear import biased
from core_ir.shapes import flatten, same, unflatten
from core_ir.spelling import Results, Use, reads, writes
from core_ir.types import DType

MODES = ("linear", "nearest", "cubic")
PADDINGS = ("zeros", "border", "reflection")

_FAR = 2.0**40
"""Beyond every tensor, and yet an int64."""
_CUBIC = -0.75
_MOST_SAMPLES = 1 << 16
"""Along one side of a bin. A box that needs more fails the run."""


@dataclass(frozen=True)
class Tap:
    """One of the elements along an axis that a sample is made of."""

    index: Expr
    """In range, whatever the coordinate is."""
    weight: Expr
    is_inside: Expr | None = None
    """Where it does not hold, the element is taken as 0."""


def taps(
    coordinate: Expr,
    size: Dim,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> list[Tap]:
    """The elements along one axis that a sample at `coordinate` is made of, with their weights.

    Elements are at whole coordinates. A reflection is at the centres of the outermost ones if
    `align_corners`, and else at their edges.
    """
    require_positive(size, "the extent of an axis that is sampled")
    whole = apply("round" if mode == "nearest" else "floor", coordinate)
    base = select(whole.eq(whole), clamp(whole, -_FAR, _FAR), -_FAR).cast(DType.INT64)
    fraction = select(abs(coordinate) >= _FAR, 0, coordinate - whole)

    def tap(index: Expr, weight: Expr) -> Tap:
        if padding == "reflection":
            period = as_expr(maximum(2 * size - 2, 1) if align_corners else 2 * size)
            folded = apply("rem", apply("rem", index, period) + period, period)
            return Tap(apply("min", folded, period - folded - int(not align_corners)), weight)
        inside = clamp(index, 0, size - 1)
        return Tap(inside, weight, inside.eq(index) if padding == "zeros" else None)

    return [tap(base + offset, weight) for offset, weight in _weights(mode, fraction).items()]


def _weights(mode: str, fraction: Expr) -> dict[int, Expr]:
    if mode == "nearest":
        return {0: as_expr(1, fraction.dtype)}
    if mode == "linear":
        return {0: 1 - fraction, 1: fraction}
    distances = {-1: 1 + fraction, 0: fraction, 1: 1 - fraction, 2: 2 - fraction}
    return {at: (cubic_near if at in (0, 1) else cubic_far)(d) for at, d in distances.items()}


def cubic_near(distance: Expr, a: float = _CUBIC) -> Expr:
    """Keys's cubic weight, for a distance up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Expr, a: float = _CUBIC) -> Expr:
    """Keys's cubic weight, for a distance from 1 to 2."""
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def weighted(read: Callable[..., Expr], axes: Sequence[Sequence[Tap]]) -> Iterator[Expr]:
    """`read(*index)` times its weight, for each choice of one tap on each axis."""
    for corner in itertools.product(*axes):
        element = read(*(tap.index for tap in corner))
        if tests := [tap.is_inside for tap in corner if tap.is_inside is not None]:
            element = select(functools.reduce(operator.and_, tests), element, 0)
        yield functools.reduce(operator.mul, [tap.weight for tap in corner]) * element


def sampled(x: Tensor, outer: Sequence[Dim], axes: Sequence[Sequence[Tap]]) -> Expr:
    """The interpolated value of `x[*outer]`."""
    return functools.reduce(operator.add, weighted(lambda *index: x[*outer, *index], axes))


@primitive("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`x` at the points of `grid`, whose coordinates run from -1 to 1, the last axis first. `mode`
    is "linear", "nearest" or "cubic", and `padding_mode` is "zeros", "border" or "reflection"."""
    require_kind("f", x)
    require_kind("f", grid)
    require_choice("mode", mode, MODES)
    require_choice("padding_mode", padding_mode, PADDINGS)
    require(x.rank == grid.rank > 2, f"the grid is {grid.type}, which does not fit {x.type}")
    batch, channels, *sizes = x.shape
    same(grid.shape[0], batch, "the batch sizes")
    same(grid.shape[-1], len(sizes), "the numbers of coordinates and of axes")
    image = widened(x)
    points = cast(grid, image.dtype)

    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def along(axis: int, size: Dim) -> list[Tap]:
            unit = points[n, *position, len(sizes) - 1 - axis] + 1
            at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
            return taps(at, size, mode, padding_mode, align_corners)

        return sampled(image, (n, c), [along(*pair) for pair in enumerate(sizes)])

    return cast(compute((batch, channels, *grid.shape[1:-1]), element), x.dtype)


@reads("GridSample")
def _read_grid_sample(use: Use, x: Value, grid: Value, *, mode: str, **attrs: Any) -> Results:
    if not x.dtype.is_float:
        raise UnsupportedError(f"it interpolates {x.dtype}")
    return use.emit(x, grid, mode=mode.removeprefix("bi") if use.opset < 20 else mode, **attrs)


@primitive("AffineGrid")
def affine_grid(theta: Tensor, *, size: tuple[Dim, ...], align_corners: bool = False) -> Tensor:
    """The grid with which GridSample applies the matrices `theta`, for a result of shape `size`."""
    require_kind("f", theta)
    require(len(size) in (4, 5), f"size needs 4 or 5 values, not {list(size)}")
    batch, _, *extents = size
    rank, matrices = len(extents), widened(theta)
    require_shape(theta, (batch, rank, rank + 1), "theta")

    def unit(index: Dim, extent: Dim) -> Expr:
        twice = as_expr(2 * index + (not align_corners), matrices.dtype)
        return twice / (maximum(extent - 1, 1) if align_corners else extent) - 1

    def element(n: Dim, *rest: Dim) -> Expr:
        *position, row = rest
        point = list(map(unit, position, extents))[::-1]
        return sum((matrices[n, row, k] * u for k, u in enumerate(point)), matrices[n, row, rank])

    return cast(compute((batch, *extents, rank), element), theta.dtype)


@primitive("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
    offset_group: int = 1,
) -> Tensor:
    """Conv, with each tap of each window moved by `offsets` and scaled by `mask`."""
    require_kind("f", x, w, offsets, bias, mask)
    window = convolution_window(x, w, strides, dilations, pads, group)
    batch, channels, *_ = x.shape
    filters, depth, *kernel = w.shape
    require(offset_group > 0, f"offset_group must be 1 or more, not {offset_group}")
    same(channels % offset_group, 0, "the channels left over by offset_group and zero")
    extents, rank, count = [slide.positions() for slide in window], len(window), product(kernel)

    def by_tap(name: str, given: Tensor, values: int) -> Tensor:
        require_shape(given, (batch, offset_group * count * values, *extents), name)
        return reshape(widened(given), (batch, offset_group, count, values, *extents))

    moves, scales = by_tap("the offsets", offsets, rank), mask and by_tap("the mask", mask, 1)
    image, sharing = widened(x), channels // offset_group

    def patch(n: Dim, *rest: Dim) -> Expr:
        *position, k, g, c = rest
        places = zip(window, position, unflatten(k, kernel), strict=True)
        axes = [
            taps(moves[n, g, k, axis, *position] + slide.at(at, tap), slide.size)
            for axis, (slide, at, tap) in enumerate(places)
        ]
        value = sampled(image, (n, g * sharing + c), axes)
        return value * scales[n, g, k, 0, *position] if scales else value

    samples = compute((batch, *extents, count, offset_group, sharing), patch)
    patches = reshape(samples, (batch, *extents, count, group, depth))
    weights = reshape(widened(w), (group, filters // group, depth, *kernel))

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        def term(c: Dim, *tap: Dim) -> Expr:
            return patches[n, *position, flatten(tap, kernel), g, c] * weights[g, m, c, *tap]

        return reduce("add", [depth, *kernel], term)

    return cast(biased(convolved(x, filters, group, window, element), bias), x.dtype)


@reads("DeformConv")
def _read_deform_conv(
    use: Use, x: Value, w: Value, *others: Value | None, offset_group: int, **attrs: Any
) -> Results:
    return use.emit(x, w, *others, offset_group=offset_group, **read_convolution(x, w, **attrs))


@primitive("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    most_samples: tuple[Dim, ...] = (),
    sampling_ratio: int = 0,
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """Pool a grid of bins over each box, from `sampling_ratio` samples along each side of a bin.
    If that is 0 there is one for each pixel, and earlier nodes have found `most_samples`: the
    most down and across any bin."""
    require_kind("f", x, rois)
    require_kind("i", batch_indices)
    require_choice("mode", mode, ("avg", "max"))
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    _require_boxes(x, rois, batch_indices)
    bins, shift = (output_height, output_width), shifts[coordinate_transformation_mode]
    require(min(bins) > 0, f"the output's height and width must be 1 or more, not {list(bins)}")
    require(sampling_ratio <= _MOST_SAMPLES, f"sampling_ratio is over {_MOST_SAMPLES}")
    limits = (sampling_ratio,) * 2 if sampling_ratio > 0 else most_samples
    require(len(limits) == 2, "it needs a sampling_ratio, or two values of most_samples")
    image, boxes = widened(x), widened(rois)
    combiner: Combiner = "add" if mode == "avg" else "max"

    def side(r: Dim, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where a box starts, the length of a bin, and the number of samples in that."""
        start, end = (boxes[r, k - axis] * spatial_scale - shift for k in (1, 3))
        length = (end - start if shift else apply("max", end - start, 1)) / bins[axis]
        if sampling_ratio > 0:
            return start, length, as_expr(sampling_ratio, image.dtype)
        count = apply("ceil", length)
        return start, length, checked(count, ~(count > limits[axis]), "a box is too large")

    def pooled(r: Dim, c: Dim, *position: Dim) -> Expr:
        n = batch_indices[r].cast(DType.INT64)
        n = checked(n, (n >= 0) & (n < x.shape[0]), "a box's batch index is out of range")

        def term(*sample: Dim) -> Expr:
            axes, is_wanted, is_inside = [], *[as_expr(True, DType.BOOL)] * 2
            for axis, size in enumerate(x.shape[2:]):
                start, length, count = side(r, axis)
                number = as_expr(sample[axis], image.dtype)
                at = start + length * position[axis] + (number + 0.5) * length / count
                is_wanted &= number < count
                is_inside &= (at >= -1) & (at <= size)
                inside = apply("min", apply("max", at, 0), size - 1)
                axes.append(taps(inside, size, padding="border"))
            corners = weighted(lambda *index: image[n, c, *index], axes)
            value = functools.reduce(functools.partial(apply, combiner), corners)
            return select(
                is_wanted, select(is_inside, value, 0), identity_of(combiner, image.dtype)
            )

        down, across = (side(r, axis)[2] for axis in (0, 1))
        total = reduce(combiner, limits, term)
        return select(
            (down > 0) & (across > 0), total / (down * across) if mode == "avg" else total, 0
        )

    return cast(compute((rois.shape[0], x.shape[1], *bins), pooled), x.dtype)


def _require_boxes(x: Tensor | Value, rois: Tensor | Value, indices: Tensor | Value) -> None:
    ranks = x.rank, rois.rank, indices.rank
    require(ranks == (4, 2, 1), f"its operands need 4, 2 and 1 axes, not {list(ranks)}")
    same(rois.shape[1], 4, "the coordinates of a box and 4")
    same(rois.shape[0], indices.shape[0], "the numbers of boxes and of batch indices")


@reads("RoiAlign")
def _read_roi_align(use: Use, x: Value, rois: Value, indices: Value, **attrs: Any) -> Results:
    attrs.setdefault("coordinate_transformation_mode", "output_half_pixel")  # before opset 16
    if attrs["sampling_ratio"] > 0:
        return use.emit(x, rois, indices, **attrs)
    _require_boxes(x, rois, indices)
    b, boxes = use.builder, widened_float(use.builder, rois)

    def most_samples(axis: int, bins: int) -> Value:
        start, end = (cut(b, boxes, 1, k - axis, k - axis + 1) for k in (1, 3))
        # With a margin, since the op rounds in another order.
        scale = b.scalar(1.001 * attrs["spatial_scale"] / max(bins, 1), boxes.dtype)
        lengths = b.add("Mul", b.add("Sub", end, start), scale)
        least, most = (b.scalar(limit, boxes.dtype) for limit in (1, _MOST_SAMPLES))
        lengths = b.add("Where", b.add("IsNaN", lengths), least, lengths)
        longest = b.add("Clip", b.add("ReduceMax", lengths, axes=(0, 1)), least, most)
        return b.add("Cast", b.add("Ceil", longest), to=DType.INT64)

    counts = most_samples(0, attrs["output_height"]), most_samples(1, attrs["output_width"])
    limits = use.bind(reshaped(b, b.add("Concat", *counts, axis=1), (2,)))
    return use.emit(x, rois, indices, most_samples=limits, **attrs)


@writes("RoiAlign")
def _write_roi_align(node: Node) -> Attrs:
    return {name: value for name, value in node.attrs.items() if name != "most_samples"}
