"""The few calls of the CUDA driver that the device needs. A GPU and the simulator both give them.

A driver has one context and one stream. What is asked of the stream happens in order, at some time
before the next `synchronise` returns, which is also where a kernel's fault is reported.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from byoc_cutlass.launches import DeviceKernel

Function: TypeAlias = Any
Graph: TypeAlias = Any


class MemorySpan(NamedTuple):
    address: int
    nbytes: int


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    function: Function
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[bytes, ...]
    """The value of each parameter, as the kernel lays it out."""
    spans: tuple[MemorySpan, ...]
    """The global memory that it has a right to. Only the simulator can hold it to that."""


class Driver(ABC):
    """CUDA's driver. It raises `RunError`, or `ArtifactError` for code that cannot be loaded."""

    name: str = ""
    """Of the GPU's model, if there is a GPU."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Device memory, aligned to 256 bytes."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Page-locked host memory, which kernels reach at the same address."""

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def copy_to_device(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy_to_host(self, target: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def load(self, kernel: DeviceKernel) -> Function:
        """Load a kernel's code, which stays until `release`."""

    @abstractmethod
    def allow_shared_bytes(self, function: Function, nbytes: int) -> None:
        """Raise a function's limit of dynamic shared memory, which starts at 48 KB in all."""

    @abstractmethod
    def launch(self, launch: KernelLaunch) -> None: ...

    @abstractmethod
    def begin_capture(self) -> None:
        """Until `end_capture`, launches are recorded instead, and nothing else may be asked."""

    @abstractmethod
    def end_capture(self) -> Graph: ...

    @abstractmethod
    def launch_graph(self, graph: Graph) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Graph) -> None:
        """Free a graph. A launch of it that is under way still finishes."""

    @abstractmethod
    def synchronise(self) -> None: ...

    @abstractmethod
    def release(self) -> None: ...
