"""What the operands and attributes of the layers of neural networks may be."""

import math
from collections.abc import Sequence

from byoc.testing.op_draft import WITH_AXES, OpDraft, Sizes, fills
from byoc.testing.recipe import ValueRange

_IMAGES = (3, 4, 4, 5)


@fills("MatMul", "MatMulInteger")
def _matmul(use: OpDraft) -> None:
    *outer, depth = use.lead(WITH_AXES)
    matrix = (depth, use.size("columns"))
    batch = tuple(outer[:-1])
    use.follow_one_of(1, [matrix, batch + matrix, (2, *matrix), matrix, (depth,)])
    use.follow(2, ())
    use.follow(3, use.pick("spread", [(), matrix[1:]]))


@fills("Gemm")
def _gemm(use: OpDraft) -> None:
    rows, depth = use.lead([2])[:: -1 if use.attr("transA", (False, True)) else 1]
    columns = use.size("columns")
    use.follow(1, (depth, columns)[:: -1 if use.attr("transB", (False, True)) else 1])
    use.follow_one_of(2, [(columns,), (rows, columns), (rows, 1), (), (1, columns)])


@fills("Attention")
def _attention(use: OpDraft) -> None:
    batch, heads, queries, depth = use.lead([4])
    keys = use.size("keys")
    use.require(min(depth, keys) > 0)
    use.follow(1, (batch, heads, keys, depth), ValueRange(-1, 1))
    use.follow(2, (batch, heads, keys, use.pick("width", (depth, 2))))
    masks = [(1, 1, queries, keys), (batch, 1, 1, keys), (batch, heads, queries, keys)]
    use.follow_one_of(3, masks)
    use.attr("scale", (0.5, 0.125))


@fills("Conv")
def _conv(use: OpDraft) -> None:
    use.follow(2, (draw_filters(use),))


@fills("ConvInteger")
def _conv_integer(use: OpDraft) -> None:
    use.follow(3, use.pick("spread", [(), (draw_filters(use),)]))
    use.follow(2, ())


def draw_filters(use: OpDraft) -> int:
    """Draw the window and the weights of a convolution, and return how many filters it has."""
    _, channels, *spatial = use.lead(_IMAGES)
    kernel = _window(use, spatial)
    group = use.attr("group", (1, max(channels, 1), 2))
    filters = use.size("columns") if group == 1 else group * use.pick("multiplier", (1, 2))
    use.follow(1, (filters, channels // group, *kernel))
    return filters


@fills("MaxPool", "AveragePool", "LpPool", "QMaxPool", "QAveragePool")
def _pool(use: OpDraft) -> None:
    use.attr("kernel_shape", [_window(use, use.lead(_IMAGES)[2:], pads_fit_inside=True)])


def _window(use: OpDraft, spatial: Sequence[int], pads_fit_inside: bool = False) -> Sizes:
    """Set the attributes of a sliding window, each even or uneven, and return its extents."""
    rank = len(spatial)
    one, two, three = ((n,) * rank for n in (1, 2, 3))
    kernel = use.attrs.get("kernel_shape") or use.pick("kernel", [one, two, three, (3, *two[1:])])
    use.attr("strides", [one, two, (2, *one[1:])])
    dilations = use.attr("dilations", [one, two, (*one[1:], 2)])
    none = (0,) * rank
    pads = use.attr("pads", [none + none, one + one, none + one, (1, *none[1:], *none)])
    for axis, size in enumerate(spatial):
        before, after = pads[axis], pads[rank + axis]
        span = (kernel[axis] - 1) * dilations[axis] + 1
        use.require(size > 0 and size + before + after >= span)
        use.require(not pads_fit_inside or (max(before, after) < kernel[axis] and size >= span))
    return tuple(kernel)


@fills("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(use: OpDraft) -> None:
    use.lead(_IMAGES)


@fills("LayerNormalization", "RMSNormalization")
def _layer_normalization(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    normalised = shape[use.attr("axis", range(len(shape))[::-1]) :]
    use.follow(1, normalised)
    use.follow(2, normalised)


@fills("BatchNormalization")
def _batch_normalization(use: OpDraft) -> None:
    channels = use.lead((2, 3, 4))[1]
    for position in (1, 2, 3, 4):
        use.follow(position, [channels], ValueRange(0.25, 8) if position == 4 else None)


@fills("InstanceNormalization", "GroupNormalization")
def _group_normalization(use: OpDraft) -> None:
    shape = use.lead(_IMAGES)
    use.require(0 not in shape)
    use.follow(1, shape[1:2])
    use.follow(2, shape[1:2])
    if use.op == "GroupNormalization":
        use.attr("num_groups", (1, 2, shape[1]))


@fills("LRN")
def _local_response_normalization(use: OpDraft) -> None:
    use.lead([4])
    use.attr("size", (3, 1, 5))


@fills("RotaryEmbedding")
def _rotary_embedding(use: OpDraft) -> None:
    batch, _, length, depth = use.lead([4])
    pairs = use.attr("rotary_embedding_dim", (depth - depth % 2, 2)) // 2
    use.require(pairs > 0)
    use.follow(3, (batch, length), ValueRange(0, length, step=1))
    rows = (length + 1,) if use.inputs[3:] else (batch, length)
    for position in (1, 2):
        use.follow(position, (*rows, pairs), ValueRange(-1, 1))


@fills("Einsum")
def _einsum(use: OpDraft) -> None:
    depth, columns = use.lead((2, 3))[-1], use.size("columns")
    use.follow(1, (columns, depth))
    use.follow(2, (columns, 2))
    use.attr("equation", [("...ij->...j", "...ij,kj->...ki", "...ij,kj,kl")[len(use.inputs) - 1]])


@fills("ConvTranspose")
def _conv_transpose(use: OpDraft) -> None:
    _, channels, *spatial = use.lead(_IMAGES)
    kernel = _window(use, spatial, pads_fit_inside=True)
    group, filters = use.attr("group", (1, max(channels, 1), 2)), use.pick("filters", (3, 1, 9))
    use.attr("output_padding", [(0,) * len(kernel), tuple(n - 1 for n in use.attrs["strides"])])
    use.follow(1, (channels, filters, *kernel))
    use.follow(2, (filters * group,))


@fills("Col2Im")
def _col2im(use: OpDraft) -> None:
    _, rows, blocks = use.lead([3])
    taps, _ = use.attr("block_shape", [(rows, 1), (1, 1)])
    stride, dilation = (use.attr(name, [(1, 1), (2, 1)])[0] for name in ("strides", "dilations"))
    use.attr("pads", [(0,) * 4])
    use.require(min(taps, blocks) > 0)
    use.attr("image_shape", [((blocks - 1) * stride + (taps - 1) * dilation + 1, 1)])


@fills("DeformConv")
def _deform_conv(use: OpDraft) -> None:
    batch, _, *spatial = use.lead([4])
    kernel = use.attr("kernel_shape", [(2, 2), (1, 1), (3, 2)])
    use.follow(3, (draw_filters(use),))
    del use.attrs["kernel_shape"]
    strides, dilations, pads = (use.attrs[name] for name in ("strides", "dilations", "pads"))
    positions = [
        (size + pads[i] + pads[2 + i] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i, size in enumerate(spatial)
    ]
    use.follow(2, (batch, 2 * math.prod(kernel), *positions), ValueRange(-2, 2))
    use.follow(4, (batch, math.prod(kernel), *positions), ValueRange(0, 1))


@fills("GridSample")
def _grid_sample(use: OpDraft) -> None:
    shape = use.lead([4])
    use.require(0 not in shape and use.dtype.is_float)
    use.follow(1, (shape[0], 2, use.size("columns"), 2), ValueRange(-1.5, 1.5))
    use.attr("mode", ("linear", "nearest", "cubic"))
    use.attr("padding_mode", ("zeros", "border", "reflection"))


@fills("AffineGrid")
def _affine_grid(use: OpDraft) -> None:
    batch = use.size("rows")
    use.lead_with((batch, 2, 3))
    use.attr("size", [(batch, 1, 4, 2), (batch, 3, 2, 8)])


@fills("RoiAlign")
def _roi_align(use: OpDraft) -> None:
    shape, boxes = use.lead([4]), use.size("columns")
    use.require(0 not in shape)
    use.follow(1, (boxes, 4), ValueRange(0, 4))
    use.follow(2, (boxes,), ValueRange(0, shape[0] - 1, step=1))
    use.attr("mode", ("avg", "max"))
    for name in ("sampling_ratio", "output_height", "output_width"):
        use.attr(name, (2, 1))
