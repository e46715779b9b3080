"""The few calls of the CUDA driver that the device needs, and how to make them on a real GPU.

A driver has one context and one stream. What is asked of the stream happens in order, at some time
before the next `synchronise` returns, which is also where a kernel's fault is reported.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, get_args

from byoc_cutlass.launches import Arch, DeviceKernel
from core_ir.errors import ArtifactError, RunError

Function: TypeAlias = Any
Graph: TypeAlias = Any
_SIMULATOR = (
    "The simulator runs it on the CPU: load it with devices={'cuda': {'simulate': True}},"
    " or pass --simulate"
)
_OLDEST_DRIVER = 13000
"""Machine code from NVRTC 13 needs a driver for CUDA 13.0."""
_ORIN = (8, 7)
"""NVIDIA promises that machine code carries over between desktop GPUs only."""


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
    def make_graph(self, launches: Sequence[KernelLaunch]) -> Graph:
        """Make a graph in which each launch waits for the one before it."""

    @abstractmethod
    def launch_graph(self, graph: Graph) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Graph) -> None:
        """Free a graph. A launch of it that is under way still finishes."""

    @abstractmethod
    def synchronise(self) -> None: ...

    @abstractmethod
    def release(self) -> None: ...


class GpuDriver(Driver):
    """NVIDIA's driver. It shares the primary context with other libraries, and keeps theirs."""

    def __init__(self, ordinal: int = 0) -> None:
        try:
            device = self._find(ordinal)
        except (ImportError, OSError, RuntimeError, RunError) as error:
            raise ArtifactError(
                f"the model needs a GPU, and cannot use CUDA's driver: {error}. {_SIMULATOR}"
            ) from error
        attribute = self._cuda.CUdevice_attribute
        self.capability: tuple[int, ...] = tuple(
            self._ask("cuDeviceGetAttribute", each, device)
            for each in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.name: str = self._ask("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        with ExitStack() as acquired:
            self._context = self._ask("cuDevicePrimaryCtxRetain", device)
            acquired.callback(self._ask, "cuDevicePrimaryCtxRelease", device)
            flags = self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream = self._call("cuStreamCreate", int(flags))
            acquired.callback(self._call, "cuStreamDestroy", self._stream)
            self._acquired = acquired.pop_all()

    @property
    def arch(self) -> str | None:
        """The newest architecture that the backend builds for and that this GPU runs."""
        known = [arch for arch in get_args(Arch) if _capability_of(arch) <= self.capability]
        return max(known, key=_capability_of, default=None)

    def allocate(self, nbytes: int) -> int:
        return int(self._call("cuMemAlloc", nbytes))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, nbytes: int) -> int:
        # With unified addressing, which every 64-bit process has, the GPU uses the same address.
        return int(self._call("cuMemHostAlloc", nbytes, self._cuda.CU_MEMHOSTALLOC_DEVICEMAP))

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def copy_to_device(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, nbytes, self._stream)

    def copy_to_host(self, target: int, source: int, nbytes: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, nbytes, self._stream)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._call("cuMemsetD8Async", address, byte, nbytes, self._stream)

    def load(self, kernel: DeviceKernel) -> Function:
        image = self._image(kernel)
        try:
            module = self._call("cuModuleLoadData", image)
            self._acquired.callback(self._call, "cuModuleUnload", module)
            return self._call("cuModuleGetFunction", module, kernel.entry.encode())
        except RunError as error:
            raise ArtifactError(
                f"the {self.name} cannot load code for {kernel.arch}: {error}. {_SIMULATOR}"
            ) from None

    def allow_shared_bytes(self, function: Function, nbytes: int) -> None:
        attribute = self._cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call("cuFuncSetAttribute", function, attribute, nbytes)

    def launch(self, launch: KernelLaunch) -> None:
        values, shape = _values_of(launch), (*launch.grid, *launch.block, launch.shared_bytes)
        self._call(
            "cuLaunchKernel", launch.function, *shape, self._stream, ctypes.addressof(values), 0
        )

    def make_graph(self, launches: Sequence[KernelLaunch]) -> Graph:
        # Capturing the stream would fail if another thread synchronised the device meanwhile.
        with self._current():
            graph, before = self._ask("cuGraphCreate", 0), list[object]()
            try:
                for launch in launches:
                    node, values = self._cuda.CUDA_KERNEL_NODE_PARAMS(), _values_of(launch)
                    node.func, node.kernelParams = launch.function, ctypes.addressof(values)
                    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
                    node.blockDimX, node.blockDimY, node.blockDimZ = launch.block
                    node.sharedMemBytes = launch.shared_bytes
                    before = [self._ask("cuGraphAddKernelNode", graph, before, len(before), node)]
                return self._ask("cuGraphInstantiate", graph, 0)
            finally:
                self._ask("cuGraphDestroy", graph)

    def launch_graph(self, graph: Graph) -> None:
        self._call("cuGraphLaunch", graph, self._stream)

    def destroy_graph(self, graph: Graph) -> None:
        self._call("cuGraphExecDestroy", graph)

    def synchronise(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def release(self) -> None:
        self._acquired.close()

    def _find(self, ordinal: int) -> object:
        """Start the driver, check its version, and return the GPU of this ordinal."""
        from cuda.bindings import driver

        self._cuda: Any = driver
        self._ask("cuInit", 0)
        if (version := self._ask("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise RunError(f"it is for CUDA {version // 1000}.{version % 1000 // 10}, not 13")
        if not 0 <= ordinal < (count := self._ask("cuDeviceGetCount")):
            raise RunError(f"it has {count} GPUs, so none has the ordinal {ordinal}")
        return self._ask("cuDeviceGet", ordinal)

    def _image(self, kernel: DeviceKernel) -> bytes:
        """The code to load: the cubin for a GPU of its generation, and PTX for a newer one."""
        wanted = _capability_of(kernel.arch)
        if self.capability < wanted:
            found = "sm_{}{}".format(*self.capability)
            advice = f"build it with arch={self.arch}" if self.arch else "no arch is that old"
            raise ArtifactError(
                f"the model was built for {kernel.arch}, and the {self.name} is only {found}:"
                f" {advice}. {_SIMULATOR}"
            )
        runs_cubin = self.capability[0] == wanted[0] and self.capability != _ORIN
        return kernel.cubin if runs_cubin else kernel.ptx.encode() + b"\0"

    def _call(self, function: str, *arguments: object) -> Any:
        """Call the driver with our context current."""
        with self._current():
            return self._ask(function, *arguments)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Make our context current on this thread, since any thread may run or close a model."""
        self._ask("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._ask("cuCtxPopCurrent")

    def _ask(self, function: str, *arguments: object) -> Any:
        """Call the driver, check the status, and return its first result."""
        status, *results = getattr(self._cuda, function)(*arguments)
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise RunError(f"{function} failed with {status.name}")
        return results[0] if results else None


def _values_of(launch: KernelLaunch) -> "ctypes.Array[ctypes.c_char_p]":
    """An array of pointers to a launch's arguments. The driver copies those before it returns."""
    return (ctypes.c_char_p * len(launch.arguments))(*launch.arguments)


def _capability_of(arch: str) -> tuple[int, ...]:
    return divmod(int(arch.removeprefix("sm_")), 10)
