"""The memory of one run at a time, and where each buffer of a program lies in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from core_ir.errors import RunError
from core_ir.types import HOST, Array, TensorType
from json_runtime.device import DeviceTensor, Memory, pointer_to, viewed
from json_runtime.format.program import Constant, Program, Scratch, View
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaLayout
from json_runtime.plugin.devices import LoadedDevice
from json_runtime.system.allocation import allocate

Registers: TypeAlias = dict[int, Any]
"""The inputs, outputs and registers of a run, by their positions."""


@dataclass(frozen=True)
class Passed:
    """A buffer whose memory differs from run to run."""

    position: int
    viewed_as: TensorType | None = None

    def find(self, registers: Registers) -> Any:
        memory = registers[self.position]
        return memory if self.viewed_as is None else viewed(memory, self.viewed_as)


Binding: TypeAlias = Memory | Passed


class Workspace:
    def __init__(
        self, program: Program, devices: Mapping[str, LoadedDevice], constants: Mapping[str, Array]
    ) -> None:
        self._program, self._devices, self._constants = program, devices, constants
        self._arenas: dict[str, Memory] = {}
        self._constant_addresses: dict[int, int] = {}

    def fits(self, layout: ArenaLayout) -> bool:
        return not any(self._is_short(*need) for need in layout.arenas.items())

    def reserve(self, layout: ArenaLayout) -> None:
        """Replace the arenas that are too small. What was bound to them must not run again."""
        for device, nbytes in layout.arenas.items():
            if self._is_short(device, nbytes):
                self._arenas[device] = self._larger(device, nbytes)

    def bind(self, position: int, layout: ArenaLayout, sizes: SizeResolver) -> Binding:
        buffer = self._program.buffers[position]
        match buffer:
            case Constant():
                return self.constant(buffer)
            case Scratch():
                arena = self._arenas[buffer.device]
                return viewed(arena, sizes.type(buffer), layout.offsets[position])
            case View():
                base, type_ = self.bind(buffer.base, layout, sizes), sizes.type(buffer)
                return (
                    Passed(buffer.base, type_) if isinstance(base, Passed) else viewed(base, type_)
                )
        return Passed(position)

    def arena(self, device: str) -> Memory:
        return self._arenas[device]

    def address(self, position: int, layout: ArenaLayout) -> int | Passed:
        """Find a buffer's address, all that a native kernel needs. `bind` is far slower."""
        if position in self._constant_addresses:
            return self._constant_addresses[position]
        root = self._program.root(position)
        if isinstance(buffer := self._program.buffers[root], Scratch):
            return pointer_to(self._arenas[buffer.device]) + layout.offsets[root]
        if isinstance(buffer, Constant):
            return self._constant_addresses.setdefault(position, pointer_to(self.constant(buffer)))
        return Passed(root)

    def constant(self, buffer: Constant) -> Memory:
        array = self._constants[buffer.name]
        return array if buffer.device == HOST else self._devices[buffer.device].constant(array)

    def allocator(self, device: str, type_: TensorType) -> Callable[[], Memory]:
        """Make a function that allocates a new tensor at each call, outside the arenas."""
        if device == HOST:
            return partial(_new_array, type_.shape, type_.dtype.numpy)
        borrow, nbytes = self._devices[device].borrow, cast(int, type_.nbytes)
        return lambda: viewed(borrow(nbytes), type_)

    def _is_short(self, device: str, nbytes: int) -> bool:
        return device not in self._arenas or self._arenas[device].nbytes < nbytes

    def _larger(self, device: str, nbytes: int) -> Memory:
        old = self._arenas.pop(device, None)
        if device == HOST:
            # Pages cost nothing until they are touched, so sizes that creep up are given room.
            return allocate(max(nbytes, 0 if old is None else old.nbytes * 3 // 2))
        if isinstance(old, DeviceTensor):
            self._devices[device].free(old)
        return self._devices[device].allocate(nbytes)


def _new_array(shape: Any, dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise RunError(f"cannot allocate {dtype}{list(shape)}: {error}") from None
