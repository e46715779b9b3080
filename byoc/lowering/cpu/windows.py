"""Pools and depthwise convolutions: direct convolution, with register blocking.

    parallel for the outer axes, in the input's order in memory:
      for each tile of up to 7 results along the next axis:     # the first and last are peeled
        for each vector along the contiguous axis:
          sums[tile] = identity
          for the window's outer axes:                          # skips a row that is all padding
            for its last axis, and each result of the tile:     # unrolled, if that axis is short
              sums[result] = combine(sums[result], input * weight)
          store epilogue(sums)

The results of a tile share their loads. Peeling the edges leaves the other tiles free of bounds
tests. An accumulation that no other schedule takes comes here too.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation, Factor, weights_under
from byoc.lowering.cpu.accumulations import Epilogue, rearranged
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import is_worth_threads, memory_order, scalar_nest, vector_loop
from byoc.lowering.emit.region import KernelList
from core_ir.dim import Dim, Symbol, proves_at_most, substitute
from core_ir.expr import apply, as_expr, identity_of, multiply_add
from core_ir.loops.builder import splat
from core_ir.loops.ir import Variable
from core_ir.shapes import extents, size_of

_TILE = 7
_MAX_UNROLLED_TAPS = 11


def lower_window(kernels: KernelList[Machine], group: FusionGroup, source: Accumulation) -> None:
    """Add the kernel of an accumulation and its epilogue, as a direct sliding window."""
    schedule = _WindowSchedule(kernels, group, source)
    with kernels.kernel(schedule.epilogue.output, writes_once=True) as e:
        schedule.emit(e)
    kernels.storage.record(group.root, schedule.epilogue.output)


class _WindowSchedule:
    """Chooses the vector axis, the tiled axis and the unrolled taps of a window, and emits it."""

    def __init__(
        self, kernels: KernelList[Machine], group: FusionGroup, source: Accumulation
    ) -> None:
        self.source = source
        image = max(source.factors, key=lambda factor: sum(map(factor.uses, source.axes)))
        _, offset = kernels.storage.locate(image.tensor, image.index)
        self.outer = memory_order(source.axes, offset)
        self.lane = self.outer.pop() if self.outer else None
        self.tiled = self.outer.pop() if self.outer else None
        self.width = kernels.machine.lanes(source.tensor.dtype) if self.lane else 1
        self.tile = min(_TILE, kernels.machine.registers // 3)
        self.factors = [self._with_lanes_last(kernels, factor) for factor in source.factors]
        last = source.inner_axes[-1:]
        taps = size_of(last)
        self.unrolled = last if isinstance(taps, int) and taps <= _MAX_UNROLLED_TAPS else ()
        self.looped = [axis for axis in source.inner_axes if axis not in self.unrolled]
        self.epilogue = Epilogue(kernels, group, source, self.lane)

    def emit(self, e: Emitter) -> None:
        work = self.source.tensor.type.size * size_of(self.source.inner_axes) // 4
        for index in scalar_nest(e, extents(self.outer), is_parallel=is_worth_threads(work)):
            row = dict(zip(self.outer, index, strict=True))
            for tile in self._tiles(e):
                lanes = [self.lane] if self.lane else []
                for position in vector_loop(e, size_of(lanes), self.width):
                    at_lane = dict.fromkeys(lanes, position)
                    self._emit_tile(e, [row | point | at_lane for point in tile])

    def _tiles(self, e: Emitter) -> Iterator[list[dict[Symbol, Dim]]]:
        """Loop over tiles, and yield the points of one: the first, the middle ones, the last."""
        if self.tiled is None:
            yield [{}]
            return
        extent = size_of([self.tiled])
        spans: list[tuple[Dim, Dim, int]] = [(0, extent, 1)]
        if isinstance(extent, int):
            middle, last = divmod(extent - 1, self.tile)
            spans = [(0, min(middle, 1), self.tile), (self.tile, max(middle - 1, 0), self.tile)]
            spans.append((middle * self.tile, 1, last + 1))
        for start, count, size in spans:
            if count != 0:
                with e.loop(count) as number:
                    yield [{self.tiled: start + number * size + i} for i in range(size)]

    def _emit_tile(self, e: Emitter, points: list[dict[Symbol, Dim]]) -> None:
        """Emit the sums of one tile over the whole window, and then their epilogue."""
        reduce = self.source.reduce
        identity = as_expr(identity_of(reduce.combiner, reduce.dtype), reduce.dtype)
        sums = [e.variable(splat(identity, e.width)) for _ in points]
        with ExitStack() as loops:
            at = {a: loops.enter_context(e.loop(size_of([a]))) for a in self.looped}
            factors = [
                self._skipping_padding(e, loops, factor, points[0] | at) for factor in self.factors
            ]
            taps = [range(extent) for extent in extents(self.unrolled) if isinstance(extent, int)]
            for tap in itertools.product(*taps):
                at_tap = at | dict(zip(self.unrolled, tap, strict=True))
                for point, total in zip(points, sums, strict=True):
                    self._add(e, total, factors, point | at_tap)
        for point, total in zip(points, sums, strict=True):
            self.epilogue.finish(e, point, total)

    def _add(
        self, e: Emitter, total: Variable, factors: list[Factor], at: dict[Symbol, Dim]
    ) -> None:
        values = [f.widened(e.read(f.tensor, f.at(at), f.outside), total.dtype) for f in factors]
        if len(values) == 2:
            e.assign(total, multiply_add(values[0], values[1], total))
        else:
            e.assign(total, apply(self.source.reduce.combiner, total, *values))

    def _skipping_padding(
        self, e: Emitter, loops: ExitStack, factor: Factor, at: dict[Symbol, Dim]
    ) -> Factor:
        """Branch round the rows of the window that are all padding, and would change no sum.

        Returns the factor, with indices that are then known to be in range.
        """
        reduce = self.source.reduce
        if factor.outside != identity_of(reduce.combiner, reduce.dtype) + factor.zero:
            return factor
        index = list(factor.index)
        for axis, extent in enumerate(factor.tensor.shape):
            one_axis = replace(factor, index=(index[axis],))
            if not any(a and one_axis.uses(a) for a in (self.lane, self.tiled, *self.unrolled)):
                value = substitute(index[axis], at)
                if (inside := e.within([(value, extent)])) is not None:
                    loops.enter_context(e.when(inside))
                    index[axis] = e.index(as_expr(value), extent)
        return replace(factor, index=tuple(index))

    def _with_lanes_last(self, kernels: KernelList[Machine], factor: Factor) -> Factor:
        """Lay weights out so that vectors of them are contiguous."""
        if not (self.lane and factor.uses(self.lane) and weights_under(factor.tensor)):
            return factor
        axes = [a for a in (*self.source.axes, *self.source.inner_axes) if factor.uses(a)]
        axes.sort(key=lambda axis: axis == self.lane)
        if not proves_at_most(size_of(axes), factor.tensor.type.size):
            return factor

        weights = rearranged(factor, axes)
        materialise(kernels, weights)
        return Factor(weights, tuple(axis.dim for axis in axes), zero=factor.zero)
