"""Inputs and outputs that the caller keeps on a device, as another library's tensors.

A Program takes and gives all on the host. Where all that it does with a tensor is to copy it to or
from that very device, the copy is made within the device. Any other goes through the host.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import numpy as np

from core_ir.errors import InputError
from core_ir.types import HOST, Array
from json_runtime.device import DeviceTensor, Memory, SharedDevice
from json_runtime.execute.inputs import AdoptedTensor
from json_runtime.format.program import Program
from json_runtime.plugin.devices import LoadedDevice
from json_runtime.system.allocation import new_array


class Resident(NamedTuple):
    tensor: DeviceTensor
    device: LoadedDevice

    def as_input_on(self, device: str) -> Memory:
        """The tensor itself if that is where it is, and else a copy on the host."""
        if (memory := self.as_output_on(device)) is not self.tensor:
            self.device.download(memory, self.tensor)
        return memory

    def as_output_on(self, device: str) -> Memory:
        """The tensor itself if that is where it is, and else a new array like it."""
        is_there = device == self.device.name
        return self.tensor if is_there else new_array(self.tensor.shape, self.tensor.dtype)


def resident(
    value: object, devices: Iterable[LoadedDevice], what: str, is_written: bool = False
) -> Resident | None:
    """Find which of some shared devices a caller's tensor is on, if any."""
    for device in () if value is None or isinstance(value, np.ndarray) else devices:
        try:
            tensor = cast(SharedDevice, device.device).adopt(value, is_written)
        except Exception as error:
            raise InputError(f"the device {device.name!r} cannot take {what}: {error}") from error
        if tensor:
            return Resident(AdoptedTensor(**vars(tensor)), device)
    return None


class Residence:
    """Runs a model on tensors that may be on its devices."""

    def __init__(
        self,
        program: Program,
        devices: Sequence[LoadedDevice],
        taking_turn: Callable[[], AbstractContextManager[object]],
        is_observed: bool,
    ) -> None:
        """An executor that `is_observed` looks at every input and output, on the host."""
        self._devices, self._taking_turn = devices, taking_turn
        self._inputs, self._outputs = (
            [(port.name, HOST if is_observed else program.only_copied(port)) for port in ports]
            for ports in (program.fed_inputs, program.returned_outputs)
        )

    def run(self, run: Callable[[Any, Any], list[Array]], feeds: Any, out: Any) -> list[Array]:
        """Call `run(feeds, out)` on what an executor can take. It refuses what is malformed."""
        given = [None] * len(self._outputs) if out is None else out
        is_listed = isinstance(given, list | tuple) and len(given) == len(self._outputs)
        if not (isinstance(feeds, Mapping) and is_listed):
            return run(feeds, out)
        feeds, targets, staged = dict(feeds), list(given), []
        with self._taking_turn():
            for name, home in self._inputs:
                if found := resident(feeds.get(name), self._devices, f"the input {name!r}"):
                    feeds[name] = found.as_input_on(home)
            for n, (name, home) in enumerate(self._outputs):
                if found := resident(given[n], self._devices, f"the output {name!r}", True):
                    targets[n] = memory = found.as_output_on(home)
                    staged += [] if memory is found.tensor else [(found, memory)]
        results = run(feeds, None if out is None else targets)
        for (tensor, device), array in staged:
            with self._taking_turn():
                device.upload(tensor, array)
                device.synchronise()
        return [new if own is None else own for new, own in zip(results, given, strict=True)]
