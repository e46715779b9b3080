"""Takes quantised ops apart, so that their sums get the tuned schedules.

An op defines its sum together with what follows it. Here that becomes the sum's epilogue. Zero
points leave a matrix product, which then multiplies plain bytes:

    Σ (a - p)(b - q)  =  Σ ab  -  p Σ b  -  q Σ a  +  n p q
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from byoc.generated import derived_name
from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Factor,
    Weights,
    as_accumulation,
    as_factor,
    extents,
    terms_of,
    used,
    weights_under,
)
from byoc.lowering.cpu.gemm import MatrixProduct, as_product
from byoc.lowering.cpu.machine import ByteDot
from core_ir.compute import (
    Computed,
    Read,
    Reduce,
    Reshaped,
    Tensor,
    compute,
    reduce_axes,
    reshape,
)
from core_ir.dim import Dim, product
from core_ir.expr import Apply, Expr, as_expr, walk
from core_ir.graph import Constant
from core_ir.ops.quantisation import limits
from core_ir.reference import evaluate_tensors
from core_ir.types import DType, TensorType


@dataclass(frozen=True)
class _ByteFactor:
    """A factor of bytes, less a zero point that is the same all through the sum."""

    factor: Factor
    zero: Expr | None = None


def with_sum_apart(tensor: Tensor, dot: ByteDot) -> Tensor:
    """An equal tensor. If this one has a sum of bytes inside, that is now an accumulation."""
    if isinstance(tensor, Reshaped) and tensor.source.dtype.is_integer:
        inner = with_sum_apart(tensor.source, dot)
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
    terms = []
    for expr in terms_of(reduce):
        zero = None
        if as_factor(expr) is None and isinstance(expr, Apply) and expr.function == "sub":
            expr, zero = expr.arguments
            if set(used(zero)) & set(reduce.axes):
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
        total += left.zero * right.zero * product(extents(reduce.axes))
    return total


def _within(term: _ByteFactor, dtype: DType) -> _ByteFactor:
    """The same term, with a factor whose values are those of `dtype`."""
    shift = limits(term.factor.tensor.dtype)[0] - limits(dtype)[0]
    zero, rest = term.zero, term.factor.zero - shift
    if rest:
        zero = as_expr(rest, DType.INT32) if zero is None else zero + rest
    return _ByteFactor(replace(term.factor, zero=shift), zero)


def _total(factor: Factor, source: Accumulation) -> Expr:
    """The sum of one factor alone. That of weights is made now."""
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
    """`expr`, reading through views at the tensor's own index, as an epilogue must."""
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
    return Computed(TensorType(body.dtype, tensor.shape), tensor.axes, body)
