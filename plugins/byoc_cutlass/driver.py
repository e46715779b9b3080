"""CUDA's driver API, as far as the device needs it. The simulator gives the same functions.

The tables here are also what an exported library's C is compiled against.
"""

import ctypes
from enum import IntEnum
from typing import Any

from core_ir.errors import RunError

LIBRARY = "libcuda.so.1"

FUNCTIONS = {
    "cuInit": "i",
    "cuGetErrorName": "ip",
    "cuDriverGetVersion": "p",
    "cuDeviceGetCount": "p",
    "cuDeviceGet": "pi",
    "cuDeviceGetAttribute": "pii",
    "cuDeviceGetName": "pii",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuDevicePrimaryCtxRelease_v2": "i",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuStreamCreate": "pi",
    "cuStreamSynchronize": "p",
    "cuStreamWaitEvent": "ppi",
    "cuStreamDestroy_v2": "p",
    "cuEventCreate": "pi",
    "cuEventRecord": "pp",
    "cuEventDestroy_v2": "p",
    "cuMemAlloc_v2": "pn",
    "cuMemFree_v2": "n",
    "cuMemHostAlloc": "pni",
    "cuMemFreeHost": "p",
    "cuPointerGetAttribute": "pin",
    "cuMemcpyAsync": "nnnp",
    "cuMemcpy3DAsync_v2": "pp",
    "cuMemsetD8Async": "nbnp",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuModuleUnload": "p",
    "cuFuncSetAttribute": "pii",
    "cuLaunchKernelEx": "pppp",
    "cuGraphCreate": "pi",
    "cuGraphAddKernelNode_v2": "pppnp",
    "cuGraphInstantiateWithFlags": "ppn",
    "cuGraphDestroy": "p",
    "cuGraphLaunch": "pp",
    "cuGraphExecDestroy": "p",
}
"""Each symbol, with a letter of `PARAMETERS` for each parameter. All return a status."""
PARAMETERS: dict[str, tuple[Any, str]] = {
    "b": (ctypes.c_uint8, "uint8_t"),
    "i": (ctypes.c_int, "int"),
    "n": (ctypes.c_uint64, "uint64_t"),
    "p": (ctypes.c_uint64, "const void *"),
}
"""How Python and C pass each."""


class Cu(IntEnum):
    """The constants of `cuda.h` that are used, less the `CU_` that their names start with."""

    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    EVENT_DISABLE_TIMING = 2
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    MEMHOSTALLOC_DEVICEMAP = 2
    MEMORYTYPE_DEVICE = 2
    POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
    STREAM_DEFAULT = 0
    STREAM_NON_BLOCKING = 1


class Copy3D(IntEnum):
    """The 64-bit words of a `CUDA_MEMCPY3D` that are not 0 for a copy within a GPU.

    Its depth is always 1. CUDA's 2-D copy may refuse pitches that `cuMemAllocPitch` did not choose.
    """

    SOURCE_TYPE, SOURCE, SOURCE_PITCH, SOURCE_HEIGHT = 4, 6, 9, 10
    TARGET_TYPE, TARGET, TARGET_PITCH, TARGET_HEIGHT = 15, 17, 20, 21
    WIDTH, HEIGHT, DEPTH, WORDS = 22, 23, 24, 25


def prototype(name: str) -> Any:
    """The type of one of `FUNCTIONS`, for ctypes."""
    return ctypes.CFUNCTYPE(ctypes.c_int, *(PARAMETERS[letter][0] for letter in FUNCTIONS[name]))


class Driver:
    """Calls `FUNCTIONS` by name. Pointers are addresses, and a failure is a `RunError`."""

    def __init__(self) -> None:
        """Open NVIDIA's library. This raises `OSError`, or `AttributeError` if it is too old."""
        library = ctypes.CDLL(LIBRARY)
        self._functions = {name: prototype(name)((name, library)) for name in FUNCTIONS}

    def function(self, name: str) -> Any:
        """A function as C sees it."""
        return self._functions[name]

    def call(self, name: str, *arguments: int) -> None:
        self.check(name, self.function(name)(*arguments))

    def get(self, name: str, *arguments: int) -> int:
        """Call a function whose first parameter points to its result, and return that."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.addressof(result), *arguments)
        return result.value

    def check(self, name: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self.function("cuGetErrorName")(status, ctypes.addressof(text))
            reason = text.value.decode() if text.value else f"status {status}"
            raise RunError(f"{name.removesuffix('_v2')} failed: {reason}")
