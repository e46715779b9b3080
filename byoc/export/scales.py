"""The scales and zero points of a model's quantised inputs and outputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from byoc.passes.quantised import REARRANGEMENTS
from core_ir.graph import Constant, Function, Node, Value
from core_ir.ops.quantised import QUANTISED_OPS

_SCALE_KEEPING_OPS = {
    *REARRANGEMENTS,
    *("DepthToSpace", "SpaceToDepth", "Expand", "Tile", "Pad", "Resize"),
    *("Gather", "Slice", "Split", "MaxPool", "GlobalMaxPool", "ReduceMax"),
}
"""On bare integers, their results are quantised as their first operand is."""


class Quantisation(NamedTuple):
    """An integer `q` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


def quantisation_of(main: Function, value: Value) -> Quantisation | None:
    """How the op that makes a value quantises it, or else how all its readers take it.

    None if they do not say, differ, or have more than one scale for it.
    """
    made = _as_made(main, value)
    found = {made} if made else set(_as_read(main, value))
    return found.pop() if len(found) == 1 else None


def _as_made(main: Function, value: Value) -> Quantisation | None:
    if (node := main.producers.get(value)) is None:
        return None
    if node.op in _SCALE_KEEPING_OPS:
        return quantisation_of(main, node.operands[0])
    if node.op in QUANTISED_OPS:
        return _in_attributes(node, "y")
    return _in_constants(node.inputs[1:]) if node.op == "QuantizeLinear" else None


def _as_read(main: Function, value: Value) -> Iterator[Quantisation | None]:
    for node in main.readers.get(value, ()):
        for position in (n for n, operand in enumerate(node.inputs) if operand is value):
            if node.op in _SCALE_KEEPING_OPS and position == 0:
                for result in node.outputs:
                    yield from _as_read(main, result)
            elif node.op == "DequantizeLinear" and position == 0:
                yield _in_constants(node.inputs[1:])
            elif node.op in ("QConv", "QMatMul") and position == 1:
                yield _in_constants(node.inputs[2::2])  # `w_scale` and `w_zero`, around the bias
            elif node.op == "QConcat":
                yield Quantisation(*(node.attrs[key][position] for key in ("x_scales", "x_zeros")))
            elif position < len(sides := QUANTISED_OPS.get(node.op, ())):
                yield _in_attributes(node, sides[position])


def _in_attributes(node: Node, side: str) -> Quantisation:
    return Quantisation(node.attrs[f"{side}_scale"], node.attrs[f"{side}_zero"])


def _in_constants(scale_and_zero: Sequence[Value | None]) -> Quantisation | None:
    given = [operand for operand in scale_and_zero if operand is not None]
    numbers = [x.data.item() for x in given if isinstance(x, Constant) and x.data.size == 1]
    return Quantisation(*[*numbers, 0][:2]) if len(numbers) == len(given) else None
