"""The schedule for matrix products, and for convolutions as implicit ones.

One factor is packed into panels a few vectors wide. The other is read where it lies, one element
at a time, and broadcast. So it may have any layout, and a convolution needs no im2col.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import Accumulation, Factor, extents, weights_under
from byoc.lowering.cpu.epilogue import Epilogue
from byoc.lowering.cpu.machine import CACHE_LINE_BYTES, CpuKernelList
from byoc.lowering.cpu.operands import OperandAccess, packed, padded_operand
from byoc.lowering.cpu.tiling import choose_tiling
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import contiguous_run, is_worth_threads, memory_order
from byoc.lowering.emit.storage import BufferLayout
from core_ir.dim import Dim, Symbol, ceil_div, minimum, product, proves_at_most, substitute
from core_ir.expr import Expr, as_expr, multiply_add
from core_ir.loops.builder import splat
from core_ir.loops.ir import Load, Prefetch, Variable
from core_ir.shapes import flatten, unflatten

_UNROLL = 4
_SHALLOW = 4
_ASSUMED_SHARERS = 12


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
    def row_axes(self) -> list[Symbol]:
        return [axis for axis in self.source.axes if not self.right.uses(axis)]

    @property
    def batch_axes(self) -> list[Symbol]:
        return [a for a in self.source.axes if self.right.uses(a) and a != self.column]


def as_product(source: Accumulation) -> MatrixProduct | None:
    """Find a factor with an axis to itself, for vectors to run along. Weights are preferred."""
    if len(source.factors) != 2:
        return None
    choices = []
    for left, right in (source.factors, source.factors[::-1]):
        own = [axis for axis in source.axes if right.uses(axis) and not left.uses(axis)]
        # Packing it at run time pays only if several rows then use it, for a long sum.
        is_reused = any(not right.uses(axis) for axis in source.axes)
        is_deep = not proves_at_most(product(extents(source.inner_axes)), _SHALLOW)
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


def lower_product(plan: CpuKernelList, group: FusionGroup, parts: MatrixProduct) -> None:
    schedule = ProductSchedule(plan, group, parts)
    tiles_fit = schedule.m % schedule.tiling.rows == 0
    with plan.kernel(schedule.epilogue.output, writes_once=tiles_fit) as e:
        schedule.emit(e)
    plan.storage.record(group.root, schedule.epilogue.output)


@dataclass(frozen=True)
class _Place:
    """Where one tile is."""

    rows: list[dict[Symbol, Dim]]
    batch: Sequence[Dim]
    panel: Dim
    in_block: Dim


class ProductSchedule:
    """With a `strip_height`, it is for `emit_strip`."""

    def __init__(
        self,
        plan: CpuKernelList,
        group: FusionGroup,
        parts: MatrixProduct,
        strip_height: int | None = None,
        output: BufferLayout | None = None,
    ) -> None:
        self.parts = parts
        self.dtype = parts.source.tensor.dtype
        self.line = CACHE_LINE_BYTES // self.dtype.itemsize
        self.left: OperandAccess = padded_operand(plan, parts.left, parts.source.inner_axes)
        self.depth_axes = memory_order(parts.source.inner_axes, self.left.offset)
        self.m = strip_height or product(extents(parts.row_axes))
        (self.n,) = extents([parts.column])
        self.k = product(extents(self.depth_axes))
        batch = 1 if strip_height else product(extents(parts.batch_axes))
        self.tiling = choose_tiling(batch, self.m, self.n, self.k, self.dtype, plan.machine)
        self.tiles = ceil_div(self.m, self.tiling.rows)
        self.panels = packed(
            plan, parts.right, parts.batch_axes, self.depth_axes, parts.column, self.tiling.columns
        )
        self.epilogue = Epilogue(plan, group, parts.source, parts.column, output)
        is_reread = self.tiling.tiles_per_block == 1 and self.tiles != 1
        self.panels_are_cold = weights_under(parts.right.tensor) is not None and not is_reread

    def emit(self, e: Emitter) -> None:
        """One task per tile, ordered so that neighbouring tasks share what is in cache."""
        columns, batch_shape = self.tiling.columns, extents(self.parts.batch_axes)
        per_block = self.tiling.tiles_per_block
        grid = (*batch_shape, ceil_div(self.tiles, per_block), ceil_div(self.n, columns), per_block)
        work = product(batch_shape) * self.m * self.n * self.k // 16
        with e.loop(product(grid), is_parallel=is_worth_threads(work)) as task:
            *batch, block, panel, in_block = unflatten(task, grid)
            tile = block * per_block + in_block
            with e.when(None if self.tiles % per_block == 0 else as_expr(tile) < self.tiles):
                axes = (*self.parts.batch_axes, *self.parts.row_axes)
                shape = extents(self.parts.row_axes)
                rows = [(*batch, *unflatten(row, shape)) for row in self._rows(e, tile)]
                positions = [dict(zip(axes, row, strict=True)) for row in rows]
                self._emit_place(e, _Place(positions, batch, panel, in_block))

    def emit_strip(self, e: Emitter, outer: Sequence[Dim], first: Dim, height: int) -> None:
        """Some consecutive rows of the matrix at `outer`."""
        assert height == self.m
        *outer_axes, row_axis, _ = self.parts.source.tensor.axes
        at = dict(zip(outer_axes, outer, strict=True))
        batch = [at[axis] for axis in self.parts.batch_axes]
        with e.loop(ceil_div(self.n, self.tiling.columns)) as panel, e.loop(self.tiles) as tile:
            positions = [at | {row_axis: first + row} for row in self._rows(e, tile)]
            self._emit_place(e, _Place(positions, batch, panel, tile))

    def _emit_place(self, e: Emitter, place: _Place) -> None:
        columns = self.tiling.columns
        whole, rest = self.n // columns, self.n % columns
        is_whole = None if 0 in (whole, rest) else e.let(as_expr(place.panel) < whole)
        if whole != 0:
            with e.when(is_whole):
                self._emit_tile(e, place, columns)
        if rest != 0:
            with e.when(None if is_whole is None else ~is_whole):
                self._emit_tile(e, place, rest)

    def _rows(self, e: Emitter, tile: Dim) -> list[Dim]:
        """The rows of a tile. The last tile repeats some rather than be shorter."""
        height = self.tiling.rows
        if self.m % height == 0:
            return [tile * height + row for row in range(height)]
        if proves_at_most(height, self.m):
            first = e.index(as_expr(minimum(tile * height, self.m - height)), self.m - height + 1)
            return [first + row for row in range(height)]
        return [minimum(tile * height + row, self.m - 1) for row in range(height)]

    def _emit_tile(self, e: Emitter, place: _Place, columns: Dim) -> None:
        lanes, first = self.tiling.lanes, place.panel * self.tiling.columns
        vectors = ceil_div(columns, lanes)
        count = vectors if isinstance(vectors, int) else self.tiling.vectors
        zero = splat(as_expr(0, self.dtype), lanes)
        sums = [[e.variable(zero) for _ in range(count)] for _ in place.rows]
        for row in place.rows:
            for offset in range(0, count * lanes, self.line):
                self.epilogue.prefetch(e, row | {self.parts.column: first + offset})
        self._accumulate(e, place, sums)
        for row, row_sums in zip(place.rows, sums, strict=True):
            for number, total in enumerate(row_sums):
                active = minimum(lanes, columns - number * lanes)
                with e.when(e.within([(0, active)])), e.lanes(lanes, active) as lane:
                    column = first + number * lanes + lane
                    self.epilogue.finish(e, row | {self.parts.column: column}, total)

    def _accumulate(self, e: Emitter, place: _Place, sums: list[list[Variable]]) -> None:
        """Loop along k, with the axes that are contiguous in the left factor as one loop."""
        shape = extents(self.depth_axes)
        split = len(shape) - contiguous_run(self.depth_axes, [self.left.offset])
        run = product(shape[split:])
        unroll = run if isinstance(run, int) and run < 2 * self.parts.unroll else self.parts.unroll
        rest = run % unroll
        with ExitStack() as loops:
            outer = [loops.enter_context(e.loop(extent)) for extent in shape[:split]]
            for first, count, length in ((0, run // unroll, unroll), (run - rest, rest, 1)):
                if count == 0:
                    continue
                with e.loop(count) as step:
                    positions = [first + step * length + i for i in range(length)]
                    indices = [(*outer, *unflatten(p, shape[split:])) for p in positions]
                    self._prefetch(e, place, flatten(indices[0], shape), length)
                    for index in indices:
                        self._step(e, place, index, sums)

    def _step(
        self, e: Emitter, place: _Place, index: Sequence[Dim], sums: list[list[Variable]]
    ) -> None:
        lanes, buffer = self.tiling.lanes, e.buffer(self.panels)
        k = flatten(index, extents(self.depth_axes))
        start = self.panels.offset((*place.batch, place.panel, k, 0))
        vectors: list[Expr] = [
            e.let(Load(buffer.dtype, buffer, start + number * lanes, lanes=lanes))
            for number in range(len(sums[0]))
        ]
        offset = substitute(self.left.offset, dict(zip(self.depth_axes, index, strict=True)))
        for row, row_sums in zip(place.rows, sums, strict=True):
            element = e.let(splat(e.load(self.left.stored, substitute(offset, row)), lanes))
            for vector, total in zip(vectors, row_sums, strict=True):
                e.assign(total, self.parts.multiply_add(element, vector, total))

    def _prefetch(self, e: Emitter, place: _Place, k: Dim, steps: int) -> None:
        """While they share one panel, the tiles of a block each fetch a share of the next."""
        if not self.panels_are_cold:
            return
        columns = self.tiling.columns
        per_block = self.tiling.tiles_per_block
        sharers = per_block if isinstance(per_block, int) else _ASSUMED_SHARERS
        per_step = -(-columns // sharers)
        start = self.panels.offset((*place.batch, place.panel + 1, 0, 0))
        turn = place.in_block % sharers
        share = start + (turn * self.k + k) * per_step
        for ahead in range(
            0, steps * per_step, CACHE_LINE_BYTES // self.panels.type.dtype.itemsize
        ):
            e.emit(Prefetch(e.buffer(self.panels), share + ahead))
