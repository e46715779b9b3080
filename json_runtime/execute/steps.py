"""Binding an instruction to its sizes and memory, as a step of the interpreter."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

from core_ir.errors import RunError
from core_ir.types import HOST, Array, DType, TensorType
from json_runtime.device import Memory, pointer_to, viewed
from json_runtime.format.failures import text_of, update_does_not_fit
from json_runtime.format.program import Call, Close, Copy, Open, Program, Update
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

    def step(self, instruction: Call | Copy | Update | Open | Close) -> Step:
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
        if isinstance(instruction, Update):
            memory = self._program.buffers[instruction.buffers[0]]
            end = memory.shape[instruction.axis] if instruction.end is None else instruction.end
            span = range(self._sizes.value(instruction.start), self._sizes.value(end))
            return lambda registers: self._update(instruction, span, *_found(bindings, registers))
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

    def _update(
        self, update: Update, span: range, state: Memory, rows: Memory, starts: Array | None = None
    ) -> None:
        device, source = (self._program.buffers[i].device for i in update.buffers[:2])
        read, write = self._copier(device, source), self._copier(source, device)
        for in_state, in_rows, count in pieces_of(update, state.shape, rows.shape, span, starts):
            type_ = TensorType(DType.of(rows.dtype), (count,))
            piece = viewed(state, type_, in_state * type_.dtype.itemsize)
            if update.overwrites:
                read(old := self._workspace.allocator(source, type_)(), piece)
                self._workspace.undo.append(partial(write, piece, old))
            write(piece, viewed(rows, type_, in_rows * type_.dtype.itemsize))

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


def pieces_of(
    update: Update, state: Sequence[int], rows: Sequence[int], span: range, starts: Array | None
) -> Iterator[tuple[int, int, int]]:
    """Divide an update into contiguous pieces, given the shapes of the state and of the rows.

    Each is its first element in the state and in the rows, and how many it has. `span` has the
    values of the update's `start` and `end`.
    """
    axis = update.axis
    runs, row, size, length = (
        math.prod(rows[:axis]),
        math.prod(rows[axis + 1 :]),
        state[axis],
        rows[axis],
    )
    for run in range(runs if row and length else 0):
        first = span.start if starts is None else int(starts[run // (runs // rows[0])])
        if update.wraps:
            first %= size
        elif not 0 <= first <= min(span.stop, size) - length:
            raise RunError(text_of(update_does_not_fit(update)))
        before_end = min(length, size - first)
        yield (run * size + first) * row, run * length * row, before_end * row
        if before_end < length:
            yield run * size * row, (run * length + before_end) * row, (length - before_end) * row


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
