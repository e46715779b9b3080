"""The quantised ops as ONNX spells them: a float op between DequantizeLinear and QuantizeLinear."""

from core_ir.builder import Builder
from core_ir.graph import Node, Value
from core_ir.op import find_op
from core_ir.ops._requantisation import ACTIVATIONS
from core_ir.ops.quantisation import limits, require_onnx_rounding
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.shapes import broadcast
from core_ir.spelling import written_as
from core_ir.types import DType

_PRODUCTS = ("QConv", "QMatMul")


@written_as(*(op for op in QUANTISED_OPS if op not in _PRODUCTS))
def _write_unweighted(builder: Builder, node: Node) -> Value:
    attrs = node.attrs
    grids = [(attrs[f"{side}_scale"], attrs[f"{side}_zero"]) for side in ACTIVATIONS[node.op]]
    grids = grids or list(zip(attrs["x_scales"], attrs["x_zeros"], strict=True))
    reals = [_dequantised(builder, x, *grid) for x, grid in zip(node.operands, grids, strict=True)]
    real = reals[0] if node.op == "QIdentity" else _float_op(builder, node, *reals)
    return _requantised(builder, node, real)


@written_as(*_PRODUCTS)
def _write_product(builder: Builder, node: Node) -> Value:
    """Spell a product, with its weights and its bias dequantised too."""
    x, w, w_scale = node.operands[:3]
    bias, w_zero = (*node.inputs[3:], None, None)[:2]
    if w_zero is not None and w_zero.shape != w_scale.shape:
        shape = broadcast(w_scale.shape, w_zero.shape)
        w_scale, w_zero = (builder.add("Expand", v, shape=shape) for v in (w_scale, w_zero))
    axis = 0 if node.op == "QConv" else w.rank - 1
    operands = [
        _dequantised(builder, x, node.attrs["x_scale"], node.attrs["x_zero"]),
        builder.add("DequantizeLinear", w, w_scale, w_zero, axis=axis),
    ]
    if bias is not None and bias.dtype == DType.INT32:
        unit = builder.add("Mul", w_scale, builder.scalar(node.attrs["x_scale"], DType.FLOAT32))
        bias = builder.add("DequantizeLinear", bias, unit)
    if node.op == "QConv" or bias is None:
        return _requantised(builder, node, _float_op(builder, node, *operands, bias))
    unbiased = _float_op(builder, node, *operands)
    return _requantised(builder, node, builder.add("Add", unbiased, bias))


def _float_op(builder: Builder, node: Node, *operands: Value | None) -> Value:
    op = find_op(node.op.removeprefix("Q"))
    attrs = {name: a for name, a in node.attrs.items() if name in op.signature.parameters}
    return builder.add(op.name, *operands, **attrs)


def _dequantised(builder: Builder, x: Value, scale: float, zero: int) -> Value:
    grid = builder.scalar(scale, DType.FLOAT32), builder.scalar(zero, x.dtype)
    return builder.add("DequantizeLinear", x, *grid)


def _requantised(builder: Builder, node: Node, y: Value) -> Value:
    """Bound and quantise a result. The file's own Relu or Clip comes back, for plans name it."""
    require_onnx_rounding(node)
    scale, zero, low, high = (node.attrs[name] for name in ("y_scale", "y_zero", "low", "high"))
    dtype, in_file = node.output.dtype, {origin.op for origin in node.origins}
    if "Relu" in in_file and (low, high) == (zero, limits(dtype)[1]):
        y = builder.add("Relu", y)
    elif "Clip" in in_file or (low, high) != limits(dtype):
        reals = [(level - zero) * scale for level in (low, high)]
        y = builder.add("Clip", y, *(builder.scalar(real, DType.FLOAT32) for real in reals))
    grid = builder.scalar(scale, DType.FLOAT32), builder.scalar(zero, dtype)
    return builder.add("QuantizeLinear", y, *grid, output_dtype=dtype)
