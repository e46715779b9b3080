"""What results are compared with: onnxruntime with no optimisation, or the IR's evaluator."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from byoc.frontend.export import hidden_sizes, to_onnx
from byoc.frontend.formats import IR_TEXT, format_of
from byoc.frontend.source import Source
from byoc.running.workload import sizes_of
from core_ir.dim import Symbol
from core_ir.errors import OptionError, UnsupportedError
from core_ir.evaluate import Evaluator
from core_ir.graph import Constant, Function, IRModule, Node
from core_ir.types import Array
from json_runtime.format.randomness import RANDOM_INPUTS

ONNXRUNTIME, EVALUATOR = "onnxruntime", "evaluator"
_FATAL_ONLY = 4


class Expected(NamedTuple):
    arrays: list[Array]
    reference: str


def expected_of_model(
    choice: str, source: Source, module: IRModule, feeds: Mapping[str, Array], warnings: list[str]
) -> Expected:
    """onnxruntime reads the user's own file, so that even the import is checked."""
    if choice == ONNXRUNTIME and not _is_onnx(source):
        raise OptionError("onnxruntime cannot be the reference of a model that is in the IR")
    if choice != EVALUATOR and _is_onnx(source):
        assert not isinstance(source, IRModule)
        given = {
            name: array for name, array in feeds.items() if not _is_default(module, name, array)
        }
        try:
            if any(name in module.defaults for name in RANDOM_INPUTS):
                raise UnsupportedError("onnxruntime draws other random numbers")
            return Expected(_in_onnxruntime(source, given), ONNXRUNTIME)
        except UnsupportedError as error:
            if choice == ONNXRUNTIME:
                raise
            warnings.append(f"the evaluator is the reference, as {error}")
    return expected_of(module, feeds, EVALUATOR)


def expected_of(module: IRModule, feeds: Mapping[str, Array], reference: str) -> Expected:
    """The evaluator stands in for an op or a type that onnxruntime lacks."""
    main = module.main
    arguments, sizes = [feeds[param.name] for param in main.params], sizes_of(module, feeds)
    if reference == ONNXRUNTIME:
        try:
            return Expected(_exported_and_run(main, arguments, sizes), ONNXRUNTIME)
        except UnsupportedError:
            pass
    return Expected(Reference(module.functions, sizes).function(main, arguments), EVALUATOR)


class Reference(Evaluator):
    """The evaluator, with onnxruntime for the ops that have no definition."""

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        if not node.foreign:
            return [np.asarray(array) for array in super().node(node, arrays)]
        given = {
            value: array
            for value, array in zip(node.inputs, arrays, strict=True)
            if value is not None and array is not None and not isinstance(value, Constant)
        }
        alone = Function("alone", tuple(given), (node,), node.outputs)
        try:
            return _exported_and_run(alone, list(given.values()), self.sizes)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"there is no reference for {node}: {node.foreign.reason}, and {error}"
            ) from None


def _is_onnx(source: Source) -> bool:
    if isinstance(source, str | os.PathLike):
        return format_of(Path(source)) != IR_TEXT
    return isinstance(source, ModelProto)


def _is_default(module: IRModule, name: str, array: Array) -> bool:
    return name in module.defaults and np.array_equal(module.defaults[name].data, array)


def _exported_and_run(
    function: Function, arguments: Sequence[Array], sizes: Mapping[Symbol, int]
) -> list[Array]:
    model, outside = to_onnx(function)
    arguments = [*arguments, *(np.array([sizes[s]], np.int64) for s in hidden_sizes(function))]
    names = (value.name for value in model.graph.input)
    return _in_onnxruntime(model, dict(zip(names, arguments, strict=True)), outside)


def _in_onnxruntime(
    model: ModelProto | str | os.PathLike[str],
    feeds: Mapping[str, Array],
    outside: Mapping[str, Array] | None = None,
) -> list[Array]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    def dense(arrays: Mapping[str, Array]) -> dict[str, Any]:
        return {name: np.asarray(array, order="C") for name, array in arrays.items()}

    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Its fused kernels approximate, and its integer ones saturate on some CPUs.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1  # so that no thread of its own is alive at a fork
    weights = list(map(ort.OrtValue.ortvalue_from_numpy, dense(outside or {}).values()))
    if outside:
        options.add_external_initializers(list(outside), weights)
    try:
        source = model.SerializeToString() if isinstance(model, ModelProto) else os.fspath(model)
        session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
        return list(session.run(None, dense(feeds)))
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise UnsupportedError(f"onnxruntime says: {' '.join(str(error).split())}") from None
