"""From a region to launches, by the three kernels of a device: by element, by tile and by row.

They only say which loops are parallel, with the axis that is contiguous in memory innermost.
`core_ir.loops.device` then gives those loops to blocks and threads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from byoc.lowering.analysis.fusion import FusionGroup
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
from core_ir.compute import Computed, Joined, Procedure, Reduce, Tensor
from core_ir.dim import Dim, Symbol, bounds, ceil_div, product, proves_at_most, stride, symbols
from core_ir.expr import Expr
from core_ir.graph import Constant, Function, Node
from core_ir.loops.device import Geometry, to_host_and_device
from core_ir.loops.ir import Allocate, Buffer, Combine, Kernel, Launch, Load, Store
from core_ir.shapes import extents, point_at, size_of, unflatten
from core_ir.types import Array, Shape

TILE = 32
SHORTEST_SHARED = 16
"""A shorter row, or side of a transposition, would leave most of a warp idle."""
_Axes = Sequence[Symbol]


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
    with kernels.kernel(output, writes_once=not (start or sides or group.rows)) as e:
        origin = start or (0,) * group.root.rank
        kernel = _GridKernel(e, group, space, output, origin, kernels.machine.threads)
        if group.rows:
            kernel.by_row([space.axes[axis] for axis in group.rows.axes])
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
class _GridKernel:
    e: Emitter
    group: FusionGroup
    space: IterationSpace
    output: BufferLayout
    start: Shape
    threads: int
    """The most that share a row."""

    def by_element(self, axes: _Axes) -> None:
        """Emit a thread for each element, which makes any sliding reduction by itself."""
        with _visit(self.e.tasks, axes) as point:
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

    def by_row(self, reduced_over: _Axes) -> None:
        """Emit a pass over each row for each reduction, and one that writes.

        A team shares a row that is contiguous, or longer than there are rows. Otherwise
        neighbouring threads take neighbouring rows.
        """
        e, root, axes = self.e, self.group.root, self.space.input_axes
        kept = [axis for axis in axes if axis not in reduced_over]
        along = [axis for axis in axes if axis in reduced_over]
        is_shared = _is_long(along) and (
            axes[-1] in along or proves_at_most(size_of(kept), size_of(along))
        )
        loop = e.tasks if is_shared else e.loop
        known: dict[Tensor, Callable[[], Expr]] = {}
        with _visit(e.tasks, kept) as row:
            for member in self.group.members:
                if member in self.group.aligned and member.shape != extents(self.space.axes):
                    with e.given(known):
                        known[member] = constantly(self._of_row(member, row, along, is_shared))
            with e.given(known):
                if root in known:
                    self._store(row, known[root]())
                    return
                with _visit(loop, along) as point:
                    self._store(row | point, self._element(root, row | point))

    def _of_row(self, member: Tensor, row: Position, along: _Axes, is_shared: bool) -> Expr:
        """Compute a member's one value for a whole row, by a pass if it is a reduction."""
        if not reduced_axes(member):
            return self._element(member, row)
        assert isinstance(member, Computed)
        assert isinstance(member.body, Reduce)
        e, combiner = self.e, member.body.combiner
        block, inner = (BLOCK * self.threads, e.tasks) if is_shared else (BLOCK, e.loop)
        totals = Totals(e, combiner, member.dtype, size_of(along), block=block)
        with _visit(partial(totals.loop, inner=inner), along) as point:
            totals.add(0, self._element(member.sources[0], {**row, **point}))
        (total,) = totals.finish()
        if is_shared:
            e.emit(Combine(total, combiner))
        return e.let(total)

    def _element(self, tensor: Tensor, point: Position) -> Expr:
        return self.e.element(tensor, self.space.index_in(tensor, point))

    def _store(self, point: Position, value: Expr) -> None:
        index = zip(self.start, self.space.index_in(self.group.root, point), strict=True)
        self.e.store(self.output, tuple(a + b for a, b in index), value)


@contextmanager
def _visit(loop: Loop, axes: _Axes) -> Iterator[dict[Symbol, Dim]]:
    """One loop over all of `axes`."""
    with loop(size_of(axes)) as position:
        yield point_at(axes, position)


def _is_long(axes: _Axes) -> bool:
    return bounds(size_of(axes))[1] >= SHORTEST_SHARED
