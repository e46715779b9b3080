"""The table of functions that each draw the operands and attributes of some ops."""

from collections.abc import Callable

from byoc.testing.use import OpDraft

Filler = Callable[[OpDraft], None]

FILLERS: dict[str, Filler] = {}
WITH_AXES = (1, 2, 3, 4)
"""The ranks of an operand that needs at least one axis."""


def fills(*ops: str) -> Callable[[Filler], Filler]:
    def register(filler: Filler) -> Filler:
        FILLERS.update(dict.fromkeys(ops, filler))
        return filler

    return register
