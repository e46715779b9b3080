"""Matrix products, convolution, Einsum, and other ops on the matrices in the last two axes."""


# A tensor whose body is a sum of products of two reads is a contraction, and gets the tuned
# schedules. So a bias, a scale or a change of type is always a stage of its own.

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from core_ir.builder import Builder
from core_ir.compute import (
    Procedure,
    Readable,
    Tensor,
    Writable,
    cast,
    compute,
    pointwise,
    reduce,
    reshape,
    widened,
)
from core_ir.dim import Dim, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, as_expr, select
from core_ir.graph import Value
from core_ir.loops.builder import LoopBuilder
from core_ir.op import composite, primitive
from core_ir.ops._checks import require, require_broadcasts_to, require_kind
from core_ir.ops._common import converted, counting, integer, reshaped, wide_type
from core_ir.ops._window import convolution_window, convolved, read_convolution, under_window
from core_ir.shapes import broadcast, broadcast_index, same
from core_ir.spelling import Results, Use, reads
from core_ir.types import Array, DType, Shape

Label = str | int
"""A letter, or for an axis under `...` its place from the back of those."""
_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@primitive("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`."""
    require(a.dtype == b.dtype, f"cannot multiply {a.type} by {b.type}")
    left, right = map(widened, as_matrices(a, b))
    sums = matrix_product(left, right, lambda i, j: left[i] * right[j])
    return without_added_axes(cast(sums, a.dtype), a, b)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a product: a vector is a row on the left, and a column on the right."""
    require(min(a.rank, b.rank) >= 1, f"cannot multiply {a.type} by {b.type}")
    left = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    return left, reshape(b, (*b.shape, 1)) if b.rank == 1 else b


def without_added_axes(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The product of `as_matrices(a, b)`, as that of `a` and `b`."""
    columns = b.shape[-1:] if b.rank > 1 else ()
    return reshape(result, (*result.shape[:-2], *a.shape[-2:-1], *columns))


def matrix_product(left: Tensor, right: Tensor, term: Callable[[Shape, Shape], Expr]) -> Tensor:
    """A batched matrix product, whose terms are `term(index in left, index in right)`."""
    depth = same(left.shape[-1], right.shape[-2], "the inner dimensions")
    batch = broadcast(left.shape[:-2], right.shape[:-2])

    def element(*index: Dim) -> Expr:
        *outer, row, column = index
        in_left, in_right = (broadcast_index(outer, x.shape[:-2]) for x in (left, right))
        return reduce("add", [depth], lambda k: term((*in_left, row, k), (*in_right, k, column)))

    return compute((*batch, left.shape[-2], right.shape[-1]), element)


@composite("Gemm")
def gemm(
    builder: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,  # noqa: N803 - ONNX's name
    transB: bool = False,  # noqa: N803
) -> Value:
    """`alpha * a @ b + beta * c`, of matrices that may be transposed first. `c` broadcasts."""
    require_kind("iuf", a, b, c)
    require(a.rank == b.rank == 2, f"expected two matrices, not {a.type} and {b.type}")
    dtype = wide_type(a.dtype)

    def factor(x: Value, is_transposed: bool) -> Value:
        x = builder.add("Transpose", x, perm=(1, 0)) if is_transposed else x
        return converted(builder, x, dtype)

    def scaled(x: Value, scale: float) -> Value:
        if dtype.is_integer and (scale % 1 or (scale < 0 and not dtype.is_signed)):
            raise UnsupportedError(f"it scales {dtype} by {scale}")
        return x if scale == 1 else builder.add("Mul", x, builder.scalar(scale, dtype))

    result = scaled(builder.add("MatMul", factor(a, transA), factor(b, transB)), alpha)
    if c is not None and beta != 0:
        require_broadcasts_to(c, result.shape, "the addend")
        result = builder.add("Add", result, scaled(converted(builder, c, dtype), beta))
    return converted(builder, result, a.dtype)


@reads("Gemm")
def _read_gemm(use: Use, a: Value, b: Value, c: Value | None = None, **attrs: Any) -> Results:
    if a.rank in (0, 2) or use.opset < 29:
        return use.emit(a, b, c, **attrs)
    # From opset 29 on, `a` may have any rank. Its leading axes become the rows.
    if attrs.pop("transA") and a.rank > 2:
        a = use.builder.add("Transpose", a, perm=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    *leading, depth = a.shape
    if c is not None and c.rank > 1:
        c = use.builder.add("Expand", c, shape=(*leading, c.shape[-1]))
        c = reshaped(use.builder, c, (product(leading), c.shape[-1]))
    (result,) = use.emit(reshaped(use.builder, a, (product(leading), depth)), b, c, **attrs)
    return reshaped(use.builder, result, (*leading, result.shape[1]))


@primitive("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """Convolution over any number of axes. `pads` holds all the starts, then all the ends."""
    require_kind("iuf", x, w, bias)
    window = convolution_window(x, w, strides, dilations, pads, group)
    filters, depth, *kernel = w.shape
    source, weights = widened(x), reshape(widened(w), (group, filters // group, depth, *kernel))

    def element(n: Dim, g: Dim, m: Dim, *position: Dim) -> Expr:
        def term(c: Dim, *tap: Dim) -> Expr:
            at = under_window(window, position, tap)
            return source.read((n, g * depth + c, *at), outside=0) * weights[g, m, c, *tap]

        return reduce("add", [depth, *kernel], term)

    return cast(biased(convolved(x, filters, group, window, element), bias), x.dtype)


def biased(sums: Tensor, bias: Tensor | None) -> Tensor:
    """Add a value to each channel of a convolution's sums."""
    if bias is None:
        return sums
    filters = same(bias.type.size, sums.shape[1], "the numbers of biases and of filters")
    per_channel = reshape(widened(bias), (filters, *[1] * (sums.rank - 2)))
    return pointwise(lambda total, b: total + b, sums, per_channel)


@reads("Conv")
def _read_conv(use: Use, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> Results:
    return use.emit(x, w, bias, **read_convolution(x, w, **attrs))


@primitive("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: bool = True) -> Tensor:
    """Zero all that lies below diagonal `k` or, if not `upper`, above it. `k` is one int64."""
    require(x.rank >= 2, f"expected matrices, not {x.type}")
    require(not k or k.dtype == DType.INT64, "k must be an int64")
    diagonal = reshape(k, ())[()] if k else as_expr(0)

    def element(*index: Dim) -> Expr:
        own = as_expr(index[-1] - index[-2])
        return select(own >= diagonal if upper else own <= diagonal, x[index], 0)

    return compute(x.shape, element)


@reads("EyeLike")
def _read_eye_like(use: Use, x: Value, *, k: int, dtype: DType | None = None) -> Results:
    """A comparison of two Ranges."""
    require(x.rank == 2, f"expected a matrix, not {x.type}")
    b = use.builder
    rows, columns = (
        b.add("Range", start=start, limit=start + extent, delta=1, dtype=DType.INT64)
        for start, extent in zip((k, 0), x.shape, strict=True)
    )
    is_on = b.add("Equal", b.add("Unsqueeze", rows, axes=(1,)), columns)
    return b.add("Cast", is_on, to=dtype or x.dtype)


@primitive("Det")
def determinant(x: Tensor) -> Tensor:
    """The determinant, by elimination with partial pivoting in float64."""
    require_kind("f", x)
    require(x.rank >= 2, f"expected matrices, not {x.type}")
    *batch, rows, columns = x.shape
    size = same(rows, columns, "the numbers of rows and of columns")
    upper = _eliminated(reshape(cast(x, DType.FLOAT64), (product(batch), size, size)))
    products = compute(upper.shape[:1], lambda n: reduce("mul", [size], lambda i: upper[n, i, i]))
    return cast(reshape(products, batch), x.dtype)


def _eliminated(x: Tensor) -> Tensor:
    """Gaussian elimination that keeps the determinants: of two swapped rows, one is negated."""
    count, size, _ = x.shape

    def reference(array: Array) -> Array:
        a, each = array.copy(), np.arange(len(array))
        for k in range(a.shape[1]):
            best = k + np.nan_to_num(abs(a[:, k:, k]), nan=-1, posinf=np.inf).argmax(1)
            a[each, best], a[:, k] = -a[:, k], a[each, best]
            with np.errstate(all="ignore"):
                pivots = a[:, k, k, None]
                factors = np.where(pivots == 0, 0, a[:, k + 1 :, k] / pivots)
                a[:, k + 1 :, k:] -= factors[:, :, None] * a[:, k, None, k:]
        return a

    def write(loops: LoopBuilder, a: Writable, given: Readable) -> None:
        with loops.loop(count) as n:
            with loops.loop(size) as i, loops.loop(size) as j:
                a.store((n, i, j), given.load((n, i, j)))
            with loops.loop(size) as k:
                _swap_in_pivot(loops, a, n, k, size)
                pivot = a.load((n, k, k))
                with loops.loop(size - k - 1) as below, loops.when(pivot.ne(0)):
                    factor = loops.let(a.load((n, k + 1 + below, k)) / pivot)
                    with loops.loop(size - k) as j:
                        at = (n, k + 1 + below, k + j)
                        a.store(at, a.load(at) - factor * a.load((n, k, k + j)))

    return Procedure(x.type, (x,), reference, write)


def _swap_in_pivot(loops: LoopBuilder, a: Writable, n: Dim, k: Dim, size: Dim) -> None:
    best, largest = loops.variable(as_expr(k)), loops.variable(as_expr(-1, DType.FLOAT64))
    with loops.loop(size - k) as below:
        magnitude = abs(a.load((n, k + below, k)))
        with loops.when(magnitude > largest):
            loops.assign(best, as_expr(k + below))
            loops.assign(largest, magnitude)
    row = loops.index(best, size)
    with loops.loop(size) as j:
        old, new = a.load((n, k, j)), a.load((n, row, j))
        a.store((n, row, j), -old)
        a.store((n, k, j), new)


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: tuple[Label, ...]

    @property
    def sizes(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.value.shape, strict=True))


@composite("Einsum")
def einsum(builder: Builder, first: Value, *others: Value, equation: str) -> Value:
    """NumPy's `einsum`. The operands are multiplied from the left, by one MatMul for each pair."""
    require_kind("iuf", first, *others)
    operands = [converted(builder, x, wide_type(x.dtype)) for x in (first, *others)]
    subscripts, output = _parse(equation, [x.rank for x in operands])
    terms = [_diagonal(builder, _Term(*pair)) for pair in zip(operands, subscripts, strict=True)]
    sizes: dict[Label, Dim] = {}
    for term in terms:
        for label, size in term.sizes.items():
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    result, *pending = (_without_ones(builder, term) for term in terms)
    while pending:
        factor, *pending = pending
        later = {*output, *(label for term in pending for label in term.labels)}
        result = _product(builder, result, factor, later)
    result = _summed(builder, result, output)
    ordered = _arranged(builder, result, [[label] for label in output if label in result.labels])
    shape = tuple(sizes[label] for label in output)
    return converted(builder, reshaped(builder, ordered, shape), first.dtype)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[tuple[Label, ...]], list[Label]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(ranks), f"the equation {equation!r} is not for {len(ranks)} operands")

    def labels(text: str, unnamed: int) -> tuple[Label, ...]:
        require(bool(_SUBSCRIPTS.fullmatch(text)), f"{text!r} is not a list of subscripts")
        before, dots, after = text.partition("...")
        return (*before, *range(-unnamed if dots else 0, 0), *after)

    inputs = [
        labels(t, rank - len(t.replace(".", ""))) for t, rank in zip(texts, ranks, strict=True)
    ]
    for text, own, rank in zip(texts, inputs, ranks, strict=True):
        require(len(own) == rank, f"the subscripts {text!r} do not fit an operand of rank {rank}")
    every = [label for own in inputs for label in own]
    if not arrow:
        right = "..." + "".join(
            sorted(x for x in every if isinstance(x, str) and every.count(x) < 2)
        )
    output = list(labels(right, len({label for label in every if isinstance(label, int)})))
    is_valid = len(output) == len(set(output) & set(every))
    require(is_valid, f"the result of {equation!r} repeats a letter, or has one of its own")
    return inputs, output


def _diagonal(builder: Builder, term: _Term) -> _Term:
    """Take the diagonal along each label that a term repeats."""
    for label in dict.fromkeys(term.labels):
        while len(axes := [axis for axis, own in enumerate(term.labels) if own == label][:2]) == 2:
            x, rest = term.value, [axis for axis in range(term.value.rank) if axis not in axes]
            size = same(x.shape[axes[0]], x.shape[axes[1]], f"the extents of {label!r}")
            x = builder.add("Transpose", x, perm=(*axes, *rest))
            x = reshaped(builder, x, (size * size, *x.shape[2:]))
            picks = builder.add("Mul", counting(builder, size), integer(builder, size + 1))
            term = _Term(builder.add("Gather", x, picks), (label, *(term.labels[a] for a in rest)))
    return term


def _without_ones(builder: Builder, term: _Term) -> _Term:
    """Drop a term's axes of extent 1, which broadcast as missing ones do."""
    sizes = {label: size for label, size in term.sizes.items() if size != 1}
    return _Term(reshaped(builder, term.value, tuple(sizes.values())), tuple(sizes))


def _summed(builder: Builder, term: _Term, kept: Collection[Label]) -> _Term:
    """Sum a term over all labels but those that are `kept`."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    if not axes:
        return term
    total = builder.add("ReduceSum", term.value, axes=axes, keepdims=False)
    return _Term(total, tuple(label for label in term.labels if label in kept))


def _product(builder: Builder, a: _Term, b: _Term, kept: Collection[Label]) -> _Term:
    """Contract two terms by one MatMul, over the labels that are not `kept`."""
    a, b = _summed(builder, a, {*kept, *b.labels}), _summed(builder, b, {*kept, *a.labels})
    batch = [[label] for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left = _arranged(builder, a, [*batch, rows, depth])
    right = _arranged(builder, b, [*batch, depth, columns])
    labels, sizes = (*(label for (label,) in batch), *rows, *columns), b.sizes | a.sizes
    result = builder.add("MatMul" if depth else "Mul", left, right)
    return _Term(reshaped(builder, result, tuple(sizes[label] for label in labels)), labels)


def _arranged(builder: Builder, term: _Term, groups: Sequence[Sequence[Label]]) -> Value:
    """The term with one axis for each group of labels."""
    perm = tuple(term.labels.index(label) for group in groups for label in group)
    x = term.value
    if list(perm) != sorted(perm):
        x = builder.add("Transpose", x, perm=perm)
    return reshaped(builder, x, tuple(product(term.sizes[k] for k in group) for group in groups))
