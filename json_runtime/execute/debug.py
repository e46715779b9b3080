"""The debug executor: the vm, one instruction at a time, on fresh and poisoned memory.

Link gives it a program with no scratch and no views, so every tensor is a register of its own.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from core_ir.types import Array, Origin
from json_runtime.device import DeviceTensor, Memory
from json_runtime.execute.steps import Step, StepMaker
from json_runtime.execute.vm import Action, Translator, VmExecutor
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
from json_runtime.format.sizes import SizeResolver, Sizes
from json_runtime.memory.workspace import Registers
from json_runtime.plugin.devices import LoadedDevice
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


@dataclass
class _Recording:
    is_on: bool = False
    tensors: dict[int, Memory] = field(default_factory=dict)
    """By position. They are read when the run is over, as a later call may still write to one."""
    calls: list[TimedCall] = field(default_factory=list)


class DebugExecutor(VmExecutor):
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._program, self._devices, self._recording = program, kernels.devices, _Recording()
        stepper = _Stepper(program, kernels, constants, self._recording)
        super().__init__(program, kernels, constants, stepper)

    def trace(self, inputs: list[Array]) -> Trace:
        recording = self._recording
        try:
            recording.is_on = True
            recording.tensors.update(zip(self._program.positions(Input), inputs, strict=True))
            outputs = self.run(inputs)
            recording.tensors.update(zip(self._program.positions(Output), outputs, strict=True))
            return Trace(outputs, dict(self._named(recording.tensors)), recording.calls)
        finally:
            recording.is_on, recording.tensors, recording.calls = False, {}, []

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


class _Stepper(Translator):
    def __init__(
        self, program: Program, kernels: Kernels, constants: Mapping[str, Array], into: _Recording
    ) -> None:
        super().__init__(program, kernels, constants)
        self._recording = into

    def _parts(self, instructions: Sequence[Instruction]) -> Iterable[list[Straight] | Control]:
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

    def _control(self, control: Control) -> Action:
        return self._keeping(super()._control(control), control.outputs)

    def _basic_block(self, basic_block: list[Straight], fresh: list[int]) -> Action:
        return self._keeping(super()._basic_block(basic_block, fresh), fresh)

    def _keeping(self, action: Action, defined: Sequence[int]) -> Action:
        def run(registers: Registers, sizes: Sizes) -> None:
            action(registers, sizes)
            if self._recording.is_on:
                self._recording.tensors.update((i, registers[i]) for i in defined)

        return run

    def _allocator(self, position: int, sizes: SizeResolver) -> Callable[[], object]:
        buffer, plain = self._program.buffers[position], super()._allocator(position, sizes)
        type_, device = sizes.type(buffer), self._kernels.devices.get(buffer.device)

        def on_host() -> Array:
            memory = allocate(cast(int, type_.nbytes))  # as aligned as any temporary can ask
            memory[:] = POISON
            return view(memory, type_)

        def on_device(device: LoadedDevice) -> DeviceTensor:
            if (tensor := cast(DeviceTensor, plain())).nbytes:
                device.call("poison", tensor.address, tensor.nbytes)
            return tensor

        return partial(on_device, device) if device else on_host

    def _steps(self, maker: StepMaker, basic_block: list[Straight]) -> Iterator[Step]:
        for instruction in basic_block:
            for step in maker.steps([instruction]):
                yield self._timed(step, instruction) if isinstance(instruction, Call) else step

    def _timed(self, step: Step, call: Call) -> Step:
        where = self._kernels.by_symbol[call.symbol].module.device
        device, recording = self._kernels.devices.get(where), self._recording

        def timed(registers: Registers) -> None:
            start = time.perf_counter()
            step(registers)
            if recording.is_on:
                if device:
                    device.synchronise()
                seconds = time.perf_counter() - start
                recording.calls.append(TimedCall(call.symbol, call.origins, where, seconds))

        return timed
