"""What the schedules of accumulations share: the layout of their operands, and their epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Contraction, Factor
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import Computed, Tensor, compute, pointwise
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    maximum,
    proves_at_most,
    proves_within,
    stride,
    substitute,
    symbols,
)
from core_ir.expr import Expr, as_expr
from core_ir.shapes import extents, flatten, reshape_index, size_of

_MANY_CHANNELS = 8
"""Fewer, like an image's three, are read faster where they lie than they are moved."""


@dataclass(frozen=True)
class OperandAccess:
    """Memory, and the offset in it as a function of the accumulation's axes."""

    layout: BufferLayout
    offset: Dim


def padded_operand(
    kernels: KernelList[Machine], factor: Factor, inner_axes: Sequence[Symbol]
) -> OperandAccess:
    """Make a factor readable with no bounds test, at fixed strides along `inner_axes`.

    If it cannot be read so where it lies, it is copied with its padding, and channels last.
    """
    tensor, outside, spans = factor.tensor, factor.outside, read_ranges(factor)
    layout, offset = kernels.storage.locate(tensor, factor.index)
    steps = [stride(offset, axis) for axis in inner_axes]
    depths = [
        axis
        for axis, (i, dim) in enumerate(zip(factor.index, tensor.shape, strict=True))
        if bounds(dim)[1] >= _MANY_CHANNELS and any(_spans(i, inner) for inner in inner_axes)
    ]
    is_scattered = bool(depths) and 1 not in steps
    if spans == [(0, dim) for dim in tensor.shape] and None not in steps and not is_scattered:
        return OperandAccess(layout, offset)

    copy = compute(
        [stop - start for start, stop in spans],
        lambda *index: tensor.read([i + r[0] for i, r in zip(index, spans, strict=True)], outside),
    )
    materialise(kernels, copy, tuple(sorted(range(copy.rank), key=lambda axis: axis in depths)))
    shifted = tuple(i - start for i, (start, _) in zip(factor.index, spans, strict=True))
    return OperandAccess(*kernels.storage.locate(copy, shifted))


def dense_operand(kernels: KernelList[Machine], tensor: Tensor) -> BufferLayout:
    """Memory that holds a tensor in row-major order: where it lies, or else a copy."""
    copy = pointwise(lambda element: element, tensor)
    layout, offset = kernels.storage.locate(tensor, copy.index)
    if offset != flatten(copy.index, tensor.shape):
        materialise(kernels, copy, row_major(copy))
        layout, _ = kernels.storage.locate(copy, copy.index)
    return BufferLayout(layout.argument, tensor.type, row_major(tensor))


def read_ranges(factor: Factor) -> list[tuple[Dim, Dim]]:
    """For each axis of a factor's tensor, the range that is read, with its padding."""
    return [
        (0, dim) if factor.outside is None or proves_within(i, dim) else range_of(i, dim)
        for i, dim in zip(factor.index, factor.tensor.shape, strict=True)
    ]


def channels_last(kernels: KernelList[Machine], factor: Factor, channel: Symbol) -> Factor:
    """The same factor, copied if need be so that it is contiguous along `channel`."""
    if stride(kernels.storage.locate(factor.tensor, factor.index)[1], channel) == 1:
        return factor
    copy = pointwise(lambda element: element, factor.tensor)
    order = sorted(range(copy.rank), key=lambda axis: channel in symbols(factor.index[axis]))
    materialise(kernels, copy, tuple(order))
    return Factor(copy, factor.index, factor.outside)


def rearranged(factor: Factor, axes: Sequence[Symbol]) -> Tensor:
    """A factor as a tensor with these axes, which are all that it uses."""

    def element(*index: Dim) -> Expr:
        return factor.tensor.read(factor.at(dict(zip(axes, index, strict=True))), factor.outside)

    return compute(extents(axes), element)


def _spans(index: Dim, inner: Symbol) -> bool:
    """Whether `index` steps through channels with `inner`, as opposed to sliding a window."""
    others = (stride(index, s) for s in symbols(index) if s != inner and s.extent is not None)
    return stride(index, inner) == 1 and all(step == inner.extent for step in others)


def range_of(index: Dim, extent: Dim) -> tuple[Dim, Dim]:
    """A range that holds every value of an index."""
    axes = [s for s in symbols(index) if s.extent is not None]
    start = stop = substitute(index, dict.fromkeys(axes, 0))
    for axis in axes:
        step = stride(index, axis)
        if step is None:
            low, high = bounds(index)
            return min(low, 0), maximum(high + 1, extent)
        if proves_at_most(0, step):
            stop += step * (size_of([axis]) - 1)
        else:
            start += step * (size_of([axis]) - 1)
    return start, stop + 1


class Epilogue:
    """Applies a group's fused elementwise work to sums in registers, and stores the results.

    It lays them out with `lanes`, the axis that vectors run along, innermost. To save memory, a
    result of the region is written where it belongs instead.
    """

    def __init__(
        self,
        kernels: KernelList[Machine],
        group: FusionGroup,
        source: Computed | Contraction,
        lanes: Symbol | None,
        output: BufferLayout | None = None,
    ) -> None:
        self._source, self._root = source, group.root
        self._index = reshape_index(self._source.index, self._source.shape, self._root.shape)
        order = group.wanted_order or row_major(self._root)
        if not (kernels.machine.saves_memory and self._root in kernels.storage.results):
            order = tuple(sorted(order, key=lambda axis: lanes in symbols(self._index[axis])))
        self.output = output or kernels.storage.place(self._root, order)
        probe = Emitter(kernels.storage)
        self.finish(probe, {}, as_expr(0, self._source.dtype))
        self._distant = [
            (layout, offset)
            for layout, offset in (*probe.accesses, (self.output, self.output.offset(self._index)))
            if not proves_at_most(layout.type.nbytes, kernels.machine.cache_bytes // 4)
        ]

    def prefetch(self, e: Emitter, at: Position) -> None:
        """Ask for the memory that `finish` will touch, where it is too large to be in cache."""
        for layout, offset in self._distant:
            e.prefetch(layout, substitute(offset, at))

    def finish(self, e: Emitter, at: Position, total: Expr) -> None:
        """Compute and store the group's result at `at`, where the accumulation is `total`."""
        index = tuple(substitute(i, at) for i in self._index)
        with e.given({self._source: lambda: total}):
            e.store(self.output, index, e.element(self._root, index))
