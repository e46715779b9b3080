"""Elementwise work, copies and reductions over whole axes, as one fused loop nest.

    parallel for each row:                    # the axes that are kept
      for each reduction, in order:           # such as a softmax's max, and then its sum
        for each element of the row:
          total = combine(total, element)
      for each element of the row:
        store the result

With no reduction, each element is a row. `row_nests` has the loops, with their vectors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import reduced_axes, weights_under
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.row_nests import RowNest
from byoc.lowering.cpu.transposes import Transposition, as_transposition
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import (
    IterationSpace,
    constantly,
    natural_order,
)
from byoc.lowering.emit.region import KernelList, lower_joined
from byoc.lowering.emit.storage import BufferLayout, Order, row_major
from byoc.lowering.emit.totals import Totals
from core_ir.compute import Computed, Joined, Reduce, Tensor
from core_ir.dim import (
    Dim,
)
from core_ir.expr import Expr, apply, select
from core_ir.shapes import broadcast_index, extents
from core_ir.traversal import post_order
from core_ir.types import Shape

Finish = Callable[[Emitter, Shape, Expr], None]
"""Takes a group's result at an index, in place of a store."""


def lower_rows(
    kernels: KernelList[Machine],
    group: FusionGroup,
    order: Order | None = None,
    space: IterationSpace | None = None,
) -> None:
    """Add the kernel of a group. Unless told an order, its result lies as its main input does."""
    root = group.root
    if isinstance(root, Joined):
        lower_joined(kernels, root, copy_into)
        return
    space = space or IterationSpace.of(kernels.storage, group)
    output = kernels.storage.place(root, order or natural_order(kernels.storage, root, space))
    RowKernel(kernels, group, space, output).emit()
    kernels.storage.record(root, output)


def materialise(kernels: KernelList[Machine], tensor: Tensor, order: Order | None = None) -> None:
    """Put a rearranged operand in memory: at build time if it is constant, else by a kernel."""
    if order is None and (weights := weights_under(tensor)):
        kernels.storage.precompute(tensor, weights)
    else:
        lower_rows(kernels, FusionGroup([tensor]), order or row_major(tensor))


def copy_into(
    kernels: KernelList[Machine], tensor: Tensor, output: BufferLayout, start: Shape | None = None
) -> None:
    """Write all of `tensor` to `output`, from the index `start` on."""
    group = FusionGroup([tensor])
    RowKernel(kernels, group, IterationSpace.of(kernels.storage, group), output, start).emit()


@dataclass(frozen=True)
class _Row:
    """A row, or a point in one, with the values that hold for all of the row."""

    position: Position
    known: dict[Tensor, Callable[[], Expr]] = field(default_factory=dict)


class RowKernel:
    """Emits the loop nest of a group that has no accumulation."""

    def __init__(
        self,
        kernels: KernelList[Machine],
        group: FusionGroup,
        space: IterationSpace,
        output: BufferLayout,
        start: Shape | None = None,
        finish: Finish | None = None,
    ) -> None:
        self.kernels, self.group, self.space, self.output = kernels, group, space, output
        self.is_whole, self.finish = start is None, finish
        self.start = start or (0,) * group.root.rank
        self.shape = extents(space.axes)
        order = space.input_order if group.rows else output.order
        self.offsets = [offset for _, offset in space.accesses]
        if finish is None:
            self.offsets.append(output.offset(broadcast_index(space.index, group.root.shape)))
        dtypes = [layout.type.dtype for layout, _ in space.accesses]
        self.nest = RowNest(
            kernels.machine,
            space,
            [space.axes[axis] for axis in order if self.shape[axis] != 1],
            [space.axes[axis] for axis in (group.rows.axes if group.rows else ())],
            self.offsets,
            kernels.machine.lanes(group.root.dtype, *dtypes),
        )

    def emit(self) -> None:
        """Add the group's kernel: a tiled transposition if it is one, and else a loop over rows."""
        if self.group.root.type.size == 0:
            return
        writes_once = self.is_whole and not self.group.rows and not self.nest.margin
        with self.kernels.kernel(self.output, writes_once=writes_once) as e:
            if tiles := self._transposition():
                tiles.emit(
                    e,
                    lambda at: self._elements(e, _Row(at), [self.group.root], None)[0],
                    partial(self._store, e),
                )
                return
            for rows in self.nest.rows(e):
                self._emit_rows(e, list(map(_Row, rows)))

    def emit_strip(self, e: Emitter, outer: Sequence[Dim], first: Dim, height: int) -> None:
        """Emit `height` rows from `first` on, of the matrix at `outer`, on one thread."""
        count = self.nest.interleave
        assert height % count == 0
        with e.loop(height // count) as step:
            rows = [(*outer, first + step * count + n) for n in range(count)]
            self._emit_rows(e, [_Row(dict(zip(self.space.axes, r, strict=False))) for r in rows])

    def _transposition(self) -> Transposition | None:
        if self.group.rows:
            return None
        source = self.space.input_axes, self.space.input_offset
        return as_transposition(*source, self.nest.kept, self.offsets[-1], self.nest.width)

    def _emit_rows(self, e: Emitter, rows: list[_Row]) -> None:
        """Emit a pass over these rows for each reduction, and then the pass that stores."""
        root = self.group.root
        carried: Tensor | None = None
        for member in self.group.members:
            if self.group.rows and member in self.group.aligned and member.shape != self.shape:
                if reduced_axes(member):
                    values, carried = self._reduce(e, rows, member, carried)
                else:
                    values = [self._elements(e, row, [member], None)[0] for row in rows]
                for row, value in zip(rows, values, strict=True):
                    row.known[member] = constantly(value)
        for points in [rows] if root in rows[0].known else _in_each(rows, self.nest.points(e)):
            values = [self._elements(e, point, [root], carried)[0] for point in points]
            for point, value in zip(points, values, strict=True):
                self._store(e, point.position, value)

    def _reduce(
        self, e: Emitter, rows: list[_Row], reduction: Tensor, carried: Tensor | None
    ) -> tuple[list[Expr], Tensor | None]:
        """Emit a reduction's pass. Returns its totals, and the member that the output holds."""
        assert isinstance(reduction, Computed)
        assert isinstance(reduction.body, Reduce)
        combiner, nest, pieces = reduction.body.combiner, self.nest, self.nest.pieces(len(rows))
        lanes, terms = nest.width if nest.reduces_lanes else e.width, nest.steps // pieces
        totals = Totals(e, combiner, reduction.dtype, terms, lanes=lanes, count=len(rows) * pieces)
        to_carry = self._worth_carrying(reduction)
        for points in _in_each(rows, nest.points(e, totals, pieces)):
            found = [self._elements(e, p, [*reduction.sources, *to_carry], carried) for p in points]
            for number, (point, (term, *kept)) in enumerate(zip(points, found, strict=True)):
                if nest.reduces_lanes and (live := e.live_lanes()) is not None:
                    term = select(live, term, totals.identity)
                totals.add(number, term)
                for value in kept:
                    self._store(e, point.position, value)
        results: Sequence[Expr] = totals.finish()
        if pieces > 1:
            results = [reduce(partial(apply, combiner), results)]
        if nest.reduces_lanes:
            results = e.across_lanes(combiner, results)
        else:
            results = [e.within_groups(combiner, total, nest.group_size) for total in results]
        return list(map(e.let, results)), next(iter(to_carry), carried)

    def _worth_carrying(self, reduction: Tensor) -> list[Tensor]:
        """The member to keep in the output between this pass and the final one, if there is one.

        It is the last that both compute. That saves a softmax its second exp.
        """
        root, members = self.group.root, self.group.members

        def same_pass(tensor: Tensor) -> list[Tensor]:
            return [s for s in tensor.sources if s in self.group.aligned and s.shape == self.shape]

        if root.shape != self.shape:
            return []
        shared = set(post_order([reduction], same_pass)) & set(post_order([root], same_pass))
        return [m for m in members if m in shared and m.dtype == root.dtype][-1:]

    def _elements(
        self, e: Emitter, point: _Row, tensors: list[Tensor], carried: Tensor | None
    ) -> list[Expr]:
        """The elements of `tensors` at a point. That of `carried` is loaded from the output."""

        def from_output() -> Expr:
            index = self.space.index_in(self.group.root, point.position)
            return e.load(self.output, self.output.offset(index))

        with e.given(point.known | ({carried: from_output} if carried else {})):
            return [
                e.element(tensor, self.space.index_in(tensor, point.position)) for tensor in tensors
            ]

    def _store(self, e: Emitter, point: Position, value: Expr) -> None:
        index = self.space.index_in(self.group.root, point)
        index = tuple(a + b for a, b in zip(self.start, index, strict=True))
        if self.finish:
            self.finish(e, index, value)
        else:
            e.store(self.output, index, value)


def _in_each(rows: list[_Row], steps: Iterator[list[Position]]) -> Iterator[list[_Row]]:
    """For each step along a row, its points in all these rows."""
    for points in steps:
        yield [_Row({**row.position, **point}, row.known) for row in rows for point in points]
