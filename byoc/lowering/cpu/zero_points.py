"""Taking the zero points out of a sum of bytes, so that its products multiply plain bytes.

A quantised op defines its sum together with what follows it. `split_integer_sum` makes that the
sum's epilogue, and moves the zero points there too:

    Σ (a - p)(b - q)  =  Σ ab  -  p Σ b  -  q Σ a  +  n p q

The terms that depend on weights alone are added up at build time, together with the bias.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import add, mul

from byoc.generated import derived_name
from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Factor,
    as_accumulation,
    as_factor,
    symbols_used,
    terms_of,
)
from byoc.lowering.cpu.byte_tiles import as_byte_layer
from byoc.lowering.cpu.gemm import as_product
from byoc.lowering.cpu.machine import Machine
from core_ir.compute import (
    Computed,
    Placeholder,
    Read,
    Reduce,
    Reshaped,
    Tensor,
    Weights,
    compute,
    reduce_axes,
    reshape,
    stages,
)
from core_ir.dim import Dim, proves_at_most
from core_ir.expr import Apply, Expr, as_expr, walk
from core_ir.graph import Constant
from core_ir.ops.quantisation import limits
from core_ir.reference import evaluate_tensors
from core_ir.shapes import extents, index_over, size_of
from core_ir.types import DType, TensorType


@dataclass(frozen=True)
class _ByteFactor:
    """A factor of bytes, less a zero point that is the same all through the sum."""

    factor: Factor
    zero: Expr | None = None


def split_integer_sum(tensor: Tensor, machine: Machine) -> Tensor:
    """Rewrite a tensor that has a sum of bytes inside as an accumulation and its epilogue."""
    if isinstance(tensor, Reshaped) and tensor.source.dtype.is_integer:
        inner = split_integer_sum(tensor.source, machine)
        return tensor if inner is tensor.source else reshape(inner, tensor.shape)
    if not isinstance(tensor, Computed):
        return tensor
    match [expr for expr in walk(tensor.body) if isinstance(expr, Reduce)]:
        case [reduce] if (terms := _terms(reduce)) and (source := _sum_of(tensor, reduce, terms)):
            if left := _plain_left(source, terms, machine):
                biased, bias = _with_bias(tensor, reduce)
                instead = {biased: _product_of_bytes(source, terms, *left, bias)}
            elif reduce is not tensor.body and _is_tiled_as_it_is(source, terms, machine):
                instead = {reduce: source.tensor[tensor.index]}
            elif machine.byte_dot and (centred := _with_centred_factors(source, terms)):
                instead = {reduce: centred[tensor.index]}
            else:
                return tensor
            return replace(tensor, body=_pointwise(tensor, tensor.body, instead))
    return tensor


def _plain_left(
    source: Accumulation, terms: list[_ByteFactor], machine: Machine
) -> tuple[Factor, DType] | None:
    """The left factor, and the type of its bytes, if the machine has tiles for plain bytes."""
    if machine.byte_dot and (parts := as_product(source)):
        return parts.left, machine.byte_dot.left
    layer = as_byte_layer(source, of_any_range=True) if machine.instruction_sets else None
    if layer is None or layer.weights is None:
        return None
    # The weights' zero point would cost a window the sum of its image: an int32 for each result.
    right = next(term for term in terms if term.factor == layer.weights)
    is_worthwhile = not layer.is_window or _within(right, DType.INT8).zero is None
    return (layer.image, DType.INT8) if is_worthwhile else None


def _is_tiled_as_it_is(source: Accumulation, terms: list[_ByteFactor], machine: Machine) -> bool:
    """Whether a schedule takes the sum with its zero points inside, as a pool's does."""
    has_schedule = machine.byte_dot or (machine.instruction_sets and as_byte_layer(source))
    return bool(has_schedule) and all(term.zero is None for term in terms)


def _with_centred_factors(source: Accumulation, terms: list[_ByteFactor]) -> Tensor | None:
    """The sum with the zero points taken off beforehand, if that repeats no element.

    That suits the few weights of a depthwise convolution, which has no dot products to keep plain.
    """
    factors = []
    for term in terms:
        value = term.factor.widened(term.factor.read, source.reduce.dtype)
        if term.zero is not None:
            value -= term.zero
            axes = tuple(a for a in (*source.axes, *source.inner_axes) if a in symbols_used(value))
            if not proves_at_most(size_of(axes), term.factor.tensor.type.size):
                return None
            table = Computed(TensorType(value.dtype, extents(axes)), axes, value)
            value = table.read(index_over(axes))
        factors.append(value)
    has_changed = any(term.zero is not None for term in terms)
    body = replace(source.reduce, body=functools.reduce(mul, factors))
    return _over(source.tensor, body) if has_changed else None


def _with_bias(tensor: Computed, reduce: Reduce) -> tuple[Expr, list[Expr]]:
    """The expression that adds a bias to the sum, and that bias; or the sum alone, and nothing."""
    match [expr for expr in walk(tensor.body) if reduce in expr.operands]:
        case [Apply(function="add", arguments=(total, bias)) as biased] if total is reduce:
            return biased, [bias]
    return reduce, []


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


def _product_of_bytes(
    whole: Accumulation, terms: list[_ByteFactor], image: Factor, dtype: DType, bias: list[Expr]
) -> Expr:
    """The sum with zero points and a bias, as a product of plain bytes and what is added to it."""
    tensor, reduce = whole.tensor, whole.reduce
    ordered = terms if terms[0].factor == image else terms[::-1]
    left, right = _within(ordered[0], dtype), _within(ordered[1], DType.INT8)
    source = _sum_of(tensor, reduce, [left, right])
    assert source is not None
    addends = list(bias)
    if left.zero is not None:
        addends.append(-left.zero * _total(right.factor, source))
    if right.zero is not None:
        addends.append(-right.zero * _total(left.factor, source))
    if left.zero is not None and right.zero is not None:
        addends.append(left.zero * right.zero * size_of(reduce.axes))
    known = [addend for addend in addends if _weights_in(_over(tensor, addend))]
    if known and addends != bias:
        unknown = (addend for addend in addends if addend not in known)
        addends = [_tabulated(tensor, functools.reduce(add, known)), *unknown]
    return functools.reduce(add, addends, source.tensor[tensor.index])


def _weights_in(tensor: Computed) -> list[Weights]:
    """The constants that a tensor is made from, or none if it needs anything else."""
    parts = stages([tensor])
    sizes = (s for t in parts if isinstance(t, Computed) for s in symbols_used(t.body))
    leaves = [part for part in parts if isinstance(part, Placeholder)]
    weights = [leaf for leaf in leaves if isinstance(leaf, Weights)]
    return weights if weights == leaves and all(s.extent is not None for s in sizes) else []


def _tabulated(tensor: Computed, expr: Expr) -> Expr:
    """Evaluate an expression of constants now, along those axes of `tensor` that it uses."""
    axes = tuple(axis for axis in tensor.axes if axis in symbols_used(expr))
    table = Computed(TensorType(expr.dtype, extents(axes)), axes, expr)
    weights = _weights_in(table)
    (values,) = evaluate_tensors([table], {each: each.constant.data for each in weights})
    data = values.copy()
    made = Constant.of(derived_name(weights[0].constant.name, data), data)
    return Weights(made.type, made).read(index_over(axes))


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
    total = sums.read([axis.dim if axis in kept else 0 for axis in axes])
    return _tabulated(source.tensor, total) if _weights_in(_over(source.tensor, total)) else total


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
