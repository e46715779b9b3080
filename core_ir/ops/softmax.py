"""Softmax and its relatives. Their parts work on float16 in float32."""

from core_ir.builder import Builder
from core_ir.dim import maximum, product
from core_ir.graph import Value
from core_ir.op import composite
from core_ir.ops._common import converted, counting, replaced, require_kind, reshaped, widened_float
from core_ir.shapes import normal_axis
from core_ir.spelling import Results, Use, reads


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
