"""One launch in the simulator: reading it from the driver's arguments, checking and running it."""

import ctypes
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from byoc_cutlass.launch_queue import Record
from byoc_cutlass.simulator import engine
from byoc_cutlass.simulator.translation import translate
from core_ir.errors import ArtifactError, RunError

DEFAULT_SHARED_BYTES = 48 * 1024
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}
"""For one block, once its function has asked for more than the default."""
_THREADS = 1024


class Span(NamedTuple):
    address: int
    nbytes: int


def words_at(address: int, count: int) -> list[int]:
    return (ctypes.c_int64 * count).from_address(address)[:]


class Function:
    """A loaded kernel. The simulated GPU has the limits of the `arch` that it was compiled for."""

    def __init__(self, ptx: str, entry: str) -> None:
        self.arch = "".join(re.findall(r"\.target (\w+)", ptx))
        if self.arch not in SHARED_BYTES:
            known = ", ".join(SHARED_BYTES)
            raise ArtifactError(f"the simulator knows {known}, and the code is for {self.arch}")
        self.kernel = translate(ptx, entry)
        self.allowed_shared_bytes = DEFAULT_SHARED_BYTES - self.kernel.static_shared_bytes

    def allow_shared_bytes(self, nbytes: int) -> None:
        total, limit = self.kernel.static_shared_bytes + nbytes, SHARED_BYTES[self.arch]
        if total > limit:
            raise RunError(
                f"the kernel {self.kernel.entry} is beyond the limits: it needs {total} bytes"
                f" of shared memory, and {self.arch} has {limit}"
            )
        self.allowed_shared_bytes = nbytes


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    parameters: bytes
    spans: tuple[Span, ...]
    """The global memory that it has a right to."""

    @classmethod
    def of(cls, function: Function, geometry: int, pointers: int) -> "Launch":
        """Read a launch, given the addresses of its seven numbers and of a record's pointers."""
        *extents, shared_bytes = (ctypes.c_uint32 * 7).from_address(geometry)
        (count,) = words_at(pointers - 8 * (Record.POINTERS - Record.COUNT), 1)
        values = [word for pointer in words_at(pointers, count) for word in words_at(pointer, 1)]
        rights = words_at(pointers + 16 * count, count)
        spans = tuple(Span(*pair) for pair in zip(values, rights, strict=True) if pair[1])
        shape = tuple(extents[:3]), tuple(extents[3:]), shared_bytes
        launch = cls(function, *shape, _laid_out(function, values), spans)
        if excess := launch._broken_limit():
            raise RunError(f"the launch of {function.kernel.entry} is beyond the limits: {excess}")
        return launch

    def execute(self) -> None:
        kernel, spans = self.function.kernel, np.array(self.spans, "u8").tobytes()
        shared_bytes = kernel.static_shared_bytes + self.shared_bytes
        report = engine.run(
            engine.EngineLaunch(
                *(kernel.code, kernel.literals, self.parameters, kernel.constants, spans),
                *(len(kernel.literals) // 16, kernel.register_count, len(self.spans)),
                *(len(self.parameters), len(kernel.constants), kernel.local_bytes, shared_bytes),
                *(self.grid, self.block),
            )
        )
        if report is not None:
            raise RunError(
                f"the kernel {kernel.entry}, in thread {report.thread} of block"
                f" {tuple(report.block)}, at `{kernel.statements[report.place]}`:"
                f" {report.what.decode()}"
            )

    def _broken_limit(self) -> str | None:
        """The first of CUDA's limits that it breaks, or None."""
        most = min(self.function.kernel.most_threads or _THREADS, _THREADS)
        if not 0 < (threads := math.prod(self.block)) <= most:
            return f"its block has {threads} threads, and the limit is {most}"
        if self.shared_bytes > (allowed := self.function.allowed_shared_bytes):
            return f"it asks for {self.shared_bytes} bytes of shared memory, and has {allowed}"
        return None


def _laid_out(function: Function, values: list[int]) -> bytes:
    """Lay out a kernel's parameters. The last value is the status, which it need not take."""
    kernel, parameters = function.kernel, b""
    if not len(values) - 1 <= len(kernel.parameters) <= len(values):
        given = len(values) - 1
        raise RunError(f"{kernel.entry} takes {len(kernel.parameters)} parameters, and has {given}")
    for place, value in zip(kernel.parameters, values, strict=False):
        nbytes = place.stop - place.start
        if value >> 8 * nbytes not in (0, -1):
            raise RunError(f"{kernel.entry} takes a parameter of {nbytes} bytes, and has {value}")
        word = value.to_bytes(8, "little", signed=True)
        parameters = parameters.ljust(place.start, b"\0") + word[:nbytes]
    return parameters
