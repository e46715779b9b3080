"""Attention with an online softmax, as in FlashAttention: no score is stored, and K and V are read
where they lie. Blocks of keys that a causal flag, a window or a length hides are skipped.

    parallel for each head, and each vector or two of queries:      # a query in each lane
      transpose the queries onto the stack
      for each block of keys:
        scores = K[block] @ queries                                 # register tiles, as in `gemm`
        weights = exp(scores - the greatest score so far)
        sums = sums * what the greatest has grown by + V[block]' @ weights
      store epilogue(sums / Σ weights)

A few queries would leave most lanes empty, so `flash_decoding` takes those. See Dao,
"FlashAttention-2" (2023).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.cpu.accumulations import Epilogue
from byoc.lowering.cpu.attention_operands import LOWEST, SINGLE, OnlineAttention, greater
from byoc.lowering.cpu.flash_decoding import lower_few_queries
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.register_tiles import VectorRows, add_outer_product
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.cpu.transposes import transposed_square
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.region import KernelList
from core_ir.compute import pointwise
from core_ir.dim import Dim, ceil_div, minimum, one_if_at_most, product, proves_at_most
from core_ir.expr import Expr, apply, as_expr, multiply_add, select
from core_ir.loops.builder import splat, vector
from core_ir.loops.ir import Load, Store, Variable
from core_ir.shapes import unflatten
from core_ir.types import DType

_FEW_QUERIES = 4
_KEYS = 96
"""Of a block. The heights of the tiles divide it."""
_VECTORS = 2
_UNROLL = 2


def lower_online_attention(
    kernels: KernelList[Machine], group: FusionGroup, attention: OnlineAttention
) -> None:
    """Add the kernels for few queries, for many, or both, of which a run then takes one kind."""
    epilogue = Epilogue(kernels, group, attention, attention.axes[3])
    queries = attention.shape[2]
    is_few = one_if_at_most(queries, _FEW_QUERIES)
    if is_few != 0:
        lower_few_queries(kernels, attention, minimum(queries, _FEW_QUERIES) * is_few, epilogue)
    if is_few != 1:
        if (mask := attention.mask) and mask.shape[2] != 1:
            with kernels.only_if(as_expr(queries) > _FEW_QUERIES):
                materialise(kernels, mask := pointwise(lambda x: x, mask), (0, 1, 3, 2))
            attention = replace(attention, mask=mask)
        with kernels.kernel(epilogue.output) as e:
            _emit_many(e, kernels.machine, attention, 1 - is_few, epilogue)
    kernels.storage.record(group.root, epilogue.output)


def _emit_many(
    e: Emitter, machine: Machine, attention: OnlineAttention, runs: Dim, epilogue: Epilogue
) -> None:
    batch, heads, queries, _ = attention.shape
    lanes = machine.lanes(SINGLE)
    grid = (batch, heads, ceil_div(queries, _VECTORS * lanes))
    with e.loop(product(grid) * runs, is_parallel=True) as task:
        *outer, number = unflatten(task, grid)
        first = number * _VECTORS * lanes
        count = minimum(_VECTORS * lanes, queries - first)
        for vectors in range(1, _VECTORS + 1):
            is_more = proves_at_most(vectors * lanes + 1, count)
            if not (is_more or proves_at_most(count, (vectors - 1) * lanes)):
                with e.when(as_expr(ceil_div(count, lanes)).eq(vectors)):
                    _Strip(e, machine, attention, outer, first, count, vectors).emit(epilogue)


class _Strip:
    """Emits the work for some vectors of one head's queries. Buffers have a row of them for each
    element of a query, each key of a block, and each element of a result."""

    def __init__(
        self,
        e: Emitter,
        machine: Machine,
        attention: OnlineAttention,
        outer: Sequence[Dim],
        first: Dim,
        count: Dim,
        vectors: int,
    ) -> None:
        self.e, self.attention, self.first, self.count = e, attention, first, count
        self.batch, self.head = outer
        self.group = self.head // attention.members
        self.lanes, self.vectors = machine.lanes(SINGLE), range(vectors)
        self.rows = VectorRows(vectors, self.lanes)
        self.height = 8 if machine.registers >= 32 else 6
        self.queries, self.scores, self.sums = (
            e.local(SINGLE, (rows + -rows % self.lanes) * vectors * self.lanes)
            for rows in (attention.depth, _KEYS, attention.width)
        )

    def emit(self, epilogue: Epilogue) -> None:
        e, attention = self.e, self.attention
        self._transpose_queries()
        with e.loop(ceil_div(attention.width, self.lanes) * self.lanes) as row:
            self.rows.store(e, self.sums, row, self.rows.filled(e, 0))
        greatest, totals = self.rows.filled(e, LOWEST), self.rows.filled(e, 0)
        place, start, end = attention.keys_seen(e, self.batch, self.first, self.count)
        with e.loop(ceil_div(end - start, _KEYS)) as block:
            top = start + block * _KEYS
            keys = minimum(_KEYS, end - top)
            before = list(map(e.let, greatest))
            with e.loop(ceil_div(keys, self.height)) as tile:
                self._score(place, top, tile * self.height, keys, greatest)
            partials = self.rows.filled(e, 0)
            with e.loop(keys) as key:
                scores = self.rows.load(e, self.scores, key)
                weights = [
                    e.let(apply("exp", s - m)) for s, m in zip(scores, greatest, strict=True)
                ]
                self.rows.store(e, self.scores, key, weights)
                for partial, weight in zip(partials, weights, strict=True):
                    e.assign(partial, partial + weight)
            factors = [e.let(apply("exp", a - b)) for a, b in zip(before, greatest, strict=True)]
            for total, factor, partial in zip(totals, factors, partials, strict=True):
                e.assign(total, multiply_add(total, factor, partial))
            whole, rest = divmod(attention.width, self.height)
            with e.loop(whole) as tile:
                self._mix(top, keys, tile * self.height, self.height, factors)
            if rest:
                self._mix(top, keys, whole * self.height, rest, factors)
        self._finish(epilogue, totals)

    def _transpose_queries(self) -> None:
        e, depth = self.e, self.attention.depth
        with e.loop(len(self.vectors)) as number, e.loop(ceil_div(depth, self.lanes)) as step:
            start = step * self.lanes
            with e.lanes(self.lanes, self._active(depth, start)) as lane:
                rows = (minimum(number * self.lanes + n, self.count - 1) for n in range(self.lanes))
                at = ((self.batch, self.head, self.first + row, start + lane) for row in rows)
                square = [e.let(splat(self.attention.query(e, *i), self.lanes)) for i in at]
            for n, column in enumerate(transposed_square(e, square)):
                e.emit(Store(self.queries, self.rows.offset(start + n, number), column))

    def _score(self, place: Dim, top: Dim, row: Dim, keys: Dim, greatest: list[Variable]) -> None:
        """Emit one tile of a block's scores. The last repeats a key rather than be shorter."""
        e, attention = self.e, self.attention
        tile = {n: top + minimum(row + n, keys - 1) for n in range(self.height)}
        sums = [self.rows.filled(e, 0) for _ in tile]
        unroll = math.gcd(attention.depth, _UNROLL)
        with e.loop(attention.depth // unroll) as step:
            for position in (step * unroll + n for n in range(unroll)):
                elements = (
                    attention.key(e, self.batch, self.group, k, position) for k in tile.values()
                )
                add_outer_product(e, elements, self.rows.load(e, self.queries, position), sums)
        for n, key in tile.items():
            scores = [e.let(self._masked(total, place, key, v)) for v, total in enumerate(sums[n])]
            self.rows.store(e, self.scores, row + n, scores)
            for most, score in zip(greatest, scores, strict=True):
                e.assign(most, greater(score, most))

    def _masked(self, score: Expr, place: Dim, key: Dim, number: int) -> Expr:
        e, attention, start = self.e, self.attention, number * self.lanes
        if attention.mask:
            is_last = number == self.vectors[-1]
            active = minimum(self.lanes, self.count - start) if is_last else self.lanes
            with e.lanes(self.lanes, active) as lane:
                score += attention.bias(e, self.batch, self.head, self.first + start + lane, key)
        if not attention.is_causal:
            return score
        queries = vector(*(as_expr(start + lane, DType.INT32) for lane in range(self.lanes)))
        is_seen = queries >= as_expr(key - place, DType.INT32)
        if attention.window:
            is_seen &= queries - as_expr(key - place, DType.INT32) < attention.window
        return select(is_seen, score, -math.inf)

    def _mix(self, top: Dim, keys: Dim, row: Dim, height: int, factors: Sequence[Expr]) -> None:
        """Emit one tile of the sums: rescale it, and add a block of values by their weights."""
        e = self.e
        sums = [self.rows.filled(e, 0) for _ in range(height)]
        with e.loop(keys) as key:
            at = (self.batch, self.group, top + key)
            elements = (self.attention.value(e, *at, row + n) for n in range(height))
            add_outer_product(e, elements, self.rows.load(e, self.scores, key), sums)
        for n, partials in enumerate(sums):
            earlier = self.rows.load(e, self.sums, row + n)
            self.rows.store(
                e, self.sums, row + n, list(map(multiply_add, earlier, factors, partials))
            )

    def _finish(self, epilogue: Epilogue, totals: Sequence[Expr]) -> None:
        e, attention, width = self.e, self.attention, self.attention.width
        with e.loop(width) as row:
            sums = self.rows.load(e, self.sums, row)
            self.rows.store(e, self.sums, row, list(map(attention.normalised, sums, totals)))
        square = e.local(SINGLE, self.lanes**2)
        with e.loop(len(self.vectors)) as number, e.loop(ceil_div(width, self.lanes)) as step:
            start, top = step * self.lanes, number * self.lanes
            columns = [self.rows.vector(e, self.sums, start + n, number) for n in range(self.lanes)]
            for n, result in enumerate(transposed_square(e, columns)):
                e.emit(Store(square, n * self.lanes, result))
            with e.loop(minimum(self.lanes, self.count - top)) as row:
                result = e.let(Load(SINGLE, square, row * self.lanes, lanes=self.lanes))
                with e.lanes(self.lanes, self._active(width, start)) as lane:
                    index = (self.batch, self.head, self.first + top + row, start + lane)
                    epilogue.finish(e, dict(zip(attention.axes, index, strict=True)), result)

    def _active(self, extent: int, start: Dim) -> Dim:
        return minimum(self.lanes, extent - start) if extent % self.lanes else self.lanes
