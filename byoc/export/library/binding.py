"""Runs the model that byoc exported to this folder. It needs only NumPy.

    with Model(threads=2) as model:
        outputs = model.run({"x": x})

The library and the weights are found by this file's name, so keep the three together.
"""

from __future__ import annotations

import ctypes as c
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_HERE = Path(__file__).resolve()
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_CPU, _INPUT_ERROR = 1, 1


class ModelError(RuntimeError):
    """A failure, with the `status` that the library returned."""

    def __init__(self, message: str, status: int = _INPUT_ERROR) -> None:
        super().__init__(message)
        self.status = status


class Port(NamedTuple):
    """An input, an output or a state. An open size is -1."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _DType(c.Structure):
    _fields_ = (("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16))

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(f"{_KINDS[self.code]}{self.bits // 8}")


class _Tensor(c.Structure):
    _fields_ = (
        *(("data", c.c_void_p), ("device", c.c_int32 * 2), ("ndim", c.c_int32)),
        *(("dtype", _DType), ("shape", c.POINTER(c.c_int64)), ("strides", c.c_void_p)),
        ("byte_offset", c.c_uint64),
    )

    @classmethod
    def of(cls, array: Any) -> _Tensor:
        """Describe a dense array, which the caller keeps alive."""
        dtype = _DType(_CODES[array.dtype.kind], 8 * array.itemsize, 1)
        shape = (c.c_int64 * array.ndim)(*array.shape)
        return cls(array.ctypes.data, (_CPU, 0), array.ndim, dtype, shape)

    def copied(self) -> Any:
        array = np.empty(self.shape[: self.ndim], self.dtype.numpy)
        c.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class _Port(c.Structure):
    _fields_ = (
        *(("name", c.c_char_p), ("type", c.c_char_p), ("dtype", _DType), ("ndim", c.c_int32)),
        *(("shape", c.POINTER(c.c_int64)), ("is_optional", c.c_int32)),
    )


class _Signature(c.Structure):
    _fields_ = (("counts", c.c_int32 * 3), ("ports", c.POINTER(_Port) * 3))


def _tensors(ports: Sequence[Port], arrays: Mapping[str, Any], role: str) -> Any:
    """Make a C array with a tensor for each port. One that has no array is all zeros."""
    positions = {port.name: position for position, port in enumerate(ports)}
    tensors: Any = (_Tensor * len(ports))()
    tensors.alive = []
    for name, value in arrays.items():
        if name not in positions:
            raise ModelError(f"the model has no {role} {name!r}")
        array = np.asarray(value)
        if array.dtype.kind not in _CODES:
            raise ModelError(f"the {role} {name!r} cannot be of {array.dtype}")
        tensors.alive.append(dense := np.asarray(array, array.dtype.newbyteorder("="), "C"))
        tensors[positions[name]] = _Tensor.of(dense)
    return tensors


class Model:
    """An open model, which any number of threads may run. With 0 threads it takes every core."""

    def __init__(self, weights: str | os.PathLike[str] | None = None, threads: int = 0) -> None:
        self._library = c.CDLL(str(_HERE.with_name(f"lib{_HERE.stem}.so")))
        signature = self._function("signature", c.POINTER(_Signature))().contents
        self.inputs, self.outputs, self.states = (
            [Port(p.name.decode(), p.dtype.numpy, tuple(p.shape[: p.ndim])) for p in ports[:count]]
            for count, ports in zip(signature.counts, signature.ports, strict=True)
        )
        path = os.fsencode(_HERE.with_suffix(".weights") if weights is None else weights)
        self._handle = c.c_void_p()
        self._call("open", path, threads, c.byref(self._handle))
        self.close = weakref.finalize(self, self._function("close"), self._handle)
        """Frees the model and its states. No run may be in progress."""

    def run(self, feeds: Mapping[str, Any], state: State | None = None) -> list[Any]:
        """Compute the outputs, in the model's order."""
        inputs, outputs = _tensors(self.inputs, feeds, "input"), (_Tensor * len(self.outputs))()
        self._call("run", self._if_open(self._handle), inputs, outputs, state and state._open)
        try:
            return [tensor.copied() for tensor in outputs]
        finally:
            self._function("release")(self._handle, outputs)

    def new_state(self, arrays: Mapping[str, Any] | None = None) -> State:
        """Make a state. Any tensor that is left out starts empty, or as zeros."""
        initial, handle = _tensors(self.states, arrays or {}, "state"), c.c_void_p()
        self._call("state_new", self._if_open(self._handle), initial, c.byref(handle))
        return State(self, handle)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _if_open(self, handle: c.c_void_p) -> c.c_void_p:
        if not self.close.alive:
            raise ModelError("the model is closed")
        return handle

    def _function(self, name: str, result: Any = None) -> Any:
        function = getattr(self._library, f"{_HERE.stem}_{name}")
        function.restype = result
        return function

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name, c.c_int)(*arguments):
            message = self._function("error", c.c_char_p)().decode(errors="replace")
            raise ModelError(message, status)


class State:
    """The tensors that a model carries from one run to the next. `Model.new_state` makes one."""

    def __init__(self, model: Model, handle: c.c_void_p) -> None:
        self._model, self._handle = model, handle

    def __getitem__(self, name: str) -> Any:
        position = {port.name: n for n, port in enumerate(self._model.states)}[name]
        port = self._model.states[position]
        shape = self._model._function("state_shape", c.POINTER(c.c_int64))(self._open, position)
        array = np.empty(shape[: len(port.shape)], port.dtype)
        self._model._call("state_read", self._open, position, c.byref(_Tensor.of(array)))
        return array

    def copy(self) -> State:
        self._model._call("state_copy", self._open, c.byref(handle := c.c_void_p()))
        return State(self._model, handle)

    def reset(self) -> None:
        self._model._call("state_reset", self._open)

    def __del__(self) -> None:
        if self._model.close.alive:
            self._model._function("state_free")(self._handle)

    @property
    def _open(self) -> c.c_void_p:
        return self._model._if_open(self._handle)
