"""Patches: the few elements of an image that one register tile reads, copied with their padding.

    if the patch lies inside the image:
      copy each contiguous run
    else, for each pixel of the patch:
      copy its channels if it is inside, and else fill them with the padding

A microkernel then reads a dense box at constant offsets, and tests for no edge.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import NamedTuple

from byoc.generated import Temporary
from byoc.lowering.analysis.tensor_graph import Factor
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import contiguous_run
from byoc.lowering.emit.storage import BufferLayout
from core_ir.dim import Dim, Symbol, evaluate, proves_at_most, stride, substitute, symbols
from core_ir.expr import Expr, as_expr
from core_ir.loops.ir import CopyBytes, Store
from core_ir.shapes import extents, flatten, index_over, size_of
from core_ir.types import DType, TensorType


def scratch(dtype: DType, size: int) -> BufferLayout:
    """Memory in the workspace that one kernel has to itself."""
    type_ = TensorType(dtype, (size,))
    return BufferLayout(Temporary(type_.nbytes), type_, (0,))


class Edge(NamedTuple):
    """The start or the end of one of a tensor's axes."""

    axis: int
    is_end: bool

    def margin(self, factor: Factor) -> Dim:
        """How far the factor's index is from this edge. Beyond it that is negative."""
        index = factor.index[self.axis]
        return factor.tensor.shape[self.axis] - 1 - index if self.is_end else index


def padded_edges(factor: Factor) -> list[Edge]:
    """The edges that a factor may read beyond."""
    axes = range(0 if factor.outside is None else factor.tensor.rank)
    edges = (Edge(axis, is_end) for axis in axes for is_end in (False, True))
    return [edge for edge in edges if not proves_at_most(0, edge.margin(factor))]


@dataclass(frozen=True)
class Patch:
    """The elements of `factor` over `axes`, less its zero point, laid out in the order of those."""

    factor: Factor
    axes: Sequence[Symbol]
    edges: Sequence[Edge]
    memory: BufferLayout

    @property
    def offset(self) -> Dim:
        return flatten(index_over(self.axes), extents(self.axes))

    def gather(self, e: Emitter, at: Position, start: Dim = 0) -> None:
        """Copy the patch at `at`, which gives the factor's other axes, to `start` in its memory."""
        margins = [edge.margin(self.factor) for edge in self.edges]
        is_inside = _none_negative([self._least(margin) for margin in margins], at)
        is_inside = is_inside if isinstance(is_inside, bool) else e.let(is_inside)
        if is_inside is not False:
            with e.when(None if is_inside is True else is_inside):
                self._copy(e, self.axes, at, start)
        if is_inside is not True:
            with e.when(None if is_inside is False else ~is_inside):
                self._copy_with_padding(e, margins, at, start)

    def _least(self, margin: Dim) -> Dim:
        """A margin at the corner of the patch where it is least, or -1 if that is unknown."""
        for axis in self.axes:
            if not isinstance(step := stride(margin, axis), int):
                return -1
            margin = substitute(margin, {axis: 0 if step >= 0 else size_of([axis]) - 1})
        return margin

    def _copy_with_padding(
        self, e: Emitter, margins: Sequence[Dim], at: Position, start: Dim
    ) -> None:
        crossing = [n for n, axis in enumerate(self.axes, 1) if axis in symbols(*margins)]
        split = max(crossing, default=0)
        padding = as_expr(int(self.factor.outside or 0) - self.factor.zero, self.memory.type.dtype)
        with _nest(e, self.axes[:split], at) as pixel:
            has_data = e.let(as_expr(_none_negative(margins, pixel), DType.BOOL))
            with e.when(has_data):
                self._copy(e, self.axes[split:], pixel, start)
            with e.when(~has_data), e.loop(size_of(self.axes[split:])) as n:
                self._store(e, {**pixel, **dict.fromkeys(self.axes[split:], 0)}, start + n, padding)

    def _copy(self, e: Emitter, axes: Sequence[Symbol], at: Position, start: Dim) -> None:
        """Copy elements that are all inside the image: in runs, unless they are converted."""
        factor, dtype = self.factor, self.memory.type.dtype
        layout, offset = e.storage.locate(factor.tensor, factor.index)
        e.read_elsewhere.add(layout.argument)
        is_verbatim = factor.zero == 0 and factor.tensor.dtype == dtype
        if not (is_verbatim and axes and stride(offset, axes[-1]) == 1):
            with _nest(e, axes, at) as point:
                element = e.load(layout, substitute(offset, point))
                self._store(e, point, start, factor.widened(element, DType.INT32).cast(dtype))
            return
        split = len(axes) - contiguous_run(axes, [offset])
        with _nest(e, axes[:split], at) as point:
            first = {**point, **dict.fromkeys(axes[split:], 0)}
            target = e.buffer(self.memory), start + substitute(self.offset, first)
            source = e.buffer(layout), substitute(offset, first)
            e.emit(CopyBytes(target, source, evaluate(size_of(axes[split:]), {})))

    def _store(self, e: Emitter, point: Position, start: Dim, value: Expr) -> None:
        e.emit(Store(e.buffer(self.memory), start + substitute(self.offset, point), value))


def _none_negative(margins: Sequence[Dim], at: Position) -> Expr | bool:
    """The test that no margin is negative at `at`, or its outcome where that is certain."""
    values = [substitute(margin, at) for margin in margins]
    if any(proves_at_most(value, -1) for value in values):
        return False
    tests = [as_expr(value) >= 0 for value in values if not proves_at_most(0, value)]
    return reduce(and_, tests) if tests else True


@contextmanager
def _nest(e: Emitter, axes: Sequence[Symbol], at: Position) -> Iterator[Position]:
    """Loop over `axes`, and yield `at` with their values."""
    with ExitStack() as loops:
        yield {**at, **{axis: loops.enter_context(e.loop(size_of([axis]))) for axis in axes}}
