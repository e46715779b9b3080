"""onnxruntime's transformer ops and block-quantised ops, read as our own.

A reader's parameters are all the inputs and attributes that it knows. A node with any other, or
with an option that we lack, is unsupported by name, and so goes to the fallback.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from byoc.frontend.qlinear import QLINEAR_OPS
from core_ir.builder import Builder
from core_ir.dim import Dim, ceil_div, maximum, one_if_at_most
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Constant, Value
from core_ir.ops._checks import require, require_length
from core_ir.ops._common import converted, counting, cut, integer, reshaped
from core_ir.ops.attention import attend, heads_apart, heads_joined
from core_ir.ops.narrow import WIDTHS, packed_levels
from core_ir.shapes import normal_axis, same
from core_ir.spelling import Use, fixed, flag
from core_ir.types import DType, Shape

Outputs: TypeAlias = Sequence[Value | None]
"""A node's outputs. It has None for one that we do not compute, which nothing may read."""
_Reader: TypeAlias = Callable[..., Outputs]

CONTRIB_READERS: dict[str, _Reader] = {}
_INT8_ACCURACY = 4
"""The `accuracy_level` that lets activations be rounded to int8."""


def read_contrib(use: Use, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> Outputs:
    """Check a node's inputs and attributes against its reader's parameters, and call that."""
    reader = CONTRIB_READERS[use.op]
    _, *parameters = inspect.signature(reader).parameters.values()
    formals = [each for each in parameters if each.kind != each.KEYWORD_ONLY]
    known = {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}
    for position in (n for n, value in enumerate(inputs) if value and n >= len(formals)):
        raise UnsupportedError(f"its input number {position} is not supported")
    for name, value in attrs.items():
        if name not in known:
            raise UnsupportedError(f"its attribute {name!r} is not supported")
        if not isinstance(value, kind := known[name].annotation):
            raise ModelError(f"the attribute {name!r} must be of type {kind.__name__}")
    operands = [*inputs, *[None] * len(formals)][: len(formals)]
    given = {*attrs, *(formal.name for formal, x in zip(formals, operands, strict=True) if x)}
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in given:
            raise ModelError(f"its {parameter.name!r} is missing")
    return reader(use, *operands, **attrs)


def _reads(op: str, domain: str = "com.microsoft") -> Callable[[_Reader], _Reader]:
    return lambda reader: CONTRIB_READERS.setdefault(f"{domain}::{op}", reader)


def _lacking(**options: object) -> None:
    """Refuse the first of these inputs and attributes that is in use."""
    for name in (name for name, value in options.items() if value):
        raise UnsupportedError(f"its {name!r} is not supported")


def _plus(b: Builder, x: Value, addend: Value | None) -> Value:
    return b.add("Add", x, addend) if addend else x


@_reads("Gelu")
@_reads("BiasGelu")
def _gelu(use: Use, x: Value, bias: Value | None = None) -> Outputs:
    return [use.builder.add("Gelu", _plus(use.builder, x, bias))]


@_reads("FastGelu")
def _fast_gelu(use: Use, x: Value, bias: Value | None = None) -> Outputs:
    return [use.builder.add("Gelu", _plus(use.builder, x, bias), approximate="tanh")]


@_reads("QuickGelu")
def _quick_gelu(use: Use, x: Value, *, alpha: float = 1.702) -> Outputs:
    return [use.builder.add("Swish", x, alpha=alpha)]


@_reads("SimplifiedLayerNormalization", "ai.onnx")
def _rms_norm(
    use: Use, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Outputs:
    axis = normal_axis(axis, x.rank)
    return [use.builder.add("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)]


@_reads("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    use: Use,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    b = use.builder
    total = b.add("Add", _plus(b, x, bias), skip)
    y = b.add("RMSNormalization", total, gamma, axis=x.rank - 1, epsilon=epsilon)
    return [y, None, None, total]


@_reads("SkipLayerNormalization")
def _skip_layer_norm(
    use: Use,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    b = use.builder
    total = b.add("Add", _plus(b, x, bias), skip)
    y = b.add("LayerNormalization", total, gamma, beta, axis=x.rank - 1, epsilon=epsilon)
    return [y, None, None, total]


@_reads("EmbedLayerNormalization")
def _embed_layer_norm(
    use: Use,
    input_ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Outputs:
    b, (batch, length) = use.builder, input_ids.shape
    positions = b.add("Gather", places, position_ids or counting(b, length))
    total = b.add("Add", b.add("Gather", words, input_ids), positions)
    total = _plus(b, total, segment_ids and b.add("Gather", segments, segment_ids))
    y = b.add("LayerNormalization", total, gamma, beta, axis=2, epsilon=epsilon)
    if mask is None:
        return [y, b.add("ConstantOfShape", shape=(batch,), value=0, dtype=DType.INT32), total]
    ones = converted(b, b.add("Equal", mask, b.scalar(1, mask.dtype)), DType.INT32)
    return [y, b.add("ReduceSum", ones, axes=(1,), keepdims=False), total]


@_reads("RotaryEmbedding")
def _rotary_embedding(
    use: Use,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Outputs:
    _lacking(scale=scale != 1, is_packed_batching=is_packed_batching)
    _lacking(rotary_embedding_dim=rotary_embedding_dim not in (0, 2 * cos.shape[-1]))
    b, positions = use.builder, position_ids
    if positions.rank < 2:  # the first position alone
        positions = b.add("Add", positions, reshaped(b, counting(b, x.shape[-2]), (1, x.shape[-2])))
    if x.rank == 3 and not rotary_embedding_dim:
        num_heads = fixed("number of heads", x.shape[2] // (2 * cos.shape[1]))
    return [_rotated(b, x, cos, sin, positions, interleaved, num_heads)]


def _rotated(
    b: Builder, x: Value, cos: Value, sin: Value, positions: Value, interleaved: int, heads: int = 0
) -> Value:
    return b.add(
        "RotaryEmbedding",
        x,
        *(b.add("Gather", table, positions) for table in (cos, sin)),
        interleaved=flag("interleaved", interleaved),
        num_heads=heads if x.rank == 3 else 0,
        rotary_embedding_dim=2 * fixed("number of angles", cos.shape[1]),
    )


def _cut_up(b: Builder, x: Value, widths: Sequence[Dim]) -> list[Value]:
    """Divide the last axis into parts of these widths."""
    same(x.shape[-1], sum(widths), "the width of the packed q, k and v and the sum of theirs")
    ends = [sum(widths[:n]) for n in range(len(widths) + 1)]
    return [cut(b, x, x.rank - 1, start, end) for start, end in pairwise(ends)]


def _scale_of(q: Value, scale: float) -> float:
    return scale or 1 / math.sqrt(fixed("size of a head", q.shape[3]))


@_reads("Attention")
def _attention(
    use: Use,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple = (),  # type: ignore[type-arg]
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Outputs:
    _lacking(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    b, widths = use.builder, qkv_hidden_sizes or [weights.shape[-1] // 3] * 3
    require_length(3, qkv_hidden_sizes=widths)
    q, k, v = _cut_up(b, _plus(b, b.add("MatMul", x, weights), bias), widths)
    pasts = [b.add("Gather", past, integer(b, n)) for n in range(2)] if past else []
    y, *presents = _multi_head_attention(
        *(use, q, k, v, None, mask_index, attention_bias, *pasts),
        num_heads=num_heads,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    if not any(use.wanted[1:]):
        return [y]
    return [y, b.add("Concat", *(b.add("Unsqueeze", each, axes=(0,)) for each in presents), axis=0)]


@_reads("MultiHeadAttention")
def _multi_head_attention(
    use: Use,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
) -> Outputs:
    if k is None or v is None:
        raise UnsupportedError("its keys or values are packed with another input")
    b, widths = use.builder, [q.shape[-1]] * 2
    biases = _cut_up(b, bias, [*widths, bias.shape[0] - sum(widths)]) if bias else [None] * 3
    q, k, v = (
        x if x.rank == 4 else heads_apart(b, _plus(b, x, addend), num_heads, "num_heads")
        for x, addend in zip((q, k, v), biases, strict=True)
    )
    _lacking(unidirectional=unidirectional and q.shape[2] != k.shape[2])
    if past_key or past_value:
        k, v = b.add("Concat", past_key, k, axis=2), b.add("Concat", past_value, v, axis=2)
    mask = attention_bias
    if key_padding_mask:
        is_seen = _unpadded(b, key_padding_mask, (*q.shape[:3], k.shape[2]))
        penalty = max(mask_filter_value, float(np.finfo(q.dtype.numpy).min))  # -inf could give NaN
        amounts = (b.scalar(amount, q.dtype) for amount in (0, penalty))
        mask = _plus(b, b.add("Where", is_seen, *amounts), mask)
    is_causal = flag("unidirectional", unidirectional)
    y = attend(b, q, k, v, mask, scale=_scale_of(q, scale), is_causal=is_causal)
    return [heads_joined(b, y), k, v]


def _unpadded(b: Builder, mask: Value, scores: Shape) -> Value:
    """Which keys a query sees: from the batches' ends, which their starts may follow, or from a 1
    or a 0 for each key."""
    batch, _, _, keys = scores
    if mask.rank == 1:
        (count,), key, spans = mask.shape, counting(b, keys), converted(b, mask, DType.INT64)
        if count == batch:
            return b.add("Less", key, reshaped(b, spans, (batch, 1, 1, 1)))
        parts = 1 + one_if_at_most(batch + 1, count)
        if count == parts * batch or not isinstance(count - batch, int):
            spans = b.add("Pad", reshaped(b, spans, (parts, batch)), pads=(0, 0, 2 - parts, 0))
            ends, starts = (
                reshaped(b, cut(b, spans, 0, n, n + 1), (batch, 1, 1, 1)) for n in range(2)
            )
            return b.add("And", b.add("LessOrEqual", starts, key), b.add("Less", key, ends))
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"its mask is {mask.type}, which is not supported")
    is_seen = b.add("Greater", mask, b.scalar(0, mask.dtype))
    return b.add("Unsqueeze", is_seen, axes=(1, 2)[: 4 - mask.rank])


@_reads("GroupQueryAttention")
def _group_query_attention(
    use: Use,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> Outputs:
    _lacking(head_sink=head_sink, softcap=softcap, smooth_softmax=smooth_softmax == 1)
    _lacking(qk_output=qk_output, local_window_size=local_window_size == 0)
    if not (seqlens_k and total_sequence_length):
        raise ModelError("it needs seqlens_k and total_sequence_length")
    b, heads, (batch, queries, width) = use.builder, (num_heads, *[kv_num_heads] * 2), q.shape
    parts = [q, k, v] if k and v else _cut_up(b, q, [n * (width // sum(heads)) for n in heads])
    q, k, v = (heads_apart(b, x, n, "num_heads") for x, n in zip(parts, heads, strict=True))
    last = reshaped(b, converted(b, seqlens_k, DType.INT64), (batch,))
    lengths = b.add("Add", last, integer(b, 1))
    # A first prompt may be padded on the right, and is then longer than its length.
    starts = b.add("Max", b.add("Sub", lengths, integer(b, queries)), integer(b, 0))
    if flag("do_rotary", do_rotary):
        if not (cos and sin):
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        positions = b.add("Add", reshaped(b, starts, (batch, 1)), counting(b, queries))
        q, k = (
            _rotated(b, x, cos, sin, position_ids or positions, rotary_interleaved) for x in (q, k)
        )
    if past_key and past_value:
        (total,) = use.known(total_sequence_length)
        if total is None:
            (total,) = use.bind(converted(b, total_sequence_length, DType.INT64))
        length = maximum(total, same(past_key.shape[2], past_value.shape[2], "the caches' lengths"))
        k = b.add("CacheUpdate", past_key, k, starts, axis=2, length=length)
        v = b.add("CacheUpdate", past_value, v, starts, axis=2, length=length)
    if attention_bias:  # it covers only the keys in use
        missing = k.shape[2] - attention_bias.shape[-1]
        attention_bias = b.add("Pad", attention_bias, pads=(*[0] * 7, missing))
    window = max(local_window_size, 0)
    options = {"is_causal": flag("causal", causal), "window": window, "nan_to_zero": window > 0}
    y = attend(b, q, k, v, attention_bias, lengths, scale=_scale_of(q, scale), **options)
    return [heads_joined(b, y), k, v]


@_reads("MatMulNBits")
def _matmul_n_bits(
    use: Use,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,  # noqa: N803 - onnxruntime's name
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Outputs:
    _lacking(g_idx=g_idx, weight_prepacked=weight_prepacked, bits=bits not in WIDTHS)
    if zero_points and zero_points.dtype != DType.UINT8:
        raise UnsupportedError(f"its zero points are {zero_points.dtype}, and not packed")
    require(x.rank > 0 and block_size > 0, f"it cannot multiply {x.type} by blocks of {block_size}")
    b, blocks = use.builder, ceil_div(K, block_size)
    y = b.add(
        "MatMulNBits",
        reshaped(b, x, (*x.shape[:-1], same(x.shape[-1], K, "the depth and K"))),
        reshaped(b, weights, (N, blocks, block_size * bits // 8)),
        reshaped(b, scales, (N, blocks)),
        zero_points and reshaped(b, zero_points, (N, ceil_div(blocks, 8 // bits))),
        bits=bits,
        block_size=block_size,
        rounds_activations=accuracy_level == _INT8_ACCURACY,
    )
    return [_plus(b, y, bias)]


@_reads("GatherBlockQuantized")
def _gather_block_quantized(
    use: Use,
    table: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Outputs:
    b, last = use.builder, table.rank - 1
    _lacking(gather_axis=normal_axis(gather_axis, table.rank), bits=bits not in WIDTHS)
    _lacking(quantize_axis=normal_axis(quantize_axis, table.rank) != last or not last)
    length = fixed("length of a row", table.shape[-1])
    if use.narrow_type:
        bits, table, zero_points = 4, *_packed_again(use, table, zero_points, scales)
    else:
        length *= 8 // bits
    rows = (x and b.add("Gather", x, indices) for x in (table, scales, zero_points))
    return [b.add("DequantizeNBits", *rows, bits=bits, block_size=block_size, length=length)]


def _packed_again(use: Use, table: Value, zeros: Value | None, scales: Value) -> list[Value]:
    """A table of 4-bit integers, and its zero points, as unsigned levels."""
    if not (isinstance(table, Constant) and isinstance(zeros, Constant | None)):
        raise UnsupportedError("its zero points are known only at run time")
    shape = [fixed("number of scales", extent) for extent in scales.shape]
    parts = {"levels": table.data, "zeros": zeros.data if zeros else np.zeros(shape, np.int8)}
    shift = 8 * table.dtype.is_signed
    return [
        use.constant(f"{table.name}.{name}", packed_levels((data + shift).astype(np.uint8), 4))
        for name, data in parts.items()
    ]


ONNXRUNTIME_OPS = QLINEAR_OPS.union(CONTRIB_READERS)
"""All of onnxruntime's own ops that are read as ours, unless a target or a plan wants one whole."""
