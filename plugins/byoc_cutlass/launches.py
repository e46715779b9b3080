"""The modules of the `cuda` runtime: a kernel's code, and how a call becomes a launch of it.

    m = symbol("m")
    kernel_module(
        "scale", arch="sm_80", cubin=cubin, ptx=ptx, entry="scale",
        sizes=[m], grid=[(m + 255) // 256], block=[256],
        parameters=[Pointer(0), Pointer(1), integer(m), real(0.5)],
    )

A `KernelCall` of it has two arguments, and one dim, which is the value of `m`.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec

from core_ir.dim import Dim
from core_ir.errors import ArtifactError
from json_runtime import RuntimeModule
from json_runtime.provisional import Record, to_size

RUNTIME = DEVICE = "cuda"

Arch: TypeAlias = Literal["sm_80", "sm_86", "sm_89", "sm_90"]
Extents: TypeAlias = tuple[int | str, int | str, int | str]


class Pointer(Record, frozen=True, tag=True):
    """The address of the call's argument at this position."""

    position: int


class Integer(Record, frozen=True, tag=True):
    value: int | str
    bits: Literal[32, 64]


class Real(Record, frozen=True, tag=True):
    value: float
    bits: Literal[32, 64]


class Status(Record, frozen=True, tag=True):
    """A `volatile int *`, where a thread that fails stores 1 for the first message, and so on."""


Parameter: TypeAlias = Pointer | Integer | Real | Status


class DeviceKernel(Record, frozen=True):
    """What a module's bytes hold, as compressed MessagePack."""

    arch: str
    cubin: bytes
    ptx: str
    entry: str
    sizes: tuple[str, ...]
    grid: Extents
    block: Extents
    shared_bytes: int | str
    parameters: tuple[Parameter, ...]
    largest_argument: int | None = None


def integer(value: Dim, bits: Literal[32, 64] = 64) -> Integer:
    """A parameter that is a `long long` or an `int`. A run in which it does not fit is refused."""
    return Integer(to_size(value), bits)


def real(value: float, bits: Literal[32, 64] = 32) -> Real:
    return Real(value, bits)


def kernel_module(
    symbol: str,
    *,
    arch: str,
    cubin: bytes,
    ptx: str,
    entry: str,
    grid: Sequence[Dim],
    block: Sequence[Dim],
    parameters: Sequence[Parameter],
    sizes: Sequence[Dim] = (),
    shared_bytes: Dim = 0,
    largest_argument: int | None = None,
    messages: Sequence[str] = (),
    sources: Mapping[str, str] | None = None,
) -> RuntimeModule:
    """A module that defines `symbol` as one launch of the `extern "C"` kernel `entry`.

    `sizes` are the symbols that a call's dims give values to, in order. `grid` and `block` have up
    to three extents, x first, and an empty grid launches nothing. `shared_bytes` is the dynamic
    shared memory. A call with an argument of more than `largest_argument` bytes is refused.
    Modules with equal code share it when they are loaded.
    """
    kernel = DeviceKernel(
        arch,
        cubin,
        ptx,
        entry,
        tuple(map(str, sizes)),
        _extents(grid),
        _extents(block),
        to_size(shared_bytes),
        tuple(parameters),
        largest_argument,
    )
    arity = 1 + max((p.position for p in parameters if isinstance(p, Pointer)), default=-1)
    data = zlib.compress(msgspec.msgpack.encode(kernel))
    return RuntimeModule(
        RUNTIME, data, {symbol: arity}, messages=tuple(messages), sources=sources or {}
    )


def kernel_of(module: RuntimeModule) -> DeviceKernel:
    try:
        return msgspec.msgpack.decode(zlib.decompress(module.data), type=DeviceKernel)
    except (zlib.error, msgspec.DecodeError) as error:
        names = ", ".join(module.symbols)
        raise ArtifactError(f"the CUDA module of {names} is malformed: {error}") from None


def _extents(dims: Sequence[Dim]) -> Extents:
    x, y, z = map(to_size, [*dims, *[1] * (3 - len(dims))])
    return x, y, z
