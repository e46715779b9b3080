"""Between floats and integers. The scale and the zero point have one element, or one for each
position along `axis`, or one for each block of `block_size` positions along it."""

from typing import Any

from core_ir.compute import Tensor, compute, reshape
from core_ir.dim import Dim, ceil_div
from core_ir.errors import UnsupportedError
from core_ir.expr import Expr, Operand, apply, identity_of, select
from core_ir.graph import Attrs, Node, Value
from core_ir.op import primitive
from core_ir.ops._common import replaced, require, require_axes, require_kind, require_shape
from core_ir.shapes import normal_axis
from core_ir.spelling import Results, Use, needs_opset, reads, writes
from core_ir.types import DType, Shape

BYTES = (DType.INT8, DType.UINT8)


@primitive("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 0,
    block_size: int = 0,
    output_dtype: DType = DType.UINT8,
) -> Tensor:
    """`round(x / scale) + zero_point`, saturated. Halves go to the even side, and NaN to the
    least integer."""
    dtype = DType(output_dtype)
    require(dtype.is_integer and dtype.itemsize <= 2, f"cannot quantise to {dtype}")
    if zero_point is not None:
        require(zero_point.dtype == dtype, f"the zero point is {zero_point.dtype}, not {dtype}")

    def element(*index: Dim) -> Expr:
        step, zero = (_parameter(p, x, index, axis, block_size) for p in (scale, zero_point))
        return quantised(x[index].cast(DType.FLOAT32) / step, zero, *limits(dtype)).cast(dtype)

    return compute(x.shape, element)


@primitive("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 0,
    block_size: int = 0,
) -> Tensor:
    """`(x - zero_point) * scale`. It is never folded, so that weights stay small."""
    require_kind("iu", x, zero_point)
    require_kind("f", scale)

    def element(*index: Dim) -> Expr:
        step, zero = (_parameter(p, x, index, axis, block_size) for p in (scale, zero_point))
        return ((x[index].cast(DType.FLOAT32) - zero) * step).cast(scale.dtype)

    return compute(x.shape, element)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    return int(identity_of("max", dtype)), int(identity_of("min", dtype))


def quantised(steps: Expr, zero: Operand, low: int, high: int) -> Expr:
    """The whole number from `low` to `high` that is nearest to `steps` above `zero`."""
    level = apply("round", steps) + zero
    return select(level > low, apply("min", level, high), low)


def _parameter(table: Tensor | None, x: Tensor, index: Shape, axis: int, block: int) -> Operand:
    """The scale or the zero point for one element of `x`, as a float32."""
    if table is None:
        return 0
    if table.type.size == 1:
        return reshape(table, ())[()].cast(DType.FLOAT32)
    require_axes([axis], x.rank)
    require(block >= 0, f"block_size must be 0 or more, not {block}")
    shape: Shape = (x.shape[axis],)
    at: Shape = (index[axis],)
    if block:
        shape = replaced(x.shape, axis, ceil_div(x.shape[axis], block))
        at = replaced(index, axis, index[axis] // block)
    require_shape(table, shape, "the scales and zero points")
    return table[at].cast(DType.FLOAT32)


@reads("QuantizeLinear")
def _read_quantize(
    use: Use,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    output_dtype: DType | None = None,
    precision: int = 0,
    saturate: int = 1,  # only for 8-bit floats
    **spread: int,
) -> Results:
    if precision:
        raise UnsupportedError("it sets the precision of its division")
    dtype = output_dtype or (zero_point.dtype if zero_point else DType.UINT8)
    return use.emit(x, scale, zero_point, output_dtype=dtype, **_spread(x, scale, **spread))


@reads("DequantizeLinear")
def _read_dequantize(
    use: Use,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    output_dtype: DType | None = None,
    **spread: int,
) -> Results:
    if output_dtype not in (None, scale.dtype):
        raise UnsupportedError(f"its scale is {scale.dtype}, but its result {output_dtype}")
    return use.emit(x, scale, zero_point, **_spread(x, scale, **spread))


def _spread(x: Value, scale: Value, axis: int = 1, block_size: int = 0) -> dict[str, Any]:
    """The attributes that say how scales are spread over `x`. A single scale needs none."""
    if scale.type.size == 1:
        return {}
    return {"axis": normal_axis(axis, x.rank), "block_size": block_size}


@writes("QuantizeLinear", "DequantizeLinear")
def _write(node: Node) -> Attrs:
    """Write the attributes, less those that go without saying and would need a later opset."""
    implied = {"block_size": 0, "output_dtype": (node.inputs[2:] and node.output.dtype) or "uint8"}
    return {name: value for name, value in node.attrs.items() if value != implied.get(name)}


@needs_opset("QuantizeLinear")
def _opset_of_quantize(node: Node) -> int:
    x, scale, *_ = node.operands
    return 13 if x.dtype == scale.dtype else 23
