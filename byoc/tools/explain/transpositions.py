"""Why a change of layout added each of its transpositions."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from byoc.passes.layout import follows_layout
from byoc.tools.explain.graph import PlacedGraph
from core_ir.channels_last import is_channels_last
from core_ir.graph import Constant, Node, Value


@dataclass(frozen=True)
class Transposition:
    """A Transpose that the model's file does not have, to or from channels last."""

    value: str
    """The tensor, by the name that it has channels first."""
    target: str
    """Where it runs."""
    bytes: int
    reason: str
    step: int
    """Its position among the explanation's steps."""


def transpositions_of(graph: PlacedGraph) -> Iterator[tuple[Node, Transposition]]:
    """Yield each Transpose that was added, with who needs each of the two layouts."""
    causes = _channels_last_values(graph)
    for node in graph.nodes:
        if node.op != "Transpose" or node.origins:
            continue
        (source,), result = node.operands, node.output
        if cause := causes.get(result):
            value, other = source, _who_gives(graph, source, cause)
        elif cause := causes.get(source):
            value, other = result, _who_reads(graph, result, cause)
        else:
            continue
        reason = f"{cause} on {cause.target} computes channels last, and {other}"
        nbytes, step = graph.bytes_of([value]), graph.position[node]
        yield node, Transposition(value.name, str(node.target), nbytes, reason, step)


def _channels_last_values(graph: PlacedGraph) -> dict[Value, Node]:
    """Map each value that is channels last to the nearest node that needs that layout."""
    function, causes = graph.function, dict[Value, Node]()
    pending = deque((node, node) for node in graph.nodes if is_channels_last(node))
    while pending:
        node, cause = pending.popleft()
        for value in (*node.operands, *node.outputs):
            if value not in causes and not isinstance(value, Constant):
                causes[value] = cause
                near = (function.producers.get(value), *function.readers.get(value, ()))
                pending += [(other, cause) for other in near if other and follows_layout(other)]
    return causes


def _who_gives(graph: PlacedGraph, value: Value, cause: Node) -> str:
    if producer := graph.function.producers.get(value):
        return _other_side(graph, producer, "gives", cause)
    return "the model takes it channels first"


def _who_reads(graph: PlacedGraph, value: Value, cause: Node) -> str:
    if readers := graph.function.readers.get(value):
        return _other_side(graph, readers[0], "reads", cause)
    return "the model returns it channels first"


def _other_side(graph: PlacedGraph, node: Node, verb: str, cause: Node) -> str:
    text = f"{node} on {node.target or 'the executor'} {verb} it channels first"
    declined = graph.reasons[node].get(str(cause.target))
    return f"{text} ({cause.target}: {declined})" if declined else text
