"""The driver's interface, on the CPU.

Its stream is as late as a real one may be: nothing happens before `synchronise`. So code that
forgets to wait, or reuses a buffer too early, fails here too.
"""

import ctypes
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from byoc_cutlass.driver import Driver, KernelLaunch, MemorySpan
from byoc_cutlass.launches import DeviceKernel
from byoc_cutlass.simulator import engine
from byoc_cutlass.simulator.translation import Translation, translate
from core_ir.errors import ArtifactError, RunError
from core_ir.types import Array
from json_runtime.provisional import POISON, address_of

_ALIGNMENT = 256
DEFAULT_SHARED_BYTES = 48 * 1024
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}
"""For one block, once its function has asked for more than the default."""
_THREADS = 1024
_EXTENTS = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64)}


@dataclass
class _Function:
    kernel: Translation
    arch: str
    allowed_shared_bytes: int


class SimulatedDriver(Driver):
    """A driver for a simulated GPU, of whatever architecture each kernel was compiled for."""

    def __init__(self) -> None:
        engine.library()
        self._memory: dict[int, Array] = {}
        self._stream: deque[Callable[[], object]] = deque()
        self._graphs: dict[int, list[KernelLaunch]] = {}
        self._graph_numbers = itertools.count(1)

    def allocate(self, nbytes: int) -> int:
        try:
            # What is left over keeps an overrun from landing in the next allocation.
            padded = np.full(nbytes + 2 * _ALIGNMENT, POISON, np.uint8)
        except (MemoryError, ValueError):
            raise RunError(f"out of memory for {nbytes} bytes") from None
        memory = padded[-address_of(padded) % _ALIGNMENT :][:nbytes]
        self._memory[address_of(memory)] = memory
        return address_of(memory)

    def free(self, address: int) -> None:
        if self._memory.pop(address, None) is None:
            raise RunError(f"{address:#x} is not the start of an allocation")

    allocate_pinned, free_pinned = allocate, free

    def copy_to_device(self, target: int, source: int, nbytes: int) -> None:
        self._enqueue(partial(ctypes.memmove, target, source, nbytes), MemorySpan(target, nbytes))

    def copy_to_host(self, target: int, source: int, nbytes: int) -> None:
        self._enqueue(partial(ctypes.memmove, target, source, nbytes), MemorySpan(source, nbytes))

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._enqueue(partial(ctypes.memset, address, byte, nbytes), MemorySpan(address, nbytes))

    def load(self, kernel: DeviceKernel) -> _Function:
        if kernel.arch not in SHARED_BYTES:
            known = ", ".join(SHARED_BYTES)
            raise ArtifactError(f"the simulator knows {known}, and the code is for {kernel.arch}")
        translation = translate(kernel.ptx, kernel.entry)
        allowed = DEFAULT_SHARED_BYTES - translation.static_shared_bytes
        return _Function(translation, kernel.arch, allowed)

    def allow_shared_bytes(self, function: _Function, nbytes: int) -> None:
        total, limit = (
            function.kernel.static_shared_bytes + nbytes,
            SHARED_BYTES[function.arch],
        )
        if total > limit:
            raise RunError(
                f"the kernel {function.kernel.entry} is beyond the limits: it needs {total} bytes"
                f" of shared memory, and {function.arch} has {limit}"
            )
        function.allowed_shared_bytes = nbytes

    def launch(self, launch: KernelLaunch) -> None:
        _check(launch)
        self._enqueue(partial(_execute, launch), *launch.spans)

    def make_graph(self, launches: Sequence[KernelLaunch]) -> int:
        for launch in launches:
            _check(launch)
        self._graphs[graph := next(self._graph_numbers)] = list(launches)
        return graph

    def launch_graph(self, graph: int) -> None:
        for launch in self._graphs[graph]:
            self._enqueue(partial(_execute, launch), *launch.spans)

    def destroy_graph(self, graph: int) -> None:
        del self._graphs[graph]

    def synchronise(self) -> None:
        stream, self._stream = self._stream, deque()  # what follows a fault is dropped
        for work in stream:
            work()

    def release(self) -> None:
        self._stream.clear()
        self._memory.clear()

    def _enqueue(self, work: Callable[[], object], *spans: MemorySpan) -> None:
        self._stream += (partial(self._check_allocated, spans), work)

    def _check_allocated(self, spans: tuple[MemorySpan, ...]) -> None:
        for address, nbytes in spans:
            if nbytes and not any(
                start <= address and address + nbytes <= start + memory.nbytes
                for start, memory in reversed(self._memory.items())
            ):
                raise RunError(f"out of bounds: {nbytes} bytes at {address:#x} are not allocated")


def _check(launch: KernelLaunch) -> None:
    """Refuse a launch that breaks a limit, or whose arguments do not fit the kernel."""
    kernel, allowed = launch.function.kernel, launch.function.allowed_shared_bytes
    if excess := _broken_limit(kernel, launch.grid, launch.block, launch.shared_bytes, allowed):
        raise RunError(f"the launch of {kernel.entry} is beyond the limits: {excess}")
    taken = [place.stop - place.start for place in kernel.parameters]
    if (given := list(map(len, launch.arguments))) != taken:
        raise RunError(f"{kernel.entry} takes parameters of {taken} bytes, and is given {given}")


def _execute(launch: KernelLaunch) -> None:
    kernel: Translation = launch.function.kernel
    parameters = b""
    for place, argument in zip(kernel.parameters, launch.arguments, strict=True):
        parameters = parameters.ljust(place.start, b"\0") + argument
    spans = np.array(launch.spans, "u8").tobytes()
    shared_bytes = kernel.static_shared_bytes + launch.shared_bytes
    report = engine.run(
        engine.EngineLaunch(
            *(kernel.code, kernel.literals, parameters, kernel.constants, spans),
            *(len(kernel.literals) // 16, kernel.register_count, len(launch.spans)),
            *(len(parameters), len(kernel.constants), kernel.local_bytes, shared_bytes),
            *(launch.grid, launch.block),
        )
    )
    if report is not None:
        raise RunError(
            f"the kernel {kernel.entry}, in thread {report.thread} of block {tuple(report.block)},"
            f" at `{kernel.statements[report.place]}`: {report.what.decode()}"
        )


def _broken_limit(
    kernel: Translation, grid: tuple[int, ...], block: tuple[int, ...], shared: int, allowed: int
) -> str | None:
    """The first limit in the CUDA programming guide's table that a launch breaks, or None."""
    for name, extents in (("grid", grid), ("block", block)):
        for axis, extent, limit in zip("xyz", extents, _EXTENTS[name], strict=True):
            if not 1 <= extent <= limit:
                return f"its {name} is {extent} long in {axis}, and must be from 1 to {limit}"
    if (threads := math.prod(block)) > (limit := min(kernel.most_threads or _THREADS, _THREADS)):
        return f"its block has {threads} threads, and the limit is {limit}"
    if shared > allowed:
        return f"it asks for {shared} bytes of dynamic shared memory, and is allowed {allowed}"
    return None
