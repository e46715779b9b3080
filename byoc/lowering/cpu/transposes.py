"""A tiled transposition, for elementwise work whose result and input lie in different orders.

    parallel for the other axes:
      for each tile along the input's contiguous axes:
        for each tile along the output's:
          compute `side` vectors along the input
          transpose them in registers              # log2(side) rounds of shuffles
          store `side` vectors along the output

Gathering lane by lane would use one element of each cache line. Where an open size turns out to be
shorter than a tile's side, elements are moved one by one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import contiguous_run, is_worth_threads, scalar_nest, tile_start
from core_ir.dim import Dim, Symbol, bounds, ceil_div, minimum, product, stride
from core_ir.expr import Expr
from core_ir.loops.builder import shuffle, splat
from core_ir.shapes import extents, point_at, size_of

_SMALLEST_SIDE = 4


@dataclass(frozen=True)
class Transposition:
    """A kernel's axes, split into the input's contiguous run, the output's, and the rest."""

    outer: Sequence[Symbol]
    read_along: Sequence[Symbol]
    written_along: Sequence[Symbol]
    side: int

    def emit(
        self,
        e: Emitter,
        element: Callable[[Position], Expr],
        store: Callable[[Position, Expr], None],
    ) -> None:
        """Emit the loop over tiles. `element` computes a vector, and `store` writes one."""
        side, runs = self.side, (self.read_along, self.written_along)
        sizes = [size_of(run) for run in runs]
        grid = (*extents(self.outer), *(ceil_div(size, side) for size in sizes))
        is_parallel = is_worth_threads(product(grid) * side * side)
        for *outer, read_tile, written_tile in scalar_nest(e, grid, is_parallel=is_parallel):
            row = dict(zip(self.outer, outer, strict=True))
            fits = e.within([(side - 1, size) for size in sizes])
            with e.when(fits):
                read = tile_start(e, read_tile, side, sizes[0])
                written = tile_start(e, written_tile, side, sizes[1])
                with e.lanes(side, side) as lane:
                    points = [self._at(row, read + lane, written + n) for n in range(side)]
                    vectors = transposed_square(
                        e, [e.let(splat(element(at), side)) for at in points]
                    )
                    for n, vector in enumerate(vectors):
                        store(self._at(row, read + n, written + lane), vector)
            if fits is not None:
                read, written = read_tile * side, written_tile * side
                with (
                    e.when(~fits),
                    e.loop(minimum(side, sizes[0] - read)) as i,
                    e.loop(minimum(side, sizes[1] - written)) as j,
                ):
                    at = self._at(row, read + i, written + j)
                    store(at, element(at))

    def _at(self, row: Position, read: Dim, written: Dim) -> Position:
        return {**row, **point_at(self.read_along, read), **point_at(self.written_along, written)}


def as_transposition(
    input_axes: Sequence[Symbol],
    input_offset: Dim,
    output_axes: Sequence[Symbol],
    output_offset: Dim,
    width: int,
) -> Transposition | None:
    """Recognise a transposition that is large enough to tile. Axes are in each side's own order."""
    if not input_axes or stride(input_offset, input_axes[-1]) != 1:
        return None
    written = list(output_axes[-contiguous_run(output_axes, [output_offset, input_offset]) :])
    if input_axes[-1] in written:
        return None
    others = [axis for axis in input_axes if axis not in written]
    read = others[-contiguous_run(others, [input_offset, output_offset]) :]
    if (
        limit := min(width, *(bounds(size_of(run))[1] for run in (read, written)))
    ) < _SMALLEST_SIDE:
        return None
    outer = [axis for axis in others if axis not in read]
    return Transposition(outer, read, written, side=1 << (limit.bit_length() - 1))


def transposed_square(e: Emitter, vectors: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors, by swapping off-diagonal blocks of side 1, 2, 4 and so on."""
    side, block = len(vectors), 1
    while block < side:
        low = tuple(i + side - block if i & block else i for i in range(side))
        high = tuple(i + block for i in low)
        for i in range(side):
            if not i & block:
                pair = (vectors[i], vectors[i + block])
                vectors[i], vectors[i + block] = (e.let(shuffle(pair, p)) for p in (low, high))
        block *= 2
    return vectors
