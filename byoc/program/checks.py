"""What the types of a region assume about its sizes, and only a run can confirm."""

from collections.abc import Iterator

from core_ir.builder import infer
from core_ir.dim import Dim, bounds, proves_at_most
from core_ir.graph import Function, Node
from core_ir.types import MAX_BYTES
from json_runtime.format.program import Check, Relation
from json_runtime.format.records import Origin, to_size

_Condition = tuple[Dim, Relation, Dim]


def checks_of(region: Function) -> list[Check]:
    """Each condition once, in the name of the first node that needs it."""
    needs: dict[_Condition, Node] = {}
    for function in region.with_bodies() if region.sizes else ():
        for node in function.nodes:
            for condition in _conditions(node):
                needs.setdefault(condition, node)
    return [
        Check(to_size(a), relation, to_size(b), tuple(Origin(o.node, o.op) for o in node.origins))
        for (a, relation, b), node in needs.items()
    ]


def _conditions(node: Node) -> Iterator[_Condition]:
    if not node.bodies and not node.foreign:
        yield from infer(node.op, node.inputs, node.attrs).assumptions
    for extent in dict.fromkeys(extent for output in node.outputs for extent in output.shape):
        if not proves_at_most(0, extent):
            yield 0, "<=", extent
    for output in node.outputs:  # one that is never stored would overflow its loops unnoticed
        if bounds(output.type.nbytes)[1] > MAX_BYTES:
            yield output.type.nbytes, "bytes within", MAX_BYTES
