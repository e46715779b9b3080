"""The runtime of compiled C, so that a backend that emits C needs none of its own.

A module's bytes are a zip file of the shared library, and the sources and flags that made it.
"""

import ctypes
import io
import os
import platform
import zipfile
from collections.abc import Mapping

from core_ir.errors import ArtifactError
from core_ir.types import Array
from json_runtime.format.records import Record, decode
from json_runtime.module import Kernel, Runtime, RuntimeModule
from json_runtime.native import NativeForm, NativeKernel

BINARY, FLAGS = "library.so", "byoc_flags.json"

_dlclose = ctypes.CDLL(None).dlclose
_dlclose.argtypes = [ctypes.c_void_p]


class Flags(Record, frozen=True):
    """The member `FLAGS` of a module: what compiles its sources again."""

    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()


def bundle(files: Mapping[str, bytes]) -> bytes:
    """Zip files into the bytes of a module. One of them is `BINARY`."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, contents in files.items():
            archive.writestr(zipfile.ZipInfo(name), contents)  # with a fixed date
    return data.getvalue()


def unbundle(data: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class SharedLibrary:
    """A module's library, linked into the process from memory, with static data of its own."""

    def __init__(self, module: RuntimeModule) -> None:
        if any(needed != platform.machine() for needed in module.cpu_features):
            raise ArtifactError(
                f"the artifact's C was compiled for {', '.join(module.cpu_features)},"
                f" and this machine is {platform.machine()}"
            )
        binary = unbundle(module.data)[BINARY]
        self._descriptor = os.memfd_create("byoc")
        self._path = f"/proc/self/fd/{self._descriptor}"
        try:
            with os.fdopen(self._descriptor, "wb", closefd=False) as file:
                file.write(binary)
            self._library = ctypes.CDLL(self._path, os.RTLD_LOCAL)
        except OSError as error:
            os.close(self._descriptor)
            raise ArtifactError(f"cannot load the artifact's compiled C: {error}") from None

    def address(self, symbol: str) -> int:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0

    def close(self) -> None:
        _dlclose(self._library._handle)
        # The loader knows a library by its path. If this one refuses to go, the next to get the
        # same descriptor would be taken for it.
        try:
            _dlclose(ctypes.CDLL(self._path, os.RTLD_NOLOAD)._handle)
        except OSError:
            os.close(self._descriptor)


class SharedLibraryRuntime(Runtime):
    """Loads compiled C that runs one call at a time."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._libraries: list[SharedLibrary] = []

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        library = SharedLibrary(module)
        self._libraries.append(library)
        return {symbol: NativeKernel(library.address(symbol)) for symbol in module.symbols}

    def close(self) -> None:
        while self._libraries:
            self._libraries.pop().close()

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm:
        files = unbundle(module.data)
        if FLAGS not in files:
            raise ArtifactError("the artifact does not say how its C was compiled: build it again")
        del files[BINARY]
        recorded = decode(files.pop(FLAGS), Flags, "the flags of a module")
        return NativeForm(files, flags=recorded.flags, link_flags=recorded.link_flags)


class ReentrantLibraryRuntime(SharedLibraryRuntime):
    reentrant = True
