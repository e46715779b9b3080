"""The `cuda` device. All of it runs alike on NVIDIA's driver and on the simulator.

`native/device.c` is the same device, for an exported library.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, get_args

from zlib_ng.zlib_ng import crc32

from byoc_cutlass.driver import Copy3D, Cu, Driver
from byoc_cutlass.foreign import foreign_tensor
from byoc_cutlass.launch_queue import STATUS_BYTES, LaunchQueue
from byoc_cutlass.modules import Arch, DeviceKernel, capability_of
from core_ir.errors import ArtifactError, RunError
from core_ir.types import Array
from json_runtime import DeviceTensor
from json_runtime.native import NativeForm
from json_runtime.provisional import POISON, Rows, SharedDevice, address_of

OLDEST_DRIVER = 13000
"""Machine code from NVRTC 13 needs a driver for CUDA 13.0."""
ORIN = 87
"""NVIDIA promises that machine code carries over between desktop GPUs only."""
KEPT_SEQUENCES = 1024
_SIMULATOR = (
    "The simulator runs it on the CPU: load it with devices={'cuda': {'simulate': True}},"
    " or pass --simulate"
)


class CudaDevice(SharedDevice):
    """An NVIDIA GPU, or its simulator: a stream in the primary context, which others share.

    A region's launches are queued. A sequence that comes again is replayed as a CUDA graph.
    """

    @dataclass(frozen=True)
    class Options:
        simulate: bool = False
        ordinal: int = 0
        graphs: bool = True

    options: Options

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        try:
            self.driver = _driver(self.options)
            gpu = self._find_gpu()
        except (OSError, AttributeError, RunError) as error:
            raise ArtifactError(
                f"the model needs a GPU, and cannot use CUDA's driver: {error}. {_SIMULATOR}"
            ) from error
        self._graphs: dict[int, tuple[bytes, int] | None] = {}
        """By the checksum of a sequence: it and its graph, or None if it has come only once."""
        self._statuses: list[tuple[ctypes.c_int32, Sequence[str]]] = []
        self._copy_words = words = (ctypes.c_int64 * Copy3D.WORDS)()
        words[Copy3D.TARGET_TYPE] = words[Copy3D.SOURCE_TYPE] = Cu.MEMORYTYPE_DEVICE
        self._is_active = False
        with ExitStack() as acquired:  # unwound only if this fails
            self._context = self.driver.get("cuDevicePrimaryCtxRetain", gpu)
            acquired.callback(self.driver.call, "cuDevicePrimaryCtxRelease_v2", gpu)
            self.stream = self._get("cuStreamCreate", Cu.STREAM_NON_BLOCKING)
            acquired.callback(self._call, "cuStreamDestroy_v2", self.stream)
            self._event = self._get("cuEventCreate", Cu.EVENT_DISABLE_TIMING)
            acquired.callback(self._call, "cuEventDestroy_v2", self._event)
            self.queue = LaunchQueue(self.driver, self.stream)
            self.handle, self._acquired = self.queue.address, acquired.pop_all()

    @property
    def arch(self) -> str | None:
        """The newest architecture that the backend builds for and that this GPU runs."""
        known = [arch for arch in get_args(Arch) if capability_of(arch) <= self.capability]
        return max(known, key=capability_of, default=None)

    def allocate(self, nbytes: int) -> int:
        return self._get("cuMemAlloc_v2", nbytes)

    def free(self, address: int) -> None:
        self._call("cuMemFree_v2", address)

    def upload(self, address: int, source: Array) -> None:
        self.copy(address, address_of(source), Rows(source.nbytes))
        self.synchronise()  # until then the driver may still read `source`

    def download(self, target: Array, address: int) -> None:
        self.copy(address_of(target), address, Rows(target.nbytes))

    def copy(self, target: int, source: int, rows: Rows) -> None:
        if rows.number == 1:
            self._call("cuMemcpyAsync", target, source, rows.nbytes, self.stream)
            return
        words = self._copy_words
        words[Copy3D.TARGET], words[Copy3D.SOURCE] = target, source
        words[Copy3D.WIDTH], words[Copy3D.HEIGHT], words[Copy3D.DEPTH] = rows.nbytes, rows.number, 1
        words[Copy3D.TARGET_HEIGHT] = words[Copy3D.SOURCE_HEIGHT] = rows.number
        words[Copy3D.TARGET_PITCH], words[Copy3D.SOURCE_PITCH] = (
            rows.target_pitch,
            rows.source_pitch,
        )
        self._call("cuMemcpy3DAsync_v2", ctypes.addressof(words), self.stream)

    def poison(self, address: int, nbytes: int) -> None:
        self.fill(address, POISON, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._call("cuMemsetD8Async", address, byte, nbytes, self.stream)

    def adopt(self, tensor: object, is_written: bool) -> DeviceTensor | None:
        with self._current():  # a producer orders our stream after its own on the current GPU
            foreign = foreign_tensor(tensor, self.stream, is_written)
        if foreign is None:
            return None
        if foreign.tensor.nbytes:
            attribute, ours = Cu.POINTER_ATTRIBUTE_DEVICE_ORDINAL, self.options.ordinal
            if (
                its := self._get("cuPointerGetAttribute", attribute, foreign.tensor.address)
            ) != ours:
                raise ValueError(f"it is on GPU {its}, and the model on GPU {ours}")
        if foreign.stream is not None:
            self._call("cuEventRecord", self._event, foreign.stream)
            self._call("cuStreamWaitEvent", self.stream, self._event, 0)
        return foreign.tensor

    def load(self, kernel: DeviceKernel) -> list[int]:
        """Load a kernel until `release`, and return its header as the launch queue takes it."""
        image, entry = map(
            ctypes.create_string_buffer, (self._image(kernel), kernel.entry.encode())
        )
        try:
            module = self._get("cuModuleLoadData", ctypes.addressof(image))
            self._acquired.callback(self._call, "cuModuleUnload", module)
            function = self._get("cuModuleGetFunction", module, ctypes.addressof(entry))
            limit = Cu.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, limit, kernel.shared_bytes)
        except RunError as error:
            advice = "" if self.options.simulate else f". {_SIMULATOR}"
            raise ArtifactError(
                f"the {self.hardware} cannot load code for sm_{kernel.capability}: {error}{advice}"
            ) from None
        return kernel.header(function, self._new_status(kernel.messages) if kernel.messages else 0)

    def synchronise(self) -> None:
        try:
            with self._current():
                self._flush()
                self.driver.call("cuStreamSynchronize", self.stream)
        finally:
            self._raise_failed_check()  # which is the likely cause of any fault that followed it

    def activate(self) -> None:
        """Make our context current for a run, in which the launcher may call the driver too."""
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        self._is_active = True

    def close(self) -> None:
        self._flush()

    def deactivate(self) -> None:
        try:
            self.synchronise()
        finally:
            self._is_active = False
            self.driver.get("cuCtxPopCurrent_v2")

    def release(self) -> None:
        self._statuses.clear()
        with self._acquired, self._current():
            while self._graphs:
                self._forget(next(iter(self._graphs)))

    @classmethod
    def native_form(cls, options: Options) -> NativeForm | None:
        from byoc_cutlass.native import device_form

        return None if options.simulate else device_form(options.ordinal, options.graphs)

    def _find_gpu(self) -> int:
        """Start the driver, check its version, and find the GPU's name and capability."""
        driver, ordinal = self.driver, self.options.ordinal
        driver.call("cuInit", 0)
        if (version := driver.get("cuDriverGetVersion")) < OLDEST_DRIVER:
            raise RunError(f"it is for CUDA {version // 1000}.{version % 1000 // 10}, not 13")
        if not 0 <= ordinal < (count := driver.get("cuDeviceGetCount")):
            raise RunError(f"it has {count} GPUs, so none has the ordinal {ordinal}")
        gpu, name = driver.get("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", ctypes.addressof(name), len(name), gpu)
        major = driver.get(
            "cuDeviceGetAttribute", Cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu
        )
        minor = driver.get(
            "cuDeviceGetAttribute", Cu.DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu
        )
        self.hardware, self.capability = name.value.decode(), 10 * major + minor
        return gpu

    def _image(self, kernel: DeviceKernel) -> bytes:
        """The code to load: the cubin for a GPU of its generation, and PTX for a newer one."""
        if self.capability < kernel.capability:
            advice = f"build it with arch={self.arch}" if self.arch else "no arch is that old"
            raise ArtifactError(
                f"the model was built for sm_{kernel.capability}, and the {self.hardware} is only"
                f" sm_{self.capability}: {advice}. {_SIMULATOR}"
            )
        runs_cubin = self.capability // 10 == kernel.capability // 10 and self.capability != ORIN
        return kernel.cubin if runs_cubin else kernel.ptx.encode()

    def _new_status(self, messages: Sequence[str]) -> int:
        """The address of an int in which a kernel can leave the number of one of these messages.

        It is in the host's memory, so a run in which nothing fails pays no copy for it.
        """
        address = self._get("cuMemHostAlloc", STATUS_BYTES, Cu.MEMHOSTALLOC_DEVICEMAP)
        self._acquired.callback(self._call, "cuMemFreeHost", address)
        status = ctypes.c_int32.from_address(address)
        status.value = 0
        self._statuses.append((status, messages))
        return address

    def _raise_failed_check(self) -> None:
        failures = []
        for status, messages in self._statuses:
            if number := status.value:
                status.value = 0
                is_known = 0 < number <= len(messages)
                failures.append(messages[number - 1] if is_known else f"status {number}")
        if failures:
            raise RunError(failures[0])

    def _flush(self) -> None:
        """Send the queue to the driver, as a graph if there is one for it."""
        if self.queue.is_clear:
            return
        try:
            if graph := self._graph():
                self.driver.call("cuGraphLaunch", graph, self.stream)
            else:
                self.queue.submit()
        finally:
            self.queue.clear()

    def _graph(self) -> int | None:
        """The queue's CUDA graph, or None the first time: its sizes may never come again."""
        if not self.options.graphs or not self.queue.has_several:
            return None
        contents = bytes(self.queue.contents)
        if (key := crc32(contents)) not in self._graphs:
            if len(self._graphs) == KEPT_SEQUENCES:
                self._forget(next(iter(self._graphs)))
            self._graphs[key] = None
            return None
        known = self._graphs[key] or (contents, self._new_graph())
        del self._graphs[key]
        self._graphs[key] = known
        return known[1] if known[0] == contents else None

    def _new_graph(self) -> int:
        # Capturing the stream would fail if another thread synchronised the device meanwhile.
        graph, before = self.driver.get("cuGraphCreate", 0), ctypes.c_uint64()
        try:
            for record in self.queue.records():
                dependencies = (ctypes.addressof(before), 1) if before else (0, 0)
                node = self.queue.address + 8 * record
                before.value = self.driver.get(
                    "cuGraphAddKernelNode_v2", graph, *dependencies, node
                )
            return self.driver.get("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            self.driver.call("cuGraphDestroy", graph)

    def _forget(self, key: int) -> None:
        if known := self._graphs.pop(key):
            self.driver.call("cuGraphExecDestroy", known[1])

    def _call(self, function: str, *arguments: int) -> None:
        with self._current():
            self.driver.call(function, *arguments)

    def _get(self, function: str, *arguments: int) -> int:
        with self._current():
            return self.driver.get(function, *arguments)

    def _current(self) -> AbstractContextManager[None]:
        """Have our context be current, since any thread may use or close a model between runs."""
        return nullcontext() if self._is_active else self._pushed()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.get("cuCtxPopCurrent_v2")


def _driver(options: CudaDevice.Options) -> Driver:
    if not options.simulate:
        return Driver()
    from byoc_cutlass.simulator import SimulatedDriver

    return SimulatedDriver()
