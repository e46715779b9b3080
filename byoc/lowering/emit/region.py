"""A region's list of kernels, and the driver that has a machine's schedules fill it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from byoc.generated import Argument, KernelCall, NamedConstant, Result
from byoc.lowering.analysis.fusion import FusionGroup, fuse
from byoc.lowering.analysis.tensor_graph import (
    Rewrite,
    TensorGraph,
    Whole,
    is_view,
    permutation,
    tensor_graph,
)
from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.nests import IterationSpace, natural_order
from byoc.lowering.emit.storage import BufferLayout, Order, Storage, row_major
from byoc.support.progress import track
from core_ir.compute import Computed, Joined, Placeholder, Procedure, Readable, Reshaped, Tensor
from core_ir.dim import Dim, Symbol, bounds, substitute
from core_ir.expr import Expr
from core_ir.graph import Function, Origin
from core_ir.loops.analysis import parallel_loop, sizes_in
from core_ir.loops.ir import Block, If, Kernel
from core_ir.shapes import reshape_groups
from core_ir.traversal import post_order
from core_ir.types import Array, Shape

M = TypeVar("M")
"""What describes the machine: a CPU's `Machine`, or a GPU's `Geometry`."""


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel and what it is called on. Its first argument is the one that it writes."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    origins: tuple[Origin, ...]
    is_copy: bool = False
    """Whether it only copies the bytes of a parameter to a result."""
    renamed: Mapping[Symbol, Dim] = field(default_factory=dict)
    """What its sizes are called here, if it was made for another group."""

    def call(self, symbol: str) -> KernelCall:
        kernel = self.kernel
        return KernelCall(
            symbol,
            self.arguments,
            dims=tuple(substitute(size.dim, self.renamed) for size in kernel.sizes),
            origins=self.origins,
            in_place=tuple(
                (0, n) for n, b in enumerate(kernel.buffers) if n and b in kernel.overlapping
            ),
            copies=(0, 1) if self.is_copy else None,
        )


class KernelList(Generic[M]):
    """The kernels of a region so far, and the machine that they are for. Schedules add to it."""

    def __init__(self, storage: Storage, machine: M) -> None:
        self.storage, self.machine = storage, machine
        self.steps: list[BoundKernel] = []
        self.origins: tuple[Origin, ...] = ()

    @contextmanager
    def kernel(self, output: BufferLayout, *, writes_once: bool = False) -> Iterator[Emitter]:
        """Yield an emitter for a new kernel that writes `output`, and add the kernel afterwards.

        If it `writes_once` to each element, it may be able to work in place.
        """
        e = Emitter(self.storage)
        written = e.buffer(output)
        yield e
        spent = [e.buffers[argument] for argument in _overwritable(e, output) if writes_once]
        overlapping = frozenset([written, *spent] if spent else [])
        kernel = Kernel(tuple(e.buffers.values()), sizes_in(e.body), e.body, overlapping)
        self.steps.append(BoundKernel(kernel, tuple(e.buffers), self.origins))

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        """Have the kernels that the block adds do nothing unless a condition on the sizes holds.

        None works in place, as another may have written its result.
        """
        first = len(self.steps)
        yield
        for n, step in enumerate(self.steps[first:], first):
            body: Block = (If(condition, step.kernel.body),)
            if loop := parallel_loop(step.kernel):
                body = (replace(loop, body=(If(condition, loop.body),)),)
            self.steps[n] = replace(step, kernel=Kernel(step.kernel.buffers, sizes_in(body), body))


def _overwritable(e: Emitter, output: BufferLayout) -> set[Argument]:
    """The inputs that the output may overwrite: each element is read only for its replacement."""
    size = (output.type.nbytes, output.type.dtype.itemsize)
    return {
        read.argument
        for read, _ in e.accesses
        if (read.type.nbytes, read.type.dtype.itemsize) == size
        and read.argument not in e.read_elsewhere
        and not isinstance(read.argument, NamedConstant)
    }


@dataclass(frozen=True)
class LoweredRegion:
    """A region's kernels in order, the constants that they read, and those that they rely on."""

    steps: tuple[BoundKernel, ...]
    constants: Mapping[str, Array]
    baked: frozenset[str]


def schedule_region(
    region: Function,
    machine: M,
    lower_group: Callable[[KernelList[M], FusionGroup], None],
    copy: Callable[[KernelList[M], Tensor, BufferLayout], None],
    rewrite: Rewrite | None = None,
    make_groups: Callable[[Sequence[Tensor]], list[FusionGroup]] = fuse,
    whole: Whole | None = None,
) -> LoweredRegion:
    """Fuse a region, and leave the kernels of its groups and its copies to these schedules."""
    graph = tensor_graph(region, rewrite, whole)
    # A result has the bytes of what it was reshaped from, so that can be written in its place.
    bases = [result.source if isinstance(result, Reshaped) else result for result in graph.results]
    computed = {base: n for n, base in enumerate(bases) if not isinstance(base, Placeholder)}
    kernels = KernelList(Storage(graph.params, computed), machine)
    groups = make_groups(list(computed))
    transposed = _fuse_transposed_results(kernels.storage, groups)
    for group in track(groups, "Scheduling kernels"):
        root, kernels.origins = group.root, _origins(graph, group)
        written = kernels.storage.find(transposed[root]) if root in transposed else None
        if written and isinstance(written.argument, Result):
            kernels.storage.record(root, BufferLayout(written.argument, root.type, row_major(root)))
        else:
            lower_group(kernels, group)
    for position, base in enumerate(bases):
        layout = kernels.storage.find(base)
        if layout is None or layout.argument != Result(position):
            kernels.origins = region.producers[region.results[position]].origins
            copy(kernels, base, BufferLayout(Result(position), base.type, row_major(base)))
            if base in graph.params and base.type.size != 0:
                kernels.steps[-1] = replace(kernels.steps[-1], is_copy=True)

    steps = _without_dead_kernels(kernels.steps)
    names = [a.name for step in steps for a in step.arguments if isinstance(a, NamedConstant)]
    constants = {name: kernels.storage.constants[name] for name in names}
    return LoweredRegion(steps, constants, graph.baked | kernels.storage.baked)


def _fuse_transposed_results(
    storage: Storage, groups: Sequence[FusionGroup]
) -> dict[Tensor, Tensor]:
    """Have each group whose root, transposed, is a result write that result itself.
    Returns the root of each such group, by the result."""
    group_of = {group.root: group for group in groups if isinstance(group.root, Computed)}
    roots: dict[Tensor, Tensor] = {}
    for view in list(storage.results):
        if found := _transposed_source(view):
            source, order = found
            if source in group_of and source not in storage.results:
                storage.share_result(view, source, order)
                group_of[source].wanted_order, roots[view] = order, source
    return roots


def _transposed_source(view: Tensor) -> tuple[Tensor, Order] | None:
    """If `view` transposes a tensor, give that and the order of its axes that the view has.
    It looks through a reshape that only merges axes, as a convolution's does its groups."""
    if (order := permutation(view)) is None or view.type.size != view.sources[0].type.size:
        return None
    (source,) = view.sources
    if not isinstance(source, Reshaped):
        return source, order
    merged: dict[int, range] = {}
    for before, after in reshape_groups(source.source.shape, source.shape):
        axes = sorted(range(source.rank)[after], key=lambda axis: source.shape[axis] == 1)
        if not axes or any(source.shape[axis] != 1 for axis in axes[1:]):
            return None
        merged[axes[0]] = range(source.source.rank)[before]
    return source.source, tuple(inner for axis in order for inner in merged.get(axis, ()))


def _origins(graph: TensorGraph, group: FusionGroup) -> tuple[Origin, ...]:
    """The ONNX nodes of a group's members, and of the views that they read through."""

    def views(tensor: Tensor) -> list[Tensor]:
        return [source for source in tensor.sources if is_view(source)]

    members = [member for each in (*group.before, group) for member in each.members]
    tensors = (*members, *post_order(members, views))
    return tuple(dict.fromkeys(origin for t in tensors for origin in graph.origins[t]))


def _without_dead_kernels(steps: Sequence[BoundKernel]) -> tuple[BoundKernel, ...]:
    """Drop the kernels whose results were wanted only by weights that are now precomputed."""
    needed: set[Argument] = set()
    kept = []
    for step in reversed(steps):
        if isinstance(step.arguments[0], Result) or step.arguments[0] in needed:
            needed.update(step.arguments)
            kept.append(step)
    return tuple(reversed(kept))


def lower_joined(kernels: KernelList[M], joined: Joined, copy: Callable[..., None]) -> None:
    """Add a concatenation's kernels: `copy`, the machine's `copy_into`, writes each part."""
    largest = max(joined.parts, key=lambda part: bounds(part.type.size)[1])
    space = IterationSpace.of(kernels.storage, FusionGroup([largest]))
    output = kernels.storage.place(joined, natural_order(kernels.storage, joined, space))
    start: list[Dim] = [0] * joined.rank
    for part in joined.parts:
        copy(kernels, part, output, tuple(start))
        start[joined.axis] += part.shape[joined.axis]
    kernels.storage.record(joined, output)


def lower_procedure(kernels: KernelList[M], procedure: Procedure) -> None:
    """Add the kernel of an op that writes its own loops."""
    layout = kernels.storage.place(procedure, row_major(procedure))
    with kernels.kernel(layout) as e:
        operands: list[Readable] = [_Operand(e, x) for x in procedure.operands]
        if procedure.scratch:
            scratch = Placeholder(procedure.scratch)
            operands.append(_Output(e, kernels.storage.place(scratch, row_major(scratch))))
        procedure.write(e, _Output(e, layout), *operands)
    kernels.storage.record(procedure, layout)


@dataclass(frozen=True)
class _Operand:
    emitter: Emitter
    tensor: Tensor

    def load(self, index: Shape) -> Expr:
        return self.emitter.element(self.tensor, index)


@dataclass(frozen=True)
class _Output:
    emitter: Emitter
    layout: BufferLayout

    def load(self, index: Shape) -> Expr:
        """Load an element now, so that a later store cannot change the value."""
        return self.emitter.let(self.emitter.load(self.layout, self.layout.offset(index)))

    def store(self, index: Shape, value: Expr) -> None:
        self.emitter.store(self.layout, index, value)
