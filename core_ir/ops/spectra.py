"""Spectra. A last axis of 2 holds real and imaginary parts, and one of 1 a real signal.

Transforms are worked in float64, in `n log n` time at any length. One that is symbolic, or has a
prime factor over 64, takes sequential loops, which stay off a GPU.
"""

from collections.abc import Sequence
from typing import Any

from core_ir.compute import Tensor, compute, reshape
from core_ir.dim import Dim, minimum, product
from core_ir.expr import Expr, apply, as_expr, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import (
    only,
    require,
    require_at_most,
    require_axes,
    require_kind,
    require_positive,
)
from core_ir.ops._common import converted, replaced, reshaped
from core_ir.ops._fft import WIDE, fft
from core_ir.shapes import flatten, normal_axis, same, unflatten
from core_ir.spelling import Contents, Results, Use, fixed, reads, reads_computed, writes
from core_ir.types import DType


@primitive("DFT")
def dft(
    x: Tensor, *, axis: int, dft_length: Dim, inverse: bool = False, onesided: bool = False
) -> Tensor:
    """The Fourier transform along an axis, cut or padded with zeros to `dft_length`. `onesided`
    leaves out the mirrored half of the spectrum of a real signal."""
    require_kind("f", x)
    require_axes([axis], x.rank - 1)
    require(x.shape[-1] in (1, 2), f"the last axis of {x.type} must be 1 or 2")
    require_positive(dft_length, "dft_length")
    others, half = (*x.shape[:axis], *x.shape[axis + 1 : -1]), dft_length // 2 + 1
    is_mirrored = inverse and onesided

    def sample(signal: Dim, part: Dim, t: Dim) -> Expr:
        rest = unflatten(signal, others)
        source = minimum(t, dft_length - t) if is_mirrored else t
        value = x.read((*rest[:axis], source, *rest[axis:], part), outside=0).cast(WIDE)
        is_conjugated = as_expr(part).eq(1) & (as_expr(t) >= half)
        return select(is_conjugated, -value, value) if is_mirrored else value

    spectrum = fft(sample, product(others), dft_length, inverse)

    def element(*index: Dim) -> Expr:
        signal = flatten((*index[:axis], *index[axis + 1 : -1]), others)
        value = spectrum(signal, index[-1], index[axis])
        return (value / dft_length if inverse else value).cast(x.dtype)

    shape = replaced(x.shape[:-1], axis, half if onesided and not inverse else dft_length)
    return compute((*shape, 1 if is_mirrored else 2), element)


@reads("DFT")
def _read_dft(
    use: Use, x: Value, *, dft_length: Sequence[Dim] = (), axis: Any = (-2,), **flags: int
) -> Results:
    axis = normal_axis(axis if isinstance(axis, int) else fixed("axis", only(axis, "axis")), x.rank)
    usual = 2 * (x.shape[axis] - 1) if all(flags.values()) else x.shape[axis]
    length = only(dft_length, "dft_length") if dft_length else usual
    return use.emit(x, axis=axis, dft_length=length, **flags)


@primitive("STFT")
def stft(
    x: Tensor,
    window: Tensor | None = None,
    *,
    frame_step: int,
    frame_length: Dim,
    onesided: bool = True,
) -> Tensor:
    """The DFT of each whole frame of `x`, which is [batch, time, parts], times `window`."""
    require_kind("f", x, window)
    require(x.rank == 3, f"the signal is {x.type}, which does not have three axes")
    require(frame_step > 0, f"frame_step is {frame_step}")
    require_at_most(frame_length, x.shape[1], "the length of a frame")
    if window:
        require(window.rank == 1, f"the window is {window.type}")
        same(window.shape[0], frame_length, "the lengths of the window and of a frame")

    def sample(batch: Dim, frame: Dim, t: Dim, part: Dim) -> Expr:
        value = x[batch, frame * frame_step + t, part]
        return value * window[t] if window else value

    count = (x.shape[1] - frame_length) // frame_step + 1
    frames = compute((x.shape[0], count, frame_length, x.shape[2]), sample)
    return dft(frames, axis=2, dft_length=frame_length, onesided=onesided)


@reads("STFT")
def _read_stft(
    use: Use,
    x: Value,
    window: Value | None = None,
    *,
    frame_step: Sequence[Dim],
    frame_length: Sequence[Dim] = (),
    onesided: int,
) -> Results:
    if x.rank == 2:  # as PyTorch writes a real signal, and onnxruntime takes it
        x = use.builder.add("Unsqueeze", x, axes=(2,))
    usual = window.type.size if window else product(x.shape[1:2])
    length = only(frame_length, "frame_length") if frame_length else usual
    step = fixed("frame_step", only(frame_step, "frame_step"))
    return use.emit(x, window, frame_step=step, frame_length=length, onesided=onesided)


@primitive("MelWeightMatrix")
def mel_weights(
    sample_rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    num_mel_bins: Dim,
    dft_length: Dim,
    output_datatype: DType = DType.FLOAT32,
) -> Tensor:
    """A column for each triangular filter on the mel scale, between two frequencies in hertz."""
    rate, *ends = (reshape(x, ())[()].cast(WIDE) for x in (sample_rate, lowest, highest))
    low, high = (apply("log1p", hertz / 700) for hertz in ends)

    def edge(number: Dim) -> Expr:
        hertz = apply("expm1", (high - low) / (num_mel_bins + 2) * number + low) * 700
        return apply("floor", hertz * (dft_length + 1) / rate)

    edges = compute([num_mel_bins + 2], edge)

    def element(row: Dim, column: Dim) -> Expr:
        at, (left, peak, right) = as_expr(row, WIDE), (edges[column + i] for i in range(3))
        slope = select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        weight = select(at.eq(peak), 1, select((at > left) & (at < right), slope, 0))
        return weight.cast(DType(output_datatype))

    return compute((dft_length // 2 + 1, num_mel_bins), element)


@reads("MelWeightMatrix")
def _read_mel_weights(
    use: Use, *operands: Value, num_mel_bins: Sequence[Dim], dft_length: Sequence[Dim], **attrs: Any
) -> Results:
    bins, length = only(num_mel_bins, "num_mel_bins"), only(dft_length, "dft_length")
    return use.emit(*operands, num_mel_bins=bins, dft_length=length, **attrs)


@reads_computed("MelWeightMatrix")
def _read_computed_mel_weights(use: Use, *inputs: Value, **attrs: Any) -> Results:
    b = use.builder
    sizes = [converted(b, reshaped(b, x, (1,)), DType.INT64) for x in inputs[:2]]
    bins, length = use.bind(b.add("Concat", *sizes, axis=0))
    return use.emit(*inputs[2:], num_mel_bins=bins, dft_length=length, **attrs)


@writes("DFT", "STFT", "MelWeightMatrix")
def _write_scalars(node: Node) -> Attrs:
    scalars = {"axis", "dft_length", "frame_step", "frame_length", "num_mel_bins"}
    dtype = node.operands[0].dtype if node.op == "MelWeightMatrix" else DType.INT64
    return {n: Contents.scalar(a, dtype) if n in scalars else a for n, a in node.attrs.items()}
