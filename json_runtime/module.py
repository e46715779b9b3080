"""What a codegen leaves in the artifact, and the interface of the runtime that loads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from core_ir.types import HOST, Array
from json_runtime.device import Device
from json_runtime.native import NativeForm, NativeKernel, ThreadPool

__all__ = ["CSource", "Kernel"]

PythonKernel: TypeAlias = Callable[[Sequence[Any], Sequence[int]], None]
"""Called as `kernel(buffers, dims)`. It writes its results into the buffers that it is given.

A region's buffers are its parameters and then its results, dense and row-major. A temporary
arrives as flat `uint8`. Each is an array or, on a device, a `DeviceTensor`."""

Kernel: TypeAlias = NativeKernel | PythonKernel


@dataclass(frozen=True)
class CSource:
    """A module as portable C, which is what lets it be exported."""

    kernels: str
    """Defines `int32_t <symbol>_unpacked(...)` for each symbol, and nothing else that is global."""
    parameters: Mapping[str, Sequence[str]]
    """Those of each: its buffers, its sizes, and `void *device` if it needs that handle."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The library that the kernels call, by relative paths."""
    headers: Sequence[str] = ()
    """The files that the kernels must be preceded by."""
    definitions: Sequence[str] = ()
    """The library's global names."""
    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    is_driver: bool = False
    """Whether the firmware has one copy of the library for all models, as it has of a device's."""


@dataclass(frozen=True)
class RuntimeModule:
    """The code of one region or kernel, as bytes that only its runtime understands."""

    runtime: str
    """The name of that runtime, in the entry-point group `byoc.runtimes`."""
    data: bytes = field(repr=False)
    symbols: Mapping[str, int]
    """The kernels that it defines, each with the number of buffers that it takes."""
    constants: tuple[str, ...] = ()
    """The named constants that its runtime is handed at load."""
    messages: tuple[str, ...] = ()
    """What went wrong, where a native kernel returns the status 1, 2, and so on."""
    cpu_features: tuple[str, ...] = ()
    """What its machine code needs of the CPU. The runtime checks them."""
    sources: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Readable source, by file suffix, for `--dump-ir`. It is not saved."""
    device: str = HOST
    """Where its kernels run. Link fills it in."""
    c_source: CSource | None = field(default=None, repr=False, compare=False)
    """For `export_c`. It is not saved."""
    launcher: str = ""
    """The symbol of its backend's `native_launcher`, as the host compiled it. Link fills it in."""


class Runtime(ABC):
    """Turns modules into callables. Each loaded model makes an instance for each device."""

    reentrant: ClassVar[bool] = False
    """Whether its kernels may run on several threads at once. If not, they run under a lock."""
    device: Device | None = None
    """Where its modules run, unless that is the host. It is set before the first `load`."""
    launcher: NativeKernel | None = None
    """Provisional: the launcher of the module that it is about to load, if that has one."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    @abstractmethod
    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        """Initialise a module, once, and return a kernel for each of its symbols.

        The constants are read-only, dense and 64-byte aligned, and outlive the kernels. They are
        on the host: those that a call passes as arguments are the ones uploaded to a device.
        """

    def close(self) -> None:  # noqa: B027 - most runtimes hold nothing to release
        """Release whatever `load` acquired."""

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm | None:
        """The code that runs a module in an exported library, or None if only Python can.

        Modules whose forms are equal share one copy of it.
        """
        return None


class HostRuntime(Runtime):
    """The runtime of a backend that can be the host."""

    @abstractmethod
    def thread_pool(self) -> ThreadPool:
        """The pool that all native kernels of the model share. `close` ends it."""

    @classmethod
    def native_pool(cls, architecture: str) -> NativeForm | None:
        """That pool for an exported library, with the functions that `WorkerThreads` calls."""
        return None
