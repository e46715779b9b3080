"""Loop nests over a tensor's axes.

These generators emit a loop and yield its index for the caller to fill the body. They yield again
for each further copy of the body that the nest needs, such as the one for a partial vector.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from byoc.lowering.emit.emitter import Emitter
from core_ir.dim import Dim, Symbol, bounds, ceil_div, product, proves_at_most, stride
from core_ir.expr import as_expr
from core_ir.shapes import unflatten
from core_ir.types import Shape

ENOUGH_TASKS = 16
PARALLEL_ELEMENTS = 8192
"""Less work than this is done before other threads would have picked it up."""


def is_worth_threads(elements: Dim) -> bool:
    return bounds(elements)[1] >= PARALLEL_ELEMENTS


def scalar_nest(e: Emitter, shape: Shape, *, is_parallel: bool = False) -> Iterator[Shape]:
    """Visit every index. Threads share the fewest outer axes that give them enough to do."""
    shared = 0
    while is_parallel and shared < len(shape) and not _is_enough(product(shape[:shared])):
        shared += 1
    with ExitStack() as loops:
        task = loops.enter_context(e.loop(product(shape[:shared]), is_parallel=is_parallel))
        inner = [loops.enter_context(e.loop(extent)) for extent in shape[shared:]]
        yield (*unflatten(task, shape[:shared]), *inner)


def vector_loop(e: Emitter, extent: Dim, width: int) -> Iterator[Dim]:
    """Visit `range(extent)` in whole vectors, and then in one partial vector."""
    whole, rest = extent // width, extent % width
    if whole != 0:
        with e.loop(whole) as step, e.lanes(width, width) as lane:
            yield step * width + lane
    if rest != 0:
        with e.when(e.within([(0, rest)])), e.lanes(width, rest) as lane:
            yield whole * width + lane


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


def _is_enough(tasks: Dim) -> bool:
    return proves_at_most(8 * ENOUGH_TASKS, tasks)
