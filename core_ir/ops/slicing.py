"""Ops that cut pieces out of a tensor, or add to its edges."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from core_ir.compute import Tensor, compute
from core_ir.dim import Dim, Symbolic, ceil_div, maximum, minimum, one_if_at_most, proves_at_most
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, Scalar
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import (
    by_axis,
    only,
    require,
    require_at_most,
    require_axes,
    require_choice,
    require_length,
    require_positive,
)
from core_ir.shapes import normal_axis, same
from core_ir.spelling import Contents, Results, Use, reads, writes
from core_ir.types import Shape, TensorType


@primitive("Slice")
def slice_of(
    x: Tensor,
    *,
    axes: tuple[int, ...],
    starts: tuple[Dim, ...],
    ends: tuple[Dim, ...],
    steps: tuple[int, ...],
) -> Tensor:
    """The indices `range(start, end, step)` of each axis. They are clamped already, and never
    count from the back: an end of -1 lies before the first element."""
    require_axes(axes, x.rank)
    require_length(len(axes), starts=starts, ends=ends, steps=steps)
    cuts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        require(step != 0, "a step is 0")
        low, high = (start, end) if step > 0 else (end + 1, start + 1)
        require_at_most(-low, 0, f"how far the slice of axis {axis} starts before it")
        require_at_most(high, x.shape[axis], f"the end of the slice of axis {axis}")
        cuts[axis] = (start, step, maximum(ceil_div(high - low, abs(step)), 0))
    return _cut(x, cuts)


def _cut(x: Tensor, cuts: Mapping[int, tuple[Dim, int, Dim]]) -> Tensor:
    """The part of `x` at a start, a step and a count along some axes."""
    every = [cuts.get(axis, (0, 1, dim)) for axis, dim in enumerate(x.shape)]
    return compute(
        (count for _, _, count in every),
        lambda *index: x.read([s + i * step for i, (s, step, _) in zip(index, every, strict=True)]),
    )


@reads("Slice")
def _read_slice(
    use: Use, x: Value, *, starts: Shape, ends: Shape, axes: Sequence[int] = (), steps: Shape = ()
) -> Results:
    axes, steps = axes or range(len(starts)), steps or (1,) * len(starts)
    require_length(len(starts), ends=ends, steps=steps)
    given = by_axis(axes, x.rank, list(zip(starts, ends, steps, strict=True)), "starts")
    cuts = [_clamped(*cut, size=x.shape[axis]) for axis, cut in given.items()]
    columns = {
        name: tuple(c[i] for c in cuts) for i, name in enumerate(["starts", "ends", "steps"])
    }
    return use.emit(x, axes=tuple(given), **columns)


def _clamped(start: Dim, end: Dim, step: Dim, size: Dim) -> tuple[Dim, Dim, int]:
    """ONNX's start and end of a slice, counted from the front and clamped to the axis."""
    if not isinstance(step, int):
        raise UnsupportedError(f"its step is {step}")

    def from_front(index: Dim, least: int, most: Dim) -> Dim:
        is_negative = one_if_at_most(index, -1)
        return minimum(maximum(index + is_negative * size, least), most)

    if step > 0 and isinstance(size, Symbolic) and (span := _span(start, end, size)) is not None:
        return (first := from_front(start, 0, size)), first + maximum(span, 0), step
    if step > 0:
        return from_front(start, 0, size), from_front(end, 0, size), step
    return from_front(start, 0, size - 1), from_front(end, -1, size - 1), step


def _span(start: Dim, end: Dim, size: Dim) -> Dim | None:
    """How far a slice reaches from its start, if the signs of its ends are known.

    The size appears once, so that the formula does not multiply with each slice of a slice.
    """
    if not isinstance(start, int):
        return None
    if isinstance(end, int) and end < 0:
        return (size - start if start >= 0 else minimum(size, -start)) + end
    if start >= 0 and proves_at_most(0, end):
        return minimum(end, size) - start
    return minimum(size, -start) if start < 0 and proves_at_most(size, end) else None


@writes("Slice")
def _write_slice(node: Node) -> Attrs:
    # To ONNX, -1 is the last element. Counted from the back, every end means what it does here.
    attrs, shape = node.attrs, node.operands[0].shape
    cuts = zip(attrs["axes"], attrs["ends"], attrs["steps"], strict=True)
    return {**attrs, "ends": tuple(e - shape[axis] if step < 0 else e for axis, e, step in cuts)}


@primitive("Split")
def split_into(x: Tensor, *, axis: int, split: tuple[Dim, ...]) -> list[Tensor]:
    """Consecutive pieces along an axis, with the extents in `split`."""
    require_axes([axis], x.rank)
    *starts, end = itertools.accumulate([0, *split])
    same(end, x.shape[axis], f"the sum of the pieces and the extent of axis {axis}")
    return [_cut(x, {axis: (start, 1, n)}) for start, n in zip(starts, split, strict=True)]


@reads("Split")
def _read_split(
    use: Use, x: Value, *, axis: int, split: Shape = (), num_outputs: int | None = None
) -> Results:
    axis, count = normal_axis(axis, x.rank), len(use.wanted)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count}")
    size = x.shape[axis]
    if not split and num_outputs is None:
        split = (size // count,) * count
    elif not split:
        ends = [minimum(ceil_div(size, count) * i, size) for i in range(count)]
        split = tuple(end - start for start, end in itertools.pairwise([*ends, size]))
    require_length(count, split=split)
    return use.emit(x, axis=axis, split=split)


def _reflected(index: Dim, size: Dim) -> Dim:
    period = size + maximum(size - 2, 0)  # spelled so that an index within `size` is seen to stay
    return minimum(index % period, period - index % period)


_BORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "edge": lambda index, size: minimum(maximum(index, 0), size - 1),
    "reflect": _reflected,
    "wrap": lambda index, size: index % size,
}
"""Which element stands at an index that may lie outside an axis of some size."""


@primitive("Pad")
def pad(x: Tensor, *, pads: tuple[Dim, ...], mode: str = "constant", value: Scalar = 0) -> Tensor:
    """`pads` holds the starts of all axes, then the ends; a negative one crops first. `mode` is
    "constant" (with `value`), "edge", "reflect" or "wrap"."""
    require_length(2 * x.rank, pads=pads)
    require_choice("mode", mode, ["constant", *_BORDERS])
    margins = list(zip(pads[: x.rank], x.shape, pads[x.rank :], strict=True))

    def position(index: Dim, margin: tuple[Dim, Dim, Dim]) -> Dim:
        before, size, after = margin
        if mode == "constant" or (proves_at_most(before, 0) and proves_at_most(after, 0)):
            return index - before
        cropped = maximum(-before, 0)
        kept = size - cropped - maximum(-after, 0)
        require_positive(kept, f"the extent of an axis with {mode} padding")
        return cropped + _BORDERS[mode](index - maximum(before, 0), kept)

    def element(*index: Dim) -> Expr:
        outside = x.dtype.numpy.type(value).item() if mode == "constant" else None
        return x.read(list(map(position, index, margins)), outside)

    return compute((before + size + after for before, size, after in margins), element)


@reads("Pad")
def _read_pad(
    use: Use,
    x: Value,
    *,
    pads: Shape,
    mode: str,
    value: Any = 0,
    constant_value: Sequence[Any] = (),
    axes: Sequence[int] | None = None,
) -> Results:
    axes = range(x.rank) if axes is None else axes
    require_length(2 * len(axes), pads=pads)
    sides = [by_axis(axes, x.rank, side, "pads") for side in (pads[: len(axes)], pads[len(axes) :])]
    value = only(constant_value, "constant_value") if constant_value else value
    if not isinstance(value, Scalar):
        raise UnsupportedError(f"it pads with {value}")
    return use.emit(
        x,
        pads=tuple(side.get(axis, 0) for side in sides for axis in range(x.rank)),
        mode=mode,
        value=x.dtype.numpy.type(value if mode == "constant" else 0).item(),
    )


@writes("Pad")
def _write_pad(node: Node) -> Attrs:
    value = Contents(TensorType(node.output.dtype, ()), (node.attrs["value"],))
    return {"pads": node.attrs["pads"], "mode": node.attrs["mode"], "constant_value": value}
