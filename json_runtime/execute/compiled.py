"""Running the compiled Program: one native call, which calls back for what only Python can do.

`json_runtime.format.executable` has the protocol between the two.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, cast

import numpy as np

from core_ir.errors import InputError, RunError
from core_ir.types import HOST, Array, DType
from json_runtime.device import DeviceTensor, Memory, Rows, pointer_to
from json_runtime.execute.outputs import Outputs
from json_runtime.execute.state import StateTensor
from json_runtime.format.executable import CALLEE_SLOTS, SERVICE_DIMS, Executable, Service, Slot
from json_runtime.format.failures import text_of
from json_runtime.format.program import (
    Call,
    Constant,
    Copy,
    Input,
    Open,
    Output,
    Program,
    Scratch,
    walk,
)
from json_runtime.memory.workspace import constant_of
from json_runtime.native import Context, NativeKernel
from json_runtime.plugin.kernels import Kernels
from json_runtime.system.allocation import address_of, allocate, array_at
from json_runtime.system.process import Mutex, take_interrupt

_Callback = ctypes.CFUNCTYPE(ctypes.c_int32)
"""It is called as a kernel, and finds its arguments in the frame."""
_FAILURE, _STATUS, _SITE, _ARGUMENTS = map(
    int, (Slot.FAILURE, Slot.STATUS, Slot.SITE, Slot.ARGUMENTS)
)
_POLL_SECONDS, _MOST_TRIPS = 0.005, 4096
"""A loop looks for Ctrl-C about this often, and at least once in this many trips."""


class CompiledProgram:
    """What the executors of one loaded model share."""

    def __init__(
        self,
        program: Program,
        executable: Executable,
        kernels: Kernels,
        constants: Mapping[str, Array],
    ) -> None:
        self.program, self.layout, self.kernels = program, executable.layout, kernels
        self.instructions = list(walk(program.instructions))
        self.machine = kernels.load_machine(executable.machine).function
        self.code = np.frombuffer(executable.code, np.int32).copy()
        self.constants = {
            position: constant_of(
                cast(Constant, program.buffers[position]), constants, kernels.devices
            )
            for position in self.layout.constants
        }
        self.frame = np.frombuffer(executable.frame, np.int64).copy()
        """What a new frame holds, but for the functions that are callbacks."""
        self.frame[[Slot.LOCK, Slot.UNLOCK]] = Mutex.LOCK, Mutex.UNLOCK
        for position, slot in self.layout.constants.items():
            self.frame[slot] = pointer_to(self.constants[position])
        callees = [kernels.by_symbol[symbol] for symbol in self.layout.kernels]
        self._mutexes = {lock: Mutex() for lock in {each.lock for each in callees} if lock}
        self._contexts: list[Context] = []
        self.python_callees: list[int] = []
        for n, loaded in enumerate(callees, 1):
            slot = self.layout.callees + CALLEE_SLOTS * n
            if isinstance(loaded.kernel, NativeKernel):
                self.frame[slot] = loaded.kernel.address
                self._contexts.append(context := kernels.context(loaded))
                self.frame[slot + 1] = ctypes.addressof(context)
            else:
                self.python_callees.append(slot)
            self.frame[slot + 2] = self._mutexes[loaded.lock].address if loaded.lock else 0


class CompiledExecutor:
    def __init__(self, compiled: CompiledProgram) -> None:
        program, layout = compiled.program, compiled.layout
        self._compiled, self._frame = compiled, _Frame(compiled)
        self._buffers = (ctypes.c_void_p * 2)(address_of(compiled.code), self._frame.address)
        self._input_ports = [
            (struct.Struct(f"{1 + len(spec.shape)}q").pack_into, 8 * port)
            for spec, port in zip(program.inputs, layout.inputs, strict=True)
        ]
        self._fixed_shapes = [
            (index, cast(tuple[int, ...], spec.shape) if spec.type.is_static else None)
            for index, spec in enumerate(program.outputs)
            if index not in program.updated
        ]
        self._growing = [
            (n, layout.inputs[pair.input] + 1 + pair.axis, pair.axis, layout.rooms[n])
            for n, pair in enumerate(program.states)
            if pair.axis is not None
        ]
        """Each state that grows, with its length's slot, its axis, and its room's slot."""
        self._updated = program.updated
        self._callbacks: list[object] = []
        """Empty if they have to be made, since one that has failed cannot be called again."""

    def run(
        self, inputs: Sequence[Memory], outputs: Outputs, states: Sequence[StateTensor] = ()
    ) -> list[Any]:
        frame, slots = self._frame, self._frame.slots
        try:
            results = frame.start(inputs, outputs, states)
            for (write, offset), x in zip(self._input_ports, inputs):  # noqa: B905 - strict is slower
                write(slots, offset, pointer_to(x), *x.shape)
            for n, length, axis, room in self._growing:
                slots[room], slots[length] = slots[length], states[n].shape[axis]
            for index, shape in self._fixed_shapes:
                frame.give_output(index, shape)
            self._call_machine()
            for index in self._updated:
                results[index] = frame.output_shape(index)
            return results
        finally:
            frame.finish()

    def checkpoint(self) -> None:
        if undo := self._compiled.layout.undo:
            self._frame.slots[undo] = self._frame.slots[Slot.ENTRY] = 0

    def roll_back(self) -> None:
        if (undo := self._compiled.layout.undo) and self._frame.slots[undo]:
            self._frame.slots[Slot.ENTRY] = self._frame.slots[undo]
            self._call_machine()

    def _call_machine(self) -> None:
        frame, slots = self._frame, self._frame.slots
        if not self._callbacks:
            self._make_callbacks()
        try:
            self._compiled.machine(self._buffers, None, None)
            if slots[_FAILURE] or slots[_STATUS]:
                raise self._failure()
        except BaseException:
            self._callbacks = []
            frame.errors.clear()
            raise

    def _make_callbacks(self) -> None:
        frame, callbacks = self._frame, []
        jobs = (
            (frame.serve, [self._compiled.layout.callees]),
            (frame.call, self._compiled.python_callees),
        )
        for job, callees in jobs:
            next(statuses := _statuses(job, frame.errors))
            callbacks.append(callback := _Callback(statuses.__next__))
            address = int.from_bytes(bytes(callback), "little")  # `ctypes.cast` would make a cycle
            for slot in callees:
                frame.slots[slot] = address
        self._callbacks = [*callbacks]

    def _failure(self) -> BaseException:
        compiled, slots = self._compiled, self._frame.slots
        if self._frame.errors:
            return self._frame.errors[0]
        if slots[_FAILURE]:
            failure = compiled.layout.failures[slots[_FAILURE] - 1]
            message = text_of(p if isinstance(p, str) else slots[p] for p in failure.parts)
            return InputError(message) if failure.is_refusal else RunError(message)
        call = cast(Call, compiled.instructions[slots[_SITE]])
        return compiled.kernels.by_symbol[call.symbol].failure(call, slots[_STATUS])


def _statuses(job: Callable[[], None], errors: list[BaseException]) -> Iterator[int]:
    """Do a job each time that it is resumed, and yield its status. An exception is kept for later.

    A generator resumes inside its `try`. A function would meet a pending Ctrl-C on entry, outside
    of any, and ctypes would drop that and return a status at random.
    """
    try:
        while True:
            yield 0
            job()
    except GeneratorExit:
        raise
    except BaseException as error:
        errors.append(error)
    yield 1


class _Frame:
    """The machine's slots, the memory that they point to, and the callbacks' work on both."""

    def __init__(self, compiled: CompiledProgram) -> None:
        program, slots = compiled.program, compiled.frame.copy()
        self.slots, self.address = slots.data.cast("B").cast("q"), address_of(slots)
        self.errors: list[BaseException] = []
        self._compiled, self._program, self._layout = compiled, program, compiled.layout
        self._devices = [None, *(compiled.kernels.devices[name] for name in program.devices)]
        self._dtypes = [spec.dtype.numpy for spec in program.outputs]
        self._ranks = [len(spec.shape) for spec in program.outputs]
        self._input_indices, self._output_indices = (
            {position: n for n, position in enumerate(program.positions(kind))}
            for kind in (Input, Output)
        )
        self._memory: dict[tuple[int, int], Memory] = {}
        """That of the cells, by device and address."""
        self._views: dict[int, tuple[int, Memory]] = {}
        """The latest address and tensor of each buffer that keeps no run's array alive."""
        self._polls: dict[int, tuple[float, int]] = {}
        self._started = 0.0
        self._inputs: Sequence[Memory] = ()
        self._outputs = _NO_OUTPUTS
        self._states: Sequence[StateTensor] = ()
        self._results: list[Any] = []
        for device, name in enumerate((HOST, *program.devices)):
            if nbytes := program.arenas.get(name):
                self._grow(device, self._layout.cells[device][0], nbytes, 0)

    def start(
        self, inputs: Sequence[Memory], outputs: Outputs, states: Sequence[StateTensor]
    ) -> list[Any]:
        """Begin a run, and return the list that will hold its outputs."""
        self._inputs, self._outputs, self._started = inputs, outputs, perf_counter()
        self._states, self._results = states, [None] * len(self._ranks)
        return self._results

    def finish(self) -> None:
        self._inputs, self._outputs, self._states, self._results = (), _NO_OUTPUTS, (), []
        self._polls.clear()

    def give_output(self, index: int, shape: tuple[int, ...] | None) -> None:
        """Put an output's address in its port, or 0 if its shape is not known yet."""
        if shape is None:
            self.slots[self._layout.outputs[index]] = 0
        else:
            memory = self._results[index] = self._outputs.allocate(
                index, shape, self._dtypes[index]
            )
            self.slots[self._layout.outputs[index]] = pointer_to(memory)

    def output_shape(self, index: int) -> tuple[int, ...]:
        extents = self._layout.outputs[index] + 1
        return tuple(self.slots[extents : extents + self._ranks[index]])

    def call(self) -> None:
        """Call the Python kernel that the machine asks for."""
        slots = self.slots
        call = cast(Call, self._compiled.instructions[slots[_SITE]])
        first = _ARGUMENTS + len(call.dims)
        buffers = list(map(self._tensor, call.buffers, slots[first : first + len(call.buffers)]))
        loaded = self._compiled.kernels.by_symbol[call.symbol]
        loaded.call_python(call, buffers, tuple(slots[_ARGUMENTS:first]))

    def serve(self) -> None:
        """Do the service that the machine asks for."""
        service, *arguments = self.slots[_ARGUMENTS : _ARGUMENTS + SERVICE_DIMS]
        first = arguments[0]
        match service:
            case Service.OUTPUT:
                self.give_output(first, self.output_shape(first))
            case Service.MAKE_ROOM:
                self._make_room(*arguments[:2])
            case Service.POLL:
                self._poll(first)
            case Service.GROW:
                self._grow(*arguments[:4])
            case _:
                self._serve_device(service, *arguments)

    def _serve_device(
        self, service: int, number: int, target: int, source: int, *rows: int
    ) -> None:
        device, site, nbytes = self._devices[number], self.slots[_SITE], rows[0]
        assert device is not None
        if service == Service.OPEN:
            device.open(cast(Open, self._compiled.instructions[site]))
        elif service == Service.CLOSE:
            device.close()
        elif service == Service.COPY:
            device.copy(target, source, Rows(*rows))
        elif site >= 0:
            from_, to = cast(Copy, self._compiled.instructions[site]).buffers
            transfer = device.upload if service == Service.UPLOAD else device.download
            transfer(self._tensor(to, target), self._tensor(from_, source))
        elif service == Service.UPLOAD:
            device.upload(_bytes_on_device(target, nbytes), self._array(source, (nbytes,)))
        else:
            device.download(self._array(target, (nbytes,)), _bytes_on_device(source, nbytes))

    def _make_room(self, state: int, room: int) -> None:
        tensor, port = self._states[state], self._layout.inputs[self._program.states[state].input]
        tensor.make_room(room)
        self._inputs = [*self._inputs, tensor.memory]
        self.slots[port], self.slots[self._layout.rooms[state]] = pointer_to(tensor.memory), room

    def _poll(self, slot: int) -> None:
        """Take a Ctrl-C, and judge by a loop's pace how many trips may pass until the next look."""
        take_interrupt()
        now, (before, trips) = perf_counter(), self._polls.get(slot, (self._started, 1))
        trips = int(min(max(trips * _POLL_SECONDS / max(now - before, 1e-9), 1), _MOST_TRIPS))
        self._polls[slot], self.slots[slot] = (now, trips), trips

    def _grow(self, number: int, cell: int, nbytes: int, kept: int) -> None:
        slots, key = self.slots, (number, self.slots[cell])
        # An empty cell holds the address 0, where a device may have put another cell's memory.
        old = self._memory.get(key) if slots[cell + 1] > 0 else None
        self._views.clear()
        memory: Memory
        if device := self._devices[number]:
            slots[cell] = slots[cell + 1] = 0
            if isinstance(old, DeviceTensor):
                del self._memory[key]
                device.free(old)
            memory = device.allocate(nbytes)
        else:
            # Pages cost nothing until they are touched, so sizes that creep up are given room.
            memory = allocate(max(nbytes, slots[cell + 1] * 3 // 2, 4096))
            if kept:
                memory[:kept] = cast(Array, old)[:kept]
        self._memory[number, pointer_to(memory)] = memory
        slots[cell], slots[cell + 1] = pointer_to(memory), memory.nbytes
        if not device:
            self._memory.pop(key, None)

    def _tensor(self, position: int, address: int) -> Any:
        """The tensor that a buffer is at the moment, for code in Python."""
        buffer, sizes, slots = self._program.buffers[position], self._layout.sizes, self.slots
        shape = tuple([slots[sizes[n]] if type(n) is str else cast(int, n) for n in buffer.shape])
        if (known := self._views.get(position)) and (known[0], known[1].shape) == (address, shape):
            return known[1]
        root, dtype = self._program.root(position), buffer.dtype.numpy
        tensor: Memory
        if buffer.device == HOST and isinstance(given := self._given(root), DeviceTensor):
            return replace(given, shape=shape)
        if buffer.device != HOST:
            tensor = DeviceTensor(address, dtype, shape, math.prod(shape) * dtype.itemsize)
        elif root in self._compiled.constants:
            tensor = np.ndarray(shape, dtype, cast(Array, self._compiled.constants[root]))
        elif isinstance(self._program.buffers[root], Scratch):
            arena = self._memory.get((0, slots[self._layout.cells[0][0]]))
            tensor = array_at(address, shape, dtype, arena)
        else:
            return self._array(address, shape, dtype)
        self._views[position] = address, tensor
        return tensor

    def _given(self, position: int) -> Memory | None:
        """The memory of an input or an output, which a caller may have on a device."""
        if position in self._input_indices:
            return self._inputs[self._input_indices[position]]
        index = self._output_indices.get(position)
        return None if index is None else self._results[index]

    def _array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any] = DType.UINT8.numpy
    ) -> Array:
        """An array in any of the run's memory, all of which it keeps alive if it is kept."""
        owners = self._inputs, self._results, self._compiled.constants, *self._memory.values()
        return array_at(address, shape, dtype, owners)


_NO_OUTPUTS = Outputs()


def _bytes_on_device(address: int, nbytes: int) -> DeviceTensor:
    return DeviceTensor(address, DType.UINT8.numpy, (nbytes,), nbytes)
