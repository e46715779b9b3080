"""The interpreter of Programs, in Python: one call at a time, where an observer can see it.

It serves the debug executor, profiles, and artifacts that need no native code or have no compiled
Program. Tests hold the compiled Program to its results. Registers are never written twice, so
control hands them on without copying.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from core_ir.dim import MAX_SIZE, Symbol
from core_ir.errors import InputError, RunError
from core_ir.types import Array, TensorType
from json_runtime.device import Memory
from json_runtime.execute.outputs import Outputs
from json_runtime.execute.state import StateTensor
from json_runtime.execute.steps import Step, StepMaker
from json_runtime.format import failures
from json_runtime.format.program import (
    BindSizes,
    Body,
    Buffer,
    Check,
    Constant,
    Control,
    If,
    Input,
    Instruction,
    Output,
    Program,
    Straight,
    While,
    basic_blocks,
    sizes_of,
)
from json_runtime.format.sizes import SizeResolver, Sizes, sizes_of_inputs, symbols_in
from json_runtime.memory.planner import ArenaPlanner, register_lives, stored_layout
from json_runtime.memory.workspace import Passed, Registers, Workspace
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.process import take_interrupt

_Runner: TypeAlias = Callable[[Sequence[Any], Sizes], list[Any]]
"""From operands to outputs. It adds the sizes that it binds."""
_Action: TypeAlias = Callable[[Registers, Sizes], None]


class Observer:
    """Watches an interpreter at work. This one does nothing."""

    def parts(self, instructions: Sequence[Instruction]) -> Iterable[list[Straight] | Control]:
        """Divide a body into the parts that are checked and given memory as a whole."""
        return basic_blocks(instructions)

    def allocate(self, device: str, type_: TensorType, usual: Callable[[], Memory]) -> Memory:
        """Allocate a register."""
        return usual()

    def defined(self, position: int, memory: Memory) -> None:
        """Note that a register or an output has got this memory."""

    def step(self, instruction: Straight, step: Step, sizes: Sizes) -> Step:
        """Wrap an instruction's step, for these values of the symbols."""
        return step


class ProgramInterpreter:
    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        constants: Mapping[str, Array],
        observer: Observer | None = None,
    ) -> None:
        self._program, self._inputs, self._run = program, program.inputs, _Run()
        self._last: tuple[list[tuple[int, ...]], Sizes] | None = None
        translator = _Translator(program, kernels, constants, observer or Observer(), self._run)
        self._main, self._undo = translator.main(), translator.workspace.undo

    def run(
        self, inputs: Sequence[Memory], outputs: Outputs, states: Sequence[StateTensor] = ()
    ) -> list[Any]:
        shapes, memories = [x.shape for x in inputs], list(inputs)
        for pair, tensor in zip(self._program.states, states, strict=True):
            shapes[pair.input] = tensor.shape
        if self._last is None or shapes != self._last[0]:
            self._last = shapes, sizes_of_inputs(self._inputs, shapes)
        sizes = self._last[1].copy()
        if states:
            self._make_rooms(states, sizes)
            for pair, tensor in zip(self._program.states, states, strict=True):
                memories[pair.input] = tensor.memory
        try:
            self._run.outputs = outputs
            return self._main(memories, sizes)
        finally:
            self._run.outputs = Outputs()
            self._run.registers.clear()

    def checkpoint(self) -> None:
        self._undo.clear()

    def roll_back(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _make_rooms(self, states: Sequence[StateTensor], sizes: Sizes) -> None:
        """Give the states that share a room enough of it for this run. It doubles when it grows."""
        resolver, outputs = SizeResolver(sizes, InputError), self._program.outputs
        for name, group in self._program.states_by_room.items():
            (symbol,), first = symbols_in([name]), self._program.states[group[0]]
            length = resolver.value(outputs[first.output].shape[first.axis or 0])
            room = max(states[n].room for n in group)
            sizes[symbol] = room = room if length <= room else min(2 * length, MAX_SIZE)
            for tensor in (states[n] for n in group if states[n].room != room):
                tensor.make_room(room)


class _Run:
    """What belongs to the run in progress."""

    def __init__(self) -> None:
        self.registers: Registers = {}
        self.outputs = Outputs()


class _Translator:
    """Turns bodies into closures, which share its workspace."""

    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        constants: Mapping[str, Array],
        observer: Observer,
        run: _Run,
    ) -> None:
        self._program, self._kernels, self._observer, self._run = program, kernels, observer, run
        self.workspace = Workspace(program, kernels.devices, constants)
        self._input_symbols = {*symbols_in(size for spec in program.inputs for size in spec.shape)}
        self._input_symbols.update(symbols_in(program.states_by_room))
        self._outputs = {position: n for n, position in enumerate(program.positions(Output))}
        self._stored = stored_layout(program)
        if program.is_static:
            self.workspace.reserve(self._stored)

    def main(self) -> _Runner:
        inputs, outputs = tuple(self._program.positions(Input)), tuple(self._outputs)
        if not self._program.is_static:
            return self._body(Body(inputs, self._program.instructions, outputs))
        # The bodies of a static program share all buffers with it, so none is ever dropped.
        body = self._body(Body((*inputs, *outputs), self._program.instructions, outputs))
        allocators = [self._allocator(position, SizeResolver({})) for position in outputs]
        return lambda arrays, sizes: body([*arrays, *(each() for each in allocators)], sizes)

    def _body(self, body: Body) -> _Runner:
        parts, registers = list(self._observer.parts(body.instructions)), self._run.registers
        *lives, (_, results) = register_lives(self._program, body, parts)
        if self._program.is_static:
            lives, results = [([], [])] * len(parts), []
        actions = [
            (self._control(p) if isinstance(p, Control) else self._basic_block(p, fresh), dead)
            for p, (fresh, dead) in zip(parts, lives, strict=True)
        ]

        def run(arguments: Sequence[Any], sizes: Sizes) -> list[Any]:
            registers.update(zip(body.params, arguments, strict=True))
            for action, dead in actions:
                action(registers, sizes)
                _drop(dead, registers)
            values = self._fetch(body.results, sizes)
            _drop(results, registers)
            return values

        return run

    def _fetch(self, positions: Sequence[int], sizes: Sizes) -> list[Any]:
        registers = self._run.registers
        return [registers[i] if i in registers else self._unheld(i, sizes) for i in positions]

    def _unheld(self, position: int, sizes: Sizes) -> Any:
        """Get a buffer that no register holds: one with a fixed place, or an empty tensor."""
        if self._program.is_static or isinstance(self._program.buffers[position], Constant):
            bound = self.workspace.bind(position, self._stored, SizeResolver({}))
            return bound.find(self._run.registers) if isinstance(bound, Passed) else bound
        return self._allocator(position, SizeResolver(sizes))()

    def _control(self, control: Control) -> _Action:
        runner = _runner(self._program, control, list(map(self._body, control.bodies)))

        def run(registers: Registers, sizes: Sizes) -> None:
            outputs = runner(self._fetch(control.operands, sizes), sizes)
            for position, memory in zip(control.outputs, outputs, strict=True):
                if self._program.is_static:
                    self._unheld(position, sizes)[...] = memory
                else:
                    self._define(position, memory)

        return run

    def _basic_block(self, basic_block: list[Straight], fresh: list[int]) -> _Action:
        """Make the action of a basic block, which stays bound to the last sizes that it met."""
        symbols = symbols_in(size for each in basic_block for size in sizes_of(self._program, each))
        planner = ArenaPlanner(self._program, basic_block)
        refusal = InputError if self._input_symbols.issuperset(symbols) else RunError
        bound_to: list[int] | None = None
        steps: list[Step] = []

        def run(registers: Registers, sizes: Sizes) -> None:
            nonlocal bound_to, steps
            values = [sizes[symbol] for symbol in symbols]
            if bound_to != [self.workspace.moves, *values]:
                resolver = SizeResolver(sizes, refusal)
                steps = self._bind(basic_block, fresh, planner, resolver, sizes.copy())
                bound_to = [self.workspace.moves, *values]
            for step in steps:
                step(registers)

        return run

    def _bind(
        self,
        basic_block: list[Straight],
        fresh: list[int],
        planner: ArenaPlanner,
        resolver: SizeResolver,
        sizes: Sizes,
    ) -> list[Step]:
        """Check a basic block's sizes, place its scratch, and make its steps."""
        for instruction in basic_block:
            if isinstance(instruction, Check):
                resolver.check(instruction)
        layout = self._stored if self._program.is_static else planner.place(resolver)
        self.workspace.reserve(layout)
        maker = StepMaker(self._program, self._kernels, self.workspace, layout, resolver)
        allocations = [partial(self._allocate, i, self._allocator(i, resolver)) for i in fresh]
        actions = (each for each in basic_block if not isinstance(each, Check))
        return [*allocations, *(self._observer.step(a, maker.step(a), sizes) for a in actions)]

    def _allocator(self, position: int, sizes: SizeResolver) -> Callable[[], Any]:
        buffer, run = self._program.buffers[position], self._run
        type_ = sizes.type(buffer)
        if (index := self._outputs.get(position)) is not None:
            shape = tuple(map(sizes.value, buffer.shape))
            if index in self._program.updated:
                return lambda: shape
            return lambda: run.outputs.allocate(index, shape, buffer.dtype.numpy)
        usual = self.workspace.allocator(buffer.device, type_)
        return partial(self._observer.allocate, buffer.device, type_, usual)

    def _allocate(self, position: int, allocator: Callable[[], Memory], _: Registers) -> None:
        self._define(position, allocator())

    def _define(self, position: int, memory: Memory) -> None:
        self._run.registers[position] = memory
        self._observer.defined(position, memory)


def _drop(positions: Sequence[int], registers: Registers) -> None:
    for position in positions:
        registers.pop(position, None)


def _runner(program: Program, control: Control, bodies: Sequence[_Runner]) -> _Runner:
    outputs = [program.buffers[position] for position in control.outputs]
    match control:
        case BindSizes():
            return _size_binder(control)
        case If():
            return _branch(_Extents(control, outputs), *bodies)
        case While():
            return _loop(control, outputs, *bodies)


class _Extents:
    """Reads the sizes that a control instruction binds off the shapes of its tensors."""

    def __init__(self, control: Control, buffers: Sequence[Buffer]) -> None:
        symbols = dict(zip(control.binds, symbols_in(control.binds), strict=True))
        self._control = control
        self._places = [
            (symbols[size], index, axis)
            for index, buffer in enumerate(buffers)
            for axis, size in enumerate(buffer.shape)
            if isinstance(size, str) and size in symbols
        ]

    def bind(self, tensors: Sequence[Any], sizes: Sizes) -> None:
        for symbol, index, axis in self._places:
            sizes[symbol] = _checked(self._control, symbol, tensors[index].shape[axis])


def _size_binder(control: BindSizes) -> _Runner:
    symbols = symbols_in(control.binds)

    def run(operands: Sequence[Array], sizes: Sizes) -> list[Any]:
        for symbol, value in zip(symbols, operands[0].reshape(-1).tolist(), strict=True):
            if value < 0 and control.if_negative:
                raise _failure(failures.of_control(control, control.if_negative))
            sizes[symbol] = _checked(control, symbol, value)
        return []

    return run


def _branch(extents: _Extents, then: _Runner, otherwise: _Runner) -> _Runner:
    def run(operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        outputs = (then if operands[0].item() else otherwise)(operands[1:], sizes)
        extents.bind(outputs, sizes)
        return outputs

    return run


def _loop(control: While, outputs: Sequence[Buffer], body: _Runner) -> _Runner:
    count = control.carried
    extents = _Extents(control, outputs[:count])

    def run(operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        condition, carried, fixed = operands[0], [*operands[1 : 1 + count]], operands[1 + count :]
        rows: list[list[Array]] = [[] for _ in outputs[count:]]
        extents.bind(carried, sizes)
        while condition.item():
            take_interrupt()
            condition, *results = body([*carried, *fixed], sizes)
            carried = results[:count]
            extents.bind(carried, sizes)
            for earlier, row in zip(rows, results[count:], strict=True):
                if earlier and row.shape != earlier[0].shape:
                    first = earlier[0].shape
                    raise _failure(failures.uneven_rows(control, len(earlier), row.shape, first))
                earlier.append(row.copy())  # a static program writes the next row there
        stacks = zip(outputs[count:], rows, strict=True)
        return carried + [_stacked(control, *stack, sizes) for stack in stacks]

    return run


def _stacked(control: While, buffer: Buffer, rows: Sequence[Array], sizes: Sizes) -> Array:
    known = SizeResolver(sizes)
    if rows:
        stack = np.stack(rows)
    else:
        shape = [0 if size in control.binds else known.value(size) for size in buffer.shape[1:]]
        stack = np.empty((0, *shape), buffer.dtype.numpy)
    _Extents(control, [buffer]).bind([stack], sizes)
    if stack.shape != (expected := tuple(map(known.value, buffer.shape))):
        raise _failure(failures.wrong_stack(control, stack.shape, buffer.dtype, expected))
    return stack


def _checked(control: Control, symbol: Symbol, value: int) -> int:
    if not 0 <= value <= MAX_SIZE:
        raise _failure(failures.out_of_range(control, symbol.text, value))
    return value


def _failure(message: failures.Message) -> RunError:
    return RunError(failures.text_of(message))
