"""The debug executor: the interpreter, one instruction at a time, on fresh and poisoned memory.

Link gives it a program with no scratch and no views, so every tensor is a register of its own.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from core_ir.types import Array, Origin, TensorType
from json_runtime.device import DeviceTensor, Memory
from json_runtime.execute.interpreter import Observer, ProgramInterpreter
from json_runtime.execute.outputs import Outputs
from json_runtime.execute.state import StateTensor
from json_runtime.execute.steps import Step
from json_runtime.format.program import (
    Call,
    Close,
    Control,
    Input,
    Instruction,
    Open,
    Output,
    Program,
    Register,
    Straight,
)
from json_runtime.format.sizes import Sizes
from json_runtime.memory.workspace import Registers
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.allocation import POISON, allocate, view


@dataclass(frozen=True)
class TimedCall:
    symbol: str
    origins: tuple[Origin, ...]
    device: str
    seconds: float


@dataclass(frozen=True)
class Trace:
    """What one run did."""

    outputs: list[Array]
    tensors: dict[str, Array]
    """By name. One in a loop has the value of the last trip."""
    calls: list[TimedCall]
    """In the order in which they were made."""


class DebugExecutor(ProgramInterpreter):
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._devices, self._recorder = kernels.devices, _Recorder(kernels)
        super().__init__(program, kernels, constants, self._recorder)

    def run(
        self, inputs: Sequence[Memory], outputs: Outputs, states: Sequence[StateTensor] = ()
    ) -> list[Any]:
        results = super().run(inputs, _Poisoned(outputs), states)
        if (trace := self._recorder.trace) is not None:
            program = self._program
            ends = [
                *zip(program.positions(Input), inputs, strict=True),
                *self._recorder.tensors.items(),
            ]
            ends += zip(program.positions(Output), results, strict=True)
            hidden = {
                program.positions(Input)[pair.input] for pair in program.states if pair.in_place
            }
            hidden |= {program.positions(Output)[index] for index in program.updated}
            trace.tensors.update(self._named({i: x for i, x in ends if i not in hidden}))
        return results

    @contextmanager
    def tracing(self, trace: Trace) -> Iterator[None]:
        """Have the run in this block fill in the tensors and calls of `trace`."""
        try:
            self._recorder.trace = trace
            yield
        finally:
            self._recorder.trace, self._recorder.tensors = None, {}

    def _named(self, tensors: Mapping[int, Memory]) -> Iterator[tuple[str, Array]]:
        """Copy out the tensors by name, each once, though it may be on several devices."""
        buffers = cast(Sequence[Input | Output | Register], self._program.buffers)
        latest = {buffers[i].name: (buffers[i].device, memory) for i, memory in tensors.items()}
        for name, (device, memory) in latest.items():
            if name and isinstance(memory, DeviceTensor):
                self._devices[device].download(
                    array := np.empty(memory.shape, memory.dtype), memory
                )
                yield name, array
            elif name:
                yield name, np.array(memory)


class _Poisoned(Outputs):
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

    def allocate(self, index: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Memory:
        if isinstance(memory := self._outputs.allocate(index, shape, dtype), np.ndarray):
            memory.reshape(-1).view(np.uint8)[:] = POISON
        return memory


class _Recorder(Observer):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.trace: Trace | None = None
        self.tensors: dict[int, Memory] = {}
        """By position. They are read when the run is over, as a later call may still write one."""

    def parts(self, instructions: Sequence[Instruction]) -> Iterable[list[Straight] | Control]:
        """Split into single instructions. A device's region stays whole, to be allocated first."""
        part: list[Straight] = []
        for instruction in instructions:
            if isinstance(instruction, Control):
                yield instruction
                continue
            part.append(instruction)
            if not isinstance(part[0], Open) or isinstance(instruction, Close):
                yield part
                part = []

    def allocate(self, device: str, type_: TensorType, usual: Callable[[], Memory]) -> Memory:
        if device in self._kernels.devices:
            if (tensor := cast(DeviceTensor, usual())).nbytes:
                self._kernels.devices[device].call("poison", tensor.address, tensor.nbytes)
            return tensor
        memory = allocate(cast(int, type_.nbytes))  # as aligned as any temporary can ask
        memory[:] = POISON
        return view(memory, type_)

    def defined(self, position: int, memory: Memory) -> None:
        if self.trace:
            self.tensors[position] = memory

    def step(self, instruction: Straight, step: Step, sizes: Sizes) -> Step:
        if not isinstance(call := instruction, Call):
            return step
        where = self._kernels.by_symbol[call.symbol].module.device
        device = self._kernels.devices.get(where)

        def timed(registers: Registers) -> None:
            start = time.perf_counter()
            step(registers)
            if self.trace:
                if device:
                    device.synchronise()
                seconds = time.perf_counter() - start
                self.trace.calls.append(TimedCall(call.symbol, call.origins, where, seconds))

        return timed
