"""State: tensors that one run of a model leaves for the next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, KeysView, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import numpy as np

from core_ir.errors import InputError
from core_ir.types import Array, DType, TensorType
from json_runtime.device import DeviceTensor, Memory, Rows, viewed
from json_runtime.execute.inputs import conformed, suggestion
from json_runtime.execute.outputs import Outputs
from json_runtime.execute.resident import resident
from json_runtime.format.program import Program, StatePair
from json_runtime.plugin.devices import LoadedDevice
from json_runtime.system.allocation import new_array
from json_runtime.system.process import new_lock

Shape: TypeAlias = tuple[int, ...]


@dataclass(eq=False, slots=True)
class StateTensor:
    """The value of one state. Its memory is dense, but may have room for more along `axis`."""

    memory: Memory
    shape: Shape
    axis: int | None
    device: LoadedDevice | None

    @classmethod
    def of(cls, value: Memory, axis: int | None, device: LoadedDevice | None) -> StateTensor:
        """Copy a dense tensor, which is on the host or on the device."""
        return cls(value, value.shape, axis, device).copy()

    @property
    def room(self) -> int:
        return self.memory.shape[cast(int, self.axis)]

    def copy(self) -> StateTensor:
        """Make a copy. If it is to grow, it gets room to double."""
        room = 0 if self.axis is None else 2 * self.shape[self.axis]
        return replace(self, memory=self._stored(room))

    def make_room(self, room: int) -> None:
        """Move to memory that has exactly this room."""
        self.memory = self._stored(room)

    def _stored(self, room: int) -> Memory:
        """Copy the value to new memory. Only a shared device can do that without the host."""
        old, device, axis = self.memory, self.device, self.axis or 0
        shape = tuple(room if i == self.axis else extent for i, extent in enumerate(self.shape))
        if device and device.is_shared and isinstance(old, DeviceTensor):
            new, size = _borrowed(device, shape, old.dtype), old.dtype.itemsize
            used, *pitches = (
                size * math.prod(each[axis:]) for each in (self.shape, shape, old.shape)
            )
            device.copy(new.address, old.address, Rows(used, math.prod(shape[:axis]), *pitches))
            return new
        _corner(whole := new_array(shape, old.dtype), self.shape)[...] = self.on_host()
        if device is None:
            return whole
        device.upload(new := _borrowed(device, shape, old.dtype), whole)
        return new

    def on_host(self) -> Array:
        """The value, as a view of the memory if that is the host's."""
        whole = self.memory
        if self.device and isinstance(on_device := whole, DeviceTensor):
            self.device.download(whole := new_array(whole.shape, whole.dtype), on_device)
        return _corner(cast(Array, whole), self.shape)


def _corner(array: Array, shape: Shape) -> Array:
    index: tuple[Any, ...] = (*map(slice, shape), ...)
    return cast(Array, array[index])


def _borrowed(device: LoadedDevice, shape: Shape, dtype: np.dtype[Any]) -> DeviceTensor:
    type_ = TensorType(DType.of(dtype), shape)
    return viewed(device.borrow(math.prod(shape) * dtype.itemsize), type_)


class StateLayout:
    """The states of one loaded model: which inputs and outputs they are, and where they live."""

    def __init__(
        self,
        program: Program,
        devices: Mapping[str, LoadedDevice],
        taking_turn: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`taking_turn` keeps runs away from the devices."""
        inputs = program.inputs
        self.pairs = program.states
        self.specs = tuple(inputs[pair.input] for pair in self.pairs)
        self.indices = {spec.name: index for index, spec in enumerate(self.specs)}
        self.devices = [devices.get(spec.device) for spec in self.specs]
        self.by_output = {pair.output: index for index, pair in enumerate(self.pairs)}
        others = (i for i in range(len(program.outputs)) if i not in self.by_output)
        self.returned = {output: n for n, output in enumerate(others)}
        """The caller's position for each output that it gets."""
        self._shared = [device for device in devices.values() if device.is_shared]
        self.taking_turn = taking_turn if any(self.devices) or self._shared else nullcontext

    def index(self, name: str) -> int:
        if name not in self.indices:
            raise InputError(f"the model has no state {name!r}{suggestion(name, self.indices)}")
        return self.indices[name]

    def tensor(self, index: int, value: object) -> StateTensor:
        """Check a state's value, and copy it to where the state lives."""
        spec, device = self.specs[index], self.devices[index]
        what = f"the state {spec.name!r}"
        if found := resident(value, self._shared, what):
            value = found.as_input_on(spec.device)
        dense = conformed(value, spec.type, InputError, what)
        tensor = StateTensor.of(dense, self.pairs[index].axis, device)
        if found:
            found.device.synchronise()  # since the caller may change it from now on
        return tensor

    def blank(self, index: int, inputs: Sequence[Any] = ()) -> Array:
        """What a state starts as, given the inputs of its first run if that has come."""
        pair: StatePair = self.pairs[index]
        shape = list(pair.initial_shape)
        for axis, source, its_axis in pair.like if inputs else ():
            shape[axis] = inputs[source].shape[its_axis]
        return np.zeros(shape, self.specs[index].dtype.numpy)


class State:
    """What a model remembers between runs. `Model.new_state` makes one.

    `state[name]` is a copy of one tensor, by the name of its input. Runs on one state take turns.
    """

    def __init__(self, layout: StateLayout, arrays: Mapping[str, Any]) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError(f"a state is given as a dict by name, not as {type(arrays).__name__}")
        self._layout, self._lock = layout, new_lock()
        self._tensors: list[StateTensor | None] = [None] * len(layout.specs)
        """None for one that is blank, whose shape may depend on the first run."""
        for name, value in arrays.items():
            index = layout.index(name)
            with layout.taking_turn():
                self._tensors[index] = layout.tensor(index, value)

    def __getitem__(self, name: str) -> Array:
        index = self._layout.index(name)
        with self._lock, self._layout.taking_turn():
            tensor = self._tensors[index]
            return self._layout.blank(index) if tensor is None else tensor.on_host().copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.indices)

    def keys(self) -> KeysView[str]:
        return self._layout.indices.keys()

    def copy(self) -> State:
        """Make a state that goes its own way from here."""
        layout, other = self._layout, State(self._layout, {})
        with self._lock, layout.taking_turn():
            other._tensors = [tensor and tensor.copy() for tensor in self._tensors]
        return other

    def reset(self) -> None:
        """Forget all, as a state that was made from no arrays."""
        with self._lock:
            self._tensors = [None] * len(self._tensors)


class Transition(Outputs):
    """One run's way from a state to the next. The state changes only at `commit`."""

    def __init__(self, layout: StateLayout, state: object, outputs: Outputs) -> None:
        if not isinstance(state, State):
            found = "none" if state is None else f"a {type(state).__name__}"
            raise InputError(f"a run needs a state from the model's new_state(), and has {found}")
        if state._layout is not layout:
            raise InputError("the state belongs to another model")
        self.lock = state._lock
        self._layout, self._state, self._outputs = layout, state, outputs
        self._following: list[StateTensor | None] = []
        self.tensors: list[StateTensor] = []

    @property
    def is_committed(self) -> bool:
        return self._state._tensors is self._following

    def begin(self, given: Sequence[Array]) -> list[Memory]:
        """Complete the caller's inputs with the state's. Hold `lock` from here on."""
        layout, inputs = self._layout, list[Any](given)
        for pair in layout.pairs:
            inputs.insert(pair.input, None)
        self.tensors = [
            tensor or layout.tensor(index, layout.blank(index, inputs))
            for index, tensor in enumerate(self._state._tensors)
        ]
        for pair, tensor in zip(layout.pairs, self.tensors, strict=True):
            inputs[pair.input] = tensor.memory
        return inputs

    def allocate(self, index: int, shape: Shape, dtype: np.dtype[Any]) -> Memory:
        if index in self._layout.returned:
            return self._outputs.allocate(self._layout.returned[index], shape, dtype)
        device = self._layout.devices[self._layout.by_output[index]]
        return _borrowed(device, shape, dtype) if device else new_array(shape, dtype)

    def commit(self, results: Sequence[Any]) -> list[Array]:
        """Advance the state to an executor's results, and return those that are the caller's."""
        for pair, old in zip(self._layout.pairs, self.tensors, strict=True):
            new = results[pair.output]
            memory, shape = (old.memory, new) if pair.in_place else (new, new.shape)
            self._following.append(StateTensor(memory, shape, old.axis, old.device))
        self._state._tensors = self._following
        return [results[index] for index in self._layout.returned]
