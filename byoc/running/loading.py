"""How a tool loads what it builds: `--threads`, `--device` and `--simulate`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from byoc.support import arguments
from core_ir.errors import OptionError
from json_runtime import Artifact, Model, load
from json_runtime.execute.model import checked_threads

Devices: TypeAlias = Mapping[str, Mapping[str, Any]]
"""Options by device, as `load` takes them."""


@dataclass(frozen=True)
class LoadOptions:
    threads: int | None
    devices: Devices
    simulate: bool

    @classmethod
    def of(
        cls, threads: int | None, devices: Devices | None, simulate: bool = False
    ) -> LoadOptions:
        """Checked before the build, which may be long."""
        devices = {} if devices is None else devices
        arguments.of_type("devices", devices, Mapping, "a dict of options for each device")
        for name, options in devices.items():
            arguments.of_type(f"the options of the device {name!r}", options, Mapping, "a dict")
        return cls(
            None if threads is None else checked_threads(threads),
            {name: dict(options) for name, options in devices.items()},
            arguments.flag("simulate", simulate),
        )

    def load(self, artifact: Artifact) -> Model:
        return load(artifact, threads=self.threads, devices=self.options_for(artifact))

    def options_for(self, artifact: Artifact) -> Devices:
        if not self.simulate:
            return self.devices
        if not (names := artifact.program.devices):
            raise OptionError("--simulate is for a model that uses a device: this one has none")
        simulated = {name: {**self.devices.get(name, {}), "simulate": True} for name in names}
        return {**self.devices, **simulated}

    def narrowed_to(self, part: Artifact) -> LoadOptions:
        """A part of the model, or another placement of it, may use fewer devices."""
        used = part.program.devices
        devices = {name: options for name, options in self.devices.items() if name in used}
        return replace(self, devices=devices, simulate=self.simulate and bool(used))
