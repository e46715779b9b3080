"""Drawing a graph around a match of a pattern: alone, or in layouts that have broken backends."""

import inspect
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import TypeAlias, TypeVar

from onnx import helper

from byoc.frontend.custom_ops import definition_of
from byoc.frontend.protos import opset_imports, value_info
from byoc.testing.op_draft import Constraints, OpDraft, is_drawable, signature_of
from byoc.testing.operands import fill_in
from byoc.testing.recipe import DTYPE, EITHER, REPEATED, NoCaseError, Recipe, ValueRange
from core_ir.builder import Builder
from core_ir.channels_last import CHANNELS_LAST, IMAGE_OPERANDS
from core_ir.graph import MAIN, Attrs, Constant, Foreign, Function, Node, Origin, Value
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
class DrawnGraph:
    function: Function
    spans: dict[str, ValueRange]
    """What each input may hold."""
    on_host: list[str]
    """The nodes that must be pinned to the host."""


def draw_graph(pattern: Pattern, recipe: Recipe, span: ValueRange, weights: str = "") -> DrawnGraph:
    """Draw a graph around a match. `weights` changes its constants' values, and only that."""
    return _LayoutDrawer(recipe, span, weights).draw_graph(pattern)


class _LayoutDrawer:
    def __init__(self, recipe: Recipe, span: ValueRange, weights: str) -> None:
        self._recipe = recipe
        self._span = span
        self._weights = weights
        self._builder = Builder()
        self._leaves: dict[str, Value] = {}
        self._spans: dict[str, ValueRange] = {}
        self._on_host: list[str] = []

    def draw_graph(self, pattern: Pattern) -> DrawnGraph:
        layout = self._recipe.given(LAYOUT, list(Layout))
        nodes = self._builder.nodes
        draw_match(pattern, self._recipe, self._builder, self._make_leaf)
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
        return DrawnGraph(self._builder.function(MAIN, params, results), self._spans, self._on_host)

    def _make_leaf(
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
        """Make a leaf of the second match: behind the host's `gate`, or a shared constant."""
        if is_constant and shares_constants:
            return self._leaves[name]
        leaf = self._make_leaf(f"other_{name}", type_, is_constant, span)
        if is_constant or gate is None:
            return leaf
        self._on_host.append(f"pick_{name}")
        return self._add_node(f"pick_{name}", "Where", gate, leaf, self._leaves[name])

    def _always_true(self, result: Value) -> Value:
        """Make a condition that has to wait for `result`, and that its rounding cannot change."""
        total = result
        if result.dtype != DType.FLOAT32:
            total = self._add_node("widen", "Cast", total, to=DType.FLOAT32)
        if result.rank:
            axes = tuple(range(result.rank))
            total = self._add_node("total", "ReduceSum", total, axes=axes, keepdims=False)
        return self._add_node("gate", "Equal", total, total)

    def _add_node(self, name: str, op: str, *inputs: Value, **attrs: object) -> Value:
        self._builder.origins = (Origin(name, op),)
        return self._builder.node(op, inputs, attrs, [name]).output


def pattern_of(op_name: str) -> Pattern:
    """Make a pattern for any use of a defined op."""
    operands = []
    for name, parameter in signature_of(op_name).parameters.items():
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            operands += [value("second"), optional(value("third"))]
        elif parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            operands.append(optional(value(name)) if parameter.default is None else value(name))
    return op(op_name, *operands)


def draw_match(pattern: Pattern, recipe: Recipe, builder: Builder, leaf: MakeLeaf) -> None:
    """Add the nodes of one match to `builder`, the root last."""
    before = len(builder.nodes)
    _MatchDrawer(pattern, recipe, builder, leaf).draw(pattern, Constraints())
    if len(builder.nodes) == before:
        raise NoCaseError


class _MatchDrawer:
    def __init__(self, root: Pattern, recipe: Recipe, builder: Builder, leaf: MakeLeaf) -> None:
        self._recipe = recipe
        self._builder = builder
        self._make_leaf = leaf
        self._drawn: dict[str | int, Value | None] = {}
        self._numbers: dict[int, int] = {}
        self._inputs: dict[tuple[TensorType, ValueRange | None], Value] = {}
        self._number(root)

    def _number(self, pattern: Pattern) -> None:
        """Number a pattern's parts, so that their choices have one name in every alternative."""
        if id(pattern) not in self._numbers:
            self._numbers[id(pattern)] = len(self._numbers)
            for part in _subpatterns(pattern):
                self._number(part)

    def draw(self, pattern: Pattern, wanted: Constraints) -> Value | None:
        key = getattr(pattern, "name", None) or id(pattern)
        if key not in self._drawn:
            self._drawn[key] = self._draw_anew(pattern, wanted)
        return self._drawn[key]

    def _draw_anew(self, pattern: Pattern, wanted: Constraints) -> Value | None:
        number = self._numbers[id(pattern)]
        match pattern:
            case Either(alternatives):
                smallest_first = sorted(alternatives, key=_pattern_size)
                chosen = self._recipe.pick(f"{EITHER}{number}", smallest_first, always_varies=True)
                return self.draw(chosen, wanted)
            case OpPattern():
                return self._draw_node(pattern, f"{pattern.op} {number}", wanted)
            case ValuePattern():
                return self._draw_leaf(pattern, wanted)
        return None

    def _draw_node(self, pattern: OpPattern, label: str, wanted: Constraints) -> Value:
        if not is_drawable(pattern.op):
            raise NoCaseError
        draft = OpDraft(pattern, label, wanted, self._recipe, self.draw)
        if pattern.op in IMAGE_OPERANDS:  # a file has no other form, and placement converts it
            draft.attrs[CHANNELS_LAST] = False
        fill_in(draft)
        inputs = draft.inputs
        can_swap = pattern.op in COMMUTATIVE and len(inputs) == 2
        if can_swap and draft.pick("is swapped", (False, True)):
            inputs = inputs[::-1]
        op_type = pattern.op.rpartition("::")[2]
        name = f"{op_type.lower()}{len(self._builder.nodes)}"
        self._builder.origins = (Origin(name, op_type),)
        if op_type != pattern.op:
            self._builder.nodes.append(_custom_node(pattern.op, inputs, draft.attrs, name))
            return self._builder.nodes[-1].outputs[0]
        return self._builder.node(pattern.op, inputs, draft.attrs, [name]).outputs[0]

    def _draw_leaf(self, pattern: ValuePattern, wanted: Constraints) -> Value:
        recipe, name = self._recipe, pattern.name
        dtypes = _allowed_of(wanted.dtypes, pattern.type.dtypes)
        dtype = wanted.dtype if wanted.dtype in dtypes else recipe.pick(DTYPE + name, dtypes)
        shape = _with_rank(wanted, pattern.type.ranks, recipe)
        assert dtype is not None
        type_ = TensorType(dtype, shape)
        # With no input at all, the whole match would be folded away.
        is_free = pattern.is_constant is None and bool(self._inputs)
        if pattern.is_constant or (is_free and recipe.pick(f"{name} is constant", (False, True))):
            return self._make_leaf(name, type_, True, wanted.span)
        key = (type_, wanted.span)
        if key not in self._inputs or not recipe.pick(REPEATED + name, (False, True)):
            self._inputs[key] = self._make_leaf(name, type_, False, wanted.span)
        return self._inputs[key]


def _custom_node(op: str, inputs: Sequence[Value | None], attrs: Attrs, name: str) -> Node:
    """Make the opaque node for one use of a backend's own op."""
    definition, (domain, _, op_type) = definition_of(op), op.rpartition("::")
    assert definition is not None
    attrs = {key: attribute for key, attribute in attrs.items() if attribute is not None}
    types = definition.types(inputs, attrs)
    outputs = [Value(f"{name}_{i}" if i else name, type_) for i, type_ in enumerate(types)]
    formals = [f"input{i}" if operand else "" for i, operand in enumerate(inputs)]
    proto = helper.make_node(
        op_type, formals, [v.name for v in outputs], name, domain=domain, **attrs
    )
    taken = [value_info(formal, v.type) for formal, v in zip(formals, inputs, strict=True) if v]
    graph = helper.make_graph([proto], name, taken, [value_info(v.name, v.type) for v in outputs])
    model = helper.make_model(graph, opset_imports=opset_imports({domain: 1}))
    foreign = Foreign(model.SerializeToString(), f"{definition.backend!r} defines it")
    return Node(op, tuple(inputs), tuple(outputs), attrs, (Origin(name, op_type),), foreign=foreign)


def _with_rank(wanted: Constraints, ranks: Sequence[int], recipe: Recipe) -> tuple[int, ...]:
    """Cut or pad the wanted shape, in front, to one of `ranks`, or else draw any shape."""
    if wanted.shape is None:
        return recipe.shape(_allowed_of(wanted.ranks, ranks) or ranks)
    have = len(wanted.shape)
    rank = min(ranks, key=lambda rank: abs(rank - have), default=have)
    return ((1,) * rank + wanted.shape)[have:] if rank != have else wanted.shape


def _allowed_of(options: Sequence[T], allowed: Sequence[T]) -> list[T]:
    return [option for option in options if not allowed or option in allowed]


def _subpatterns(pattern: Pattern) -> Sequence[Pattern]:
    if isinstance(pattern, Either):
        return pattern.alternatives
    return pattern.operands if isinstance(pattern, OpPattern) else ()


def _pattern_size(pattern: Pattern) -> int:
    if isinstance(pattern, Either):
        return max(map(_pattern_size, pattern.alternatives), default=0)
    return 0 if isinstance(pattern, Omitted) else 1 + sum(map(_pattern_size, _subpatterns(pattern)))
