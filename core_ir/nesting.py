"""The limits on nested control flow, in a file or in the IR. Passes recurse into bodies."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MAX_NESTING = 40
"""Protobuf itself reads no file whose subgraphs go deeper than 32."""
MAX_NESTED_LOOPS = 8
"""A loop's body is typed until its carried sizes settle, so each level may double the work."""


def nesting_faults(outer: T, bodies: Callable[[T], Iterable[tuple[bool, T]]]) -> Iterator[str]:
    """The limits on nesting that `outer` breaks.

    `bodies` gives those that lie directly inside one, each with whether it is a loop's.
    """
    pending = [(outer, 0, 0)]
    while pending:
        body, depth, loops = pending.pop()
        if depth > MAX_NESTING:
            yield f"control flow is nested more than {MAX_NESTING} deep"
        elif loops > MAX_NESTED_LOOPS:
            yield f"loops are nested more than {MAX_NESTED_LOOPS} deep"
        else:
            pending += [(inner, depth + 1, loops + is_loop) for is_loop, inner in bodies(body)]
