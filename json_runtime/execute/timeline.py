"""Timing each step of a program as it was built: the same kernels, sharing the same memory.

The interpreter makes the calls one by one, and synchronises a device after each piece of its work.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from json_runtime.execute.inputs import InputBinder
from json_runtime.execute.interpreter import Observer, ProgramInterpreter
from json_runtime.execute.outputs import Outputs
from json_runtime.execute.state import State, StateLayout, Transition
from json_runtime.execute.steps import Step
from json_runtime.format.artifact import Artifact
from json_runtime.format.program import Call, Copy, Program, Straight, Update, walk
from json_runtime.format.sizes import Sizes
from json_runtime.memory.workspace import Registers
from json_runtime.plugin.devices import LoadedDevice, run_activated, start_devices
from json_runtime.plugin.kernels import Kernels


class DeviceHook(NamedTuple):
    """A device's hook at the start or the end of a run, which is no instruction."""

    device: str
    hook: str


class TimedStep(NamedTuple):
    step: int | DeviceHook
    """An instruction is known by its position in `walk`."""
    start: float
    end: float
    sizes: Sizes
    """The values that the symbols had."""


@contextmanager
def timed(
    artifact: Artifact, threads: int, device_options: Mapping[str, Any]
) -> Iterator[Callable[[Mapping[str, Any]], list[TimedStep]]]:
    """Load an artifact. Yields a function that runs it, and returns its steps in order.

    That takes any state among the feeds.
    """
    program, constants = artifact.program, artifact.constants.bind({})
    bind_inputs = InputBinder(program.inputs, constants)
    with ExitStack() as cleanup:
        devices = start_devices(artifact, device_options, constants, cleanup)
        kernels = Kernels(artifact, constants, devices, threads, cleanup)
        timer, layout = _Timer(program, kernels), StateLayout(program, devices, nullcontext)
        executor = ProgramInterpreter(program, kernels, constants, timer)

        def run(feeds: Mapping[str, Any]) -> list[TimedStep]:
            timer.spans.clear()
            named = dict(
                zip((spec.name for spec in program.inputs), bind_inputs(feeds), strict=True)
            )
            state = State(layout, {name: named.pop(name) for name in layout.indices})
            inputs = (transition := Transition(layout, state, Outputs())).begin([*named.values()])
            job = partial(executor.run, inputs, transition, transition.tensors)
            _activated(list(devices.values()), job, timer.spans)
            return timer.spans.copy()

        yield run


def _activated(
    devices: Sequence[LoadedDevice], job: Callable[[], object], spans: list[TimedStep]
) -> None:
    if not devices:
        job()
        return
    first, *others = devices

    def while_active() -> float:
        spans.append(TimedStep(DeviceHook(first.name, "activate"), start, perf_counter(), {}))
        _activated(others, job, spans)
        return perf_counter()

    start = perf_counter()
    done = run_activated({first.name: first}, while_active)
    spans.append(TimedStep(DeviceHook(first.name, "deactivate"), done, perf_counter(), {}))


class _Timer(Observer):
    def __init__(self, program: Program, kernels: Kernels) -> None:
        self._program, self._kernels = program, kernels
        self.spans: list[TimedStep] = []
        self._positions = {id(each): i for i, each in enumerate(walk(program.instructions))}

    def step(self, instruction: Straight, step: Step, sizes: Sizes) -> Step:
        position, device = self._positions[id(instruction)], self._busy_device(instruction)

        def timed_step(registers: Registers) -> None:
            start = perf_counter()
            step(registers)
            if device:
                device.synchronise()
            self.spans.append(TimedStep(position, start, perf_counter(), sizes))

        return timed_step

    def _busy_device(self, instruction: Straight) -> LoadedDevice | None:
        """The device that may still be at work when the instruction returns."""
        match instruction:
            case Call():
                where = self._kernels.by_symbol[instruction.symbol].module.device
            case Copy():
                where = self._program.buffers[instruction.buffers[1]].device
            case Update():
                where = self._program.buffers[instruction.buffers[0]].device
            case _:
                return None
        return self._kernels.devices.get(where)
