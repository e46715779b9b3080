"""Resampling. Coordinates are exact fractions, so no tie depends on rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from core_ir.compute import Tensor, cast, compute, pointwise, reduce, reduce_axes
from core_ir.dim import Dim, ceil_div, maximum, minimum
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, apply, as_expr, clamp, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import (
    by_axis,
    normal_axes,
    require,
    require_at_most,
    require_axes,
    require_choice,
    require_length,
)
from core_ir.ops._common import float_type, replaced
from core_ir.ops.quantisation import limits
from core_ir.ops.sampling import cubic_far, cubic_near
from core_ir.spelling import Contents, Results, Use, reads, writes
from core_ir.types import DType, Shape, TensorType

Ratio = tuple[Dim, Dim]
"""A numerator and a positive denominator."""
Scale = float | tuple[Dim, ...]
"""A number or, if a run gives it, a `Ratio`."""
_WHOLE = (Fraction(0), Fraction(1))
_ROUNDINGS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "round_prefer_floor": lambda n, d: ceil_div(2 * n - d, 2 * d),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": ceil_div,
}


@dataclass(frozen=True)
class AxisScaling:
    """One axis, which goes from `old` elements to `new`. Its scale is `up / down`."""

    old: Dim
    new: Dim
    up: Dim
    down: Dim
    crop: tuple[Fraction, Fraction]

    @property
    def is_unchanged(self) -> bool:
        return self.old == self.new and self.up == self.down and self.crop == _WHOLE

    def inside(self, index: Dim) -> Dim:
        return minimum(maximum(index, 0), self.old - 1)


def _half_pixel(a: AxisScaling, i: Dim) -> Ratio:
    return (2 * i + 1) * a.down - a.up, 2 * a.up


def _cropped(a: AxisScaling, i: Dim) -> Ratio:
    """Where an element of the result lies in the input, for "tf_crop_and_resize"."""
    unit = math.lcm(*(end.denominator for end in a.crop))
    start, stop = (int(end * unit) for end in a.crop)
    is_single = 1 - minimum(a.new - 1, 1)  # a single element lies half way
    steps = a.new - 1 + 2 * is_single
    return (start * steps + (i + is_single) * (stop - start)) * (a.old - 1), unit * steps


_COORDINATES: dict[str, Callable[[AxisScaling, Dim], Ratio]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda a, i: (
        (2 * i + 1 - a.new) * a.down + (a.old - 1) * a.up,
        2 * a.up,
    ),
    "pytorch_half_pixel": lambda a, i: (_half_pixel(a, i)[0] * minimum(a.new - 1, 1), 2 * a.up),
    "align_corners": lambda a, i: (i * (a.old - 1), maximum(a.new - 1, 1)),
    "asymmetric": lambda a, i: (i * a.down, a.up),
    "tf_half_pixel_for_nn": lambda a, i: ((2 * i + 1) * a.down, 2 * a.up),
    "tf_crop_and_resize": _cropped,
}
"""Where in the input an element of the result lies."""


def _scalings(
    olds: Sequence[Dim],
    scales: Sequence[Scale] | None,
    sizes: Shape | None,
    roi: Sequence[float] | None,
    policy: str,
) -> list[AxisScaling]:
    """How each axis is scaled, from ONNX's scales or sizes, crop and aspect ratio policy."""
    require((scales is None) != (sizes is None), "it needs either scales or sizes")
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    count = len(olds)
    roi = roi or [0.0] * count + [1.0] * count
    require_length(2 * count, roi=roi)
    crops = [(_fraction(roi[i]), _fraction(roi[count + i])) for i in range(count)]
    if sizes is None:
        require_length(count, scales=scales or ())
        factors = [s if isinstance(s, tuple) else _positive_ratio(s) for s in scales or ()]
        sizes = tuple(n * up // down for n, (up, down) in zip(olds, factors, strict=True))
    else:
        require_length(count, sizes=sizes)
        if policy == "stretch":
            return list(map(AxisScaling, olds, sizes, sizes, olds, crops))
        common = (min if policy == "not_larger" else max)(map(_static_ratio, sizes, olds))
        up, down = common.as_integer_ratio()
        factors = [(up, down)] * count
        sizes = tuple(_ROUNDINGS["round_prefer_ceil"](old * up, down) for old in olds)
    return [
        AxisScaling(old, new, up, down, crop)
        for old, new, (up, down), crop in zip(olds, sizes, factors, crops, strict=True)
    ]


def _positive_ratio(scale: float) -> Ratio:
    require((fraction := _fraction(scale)) > 0, f"scales must be positive, not {scale}")
    return fraction.as_integer_ratio()


def _static_ratio(new: Dim, old: Dim) -> Fraction:
    if not (isinstance(new, int) and isinstance(old, int) and old):
        raise UnsupportedError(f"it keeps the aspect ratio while {old} becomes {new}")
    return Fraction(new, old)


def _fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for: 7/10 for 0.699999988."""
    require(math.isfinite(number), f"{number} is not a finite number")
    candidates = [Fraction(number).limit_denominator(1 << bits) for bits in range(4, 25, 2)]
    return next((f for f in candidates if np.float32(f) == np.float32(number)), candidates[-1])


@dataclass(frozen=True)
class _Filter:
    """How neighbours are weighted: linearly or, given its coefficient, by a cubic."""

    cubic: float | None
    antialias: bool
    exclude_outside: bool

    def weight(self, distance: Expr) -> Expr:
        d, a = abs(distance), self.cubic
        if a is None:
            return apply("max", 1 - d, 0)
        return select(d <= 1, cubic_near(d, a), select(d < 2, cubic_far(d, a), 0))


@primitive("Resize")
def resize(
    x: Tensor,
    *,
    axes: tuple[int, ...],
    scales: tuple[Scale, ...] | None = None,
    sizes: tuple[Dim, ...] | None = None,
    roi: tuple[float, ...] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """As ONNX's, with either `scales` or `sizes`, a value for each of `axes`. `roi` holds the
    starts, then the ends, and is given only for "tf_crop_and_resize". A scale that a run gives is
    a pair of sizes: its numerator and its denominator."""
    require_axes(axes, x.rank)
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    require_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    scalings = _scalings(
        [x.shape[axis] for axis in axes], scales, sizes, roi, keep_aspect_ratio_policy
    )
    changed = {
        axis: scaling
        for axis, scaling in zip(axes, scalings, strict=True)
        if not scaling.is_unchanged
    }
    shape = [changed[axis].new if axis in changed else dim for axis, dim in enumerate(x.shape)]
    if 0 in shape:
        return compute(shape, lambda *_: as_expr(0, x.dtype))
    for scaling in changed.values():
        require_at_most(minimum(scaling.new, 1), scaling.old, "the number of elements to resample")
    coordinate = _COORDINATES[coordinate_transformation_mode]
    if mode == "nearest":
        result = _nearest(x, shape, changed, coordinate, _ROUNDINGS[nearest_mode])
    else:
        weighting = _Filter(cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)
        result = cast(x, float_type(x.dtype))
        for axis, scaling in changed.items():
            result = _interpolated(result, axis, scaling, coordinate, weighting)
        result = _rounded(result, x.dtype)
    return result if roi is None else _extrapolated(result, changed, extrapolation_value)


def _nearest(
    x: Tensor,
    shape: Sequence[Dim],
    scalings: dict[int, AxisScaling],
    coordinate: Callable[[AxisScaling, Dim], Ratio],
    rounding: Callable[[Dim, Dim], Dim],
) -> Tensor:
    def position(axis: int, i: Dim) -> Dim:
        return (
            scalings[axis].inside(rounding(*coordinate(scalings[axis], i)))
            if axis in scalings
            else i
        )

    return compute(shape, lambda *index: x.read([position(*pair) for pair in enumerate(index)]))


def _interpolated(
    x: Tensor,
    axis: int,
    scaling: AxisScaling,
    coordinate: Callable[[AxisScaling, Dim], Ratio],
    by: _Filter,
) -> Tensor:
    """Resample one axis with a linear or a cubic filter."""
    # Antialiasing widens the filter by the factor that the axis shrinks by.
    wide, narrow = (maximum(scaling.down, scaling.up), scaling.up) if by.antialias else (1, 1)
    radius = ceil_div((1 if by.cubic is None else 2) * wide, narrow)

    def neighbour(i: Dim, tap: Dim) -> Dim:
        numerator, denominator = coordinate(scaling, i)
        return numerator // denominator + tap + 1 - radius

    def weight(i: Dim, tap: Dim) -> Expr:
        (numerator, denominator), at = coordinate(scaling, i), neighbour(i, tap)
        distance = as_expr(at * denominator - numerator, x.dtype) / denominator
        result = by.weight(distance * narrow / wide if by.antialias else distance)
        return (
            select(as_expr(at).eq(scaling.inside(at)), result, 0) if by.exclude_outside else result
        )

    weights = compute((scaling.new, 2 * radius), weight)
    if by.antialias or by.exclude_outside:
        sums = reduce_axes("add", weights, [1])
        weights = pointwise(lambda w, total: select(total.eq(0), 0, w / total), weights, sums)

    def element(*index: Dim) -> Expr:
        def term(tap: Dim) -> Expr:
            at = scaling.inside(neighbour(index[axis], tap))
            return x[replaced(index, axis, at)] * weights[index[axis], tap]

        return reduce("add", [2 * radius], term)

    return compute(replaced(x.shape, axis, scaling.new), element)


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    if dtype.is_float:
        return cast(x, dtype)
    return pointwise(lambda e: clamp(apply("round", e), *limits(dtype)).cast(dtype), x)


def _extrapolated(x: Tensor, scalings: dict[int, AxisScaling], value: float) -> Tensor:
    """Put `value` wherever a crop reaches outside the input."""

    def element(*index: Dim) -> Expr:
        result = x[index]
        for axis, scaling in scalings.items():
            numerator, denominator = _cropped(scaling, index[axis])
            at = as_expr(numerator)
            is_inside = (at >= 0) & (at <= (scaling.old - 1) * denominator)
            result = select(is_inside, result, as_expr(value, DType.FLOAT32).cast(x.dtype))
        return result

    return compute(x.shape, element)


@reads("Resize")
def _read_resize(
    use: Use,
    x: Value,
    *,
    roi: Sequence[float] = (),
    scales: Sequence[Scale] = (),
    sizes: Shape = (),
    **attrs: Any,
) -> Results:
    if use.opset < 11:
        return _read_upsample(use, x, scales=scales, **attrs)
    axes = attrs.pop("axes", range(x.rank))

    def in_order(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(by_axis(axes, x.rank, values, name).values())

    attrs |= {name: in_order(name, v) for name, v in (("scales", scales), ("sizes", sizes)) if v}
    if roi and attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        attrs["roi"] = in_order("roi", roi[: len(axes)]) + in_order("roi", roi[len(axes) :])
    return use.emit(x, axes=normal_axes(axes, x.rank), **attrs)


@reads("Upsample")
def _read_upsample(use: Use, x: Value, *, scales: Sequence[Scale], mode: str) -> Results:
    """A Resize."""
    known = [scale for scale in scales if not isinstance(scale, tuple)]
    if mode == "nearest" and use.op != "Upsample" and len(known) < len(scales):
        raise UnsupportedError("whether it rounds up or down depends on scales that a run gives")
    shrinks, grows = any(scale < 1 for scale in known), any(scale > 1 for scale in known)
    if mode == "nearest" and shrinks and grows:
        raise UnsupportedError("it rounds up along some axes and down along others")
    return use.builder.add(
        "Resize",
        x,
        axes=tuple(range(x.rank)),
        scales=tuple(scales),
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


@writes("Resize")
def _write_resize(node: Node) -> Attrs:
    if any(isinstance(scale, tuple) for scale in node.attrs["scales"] or ()):
        raise UnsupportedError("its scales are ratios of sizes")
    floats = {
        name: Contents(TensorType(DType.FLOAT32, (len(values),)), values)
        for name in ("roi", "scales")
        if (values := node.attrs[name])
    }
    return {**node.attrs, **floats}
