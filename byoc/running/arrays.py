"""Named arrays: the `.npz` files that hold them, and seeded values for a model's inputs."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from byoc.support.arguments import writing
from core_ir.errors import InputError
from core_ir.types import Array, DType, TensorType
from json_runtime.system.files import opened, reason_of

Inputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""Arrays by name, or the path of an .npz file."""
_PADDED_SHARE = 4


def arrays_of(inputs: Inputs) -> Mapping[str, Any]:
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
    """Unlike `np.savez`, this takes any name, "file" too, and adds nothing to the path."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def seeded_arrays(
    types: Mapping[str, TensorType], limits: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """`limits` has, for each input that is an index, the number of values that it may take."""
    random, limits = np.random.default_rng(seed), limits or {}
    return {
        name: np.asarray(_values(name, type_, limits.get(name), random), type_.dtype.numpy)
        for name, type_ in types.items()
    }


def _values(name: str, type_: TensorType, limit: int | None, random: np.random.Generator) -> Array:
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
    """Ones, and zeros for the last quarter of each row. A row of zeros alone would make NaNs."""
    mask = np.ones(shape)
    if shape:
        mask[..., shape[-1] - shape[-1] // _PADDED_SHARE :] = 0
    return mask
