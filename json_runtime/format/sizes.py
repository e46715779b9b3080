"""Giving values to symbolic sizes: from a run's inputs, and then to all that depends on them."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from core_ir.dim import MAX_SIZE, Symbol, as_symbol, evaluate, symbols
from core_ir.errors import ByocError, InputError, ModelError, RunError
from core_ir.types import TensorType
from json_runtime.format.program import Check, Input, Relation
from json_runtime.format.records import Tensor, described, from_size

Sizes: TypeAlias = dict[Symbol, int]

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
    extents = [
        (f"axis {axis} of the input {spec.name!r}", size, extent)
        for spec, shape in zip(inputs, shapes, strict=True)
        for axis, (size, extent) in enumerate(zip(spec.shape, shape, strict=True))
        if isinstance(size, str)
    ]
    sizes: Sizes = {}
    sources: dict[int | str, str] = {}
    for where, size, extent in extents:
        if extent > MAX_SIZE:
            raise InputError(f"{where} is {extent} long, and the limit is {MAX_SIZE}")
        if (symbol := as_symbol(from_size(size))) and symbol not in sizes:
            sizes[symbol], sources[size] = extent, f" on {where}"
    resolver = SizeResolver(sizes, InputError)
    for where, size, extent in extents:
        if (expected := resolver.value(size)) != extent:
            raise InputError(
                f"{where} is {extent} long, but must be {size},"
                f" which is {expected}{sources.get(size, '')}"
            )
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
            raise self._refusal(
                f"a tensor {tensor.type} cannot exist, as {self._of(*tensor.shape)}"
            )
        return shape

    def check(self, check: Check) -> None:
        left, right = self.value(check.left), self.value(check.right)
        if _HOLDS[check.relation](left, right):
            return
        needed, hint = f"{check.left} {check.relation} {check.right}", ""
        if check.relation == "stretches to":
            needed = f"{check.left} to be 1 or {check.right}"
        elif check.relation == "bytes within":
            needed, hint = f"a tensor of at most {right} bytes", f", which makes {left}"
        elif check.relation == "==" and any(
            isinstance(size, str) and self.value(size) == 1 for size in (check.left, check.right)
        ):
            hint = " (a size broadcasts only if it is fixed at 1 in the build)"
        node, found = described(check.origins, "the model"), self._of(check.left, check.right)
        raise self._refusal(f"{node} needs {needed}, but {found}{hint}")

    def _of(self, *sizes: int | str) -> str:
        """Say what values the symbols in these sizes have, for a message."""
        return " and ".join(f"{s.text} is {self._sizes[s]}" for s in symbols_in(sizes))
