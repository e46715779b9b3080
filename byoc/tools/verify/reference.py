"""The reference results, and whether rounding explains a difference from them.

The reference is onnxruntime with no optimisation, or the IR's evaluator. To learn how far rounding
can move a result, the model is evaluated twice with every float nudged, in opposite directions. A
sum that cancels, a quantiser near a half and a long chain of layers then each show their spread.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto

from byoc.backend import tolerance_of
from byoc.frontend.custom_ops import CustomEvaluator, reference_for
from byoc.frontend.export import hidden_sizes, to_onnx
from byoc.frontend.files import IR_TEXT, format_of
from byoc.frontend.source import Source
from byoc.passes.float16 import has_float16, widen_float16
from byoc.running.allowance import less_allowance
from byoc.running.comparison import Verdict, compare, relative_errors
from byoc.running.onnxruntime import onnxruntime_session
from byoc.running.workload import sizes_of
from core_ir.dim import Symbol
from core_ir.errors import ByocError, OptionError, UnsupportedError
from core_ir.graph import EXECUTOR_OPS, MAIN, Constant, Function, IRModule, Node
from core_ir.rewrite import expand_composites, map_functions, without_dead_nodes
from core_ir.types import Array, DType, TensorType
from json_runtime.format.program import RANDOM_INPUTS

ONNXRUNTIME, EVALUATOR = "onnxruntime", "evaluator"
Expected: TypeAlias = tuple[list[Array], str]
"""The results, and which of those references gave them."""
FLOAT16_PRECISION = "depends on whether float16 intermediates are rounded or kept in float32"
"""The details of a verdict that is excused for that reason."""
_FATAL_ONLY = 4
_NUDGE = 0.1
"""Of the tolerance."""
_TYPICAL_MARGIN, _WORST_MARGIN = 3, 4
"""How much larger than the spread an error may be: in its root mean square, and in one element."""


def run_reference_on_file(
    choice: str, source: Source, module: IRModule, feeds: Mapping[str, Array], warnings: list[str]
) -> Expected:
    """Run the reference on the whole model. onnxruntime reads the file, to check the import."""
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
            return _run_in_onnxruntime(source, given), ONNXRUNTIME
        except UnsupportedError as error:
            if choice == ONNXRUNTIME:
                raise
            warnings.append(f"the evaluator is the reference, as {error}")
    return run_reference(module, feeds, EVALUATOR)


def run_reference(module: IRModule, feeds: Mapping[str, Array], reference: str) -> Expected:
    """Run a module on the reference. The evaluator stands in where onnxruntime lacks an op."""
    main = module.main
    arguments, sizes = [feeds[param.name] for param in main.params], sizes_of(module, feeds)
    if reference == ONNXRUNTIME:
        try:
            return _export_and_run(main, arguments, sizes), ONNXRUNTIME
        except UnsupportedError:
            pass
    return Reference(module.functions, sizes).function(main, arguments), EVALUATOR


class Reference(CustomEvaluator):
    """The evaluator, with onnxruntime for the ops that neither byoc nor a backend can evaluate."""

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        if not node.foreign or reference_for(node):
            return [np.asarray(array) for array in super().node(node, arrays)]
        given = {
            value: array
            for value, array in zip(node.inputs, arrays, strict=True)
            if value is not None and array is not None and not isinstance(value, Constant)
        }
        alone = Function("alone", tuple(given), (node,), node.outputs)
        try:
            return _export_and_run(alone, list(given.values()), self.sizes)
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


def _export_and_run(
    function: Function, arguments: Sequence[Array], sizes: Mapping[Symbol, int]
) -> list[Array]:
    model, outside = to_onnx(function)
    arguments = [*arguments, *(np.array([sizes[s]], np.int64) for s in hidden_sizes(function))]
    names = (value.name for value in model.graph.input)
    return _run_in_onnxruntime(model, dict(zip(names, arguments, strict=True)), outside)


def _run_in_onnxruntime(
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
        session = onnxruntime_session(source, options)
        return list(session.run(None, dense(feeds)))
    except Exception as error:  # onnxruntime's errors have no base class of their own
        raise UnsupportedError(f"onnxruntime says: {' '.join(str(error).split())}") from None


def compare_all(got: Sequence[Array], expected: Sequence[Array], precision: str) -> list[Verdict]:
    """Compare each result with the reference's, at the tolerance of its type."""
    tolerances = (tolerance_of(TensorType.of(array).dtype, precision) for array in expected)
    return [compare(*each) for each in zip(got, expected, tolerances, strict=True)]


def compare_allowing_rounding(
    module: IRModule,
    feeds: Mapping[str, Array],
    got: Sequence[Array],
    expected: Sequence[Array],
    precision: str,
    steps: int,
) -> list[Verdict]:
    """Compare each result of a module, and excuse an error that rounding can explain: that of
    floats, and up to `steps` in each quantised op."""
    verdicts = compare_all(got, expected, precision)
    excused = [replace(verdict, status="rounding", details="") for verdict in verdicts]
    if steps and not all(verdict.passes for verdict in verdicts):
        got = less_allowance(module, feeds, got, expected, steps, Reference)
        for i, rest in enumerate(compare_all(got, expected, precision)):
            if rest.passes and not verdicts[i].passes:
                verdicts[i] = excused[i]
    if doubtful := [i for i, verdict in enumerate(verdicts) if not verdict.passes]:
        results = tuple(module.main.results[i] for i in doubtful)
        needed = IRModule({MAIN: without_dead_nodes(replace(module.main, results=results))})
        for i, *nudged in zip(doubtful, *_nudged_both_ways(needed, feeds, precision), strict=False):
            if nudged and _is_rounding(got[i], expected[i], *nudged):
                verdicts[i] = excused[i]
        for i, *either in zip(doubtful, *_in_both_precisions(needed, feeds), strict=False):
            is_explained = all(_is_one_of(x, either, precision) for x in (got[i], expected[i]))
            if is_explained and not verdicts[i].passes:
                verdicts[i] = replace(excused[i], details=FLOAT16_PRECISION)
    return verdicts


def _in_both_precisions(module: IRModule, feeds: Mapping[str, Array]) -> list[list[Array]]:
    """Evaluate with float16 rounded after each op, and kept in float32. A backend may do either,
    and where an intermediate overflows the two are far apart. With no float16, it gives nothing."""
    if not has_float16(module):
        return []
    try:
        return [run_reference(m, feeds, EVALUATOR)[0] for m in (module, widen_float16(module))]
    except ByocError:
        return []


def _is_one_of(array: Array, others: Sequence[Array], precision: str) -> bool:
    """Whether it is close to one of them, with NaN in the same places."""
    alike = (x for x in others if np.array_equal(np.isnan(x), np.isnan(array)))
    return any(compare_all([array], [x], precision)[0].passes for x in alike)


def _is_rounding(got: Array, expected: Array, up: Array, down: Array) -> bool:
    """Whether an error is within the margins of the spread between the two nudged results."""
    if len({got.shape, expected.shape, up.shape, down.shape}) > 1:
        return up.shape != down.shape  # a size that depends on data
    errors, spread = relative_errors(got, expected, expected), relative_errors(up, down, expected)
    spread = np.where(np.isfinite(spread), spread, 0)
    return bool(
        errors.max() <= _WORST_MARGIN * spread.max()
        and np.linalg.norm(errors.ravel()) <= _TYPICAL_MARGIN * np.linalg.norm(spread.ravel())
    )


def _nudged_both_ways(
    module: IRModule, feeds: Mapping[str, Array], precision: str
) -> list[list[Array]]:
    """Evaluate with floats nudged each way. If that fails it gives nothing, and excuses nothing."""
    main = map_functions(module, expand_composites).main
    runs = [_NudgedEvaluator(sizes_of(module, feeds), precision, way) for way in (1, -1)]
    try:
        return [
            run.function(main, [run.nudged(feeds[p.name]) for p in main.params]) for run in runs
        ]
    except ByocError:
        return []


class _NudgedEvaluator(Reference):
    def __init__(self, sizes: dict[Symbol, int], precision: str, way: int) -> None:
        super().__init__({}, sizes)
        self._precision, self._way = precision, way
        self._random = np.random.default_rng(0)

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        # A quantised op has floats inside, unless it is in fixed point.
        if (scale := node.attrs.get("y_scale")) and "rounding" not in node.attrs:
            nudged = scale * (1 + self._step(DType.FLOAT32))
            node = replace(node, attrs={**node.attrs, "y_scale": nudged})
        results = super().node(node, arrays)
        return results if node.op in EXECUTOR_OPS else list(map(self.nudged, results))

    def nudged(self, array: Array) -> Array:
        """Move each float a little. Whole numbers stay: they are masks, counts or levels."""
        if array.dtype.kind != "f":
            return array
        step = array.dtype.type(self._step(TensorType.of(array).dtype))
        steps = np.where(self._random.integers(2, size=array.shape, dtype=bool), step, -step)
        with np.errstate(all="ignore"):
            return np.where(array == np.rint(array), array, array + array * steps)

    def _step(self, dtype: DType) -> float:
        return self._way * _NUDGE * tolerance_of(dtype, self._precision)
