"""Starting the runtimes that an artifact needs, and loading its modules into them."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from core_ir.errors import ByocError, PluginError, RunError
from core_ir.types import HOST, Array
from json_runtime.format.artifact import Artifact
from json_runtime.format.program import Call
from json_runtime.format.records import described
from json_runtime.module import HostRuntime, Kernel, PythonKernel, Runtime, RuntimeModule
from json_runtime.native import CONTEXT_VERSION, Context, NativeKernel, ThreadPool
from json_runtime.plugin.devices import LoadedDevice
from json_runtime.plugin.discovery import RUNTIMES
from json_runtime.plugin.errors import blaming
from json_runtime.system.process import new_lock

_Started: TypeAlias = "tuple[Runtime, threading.Lock | None]"


@dataclass(frozen=True)
class LoadedKernel:
    kernel: Kernel
    module: RuntimeModule
    lock: "threading.Lock | None"
    """To be held around each call, if its runtime is not re-entrant."""

    def call_python(self, call: Call, buffers: Sequence[Any], dims: Sequence[int]) -> None:
        """Call a Python kernel, and blame the call's nodes for what it raises."""
        try:
            cast(PythonKernel, self.kernel)(buffers, dims)
        except ByocError:
            raise
        except Exception as error:
            raise RunError(
                f"{described(call.origins, call.symbol)}:"
                f" the runtime {self.module.runtime!r} raised {error!r}"
            ) from error

    def failure(self, call: Call, status: int) -> RunError:
        """The error for a status that a native kernel returned."""
        messages = self.module.messages
        message = messages[status - 1] if 0 < status <= len(messages) else f"status {status}"
        return RunError(f"{described(call.origins, call.symbol)}: {message}")


class Kernels:
    """The kernels of one loaded model. Unwinding `cleanup` closes their runtimes."""

    def __init__(
        self,
        artifact: Artifact,
        constants: Mapping[str, Array],
        devices: Mapping[str, LoadedDevice],
        threads: int,
        cleanup: ExitStack,
    ) -> None:
        self.threads, self.devices = threads, devices
        self.by_symbol: dict[str, LoadedKernel] = {}
        self._artifact = artifact
        self._cleanup = cleanup
        self._started: dict[tuple[str, str], _Started] = {}
        for module in artifact.modules:
            with RUNTIMES.loading(module.runtime, artifact):
                self._load(module, {name: constants[name] for name in module.constants})
        is_native = any(isinstance(k.kernel, NativeKernel) for k in self.by_symbol.values())
        with RUNTIMES.loading(artifact.host_runtime, artifact):
            self.pool = self._thread_pool(artifact.host_runtime) if is_native else None

    def context(self, loaded: LoadedKernel) -> Context:
        """Make the context of a native kernel."""
        assert self.pool is not None
        device, state = loaded.module.device, cast(NativeKernel, loaded.kernel).state
        handle = None if device == HOST else self.devices[device].device.handle
        pool = self.pool.parallel_for, self.pool.state
        return Context(CONTEXT_VERSION, self.threads, *pool, 0, handle, state)

    def load_machine(self, module: RuntimeModule) -> NativeKernel:
        """Load the machine that runs the compiled Program."""
        with RUNTIMES.loading(module.runtime, self._artifact):
            self._load(module, {})
        return self._native(*module.symbols)

    def _native(self, symbol: str) -> NativeKernel:
        loaded = self.by_symbol[symbol]
        if not isinstance(loaded.kernel, NativeKernel):
            runtime = loaded.module.runtime
            raise PluginError(f"the runtime {runtime!r} gave no native kernel for {symbol!r}")
        return loaded.kernel

    def _start(self, name: str, device: str = HOST) -> _Started:
        if (name, device) not in self._started:
            runtime_type = RUNTIMES.find(name, self._artifact.packages.get(name))
            with blaming(name, "starting", "runtime"):
                runtime = runtime_type(self.threads)
            self._cleanup.callback(_close, name, runtime)
            if device != HOST:
                runtime.device = self.devices[device].device
            lock = None if runtime.reentrant else new_lock()
            self._started[name, device] = runtime, lock
        return self._started[name, device]

    def _load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> None:
        runtime, lock = self._start(module.runtime, module.device)
        if module.launcher:
            runtime.launcher = self._native(module.launcher)
        with blaming(module.runtime, f"loading {', '.join(module.symbols)}", "runtime"):
            kernels = dict(runtime.load(module, constants))
        for symbol in module.symbols:
            kernel = kernels.get(symbol)
            if not (isinstance(kernel, NativeKernel) or callable(kernel)):
                raise PluginError(f"the runtime {module.runtime!r} gave no kernel for {symbol!r}")
            self.by_symbol[symbol] = LoadedKernel(kernel, module, lock)

    def _thread_pool(self, name: str) -> ThreadPool:
        runtime = self._start(name)[0]
        if not isinstance(runtime, HostRuntime):
            raise PluginError(f"the host's runtime {name!r} is not a HostRuntime")
        with blaming(name, "starting its threads", "runtime"):
            return runtime.thread_pool()


def _close(name: str, runtime: Runtime) -> None:
    with blaming(name, "closing", "runtime"):
        runtime.close()
