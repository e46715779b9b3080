"""Attention for one query or a few, split along the keys so that threads can share it.

    parallel for each query, each group of heads, and each chunk of keys:     # kernel 1
      for each vector of keys, and each head of the group:                    # vectors run along
        scores = K[keys] · query                                              # a key's elements
      weights = exp(scores - their greatest)
      partial = weights @ V[chunk], with that greatest and Σ weights
    parallel for each query and each head:                                    # kernel 2
      store epilogue(the partial sums, rescaled to the greatest of all, over their total weight)

A group's heads use a key while it is in the first-level cache, so the cache of a decoder is read
from memory once. The chunks depend on the sizes alone, never on the number of threads.
"""

import math
from collections.abc import Iterator

from byoc.lowering.cpu.accumulations import Epilogue
from byoc.lowering.cpu.attention_operands import LOWEST, SINGLE, OnlineAttention, greater
from byoc.lowering.cpu.machine import CACHE_LINE_BYTES, Machine
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import largest_divisor, vector_loop
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import Placeholder, Tensor
from core_ir.dim import Dim, ceil_div, evaluate, maximum, minimum, product
from core_ir.expr import Expr, apply, as_expr, multiply_add, select
from core_ir.loops.builder import splat
from core_ir.loops.ir import Buffer, Load, Store, Variable
from core_ir.shapes import unflatten
from core_ir.types import Shape, TensorType

_CHUNK = 128
_MOST_VECTORS = 4
_MOST_MEMBERS = 64
"""Of a group that one task takes. Their scores lie on the stack."""


def lower_few_queries(
    kernels: KernelList[Machine], attention: OnlineAttention, queries: Dim, epilogue: Epilogue
) -> None:
    """Add the two kernels for the first `queries` queries."""
    batch, heads, _, width = attention.shape
    shape = (batch, queries, heads, ceil_div(attention.keys, _CHUNK), width + 2)
    partials = Placeholder(TensorType(SINGLE, shape))
    layout = kernels.storage.place(partials, row_major(partials))
    members = largest_divisor(attention.members, _MOST_MEMBERS)
    grid = (batch, queries, heads // members, shape[3])
    with kernels.kernel(layout) as e, e.loop(product(grid), is_parallel=True) as task:
        _Chunk(e, kernels.machine, attention, layout, members, unflatten(task, grid)).emit()
    with kernels.kernel(epilogue.output) as e, e.loop(product(shape[:3]), is_parallel=True) as task:
        _merge(e, kernels.machine, attention, layout, unflatten(task, shape[:3]), epilogue)


class _Chunk:
    """Emits the work for one query, some heads that share their keys, and a chunk of those."""

    def __init__(
        self,
        e: Emitter,
        machine: Machine,
        attention: OnlineAttention,
        partials: BufferLayout,
        members: int,
        task: Shape,
    ) -> None:
        self.e, self.attention, self.partials, self.members = e, attention, partials, members
        self.batch, self.query, run, self.number = task
        self.head, self.group = run * members, run // (attention.members // members)
        self.lanes, self.registers = machine.lanes(SINGLE), machine.registers
        _, start, end = attention.keys_seen(e, self.batch, self.query, 1)
        self.top = start + self.number * _CHUNK
        self.keys = maximum(minimum(_CHUNK, end - self.top), 0)
        self.scores: Buffer = e.local(SINGLE, members * _CHUNK)

    def emit(self) -> None:
        e, width = self.e, self.attention.width
        with e.loop(ceil_div(self.keys, self.lanes)) as step:
            with e.loop(self.lanes) as n:
                self._prefetch(self.attention.operands[1], self.top + (step + 1) * self.lanes + n)
                self._prefetch(self.attention.operands[2], self.top + step * self.lanes + n)
            with e.loop(self.members) as member:
                self._score(member, step * self.lanes)
        with e.loop(self.members) as member:
            self._weigh(member)
        span = _MOST_VECTORS * self.lanes
        for start in range(0, width, span):
            self._mix(start, min(start + span, width))

    def _score(self, member: Dim, first: Dim) -> None:
        """Store one head's scores for a vector of keys. Those after the last are -inf."""
        e, attention, head = self.e, self.attention, self.head + member
        sums = [self._filled(0) for _ in range(self.lanes)]
        for position in vector_loop(e, attention.depth, self.lanes):
            query = e.let(attention.query(e, self.batch, head, self.query, position))
            for n, total in enumerate(sums):
                key = self.top + minimum(first + n, self.keys - 1)
                grown = multiply_add(
                    query, attention.key(e, self.batch, self.group, key, position), total
                )
                e.assign(
                    total, grown if (live := e.live_lanes()) is None else select(live, grown, total)
                )
        (scores,) = e.folded_lanes("add", sums)
        with e.lanes(self.lanes, minimum(self.lanes, self.keys - first)) as lane:
            if attention.mask:
                scores += attention.bias(e, self.batch, head, self.query, self.top + first + lane)
            if (live := e.live_lanes()) is not None:
                scores = select(live, scores, -math.inf)
            e.emit(Store(self.scores, member * _CHUNK + first, scores))

    def _weigh(self, member: Dim) -> None:
        """Turn one head's scores into weights, and store their greatest and their total."""
        e, most, sums = self.e, self._filled(LOWEST), self._filled(0)
        for _, scores in self._vectors_of_scores(member):
            e.assign(most, greater(scores, most))
        greatest = e.let(e.across_lanes("max", [most])[0])
        for offset, scores in self._vectors_of_scores(member):
            weights = e.let(apply("exp", scores - greatest))
            e.emit(Store(self.scores, offset, weights))
            e.assign(sums, sums + weights)
        for n, value in enumerate((greatest, *e.across_lanes("add", [sums]))):
            e.store(self.partials, self._place(member, self.attention.width + n), value)

    def _vectors_of_scores(self, member: Dim) -> Iterator[tuple[Dim, Expr]]:
        with self.e.loop(ceil_div(self.keys, self.lanes)) as step:
            offset = member * _CHUNK + step * self.lanes
            yield offset, self.e.let(Load(SINGLE, self.scores, offset, lanes=self.lanes))

    def _mix(self, start: int, end: int) -> None:
        """Store these elements of the weighted sums of values, for a few heads at a time."""
        e, spans = self.e, {n: min(self.lanes, end - n) for n in range(start, end, self.lanes)}
        together = largest_divisor(self.members, (self.registers - 2) // len(spans) - 1)
        with e.loop(self.members // together) as run:
            members = [run * together + n for n in range(together)]
            sums = {(m, n): self._filled(0) for m in members for n in spans}
            with e.loop(self.keys) as key:
                weights = {m: e.let(Load(SINGLE, self.scores, m * _CHUNK + key)) for m in members}
                for n, active in spans.items():
                    with e.lanes(self.lanes, active) as lane:
                        value = self.attention.value(
                            e, self.batch, self.group, self.top + key, n + lane
                        )
                    for member, weight in weights.items():
                        e.assign(sums[member, n], multiply_add(weight, value, sums[member, n]))
            for (member, n), total in sums.items():
                with e.lanes(self.lanes, spans[n]) as lane:
                    e.store(self.partials, self._place(member, n + lane), total)

    def _prefetch(self, cache: Tensor, key: Dim) -> None:
        line = CACHE_LINE_BYTES // cache.dtype.itemsize
        for start in range(0, evaluate(cache.shape[3], {}), line):
            self.e.prefetch(*self.e.storage.locate(cache, (self.batch, self.group, key, start)))

    def _place(self, member: Dim, position: Dim) -> Shape:
        return self.batch, self.query, self.head + member, self.number, position

    def _filled(self, value: float) -> Variable:
        return self.e.variable(splat(as_expr(value, SINGLE), self.lanes))


def _merge(
    e: Emitter,
    machine: Machine,
    attention: OnlineAttention,
    partials: BufferLayout,
    task: Shape,
    epilogue: Epilogue,
) -> None:
    """Emit the result of one query and one head, from those of its chunks."""
    (batch, query, head), chunks, width = task, partials.type.shape[3], attention.width

    def partial(chunk: Dim, position: Dim) -> Expr:
        return e.load(partials, partials.offset((*task, chunk, position)))

    greatest = e.variable(as_expr(LOWEST, SINGLE))
    with e.loop(chunks) as chunk:
        e.assign(greatest, greater(e.let(partial(chunk, width)), greatest))
    for position in vector_loop(e, width, machine.lanes(SINGLE)):
        total = e.variable(as_expr(0, SINGLE))
        sums = e.variable(splat(as_expr(0, SINGLE), e.width))
        with e.loop(chunks) as chunk:
            factor = e.let(apply("exp", partial(chunk, width) - greatest))
            e.assign(total, multiply_add(factor, partial(chunk, width + 1), total))
            e.assign(sums, multiply_add(factor, partial(chunk, position), sums))
        at = dict(zip(attention.axes, (batch, head, query, position), strict=True))
        epilogue.finish(e, at, e.let(attention.normalised(sums, total)))
