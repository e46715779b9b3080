"""Quantised GEMM: products of bytes, summed in int32 by dot-product instructions (VNNI, SDOT).

    copy A with its padding, and pack B, so that 2 or 4 steps along k make one word
    parallel for each tile, as in `gemm`:
      for each word along k:
        C += byte_dot(broadcast(A[rows, word]), panel[word])
      store epilogue(C)                       # the zero points' terms, the bias, requantisation

A quantised op defines its sum together with what follows it. `split_integer_sum` makes that the
sum's epilogue, and moves the zero points there too, so that the product multiplies plain bytes:

    Σ (a - p)(b - q)  =  Σ ab  -  p Σ b  -  q Σ a  +  n p q
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import or_

from byoc.generated import derived_name
from byoc.lowering.analysis.fusion import FusionGroup
from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Factor,
    Weights,
    as_accumulation,
    as_factor,
    symbols_used,
    terms_of,
    weights_under,
)
from byoc.lowering.cpu.accumulations import read_ranges, rearranged
from byoc.lowering.cpu.gemm import MatrixProduct, as_product, lower_product
from byoc.lowering.cpu.machine import ByteDot, Machine
from byoc.lowering.cpu.rows import materialise
from byoc.lowering.emit.region import KernelList
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import (
    Computed,
    Placeholder,
    Read,
    Reduce,
    Reshaped,
    Tensor,
    compute,
    reduce_axes,
    reshape,
)
from core_ir.dim import Dim, Symbol, ceil_div, substitute, symbols
from core_ir.expr import Apply, Expr, apply, as_expr, walk
from core_ir.graph import Constant
from core_ir.loops.builder import byte_dot
from core_ir.ops.quantisation import limits
from core_ir.reference import evaluate_tensors
from core_ir.shapes import extents, index_over, size_of
from core_ir.types import DType, TensorType

_WORD = DType.INT32
_OF_SIZE = {dtype.itemsize: dtype for dtype in (DType.INT8, DType.INT16, DType.INT32)}


@dataclass(frozen=True)
class _ByteFactor:
    """A factor of bytes, less a zero point that is the same all through the sum."""

    factor: Factor
    zero: Expr | None = None


def split_integer_sum(tensor: Tensor, dot: ByteDot) -> Tensor:
    """Rewrite a tensor that has a sum of bytes inside as an accumulation and its epilogue."""
    if isinstance(tensor, Reshaped) and tensor.source.dtype.is_integer:
        inner = split_integer_sum(tensor.source, dot)
        return tensor if inner is tensor.source else reshape(inner, tensor.shape)
    if not isinstance(tensor, Computed) or not tensor.dtype.is_integer:
        return tensor
    match [expr for expr in walk(tensor.body) if isinstance(expr, Reduce)]:
        case [reduce] if (terms := _terms(reduce)) and (source := _sum_of(tensor, reduce, terms)):
            if parts := as_product(source):
                total = _product_of_bytes(parts, terms, dot)
            elif reduce is not tensor.body and all(term.zero is None for term in terms):
                total = source.tensor[tensor.index]
            else:
                return tensor
            return replace(tensor, body=_pointwise(tensor, tensor.body, {reduce: total}))
    return tensor


def _terms(reduce: Reduce) -> list[_ByteFactor]:
    """The factors of a sum of bytes, each with its zero point. Any other reduction has none."""
    terms = []
    for expr in terms_of(reduce):
        zero = None
        if as_factor(expr) is None and isinstance(expr, Apply) and expr.function == "sub":
            expr, zero = expr.arguments
            if set(symbols_used(zero)) & set(reduce.axes):
                return []
        if (factor := as_factor(expr)) is None or not factor.is_of_bytes:
            return []
        terms.append(_ByteFactor(factor, zero))
    return terms


def _sum_of(tensor: Computed, reduce: Reduce, terms: list[_ByteFactor]) -> Accumulation | None:
    """The reduction as a tensor of its own, without the terms' zero points."""
    first, *others = (t.factor.widened(t.factor.read, reduce.dtype) for t in terms)
    body = replace(reduce, body=first * others[0] if others else first)
    return as_accumulation(_over(tensor, body))


def _product_of_bytes(parts: MatrixProduct, terms: list[_ByteFactor], dot: ByteDot) -> Expr:
    """The sum with zero points, as a product of plain bytes and the terms that correct it."""
    tensor, reduce = parts.source.tensor, parts.source.reduce
    ordered = terms if terms[0].factor == parts.left else terms[::-1]
    left, right = _within(ordered[0], dot.left), _within(ordered[1], DType.INT8)
    source = _sum_of(tensor, reduce, [left, right])
    assert source is not None
    total = source.tensor[tensor.index]
    if left.zero is not None:
        total -= left.zero * _total(right.factor, source)
    if right.zero is not None:
        total -= right.zero * _total(left.factor, source)
    if left.zero is not None and right.zero is not None:
        total += left.zero * right.zero * size_of(reduce.axes)
    return total


def _within(term: _ByteFactor, dtype: DType) -> _ByteFactor:
    """Shift a term's zero point so that the values of its factor are those of `dtype`."""
    shift = limits(term.factor.tensor.dtype)[0] - limits(dtype)[0]
    zero, rest = term.zero, term.factor.zero - shift
    if rest:
        zero = as_expr(rest, DType.INT32) if zero is None else zero + rest
    return _ByteFactor(replace(term.factor, zero=shift), zero)


def _total(factor: Factor, source: Accumulation) -> Expr:
    """The sum of one factor along the depth. That of weights is computed at build time."""
    kept = [axis for axis in source.axes if factor.uses(axis)]
    axes = [*kept, *source.inner_axes]

    def term(*index: Dim) -> Expr:
        at = replace(factor, index=factor.at(dict(zip(axes, index, strict=True))))
        return factor.widened(at.read, DType.INT32)

    sums: Tensor = reduce_axes("add", compute(extents(axes), term), range(len(kept), len(axes)))
    if weights := weights_under(sums):
        (data,) = evaluate_tensors([sums], {weights: weights.constant.data})
        data = data.copy()
        made = Constant.of(derived_name(weights.constant.name, data), data)
        sums = Weights(made.type, made)
    return sums.read([axis.dim if axis in kept else 0 for axis in axes])


def _pointwise(tensor: Computed, expr: Expr, instead: Mapping[Expr, Expr]) -> Expr:
    """Substitute in `expr`, and make each read one at the tensor's own index, as in an epilogue."""
    if expr in instead:
        return _pointwise(tensor, instead[expr], {})
    if isinstance(expr, Read) and (expr.tensor.shape, expr.index) != (tensor.shape, tensor.index):
        return _over(tensor, expr)[tensor.index]
    if isinstance(expr, Apply):
        return replace(
            expr, arguments=tuple(_pointwise(tensor, a, instead) for a in expr.arguments)
        )
    return expr


def _over(tensor: Computed, body: Expr) -> Computed:
    """A tensor with the axes of `tensor`, and this body."""
    return Computed(TensorType(body.dtype, tensor.shape), tensor.axes, body)


def fits_byte_dot(parts: MatrixProduct, dot: ByteDot) -> bool:
    """Whether the factors have just the ranges of values that the CPU's dot product takes."""
    return bool(parts.source.inner_axes) and all(
        limits(factor.tensor.dtype)[0] - factor.zero == limits(dtype)[0]
        for factor, dtype in ((parts.left, dot.left), (parts.right, DType.INT8))
    )


def lower_byte_product(
    kernels: KernelList[Machine], group: FusionGroup, parts: MatrixProduct, dot: ByteDot
) -> None:
    """Add the kernels of a product of bytes, as a GEMM over words of a few bytes each."""
    channel, *taps = parts.source.inner_axes
    word = Symbol(channel.name + "_word", ceil_div(extents([channel])[0], dot.length))
    left = _left_words(kernels, parts.left, channel, word, dot.length)
    right = _right_words(kernels, parts, channel, word, dot.length)
    over_words = replace(parts.source.reduce, axes=(word, *taps))
    source = replace(parts.source, reduce=over_words, factors=(left, right))
    words = MatrixProduct(source, left, right, parts.column, functools.partial(byte_dot, dot.left))
    # Compilers regroup a row of integer additions, and then run out of registers.
    lower_product(kernels, group, words if dot.length == 4 else replace(words, unroll=1))


def _left_words(
    kernels: KernelList[Machine], factor: Factor, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """Copy the left factor with its padding and with channels last, and read that as words.

    The bytes are widened so that `length` of them make a word. Whatever fills up the last word
    meets zeros.
    """
    along = [axis for axis, i in enumerate(factor.index) if channel in symbols(i)]
    spans = {a: span for a, span in enumerate(read_ranges(factor)) if a not in along}
    indexing = symbols(*(factor.index[axis] for axis in along))
    groups = [s for s in indexing if s.extent is not None and s != channel]
    shape = (*extents(groups), *(stop - start for start, stop in spans.values()))
    words = size_of([word])
    part = _OF_SIZE[_WORD.itemsize // length]
    is_ragged = words * length != channel.extent
    outside = 0 if factor.outside is None and is_ragged else factor.outside

    def element(*index: Dim) -> Expr:
        at = dict(zip(groups, index, strict=False)) | {channel: index[-1]}
        place = [substitute(i, at) for i in factor.index]
        for (axis, (start, _)), i in zip(spans.items(), index[len(groups) : -1], strict=True):
            place[axis] = start + i
        return factor.widened(factor.tensor.read(place, outside), _WORD).cast(part)

    copy = compute((*shape, words * length), element)
    materialise(kernels, copy, row_major(copy))
    memory = kernels.storage.locate(copy, copy.index)[0].argument
    tensor = Placeholder(TensorType(_WORD, (*shape, words)))
    kernels.storage.record(tensor, BufferLayout(memory, tensor.type, row_major(tensor)))
    shifted = (factor.index[axis] - start for axis, (start, _) in spans.items())
    return Factor(tensor, (*(s.dim for s in groups), *shifted, *index_over([word])))


def _right_words(
    kernels: KernelList[Machine], parts: MatrixProduct, channel: Symbol, word: Symbol, length: int
) -> Factor:
    """The right factor with `length` consecutive channels in each word, the first one lowest."""
    factor = parts.right
    others = [*parts.batch_axes, *(a for a in parts.source.inner_axes if a != channel)]
    levels = rearranged(factor, [*others, channel, parts.column])

    def element(*index: Dim) -> Expr:
        *outer, k, column = index
        reads = (levels.read((*outer, k * length + n, column), factor.zero) for n in range(length))
        low_bytes = (factor.widened(read, _WORD) & 0xFF for read in reads)
        shifted = (apply("shl", byte, 8 * n) for n, byte in enumerate(low_bytes))
        return functools.reduce(or_, shifted).cast(_OF_SIZE[length])

    axes = [*others, word, parts.column]
    words = compute(extents(axes), element)
    if not weights_under(words):
        materialise(kernels, words)
    return Factor(words, index_over(axes))
