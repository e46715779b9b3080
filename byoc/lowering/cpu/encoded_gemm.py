"""Products with encoded weights, which are streamed from memory once and decoded in registers.

    parallel for each band of rows, and each panel of weights:
      if the rows are int8:                       # integer dot products, scaled for each block
        for each tile of rows:
          for each block:  C += float(Σ byte_dot(levels, rows)) * weights' scale * rows' scale
      elif there is a row or two:                 # GEMV, at the speed of memory
        for each row:
          for each block:  C += (Σ decode(word) * row[k]) * scale
      else:                                       # GEMM, as in BLIS: the depth is split
        for each chunk of the depth:
          decode the panel's chunk onto the stack, where it stays in the first-level cache
          for each tile of rows:  C += Σ broadcast(rows[k]) * chunk[k]
      store epilogue(C)                           # for each tile, as soon as it is whole

The last two are in one kernel where the number of rows is open. `encoded_weights` has the stream.
"""

from collections.abc import Iterator, Sequence

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.cpu.accumulations import Epilogue, dense_operand
from byoc.lowering.cpu.encoded_weights import SINGLE, WORD, EncodedProduct
from byoc.lowering.cpu.machine import CACHE_LINE_BYTES, Machine
from byoc.lowering.cpu.register_tiles import VectorRows, add_outer_product
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import is_worth_threads, largest_divisor
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout
from core_ir.dim import Dim, bounds, ceil_div, evaluate, minimum, proves_at_most
from core_ir.expr import Expr, apply, as_expr, multiply_add
from core_ir.loops.builder import byte_dot, small_byte_dot, splat
from core_ir.loops.ir import Buffer, Variable
from core_ir.shapes import point_at, unflatten
from core_ir.types import DType, TensorType

_SINGLE_ROWS = 2
_CHUNK = 96
_HEIGHT = 6
"""Of a tile. Rows a power of two apart share a cache set, which has too few ways for many more."""
_SUMS_IN_FLIGHT = 8
_UNROLL = 4
_BAND = 96, 192
"""The fewest and the most rows of a band. Its rows should stay in cache from panel to panel."""
_PREFETCH_BYTES = 4096
_LINE = CACHE_LINE_BYTES // WORD.itemsize


def lower_encoded_product(
    kernels: KernelList[Machine], group: FusionGroup, product: EncodedProduct
) -> None:
    """Add the kernel of such a product and its epilogue."""
    schedule = _Schedule(kernels, group, product)
    with kernels.kernel(schedule.epilogue.output) as e:
        schedule.emit(e)
    kernels.storage.record(group.root, schedule.epilogue.output)


class _Schedule:
    def __init__(
        self, kernels: KernelList[Machine], group: FusionGroup, product: EncodedProduct
    ) -> None:
        self.product, self.encoding, self.machine = product, product.encoding, kernels.machine
        self.stream, self.rows, *self.by_block = (
            dense_operand(kernels, x) for x in product.operands
        )
        if self.by_block:  # four levels are read at a time
            m, blocks, size = self.rows.type.shape
            words = TensorType(WORD, (m, blocks, size // 4))
            self.rows = BufferLayout(self.rows.argument, words, self.rows.order)
        self.epilogue = Epilogue(kernels, group, product, product.axes[-1])
        self.m, self.blocks = self.rows.type.shape[0], evaluate(self.stream.type.shape[1], {})
        self.lanes = self.machine.lanes(SINGLE)
        self.width = evaluate(self.stream.type.shape[3], {})
        self.vectors = self.width // self.lanes
        self.panel = VectorRows(self.vectors, self.lanes)
        row_bytes = evaluate(self.rows.type.shape[2], {}) * self.blocks * WORD.itemsize
        fitting = self.machine.cache_bytes // 2 // row_bytes // _HEIGHT * _HEIGHT
        self.band = min(max(fitting, _BAND[0]), _BAND[1])

    def emit(self, e: Emitter) -> None:
        grid = (ceil_div(self.m, self.band), self.stream.type.shape[0])
        work = self.m * self.stream.type.size // 4
        with e.loop(grid[0] * grid[1], is_parallel=is_worth_threads(work)) as task:
            band, panel = unflatten(task, grid)
            first = band * self.band
            count = minimum(self.band, self.m - first)
            sums = e.local(SINGLE, (min(self.band, bounds(self.m)[1]) + _HEIGHT) * self.width)
            if self.by_block:
                self._integer_tiles(e, sums, panel, first, count)
                return
            is_few = e.let(as_expr(count) <= _SINGLE_ROWS)
            if not proves_at_most(_SINGLE_ROWS + 1, count):
                with e.when(is_few), e.loop(count) as row:
                    self.panel.store(e, sums, row, self._single_row(e, panel, first + row))
                    self._finish(e, sums, panel, first, row, 1)
            if not proves_at_most(count, _SINGLE_ROWS):
                with e.when(~is_few):
                    self._decoded_tiles(e, sums, panel, first, count)

    def _finish(
        self, e: Emitter, sums: Buffer, panel: Dim, first: Dim, top: Dim, rows: Dim
    ) -> None:
        """Apply the epilogue to the rows of a tile."""
        (*row_axes, column), columns = self.product.axes, self.product.shape[-1]
        with e.loop(rows) as row, e.loop(self.vectors) as vector:
            start = panel * self.width + vector * self.lanes
            active = minimum(self.lanes, columns - start) if columns % self.width else self.lanes
            with e.when(e.within([(0, active)])), e.lanes(self.lanes, active) as lane:
                at = point_at(row_axes, first + top + row) | {column: start + lane}
                self.epilogue.finish(e, at, self.panel.vector(e, sums, top + row, vector))

    def _single_row(self, e: Emitter, panel: Dim, row: Dim) -> list[Variable]:
        totals = self.panel.filled(e, 0)
        with e.loop(self.blocks) as block:
            self._prefetch_block(e, panel, block, _PREFETCH_BYTES // WORD.itemsize)
            partials = self.panel.filled(e, 0)
            for k, weights in self._decoded(e, panel, block):
                element = e.load(self.rows, self.rows.offset((row, block, k)))
                add_outer_product(e, [element], weights, [partials])
            for total, partial, scale in zip(
                totals, partials, self._scales(e, panel, block), strict=True
            ):
                e.assign(total, multiply_add(partial, scale, total))
        return totals

    def _decoded_tiles(self, e: Emitter, sums: Buffer, panel: Dim, first: Dim, count: Dim) -> None:
        size, per_chunk = self.encoding.block, max(_CHUNK // self.encoding.block, 1)
        decoded = e.local(SINGLE, per_chunk * size * self.width)
        heights = (_HEIGHT, _SUMS_IN_FLIGHT // self.vectors)
        with e.loop(count + heights[1] - 1) as row:
            self.panel.store(e, sums, row, self.panel.filled(e, 0))
        with e.loop(ceil_div(self.blocks, per_chunk)) as chunk:
            start = chunk * per_chunk
            blocks = minimum(per_chunk, self.blocks - start)
            with e.loop(blocks) as block:
                scales = self._scales(e, panel, start + block)
                for k, weights in self._decoded(e, panel, start + block):
                    scaled = [w * scale for w, scale in zip(weights, scales, strict=True)]
                    self.panel.store(e, decoded, block * size + k, scaled)
            is_last = e.let(as_expr(start + blocks).eq(self.blocks))
            following = self.stream.offset((panel, start + blocks, 0, 0))
            for top, rows in _row_tiles(e, first, count, heights):
                with e.when(is_last):
                    self._prefetch_results(e, panel, rows)
                partials = [self.panel.filled(e, 0) for _ in rows]
                with e.loop(blocks * (size // _UNROLL)) as step:
                    e.prefetch(
                        self.stream,
                        following + (top // _HEIGHT * (_CHUNK // _UNROLL) + step) * _LINE,
                    )
                    for k in (step * _UNROLL + n for n in range(_UNROLL)):
                        elements = (
                            e.load(self.rows, self.rows.offset((r, start, k))) for r in rows
                        )
                        add_outer_product(e, elements, self.panel.load(e, decoded, k), partials)
                for n, row_partials in enumerate(partials):
                    pairs = zip(self.panel.load(e, sums, top + n), row_partials, strict=True)
                    self.panel.store(
                        e, sums, top + n, [total + partial for total, partial in pairs]
                    )
                with e.when(is_last):
                    self._finish(e, sums, panel, first, top, minimum(len(rows), count - top))

    def _integer_tiles(self, e: Emitter, sums: Buffer, panel: Dim, first: Dim, count: Dim) -> None:
        for top, rows in _row_tiles(
            e, first, count, (_HEIGHT if self.machine.registers >= 32 else 4, 1)
        ):
            self._prefetch_results(e, panel, rows)
            totals = [self.panel.filled(e, 0) for _ in rows]
            panel_size = self.stream.offset((1, 0, 0, 0))
            with e.loop(self.blocks) as block:
                ahead = panel_size if rows[1:] else _PREFETCH_BYTES // WORD.itemsize
                self._prefetch_block(e, panel, block, ahead)
                self._integer_block(e, panel, block, rows, totals)
            for n, row_totals in enumerate(totals):
                self.panel.store(e, sums, top + n, row_totals)
            self._finish(e, sums, panel, first, top, len(rows))

    def _integer_block(
        self, e: Emitter, panel: Dim, block: Dim, rows: list[Dim], totals: list[list[Variable]]
    ) -> None:
        """Add one block to a tile: Σ a (q - z) is Σ a q - z Σ a."""
        encoding, dot, (steps, level_sums) = self.encoding, self.machine.byte_dot, self.by_block
        assert dot is not None
        planes = 8 // encoding.bits
        shift = encoding.middle if planes == 1 and dot.left == DType.INT8 else 0
        of_rows = [e.let(e.load(level_sums, level_sums.offset((row, block, 0)))) for row in rows]
        common = shift - (0 if encoding.has_zeros else encoding.middle)
        partials = [[e.variable(splat(s * common, self.lanes)) for _ in totals[0]] for s in of_rows]
        for slot in self._words(e):
            words = self._slot(e, panel, block, slot)
            for plane in range(planes):
                mask, sign = (encoding.repeated(n, 4) for n in (2**encoding.bits - 1, shift))
                levels = [
                    e.let(apply("shr", w, plane * encoding.bits) & mask ^ sign) for w in words
                ]
                for row, row_partials in zip(rows, partials, strict=True):
                    four = e.load(self.rows, self.rows.offset((row, block, slot * planes + plane)))
                    four = e.let(splat(four, self.lanes))
                    for partial, level in zip(row_partials, levels, strict=True):
                        if planes == 1:
                            e.assign(partial, byte_dot(dot.left, level, four, partial))
                        else:
                            e.assign(partial, small_byte_dot(level, four, partial))
        scales, zeros = self._scales(e, panel, block), self._zero_points(e, panel, block)
        for row, of_row, row_partials, row_totals in zip(
            rows, of_rows, partials, totals, strict=True
        ):
            step = e.let(e.load(steps, steps.offset((row, block, 0))))
            for partial, total, scale, zero in zip(
                row_partials, row_totals, scales, zeros, strict=True
            ):
                real = partial.cast(SINGLE)
                real = real if zero is None else multiply_add(-of_row.cast(SINGLE), zero, real)
                e.assign(total, multiply_add(real, scale * step, total))

    def _decoded(self, e: Emitter, panel: Dim, block: Dim) -> Iterator[tuple[Dim, list[Expr]]]:
        """Visit each position of a block, with the panel's weights there, not scaled."""
        zeros, per_word = self._zero_points(e, panel, block), self.encoding.per_word
        for slot in self._words(e):
            pairs = list(zip(self._slot(e, panel, block, slot), zeros, strict=True))
            for field in range(per_word):
                weights = [e.let(self.encoding.decode(word, field, zero)) for word, zero in pairs]
                yield slot * per_word + field, weights

    def _words(self, e: Emitter) -> Iterator[Dim]:
        """Visit each word of a block, in a loop whose body has at most 32 weights of a column."""
        words = self.encoding.words
        unroll = largest_divisor(words, 32 // self.encoding.per_word)
        with e.loop(words // unroll) as step:
            yield from (step * unroll + n for n in range(unroll))

    def _slot(self, e: Emitter, panel: Dim, block: Dim, slot: Dim) -> list[Expr]:
        row = self.stream.offset((panel, block, slot, 0)) // self.width
        return self.panel.load(e, e.buffer(self.stream), row)

    def _scales(self, e: Emitter, panel: Dim, block: Dim) -> list[Expr]:
        if not self.encoding.has_levels:
            return [as_expr(1, SINGLE)] * self.vectors
        return [word.bitcast(SINGLE) for word in self._slot(e, panel, block, self.encoding.words)]

    def _zero_points(self, e: Emitter, panel: Dim, block: Dim) -> Sequence[Expr | None]:
        if not self.encoding.has_zeros:
            return [None] * self.vectors
        return [w.bitcast(SINGLE) for w in self._slot(e, panel, block, self.encoding.words + 1)]

    def _prefetch_block(self, e: Emitter, panel: Dim, block: Dim, ahead: Dim) -> None:
        start = self.stream.offset((panel, block, 0, 0)) + ahead
        for offset in range(0, self.encoding.slots * self.width, _LINE):
            e.prefetch(self.stream, start + offset)

    def _prefetch_results(self, e: Emitter, panel: Dim, rows: Sequence[Dim]) -> None:
        *row_axes, column = self.product.axes
        for row in rows:
            for start in range(0, self.width, _LINE):
                self.epilogue.prefetch(
                    e, point_at(row_axes, row) | {column: panel * self.width + start}
                )


def _row_tiles(
    e: Emitter, first: Dim, count: Dim, heights: tuple[int, int]
) -> Iterator[tuple[Dim, list[Dim]]]:
    """Cover a band with tall tiles and then short ones, of which the last may repeat a row.
    Yields where each starts in the band, and its rows."""
    tall, short = heights
    if not proves_at_most(count, tall - 1):
        with e.loop(count // tall) as tile:
            yield tile * tall, [first + tile * tall + n for n in range(tall)]
    if (rest := count % tall) != 0:
        with e.loop(ceil_div(rest, short)) as tile:
            top = count - rest + tile * short
            yield top, [first + (minimum(top + n, count - 1) if n else top) for n in range(short)]
