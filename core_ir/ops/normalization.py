"""Softmax and its relatives, and the normalisations. They work on float16 in float32, whatever
ONNX's `stash_type` is."""

import math
import operator

from core_ir.builder import Builder
from core_ir.compute import Tensor, cast, compute, pointwise, reduce, reduce_axes, widened
from core_ir.dim import Dim, maximum, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, select
from core_ir.graph import Value
from core_ir.op import composite, primitive
from core_ir.ops._checks import (
    require,
    require_axes,
    require_broadcasts_to,
    require_channels,
    require_kind,
)
from core_ir.ops._common import (
    converted,
    counting,
    raised,
    replaced,
    reshaped,
    wide_type,
    widened_float,
)
from core_ir.shapes import normal_axis, same
from core_ir.spelling import Results, Use, flag, needs_opset, reads
from core_ir.types import DType


@composite("Softmax")
def softmax(builder: Builder, x: Value, *, axis: int) -> Value:
    """`exp(x) / sum(exp(x))` along one axis."""
    _, powers = _exponentials(builder, x, axis)
    total = builder.add("ReduceSum", powers, axes=(axis,))
    return converted(builder, builder.add("Mul", powers, builder.add("Reciprocal", total)), x.dtype)


@composite("LogSoftmax")
def log_softmax(builder: Builder, x: Value, *, axis: int) -> Value:
    """`log(Softmax(x))`, which keeps its precision where that is close to 0."""
    shifted, powers = _exponentials(builder, x, axis)
    zero, one = (builder.scalar(number, powers.dtype) for number in (0, 1))
    # The 1 of the largest element would swallow the small terms, so it is summed apart.
    is_top = builder.add("Equal", shifted, zero)
    tops, others = (
        builder.add("ReduceSum", builder.add("Where", is_top, *choices), axes=(axis,))
        for choices in ((one, zero), (zero, powers))
    )
    log_total = builder.add("Log1p", builder.add("Add", builder.add("Sub", tops, one), others))
    return converted(builder, builder.add("Sub", shifted, log_total), x.dtype)


def _exponentials(builder: Builder, x: Value, axis: int) -> tuple[Value, Value]:
    """`x` less its maximum, and the exponentials of that."""
    x = widened_float(builder, x)
    shifted = builder.add("Sub", x, builder.add("ReduceMax", x, axes=(axis,)))
    return shifted, builder.add("Exp", shifted)


@composite("Hardmax")
def hardmax(builder: Builder, x: Value, *, axis: int) -> Value:
    """1 at the first of the largest elements along an axis, and 0 elsewhere."""
    require_kind("f", x)
    searched = x
    if (missing := maximum(1 - x.shape[axis], 0)) != 0:  # ArgMax takes no empty axis
        searched = builder.add("Pad", x, pads=replaced((0,) * 2 * x.rank, x.rank + axis, missing))
    best = builder.add("ArgMax", searched, axis=axis)
    positions = counting(builder, x.shape[axis], x.rank - axis)
    return builder.add("Cast", builder.add("Equal", best, positions), to=x.dtype)


@reads("Softmax", "LogSoftmax", "Hardmax")
def _read_softmax(use: Use, x: Value, *, axis: int) -> Results:
    axis = normal_axis(axis, x.rank)
    if use.opset >= 13 or all(dim == 1 for dim in x.shape[axis + 1 :]):
        return use.emit(x, axis=axis)
    # Before opset 13, it ran over all the axes from `axis` on.
    rows = reshaped(use.builder, x, (*x.shape[:axis], product(x.shape[axis:])))
    return reshaped(use.builder, use.emit(rows, axis=axis)[0], x.shape)


@composite("LayerNormalization")
def layer_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float = 1e-5,
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `axis` on."""
    require_kind("f", x, scale, bias)
    result = _standardised(builder, x, _axes_from(axis, x), epsilon)
    return converted(builder, _affine(builder, result, scale, bias), x.dtype)


@reads("LayerNormalization")
def _read_layer_normalization(
    use: Use, x: Value, *affine: Value | None, axis: int, epsilon: float, stash_type: DType
) -> Results:
    axis = normal_axis(axis, x.rank)
    results = list(use.emit(x, *affine, axis=axis, epsilon=epsilon))
    if any(use.wanted[1:]):
        mean, _, variance = _moments(use.builder, x, _axes_from(axis, x))
        statistics = mean, _inverse_deviation(use.builder, variance, epsilon)
        results += [converted(use.builder, v, stash_type) for v in statistics]
    return results


@composite("RMSNormalization")
def rms_normalization(
    builder: Builder, x: Value, scale: Value, *, axis: int, epsilon: float = 1e-5
) -> Value:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, over the axes from `axis` on. The result has
    the type of `scale`."""
    wide = widened_float(builder, x)
    mean_square = _mean_square(builder, wide, _axes_from(axis, x))
    result = builder.add("Mul", wide, _inverse_deviation(builder, mean_square, epsilon))
    result = converted(builder, result, wide_type(scale.dtype))
    return converted(builder, _affine(builder, result, scale, None), scale.dtype)


@reads("RMSNormalization")
def _read_rms_normalization(
    use: Use, x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: DType
) -> Results:
    return use.emit(x, scale, axis=normal_axis(axis, x.rank), epsilon=epsilon)


@composite("InstanceNormalization")
def instance_normalization(
    builder: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    """As LayerNormalization over the axes after the channels, with a scale and a bias for each
    channel."""
    require_kind("f", x, scale, bias)
    require_channels(x)
    result = _standardised(builder, x, tuple(range(2, x.rank)), epsilon)
    affine = (_by_channel(builder, vector, x) for vector in (scale, bias))
    return converted(builder, _affine(builder, result, *affine), x.dtype)


@composite("GroupNormalization")
def group_normalization(
    builder: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """As InstanceNormalization, but the channels of a group share their mean and variance."""
    require_kind("f", x, scale, bias)
    groups = (num_groups, _group_size(x, num_groups))
    grouped = reshaped(builder, x, (x.shape[0], *groups, *x.shape[2:]))
    result = _standardised(builder, grouped, _axes_from(2, grouped), epsilon)
    affine = (
        reshaped(builder, _by_channel(builder, vector, x), (*groups, *[1] * (x.rank - 2)))
        for vector in (scale, bias)
    )
    result = converted(builder, _affine(builder, result, *affine), x.dtype)
    return reshaped(builder, result, x.shape)


def _group_size(x: Value, groups: int) -> Dim:
    require_channels(x)
    require(groups > 0, f"num_groups must be 1 or more, not {groups}")
    same(x.shape[1] % groups, 0, "the channels left over by the groups and zero")
    return x.shape[1] // groups


@reads("GroupNormalization")
def _read_group_normalization(
    use: Use, x: Value, *affine: Value, num_groups: int, epsilon: float, **_: DType
) -> Results:
    def for_each_channel(by_group: Value) -> Value:
        column = reshaped(use.builder, by_group, (num_groups, 1))
        spread = use.builder.add("Expand", column, shape=(num_groups, _group_size(x, num_groups)))
        return reshaped(use.builder, spread, (x.shape[1],))

    if use.opset < 21:
        affine = tuple(map(for_each_channel, affine))
    return use.emit(x, *affine, num_groups=num_groups, epsilon=epsilon)


needs_opset("GroupNormalization")(lambda _: 21)


@composite("BatchNormalization")
def batch_normalization(
    builder: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
) -> Value:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, by channel. In ONNX's training mode,
    earlier nodes work the statistics out."""
    wide = widened_float(builder, x)
    scale, bias, mean, variance = (
        _by_channel(builder, vector, x) for vector in (scale, bias, mean, variance)
    )
    # With constant statistics, all but the last two nodes fold.
    factor = builder.add("Mul", scale, _inverse_deviation(builder, variance, epsilon))
    shift = builder.add("Sub", bias, builder.add("Mul", mean, factor))
    return converted(builder, builder.add("Add", builder.add("Mul", wide, factor), shift), x.dtype)


@reads("BatchNormalization")
def _read_batch_normalization(
    use: Use,
    x: Value,
    scale: Value,
    bias: Value,
    *running: Value,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> Results:
    if use.opset < 14 and len(use.wanted) > 1:
        raise UnsupportedError("it is in training mode, as opsets before 14 have it")
    if not spatial and scale.rank > 1:
        raise UnsupportedError("its statistics are not by channel")
    if not flag("training_mode", training_mode):
        return use.emit(x, scale, bias, *running, epsilon=epsilon)
    b = use.builder
    mean, _, variance = _moments(b, x, tuple(axis for axis in range(x.rank) if axis != 1))
    current = [reshaped(b, statistic, (statistic.type.size,)) for statistic in (mean, variance)]

    def updated(old: Value, new: Value) -> Value:
        kept = b.add("Mul", converted(b, old, new.dtype), b.scalar(momentum, new.dtype))
        gained = b.add("Mul", new, b.scalar(1 - momentum, new.dtype))
        return converted(b, b.add("Add", kept, gained), old.dtype)

    return [*use.emit(x, scale, bias, *current, epsilon=epsilon), *map(updated, running, current)]


@primitive("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: int = 2) -> Tensor:
    """`x` over its 1-norm or 2-norm along an axis, or 0 where that is 0."""
    require_kind("f", x)
    require_axes([axis], x.rank)
    require(p in (1, 2), f"p must be 1 or 2, not {p}")
    wide = widened(x)
    # Scaled to 1 first, so that the squares neither overflow nor vanish.
    top = reduce_axes("max", pointwise(abs, wide), [axis])
    unit = pointwise(lambda e: select((e > 0) & (e < math.inf), e, 1), top)
    scaled = pointwise(operator.truediv, wide, unit)
    sums = reduce_axes("add", pointwise(lambda e: raised(abs(e), p), scaled), [axis])
    norm = pointwise(lambda e: select(e.eq(0), 1, raised(e, 1 / p)), sums)
    return cast(pointwise(operator.truediv, scaled, norm), x.dtype)


@primitive("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    """`x / (bias + alpha * mean(x * x)) ** beta`, over a window of `size` channels."""
    require_kind("f", x)
    require(size > 0, f"size must be 1 or more, not {size}")
    require_channels(x)
    wide = widened(x)
    squares, before = pointwise(lambda e: e * e, wide), (size - 1) // 2

    def window_sum(n: Dim, c: Dim, *position: Dim) -> Expr:
        return reduce("add", [size], lambda k: squares.read((n, c + k - before, *position), 0))

    def damped(element: Expr, total: Expr) -> Expr:
        return element / raised(bias + alpha / size * total, beta)

    return cast(pointwise(damped, wide, compute(x.shape, window_sum)), x.dtype)


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    require_axes([axis], x.rank)
    return tuple(range(axis, x.rank))


def _moments(builder: Builder, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """The mean, `x` less that, and the variance."""
    x = widened_float(builder, x)
    mean = builder.add("ReduceMean", x, axes=axes)
    centred = builder.add("Sub", x, mean)
    return mean, centred, _mean_square(builder, centred, axes)


def _mean_square(builder: Builder, x: Value, axes: tuple[int, ...]) -> Value:
    return builder.add("ReduceMean", builder.add("Mul", x, x), axes=axes)


def _standardised(builder: Builder, x: Value, axes: tuple[int, ...], epsilon: float) -> Value:
    """`(x - mean) / sqrt(variance + epsilon)`, over these axes."""
    _, centred, variance = _moments(builder, x, axes)
    return builder.add("Mul", centred, _inverse_deviation(builder, variance, epsilon))


def _affine(builder: Builder, x: Value, scale: Value, bias: Value | None) -> Value:
    """`x * scale + bias`."""
    for op, operand, name in (("Mul", scale, "the scale"), ("Add", bias, "the bias")):
        if operand is not None:
            require_broadcasts_to(operand, x.shape, name)
            x = builder.add(op, x, widened_float(builder, operand))
    return x


def _by_channel(builder: Builder, vector: Value, x: Value) -> Value:
    """A value for each channel, shaped to broadcast with `x` and of its working type."""
    channels = x.shape[1] if x.rank > 1 else 1
    require(vector.rank == 1, f"expected a value for each channel, not {vector.type}")
    same(vector.shape[0], channels, "the channels of the input and of its statistics")
    vector = converted(builder, vector, wide_type(x.dtype))
    return reshaped(builder, vector, (channels, *[1] * (x.rank - 2)))


def _inverse_deviation(builder: Builder, variance: Value, epsilon: float) -> Value:
    padded = builder.add("Add", variance, builder.scalar(epsilon, variance.dtype))
    return builder.add("Reciprocal", builder.add("Sqrt", padded))
