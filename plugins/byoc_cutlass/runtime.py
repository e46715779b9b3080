"""The `cuda` runtime: it loads each kernel's code once, and turns calls into launches."""

import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byoc_cutlass.device import STATUS_BYTES, CudaDevice
from byoc_cutlass.driver import Function, KernelLaunch, MemorySpan
from byoc_cutlass.launches import DeviceKernel, Integer, Parameter, Pointer, Real, kernel_of
from core_ir.errors import ArtifactError, RunError
from core_ir.types import Array
from json_runtime import DeviceTensor, Runtime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.provisional import SizeResolver, symbols_in

_KEPT_LAUNCHES = 4096
_LARGEST_EXTENT = 2**31 - 1


@dataclass
class _Code:
    function: Function
    allowed_shared_bytes: int = 0


class CudaRuntime(Runtime):
    reentrant = True  # a model that has a device runs on one thread at a time anyway

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._loaded: dict[tuple[bytes, str], _Code] = {}

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        if not isinstance(self.device, CudaDevice):
            raise ArtifactError(f"CUDA kernels cannot run on the device {module.device!r}")
        kernel = kernel_of(module)
        key = hashlib.sha256(kernel.cubin + kernel.ptx.encode()).digest(), kernel.entry
        if key not in self._loaded:
            self._loaded[key] = _Code(self.device.driver.load(kernel))
        launcher = _Launcher(self.device, kernel, self._loaded[key], module.messages)
        return dict.fromkeys(module.symbols, launcher.call)


class _Launcher:
    """Turns the calls of one kernel into launches.

    Equal calls give the very same `KernelLaunch`, by which the device knows a sequence again.
    """

    def __init__(
        self, device: CudaDevice, kernel: DeviceKernel, code: _Code, messages: Sequence[str]
    ) -> None:
        self._device, self._kernel, self._code = device, kernel, code
        self._symbols = [symbols_in([size]) for size in kernel.sizes]
        self._status = [MemorySpan(device.new_status(messages), STATUS_BYTES)] if messages else []
        self._launch = functools.lru_cache(_KEPT_LAUNCHES)(self._new_launch)
        if isinstance(kernel.shared_bytes, int):  # so that a GPU with too little fails at load
            self._allow(kernel.shared_bytes)

    def call(self, buffers: Sequence[DeviceTensor], dims: Sequence[int]) -> None:
        spans = tuple([(buffer.address, buffer.nbytes) for buffer in buffers])
        if launch := self._launch(spans, tuple(dims)):
            self._device.launch(launch)

    def _new_launch(
        self, buffers: tuple[tuple[int, int], ...], dims: Sequence[int]
    ) -> KernelLaunch | None:
        kernel = self._kernel
        sizes = SizeResolver({s: dim for (s,), dim in zip(self._symbols, dims, strict=True)})
        grid, block = (tuple(map(sizes.value, each)) for each in (kernel.grid, kernel.block))
        if min(grid) <= 0:
            return None
        if max(grid) > _LARGEST_EXTENT:
            raise RunError(f"the launch of {kernel.entry} is beyond the limits: its grid is {grid}")
        largest = max((nbytes for _, nbytes in buffers), default=0)
        if kernel.largest_argument is not None and largest > kernel.largest_argument:
            raise RunError(
                f"the kernel {kernel.entry} takes tensors of up to {kernel.largest_argument} bytes,"
                f" and is given one of {largest}"
            )
        self._allow(shared_bytes := sizes.value(kernel.shared_bytes))
        spans = (*(MemorySpan(*buffer) for buffer in buffers), *self._status)
        arguments = tuple(self._packed(each, spans, sizes) for each in kernel.parameters)
        return KernelLaunch(self._code.function, grid, block, shared_bytes, arguments, spans)

    def _allow(self, shared_bytes: int) -> None:
        """Raise the function's limit of dynamic shared memory, if it is lower than this."""
        if shared_bytes > self._code.allowed_shared_bytes:
            self._device.driver.allow_shared_bytes(self._code.function, shared_bytes)
            self._code.allowed_shared_bytes = shared_bytes

    def _packed(
        self, parameter: Parameter, spans: Sequence[MemorySpan], sizes: SizeResolver
    ) -> bytes:
        """The bytes of one parameter of a launch."""
        match parameter:
            case Pointer(position):
                return struct.pack("<Q", spans[position].address)
            case Real(value, bits):
                return struct.pack("<f" if bits == 32 else "<d", value)
            case Integer(size, bits):
                try:
                    return sizes.value(size).to_bytes(bits // 8, "little", signed=True)
                except OverflowError:
                    raise RunError(
                        f"the kernel {self._kernel.entry} counts in {bits} bits,"
                        f" and is given {sizes.value(size)}"
                    ) from None
        return struct.pack("<Q", self._status[0].address if self._status else 0)
