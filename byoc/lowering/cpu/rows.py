"""Elementwise work, copies and reductions over whole axes, as one fused loop nest.

    parallel for each row:                    # the axes that are kept
      for each reduction, in order:           # such as a softmax's max, and then its sum
        for each element of the row:
          total = combine(total, element)
      for each element of the row:
        store the result

With no reduction, each element is a row. Vectors run along whichever axis is contiguous in memory.
If that one is reduced, each pass ends with a horizontal reduction, and 2 or 4 rows are interleaved
(unroll and jam) to hide the latency of their sums. If it is kept, a few neighbouring vectors are
interleaved, so that each step along the rows reads several whole cache lines. If it is reduced but
much shorter than a vector, as the channels of a group are, several rows share each vector.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import reduced_axes, weights_under
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.transposes import Transposition, as_transposition
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import (
    IterationSpace,
    constantly,
    contiguous_run,
    is_worth_threads,
    jammed_nest,
    natural_order,
    peeled_vector_loop,
    scalar_nest,
    vector_loop,
    vector_nest,
)
from byoc.lowering.emit.region import KernelList, lower_joined
from byoc.lowering.emit.storage import BufferLayout, Order, row_major
from byoc.lowering.emit.totals import Totals
from core_ir.compute import Computed, Joined, Reduce, Tensor
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    ceil_div,
    minimum,
    product,
    proves_at_most,
    stride,
    substitute,
)
from core_ir.expr import Expr, select
from core_ir.shapes import broadcast_index, extents, point_at, size_of
from core_ir.traversal import post_order
from core_ir.types import Shape

_MANY = 16
"""With fewer rows than this, threads gain more from them than one core does."""
_SHORT_ROW = 128
"""A shorter row takes less time than the divisions by open sizes that would find it."""
_FEWEST_STRIPS = 4
"""Vectors are interleaved only while that leaves threads this many strips of columns."""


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
        varying = [axis for axis in order if self.shape[axis] != 1]
        reduced = group.rows.axes if group.rows else ()
        self.kept = [space.axes[a] for a in varying if a not in reduced]
        self.reduced = [space.axes[a] for a in varying if a in reduced]
        self.offsets = [offset for _, offset in space.accesses]
        if finish is None:
            self.offsets.append(output.offset(broadcast_index(space.index, group.root.shape)))
        dtypes = [layout.type.dtype for layout, _ in space.accesses]
        self.width = kernels.machine.lanes(group.root.dtype, *dtypes)
        self.interleave = 4 if kernels.machine.registers >= 32 else 2
        self.group_size = self._group_size([space.axes[a] for a in varying])
        """How many neighbouring lanes belong to one row."""
        if self.group_size > 1:
            self.kept.append(self.reduced.pop())
        self.reduces_lanes = bool(varying) and space.axes[varying[-1]] in self.reduced
        self.margin = self._margin()

    def emit(self) -> None:
        """Add the group's kernel: a tiled transposition if it is one, and else a loop over rows."""
        if self.group.root.type.size == 0:
            return
        is_parallel = is_worth_threads(product(self.shape))
        writes_once = self.is_whole and not self.group.rows and not self.margin
        with self.kernels.kernel(self.output, writes_once=writes_once) as e:
            if tiles := self._transposition():
                tiles.emit(
                    e,
                    lambda at: self._elements(e, _Row(at), [self.group.root], None)[0],
                    partial(self._store, e),
                )
                return
            for rows in self._rows(e, is_parallel):
                self._emit_rows(e, rows)

    def emit_strip(self, e: Emitter, outer: Sequence[Dim], first: Dim, height: int) -> None:
        """Emit `height` rows from `first` on, of the matrix at `outer`, on one thread."""
        assert height % self.interleave == 0
        with e.loop(height // self.interleave) as step:
            rows = [(*outer, first + step * self.interleave + n) for n in range(self.interleave)]
            self._emit_rows(e, [_Row(dict(zip(self.space.axes, r, strict=False))) for r in rows])

    def _group_size(self, axes: list[Symbol]) -> int:
        """The extent of the innermost axis, if it is reduced and several such fill a vector."""
        match axes:
            case [*_, outer, Symbol(extent=int(size)) as inner] if 0 < size < self.width:
                is_grouped = outer in self.kept and inner in self.reduced and self.width % size == 0
                if is_grouped and contiguous_run([outer, inner], [self.space.input_offset]) == 2:
                    return size
        return 1

    def _margin(self) -> int:
        """How far from each end of the vector axis the input is read out of line, as by a mirror.

        The guess is half of what the axis is longer than the input's rows, or else all of that.
        """
        if self.group.rows or not self.kept or self.width == 1:
            return 0
        axis, extent = self.kept[-1], size_of(self.kept[-1:])
        for layout, offset in self.space.accesses:
            if stride(offset, axis) is not None or not layout.order:
                continue
            added = extent - layout.type.shape[layout.order[-1]]
            for margin in (-(-added // 2), added) if isinstance(added, int) and added > 0 else ():
                between = Symbol("between", extent - 2 * margin)
                if stride(substitute(offset, {axis: margin + between.dim}), between) == 1:
                    return margin
        return 0

    def _transposition(self) -> Transposition | None:
        if self.group.rows:
            return None
        source = self.space.input_axes, self.space.input_offset
        return as_transposition(*source, self.kept, self.offsets[-1], self.width)

    def _rows(self, e: Emitter, is_parallel: bool) -> Iterator[list[_Row]]:
        """Loop over the rows, and yield those that are interleaved. The last few may be the same.

        A reduction is one long chain of dependent steps, which leaves room for those of other rows.
        """
        if not self.reduces_lanes:
            for indices in self._vectors_of_rows(e, is_parallel):
                yield [_Row(dict(zip(self.kept, index, strict=True))) for index in indices]
            return
        count, interleave = size_of(self.kept), self.interleave
        is_plain = all(stride(offset, self.reduced[-1]) in (0, 1) for offset in self.offsets)
        if self.width == 1 or not is_plain or not is_parallel or bounds(count)[1] < _MANY:
            for index in scalar_nest(e, extents(self.kept), is_parallel=is_parallel):
                yield [_Row(dict(zip(self.kept, index, strict=True)))]
            return
        outer = self._plain_outer_axes()
        inner = self.kept[len(outer) :]
        grid = (*extents(outer), ceil_div(size_of(inner), interleave))
        for *shared, step in scalar_nest(e, grid, is_parallel=True):
            numbers = [
                minimum(step * interleave + n, size_of(inner) - 1) for n in range(interleave)
            ]
            at = dict(zip(outer, shared, strict=True))
            yield [_Row(at | point_at(inner, n)) for n in numbers]

    def _plain_outer_axes(self) -> list[Symbol]:
        """The kept axes that interleaved rows have in common, so as to spare divisions."""
        split = len(self.kept) - self._run(self.kept)
        is_short = proves_at_most(size_of(self.reduced), _SHORT_ROW)
        is_open = not isinstance(size_of(self.kept[split:]), int)
        return self.kept[:split] if is_short and is_open else []

    def _vectors_of_rows(self, e: Emitter, is_parallel: bool) -> Iterator[list[Shape]]:
        """Loop over the rows with one in each lane, and yield the vectors that are interleaved."""
        shape, run, width = extents(self.kept), self._run(self.kept), self.width
        if self.margin:
            for index in scalar_nest(e, shape[:-1], is_parallel=is_parallel):
                for position in peeled_vector_loop(e, shape[-1], self.margin, width):
                    yield [(*index, position)]
            return
        if self.group_size > 1:
            run = max(run, 2)
        passes = sum(bool(reduced_axes(member)) for member in self.group.members)
        in_run = bounds(product(shape[-run:]))[1] // width
        in_all = in_run * math.prod(extent for extent in shape[:-run] if isinstance(extent, int))
        count = min(in_run, in_all // _FEWEST_STRIPS, self.interleave * (2 if passes == 1 else 1))
        if count > 1 and width > 1 and bounds(size_of(self.reduced))[1] >= _MANY:
            yield from jammed_nest(e, shape, run, width, count, is_parallel=is_parallel)
        else:
            for index in vector_nest(e, shape, run, width, is_parallel=is_parallel):
                yield [index]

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
        for points in [rows] if root in rows[0].known else self._points(e, rows, None):
            values = [self._elements(e, point, [root], carried)[0] for point in points]
            for point, value in zip(points, values, strict=True):
                self._store(e, point.position, value)

    def _reduce(
        self, e: Emitter, rows: list[_Row], reduction: Tensor, carried: Tensor | None
    ) -> tuple[list[Expr], Tensor | None]:
        """Emit a reduction's pass. Returns its totals, and the member that the output holds."""
        assert isinstance(reduction, Computed)
        assert isinstance(reduction.body, Reduce)
        combiner, dtype = reduction.body.combiner, reduction.dtype
        lanes = self.width if self.reduces_lanes else e.width
        terms = ceil_div(size_of(self.reduced), self.width if self.reduces_lanes else 1)
        totals = Totals(e, combiner, dtype, terms, lanes=lanes, count=len(rows))
        to_carry = self._worth_carrying(reduction)
        for points in self._points(e, rows, totals):
            found = [self._elements(e, p, [*reduction.sources, *to_carry], carried) for p in points]
            for number, (point, (term, *kept)) in enumerate(zip(points, found, strict=True)):
                if self.reduces_lanes and (live := e.live_lanes()) is not None:
                    term = select(live, term, totals.identity)
                totals.add(number, term)
                for value in kept:
                    self._store(e, point.position, value)
        if self.reduces_lanes:
            results = e.across_lanes(combiner, totals.finish())
        else:
            results = [e.within_groups(combiner, t, self.group_size) for t in totals.finish()]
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

    def _points(self, e: Emitter, rows: list[_Row], totals: Totals | None) -> Iterator[list[_Row]]:
        """Loop along the reduced axes, by the blocks of `totals`. Yields the point of each row."""
        split = len(self.reduced) - (self._run(self.reduced) if self.reduces_lanes else 0)
        outer, inner = self.reduced[:split], self.reduced[split:]
        shape, steps = extents(outer), ceil_div(size_of(inner), self.width)
        for index in totals.nest(shape, steps) if totals else scalar_nest(e, shape):
            point = dict(zip(outer, index, strict=True))
            loop = totals.loop if totals else None
            for position in vector_loop(e, size_of(inner), self.width, loop) if inner else [0]:
                at = point | point_at(inner, position)
                yield [_Row({**row.position, **at}, row.known) for row in rows]

    def _run(self, axes: list[Symbol]) -> int:
        """How many of the last axes a vector may run along as if they were one."""
        return contiguous_run(axes, [*self.offsets, *self.space.index_values])
