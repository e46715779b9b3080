"""The `c` host's thread pool, from the binary that travels in the artifact."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from core_ir.errors import ArtifactError
from core_ir.types import Array
from json_runtime import HostRuntime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.native import NativeForm, ThreadPool
from json_runtime.provisional import SharedLibrary, WorkerThreads


class CRuntime(HostRuntime):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._cleanup = ExitStack()
        self._library: SharedLibrary | None = None

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        self._library = SharedLibrary(module)
        self._cleanup.callback(self._library.close)
        return {}

    def thread_pool(self) -> ThreadPool:
        if self._library is None:
            raise ArtifactError("the artifact lacks the thread pool of its host, 'c'")
        workers = WorkerThreads(self.threads, self._library.address)
        self._cleanup.callback(lambda: workers.close())  # which keeps them alive until then
        return workers.pool

    def close(self) -> None:
        self._cleanup.close()

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm:
        return NativeForm({})  # its one module is the pool

    @classmethod
    def native_pool(cls, architecture: str) -> NativeForm:
        return NativeForm({"pool.c": Path(__file__).with_name("pool.c").read_bytes()})
