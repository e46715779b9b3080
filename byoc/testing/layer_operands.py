"""What the operands and attributes of the layers of neural networks may be."""

import math
from collections.abc import Sequence

from byoc.testing.op_draft import WITH_AXES, OpDraft, Sizes, fills
from byoc.testing.recipe import ValueRange
from core_ir.ops.quantisation import FLOAT8_FORMATS

_IMAGES = (3, 4, 4, 5)
_BYTES = ValueRange(0, 255, step=1)


@fills("MatMul", "MatMulInteger")
def _draw_matmul(draft: OpDraft) -> None:
    *outer, depth = draft.lead(WITH_AXES)
    matrix = (depth, draft.size("columns"))
    batch = tuple(outer[:-1])
    draft.follow_one_of(1, [matrix, batch + matrix, (2, *matrix), matrix, (depth,)])
    draft.follow(2, ())
    draft.follow(3, draft.pick("spread", [(), matrix[1:]]))


@fills("Gemm")
def _draw_gemm(draft: OpDraft) -> None:
    rows, depth = draft.lead([2])[:: -1 if draft.attr("transA", (False, True)) else 1]
    columns = draft.size("columns")
    draft.follow(1, (depth, columns)[:: -1 if draft.attr("transB", (False, True)) else 1])
    draft.follow_one_of(2, [(columns,), (rows, columns), (rows, 1), (), (1, columns)])


@fills("Attention", "GroupQueryAttention")
def _draw_attention(draft: OpDraft) -> None:
    batch, heads, queries, depth = draft.lead([4])
    keys, groups = draft.size("keys"), heads
    draft.require(min(depth, keys) > 0)
    if draft.op == "GroupQueryAttention":
        groups = draft.pick("groups", (min(heads, 1), heads))
        draft.attr("window", (0, 2) if draft.attr("is_causal", (True, False)) else (0,))
        draft.follow(4, (batch,), ValueRange(1, keys, step=1))
    draft.follow(1, (batch, groups, keys, depth), ValueRange(-1, 1))
    draft.follow(2, (batch, groups, keys, draft.pick("width", (depth, 2))))
    masks = [(1, 1, queries, keys), (batch, 1, 1, keys), (batch, heads, queries, keys)]
    draft.follow_one_of(3, masks)
    draft.attr("scale", (0.5, 0.125))


@fills("CacheUpdate")
def _draw_cache_update(draft: OpDraft) -> None:
    batch, heads, past, depth = draft.lead([4])
    new = draft.pick("rows", (1, 2))
    draft.require(draft.attr("axis", [2]) == 2 and draft.attr("length", [past + new]) >= past + new)
    draft.follow(1, (batch, heads, new, depth))
    draft.follow(2, (batch,), ValueRange(0, past, step=1))


@fills("DequantizeFloat8")
def _draw_float8(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES, span=ValueRange(0, 100, step=1))
    draft.attr("kind", list(FLOAT8_FORMATS))
    draft.follow_one_of(1, [(), (shape[draft.attr("axis", range(len(shape)))],)])


@fills("MatMulNBits", "DequantizeNBits")
def _draw_levels(draft: OpDraft) -> None:
    *outer, last = draft.lead(WITH_AXES)
    bits, size = draft.attr("bits", (4, 8, 2)), draft.attr("block_size", (16, 4, 32))
    is_product = draft.op == "MatMulNBits"
    length = last if is_product else draft.attr("length", [last * 8 // bits])
    rows, blocks = [draft.size("columns")] if is_product else outer, -(-length // size)
    if is_product:
        draft.follow(1, (*rows, blocks, size * bits // 8), _BYTES)
    draft.follow(1 + is_product, (*rows, blocks), ValueRange(-1 / 8, 1 / 8))
    draft.follow(2 + is_product, (*rows, -(-blocks * bits // 8)), _BYTES)


@fills("Conv")
def _draw_conv(draft: OpDraft) -> None:
    draft.follow(2, (draw_filters(draft),))


@fills("ConvInteger")
def _draw_conv_integer(draft: OpDraft) -> None:
    draft.follow(3, draft.pick("spread", [(), (draw_filters(draft),)]))
    draft.follow(2, ())


def draw_filters(draft: OpDraft) -> int:
    """Draw the window and the weights of a convolution, and return how many filters it has."""
    _, channels, *spatial = draft.lead(_IMAGES)
    kernel = _window(draft, spatial)
    group = draft.attr("group", (1, max(channels, 1), 2))
    filters = draft.size("columns") if group == 1 else group * draft.pick("multiplier", (1, 2))
    draft.follow(1, (filters, channels // group, *kernel))
    return filters


@fills("MaxPool", "AveragePool", "LpPool", "QMaxPool", "QAveragePool")
def _draw_pool(draft: OpDraft) -> None:
    draft.attr("kernel_shape", [_window(draft, draft.lead(_IMAGES)[2:], pads_fit_inside=True)])


def _window(draft: OpDraft, spatial: Sequence[int], pads_fit_inside: bool = False) -> Sizes:
    """Set the attributes of a sliding window, each even or uneven, and return its extents."""
    rank = len(spatial)
    one, two, three = ((n,) * rank for n in (1, 2, 3))
    kernels = [one, two, three, (3, *two[1:])]
    kernel = draft.attrs.get("kernel_shape") or draft.pick("kernel", kernels)
    draft.attr("strides", [one, two, (2, *one[1:])])
    dilations = draft.attr("dilations", [one, two, (*one[1:], 2)])
    none = (0,) * rank
    pads = draft.attr("pads", [none + none, one + one, none + one, (1, *none[1:], *none)])
    for axis, size in enumerate(spatial):
        before, after = pads[axis], pads[rank + axis]
        span = (kernel[axis] - 1) * dilations[axis] + 1
        draft.require(size > 0 and size + before + after >= span)
        draft.require(not pads_fit_inside or (max(before, after) < kernel[axis] and size >= span))
    return tuple(kernel)


@fills("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _draw_global_pool(draft: OpDraft) -> None:
    draft.lead(_IMAGES)


@fills("LayerNormalization", "RMSNormalization")
def _draw_layer_normalization(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    normalised = shape[draft.attr("axis", range(len(shape))[::-1]) :]
    draft.follow(1, normalised)
    draft.follow(2, normalised)


@fills("BatchNormalization")
def _draw_batch_normalization(draft: OpDraft) -> None:
    channels = draft.lead((2, 3, 4))[1]
    for position in (1, 2, 3, 4):
        draft.follow(position, [channels], ValueRange(0.25, 8) if position == 4 else None)


@fills("InstanceNormalization", "GroupNormalization")
def _draw_group_normalization(draft: OpDraft) -> None:
    shape = draft.lead(_IMAGES)
    draft.require(0 not in shape)
    draft.follow(1, shape[1:2])
    draft.follow(2, shape[1:2])
    if draft.op == "GroupNormalization":
        draft.attr("num_groups", (1, 2, shape[1]))


@fills("LRN")
def _draw_local_response_normalization(draft: OpDraft) -> None:
    draft.lead([4])
    draft.attr("size", (3, 1, 5))


@fills("RotaryEmbedding")
def _draw_rotary_embedding(draft: OpDraft) -> None:
    batch, _, length, depth = draft.lead([4])
    pairs = draft.attr("rotary_embedding_dim", (depth - depth % 2, 2)) // 2
    draft.require(pairs > 0)
    draft.follow(3, (batch, length), ValueRange(0, length, step=1))
    rows = (length + 1,) if draft.inputs[3:] else (batch, length)
    for position in (1, 2):
        draft.follow(position, (*rows, pairs), ValueRange(-1, 1))


@fills("Einsum")
def _draw_einsum(draft: OpDraft) -> None:
    depth, columns = draft.lead((2, 3))[-1], draft.size("columns")
    draft.follow(1, (columns, depth))
    draft.follow(2, (columns, 2))
    equations = ("...ij->...j", "...ij,kj->...ki", "...ij,kj,kl")
    draft.attr("equation", [equations[len(draft.inputs) - 1]])


@fills("ConvTranspose")
def _draw_conv_transpose(draft: OpDraft) -> None:
    _, channels, *spatial = draft.lead(_IMAGES)
    kernel = _window(draft, spatial, pads_fit_inside=True)
    group, filters = draft.attr("group", (1, max(channels, 1), 2)), draft.pick("filters", (3, 1, 9))
    draft.attr("output_padding", [(0,) * len(kernel), tuple(n - 1 for n in draft.attrs["strides"])])
    draft.follow(1, (channels, filters, *kernel))
    draft.follow(2, (filters * group,))


@fills("Col2Im")
def _draw_col2im(draft: OpDraft) -> None:
    _, rows, blocks = draft.lead([3])
    taps, _ = draft.attr("block_shape", [(rows, 1), (1, 1)])
    stride, dilation = (draft.attr(name, [(1, 1), (2, 1)])[0] for name in ("strides", "dilations"))
    draft.attr("pads", [(0,) * 4])
    draft.require(min(taps, blocks) > 0)
    draft.attr("image_shape", [((blocks - 1) * stride + (taps - 1) * dilation + 1, 1)])


@fills("DeformConv")
def _draw_deform_conv(draft: OpDraft) -> None:
    batch, _, *spatial = draft.lead([4])
    kernel = draft.attr("kernel_shape", [(2, 2), (1, 1), (3, 2)])
    draft.follow(3, (draw_filters(draft),))
    del draft.attrs["kernel_shape"]
    strides, dilations, pads = (draft.attrs[name] for name in ("strides", "dilations", "pads"))
    positions = [
        (size + pads[i] + pads[2 + i] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i, size in enumerate(spatial)
    ]
    draft.follow(2, (batch, 2 * math.prod(kernel), *positions), ValueRange(-2, 2))
    draft.follow(4, (batch, math.prod(kernel), *positions), ValueRange(0, 1))


@fills("GridSample")
def _draw_grid_sample(draft: OpDraft) -> None:
    shape = draft.lead([4])
    draft.require(0 not in shape and draft.dtype.is_float)
    draft.follow(1, (shape[0], 2, draft.size("columns"), 2), ValueRange(-1.5, 1.5))
    draft.attr("mode", ("linear", "nearest", "cubic"))
    draft.attr("padding_mode", ("zeros", "border", "reflection"))


@fills("AffineGrid")
def _draw_affine_grid(draft: OpDraft) -> None:
    batch = draft.size("rows")
    draft.lead_with((batch, 2, 3))
    draft.attr("size", [(batch, 1, 4, 2), (batch, 3, 2, 8)])


@fills("RoiAlign")
def _draw_roi_align(draft: OpDraft) -> None:
    shape, boxes = draft.lead([4]), draft.size("columns")
    draft.require(0 not in shape)
    draft.follow(1, (boxes, 4), ValueRange(0, 4))
    draft.follow(2, (boxes,), ValueRange(0, shape[0] - 1, step=1))
    draft.attr("mode", ("avg", "max"))
    for name in ("sampling_ratio", "output_height", "output_width"):
        draft.attr(name, (2, 1))
