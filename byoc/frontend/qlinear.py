"""onnxruntime's QLinear ops and QGemm, as functions of ONNX's own ops.

Each becomes a float op between DequantizeLinear and QuantizeLinear, and so a quantised group.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, helper, numpy_helper

from byoc.frontend.protos import plain_attributes
from core_ir.errors import ModelError
from core_ir.graph import Value
from core_ir.types import DType

DOMAIN = "com.microsoft"
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "ReduceMean", "AveragePool", "GlobalAveragePool")
_INPUTS = {
    **dict.fromkeys([f"QLinear{op}" for op in _UNARY], (4, 5)),
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], (7, 8)),
    "QLinearConcat": (5, None),
    "QLinearConv": (8, 9),
    "QLinearWhere": (9, 9),
    "QGemm": (6, 9),
}
"""The fewest and the most inputs of each op."""
QLINEAR_OPS = frozenset(f"{DOMAIN}::{op}" for op in _INPUTS)
_OPSET = 17
_FLATTENING_OPSETS = range(13)
"""In these, Softmax is over its axis and all later ones."""


def qlinear_function(node: NodeProto, inputs: Sequence[Value | None]) -> FunctionProto:
    """The definition of this use of one of `QLINEAR_OPS`."""
    fewest, most = _INPUTS[node.op_type]
    is_ragged = most is None and len(inputs) % 3 != 2
    if is_ragged or not fewest <= len(inputs) <= (most or len(inputs)) or inputs[0] is None:
        raise ModelError(f"it cannot take the inputs {list(node.input)}")
    body, attrs = _Body(inputs), plain_attributes(node)
    formals = list(body.values)
    if node.op_type == "QGemm":
        result = _gemm(body, formals, attrs)
    elif node.op_type == "QLinearSoftmax" and attrs.pop("opset", _OPSET) in _FLATTENING_OPSETS:
        rows = body.add("Flatten", formals[0], axis=attrs.pop("axis", -1))
        real = body.add("Softmax", body.add("DequantizeLinear", rows, *formals[1:3]), **attrs)
        shares = body.quantised(real, formals[0], *formals[3:])
        result = body.add("Reshape", shares, body.add("Shape", formals[0]))
    else:
        result = _layer(body, node.op_type.removeprefix("QLinear"), formals, attrs)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_function(DOMAIN, node.op_type, formals, [result], body.nodes, opsets)


class _Body:
    """The nodes of a function so far, and the call's value for each of its formal inputs."""

    def __init__(self, inputs: Sequence[Value | None]) -> None:
        self.values = {f"input{position}": value for position, value in enumerate(inputs)}
        self.nodes: list[NodeProto] = []

    def given(self, formal: str) -> Value:
        if (value := self.values[formal]) is None:
            raise ModelError(f"its {formal} is missing")
        return value

    def add(self, op: str, *inputs: str, **attrs: Any) -> str:
        result = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [result], **attrs))
        return result

    def scalar(self, number: float, dtype: DType) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(number, dtype.numpy)))

    def quantised(self, real: str, like: str, scale: str, zero: str = "") -> str:
        """Without a zero point, the result has the type of the input that it is `like`."""
        zero = zero if self.values.get(zero) else self.scalar(0, self.given(like).dtype)
        return self.add("QuantizeLinear", real, scale, zero)


def _layer(body: _Body, op: str, formals: list[str], attrs: dict[str, Any]) -> str:
    """Any op but QGemm. Each operand, and the result, comes with a scale and a zero point."""
    condition = [formals[0]] if op == "Where" else []
    inputs = [*formals[2:], *formals[:2]] if op == "Concat" else formals[len(condition) :]
    first, rank = inputs[0], body.given(inputs[0]).rank
    if is_channels_last := attrs.pop("channels_last", 0):
        inputs[0] = body.add("Transpose", first, perm=[0, rank - 1, *range(1, rank - 1)])
    if op == "Conv":
        result = body.add("QLinearConv", *inputs, **attrs)
    else:
        *operands, grid = (inputs[start : start + 3] for start in range(0, len(inputs), 3))
        reals = [body.add("DequantizeLinear", *operand) for operand in operands]
        result = body.quantised(body.add(op, *condition, *reals, **attrs), first, *grid)
    if is_channels_last:
        return body.add("Transpose", result, perm=[0, *range(2, rank), 1])
    return result


def _gemm(body: _Body, formals: list[str], attrs: dict[str, Any]) -> str:
    """`alpha * a_scale * b_scale * (A @ B + C)`, which stays a float if it has no scale."""
    if "beta" in attrs:
        raise ModelError("there is no attribute 'beta'")
    if not isinstance(alpha := attrs.pop("alpha", 1.0), float):
        raise ModelError("the attribute 'alpha' must be of type FLOAT")
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = (*formals, "", "", "")[:9]
    rows = body.add("Transpose", a) if attrs.pop("transA", 0) else a
    unit = b_scale if alpha == 1 else body.add("Mul", b_scale, body.scalar(alpha, DType.FLOAT32))
    reals = [
        body.add("DequantizeLinear", rows, a_scale, a_zero),
        body.add("DequantizeLinear", b, unit, b_zero, axis=0 if attrs.get("transB") else 1),
    ]
    if bias := body.values.get(c):
        unit, scales = body.add("Mul", a_scale, unit), body.given(b_scale).type.size
        if scales == 1 or bias.shape[-1:] == (scales,):
            reals.append(body.add("DequantizeLinear", c, unit, axis=-1))
        else:
            one = body.scalar(1, DType.FLOAT32)
            reals.append(body.add("Mul", body.add("DequantizeLinear", c, one), unit))
    real = body.add("Gemm", *reals, **attrs)
    return body.quantised(real, a, y_scale, y_zero) if body.values.get(y_scale) else real
