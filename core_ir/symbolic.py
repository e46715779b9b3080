"""The compute language on small integer tensors whose elements are `Dim`s.

This is how sizes are followed through Gather, Concat and arithmetic: by the ops' own definitions.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from core_ir.compute import Checked, Computed, Joined, Read, Reduce, Reshaped, Tensor, stages
from core_ir.dim import Dim, Symbol, maximum, minimum, proves_at_most, proves_within, substitute
from core_ir.errors import ModelError, RunError
from core_ir.expr import Apply, Expr, IndexValue, Literal, identity_of
from core_ir.reference import apply_to_arrays
from core_ir.traversal import post_order
from core_ir.types import Array, DType

MAX_ELEMENTS = 64
"""The largest tensor that is followed."""
MAX_TEXT = 2000
"""The longest expression that is followed. A few nodes can make one of any length."""


class _UndecidedError(Exception):
    """The result is no `Dim`, or depends on what the symbols turn out to be."""


def evaluate_symbolically(
    results: Sequence[Tensor], known: Mapping[Tensor, Sequence[Dim]]
) -> list[tuple[Dim, ...]] | None:
    """The elements of `results` in row-major order, or None if they cannot be told."""
    arrays: dict[Tensor, Array] = {}
    try:
        for tensor in stages(results):
            shape = _small(tensor.shape)
            if tensor.dtype.is_float:
                return None
            elements = known[tensor] if tensor in known else _stage(tensor, arrays)
            arrays[tensor] = np.array(elements, object).reshape(shape)
            if tensor not in known and any(len(str(x)) > MAX_TEXT for x in arrays[tensor].flat):
                return None
    except (_UndecidedError, ModelError):  # the latter, for a size that cannot be multiplied out
        return None
    return [tuple(arrays[tensor].flat) for tensor in results]


def _small(extents: Iterable[Dim | None]) -> list[int]:
    """The extents as numbers. It gives up if one is symbolic, or if they are too large."""
    sizes = [_number(extent) for extent in extents]
    if math.prod(max(size, 1) for size in sizes) > MAX_ELEMENTS:
        raise _UndecidedError
    return sizes


def _number(dim: Dim | None) -> int:
    if not isinstance(dim, int):
        raise _UndecidedError
    return dim


def _points(axes: Sequence[Symbol]) -> list[dict[Symbol, int]]:
    spans = map(range, _small(axis.extent for axis in axes))
    return [dict(zip(axes, index, strict=True)) for index in itertools.product(*spans)]


def _stage(tensor: Tensor, arrays: Mapping[Tensor, Array]) -> Sequence[Dim] | Array:
    match tensor:
        case Reshaped(source=source):
            return arrays[source]
        case Joined(parts=parts, axis=axis):
            return np.concatenate([arrays[part] for part in parts], axis)
        case Computed(axes=axes, body=body):
            return [_Point(arrays, point).value(body) for point in _points(axes)]
    raise _UndecidedError


class _Point:
    """Evaluates expressions at one index."""

    def __init__(self, arrays: Mapping[Tensor, Array], index: Mapping[Symbol, int]) -> None:
        self.arrays = arrays
        self.index = index
        self.values: dict[Expr, Dim] = {}

    def value(self, root: Expr) -> Dim:
        for expr in post_order([root], lambda e: () if isinstance(e, Reduce) else e.operands):
            self.values[expr] = self._step(expr)
        return self.values[root]

    def _step(self, expr: Expr) -> Dim:
        """Evaluate one expression, whose operands have their values."""
        match expr:
            case Literal(value=int(value)):
                return value
            case IndexValue(dim=dim):
                return substitute(dim, self.index)
            case Apply(arguments=arguments) if not expr.dtype.is_float:
                return _apply(expr, [self.values[argument] for argument in arguments])
            case Checked(value=checked, condition=condition, message=message):
                if not self.values[condition]:
                    raise RunError(message)
                return self.values[checked]
            case Read():
                return self._read(expr)
            case Reduce(combiner=combiner, axes=axes, body=body) if expr.dtype != DType.BOOL:
                points = [_Point(self.arrays, {**self.index, **p}) for p in _points(axes)]
                parts = [point.value(body) for point in points]
                return reduce(_ON_DIMS[combiner], parts or [int(identity_of(combiner, expr.dtype))])
        raise _UndecidedError

    def _read(self, read: Read) -> Dim:
        array = self.arrays[read.tensor]
        index = tuple(
            _number(self.values[i] if isinstance(i, Expr) else substitute(i, self.index))
            for i in read.index
        )
        if read.outside is not None and not all(map(proves_within, index, array.shape)):
            return int(read.outside)
        element: Dim = array[index]
        return element


def _apply(expr: Apply, arguments: Sequence[Dim]) -> Dim:
    """Apply a primitive function to `Dim`s. It gives up if the result is not one."""
    if all(isinstance(argument, int) for argument in arguments):
        typed = zip(arguments, expr.arguments, strict=True)
        arrays = [np.array(number).astype(argument.dtype.numpy) for number, argument in typed]
        return int(apply_to_arrays(expr, arrays))
    # Sizes do not wrap in these types.
    holds_sizes = expr.arguments[-1].dtype in _SIZE_TYPES
    if not holds_sizes or expr.function not in _ON_DIMS:
        raise _UndecidedError
    if expr.function == "cast" and expr.dtype not in _SIZE_TYPES:
        raise _UndecidedError
    return _ON_DIMS[expr.function](*arguments)


def _is_less(a: Dim, b: Dim) -> bool:
    if proves_at_most(a + 1, b):
        return True
    if proves_at_most(b, a):
        return False
    raise _UndecidedError


def _differs(a: Dim, b: Dim) -> bool:
    if a != b and not proves_at_most(a + 1, b) and not proves_at_most(b + 1, a):
        raise _UndecidedError
    return a != b


def _truncated(a: Dim, b: Dim) -> Dim:
    """`a / b`, rounded towards zero."""
    if b == 0 or not proves_at_most(0, b):
        raise _UndecidedError
    return maximum(a, 0) // b - maximum(-a, 0) // b


_SIZE_TYPES = (DType.INT32, DType.INT64)
_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b),
    "abs": lambda a: maximum(a, -a),
    "min": minimum,
    "max": maximum,
    "lt": _is_less,
    "le": lambda a, b: not _is_less(b, a),
    "ne": _differs,
    "eq": lambda a, b: not _differs(a, b),
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}
