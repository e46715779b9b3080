"""The scales and zero points of a model's quantised inputs and outputs."""

from collections.abc import Iterator
from typing import NamedTuple

from byoc.passes.quantised import REARRANGEMENTS
from core_ir.graph import Constant, Function, Node, Value
from core_ir.ops.quantised import QUANTISED_OPS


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
    if node.op in REARRANGEMENTS:
        return quantisation_of(main, node.operands[0])
    if node.op in QUANTISED_OPS:
        return _in_attributes(node, "y")
    return _in_operands(node) if node.op == "QuantizeLinear" else None


def _as_read(main: Function, value: Value) -> Iterator[Quantisation | None]:
    for node in main.readers.get(value, ()):
        for position in (n for n, operand in enumerate(node.inputs) if operand is value):
            if node.op in REARRANGEMENTS:
                yield from _as_read(main, node.output)
            elif node.op == "DequantizeLinear" and position == 0:
                yield _in_operands(node)
            elif node.op == "QConcat":
                yield Quantisation(*(node.attrs[key][position] for key in ("x_scales", "x_zeros")))
            elif position < len(sides := QUANTISED_OPS.get(node.op, ())):
                yield _in_attributes(node, sides[position])


def _in_attributes(node: Node, side: str) -> Quantisation:
    return Quantisation(node.attrs[f"{side}_scale"], node.attrs[f"{side}_zero"])


def _in_operands(node: Node) -> Quantisation | None:
    given = [operand for operand in node.inputs[1:] if operand is not None]
    numbers = [x.data.item() for x in given if isinstance(x, Constant) and x.data.size == 1]
    return Quantisation(*[*numbers, 0][:2]) if len(numbers) == len(given) else None
