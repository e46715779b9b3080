"""The JSON graph: one region, as nodes that any language can read.

Each node defines values, which are numbered from 0 in the order of the nodes: one for an input
or a constant, and one for each output of a kernel. The docstrings here go into the JSON Schema.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from core_ir.dim import Symbolic
from core_ir.dim_text import parse_dim
from core_ir.errors import ArtifactError
from core_ir.types import DType, Origin
from json_runtime.format.records import Natural, Record, Tensor, decode_versioned
from json_runtime.format.sizes import SizeResolver

__all__ = ["json_schema"]

T = TypeVar("T", bound=Tensor)

GRAPH_VERSION = 1

_MAX_EXACT_INTEGER = 2**53


class Spelled(Record, frozen=True):
    """A scalar that JSON lacks, or that its readers would round: "inf", "-inf" or "nan", an
    integer beyond 2^53, an element type, or a symbolic size."""

    kind: Literal["float", "int", "dtype", "size"]
    text: str


Scalar: TypeAlias = bool | int | float | str | Spelled | None
Attribute: TypeAlias = Scalar | tuple[Scalar, ...]


class InputNode(Tensor, frozen=True, tag="input", tag_field="kind"):
    """A parameter. The buffers of a call are the inputs, in order, and then the results."""

    name: str


class ConstNode(Tensor, frozen=True, tag="const", tag_field="kind"):
    """A named constant. Its data is handed to the runtime at load."""

    name: str


class KernelNode(Record, frozen=True, dict=True, tag="kernel", tag_field="kind"):
    """One op, or all the ops that one rule matched. `name` is that of the op or of the rule.

    `inputs` are the numbers of values, with null for an omitted operand. Only a rule's node has a
    `body`, which holds its ops. The body's inputs stand for `inputs`, in order, and are named after
    the pattern's captures.
    """

    name: str
    inputs: tuple[Natural | None, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Attribute] = {}  # noqa: RUF012 - msgspec copies it for each record
    origins: tuple[Origin, ...] = ()
    body: Graph | None = None

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes as Python values, defaults included. A rule's node has none of its own."""
        return {name: from_attribute(value) for name, value in self.attributes.items()}

    @cached_property
    def parts(self) -> tuple[KernelNode, ...]:
        """The ops that it consists of, in the order in which they apply."""
        return self.body.kernels if self.body else (self,)

    @cached_property
    def ops(self) -> tuple[str, ...]:
        """The names of its parts."""
        return tuple(part.name for part in self.parts)

    def part(self, op: str) -> KernelNode:
        """Its first part that is this op."""
        return self.parts[self.ops.index(op)]

    def at(self, sizes: SizeResolver) -> KernelNode:
        """This node with every symbolic size replaced by its value."""
        return replace(
            self,
            outputs=tuple(_tensor_at(output, sizes) for output in self.outputs),
            attributes={name: _attribute_at(a, sizes) for name, a in self.attributes.items()},
            body=self.body.at(sizes) if self.body else None,
        )

    def __str__(self) -> str:
        return ", ".join(map(str, self.origins)) or self.name


class Graph(Record, frozen=True):
    """Nodes, each after those whose values it reads, and the numbers of the results."""

    nodes: tuple[InputNode | ConstNode | KernelNode, ...]
    results: tuple[Natural, ...]

    @property
    def inputs(self) -> tuple[InputNode, ...]:
        return tuple(node for node in self.nodes if isinstance(node, InputNode))

    @property
    def kernels(self) -> tuple[KernelNode, ...]:
        return tuple(node for node in self.nodes if isinstance(node, KernelNode))

    def at(self, sizes: SizeResolver) -> Graph:
        """This graph with every symbolic size replaced by its value."""
        nodes = (
            n.at(sizes) if isinstance(n, KernelNode) else _tensor_at(n, sizes) for n in self.nodes
        )
        return Graph(tuple(nodes), self.results)


class Region(Record, frozen=True):
    """The graph of one region, which its runtime makes into the kernel called `symbol`.

    `sizes` are the symbols in its shapes and attributes. A call's dims are their values, in order.
    """

    version: int
    symbol: str
    graph: Graph
    sizes: tuple[str, ...] = ()


def read_region(data: bytes) -> Region:
    """Decode the bytes of a module that `to_json` made."""
    region = decode_versioned(data, Region, GRAPH_VERSION, "a JSON graph")
    _verify(region.graph)
    return region


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a `Region`."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | msgspec.json.schema(Region)


def to_attribute(value: Any) -> Any:
    match value:
        case tuple():
            return tuple(map(to_attribute, value))
        case DType():
            return Spelled("dtype", value.value)
        case Symbolic():
            return Spelled("size", str(value))
        case float():
            return float(value) if math.isfinite(value) else Spelled("float", str(value))
        case int() if abs(value) > _MAX_EXACT_INTEGER:
            return Spelled("int", str(value))
    return value


def from_attribute(attribute: Attribute) -> Any:
    if isinstance(attribute, tuple):
        return tuple(map(from_attribute, attribute))
    return _READERS[attribute.kind](attribute.text) if isinstance(attribute, Spelled) else attribute


_READERS: dict[str, Callable[[str], object]] = {
    "float": float,
    "int": int,
    "dtype": DType,
    "size": parse_dim,
}


def _tensor_at(tensor: T, sizes: SizeResolver) -> T:
    return replace(tensor, shape=sizes.type(tensor).shape)


def _attribute_at(attribute: Any, sizes: SizeResolver) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_attribute_at(item, sizes) for item in attribute)
    is_size = isinstance(attribute, Spelled) and attribute.kind == "size"
    return to_attribute(sizes.value(attribute.text)) if is_size else attribute


def _verify(graph: Graph) -> None:
    defined = 0
    for node in graph.nodes:
        if isinstance(node, KernelNode):
            if any(number is not None and number >= defined for number in node.inputs):
                raise ArtifactError(f"in a JSON graph, {node} reads a value before it is defined")
            if node.body:
                _verify(node.body)
        defined += len(node.outputs) if isinstance(node, KernelNode) else 1
    if any(number >= defined for number in graph.results):
        raise ArtifactError("a JSON graph returns a value that it does not define")
