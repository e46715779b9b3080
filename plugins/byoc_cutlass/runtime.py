"""The `cuda` runtime: it loads each kernel's code, and has its calls queued as launches."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial

from byoc_cutlass.device import CudaDevice
from byoc_cutlass.launch_queue import LaunchQueue
from byoc_cutlass.modules import MAGIC, DeviceKernel
from byoc_cutlass.released import ReleasedLaunch
from core_ir.errors import ArtifactError
from core_ir.types import Array
from json_runtime import DeviceTensor, Runtime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.native import Context, NativeForm, NativeKernel


class CudaRuntime(Runtime):
    reentrant = True  # a model that has a device runs on one thread at a time anyway

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._headers: dict[DeviceKernel, ctypes.Array[ctypes.c_int64]] = {}

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        if not isinstance(device := self.device, CudaDevice):
            raise ArtifactError(f"CUDA kernels cannot run on the device {module.device!r}")
        released = None if module.data.startswith(MAGIC) else ReleasedLaunch(module)
        kernel = released.kernel if released else DeviceKernel.of(module)
        if kernel not in self._headers:
            words = device.load(kernel)
            self._headers[kernel] = (ctypes.c_int64 * len(words))(*words)
        header = self._headers[kernel]
        if self.launcher is None:
            return dict.fromkeys(module.symbols, partial(_call, device.queue, header[:], released))
        submitting = ctypes.byref(Context(device=device.handle))
        device.queue.submit = partial(self.launcher.function, None, None, submitting)
        native = NativeKernel(self.launcher.address, ctypes.addressof(header))
        return dict.fromkeys(module.symbols, native)

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm | None:
        from byoc_cutlass.native import runtime_form

        return runtime_form() if module.launcher else None


def _call(
    queue: LaunchQueue,
    header: Sequence[int],
    released: ReleasedLaunch | None,
    buffers: Sequence[DeviceTensor],
    dims: Sequence[int],
) -> None:
    if released:
        buffers, dims = released.arguments(buffers, dims)
    queue.record(header, [buffer.address for buffer in buffers], dims)
