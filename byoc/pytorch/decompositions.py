"""The ops that are spelled out for PyTorch's exporter, which lacks them or gets them wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from byoc.frontend.pytorch import corrections

_KEY_PADDING = 1
"""The kind of mask that is [batch, keys]. The others broadcast against the scores as they are."""


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor]:
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*each).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for each in projections
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_kind == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (is_gelu, is_norm_first, epsilon) = rest[:4], rest[4:7]
    norms, (up, down) = (rest[7:9], rest[9:11]), (rest[11:13], rest[13:15])
    mask, mask_kind = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        operands: Any = (y, y, y, width, heads, *projections, mask, False, True, mask_kind)
        return _multi_head_attention(*operands)[0]

    def feed_forward(y: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    def normalised(y: Tensor, norm: Sequence[Tensor]) -> Tensor:
        return functional.layer_norm(y, (width,), *norm, epsilon)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        x = x + block(normalised(x, norm)) if is_norm_first else normalised(x + block(x), norm)
    return x


DECOMPOSITIONS = {
    **corrections(),
    # `torch.nn`'s transformer layers call these for inference.
    torch.ops.aten._native_multi_head_attention.default: _multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
