"""Partial evaluation of small tensors, of which a run gives some elements and a build the rest.

Each is an array of objects: numbers, sizes, and None for what only a run can tell. Exporters pass
pads and sizes through transpositions and float arithmetic, and the axes that a Pad or a Resize
leaves alone must still be seen to stay as they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core_ir.evaluate import evaluate_op
from core_ir.graph import Constant, Node, Value
from core_ir.ops.layout import REARRANGEMENTS
from core_ir.types import Array, DType, Shape

SIZE_TYPES = (DType.INT32, DType.INT64)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Floor", "Ceil", "Round", "Cast")


def as_objects(elements: Sequence[Any], shape: Shape) -> Array:
    return np.array(elements, object).reshape(np.array(shape, int))


def is_traced(node: Node) -> bool:
    """Whether `traced` can follow a node."""
    if node.sizes:
        return False
    if node.op in REARRANGEMENTS:
        return all(isinstance(index, Constant) for index in _data_and_indices(node)[1])
    return node.op in _ARITHMETIC


def traced(node: Node, known: Mapping[Value, Array]) -> list[Array]:
    """What is known of a node's results, from what is known of its operands."""
    if node.op in REARRANGEMENTS:
        return _rearranged(node, known)
    if node.op == "Cast" and {node.operands[0].dtype, node.output.dtype} <= {*SIZE_TYPES}:
        return [known[node.operands[0]]]
    is_number = np.vectorize(lambda element: isinstance(element, int | float), otypes=[bool])
    numbers = [
        np.where(is_number(known[v]), known[v], 1).astype(v.dtype.numpy) for v in node.operands
    ]
    (result,) = evaluate_op(node.op, numbers, node.attrs)
    result = np.array(result, object)
    for value in node.operands:
        result[np.broadcast_to(~is_number(known[value]), result.shape)] = None
    return [result]


def _data_and_indices(node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
    count = len(node.operands) if node.op == "Concat" else 1
    return node.operands[:count], node.operands[count:]


def _rearranged(node: Node, known: Mapping[Value, Array]) -> list[Array]:
    """Run the op on the positions of its elements, and look those up."""
    data, indices = _data_and_indices(node)
    elements: list[Any] = []
    operands = []
    for value in data:
        operands.append(len(elements) + np.arange(known[value].size).reshape(known[value].shape))
        elements += known[value].flat
    operands += [known[index].astype(np.int64) for index in indices]
    moved = evaluate_op(node.op, operands, node.attrs)
    return [as_objects([elements[i] for i in each.flat], each.shape) for each in moved]
