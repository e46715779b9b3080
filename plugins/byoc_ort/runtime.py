"""A module, and the onnxruntime session that runs its regions. Nothing here imports onnx."""

from __future__ import annotations

import ctypes
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
import onnxruntime as ort

# By its first name, since a program may have put byoc's class in its place.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from core_ir.errors import PluginError, RunError, UnsupportedError
from core_ir.types import Array
from json_runtime import Runtime, RuntimeModule
from json_runtime.module import Kernel
from json_runtime.provisional import address_of, after_fork

SELECTOR = "byoc.region"
"""The input that leads to one region, in a model of several."""
_FATAL_ONLY = 4
"""The log level. Whatever goes wrong also comes back as an exception."""


class OrtRuntime(Runtime):
    reentrant = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._kept = threading.local()

    def load(self, module: RuntimeModule, constants: Mapping[str, Array]) -> Mapping[str, Kernel]:
        spec = SessionSpec.from_bytes(module.data)
        session = Session(spec, constants, self.threads)
        entries = spec.entries or dict.fromkeys(module.symbols, session.only_entry)
        return {
            symbol: _Region(session, entry, self._kept)
            if entry.outputs
            else partial(_copy_out, entry.taken, self._kept)
            for symbol, entry in entries.items()
        }


@dataclass(frozen=True)
class Entry:
    """How the call of one region feeds a session. With no outputs, its results are `taken`."""

    inputs: Sequence[str]
    """For the region's parameters, then for `taken`, and then for `sizes`."""
    outputs: Sequence[str]
    sizes: Sequence[int]
    """Positions among the call's dims."""
    taken: Sequence[str] = ()
    """The keys of tensors that an earlier region kept."""
    kept: Sequence[str | None] = ()
    """For each output, the key to keep it under, if the region's result is only its shape."""
    path: Sequence[bool] = ()
    """The value of `SELECTOR`."""


@dataclass(frozen=True)
class SessionSpec:
    """All that makes a session, but for the constants."""

    model: bytes
    repack: bool = False
    custom_ops: str | None = None
    entries: Mapping[str, Entry] = field(default_factory=dict)
    """By symbol. Older artifacts have none, but one region and its `sizes`."""
    sizes: Sequence[int] = ()

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the ONNX model."""
        entries = {symbol: asdict(entry) for symbol, entry in self.entries.items()}
        settings = {"repack": self.repack, "custom_ops": self.custom_ops, "entries": entries}
        return json.dumps(settings).encode() + b"\n" + self.model

    @classmethod
    def from_bytes(cls, data: bytes) -> SessionSpec:
        line, _, model = data.partition(b"\n")
        settings = json.loads(line)
        entries = {name: Entry(**entry) for name, entry in settings.pop("entries", {}).items()}
        return cls(model, entries=entries, **settings)


class Session:
    """An onnxruntime session that shares its weights, and survives a fork."""

    def __init__(
        self, spec: SessionSpec, constants: Mapping[str, Array], threads: int, packs: bool = True
    ) -> None:
        """Open the session. Raises `UnsupportedError` if onnxruntime refuses the model.
        One that is opened only to be asked about itself need not pack its weights."""
        self._spec, self._threads, self._packs = spec, threads, packs
        # The session may point into these for as long as it lives.
        self._weights = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(data, order="C"))
            for name, data in constants.items()
        }
        self._session: InferenceSession | None = self._opened()
        after_fork(self, Session._abandon)

    @property
    def current(self) -> InferenceSession:
        self._session = self._session or self._opened()
        return self._session

    @property
    def only_entry(self) -> Entry:
        """That of a model which is one region."""
        inputs, outputs = self.current.get_inputs(), self.current.get_outputs()
        return Entry([i.name for i in inputs], [o.name for o in outputs], self._spec.sizes)

    def _opened(self) -> InferenceSession:
        options = _options(self._spec, self._threads)
        options.add_session_config_entry("session.disable_prepacking", str(int(not self._packs)))
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        if not self._spec.repack and any(entry.path for entry in self._spec.entries.values()):
            # Constant folding is what gives each of several regions its weights.
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        elif not self._spec.repack:
            _share(options, self._weights)
        try:
            return InferenceSession(
                self._spec.model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise UnsupportedError(_message(error)) from None

    def _abandon(self) -> None:
        """Leak the session in a fork's child, where destroying it would wait for lost threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None


class _Region:
    """A kernel: it reads and writes the buffers that it is given, in place."""

    def __init__(self, session: Session, entry: Entry, kept: threading.local) -> None:
        self._session, self._entry, self._kept = session, entry, kept
        self._given = len(entry.inputs) - len(entry.taken) - len(entry.sizes)
        self._keys = entry.kept or [None] * len(entry.outputs)
        self._path = ort.OrtValue.ortvalue_from_numpy(np.array(entry.path, bool))

    def __call__(self, buffers: Sequence[Array], dims: Sequence[int]) -> None:
        session, entry, given = self._session.current, self._entry, self._given
        kept, results = vars(self._kept), buffers[given:]
        binding = session.io_binding()
        if entry.path:
            binding.bind_ortvalue_input(SELECTOR, self._path)
        inputs = [*buffers[:given], *map(kept.pop, entry.taken)]
        inputs += [np.array([dims[position]], np.int64) for position in entry.sizes]
        try:
            for name, array in zip(entry.inputs, inputs, strict=True):
                binding.bind_cpu_input(name, array)
            for name, key, y in zip(entry.outputs, self._keys, results, strict=True):
                if key is None:
                    binding.bind_output(name, "cpu", 0, y.dtype.type, y.shape, address_of(y))
                else:
                    binding.bind_output(name)
            session.run_with_iobinding(binding)
        except Exception as error:
            raise RunError(_message(error)) from None
        if any(self._keys):
            for key, value, shape in zip(self._keys, binding.get_outputs(), results, strict=True):
                if key is not None:
                    kept[key] = _measured(value.numpy(), shape, key)


def _copy_out(
    keys: Sequence[str], kept: threading.local, buffers: Sequence[Array], _: Sequence[int]
) -> None:
    """The kernel of a region that only collects results."""
    for key, result in zip(keys, buffers[-len(keys) :], strict=True):
        if (tensor := vars(kept).pop(key)).shape != result.shape:
            raise RunError(f"{key!r} has the shape {list(tensor.shape)}, not {list(result.shape)}")
        np.copyto(result, tensor)


def _measured(tensor: Array, shape: Array, key: str) -> Array:
    """Write a tensor's shape into a vector, and return the tensor."""
    if tensor.ndim != len(shape):
        raise RunError(
            f"{key!r} has the shape {list(tensor.shape)}, but was built for rank {len(shape)}"
        )
    shape[:] = tensor.shape
    return tensor


def _options(spec: SessionSpec, threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Threads that went on spinning after a region would starve the other backends.
    options.add_session_config_entry("session.force_spinning_stop", "1")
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
    # Its optimisers may transpose a weight and keep the name, under which it would then be handed
    # the original: a wrong answer, with no error.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL


def _message(error: Exception) -> str:
    text = " ".join(str(error).split())
    is_coded = text.startswith("[ONNXRuntimeError]")  # then a number, its name and the message
    return f"onnxruntime says: {text.split(' : ', 3)[-1] if is_coded else text}"
