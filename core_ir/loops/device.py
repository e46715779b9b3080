"""The passes that map a kernel to blocks of threads, and split it into host and device code.

A mixed module has kernels whose buffers are in the device's memory, and whose parallel loops are
to run there. Each pass is a pure function of one such kernel. In order:

    split_vectors       leaves vectors only in loads and stores (`core_ir.loops.vectors`)
    bind_loops          gives parallel loops to blocks and threads
    verify_memory       checks that the host and the device each keep to their own memory
    lower_reductions    turns reductions across threads into shuffles, or steps in shared memory
    merge_shared        lays shared buffers out in the one allocation that a launch provides
    insert_barriers     synchronises the threads that share those
    split               outlines each grid, and leaves a launch in its place
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from core_ir.dim import Dim, Symbol, bounds, ceil_div, proves_at_most, symbols
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.expr import apply, as_expr
from core_ir.loops import ir
from core_ir.loops.analysis import (
    dims_in,
    expressions,
    read_in,
    statements,
    without_dead_code,
    written_in,
)
from core_ir.loops.ir import Block, Buffer, For, Grid, If, Kernel, Statement
from core_ir.loops.vectors import split_vectors

__all__ = [
    "Geometry",
    "Split",
    "bind_loops",
    "insert_barriers",
    "lower_reductions",
    "merge_shared",
    "split",
    "to_host_and_device",
    "verify_memory",
]


@dataclass(frozen=True)
class Geometry:
    """What the passes know of a device."""

    warp: int = 32
    """How many threads can exchange values without memory. It is 1 if there are no shuffles."""
    threads: int = 256
    """The size of a block."""
    shared_bytes: int = 48 * 1024
    """The most memory that a block may share."""
    vector_bytes: int = 0
    """The most that a thread can load or store at once, if that is more than one element."""
    blocks: int = 1
    """How many keep the device busy. A reduction of far fewer rows shares each among several."""

    def __post_init__(self) -> None:
        are_powers = self.warp.bit_count() == self.threads.bit_count() == 1
        if not (are_powers and (self.warp == 1 or 1 < self.warp <= self.threads <= self.warp**2)):
            raise OptionError(
                f"{self} needs powers of two, with warp == 1 or warp <= threads <= warp**2"
            )
        if self.vector_bytes not in (0, *(2**n for n in range(7))):
            raise OptionError(f"{self} needs a vector_bytes of 0, or a power of two up to 64")


@dataclass(frozen=True)
class Split:
    host: Mapping[str, Kernel]
    """The mixed module's kernels, with a `Launch` in place of each `Grid`."""
    device: Mapping[str, Kernel]
    """The body of each is one `Grid`."""


def to_host_and_device(mixed: Mapping[str, Kernel], geometry: Geometry) -> Split:
    """Run every pass. Reductions make shared buffers, so they come before those are placed."""
    lowered = {}
    for name, kernel in mixed.items():
        bound = bind_loops(split_vectors(kernel, geometry.vector_bytes), geometry)
        verify_memory(name, bound)
        lowered[name] = insert_barriers(merge_shared(lower_reductions(bound, geometry), geometry))
    return split(lowered)


def bind_loops(kernel: Kernel, geometry: Geometry) -> Kernel:
    """Make a `Grid` of each parallel loop at the top of a kernel. All else is host code.

    Each iteration goes to a team: one thread, a warp or a block. The team's threads take the
    iterations of the parallel loops inside in turn, so that neighbours touch neighbouring memory.
    They all run the code between those loops, but only the first stores.
    """
    body = (_grid(s, geometry) if isinstance(s, For) and s.is_parallel else s for s in kernel.body)
    return replace(kernel, body=tuple(body))


def _grid(loop: For, geometry: Geometry) -> Grid:
    team = _team_size(loop, geometry)
    # Every thread of a block must reach a barrier, so a team that has no shuffles is a block.
    teams = 1 if team > geometry.warp else geometry.threads // team
    block = Symbol("block", ceil_div(loop.extent, teams))
    thread = Symbol("thread", teams * team)
    body = loop.body if team == 1 else _distributed(loop.body, thread.dim % team, team)
    position = block.dim * teams + thread.dim // team
    return Grid(block, thread, team, _iteration(loop, position, body))


def _team_size(loop: For, geometry: Geometry) -> int:
    """How many threads share an iteration of an outer loop.

    One, with no parallel loop inside; a block, where it shares memory or has work for each thread,
    or vectors for most and few iterations; and otherwise a warp. Without shuffles, it is the
    smallest block that covers the work.
    """
    inner = [s.extent for s in statements(loop.body) if isinstance(s, For) and s.is_parallel]
    if not inner:
        return 1
    if any(isinstance(s, ir.Allocate) for s in statements(loop.body)):
        return geometry.threads
    if geometry.warp == 1:
        longest = min(max(bounds(n)[1] for n in inner), geometry.threads)
        return 1 << (max(longest, 1) - 1).bit_length()
    # Of unknown lengths, warps waste less, if there may be enough of them to fill the device.
    are_few = proves_at_most(loop.extent, geometry.threads)
    longest = geometry.threads // 2 if are_few and geometry.vector_bytes else geometry.threads
    is_long = any(n > longest if isinstance(n, int) else are_few for n in inner)
    return geometry.threads if is_long else geometry.warp


def _distributed(body: Block, member: Dim, team: int) -> Block:
    """The body as one member of a team runs it, with its share of each parallel loop."""

    def rule(statement: Statement) -> Block | None:
        match statement:
            case For(index, inner, is_parallel=True):
                turn = Symbol(f"{index.name}_turn", ceil_div(statement.extent, team))
                iteration = _iteration(statement, turn.dim * team + member, inner)
                return (For(turn, iteration, is_parallel=True),)
            case ir.Allocate(buffer, size):
                return (ir.Share(buffer, size),)
            case ir.Store():
                return (If(as_expr(member).eq(0), (statement,)),)
        return None

    return _rewritten(body, rule)


def _iteration(loop: For, position: Dim, body: Block) -> Block:
    """Run `body` as the iteration at `position`, if the loop has one."""
    iteration = (ir.DefineIndex(loop.index, as_expr(position)), *body)
    if proves_at_most(position + 1, loop.extent):
        return iteration
    return (If(as_expr(position) < loop.extent, iteration),)


def lower_reductions(kernel: Kernel, geometry: Geometry) -> Kernel:
    """Replace each `Combine` by shuffles. Several warps pass their totals through shared memory.

    Without shuffles, every step goes through shared memory.
    """
    if geometry.warp == 1:
        return _with_grids(kernel, _with_shared_steps)
    return _with_grids(kernel, lambda grid: _with_shuffles(grid, geometry.warp))


def _with_shared_steps(grid: Grid) -> Grid:
    """Reduce as a butterfly does, in shared memory. Two buffers in turn halve the barriers."""
    thread, team, numbers = grid.thread.dim, grid.team, itertools.count()

    def rule(statement: Statement) -> Block | None:
        if not isinstance(statement, ir.Combine):
            return None
        total, steps = statement.variable, team.bit_length() - 1
        buffers = [Buffer(f"totals{next(numbers)}", total.dtype) for _ in range(min(steps, 2))]
        block: list[Statement] = [ir.Share(buffer, team) for buffer in buffers]
        for step, buffer in zip(range(1, steps + 1), itertools.cycle(buffers)):
            other = ir.Load(total.dtype, buffer, (thread + (team >> step)) % team)
            block.append(ir.Store(buffer, thread, total))
            block.append(ir.Assign(total, apply(statement.combiner, total, other)))
        return tuple(block)

    return replace(grid, body=_rewritten(grid.body, rule))


def _with_shuffles(grid: Grid, warp: int) -> Grid:
    thread, warps, numbers = grid.thread.dim, grid.team // warp, itertools.count()

    def rule(statement: Statement) -> Block | None:
        if not isinstance(statement, ir.Combine):
            return None
        if warps <= 1:
            return _butterfly(statement, grid.team)
        total = statement.variable
        totals = Buffer(f"totals{next(numbers)}", total.dtype)
        return (
            *_butterfly(statement, warp),
            ir.Share(totals, warps),
            If(as_expr(thread % warp).eq(0), (ir.Store(totals, thread // warp, total),)),
            ir.Assign(total, ir.Load(total.dtype, totals, thread % warps)),
            *_butterfly(statement, warps),
        )

    return replace(grid, body=_rewritten(grid.body, rule))


def _butterfly(combine: ir.Combine, width: int) -> Block:
    """A butterfly reduction, which gives each run of `width` threads their total."""
    total = combine.variable
    others = (ir.Exchange(total.dtype, total, width >> n) for n in range(1, width.bit_length()))
    return tuple(ir.Assign(total, apply(combine.combiner, total, other)) for other in others)


def merge_shared(kernel: Kernel, geometry: Geometry) -> Kernel:
    """Lay shared buffers end to end. None reuses another's bytes, which would cost a barrier."""
    return _with_grids(kernel, lambda grid: _with_one_allocation(grid, geometry.shared_bytes))


def _with_one_allocation(grid: Grid, limit: int) -> Grid:
    end = 0

    def place(statement: Statement) -> Block | None:
        nonlocal end
        if not isinstance(statement, ir.Share):
            return None
        itemsize = statement.buffer.dtype.itemsize
        offset = end + -end % itemsize
        end = offset + statement.size * itemsize
        return (replace(statement, offset=offset),)

    body = _rewritten(grid.body, place)
    if end > limit:
        raise UnsupportedError(f"a block needs {end} bytes of shared memory, and may have {limit}")
    return replace(grid, body=body, shared_bytes=end)


def insert_barriers(kernel: Kernel) -> Kernel:
    """Put a barrier between two steps if they touch one shared buffer and either writes it.

    The iterations of a parallel loop are independent, so such a loop is one step.
    """
    return _with_grids(kernel, _with_barriers)


def _with_barriers(grid: Grid) -> Grid:
    return replace(grid, body=_BarrierInserter(grid).block(grid.body, _Touched())[0])


@dataclass(frozen=True)
class _Touched:
    """The shared buffers that have been used since the last barrier."""

    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Touched") -> "_Touched":
        return _Touched(self.read | other.read, self.written | other.written)

    def races_with(self, later: "_Touched") -> bool:
        return bool(self.written & (later.read | later.written) or self.read & later.written)


class _BarrierInserter:
    def __init__(self, grid: Grid) -> None:
        self._shared = frozenset(s.buffer for s in statements(grid.body) if isinstance(s, ir.Share))
        self._varying = {grid.thread}
        for statement in statements(grid.body):
            if isinstance(statement, ir.DefineIndex) and self._may_vary(statement):
                self._varying.add(statement.index)

    def block(self, block: Block, pending: _Touched) -> tuple[Block, _Touched]:
        """A block with its barriers, and what it leaves touched. `pending` precedes it."""
        result: list[Statement] = []
        for statement in block:
            if self._has_steps(statement):
                assert isinstance(statement, For | If)
                nested, pending = self._nested(statement, pending)
                result.append(nested)
                continue
            touched = self._touched(statement)
            if pending.races_with(touched):
                result.append(ir.Barrier())
                pending = _Touched()
            result.append(statement)
            pending = _Touched() if isinstance(statement, ir.Barrier) else pending | touched
        return tuple(result), pending

    def _nested(self, statement: For | If, before: _Touched) -> tuple[Statement, _Touched]:
        # The body may not run at all, and a loop's may follow any part of itself.
        entry = before | self._touched(statement) if isinstance(statement, For) else before
        body, after = self.block(statement.body, entry)
        return replace(statement, body=body), before | after

    def _has_steps(self, statement: Statement) -> bool:
        """Whether barriers belong inside a statement, and not around it."""
        if not isinstance(statement, For | If) or getattr(statement, "is_parallel", False):
            return False
        touched = self._touched(statement)
        has_team_loops = any(isinstance(s, For) and s.is_parallel for s in statements((statement,)))
        if not touched.written or not (has_team_loops or touched.read & touched.written):
            return False
        if self._may_vary(replace(statement, body=())):
            raise UnsupportedError(
                f"{min(b.name for b in touched.written)} needs a barrier in code that "
                "only some threads of a block may reach"
            )
        return True

    def _may_vary(self, statement: Statement) -> bool:
        """Whether threads may get different values for its expressions."""
        reads_data = any(isinstance(x, ir.Variable | ir.Load) for x in expressions((statement,)))
        return reads_data or not self._varying.isdisjoint(symbols(*dims_in((statement,))))

    def _touched(self, statement: Statement) -> _Touched:
        read, written = read_in((statement,)), written_in((statement,))
        return _Touched(self._shared.intersection(read), self._shared.intersection(written))


def verify_memory(name: str, kernel: Kernel) -> None:
    """Check that host code keeps out of the buffers, and device code out of the host's values."""
    host = tuple(s for s in kernel.body if not isinstance(s, Grid))
    grids = tuple(s for s in kernel.body if isinstance(s, Grid))
    for verb, buffers in (("writes", written_in(host)), ("reads", read_in(host))):
        if buffer := next((b for b in buffers if b in kernel.buffers), None):
            raise PluginError(
                f"the host code of {name} {verb} {buffer.name}, which is in the device's memory: "
                "only a parallel loop at the top of a kernel runs on the device"
            )
    variables = (x for x in expressions(grids) if isinstance(x, ir.Variable))
    used = {*read_in(grids), *written_in(grids), *variables}
    for statement in statements(host):
        match statement:
            case ir.Define(own) | ir.Allocate(own) if own in used:
                raise PluginError(f"the device code of {name} uses {own.name}, which is the host's")


def split(mixed: Mapping[str, Kernel]) -> Split:
    """Outline each grid as a kernel of the device, and leave its launch to the host.

    The device's kernels lose their dead code. One that is left with no statements, or has no
    blocks, is not launched.
    """
    host, device = {}, {}
    for name, kernel in mixed.items():
        body: list[Statement] = []
        for position, statement in enumerate(kernel.body):
            if not isinstance(statement, Grid):
                body.append(statement)
            elif statement.blocks != 0 and (code := without_dead_code((statement,))):
                outlined = f"{name}_grid{position}"
                device[outlined] = replace(kernel, body=code)
                body.append(
                    ir.Launch(outlined, statement.blocks, statement.threads, statement.shared_bytes)
                )
        host[name] = replace(kernel, body=tuple(body))
    return Split(host, device)


def _with_grids(kernel: Kernel, change: Callable[[Grid], Grid]) -> Kernel:
    return replace(kernel, body=tuple(change(s) if isinstance(s, Grid) else s for s in kernel.body))


def _rewritten(block: Block, rule: Callable[[Statement], Block | None]) -> Block:
    """Replace each statement that `rule` has an answer for, and look inside the others."""
    result: list[Statement] = []
    for statement in block:
        if (replacement := rule(statement)) is not None:
            result += replacement
        elif isinstance(statement, For | If):
            result.append(replace(statement, body=_rewritten(statement.body, rule)))
        else:
            result.append(statement)
    return tuple(result)
