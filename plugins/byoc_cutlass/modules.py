"""The modules of the `cuda` runtime. Each is one kernel, and each call of it is a launch.

A kernel's parameters are its buffers, then its scalars, and perhaps a `volatile int *` in which a
thread that fails stores the number of a message, from 1. The Program works out all that may vary:
a call's dims are the number of blocks, the scalars, and the bytes of each buffer.
"""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, TypeAlias

from core_ir.errors import ArtifactError
from json_runtime import RuntimeModule

RUNTIME = "cuda"
MAGIC = b"byocCUDA"
LARGEST_INT, NO_LIMIT = 2**31 - 1, 2**63 - 1

Arch: TypeAlias = Literal["sm_80", "sm_86", "sm_89", "sm_90"]


class Header(IntEnum):
    """The int64s that a module's bytes start with, and that the launcher reads of a loaded one.

    The limits go on for each dim. Then come the machine code, and some strings that end in nulls:
    the PTX, the entry and the messages.
    """

    MAGIC = 0
    CAPABILITY = 1
    CUBIN_BYTES = 2
    MESSAGES = 3
    THREADS = 4
    SHARED_BYTES = 5
    BUFFERS = 6
    SCALARS = 7
    FUNCTION = 8
    STATUS = 9
    """These two are filled in at load."""
    LIMITS = 10


@dataclass(frozen=True)
class DeviceKernel:
    capability: int
    """80 for `sm_80`."""
    cubin: bytes
    ptx: str
    entry: str
    threads: int
    shared_bytes: int
    """Of dynamic shared memory."""
    buffer_limits: tuple[int, ...]
    """The most bytes that each buffer may have."""
    scalar_limits: tuple[int, ...]
    messages: tuple[str, ...] = ()

    @classmethod
    def of(cls, module: RuntimeModule) -> "DeviceKernel":
        try:
            return cls._decoded(module.data)
        except (struct.error, ValueError) as error:
            names = ", ".join(module.symbols)
            raise ArtifactError(f"the CUDA module of {names} is malformed: {error}") from None

    def header(self, function: int = 0, status: int = 0) -> list[int]:
        return [
            *(int.from_bytes(MAGIC, "little"), self.capability, len(self.cubin)),
            *(len(self.messages), self.threads, self.shared_bytes),
            *(len(self.buffer_limits), len(self.scalar_limits), function, status),
            *(LARGEST_INT, *self.scalar_limits, *self.buffer_limits),
        ]

    def module(self, symbol: str, sources: Mapping[str, str]) -> RuntimeModule:
        header, strings = self.header(), (self.ptx, self.entry, *self.messages)
        text = b"".join(each.replace("\0", r"\x00").encode() + b"\0" for each in strings)
        data = struct.pack(f"<{len(header)}q", *header) + self.cubin + text
        return RuntimeModule(RUNTIME, data, {symbol: len(self.buffer_limits)}, sources=sources)

    @classmethod
    def _decoded(cls, data: bytes) -> "DeviceKernel":
        header = struct.unpack_from(f"<{Header.LIMITS:d}q", data)
        scalars = header[Header.SCALARS]
        count = 1 + scalars + header[Header.BUFFERS]
        _, *limits = struct.unpack_from(f"<{count}q", data, 8 * Header.LIMITS)
        start = 8 * (Header.LIMITS + count)
        end = start + header[Header.CUBIN_BYTES]
        ptx, entry, *messages, rest = data[end:].decode().split("\0")
        if rest or len(messages) != header[Header.MESSAGES]:
            raise ValueError("it is cut short")
        return cls(
            capability=header[Header.CAPABILITY],
            cubin=data[start:end],
            ptx=ptx,
            entry=entry,
            threads=header[Header.THREADS],
            shared_bytes=header[Header.SHARED_BYTES],
            buffer_limits=tuple(limits[scalars:]),
            scalar_limits=tuple(limits[:scalars]),
            messages=tuple(messages),
        )


def capability_of(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def scalar_limits(ptx: str, entry: str, buffers: int) -> tuple[int, ...]:
    """The largest value of each of a kernel's parameters after its buffers, as its PTX types it."""
    (parameters,) = re.findall(rf"\.entry {entry}\(([^)]*)\)", ptx)
    types = re.findall(r"\.param \.(\w+)", parameters)[buffers:]
    return tuple(LARGEST_INT if each in ("u32", "s32") else NO_LIMIT for each in types)


def float_bits(value: float) -> int:
    """A `float` parameter as a dim."""
    return int.from_bytes(struct.pack("<f", value), "little")
