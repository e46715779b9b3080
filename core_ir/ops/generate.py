"""Ops that make a tensor from their attributes alone."""

import math
from collections.abc import Sequence
from typing import Any

from core_ir.compute import Tensor, compute
from core_ir.dim import Dim, ceil_div, maximum, product
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, Scalar, as_expr, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._checks import only, require
from core_ir.ops._common import wide_type
from core_ir.shapes import flatten
from core_ir.spelling import Contents, Results, Use, reads, writes
from core_ir.types import Array, DType, Shape, TensorType

DIMS = "Dims"
"""The op that carries symbolic values. It is the only one that ONNX does not have."""


@primitive(DIMS)
def dims(*, values: tuple[Dim, ...], shape: tuple[int, ...], dtype: DType = DType.INT64) -> Tensor:
    """A small integer tensor whose elements, in row-major order, are symbolic sizes."""
    require(len(values) == product(shape), f"{len(values)} values do not fill {list(shape)}")

    def element(*index: Dim) -> Expr:
        position, result = as_expr(flatten(index, shape)), as_expr(values[0] if values else 0)
        for other, value in enumerate(values[1:], 1):
            result = select(position.eq(other), as_expr(value), result)
        return result.cast(DType(dtype))

    return compute(shape, element)


@reads("Shape")
def _read_shape(use: Use, x: Value, *, start: int = 0, end: int | None = None) -> Results:
    """A constant, or Dims."""
    values = x.shape[start:end]
    return use.builder.add(DIMS, values=values, shape=(len(values),))


@reads("Size")
def _read_size(use: Use, x: Value) -> Results:
    """A constant, or Dims."""
    return use.builder.add(DIMS, values=(x.type.size,), shape=())


@primitive("ConstantOfShape")
def constant_of_shape(*, shape: tuple[Dim, ...], value: Scalar, dtype: DType) -> Tensor:
    """Every element is `value`."""
    return compute(shape, lambda *_: as_expr(value, DType(dtype)))


@reads("ConstantOfShape")
def _read_constant_of_shape(use: Use, *, input: Shape, value: Array | None = None) -> Results:
    if value is None:
        return use.emit(shape=input, value=0.0, dtype=DType.FLOAT32)
    fill = only(value.ravel().tolist(), "value")
    return use.emit(shape=input, value=fill, dtype=DType.of(value.dtype))


@writes("ConstantOfShape")
def _write_constant_of_shape(node: Node) -> Attrs:
    value = Contents(TensorType(node.output.dtype, (1,)), (node.attrs["value"],))
    return {"input": node.attrs["shape"], "value": value}


@primitive("Range")
def arange(*, start: Dim | float, limit: Dim | float, delta: float, dtype: DType) -> Tensor:
    """`start + i * delta`, for as long as that is short of `limit`."""
    require(delta != 0, "delta is 0")
    wide = wide_type(DType(dtype))
    return compute(
        [_steps(start, limit, delta)],
        lambda i: (as_expr(i, wide) * delta + start).cast(DType(dtype)),
    )


def _steps(start: Any, limit: Any, delta: float) -> Dim:
    if isinstance(delta, int) and isinstance(limit - start, Dim):
        return maximum(ceil_div(limit - start if delta > 0 else start - limit, abs(delta)), 0)
    count = (limit - start) / delta
    require(math.isfinite(count), f"the range from {start} to {limit} by {delta} has no end")
    return maximum(math.ceil(count), 0)


@reads("Range")
def _read_range(
    use: Use, *, start: Sequence[Any], limit: Sequence[Any], delta: Sequence[Any], **_: DType
) -> Results:
    if not isinstance(step := only(delta, "delta"), Scalar):
        raise UnsupportedError(f"its delta is {step}")
    ends = {"start": only(start, "start"), "limit": only(limit, "limit")}
    return use.emit(**ends, delta=step, dtype=use.inputs[0].dtype)


@writes("Range")
def _write_range(node: Node) -> Attrs:
    scalar = TensorType(node.output.dtype, ())
    return {name: Contents(scalar, (node.attrs[name],)) for name in ("start", "limit", "delta")}
