"""Named arrays, and the `.npz` files that hold them."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from byoc.support.files import writing
from core_ir.errors import InputError
from core_ir.types import Array
from json_runtime.system.files import opened, reason_of

Inputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""Arrays by name, or the path of an .npz file."""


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
