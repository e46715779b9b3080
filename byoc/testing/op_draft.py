"""One use of an op while its operands and attributes are drawn, and the table of drawers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar, cast

import onnx.defs

from byoc.frontend.custom_ops import definition_of
from byoc.testing.recipe import SHAPE, NoCaseError, Recipe, ValueRange
from core_ir.graph import Value
from core_ir.op import all_ops, find_op
from core_ir.ops.quantisation import BYTES
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.pattern import OpPattern, Pattern
from core_ir.types import DType

T = TypeVar("T")

Sizes = tuple[int, ...]

DTYPES = tuple(dict.fromkeys([DType.FLOAT32, DType.INT64, DType.INT32, *reversed(DType)]))
"""Every element type, the usual ones first."""

_ONNX_NAMES = {DType.FLOAT32: "float", DType.FLOAT64: "double"}
_INTEGER_OPERANDS: dict[str, dict[int, tuple[DType, ...]]] = {
    "CacheUpdate": {2: (DType.INT64,)},
    "DequantizeFloat8": {0: (DType.UINT8,)},
    "DequantizeNBits": dict.fromkeys((0, 2), (DType.UINT8,)),
    "GroupQueryAttention": {4: (DType.INT64,)},
    "MatMulNBits": dict.fromkeys((1, 3), (DType.UINT8,)),
}
"""For ops that ONNX lacks, by position. Their other operands are floats."""
FILLERS: dict[str, Filler] = {}
WITH_AXES = (1, 2, 3, 4)
"""The ranks of an operand that needs at least one axis."""


@dataclass(frozen=True)
class Constraints:
    """What the reader of a value needs of it. A pattern's own constraints count for more."""

    shape: Sizes | None = None
    ranks: Sizes = (0, 1, 2, 3, 4, 5)
    """To choose from, if there is no shape."""
    dtype: DType | None = None
    dtypes: tuple[DType, ...] = DTYPES
    """To choose from, if `dtype` is not among them."""
    span: ValueRange | None = None


class OpDraft:
    """One use of an op, while its operands and attributes are being drawn."""

    def __init__(
        self,
        pattern: OpPattern,
        label: str,
        wanted: Constraints,
        recipe: Recipe,
        draw: Callable[[Pattern, Constraints], Value | None],
    ) -> None:
        self.op = pattern.op
        self.arity = len(pattern.operands)
        self.attrs = dict(pattern.attrs)
        self.size = recipe.size
        self.leader: Value | None = None
        """The operand that the others have to fit."""
        self._pattern = pattern
        self._label = label
        self._wanted = wanted
        self._recipe = recipe
        self._draw = draw
        self._operands: dict[int, Value | None] = {}

    @property
    def inputs(self) -> list[Value | None]:
        inputs = [self._operands.get(position) for position in range(self.arity)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    @property
    def dtype(self) -> DType:
        assert self.leader is not None
        return self.leader.dtype

    def lead(
        self, ranks: Sequence[int] = (), position: int = 0, span: ValueRange | None = None
    ) -> Sizes:
        """Draw the leading operand, once, and return its shape."""
        if self.leader is None:
            wanted = replace(self._wanted, ranks=tuple(ranks) or self._wanted.ranks)
            if wanted.shape is not None and len(wanted.shape) not in wanted.ranks:
                wanted = replace(wanted, shape=None)
            self.leader = self._operand(position, replace(wanted, span=span or wanted.span))
        if self.leader is None or (ranks and self.leader.rank not in ranks):
            raise NoCaseError
        return cast(Sizes, self.leader.shape)

    def lead_with(self, shape: Sizes) -> None:
        """Draw a leading operand that can have no other shape."""
        self._wanted = replace(self._wanted, shape=shape)
        self.lead([len(shape)])

    def follow_one_of(
        self, position: int, shapes: Sequence[Sizes], span: ValueRange | None = None
    ) -> None:
        """Draw another operand with any of these shapes."""
        if position < self.arity and position not in self._operands:
            name = f"{SHAPE}{self._label} {position}"
            self.follow(position, self._recipe.pick(name, shapes, always_varies=True), span)

    def follow(self, position: int, shape: Iterable[int], span: ValueRange | None = None) -> None:
        """Draw another operand, unless the pattern lacks it or it has been drawn."""
        self._operand(position, Constraints(tuple(shape), dtype=self.dtype, span=span))

    def require(self, condition: bool) -> None:
        """Drop a case that ONNX forbids, or whose result it leaves open."""
        if not condition:
            raise NoCaseError

    def pick(self, name: str, options: Sequence[T]) -> T:
        return self._recipe.pick(f"{self._label} {name}", options)

    def attr(self, name: str, options: Sequence[Any]) -> Any:
        """Set an attribute, unless the pattern fixes it or it has been set, and return it."""
        if name not in self.attrs:
            self.attrs[name] = self.pick(name, options)
        return self.attrs[name]

    def _operand(self, position: int, wanted: Constraints) -> Value | None:
        if position < self.arity and position not in self._operands:
            wanted = replace(wanted, dtypes=_onnx_dtypes(self.op, position))
            self._operands[position] = self._draw(self._pattern.operands[position], wanted)
        return self._operands.get(position)


def is_drawable(op: str) -> bool:
    """Whether an op has results to expect: by byoc's definition, or by a backend's."""
    return op in all_ops() or bool((custom := definition_of(op)) and custom.has_reference)


def signature_of(op: str) -> inspect.Signature:
    """The operands and attributes of a defined op or a custom one."""
    custom = None if op in all_ops() else definition_of(op)
    return custom.signature if custom else find_op(op).signature


@cache
def _onnx_dtypes(op: str, position: int) -> tuple[DType, ...]:
    """List the element types that a valid ONNX file can have at this operand."""
    if op in ("QConv", "QMatMul") and position in (2, 3):
        return (DType.FLOAT32,) if position == 2 else (DType.INT32,)
    if op in QUANTISED_OPS:
        return BYTES
    if op not in all_ops():
        return DTYPES
    if op in _INTEGER_OPERANDS:
        return _INTEGER_OPERANDS[op].get(position, (DType.FLOAT32, DType.FLOAT16))
    if not onnx.defs.has(op):
        raise NoCaseError
    parameters = find_op(op).signature.parameters
    attributes = [name for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY]
    inputs = [i for i in onnx.defs.get_schema(op).inputs if i.name not in attributes]
    allowed = inputs[min(position, len(inputs) - 1)].types
    return tuple(d for d in DTYPES if f"tensor({_ONNX_NAMES.get(d, d)})" in allowed)


Filler = Callable[[OpDraft], None]


def fills(*ops: str) -> Callable[[Filler], Filler]:
    """Register a function that draws the operands and attributes of these ops."""

    def register(filler: Filler) -> Filler:
        FILLERS.update(dict.fromkeys(ops, filler))
        return filler

    return register
