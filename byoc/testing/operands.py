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
from byoc.testing.op_draft import DTYPES, FILLERS, WITH_AXES, OpDraft, Sizes, fills, signature_of
from byoc.testing.recipe import ValueRange
from core_ir.ops.quantisation import BYTES, limits
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.types import DType

_INEXACT_OPS = ("QSigmoid", "QTanh", "QHardSigmoid", "QHardSwish", "QResize")
_ODD_SCALES = (283 / 2**14 + 2**-27, 1187 / 2**14 + 2**-25)
"""For their results, which then lie on no half: there a float's last bit would decide the level."""
_POWERS_OF_TWO = ValueRange(0.25, 0.5)
_CHOICES: dict[str, Sequence[object]] = {
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "to": DTYPES,
}


def fill_in(draft: OpDraft) -> None:
    """Draw every operand and attribute."""
    if draft.op in FILLERS:
        FILLERS[draft.op](draft)
    parameters = signature_of(draft.op).parameters
    shape = draft.lead(WITH_AXES if draft.leader is None and _has_axes(draft.op) else ())
    for position in range(draft.arity):
        draft.follow_one_of(position, _broadcasting(shape))
    if draft.op in QUANTISED_OPS:
        _quantisation_attributes(draft)
    for name, parameter in parameters.items():
        if parameter.kind is inspect.Parameter.KEYWORD_ONLY:
            draft.attr(name, _attribute_options(name, parameter.default, len(shape)))


def _has_axes(op: str) -> bool:
    return not {"axis", "axes", "perm"}.isdisjoint(signature_of(op).parameters)


def _attribute_options(name: str, default: object, rank: int) -> Sequence[object]:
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
    """List shapes that broadcast: the same, a scalar, a row, a column, channels, or a larger."""
    ones = (1,) * len(shape)
    shapes = [shape, (), shape[-1:], shape[:-1] + ones[:1], shape[1:2] + ones[2:]]
    return [*shapes, ones[:1] + shape[1:2] + ones[2:], (2, *shape) if can_grow else ones]


@fills("Clip")
def _draw_clip(draft: OpDraft) -> None:
    draft.lead()
    spans = [(ValueRange(-4, -1), ValueRange(1, 4)), (ValueRange(0, 0), ValueRange(6, 6))]
    for position, span in enumerate(draft.pick("bounds", spans), 1):
        draft.follow(position, (), span)


@fills("PRelu")
def _draw_prelu(draft: OpDraft) -> None:
    draft.follow_one_of(1, _broadcasting(draft.lead(), can_grow=False))


_SECOND_OPERANDS = {
    "Div": ValueRange(-8, 8, has_zero=False),
    "Mod": ValueRange(-8, 8, has_zero=False),
    "Pow": ValueRange(0, 3, step=1),
    "BitShift": ValueRange(0, 7),
}


@fills(*_SECOND_OPERANDS)
def _draw_restricted_second_operand(draft: OpDraft) -> None:
    draft.follow_one_of(1, _broadcasting(draft.lead()), _SECOND_OPERANDS[draft.op])
    if draft.op == "Mod" and draft.dtype.is_float:
        draft.attr("fmod", [True])


@fills("Where")
def _draw_where(draft: OpDraft) -> None:
    draft.lead(position=1)


@fills("Cast")
def _draw_cast(draft: OpDraft) -> None:
    """Draw a Cast. ONNX leaves open what a negative float becomes in an unsigned type."""
    draft.lead(span=None if draft.attr("to", DTYPES).is_signed else ValueRange(0, 8))


@fills("ReduceProd")
def _draw_product(draft: OpDraft) -> None:
    """Draw a short ReduceProd: whether a long one overflows depends on the order of factors."""
    shape = draft.lead(WITH_AXES)
    axes = draft.attr("axes", _subsets(range(len(shape))))
    draft.require(math.prod(shape[axis] for axis in axes) <= 5)


@fills("Gather", "GatherElements")
def _draw_gather(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    axis = draft.attr("axis", range(len(shape)))
    count = draft.size("columns")
    indices = [(), (count,), (2, count)] if draft.op == "Gather" else [_resized(shape, axis, count)]
    draft.follow_one_of(1, indices, _index_range(draft, shape[axis]))


@fills("GatherND")
def _draw_gather_nd(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    batch = draft.attr("batch_dims", range(len(shape)))
    indexed = shape[batch : batch + draft.pick("depth", (1, 2))]
    indices = (*shape[:batch], draft.size("columns"), len(indexed))
    draft.follow(1, indices, _index_range(draft, min(indexed)))


def _index_range(draft: OpDraft, size: int) -> ValueRange:
    draft.require(size > 0)
    return ValueRange(draft.pick("least index", (0, -size)), size - 1, step=1)


@fills("ScatterElements", "ScatterND")
def _draw_scatter(draft: OpDraft) -> None:
    """Draw a scatter. ONNX leaves open which of two updates wins, so only a reduction has two."""
    shape = draft.lead(WITH_AXES)
    is_reduced = draft.attr("reduction", ("none", "add", "max", "min")) != "none"
    count = draft.size("columns") if is_reduced else 1
    if draft.op == "ScatterND":
        draft.follow(1, (count, 1), _index_range(draft, shape[0]))
        draft.follow(2, (count, *shape[1:]))
    else:
        axis = draft.attr("axis", range(len(shape)))
        draft.follow(1, _resized(shape, axis, count), _index_range(draft, shape[axis]))
        draft.follow(2, _resized(shape, axis, count))


@fills("TensorScatter")
def _draw_tensor_scatter(draft: OpDraft) -> None:
    shape = draft.lead((3, 4))
    axis = draft.attr("axis", range(1, len(shape) - 1))
    length = draft.pick("length", (1, 2))
    is_linear = draft.attr("mode", ("linear", "circular")) == "linear"
    draft.require(length <= shape[axis])
    draft.follow(1, _resized(shape, axis, length))
    draft.follow(2, shape[:1], ValueRange(0, shape[axis] - length * is_linear, step=1))


@fills("OneHot")
def _draw_one_hot(draft: OpDraft) -> None:
    draft.attr("axis", range(len(draft.lead(span=ValueRange(-4, 4, step=1))) + 1))
    draft.attr("depth", (3, 5))
    draft.follow(1, (2,))


@fills("ReverseSequence")
def _draw_reverse_sequence(draft: OpDraft) -> None:
    shape, time = draft.lead((2, 3)), draft.attr("time_axis", (0, 1))
    batch = shape[draft.attr("batch_axis", [1 - time])]
    draft.follow(1, (batch,), ValueRange(0, shape[time], step=1))


@fills("TopK")
def _draw_top_k(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    size = shape[draft.attr("axis", range(len(shape))[::-1])]
    draft.require(draft.attr("k", (1, size, size // 2)) > 0)


@fills("Trilu")
def _draw_trilu(draft: OpDraft) -> None:
    draft.lead((2, 3))
    draft.follow(1, (), ValueRange(-2, 2, step=1))


@fills("CumProd", "Det")
def _draw_long_product(draft: OpDraft) -> None:
    shape = draft.lead((2, 3), span=ValueRange(-1, 1))
    draft.require(0 not in shape and max(shape) <= 5)


@fills("DepthToSpace", "SpaceToDepth")
def _draw_blocks(draft: OpDraft) -> None:
    draft.lead([4])
    draft.attr("blocksize", (2, 1))
    draft.attr("mode", ("DCR", "CRD"))


@fills("Concat", "QConcat")
def _draw_concat(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    axis = draft.attr("axis", range(len(shape)))
    for position in range(1, draft.arity):
        draft.follow(position, _resized(shape, axis, draft.size(f"part {position}")))


@fills("Split")
def _draw_split(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    size = shape[draft.attr("axis", range(len(shape)))]
    draft.attr("split", [(size // 2, size - size // 2), (size - 1, 1), (1, size - 2, 1)])


@fills("Slice", "QSlice")
def _draw_slice(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    sizes = [shape[axis] for axis in draft.attr("axes", _subsets(range(len(shape))))]
    cuts: list[Callable[[int], Sizes]] = [
        lambda n: (1, n, 1),
        lambda n: (0, n - 1, 1),
        lambda n: (0, n, 2),
        lambda n: (n - 1, -1, -1),
        lambda n: (n - 1, 0, -2),
    ]
    columns = zip(*map(draft.pick("cut", cuts), sizes), strict=True)
    for name, column in zip(("starts", "ends", "steps"), columns, strict=True):
        draft.attr(name, [column])


@fills("Pad", "QPad")
def _draw_pad(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    none, one = (0,) * len(shape), (1,) * len(shape)
    draft.attr("pads", [none + one, one + one, (*none[1:], 2, *none), (*none[1:], -1, *one)])
    if draft.attr("mode", ("constant", "edge", "reflect", "wrap")) == "constant":
        draft.attr("value", (0, 1))
    else:
        draft.require(min(shape) > 2)


@fills("Reshape")
def _draw_reshape(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    merged = (math.prod(shape[:2]), *shape[2:])
    draft.attr("shape", [(1, *shape), (math.prod(shape),), shape[::-1], merged])


@fills("Squeeze")
def _draw_squeeze(draft: OpDraft) -> None:
    draft.attr("axes", _subsets([i for i, size in enumerate(draft.lead(WITH_AXES)) if size == 1]))


@fills("Expand")
def _draw_expand(draft: OpDraft) -> None:
    shape = draft.lead()
    draft.attr("shape", [(2, *shape), tuple(3 if size == 1 else size for size in shape)])


@fills("Tile")
def _draw_tile(draft: OpDraft) -> None:
    ones = (1,) * len(draft.lead(WITH_AXES))
    draft.attr("repeats", [(2, *ones[1:]), (*ones[1:], 3), (2,) * len(ones)])


@fills("Resize", "QResize")
def _draw_resize(draft: OpDraft) -> None:
    height, width = draft.lead([4])[2:]
    draft.require(min(height, width) > 1)
    draft.attr("axes", [(2, 3)])
    if draft.pick("is by sizes", (False, True)):
        draft.attr("sizes", [(2 * height, 2 * width), (4 * height, width)])
    else:
        draft.attr("scales", [(2.0, 2.0), (1.0, 4.0)])
    if draft.attr("mode", ("nearest", "linear", "cubic")) == "nearest":
        draft.attr("nearest_mode", ("round_prefer_floor", "floor", "ceil", "round_prefer_ceil"))
    else:
        draft.require(draft.dtype.is_float or draft.op == "QResize")
    modes = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    draft.attr("coordinate_transformation_mode", modes)
    for name in ("antialias", "exclude_outside"):
        draft.attr(name, (False, True) if draft.attrs["mode"] == "cubic" else (False,))


@fills("QuantizeLinear", "DequantizeLinear")
def _draw_scale_and_zero_point(draft: OpDraft) -> None:
    shape = draft.lead(WITH_AXES)
    draft.require(draft.op == "DequantizeLinear" or draft.dtype == DType.FLOAT32)
    spread = draft.pick("spread", [(), (shape[draft.attr("axis", range(len(shape)))],)])
    draft.follow(1, spread, _POWERS_OF_TWO)
    draft.follow(2, spread, ValueRange(0, 0) if draft.dtype == DType.INT32 else None)
    if draft.op == "QuantizeLinear":
        draft.attr("output_dtype", [zero.dtype for zero in draft.inputs[2:] if zero] or BYTES)


@fills("QConv", "QMatMul")
def _draw_quantised_layer(draft: OpDraft) -> None:
    if draft.op == "QConv":
        channels = draw_filters(draft)
    else:
        channels = draft.size("columns")
        draft.follow(1, (draft.lead((2, 3, 4))[-1], channels))
    spread = draft.pick("spread", [(channels,), (1,)])
    draft.follow(2, spread, _POWERS_OF_TWO)
    draft.follow(3, (channels,))
    draft.follow(4, spread)


def _quantisation_attributes(draft: OpDraft) -> None:
    """Draw scales, zero points and limits. Scales are powers of two, so float ops are exact."""
    least, greatest = limits(draft.dtype)
    is_curved = draft.op in ("QSoftmax", *_INEXACT_OPS)
    scales, zeros = (1 / 64, 1 / 16) if is_curved else (0.5, 0.25, 2.0), (0, 3, least + 100)
    if draft.op in _INEXACT_OPS:
        draft.attr("y_scale", _ODD_SCALES)
    for name in signature_of(draft.op).parameters:
        if name in ("x_scale", "a_scale", "b_scale", "y_scale"):
            draft.attr(name, scales)
        elif name in ("x_zero", "a_zero", "b_zero", "y_zero"):
            draft.attr(name, zeros)
        elif name in ("x_scales", "x_zeros"):
            options, count = scales if name == "x_scales" else zeros, len(draft.inputs)
            draft.attr(name, [tuple(draft.pick(f"{name} {n}", options) for n in range(count))])
    draft.attr("low", (least, draft.attrs["y_zero"]))
    draft.attr("high", (greatest, draft.attrs["y_zero"] + 6))


def _resized(shape: Sizes, axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])
