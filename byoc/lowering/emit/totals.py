"""The running totals of a reduction. A long sum of float32 is blocked, so that it does not drift.

    for each block of terms:
      if it is not the first:
        total, partial = two_sum(total, partial)      # what rounding lost stays in `partial`
      for each term of the block:
        partial += term
    result = total + partial

Added one by one, each term is rounded to the precision of the whole sum so far, and equal terms all
round the same way. This is Kahan's compensated summation of blocks: its error is that of one block,
however many there are. The blocks depend on the sizes alone, and never on the number of threads.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from core_ir.dim import Dim, bounds, ceil_div, minimum, product
from core_ir.expr import Expr, apply, as_expr, identity_of, multiply_add, select
from core_ir.loops.builder import LoopBuilder, splat
from core_ir.loops.ir import Variable
from core_ir.types import DType, Shape

BLOCK = 128
_FEW_BLOCKS = 4
"""A sum of no more stays one plain loop."""

Loop = Callable[[Dim], AbstractContextManager[Dim]]
"""Opens a loop of some extent, and yields its index."""


class Totals:
    """`count` running totals side by side, each of as many as `terms` terms in each of `lanes`."""

    def __init__(
        self,
        e: LoopBuilder,
        combiner: str,
        dtype: DType,
        terms: Dim,
        *,
        lanes: int = 1,
        count: int = 1,
        block: int = BLOCK,
    ) -> None:
        self._e, self._combiner, self._block = e, combiner, block
        self.identity = as_expr(identity_of(combiner, dtype), dtype)
        start = splat(self.identity, lanes)
        self.partials = [e.variable(start) for _ in range(count)]
        drifts = (combiner, dtype) == ("add", DType.FLOAT32) and _most(terms) > _FEW_BLOCKS * block
        self._carried = [e.variable(start) for _ in range(count if drifts else 0)]

    def add(self, number: int, term: Expr, factor: Expr | None = None) -> None:
        """Combine a term, or the product of two factors, into one of the totals."""
        total = self.partials[number]
        self._e.assign(
            total,
            apply(self._combiner, total, term)
            if factor is None
            else multiply_add(term, factor, total),
        )

    @contextmanager
    def loop(self, extent: Dim, each: Dim = 1, inner: Loop | None = None) -> Iterator[Dim]:
        """Open a loop whose iterations add `each` terms. `inner` opens the loop over one block."""
        e, length = self._e, max(self._block // max(_most(each), 1), 1)
        inner = inner or e.loop
        if not self._carried or _most(extent) <= length:
            with inner(extent) as index:
                yield index
            return
        with e.loop(ceil_div(extent, length)) as block:
            with e.when(as_expr(block) > 0):
                self._carry()
            is_even = extent % length == 0
            with inner(length if is_even else minimum(length, extent - block * length)) as index:
                yield block * length + index

    def nest(self, shape: Shape, each: Dim = 1) -> Iterator[Shape]:
        """Visit every index in a nest of such loops."""
        with ExitStack() as loops:
            yield tuple(
                loops.enter_context(self.loop(extent, product(shape[depth + 1 :]) * each))
                for depth, extent in enumerate(shape)
            )

    def finish(self) -> list[Variable]:
        """The totals, once all terms are in. They are left in `partials`."""
        for partial, carried in zip(self.partials, self._carried, strict=False):
            self._e.assign(partial, carried + partial)
        return list(self.partials)

    def _carry(self) -> None:
        e = self._e
        for partial, carried in zip(self.partials, self._carried, strict=True):
            total = e.let(carried + partial)
            e.assign(partial, select(abs(total) < math.inf, partial - (total - carried), 0))
            e.assign(carried, total)


def _most(count: Dim) -> int:
    return bounds(count)[1]
