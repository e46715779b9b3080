"""Setting a match in a model: alone, or in surroundings that have broken other backends."""

import zlib
from dataclasses import dataclass
from enum import StrEnum
from functools import partial

from byoc.testing.graphs import draw_match
from byoc.testing.recipe import NoCaseError, Recipe
from byoc.testing.values import ValueRange
from core_ir.builder import Builder
from core_ir.graph import MAIN, Constant, Function, Origin, Value
from core_ir.pattern import Pattern
from core_ir.types import DType, TensorType

LAYOUT = "layout"
"""The name of the choice."""


class Layout(StrEnum):
    ALONE = "alone"
    ESCAPING = "an inner value is an output too"
    SIDE_BY_SIDE = "two matches that do not depend on each other"
    TWO_REGIONS = "two matches with the host between them"
    SHARED_CONSTANTS = "the same, with one set of constants, which the model also returns"


@dataclass(frozen=True)
class Sketch:
    function: Function
    spans: dict[str, ValueRange]
    """What each input may hold."""
    on_host: list[str]
    """The nodes that must be pinned to the host."""


def sketch(pattern: Pattern, recipe: Recipe, span: ValueRange, weights: str = "") -> Sketch:
    """Two sketches that differ in `weights` have other values in their constants, and only that."""
    return _Sketcher(recipe, span, weights).sketch(pattern)


class _Sketcher:
    def __init__(self, recipe: Recipe, span: ValueRange, weights: str) -> None:
        self._recipe = recipe
        self._span = span
        self._weights = weights
        self._builder = Builder()
        self._leaves: dict[str, Value] = {}
        self._spans: dict[str, ValueRange] = {}
        self._on_host: list[str] = []

    def sketch(self, pattern: Pattern) -> Sketch:
        layout = self._recipe.given(LAYOUT, list(Layout))
        nodes = self._builder.nodes
        draw_match(pattern, self._recipe, self._builder, self._leaf)
        results = list(nodes[-1].outputs)
        if layout is Layout.ESCAPING:
            results += self._recipe.pick("escaping", [node.outputs for node in nodes[:-1]])
        elif layout is not Layout.ALONE:
            gate = None if layout is Layout.SIDE_BY_SIDE else self._always_true(results[0])
            second = partial(self._second_leaf, gate, layout is Layout.SHARED_CONSTANTS)
            draw_match(pattern, self._recipe, self._builder, second)
            results += nodes[-1].outputs
        constants = [leaf for leaf in self._leaves.values() if isinstance(leaf, Constant)]
        params = [leaf for leaf in self._leaves.values() if leaf not in constants]
        if layout is Layout.SHARED_CONSTANTS:
            results += constants
        if not params or (layout is Layout.SHARED_CONSTANTS and not constants):
            raise NoCaseError
        return Sketch(self._builder.function(MAIN, params, results), self._spans, self._on_host)

    def _leaf(
        self, name: str, type_: TensorType, is_constant: bool, span: ValueRange | None
    ) -> Value:
        span = span or self._span
        self._recipe.require_small(type_)
        if is_constant:
            # A name stands for one array in all cases. So a backend that keeps weights by name
            # fails the tests about that, and does not make the others depend on their order.
            label = f"{name}_{zlib.crc32(f'{type_} {span}'.encode()) % 0x10000:04x}"
            self._leaves[name] = Constant.of(label, span.draw(type_, label + self._weights))
        else:
            self._leaves[name], self._spans[name] = Value(name, type_), span
        return self._leaves[name]

    def _second_leaf(
        self,
        gate: Value | None,
        shares_constants: bool,
        name: str,
        type_: TensorType,
        is_constant: bool,
        span: ValueRange | None,
    ) -> Value:
        if is_constant and shares_constants:
            return self._leaves[name]
        leaf = self._leaf(f"other_{name}", type_, is_constant, span)
        if is_constant or gate is None:
            return leaf
        self._on_host.append(f"pick_{name}")
        return self._add(f"pick_{name}", "Where", gate, leaf, self._leaves[name])

    def _always_true(self, result: Value) -> Value:
        """A condition that has to wait for `result`, and that its rounding cannot change."""
        total = result
        if result.dtype != DType.FLOAT32:
            total = self._add("widen", "Cast", total, to=DType.FLOAT32)
        if result.rank:
            axes = tuple(range(result.rank))
            total = self._add("total", "ReduceSum", total, axes=axes, keepdims=False)
        return self._add("gate", "Equal", total, total)

    def _add(self, name: str, op: str, *inputs: Value, **attrs: object) -> Value:
        self._builder.origins = (Origin(name, op),)
        return self._builder.node(op, inputs, attrs, [name]).output
