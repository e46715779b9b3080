"""The interface of a device: hardware with memory of its own, which is switched on and off.

    load:       allocate, and upload each constant
    each run:   activate; copies, and open, calls, close for each region; deactivate
    close:      synchronise, free, release

After a failure, `close` and `deactivate` still follow each `open` and `activate` that succeeded.
"""

from __future__ import annotations

# ruff: noqa: B027 - most hooks have nothing to do on most devices
import ctypes
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from core_ir.errors import RunError
from core_ir.types import Array, TensorType
from json_runtime import native
from json_runtime.system.allocation import ALIGNMENT, POISON, address_of, view


@dataclass(frozen=True)
class DeviceTensor:
    """What a Python kernel gets in place of an array, for a buffer that is on a device."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int
    owner: object = field(default=None, repr=False, compare=False)
    """Keeps the memory from being used again."""


Memory: TypeAlias = Array | DeviceTensor
M = TypeVar("M", bound=Memory)
Buffer = TypeVar("Buffer")

_SPAN = 2**40
"""The addresses that each buffer of an `OpaqueDevice` is given."""


def viewed(memory: M, type_: TensorType, offset: int = 0) -> M:
    """The tensor of a static type that starts `offset` bytes into `memory`."""
    if not isinstance(memory, DeviceTensor):
        return cast(M, view(memory, type_, offset))
    shape, nbytes = cast(tuple[int, ...], type_.shape), cast(int, type_.nbytes)
    part = DeviceTensor(memory.address + offset, type_.dtype.numpy, shape, nbytes, memory.owner)
    return cast(M, part)


def pointer_to(memory: Memory) -> int:
    return memory.address if isinstance(memory, DeviceTensor) else address_of(memory)


class Rows(NamedTuple):
    """What a copy within a device moves: rows of bytes, which start a pitch apart on each side."""

    nbytes: int
    number: int = 1
    target_pitch: int = 0
    source_pitch: int = 0


class Device(ABC):
    """A device's driver. Each loaded model has its own, and uses it from one thread at a time.

    Work may be asynchronous, as long as it happens in the order in which it was asked for. A method
    fails by raising. No call is made for 0 bytes.
    """

    alignment: ClassVar[int] = ALIGNMENT
    """Every tensor lies a multiple of this many bytes into an allocation. A build reads it."""
    handle: int = 0
    """What its native kernels find in `Context.device`."""
    hardware: str = ""
    """Which model it found when it started. A search keeps the times of each model apart."""

    @dataclass(frozen=True)
    class Options:
        """Replace this with a dataclass whose fields all have defaults. `load` fills it in."""

    def __init__(self, options: Any = None) -> None:
        self.options = self.Options() if options is None else options

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Allocate memory and return its address, a multiple of `alignment`. Offsets are added."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, source: Array) -> None:
        """Copy a dense array to the device. It may change as soon as this returns."""

    @abstractmethod
    def download(self, target: Array, address: int) -> None:
        """Copy into a dense array, which is not read before the next `synchronise`."""

    def poison(self, address: int, nbytes: int) -> None:
        """Fill memory with the byte 0xFF, for the debug executor."""
        self.upload(address, np.full(nbytes, POISON, np.uint8))

    def synchronise(self) -> None:
        """Wait for all that was asked for so far."""

    def activate(self) -> None:
        """Called when a run starts."""

    def open(self) -> None:
        """Called when a region starts."""

    def close(self) -> None:
        """Called when the region is over."""

    def deactivate(self) -> None:
        """Called when the run is over."""

    def release(self) -> None:
        """Called when the model is closed, and all of its memory has been freed."""

    @classmethod
    def native_form(cls, options: Any) -> native.NativeForm | None:
        """The driver of an exported library, with these options, or None if it needs Python."""
        return None


class SharedDevice(Device):
    """Provisional: a device on which other libraries keep tensors, and which copies within itself.

    A caller's inputs and outputs may stay there, and a state never leaves.
    """

    @abstractmethod
    def copy(self, target: int, source: int, rows: Rows) -> None: ...

    @abstractmethod
    def adopt(self, tensor: object, is_written: bool) -> DeviceTensor | None:
        """View another library's dense tensor, or give None if it is not in this kind of memory.

        Whatever is asked from now on follows that library's work on it.
        """


class OpaqueDevice(Device, Generic[Buffer]):
    """A device whose memory has no addresses, only buffers such as OpenCL's `cl_mem`.

    The executors are given made-up addresses, each of which stands for a buffer and an offset.
    """

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.__buffers: dict[int, Buffer] = {}
        self.__freed: list[int] = []

    @abstractmethod
    def create(self, nbytes: int) -> Buffer:
        """Allocate a buffer. It may be any object."""

    @abstractmethod
    def destroy(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, source: Array) -> None:
        """Copy a dense array to `offset` bytes into a buffer, as `upload` does."""

    @abstractmethod
    def read(self, target: Array, buffer: Buffer, offset: int) -> None:
        """Copy from `offset` bytes into a buffer, as `download` does."""

    def locate(self, tensor: DeviceTensor) -> tuple[Buffer | None, int]:
        """Find a tensor's buffer, and its offset in bytes. An empty tensor has no buffer."""
        return self.__place(tensor.address) if tensor.nbytes else (None, 0)

    def allocate(self, nbytes: int) -> int:
        if nbytes > _SPAN:
            raise RunError(f"a buffer holds at most {_SPAN} bytes, not {nbytes}")
        buffer = self.create(nbytes)
        number = self.__freed.pop() if self.__freed else len(self.__buffers) + 1
        self.__buffers[number] = buffer
        return number * _SPAN

    def free(self, address: int) -> None:
        buffer, _ = self.__place(address)
        del self.__buffers[address // _SPAN]
        self.__freed.append(address // _SPAN)
        self.destroy(buffer)

    def upload(self, address: int, source: Array) -> None:
        self.write(*self.__place(address), source)

    def download(self, target: Array, address: int) -> None:
        self.read(target, *self.__place(address))

    def __place(self, address: int) -> tuple[Buffer, int]:
        number, offset = divmod(address, _SPAN)
        if number not in self.__buffers:
            raise RunError(f"{address:#x} is in none of the device's buffers")
        return self.__buffers[number], offset


class NativeDevice(Device):
    """A device whose driver is C. A subclass sets `driver` when it is made."""

    driver: native.Device

    @property
    def handle(self) -> int:  # type: ignore[override]
        return self.driver.handle or 0

    def allocate(self, nbytes: int) -> int:
        address = ctypes.c_void_p()
        self._call("allocate", ctypes.addressof(address), nbytes)
        return address.value or 0

    def free(self, address: int) -> None:
        self._call("free", address)

    def upload(self, address: int, source: Array) -> None:
        self._call("upload", address, address_of(source), source.nbytes)

    def download(self, target: Array, address: int) -> None:
        self._call("download", address_of(target), address, target.nbytes)

    def synchronise(self) -> None:
        self._call("synchronise")

    def activate(self) -> None:
        self._call("activate")

    def open(self) -> None:
        self._call("open")

    def close(self) -> None:
        self._call("close")

    def deactivate(self) -> None:
        self._call("deactivate")

    def explain(self, status: int) -> str:
        """What a status other than 0 means."""
        return f"status {status}"

    def check(self, status: int) -> None:
        if status:
            raise RunError(self.explain(status))

    def _call(self, function: str, *arguments: int) -> None:
        self.check(getattr(self.driver, function)(self.handle, *arguments))
