"""Binding an instruction to its sizes and memory, as a step of the interpreter."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from core_ir.types import HOST
from json_runtime.device import pointer_to
from json_runtime.format.program import Call, Close, Copy, Open, Program
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaLayout
from json_runtime.memory.workspace import Binding, Passed, Registers, Workspace
from json_runtime.native import NativeKernel
from json_runtime.plugin.kernels import Kernels, LoadedKernel

Step: TypeAlias = Callable[[Registers], None]


class StepMaker:
    """Makes the steps of one basic block, at one set of sizes."""

    def __init__(
        self,
        program: Program,
        kernels: Kernels,
        workspace: Workspace,
        layout: ArenaLayout,
        sizes: SizeResolver,
    ) -> None:
        self._program, self._kernels, self._sizes = program, kernels, sizes
        self._workspace, self._layout = workspace, layout

    def step(self, instruction: Call | Copy | Open | Close) -> Step:
        if isinstance(instruction, Open | Close):
            device = self._kernels.devices[instruction.device]
            if isinstance(instruction, Open):
                return lambda _: device.open(instruction)
            return lambda _: device.close()
        bindings = [
            self._workspace.bind(position, self._layout, self._sizes)
            for position in instruction.buffers
        ]
        if isinstance(instruction, Copy):
            copy = self._copier(*(self._program.buffers[i].device for i in instruction.buffers))
            return lambda registers: copy(*_found(bindings[::-1], registers))
        loaded = self._kernels.by_symbol[instruction.symbol]
        dims = tuple(map(self._sizes.value, instruction.dims))
        if isinstance(loaded.kernel, NativeKernel):
            return _locked(self._native_call(instruction, loaded, bindings, dims), loaded.lock)
        return _locked(
            lambda registers: loaded.call_python(instruction, _found(bindings, registers), dims),
            loaded.lock,
        )

    def _copier(self, source: str, target: str) -> Callable[[Any, Any], None]:
        if target != HOST:
            return self._kernels.devices[target].upload
        return _assign if source == HOST else self._kernels.devices[source].download

    def _native_call(
        self, call: Call, loaded: LoadedKernel, bindings: Sequence[Binding], dims: Sequence[int]
    ) -> Step:
        function = cast(NativeKernel, loaded.kernel).function
        addresses = [0 if isinstance(each, Passed) else pointer_to(each) for each in bindings]
        patches = [
            (n, each.position) for n, each in enumerate(bindings) if isinstance(each, Passed)
        ]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        sizes = (ctypes.c_int64 * len(dims))(*dims)
        context = ctypes.byref(self._kernels.context(loaded))

        def step(registers: Registers) -> None:
            for n, position in patches:
                pointers[n] = pointer_to(registers[position])
            if status := function(pointers, sizes, context):
                raise loaded.failure(call, status)

        return step


def _assign(target: Any, source: Any) -> None:
    target[...] = source


def _found(bindings: Sequence[Binding], registers: Registers) -> list[Any]:
    return [each.find(registers) if isinstance(each, Passed) else each for each in bindings]


def _locked(step: Step, lock: "threading.Lock | None") -> Step:
    if lock is None:
        return step

    def locked_step(registers: Registers) -> None:
        with lock:
            step(registers)

    return locked_step
