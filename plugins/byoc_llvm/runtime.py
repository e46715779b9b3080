"""Links the host's object files into the process, with the native thread pool of `pool.ll`."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from byoc_llvm.compiler import JitLibrary, compile_object
from byoc_llvm.cpu import LEVELS, Level, native_features, native_level
from core_ir.errors import ArtifactError
from core_ir.types import Array
from json_runtime import HostRuntime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.native import NativeForm, NativeKernel, ThreadPool
from json_runtime.provisional import WorkerThreads

_POOL_SYMBOLS = ("pool_init", "pool_stop", "parallel_for", "worker")


class LlvmRuntime(HostRuntime):
    reentrant = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._library = JitLibrary()
        self._workers: WorkerThreads | None = None

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        if missing := [name for name in module.cpu_features if name not in native_features()]:
            raise ArtifactError(
                f"the artifact's code needs a CPU with {', '.join(missing)}, which this one lacks; "
                "build it here, or choose a level with the host's option, as in llvm:cpu=avx2"
            )
        library = self._library.link(module.data, module.symbols)
        return {symbol: NativeKernel(library.address(symbol)) for symbol in module.symbols}

    def thread_pool(self) -> ThreadPool:
        self._workers = self._workers or WorkerThreads(self.threads, pool_library().address)
        return self._workers.pool

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._library.close()

    @classmethod
    def native_form(cls, module: RuntimeModule) -> NativeForm:
        return NativeForm({"kernel.o": module.data}, cpu_features=module.cpu_features)

    @classmethod
    def native_pool(cls, architecture: str) -> NativeForm | None:
        levels = [level for level in LEVELS.values() if level.architecture == architecture]
        return NativeForm({"pool.o": pool_object(levels[-1])}) if levels else None


def pool_object(level: Level) -> bytes:
    text = files(__package__).joinpath("pool.ll").read_text()
    return compile_object(text.replace("SPIN_HINT", level.spin_hint), level, optimise=False)


@cache
def pool_library() -> JitLibrary:
    """The thread pool, which is compiled and linked once for each process."""
    return JitLibrary().link(
        pool_object(native_level()), [f"byoc_{name}" for name in _POOL_SYMBOLS]
    )
