"""Other libraries' tensors on a GPU, by DLPack or by `__cuda_array_interface__`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from json_runtime import DeviceTensor
from json_runtime.provisional import DlTensor

DLPACK_CUDA = 2
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ForeignTensor(NamedTuple):
    tensor: DeviceTensor
    stream: int | None = None
    """One whose work on it is still to be waited for."""


def foreign_tensor(value: Any, stream: int, is_written: bool) -> ForeignTensor | None:
    """View a tensor that is to be used on `stream`, or give None if it is not on a GPU.

    DLPack comes first, since PyTorch tells its stream in no other way.
    """
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA:
        return ForeignTensor(_from_capsule(value.__dlpack__(stream=stream)))
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    address, is_read_only = interface["data"]
    if is_read_only and is_written:
        raise ValueError("it is read-only")
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    layout = np.dtype(interface["typestr"]), interface["shape"], interface.get("strides")
    return ForeignTensor(_dense(address, *layout, owner=value), interface.get("stream"))


def _from_capsule(capsule: object) -> DeviceTensor:
    """View a capsule's tensor. It stays unconsumed, so its producer frees it when it dies."""
    view = DlTensor.from_address(_pointer_in(capsule, b"dltensor"))
    name = "bool" if view.code == _DLPACK_BOOL else f"{_DLPACK_KINDS.get(view.code)}{view.bits}"
    if view.lanes != 1 or name not in np.sctypeDict:
        raise ValueError(f"no input or output has its type, {name} (DLPack's code {view.code})")
    dtype = np.dtype(name)
    strides = [dtype.itemsize * n for n in view.strides[: view.ndim]] if view.strides else None
    address = (view.data or 0) + view.byte_offset
    return _dense(address, dtype, view.shape[: view.ndim], strides, capsule)


def _dense(
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    owner: object,
) -> DeviceTensor:
    nbytes = math.prod(shape) * dtype.itemsize
    for axis, stride in enumerate(strides or () if nbytes else ()):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) * dtype.itemsize:
            raise ValueError("it is not dense and row-major: make it contiguous")
    if not dtype.isnative:
        raise ValueError("its bytes are in another order")
    return DeviceTensor(address, dtype, tuple(shape), nbytes, owner)
