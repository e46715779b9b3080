"""Iteration spaces, and the loop nests that visit them.

The generators emit a loop and yield its index for the caller to fill the body. They yield again for
each further copy of the body that the nest needs, such as the one for a partial vector.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import reduced_axes
from byoc.lowering.emit.emitter import Emitter, Position
from byoc.lowering.emit.storage import BufferLayout, Order, Storage, row_major
from byoc.lowering.emit.totals import Loop
from core_ir.compute import Tensor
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
    symbols,
)
from core_ir.expr import Expr, as_expr
from core_ir.shapes import broadcast_index, index_over, size_of, unflatten
from core_ir.types import Shape

ENOUGH_TASKS = 16
PARALLEL_ELEMENTS = 8192
"""Less work than this is done before other threads would have picked it up."""


def is_worth_threads(elements: Dim) -> bool:
    return bounds(elements)[1] >= PARALLEL_ELEMENTS


def largest_divisor(number: int, most: int) -> int:
    """The largest factor by which a loop can be split or unrolled with nothing left over."""
    return next(n for n in range(max(most, 1), 0, -1) if number % n == 0)


def scalar_nest(e: Emitter, shape: Shape, *, is_parallel: bool = False) -> Iterator[Shape]:
    """Visit every index. Threads share the fewest outer axes that give them enough to do."""
    shared = 0
    while is_parallel and shared < len(shape) and not _is_enough(shape, shared):
        shared += 1
    with ExitStack() as loops:
        task = loops.enter_context(e.loop(product(shape[:shared]), is_parallel=is_parallel))
        inner = [loops.enter_context(e.loop(extent)) for extent in shape[shared:]]
        yield (*unflatten(task, shape[:shared]), *inner)


def vector_loop(e: Emitter, extent: Dim, width: int, loop: Loop | None = None) -> Iterator[Dim]:
    """Visit `range(extent)` in whole vectors, by `loop` if given, and then a partial vector."""
    whole, rest = extent // width, extent % width
    if whole != 0:
        with (loop or e.loop)(whole) as step, e.lanes(width, width) as lane:
            yield step * width + lane
    if rest != 0:
        with e.when(e.within([(0, rest)])), e.lanes(width, rest) as lane:
            yield whole * width + lane


def unrolled_vector_loop(
    e: Emitter, extent: Dim, width: int, count: int, loop: Loop
) -> Iterator[list[Dim]]:
    """As `vector_loop`, but yield `count` neighbouring vectors at once, and the last singly."""
    length, done = count * width, extent - extent % (count * width) if count > 1 else 0
    if done != 0:
        with loop(extent // length) as step, e.lanes(width, width) as lane:
            yield [step * length + start + lane for start in range(0, length, width)]
    for position in vector_loop(e, extent - done, width, None if count > 1 else loop):
        yield [done + position]


def vector_nest(
    e: Emitter, shape: Shape, run: int, width: int, *, is_parallel: bool = False
) -> Iterator[Shape]:
    """Visit every index, with vectors along the last `run` axes taken as one."""
    outer, inner = shape[: len(shape) - run], shape[len(shape) - run :]
    extent = product(inner)
    has_tasks = proves_at_most(extent, width) or bounds(product(outer))[1] >= ENOUGH_TASKS
    if has_tasks or not is_parallel:
        for index in scalar_nest(e, outer, is_parallel=is_parallel):
            for position in vector_loop(e, extent, width if extent != 1 else 1):
                yield (*index, *unflatten(position, inner))
        return
    steps, rest = ceil_div(extent, width), extent % width
    with e.loop(product(outer) * steps, is_parallel=True) as task:
        *rows, step = unflatten(task, (*outer, steps))
        is_whole = None if rest == 0 else e.let(as_expr(step) < extent // width)
        with e.when(is_whole), e.lanes(width, width) as lane:
            yield (*rows, *unflatten(step * width + lane, inner))
        if is_whole is not None:
            with e.when(~is_whole), e.lanes(width, rest) as lane:
                yield (*rows, *unflatten(extent - rest + lane, inner))


def jammed_nest(
    e: Emitter, shape: Shape, run: int, width: int, count: int, *, is_parallel: bool
) -> Iterator[list[Shape]]:
    """As `vector_nest`, but yield `count` neighbouring vectors at once, and the last singly."""
    outer, inner = shape[: len(shape) - run], shape[len(shape) - run :]
    extent, length = product(inner), count * width
    whole, rest = extent // length, extent % length
    for *index, step in scalar_nest(e, (*outer, ceil_div(extent, length)), is_parallel=is_parallel):
        is_whole = None if rest == 0 else e.let(as_expr(step) < whole)
        with e.when(is_whole), e.lanes(width, width) as lane:
            starts = range(0, length, width)
            yield [(*index, *unflatten(step * length + n + lane, inner)) for n in starts]
        if is_whole is not None:
            with e.when(~is_whole):
                for position in vector_loop(e, rest, width):
                    yield [(*index, *unflatten(whole * length + position, inner))]


def peeled_vector_loop(e: Emitter, extent: Dim, margin: int, width: int) -> Iterator[Dim]:
    """As `vector_loop`, with `margin` elements peeled off each end. The two ends may overlap.

    The algebra can prove that an index between them is at least `margin` from both.
    """
    between, at_ends = extent - 2 * margin, width if margin > 2 else 1
    whole, rest = between // width, between % width
    yield from vector_loop(e, margin, at_ends)
    if whole != 0 and not proves_at_most(between, 0):
        with e.loop(whole) as step, e.lanes(width, width) as lane:
            yield margin + e.index(as_expr(step * width), between - width + 1) + lane
    if rest != 0 and not proves_at_most(between, 0):
        with e.when(e.within([(0, minimum(rest, between))])), e.lanes(width, rest) as lane:
            yield margin + whole * width + lane
    for position in vector_loop(e, margin, at_ends):
        yield extent - margin + position


def contiguous_run(axes: Sequence[Symbol], offsets: Sequence[Dim]) -> int:
    """How many of the last axes every offset walks as if they were one."""
    run = min(1, len(axes))
    while run < len(axes):
        outer, inner = axes[-run - 1], axes[-run]
        for offset in offsets:
            step = stride(offset, inner)
            if step is None or stride(offset, outer) != step * (inner.extent or 0):
                return run
        run += 1
    return run


def memory_order(axes: Sequence[Symbol], offset: Dim) -> list[Symbol]:
    """`axes` from the longest stride to the shortest, as far as their strides are known."""
    steps = [stride(offset, axis) for axis in axes]
    known = {axis: step for axis, step in zip(axes, steps, strict=True) if step}
    if len(known) < len(axes):
        return sorted(axes, key=lambda axis: known.get(axis) == 1)
    return sorted(axes, key=lambda axis: -max(map(abs, bounds(known[axis]))))


def _is_enough(shape: Shape, shared: int) -> bool:
    """Whether the first `shared` axes give threads enough tasks.

    To find its index, a task has to divide by each open size. So fewer tasks will do if that
    spares one, and an open size other than the batch will do if only the last axis is left.
    """
    tasks = math.prod(extent for extent in shape[:shared] if isinstance(extent, int))
    has_open_size = not all(isinstance(extent, int) for extent in shape[1:shared])
    enough = ENOUGH_TASKS * (8 if isinstance(shape[shared], int) else 4)
    return tasks >= enough or (has_open_size and shared == len(shape) - 1)


def tile_start(e: Emitter, tile: Dim, side: int, size: Dim) -> Dim:
    """The first index of a tile. The last overlaps the one before it rather than be shorter."""
    if size % side == 0:
        return tile * side
    return e.index(as_expr(minimum(tile * side, size - side)), size - side + 1)


@dataclass(frozen=True)
class IterationSpace:
    """A group's iteration space, and the memory that one of its points reads."""

    axes: tuple[Symbol, ...]
    accesses: Sequence[tuple[BufferLayout, Dim]]
    index_values: Sequence[Dim]

    @classmethod
    def of(cls, storage: Storage, group: FusionGroup) -> "IterationSpace":
        """The space of a group without an accumulation. A trial emission finds what it reads."""
        shape = group.rows.shape if group.rows else group.root.shape
        axes = tuple(Symbol(f"axis{n}", extent) for n, extent in enumerate(shape))
        index = index_over(axes)
        reductions = [member for member in group.members if reduced_axes(member)]
        probe = Emitter(storage)
        with probe.given({r: constantly(as_expr(0, r.dtype)) for r in reductions}):
            for tensor in (*(r.sources[0] for r in reductions), group.root):
                probe.element(tensor, broadcast_index(index, tensor.shape))
        return cls(axes, probe.accesses, probe.index_values)

    @property
    def index(self) -> Shape:
        return index_over(self.axes)

    def index_in(self, tensor: Tensor, point: Position) -> Shape:
        """The index at a point of a tensor that broadcasts to this space."""
        return tuple(substitute(i, point) for i in broadcast_index(self.index, tensor.shape))

    @property
    def largest_input(self) -> tuple[BufferLayout, Dim]:
        """The access that may read the most elements or, of equals, the most memory."""

        def sizes(access: tuple[BufferLayout, Dim]) -> tuple[int, int]:
            layout, offset = access
            held, visited = (bounds(n)[1] for n in (layout.type.size, size_of(symbols(offset))))
            return min(held, visited), held

        return max(self.accesses, key=sizes)

    @property
    def input_offset(self) -> Dim:
        """Where the largest input is read."""
        return self.largest_input[1] if self.accesses else 0

    @property
    def input_axes(self) -> list[Symbol]:
        """The axes that vary, as they lie in the largest input."""
        return memory_order([axis for axis in self.axes if axis.extent != 1], self.input_offset)

    @property
    def input_order(self) -> Order:
        """The order in memory of the largest input, with the axes of extent 1 first."""
        fixed = [axis for axis in self.axes if axis.extent == 1]
        return tuple(self.axes.index(axis) for axis in (*fixed, *self.input_axes))


def natural_order(storage: Storage, root: Tensor, space: IterationSpace) -> Order:
    """The order in memory for a kernel's root: its main input's, unless it is a region's result."""
    return row_major(root) if root in storage.results else space.input_order


def constantly(value: Expr) -> Callable[[], Expr]:
    return lambda: value
