"""Pooling. `pads` holds all the starts, then all the ends. `ceil_mode` is set only where it
may change the shape."""

from collections.abc import Callable, Sequence
from typing import Any

from core_ir.builder import Builder
from core_ir.compute import Combiner, Tensor, cast, compute, pointwise, reduce, widened
from core_ir.dim import Dim, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, identity_of
from core_ir.graph import Value
from core_ir.op import primitive
from core_ir.ops._checks import require, require_channels, require_kind, require_length
from core_ir.ops._common import counting, integer, raised, reshaped
from core_ir.ops._window import Slide, counted_taps, pooled_shape, read_window, slides, under_window
from core_ir.ops.reduction import largest, mean, total
from core_ir.spelling import Results, Use, flag, reads
from core_ir.types import Shape


@primitive("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. ONNX's `Indices` come from Gather and ArgMax."""
    return _pooled("max", x, slides(x, kernel_shape, strides, dilations, pads), ceil_mode)


@primitive("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """The mean of each window. What `ceil_mode` adds beyond the pads is never counted, as in
    onnxruntime and PyTorch."""
    require_kind("f", x)
    window = slides(x, kernel_shape, strides, dilations, pads)
    sums = _pooled("add", widened(x), window, ceil_mode)

    def element(*index: Dim) -> Expr:
        return sums[index] / counted_taps(window, index[2:], count_include_pad)

    return cast(compute(sums.shape, element), x.dtype)


@primitive("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[Dim, ...],
    ceil_mode: bool = False,
    p: int = 2,
) -> Tensor:
    """The p-norm of each window."""
    window = slides(x, kernel_shape, strides, dilations, pads)
    return _norm(x, p, lambda powers: _pooled("add", powers, window, ceil_mode))


def _norm(x: Tensor, p: int, summed: Callable[[Tensor], Tensor]) -> Tensor:
    require_kind("f", x)
    require(p > 0, f"p must be 1 or more, not {p}")
    sums = summed(pointwise(lambda e: raised(abs(e), p), widened(x)))
    return cast(pointwise(lambda e: raised(e, 1 / p), sums), x.dtype)


def _pooled(combiner: Combiner, x: Tensor, window: Sequence[Slide], ceil_mode: bool) -> Tensor:
    def element(n: Dim, c: Dim, *position: Dim) -> Expr:
        def term(*tap: Dim) -> Expr:
            at = under_window(window, position, tap)
            return x.read((n, c, *at), outside=identity_of(combiner, x.dtype))

        return reduce(combiner, [slide.taps for slide in window], term)

    return compute(pooled_shape(x, window, ceil_mode), element)


@reads("MaxPool", "AveragePool", "LpPool")
def _read_pool(
    use: Use, x: Value, *, kernel_shape: tuple[int, ...], ceil_mode: int = 0, **attrs: Any
) -> Results:
    is_column_major = flag("storage_order", attrs.pop("storage_order", 0))
    own = {name: attrs.pop(name) for name in ("count_include_pad", "p") if name in attrs}
    explicit = read_window(x, kernel_shape, **attrs)
    window = slides(x, kernel_shape, **explicit)
    positions = [slide.positions(flag("ceil_mode", ceil_mode)) for slide in window]
    if 0 in positions:
        raise UnsupportedError(f"its window does not fit in {x.type}")
    matters = positions != [slide.positions() for slide in window]
    if matters and own.get("count_include_pad") and any(s.dilation > 1 for s in window):
        # Without dilation they differ too, but PyTorch, which writes such models, settles it.
        raise UnsupportedError("ONNX and onnxruntime divide its last window differently")
    (pooled,) = use.emit(x, kernel_shape=kernel_shape, ceil_mode=matters, **explicit, **own)
    if not any(use.wanted[1:]):
        return pooled
    return pooled, _indices_of_largest(use.builder, x, window, positions, is_column_major)


@reads("MaxUnpool")
def _read_max_unpool(
    use: Use,
    x: Value,
    indices: Value,
    *,
    kernel_shape: Shape,
    output_shape: Shape = (),
    **attrs: Any,
) -> Results:
    """A ScatterElements into zeros."""
    window = slides(x, kernel_shape, **read_window(x, kernel_shape, **attrs))
    shape = output_shape or (*x.shape[:2], *(slide.spread for slide in window))
    require_length(x.rank, output_shape=shape)
    b = use.builder
    zeros = b.add("ConstantOfShape", shape=(product(shape),), value=0.0, dtype=x.dtype)
    indices, values = (reshaped(b, operand, (x.type.size,)) for operand in (indices, x))
    return reshaped(b, b.add("ScatterElements", zeros, indices, values), shape)


@primitive("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    """The mean over every axis after the batch and the channels."""
    return cast(mean(x, _spatial_axes(x)), x.dtype)


@primitive("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    """The largest element over every axis after the batch and the channels."""
    return largest(x, _spatial_axes(x))


@primitive("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    """The p-norm over every axis after the batch and the channels."""
    return _norm(x, p, lambda powers: total(powers, _spatial_axes(x)))


def _spatial_axes(x: Tensor) -> range:
    require_channels(x)
    return range(2, x.rank)


def _indices_of_largest(
    b: Builder, x: Value, window: Sequence[Slide], positions: Sequence[Dim], is_column_major: bool
) -> Value:
    """MaxPool's second output: where in all of `x` the first largest element of each window is.

    It is made of other ops, so that a backend's MaxPool has only the first output.
    """
    batch, channels, *sizes = x.shape
    rank, planes = len(window), batch * channels
    covered = [
        _covered(
            b, slide, counting(b, count, 2 * rank - axis), counting(b, slide.taps, rank - axis)
        )
        for axis, (slide, count) in enumerate(zip(window, positions, strict=True))
    ]
    windows = (product(positions), product(slide.taps for slide in window))

    def offsets(axes: Sequence[int]) -> Value:
        total = covered[axes[0]]
        for axis in axes[1:]:
            total = b.add("Add", _times(b, total, sizes[axis]), covered[axis])
        return reshaped(b, total, windows)

    row_major = offsets(range(rank))
    taps = b.add("Gather", reshaped(b, x, (planes, product(sizes))), row_major, axis=1)
    reported = offsets(range(rank)[::-1]) if is_column_major else row_major
    candidates = b.add("Expand", reported, shape=(planes, *windows))
    found = b.add("GatherElements", candidates, b.add("ArgMax", taps, axis=2), axis=2)
    found = b.add("Add", found, _times(b, counting(b, planes, 3), product(sizes)))
    shape: Shape = (batch, channels, *positions)
    return reshaped(b, found, shape)


def _covered(b: Builder, slide: Slide, position: Value, tap: Value) -> Value:
    """The index under each tap. One that lies on padding repeats the window's first element."""
    start = b.add("Sub", _times(b, position, slide.stride), integer(b, slide.before))
    first = b.add("Max", start, b.add("Mod", start, integer(b, slide.dilation)))
    at = b.add("Max", b.add("Add", start, _times(b, tap, slide.dilation)), first)
    return b.add("Where", b.add("Less", at, integer(b, slide.size)), at, first)


def _times(b: Builder, x: Value, factor: Dim) -> Value:
    return b.add("Mul", x, integer(b, factor))
