"""Pools and depthwise convolutions: direct convolution, with register blocking.

    parallel for the outer axes, in the input's order in memory:
      for each tile of up to 7 results along the next axis:     # those at the edges are peeled
        for each vector along the contiguous axis:
          sums[tile] = identity
          for the window's outer axes:                          # skips a row that is all padding
            for its last axis, and each result of the tile:     # unrolled, if that axis is short
              sums[result] = combine(sums[result], input * weight)
          store epilogue(sums)

The results of a tile share their loads. Peeling the edges leaves the other tiles free of bounds
tests. A large pool is separable: it takes a kernel for each axis of its window. An accumulation
that no other schedule takes comes here too.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation, Factor, as_accumulation, weights_under
from byoc.lowering.cpu.accumulations import Epilogue, range_of, rearranged
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import is_worth_threads, memory_order, scalar_nest, vector_loop
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.totals import Totals
from core_ir.compute import compute, reduce
from core_ir.dim import (
    Dim,
    Symbol,
    ceil_div,
    maximum,
    minimum,
    product,
    proves_at_most,
    stride,
    substitute,
    symbols,
)
from core_ir.expr import Expr, as_expr, identity_of, select
from core_ir.shapes import extents, size_of

_TILE = 7
_OPEN_TILE = 4
"""What whole tiles leave of an open size is done one result at a time."""
_MAX_UNROLLED_TAPS = 11


def lower_window(kernels: KernelList[Machine], group: FusionGroup, source: Accumulation) -> None:
    """Add the kernel of an accumulation and its epilogue, as a direct sliding window."""
    while not kernels.machine.saves_memory and (passes := _separated(source)):
        first, source = passes
        lower_window(kernels, FusionGroup([first.tensor], first), first)
    schedule = _WindowSchedule(kernels, group, source)
    with kernels.kernel(schedule.epilogue.output, writes_once=True) as e:
        schedule.emit(e)
    kernels.storage.record(group.root, schedule.epilogue.output)


def _separated(source: Accumulation) -> tuple[Accumulation, Accumulation] | None:
    """Split a pool into one along its window's first axis and the rest, if that halves the work."""
    if len(source.factors) > 1 or len(source.inner_axes) < 2:
        return None
    (factor,), (tap, *rest), combiner = source.factors, source.inner_axes, source.reduce.combiner
    identity = identity_of(combiner, source.reduce.dtype)
    along = [n for n, i in enumerate(factor.index) if tap in symbols(i)]
    sliding = [axis for axis in source.axes for n in along if axis in symbols(factor.index[n])]
    if len(along) != 1 or len(sliding) != 1 or not _is_neutrally_padded(factor, source):
        return None
    (n,), (axis,) = along, sliding
    steps = [stride(i, a) for i in factor.index for a in source.axes if a != axis]
    spread = product(step for step in steps if isinstance(step, int) and step > 1)
    if not proves_at_most(2 * (size_of([tap]) * spread + size_of(rest)), size_of([tap, *rest])):
        return None

    def element(*index: Dim) -> Expr:
        def term(t: Dim) -> Expr:
            at = (
                *index[:n],
                substitute(factor.index[n], {axis: index[n], tap: t}),
                *index[n + 1 :],
            )
            return factor.widened(factor.tensor.read(at, factor.outside), source.reduce.dtype)

        return reduce(combiner, extents([tap]), term)

    shape = factor.tensor.shape
    if (
        first := as_accumulation(compute((*shape[:n], *extents([axis]), *shape[n + 1 :]), element))
    ) is None:
        return None
    partial = Factor(first.tensor, (*factor.index[:n], axis.dim, *factor.index[n + 1 :]), identity)
    over_rest = replace(source.reduce, axes=tuple(rest))
    return first, replace(source, reduce=over_rest, factors=(partial,))


def _is_neutrally_padded(factor: Factor, source: Accumulation) -> bool:
    """Whether a factor's padding changes no total."""
    return factor.outside == identity_of(source.reduce.combiner, source.reduce.dtype) + factor.zero


@dataclass(frozen=True)
class _Tile:
    points: list[dict[Symbol, Dim]]
    is_interior: bool = False
    """Whether its windows are known to miss the padding of the tiled axis."""


class _WindowSchedule:
    """Chooses the vector axis, the tiled axis and the unrolled taps of a window, and emits it."""

    def __init__(
        self, kernels: KernelList[Machine], group: FusionGroup, source: Accumulation
    ) -> None:
        self.source = source
        stored = [factor for factor in source.factors if kernels.storage.holds(factor.tensor)]
        image = max(stored, key=lambda factor: sum(map(factor.uses, source.axes)), default=None)
        offset = kernels.storage.locate(image.tensor, image.index)[1] if image else 0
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
        self.epilogue = Epilogue(kernels, group, source.tensor, self.lane)

    def emit(self, e: Emitter) -> None:
        work = self.source.tensor.type.size * size_of(self.source.inner_axes) // 4
        for index in scalar_nest(e, extents(self.outer), is_parallel=is_worth_threads(work)):
            row = dict(zip(self.outer, index, strict=True))
            for tile in self._tiles(e):
                lanes = [self.lane] if self.lane else []
                for position in vector_loop(e, size_of(lanes), self.width):
                    at_lane = dict.fromkeys(lanes, position)
                    points = [row | point | at_lane for point in tile.points]
                    self._emit_tile(e, replace(tile, points=points))

    def _tiles(self, e: Emitter) -> Iterator[_Tile]:
        """Loop over tiles, and yield one: the first, the middle ones, the last."""
        if self.tiled is None:
            yield _Tile([{}])
            return
        if not isinstance(extent := size_of([self.tiled]), int):
            yield from self._open_tiles(e, self.tiled, extent)
            return
        middle, last = divmod(extent - 1, self.tile)
        spans = [(0, min(middle, 1), self.tile), (self.tile, max(middle - 1, 0), self.tile)]
        for start, count, size in (*spans, (middle * self.tile, 1, last + 1)):
            if count != 0:
                with e.loop(count) as number:
                    yield _Tile([{self.tiled: start + number * size + i} for i in range(size)])

    def _open_tiles(self, e: Emitter, axis: Symbol, extent: Dim) -> Iterator[_Tile]:
        """Loop over the whole tiles that miss the padding, and then the results around them."""
        start: Dim = 0
        stop = extent
        for factor in self.factors:
            for n, step in self._slides(factor).items():
                size = factor.tensor.shape[n]
                low, end = range_of(substitute(factor.index[n], {axis: 0}), size)
                start = maximum(start, ceil_div(-low, step))
                stop = minimum(stop, (size - end) // step + 1)
        count = maximum(stop - start, 0) // _OPEN_TILE
        with e.loop(count) as number:
            first = start + number * _OPEN_TILE
            yield _Tile([{axis: first + i} for i in range(_OPEN_TILE)], is_interior=True)
        with e.loop(extent - count * _OPEN_TILE) as number:
            skipped = select(as_expr(number) < start, 0, count * _OPEN_TILE)
            yield _Tile([{axis: e.index(skipped + number, extent)}])

    def _slides(self, factor: Factor) -> dict[int, int]:
        """The padded axes of a factor that the tiled axis moves along, each with its step."""
        if factor.outside is None or self.tiled is None:
            return {}
        steps = enumerate(stride(i, self.tiled) for i in factor.index)
        return {n: step for n, step in steps if isinstance(step, int) and step > 0}

    def _emit_tile(self, e: Emitter, tile: _Tile) -> None:
        """Emit the sums of one tile over the whole window, and then their epilogue."""
        combined, points = self.source.reduce, tile.points
        terms = size_of(self.source.inner_axes)
        totals = Totals(
            e, combined.combiner, combined.dtype, terms, lanes=e.width, count=len(points)
        )
        taps = [range(extent) for extent in extents(self.unrolled) if isinstance(extent, int)]
        for index in totals.nest(extents(self.looped), size_of(self.unrolled)):
            at = dict(zip(self.looped, index, strict=True))
            with ExitStack() as branches:
                factors = [
                    self._skipping_padding(e, branches, factor, points[0] | at)
                    for factor in self.factors
                ]
                for tap in itertools.product(*taps):
                    at_tap = at | dict(zip(self.unrolled, tap, strict=True))
                    for number, point in enumerate(points):
                        values = (self._read(e, tile, f, point | at_tap) for f in factors)
                        totals.add(number, *values)
        for point, total in zip(points, totals.finish(), strict=True):
            self.epilogue.finish(e, point, total)

    def _read(self, e: Emitter, tile: _Tile, factor: Factor, at: dict[Symbol, Dim]) -> Expr:
        safe = self._slides(factor) if tile.is_interior else ()
        element = e.read(factor.tensor, factor.at(at), factor.outside, safe)
        return factor.widened(element, self.source.reduce.dtype)

    def _skipping_padding(
        self, e: Emitter, branches: ExitStack, factor: Factor, at: dict[Symbol, Dim]
    ) -> Factor:
        """Branch round the rows of the window that are all padding, and would change no sum.

        Returns the factor, with indices that are then known to be in range.
        """
        if not _is_neutrally_padded(factor, self.source):
            return factor
        index = list(factor.index)
        for axis, extent in enumerate(factor.tensor.shape):
            one_axis = replace(factor, index=(index[axis],))
            if not any(a and one_axis.uses(a) for a in (self.lane, self.tiled, *self.unrolled)):
                value = substitute(index[axis], at)
                if (inside := e.within([(value, extent)])) is not None:
                    branches.enter_context(e.when(inside))
                    index[axis] = e.index(as_expr(value), extent)
        return replace(factor, index=tuple(index))

    def _with_lanes_last(self, kernels: KernelList[Machine], factor: Factor) -> Factor:
        """Lay weights out so that vectors of them are contiguous: in each run, if they must be."""
        if not (self.lane and factor.uses(self.lane) and kernels.storage.holds(factor.tensor)):
            return factor
        is_filter = factor.outside is None and self.tiled and not factor.uses(self.tiled)
        step = stride(kernels.storage.locate(factor.tensor, factor.index)[1], self.lane)
        if not (weights_under(factor.tensor) or (is_filter and self.width > 1 and step != 1)):
            return factor
        axes = [a for a in (*self.source.axes, *self.source.inner_axes) if factor.uses(a)]
        axes.sort(key=lambda axis: axis == self.lane)
        if not proves_at_most(size_of(axes), factor.tensor.type.size):
            return factor

        weights = rearranged(factor, axes)
        materialise(kernels, weights)
        return Factor(weights, tuple(axis.dim for axis in axes), zero=factor.zero)
