"""Choosing among boxes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from core_ir.compute import Procedure, Readable, Tensor, Writable, compute, reshape
from core_ir.dim import Dim
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.graph import Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import primitive
from core_ir.ops._common import cut, require, require_kind, require_shape, reshaped
from core_ir.ops.ranking import first_in_order, sort_key
from core_ir.ops.search import indices_of_non_zero
from core_ir.reference import FUNCTIONS
from core_ir.spelling import Results, Use, flag, reads
from core_ir.types import Array, DType


@primitive("SelectBoxes")
def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
) -> Tensor:
    """Not in ONNX: NonMaxSuppression with a result of fixed size. For each batch and class, the
    int64 indices of the boxes that are kept, best first, and then -1s. The limits are scalars."""
    require_kind("f", boxes, scores, iou_threshold, score_threshold)
    require(boxes.rank == scores.rank == 3, f"the boxes are {boxes.type}, the scores {scores.type}")
    require(most.dtype == DType.INT64, f"the most boxes for a class is {most.type}")
    batches, classes, count = scores.shape
    require_shape(boxes, (batches, count, 4), "the boxes")
    rows = reshape(scores, (batches * classes, count))
    keys = compute((*rows.shape, 1), lambda row, i, _: ~sort_key(rows[row, i]))
    floor = reshape(score_threshold, ())[()] if score_threshold else None
    eligible = None if floor is None else compute(rows.shape, lambda *at: rows[at] > floor)
    order = reshape(first_in_order(keys, count, eligible), scores.shape)
    limits = (reshape(most, ()), reshape(iou_threshold, ()))
    operands = (_corners(boxes, center_point_box), order, *limits)
    return Procedure(order.type, operands, _keep_in_numpy, partial(_keep_in_loops, scores.shape))


def _corners(boxes: Tensor, is_centred: bool) -> Tensor:
    """For each box, its least and greatest coordinate along each of two axes."""

    def element(batch: Dim, box: Dim, axis: Dim, side: Dim) -> Expr:
        a, b = boxes[batch, box, axis], boxes[batch, box, axis + 2]
        low, high = (
            (a - b / 2, a + b / 2) if is_centred else (apply("min", a, b), apply("max", a, b))
        )
        return select(as_expr(side).eq(0), low, high)

    return reshape(compute((*boxes.shape[:2], 2, 2), element), boxes.shape)


def _overlaps(call: Callable[..., Any], a: Sequence[Any], b: Sequence[Any], limit: Any) -> Any:
    """Whether two boxes' intersection over union exceeds `limit`.

    It works on expressions or on arrays, whichever `call` applies functions to.
    """
    height, width = (call("min", a[i + 1], b[i + 1]) - call("max", a[i], b[i]) for i in (0, 2))
    areas = [(box[1] - box[0]) * (box[3] - box[2]) for box in (a, b)]
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (areas[0] + areas[1] - shared) > limit)


def _keep_in_numpy(corners: Array, order: Array, most: Array, limit: Array) -> Array:
    """Greedy non-maximum suppression in NumPy, over boxes in order of their scores."""

    def call(name: str, *arrays: Array) -> Array:
        return FUNCTIONS[name](*arrays)

    kept = np.full(order.shape, -1, np.int64)
    for batch, kind in np.ndindex(order.shape[:2]):
        left, count = order[batch, kind][order[batch, kind] >= 0], 0
        while left.size and count < most:
            kept[batch, kind, count] = left[0]
            best, *_ = boxes = corners[batch, left]
            with np.errstate(all="ignore"):
                left, count = left[1:][~_overlaps(call, best, list(boxes[1:].T), limit)], count + 1
    return kept


def _keep_in_loops(
    shape: Sequence[Dim],
    loops: LoopBuilder,
    kept: Writable,
    corners: Readable,
    order: Readable,
    most: Readable,
    limit: Readable,
) -> None:
    """Greedy non-maximum suppression in the loop IR, over boxes in order of their scores."""
    batches, classes, boxes = shape

    def box(number: Expr) -> list[Expr]:
        row = loops.index(number, boxes)
        return [corners.load((batch, row, side)) for side in range(4)]

    with loops.loop(batches) as batch, loops.loop(classes) as kind:
        count = loops.variable(as_expr(0))
        with loops.loop(boxes) as turn:
            kept.store((batch, kind, turn), as_expr(-1))
            number = order.load((batch, kind, turn))
            with loops.when((number >= 0) & (count < most.load(()))):
                own, is_clear = box(number), loops.variable(as_expr(True, DType.BOOL))
                slot = loops.index(count, boxes)
                with loops.loop(slot) as earlier, loops.when(is_clear):
                    other = box(kept.load((batch, kind, earlier)))
                    loops.assign(is_clear, ~_overlaps(apply, other, own, limit.load(())))
                with loops.when(is_clear):
                    kept.store((batch, kind, slot), number)
                    loops.assign(count, count + 1)


@reads("NonMaxSuppression")
def _read_non_max_suppression(
    use: Use, boxes: Value, scores: Value, *given: Value | None, center_point_box: int
) -> Results:
    """SelectBoxes, NonZero and a gather."""
    b = use.builder
    limits = [reshaped(b, x, ()) if x and x.type.size != 0 else None for x in given]
    most, overlap, score = (*limits, None, None, None)[:3]
    none, zero = b.scalar(0, DType.INT64), b.scalar(0, boxes.dtype)
    form = {"center_point_box": flag("center_point_box", center_point_box)}
    kept = b.add("SelectBoxes", boxes, scores, most or none, overlap or zero, score, **form)
    places = indices_of_non_zero(use, b.add("GreaterOrEqual", kept, none))
    places = b.add("Transpose", places, perm=(1, 0))
    numbers = b.add("Unsqueeze", b.add("GatherND", kept, places), axes=(1,))
    return b.add("Concat", cut(b, places, 1, 0, 2), numbers, axis=1)
