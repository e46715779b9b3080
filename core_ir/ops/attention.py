"""Attention, and the embedding of positions in it."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from core_ir.builder import Builder
from core_ir.dim import Dim, maximum
from core_ir.graph import Value
from core_ir.op import composite
from core_ir.ops._checks import (
    require,
    require_at_most,
    require_axes,
    require_broadcasts_to,
    require_kind,
    require_shape,
)
from core_ir.ops._common import (
    converted,
    counting,
    cut,
    integer,
    replaced,
    reshaped,
    split_heads,
    wide_type,
    widened_float,
)
from core_ir.shapes import same
from core_ir.spelling import Results, Use, flag, reads
from core_ir.types import DType, Shape

_PRECISIONS = {10: DType.FLOAT16, 11: DType.FLOAT64}
"""ONNX's numbers for the types, other than float32, that a softmax may be asked to work in."""
_SWAP_HEADS = (0, 2, 1, 3)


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
    is masked by -inf. ONNX's caches and kinds of mask become nodes around it, and with grouped
    heads or a causal flag it is GroupQueryAttention. With a soft cap, or where the scores are an
    output, it is read as its parts.
    """
    _require_four_axes_of_floats(q, k, v, mask)
    for operand in (k, v):
        same(operand.shape[0], q.shape[0], "the batch sizes")
        same(operand.shape[1], q.shape[1], "the numbers of heads")
    dtype, values = wide_type(q.dtype), widened_float(builder, v)
    scores = _masked(builder, _scaled_scores(builder, q, k, scale), mask)
    weights = builder.add("Softmax", scores, axis=3)
    if nan_to_zero:
        is_nan = builder.add("IsNaN", weights)
        weights = builder.add("Where", is_nan, builder.scalar(0, dtype), weights)
    return converted(builder, builder.add("MatMul", weights, values), q.dtype)


@composite("GroupQueryAttention")
def group_query_attention(
    builder: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    lengths: Value | None = None,
    *,
    scale: float,
    is_causal: bool = False,
    window: int = 0,
    nan_to_zero: bool = False,
) -> Value:
    """A decoder's Attention. `k` and `v` are whole caches, and may have fewer heads than `q`: each
    serves a run of consecutive ones. `lengths`, an int64 vector, tells how many of each batch's
    keys are in use, and is all by default. Query `i` has the place `max(length - queries, 0) + i`.
    If it `is_causal` it sees no key after that, and with a `window` only so many up to there."""
    _require_four_axes_of_floats(q, k, v, mask)
    require(window == 0 or (window > 0 and is_causal), "a window must be positive, and causal")
    batch, _, queries, _ = q.shape
    keys, visible = k.shape[2], []
    if mask:
        require_broadcasts_to(mask, (*q.shape[:3], keys), "the mask")
    key, first = counting(builder, keys), integer(builder, maximum(keys - queries, 0))
    if lengths:
        require(lengths.dtype == DType.INT64, f"the lengths are {lengths.type}, not int64")
        require_shape(lengths, (batch,), "the lengths")
        lengths = reshaped(builder, lengths, (batch, 1, 1, 1))
        first = builder.add("Sub", lengths, integer(builder, queries))
        first = builder.add("Max", first, integer(builder, 0))
        visible.append(builder.add("Less", key, lengths))
    if is_causal:
        place = builder.add("Add", first, counting(builder, queries, 2))
        visible += _within_reach(builder, place, key, (window - 1, 0))
    rows, bias = _grouped(builder, q, _bias(builder, mask, visible, q.dtype), k.shape[1])
    y = builder.add("Attention", rows, k, v, bias, scale=scale, nan_to_zero=nan_to_zero)
    return reshaped(builder, y, (*q.shape[:3], v.shape[3]))


@composite("CacheUpdate")
def cache_update(
    builder: Builder, cache: Value, rows: Value, starts: Value, *, axis: int, length: Dim
) -> Value:
    """`cache`, lengthened with zeros to `length` along `axis`, and with `rows` written there from
    `starts[i]` on in batch `i`."""
    require_axes([axis], cache.rank)
    require_at_most(cache.shape[axis], length, "the length of the cache")
    require(rows.rank == cache.rank, f"it cannot write {rows.type} into {cache.type}")
    pairs = zip(cache.shape, replaced(rows.shape, axis, cache.shape[axis]), strict=True)
    cache = reshaped(
        builder, cache, tuple(same(*pair, "the extents of the rows") for pair in pairs)
    )
    pads = replaced((0,) * 2 * cache.rank, cache.rank + axis, length - cache.shape[axis])
    longer = builder.add("Pad", cache, pads=pads)
    return builder.add("TensorScatter", longer, rows, starts, axis=axis)


def _require_four_axes_of_floats(q: Value, k: Value, v: Value, mask: Value | None) -> None:
    require_kind("f", q, k, v, mask)
    for operand in filter(None, (q, k, v, mask)):
        require(operand.rank == 4, f"expected operands with four axes, not {operand.type}")


def _scaled_scores(builder: Builder, q: Value, k: Value, scale: float) -> Value:
    queries, keys = widened_float(builder, q), widened_float(builder, k)
    scores = builder.add("MatMul", queries, builder.add("Transpose", keys, perm=(0, 1, 3, 2)))
    return scores if scale == 1 else builder.add("Mul", scores, builder.scalar(scale, scores.dtype))


def _masked(builder: Builder, scores: Value, mask: Value | None) -> Value:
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


@reads("Attention")
def _read_attention(
    use: Use,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Results:
    b, is_packed = use.builder, q.rank == 3
    require(q.rank == k.rank == v.rank in (3, 4), "q, k and v must all have three axes, or four")
    require(bool(past_key) == bool(past_value), "past_key and past_value must come together")
    require(not (past_key and lengths), "it cannot take both past_key and nonpad_kv_seqlen")
    require(min(left_window_size, right_window_size) >= -1, "a window's size must be -1 or more")
    require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode must be from 0 to 3")
    if is_packed:
        q = heads_apart(b, q, q_num_heads, "q_num_heads")
        k, v = (heads_apart(b, x, kv_num_heads, "kv_num_heads") for x in (k, v))
    if past_key and past_value:
        k, v = b.add("Concat", past_key, k, axis=2), b.add("Concat", past_value, v, axis=2)
    scores_shape = (*q.shape[:3], k.shape[2])
    reach = left_window_size, 0 if flag("is_causal", is_causal) else right_window_size
    past = past_key.shape[2] if past_key else 0
    if mask:
        mask = _additive(b, mask, scores_shape, q.dtype, may_be_short=use.opset >= 24)
    queries, scale = _scaled(b, q, scale)
    precision = _PRECISIONS.get(softmax_precision)
    is_in_parts = softcap > 0 or any(use.wanted[3:]) or precision not in (None, q.dtype)
    is_in_parts |= v.dtype != q.dtype
    is_flag_enough = reach == (-1, 0) and past + q.shape[2] == k.shape[2]
    is_flag_enough &= not (mask or lengths or is_in_parts)
    visible = () if is_flag_enough else _visible(b, scores_shape, reach, past, lengths)
    bias, shown = _bias(b, mask, visible, q.dtype), []
    if is_in_parts:
        queries, bias = _grouped(b, queries, bias, k.shape[1])
        steps = _steps(b, _scaled_scores(b, queries, k, scale), bias, softcap, precision)
        y = converted(b, b.add("MatMul", steps[-1], converted(b, v, steps[-1].dtype)), q.dtype)
        shown = [reshaped(b, converted(b, steps[qk_matmul_output_mode], q.dtype), scores_shape)]
    else:
        y = attend(b, queries, k, v, bias, scale=scale, is_causal=is_flag_enough)
        y = _zero_where_masked(b, y, bias)
    y = reshaped(b, y, (*q.shape[:3], v.shape[3]))
    return [heads_joined(b, y) if is_packed else y, k, v, *shown]


def attend(b: Builder, q: Value, k: Value, *others: Value | None, **attrs: Any) -> Value:
    """Add a GroupQueryAttention or, where that says no more, an Attention."""
    if q.shape[1] != k.shape[1] or any(others[2:]) or attrs.get("is_causal"):
        return b.add("GroupQueryAttention", q, k, *others, **attrs)
    attrs.pop("is_causal", None)
    return b.add("Attention", q, k, *others, **attrs)


def heads_apart(b: Builder, x: Value, heads: int, attribute: str) -> Value:
    """Rearrange [batch, length, heads * depth] as [batch, heads, length, depth]."""
    return b.add("Transpose", split_heads(b, x, heads, attribute), perm=_SWAP_HEADS)


def heads_joined(b: Builder, x: Value) -> Value:
    """Undo `heads_apart`."""
    batch, heads, length, depth = x.shape
    return reshaped(b, b.add("Transpose", x, perm=_SWAP_HEADS), (batch, length, heads * depth))


def _scaled(b: Builder, q: Value, scale: float | None) -> tuple[Value, float]:
    """The queries and the scale. A default that only a run can tell goes into the queries."""
    if scale is not None:
        return q, scale
    if isinstance(depth := q.shape[3], int):
        return q, 1 / math.sqrt(max(depth, 1))
    wide = widened_float(b, q)
    root = b.add("Sqrt", converted(b, integer(b, depth), wide.dtype))
    return converted(b, b.add("Div", wide, root), q.dtype), 1.0


def _visible(
    b: Builder, shape: Shape, reach: tuple[int, int], past: Dim, lengths: Value | None
) -> Iterator[Value]:
    """The conditions under which a query sees a key. `reach` is to the left and to the right."""
    batch, _, queries, keys = shape
    key, first = counting(b, keys), integer(b, past)
    if lengths:
        lengths = reshaped(b, lengths, (batch, 1, 1, 1))
        first = b.add("Sub", lengths, integer(b, queries))
        yield b.add("Less", key, lengths)
    yield from _within_reach(b, b.add("Add", first, counting(b, queries, 2)), key, reach)


def _within_reach(b: Builder, query: Value, key: Value, reach: tuple[int, int]) -> Iterator[Value]:
    """The tests that a key's place is near enough to a query's. A reach of -1 has no end."""
    for distance, (low, high) in zip(reach, [(query, key), (key, query)], strict=True):
        if distance >= 0:
            yield b.add("LessOrEqual", b.add("Sub", low, high), integer(b, distance))


def _additive(b: Builder, mask: Value, shape: Shape, dtype: DType, may_be_short: bool) -> Value:
    """ONNX's mask, as what is added to scores of this shape."""
    require(1 <= mask.rank <= 4, f"expected a mask with one to four axes, not {mask.type}")
    if mask.dtype == DType.BOOL:
        mask = b.add("Where", mask, b.scalar(0, dtype), b.scalar(-math.inf, dtype))
    mask = converted(b, mask, dtype)
    if may_be_short and (missing := maximum(shape[3] - mask.shape[-1], 0)) != 0:
        mask = b.add("Pad", mask, pads=(*[0] * (2 * mask.rank - 1), missing), value=-math.inf)
        mask = reshaped(b, mask, (*mask.shape[:-1], shape[3]))
    require_broadcasts_to(mask, shape, "the mask")
    return mask


def _bias(b: Builder, mask: Value | None, visible: Iterable[Value], dtype: DType) -> Value | None:
    """All that is added to the scores, with four axes."""
    if conditions := list(visible):
        is_seen = functools.reduce(functools.partial(b.add, "And"), conditions)
        mask = b.add("Where", is_seen, mask or b.scalar(0, dtype), b.scalar(-math.inf, dtype))
    return mask and reshaped(b, mask, (1,) * (4 - mask.rank) + mask.shape)


def _grouped(b: Builder, q: Value, bias: Value | None, groups: Dim) -> tuple[Value, Value | None]:
    """Grouped-query attention: make heads that share keys the rows of one, so no key is copied."""
    batch, heads, queries, depth = q.shape
    if heads == groups:
        return q, bias
    require(groups != 0, "the keys have no heads")
    same(heads % groups, 0, "the heads left over by the groups and zero")
    members = heads // groups
    if bias and bias.shape[1:3] != (1, 1):
        outer, own_heads, _, keys = bias.shape
        own_groups = 1 if own_heads == 1 else groups
        bias = b.add("Expand", bias, shape=(outer, own_groups * members, queries, keys))
        bias = reshaped(b, bias, (outer, own_groups, members * queries, keys))
    return reshaped(b, q, (batch, groups, members * queries, depth)), bias


def _steps(
    b: Builder, scores: Value, bias: Value | None, softcap: float, precision: DType | None
) -> list[Value]:
    """The scores after each step, in the order of `qk_matmul_output_mode`."""
    capped = scores
    if softcap > 0:
        cap = b.scalar(softcap, scores.dtype)
        capped = b.add("Mul", b.add("Tanh", b.add("Div", scores, cap)), cap)
    biased = _masked(b, capped, bias)
    weights = b.add("Softmax", converted(b, biased, precision or scores.dtype), axis=3)
    weights = _zero_where_masked(b, converted(b, weights, scores.dtype), bias)
    return [scores, capped, biased, weights]


def _zero_where_masked(b: Builder, rows: Value, bias: Value | None) -> Value:
    """Zero the rows of queries that see no key, as ONNX does. Every other NaN is passed on."""
    if bias is None:
        return rows
    is_blind = b.add("Equal", b.add("ReduceMax", bias, axes=(3,)), b.scalar(-math.inf, bias.dtype))
    return b.add("Where", is_blind, b.scalar(0, rows.dtype), rows)
