"""Attention, and the embedding of positions in it."""

from core_ir.builder import Builder
from core_ir.dim import Dim
from core_ir.graph import Value
from core_ir.op import composite
from core_ir.ops._common import (
    converted,
    require,
    require_at_most,
    require_broadcasts_to,
    require_kind,
    reshaped,
    wide_type,
)
from core_ir.ops._parts import cut, split_heads, widened_float
from core_ir.shapes import same


@composite("Attention")
def attention(
    builder: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float,
    nan_to_zero: bool = False,
) -> Value:
    """`Softmax(q @ transpose(k) * scale + mask) @ v`, for each batch and head.

    `q` is [batch, heads, queries, depth], `k` is [batch, heads, keys, depth] and `v` is
    [batch, heads, keys, width]. `mask` has four axes, and broadcasts to [batch, heads, queries,
    keys]. With `nan_to_zero`, each NaN that the softmax gives is taken as 0, as where a whole row
    is masked by -inf. ONNX's caches, grouped heads and kinds of mask become nodes around it. With a
    soft cap, or where the scores are an output, it is read as its parts.
    """
    require_kind("f", q, k, v, mask)
    for operand in filter(None, (q, k, v, mask)):
        require(operand.rank == 4, f"expected operands with four axes, not {operand.type}")
    for operand in (k, v):
        same(operand.shape[0], q.shape[0], "the batch sizes")
        same(operand.shape[1], q.shape[1], "the numbers of heads")
    dtype, values = wide_type(q.dtype), widened_float(builder, v)
    scores = masked(builder, scaled_scores(builder, q, k, scale), mask)
    weights = builder.add("Softmax", scores, axis=3)
    if nan_to_zero:
        is_nan = builder.add("IsNaN", weights)
        weights = builder.add("Where", is_nan, builder.scalar(0, dtype), weights)
    return converted(builder, builder.add("MatMul", weights, values), q.dtype)


def scaled_scores(builder: Builder, q: Value, k: Value, scale: float) -> Value:
    queries, keys = widened_float(builder, q), widened_float(builder, k)
    scores = builder.add("MatMul", queries, builder.add("Transpose", keys, perm=(0, 1, 3, 2)))
    return scores if scale == 1 else builder.add("Mul", scores, builder.scalar(scale, scores.dtype))


def masked(builder: Builder, scores: Value, mask: Value | None) -> Value:
    if mask is None:
        return scores
    require_broadcasts_to(mask, scores.shape, "the mask")
    return builder.add("Add", scores, converted(builder, mask, scores.dtype))


@composite("RotaryEmbedding")
def rotary_embedding(
    builder: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """Rotate pairs among the first `rotary_embedding_dim` elements of each head, or among all.

    `x` is [batch, heads, length, depth] or [batch, length, heads * depth]. `cos` and `sin` are
    [batch, length, pairs], or else `positions` picks their rows. A pair is two neighbours if
    `interleaved`, and else one element of each half.
    """
    require_kind("f", x, cos, sin)
    require(x.rank in (3, 4), f"expected an input with three or four axes, not {x.type}")
    wide = widened_float(builder, x)
    heads = wide if x.rank == 4 else split_heads(builder, wide, num_heads, "num_heads")
    *outer, depth = heads.shape
    width = rotary_embedding_dim or depth
    require_at_most(width, depth, "rotary_embedding_dim")
    same(width % 2, 0, "the elements left over by the pairs and zero")

    def for_each_pair(table: Value) -> Value:
        rows = table if positions is None else builder.add("Gather", table, positions)
        require(rows.rank == 3, f"expected angles by batch, position and pair, not {rows.type}")
        same(rows.shape[2], width // 2, "the numbers of angles and of pairs")
        rows = builder.add("Unsqueeze", widened_float(builder, rows), axes=(5 - x.rank,))
        require_broadcasts_to(rows, (*outer, width // 2), "the angles")
        return rows

    cos, sin = for_each_pair(cos), for_each_pair(sin)
    spans: list[tuple[Dim, Dim, int]] = [(0, width, 2), (1, width, 2)]
    if not interleaved:
        spans = [(0, width // 2, 1), (width // 2, width, 1)]
    a, b = (cut(builder, heads, 3, *span) for span in spans)
    parts = [
        builder.add("Sub", builder.add("Mul", a, cos), builder.add("Mul", b, sin)),
        builder.add("Add", builder.add("Mul", a, sin), builder.add("Mul", b, cos)),
    ]
    if interleaved:
        columns = (builder.add("Unsqueeze", part, axes=(4,)) for part in parts)
        parts = [reshaped(builder, builder.add("Concat", *columns, axis=4), (*outer, width))]
    if width != depth:
        parts.append(cut(builder, heads, 3, width, depth))
    result = builder.add("Concat", *parts, axis=3) if parts[1:] else parts[0]
    return reshaped(builder, converted(builder, result, x.dtype), x.shape)
