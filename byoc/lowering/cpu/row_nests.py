"""The loops of a kernel of `rows`: over the axes that are kept, and along those that are reduced.

Vectors run along whichever axis is contiguous in memory. A reduction is one long chain of dependent
steps, so several are interleaved (unroll and jam) to hide its latency.

| the contiguous axis is | a vector holds | interleaved are |
| --- | --- | --- |
| kept | an element of each of some rows | neighbouring vectors, which read whole cache lines |
| reduced | a piece of a row | 2 or 4 rows or, if they are few or long, pieces of one |
| reduced, and a few elements long | several whole pieces, each of its own row | as if kept |
"""

import math
from collections.abc import Iterator, Sequence

from byoc.lowering.cpu.machine import Machine
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import (
    IterationSpace,
    contiguous_run,
    is_worth_threads,
    jammed_nest,
    peeled_vector_loop,
    scalar_nest,
    unrolled_vector_loop,
    vector_nest,
)
from byoc.lowering.emit.totals import Totals
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    ceil_div,
    minimum,
    product,
    proves_at_most,
    stride,
    substitute,
)
from core_ir.shapes import extents, point_at, size_of
from core_ir.types import Shape

_MANY = 16
"""With fewer rows than this, threads gain more from them than one core does."""
_SHORT_ROW = 128
"""A shorter row takes less time than the divisions by open sizes that would find it."""
_LONG_ROW = 2048
"""Several longer rows would not stay in the first-level cache from one pass to the next."""
_FEWEST_STRIPS = 4
"""Vectors are interleaved only while that leaves threads this many strips of columns."""


class RowNest:
    """Chooses the loops over a space's `axes`, which are in order of memory, and emits them.

    `offsets` are all that the kernel reads and writes at.
    """

    def __init__(
        self,
        machine: Machine,
        space: IterationSpace,
        axes: Sequence[Symbol],
        reduced: Sequence[Symbol],
        offsets: Sequence[Dim],
        width: int,
    ) -> None:
        self._space, self._offsets, self.width = space, offsets, width
        self._is_parallel = is_worth_threads(size_of(axes))
        self.interleave = 4 if machine.registers >= 32 else 2
        self.kept = [axis for axis in axes if axis not in reduced]
        self._reduced = [axis for axis in axes if axis in reduced]
        self.group_size = self._group_size(axes)
        """How many neighbouring lanes belong to one row."""
        if self.group_size > 1:
            self.kept.append(self._reduced.pop())
        self.reduces_lanes = bool(axes) and axes[-1] in self._reduced
        self._can_interleave = self.reduces_lanes and width > 1
        self._can_interleave &= all(stride(o, a) in (0, 1) for o in offsets for a in axes[-1:])
        self.margin = 0 if reduced else self._margin()

    def rows(self, e: Emitter) -> Iterator[list[Position]]:
        """Loop over the rows, and yield those that are interleaved. The last may be the same."""
        shape, length = extents(self.kept), size_of(self._reduced)
        are_many = self._is_parallel and bounds(product(shape))[1] >= _MANY
        if not self.reduces_lanes:
            indices = self._vectors_of_rows(e)
        elif self._can_interleave and are_many and not proves_at_most(_LONG_ROW, length):
            yield from self._interleaved_rows(e)
            return
        else:
            indices = ([i] for i in scalar_nest(e, shape, is_parallel=self._is_parallel))
        for each in indices:
            yield [dict(zip(self.kept, index, strict=True)) for index in each]

    def pieces(self, rows: int) -> int:
        """How many totals each of so many interleaved rows is reduced in."""
        run = self._reduced[len(self._reduced) - self._run(self._reduced) :]
        is_long = bounds(size_of(run))[1] >= _MANY * self.interleave * self.width
        return self.interleave if self._can_interleave and is_long and rows == 1 else 1

    @property
    def steps(self) -> Dim:
        """How many vectors a pass along a row takes."""
        return ceil_div(size_of(self._reduced), self.width if self.reduces_lanes else 1)

    def points(
        self, e: Emitter, totals: Totals | None = None, pieces: int = 1
    ) -> Iterator[list[Position]]:
        """Loop along a row, by the blocks of `totals`, and yield up to `pieces` points at once."""
        split = len(self._reduced) - (self._run(self._reduced) if self.reduces_lanes else 0)
        outer, inner = self._reduced[:split], self._reduced[split:]
        length, width = size_of(inner), self.width
        each = ceil_div(length, width * pieces)
        for index in (
            totals.nest(extents(outer), each) if totals else scalar_nest(e, extents(outer))
        ):
            point = dict(zip(outer, index, strict=True))
            if not inner:
                yield [point]
                continue
            loop = totals.loop if totals else e.loop
            for positions in unrolled_vector_loop(e, length, width, pieces, loop):
                yield [point | point_at(inner, position) for position in positions]

    def _vectors_of_rows(self, e: Emitter) -> Iterator[list[Shape]]:
        """Loop over the rows with one in each lane, and yield the vectors that are interleaved."""
        shape, width, is_parallel = extents(self.kept), self.width, self._is_parallel
        if self.margin:
            for index in scalar_nest(e, shape[:-1], is_parallel=is_parallel):
                for position in peeled_vector_loop(e, shape[-1], self.margin, width):
                    yield [(*index, position)]
            return
        run = max(self._run(self.kept), 2 if self.group_size > 1 else 0)
        in_run = bounds(product(shape[-run:]))[1] // width
        in_all = in_run * math.prod(extent for extent in shape[:-run] if isinstance(extent, int))
        count = min(in_run, in_all // _FEWEST_STRIPS, self.interleave)
        if count > 1 and width > 1 and bounds(size_of(self._reduced))[1] >= _MANY:
            yield from jammed_nest(e, shape, run, width, count, is_parallel=is_parallel)
        else:
            for index in vector_nest(e, shape, run, width, is_parallel=is_parallel):
                yield [index]

    def _interleaved_rows(self, e: Emitter) -> Iterator[list[Position]]:
        """Loop over a few rows at a time. Short ones share the axes that would take divisions."""
        split = len(self.kept) - self._run(self.kept)
        is_open = not isinstance(size_of(self.kept[split:]), int)
        split = split if is_open and proves_at_most(size_of(self._reduced), _SHORT_ROW) else 0
        outer, inner, count = self.kept[:split], self.kept[split:], self.interleave
        grid = (*extents(outer), ceil_div(size_of(inner), count))
        for *shared, step in scalar_nest(e, grid, is_parallel=True):
            numbers = [minimum(step * count + n, size_of(inner) - 1) for n in range(count)]
            yield [dict(zip(outer, shared, strict=True)) | point_at(inner, n) for n in numbers]

    def _run(self, axes: list[Symbol]) -> int:
        """How many of the last axes a vector may run along as if they were one."""
        return contiguous_run(axes, [*self._offsets, *self._space.index_values])

    def _group_size(self, axes: Sequence[Symbol]) -> int:
        """The extent of the innermost axis, if it is reduced and several such fill a vector."""
        match axes:
            case [*_, outer, Symbol(extent=int(size)) as inner] if 0 < size < self.width:
                is_grouped = (
                    outer in self.kept and inner in self._reduced and self.width % size == 0
                )
                if is_grouped and contiguous_run([outer, inner], [self._space.input_offset]) == 2:
                    return size
        return 1

    def _margin(self) -> int:
        """How far from each end of the vector axis the input is read out of line, as by a mirror.

        The guess is half of what the axis is longer than the input's rows, or else all of that.
        """
        if not self.kept or self.width == 1:
            return 0
        axis, extent = self.kept[-1], size_of(self.kept[-1:])
        for layout, offset in self._space.accesses:
            if stride(offset, axis) is not None or not layout.order:
                continue
            added = extent - layout.type.shape[layout.order[-1]]
            for margin in (-(-added // 2), added) if isinstance(added, int) and added > 0 else ():
                between = Symbol("between", extent - 2 * margin)
                if stride(substitute(offset, {axis: margin + between.dim}), between) == 1:
                    return margin
        return 0
