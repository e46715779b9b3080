"""Weights of fewer than 8 bits. The IR has no such type, so they are read as bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from byoc.frontend.protos import plain_attributes
from byoc.frontend.topology import FileNode
from core_ir.errors import ModelError, UnsupportedError
from core_ir.graph import Constant, Value
from core_ir.types import Array, DType

if TYPE_CHECKING:
    from byoc.frontend.scope import Scope

MATMUL_N_BITS = "com.microsoft::MatMulNBits"


def read_matmul_n_bits(scope: Scope, node: FileNode, inputs: Sequence[Value | None]) -> Value:
    """Read onnxruntime's product with block-quantised weights as DequantizeLinear and MatMul."""
    padded: list[Value | None] = [*inputs, *[None] * 6]
    x, weights, scales, zeros, groups, bias = padded[:6]
    attrs = {"bits": 4, **plain_attributes(node.proto)}
    if not (x and weights and scales and attrs.keys() >= {"K", "N", "block_size"}):
        raise ModelError("it needs A, B and scales, and the attributes K, N and block_size")
    depth, width, bits, block = (attrs[name] for name in ("K", "N", "bits", "block_size"))
    if groups or bits not in (2, 4, 8) or (zeros and zeros.dtype != DType.UINT8):
        raise UnsupportedError(
            "only 2, 4 or 8 bits, with packed zero points and no g_idx, are read"
        )
    blocks = -(-depth // block)

    def by_column(value: Value, rows: int, bits: int | None) -> Constant:
        """A constant that has a row for each column of the product, unpacked and transposed."""
        if not isinstance(value, Constant):
            raise UnsupportedError(f"its input {value.name!r} is known only at run time")
        scope.folder.baked.add(value.name)
        table = value.data.reshape(width, -1)
        table = table if bits is None else _unpacked(table, bits)
        return scope.folder.constant(f"{value.name}.unpacked", table[:, :rows].T)

    zero_points = zeros and by_column(zeros, blocks, bits)
    zero_points = zero_points or scope.folder.constant(
        f"{weights.name}.zeros", np.full((blocks, width), 1 << (bits - 1), np.uint8)
    )
    parts = by_column(weights, depth, bits), by_column(scales, blocks, None), zero_points
    matrix = scope.add(node, "DequantizeLinear", *parts, axis=0, block_size=block)
    product = scope.add(node, "MatMul", x, matrix)
    return scope.add(node, "Add", product, bias) if bias else product


def _unpacked(rows: Array, bits: int) -> Array:
    """Give each field of `bits` bits a byte of its own. The lowest field comes first."""
    fields = rows[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape(fields & ((1 << bits) - 1), (len(rows), -1))
