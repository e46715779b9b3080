"""Monitoring a device: the order of its hooks, the addresses it is given, and what is freed."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from core_ir.errors import RunError
from core_ir.types import Array
from json_runtime import Artifact, Device, Runtime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.native import NativeKernel
from json_runtime.plugin.discovery import DEVICES, RUNTIMES

_INJECTED_STATUS = 54321
INJECTED = f"status {_INJECTED_STATUS}"
"""Is in the message of an injected failure, be that of a method or of a native kernel."""

_HOOKS = {
    "activate": ("idle", "active"),
    "open": ("active", "open"),
    "close": ("open", "active"),
    "deactivate": ("active", "idle"),
}
"""The state that each needs, and the state that it leaves."""
_FAIL_AFTERWARDS = ("close", "deactivate", "synchronise")
"""These are not tried again, so an injected failure lets them do their work first."""

_Native = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class DeviceMonitor:
    """Checks one model's calls of its device, and can make one fail. A misuse raises at once."""

    def __init__(self, fail_at: int | None = None) -> None:
        self.steps: list[str] = []
        """The calls so far that could be made to fail. `fail_at` counts in these."""
        self._state = "idle"
        self.blocks: dict[int, int] = {}
        """The bytes that are allocated, by address."""
        self._fail_at = fail_at
        self._depth = 0
        self._alignment = 1

    @contextmanager
    def over(self, artifact: Artifact, device: str) -> Iterator[None]:
        """Monitor the model that is loaded within this context."""
        with ExitStack() as stack:
            stack.enter_context(DEVICES.replaced(device, self.wrap(DEVICES.find(device, None))))
            for name in dict.fromkeys(m.runtime for m in artifact.modules if m.device == device):
                runtime = self._wrap_runtime(RUNTIMES.find(name, None))
                stack.enter_context(RUNTIMES.replaced(name, runtime))
            yield

    def wrap(self, device: type[Device]) -> type[Device]:
        """Wrap a device's calls, in a subclass, so that a runtime still finds its attributes."""
        if any("alignment" in vars(base) for base in device.__mro__ if base is not Device):
            self._alignment = device.alignment

        def method(name: str) -> Callable[..., Any]:
            def through_monitor(instance: Device, *arguments: Any) -> Any:
                proceed = getattr(device, name).__get__(instance)
                if name in _HOOKS:
                    return self._hook(name, proceed)
                return getattr(self, f"_{name}")(proceed, *arguments)

            return through_monitor

        names = (*_HOOKS, "allocate", "free", "upload", "download", "synchronise", "release")
        return type(device.__name__, (device,), {name: method(name) for name in names})

    def _hook(self, name: str, proceed: Callable[[], None]) -> None:
        before, after = _HOOKS[name]
        self._require_state(name, before)
        if name in _FAIL_AFTERWARDS:
            self._state = after
        self._call_or_fail(name, proceed)
        self._state = after

    def _allocate(self, proceed: Callable[[int], int], nbytes: int) -> int:
        address: int = self._call_or_fail("allocate", proceed, nbytes)
        if not isinstance(address, int):
            raise RunError(f"it returned {address!r}, which is not an int")
        if address % self._alignment:
            raise RunError(f"{address:#x} is no multiple of its alignment, {self._alignment}")
        if any(at < address + nbytes and address < at + n for at, n in self.blocks.items()):
            raise RunError(f"the {nbytes} bytes at {address:#x} overlap memory that is in use")
        self.blocks[address] = nbytes
        return address

    def _free(self, proceed: Callable[[int], None], address: int) -> None:
        if self.blocks.pop(address, None) is None:
            raise RunError(f"{address:#x} was freed already, or never allocated")
        with self._within_device():
            proceed(address)

    def _upload(self, proceed: Callable[..., None], address: int, source: Array) -> None:
        self._require_allocated(address, source.nbytes)
        self._call_or_fail("upload", proceed, address, source)

    def _download(self, proceed: Callable[..., None], target: Array, address: int) -> None:
        self._require_allocated(address, target.nbytes)
        self._call_or_fail("download", proceed, target, address)

    def _synchronise(self, proceed: Callable[[], None]) -> None:
        self._call_or_fail("synchronise", proceed)

    def _release(self, proceed: Callable[[], None]) -> None:
        with self._within_device():
            proceed()
        self._require_state("release", "idle")
        if self.blocks:
            raise RunError(f"a leak: {sum(self.blocks.values())} bytes were never freed")

    def _require_state(self, name: str, state: str) -> None:
        if self._state != state:
            raise RunError(f"wrong order: {name} needs it to be {state}, and it is {self._state}")

    def _require_allocated(self, address: int, nbytes: int) -> None:
        if nbytes and not any(at <= address <= at + n - nbytes for at, n in self.blocks.items()):
            raise RunError(
                f"{address:#x} is a host pointer, or its {nbytes} bytes are not in one allocation"
            )

    def _call_or_fail(self, name: str, proceed: Callable[..., Any], *arguments: object) -> Any:
        fails = self._should_fail(name)
        if not fails or name in _FAIL_AFTERWARDS:
            with self._within_device():
                result = proceed(*arguments)
        if fails:
            raise RunError(f"an injected failure, {INJECTED}")
        return result

    def _should_fail(self, name: str) -> bool:
        """Record a call, and say whether it is to fail. A device's calls of itself never do."""
        if self._depth:
            return False
        self.steps.append(name)
        return len(self.steps) - 1 == self._fail_at

    @contextmanager
    def _within_device(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _wrap_runtime(self, runtime: type[Runtime]) -> type[Runtime]:
        callbacks: list[object] = []

        def load(instance: Runtime, module: RuntimeModule, constants: Mapping[str, Array]) -> Any:
            kernels = runtime.load(instance, module, constants)
            if instance.device is None:
                return kernels
            return {
                name: self._with_injected_failure(kernel, callbacks)
                for name, kernel in kernels.items()
            }

        return type(runtime.__name__, (runtime,), {"load": load})

    def _with_injected_failure(self, kernel: Kernel, keep_alive: list[object]) -> Kernel:
        if isinstance(kernel, NativeKernel):
            proceed = _Native(kernel.address)
            callback = _Native(
                lambda *args: _INJECTED_STATUS if self._should_fail("kernel") else proceed(*args)
            )
            keep_alive.append(callback)
            return replace(kernel, address=ctypes.cast(callback, ctypes.c_void_p).value or 0)

        def run(buffers: Sequence[Any], dims: Sequence[int]) -> None:
            if self._should_fail("kernel"):
                raise RunError(f"an injected failure, {INJECTED}")
            kernel(buffers, dims)

        return run
