"""The nodes that must run on a certain device, whoever would like to have them."""

from collections.abc import Sequence
from dataclasses import dataclass

from byoc.placement.devices import request_text, requests
from core_ir.control import conditions
from core_ir.graph import BIND_SIZES, IF, WHILE, Function, Node, Value
from core_ir.ops.generate import DIMS
from core_ir.symbolic import MAX_ELEMENTS
from core_ir.traversal import post_order
from core_ir.types import HOST


@dataclass(frozen=True)
class DeviceConstraint:
    device: str
    reason: str
    binds_host: bool = True
    """Whether it holds even for the backend that is the host."""


_ARITHMETIC = DeviceConstraint(
    HOST, "arithmetic on sizes and conditions stays on the host", binds_host=False
)


def device_constraints(function: Function) -> dict[Node, DeviceConstraint]:
    """Those of a function and of its bodies. What the user asks for comes first."""
    producers = {value: node for node in function.all_nodes for value in node.outputs}
    found = dict.fromkeys(_size_arithmetic(function, producers), _ARITHMETIC)
    for value, request in requests(function).items():
        if value in producers:
            found[producers[value]] = DeviceConstraint(
                request.attrs["device"], request_text(request, value)
            )
    return found


def _size_arithmetic(function: Function, producers: dict[Value, Node]) -> list[Node]:
    """The sizes that are written as tensors, and the small steps to what the executor reads."""

    def steps(values: Sequence[Value]) -> list[Node]:
        nodes = [producers[value] for value in values if value in producers]
        return [node for node in nodes if all(map(_is_small, (*node.operands, *node.outputs)))]

    nodes = function.all_nodes
    read = [value for node in nodes if node.op in (IF, WHILE) for value in conditions(node)]
    read += [node.operands[0] for node in nodes if node.op == BIND_SIZES]
    written = [node for node in nodes if node.op == DIMS]
    return post_order([*written, *steps(read)], lambda node: steps(node.operands))


def _is_small(value: Value) -> bool:
    size = value.type.size
    return isinstance(size, int) and size <= (1 if value.dtype.is_float else MAX_ELEMENTS)
