"""From a region to launches, by the three kernels of a device: by element, by tile and by row.

They only say which loops are parallel, with the axis that is contiguous in memory innermost.
`core_ir.loops.device` then gives those loops to blocks and threads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from byoc.lowering.analysis.fusion import FusionGroup, Rows
from byoc.lowering.analysis.tensor_graph import reduced_axes, tensor_graph
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.nests import IterationSpace, constantly, contiguous_run, natural_order
from byoc.lowering.emit.region import (
    BoundKernel,
    KernelList,
    lower_joined,
    lower_procedure,
    schedule_region,
)
from byoc.lowering.emit.storage import BufferLayout, row_major
from byoc.lowering.emit.totals import BLOCK, Loop, Totals
from core_ir.compute import Computed, Joined, Placeholder, Procedure, Reduce, Tensor
from core_ir.dim import (
    Dim,
    Symbol,
    bounds,
    ceil_div,
    evaluate,
    minimum,
    product,
    proves_at_most,
    stride,
    symbols,
)
from core_ir.expr import Expr, as_expr, select
from core_ir.graph import Constant, Function, Node
from core_ir.loops.device import Geometry, to_host_and_device
from core_ir.loops.ir import Allocate, Buffer, Combine, Kernel, Launch, Load, Store
from core_ir.shapes import extents, point_at, size_of, unflatten
from core_ir.types import Array, Shape, TensorType

TILE = 32
SHORTEST_SHARED = 16
"""A shorter row, or side of a transposition, would leave most of a warp idle."""
MOST_LANES = 8
"""A kernel's code is repeated for each."""
LEAST_TURNS = 16
"""A block that shares a row with others gets at least this many elements for each thread."""
FEWEST_PARTS = 4
"""Sharing a row among fewer blocks would not repay a launch for each pass."""
_Axes = Sequence[Symbol]
_PartLoop = Callable[[Loop, Dim], AbstractContextManager[Dim]]


@dataclass(frozen=True)
class DeviceStep:
    launch: Launch
    kernel: Kernel
    """Its body is one `Grid`."""
    step: BoundKernel
    """`step.call(symbol)` is the call that stands for the launch."""


@dataclass(frozen=True)
class DeviceRegion:
    """A region's launches in order, the constants that they read, and those that they rely on."""

    steps: tuple[DeviceStep, ...]
    constants: Mapping[str, Array]
    baked: frozenset[str]


def lower_for_device(region: Function, geometry: Geometry) -> DeviceRegion:
    """Fuse, schedule and split a region whose ops have definitions, none of them sequential."""
    lowered = schedule_region(region, geometry, _lower_group, _copy_into)
    steps = {f"{region.name}_{n}": step for n, step in enumerate(lowered.steps)}
    modules = to_host_and_device({name: step.kernel for name, step in steps.items()}, geometry)
    launched = tuple(
        DeviceStep(launch, modules.device[launch.kernel], steps[name])
        for name, host in modules.host.items()
        for launch in host.body
        if isinstance(launch, Launch)
    )
    return DeviceRegion(launched, lowered.constants, lowered.baked)


def why_sequential(node: Node) -> str | None:
    """Why a node cannot be spread over threads, if it cannot: it is sequential, or opaque."""
    if node.foreign:
        return node.foreign.reason
    params = dict.fromkeys(x for x in node.inputs if x and not isinstance(x, Constant))
    graph = tensor_graph(Function(node.op, tuple(params), (node,), node.outputs))
    if any(isinstance(tensor, Procedure) for tensor in graph.origins):
        return f"{node.op} is defined by sequential loops, which one thread would have to run"
    return None


def _lower_group(kernels: KernelList[Geometry], group: FusionGroup) -> None:
    root = group.root
    if isinstance(root, Procedure):
        lower_procedure(kernels, root)
    elif isinstance(root, Joined):
        lower_joined(kernels, root, _copy_into)
    else:
        space = _space_of(kernels, group)
        output = _place(kernels, group, space)
        _add_kernel(kernels, group, space, output)
        kernels.storage.record(root, output)


def _place(
    kernels: KernelList[Geometry], group: FusionGroup, space: IterationSpace
) -> BufferLayout:
    """Find memory for a root: in its main input's order, or in that which its reader wants."""
    root, storage = group.root, kernels.storage
    if group.accumulation and len(group.accumulation.factors) > 1:
        return storage.place(root, group.wanted_order or row_major(root))
    return storage.place(root, group.wanted_order or natural_order(kernels.storage, root, space))


def _space_of(kernels: KernelList[Geometry], group: FusionGroup) -> IterationSpace:
    """A group's iteration space. A gathered table or a window counts as its main input.

    That holds even if a list of indices is larger.
    """
    space = IterationSpace.of(kernels.storage, group)
    indirect = [
        (layout, offset)
        for layout, offset in space.accesses
        if any(s.extent is not None and s not in space.axes for s in symbols(offset))
    ]
    return replace(space, accesses=indirect or space.accesses)


def _add_kernel(
    kernels: KernelList[Geometry],
    group: FusionGroup,
    space: IterationSpace,
    output: BufferLayout,
    start: Shape | None = None,
) -> None:
    """Add the kernel that writes the group's root to `output`, from the index `start` on."""
    if group.root.type.size == 0:
        return
    axes = [space.axes[axis] for axis in output.order if space.axes[axis].extent != 1]
    sides = None if group.rows or group.accumulation else _transposed(space, axes, output)
    origin, geometry = start or (0,) * group.root.rank, kernels.machine
    rows = group.rows and _RowPlan.of(group.rows, space, geometry)
    partials: dict[Tensor, BufferLayout] = {}
    if rows and rows.parts > 1:
        for member in filter(reduced_axes, group.members):
            totals = Placeholder(TensorType(member.dtype, (size_of(rows.kept), rows.parts)))
            partials[member] = layout = kernels.storage.place(totals, row_major(totals))
            with kernels.kernel(layout) as e:
                kernel = _GridKernel(e, group, space, layout, origin, geometry)
                kernel.by_row(rows, partials, member)
    with kernels.kernel(output, writes_once=not (start or sides or rows)) as e:
        kernel = _GridKernel(e, group, space, output, origin, geometry)
        if rows:
            kernel.by_row(rows, partials)
        elif sides:
            kernel.by_tile(axes, *sides)
        else:
            kernel.by_element(axes)


def _copy_into(
    kernels: KernelList[Geometry], tensor: Tensor, output: BufferLayout, start: Shape | None = None
) -> None:
    """Add the kernel that writes all of `tensor` to `output`, from the index `start` on."""
    group = FusionGroup([tensor])
    _add_kernel(kernels, group, _space_of(kernels, group), output, start)


def _transposed(
    space: IterationSpace, axes: _Axes, output: BufferLayout
) -> tuple[_Axes, _Axes] | None:
    """The axes that are contiguous in the main input and in the output, if they differ."""
    offsets = [space.input_offset, output.offset(space.index)]
    read, written = (a[len(a) - contiguous_run(a, offsets) :] for a in (space.input_axes, axes))
    if not (_is_long(read) and _is_long(written)) or any(axis in written for axis in read):
        return None
    return (read, written) if stride(space.input_offset, read[-1]) == 1 else None


@dataclass(frozen=True)
class _RowPlan:
    """How the rows of a reduction are visited."""

    kept: _Axes
    along: _Axes
    is_shared: bool
    """Whether a team shares a row: one that is contiguous, or longer than there are rows.
    Otherwise neighbouring threads take neighbouring rows."""
    parts: int
    """How many teams do. If several, each pass is a kernel, which leaves a total for each part."""

    @classmethod
    def of(cls, rows: Rows, space: IterationSpace, geometry: Geometry) -> "_RowPlan":
        axes, reduced = space.input_axes, [space.axes[axis] for axis in rows.axes]
        kept = [axis for axis in axes if axis not in reduced]
        along = [axis for axis in axes if axis in reduced]
        count, length = size_of(kept), size_of(along)
        is_shared = _is_long(along) and (axes[-1] in along or proves_at_most(count, length))
        fewest = evaluate(count, dict.fromkeys(symbols(count), 1))
        most = bounds(length)[1] // (LEAST_TURNS * geometry.threads)
        parts = min(geometry.blocks // max(fewest, 1), most)
        is_known = isinstance(count, int) or isinstance(length, int)
        is_split = is_shared and is_known and parts >= FEWEST_PARTS
        return cls(kept, along, is_shared, parts if is_split else 1)


@dataclass(frozen=True)
class _GridKernel:
    e: Emitter
    group: FusionGroup
    space: IterationSpace
    output: BufferLayout
    start: Shape
    geometry: Geometry

    def by_element(self, axes: _Axes) -> None:
        """Emit a thread for each element or vector, which makes any sliding reduction by itself."""
        width = self._width(axes, self.geometry.threads, self.output)
        with self._visit(self.e.tasks, axes, width, self.output) as point:
            self._store(point, self._element(self.group.root, point))

    def by_tile(self, axes: _Axes, read: _Axes, written: _Axes) -> None:
        """Emit a transposition through shared memory, so that both reads and writes coalesce."""
        e, root = self.e, self.group.root
        others = [axis for axis in axes if axis not in (*read, *written)]
        counts = (*extents(others), ceil_div(size_of(read), TILE), ceil_div(size_of(written), TILE))
        tile = Buffer("tile", root.dtype)
        pitch = TILE + 1  # puts the elements of a column in different banks

        @contextmanager
        def cell(along_read: Dim, along_written: Dim) -> Iterator[tuple[Position, Dim]]:
            i, j = row * TILE + along_read, column * TILE + along_written
            point = dict(zip(others, outer, strict=True)) | point_at(read, i) | point_at(written, j)
            with e.when(e.within([(i, size_of(read)), (j, size_of(written))])):
                yield point, along_written * pitch + along_read

        with e.tasks(product(counts)) as task:
            *outer, row, column = unflatten(task, counts)
            e.emit(Allocate(tile, TILE * pitch))
            with e.tasks(TILE * TILE) as n, cell(n % TILE, n // TILE) as (point, offset):
                e.emit(Store(tile, offset, self._element(root, point)))
            with e.tasks(TILE * TILE) as n, cell(n // TILE, n % TILE) as (point, offset):
                self._store(point, Load(tile.dtype, tile, offset))

    def by_row(
        self, rows: _RowPlan, partials: Mapping[Tensor, BufferLayout], last: Tensor | None = None
    ) -> None:
        """Emit a pass over each row for each reduction, and one that writes.

        One of the `partials` is only combined from its parts. Given a reduction that is to be the
        `last`, it writes the parts of that instead.
        """
        e, root, shape = self.e, self.group.root, extents(self.space.axes)
        per_row = [m for m in self.group.members if m in self.group.aligned and m.shape != shape]
        count, parts = size_of(rows.kept), rows.parts if last or root not in per_row else 1
        width = self._width(rows.along, SHORTEST_SHARED) if rows.is_shared else 1
        known: dict[Tensor, Callable[[], Expr]] = {}
        with e.tasks(count * parts) as task:
            number, part = unflatten(task, (count, parts))
            row, own = point_at(rows.kept, number), partial(self._part, parts, part)
            for member in per_row:
                with e.given(known):
                    if member in partials and member is not last:
                        value = self._combined(member, partials[member], number)
                    elif reduced_axes(member):
                        value = self._reduced(member, rows, row, own, width)
                    else:
                        value = self._element(member, row)
                if member is last:
                    e.store(self.output, (number, part), value)
                    return
                known[member] = constantly(value)
            with e.given(known):
                if root in known:
                    self._store(row, known[root]())
                    return
                loop = partial(own, e.tasks if rows.is_shared else e.loop)
                with self._visit(loop, rows.along, width, self.output) as point:
                    self._store(row | point, self._element(root, row | point))

    def _reduced(
        self, member: Tensor, rows: _RowPlan, row: Position, own: _PartLoop, width: int
    ) -> Expr:
        """Make a pass over a team's own part of a row, and give the total of that."""
        e, combiner = self.e, _combiner(member)
        team, inner = (self.geometry.threads, e.tasks) if rows.is_shared else (1, e.loop)
        terms = ceil_div(size_of(rows.along), width * rows.parts)
        totals = Totals(e, combiner, member.dtype, terms, lanes=width, block=BLOCK * team)
        with self._visit(partial(own, partial(totals.loop, inner=inner)), rows.along, width) as at:
            term, live = self._element(member.sources[0], {**row, **at}), e.live_lanes()
            totals.add(0, term if live is None else select(live, term, totals.identity))
        total = e.variable(*e.across_lanes(combiner, totals.finish()))
        if rows.is_shared:
            e.emit(Combine(total, combiner))
        return e.let(total)

    def _combined(self, member: Tensor, partials: BufferLayout, row: Dim) -> Expr:
        """The total of a row, from those of its parts."""
        e, combiner, parts = self.e, _combiner(member), partials.type.shape[1]
        totals = Totals(e, combiner, member.dtype, parts)
        with e.tasks(parts) as part:
            totals.add(0, e.load(partials, partials.offset((row, part))))
        (total,) = totals.finish()
        e.emit(Combine(total, combiner))
        return e.let(total)

    @contextmanager
    def _part(self, parts: int, part: Dim, loop: Loop, extent: Dim) -> Iterator[Dim]:
        """Open a loop over one of several parts of a range."""
        e, each = self.e, ceil_div(extent, parts)
        with loop(each) as step, e.when(e.within([(position := part * each + step, extent)])):
            yield position if parts == 1 else e.index(as_expr(position), extent)

    def _width(self, axes: _Axes, least: int, written: BufferLayout | None = None) -> int:
        """The lanes of a vector along the last of `axes`, if that leaves `least` of them."""
        space = self.space
        offsets = [space.input_offset, *([written.offset(space.index)] if written else [])]
        if not axes or any(stride(at, axes[-1]) != 1 for at in offsets):
            return 1
        itemsize = max(each.type.dtype.itemsize for each in (self.output, space.largest_input[0]))
        width = min(self.geometry.vector_bytes // itemsize, MOST_LANES)
        if width < 2 or bounds(size_of(axes))[1] < least * width:
            return 1
        # Rows of a fixed length that it does not divide would mostly start between two vectors.
        run = size_of(self._run(axes, written))
        is_uneven = isinstance(run, int) and run % width and run != size_of(space.axes)
        return 1 if is_uneven else width

    def _run(self, axes: _Axes, written: BufferLayout | None) -> _Axes:
        """The last of `axes`, which every access walks as if they were one."""
        offsets = [*(at for _, at in self.space.accesses), *self.space.index_values]
        offsets += [written.offset(self.space.index)] if written else []
        return axes[len(axes) - contiguous_run(axes, offsets) :]

    @contextmanager
    def _visit(
        self, loop: Loop, axes: _Axes, width: int, written: BufferLayout | None = None
    ) -> Iterator[dict[Symbol, Dim]]:
        """Open one loop over all of `axes`, in vectors. The last of a run may be partial."""
        inner = self._run(axes, written) if width > 1 else axes
        outer, length = axes[: len(axes) - len(inner)], size_of(inner)
        counts = size_of(outer), ceil_div(length, width)
        with loop(product(counts)) as position:
            run, step = unflatten(position, counts) if outer else (0, position)
            active = width if length % width == 0 else minimum(width, length - step * width)
            with self.e.lanes(width, active) as lane:
                yield point_at(outer, run) | point_at(inner, step * width + lane)

    def _element(self, tensor: Tensor, point: Position) -> Expr:
        return self.e.element(tensor, self.space.index_in(tensor, point))

    def _store(self, point: Position, value: Expr) -> None:
        index = zip(self.start, self.space.index_in(self.group.root, point), strict=True)
        self.e.store(self.output, tuple(a + b for a, b in index), value)


def _combiner(reduction: Tensor) -> str:
    assert isinstance(reduction, Computed)
    assert isinstance(reduction.body, Reduce)
    return reduction.body.combiner


def _is_long(axes: _Axes) -> bool:
    return bounds(size_of(axes))[1] >= SHORTEST_SHARED
