"""A case: a valid ONNX model, inputs for it, and what the evaluator makes of them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from byoc.backend import EachOp, Rule
from byoc.frontend import import_onnx
from byoc.frontend.export import to_onnx
from byoc.testing.layouts import sketch
from byoc.testing.open_sizes import MASKS, OPEN, leave_open, masks_for, shapes_at
from byoc.testing.recipe import Choices, NoCaseError, Recipe
from byoc.testing.sized_ops import SIZES, model_of
from byoc.testing.values import SPANS, ValueRange
from core_ir.errors import ModelError, RunError, UnsupportedError
from core_ir.evaluate import evaluate
from core_ir.graph import Function, IRModule
from core_ir.pattern import Pattern
from core_ir.types import Array, TensorType

INVALID = (NoCaseError, ModelError, RunError, UnsupportedError)
"""What drawing or evaluating raises where the choices do not fit together."""


@dataclass(frozen=True, eq=False)
class Subject:
    """What cases are made for: a rule with a pattern, or one op for a `Rule.each_op`."""

    name: str
    rule: Rule | EachOp
    pattern: Pattern
    sizes: Sequence[int]

    def __str__(self) -> str:
        return f"the rule {self.name!r}" if isinstance(self.rule, Rule) else self.name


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
        """A model with the same graph and names, whose constants hold other values."""
        twin = make_case(self.subject, self.choices, weights="other")
        is_twin = twin and twin.module.constants.keys() == self.module.constants.keys()
        return twin if is_twin and self.module.constants else None

    def with_open_sizes(self, skip: int) -> Case | None:
        """The same with symbolic sizes, by the first choice of axes after `skip` that is valid."""
        masks = deque(masks_for(self.module.main))
        masks.rotate(-skip)
        opened = (make_case(self.subject, {**self.choices, OPEN: mask}) for mask in masks)
        return next(filter(None, opened), None)


def make_case(subject: Subject, choices: Choices, weights: str = "") -> Case | None:
    """The case for these choices, or None if they make none with finite results."""
    for span in SPANS:
        recipe = Recipe(subject.sizes, choices)
        try:
            drawn = sketch(subject.pattern, recipe, span, weights)
            for value in drawn.function.producers:
                recipe.require_small(value.type)
            model = _as_onnx(drawn.function)
            mask = recipe.given(OPEN, MASKS) if OPEN in choices else 0
            sizes = leave_open(model, mask) if mask else {}
            module = import_onnx(model)
            runs = _runs(model, module, drawn.spans, sizes)
        except INVALID:
            return None
        if all(np.isfinite(array).all() for run in runs for array in run.expected):
            return Case(subject, recipe.choices, weights, model, module, drawn.on_host, runs)
    return None


def sized_case(subject: Subject) -> Case:
    """The one case for an op of `SIZED_OPS`. It has no choices to shrink."""
    module = import_onnx(model := model_of(subject.name))
    spans = {param.name: SPANS[0] for param in module.main.params}
    return Case(subject, {}, "", model, module, [], _runs(model, module, spans, SIZES))


def _as_onnx(function: Function) -> onnx.ModelProto:
    model, _ = to_onnx(function, embed_up_to=math.inf)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NoCaseError from error
    return model


def _runs(
    model: onnx.ModelProto,
    module: IRModule,
    spans: Mapping[str, ValueRange],
    sizes: Mapping[str, int],
) -> list[Run]:
    larger = {name: 2 * size + 1 for name, size in sizes.items()}
    runs = []
    for number, shapes in enumerate(shapes_at(model, each) for each in (sizes, larger)):
        types = {
            param.name: TensorType(param.dtype, shapes.get(param.name, ()))
            for param in module.main.params
        }
        feeds = {name: spans[name].draw(type_, f"{name} {number}") for name, type_ in types.items()}
        runs.append(Run(feeds, evaluate(module, feeds)))
    return runs
