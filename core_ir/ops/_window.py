"""The sliding window of convolutions and pools."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from core_ir.compute import Tensor, compute, reshape
from core_ir.dim import Dim, ceil_div, maximum, minimum, product
from core_ir.expr import Expr
from core_ir.ops._checks import require, require_choice, require_length
from core_ir.shapes import same
from core_ir.types import Shape, Typed


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    size: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def span(self) -> Dim:
        """The extent that one window covers, with its dilation."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def spread(self) -> Dim:
        """The extent of a transposed convolution's result: a window for each element, less pads."""
        return (self.size - 1) * self.stride + self.span - self.before - self.after

    def positions(self, ceil_mode: bool = False) -> Dim:
        """How many windows fit. With `ceil_mode` the last may overhang, if it starts on data."""
        slack = self.size + self.before + self.after - self.span
        if not ceil_mode:
            return slack // self.stride + 1
        starts_on_data = ceil_div(self.size + self.before, self.stride)
        return minimum(ceil_div(slack, self.stride) + 1, starts_on_data)

    def at(self, position: Dim, tap: Dim) -> Dim:
        """The input index that a tap of a window lies on."""
        return position * self.stride + tap * self.dilation - self.before

    def counted(self, position: Dim, with_pads: bool) -> Dim:
        """How many taps of a window lie on the data, or on that and its pads."""
        ends = (-self.before, self.size + self.after) if with_pads else (0, self.size)
        first, last = (ceil_div(end - self.at(position, 0), self.dilation) for end in ends)
        return minimum(last, self.taps) - maximum(first, 0)


def slides(
    x: Typed, kernel: Shape, strides: Sequence[int], dilations: Sequence[int], pads: Shape
) -> list[Slide]:
    """A slide for each axis of `x` after the batch and the channels."""
    require(x.rank >= 3, f"expected a batch, channels and at least one more axis, not {x.type}")
    rank = x.rank - 2
    require_length(rank, kernel=kernel, strides=strides, dilations=dilations)
    require_length(2 * rank, pads=pads)
    for name, values, least in (
        ("kernel", kernel, 1),
        ("strides", strides, 1),
        ("dilations", dilations, 1),
        ("pads", pads, 0),
    ):
        too_small = any(isinstance(value, int) and value < least for value in values)
        require(not too_small, f"{name} must be {least} or more, not {list(values)}")
    return list(map(Slide, x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))


def under_window(window: Sequence[Slide], position: Shape, tap: Shape) -> Shape:
    """The input index that a tap of the window at `position` lies on."""
    return tuple(map(Slide.at, window, position, tap))


def counted_taps(window: Sequence[Slide], position: Shape, with_pads: bool) -> Dim:
    return product(slide.counted(at, with_pads) for slide, at in zip(window, position, strict=True))


def convolution_window(
    x: Typed, w: Typed, strides: Sequence[int], dilations: Sequence[int], pads: Shape, group: int
) -> list[Slide]:
    """The slides of a convolution, whose weights must fit the channels of `x`."""
    window = slides(x, w.shape[2:], strides, dilations, pads)
    filters, depth, *_ = w.shape
    require(group > 0, f"group must be 1 or more, not {group}")
    same(x.shape[1], depth * group, "the channels of the input and of the weights")
    same(filters % group, 0, "the filters left over by the groups and zero")
    return window


def convolved(
    x: Typed, filters: Dim, group: int, window: Sequence[Slide], element: Callable[..., Expr]
) -> Tensor:
    """A convolution's result, from `element(batch, group, filter in that group, *position)`."""
    batch, extents = x.shape[0], [slide.positions() for slide in window]
    grouped = compute((batch, group, filters // group, *extents), element)
    return reshape(grouped, (batch, filters, *extents))


def pooled_shape(x: Typed, window: Sequence[Slide], ceil_mode: bool) -> Shape:
    return (*x.shape[:2], *(slide.positions(ceil_mode) for slide in window))


def read_window(
    x: Typed,
    kernel: Shape,
    *,
    auto_pad: str = "NOTSET",
    strides: tuple[int, ...] = (),
    dilations: tuple[int, ...] = (),
    pads: Shape = (),
) -> dict[str, Any]:
    """ONNX's attributes of a window, with every default and `auto_pad` made explicit."""
    require_choice(
        "auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    )
    ones = (1,) * len(kernel)
    strides, dilations = strides or ones, dilations or ones
    if not pads or auto_pad not in ("", "NOTSET"):
        pads = (0, 0) * len(kernel)
    if auto_pad.startswith("SAME"):
        needed = [
            maximum((ceil_div(s.size, s.stride) - 1) * s.stride + s.span - s.size, 0)
            for s in slides(x, kernel, strides, dilations, pads)
        ]
        pads = split_pads(needed, auto_pad)
    return {"strides": strides, "dilations": dilations, "pads": pads}


def read_kernel(w: Typed, kernel_shape: Shape) -> Shape:
    """The window of a convolution's weights, which ONNX may state a second time."""
    require(
        kernel_shape in ((), w.shape[2:]) or not w.type.is_static,
        f"kernel_shape is {list(kernel_shape)}, but the weights are {w.type}",
    )
    return w.shape[2:]


def read_convolution(
    x: Typed, w: Typed, *, group: int, kernel_shape: Shape = (), **window: Any
) -> dict[str, Any]:
    """ONNX's attributes of a convolution, as ours."""
    return {"group": group, **read_window(x, read_kernel(w, kernel_shape), **window)}


def split_pads(totals: Sequence[Dim], auto_pad: str) -> Shape:
    """Split each axis's padding between its ends. An odd one goes first, unless "SAME_UPPER"."""
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (*less, *more) if auto_pad == "SAME_UPPER" else (*more, *less)
