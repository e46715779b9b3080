"""Activation functions."""

import math

from core_ir.builder import Builder
from core_ir.compute import Tensor, pointwise, reshape
from core_ir.expr import Expr, apply, clamp, select
from core_ir.graph import Value
from core_ir.op import composite, primitive
from core_ir.ops._checks import require_broadcasts_to, require_choice, require_kind
from core_ir.ops._common import converted, float_type, formula, wide_type
from core_ir.spelling import Results, Use, reads


@primitive("Relu")
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return pointwise(lambda e: apply("max", e, 0), x)


@primitive("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """`min(max(x, low), high)`. Each bound has one element, and either may be omitted."""
    bounds = {f: reshape(bound, ()) for f, bound in (("max", low), ("min", high)) if bound}

    def element(e: Expr, *limits: Expr) -> Expr:
        for function, limit in zip(bounds, limits, strict=True):
            e = apply(function, e, limit)
        return e

    return pointwise(element, x, *bounds.values())


@reads("Clip")
def _read_clip(use: Use, x: Value, *bounds: Value | None, **attrs: float) -> Results:
    if use.opset < 11:
        bounds = tuple(use.builder.scalar(attrs[name], x.dtype) for name in ("min", "max"))
    return use.emit(x, *bounds)


@primitive("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    """`alpha * x` below 0, else `x`."""
    return formula(lambda e: select(e < 0, e * alpha, e), x)


@primitive("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """`slope * x` below 0, else `x`."""
    require_broadcasts_to(slope, x.shape, "the slope")
    return pointwise(lambda e, s: select(e < 0, e * s, e), x, slope)


@primitive("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` above `alpha`, else 0."""
    return formula(lambda e: select(e > alpha, e, 0), x)


@primitive("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """`x + bias` below `-lambd`, `x - bias` above `lambd`, else 0."""

    def element(e: Expr) -> Expr:
        e = e.cast(float_type(x.dtype))
        return select(e < -lambd, e + bias, select(e > lambd, e - bias, 0)).cast(x.dtype)

    return pointwise(element, x)


@primitive("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x) - 1)` below 0, else `x`."""
    return formula(lambda e: _elu(e, alpha), x)


@primitive("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    """`gamma * Elu(x)`."""
    return formula(lambda e: _elu(e, alpha) * gamma, x)


@primitive("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`alpha * (exp(x / alpha) - 1)` below 0, else `x`."""
    return formula(lambda e: select(e < 0, apply("expm1", e / alpha) * alpha, e), x)


@primitive("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return formula(_sigmoid, x)


@primitive("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x * Sigmoid(alpha * x)`."""
    return formula(lambda e: e * _sigmoid(e * alpha), x)


@primitive("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """`alpha * x + beta`, kept between 0 and 1."""
    return formula(lambda e: clamp(e * alpha + beta, 0, 1), x)


@primitive("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    """`x * HardSigmoid(x, alpha=1/6)`."""
    return formula(lambda e: e * clamp(e * (1 / 6) + 0.5, 0, 1), x)


@primitive("Softplus")
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`."""
    return formula(_softplus, x)


@primitive("Softsign")
def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return formula(lambda e: e / (abs(e) + 1), x)


@primitive("Mish")
def mish(x: Tensor) -> Tensor:
    """`x * tanh(Softplus(x))`."""
    return formula(lambda e: e * apply("tanh", _softplus(e)), x)


@composite("Gelu")
def gelu(builder: Builder, x: Value, *, approximate: str = "none") -> Value:
    """`x / 2 * (1 + erf(x / sqrt(2)))` or, with "tanh", the usual approximation of that."""
    require_kind("f", x)
    require_choice("approximate", approximate, ("none", "tanh"))
    wide = converted(builder, x, wide_type(x.dtype))

    def with_number(op: str, operand: Value, number: float) -> Value:
        return builder.add(op, operand, builder.scalar(number, wide.dtype))

    if approximate == "none":
        curve = builder.add("Erf", with_number("Mul", wide, math.sqrt(0.5)))
    else:
        slope = math.sqrt(2 / math.pi)
        bend = with_number("Mul", builder.add("Mul", wide, wide), 0.044715 * slope)
        curve = builder.add("Tanh", builder.add("Mul", wide, with_number("Add", bend, slope)))
    result = builder.add("Mul", with_number("Mul", wide, 0.5), with_number("Add", curve, 1))
    return converted(builder, result, x.dtype)


def _elu(x: Expr, alpha: float) -> Expr:
    return select(x < 0, apply("expm1", x) * alpha, x)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (apply("exp", -x) + 1)


def _softplus(x: Expr) -> Expr:
    return apply("max", x, 0) + apply("log1p", apply("exp", -abs(x)))  # exp(x) could overflow
