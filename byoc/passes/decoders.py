"""Idiom recognition for language models: RMS normalisation, rotary embedding, grouped heads, the
causal mask, and products with block-quantised weights, where a file spells them in simple ops."""

import functools
import math
from collections.abc import Callable, Collection, Iterator

import numpy as np

from byoc.passes.canonicalise import merge_common_subexpressions, reshaped, scalar_of
from core_ir.dim import Dim, proves_at_most
from core_ir.graph import Constant, IRModule, Node, Value
from core_ir.ops.narrow import WIDTHS, packed_levels
from core_ir.pattern import Match, const, either, maybe, op, optional, value
from core_ir.rewrite import Replacement, Rewrite, Site, on, origins_of, rewrite
from core_ir.traversal import post_order
from core_ir.types import Array

DECODER_OPS = ("RMSNormalization", "RotaryEmbedding", "GroupQueryAttention", "MatMulNBits")
"""What the idioms become."""
_RESHAPES = ("Reshape", "Unsqueeze")


def recognise_decoders(
    module: IRModule, spared_by: Callable[[IRModule, IRModule], Collection[Value]] | None = None
) -> IRModule:
    """Replace each idiom by one op. `spared_by(before, after)` names the results to leave alone."""

    def recognised(spared: Collection[Value]) -> IRModule:
        def sparing(rule: Rewrite) -> Rewrite:
            return lambda site: None if any(v in spared for v in site.root.outputs) else rule(site)

        rules = _rms_norm, _rotary_embedding, _group_query_attention, _matmul_n_bits
        return rewrite(module, *map(sparing, rules))

    if (result := recognised(())).functions == module.functions:
        return module
    if spared := spared_by and spared_by(module, result):
        result = recognised(spared)
    return merge_common_subexpressions(result)  # each layer has made the same mask and angles


_X = value("x")
_MEAN_SQUARE = op("ReduceMean", op("Mul", _X, _X), keepdims=True, name="mean")
_ROOT = op("Sqrt", op("Add", _MEAN_SQUARE, const("epsilon")))
_INVERSE = either(op("Reciprocal", _ROOT), op("Div", const("one"), _ROOT))


@on(op("Mul", either(op("Mul", _X, _INVERSE), op("Div", _X, _ROOT)), const("scale", rank=1)))
def _rms_norm(site: Site, match: Match) -> Replacement:
    x, scale, epsilon = match["x"], match["scale"], scalar_of(match["epsilon"])
    if match.named_nodes["mean"].attrs["axes"] != (x.rank - 1,) or scale.shape != x.shape[-1:]:
        return None
    if epsilon is None or ("one" in match and scalar_of(match["one"]) != 1):
        return None
    return site.add("RMSNormalization", x, scale, axis=x.rank - 1, epsilon=epsilon)


_LOW, _HIGH = (op("Slice", _X, axes=(3,), steps=(1,), name=name) for name in ("low", "high"))
_TURNED = op("Concat", op("Neg", _HIGH), _LOW, axis=3, rank=4)


@on(op("Add", op("Mul", _X, value("cos", rank=4)), op("Mul", _TURNED, value("sin", rank=4))))
def _rotary_embedding(site: Site, match: Match) -> Replacement:
    x, tables = match["x"], (match["cos"], match["sin"])
    depth, half = x.shape[3], x.shape[3] // 2
    spans = [match.named_nodes[n].attrs[end] for n in ("low", "high") for end in ("starts", "ends")]
    if not x.dtype.is_float or spans != [(0,), (half,), (half,), (2 * half,)]:
        return None
    if site.root.output.shape != x.shape:
        return None
    if not all(t.shape[1::2] == (1, depth) and _has_equal_halves(site, t) for t in tables):
        return None
    halves = (
        site.add("Slice", t, axes=(3,), starts=(0,), ends=(half,), steps=(1,)) for t in tables
    )
    return site.add(
        "RotaryEmbedding", x, *(reshaped(site, t, (*t.shape[::2], half)) for t in halves)
    )


def _has_equal_halves(site: Site, table: Value) -> bool:
    """Whether the second half of its last axis surely repeats the first."""
    while not isinstance(table, Constant):
        if node := site.producer(table, "Concat"):
            is_doubled = node.inputs == node.inputs[:1] * 2
            return is_doubled and node.attrs["axis"] == table.rank - 1
        if not (node := site.producer(table, *_RESHAPES, "Cast", "Cos", "Sin", "Mul", "Gather")):
            return False
        source = node.operands[0]
        if node.op == "Mul" and scalar_of(node.operands[1]) is None:
            return False
        if source.shape[-1:] != table.shape[-1:] or node.attrs.get("axis") == source.rank - 1:
            return False
        table = source
    site.inspected.add(table.name)
    low, high = np.split(table.data, 2, axis=-1)
    return np.array_equal(low, high)


def _group_query_attention(site: Site) -> Replacement:
    if (root := site.root).op != "Attention":
        return None
    (q, k, v), mask = root.operands[:3], (*root.inputs, None)[3]
    repeats = [_repetition(site, x) for x in (k, v)]
    sources = [nodes[0].operands[0] for nodes in repeats if nodes]
    if is_grouped := len(sources) == 2 and sources[0].shape[1] == sources[1].shape[1]:
        site.replaced, (k, v) = (*repeats[0], *repeats[1], root), sources
    is_causal, mask = _without_causal_part(site, mask, q.shape[2], k.shape[2])
    if not (is_grouped or is_causal):
        return None
    return site.add("GroupQueryAttention", q, k, v, mask, is_causal=is_causal, **root.attrs)


def _repetition(site: Site, x: Value) -> list[Node]:
    """The three nodes that make `x` by repeating each head of a tensor, or else none."""
    merge = site.producer(x, "Reshape")
    expand = merge and site.producer(merge.operands[0], "Expand")
    split = expand and site.producer(expand.operands[0], *_RESHAPES)
    if not (merge and expand and split and split.operands[0].rank == 4):
        return []
    batch, groups, *matrix = split.operands[0].shape
    members = expand.output.shape[2:3]
    is_plain = (
        split.output.shape == (batch, groups, 1, *matrix)
        and expand.output.shape == (batch, groups, *members, *matrix)
        and x.shape == (batch, groups * members[0], *matrix)
    )
    return [split, expand, merge] if is_plain else []


def _without_causal_part(
    site: Site, mask: Value | None, queries: Dim, keys: Dim
) -> tuple[bool, Value | None]:
    """Whether a mask hides the keys after each query, and what remains of it besides."""
    where = mask and site.producer(mask, "Where")
    if not where or list(map(scalar_of, where.operands[1:])) != [0, -math.inf]:
        return False, mask
    conditions = list(_conjuncts(site, where.operands[0]))
    rest = [each for each in conditions if not _is_causal(site, each, queries, keys)]
    if rest == conditions:
        return False, mask

    def parts(node: Node) -> list[Node]:
        unneeded = (v for v in node.operands if v not in rest)
        return [site.graph.producers[v] for v in unneeded if v in site.graph.producers]

    spelling = post_order([where], parts)
    if not (needed := [each for each in rest if scalar_of(each) != 1]):
        site.replaced = (*spelling, *site.replaced)
        return True, None
    site.origins = origins_of(spelling)
    is_seen = functools.reduce(functools.partial(site.add, "And"), needed)
    mask = site.add("Where", is_seen, *where.operands[1:])
    mask, site.origins = reshaped(site, mask, (1,) * (4 - mask.rank) + mask.shape), ()
    return True, mask


def _conjuncts(site: Site, condition: Value) -> Iterator[Value]:
    """The conditions of which this one is the conjunction. They broadcast to its shape."""
    pending, seen = [condition], set()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if node := site.producer(each, "And", "Expand"):
                pending += node.operands
            else:
                yield each


def _is_causal(site: Site, condition: Value, queries: Dim, keys: Dim) -> bool:
    """Whether it holds just where a key is not after a query, and the last of each coincide."""
    is_one_matrix = (
        condition.shape[-2:] == (queries, keys) and condition.type.size == queries * keys
    )
    if not (is_one_matrix and proves_at_most(queries, keys)):
        return False
    if isinstance(condition, Constant):
        rows, columns = condition.data.shape[-2:]
        return bool((condition.data == np.tri(rows, columns, columns - rows)).all())
    if not (node := site.producer(condition, "LessOrEqual")):
        return False
    key, query = node.operands
    is_crossed = key.shape[-1:] == (keys,) and query.shape[-2:] == (queries, 1)
    spans = _counted_by(site, key), _counted_by(site, query)
    return is_crossed and spans == ((0, keys), (keys - queries, keys))


def _counted_by(site: Site, numbers: Value) -> tuple[Dim, Dim] | None:
    """The start and the end of the whole numbers that it holds in order, if it does."""
    while node := site.producer(numbers, *_RESHAPES):
        numbers = node.operands[0]
    node = site.producer(numbers, "Range")
    return (node.attrs["start"], node.attrs["limit"]) if node and node.attrs["delta"] == 1 else None


_WEIGHTS = const("levels", rank=2), const("scales", rank=2), optional(const("zeros", rank=2))
_MATRIX = maybe("Transpose", op("DequantizeLinear", *_WEIGHTS, name="real"), perm=(1, 0), name="t")


@on(op("MatMul", _X, _MATRIX))
def _matmul_n_bits(site: Site, match: Match) -> Replacement:
    x, attrs = match["x"], match.named_nodes["real"].attrs
    size, along_rows = attrs["block_size"], int("t" in match.named_nodes)
    if not size or attrs["axis"] != along_rows or not isinstance(x.shape[-1], int):
        return None
    if match["levels"].type.size == 0:
        return None

    def by_column(name: str) -> Array:
        return match.constant(name).data if along_rows else match.constant(name).data.T

    levels, scales = by_column("levels"), by_column("scales")
    zeros = by_column("zeros") if "zeros" in match else np.zeros(scales.shape, levels.dtype)
    low, high = min(int(levels.min()), int(zeros.min())), max(int(levels.max()), int(zeros.max()))
    for bits in WIDTHS:
        offset = 2 ** (bits - 1) if match["levels"].dtype.is_signed else 0
        if size * bits % 8 == 0 and -offset <= low and high + offset < 2**bits:
            break
    else:
        return None

    def packed(name: str, array: Array, shape: tuple[int, ...]) -> Constant:
        rows = packed_levels(array.astype(np.uint8) + np.uint8(offset), bits)
        rows = np.pad(rows, ((0, 0), (0, math.prod(shape) - rows.shape[1])))
        return site.constant(f"{match['levels'].name}.{name}", rows.reshape(-1, *shape))

    blocks, is_symmetric = scales.shape[1], (zeros.astype(int) + offset == 2 ** (bits - 1)).all()
    return site.add(
        "MatMulNBits",
        x,
        packed("levels", levels, (blocks, size * bits // 8)),
        site.constant(f"{match['levels'].name}.scales", np.ascontiguousarray(scales)),
        None if is_symmetric else packed("zeros", zeros, (-(-blocks * bits // 8),)),
        bits=bits,
        block_size=size,
    )
