"""Matrix products (GEMM) and convolutions (implicit GEMM), blocked as in GotoBLAS and BLIS.

    pack B into panels, each a few vectors wide          # at build time, if B is a weight
    parallel for each matrix of the batch:               # these four are one flat loop of tasks
      for each block of A's rows:                        # cache blocking: a block fits in L2
        for each panel of B:
          for each tile of rows in the block:
            C[rows][vectors] = 0                         # the microkernel: a tile in registers
            for k:                                       # unrolled
              C += broadcast(A[rows, k]) * panel[k]      # an outer product
            store epilogue(C)

Unlike there, k is never split, so the epilogue finds whole sums in registers, and A is not packed.
It is read where it lies, so it may have any layout, and a convolution needs no im2col. See Goto and
van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).

`as_product` recognises a product, `choose_tiling` decides, and `ProductSchedule` packs and emits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation, Factor, weights_under
from byoc.lowering.cpu.accumulations import Epilogue, OperandAccess, padded_operand
from byoc.lowering.cpu.machine import CACHE_LINE_BYTES, Machine
from byoc.lowering.cpu.register_tiles import add_outer_product
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import contiguous_run, is_worth_threads, memory_order, tile_start
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout
from byoc.lowering.emit.totals import Totals
from core_ir.compute import compute
from core_ir.dim import Dim, Symbol, ceil_div, minimum, product, proves_at_most, substitute
from core_ir.expr import Expr, as_expr, multiply_add
from core_ir.loops.ir import Load, Variable
from core_ir.shapes import extents, flatten, point_at, size_of, unflatten

_UNROLL = 4
_SHALLOW = 4
_DEPTH_BLOCK = 2048
"""Of a very long sum. It is long itself, since the earlier blocks' totals find no registers."""
_ASSUMED_SHARERS = 4, 12
"""Stand in for an open number of tiles in a block: if that turns out to be few, and if not."""
_ASSUMED_EXTENT = 252
"""Stands in for a symbolic size. Most tile heights divide it."""
_MAX_ROWS = 12
"""Each row may need an address register."""
_MAX_VECTORS = 4
_SINGLE_ROWS = 2
"""So many rows take less time one by one than a whole tile does."""
_NARROWEST_BYTES = 16
_SUMS_IN_FLIGHT = 10
"""Two multiply-add units with a latency of four cycles need eight sums, and a little slack."""


@dataclass(frozen=True)
class MatrixProduct:
    """The parts that an accumulation's factors and axes play in a matrix product."""

    source: Accumulation
    left: Factor
    right: Factor
    column: Symbol
    multiply_add: Callable[[Expr, Expr, Expr], Expr] = multiply_add
    unroll: int = _UNROLL
    """How many steps along the depth are written out in a row."""

    @property
    def n(self) -> Dim:
        return size_of([self.column])

    @property
    def k(self) -> Dim:
        return size_of(self.source.inner_axes)

    @property
    def row_axes(self) -> list[Symbol]:
        return [axis for axis in self.source.axes if not self.right.uses(axis)]

    @property
    def batch_axes(self) -> list[Symbol]:
        return [a for a in self.source.axes if self.right.uses(a) and a != self.column]


def as_product(source: Accumulation) -> MatrixProduct | None:
    """Recognise a matrix product: one factor has an axis to itself, for vectors to run along.

    That factor is the one to pack, so weights are preferred.
    """
    if len(source.factors) != 2:
        return None
    choices = []
    for left, right in (source.factors, source.factors[::-1]):
        own = [axis for axis in source.axes if right.uses(axis) and not left.uses(axis)]
        # Packing it at run time pays only if several rows then use it, for a long sum.
        is_reused = any(not right.uses(axis) for axis in source.axes)
        is_deep = not proves_at_most(size_of(source.inner_axes), _SHALLOW)
        if (
            own
            and right.outside is None
            and (weights_under(right.tensor) or (is_reused and is_deep))
        ):
            choices.append(MatrixProduct(source, left, right, own[-1]))
    return max(
        choices,
        key=lambda p: (weights_under(p.right.tensor) is not None, source.axes.index(p.column)),
        default=None,
    )


@dataclass(frozen=True)
class Tiling:
    """A product's blocking: a register tile of `rows` by `vectors`, and the tiles of a block."""

    m: Dim
    """The rows that are tiled: all of the product's, or those of one strip."""
    rows: int
    vectors: int
    lanes: int
    tiles_per_block: Dim
    """How many tiles of rows visit a panel before the next panel is taken."""

    @property
    def columns(self) -> int:
        """The width of a tile, and of a panel of the packed operand."""
        return self.vectors * self.lanes


def choose_tiling(
    parts: MatrixProduct, machine: Machine, strip_height: int | None = None
) -> Tiling:
    """Choose the register tile and the cache block of a product, or of a strip of its rows."""
    m, n, k = strip_height or size_of(parts.row_axes), parts.n, parts.k
    batch, dtype = 1 if strip_height else size_of(parts.batch_axes), parts.source.tensor.dtype
    rows_total, columns, depth = (d if isinstance(d, int) else _ASSUMED_EXTENT for d in (m, n, k))
    lanes = machine.lanes(dtype)
    while lanes // 2 >= max(columns, _NARROWEST_BYTES // dtype.itemsize):
        lanes //= 2
    vectors_total = -(-columns // lanes)

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        whole, rest = divmod(vectors_total, vectors)
        per_step = whole * _step_cost(rows, vectors) + (_step_cost(rows, rest) if rest else 0)
        spills_cache = depth * vectors * lanes * dtype.itemsize > machine.cache_bytes // 2
        return -(-rows_total // rows) * per_step * (1.03 if spills_cache else 1)

    candidates = [
        (rows, vectors)
        for vectors in range(1, min(_MAX_VECTORS, vectors_total) + 1)
        for rows in range(1, min(_MAX_ROWS, rows_total) + 1)
        # One register for the broadcast, and one to spare: with none, LLVM spills sums.
        if rows * vectors + vectors + 2 <= machine.registers
    ]
    rows, vectors = min(candidates, key=cost)

    if proves_at_most(batch * k * n * dtype.itemsize, machine.cache_bytes // 4):
        return Tiling(m, rows, vectors, lanes, 1)  # every panel stays in cache
    blocks = ceil_div(m * depth * dtype.itemsize, machine.cache_bytes)
    return Tiling(m, rows, vectors, lanes, ceil_div(ceil_div(m, rows), blocks))


def _step_cost(rows: int, vectors: int) -> float:
    """The issue slots for one step along k: multiply-adds, or loads if those are more."""
    loads = rows + vectors
    return max(rows * vectors, loads, _SUMS_IN_FLIGHT) + loads / 4


def lower_product(
    kernels: KernelList[Machine],
    group: FusionGroup,
    parts: MatrixProduct,
    output: BufferLayout | None = None,
) -> None:
    """Add the kernel of a matrix product and its epilogue, after any that pack its operands."""
    tiling = choose_tiling(parts, kernels.machine)
    schedule = ProductSchedule(kernels, group, parts, tiling, output)
    with kernels.kernel(schedule.epilogue.output, writes_once=tiling.m % tiling.rows == 0) as e:
        schedule.emit(e)
    kernels.storage.record(group.root, schedule.epilogue.output)


@dataclass(frozen=True)
class _TilePlace:
    """Where a register tile is: its rows, its matrix, its panel, and its number in its block."""

    rows: list[dict[Symbol, Dim]]
    batch: Sequence[Dim]
    panel: Dim
    in_block: Dim


class ProductSchedule:
    """Emits a product with a given tiling. Making one adds the kernels that pad and pack for it."""

    def __init__(
        self,
        kernels: KernelList[Machine],
        group: FusionGroup,
        parts: MatrixProduct,
        tiling: Tiling,
        output: BufferLayout | None = None,
    ) -> None:
        self.parts, self.tiling = parts, tiling
        self.m, self.n, self.k = tiling.m, parts.n, parts.k
        self.dtype = parts.source.tensor.dtype
        self.line = CACHE_LINE_BYTES // self.dtype.itemsize
        self.left: OperandAccess = padded_operand(kernels, parts.left, parts.source.inner_axes)
        self.depth_axes = memory_order(parts.source.inner_axes, self.left.offset)
        self.tiles = ceil_div(self.m, self.tiling.rows)
        self.panels = pack_panels(kernels, parts, self.depth_axes, tiling.columns)
        self.epilogue = Epilogue(kernels, group, parts.source.tensor, parts.column, output)
        is_reread = self.tiling.tiles_per_block == 1 and self.tiles != 1
        self.panels_are_cold = weights_under(parts.right.tensor) is not None and not is_reread

    def emit(self, e: Emitter) -> None:
        """Emit the whole product, a task for each tile, in an order that reuses the cache."""
        columns, batch_shape = self.tiling.columns, extents(self.parts.batch_axes)
        per_block = self.tiling.tiles_per_block
        grid = (*batch_shape, ceil_div(self.tiles, per_block), ceil_div(self.n, columns), per_block)
        work = product(batch_shape) * self.m * self.n * self.k // 16
        with e.loop(product(grid), is_parallel=is_worth_threads(work)) as task:
            *batch, block, panel, in_block = unflatten(task, grid)
            tile = block * per_block + in_block
            with e.when(None if self.tiles % per_block == 0 else as_expr(tile) < self.tiles):
                at = dict(zip(self.parts.batch_axes, batch, strict=True))
                for rows in self._tile_or_single_rows(e, tile):
                    positions = [at | point_at(self.parts.row_axes, row) for row in rows]
                    self._emit_whole_or_edge(e, _TilePlace(positions, batch, panel, in_block))

    def emit_strip(self, e: Emitter, outer: Sequence[Dim], first: Dim) -> None:
        """Emit the tiling's `m` rows from `first` on, of the matrix at `outer`, on one thread."""
        *outer_axes, row_axis, _ = self.parts.source.tensor.axes
        at = dict(zip(outer_axes, outer, strict=True))
        batch = [at[axis] for axis in self.parts.batch_axes]
        with e.loop(ceil_div(self.n, self.tiling.columns)) as panel, e.loop(self.tiles) as tile:
            positions = [at | {row_axis: first + row} for row in self._rows(e, tile)]
            self._emit_whole_or_edge(e, _TilePlace(positions, batch, panel, tile))

    def _emit_whole_or_edge(self, e: Emitter, place: _TilePlace) -> None:
        """Emit the microkernel for a whole panel, and a narrower one for a partial last panel."""
        columns = self.tiling.columns
        whole, rest = self.n // columns, self.n % columns
        is_whole = None if 0 in (whole, rest) else e.let(as_expr(place.panel) < whole)
        if whole != 0:
            with e.when(is_whole):
                self._microkernel(e, place, columns)
        if rest != 0:
            with e.when(None if is_whole is None else ~is_whole):
                self._microkernel(e, place, rest)

    def _tile_or_single_rows(self, e: Emitter, tile: Dim) -> Iterator[list[Dim]]:
        """Yield a tile's rows. If an open size turns out to give very few, yield each by itself."""
        is_few = None
        if not isinstance(self.m, int) and weights_under(self.parts.right.tensor):
            is_few = e.let(as_expr(self.m) <= min(_SINGLE_ROWS, self.tiling.rows))
            with e.when(is_few), e.loop(self.m) as row:
                yield [row]
        with e.when(None if is_few is None else ~is_few):
            yield self._rows(e, tile)

    def _rows(self, e: Emitter, tile: Dim) -> list[Dim]:
        """The rows of a tile. The last tile repeats some rather than be shorter."""
        height = self.tiling.rows
        if self.m % height == 0 or proves_at_most(height, self.m):
            first = tile_start(e, tile, height, self.m)
            return [first + row for row in range(height)]
        return [minimum(tile * height + row, self.m - 1) for row in range(height)]

    def _microkernel(self, e: Emitter, place: _TilePlace, columns: Dim) -> None:
        """Emit one register tile: clear its sums, accumulate along k, and apply the epilogue."""
        lanes, first = self.tiling.lanes, place.panel * self.tiling.columns
        vectors = ceil_div(columns, lanes)
        count = vectors if isinstance(vectors, int) else self.tiling.vectors
        size = len(place.rows) * count
        totals = Totals(e, "add", self.dtype, self.k, lanes=lanes, count=size, block=_DEPTH_BLOCK)
        sums = [totals.partials[n : n + count] for n in range(0, size, count)]
        for row in place.rows:
            for offset in range(0, count * lanes, self.line):
                self.epilogue.prefetch(e, row | {self.parts.column: first + offset})
        self._accumulate(e, place, totals, sums)
        totals.finish()
        for row, row_sums in zip(place.rows, sums, strict=True):
            for number, total in enumerate(row_sums):
                active = minimum(lanes, columns - number * lanes)
                with e.when(e.within([(0, active)])), e.lanes(lanes, active) as lane:
                    column = first + number * lanes + lane
                    self.epilogue.finish(e, row | {self.parts.column: column}, total)

    def _accumulate(
        self, e: Emitter, place: _TilePlace, totals: Totals, sums: list[list[Variable]]
    ) -> None:
        """Loop along k, with the axes that are contiguous in the left factor as one loop."""
        shape = extents(self.depth_axes)
        split = len(shape) - contiguous_run(self.depth_axes, [self.left.offset])
        run = product(shape[split:])
        unroll = run if isinstance(run, int) and run < 2 * self.parts.unroll else self.parts.unroll
        rest = run % unroll
        for outer in totals.nest(shape[:split], run):
            for first, count, length in ((0, run // unroll, unroll), (run - rest, rest, 1)):
                if count == 0:
                    continue
                with totals.loop(count, length) if length == unroll else e.loop(count) as step:
                    positions = [first + step * length + i for i in range(length)]
                    indices = [(*outer, *unflatten(p, shape[split:])) for p in positions]
                    self._prefetch(e, place, flatten(indices[0], shape), length)
                    for index in indices:
                        self._outer_product(e, place, index, sums)

    def _outer_product(
        self, e: Emitter, place: _TilePlace, index: Sequence[Dim], sums: list[list[Variable]]
    ) -> None:
        """Emit one step along k: add a column of A times a row of the panel to the sums."""
        lanes, buffer = self.tiling.lanes, e.buffer(self.panels)
        k = flatten(index, extents(self.depth_axes))
        start = self.panels.offset((*place.batch, place.panel, k, 0))
        vectors: list[Expr] = [
            e.let(Load(buffer.dtype, buffer, start + number * lanes, lanes=lanes))
            for number in range(len(sums[0]))
        ]
        offset = substitute(self.left.offset, dict(zip(self.depth_axes, index, strict=True)))
        elements = (e.load(self.left.layout, substitute(offset, row)) for row in place.rows)
        add_outer_product(e, elements, vectors, sums, self.parts.multiply_add)

    def _prefetch(self, e: Emitter, place: _TilePlace, k: Dim, steps: int) -> None:
        """Prefetch the next panel of weights. Each tile of a block fetches a share of it."""
        if not self.panels_are_cold:
            return
        per_block = self.tiling.tiles_per_block
        line = CACHE_LINE_BYTES // self.panels.type.dtype.itemsize
        start = self.panels.offset((*place.batch, place.panel + 1, 0, 0))

        def prefetch_share(sharers: int) -> None:
            per_step = -(-self.tiling.columns // sharers)
            share = start + (place.in_block % sharers * self.k + k) * per_step
            for ahead in range(0, steps * per_step, line):
                e.prefetch(self.panels, share + ahead)

        if isinstance(per_block, int):
            prefetch_share(per_block)
            return
        few, many = _ASSUMED_SHARERS
        with e.when(is_few := e.let(as_expr(per_block) <= few)):
            prefetch_share(few)
        with e.when(~is_few):
            prefetch_share(many)


def pack_panels(
    kernels: KernelList[Machine], parts: MatrixProduct, depth_axes: Sequence[Symbol], width: int
) -> BufferLayout:
    """Pack the right factor as panels `width` wide, indexed by batch, panel, depth and column."""
    factor, batch_axes = parts.right, parts.batch_axes

    def element(*index: Dim) -> Expr:
        *batch, panel, k, lane = index
        at = dict(zip(batch_axes, batch, strict=True)) | point_at(depth_axes, k)
        at[parts.column] = panel * width + lane
        return factor.tensor.read(factor.at(at), None if parts.n % width == 0 else 0)

    panels = compute((*extents(batch_axes), ceil_div(parts.n, width), parts.k, width), element)
    materialise(kernels, panels)
    return kernels.storage.locate(panels, panels.index)[0]
