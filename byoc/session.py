"""onnxruntime's `InferenceSession`, over a build of ours."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from byoc.driver import configure, partition_and_build
from byoc.frontend.files import TensorReader, contents_of, is_artifact, load_model, parse_model
from byoc.frontend.protos import metadata_of, value_info
from byoc.report import warn_of
from byoc.running.onnxruntime import CPU_PROVIDER, onnxruntime_session
from core_ir.errors import ByocError, InputError, ModelError, OptionError, UnsupportedError
from core_ir.types import ModelMetadata
from json_runtime import Artifact, Model, load
from json_runtime.format.artifact import read_artifact
from json_runtime.format.program import RANDOM_INPUTS
from json_runtime.plugin.errors import suggest
from json_runtime.system.files import HEAD_BYTES

__all__ = ["InferenceSession"]

_ONNXRUNTIME_KEYWORDS = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
Feeds: TypeAlias = Mapping[str, Any]
Runner: TypeAlias = Callable[[Feeds], Sequence[Any]]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ValueInfoProto) -> NodeArg:
        dims = value.type.tensor_type.shape.dim
        sizes = (getattr(d, field) if (field := d.WhichOneof("value")) else None for d in dims)
        return cls(value.name, _type_text(value.type), [None if s == -1 else s for s in sizes])


def _type_text(type_: TypeProto) -> str:
    def element(code: int) -> str:
        return str(TensorProto.DataType.Name(code)).lower()

    match type_.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(type_.optional_type.elem_type)})"
        case "map_type":
            key, value = type_.map_type.key_type, type_.map_type.value_type
            return f"map({element(key)},{_type_text(value)})"
    return f"tensor({element(type_.tensor_type.elem_type)})"


class InferenceSession:
    """A model with the interface of onnxruntime's class of this name.

    Args:
        path_or_bytes: An ONNX model, as a path, bytes or a `ModelProto`; or an artifact.
        sess_options: onnxruntime's `SessionOptions`, of which `intra_op_num_threads` counts.
        providers: Any but the CPU's gets a warning, since `targets` chooses backends.
        options: Those of `partition_and_build`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto | Artifact,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._session_options = sess_options
        self._options = {k: v for k, v in options.items() if k not in _ONNXRUNTIME_KEYWORDS}
        self._threads = _threads_of(sess_options)
        self._runners: dict[tuple[int, ...], Runner] = {}
        """By the ranks of the inputs in `_rankless`."""
        self._building = threading.Lock()
        self.set_providers(providers, provider_options)
        source = _opened(path_or_bytes)
        if isinstance(source, Artifact):
            self._open_artifact(source)
        else:
            self._open_model(source)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """Compute the outputs of these names, or all of them. `run_options` has no effect."""
        positions = [self._position_of(name) for name in output_names or ()]
        results = self._runner_for(input_feed)(input_feed)
        return [results[i] for i in positions] if positions else list(results)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, and then call `callback(results, user_data, error_message)`."""

        def run() -> None:
            try:
                results, message = self.run(output_names, input_feed), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=run).start()

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._inputs if value.name not in self._optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._inputs if value.name in self._optional]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(value) for value in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        import onnxruntime

        return self._session_options or onnxruntime.SessionOptions()

    def get_providers(self) -> list[str]:
        """Name the CPU alone, where the inputs and outputs are, whatever the targets."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Warn of each provider but the CPU's: it is not used."""
        if not isinstance(providers, list | tuple | None):
            raise OptionError(f"providers must be a list of names, not {providers!r:.60}")
        names = (each[0] if isinstance(each, tuple) else each for each in providers or ())
        unused = [name for name in names if name != CPU_PROVIDER]
        warn_of([f"byoc does not use {name}: choose backends with targets=" for name in unused])

    def enable_fallback(self) -> None:
        """Do nothing: there is no second provider to retry a failed run on."""

    disable_fallback = enable_fallback

    def _open_artifact(self, artifact: Artifact) -> None:
        if self._options:
            raise OptionError(f"an artifact is built already, so it takes no {min(self._options)}=")
        model = load(artifact, threads=self._threads)
        inputs = [port for port in model.inputs if port.name not in RANDOM_INPUTS]
        self._inputs = [value_info(port.name, port.type) for port in inputs]
        self._outputs = [value_info(port.name, port.type) for port in model.outputs]
        self._optional = {port.name for port in inputs if port.default is not None}
        self._metadata = model.metadata
        self._rankless: list[str] = []
        self._runners[()] = model.run

    def _open_model(self, source: Path | ModelProto) -> None:
        self._build = configure(**self._options)
        proto = source if isinstance(source, ModelProto) else load_model(source)
        self._inputs, self._outputs = _copies(proto.graph.input), _copies(proto.graph.output)
        self._optional = {tensor.name for tensor in proto.graph.initializer}
        self._metadata = metadata_of(proto)
        self._rankless = [
            value.name
            for value in self._inputs
            if _is_rankless(value) and value.name not in {*self._optional, *self._build.shapes}
        ]
        if not self._rankless:
            self._runners[()] = self._runner_of(source)
            return
        self._unranked = ModelProto()
        self._unranked.CopyFrom(proto)
        tensors = TensorReader(None if isinstance(source, ModelProto) else source)
        for tensor in self._unranked.graph.initializer:
            tensors.embed(tensor)

    def _position_of(self, name: str) -> int:
        names = [value.name for value in self._outputs]
        if name not in names:
            raise InputError(f"the model has no output {name!r}. {suggest(name, names, 'It has')}")
        return names.index(name)

    def _runner_for(self, feeds: Feeds) -> Runner:
        """Get the build for these inputs' ranks, and make it if this is their first run."""
        for name in (name for name in self._rankless if name not in feeds):
            raise InputError(f"the input {name!r} is missing")
        ranks = tuple(np.ndim(feeds[name]) for name in self._rankless)
        if ranks not in self._runners:
            with self._building:
                if ranks not in self._runners:
                    named = dict(zip(self._rankless, ranks, strict=True))
                    self._runners[ranks] = self._runner_of(_with_ranks(self._unranked, named))
        return self._runners[ranks]

    def _runner_of(self, source: Path | ModelProto) -> Runner:
        try:
            artifact = partition_and_build(source, **self._options)
        except (ModelError, UnsupportedError) as refusal:
            if self._options.get("fallback", True) is None or self._build.strict:
                raise
            return self._on_onnxruntime(source, refusal)
        model = load(artifact, threads=self._threads)
        if not self._rankless:
            self._complete_outputs(model)
        return model.run

    def _on_onnxruntime(self, source: Path | ModelProto, refusal: ByocError) -> Runner:
        model = source.SerializeToString() if isinstance(source, ModelProto) else source
        try:
            session = onnxruntime_session(model, self._session_options)
        except Exception as error:  # its classes share no base
            refusal.add_note(f"onnxruntime refuses it too: {error}")
            raise refusal from None
        warn_of([f"the whole model runs on onnxruntime, since {refusal}"])
        return lambda feeds: session.run(None, feeds)

    def _complete_outputs(self, model: Model) -> None:
        """Take the built type of each output whose shape the file does not declare."""
        self._outputs = [
            value if value.type.tensor_type.HasField("shape") else value_info(port.name, port.type)
            for value, port in zip(self._outputs, model.outputs, strict=True)
        ]


def _opened(given: object) -> Path | ModelProto | Artifact:
    if isinstance(given, ModelProto | Artifact):
        return given
    if isinstance(given, bytes):
        return parse_model(given, "the string of bytes")
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"a model is a path or bytes, not {type(given).__name__}")
    path = Path(given)
    return read_artifact(path) if is_artifact(contents_of(path, HEAD_BYTES)) else path


def _copies(values: Iterable[ValueInfoProto]) -> list[ValueInfoProto]:
    """Copy parts of a model, which would otherwise keep all of it alive, with the weights."""
    return [ValueInfoProto.FromString(value.SerializeToString()) for value in values]


def _threads_of(session_options: Any) -> int | None:
    if session_options is None:
        return None
    if not hasattr(session_options, "intra_op_num_threads"):
        kind = type(session_options).__name__
        raise OptionError(f"sess_options must be onnxruntime's SessionOptions, not {kind}")
    return session_options.intra_op_num_threads or None


def _is_rankless(value: ValueInfoProto) -> bool:
    return value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")


def _with_ranks(model: ModelProto, ranks: Mapping[str, int]) -> ModelProto:
    """Copy a model, giving these inputs that many open sizes."""
    ranked = ModelProto()
    ranked.CopyFrom(model)
    for value in (value for value in ranked.graph.input if value.name in ranks):
        element, shape = value.type.tensor_type.elem_type, [None] * ranks[value.name]
        value.type.CopyFrom(helper.make_tensor_type_proto(element, shape))
    return ranked
