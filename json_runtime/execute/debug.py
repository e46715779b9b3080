"""The debug executor: the interpreter, one instruction at a time, on fresh and poisoned memory.

Link gives it a program with no scratch and no views, so every tensor is a register of its own.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from core_ir.types import Array, Origin, TensorType
from json_runtime.device import DeviceTensor, Memory
from json_runtime.execute.interpreter import Observer, ProgramInterpreter
from json_runtime.execute.outputs import Outputs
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


class DebugExecutor:
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._program, self._devices, self._recorder = program, kernels.devices, _Recorder(kernels)
        self._interpreter = ProgramInterpreter(program, kernels, constants, self._recorder)

    def run(self, inputs: Sequence[Memory], outputs: Outputs) -> list[Any]:
        return self._interpreter.run(inputs, _Poisoned(outputs))

    def trace(self, inputs: list[Array]) -> Trace:
        recorder = self._recorder
        try:
            recorder.is_on = True
            recorder.tensors.update(zip(self._program.positions(Input), inputs, strict=True))
            outputs = self.run(inputs, Outputs())
            recorder.tensors.update(zip(self._program.positions(Output), outputs, strict=True))
            return Trace(outputs, dict(self._named(recorder.tensors)), recorder.calls)
        finally:
            recorder.is_on, recorder.tensors, recorder.calls = False, {}, []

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
        self.is_on = False
        self.tensors: dict[int, Memory] = {}
        """By position. They are read when the run is over, as a later call may still write one."""
        self.calls: list[TimedCall] = []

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
        if self.is_on:
            self.tensors[position] = memory

    def step(self, instruction: Straight, step: Step, sizes: Sizes) -> Step:
        if not isinstance(call := instruction, Call):
            return step
        where = self._kernels.by_symbol[call.symbol].module.device
        device = self._kernels.devices.get(where)

        def timed(registers: Registers) -> None:
            start = time.perf_counter()
            step(registers)
            if self.is_on:
                if device:
                    device.synchronise()
                seconds = time.perf_counter() - start
                self.calls.append(TimedCall(call.symbol, call.origins, where, seconds))

        return timed
