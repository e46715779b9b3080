"""Regions as JSON graphs, for a `JsonRuntime` or for a runtime in any other language."""

from collections.abc import Sequence

import msgspec

from byoc.generated import Generated
from core_ir.errors import UnsupportedError
from core_ir.graph import FUSED, Constant, Function, IRModule, Node, Value
from json_runtime.format.records import Tensor, encode, tensor_fields
from json_runtime.json_graph import (
    GRAPH_VERSION,
    ConstNode,
    Graph,
    InputNode,
    KernelNode,
    Region,
    to_attribute,
)
from json_runtime.module import RuntimeModule


def to_json(module: IRModule, runtime: str, messages: Sequence[str] = ()) -> Generated:
    """Do a whole `codegen`: each region becomes a JSON graph, for the runtime of this name.

    `messages` says what went wrong where a native kernel returns the status 1, 2, and so on.
    """
    return Generated(
        [_module_of(region, runtime, tuple(messages)) for region in module.regions],
        {name: constant.data for name, constant in module.constants.items()},
    )


def _module_of(region: Function, runtime: str, messages: tuple[str, ...]) -> RuntimeModule:
    sizes = tuple(size.text for size in region.sizes)
    data = encode(Region(GRAPH_VERSION, region.name, _GraphWriter(region).graph, sizes))
    return RuntimeModule(
        runtime,
        data,
        symbols={region.name: len(region.params) + len(region.results)},
        constants=tuple(region.constants),
        messages=messages,
        sources={".json": msgspec.json.format(data).decode()},
    )


class _GraphWriter:
    def __init__(self, function: Function) -> None:
        self._nodes: list[InputNode | ConstNode | KernelNode] = []
        self._numbers: dict[Value | str, int] = {}
        """Constants go by their names."""
        for param in function.params:
            self._add(InputNode(*tensor_fields(param.type), param.name), param)
        for node in function.nodes:
            self._add(self._kernel(node), *node.outputs)
        results = tuple(map(self._number, function.results))
        self.graph = Graph(tuple(self._nodes), results)

    def _kernel(self, node: Node) -> KernelNode:
        inputs = tuple(None if value is None else self._number(value) for value in node.inputs)
        outputs = tuple(Tensor(*tensor_fields(value.type)) for value in node.outputs)
        origins = node.origins
        if node.op == FUSED:
            body = _GraphWriter(node.bodies[0]).graph
            return KernelNode(node.attrs["rule"], inputs, outputs, {}, origins, body)
        if node.bodies:
            raise UnsupportedError(f"{node} holds subgraphs, which a JSON graph cannot express")
        attributes = {name: to_attribute(value) for name, value in node.attrs.items()}
        return KernelNode(node.op, inputs, outputs, attributes, origins)

    def _number(self, value: Value) -> int:
        """The number of a value in the graph. A constant gets its node on first use."""
        if not isinstance(value, Constant):
            return self._numbers[value]
        if value.name not in self._numbers:
            self._add(ConstNode(*tensor_fields(value.type), value.name), value.name)
        return self._numbers[value.name]

    def _add(self, node: InputNode | ConstNode | KernelNode, *defined: Value | str) -> None:
        self._nodes.append(node)
        for key in defined:
            self._numbers[key] = len(self._numbers)
