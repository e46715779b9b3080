"""Writing code for the register machine: slots, labels, checks, and the arithmetic of sizes.

Arithmetic has no effects, so it is value-numbered and hoisted: each distinct operation has one
slot, and is computed at the start of the outermost *scope* in which its operands are known. A scope
starts wherever symbols get values, and with each body.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from byoc.program.machine import Opcode
from core_ir.dim import Atom, Dim, Operation, Symbol, bounds, terms
from core_ir.errors import ModelError
from json_runtime.format.executable import Failure
from json_runtime.format.failures import Message, divided_by_zero
from json_runtime.format.records import from_size
from json_runtime.format.sizes import OVERFLOW

EQUAL, AT_MOST = Opcode.JUMP_IF_EQUAL, Opcode.JUMP_IF_AT_MOST

_LARGEST = 2**63 - 1
_OPCODES = {"//": Opcode.DIVIDE, "min": Opcode.MINIMUM, "max": Opcode.MAXIMUM}
_FOLDS: Mapping[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: lambda a, b: b and a // b,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}
_IDENTITIES = {Opcode.ADD: 0, Opcode.MULTIPLY: 1}


@dataclass(eq=False)
class Label:
    position: int = -1


@dataclass(eq=False)
class _Run:
    """Consecutive words of code. More can be added to its end while later runs are written."""

    label: Label
    words: list[int | Label] = field(default_factory=list)


@dataclass(eq=False)
class _Scope:
    depth: int
    prologue: _Run
    is_open: bool = True


class Assembler:
    """Collects the code, the first contents of the frame, and the failures. A slot is an `int`."""

    def __init__(self, reserved_slots: int) -> None:
        self._frame = [0] * reserved_slots
        self.failures: dict[Failure, int] = {}
        self.sizes: dict[str, int] = {}
        """The slot of each symbolic size that was asked for."""
        self.is_refusing = False
        """Whether the failures that are written now are the fault of the inputs' shapes."""
        self._runs: list[_Run] = []
        self._scopes: list[_Scope] = []
        self._homes: dict[Hashable, _Scope] = {}
        """The scope in which each slot of arithmetic is computed, or each fact established."""
        self._numbering: dict[Hashable, int] = {}
        self._literals: dict[int, int] = {}
        self._positions: dict[int, Label] = {}
        self._open_scope()
        self.zero, self.one = self.literal(0), self.literal(1)

    def finish(self) -> tuple[bytes, bytes]:
        """Resolve the labels, and return the code and a new frame."""
        position = 0
        for run in self._runs:
            run.label.position, position = position, position + len(run.words)
        words = [w.position if type(w) is Label else w for run in self._runs for w in run.words]
        for slot, label in self._positions.items():
            self._frame[slot] = label.position
        return np.array(words, "<i4").tobytes(), np.array(self._frame, "<i8").tobytes()

    def slots(self, *values: int) -> int:
        """Add consecutive slots that a new frame has these values in, and return the first."""
        self._frame += values
        return len(self._frame) - len(values)

    def literal(self, value: int) -> int:
        if value not in self._numbering:
            slot = self._numbering[value] = self.slots(min(max(value, -_LARGEST), _LARGEST))
            self._literals[slot], self._homes[slot] = value, self._scopes[0]
        return self._numbering[value]

    def position_of(self, label: Label) -> int:
        """A slot that holds a label's position in the code."""
        self._positions[slot := self.slots(0)] = label
        return slot

    def emit(self, opcode: Opcode, *operands: int | Label) -> None:
        self._runs[-1].words += (opcode, *operands)

    def step(self, opcode: Opcode, a: int, b: int) -> int:
        """Apply an arithmetic instruction here and now, to slots that need not hold sizes."""
        self.emit(opcode, slot := self.slots(0), a, b)
        return slot

    def place(self, label: Label) -> None:
        self._runs.append(_Run(label))

    def jump(self, label: Label) -> None:
        self.emit(EQUAL, self.zero, self.zero, label)

    @contextmanager
    def unless(self, *jumps: tuple[Opcode, int, int]) -> Iterator[None]:
        """Skip the block if the condition of any of these jumps holds."""
        after = Label()
        for jump in jumps:
            self.emit(*jump, after)
        yield
        self.place(after)

    def when_zero(self, slot: int) -> AbstractContextManager[None]:
        """Skip the block unless a slot, which is never negative, holds 0."""
        return self.unless((AT_MOST, self.one, slot))

    @contextmanager
    def counting(self, count: int) -> Iterator[int]:
        """Repeat the block, and yield the slot of its index."""
        top, index = Label(), self.slots(0)
        self.emit(Opcode.MOVE, index, self.zero)
        self.place(top)
        with self.unless((AT_MOST, count, index)):
            yield index
            self.emit(Opcode.ADD, index, index, self.one)
            self.jump(top)

    def require(
        self, message: Message, *any_of: tuple[Opcode, int, int], of_data: bool = False
    ) -> None:
        """Fail the run unless the condition of one of these jumps holds.

        A condition `of_data` is on a tensor's contents, so the inputs' shapes are never at fault.
        """
        with self.unless(*any_of):
            is_refusal = self.is_refusing and not of_data
            failure = Failure(tuple(part for part in message if part != ""), is_refusal)
            self.emit(Opcode.STOP, self.failures.setdefault(failure, len(self.failures) + 1))

    def is_new(self, *fact: Hashable) -> bool:
        """Whether the code so far has yet to establish a fact. From here on, it counts as known."""
        if is_new := not self._is_known(fact):
            self._homes[fact] = self._scopes[-1]
        return is_new

    @contextmanager
    def body(self) -> Iterator[None]:
        """Write code that may be skipped or repeated, so that nothing it finds out outlasts it."""
        depth = len(self._scopes)
        self._open_scope()
        yield
        while len(self._scopes) > depth:
            self._scopes.pop().is_open = False

    def symbol(self, symbol: Symbol) -> int:
        """The slot that a symbol's value is put in, before `bind`."""
        if symbol not in self._numbering:
            self._numbering[symbol] = self.slots(0)
        return self._numbering[symbol]

    def bind(self, symbols: Sequence[Symbol]) -> None:
        """Declare that the slots of these symbols have their values from here on."""
        if symbols:
            self._open_scope()
            self._homes |= dict.fromkeys(map(self.symbol, symbols), self._scopes[-1])

    def size(self, size: int | str) -> int:
        """Compute a size of the Program. One that divides by zero fails the run here."""
        if isinstance(size, int):
            return self.literal(size)
        if self.is_new("size", size):
            self.sizes[size] = self._dim(size, from_size(size))
        return self.sizes[size]

    def compute(self, opcode: Opcode, a: int, b: int) -> int:
        """Apply an arithmetic instruction to two sizes, and return the slot of the result."""
        if a in self._literals and b in self._literals:
            return self.literal(min(_FOLDS[opcode](self._literals[a], self._literals[b]), OVERFLOW))
        if opcode != Opcode.DIVIDE:
            a, b = sorted((a, b), key=lambda slot: (slot in self._literals, slot))
        if b in self._literals and self._literals[b] == _IDENTITIES.get(opcode):
            return a
        if (opcode, a, b) not in self._numbering:
            self._numbering[opcode, a, b] = self.slots(0)
        if not self._is_known(slot := self._numbering[opcode, a, b]):
            home = self._homes[slot] = max(self._homes[a], self._homes[b], key=lambda s: s.depth)
            home.prologue.words += (opcode, slot, a, b)
        return slot

    def fold(self, opcode: Opcode, slots: Iterable[int]) -> int:
        """Apply an arithmetic instruction across one or more sizes."""
        return reduce(partial(self.compute, opcode), slots)

    def aligned(self, slot: int, alignment: int) -> int:
        """Round a size up to a multiple of `alignment`."""
        beyond = self.compute(Opcode.ADD, slot, self.literal(alignment - 1))
        steps = self.compute(Opcode.DIVIDE, beyond, self.literal(alignment))
        return self.compute(Opcode.MULTIPLY, steps, self.literal(alignment))

    def _dim(self, size: str, dim: Dim) -> int:
        products = [
            self.fold(Opcode.MULTIPLY, [*(self._atom(size, a) for a in atoms), self.literal(times)])
            for atoms, times in terms(dim)
        ]
        return self.fold(Opcode.ADD, [self.zero, *products])

    def _atom(self, size: str, atom: Atom) -> int:
        if not isinstance(atom, Operation):
            if not self._is_known(self.symbol(atom)):
                raise ModelError(f"the size {size} needs a value for {atom.text}")
            return self.symbol(atom)
        if self.is_new("atom", atom):
            left, right = self._dim(size, atom.left), self._dim(size, atom.right)
            low, high = bounds(atom.right)
            if atom.kind == "//" and low <= 0 <= high:
                is_positive = AT_MOST, self.one, right
                is_negative = AT_MOST, right, self.literal(-1)
                self.require(divided_by_zero(size, left), is_positive, is_negative)
            self._numbering[atom] = self.compute(_OPCODES[atom.kind], left, right)
        return self._numbering[atom]

    def _is_known(self, slot_or_fact: Hashable) -> bool:
        return slot_or_fact in self._homes and self._homes[slot_or_fact].is_open

    def _open_scope(self) -> None:
        self.place(Label())
        self._scopes.append(_Scope(len(self._scopes), self._runs[-1]))
        self.place(Label())
