"""Reading the ops whose result takes its shape from operands that only a run can tell.

Ordinary nodes work out the extents, `bind_sizes` gives those symbols, and the op has its usual form
in terms of them. An element that is known at build time stays a number.
"""

from collections.abc import Sequence
from typing import Any

from core_ir.builder import Builder
from core_ir.dim import Dim, Symbolic, product
from core_ir.errors import UnsupportedError
from core_ir.graph import Value
from core_ir.ops._checks import by_axis, require, require_length
from core_ir.ops._common import converted, counting, cut, integer, integers, reshaped, wide_type
from core_ir.ops.layout import expanded_shape
from core_ir.ops.resize import Scale
from core_ir.spelling import Results, Use, flag, reader_of, reads_computed
from core_ir.types import DType, Shape

_REDUCED = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
_ENDLESS = 2.0**62
_SIMPLE_DENOMINATORS, _FINEST_DENOMINATOR = 1024, 1 << 22


def _known(use: Use, vector: Value) -> Sequence[Dim | None]:
    """The elements of a vector of sizes, with None for each that only a run can tell."""
    require(vector.rank == 1, f"{vector.name!r} must be a vector, not {vector.type}")
    if not vector.type.is_static:
        raise UnsupportedError(f"the length of {vector.name!r} is known only at run time")
    return use.known(vector)


def _sizes(known: Sequence[Dim | None], bound: Shape) -> Shape:
    """A shape of the sizes that are known, and of the bound symbols for the others."""
    return tuple(new if dim is None else dim for dim, new in zip(known, bound, strict=True))


def _bound(use: Use, vector: Value) -> Shape:
    """The elements of a vector of sizes, with a new symbol for each that only a run can tell."""
    return _sizes(_known(use, vector), use.bind(vector))


def _as_usual(use: Use, *operands: Value, **attrs: Any) -> Sequence[Value]:
    """Hand over to the op's ordinary reader, now that the sizes are attributes."""
    results = reader_of(use.op)[0](use, *operands, **attrs)
    return [results] if isinstance(results, Value) else results


@reads_computed("ConstantOfShape")
def _read_constant_of_shape(use: Use, shape: Value, **attrs: Any) -> Results:
    return _as_usual(use, input=_bound(use, shape), **attrs)


@reads_computed("Tile")
def _read_tile(use: Use, x: Value, repeats: Value) -> Results:
    return use.emit(x, repeats=_bound(use, repeats))


@reads_computed("Reshape")
def _read_reshape(use: Use, x: Value, shape: Value, *, allowzero: int = 0) -> Results:
    b, known = use.builder, list(_known(use, shape))
    one, size, given = integer(b, 1), integer(b, x.type.size), shape

    def extents(beyond: int) -> list[Dim]:
        return [*x.shape, *[beyond] * len(known)][: len(known)]

    if not allowzero:
        own = extents(0)
        known = [old if dim == 0 else dim for dim, old in zip(known, own, strict=True)]
        is_copied = b.add("Equal", shape, integer(b, 0))
        shape = b.add("Where", is_copied, integers(b, own), shape)
        # As in the usual reader, the copied axes cancel.
        given = b.add("Where", is_copied, one, given)
        leading = b.add("Where", is_copied, one, integers(b, extents(1)))
        trailing = integer(b, product(x.shape[len(own) :]))
        size = b.add("Mul", b.add("ReduceProd", leading, axes=(0,)), trailing)
    is_open = b.add("Equal", given, integer(b, -1))
    others = b.add("ReduceProd", b.add("Where", is_open, one, given), axes=(0,))
    shape = b.add("Where", is_open, b.add("Div", size, others), shape)
    return use.emit(x, shape=_sizes([None if d == -1 else d for d in known], use.bind(shape)))


@reads_computed("Expand")
def _read_expand(use: Use, x: Value, shape: Value) -> Results:
    b, known = use.builder, _known(use, shape)
    own = [*[1] * len(known), *x.shape][x.rank :]
    shape = b.add("Where", b.add("Equal", shape, integer(b, 1)), integers(b, own), shape)
    wanted = _sizes(known, use.bind(shape))
    result = expanded_shape(x, wanted)
    # By way of the bound sizes, so that the run checks them even where the result's are known.
    checked = list(result)
    for axis, dim in enumerate(known, -len(known)):
        checked[axis] = wanted[axis] if dim is None else result[axis]
    return reshaped(b, b.add("Expand", x, shape=tuple(checked)), result)


@reads_computed("Range")
def _read_range(use: Use, start: Value, limit: Value, delta: Value, **_: DType) -> Results:
    b, dtype = use.builder, start.dtype
    wide = wide_type(dtype) if dtype.is_float else DType.INT64
    scalars = [converted(b, b.add("Reshape", v, shape=()), wide) for v in (start, limit, delta)]
    return converted(b, _range(use, *scalars), dtype)


def _range(use: Use, start: Value, limit: Value, delta: Value) -> Value:
    b = use.builder
    (count,) = use.bind(
        _count(b, start, limit, delta), if_negative="its step is 0, or it has no end"
    )
    steps = converted(b, counting(b, count), start.dtype)
    return b.add("Add", b.add("Mul", steps, delta), start)


def _count(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    """The length of a range. That of one with no end is -1, which fails the run as a size."""
    span, step = (converted(b, v, DType.FLOAT64) for v in (b.add("Sub", limit, start), delta))
    zero, endless, refused = (b.scalar(n, DType.FLOAT64) for n in (0, _ENDLESS, -1))
    count = b.add("Ceil", b.add("Div", span, step))
    has_end = b.add("Less", b.add("Abs", count), endless)
    return b.add(
        "Cast", b.add("Where", has_end, b.add("Max", count, zero), refused), to=DType.INT64
    )


@reads_computed("Slice")
def _read_slice(
    use: Use,
    x: Value,
    starts: Value,
    ends: Value,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Results:
    b, count = use.builder, len(_known(use, starts))
    listed = [a for a in (_known(use, axes) if axes else range(count)) if isinstance(a, int)]
    known = [_known(use, v) if v else [1] * count for v in (starts, ends, steps)]
    require_length(count, ends=known[1], steps=known[2])
    vectors = [
        converted(b, v or integers(b, [1] * count), DType.INT64) for v in (starts, ends, steps)
    ]
    if axes and len(listed) != axes.shape[0]:
        return _sliced_anywhere(use, x, converted(b, axes, DType.INT64), vectors, steps is None)
    for axis, at in by_axis(listed, x.rank, range(count), "starts").items():
        start, end, step = (column[at] for column in known)
        if start is not None and end is not None and isinstance(step, int):
            span = {"starts": (start,), "ends": (end,), "axes": (axis,), "steps": (step,)}
            (x,) = _as_usual(use, x, **span)
        else:
            scalars = [b.add("Gather", vector, integer(b, at)) for vector in vectors]
            x = _sliced(use, x, axis, scalars, is_dense=step == 1)
    return x


def _sliced_anywhere(
    use: Use, x: Value, axes: Value, cuts: Sequence[Value], is_dense: bool
) -> Value:
    """Slice along axes that only a run can tell: all are cut, the unlisted ones from end to end."""
    b, wholes = use.builder, ([0] * x.rank, x.shape, [1] * x.rank)
    columns = [
        b.add("ScatterElements", integers(b, whole), axes, given)
        for whole, given in zip(wholes, cuts, strict=True)
    ]
    for axis in range(x.rank):
        x = _sliced(use, x, axis, [b.add("Gather", c, integer(b, axis)) for c in columns], is_dense)
    return x


def _sliced(use: Use, x: Value, axis: int, span: Sequence[Value], is_dense: bool) -> Value:
    """Slice one axis by a start, an end and a step that only a run can tell."""
    b, (start, end, step) = use.builder, span
    zero, size = integer(b, 0), integer(b, x.shape[axis])
    # Backwards, the first index is one less than the size, and the end may lie before the axis.
    shift = b.add("Neg", b.add("Cast", b.add("Less", step, zero), to=DType.INT64))

    def clamped(index: Value, least: Value) -> Value:
        index = b.add("Add", index, b.add("Where", b.add("Less", index, zero), size, zero))
        return b.add("Min", b.add("Max", index, least), b.add("Add", size, shift))

    start, end = clamped(start, zero), clamped(end, shift)
    if not is_dense:
        return b.add("Gather", x, _range(use, start, end, step), axis=axis)
    count = b.add("Max", b.add("Sub", end, start), zero)
    pair = b.add("Concat", *(b.add("Unsqueeze", v, axes=(0,)) for v in (start, count)), axis=0)
    first, length = use.bind(pair)
    return cut(b, x, axis, first, first + length)


@reads_computed("Split")
def _read_split(use: Use, x: Value, split: Value, **attrs: Any) -> Results:
    return _as_usual(use, x, split=_bound(use, split), **attrs)


@reads_computed("Pad")
def _read_pad(
    use: Use,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Results:
    b, known = use.builder, _known(use, pads)
    listed = _known(use, axes) if axes else range(x.rank)
    require_length(2 * len(listed), pads=known)
    if axes and not all(isinstance(axis, int) for axis in listed):
        sides = b.node("Split", [pads], {"axis": 0, "split": (len(listed),) * 2}).outputs
        pads = b.add("Concat", *(_on_axes(b, x.rank, axes, side) for side in sides), axis=0)
        known, listed = [None] * 2 * x.rank, range(x.rank)
    # No size is negative, so each pad is what it adds less what it crops.
    signed = b.add("Concat", pads, b.add("Neg", pads), axis=0)
    parts = use.bind(b.add("Max", signed, integer(b, 0)))
    amounts = tuple(parts[i] - parts[i + len(known)] for i in range(len(known)))
    attrs = {"pads": _sizes(known, amounts), "mode": mode, "axes": listed}
    fill = use.known(value) if value and mode == "constant" else ()
    if not value or not any(item is None or isinstance(item, Symbolic) for item in fill):
        return _as_usual(use, x, constant_value=fill, **attrs)
    everywhere = b.add("ConstantOfShape", shape=x.shape, value=True, dtype=DType.BOOL)
    (is_inside,), (padded,) = (_as_usual(use, each, **attrs) for each in (everywhere, x))
    return b.add("Where", is_inside, padded, reshaped(b, value, ()))


def _on_axes(b: Builder, rank: int, axes: Value, values: Value) -> Value:
    """A vector with an element for each axis: `values` at `axes`, and 0 at the others."""
    return b.add(
        "ScatterElements", integers(b, [0] * rank), converted(b, axes, DType.INT64), values
    )


@reads_computed(*(f"Reduce{kind}" for kind in _REDUCED))
def _read_reduction(use: Use, x: Value, axes: Value, *, keepdims: int, **_: int) -> Results:
    """Split each axis into a kept one and a reduced one. The run makes one of the two 1 long."""
    b, axes = use.builder, axes if axes.rank else reshaped(use.builder, axes, (1,))
    count, one, own = len(_known(use, axes)), integer(b, 1), integers(b, x.shape)
    require(count <= x.rank, f"it cannot reduce {count} axes of {x.type}")
    marks = _on_axes(b, x.rank, axes, integers(b, [1] * count))
    is_reduced = b.add("Equal", marks, one)
    kept, reduced = b.add("Where", is_reduced, one, own), b.add("Where", is_reduced, own, one)
    sizes = use.bind(b.add("Concat", kept, reduced, axis=0))
    split = tuple(size for axis in range(x.rank) for size in sizes[axis :: x.rank])
    odd = range(1, 2 * x.rank, 2)
    (y,) = _as_usual(use, reshaped(b, x, split), axes=odd, keepdims=0)
    if flag("keepdims", keepdims):
        return y
    rank = x.rank - count  # the reduced axes are all moved to a spare place after these
    places = b.add("CumSum", b.add("Sub", one, marks), axis=0, exclusive=True)
    shape = _on_axes(b, x.rank + 1, b.add("Where", is_reduced, integer(b, x.rank), places), kept)
    return reshaped(b, y, use.bind(cut(b, shape, 0, 0, rank)) if rank else ())


@reads_computed("Resize", "Upsample")
def _read_resize(use: Use, x: Value, *given: Value | None, **attrs: Any) -> Results:
    roles = ["scales"] if use.opset < 11 else ["roi", "scales", "sizes"]
    operands = {role: v for role, v in zip(roles, given, strict=False) if v and v.type.size != 0}
    mode = attrs.get("coordinate_transformation_mode")
    if "roi" in operands and mode == "tf_crop_and_resize":
        attrs["roi"] = _known(use, operands["roi"])
        if None in attrs["roi"]:
            raise UnsupportedError("its input 'roi' is known only at run time")
    if "sizes" in operands:
        attrs["sizes"] = _bound(use, operands["sizes"])
    if "scales" in operands:
        extents = [x.shape[axis] for axis in attrs.get("axes", range(x.rank))]
        attrs["scales"] = _scales(use, operands["scales"], extents)
    if mode == "tf_half_pixel_for_nn" and any(None in _known(use, v) for v in operands.values()):
        raise UnsupportedError(f"under {mode}, the axes that change must be known at build time")
    return _as_usual(use, x, **attrs)


def _scales(use: Use, scales: Value, extents: Sequence[Dim]) -> list[Scale]:
    b = use.builder
    known: Sequence[Any] = _known(use, scales)
    require_length(len(extents), scales=known)
    return [
        _ratio(use, b.add("Gather", scales, integer(b, i)), extent) if scale is None else scale
        for i, (scale, extent) in enumerate(zip(known, extents, strict=True))
    ]


def _ratio(use: Use, scale: Value, extent: Dim) -> Shape:
    """Bind the simplest fraction that a float32 stands for, as a build does for a constant.
    The extent is tried as a denominator too, since many a scale is a new size over the old."""
    b = use.builder
    simple = b.add("Range", start=1, limit=_SIMPLE_DENOMINATORS, delta=1, dtype=DType.INT64)
    downs = b.add("Concat", simple, integers(b, [extent, _FINEST_DENOMINATOR]), axis=0)
    exact, divisors = (converted(b, v, DType.FLOAT64) for v in (scale, downs))
    ups = b.add("Round", b.add("Mul", divisors, exact))
    fits = b.add("Equal", converted(b, b.add("Div", ups, divisors), scale.dtype), scale)
    will_do = b.add("Or", fits, b.add("Equal", downs, integer(b, _FINEST_DENOMINATOR)))
    first = b.add("ArgMax", converted(b, will_do, DType.INT32))
    up = converted(b, b.add("Gather", ups, first), DType.INT64)
    up = b.add("Where", b.add("Greater", up, integer(b, 0)), up, integer(b, -1))
    pair = b.add("Concat", up, b.add("Gather", downs, first), axis=0)
    return use.bind(pair, if_negative="its scales must be positive")
