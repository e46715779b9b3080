"""Where the outputs of a run go: into new arrays, or into the caller's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core_ir.errors import InputError
from core_ir.types import TensorType
from json_runtime.device import DeviceTensor, Memory
from json_runtime.execute.inputs import AdoptedTensor, callers_arrays, fits
from json_runtime.format.program import Output
from json_runtime.system.allocation import is_dense, new_array


class Outputs:
    """Gives an executor the memory of each output, once its shape is known."""

    def allocate(self, index: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Memory:
        return new_array(shape, dtype)


class GivenOutputs(Outputs):
    """The arrays of `run(out=)`. All that can be checked before the run is checked at once."""

    def __init__(self, out: object, specs: Sequence[Output], feeds: Mapping[str, Any]) -> None:
        if not isinstance(out, list | tuple) or len(out) != len(specs):
            found = f"{len(out)}" if isinstance(out, list | tuple) else type(out).__name__
            raise InputError(
                f"out must be a list with an array or None for each of the {len(specs)} outputs,"
                f" not {found}"
            )
        self._arrays, self._specs = out, specs
        others = [(f"the input {name!r}", x) for name, x in callers_arrays(feeds).items()]
        for spec, array in zip(specs, out, strict=True):
            if array is not None:
                _check(array, spec, others)
                others.append((_described(spec), array))

    def allocate(self, index: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Memory:
        array: Memory | None = self._arrays[index]
        if array is None:
            return super().allocate(index, shape, dtype)
        if array.shape != shape:
            spec = self._specs[index]
            raise _misfit(array, spec, TensorType(spec.dtype, shape))
        return array


def _check(array: object, spec: Output, others: Sequence[tuple[str, Memory]]) -> None:
    what = _described(spec)
    if not isinstance(array, np.ndarray | AdoptedTensor):
        raise InputError(f"{what} must be a NumPy array or None, not {type(array).__name__}")
    if array.dtype != spec.dtype.numpy or not fits(array.shape, spec.shape):
        raise _misfit(array, spec, spec.type)
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"{what} is read-only")
    if isinstance(array, np.ndarray) and not is_dense(array):
        raise InputError(f"{what} must be dense, row-major and aligned")
    for name, other in others:
        if _overlap(array, other):
            raise InputError(f"{what} overlaps {name}")


def _overlap(a: Memory, b: Memory) -> bool:
    if isinstance(a, DeviceTensor) and isinstance(b, DeviceTensor):
        return max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def _described(spec: Output) -> str:
    return f"the array for the output {spec.name!r}"


def _misfit(array: Memory, spec: Output, needed: TensorType) -> InputError:
    return InputError(f"{_described(spec)} must be {needed}, but is {array.dtype}{[*array.shape]}")
