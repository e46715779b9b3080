"""Ops that spread each element over a window, and add up where windows overlap."""

import math
from collections.abc import Sequence
from typing import Any

from core_ir.compute import Placeholder, Tensor, cast, compute, reduce, reshape, widened
from core_ir.dim import Dim, ceil_div, maximum, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr
from core_ir.graph import Value
from core_ir.op import primitive
from core_ir.ops._checks import require, require_kind, require_length
from core_ir.ops._window import Slide, read_kernel, read_window, slides, split_pads
from core_ir.ops.linear import biased
from core_ir.shapes import same, unflatten
from core_ir.spelling import Results, Use, reads
from core_ir.types import Shape, TensorType


@primitive("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    output_padding: tuple[Dim, ...],
    group: int = 1,
) -> Tensor:
    """The transpose of Conv. `pads` crop the result, and `output_padding` lengthens its ends. It
    is one matrix product, with no zeros between the inputs, and then Col2Im's sums."""
    require_kind("f", x, w, bias)
    inward = slides(x, w.shape[2:], strides, dilations, pads)
    require_length(len(inward), output_padding=output_padding)
    require(group > 0, f"group must be 1 or more, not {group}")
    batch, channels, *positions = x.shape
    _, filters, *kernel = w.shape
    same(channels, w.shape[0], "the channels of the input and of the weights")
    same(channels % group, 0, "the channels left over by the groups and zero")
    depth, source, weights = channels // group, widened(x), widened(w)

    def column(g: Dim, c: Dim, k: Dim) -> Expr:
        *tap, m = unflatten(k, (*kernel, filters))
        return weights[g * depth + c, m, *tap]

    columns = compute((group, depth, product(kernel) * filters), column)

    def element(n: Dim, g: Dim, *rest: Dim) -> Expr:
        *at, k = rest
        return reduce("add", [depth], lambda c: source[n, g * depth + c, *at] * columns[g, c, k])

    products = compute((batch, group, *positions, columns.shape[2]), element)
    patches = reshape(products, (batch, group, *positions, *kernel, filters))
    sizes = [s.spread + extra for s, extra in zip(inward, output_padding, strict=True)]
    return cast(biased(_overlapped(patches, inward, sizes), bias), x.dtype)


@reads("ConvTranspose")
def _read_conv_transpose(
    use: Use,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    auto_pad: str,
    kernel_shape: Shape = (),
    output_padding: tuple[int, ...] = (),
    output_shape: Shape = (),
    **given: Any,
) -> Results:
    kernel, is_same = read_kernel(w, kernel_shape), auto_pad.startswith("SAME")
    is_implied = is_same or bool(output_shape)
    attrs = read_window(x, kernel, auto_pad="VALID" if is_implied else auto_pad, **given)
    window = slides(x, kernel, **attrs)
    extras: Shape = output_padding or (0,) * len(kernel)
    require_length(len(window), output_padding=extras)
    require(min(output_padding, default=0) >= 0, "output_padding cannot be below 0")
    if is_implied:
        if use.opset < 11 and is_same:
            raise UnsupportedError("before opset 11, ONNX pads it on the other side from runtimes")
        sizes = output_shape[-len(window) :] or [s.size * s.stride for s in window]
        require_length(len(window), output_shape=sizes)
        excess = [s.spread + e - n for s, e, n in zip(window, extras, sizes, strict=True)]
        cropped = [maximum(n, 0) for n in excess]
        attrs["pads"] = split_pads(cropped, auto_pad)
        if output_shape:
            # Spelled so that it cancels against the pads, even where sizes are open.
            extras = tuple(e + c - n for e, c, n in zip(extras, cropped, excess, strict=True))
        elif cropped != excess:
            raise UnsupportedError("ONNX and onnxruntime give its result different shapes")
    return use.emit(x, w, bias, group=group, output_padding=extras, **attrs)


@primitive("Col2Im")
def col2im(
    x: Tensor,
    *,
    image_shape: tuple[Dim, ...],
    block_shape: tuple[Dim, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
) -> Tensor:
    """Add blocks into an image. `x` is [batch, channels * a block's elements, blocks]."""
    require_kind("iuf", x)
    require(x.rank == 3, f"expected an input with three axes, not {x.type}")
    image = Placeholder(TensorType(x.dtype, (1, 1, *image_shape)))
    window = slides(image, block_shape, strides, dilations, pads)
    batch, channels = x.shape[0], x.shape[1] // product(block_shape)
    positions, rank = [slide.positions() for slide in window], len(window)
    same(x.shape[2], product(positions), "the numbers of blocks given and of those that fit")
    blocks = reshape(widened(x), (batch, channels, *block_shape, *positions))
    patches = compute(
        (batch, 1, *positions, *block_shape, channels),
        lambda n, _, *rest: blocks[n, rest[-1], *rest[rank:-1], *rest[:rank]],
    )
    return cast(_overlapped(patches, window, image_shape), x.dtype)


@reads("Col2Im")
def _read_col2im(
    use: Use, x: Value, *, image_shape: Shape, block_shape: Shape, **window: Any
) -> Results:
    explicit = read_window(x, block_shape, **window)
    return use.emit(x, image_shape=image_shape, block_shape=block_shape, **explicit)


def _overlapped(patches: Tensor, window: Sequence[Slide], sizes: Sequence[Dim]) -> Tensor:
    """Overlap-add [batch, groups, *positions, *taps, channels] as [batch, all channels, *sizes].

    Each element gathers from the few taps that can fall on it.
    """
    batch, groups, *_, channels = patches.shape

    def element(n: Dim, g: Dim, c: Dim, *index: Dim) -> Expr:
        def term(*number: Dim) -> Expr:
            positions, taps = zip(*map(_source, window, index, number), strict=True)
            return patches.read((n, g, *positions, *taps, c), outside=0)

        return reduce("add", [ceil_div(slide.taps, _period(slide)) for slide in window], term)

    sums = compute((batch, groups, channels, *sizes), element)
    return reshape(sums, (batch, groups * channels, *sizes))


def _period(slide: Slide) -> int:
    """How many taps apart those are that fall on one element."""
    return slide.stride // math.gcd(slide.stride, slide.dilation)


def _source(slide: Slide, index: Dim, number: Dim) -> tuple[Dim, Dim]:
    """Solution `number` of `slide.at(position, tap) == index`. It may be out of range."""
    period = _period(slide)
    unit = slide.stride // period
    target = index + slide.before
    tap = target // unit * pow(slide.dilation // unit, -1, period) % period + number * period
    position = (target - tap * slide.dilation) // slide.stride
    return position, tap + target % unit * slide.taps  # no tap falls between multiples of `unit`
