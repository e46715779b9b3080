"""Drawing a graph that a pattern matches."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from byoc.testing.operands import fill_in
from byoc.testing.recipe import DTYPE, EITHER, REPEATED, NoCaseError, Recipe
from byoc.testing.use import OpDraft, Wanted
from byoc.testing.values import ValueRange
from core_ir.builder import Builder
from core_ir.graph import Origin, Value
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
from core_ir.types import TensorType

T = TypeVar("T")

MakeLeaf: TypeAlias = Callable[[str, TensorType, bool, ValueRange | None], Value]
"""Makes an input or, given True, a constant, from its name, its type and the values it may hold."""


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
