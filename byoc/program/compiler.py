"""Compiling a Program to code for the register machine, with its memory planned for any sizes.

Scratch lies in its device's arena, at offsets that the code computes. Each register has a *cell*,
which grows as needed and serves another register once this one is dead. Control flow hands a tensor
on by exchanging cells. It lends an input or a constant, and copies only what is still needed
elsewhere.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from byoc.program.assembler import Assembler, Label
from byoc.program.machine import Opcode
from core_ir.dim import MAX_SIZE, proves_at_most
from core_ir.types import HOST
from json_runtime.format import failures
from json_runtime.format.executable import CALLEE_SLOTS, Executable, FrameLayout, Service, Slot
from json_runtime.format.program import (
    BindSizes,
    Body,
    Buffer,
    Call,
    Check,
    Close,
    Constant,
    Control,
    Copy,
    If,
    Input,
    Open,
    Output,
    Program,
    Scratch,
    Straight,
    While,
    basic_blocks,
    sizes_of,
    walk,
)
from json_runtime.format.records import from_size
from json_runtime.format.sizes import OVERFLOW, SizeResolver, symbols_in
from json_runtime.memory.planner import ArenaPlanner, register_lives
from json_runtime.module import RuntimeModule

_EQUAL, _AT_MOST = Opcode.JUMP_IF_EQUAL, Opcode.JUMP_IF_AT_MOST
_MEMORY, _CAPACITY, _TENSOR = range(3)
"""The slots of a cell."""
_SERVICE_DIMS = 5
_SMALL_BYTES = 4096
"""Registers of at most this size share cells only with each other, so that theirs stay small."""


def compile_program(program: Program, machine: RuntimeModule) -> Executable:
    """Compile a Program for `machine`, which is the host's module of `byoc.program.machine`."""
    compiler = _Compiler(program)
    layout, asm = compiler.main(), compiler.asm
    return Executable(machine, asm.code(), np.array(asm.frame, "<i8").tobytes(), layout)


@dataclass(frozen=True)
class _Place:
    """Where a buffer lies: at the sum of two slots."""

    base: int
    offset: int
    cell: int | None = None
    """Its cell, if the body that is being compiled may give that away."""
    is_permanent: bool = False
    """Whether it outlasts the run."""

    @property
    def address(self) -> tuple[int, int]:
        return self.base, self.offset


@dataclass(frozen=True)
class _Stack:
    """The rows that a loop has given so far for one of its outputs."""

    output: int
    cell: int | None
    """None in a static program, which has planned its memory."""
    nbytes: int
    row_shape: Sequence[int]


class _Cells:
    """Allocates cells to registers, as a compiler allocates machine registers to values."""

    def __init__(self, asm: Assembler, devices: Sequence[str]) -> None:
        self._asm = asm
        self.by_device: dict[str, list[int]] = {device: [] for device in devices}
        self.arenas = {device: self._new(device) for device in devices}
        self._free: defaultdict[tuple[str, bool], list[int]] = defaultdict(list)
        self._kinds: dict[int, tuple[str, bool]] = {}

    def take(self, buffer: Buffer, device: str | None = None) -> int:
        """Find a cell for a tensor like `buffer`, on its device or on this one."""
        type_ = buffer.type
        kind = (
            device or buffer.device,
            type_.is_static and proves_at_most(type_.nbytes, _SMALL_BYTES),
        )
        cell = self._free[kind].pop() if self._free[kind] else self._new(kind[0])
        self._kinds[cell] = kind
        return cell

    def release(self, cells: Iterable[int | None]) -> None:
        for cell in dict.fromkeys(cells):
            if cell is not None:
                self._free[self._kinds[cell]].append(cell)

    def _new(self, device: str) -> int:
        # On the host even an empty tensor gets memory, so that no kernel is given a null pointer.
        self.by_device[device].append(self._asm.slots(0, -1 if device == HOST else 0, 0))
        return self.by_device[device][-1]


class _Compiler:
    def __init__(self, program: Program) -> None:
        instructions = list(walk(program.instructions))
        calls = [each for each in instructions if isinstance(each, Call)]
        widest = max([_SERVICE_DIMS, *(len(call.dims) + len(call.buffers) for call in calls)])
        self.asm = asm = Assembler(Slot.ARGUMENTS + widest)
        self._program, self._buffers = program, program.buffers
        self._sites = {id(each): site for site, each in enumerate(instructions)}
        self._devices = (HOST, *program.devices)
        self._services = asm.slots(*[0] * CALLEE_SLOTS)
        symbols = dict.fromkeys(call.symbol for call in calls)
        self._callees = {symbol: asm.slots(*[0] * CALLEE_SLOTS) for symbol in symbols}
        self._constants = {i: asm.slots(0) for i in program.positions(Constant)}
        self._inputs, self._outputs = (
            {i: asm.slots(0, *[0] * len(self._buffers[i].shape)) for i in program.positions(kind)}
            for kind in (Input, Output)
        )
        self._cells = _Cells(asm, self._devices)
        self._places = {i: self._permanent(slot) for i, slot in self._constants.items()}
        self._input_symbols = {*symbols_in(size for spec in program.inputs for size in spec.shape)}
        self._countdowns = {id(each): asm.slots(0) for each in instructions if type(each) is While}

    def main(self) -> FrameLayout:
        asm, program = self.asm, self._program
        self._read_input_sizes()
        for countdown in self._countdowns.values():
            asm.emit(Opcode.MOVE, countdown, asm.one)
        if program.is_static:
            self._use_stored_plan()
        inputs = list(map(self._permanent, self._inputs.values()))
        with self._body(Body((*self._inputs,), program.instructions, (*self._outputs,)), inputs):
            asm.emit(Opcode.STOP, 0)
        return FrameLayout(
            self._services,
            tuple(self._callees),
            self._constants,
            tuple(self._inputs.values()),
            tuple(self._outputs.values()),
            tuple(map(tuple, self._cells.by_device.values())),
            asm.sizes,
            tuple(asm.failures),
        )

    # Sizes

    def _read_input_sizes(self) -> None:
        asm, ports = self.asm, list(self._inputs.values())
        extents = [
            (each, ports[each.input] + 1 + each.axis)
            for each in failures.input_extents(self._program.inputs)
        ]
        asm.is_refusing = True
        for each, extent in extents:
            if each.defines:
                asm.require(each.too_long(extent), (_AT_MOST, extent, asm.literal(MAX_SIZE)))
                asm.emit(Opcode.MOVE, asm.symbol(each.defines), extent)
        asm.bind([each.defines for each, _ in extents if each.defines])
        for each, extent in extents:
            if not each.defines:
                expected = asm.size(each.size)
                asm.require(each.mismatch(extent, expected), (_EQUAL, extent, expected))
        asm.is_refusing = False

    def _check(self, check: Check) -> None:
        asm = self.asm
        left, right = asm.size(check.left), asm.size(check.right)
        if not asm.is_new(check.relation, left, right):
            return
        holds = [(_AT_MOST if check.relation in ("<=", "bytes within") else _EQUAL, left, right)]
        hinted = []
        if check.relation == "stretches to":
            holds.append((_EQUAL, left, asm.one))
        elif check.relation == "bytes within":
            hinted = [(_AT_MOST, left, asm.literal(OVERFLOW - 1))]
        elif check.relation == "==":
            open_sizes = (size for size in (check.left, check.right) if isinstance(size, str))
            hinted = [(_EQUAL, asm.size(size), asm.one) for size in open_sizes]
        with asm.unless(*holds):
            asm.require(failures.unmet(check, asm.size, with_hint=False), *hinted)
            if hinted:
                asm.require(failures.unmet(check, asm.size, with_hint=True))

    def _shape(self, buffer: Buffer) -> list[int]:
        """Compute a buffer's extents. One that is negative fails the run."""
        asm, extents = self.asm, list(map(self.asm.size, buffer.shape))
        for size, extent in zip(buffer.shape, extents, strict=True):
            is_open = isinstance(size, str) and asm.is_new("<=", asm.zero, extent)
            if is_open and not proves_at_most(0, from_size(size)):
                message = failures.negative_extent(buffer, asm.size)
                asm.require(message, (_AT_MOST, asm.zero, extent))
        return extents

    def _nbytes(self, buffer: Buffer, alignment: int = 1) -> int:
        """Compute a buffer's bytes, rounded up to a multiple of `alignment`."""
        fixed, factors = buffer.dtype.itemsize, []
        for size, extent in zip(buffer.shape, self._shape(buffer), strict=True):
            if isinstance(size, int):
                fixed *= size
            else:
                factors.append(extent)
        nbytes = self.asm.fold(Opcode.MULTIPLY, [*sorted(factors), self.asm.literal(fixed)])
        return self.asm.aligned(nbytes, alignment) if fixed % alignment else nbytes

    def _assign_sizes(self, control: Control, values: Sequence[tuple[str, int]]) -> None:
        """Put values in the slots of symbols, all at once: one may be another's old value."""
        asm, first = self.asm, self.asm.slots(*[0] * len(values))
        for kept, (size, value) in enumerate(values, first):
            message = failures.out_of_range(control, size, value)
            asm.require(message, (_AT_MOST, asm.zero, value))
            asm.require(message, (_AT_MOST, value, asm.literal(MAX_SIZE)))
            asm.emit(Opcode.MOVE, kept, value)
        for kept, symbol in enumerate(symbols_in(size for size, _ in values), first):
            asm.emit(Opcode.MOVE, asm.symbol(symbol), kept)

    def _bound_extents(
        self, control: Control, outputs: Sequence[int], sources: Sequence[int]
    ) -> list[tuple[str, int]]:
        """Each size that `control` binds in these outputs, with its source's extent there."""
        return [
            (size, self.asm.size(extent))
            for output, source in zip(outputs, sources, strict=True)
            for size, extent in zip(
                *(self._buffers[i].shape for i in (output, source)), strict=True
            )
            if isinstance(size, str) and size in control.binds
        ]

    # Memory

    def _permanent(self, slot: int) -> _Place:
        return _Place(slot, self.asm.zero, is_permanent=True)

    def _in_cell(self, cell: int) -> _Place:
        return _Place(cell + _TENSOR, self.asm.zero, cell)

    def _place(self, position: int) -> _Place:
        return self._places[self._program.root(position)]

    def _use_stored_plan(self) -> None:
        """Give a static program all of its memory at once, since its bodies share it."""
        for device, nbytes in self._program.arenas.items():
            self._reserve(device, self._cells.arenas[device], self.asm.literal(nbytes))
        for position, buffer in enumerate(self._buffers):
            if isinstance(buffer, Scratch):
                arena = self._cells.arenas[buffer.device]
                self._places[position] = _Place(arena, self.asm.literal(buffer.offset))
        self._allocate(self._outputs)

    def _plan_scratch(self, basic_block: Sequence[Straight]) -> None:
        planner = ArenaPlanner(self._program, basic_block)
        for device, buffers in planner.scratch.items():
            arena, (offsets, nbytes) = self._cells.arenas[device], self._offsets(planner, device)
            self._reserve(device, arena, nbytes)
            for position, offset in zip(buffers, offsets, strict=True):
                self._places[position] = _Place(arena, offset)

    def _offsets(self, planner: ArenaPlanner, device: str) -> tuple[list[int], int]:
        """Compute the offsets of a device's scratch as `restack` does, and the bytes of it all."""
        asm, buffers = self.asm, list(planner.scratch[device].values())
        if (stacking := planner.stacking(device)) is None:
            plan = planner.plan(device, SizeResolver({}))
            return list(map(asm.literal, plan.offsets)), asm.literal(plan.nbytes)
        least = min(buffer.alignment for buffer in buffers)
        offsets, ends = [asm.zero] * len(buffers), [asm.zero] * len(buffers)
        for i, below in stacking:
            alignment = buffers[i].alignment
            if below:
                height = asm.fold(Opcode.MAXIMUM, sorted({ends[j] for j in below}))
                offsets[i] = asm.aligned(height, alignment) if alignment > least else height
            ends[i] = asm.compute(Opcode.ADD, offsets[i], self._nbytes(buffers[i], alignment))
        return offsets, asm.fold(Opcode.MAXIMUM, sorted(set(ends)))

    def _allocate(self, positions: Iterable[int]) -> None:
        """Give memory to those of these registers and outputs that have none."""
        asm = self.asm
        for position in (i for i in positions if i not in self._places):
            buffer = self._buffers[position]
            if port := self._outputs.get(position):
                for slot, extent in enumerate(self._shape(buffer), port + 1):
                    asm.emit(Opcode.MOVE, slot, extent)
                with asm.when_zero(port):
                    self._ask(Service.OUTPUT, asm.literal(list(self._outputs).index(position)))
                self._places[position] = self._permanent(port)
            else:
                self._places[position] = self._fill(self._cells.take(buffer), buffer)

    def _fill(self, cell: int, buffer: Buffer, device: str | None = None) -> _Place:
        """Make a cell hold a new tensor like `buffer`, on its device or on this one."""
        self._reserve(device or buffer.device, cell, self._nbytes(buffer))
        self.asm.emit(Opcode.MOVE, cell + _TENSOR, cell + _MEMORY)
        return self._in_cell(cell)

    def _reserve(self, device: str, cell: int, nbytes: int, kept: int | None = None) -> None:
        asm = self.asm
        with asm.unless((_AT_MOST, nbytes, cell + _CAPACITY)):
            self._ask(
                Service.GROW, self._device(device), asm.literal(cell), nbytes, kept or asm.zero
            )

    def _hand_over(
        self, positions: Sequence[int], places: Sequence[_Place], cells: Sequence[int]
    ) -> None:
        """Make each of `cells` hold the tensor of one buffer, all at once."""
        pairs = list(zip(places, cells, strict=True))
        if any(place.cell in cells and place.cell != cell for place, cell in pairs):
            spares = [self._cells.take(self._buffers[position]) for position in positions]
            self._hand_over(positions, places, spares)
            self._hand_over(positions, list(map(self._in_cell, spares)), cells)
            self._cells.release(spares)
            return
        moves = {place.cell: cell for place, cell in pairs if place.cell is not None}
        for position, (place, cell) in zip(positions, pairs, strict=True):
            if place.is_permanent:
                self.asm.emit(Opcode.MOVE, cell + _TENSOR, place.base)
            elif place.cell is None or moves[place.cell] != cell:
                self._duplicate(self._buffers[position], place, cell)
        for source, target in moves.items():
            if source != target:
                self.asm.emit(Opcode.EXCHANGE, source, target)

    def _duplicate(self, buffer: Buffer, place: _Place, cell: int) -> None:
        """Copy a tensor into a cell. A device cannot copy within itself, so that takes the host."""
        target, device, nbytes = self._fill(cell, buffer), buffer.device, self._nbytes(buffer)
        if device == HOST:
            self._copy((HOST, target), (HOST, place), nbytes)
            return
        between = self._fill(self._cells.take(buffer, HOST), buffer, HOST)
        self._copy((HOST, between), (device, place), nbytes)
        self._copy((device, target), (HOST, between), nbytes)
        self._cells.release([between.cell])

    # Calls

    def _device(self, name: str) -> int:
        return self.asm.literal(self._devices.index(name))

    def _ask(self, service: Service, *arguments: int, site: int = -1) -> None:
        dims = self.asm.literal(service.value), *arguments
        self.asm.emit(Opcode.CALL, self._services, site, len(dims), 0, *dims)

    def _copy(
        self, target: tuple[str, _Place], source: tuple[str, _Place], nbytes: int, site: int = -1
    ) -> None:
        """Copy between places, each with its device. One at least is on the host."""
        asm, (to_device, to), (from_device, from_) = self.asm, target, source
        with asm.unless((_EQUAL, nbytes, asm.zero)):
            if to_device == from_device:
                asm.emit(Opcode.COPY, *to.address, *from_.address, nbytes)
                return
            sums = asm.slots(0, 0)
            asm.emit(Opcode.ADD, sums, *to.address)
            asm.emit(Opcode.ADD, sums + 1, *from_.address)
            is_upload = from_device == HOST
            service = Service.UPLOAD if is_upload else Service.DOWNLOAD
            device = self._device(to_device if is_upload else from_device)
            self._ask(service, device, sums, sums + 1, nbytes, site=site)

    def _basic_block(self, basic_block: Sequence[Straight], fresh: Sequence[int]) -> None:
        asm, program = self.asm, self._program
        sizes = dict.fromkeys(size for each in basic_block for size in sizes_of(program, each))
        asm.is_refusing = self._input_symbols.issuperset(symbols_in(sizes))
        for check in (each for each in basic_block if isinstance(each, Check)):
            self._check(check)
        for size in sizes:
            asm.size(size)
        if not program.is_static:
            self._plan_scratch(basic_block)
        self._allocate(fresh)
        for instruction in basic_block:
            self._straight(instruction, self._sites[id(instruction)])
        asm.is_refusing = False

    def _straight(self, instruction: Straight, site: int) -> None:
        match instruction:
            case Call(symbol, buffers, dims):
                operands = [*map(self.asm.size, dims)]
                operands += (slot for i in buffers for slot in self._place(i).address)
                counts = len(dims), len(buffers)
                self.asm.emit(Opcode.CALL, self._callees[symbol], site, *counts, *operands)
            case Copy(buffers):
                source, target = ((self._buffers[i].device, self._place(i)) for i in buffers)
                self._copy(target, source, self._nbytes(self._buffers[buffers[0]]), site)
            case Open(device):
                self._ask(Service.OPEN, self._device(device), site=site)
            case Close(device):
                self._ask(Service.CLOSE, self._device(device), site=site)

    # Control

    @contextmanager
    def _body(self, body: Body, params: Sequence[_Place]) -> Iterator[list[_Place]]:
        """Compile a body, and yield the places of its results, for the code that hands them on."""
        parts = list(basic_blocks(body.instructions))
        lives = register_lives(self._program, body, parts)
        self._places.update(zip(body.params, params, strict=True))
        with self.asm.body():
            for part, (fresh, dead) in zip(parts, lives, strict=False):
                if isinstance(part, Control):
                    self._allocate(i for i in fresh if i not in part.outputs)
                    self._control(part, dead)
                else:
                    self._basic_block(part, fresh)
                self._cells.release(self._places[i].cell for i in dead if i not in body.params)
            fresh, dead = lives[-1]
            self._allocate(fresh)
            yield list(map(self._place, body.results))
            self._cells.release(self._places[i].cell for i in dead if i not in body.params)

    def _control(self, control: Control, dead: Sequence[int]) -> None:
        first, *others = control.operands
        if isinstance(control, BindSizes):
            self._bind_sizes(control, self._place(first))
            return
        uses = Counter(others)
        operands = [
            self._place(i) if i in dead and uses[i] == 1 else replace(self._place(i), cell=None)
            for i in others
        ]
        condition = self.asm.slots(0)
        self.asm.emit(Opcode.LOAD_BOOL, condition, *self._place(first).address)
        if isinstance(control, If):
            self._branch(control, condition, operands)
        else:
            self._loop(control, condition, operands)

    def _bind_sizes(self, control: BindSizes, vector: _Place) -> None:
        asm, values = self.asm, []
        for n, size in enumerate(control.binds):
            offset = asm.compute(Opcode.ADD, vector.offset, asm.literal(8 * n))
            asm.emit(Opcode.LOAD_INT64, value := asm.slots(0), vector.base, offset)
            if control.if_negative:
                message = failures.of_control(control, control.if_negative)
                asm.require(message, (_AT_MOST, asm.zero, value))
            values.append((size, value))
        self._assign_sizes(control, values)
        asm.bind(symbols_in(control.binds))

    def _branch(self, branch: If, condition: int, operands: Sequence[_Place]) -> None:
        asm, otherwise, after = self.asm, Label(), Label()
        cells = [self._cells.take(self._buffers[output]) for output in branch.outputs]
        asm.emit(_EQUAL, condition, asm.zero, otherwise)
        for body, end in zip(branch.bodies, (otherwise, after), strict=True):
            with self._body(body, operands) as results:
                self._hand_over(body.results, results, cells)
                self._assign_sizes(
                    branch, self._bound_extents(branch, branch.outputs, body.results)
                )
            asm.jump(after)
            asm.place(end)
        asm.bind(symbols_in(branch.binds))
        self._places.update(zip(branch.outputs, map(self._in_cell, cells), strict=True))

    def _loop(self, loop: While, condition: int, operands: Sequence[_Place]) -> None:
        asm, (body,), count = self.asm, loop.bodies, loop.carried
        carried, initial = loop.outputs[:count], loop.operands[1 : 1 + count]
        cells = [self._cells.take(self._buffers[output]) for output in carried]
        self._hand_over(initial, operands[:count], cells)
        self._assign_sizes(loop, changing := self._bound_extents(loop, carried, initial))
        asm.emit(Opcode.MOVE, trips := asm.slots(0), asm.zero)
        stacks = [self._start_stack(output) for output in loop.outputs[count:]]
        params = [*map(self._in_cell, cells), *(replace(x, cell=None) for x in operands[count:])]
        top, after = Label(), Label()
        asm.emit(_EQUAL, condition, asm.zero, after)
        asm.place(top)
        with asm.body():
            asm.bind(symbols_in(size for size, _ in changing))
            with self._body(body, params) as (again, *results):
                asm.emit(Opcode.LOAD_BOOL, condition, *again.address)
                for stack, row in zip(stacks, body.results[1 + count :], strict=True):
                    self._push_row(loop, stack, row, trips)
                following = body.results[1 : 1 + count]
                self._hand_over(following, results[:count], cells)
                self._assign_sizes(loop, self._bound_extents(loop, carried, following))
        asm.emit(Opcode.ADD, trips, trips, asm.one)
        countdown = self._countdowns[id(loop)]
        asm.emit(Opcode.ADD, countdown, countdown, asm.literal(-1))
        with asm.unless((_AT_MOST, asm.one, countdown)):
            self._ask(Service.POLL, asm.literal(countdown))
        asm.emit(_AT_MOST, asm.one, condition, top)
        asm.place(after)
        asm.bind(symbols_in(size for size, _ in changing))
        self._places.update(zip(carried, map(self._in_cell, cells), strict=True))
        for stack in stacks:
            self._finish_stack(loop, stack, trips)

    def _start_stack(self, output: int) -> _Stack:
        asm, buffer = self.asm, self._buffers[output]
        cell = None if self._program.is_static else self._cells.take(buffer)
        stack = _Stack(output, cell, asm.slots(0), [asm.slots(0) for _ in buffer.shape[1:]])
        if cell is not None:
            self._reserve(HOST, cell, asm.zero)
        for slot in (stack.nbytes, *stack.row_shape):
            asm.emit(Opcode.MOVE, slot, asm.zero)
        return stack

    def _push_row(self, loop: While, stack: _Stack, row: int, trip: int) -> None:
        asm, buffer, end = self.asm, self._buffers[row], self.asm.slots(0)
        shape, nbytes = self._shape(buffer), self._nbytes(buffer)
        with asm.when_zero(trip):
            for first, extent in zip(stack.row_shape, shape, strict=True):
                asm.emit(Opcode.MOVE, first, extent)
        message = failures.uneven_rows(loop, trip, shape, stack.row_shape)
        for axis, size in enumerate(self._buffers[stack.output].shape[1:]):
            if size in loop.binds:
                asm.require(message, (_EQUAL, shape[axis], stack.row_shape[axis]))
        asm.emit(Opcode.ADD, end, stack.nbytes, nbytes)
        if stack.cell is None:
            asm.emit(Opcode.ADD, start := asm.slots(0), *self._place(stack.output).address)
        else:
            self._reserve(HOST, stack.cell, end, kept=stack.nbytes)
            start = stack.cell + _MEMORY
        self._copy((HOST, _Place(start, stack.nbytes)), (HOST, self._place(row)), nbytes)
        asm.emit(Opcode.MOVE, stack.nbytes, end)

    def _finish_stack(self, loop: While, stack: _Stack, trips: int) -> None:
        asm, buffer = self.asm, self._buffers[stack.output]
        found = zip(buffer.shape, [trips, *stack.row_shape], strict=True)
        bound = [(s, extent) for s, extent in found if isinstance(s, str) and s in loop.binds]
        self._assign_sizes(loop, bound)
        asm.bind(symbols_in(size for size, _ in bound))
        expected = self._shape(buffer)
        message = failures.wrong_stack(loop, [trips, *expected[1:]], buffer.dtype, expected)
        asm.require(message, (_EQUAL, trips, expected[0]))
        if stack.cell is not None:
            asm.emit(Opcode.MOVE, stack.cell + _TENSOR, stack.cell + _MEMORY)
            self._places[stack.output] = self._in_cell(stack.cell)
