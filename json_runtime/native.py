"""The binary interface of native kernels.

    int32 kernel(void **buffers, const int64 *dims, Context *context);
    int32 task(void *closure, int64 begin, int64 end);

A status of 0 is success. Any other is one more than an index into the module's messages.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

__all__ = ["Call", "Context", "Device", "NativeForm", "NativeKernel", "ThreadPool"]

CONTEXT_VERSION = 3
C_FOLDER = Path(__file__).with_name("c")
"""The headers of runtimes and devices in C, and the JSON graph's reader."""


class Context(ctypes.Structure):
    """What a kernel may ask of the run that it is part of. Fields are only ever appended."""

    _fields_ = (
        ("version", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        # int32 parallel_for(Context *, task, void *closure, int64 count) covers [0, count) with
        # calls of the task, and returns a status other than 0 if any of them did.
        ("parallel_for", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("failed_call", ctypes.c_int64),
        # The handle of the device that the kernel's region runs on. Null on the host.
        ("device", ctypes.c_void_p),
        # The `state` of the `NativeKernel` that is being called.
        ("module", ctypes.c_void_p),
    )


_Address, _Bytes = ctypes.c_void_p, ctypes.c_int64
_Hook = ctypes.CFUNCTYPE(ctypes.c_int32, _Address)
_Transfer = ctypes.CFUNCTYPE(ctypes.c_int32, _Address, _Address, _Address, _Bytes)


class Device(ctypes.Structure):
    """`byoc_device` of native.h: `json_runtime.Device` as C sees it."""

    _fields_ = (
        ("handle", _Address),
        ("allocate", ctypes.CFUNCTYPE(ctypes.c_int32, _Address, _Address, _Bytes)),
        ("free", ctypes.CFUNCTYPE(ctypes.c_int32, _Address, _Address)),
        ("upload", _Transfer),
        ("download", _Transfer),
        ("synchronise", _Hook),
        ("activate", _Hook),
        ("open", _Hook),
        ("close", _Hook),
        ("deactivate", _Hook),
    )

    @classmethod
    def of(cls, library: ctypes.CDLL, prefix: str, handle: int) -> "Device":
        """The driver whose functions are `<prefix>allocate`, `<prefix>free` and so on."""
        return cls(handle, *(kind((prefix + name, library)) for name, kind in cls._fields_[1:]))


class Call(ctypes.Structure):
    """A kernel with its arguments."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("buffers", ctypes.c_void_p),
        ("dims", ctypes.c_void_p),
    )


_Function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True)
class NativeKernel:
    """The address of machine code with the signature above."""

    address: int
    state: int = 0
    """What it finds in `Context.module`."""

    @property
    def function(self) -> Callable[[object, object, object], int]:
        """The kernel, for Python to call."""
        return _Function(self.address)


@dataclass(frozen=True)
class ThreadPool:
    """The addresses of the host's native support. They stay valid in the child of a `fork`."""

    state: int
    """Goes in `Context.pool`."""
    parallel_for: int
    """Goes in `Context.parallel_for`. While the pool is busy, it computes on the calling thread."""
    run_calls: int = 0
    """Unused, as is `Context.failed_call`: the compiled Program makes the calls."""


@dataclass(frozen=True)
class NativeForm:
    """A runtime, a device or a thread pool as code that links into an exported library."""

    files: Mapping[str, bytes] = field(repr=False)
    """By relative path. Each `.c` is compiled and each `.o` linked, and the rest are included."""
    entry: str | None = None
    """Its `byoc_runtime_entry` or `byoc_device_entry`. A runtime has none if its files define the
    module's symbols themselves, as kernels."""
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    cpu_features: Sequence[str] = ()
    """What its objects need of the CPU: an architecture, and then features as LLVM names them."""


def c_headers() -> dict[str, bytes]:
    """The headers that every native form may include, by name."""
    headers = {path.name: path.read_bytes() for path in sorted(C_FOLDER.glob("*.h"))}
    return {"byoc_native.h": Path(__file__).with_suffix(".h").read_bytes(), **headers}
