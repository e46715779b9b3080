"""The assembler: PTX's operands as the engine's registers, and its opcodes as micro-operations.

A `rule` translates an instruction. It takes from the opcode the modifiers that it understands. If
any is left, the instruction is refused.
"""

import re
import struct
from collections import ChainMap
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from byoc_cutlass.simulator import engine
from byoc_cutlass.simulator.engine import Flow, Rounding, Space

_ADDRESS = re.compile(r"\[?([^+\]]+)(?:\+(-?\w+))?\]?")
_LITERAL = re.compile(r"-?\d")
_TYPE = re.compile(r"[bsuf](8|16|32|64)|b?f16x2|bf16|tf32|pred")
_ROUNDINGS = {
    "rn": Rounding.NEAREST,
    "rz": Rounding.TO_ZERO,
    "rm": Rounding.DOWN,
    "rp": Rounding.UP,
}


class UnknownStatementError(Exception):
    """The statement at hand is not one that the simulator has."""


class Address(NamedTuple):
    """Where a variable is."""

    space: Space
    offset: int

    @property
    def generic(self) -> int:
        return (self.space << engine.SPACE_SHIFT) + self.offset


@dataclass
class BranchTarget:
    """A label, whose place is known once it has been passed."""

    place: int = 0


@dataclass
class MicroOp:
    handler: int
    operands: tuple[int, ...]
    guard: int
    text: str
    flow: Flow = Flow.NEXT
    rounding: Rounding = Rounding.NEAREST
    space: Space = Space.GENERIC
    count: int = 0
    offset: int | BranchTarget = 0


@dataclass
class Assembler:
    """Collects a kernel's micro-operations, and allocates its registers.

    A name is a variable's address, a label, a register, or None for one that is not yet used.
    """

    names: ChainMap[str, Address | BranchTarget | int | None] = field(
        default_factory=lambda: ChainMap({n: i for i, n in enumerate(engine.SPECIAL_REGISTERS)})
    )
    code: list[MicroOp] = field(default_factory=list)
    literals: dict[int, int] = field(default_factory=dict)
    register_count: int = len(engine.SPECIAL_REGISTERS)
    _scratch: list[int] = field(default_factory=list)
    _scratch_used: int = 0
    _guard: int = -1
    _text: str = ""

    def start(self, text: str, guard: str | None = None, *, is_overwritten: bool = False) -> None:
        """Begin a statement. All of its micro-operations get its guard."""
        self._text, self._guard, self._scratch_used = text, -1, 0
        if guard is not None:
            register = self.operand(guard, "pred")
            self._guard = self.value("mov.b32", register) if is_overwritten else register

    def emit(self, name: str | None, *operands: int) -> MicroOp:
        """Add a micro-operation. Only a change of flow has no name."""
        handler = 0 if name is None else engine.handler(name)
        if (name is not None and not handler) or len(operands) > engine.MOST_OPERANDS:
            raise UnknownStatementError
        self.code.append(MicroOp(handler, operands, self._guard, self._text))
        return self.code[-1]

    def value(self, name: str, *operands: int) -> int:
        """Add a micro-operation, and return its result's register, good for this statement."""
        self.emit(name, result := self.scratch(), *operands)
        return result

    def scratch(self) -> int:
        if self._scratch_used == len(self._scratch):
            self._scratch.append(self._new_register())
        self._scratch_used += 1
        return self._scratch[self._scratch_used - 1]

    def literal(self, value: int) -> int:
        """The register that holds a constant."""
        if (bits := value % 2**64) not in self.literals:
            self.literals[bits] = self._new_register()
        return self.literals[bits]

    def operand(self, text: str, type_: str = "b64") -> int:
        """The register for an operand: a named one, a literal, or a variable's address."""
        if text == "_":
            return self.scratch()
        if text.startswith("!"):
            return self.value("xor.b32", self.operand(text[1:], type_), self.literal(1))
        if _LITERAL.match(text):
            return self.literal(bits_of(text, type_))
        for scope in self.names.maps:
            if text in scope:
                if scope[text] is None:
                    scope[text] = self._new_register()
                if isinstance(register := scope[text], int):
                    return register
                break
        name, offset = _split(text)
        if not isinstance(variable := self.names.get(name), Address):
            raise UnknownStatementError
        # The module's global variables are kept with its constants, so only this form finds them.
        is_global = variable.space == Space.CONST
        return self.literal((variable.generic if is_global else variable.offset) + offset)

    def address(self, text: str, space: Space) -> tuple[int, Space, int]:
        """A base register, the space that it points into, and an offset."""
        name, offset = _split(text)
        if isinstance(variable := self.names.get(name), Address):
            return self.literal(variable.offset), variable.space, offset
        return self.operand(name), space, offset

    def target(self, label: str) -> BranchTarget:
        if not isinstance(target := self.names.get(label), BranchTarget):
            raise UnknownStatementError
        return target

    def _new_register(self) -> int:
        self.register_count += 1
        return self.register_count - 1


def bits_of(literal: str, type_: str) -> int:
    """The bits of a literal. `0f` and `0d` spell a float32 and a float64, whatever `type_` is."""
    try:
        if literal[:2].lower() not in ("0f", "0d"):
            value = int(literal.rstrip("U"), 0)
            return bool(value) if type_ == "pred" else value
        raw = bytes.fromhex(literal[2:])
    except ValueError:
        raise UnknownStatementError from None
    given, wanted = (">f" if len(raw) == 4 else ">d"), {"f32": ">f", "f64": ">d"}.get(type_)
    if wanted not in (None, given):
        raw = struct.pack(wanted, *struct.unpack(given, raw))
    return int.from_bytes(raw)


def _split(address: str) -> tuple[str, int]:
    if not (found := _ADDRESS.fullmatch(address)):
        raise UnknownStatementError
    return found[1], bits_of(found[2] or "0", "s64")


class Opcode:
    """An instruction's name, its types, and the modifiers that no rule has taken yet."""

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
        """Remove and return the first modifier that is one of these, if there is one."""
        taken = next((each for each in self.modifiers if each in choices), None)
        if taken is not None:
            self.modifiers.remove(taken)
        return taken

    def need(self, *choices: str) -> str:
        """As `take`, but an instruction with none of these is refused."""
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
    """Declare the rule that translates the instructions of these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def bits_in(type_: str) -> int:
    return 32 if type_ in ("pred", "f16x2", "bf16x2", "tf32") else int(type_.lstrip("bfsu"))
