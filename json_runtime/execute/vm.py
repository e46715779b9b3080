"""The vm executor: it interprets control, and binds each basic block to the sizes that it meets.

A basic block is then what a static program is to the graph executor, and is kept for the next time.
Registers are never written twice, so control hands them on without copying.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from core_ir.errors import InputError, RunError
from core_ir.types import Array
from json_runtime.execute.control import BodyRunner, control_runner
from json_runtime.execute.steps import Step, StepMaker
from json_runtime.format.program import (
    Body,
    Check,
    Constant,
    Control,
    Input,
    Instruction,
    Output,
    Program,
    Register,
    Straight,
    basic_blocks,
    buffers_of,
    sizes_of,
)
from json_runtime.format.sizes import SizeResolver, Sizes, sizes_of_inputs, symbols_in
from json_runtime.memory.planner import ArenaPlanner, lifetimes
from json_runtime.memory.workspace import Registers, Workspace
from json_runtime.plugin.kernels import Kernels

Action: TypeAlias = Callable[[Registers, Sizes], None]
_Bound: TypeAlias = dict[tuple[int, ...], list[Step]]
"""The steps of one basic block, by the values of its symbols."""

_KEPT_BINDINGS = 256
"""For each basic block. The one that was used longest ago goes first."""


class VmExecutor:
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._inputs = program.inputs
        self._last: tuple[list[tuple[int, ...]], Sizes] | None = None
        params, results = tuple(program.positions(Input)), tuple(program.positions(Output))
        translator = self._translator(program, kernels, constants)
        self._main = translator.body(Body(params, program.instructions, results))

    def run(self, inputs: list[Array]) -> list[Array]:
        shapes = [x.shape for x in inputs]
        if self._last is None or shapes != self._last[0]:
            self._last = shapes, sizes_of_inputs(self._inputs, shapes)
        return self._main(inputs, self._last[1].copy())

    def _translator(
        self, program: Program, kernels: Kernels, constants: Mapping[str, Array]
    ) -> Translator:
        return Translator(program, kernels, constants)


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
        """A constant, or an empty tensor, which no kernel need compute."""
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
        placer = ArenaPlanner(self._program, basic_block)
        bound: _Bound = {}
        self._bound.append(bound)

        def run(registers: Registers, sizes: Sizes) -> None:
            key = tuple([sizes[symbol] for symbol in symbols])
            if (steps := bound.pop(key, None)) is None:
                steps = self._bind(basic_block, fresh, placer, SizeResolver(sizes, refusal))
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
        placer: ArenaPlanner,
        sizes: SizeResolver,
    ) -> list[Step]:
        for instruction in basic_block:
            if isinstance(instruction, Check):
                sizes.check(instruction)
        placement = placer.place(sizes)
        if not self._workspace.fits(placement):
            for bound in self._bound:
                bound.clear()
            self._workspace.reserve(placement)
        allocations = [partial(_allocate, i, self._allocator(i, sizes)) for i in fresh]
        maker = StepMaker(self._program, self._kernels, self._workspace, placement, sizes)
        return [*allocations, *self._steps(maker, basic_block)]

    def _allocator(self, position: int, sizes: SizeResolver) -> Callable[[], object]:
        buffer = self._program.buffers[position]
        return self._workspace.allocator(buffer.device, sizes.type(buffer))

    def _steps(self, maker: StepMaker, basic_block: list[Straight]) -> Iterable[Step]:
        return maker.steps(basic_block)


def _allocate(position: int, allocator: Callable[[], object], registers: Registers) -> None:
    registers[position] = allocator()
