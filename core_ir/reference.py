"""The meaning of the compute language and of each primitive function, in NumPy.

An expression is evaluated for a whole box of indices at once, as an array with one dimension for
each axis in scope, of extent 1 where the value does not depend on that axis.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from core_ir.compute import (
    Checked,
    Computed,
    Index,
    Joined,
    Procedure,
    Read,
    Reduce,
    Reshaped,
    Tensor,
    Weights,
)
from core_ir.dim import Atom, Dim, Symbol, evaluate, stride, symbols, terms
from core_ir.errors import RunError
from core_ir.expr import Apply, Expr, IndexValue, Literal, Scalar, identity_of
from core_ir.traversal import post_order
from core_ir.types import Array

CHUNK = 1 << 23
"""The most elements that a reduction holds at once, besides its result."""

Box: TypeAlias = Mapping[Symbol, range]
_ERF_STEPS = 256
"""The points of the table of `erf` in each unit of its argument."""
_ERF_END = 6
"""From here on, `erf` is 1 in double precision."""
COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_SAME_NAME = "abs sqrt exp expm1 log log1p floor ceil pow sin cos tan asin acos atan sinh cosh tanh"


def evaluate_tensors(results: Sequence[Tensor], known: Mapping[Tensor, Array]) -> list[Array]:
    """The elements of tensors of fixed shapes. They may be strided views of `known` arrays."""

    def sources(tensor: Tensor) -> Sequence[Tensor]:
        return () if tensor in known else tensor.sources

    order = post_order(results, sources)
    uses = Counter([*results, *(source for tensor in order for source in sources(tensor))])
    arrays: dict[Tensor, Array] = {}
    for tensor in order:
        arrays[tensor] = known[tensor] if tensor in known else _stage(tensor, arrays)
        for source in sources(tensor):
            uses[source] -= 1
            if not uses[source]:
                del arrays[source]
    return [arrays[tensor] for tensor in results]


def _stage(tensor: Tensor, arrays: Mapping[Tensor, Array]) -> Array:
    """Evaluate one tensor, given the arrays of its sources."""
    shape = tuple(evaluate(dim, {}) for dim in tensor.shape)
    match tensor:
        case Weights(constant=constant):
            return constant.data
        case Reshaped(source=source):
            return arrays[source].reshape(shape)
        case Joined(parts=parts, axis=axis):
            return np.concatenate([arrays[part] for part in parts], axis)
        case Procedure(operands=operands, reference=reference):
            return reference(*(arrays[operand] for operand in operands))
        case Computed() if 0 in shape:
            return np.empty(shape, tensor.dtype.numpy)
        case Computed(axes=axes, body=body):
            return _broadcast_to(_Scope(arrays, _box(axes)).value(body), shape)
    raise KeyError(f"no array was given for the operand {tensor.type}")


class _Scope:
    """Evaluates expressions over one box, which is never empty."""

    def __init__(self, arrays: Mapping[Tensor, Array], box: Box) -> None:
        self.arrays = arrays
        self.box = box

    def value(self, root: Expr) -> Array:
        values: dict[Expr, Array] = {}
        for expr in post_order([root], _operands_in_scope):
            values[expr] = self._step(expr, values)
        return values[root]

    def _step(self, expr: Expr, values: Mapping[Expr, Array]) -> Array:
        """Evaluate one expression, given the values of its operands."""
        match expr:
            case Literal(value=value):
                return self._uniform(value, expr.dtype.numpy)
            case IndexValue(dim=dim):
                return self._positions(dim)
            case Apply(arguments=arguments):
                return apply_to_arrays(expr, [values[argument] for argument in arguments])
            case Checked(value=checked, condition=condition, message=message):
                if not values[condition].all():
                    raise RunError(message)
                return values[checked]
            case Read():
                view = self._view(expr)
                return self._gather(expr, values) if view is None else view
            case Reduce():
                return self._reduce(expr, _box(expr.axes))
        raise TypeError(f"{type(expr).__name__} is not part of the compute language")

    def _uniform(self, value: Scalar, dtype: np.dtype[np.generic]) -> Array:
        return np.full((1,) * len(self.box), value, dtype)

    def _positions(self, dim: Dim) -> Array:
        """The value of an index at each point of the box."""
        total = self._uniform(0, np.dtype(np.int64))
        for monomial, coefficient in terms(dim):
            total = total + math.prod(map(self._atom, monomial), start=coefficient)
        return np.asarray(total)

    def _atom(self, atom: Atom) -> Array:
        if isinstance(atom, Symbol):
            span = self.box[atom]
            return np.arange(span.start, span.stop).reshape(self._shape_over([atom]))
        function = np.floor_divide if atom.kind == "//" else FUNCTIONS[atom.kind]
        return function(self._positions(atom.left), self._positions(atom.right))

    def _shape_over(self, axes: Sequence[Symbol]) -> list[int]:
        return [len(span) if axis in axes else 1 for axis, span in self.box.items()]

    def _view(self, read: Read) -> Array | None:
        """A read as a strided view, or None unless its index is affine. Only padding is copied."""
        index = [i for i in read.index if not isinstance(i, Expr)]
        slopes = [[stride(i, axis) for axis in self.box] for i in index]
        if len(index) < len(read.index) or not all(isinstance(s, int) for r in slopes for s in r):
            return None
        shape = self._shape_over(symbols(*index))
        steps = np.array(slopes, np.int64).reshape(len(index), len(shape))
        corner = {axis: span.start for axis, span in self.box.items()}
        first = np.array([evaluate(i, corner) for i in index], np.int64)
        reach = steps * (np.array(shape, np.int64) - 1)
        low, high = first + reach.clip(max=0).sum(1), first + reach.clip(min=0).sum(1)
        window = _window(self.arrays[read.tensor], list(map(range, low, high + 1)), read.outside)
        start = _part(window, [slice(offset, None) for offset in first - low])
        strides = np.array(window.strides, np.int64) @ steps
        return as_strided(start, shape, strides.tolist(), writeable=False)

    def _gather(self, read: Read, values: Mapping[Expr, Array]) -> Array:
        array = self.arrays[read.tensor]
        index = [values[i] if isinstance(i, Expr) else self._positions(i) for i in read.index]
        if read.outside is not None:
            array = _window(array, [range(-1, size + 1) for size in array.shape], read.outside)
            index = [(i + 1).clip(0, size - 1) for i, size in zip(index, array.shape, strict=True)]
        return np.asarray(array[tuple(index)])

    def _reduce(self, expr: Reduce, reduced: Box) -> Array:
        if not all(reduced.values()):
            return self._uniform(identity_of(expr.combiner, expr.dtype), expr.dtype.numpy)
        inner = _Scope(self.arrays, {**self.box, **reduced})
        factors = _factors(expr)
        held = max((inner._axes_of(f.index) for f in factors), key=inner._size, default=inner.box)
        if inner._size(held) > CHUNK:
            return self._in_halves(expr, reduced, max(held, key=lambda a: len(inner.box[a])))
        extents = [len(span) for span in reduced.values()]
        parts = [inner.value(part) for part in (factors or (expr.body,))]
        parts = [_broadcast_to(part, (*part.shape[: len(self.box)], *extents)) for part in parts]
        with np.errstate(all="ignore"):
            if factors:
                return _contract(parts[0], parts[1], len(self.box))
            axes = tuple(range(len(self.box), len(inner.box)))
            is_float_sum = expr.dtype.is_float and expr.combiner == "add"
            kept_in = np.dtype(np.float64) if is_float_sum else expr.dtype.numpy
            total = COMBINERS[expr.combiner].reduce(parts[0], axes, kept_in)
            return np.asarray(total).astype(expr.dtype.numpy, copy=False)

    def _in_halves(self, expr: Reduce, reduced: Box, axis: Symbol) -> Array:
        """Evaluate a reduction in two halves along `axis`, to bound the memory that it takes."""
        if axis in reduced:
            a, b = (self._reduce(expr, {**reduced, axis: half}) for half in _halves(reduced[axis]))
            with np.errstate(all="ignore"):
                return np.asarray(COMBINERS[expr.combiner](a, b))
        scopes = [_Scope(self.arrays, {**self.box, axis: half}) for half in _halves(self.box[axis])]
        parts = [
            _broadcast_to(s._reduce(expr, reduced), s._shape_over(list(s.box))) for s in scopes
        ]
        return np.concatenate(parts, list(self.box).index(axis))

    def _axes_of(self, index: Sequence[Index]) -> Iterable[Symbol]:
        dims = [i for i in index if not isinstance(i, Expr)]
        return symbols(*dims) if len(dims) == len(index) else self.box

    def _size(self, axes: Iterable[Symbol]) -> int:
        return math.prod(len(self.box[axis]) for axis in axes)


def _operands_in_scope(expr: Expr) -> Sequence[Expr]:
    return () if isinstance(expr, Reduce) else expr.operands


def _factors(expr: Reduce) -> list[Read]:
    """The two reads of a sum of products, or else nothing."""
    match expr.combiner, expr.body:
        case "add", Apply(function="mul", arguments=(Read() as a, Read() as b)):
            return [a, b]
    return []


def _contract(a: Array, b: Array, rank: int) -> Array:
    """The sum of `a * b` over all but the first `rank` axes, as a batch of matrix products."""
    batch = [axis for axis in range(rank) if a.shape[axis] == b.shape[axis]]
    rows = [axis for axis in range(rank) if a.shape[axis] > b.shape[axis]]
    columns = [axis for axis in range(rank) if a.shape[axis] < b.shape[axis]]
    depth = list(range(rank, a.ndim))
    product = _grouped(a, batch, rows, depth) @ _grouped(b, batch, depth, columns)
    order = batch + rows + columns
    ungrouped = product.reshape([max(a.shape[axis], b.shape[axis]) for axis in order])
    return np.asarray(ungrouped.transpose([order.index(axis) for axis in range(rank)]))


def _grouped(x: Array, *groups: list[int]) -> Array:
    """`x` with one dimension for each group of axes. Any other axis has extent 1."""
    order = [axis for group in groups for axis in group]
    moved = np.moveaxis(x, order, range(len(order)))
    matrices = moved.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])
    suits_blas = x.itemsize in matrices.strides[-2:]
    return matrices if suits_blas else np.ascontiguousarray(matrices)


def _window(array: Array, spans: Sequence[range], outside: Scalar | None) -> Array:
    """The part of `array` at `spans`, with `outside` wherever they pass its edges."""
    inside = _part(array, [slice(max(span.start, 0), max(span.stop, 0)) for span in spans])
    shape = tuple(map(len, spans))
    if inside.shape == shape:
        return inside
    if outside is None:
        raise IndexError(f"a definition reads {spans} of a tensor of shape {array.shape}")
    window = np.full(shape, outside, array.dtype)
    starts = [max(-span.start, 0) for span in spans]
    window[tuple(slice(s, s + n) for s, n in zip(starts, inside.shape, strict=True))] = inside
    return window


def _part(array: Array, slices: Sequence[slice]) -> Array:
    return array[tuple(slices)] if slices else array  # `array[()]` would be a scalar


def _box(axes: Iterable[Symbol]) -> Box:
    return {axis: range(evaluate(axis.extent or 0, {})) for axis in axes}


def _halves(span: range) -> tuple[range, range]:
    return span[: len(span) // 2], span[len(span) // 2 :]


def _broadcast_to(array: Array, shape: Sequence[int]) -> Array:
    return array if array.shape == tuple(shape) else np.broadcast_to(array, shape)


def apply_to_arrays(expr: Apply, arguments: Sequence[Array]) -> Array:
    """The value of `expr`, given those of its arguments, which broadcast together."""
    with np.errstate(all="ignore"):
        if expr.function == "cast":
            return arguments[0].astype(expr.dtype.numpy)
        if expr.function == "bitcast":
            return arguments[0].view(expr.dtype.numpy)
        return np.asarray(FUNCTIONS[expr.function](*arguments), expr.dtype.numpy)


def _truncating_divide(a: Array, b: Array) -> Array:
    # NumPy's integer division and remainder both give 0 for a divisor of 0.
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    """The error function, by Taylor's series about the nearest point of a table."""
    magnitude = np.fmin(np.abs(x, dtype=np.float64), _ERF_END)
    nearest = np.rint(magnitude * _ERF_STEPS).astype(np.intp)
    offset = magnitude - nearest / _ERF_STEPS
    *lower, highest = _erf_series(degree=6 if x.dtype == np.float64 else 3)
    total = highest[nearest]
    for coefficients in reversed(lower):
        total = total * offset + coefficients[nearest]
    return np.where(np.isnan(x), x, np.copysign(total, x))


@cache
def _erf_series(degree: int) -> list[Array]:
    """The Taylor coefficients at each point. The derivatives are Hermite functions."""
    points = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    series = [np.array([math.erf(point) for point in points])]
    before, derivative = np.zeros_like(points), 2 / math.sqrt(math.pi) * np.exp(-(points**2))
    for order in range(1, degree + 1):
        series.append(derivative / math.factorial(order))
        before, derivative = derivative, -2 * (points * derivative + (order - 1) * before)
    return series


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in [*_SAME_NAME.split(), "asinh", "acosh", "atanh"]},
    **COMBINERS,
    "sub": np.subtract,
    "div": _truncating_divide,
    "rem": np.fmod,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "mul_q31": lambda a, b: (a.astype(np.int64) * b + 2**30) // 2**31,
    "shr_round": lambda x, count: np.floor(np.ldexp(x, -count) + 0.5),
    "round": np.rint,
    "erf": _erf,
    "fma": lambda a, b, c: np.multiply(a, b, dtype=np.longdouble) + c,
    "select": np.where,
}
