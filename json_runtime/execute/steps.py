"""Binding a basic block to its sizes and memory, as steps. The graph executor does it at load."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from core_ir.errors import ByocError, RunError
from core_ir.types import HOST, Array
from json_runtime import native
from json_runtime.device import pointer_to
from json_runtime.format.program import (
    Call,
    Check,
    Close,
    Copy,
    Input,
    Open,
    Output,
    Program,
    Straight,
)
from json_runtime.format.records import described
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaLayout, stored_layout
from json_runtime.memory.workspace import Binding, Passed, Registers, Workspace
from json_runtime.module import PythonKernel, RuntimeModule
from json_runtime.plugin.kernels import Kernels

Step: TypeAlias = Callable[[Registers], None]


class GraphExecutor:
    def __init__(self, program: Program, kernels: Kernels, constants: Mapping[str, Array]) -> None:
        self._workspace = Workspace(program, kernels.devices, constants)
        self._workspace.reserve(layout := stored_layout(program))
        self._positions = program.positions(Input) + program.positions(Output)
        self._allocators = [self._workspace.allocator(HOST, o.type) for o in program.outputs]
        maker = StepMaker(program, kernels, self._workspace, layout, SizeResolver({}))
        self._steps = list(maker.steps(cast(Sequence[Straight], program.instructions)))

    def run(self, inputs: list[Array]) -> list[Array]:
        outputs = cast(list[Array], [allocate() for allocate in self._allocators])
        registers = dict(zip(self._positions, inputs + outputs))  # noqa: B905 - strict is slower
        for step in self._steps:
            step(registers)
        return outputs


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

    def steps(self, basic_block: Sequence[Straight]) -> Iterator[Step]:
        actions = [each for each in basic_block if not isinstance(each, Check)]
        for (is_native, lock), group in itertools.groupby(actions, self._manner):
            if is_native:
                yield _locked(self._native_step(cast(list[Call], list(group))), lock)
            else:
                yield from (_locked(self._python_step(each), lock) for each in group)

    def _manner(self, instruction: Straight) -> "tuple[bool, threading.Lock | None]":
        """Whether it is native, and the lock that it needs. Equal neighbours share one call."""
        if not isinstance(instruction, Call):
            return False, None
        loaded = self._kernels.by_symbol[instruction.symbol]
        return isinstance(loaded.kernel, native.NativeKernel), loaded.lock

    def _native_step(self, calls: Sequence[Call]) -> Step:
        positions = (position for call in calls for position in call.buffers)
        arguments = [self._workspace.address(position, self._layout) for position in positions]
        dims = [self._sizes.value(dim) for call in calls for dim in call.dims]
        return _NativeCalls(calls, self._kernels, arguments, dims).run

    def _python_step(self, instruction: Call | Copy | Open | Close) -> Step:
        if isinstance(instruction, Open | Close):
            device = self._kernels.devices[instruction.device]
            if isinstance(instruction, Open):
                return lambda _: device.open(instruction)
            return lambda _: device.close()
        bindings = [
            self._workspace.bind(position, self._layout, self._sizes)
            for position in instruction.buffers
        ]
        if isinstance(instruction, Call):
            return self._python_call(instruction, bindings)
        copy = self._copier(*(self._program.buffers[i].device for i in instruction.buffers))
        return lambda registers: copy(*_found(bindings[::-1], registers))

    def _copier(self, source: str, target: str) -> Callable[[Any, Any], None]:
        if target != HOST:
            return self._kernels.devices[target].upload
        return _assign if source == HOST else self._kernels.devices[source].download

    def _python_call(self, call: Call, bindings: Sequence[Binding]) -> Step:
        loaded = self._kernels.by_symbol[call.symbol]
        kernel, dims = cast(PythonKernel, loaded.kernel), tuple(map(self._sizes.value, call.dims))

        def step(registers: Registers) -> None:
            try:
                kernel(_found(bindings, registers), dims)
            except ByocError:
                raise
            except Exception as error:
                raise RunError(
                    f"{described(call.origins, call.symbol)}:"
                    f" the runtime {loaded.module.runtime!r} raised {error!r}"
                ) from error

        return step


class _NativeCalls:
    """Consecutive native calls, made from their table in one call of `run_calls`."""

    def __init__(
        self,
        calls: Sequence[Call],
        kernels: Kernels,
        arguments: Sequence[int | Passed],
        dims: Sequence[int],
    ) -> None:
        self._calls = calls
        self._loaded = [kernels.by_symbol[call.symbol] for call in calls]
        addresses = [0 if isinstance(argument, Passed) else argument for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._dims = (ctypes.c_int64 * len(dims))(*dims)
        self._table = (native.Call * len(calls))(*self._rows())
        self._patches = _slots_by_position(arguments)
        self._context = kernels.context(self._loaded[0].module.device)
        assert kernels.pool is not None
        self._run_calls = native.RunCalls(kernels.pool.run_calls)
        self._arguments = (
            ctypes.c_void_p(ctypes.addressof(self._table)),
            ctypes.c_int64(len(calls)),
            ctypes.c_void_p(ctypes.addressof(self._context)),
        )

    def run(self, registers: Registers) -> None:
        pointers = self._pointers
        for position, slots in self._patches:
            address = pointer_to(registers[position])
            for slot in slots:
                pointers[slot] = address
        if status := self._run_calls(*self._arguments):
            raise self._failure(status)

    def _rows(self) -> Iterator[native.Call]:
        buffers, dims = ctypes.addressof(self._pointers), ctypes.addressof(self._dims)
        for call, loaded in zip(self._calls, self._loaded, strict=True):
            yield native.Call(cast(native.NativeKernel, loaded.kernel).address, buffers, dims)
            buffers += len(call.buffers) * ctypes.sizeof(ctypes.c_void_p)
            dims += len(call.dims) * ctypes.sizeof(ctypes.c_int64)

    def _failure(self, status: int) -> RunError:
        row = self._context.failed_call
        return kernel_failure(self._calls[row], self._loaded[row].module, status)


def kernel_failure(call: Call, module: RuntimeModule, status: int) -> RunError:
    messages = module.messages
    message = messages[status - 1] if 0 < status <= len(messages) else f"status {status}"
    return RunError(f"{described(call.origins, call.symbol)}: {message}")


def _slots_by_position(arguments: Sequence[int | Passed]) -> list[tuple[int, list[int]]]:
    slots: dict[int, list[int]] = {}
    for slot, argument in enumerate(arguments):
        if isinstance(argument, Passed):
            slots.setdefault(argument.position, []).append(slot)
    return list(slots.items())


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
