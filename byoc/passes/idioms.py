"""Idiom recognition: GELU, layer normalisation and attention that are spelled in simple ops."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from byoc.passes.canonicalise import reshaped, scalar_of, transposed
from core_ir.graph import IRModule, Node, Value
from core_ir.pattern import Match, Pattern, const, either, is_self_contained, maybe, op, value
from core_ir.rewrite import Site, on, rewrite
from core_ir.traversal import post_order
from core_ir.types import DType, Shape

Polynomial: TypeAlias = Mapping[tuple[int, int], float]
"""Coefficients, by the power of `x` and the power of the curve."""

_ARITHMETIC = ("Add", "Mul", "Div")
_DEPTH = 6
"""No spelling has a longer chain of arithmetic, before the curve or after it."""

_VARIABLE: Polynomial = {(1, 0): 1}
_CURVE: Polynomial = {(0, 1): 1}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_SLOPE = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}),
}
"""For each curve, Gelu's `approximate` and the curve's argument."""

_TOLERANCES = {DType.FLOAT16: 2e-3, DType.FLOAT32: 1e-5, DType.FLOAT64: 1e-12}
"""How far from the true coefficients rounded ones may be, as a share of them."""


def recognise_gelu(module: IRModule) -> IRModule:
    """Replace GELU by one op, however its arithmetic is arranged.

    Every spelling is `x/2 + x/2 * curve(p(x))`, where the curve is erf or tanh and `p` is a
    polynomial. So both sides of the curve are multiplied out, and the coefficients are compared.
    """
    return rewrite(module, _gelu)


def _gelu(site: Site) -> Value | None:
    if site.root.op not in _ARITHMETIC:
        return None
    result = site.root.output
    terms = _terms_of(site, result)
    if not any(map(scalar_of, terms)):  # spares recurrent cells, which are all tanh and arithmetic
        return None
    for curve in filter(None, (site.producer(term, *_FORMS) for term in terms)):
        approximate, argument = _FORMS[curve.op]
        for x in _terms_of(site, curve.operands[0]):
            if (
                _equals(site, curve.operands[0], argument, {x: _VARIABLE})
                and _equals(site, result, _GELU, {x: _VARIABLE, curve.output: _CURVE})
                and is_self_contained(nodes := _nodes_after(site, x), site.graph)
            ):
                site.replaced = nodes
                return site.add("Gelu", x, approximate=approximate)
    return None


def _terms_of(site: Site, value: Value) -> list[Value]:
    """The values that arithmetic makes `value` from, nearest first."""
    found = level = {value: None}
    for _ in range(_DEPTH):
        nodes = filter(None, (site.producer(v, *_ARITHMETIC) for v in level))
        level = dict.fromkeys(operand for node in nodes for operand in node.operands)
        found = found | level
    return list(found)


def _nodes_after(site: Site, x: Value) -> list[Node]:
    """The nodes between `x` and the root."""
    producers = site.graph.producers
    return post_order(
        [site.root], lambda n: [producers[v] for v in n.operands if v is not x and v in producers]
    )


def _equals(site: Site, value: Value, wanted: Polynomial, known: dict[Value, Polynomial]) -> bool:
    """Whether `value` multiplies out to the `wanted` polynomial, up to rounding."""
    found = _multiplied_out(site, value, known, _DEPTH)
    tolerance = _TOLERANCES[value.dtype]
    return (
        found is not None
        and found.keys() == wanted.keys()
        and all(math.isclose(found[term], wanted[term], rel_tol=tolerance) for term in wanted)
    )


def _multiplied_out(
    site: Site, value: Value, known: dict[Value, Polynomial], depth: int
) -> Polynomial | None:
    """`value` as a polynomial in the `known` values, if it is one."""
    if value in known:
        return known[value]
    if (constant := scalar_of(value)) is not None:
        return {(0, 0): constant}
    if depth == 0 or not (node := site.producer(value, *_ARITHMETIC)):
        return None
    a, b = (_multiplied_out(site, operand, known, depth - 1) for operand in node.operands)
    if a is None or b is None:
        return None
    if node.op == "Add":
        return _collected([*a.items(), *b.items()])
    if node.op == "Mul":
        return _collected(((i + k, j + m), a[i, j] * b[k, m]) for i, j in a for k, m in b)
    divisor = scalar_of(node.operands[1])
    return {term: a[term] / divisor for term in a} if divisor else None


def _collected(terms: Iterable[tuple[tuple[int, int], float]]) -> Polynomial:
    sums: dict[tuple[int, int], float] = {}
    for term, coefficient in terms:
        sums[term] = sums.get(term, 0) + coefficient
    return sums


_X, _GAMMA, _BETA = value("x"), value("scale"), value("bias")
_MEAN = op("ReduceMean", _X, keepdims=True, name="mean")
_CENTRED = op("Sub", _X, _MEAN, name="centred")
_VARIANCE = op("ReduceMean", op("Mul", _CENTRED, _CENTRED), keepdims=True, name="variance")
_DEVIATION = op("Sqrt", op("Add", _VARIANCE, const("epsilon")))
_INVERSE = either(op("Reciprocal", _DEVIATION), op("Div", const("one"), _DEVIATION))
_NORMALISED = either(op("Div", _CENTRED, _DEVIATION), op("Mul", _CENTRED, _INVERSE))
_FACTOR = op("Mul", _INVERSE, _GAMMA, name="factor")

_LAYER_NORM = either(
    maybe("Add", maybe("Mul", _NORMALISED, _GAMMA), _BETA),
    # TensorFlow multiplies the same formula out.
    op("Add", op("Mul", _X, _FACTOR), op("Sub", _BETA, op("Mul", _MEAN, _FACTOR))),
)


def recognise_layer_norm(module: IRModule) -> IRModule:
    """Replace the means, square root and quotient of a layer normalisation by one op."""
    return rewrite(module, _layer_norm)


@on(_LAYER_NORM)
def _layer_norm(site: Site, match: Match) -> Value | None:
    x, epsilon = match["x"], scalar_of(match["epsilon"])
    axes, variance_axes = (match.named_nodes[name].attrs["axes"] for name in ("mean", "variance"))
    axis = x.rank - len(axes)
    shape = x.shape[axis:]
    if not (axes and axes == variance_axes == tuple(range(axis, x.rank))):
        return None
    if epsilon is None or ("one" in match and scalar_of(match["one"]) != 1):
        return None
    scale = match.get("scale") or _ones(site, x, shape)
    affine = [weight for weight in (scale, match.get("bias")) if weight]
    if scale is None or not all(_is_weight(site, weight, shape) for weight in affine):
        return None
    weights = [reshaped(site, weight, shape) for weight in affine]
    return site.add("LayerNormalization", x, *weights, axis=axis, epsilon=epsilon)


def _is_weight(site: Site, operand: Value, shape: Shape) -> bool:
    """Whether an operand can be the scale or the bias. A computed gate or residual cannot."""
    leading = (1,) * (operand.rank - len(shape))
    return operand not in site.graph.producers and operand.shape == (*leading, *shape)


def _ones(site: Site, x: Value, shape: Shape) -> Value | None:
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if len(sizes) < len(shape):
        return None
    return site.constant(f"{site.root.output.name}.scale", np.ones(sizes, x.dtype.numpy))


def _scaled(inner: Pattern, place: str) -> Pattern:
    return either(
        op("Mul", inner, const(f"factor of {place}")),
        op("Div", inner, const(f"divisor of {place}")),
        inner,
    )


_Q, _K, _V = value("q"), value("k", constant=False), value("v", constant=False)
_KEYS = _scaled(maybe("Transpose", _scaled(_K, "k"), name="transposed"), "transposed k")
_SCORES = op("MatMul", _scaled(_Q, "q"), _KEYS, rank=(3, 4), name="scores")
_WEIGHTS = op("Softmax", maybe("Add", _scaled(_SCORES, "scores"), value("mask")), name="weights")
_GUARDED = op("Where", op("IsNaN", _WEIGHTS), const("zero"), _WEIGHTS)


def recognise_attention(module: IRModule) -> IRModule:
    """Replace the two matrix products and the softmax of attention by one op."""
    return rewrite(module, _attention)


@on(op("MatMul", either(_GUARDED, _WEIGHTS), _V))
def _attention(site: Site, match: Match) -> Value | None:
    scale, is_guarded = _scale(match), "zero" in match
    if (
        scale is None
        or not _has_plain_shapes(match)
        or (is_guarded and scalar_of(match["zero"]) != 0)
    ):
        return None
    operands = [match["q"], _keys(site, match), match["v"], match.get("mask")]
    lifted = [reshaped(site, x, (1,) * (4 - x.rank) + x.shape) for x in operands if x]
    result = site.add("Attention", *lifted, scale=scale, nan_to_zero=is_guarded)
    return reshaped(site, result, match.root.output.shape)


def _scale(match: Match) -> float | None:
    """The product of all the scalings, if each is by a finite number."""
    scale = 1.0
    for name, captured in match.inputs.items():
        if name.startswith(("factor", "divisor")):
            if not (amount := scalar_of(captured)) or not math.isfinite(amount):
                return None
            scale = scale * amount if name.startswith("factor") else scale / amount
    return scale


def _has_plain_shapes(match: Match) -> bool:
    """Whether the softmax runs over the keys, and nothing but the mask is broadcast."""
    scores, softmax = match["scores"], match.named_nodes["weights"]
    keys = match.get("transposed") or match["k"]
    return (
        softmax.attrs["axis"] == scores.rank - 1
        and softmax.operands[0].shape == match.root.operands[0].shape == scores.shape
        and all(x.shape[:-2] == scores.shape[:-2] for x in (match["q"], keys, match["v"]))
    )


def _keys(site: Site, match: Match) -> Value:
    """Get attention's keys, a row each. A Transpose that is still needed keeps its own origins."""
    k = match["k"]
    swap = (*range(k.rank - 2), k.rank - 1, k.rank - 2)
    if not (transpose := match.named_nodes.get("transposed")):
        return transposed(site, k, swap)
    site.origins = transpose.origins
    keys = transposed(site, k, transpose.attrs["perm"], swap)
    site.origins = ()
    if keys is not k:
        site.replaced = [node for node in match.nodes if node is not transpose]
    return keys
