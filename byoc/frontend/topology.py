"""The structure of an ONNX graph: its nodes' names, what each reads, and an order to run them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto, TypeProto

from byoc.frontend.files import TensorReader
from byoc.frontend.protos import ONNX_DOMAIN, domain_of, subgraphs, with_nested
from core_ir.control import nesting_faults
from core_ir.errors import ModelError
from core_ir.graph import Origin
from core_ir.traversal import post_order
from core_ir.types import Array


@dataclass(frozen=True, eq=False)
class FileNode:
    proto: NodeProto
    origin: Origin
    captures: tuple[str, ...]
    """What its subgraphs read from outside, other than its inputs."""
    subgraphs: Mapping[str, FileGraph]
    """By the names of the attributes that hold them."""

    @property
    def op(self) -> str:
        """The op as an opaque node spells it: "acme::Block"."""
        return f"{domain_of(self.proto)}::{self.proto.op_type}"

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.proto.input, *self.captures) if name]

    @property
    def outputs(self) -> list[str]:
        """The names of its outputs, less the blank ones at the end. A Split counts those too."""
        names = list(self.proto.output)
        while names[1:] and not names[-1] and self.proto.op_type != "Split":
            names.pop()
        return names

    @property
    def is_constant(self) -> bool:
        return (domain_of(self.proto), self.proto.op_type) == (ONNX_DOMAIN, "Constant")


@dataclass(frozen=True, eq=False)
class FileGraph:
    proto: GraphProto
    nodes: Sequence[FileNode]
    """Those that the outputs depend on, sorted. Those of a sorted graph keep their order."""
    defined: frozenset[str]
    """The names of its own values."""

    @cached_property
    def wanted(self) -> frozenset[str]:
        """The names of the values that are read."""
        return frozenset(self.last_reads)

    @cached_property
    def last_reads(self) -> Mapping[str, int]:
        """The position of the last node that reads each value. Outputs are read after all nodes."""
        reads = {name: i for i, node in enumerate(self.nodes) for name in node.reads}
        return reads | {output.name: len(self.nodes) for output in self.proto.output}

    @cached_property
    def producers(self) -> Mapping[str, FileNode]:
        return {name: node for node in self.nodes for name in node.proto.output if name}

    @cached_property
    def declared(self) -> Mapping[str, TypeProto]:
        return {value.name: value.type for value in (*self.proto.value_info, *self.proto.output)}

    @cached_property
    def initializers(self) -> Mapping[str, TensorProto | SparseTensorProto]:
        tensors = (*self.proto.initializer, *self.proto.sparse_initializer)
        return dict(zip(_initializer_names(self.proto), tensors, strict=True))

    def initializer(self, name: str, tensors: TensorReader) -> Array:
        """Read an initializer, once, however often the graph is read."""
        if name not in self._arrays:
            tensor = self.initializers[name]
            self._arrays[name] = (
                tensors.array(tensor) if isinstance(tensor, TensorProto) else tensors.dense(tensor)
            )
        return self._arrays[name]

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        return {}


def read_graph(graph: GraphProto) -> FileGraph:
    """Check a model's graph and its subgraphs, name their nodes, and sort them topologically."""
    for fault in nesting_faults(graph, _bodies):
        raise ModelError(fault)
    _require_text(graph)
    return _graph(graph, _NodeNames(graph), inside=None)


def _bodies(graph: GraphProto) -> Iterator[tuple[bool, GraphProto]]:
    for node in graph.node:
        yield from ((node.op_type in ("Loop", "Scan"), body) for body in subgraphs(node))


def _graph(graph: GraphProto, names: _NodeNames, inside: str | None) -> FileGraph:
    """Read one graph, held by the node `inside`. It recurses as deep as `_captures` does."""
    nodes = []
    for proto, name in zip(graph.node, names.of(graph.node, inside), strict=True):
        held = {a.name: _graph(a.g, names, name) for a in proto.attribute if a.HasField("g")}
        nodes.append(FileNode(proto, Origin(name, proto.op_type), tuple(_captures(proto)), held))
    producers = {name: node for node in nodes for name in node.proto.output if name}
    defined = _defined_once(graph)
    if inside is None:
        _require_defined(graph, nodes, defined)

    def sources(node: FileNode) -> list[FileNode]:
        return [producers[name] for name in node.reads if name in producers]

    position = {node: i for i, node in enumerate(post_order(nodes, sources))}
    for node in nodes:
        if any(position[source] >= position[node] for source in sources(node)):
            raise ModelError(f"the graph has a cycle through {node.origin}")
    last = [producers[output.name] for output in graph.output if output.name in producers]
    return FileGraph(graph, sorted(post_order(last, sources), key=position.__getitem__), defined)


def _require_text(graph: GraphProto) -> None:
    """Refuse names that are not UTF-8, for which protobuf gives bytes."""
    names: list[object] = [v.name for v in (*graph.input, *graph.output, *graph.initializer)]
    names += [d.dim_param for v in graph.input for d in v.type.tensor_type.shape.dim]
    for node in with_nested(graph.node):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"the name {name!r} is not UTF-8")


def _defined_once(graph: GraphProto) -> frozenset[str]:
    defined = Counter(value.name for value in graph.input) | Counter(_initializer_names(graph))
    defined.update(name for node in graph.node for name in node.output if name)
    for name, count in defined.items():
        if count > 1:
            raise ModelError(f"the value {name!r} is defined {count} times")
    return frozenset(defined)


def _require_defined(graph: GraphProto, nodes: Sequence[FileNode], defined: frozenset[str]) -> None:
    reads = [(name, str(n.origin)) for n in nodes for name in n.reads if name not in defined]
    reads += [(v.name, "the model's output") for v in graph.output if v.name not in defined]
    for name, reader in reads:
        raise ModelError(f"{reader} needs the value {name!r}, which nothing defines")


def _initializer_names(graph: GraphProto) -> list[str]:
    tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [tensor.name for tensor in tensors]


class _NodeNames:
    """Makes node names unique. A repeated or missing one gets the node's position."""

    def __init__(self, graph: GraphProto) -> None:
        self._written = {node.name for node in with_nested(graph.node)}
        self._given: set[str] = set()

    def of(self, nodes: Sequence[NodeProto], inside: str | None) -> list[str]:
        names = []
        for position, node in enumerate(nodes):
            name = node.name
            if not name or name in self._given:
                name = f"{f'{inside}/' if inside else ''}{name or node.op_type}_{position}"
                while name in self._written or name in self._given:
                    name += "_"
            self._given.add(name)
            names.append(name)
        return names


def _captures(node: NodeProto) -> list[str]:
    """Find what a node's subgraphs read from outside. It recurses over their limited nesting."""
    free: list[str] = []
    for graph in subgraphs(node):
        local = {"", *(value.name for value in graph.input), *_initializer_names(graph)}
        local.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
        free += [name for name in (*read, *(v.name for v in graph.output)) if name not in local]
    return [name for name in dict.fromkeys(free) if name not in node.input]
