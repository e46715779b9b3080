"""What the operands and attributes of each op may be.

An op needs an entry here, or in `layer_operands`, only if its operands do not simply broadcast, or
if it has an attribute whose values do not follow from its name and its default. A combination that
the op refuses is dropped, so an entry need not be exact.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Sequence

from byoc.testing.layer_operands import draw_filters
from byoc.testing.op_draft import DTYPES, FILLERS, WITH_AXES, OpDraft, Sizes, fills
from byoc.testing.recipe import ValueRange
from core_ir.op import find_op
from core_ir.ops.quantisation import BYTES, limits
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.types import DType

_POWERS_OF_TWO = ValueRange(0.25, 0.5)
_CHOICES: dict[str, Sequence[object]] = {
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "to": DTYPES,
}


def fill_in(use: OpDraft) -> None:
    """Draw every operand and attribute."""
    if use.op in FILLERS:
        FILLERS[use.op](use)
    parameters = find_op(use.op).signature.parameters
    shape = use.lead(WITH_AXES if use.leader is None and _has_axes(use.op) else ())
    for position in range(use.arity):
        use.follow_one_of(position, _broadcasting(shape))
    if use.op in QUANTISED_OPS:
        _levels(use)
    for name, parameter in parameters.items():
        if parameter.kind is inspect.Parameter.KEYWORD_ONLY:
            use.attr(name, _options(name, parameter.default, len(shape)))


def _has_axes(op: str) -> bool:
    return not {"axis", "axes", "perm"}.isdisjoint(find_op(op).signature.parameters)


def _options(name: str, default: object, rank: int) -> Sequence[object]:
    match name, default:
        case "axis", _:
            return range(rank)[::-1]
        case "axes", _:
            return _subsets(range(rank))
        case "perm", _:
            return list(itertools.permutations(range(rank)))[1:]
        case _, bool():
            return default, not default
        case _, float():
            return default, *(other for other in (0.5, 2.0, 0.125) if other != default)
    return _CHOICES.get(name, () if default is inspect.Parameter.empty else (default,))


def _subsets(axes: Sequence[int]) -> list[Sizes]:
    counts = range(1, len(axes) + 1)
    return [subset for n in counts for subset in list(itertools.combinations(axes, n))[::-1]]


def _broadcasting(shape: Sizes, can_grow: bool = True) -> list[Sizes]:
    """The same shape, a scalar, a row, a column, a value for each channel, or a larger shape."""
    ones = (1,) * len(shape)
    shapes = [shape, (), shape[-1:], shape[:-1] + ones[:1], shape[1:2] + ones[2:]]
    return [*shapes, ones[:1] + shape[1:2] + ones[2:], (2, *shape) if can_grow else ones]


@fills("Clip")
def _clip(use: OpDraft) -> None:
    use.lead()
    spans = [(ValueRange(-4, -1), ValueRange(1, 4)), (ValueRange(0, 0), ValueRange(6, 6))]
    for position, span in enumerate(use.pick("bounds", spans), 1):
        use.follow(position, (), span)


@fills("PRelu")
def _prelu(use: OpDraft) -> None:
    use.follow_one_of(1, _broadcasting(use.lead(), can_grow=False))


_SECOND_OPERANDS = {
    "Div": ValueRange(-8, 8, has_zero=False),
    "Mod": ValueRange(-8, 8, has_zero=False),
    "Pow": ValueRange(0, 3, step=1),
    "BitShift": ValueRange(0, 7),
}


@fills(*_SECOND_OPERANDS)
def _restricted_second_operand(use: OpDraft) -> None:
    use.follow_one_of(1, _broadcasting(use.lead()), _SECOND_OPERANDS[use.op])
    if use.op == "Mod" and use.dtype.is_float:
        use.attr("fmod", [True])


@fills("Where")
def _where(use: OpDraft) -> None:
    use.lead(position=1)


@fills("Cast")
def _cast(use: OpDraft) -> None:
    """ONNX leaves open what a negative float becomes in an unsigned type."""
    use.lead(span=None if use.attr("to", DTYPES).is_signed else ValueRange(0, 8))


@fills("ReduceProd")
def _product(use: OpDraft) -> None:
    """Whether a long product overflows depends on the order of its factors."""
    shape = use.lead(WITH_AXES)
    axes = use.attr("axes", _subsets(range(len(shape))))
    use.require(math.prod(shape[axis] for axis in axes) <= 5)


@fills("Gather", "GatherElements")
def _gather(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    axis = use.attr("axis", range(len(shape)))
    count = use.size("columns")
    indices = [(), (count,), (2, count)] if use.op == "Gather" else [_with(shape, axis, count)]
    use.follow_one_of(1, indices, _indices(use, shape[axis]))


@fills("GatherND")
def _gather_nd(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    batch = use.attr("batch_dims", range(len(shape)))
    indexed = shape[batch : batch + use.pick("depth", (1, 2))]
    use.follow(1, (*shape[:batch], use.size("columns"), len(indexed)), _indices(use, min(indexed)))


def _indices(use: OpDraft, size: int) -> ValueRange:
    use.require(size > 0)
    return ValueRange(use.pick("least index", (0, -size)), size - 1, step=1)


@fills("ScatterElements", "ScatterND")
def _scatter(use: OpDraft) -> None:
    """ONNX leaves open which of two updates of one element wins, so there is but one."""
    shape = use.lead(WITH_AXES)
    is_reduced = use.attr("reduction", ("none", "add", "max", "min")) != "none"
    count = use.size("columns") if is_reduced else 1
    if use.op == "ScatterND":
        use.follow(1, (count, 1), _indices(use, shape[0]))
        use.follow(2, (count, *shape[1:]))
    else:
        axis = use.attr("axis", range(len(shape)))
        use.follow(1, _with(shape, axis, count), _indices(use, shape[axis]))
        use.follow(2, _with(shape, axis, count))


@fills("TensorScatter")
def _tensor_scatter(use: OpDraft) -> None:
    shape = use.lead((3, 4))
    axis = use.attr("axis", range(1, len(shape) - 1))
    length = use.pick("length", (1, 2))
    is_linear = use.attr("mode", ("linear", "circular")) == "linear"
    use.require(length <= shape[axis])
    use.follow(1, _with(shape, axis, length))
    use.follow(2, shape[:1], ValueRange(0, shape[axis] - length * is_linear, step=1))


@fills("OneHot")
def _one_hot(use: OpDraft) -> None:
    use.attr("axis", range(len(use.lead(span=ValueRange(-4, 4, step=1))) + 1))
    use.attr("depth", (3, 5))
    use.follow(1, (2,))


@fills("ReverseSequence")
def _reverse_sequence(use: OpDraft) -> None:
    shape, time = use.lead((2, 3)), use.attr("time_axis", (0, 1))
    use.follow(1, (shape[use.attr("batch_axis", [1 - time])],), ValueRange(0, shape[time], step=1))


@fills("TopK")
def _top_k(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    size = shape[use.attr("axis", range(len(shape))[::-1])]
    use.require(use.attr("k", (1, size, size // 2)) > 0)


@fills("Trilu")
def _trilu(use: OpDraft) -> None:
    use.lead((2, 3))
    use.follow(1, (), ValueRange(-2, 2, step=1))


@fills("CumProd", "Det")
def _long_product(use: OpDraft) -> None:
    use.require(0 not in (shape := use.lead((2, 3), span=ValueRange(-1, 1))) and max(shape) <= 5)


@fills("DepthToSpace", "SpaceToDepth")
def _blocks(use: OpDraft) -> None:
    use.lead([4])
    use.attr("blocksize", (2, 1))
    use.attr("mode", ("DCR", "CRD"))


@fills("Concat")
def _concat(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    axis = use.attr("axis", range(len(shape)))
    for position in range(1, use.arity):
        use.follow(position, _with(shape, axis, use.size(f"part {position}")))


@fills("Split")
def _split(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    size = shape[use.attr("axis", range(len(shape)))]
    use.attr("split", [(size // 2, size - size // 2), (size - 1, 1), (1, size - 2, 1)])


@fills("Slice")
def _slice(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    sizes = [shape[axis] for axis in use.attr("axes", _subsets(range(len(shape))))]
    cuts: list[Callable[[int], Sizes]] = [
        lambda n: (1, n, 1),
        lambda n: (0, n - 1, 1),
        lambda n: (0, n, 2),
        lambda n: (n - 1, -1, -1),
        lambda n: (n - 1, 0, -2),
    ]
    columns = zip(*map(use.pick("cut", cuts), sizes), strict=True)
    for name, column in zip(("starts", "ends", "steps"), columns, strict=True):
        use.attr(name, [column])


@fills("Pad")
def _pad(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    none, one = (0,) * len(shape), (1,) * len(shape)
    use.attr("pads", [none + one, one + one, (*none[1:], 2, *none), (*none[1:], -1, *one)])
    if use.attr("mode", ("constant", "edge", "reflect", "wrap")) == "constant":
        use.attr("value", (0, 1))
    else:
        use.require(min(shape) > 2)


@fills("Reshape")
def _reshape(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    merged = (math.prod(shape[:2]), *shape[2:])
    use.attr("shape", [(1, *shape), (math.prod(shape),), shape[::-1], merged])


@fills("Squeeze")
def _squeeze(use: OpDraft) -> None:
    use.attr("axes", _subsets([i for i, size in enumerate(use.lead(WITH_AXES)) if size == 1]))


@fills("Expand")
def _expand(use: OpDraft) -> None:
    shape = use.lead()
    use.attr("shape", [(2, *shape), tuple(3 if size == 1 else size for size in shape)])


@fills("Tile")
def _tile(use: OpDraft) -> None:
    ones = (1,) * len(use.lead(WITH_AXES))
    use.attr("repeats", [(2, *ones[1:]), (*ones[1:], 3), (2,) * len(ones)])


@fills("Resize")
def _resize(use: OpDraft) -> None:
    height, width = use.lead([4])[2:]
    use.require(min(height, width) > 1)
    use.attr("axes", [(2, 3)])
    if use.pick("is by sizes", (False, True)):
        use.attr("sizes", [(2 * height, 2 * width), (4 * height, width)])
    else:
        use.attr("scales", [(2.0, 2.0), (1.0, 4.0)])
    if use.attr("mode", ("nearest", "linear", "cubic")) == "nearest":
        use.attr("nearest_mode", ("round_prefer_floor", "floor", "ceil", "round_prefer_ceil"))
    else:
        use.require(use.dtype.is_float)
    modes = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    use.attr("coordinate_transformation_mode", modes)
    for name in ("antialias", "exclude_outside"):
        use.attr(name, (False, True) if use.attrs["mode"] == "cubic" else (False,))


@fills("QuantizeLinear", "DequantizeLinear")
def _scale_and_zero_point(use: OpDraft) -> None:
    shape = use.lead(WITH_AXES)
    use.require(use.op == "DequantizeLinear" or use.dtype == DType.FLOAT32)
    spread = use.pick("spread", [(), (shape[use.attr("axis", range(len(shape)))],)])
    use.follow(1, spread, _POWERS_OF_TWO)
    use.follow(2, spread, ValueRange(0, 0) if use.dtype == DType.INT32 else None)
    if use.op == "QuantizeLinear":
        use.attr("output_dtype", [zero.dtype for zero in use.inputs[2:] if zero] or BYTES)


@fills("QConv", "QMatMul")
def _quantised_layer(use: OpDraft) -> None:
    if use.op == "QConv":
        channels = draw_filters(use)
    else:
        channels = use.size("columns")
        use.follow(1, (use.lead((2, 3, 4))[-1], channels))
    spread = use.pick("spread", [(channels,), (1,)])
    use.follow(2, spread, _POWERS_OF_TWO)
    use.follow(3, (channels,))
    use.follow(4, spread)


def _levels(use: OpDraft) -> None:
    """Scales are powers of two, so that the float ops which a case is written in are exact."""
    least, greatest = limits(use.dtype)
    for name in find_op(use.op).signature.parameters:
        if name in ("x_scale", "a_scale", "b_scale", "y_scale"):
            use.attr(name, (1 / 64, 1 / 16) if use.op == "QSoftmax" else (0.5, 0.25, 2.0))
        elif name in ("x_zero", "a_zero", "b_zero", "y_zero"):
            use.attr(name, (0, 3, least + 100))
    use.attr("low", (least, use.attrs["y_zero"]))
    use.attr("high", (greatest, use.attrs["y_zero"] + 6))


def _with(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])
