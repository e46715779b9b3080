"""The interpreter's memory for one run at a time, and where each buffer of a program lies in it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

from core_ir.types import HOST, Array, TensorType
from json_runtime.device import DeviceTensor, Memory, viewed
from json_runtime.format.program import Constant, Program, Scratch, View
from json_runtime.format.sizes import SizeResolver
from json_runtime.memory.planner import ArenaLayout
from json_runtime.plugin.devices import LoadedDevice
from json_runtime.system.allocation import allocate, new_array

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
        self.undo: list[Callable[[], None]] = []
        """What puts back the state that has been overwritten, if called last first."""
        self.moves = 0
        """How often an arena has been replaced. What was bound before then must not run again."""

    def reserve(self, layout: ArenaLayout) -> None:
        """Replace the arenas that are too small."""
        for device, nbytes in layout.arenas.items():
            if device not in self._arenas or self._arenas[device].nbytes < nbytes:
                self.moves += 1
                self._arenas[device] = self._larger(device, nbytes)

    def bind(self, position: int, layout: ArenaLayout, sizes: SizeResolver) -> Binding:
        buffer = self._program.buffers[position]
        match buffer:
            case Constant():
                return constant_of(buffer, self._constants, self._devices)
            case Scratch():
                arena = self._arenas[buffer.device]
                return viewed(arena, sizes.type(buffer), layout.offsets[position])
            case View():
                base, type_ = self.bind(buffer.base, layout, sizes), sizes.type(buffer)
                return (
                    Passed(buffer.base, type_) if isinstance(base, Passed) else viewed(base, type_)
                )
        return Passed(position)

    def allocator(self, device: str, type_: TensorType) -> Callable[[], Memory]:
        """Make a function that allocates a new tensor at each call, outside the arenas."""
        if device == HOST:
            return partial(new_array, cast(tuple[int, ...], type_.shape), type_.dtype.numpy)
        borrow, nbytes = self._devices[device].borrow, cast(int, type_.nbytes)
        return lambda: viewed(borrow(nbytes), type_)

    def _larger(self, device: str, nbytes: int) -> Memory:
        old = self._arenas.pop(device, None)
        if device == HOST:
            # Pages cost nothing until they are touched, so sizes that creep up are given room.
            return allocate(max(nbytes, 0 if old is None else old.nbytes * 3 // 2))
        if isinstance(old, DeviceTensor):
            self._devices[device].free(old)
        return self._devices[device].allocate(nbytes)


def constant_of(
    buffer: Constant, constants: Mapping[str, Array], devices: Mapping[str, LoadedDevice]
) -> Memory:
    array = constants[buffer.name]
    return array if buffer.device == HOST else devices[buffer.device].constant(array)
