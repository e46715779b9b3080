"""A test case: a valid ONNX model, inputs for it, and the evaluator's results."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from byoc.backend import EachOp, Rewrite, Rule
from byoc.frontend import import_onnx
from byoc.frontend.custom_ops import CustomEvaluator
from byoc.frontend.export import to_onnx
from byoc.running.workload import sizes_of
from byoc.testing.graphs import draw_graph
from byoc.testing.recipe import VALUE_RANGES, Choices, NoCaseError, Recipe, ValueRange
from core_ir.errors import ModelError, RunError, UnsupportedError
from core_ir.graph import Function, IRModule
from core_ir.pattern import Pattern
from core_ir.types import Array, TensorType

INVALID = (NoCaseError, ModelError, RunError, UnsupportedError)
"""What drawing or evaluating raises where the choices do not fit together."""
OPEN = "open axes"
"""The name of the choice: a bit for each axis of the first input."""
MASKS = range(1 << 6)
SIZED_OPS = {
    "ConstantOfShape": "(float[?, ?] y) { s = Shape(x) y = ConstantOfShape<value=float[1]{2}>(s) }",
    "DFT": "(float[?, ?, 2] y) <int64[1] last={2}> { s = Unsqueeze(x, last) y = DFT(s) }",
    "Dims": "(int64[2] y) { y = Shape(x) }",
    "MelWeightMatrix": """(float[?, 4] y) <int64 bins={4}, int64 rate={8000}, float top={3000}> {
        n = Size(x) each = Abs(x) low = ReduceMax<keepdims=0>(each)
        y = MelWeightMatrix(bins, n, rate, low, top)
    }""",
    "NonZero": "(int64[2, ?] y) { positive = Relu(x) y = NonZero(positive) }",
    "Random": "(float[?, ?] y) { y = RandomUniformLike(x) }",
    "Range": "(int64[?] y) <int64 one={1}, int64 two={2}> { n = Size(x) y = Range(one, n, two) }",
    "SelectBoxes": """(int64[?, 3] y) <
        int64[2] from={0, 1}, int64[2] to={9999999999, 5}, int64[1] first={0}, int64[2] both={0, 1},
        int64[1] second={1}, int64[1] most={2}, float[1] overlap={0.25}
    > {
        corners = Slice(x, from, to) boxes = Unsqueeze(corners, first)
        means = ReduceMean<keepdims=0>(x, second) scores = Unsqueeze(means, both)
        y = NonMaxSuppression(boxes, scores, most, overlap)
    }""",
    "SortRows": "(float[?] y) { whole = Round(x) y = Unique(whole) }",
    "STFT": """(float[?, ?, ?, 2] y) <int64[1] last={2}, int64 step={1}, int64 length={4}> {
        s = Unsqueeze(x, last) y = STFT(s, step, , length)
    }""",
}
_SIZES = {"rows": 3, "columns": 5}


@dataclass(frozen=True, eq=False)
class Subject:
    """What cases are made for: a rule or a rewrite, or one op for a `Rule.each_op`."""

    name: str
    rule: Rule | Rewrite | EachOp
    pattern: Pattern
    sizes: Sequence[int]

    @property
    def is_op(self) -> bool:
        return isinstance(self.rule, EachOp)

    def __str__(self) -> str:
        kind = "rewrite" if isinstance(self.rule, Rewrite) else "rule"
        return self.name if self.is_op else f"the {kind} {self.name!r}"


@dataclass(frozen=True)
class Run:
    feeds: dict[str, Array]
    expected: list[Array]


@dataclass(frozen=True)
class Case:
    subject: Subject
    choices: Choices
    weights: str
    """Tells a case from its twin."""
    model: onnx.ModelProto
    module: IRModule
    """The model, imported."""
    on_host: list[str]
    runs: list[Run]
    """Two. Symbolic sizes are larger in the second."""

    def with_other_weights(self) -> Case | None:
        """Make a twin with the same graph and names, whose constants hold other values."""
        twin = make_case(self.subject, self.choices, weights="other")
        is_twin = twin and twin.module.constants.keys() == self.module.constants.keys()
        return twin if is_twin and self.module.constants else None

    def with_open_sizes(self, skip: int) -> Case | None:
        """Make the same case with symbolic sizes, by the first valid axes after `skip`."""
        masks = deque(_axis_masks(self.module.main))
        masks.rotate(-skip)
        opened = (make_case(self.subject, {**self.choices, OPEN: mask}) for mask in masks)
        return next(filter(None, opened), None)


def make_case(subject: Subject, choices: Choices, weights: str = "") -> Case | None:
    """Make the case for these choices, or None if they give none with finite results."""
    for span in VALUE_RANGES:
        recipe = Recipe(subject.sizes, choices)
        try:
            drawn = draw_graph(subject.pattern, recipe, span, weights)
            for value in drawn.function.producers:
                recipe.require_small(value.type)
            model = _as_onnx(drawn.function)
            mask = recipe.given(OPEN, MASKS) if OPEN in choices else 0
            sizes = _leave_open(model, mask) if mask else {}
            module = import_onnx(model)
            runs = _draw_runs(model, module, drawn.spans, sizes)
        except INVALID:
            return None
        if all(np.isfinite(array).all() for run in runs for array in run.expected):
            return Case(subject, recipe.choices, weights, model, module, drawn.on_host, runs)
    return None


def sized_case(subject: Subject) -> Case:
    """Make the one case for an op of `SIZED_OPS`. It has no choices to shrink."""
    module = import_onnx(model := _sized_model(subject.name))
    spans = {param.name: VALUE_RANGES[0] for param in module.main.params}
    return Case(subject, {}, "", model, module, [], _draw_runs(model, module, spans, _SIZES))


def _as_onnx(function: Function) -> onnx.ModelProto:
    model, _ = to_onnx(function, embed_up_to=math.inf)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NoCaseError from error
    return model


def _draw_runs(
    model: onnx.ModelProto,
    module: IRModule,
    spans: Mapping[str, ValueRange],
    sizes: Mapping[str, int],
) -> list[Run]:
    larger = {name: 2 * size + 1 for name, size in sizes.items()}
    runs = []
    for number, shapes in enumerate(_input_shapes_at(model, each) for each in (sizes, larger)):
        types = {
            param.name: TensorType(param.dtype, shapes.get(param.name, ()))
            for param in module.main.params
        }
        feeds = {name: spans[name].draw(type_, f"{name} {number}") for name, type_ in types.items()}
        evaluator = CustomEvaluator({}, sizes_of(module, feeds))
        results = evaluator.function(module.main, list(feeds.values()))
        runs.append(Run(feeds, [np.array(result, order="C") for result in results]))
    return runs


def _axis_masks(function: Function) -> list[int]:
    """List the sets of axes to leave open: the first, the last, all, and then each other."""
    bits = [1 << axis for axis in range(function.params[0].rank)]
    return list(dict.fromkeys([bits[0], bits[-1], sum(bits), *bits])) if bits else []


def _leave_open(model: onnx.ModelProto, mask: int) -> dict[str, int]:
    """Make the masked axes symbolic, in all inputs that have them, and return their sizes."""
    shapes = [tensor.type.tensor_type.shape.dim for tensor in model.graph.input]
    first = [dim.dim_value for dim in shapes[0]]
    names = {axis: f"n{axis}" for axis in range(len(first)) if mask >> axis & 1}
    if not names:
        raise NoCaseError
    for shape in shapes:
        for aligned, dim in enumerate(shape, len(first) - len(shape)):
            equals = [axis for axis, size in enumerate(first) if size == dim.dim_value]
            axis = aligned if aligned in equals else next(reversed(equals), None)
            if axis in names:
                dim.dim_param = names[axis]
    del model.graph.value_info[:]
    for output in model.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.Clear()
    return {name: first[axis] for axis, name in names.items()}


def _input_shapes_at(
    model: onnx.ModelProto, sizes: Mapping[str, int]
) -> dict[str, tuple[int, ...]]:
    return {
        tensor.name: tuple(
            sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.type.tensor_type.shape.dim
        )
        for tensor in model.graph.input
    }


def _sized_model(op: str) -> onnx.ModelProto:
    head = '<ir_version: 10, opset_import: ["": 21]> main(float[rows, columns] x)'
    return onnx.parser.parse_model(f"{head} => {SIZED_OPS[op]}")
