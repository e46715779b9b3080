"""A quantised op's scales as integer hardware takes them: a multiplier and a shift for each."""

import numpy as np

from core_ir.fixed_point import EXP_FRACTION, Multiplier, multiplier_and_shift
from core_ir.graph import FUSED, Constant, Node
from core_ir.ops._requantisation import layer_multipliers, sum_multipliers
from core_ir.ops.quantised import QUANTISED_OPS
from core_ir.rewrite import parts_of

__all__ = ["Multiplier", "multiplier_and_shift", "multipliers"]


def multipliers(node: Node) -> dict[str, Multiplier]:
    """The factors that TensorFlow Lite rescales by, for a quantised op or a fused node of one.

    "y" turns the op's integer result into steps of `y_scale`. Any other is for that operand.
    """
    parts = parts_of(node) if node.op == FUSED else [node]
    if len(found := [part for part in parts if part.op in QUANTISED_OPS]) != 1:
        raise ValueError(f"{node} holds {len(found)} quantised ops, not one")
    (node,) = found
    attrs, y_scale = node.attrs, node.attrs["y_scale"]
    match node.op:
        case "QConv" | "QMatMul":
            _, w, w_scale, *_ = node.operands
            if not isinstance(w_scale, Constant):
                raise ValueError(f"the w_scale of {node} is not a constant")
            factors = layer_multipliers(node.op, attrs["x_scale"], w_scale.data, y_scale)
            channels = w.shape[0 if node.op == "QConv" else -1]
            count = channels if isinstance(channels, int) else 1
            return {"y": Multiplier(*(np.resize(part, count) for part in factors))}
        case "QAdd" | "QSub":
            terms = sum_multipliers(attrs["a_scale"], attrs["b_scale"], y_scale)
            return dict(zip("aby", terms, strict=True))
        case "QMul":
            return {"y": multiplier_and_shift(attrs["a_scale"] * attrs["b_scale"] / y_scale)}
        case "QSoftmax":
            return {"x": multiplier_and_shift(attrs["x_scale"] * 2**EXP_FRACTION)}
    scales = attrs["x_scales"] if node.op == "QConcat" else attrs["x_scale"]
    return {"y": multiplier_and_shift(np.divide(scales, y_scale))}
