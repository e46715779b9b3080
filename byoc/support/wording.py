"""Phrases that several reports use."""

from collections import Counter
from collections.abc import Iterable, Sized


def tally(ops: Iterable[str]) -> str:
    """Count ops as text, the commonest first: "Conv(3), Relu"."""
    return ", ".join(f"{op}({n})" if n > 1 else op for op, n in Counter(ops).most_common())


def counted(count: int, noun: str, plural: str = "") -> str:
    """A number with its noun: "1 node", "2 nodes"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Format a share as a percentage. Only nothing is 0%, and only all is 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{round(share * 100, 1):g}%"


def and_more(items: Sized) -> str:
    """The suffix " and 3 more" for a message that names only the first of these."""
    return f" and {len(items) - 1} more" if len(items) > 1 else ""
