"""Opcodes, and the table of rules that turn each instruction into micro-operations.

A rule takes from the opcode the modifiers that it understands. If any is left, it is refused.
"""

import re
from collections.abc import Callable, Container

from byoc_cutlass.simulator.assembler import Assembler, UnknownStatementError
from byoc_cutlass.simulator.engine import Rounding

_TYPE = re.compile(r"[bsuf](8|16|32|64)|f16x2|tf32|pred")
_ROUNDINGS = {
    "rn": Rounding.NEAREST,
    "rz": Rounding.TO_ZERO,
    "rm": Rounding.DOWN,
    "rp": Rounding.UP,
}


class Opcode:
    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = [part for part in parts if _TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if part not in self.types]

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise UnknownStatementError
        return self.types[0]

    def take(self, *choices: str) -> str | None:
        """The first modifier that is one of these."""
        taken = next((each for each in self.modifiers if each in choices), None)
        if taken is not None:
            self.modifiers.remove(taken)
        return taken

    def need(self, *choices: str) -> str:
        if (taken := self.take(*choices)) is None:
            raise UnknownStatementError
        return taken

    def ignore(self, harmless: Container[str]) -> None:
        self.modifiers = [each for each in self.modifiers if each not in harmless]

    def rounding(self, suffix: str = "") -> Rounding | None:
        taken = self.take(*(name + suffix for name in _ROUNDINGS))
        return None if taken is None else _ROUNDINGS[taken[:2]]


Rule = Callable[[Assembler, Opcode, list[str]], None]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def bits_in(type_: str) -> int:
    return 32 if type_ in ("pred", "f16x2", "tf32") else int(type_[1:])
