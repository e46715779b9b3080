"""The base of runtimes that are written in C, against `json_runtime/c/byoc_module.h`."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from core_ir.errors import PluginError
from core_ir.types import Array, DType
from json_runtime.module import Kernel, Runtime, RuntimeModule
from json_runtime.native import NativeForm, NativeKernel
from json_runtime.system.allocation import address_of

_CPU = 1
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}


def dlpack_dtype(dtype: DType) -> tuple[int, int, int]:
    """An element type as the fields of `byoc_dtype`: its code, bits and lanes."""
    return _DLPACK_CODES[dtype.numpy.kind], 8 * dtype.itemsize, 1


class DlTensor(ctypes.Structure):
    """`byoc_tensor`, which is DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Constant(ctypes.Structure):
    """`byoc_constant`."""

    _fields_ = (("name", ctypes.c_char_p), ("tensor", DlTensor))

    @classmethod
    def of(cls, name: str, array: Array) -> "_Constant":
        dtype = dlpack_dtype(DType.of(array.dtype))
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        return cls(name.encode(), DlTensor(address_of(array), (_CPU, 0), array.ndim, *dtype, shape))


class _Module(ctypes.Structure):
    """`byoc_module`. It keeps alive what it was made of."""

    _fields_ = (
        ("data", ctypes.c_char_p),
        ("nbytes", ctypes.c_int64),
        ("constants", ctypes.POINTER(_Constant)),
        ("symbols", ctypes.POINTER(ctypes.c_char_p)),
        ("constant_count", ctypes.c_int32),
        ("symbol_count", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("device", ctypes.c_void_p),
        ("kernels", ctypes.POINTER(ctypes.c_void_p)),
        ("state", ctypes.c_void_p),
        ("close", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("error", ctypes.c_char * 256),
        ("launcher", ctypes.c_void_p),
    )


class NativeRuntime(Runtime):
    """A runtime in C. `load` calls it in `binary`, and an exported library compiles its sources."""

    entry: ClassVar[str]
    """Its `byoc_runtime_entry`."""
    binary: ClassVar[str | os.PathLike[str]]
    """The shared library that its package built."""
    sources: ClassVar[Sequence[str | os.PathLike[str]]]
    """The files that make it, headers too."""
    flags: ClassVar[Sequence[str]] = ()
    link_flags: ClassVar[Sequence[str]] = ()

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.__entry = ctypes.CDLL(os.fspath(self.binary))[self.entry]
        self.__modules: list[_Module] = []

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        symbols = list(module.symbols)
        loaded = _Module(
            module.data,
            len(module.data),
            (_Constant * len(constants))(*(_Constant.of(*each) for each in constants.items())),
            (ctypes.c_char_p * len(symbols))(*(symbol.encode() for symbol in symbols)),
            len(constants),
            len(symbols),
            self.threads,
            self.device.handle if self.device else None,
            (ctypes.c_void_p * len(symbols))(),
            launcher=self.launcher.address if self.launcher else None,
        )
        self.__modules.append(loaded)
        if status := self.__entry(ctypes.byref(loaded)):
            reason = loaded.error.decode(errors="replace") or f"status {status}"
            doing = f"loading {', '.join(symbols)}"
            raise PluginError(f"the runtime {module.runtime!r} failed while {doing}: {reason}")
        kernels = zip(symbols, loaded.kernels[: len(symbols)], strict=True)
        return {symbol: NativeKernel(at, loaded.state or 0) for symbol, at in kernels if at}

    def close(self) -> None:
        while self.__modules:
            loaded = self.__modules.pop()
            if loaded.close:
                loaded.close(loaded.state)

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm:
        paths = [Path(source).resolve() for source in cls.sources]
        root = os.path.commonpath([path.parent for path in paths])
        files = {str(path.relative_to(root)): path.read_bytes() for path in paths}
        return NativeForm(files, cls.entry, cls.flags, cls.link_flags)
