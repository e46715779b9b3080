"""Drawing a graph around a match of a pattern: alone, or in layouts that have broken backends."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TypeAlias, TypeVar

from byoc.testing.op_draft import OpDraft, Wanted
from byoc.testing.operands import fill_in
from byoc.testing.recipe import DTYPE, EITHER, REPEATED, NoCaseError, Recipe, ValueRange
from core_ir.builder import Builder
from core_ir.graph import MAIN, Constant, Function, Origin, Value
from core_ir.op import all_ops, find_op
from core_ir.pattern import (
    COMMUTATIVE,
    Either,
    Omitted,
    OpPattern,
    Pattern,
    ValuePattern,
    op,
    optional,
    value,
)
from core_ir.types import DType, TensorType

LAYOUT = "layout"
"""The name of the choice."""
T = TypeVar("T")
MakeLeaf: TypeAlias = Callable[[str, TensorType, bool, ValueRange | None], Value]
"""Makes an input or, given True, a constant, from its name, its type and the values it may hold."""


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


def pattern_of(op_name: str) -> Pattern:
    """Any use of a defined op."""
    operands = []
    for name, parameter in find_op(op_name).signature.parameters.items():
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            operands += [value("second"), optional(value("third"))]
        elif parameter.kind is not inspect.Parameter.KEYWORD_ONLY:
            operands.append(optional(value(name)) if parameter.default is None else value(name))
    return op(op_name, *operands)


def draw_match(pattern: Pattern, recipe: Recipe, builder: Builder, leaf: MakeLeaf) -> None:
    """Add the nodes of one match to `builder`, the root last."""
    before = len(builder.nodes)
    _Drawing(pattern, recipe, builder, leaf).draw(pattern, Wanted())
    if len(builder.nodes) == before:
        raise NoCaseError


class _Drawing:
    def __init__(self, root: Pattern, recipe: Recipe, builder: Builder, leaf: MakeLeaf) -> None:
        self._recipe = recipe
        self._builder = builder
        self._leaf = leaf
        self._drawn: dict[str | int, Value | None] = {}
        self._numbers: dict[int, int] = {}
        self._inputs: dict[tuple[TensorType, ValueRange | None], Value] = {}
        self._number(root)

    def _number(self, pattern: Pattern) -> None:
        """A part's choices are named by its number, which is the same in every alternative."""
        if id(pattern) not in self._numbers:
            self._numbers[id(pattern)] = len(self._numbers)
            for part in _parts(pattern):
                self._number(part)

    def draw(self, pattern: Pattern, wanted: Wanted) -> Value | None:
        key = getattr(pattern, "name", None) or id(pattern)
        if key not in self._drawn:
            self._drawn[key] = self._draw_anew(pattern, wanted)
        return self._drawn[key]

    def _draw_anew(self, pattern: Pattern, wanted: Wanted) -> Value | None:
        number = self._numbers[id(pattern)]
        match pattern:
            case Either(alternatives):
                smallest_first = sorted(alternatives, key=_size)
                chosen = self._recipe.pick(f"{EITHER}{number}", smallest_first, always_varies=True)
                return self.draw(chosen, wanted)
            case OpPattern():
                return self._node(pattern, f"{pattern.op} {number}", wanted)
            case ValuePattern():
                return self._capture(pattern, wanted)
        return None

    def _node(self, pattern: OpPattern, label: str, wanted: Wanted) -> Value:
        if pattern.op not in all_ops():
            raise NoCaseError
        use = OpDraft(pattern, label, wanted, self._recipe, self.draw)
        fill_in(use)
        inputs = use.inputs
        can_swap = pattern.op in COMMUTATIVE and len(inputs) == 2
        if can_swap and use.pick("is swapped", (False, True)):
            inputs = inputs[::-1]
        name = f"{pattern.op.lower()}{len(self._builder.nodes)}"
        self._builder.origins = (Origin(name, pattern.op),)
        return self._builder.node(pattern.op, inputs, use.attrs, [name]).outputs[0]

    def _capture(self, pattern: ValuePattern, wanted: Wanted) -> Value:
        recipe, name = self._recipe, pattern.name
        dtypes = _narrowed(wanted.dtypes, pattern.type.dtypes)
        dtype = wanted.dtype if wanted.dtype in dtypes else recipe.pick(DTYPE + name, dtypes)
        shape = _with_rank(wanted, pattern.type.ranks, recipe)
        assert dtype is not None
        type_ = TensorType(dtype, shape)
        # With no input at all, the whole match would be folded away.
        is_free = pattern.is_constant is None and bool(self._inputs)
        if pattern.is_constant or (is_free and recipe.pick(f"{name} is constant", (False, True))):
            return self._leaf(name, type_, True, wanted.span)
        key = (type_, wanted.span)
        if key not in self._inputs or not recipe.pick(REPEATED + name, (False, True)):
            self._inputs[key] = self._leaf(name, type_, False, wanted.span)
        return self._inputs[key]


def _with_rank(wanted: Wanted, ranks: Sequence[int], recipe: Recipe) -> tuple[int, ...]:
    """The wanted shape, cut or padded in front to one of `ranks`, or else any shape."""
    if wanted.shape is None:
        return recipe.shape(_narrowed(wanted.ranks, ranks) or ranks)
    have = len(wanted.shape)
    rank = min(ranks, key=lambda rank: abs(rank - have), default=have)
    return ((1,) * rank + wanted.shape)[have:] if rank != have else wanted.shape


def _narrowed(options: Sequence[T], allowed: Sequence[T]) -> list[T]:
    return [option for option in options if not allowed or option in allowed]


def _parts(pattern: Pattern) -> Sequence[Pattern]:
    if isinstance(pattern, Either):
        return pattern.alternatives
    return pattern.operands if isinstance(pattern, OpPattern) else ()


def _size(pattern: Pattern) -> int:
    if isinstance(pattern, Either):
        return max(map(_size, pattern.alternatives), default=0)
    return 0 if isinstance(pattern, Omitted) else 1 + sum(map(_size, _parts(pattern)))
