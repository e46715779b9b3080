"""The vm executor: it interprets control, and binds each basic block to the sizes that it meets.

A basic block is then what a static program is to the graph executor, and is kept for the next time.
Registers are never written twice, so control hands them on without copying.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from core_ir.dim import MAX_SIZE, Symbol
from core_ir.errors import InputError, RunError
from core_ir.types import Array
from json_runtime.execute.steps import Step, StepMaker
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
    Register,
    Straight,
    While,
    basic_blocks,
    buffers_of,
    sizes_of,
)
from json_runtime.format.records import described
from json_runtime.format.sizes import SizeResolver, Sizes, sizes_of_inputs, symbols_in
from json_runtime.memory.planner import ArenaPlanner, lifetimes
from json_runtime.memory.workspace import Registers, Workspace
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.process import take_interrupt

Action: TypeAlias = Callable[[Registers, Sizes], None]
_Bound: TypeAlias = dict[tuple[int, ...], list[Step]]
"""The steps of one basic block, by the values of its symbols."""
_KEPT_BINDINGS = 256
"""For each basic block. The one that was used longest ago goes first."""
BodyRunner: TypeAlias = Callable[[Sequence[Any], Sizes], list[Any]]
"""From operands to outputs. It adds the sizes that it binds."""


class VmExecutor:
    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        constants: Mapping[str, Array],
        translator: Translator | None = None,
    ) -> None:
        self._inputs = program.inputs
        self._last: tuple[list[tuple[int, ...]], Sizes] | None = None
        params, results = tuple(program.positions(Input)), tuple(program.positions(Output))
        translator = translator or Translator(program, kernels, constants)
        self._main = translator.body(Body(params, program.instructions, results))

    def run(self, inputs: list[Array]) -> list[Array]:
        shapes = [x.shape for x in inputs]
        if self._last is None or shapes != self._last[0]:
            self._last = shapes, sizes_of_inputs(self._inputs, shapes)
        return self._main(inputs, self._last[1].copy())


class Translator:
    """Turns bodies into closures, which share its workspace."""

    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._program, self._kernels = program, kernels
        self._workspace = Workspace(program, kernels.devices, constants)
        self._input_symbols = {*symbols_in(size for spec in program.inputs for size in spec.shape)}
        self._bound: list[_Bound] = []

    def body(self, body: Body) -> BodyRunner:
        parts = list(self._parts(body.instructions))
        spans = lifetimes([body.params, *map(self._registers_of, parts), body.results])
        fresh: list[list[int]] = [[] for _ in range(len(parts) + 2)]
        dead: list[list[int]] = [[] for _ in fresh]
        for position, (first, last) in spans.items():
            fresh[first].append(position)
            dead[last].append(position)
        actions = [
            (
                self._control(p) if isinstance(p, Control) else self._basic_block(p, fresh[i]),
                dead[i],
            )
            for i, p in enumerate(parts, 1)
        ]

        def run(arguments: Sequence[Any], sizes: Sizes) -> list[Any]:
            registers = dict(zip(body.params, arguments, strict=True))
            for action, unneeded in actions:
                action(registers, sizes)
                for position in unneeded:
                    registers.pop(position, None)
            return self._fetch(body.results, registers, sizes)

        return run

    def _parts(self, instructions: Sequence[Instruction]) -> Iterable[list[Straight] | Control]:
        return basic_blocks(instructions)

    def _registers_of(self, part: list[Straight] | Control) -> Iterator[int]:
        for instruction in [part] if isinstance(part, Control) else part:
            for position in map(self._program.root, buffers_of(instruction)):
                if isinstance(self._program.buffers[position], Input | Output | Register):
                    yield position

    def _fetch(self, positions: Sequence[int], registers: Registers, sizes: Sizes) -> list[Any]:
        return [registers[i] if i in registers else self._unwritten(i, sizes) for i in positions]

    def _unwritten(self, position: int, sizes: Sizes) -> object:
        """Get a buffer that no kernel wrote: a constant, or an empty tensor."""
        if isinstance(buffer := self._program.buffers[position], Constant):
            return self._workspace.constant(buffer)
        return self._workspace.allocator(buffer.device, SizeResolver(sizes).type(buffer))()

    def _control(self, control: Control) -> Action:
        runner = control_runner(self._program, control, list(map(self.body, control.bodies)))

        def run(registers: Registers, sizes: Sizes) -> None:
            outputs = runner(self._fetch(control.operands, registers, sizes), sizes)
            registers.update(zip(control.outputs, outputs, strict=True))

        return run

    def _basic_block(self, basic_block: list[Straight], fresh: list[int]) -> Action:
        symbols = symbols_in(size for each in basic_block for size in sizes_of(self._program, each))
        refusal = InputError if self._input_symbols.issuperset(symbols) else RunError
        planner = ArenaPlanner(self._program, basic_block)
        bound: _Bound = {}
        self._bound.append(bound)

        def run(registers: Registers, sizes: Sizes) -> None:
            key = tuple([sizes[symbol] for symbol in symbols])
            if (steps := bound.pop(key, None)) is None:
                steps = self._bind(basic_block, fresh, planner, SizeResolver(sizes, refusal))
                if len(bound) >= _KEPT_BINDINGS:
                    del bound[next(iter(bound))]
            bound[key] = steps
            for step in steps:
                step(registers)

        return run

    def _bind(
        self,
        basic_block: list[Straight],
        fresh: list[int],
        planner: ArenaPlanner,
        sizes: SizeResolver,
    ) -> list[Step]:
        """Check a basic block's sizes, plan its memory, and make its steps."""
        for instruction in basic_block:
            if isinstance(instruction, Check):
                sizes.check(instruction)
        layout = planner.place(sizes)
        if not self._workspace.fits(layout):
            for bound in self._bound:
                bound.clear()
            self._workspace.reserve(layout)
        allocations = [partial(_allocate, i, self._allocator(i, sizes)) for i in fresh]
        maker = StepMaker(self._program, self._kernels, self._workspace, layout, sizes)
        return [*allocations, *self._steps(maker, basic_block)]

    def _allocator(self, position: int, sizes: SizeResolver) -> Callable[[], object]:
        buffer = self._program.buffers[position]
        return self._workspace.allocator(buffer.device, sizes.type(buffer))

    def _steps(self, maker: StepMaker, basic_block: list[Straight]) -> Iterable[Step]:
        return maker.steps(basic_block)


def _allocate(position: int, allocator: Callable[[], object], registers: Registers) -> None:
    registers[position] = allocator()


def control_runner(program: Program, control: Control, bodies: Sequence[BodyRunner]) -> BodyRunner:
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


def _size_binder(control: BindSizes) -> BodyRunner:
    symbols = symbols_in(control.binds)

    def run(operands: Sequence[Array], sizes: Sizes) -> list[Any]:
        for symbol, value in zip(symbols, operands[0].reshape(-1).tolist(), strict=True):
            if value < 0 and control.if_negative:
                raise _control_failure(control, control.if_negative)
            sizes[symbol] = _checked(control, symbol, value)
        return []

    return run


def _branch(extents: _Extents, then: BodyRunner, otherwise: BodyRunner) -> BodyRunner:
    def run(operands: Sequence[Any], sizes: Sizes) -> list[Any]:
        outputs = (then if operands[0].item() else otherwise)(operands[1:], sizes)
        extents.bind(outputs, sizes)
        return outputs

    return run


def _loop(control: While, outputs: Sequence[Buffer], body: BodyRunner) -> BodyRunner:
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
                    raise _control_failure(
                        control,
                        f"trip {len(earlier)} gives a row of shape {list(row.shape)},"
                        f" and trip 0 gave one of {list(earlier[0].shape)}",
                    )
                earlier.append(row)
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
    if stack.shape != (expected := known.type(buffer)).shape:
        raise _control_failure(
            control, f"its rows make {list(stack.shape)}, and must make {expected}"
        )
    return stack


def _checked(control: Control, symbol: Symbol, value: int) -> int:
    if not 0 <= value <= MAX_SIZE:
        raise _control_failure(
            control, f"the size {symbol.text} is {value}, not from 0 to {MAX_SIZE}"
        )
    return value


def _control_failure(control: Control, what: str) -> RunError:
    return RunError(f"{described(control.origins, type(control).__name__)}: {what}")
