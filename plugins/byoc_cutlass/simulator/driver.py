"""CUDA's driver API, on the CPU.

Its streams are as late as real ones may be: nothing happens until it is waited for. So code that
forgets to wait, or reuses a buffer too early, fails here too.
"""

# ruff: noqa: N802, N815 - the methods have the names of CUDA's functions
import ctypes
import itertools
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from byoc_cutlass.driver import FUNCTIONS, Copy3D, Cu, Driver, prototype
from byoc_cutlass.launch_queue import Queue, Record
from byoc_cutlass.simulator import engine
from byoc_cutlass.simulator.launches import Function, Launch, Span, words_at
from core_ir.errors import ByocError, RunError
from core_ir.types import Array
from json_runtime.provisional import POISON, address_of

CONTEXT, DEFAULT_STREAM = 0xC0, 1
_ALIGNMENT = 256
_FIRST_FAILURE = 1000
"""Each status from this one on stands for a message."""
_WITHOUT_CONTEXT = re.compile("cu(Init|GetError|Driver|Device|CtxPush).*")


@dataclass
class _Stream:
    follows_default: bool
    work: deque[Callable[[], object]] = field(default_factory=deque)
    done: int = 0

    def marker(self) -> Callable[[], None]:
        """A function that finishes all the work that there is now."""
        return partial(self._finish, self.done + len(self.work))

    def _finish(self, count: int) -> None:
        try:
            while self.done < count:
                self.done += 1
                self.work.popleft()()
        except BaseException:  # what follows a fault is dropped
            self.done += len(self.work)
            self.work.clear()
            raise


class SimulatedDriver(Driver):
    """A driver whose one GPU is newer than any, and so is given each kernel's PTX."""

    name, capability, version = "simulator", (99, 0), 13000

    def __init__(self) -> None:
        engine.library()
        self._functions = {
            name: prototype(name)(partial(self.status_of, name)) for name in FUNCTIONS
        }
        self.memory: dict[int, Array] = {}
        self.objects: dict[int, Any] = {}
        """The streams, events, modules and graphs that exist, by their handles."""
        self._handles, self._thread = itertools.count(0x1000), threading.local()
        self._default = _Stream(follows_default=False)
        self._failures: list[ctypes.Array[ctypes.c_char]] = []

    def call(self, name: str, *arguments: int) -> None:
        """Call a function directly, so that its errors keep their types."""
        if not (_WITHOUT_CONTEXT.fullmatch(name) or self._contexts()):
            raise RunError(f"{name} needs a current context, and this thread has none")
        getattr(self, name)(*arguments)

    def status_of(self, name: str, *arguments: int) -> int:
        """Call a function for a caller in C, which no exception can reach."""
        try:
            self.call(name, *arguments)
        except BaseException as error:
            reason = str(error) if isinstance(error, ByocError) else repr(error)
            self._failures.append(ctypes.create_string_buffer(reason.encode()))
            return _FIRST_FAILURE + len(self._failures) - 1
        return 0

    def enqueue(self, stream: int, work: Callable[[], object], spans: Iterable[Span] = ()) -> None:
        """Add work to a stream. Its memory must still be allocated when it runs."""
        queue = self._stream(stream)
        if queue.follows_default:
            queue.work.append(self._default.marker())
        queue.work += (partial(self._check_allocated, tuple(spans)), work)

    # The driver and its context

    def cuInit(self, flags: int) -> None:
        pass

    def cuGetErrorName(self, status: int, result: int) -> None:
        _give(result, ctypes.addressof(self._failures[status - _FIRST_FAILURE]))

    def cuDriverGetVersion(self, result: int) -> None:
        _give_int(result, self.version)

    def cuDeviceGetCount(self, result: int) -> None:
        _give_int(result, 1)

    def cuDeviceGet(self, result: int, ordinal: int) -> None:
        _give_int(result, ordinal)

    def cuDeviceGetAttribute(self, result: int, attribute: int, gpu: int) -> None:
        _give_int(result, self.capability[attribute - Cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR])

    def cuDeviceGetName(self, result: int, length: int, gpu: int) -> None:
        (ctypes.c_char * length).from_address(result).value = self.name.encode()

    def cuDevicePrimaryCtxRetain(self, result: int, gpu: int) -> None:
        _give(result, CONTEXT)

    def cuDevicePrimaryCtxRelease_v2(self, gpu: int) -> None:
        pass

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self._contexts().append(context)

    def cuCtxPopCurrent_v2(self, result: int) -> None:
        _give(result, self._contexts().pop())

    # Streams and events

    def cuStreamCreate(self, result: int, flags: int) -> None:
        self._new(result, _Stream(follows_default=flags != Cu.STREAM_NON_BLOCKING))

    def cuStreamSynchronize(self, stream: int) -> None:
        self._stream(stream).marker()()

    def cuEventCreate(self, result: int, flags: int) -> None:
        self._new(result, lambda: None)

    def cuEventRecord(self, event: int, stream: int) -> None:
        self.objects[event] = self._stream(stream).marker()

    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self.enqueue(stream, self.objects[event])

    # Memory

    def cuMemAlloc_v2(self, result: int, nbytes: int, flags: int = 0) -> None:
        try:
            # What is left over keeps an overrun from landing in the next allocation.
            padded = np.full(nbytes + 2 * _ALIGNMENT, POISON, np.uint8)
        except (MemoryError, ValueError):
            raise RunError(f"out of memory for {nbytes} bytes") from None
        memory = padded[-address_of(padded) % _ALIGNMENT :][:nbytes]
        self.memory[address_of(memory)] = memory
        _give(result, address_of(memory))

    def cuMemFree_v2(self, address: int) -> None:
        if self.memory.pop(address, None) is None:
            raise RunError(f"{address:#x} is not the start of an allocation")

    cuMemHostAlloc, cuMemFreeHost = cuMemAlloc_v2, cuMemFree_v2

    def cuPointerGetAttribute(self, result: int, attribute: int, address: int) -> None:
        self._check_allocated([Span(address, 1)])
        _give_int(result, 0)

    def cuMemcpyAsync(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copy in any direction. CUDA does not promise that pageable memory is read at once."""
        spans = [Span(each, nbytes) for each in (target, source) if self._holds(Span(each, 1))]
        work = partial(ctypes.memmove, target, source, nbytes)
        self.enqueue(stream, work, spans or [Span(target, nbytes)])

    def cuMemcpy3DAsync_v2(self, description: int, stream: int) -> None:
        words = words_at(description, Copy3D.WORDS)
        sides = (Copy3D.TARGET, Copy3D.TARGET_PITCH), (Copy3D.SOURCE, Copy3D.SOURCE_PITCH)
        if any(words[pitch] < words[Copy3D.WIDTH] for _, pitch in sides):
            raise RunError("the rows of a copy are wider than their pitch")
        room = min(words[Copy3D.TARGET_HEIGHT], words[Copy3D.SOURCE_HEIGHT])
        if words[Copy3D.DEPTH] != 1 or words[Copy3D.HEIGHT] > room:
            raise RunError("the rows of a copy must lie in one layer")
        for row in range(words[Copy3D.HEIGHT]):
            target, source = (words[start] + row * words[pitch] for start, pitch in sides)
            spans = [Span(each, words[Copy3D.WIDTH]) for each in (target, source)]
            self.enqueue(stream, partial(ctypes.memmove, target, *spans[1]), spans)

    def cuMemsetD8Async(self, address: int, byte: int, nbytes: int, stream: int) -> None:
        self.enqueue(stream, partial(ctypes.memset, address, byte, nbytes), [Span(address, nbytes)])

    # Kernels and graphs

    def cuModuleLoadData(self, result: int, image: int) -> None:
        self._new(result, ctypes.string_at(image).decode())

    def cuModuleGetFunction(self, result: int, module: int, entry: int) -> None:
        """A module has one function, which shares its handle."""
        self.objects[module] = Function(self.objects[module], ctypes.string_at(entry).decode())
        _give(result, module)

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        self.objects[function].allow_shared_bytes(value)

    def cuLaunchKernelEx(self, config: int, function: int, parameters: int, extra: int) -> None:
        launch = Launch.of(self.objects[function], config, parameters)
        stream = words_at(config, Queue.RECORDS - Queue.CONFIG)[Queue.STREAM - Queue.CONFIG]
        self.enqueue(stream, launch.execute, launch.spans)

    def cuGraphCreate(self, result: int, flags: int) -> None:
        self._new(result, [])

    def cuGraphAddKernelNode_v2(
        self, result: int, graph: int, dependencies: int, count: int, node: int
    ) -> None:
        """Add a node, whose handle is its number. It must wait for the one before it."""
        launches, words = self.objects[graph], words_at(node, Record.COUNT)
        if launches and len(launches) not in words_at(dependencies, count):
            raise RunError("a race: a node of a graph may run before the one that precedes it")
        function = self.objects[words[Record.FUNCTION]]
        launches.append(Launch.of(function, node + 8 * Record.GRID, words[Record.PARAMETERS]))
        _give(result, len(launches))

    def cuGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        self._new(result, tuple(self.objects[graph]))

    def cuGraphLaunch(self, graph: int, stream: int) -> None:
        for launch in self.objects[graph]:
            self.enqueue(stream, launch.execute, launch.spans)

    def _destroy(self, handle: int) -> None:
        del self.objects[handle]

    cuStreamDestroy_v2 = cuEventDestroy_v2 = cuModuleUnload = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy

    def _new(self, result: int, thing: object) -> None:
        self.objects[handle := next(self._handles)] = thing
        _give(result, handle)

    def _contexts(self) -> list[int]:
        stack: list[int] = vars(self._thread).setdefault("stack", [])
        return stack

    def _stream(self, handle: int) -> _Stream:
        return self._default if handle <= DEFAULT_STREAM else self.objects[handle]

    def _holds(self, span: Span) -> bool:
        return any(
            start <= span.address and span.address + span.nbytes <= start + memory.nbytes
            for start, memory in reversed(self.memory.items())
        )

    def _check_allocated(self, spans: Iterable[Span]) -> None:
        for address, nbytes in spans:
            if nbytes and not self._holds(Span(address, nbytes)):
                raise RunError(f"out of bounds: {nbytes} bytes at {address:#x} are not allocated")


def _give(result: int, value: int) -> None:
    ctypes.c_uint64.from_address(result).value = value


def _give_int(result: int, value: int) -> None:
    ctypes.c_int.from_address(result).value = value
