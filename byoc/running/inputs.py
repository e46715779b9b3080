"""What a tool runs a model with: arrays from `.npz` files or from a seed, and load options."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from byoc.support import arguments
from byoc.support.arguments import writing
from core_ir.errors import InputError, OptionError
from core_ir.types import Array, DType, TensorType
from json_runtime import Artifact, Model, load
from json_runtime.execute.model import checked_threads
from json_runtime.system.files import opened, reason_of

Inputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""Arrays by name, or the path of an .npz file."""
_PADDED_SHARE = 4
Devices: TypeAlias = Mapping[str, Mapping[str, Any]]
"""Options by device, as `load` takes them."""


def arrays_of(inputs: Inputs) -> Mapping[str, Any]:
    """Take arrays by name as they are, or read them from an .npz file."""
    if isinstance(inputs, str | os.PathLike):
        return read_arrays(Path(inputs))
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs are a dict by name or a path, not {type(inputs).__name__}")
    return inputs


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with opened(path) as file, zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"cannot read {path}: {reason_of(error)}") from None
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise InputError(f"{path} is not an .npz file of named arrays: {error}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. Unlike `np.savez`, it takes any name and adds nothing to the path."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def seeded_arrays(
    types: Mapping[str, TensorType], limits: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """Make repeatable, valid inputs. `limits` has the number of values that an index may take."""
    random, limits = np.random.default_rng(seed), limits or {}
    return {
        name: np.asarray(_seeded_values(name, type_, limits.get(name), random), type_.dtype.numpy)
        for name, type_ in types.items()
    }


def _seeded_values(
    name: str, type_: TensorType, limit: int | None, random: np.random.Generator
) -> Array:
    dtype, shape = type_.dtype, tuple(map(int, type_.shape))  # type: ignore[arg-type]
    if "mask" in name.lower():
        return _padding_mask(shape)
    if dtype.is_float:
        return random.standard_normal(shape)
    if limit and dtype.is_integer:
        return random.integers(min(limit, np.iinfo(dtype.numpy).max), size=shape)
    if dtype in (DType.INT8, DType.UINT8):  # pixels, or quantised activations
        return random.integers(256, size=shape).astype(dtype.numpy)
    return random.integers(2, size=shape)


def _padding_mask(shape: tuple[int, ...]) -> Array:
    """Make ones, with zeros for each row's last quarter. A row of zeros would give NaNs."""
    mask = np.ones(shape)
    if shape:
        mask[..., shape[-1] - shape[-1] // _PADDED_SHARE :] = 0
    return mask


@dataclass(frozen=True)
class LoadOptions:
    """How a tool loads what it builds: `--threads`, `--device` and `--simulate`."""

    threads: int | None
    devices: Devices
    simulate: bool

    @classmethod
    def of(
        cls, threads: int | None, devices: Devices | None, simulate: bool = False
    ) -> LoadOptions:
        """Check the caller's arguments now, before a build that may be long."""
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
        return load(artifact, threads=self.threads, devices=self.device_options(artifact))

    def device_options(self, artifact: Artifact) -> Devices:
        if not self.simulate:
            return self.devices
        if not (names := artifact.program.devices):
            raise OptionError("--simulate is for a model that uses a device: this one has none")
        simulated = {name: {**self.devices.get(name, {}), "simulate": True} for name in names}
        return {**self.devices, **simulated}

    def narrowed_to(self, part: Artifact) -> LoadOptions:
        """Drop the options of devices that a sub-model, or another placement, does not use."""
        used = part.program.devices
        devices = {name: options for name, options in self.devices.items() if name in used}
        return replace(self, devices=devices, simulate=self.simulate and bool(used))
