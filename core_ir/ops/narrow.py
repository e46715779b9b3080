"""Block-quantised weights of 2, 4 or 8 bits, packed as onnxruntime packs them. A *level* is an
unsigned field of `bits` bits, and the lowest field of a byte comes first. It stands for
`(level - zero) * scale`. Each `block_size` levels of a row share a scale and a zero point. Zero
points are packed like levels, and without them each is `2 ** (bits - 1)`."""

import numpy as np

from core_ir.builder import Builder
from core_ir.compute import Tensor, compute
from core_ir.dim import Dim, ceil_div
from core_ir.expr import Expr, apply, as_expr
from core_ir.graph import Constant, Node, Value
from core_ir.op import composite, primitive
from core_ir.ops._checks import require, require_at_most, require_kind, require_shape
from core_ir.ops._common import converted, cut, reshaped, widened_float
from core_ir.spelling import written_as
from core_ir.types import Array, DType, Shape

WIDTHS = (2, 4, 8)
"""The bits that a level may have."""
ACTIVATION_LEVELS = 127
LEAST_STEP = float(np.finfo(np.float32).smallest_normal)
"""The scale of a block of activations that are all 0."""


@primitive("DequantizeNBits")
def dequantize_n_bits(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    length: int,
) -> Tensor:
    """The values of the first `length` levels in each row of `packed`, which is uint8. Rows lie
    along the last axis of each operand. It is never folded, so that weights stay small."""
    require(bits in WIDTHS, f"bits must be 2, 4 or 8, not {bits}")
    require(block_size > 0, f"block_size must be 1 or more, not {block_size}")
    require(packed.dtype == DType.UINT8 and packed.rank > 0, f"the levels are {packed.type}")
    require_kind("u", packed, zeros)
    require_kind("f", scales)
    *rows, width = packed.shape
    blocks = ceil_div(length, block_size)
    require_at_most(length, width * (8 // bits), "the number of levels in a row")
    require_shape(scales, (*rows, blocks), "the scales")
    if zeros:
        require_shape(zeros, (*rows, ceil_div(blocks, 8 // bits)), "the zero points")

    def level(x: Tensor, row: Shape, position: Dim) -> Expr:
        byte = x[*row, position // (8 // bits)]
        shift = as_expr(position % (8 // bits) * bits, DType.UINT8)
        return (apply("shr", byte, shift) & (1 << bits) - 1).cast(DType.FLOAT32)

    def element(*index: Dim) -> Expr:
        row, block = index[:-1], index[-1] // block_size
        zero = level(zeros, row, block) if zeros else 1 << bits - 1
        steps = level(packed, row, index[-1]) - zero
        return (steps * scales[*row, block].cast(DType.FLOAT32)).cast(scales.dtype)

    return compute((*rows, length), element)


@written_as("DequantizeNBits")
def _write_dequantize(builder: Builder, node: Node) -> Value:
    packed, scales, *given = node.operands
    bits, axis = node.attrs["bits"], packed.rank - 1
    shifts = Constant.of(f"shifts({bits})", np.arange(0, 8, bits, dtype=np.uint8))

    def unpacked(x: Value, length: Dim) -> Value:
        column = reshaped(builder, x, (*x.shape, 1))
        fields = builder.add("BitShift", column, shifts, direction="RIGHT")
        levels = builder.add("BitwiseAnd", fields, builder.scalar(2**bits - 1, DType.UINT8))
        rows = reshaped(builder, levels, (*x.shape[:-1], x.shape[-1] * (8 // bits)))
        return cut(builder, rows, axis, 0, length)

    if given:
        zeros = unpacked(given[0], scales.shape[-1])
    else:
        middle = builder.scalar(2 ** (bits - 1), DType.UINT8)
        zeros = builder.add("Expand", middle, shape=scales.shape)
    levels, size = unpacked(packed, node.attrs["length"]), node.attrs["block_size"]
    return builder.add("DequantizeLinear", levels, scales, zeros, axis=axis, block_size=size)


@composite("MatMulNBits")
def matmul_n_bits(
    builder: Builder,
    x: Value,
    weights: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int,
    block_size: int,
    rounds_activations: bool = False,
) -> Value:
    """`x @ w`, where each row of `weights` holds a column of `w`. `weights` is [columns, blocks,
    block_size * bits / 8], `scales` is [columns, blocks], and `zeros` has a row for each column.
    With `rounds_activations`, each block of `x` is first rounded to the nearest multiples of its
    largest magnitude over 127, so that integers can be multiplied."""
    require_kind("f", x, scales)
    require(x.rank > 0 and weights.rank == 3, f"cannot multiply {x.type} by {weights.type}")
    columns, blocks, width = weights.shape
    require(isinstance(x.shape[-1], int), f"the depth must be fixed, not {x.shape[-1]}")
    require(width * 8 == block_size * bits, f"a block of {block_size} cannot have {width} bytes")
    require_shape(scales, (columns, blocks), "the scales")
    rows = reshaped(builder, weights, (columns, blocks * width))
    matrix = builder.add(
        "DequantizeNBits", rows, scales, zeros, bits=bits, block_size=block_size, length=x.shape[-1]
    )
    left = _rounded_by_blocks(builder, x, block_size) if rounds_activations else x
    right = converted(builder, builder.add("Transpose", matrix, perm=(1, 0)), left.dtype)
    return converted(builder, builder.add("MatMul", left, right), x.dtype)


def _rounded_by_blocks(builder: Builder, x: Value, size: int) -> Value:
    *rows, depth = x.shape
    blocks, padded = ceil_div(depth, size), widened_float(builder, x)
    if missing := blocks * size - depth:
        padded = builder.add("Pad", padded, pads=(*[0] * (2 * x.rank - 1), missing))
    values = reshaped(builder, padded, (*rows, blocks, size))
    largest = builder.add("ReduceMax", builder.add("Abs", values), axes=(x.rank,))
    step = builder.add("Div", largest, builder.scalar(ACTIVATION_LEVELS, values.dtype))
    step = builder.add("Max", step, builder.scalar(LEAST_STEP, values.dtype))
    rounded = builder.add("Mul", builder.add("Round", builder.add("Div", values, step)), step)
    rounded = reshaped(builder, rounded, padded.shape)
    return cut(builder, rounded, x.rank - 1, 0, depth) if missing else rounded


def packed_levels(levels: Array, bits: int) -> Array:
    """Pack the last axis of unsigned bytes, with zeros to fill up the end."""
    per_byte = 8 // bits
    packed = np.zeros((*levels.shape[:-1], -(-levels.shape[-1] // per_byte)), np.uint8)
    for field in range(per_byte):
        part = levels[..., field::per_byte]
        packed[..., : part.shape[-1]] |= part << field * bits
    return packed


def unpacked_levels(packed: Array, bits: int) -> Array:
    """Give each level along the last axis a byte of its own."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape(fields & 2**bits - 1, (*packed.shape[:-1], -1))
