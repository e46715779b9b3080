"""The aot executor: one native function runs the Program, and calls back for what is Python."""

import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import cast

from core_ir.errors import ArtifactError
from core_ir.types import HOST, Array
from json_runtime.device import pointer_to
from json_runtime.execute.steps import Step as BoundStep
from json_runtime.execute.steps import StepMaker, kernel_failure
from json_runtime.format.aot_interface import Memory, Step, memories_of, steps_of
from json_runtime.format.program import Call, Constant, Input, Output, Program
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import stored_layout
from json_runtime.memory.workspace import Registers, Workspace
from json_runtime.native import NativeKernel
from json_runtime.plugin.kernels import Kernels

_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(ctypes.c_int32)
"""It is called as a `_Function`, and needs none of the arguments."""


class AotExecutor:
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._program, self._kernels, self._steps = program, kernels, steps_of(program)
        self._workspace = Workspace(program, kernels.devices, constants)
        self._workspace.reserve(layout := stored_layout(program))
        self._positions = program.positions(Input) + program.positions(Output)
        self._allocators = [self._workspace.allocator(HOST, o.type) for o in program.outputs]
        memories = memories_of(program)
        self._function = _entry_of(kernels, arity=2 + len(memories))
        self._contexts = {device: kernels.context(device) for device in (HOST, *program.devices)}
        self._python = _Callbacks(
            StepMaker(program, kernels, self._workspace, layout, SizeResolver({}))
        )
        self._locks = _locks_of_native_code(kernels)
        self._table = (ctypes.c_void_p * (2 * len(self._steps)))()
        self._fill_table()
        self._outcome = (ctypes.c_int32 * 2)()
        self._buffers = (ctypes.c_void_p * (2 + len(memories)))(
            ctypes.addressof(self._table),
            ctypes.addressof(self._outcome),
            *map(self._address, memories),
        )

    def run(self, inputs: list[Array]) -> list[Array]:
        if self._python.are_spent:
            self._fill_table()
        outputs = cast(list[Array], [allocate() for allocate in self._allocators])
        arrays = inputs + outputs
        self._buffers[2 : 2 + len(arrays)] = list(map(pointer_to, arrays))
        self._python.registers.update(zip(self._positions, arrays, strict=True))
        try:
            with ExitStack() as held:
                for lock in self._locks:
                    held.enter_context(lock)
                self._function(self._buffers, None, ctypes.addressof(self._contexts[HOST]))
            if self._outcome[1]:
                raise self._failure(*self._outcome)
        except BaseException:
            self._python.are_spent = True
            raise
        finally:
            self._python.forget()
        return outputs

    def _fill_table(self) -> None:
        self._python.alive.clear()
        self._table[:] = [address for step in self._steps for address in self._row(step)]
        self._python.are_spent = False

    def _row(self, step: Step) -> tuple[int, int]:
        if isinstance(step, Call):
            loaded = self._kernels.by_symbol[step.symbol]
            if isinstance(loaded.kernel, NativeKernel) and loaded.lock in (None, *self._locks):
                return loaded.kernel.address, ctypes.addressof(self._contexts[loaded.module.device])
        return self._python.address_for(step), 0

    def _address(self, memory: Memory) -> int:
        """The address of an arena or a constant. Each run fills in the inputs' and the outputs'."""
        if isinstance(memory, str):
            return pointer_to(self._workspace.arena(memory))
        buffer = self._program.buffers[memory]
        return pointer_to(self._workspace.constant(buffer)) if isinstance(buffer, Constant) else 0

    def _failure(self, row: int, status: int) -> BaseException:
        if (step := self._steps[row]) in self._python.errors:
            return self._python.errors[step]
        assert isinstance(step, Call)
        return kernel_failure(step, self._kernels.by_symbol[step.symbol].module, status)


class _Callbacks:
    """Steps in Python, as native code can call them. Their exceptions are kept for later."""

    def __init__(self, maker: StepMaker) -> None:
        self.registers: Registers = {}
        self.errors: dict[Step, BaseException] = {}
        self.alive: list[object] = []
        self.are_spent = False
        """One that has failed cannot be called again."""
        self._maker = maker

    def address_for(self, step: Step) -> int:
        (bound,) = self._maker.steps([step])
        next(statuses := _statuses(step, bound, self.registers, self.errors))
        self.alive.append(callback := _Callback(statuses.__next__))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0

    def forget(self) -> None:
        self.registers.clear()
        self.errors.clear()


def _statuses(
    step: Step, bound: BoundStep, registers: Registers, errors: dict[Step, BaseException]
) -> Iterator[int]:
    """Run a step each time that it is resumed, and yield its status.

    A generator resumes inside its `try`. A function would meet a pending Ctrl-C on entry, outside
    of any, and ctypes would drop that and return a status at random.
    """
    try:
        while True:
            yield 0
            bound(registers)
    except GeneratorExit:
        raise
    except BaseException as error:
        errors[step] = error
    yield 1


def _entry_of(kernels: Kernels, arity: int) -> "ctypes._CFunctionType":
    for symbol, loaded in list(kernels.by_symbol.items())[-1:]:
        if isinstance(loaded.kernel, NativeKernel) and loaded.module.symbols == {symbol: arity}:
            return _Function(loaded.kernel.address)
    raise ArtifactError("the artifact lacks the function that the aot executor runs")


def _locks_of_native_code(kernels: Kernels) -> "Sequence[threading.Lock]":
    """The locks that a run holds throughout. A runtime with Python kernels is locked per call."""
    loaded = kernels.by_symbol.values()
    in_python = {each.lock for each in loaded if not isinstance(each.kernel, NativeKernel)}
    return [
        lock for lock in dict.fromkeys(k.lock for k in loaded) if lock and lock not in in_python
    ]
