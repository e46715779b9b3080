"""The nodes of a model as its file has them, before any import or simplification."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import NodeProto

from byoc.frontend.files import IR_TEXT, format_of, load_model
from byoc.frontend.protos import plain_attributes, with_nested
from byoc.frontend.source import Source, read_model
from byoc.frontend.topology import read_graph
from core_ir.graph import IRModule
from core_ir.rewrite import origins_of
from core_ir.text.literals import attribute_text
from core_ir.traversal import post_order

_MOST_ELEMENTS = 16
"""A longer attribute may be a table of weights."""


@dataclass(frozen=True)
class WrittenNode:
    op: str
    attributes: dict[str, str]
    outputs: list[str]


def written_nodes(source: Source) -> dict[str, WrittenNode]:
    """Map names to the nodes of a model's file, with those that do not survive the import."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        is_text = format_of(path) == IR_TEXT
        source = read_model(path, None, freeze=False) if is_text else load_model(path)
    if isinstance(source, IRModule):
        return {o.node: WrittenNode(o.op, {}, []) for o in origins_of(source.main.all_nodes)}
    graphs = post_order(
        [read_graph(source.graph)], lambda g: [s for n in g.nodes for s in n.subgraphs.values()]
    )
    protos = {node.name: node for node in with_nested(source.graph.node) if node.name}
    protos |= {node.origin.node: node.proto for graph in graphs for node in graph.nodes}
    return {name: _written(proto) for name, proto in protos.items()}


def _written(node: NodeProto) -> WrittenNode:
    attributes = {name: _text(value) for name, value in plain_attributes(node).items()}
    return WrittenNode(node.op_type, attributes, [name for name in node.output if name])


def _text(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return attribute_text(value)
    return f"{len(value)} elements" if value[_MOST_ELEMENTS:] else attribute_text(tuple(value))
