"""A float product of two dequantised operands, as a product of their bytes that is then scaled.

    Σ (a - p) s · (b - q) t  =  s t Σ (a - p)(b - q)

That holds where neither the scales nor the zero points change along the sum. It is what is left of
a quantised layer whose result stays in floats, such as a network's last.
"""

from dataclasses import replace

from byoc.lowering.analysis.tensor_graph import (
    Accumulation,
    Factor,
    as_accumulation,
    inlined,
    is_view,
    reduces,
    symbols_used,
)
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.zero_points import split_integer_sum
from byoc.lowering.emit.storage import through_view
from core_ir.compute import Computed, Read, Reshaped, Tensor, reshape
from core_ir.dim import proves_at_most
from core_ir.expr import Apply, Expr, Literal
from core_ir.ops.quantisation import BYTES
from core_ir.shapes import size_of
from core_ir.types import DType

_SUM = DType.INT32
_DEEPEST = (2**31 - 1) // 255**2
"""The most products of bytes whose sum surely fits an int32."""


def with_integer_sum(tensor: Tensor, machine: Machine) -> Tensor:
    """Rewrite such a product, if the machine has dot products of bytes."""
    if isinstance(tensor, Reshaped) and (source := as_accumulation(tensor.source)):
        inner = with_integer_sum(source.tensor, machine)
        return tensor if inner is source.tensor else reshape(inner, tensor.shape)
    source = as_accumulation(tensor) if machine.byte_dot else None
    if source is None or not proves_at_most(size_of(source.inner_axes), _DEEPEST):
        return tensor
    match [_steps_and_scale(factor, source) for factor in source.factors]:
        case [(a, s), (b, t)]:
            total = replace(source.reduce, dtype=_SUM, body=a * b)
            scaled = replace(source.tensor, body=total.cast(tensor.dtype) * (s * t))
            split = split_integer_sum(scaled, machine)
            return tensor if split is scaled else split
    return tensor


def _steps_and_scale(factor: Factor, source: Accumulation) -> tuple[Expr, Expr] | None:
    """Recognise dequantised bytes, and give them as int32s less their zero point, and the scale."""
    tensor, index = factor.tensor, factor.index
    while is_view(tensor):
        tensor, index = through_view(tensor, index)
    if factor.outside is not None or not isinstance(tensor, Computed) or reduces(tensor):
        return None
    match inlined(tensor, index):
        case Apply(DType.FLOAT32, "mul", (Apply(_, "sub", (real, real_zero)), scale)):
            level, zero = _widened_byte(real), _widened_byte(real_zero)
            varies = set(source.inner_axes) & {*symbols_used(real_zero), *symbols_used(scale)}
            if level is None or varies:
                return None
            if isinstance(real_zero, Literal) and real_zero.value == 0:
                return level, scale
            return None if zero is None else (level - zero, scale)
    return None


def _widened_byte(real: Expr) -> Expr | None:
    """A byte that is read and converted to a float, converted to an int32 instead."""
    match real:
        case Apply(_, "cast", (Read() as read,)) if read.dtype in BYTES:
            return read.cast(_SUM)
    return None
