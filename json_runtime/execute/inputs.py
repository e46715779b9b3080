"""Checking what a caller passes in, and making it fit for kernels."""

import itertools
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from core_ir.errors import ByocError, InputError, OptionError
from core_ir.types import Array, Shape, TensorType
from json_runtime.device import DeviceTensor, Memory
from json_runtime.format.artifact import Artifact
from json_runtime.format.program import ENTROPY, RUN_NUMBER, Input
from json_runtime.plugin.errors import did_you_mean, nearest
from json_runtime.system.allocation import is_dense

_PLAIN_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "iuf"}
"""For each kind of element type, the kinds of plain Python numbers that convert to it."""


class AdoptedTensor(DeviceTensor):
    """A caller's tensor that one of the model's devices has taken, where the Program allows it."""


class InputBinder:
    """Turns the feeds of a run into dense arrays, in the order of the model's inputs."""

    def __init__(self, inputs: Sequence[Input], constants: Mapping[str, Array]) -> None:
        self._types = {spec.name: spec.type for spec in inputs}
        self._defaults = {s.name: constants[s.default] for s in inputs if s.default is not None}
        sources = {ENTROPY: lambda: secrets.randbits(64), RUN_NUMBER: itertools.count().__next__}
        self._random = {name: draw for name, draw in sources.items() if name in self._defaults}
        self._dtypes = [(name, type_.dtype.numpy) for name, type_ in self._types.items()]
        self._accepted = {name: type_.shape for name, type_ in self._types.items()}
        """A shape of each input that needs no second look: the last that was right."""

    def __call__(self, feeds: Mapping[str, Any]) -> list[Array]:
        if type(feeds) is not dict or feeds.keys() != self._types.keys():
            feeds = self._completed(feeds)
        arrays = []
        for name, dtype in self._dtypes:
            x, shape = feeds[name], self._accepted[name]
            if not (
                type(x) is np.ndarray and x.dtype is dtype and x.shape == shape and x.flags.carray
            ):
                x = conformed(x, self._types[name], InputError, f"the input {name!r}")
                self._accepted[name] = x.shape
            arrays.append(x)
        return arrays

    def _completed(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"inputs are passed as a dict by name, not as {type(feeds).__name__}")
        faults = [
            f"the input {name!r} is missing: it must be {type_}"
            for name, type_ in self._types.items()
            if name not in feeds and name not in self._defaults
        ]
        faults += [
            f"the model has no input {name!r}{suggestion(name, self._types)}"
            for name in feeds
            if name not in self._types
        ]
        if faults:
            raise InputError("; ".join(faults))
        drawn = {name: np.array(draw(), np.uint64) for name, draw in self._random.items()}
        return {**self._defaults, **drawn, **feeds}


def checked_replacements(artifact: Artifact, constants: Mapping[str, Any]) -> dict[str, Array]:
    """Check the arrays of `load(constants=...)`: a rebuild with them must give the same code."""
    if not isinstance(constants, Mapping):
        raise OptionError(
            f"constants are passed as a dict by name, not as {type(constants).__name__}"
        )
    types = artifact.constants.types
    for name in constants:
        if name in artifact.baked:
            raise OptionError(
                f"the constant {name!r} cannot be replaced, since the build folded, repacked or"
                " made it: build the model again with the new weights"
            )
        if name not in types:
            raise OptionError(f"the model has no constant {name!r}{suggestion(name, types)}")
    return {
        name: conformed(value, types[name], OptionError, f"the constant {name!r}")
        for name, value in constants.items()
    }


def conformed(value: Any, type_: TensorType, refusal: type[ByocError], what: str) -> Any:
    """`value` as a dense array of `type_`. Plain numbers are converted, and arrays never are.

    An `AdoptedTensor` is only checked.
    """
    dtype = type_.dtype.numpy
    try:
        array = _from_plain(value, dtype) if _is_plain(value) else _as_array(value)
    except (ValueError, TypeError, OverflowError, BufferError, RuntimeError) as error:
        raise refusal(f"{what} must be {type_}: {error}") from None
    has_dtype = array.dtype == dtype or array.dtype == dtype.newbyteorder()
    if not has_dtype or not fits(array.shape, type_.shape):
        raise refusal(f"{what} must be {type_}, but is {array.dtype.name}{list(array.shape)}")
    is_fit = isinstance(array, DeviceTensor) or is_dense(array)
    return array if is_fit else np.array(array, dtype, order="C")


def callers_arrays(feeds: Mapping[str, Any]) -> dict[str, Memory]:
    """View the caller's own memory of each input that has any, whether or not a run copies it."""
    return {name: _as_array(value) for name, value in feeds.items() if not _is_plain(value)}


def fits(shape: Shape, declared: Sequence[object]) -> bool:
    """Whether the rank and the fixed sizes agree. The executor checks the symbolic ones."""
    fixed = ((axis, size) for axis, size in enumerate(declared) if isinstance(size, int))
    return len(shape) == len(declared) and all(shape[axis] == size for axis, size in fixed)


def _is_plain(value: object) -> bool:
    return isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic)


def _as_array(value: Any) -> Memory:
    if isinstance(value, AdoptedTensor):
        return value
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _from_plain(value: Any, dtype: np.dtype[Any]) -> Array:
    array = np.asarray(value)
    if array.size and array.dtype.kind not in _PLAIN_KINDS[dtype.kind]:
        return array
    converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise OverflowError("a value is out of range")
    return converted


def suggestion(name: object, known: Collection[str]) -> str:
    return f". {hint}" if (hint := did_you_mean(nearest(name, known))) else ""
