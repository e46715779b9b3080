"""Quantised layers on a microcontroller: small register tiles, and next to no scratch memory.

A convolution or a matrix product, with its weights packed in panels of four filters:

    for each tile of pixels:
      gather each pixel's patch                # partial im2col, unless the image is a matrix
      for each panel, and each tile of filters in it:
        sums[pixels][filters] = 0
        for each few bytes of the depth:       # unrolled
          sums += dot(patches[pixels], panel[filters])
        store epilogue(sums)

A depthwise convolution or a pool, with its weights packed as [tap][channel]:

    for each tile of pixels in a row:
      for each block of channels:
        gather the patch under the tile        # unless the layer has no padding
        for each channel, or vector of them:
          sums[pixels] = 0
          for each tap:                        # a row is unrolled, so pixels share their loads
            sums += patch[pixels + tap] * weights[tap]
          store epilogue(sums)

Results lie channels last. A last tile overlaps the one before it, so each loop has one body. A
kernel holds its nest once for each of the machine's instruction sets, which all read the same
weights and the same scratch memory. See Lai, Suda and Chandra, "CMSIS-NN" (2018).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation, Factor, weights_under
from byoc.lowering.cpu.accumulations import Epilogue, rearranged
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.patches import Patch, padded_edges, scratch
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import contiguous_run, memory_order, scalar_nest, tile_start
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout
from core_ir.compute import compute
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    ceil_div,
    evaluate,
    minimum,
    product,
    stride,
    substitute,
    symbols,
)
from core_ir.expr import Expr, apply, as_expr, identity_of
from core_ir.loops.builder import splat, vector
from core_ir.loops.instruction_sets import InstructionSet, Targets, dot
from core_ir.loops.ir import Address, Buffer, Load, Store, Variable
from core_ir.ops.quantisation import limits
from core_ir.shapes import extents, index_over, point_at, size_of, unflatten
from core_ir.types import DType

_SUM = DType.INT32
_PANEL = 4
_CHUNK = 16
"""The bytes of the widest `dot`. A panel holds a chunk of each filter in turn, filled up with 0."""
_UNROLLED_DOTS = 8
_CHANNEL_BLOCK = 16
_WINDOW_PIXELS = 5
_UNROLLED_TAPS = 4
_NO_AXIS = Symbol("no_axis", 1)


@dataclass(frozen=True)
class ByteLayer:
    """An accumulation over an image of bytes, with constant weights unless it is a pool."""

    source: Accumulation
    image: Factor
    weights: Factor | None = None

    @property
    def weighted_axes(self) -> list[Symbol]:
        return [axis for axis in self.source.axes if self.weights and self.weights.uses(axis)]

    @property
    def filter(self) -> Symbol:
        """The axis along which results differ only in their weights."""
        own = [axis for axis in self.weighted_axes if not self.image.uses(axis)]
        return own[-1] if own else _NO_AXIS

    @property
    def is_window(self) -> bool:
        """Whether no two channels of the result read the same elements of the image."""
        return self.weights is None or (self.filter is _NO_AXIS and bool(self.weighted_axes))

    @property
    def fits_tiles(self) -> bool:
        """Whether its factors have the values of int8s, as a `dot` needs."""
        least = limits(DType.INT8)[0]
        return self.is_window or all(
            limits(factor.tensor.dtype)[0] - factor.zero == least for factor in self.source.factors
        )


def as_byte_layer(source: Accumulation, *, of_any_range: bool = False) -> ByteLayer | None:
    """Recognise a quantised convolution, product or pool of fixed sizes, that fits the tiles."""
    shapes = [extents((*source.axes, *source.inner_axes))]
    shapes += [factor.tensor.shape for factor in source.factors]
    is_static = all(isinstance(size, int) and size for shape in shapes for size in shape)
    if not is_static or not all(factor.is_of_bytes for factor in source.factors):
        return None
    if (source.reduce.combiner, source.reduce.dtype) != ("add", _SUM):
        is_max_pool = source.reduce.combiner == "max"
        return ByteLayer(source, *source.factors) if is_max_pool else None
    if len(source.factors) == 1:
        return ByteLayer(source, *source.factors)
    for image, weights in (source.factors, source.factors[::-1]):
        if weights.outside is None and weights_under(weights.tensor):
            layer = ByteLayer(source, image, weights)
            return layer if of_any_range or layer.fits_tiles else None
    return None


def lower_byte_layer(kernels: KernelList[Machine], group: FusionGroup, layer: ByteLayer) -> None:
    """Add the kernel of a quantised layer and its epilogue, in a variant for each core."""
    schedule = (_WindowSchedule if layer.is_window else _ProductSchedule)(kernels, group, layer)
    output = schedule.epilogue.output
    with kernels.kernel(output, writes_once=schedule.writes_once) as e:
        for core in kernels.machine.instruction_sets:
            with e.when(Targets(DType.BOOL, core)):
                schedule.emit(e, core)
    kernels.storage.record(group.root, output)


class _Schedule:
    """What both schedules have: an epilogue, which stores its results with `channel` last."""

    def __init__(
        self, kernels: KernelList[Machine], group: FusionGroup, layer: ByteLayer, channel: Symbol
    ) -> None:
        self.kernels, self.layer, self.channel = kernels, layer, channel
        self.channels = _count(channel)
        self.edges, storage = padded_edges(layer.image), kernels.storage
        self.image, self.image_offset = storage.locate(layer.image.tensor, layer.image.index)
        # A result of the region is written where it belongs, to spare the memory of a copy.
        root, is_result = group.root, group.root in storage.results
        output = storage.place(root, storage.result_order(root)) if is_result else None
        self.epilogue = Epilogue(kernels, group, layer.source.tensor, channel, output)

    def lanes(self, core: InstructionSet) -> int:
        """How many channels the epilogue takes at once: a vector, if the core has all it needs."""
        if not 1 < core.lanes <= self.channels:
            return 1
        probe = Emitter(self.kernels.storage)
        total = splat(as_expr(0, _SUM), core.lanes)
        with probe.lanes(core.lanes, core.lanes) as lane:
            self.finish(probe, {self.channel: lane}, total)
        return core.lanes if core.can_run(probe.body) else 1

    def finish(self, e: Emitter, at: Position, total: Expr) -> None:
        self.epilogue.finish(e, at, total.cast(self.layer.source.tensor.dtype))


class _ProductSchedule(_Schedule):
    """Packs the weights of a convolution or a matrix product, and emits it."""

    def __init__(self, kernels: KernelList[Machine], group: FusionGroup, layer: ByteLayer) -> None:
        super().__init__(kernels, group, layer, layer.filter)
        self.group_axes = [axis for axis in layer.weighted_axes if axis != self.channel]
        self.pixel_axes = [axis for axis in layer.source.axes if axis not in layer.weighted_axes]
        self.depth_axes = memory_order(layer.source.inner_axes, self.image_offset)
        self.pixels, self.depth = _count(*self.pixel_axes), _count(*self.depth_axes)
        self.panel, self.chunks = min(_PANEL, self.channels), -(-self.depth // _CHUNK)
        self.weights = self._packed_weights()
        tiles = [self._tile(core) for core in kernels.machine.instruction_sets]
        self.writes_once = self.channels % self.panel == 0 and all(
            self.pixels % pixels == self.panel % filters == 0 for pixels, filters in tiles
        )
        memory = scratch(DType.INT8, max(pixels for pixels, _ in tiles) * self.chunks * _CHUNK)
        patch = Patch(layer.image, self.depth_axes, self.edges, memory)
        self.patch = None if self._is_matrix() else patch

    def _is_matrix(self) -> bool:
        """Whether the image already is its patches: rows of whole chunks, at even steps."""
        offset, runs = self.image_offset, (self.depth_axes, self.pixel_axes)
        return (
            not self.edges
            and self.layer.image.tensor.dtype == DType.INT8
            and self.depth % _CHUNK == 0
            and stride(offset, self.depth_axes[-1]) == 1
            and all(contiguous_run(axes, [offset]) == len(axes) for axes in runs)
        )

    def _packed_weights(self) -> BufferLayout:
        """The weights as [group][panel][chunk][filter][byte], in the order of a patch."""
        weights, groups = self.layer.weights, extents(self.group_axes)
        assert weights is not None
        levels = rearranged(weights, [*self.group_axes, self.channel, *self.depth_axes])
        rows = compute(
            (product(groups), self.channels, self.depth),
            lambda g, f, k: levels[
                (*unflatten(g, groups), f, *unflatten(k, extents(self.depth_axes)))
            ],
        )

        def element(group: Dim, panel: Dim, chunk: Dim, filter_: Dim, byte: Dim) -> Expr:
            first = minimum(panel * self.panel, self.channels - self.panel)
            level = rows.read((group, first + filter_, chunk * _CHUNK + byte), weights.zero)
            return weights.widened(level, _SUM).cast(DType.INT8)

        panels = ceil_div(self.channels, self.panel)
        packed = compute((product(groups), panels, self.chunks, self.panel, _CHUNK), element)
        materialise(self.kernels, packed)
        return self.kernels.storage.locate(packed, packed.index)[0]

    def _tile(self, core: InstructionSet) -> tuple[int, int]:
        """The core's tile, in pixels by filters, that takes the fewest loads and products here."""

        def cost(tile: tuple[int, int]) -> int:
            pixels, filters = tile
            count = -(-self.pixels // pixels) * -(-self.panel // filters)
            return count * (pixels * filters + pixels + filters)

        return min(((min(p, self.pixels), min(f, self.panel)) for p, f in core.tiles), key=cost)

    def emit(self, e: Emitter, core: InstructionSet) -> None:
        (pixels, filters), lanes = self._tile(core), self.lanes(core)
        if self.patch and (spare := self.chunks * _CHUNK - self.depth):
            with e.loop(pixels) as pixel, e.loop(spare) as k:
                offset = pixel * self.chunks * _CHUNK + self.depth + k
                e.emit(Store(e.buffer(self.patch.memory), offset, as_expr(0, DType.INT8)))
        with e.loop(size_of(self.group_axes)) as group:
            for _, pixel in _tiles(e, self.pixels, pixels):
                points = [self._point(group, pixel + n) for n in range(pixels)]
                patches = self._patches(e, group, pixel, pixels)
                for panel, start in _tiles(e, self.channels, self.panel):
                    for _, first in _tiles(e, self.panel, filters):
                        rows = [(group, panel, first + n) for n in range(filters)]
                        sums = self._accumulate(e, core, patches, rows)
                        for at, own in zip(points, sums, strict=True):
                            self._finish_pixel(e, at, start + first, own, lanes)

    def _point(self, group: Dim, pixel: Dim) -> dict[Symbol, Dim]:
        return point_at(self.group_axes, group) | point_at(self.pixel_axes, pixel)

    def _patches(self, e: Emitter, group: Dim, first: Dim, count: int) -> list[Address]:
        """Where the patches of these pixels start, once any that must be gathered have been."""
        if self.patch is None:
            e.read_elsewhere.add(self.image.argument)
            start = substitute(self.image_offset, dict.fromkeys(self.depth_axes, 0))
            points = (self._point(group, first + n) for n in range(count))
            return [(e.buffer(self.image), substitute(start, at)) for at in points]
        with e.loop(count) as n:
            self.patch.gather(e, self._point(group, first + n), n * self.chunks * _CHUNK)
        return [(e.buffer(self.patch.memory), n * self.chunks * _CHUNK) for n in range(count)]

    def _accumulate(
        self,
        e: Emitter,
        core: InstructionSet,
        patches: Sequence[Address],
        filters: Sequence[tuple[Dim, Dim, Dim]],
    ) -> list[list[Variable]]:
        """Emit the microkernel. Each filter is given by its group, its panel and its row there."""

        def load(buffer: Buffer, offset: Dim) -> Expr:
            value = Load(DType.INT8, buffer, offset, lanes=core.dot_bytes)
            return e.shared((buffer, offset), lambda: value)

        sums = [[e.variable(as_expr(0, _SUM)) for _ in filters] for _ in patches]
        unroll = max(_UNROLLED_DOTS * core.dot_bytes // (_CHUNK * len(patches) * len(filters)), 1)
        for chunk, byte in self._depth_steps(e, core.dot_bytes, unroll):
            for (buffer, start), own in zip(patches, sums, strict=True):
                for (group, panel, row), total in zip(filters, own, strict=True):
                    levels = load(buffer, start + chunk * _CHUNK + byte)
                    offset = self.weights.offset((group, panel, chunk, row, byte))
                    e.assign(total, dot(levels, load(e.buffer(self.weights), offset), total))
        return sums

    def _depth_steps(self, e: Emitter, step: int, unroll: int) -> Iterator[tuple[Dim, int]]:
        """Visit the depth, as chunks and the bytes in them. Of the last, only what holds data."""
        whole, rest = divmod(self.depth, _CHUNK)
        for chunk in _unrolled(e, whole, unroll):
            yield from ((chunk, byte) for byte in range(0, _CHUNK, step))
        yield from ((whole, byte) for byte in range(0, rest, step))

    def _finish_pixel(
        self, e: Emitter, at: dict[Symbol, Dim], first: Dim, sums: list[Variable], lanes: int
    ) -> None:
        for n in range(0, len(sums), lanes):
            total = vector(*sums[n : n + lanes]) if lanes > 1 else sums[n]
            with e.lanes(lanes, lanes) as lane:
                self.finish(e, at | {self.channel: first + n + lane}, total)


class _WindowSchedule(_Schedule):
    """Packs the weights of a depthwise convolution, and emits that or a pool.

    A tile starts at `column` and a block at `channel`. Within them `pixel` and `in_block` count.
    """

    def __init__(self, kernels: KernelList[Machine], group: FusionGroup, layer: ByteLayer) -> None:
        source, image, self.taps = layer.source, layer.image, layer.source.inner_axes
        sliding = symbols(*(i for i in image.index if set(symbols(i)) & set(self.taps)))
        offset = kernels.storage.locate(image.tensor, image.index)[1]
        still = [axis for axis in memory_order(source.axes, offset) if axis not in sliding]
        super().__init__(kernels, group, layer, (layer.weighted_axes or still or [_NO_AXIS])[-1])
        self.outer = [axis for axis in source.axes if axis != self.channel]
        is_tiled = self.outer and self.outer[-1] not in layer.weighted_axes
        self.column = self.outer.pop() if is_tiled else _NO_AXIS
        self.columns = _count(self.column)
        self.pixels = min(range(1, min(_WINDOW_PIXELS, self.columns) + 1), key=self._cost)
        self.block = min(self.channels, _CHANNEL_BLOCK) if self.edges else self.channels
        self.pixel, self.in_block = Symbol("pixel", self.pixels), Symbol("in_block", self.block)
        self.weights = layer.weights and self._packed_weights(layer.weights)
        parts = (self.column, self.pixel), (self.channel, self.in_block)
        moved = {first: sum(index_over([first, part])) for first, part in parts}
        self.patch, self.memory, self.offset = None, self.image, substitute(offset, moved)
        if self.edges:
            self.patch, self.offset = self._patch(replace(image, index=image.at(moved), zero=0))
            self.memory = self.patch.memory
        self.writes_once = self.columns % self.pixels == self.channels % self.block == 0 and all(
            self.block % self.lanes(core) == 0 for core in kernels.machine.instruction_sets
        )

    def _cost(self, pixels: int) -> int:
        """The work of a row in such tiles. What a tile's pixels share costs about as one more."""
        return -(-self.columns // pixels) * (pixels + 1)

    def _packed_weights(self, factor: Factor) -> Factor:
        axes = [axis for axis in (*self.outer, *self.taps, self.channel) if factor.uses(axis)]
        packed = rearranged(factor, axes)
        materialise(self.kernels, packed)
        return Factor(packed, index_over(axes), zero=factor.zero)

    def _patch(self, image: Factor) -> tuple[Patch, Dim]:
        """The patch under a tile, and the offset in it of each tap of each pixel."""
        axes, index, place = [*self.taps, self.pixel], list(image.index), {}
        # Where neighbouring windows overlap, the patch holds their union once.
        along = [n for n, i in enumerate(index) if self.pixel in symbols(i)]
        both = [axis for axis in axes if along and axis in symbols(index[along[0]])]
        if len(along) == 1 and len(both) == 2 and _is_window_of(image, along[0], both):
            first = substitute(index[along[0]], dict.fromkeys(both, 0))
            within = index[along[0]] - first
            union = Symbol("union", bounds(within)[1] + 1)
            if _count(union) < _count(*both):
                axes = [*(axis for axis in axes if axis not in both), union]
                index[along[0]], place = first + union.dim, {union: within}
        axes = [axis for axis in (*axes, self.in_block) if axis.extent != 1]
        memory = scratch(image.tensor.dtype, _count(*axes))
        patch = Patch(replace(image, index=tuple(index)), axes, self.edges, memory)
        return patch, substitute(patch.offset, place)

    def emit(self, e: Emitter, core: InstructionSet) -> None:
        lanes = self.lanes(core)
        e.read_elsewhere.add(self.memory.argument)
        for index in scalar_nest(e, extents(self.outer)):
            for _, column in _tiles(e, self.columns, self.pixels):
                for _, block in _tiles(e, self.channels, self.block):
                    at = dict(zip(self.outer, index, strict=True))
                    at |= {self.column: column, self.channel: block}
                    if self.patch:
                        self.patch.gather(e, at)
                    for _, first in _tiles(e, self.block, lanes):
                        with e.lanes(lanes, lanes) as lane:
                            self._emit_tile(e, at, first + lane)

    def _emit_tile(self, e: Emitter, at: dict[Symbol, Dim], in_block: Dim) -> None:
        """Emit the sums of one tile over the whole window, and then their epilogue."""
        reduce, channel = self.layer.source.reduce, {self.channel: at[self.channel] + in_block}
        identity = as_expr(identity_of(reduce.combiner, reduce.dtype), _SUM)
        sums = [e.variable(splat(identity, e.width)) for _ in range(self.pixels)]
        for tap in self._taps(e):
            for pixel, total in enumerate(sums):
                inside = {self.pixel: pixel, self.in_block: in_block}
                term = self._level(e, substitute(self.offset, at | tap | inside))
                if weights := self.weights:
                    weight = e.element(weights.tensor, weights.at(at | tap | channel))
                    term *= weights.widened(weight, _SUM)
                e.assign(total, apply(reduce.combiner, total, term))
        for pixel, total in enumerate(sums):
            self.finish(e, at | channel | {self.column: at[self.column] + pixel}, total)

    def _level(self, e: Emitter, offset: Dim) -> Expr:
        """An element of the image. Vector registers are too few to keep one for the next pixel."""
        value = e.load(self.memory, offset)
        kept = e.let(value) if e.width > 1 else e.shared((self.memory, offset), lambda: value)
        return self.layer.image.widened(kept, _SUM)

    def _taps(self, e: Emitter) -> Iterator[dict[Symbol, Dim]]:
        """Loop over the rows of the window, and yield each tap of one."""
        *rows, last = self.taps or [_NO_AXIS]
        for row in scalar_nest(e, extents(rows)):
            for tap in _unrolled(e, _count(last), _UNROLLED_TAPS):
                yield dict(zip(rows, row, strict=True)) | {last: tap}


def _is_window_of(image: Factor, axis: int, movers: Sequence[Symbol]) -> bool:
    """Whether `movers` step forwards along this axis of the image, and along no other."""
    steps = [stride(image.index[axis], mover) for mover in movers]
    others = symbols(*image.index[:axis], *image.index[axis + 1 :])
    return all(isinstance(s, int) and s > 0 for s in steps) and set(movers).isdisjoint(others)


def _count(*axes: Symbol) -> int:
    """How many points a nest over axes of fixed extents visits."""
    return evaluate(size_of(axes), {})


def _tiles(e: Emitter, size: int, side: int) -> Iterator[tuple[Dim, Dim]]:
    """Loop over the tiles that cover `size`, and yield the number and the first index of one."""
    with e.loop(ceil_div(size, side)) as tile:
        yield tile, tile_start(e, tile, side, size)


def _unrolled(e: Emitter, count: int, unroll: int) -> Iterator[Dim]:
    """Visit `range(count)` in a loop of `unroll` at a time, and then yield the rest one by one."""
    trips = count // unroll if count > 2 * unroll else 0
    if trips:
        with e.loop(trips) as trip:
            yield from (trip * unroll + n for n in range(unroll))
    yield from range(trips * unroll, count)
