"""Elementwise work, copies and reductions over whole axes, as one fused loop nest.

    parallel for each row:                    # the axes that are kept
      for each reduction, in order:           # such as a softmax's max, and then its sum
        for each element of the row:
          total = combine(total, element)
      for each element of the row:
        store the result

With no reduction, each element is a row. Vectors run along whichever axis is contiguous in memory.
If that one is reduced, each pass ends with a horizontal reduction, and 2 or 4 rows are interleaved
(unroll and jam) to hide the latency of their sums.
"""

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
    natural_order,
    scalar_nest,
    vector_nest,
)
from byoc.lowering.emit.region import KernelList, lower_joined
from byoc.lowering.emit.storage import BufferLayout, Order, row_major
from core_ir.compute import Computed, Joined, Reduce, Tensor
from core_ir.dim import Dim, Symbol, bounds, ceil_div, minimum, product, stride
from core_ir.expr import Expr, apply, as_expr, identity_of, select
from core_ir.loops.builder import splat
from core_ir.shapes import broadcast_index, extents, point_at, size_of
from core_ir.traversal import post_order
from core_ir.types import Shape

_MANY = 16
"""With fewer rows than this, threads gain more from them than one core does."""


def lower_rows(
    kernels: KernelList[Machine], group: FusionGroup, order: Order | None = None
) -> None:
    """Add the kernel of a group. Unless told an order, its result lies as its main input does."""
    root = group.root
    if isinstance(root, Joined):
        lower_joined(kernels, root, copy_into)
        return
    space = IterationSpace.of(kernels.storage, group)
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
    ) -> None:
        self.kernels, self.group, self.space, self.output = kernels, group, space, output
        self.is_whole = start is None
        self.start = start or (0,) * group.root.rank
        self.shape = extents(space.axes)
        order = space.input_order if group.rows else output.order
        varying = [axis for axis in order if self.shape[axis] != 1]
        reduced = group.rows.axes if group.rows else ()
        self.kept = [space.axes[a] for a in varying if a not in reduced]
        self.reduced = [space.axes[a] for a in varying if a in reduced]
        self.reduces_lanes = bool(varying) and varying[-1] in reduced
        self.offsets = [offset for _, offset in space.accesses]
        self.offsets.append(output.offset(broadcast_index(space.index, group.root.shape)))
        dtypes = [layout.type.dtype for layout, _ in space.accesses]
        self.width = kernels.machine.lanes(group.root.dtype, *dtypes)
        self.interleave = 4 if kernels.machine.registers >= 32 else 2

    def emit(self) -> None:
        """Add the group's kernel: a tiled transposition if it is one, and else a loop over rows."""
        if self.group.root.type.size == 0:
            return
        is_parallel = is_worth_threads(product(self.shape))
        writes_once = self.is_whole and not self.group.rows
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

    def _transposition(self) -> Transposition | None:
        if self.group.rows:
            return None
        source = self.space.input_axes, self.space.input_offset
        return as_transposition(*source, self.kept, self.offsets[-1], self.width)

    def _rows(self, e: Emitter, is_parallel: bool) -> Iterator[list[_Row]]:
        """Loop over the rows, and yield those that are interleaved. The last few may be the same.

        A reduction is one long chain of dependent steps, which leaves room for those of other rows.
        """
        count, interleave = size_of(self.kept), self.interleave
        is_plain = self.reduces_lanes and self.width > 1
        is_plain = is_plain and all(stride(o, self.reduced[-1]) in (0, 1) for o in self.offsets)
        if not is_plain or not is_parallel or bounds(count)[1] < _MANY:
            for position in self._nest(e, self.kept, not self.reduces_lanes, is_parallel):
                yield [_Row(position)]
            return
        with e.loop(ceil_div(count, interleave), is_parallel=True) as task:
            numbers = [minimum(task * interleave + n, count - 1) for n in range(interleave)]
            yield [_Row(point_at(self.kept, n)) for n in numbers]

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
        for points in [rows] if root in rows[0].known else self._points(e, rows):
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
        identity = as_expr(identity_of(combiner, dtype), dtype)
        lanes = self.width if self.reduces_lanes else e.width
        totals = [e.variable(splat(identity, lanes)) for _ in rows]
        to_carry = self._worth_carrying(reduction)
        for points in self._points(e, rows):
            found = [self._elements(e, p, [*reduction.sources, *to_carry], carried) for p in points]
            for point, total, (term, *kept) in zip(points, totals, found, strict=True):
                if self.reduces_lanes and (live := e.live_lanes()) is not None:
                    term = select(live, term, identity)
                e.assign(total, apply(combiner, total, term))
                for value in kept:
                    self._store(e, point.position, value)
        results = e.across_lanes(combiner, totals) if self.reduces_lanes else totals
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
        e.store(self.output, tuple(a + b for a, b in zip(self.start, index, strict=True)), value)

    def _points(self, e: Emitter, rows: list[_Row]) -> Iterator[list[_Row]]:
        """Loop along the reduced axes, and yield the current point of each row."""
        for point in self._nest(e, self.reduced, self.reduces_lanes, is_parallel=False):
            yield [_Row({**row.position, **point}, row.known) for row in rows]

    def _nest(
        self, e: Emitter, axes: list[Symbol], has_lanes: bool, is_parallel: bool
    ) -> Iterator[Position]:
        """Loop over `axes`, in vectors if `has_lanes`, and yield their values."""
        if has_lanes:
            run = contiguous_run(axes, self.offsets)
            indices = vector_nest(e, extents(axes), run, self.width, is_parallel=is_parallel)
        else:
            indices = scalar_nest(e, extents(axes), is_parallel=is_parallel)
        for index in indices:
            yield dict(zip(axes, index, strict=True))
