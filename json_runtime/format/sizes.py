"""Giving values to symbolic sizes: from a run's inputs, and then to all that depends on them."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from core_ir.dim import MAX_SIZE, Symbol, evaluate, symbols
from core_ir.errors import ByocError, InputError, ModelError, RunError
from core_ir.types import TensorType
from json_runtime.format.failures import input_extents, negative_extent, text_of, unmet
from json_runtime.format.program import Check, Input, Relation
from json_runtime.format.records import Tensor, from_size

Sizes: TypeAlias = dict[Symbol, int]

OVERFLOW = 2**62
"""The compiled Program's arithmetic saturates here, far beyond any size that can work."""

_HOLDS: Mapping[Relation, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "<=": operator.le,
    "stretches to": lambda extent, target: extent in (1, target),
    "bytes within": operator.le,
}


def symbols_in(sizes: Iterable[int | str]) -> tuple[Symbol, ...]:
    return symbols(*map(from_size, dict.fromkeys(sizes)))


def sizes_of_inputs(inputs: Sequence[Input], shapes: Sequence[tuple[int, ...]]) -> Sizes:
    """Read the symbolic sizes off input shapes of the right ranks, and refuse any that disagree."""
    extents = [(each, shapes[each.input][each.axis]) for each in input_extents(inputs)]
    for each, extent in extents:
        if extent > MAX_SIZE:
            raise InputError(text_of(each.too_long(extent)))
    sizes = {each.defines: extent for each, extent in extents if each.defines}
    resolver = SizeResolver(sizes, InputError)
    for each, extent in extents:
        if (expected := resolver.value(each.size)) != extent:
            raise InputError(text_of(each.mismatch(extent, expected)))
    return sizes


class SizeResolver:
    """Evaluates sizes for one set of values. Values that cannot work raise `refusal`."""

    def __init__(self, sizes: Mapping[Symbol, int], refusal: type[ByocError] = RunError) -> None:
        self._sizes, self._refusal = sizes, refusal
        self._values: dict[str, int] = {}

    def value(self, size: int | str) -> int:
        if isinstance(size, int):
            return size
        if size not in self._values:
            try:
                self._values[size] = evaluate(from_size(size), self._sizes)
            except ModelError as error:
                raise self._refusal(f"cannot compute the size {size}: {error}") from None
        return self._values[size]

    def type(self, tensor: Tensor) -> TensorType:
        type_ = TensorType(tensor.dtype, self._shape(tensor))
        try:
            type_.require_within_limits()
        except ModelError as error:
            raise self._refusal(str(error)) from None
        return type_

    def nbytes(self, tensor: Tensor) -> int:
        return math.prod(self._shape(tensor)) * tensor.dtype.itemsize

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        shape = tuple(map(self.value, tensor.shape))
        if shape and min(shape) < 0:
            raise self._refusal(text_of(negative_extent(tensor, self.value)))
        return shape

    def check(self, check: Check) -> None:
        left, right = self.value(check.left), self.value(check.right)
        if _HOLDS[check.relation](left, right):
            return
        is_one = any(isinstance(s, str) and self.value(s) == 1 for s in (check.left, check.right))
        hints = {"==": is_one, "bytes within": left < OVERFLOW}
        message = unmet(check, self.value, with_hint=hints.get(check.relation, False))
        raise self._refusal(text_of(message))
