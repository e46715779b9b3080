"""A region's module, and the onnxruntime session that runs it. Nothing here imports onnx."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from core_ir.errors import PluginError, RunError, UnsupportedError
from core_ir.types import Array
from json_runtime import Runtime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.provisional import after_fork

_FATAL_ONLY = 4
"""The log level. Whatever goes wrong also comes back as an exception."""


class OrtRuntime(Runtime):
    reentrant = True

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        (symbol,) = module.symbols
        return {symbol: Session(SessionSpec.from_bytes(module.data), constants, self.threads)}


@dataclass(frozen=True)
class SessionSpec:
    """All that makes a session, but for the constants."""

    model: bytes
    repack: bool
    custom_ops: str | None
    sizes: Sequence[int]
    """The positions, among a call's dims, of those that are the model's last inputs."""

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the ONNX model."""
        settings = {"repack": self.repack, "custom_ops": self.custom_ops, "sizes": self.sizes}
        return json.dumps(settings).encode() + b"\n" + self.model

    @classmethod
    def from_bytes(cls, data: bytes) -> SessionSpec:
        settings, _, model = data.partition(b"\n")
        return cls(model, **json.loads(settings))


class Session:
    """A kernel: it reads and writes the buffers that it is given, in place."""

    def __init__(self, spec: SessionSpec, constants: Mapping[str, Array], threads: int) -> None:
        """Open the session. Raises `UnsupportedError` if onnxruntime refuses the model."""
        self._spec, self._threads = spec, threads
        # The session may point into these for as long as it lives.
        self._weights = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(data, order="C"))
            for name, data in constants.items()
        }
        self._session = self._opened()
        self._inputs = [argument.name for argument in self._session.get_inputs()]
        self._outputs = [argument.name for argument in self._session.get_outputs()]
        after_fork(self, Session._abandon)

    def _opened(self) -> ort.InferenceSession:
        options = _options(self._spec, self._threads)
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        if not self._spec.repack:
            _share(options, self._weights)
        try:
            return ort.InferenceSession(
                self._spec.model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise UnsupportedError(_message(error)) from None

    def _abandon(self) -> None:
        """Leak the session in a fork's child, where destroying it would wait for lost threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def __call__(self, buffers: Sequence[Array], dims: Sequence[int]) -> None:
        session = self._session = self._session or self._opened()
        given = len(self._inputs) - len(self._spec.sizes)
        sizes = [np.array([dims[position]], np.int64) for position in self._spec.sizes]
        buffers = [*buffers[:given], *sizes, *buffers[given:]]
        binding = session.io_binding()
        binders = [binding.bind_input] * len(self._inputs)
        binders += [binding.bind_output] * len(self._outputs)
        for bind, name, buffer in zip(binders, self._inputs + self._outputs, buffers, strict=True):
            bind(name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
        try:
            session.run_with_iobinding(binding)
        except Exception as error:
            raise RunError(_message(error)) from None


def _options(spec: SessionSpec, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Threads that spin between regions would starve the other backends.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if spec.custom_ops is not None:
        try:
            options.register_custom_ops_library(spec.custom_ops)
        except Exception as error:
            raise PluginError(f"cannot load {spec.custom_ops}: {_message(error)}") from None
    return options


def _share(options: ort.SessionOptions, weights: Mapping[str, ort.OrtValue]) -> None:
    """Have the session read the weights where they are."""
    for name, weight in weights.items():
        options.add_initializer(name, weight)
    options.add_session_config_entry("session.disable_prepacking", "1")
    # Its optimisers may transpose a weight and keep the name, under which it would then be handed
    # the original: a wrong answer, with no error.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL


def _message(error: Exception) -> str:
    text = " ".join(str(error).split())
    is_coded = text.startswith("[ONNXRuntimeError]")  # then a number, its name and the message
    return f"onnxruntime says: {text.split(' : ', 3)[-1] if is_coded else text}"
