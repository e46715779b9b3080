"""Pooling over boxes that are data."""

import functools
from typing import Any

from core_ir.compute import Combiner, Tensor, cast, checked, compute, reduce, widened
from core_ir.dim import Dim
from core_ir.expr import Expr, apply, as_expr, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._common import cut, require, require_choice, require_kind, reshaped, widened_float
from core_ir.ops.sampling import taps, weighted
from core_ir.shapes import same
from core_ir.spelling import Results, Use, reads, writes
from core_ir.types import DType

_MOST_SAMPLES = 1 << 16
"""Along one side of a bin. A box that needs more fails the run."""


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
