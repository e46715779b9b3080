"""Compiling a Program to code for the register machine: its checks, calls and control flow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from byoc.program.assembler import AT_MOST, EQUAL, Label
from byoc.program.frame import MEMORY, TENSOR, FrameBuilder, Place
from byoc.program.machine import Opcode
from byoc.program.updates import UpdateCompiler
from core_ir.dim import MAX_SIZE
from core_ir.types import HOST
from json_runtime.format import failures
from json_runtime.format.executable import Executable, FrameLayout, Service
from json_runtime.format.program import (
    BindSizes,
    Body,
    Call,
    Check,
    Close,
    Control,
    Copy,
    If,
    Open,
    Program,
    Straight,
    Update,
    While,
    basic_blocks,
    sizes_of,
    walk,
)
from json_runtime.format.sizes import OVERFLOW, symbols_in
from json_runtime.memory.planner import register_lives
from json_runtime.module import RuntimeModule


def compile_program(program: Program, machine: RuntimeModule) -> Executable:
    """Compile a Program for `machine`, which is the host's module of `byoc.program.machine`."""
    compiler = _Compiler(program)
    layout = compiler.main()
    return Executable(machine, *compiler.asm.finish(), layout)


@dataclass(frozen=True)
class _Stack:
    """The rows that a loop has given so far for one of its outputs."""

    output: int
    cell: int | None
    """None in a static program, which has planned its memory."""
    nbytes: int
    row_shape: Sequence[int]


class _Compiler:
    def __init__(self, program: Program) -> None:
        instructions = list(walk(program.instructions))
        calls = [each for each in instructions if isinstance(each, Call)]
        self._program, self._buffers = program, program.buffers
        self._frame = FrameBuilder(program, calls)
        self.asm = asm = self._frame.asm
        self._updates = UpdateCompiler(program, self._frame)
        self._sites = {id(each): site for site, each in enumerate(instructions)}
        self._input_symbols = {*symbols_in(size for spec in program.inputs for size in spec.shape)}
        self._input_symbols.update(symbols_in(program.states_by_room))
        self._countdowns = {id(each): asm.slots(0) for each in instructions if type(each) is While}

    def main(self) -> FrameLayout:
        asm, program = self.asm, self._program
        self._read_input_sizes()
        self._updates.make_rooms()
        for countdown in self._countdowns.values():
            asm.emit(Opcode.MOVE, countdown, asm.one)
        if program.is_static:
            self._frame.use_stored_plan()
        inputs = list(map(self._frame.permanent, self._frame.inputs.values()))
        with self._body(
            Body((*self._frame.inputs,), program.instructions, (*self._frame.outputs,)), inputs
        ):
            asm.emit(Opcode.STOP, 0)
        return FrameLayout(
            self._frame.services,
            tuple(self._frame.callees),
            self._frame.constants,
            tuple(self._frame.inputs.values()),
            tuple(self._frame.outputs.values()),
            self._frame.cells.by_device(),
            asm.sizes,
            tuple(asm.failures),
            self._updates.rooms,
            self._updates.undo,
        )

    # Sizes

    def _read_input_sizes(self) -> None:
        asm, ports = self.asm, list(self._frame.inputs.values())
        extents = [
            (each, ports[each.input] + 1 + each.axis)
            for each in failures.input_extents(self._program.inputs)
        ]
        asm.is_refusing = True
        for each, extent in extents:
            if each.defines:
                asm.require(each.too_long(extent), (AT_MOST, extent, asm.literal(MAX_SIZE)))
                asm.emit(Opcode.MOVE, asm.symbol(each.defines), extent)
        asm.bind([each.defines for each, _ in extents if each.defines])
        for each, extent in extents:
            if not each.defines:
                expected = asm.size(each.size)
                asm.require(each.mismatch(extent, expected), (EQUAL, extent, expected))
        asm.is_refusing = False

    def _check(self, check: Check) -> None:
        asm = self.asm
        left, right = asm.size(check.left), asm.size(check.right)
        if not asm.is_new(check.relation, left, right):
            return
        holds = [(AT_MOST if check.relation in ("<=", "bytes within") else EQUAL, left, right)]
        hinted = []
        if check.relation == "stretches to":
            holds.append((EQUAL, left, asm.one))
        elif check.relation == "bytes within":
            hinted = [(AT_MOST, left, asm.literal(OVERFLOW - 1))]
        elif check.relation == "==":
            open_sizes = (size for size in (check.left, check.right) if isinstance(size, str))
            hinted = [(EQUAL, asm.size(size), asm.one) for size in open_sizes]
        with asm.unless(*holds):
            asm.require(failures.unmet(check, asm.size, with_hint=False), *hinted)
            if hinted:
                asm.require(failures.unmet(check, asm.size, with_hint=True))

    def _assign_sizes(self, control: Control, values: Sequence[tuple[str, int]]) -> None:
        """Put values in the slots of symbols, all at once: one may be another's old value."""
        asm, first = self.asm, self.asm.slots(*[0] * len(values))
        for kept, (size, value) in enumerate(values, first):
            message = failures.out_of_range(control, size, value)
            asm.require(message, (AT_MOST, asm.zero, value))
            asm.require(message, (AT_MOST, value, asm.literal(MAX_SIZE)))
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

    # Calls

    def _basic_block(self, basic_block: Sequence[Straight], fresh: Sequence[int]) -> None:
        asm, program = self.asm, self._program
        sizes = dict.fromkeys(size for each in basic_block for size in sizes_of(program, each))
        asm.is_refusing = self._input_symbols.issuperset(symbols_in(sizes))
        for check in (each for each in basic_block if isinstance(each, Check)):
            self._check(check)
        for size in sizes:
            asm.size(size)
        if not program.is_static:
            self._frame.plan_scratch(basic_block)
        self._frame.allocate(fresh)
        for instruction in basic_block:
            self._straight(instruction, self._sites[id(instruction)])
        asm.is_refusing = False

    def _straight(self, instruction: Straight, site: int) -> None:
        match instruction:
            case Call(symbol, buffers, dims):
                operands = [*map(self.asm.size, dims)]
                operands += (slot for i in buffers for slot in self._frame.place(i).address)
                counts = len(dims), len(buffers)
                self.asm.emit(Opcode.CALL, self._frame.callees[symbol], site, *counts, *operands)
            case Copy(buffers):
                source, target = ((self._buffers[i].device, self._frame.place(i)) for i in buffers)
                self._frame.copy(
                    target, source, self._frame.nbytes(self._buffers[buffers[0]]), site
                )
            case Update():
                self._updates.update(instruction)
            case Open(device):
                self._frame.ask(Service.OPEN, self._frame.device(device), site=site)
            case Close(device):
                self._frame.ask(Service.CLOSE, self._frame.device(device), site=site)

    # Control

    @contextmanager
    def _body(self, body: Body, params: Sequence[Place]) -> Iterator[list[Place]]:
        """Compile a body, and yield the places of its results, for the code that hands them on."""
        parts = list(basic_blocks(body.instructions))
        lives = register_lives(self._program, body, parts)
        self._frame.places.update(zip(body.params, params, strict=True))
        with self.asm.body():
            for part, (fresh, dead) in zip(parts, lives, strict=False):
                if isinstance(part, Control):
                    self._frame.allocate(i for i in fresh if i not in part.outputs)
                    self._control(part, dead)
                else:
                    self._basic_block(part, fresh)
                self._frame.cells.release(
                    self._frame.places[i].cell for i in dead if i not in body.params
                )
            fresh, dead = lives[-1]
            self._frame.allocate(fresh)
            yield list(map(self._frame.place, body.results))
            self._frame.cells.release(
                self._frame.places[i].cell for i in dead if i not in body.params
            )

    def _control(self, control: Control, dead: Sequence[int]) -> None:
        first, *others = control.operands
        if isinstance(control, BindSizes):
            self._bind_sizes(control, self._frame.place(first))
            return
        uses = Counter(others)
        operands = [
            self._frame.place(i)
            if i in dead and uses[i] == 1
            else replace(self._frame.place(i), cell=None)
            for i in others
        ]
        condition = self.asm.slots(0)
        self.asm.emit(Opcode.LOAD_BOOL, condition, *self._frame.place(first).address)
        if isinstance(control, If):
            self._branch(control, condition, operands)
        else:
            self._loop(control, condition, operands)

    def _bind_sizes(self, control: BindSizes, vector: Place) -> None:
        asm, values = self.asm, []
        for n, size in enumerate(control.binds):
            offset = asm.compute(Opcode.ADD, vector.offset, asm.literal(8 * n))
            asm.emit(Opcode.LOAD_INT64, value := asm.slots(0), vector.base, offset)
            if control.if_negative:
                message = failures.of_control(control, control.if_negative)
                asm.require(message, (AT_MOST, asm.zero, value))
            values.append((size, value))
        self._assign_sizes(control, values)
        asm.bind(symbols_in(control.binds))

    def _branch(self, branch: If, condition: int, operands: Sequence[Place]) -> None:
        asm, otherwise, after = self.asm, Label(), Label()
        cells = [self._frame.cells.take(self._buffers[output]) for output in branch.outputs]
        asm.emit(EQUAL, condition, asm.zero, otherwise)
        for body, end in zip(branch.bodies, (otherwise, after), strict=True):
            with self._body(body, operands) as results:
                self._frame.hand_over(body.results, results, cells)
                self._assign_sizes(
                    branch, self._bound_extents(branch, branch.outputs, body.results)
                )
            asm.jump(after)
            asm.place(end)
        asm.bind(symbols_in(branch.binds))
        self._frame.places.update(zip(branch.outputs, map(self._frame.in_cell, cells), strict=True))

    def _loop(self, loop: While, condition: int, operands: Sequence[Place]) -> None:
        asm, (body,), count = self.asm, loop.bodies, loop.carried
        carried, initial = loop.outputs[:count], loop.operands[1 : 1 + count]
        cells = [self._frame.cells.take(self._buffers[output]) for output in carried]
        self._frame.hand_over(initial, operands[:count], cells)
        self._assign_sizes(loop, changing := self._bound_extents(loop, carried, initial))
        asm.emit(Opcode.MOVE, trips := asm.slots(0), asm.zero)
        stacks = [self._start_stack(output) for output in loop.outputs[count:]]
        params = [
            *map(self._frame.in_cell, cells),
            *(replace(x, cell=None) for x in operands[count:]),
        ]
        top, after = Label(), Label()
        asm.emit(EQUAL, condition, asm.zero, after)
        asm.place(top)
        with asm.body():
            asm.bind(symbols_in(size for size, _ in changing))
            with self._body(body, params) as (again, *results):
                asm.emit(Opcode.LOAD_BOOL, condition, *again.address)
                for stack, row in zip(stacks, body.results[1 + count :], strict=True):
                    self._push_row(loop, stack, row, trips)
                following = body.results[1 : 1 + count]
                self._frame.hand_over(following, results[:count], cells)
                self._assign_sizes(loop, self._bound_extents(loop, carried, following))
        asm.emit(Opcode.ADD, trips, trips, asm.one)
        countdown = self._countdowns[id(loop)]
        asm.emit(Opcode.ADD, countdown, countdown, asm.literal(-1))
        with asm.unless((AT_MOST, asm.one, countdown)):
            self._frame.ask(Service.POLL, asm.literal(countdown))
        asm.emit(AT_MOST, asm.one, condition, top)
        asm.place(after)
        asm.bind(symbols_in(size for size, _ in changing))
        self._frame.places.update(zip(carried, map(self._frame.in_cell, cells), strict=True))
        for stack in stacks:
            self._finish_stack(loop, stack, trips)

    def _start_stack(self, output: int) -> _Stack:
        asm, buffer = self.asm, self._buffers[output]
        cell = None if self._program.is_static else self._frame.cells.take(buffer)
        stack = _Stack(output, cell, asm.slots(0), [asm.slots(0) for _ in buffer.shape[1:]])
        if cell is not None:
            self._frame.reserve(cell, asm.zero)
        for slot in (stack.nbytes, *stack.row_shape):
            asm.emit(Opcode.MOVE, slot, asm.zero)
        return stack

    def _push_row(self, loop: While, stack: _Stack, row: int, trip: int) -> None:
        asm, buffer = self.asm, self._buffers[row]
        shape, nbytes = self._frame.shape(buffer), self._frame.nbytes(buffer)
        with asm.when_zero(trip):
            for first, extent in zip(stack.row_shape, shape, strict=True):
                asm.emit(Opcode.MOVE, first, extent)
        message = failures.uneven_rows(loop, trip, shape, stack.row_shape)
        for axis, size in enumerate(self._buffers[stack.output].shape[1:]):
            if size in loop.binds:
                asm.require(message, (EQUAL, shape[axis], stack.row_shape[axis]))
        end = asm.step(Opcode.ADD, stack.nbytes, nbytes)
        if stack.cell is None:
            start = asm.step(Opcode.ADD, *self._frame.place(stack.output).address)
        else:
            self._frame.reserve(stack.cell, end, kept=stack.nbytes)
            start = stack.cell + MEMORY
        self._frame.copy((HOST, Place(start, stack.nbytes)), (HOST, self._frame.place(row)), nbytes)
        asm.emit(Opcode.MOVE, stack.nbytes, end)

    def _finish_stack(self, loop: While, stack: _Stack, trips: int) -> None:
        asm, buffer = self.asm, self._buffers[stack.output]
        found = zip(buffer.shape, [trips, *stack.row_shape], strict=True)
        bound = [(s, extent) for s, extent in found if isinstance(s, str) and s in loop.binds]
        self._assign_sizes(loop, bound)
        asm.bind(symbols_in(size for size, _ in bound))
        expected = self._frame.shape(buffer)
        message = failures.wrong_stack(loop, [trips, *expected[1:]], buffer.dtype, expected)
        asm.require(message, (EQUAL, trips, expected[0]))
        if stack.cell is not None:
            asm.emit(Opcode.MOVE, stack.cell + TENSOR, stack.cell + MEMORY)
            self._frame.places[stack.output] = self._frame.in_cell(stack.cell)
