"""Bringing the factors of an accumulation into the layout that its inner loop wants."""

from collections.abc import Sequence
from dataclasses import dataclass

from byoc.lowering.analysis.tensor_graph import Factor, extents
from byoc.lowering.cpu.machine import CpuKernelList
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.storage import BufferLayout
from core_ir.compute import Tensor, compute, pointwise
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    ceil_div,
    maximum,
    product,
    proves_at_most,
    proves_within,
    stride,
    substitute,
    symbols,
)
from core_ir.expr import Expr
from core_ir.shapes import unflatten

_MANY_CHANNELS = 8
"""Fewer, like an image's three, are read faster where they lie than they are moved."""


@dataclass(frozen=True)
class OperandAccess:
    """Memory, and the offset in it as a function of the accumulation's axes."""

    stored: BufferLayout
    offset: Dim


def padded_operand(
    plan: CpuKernelList, factor: Factor, inner_axes: Sequence[Symbol]
) -> OperandAccess:
    """A factor that can be read with no bounds test, at fixed strides along `inner_axes`.

    If it cannot be read so where it lies, it is copied with its padding, and channels last.
    """
    tensor, outside, spans = factor.tensor, factor.outside, reach(factor)
    stored, offset = plan.storage.locate(tensor, factor.index)
    steps = [stride(offset, axis) for axis in inner_axes]
    depths = [
        axis
        for axis, (i, dim) in enumerate(zip(factor.index, tensor.shape, strict=True))
        if bounds(dim)[1] >= _MANY_CHANNELS and any(_spans(i, inner) for inner in inner_axes)
    ]
    is_scattered = bool(depths) and 1 not in steps
    if spans == [(0, dim) for dim in tensor.shape] and None not in steps and not is_scattered:
        return OperandAccess(stored, offset)

    copy = compute(
        [stop - start for start, stop in spans],
        lambda *index: tensor.read([i + r[0] for i, r in zip(index, spans, strict=True)], outside),
    )
    materialise(plan, copy, tuple(sorted(range(copy.rank), key=lambda axis: axis in depths)))
    shifted = tuple(i - start for i, (start, _) in zip(factor.index, spans, strict=True))
    return OperandAccess(*plan.storage.locate(copy, shifted))


def reach(factor: Factor) -> list[tuple[Dim, Dim]]:
    """For each axis of a factor's tensor, the range that is read, with its padding."""
    return [
        (0, dim) if factor.outside is None or proves_within(i, dim) else _range_of(i, dim)
        for i, dim in zip(factor.index, factor.tensor.shape, strict=True)
    ]


def channels_last(plan: CpuKernelList, factor: Factor, channel: Symbol) -> Factor:
    """The same factor, copied if need be so that it is contiguous along `channel`."""
    if stride(plan.storage.locate(factor.tensor, factor.index)[1], channel) == 1:
        return factor
    copy = pointwise(lambda element: element, factor.tensor)
    order = sorted(range(copy.rank), key=lambda axis: channel in symbols(factor.index[axis]))
    materialise(plan, copy, tuple(order))
    return Factor(copy, factor.index, factor.outside)


def rearranged(factor: Factor, axes: Sequence[Symbol]) -> Tensor:
    """A factor as a tensor with these axes, which are all that it uses."""

    def element(*index: Dim) -> Expr:
        return factor.tensor.read(factor.at(dict(zip(axes, index, strict=True))), factor.outside)

    return compute(extents(axes), element)


def packed(
    plan: CpuKernelList,
    factor: Factor,
    batch_axes: Sequence[Symbol],
    depth_axes: Sequence[Symbol],
    column: Symbol,
    width: int,
) -> BufferLayout:
    """A factor as panels of `width` columns, indexed by batch, panel, depth and column."""
    depths, (columns,) = extents(depth_axes), extents([column])

    def element(*index: Dim) -> Expr:
        *batch, panel, k, lane = index
        at = {
            **dict(zip(batch_axes, batch, strict=True)),
            **dict(zip(depth_axes, unflatten(k, depths), strict=True)),
            column: panel * width + lane,
        }
        outside = None if columns % width == 0 else 0
        return factor.tensor.read(factor.at(at), outside)

    shape = (*extents(batch_axes), ceil_div(columns, width), product(depths), width)
    panels = compute(shape, element)
    materialise(plan, panels)
    return plan.storage.locate(panels, panels.index)[0]


def _spans(index: Dim, inner: Symbol) -> bool:
    """Whether `index` steps through channels with `inner`, as opposed to sliding a window."""
    others = (stride(index, s) for s in symbols(index) if s != inner and s.extent is not None)
    return stride(index, inner) == 1 and all(step == inner.extent for step in others)


def _range_of(index: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """A range that holds every value of an index."""
    axes = [s for s in symbols(index) if s.extent is not None]
    start = stop = substitute(index, dict.fromkeys(axes, 0))
    for axis in axes:
        step = stride(index, axis)
        if step is None:
            low, high = bounds(index)
            return min(low, 0), maximum(high + 1, extent)
        if proves_at_most(0, step):
            stop += step * (product(extents([axis])) - 1)
        else:
            start += step * (product(extents([axis])) - 1)
    return start, stop + 1
