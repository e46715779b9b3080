"""Attention as one tensor, for the schedules with an online softmax: which nodes become one, how
its operands are read, and which keys a query sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from byoc.lowering.analysis.tensor_graph import Contraction, is_pointwise
from byoc.lowering.cpu.fused_attention import LONGEST_ROW
from byoc.lowering.emit.emitter import Emitter
from core_ir.compute import Computed, Read, Tensor
from core_ir.dim import Dim, evaluate, maximum, minimum, proves_at_most
from core_ir.expr import Apply, Expr, as_expr, clamp, select
from core_ir.graph import Node
from core_ir.shapes import broadcast_index
from core_ir.types import DType

SINGLE = DType.FLOAT32
LOWEST = float(np.finfo(np.float32).min)
"""The greatest score before there is any. From -inf, a masked score would be NaN away."""
_WIDEST_HEAD = 1024
"""A strip of queries, and one of results, lie on the stack."""


@dataclass(frozen=True, eq=False)
class OnlineAttention(Contraction):
    """An Attention or a GroupQueryAttention. The operands start with q, k and v."""

    mask: Tensor | None
    lengths: Tensor | None
    scale: float
    nan_to_zero: bool
    is_causal: bool = False
    window: int = 0

    @property
    def depth(self) -> int:
        return evaluate(self.operands[0].shape[3], {})

    @property
    def width(self) -> int:
        return evaluate(self.shape[3], {})

    @property
    def members(self) -> int:
        """How many heads share their keys."""
        return evaluate(self.shape[1] // self.operands[1].shape[1], {})

    @property
    def keys(self) -> Dim:
        return self.operands[1].shape[2]

    def query(self, e: Emitter, *index: Dim) -> Expr:
        """An element of `q`, scaled."""
        return e.element(self.operands[0], index).cast(SINGLE) * self.scale

    def key(self, e: Emitter, *index: Dim) -> Expr:
        return e.element(self.operands[1], index).cast(SINGLE)

    def value(self, e: Emitter, *index: Dim) -> Expr:
        return e.element(self.operands[2], index).cast(SINGLE)

    def bias(self, e: Emitter, *index: Dim) -> Expr:
        assert self.mask is not None
        return e.element(self.mask, broadcast_index(index, self.mask.shape)).cast(SINGLE)

    def keys_seen(self, e: Emitter, batch: Dim, first: Dim, count: Dim) -> tuple[Dim, Dim, Dim]:
        """For `count` queries from `first` on: the first's place, and the span that any sees."""
        queries, end = self.shape[2], self.keys
        place = maximum(end - queries, 0) + first
        if self.lengths:
            length = e.let(e.element(self.lengths, (batch,)))
            end = e.index(clamp(length, 0, self.keys), self.keys + 1)
            farthest = self.keys + queries + self.window  # from there on, all places are alike
            place = e.index(clamp(length, queries, farthest) - queries, farthest + 1) + first
        end = minimum(end, place + count) if self.is_causal else end
        return place, minimum(maximum(place + 1 - self.window, 0), end) if self.window else 0, end

    def normalised(self, sum_: Expr, total: Expr) -> Expr:
        """A weighted sum over the total of its weights, which is 0 or NaN if it saw no key."""
        empty = as_expr(0 if self.nan_to_zero else math.nan, SINGLE)
        return select(total > 0, sum_ * (1 / total), select(as_expr(self.keys) > 0, empty, 0))


def greater(score: Expr, greatest: Expr) -> Expr:
    """The greater of the two, in one instruction. A NaN score shows in its weight instead."""
    return select(score > greatest, score, greatest)


def as_online_attention(node: Node, operands: Sequence[Tensor | None]) -> Tensor | None:
    """Define a node so, unless `fused_attention` has a fixed number of keys to work with."""
    if node.op not in ("Attention", "GroupQueryAttention") or node.output.dtype != SINGLE:
        return None
    q, k, v = map(_narrow, filter(None, operands[:3]))
    mask, lengths = (*operands, None, None)[3:5]
    sizes = (q.shape[3], v.shape[3], q.shape[1] // (k.shape[1] or 1))
    fits = all(isinstance(size, int) and 0 < size <= _WIDEST_HEAD for size in sizes)
    has_strips = node.op == "Attention" and proves_at_most(k.shape[2], LONGEST_ROW)
    if has_strips or not fits or 0 in (q.type.size, k.type.size):
        return None
    inputs = tuple(filter(None, (q, k, v, mask, lengths)))
    return OnlineAttention.of(node.output.shape, inputs, mask, lengths, **node.attrs)


def _narrow(x: Tensor) -> Tensor:
    """The float16 that `x` only widens, if it does: a cache is then read where it lies."""
    match x:
        case Computed(body=Apply(_, "cast", (Read(DType.FLOAT16) as read,))) if is_pointwise(x):
            return read.tensor if read.tensor.shape == x.shape else x
    return x
