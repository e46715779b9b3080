"""The register machine that runs compiled Programs, as one kernel of the loop IR for the host.

Its registers are the int64 slots of a frame (`json_runtime.format.executable`). An instruction is
an opcode and its operands, each an int32. An operand names a slot, unless it is said not to.
"""

from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache, partial

from core_ir.dim import Dim
from core_ir.expr import Expr, Operand, apply, as_expr, select
from core_ir.loops import ir
from core_ir.loops.builder import LoopBuilder
from core_ir.types import DType
from json_runtime.format.executable import Slot
from json_runtime.format.sizes import OVERFLOW

CELL_SLOTS = 3
"""A cell's memory, its capacity, and the address of its tensor, which may lie elsewhere."""

_CODE = ir.Buffer("code", DType.INT32)
_FRAME = ir.Buffer("frame", DType.INT64)


class Opcode(IntEnum):
    """The instructions. An *address* is two operands, whose slots are added."""

    ADD = auto()
    """target, a, b, as the next four. `OVERFLOW` results from a result or an operand that large."""
    MULTIPLY = auto()
    DIVIDE = auto()
    """It rounds down, and gives 0 for a divisor of 0."""
    MINIMUM = auto()
    MAXIMUM = auto()
    MOVE = auto()
    """target, source"""
    EXCHANGE = auto()
    """cell, cell"""
    LOAD_BOOL = auto()
    """target, address"""
    LOAD_INT64 = auto()
    COPY = auto()
    """target address, source address, nbytes"""
    JUMP_IF_EQUAL = auto()
    """a, b, and a position in the code."""
    JUMP_IF_AT_MOST = auto()
    CALL = auto()
    """callee, then as plain numbers the site and how many dims and addresses follow."""
    STOP = auto()
    """The number for `Slot.FAILURE`."""


@cache
def machine() -> ir.Kernel:
    """Write the machine. It is the same for every Program, so a host's cache compiles it once."""
    # Callees write to the frame through pointers of their own.
    return ir.Kernel((_CODE, _FRAME), (), _MachineWriter().body, overlapping=frozenset([_FRAME]))


def _saturated(is_too_large: Expr, value: Expr) -> Expr:
    return select(is_too_large, OVERFLOW, value)


def _add(a: Expr, b: Expr) -> Expr:
    return _saturated(apply("max", abs(a), abs(b)) >= OVERFLOW, a + b)


def _multiply(a: Expr, b: Expr) -> Expr:
    return _saturated(abs(a.cast(DType.FLOAT64) * b.cast(DType.FLOAT64)) >= OVERFLOW, a * b)


def _divide(a: Expr, b: Expr) -> Expr:
    was_rounded_up = apply("rem", a, b).ne(0) & ((a ^ b) < 0)
    return _saturated(abs(a) >= OVERFLOW, a / b - was_rounded_up.cast(DType.INT64))


class _MachineWriter(LoopBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._next = self.variable(_slot(Slot.ENTRY))
        self._is_running = self.variable(as_expr(True, DType.BOOL))
        for slot in (Slot.ENTRY, Slot.FAILURE, Slot.STATUS):
            self._set(slot, 0)
        with self.repeat(self._is_running):
            self._here = self.index(self._next, OVERFLOW)
            opcode = self.let(self._word(0))
            for each, write in self._instructions().items():
                with self.when(opcode.eq(each.value)):
                    write()

    def _instructions(self) -> dict[Opcode, Callable[[], None]]:
        return {
            Opcode.CALL: self._call,
            Opcode.ADD: partial(self._arithmetic, _add),
            Opcode.MULTIPLY: partial(self._arithmetic, _multiply),
            Opcode.DIVIDE: partial(self._arithmetic, _divide),
            Opcode.MINIMUM: partial(self._arithmetic, partial(apply, "min")),
            Opcode.MAXIMUM: partial(self._arithmetic, partial(apply, "max")),
            Opcode.MOVE: self._move,
            Opcode.EXCHANGE: self._exchange,
            Opcode.LOAD_BOOL: partial(self._load, DType.UINT8),
            Opcode.LOAD_INT64: partial(self._load, DType.INT64),
            Opcode.COPY: self._copy,
            Opcode.JUMP_IF_EQUAL: partial(self._jump, "eq"),
            Opcode.JUMP_IF_AT_MOST: partial(self._jump, "le"),
            Opcode.STOP: partial(self._stop, Slot.FAILURE, self._word(1)),
        }

    def _arithmetic(self, function: Callable[[Expr, Expr], Expr]) -> None:
        self._set(self._number(1), function(self._value(2), self._value(3)))
        self._advance(4)

    def _move(self) -> None:
        self._set(self._number(1), self._value(2))
        self._advance(3)

    def _exchange(self) -> None:
        a, b = self._number(1), self._number(2)
        for n in range(CELL_SLOTS):
            kept = self.let(_slot(a + n))
            self._set(a + n, _slot(b + n))
            self._set(b + n, kept)
        self._advance(3)

    def _load(self, dtype: DType) -> None:
        value = ir.Load(dtype, self.buffer_at(self._address(2), dtype), 0)
        self._set(self._number(1), value.cast(DType.INT64))
        self._advance(4)

    def _copy(self) -> None:
        target, source = self._pointer(self._address(1)), self._pointer(self._address(3))
        self.emit(ir.CopyBytes(target, source, self.index(self._value(5), OVERFLOW)))
        self._advance(6)

    def _jump(self, relation: str) -> None:
        self._advance(4)
        with self.when(apply(relation, self._value(1), self._value(2))):
            self.assign(self._next, self._word(3))

    def _call(self) -> None:
        callee, dims, addresses = self._number(1), self._number(3), self._number(4)
        first_dim = Slot.ARGUMENTS.value
        self._set(Slot.SITE, self._word(2))
        with self.loop(dims) as i:
            self._set(first_dim + i, self._value(5 + i))
        with self.loop(addresses) as i:
            self._set(first_dim + dims + i, self._address(5 + dims + 2 * i))
        self._advance(5 + dims + 2 * addresses)
        context, mutex = self._pointer(_slot(callee + 1)), self.let(_slot(callee + 2))
        arguments = (_FRAME, first_dim + dims), (_FRAME, first_dim), context
        self._use_mutex(Slot.LOCK, mutex)
        status = self.let(ir.Invoke(DType.INT32, _slot(callee), arguments))
        self._use_mutex(Slot.UNLOCK, mutex)
        with self.when(status.ne(0)):
            self._stop(Slot.STATUS, status.cast(DType.INT64))

    def _use_mutex(self, function: Slot, mutex: Expr) -> None:
        with self.when(mutex.ne(0)):
            status = ir.Invoke(DType.INT32, _slot(function), (self._pointer(mutex),))
            self._set(Slot.STATUS, status.cast(DType.INT64))

    def _stop(self, slot: Slot, reason: Expr) -> None:
        self._set(slot, reason)
        self.assign(self._is_running, as_expr(False, DType.BOOL))

    def _word(self, operand: Dim) -> Expr:
        return ir.Load(DType.INT32, _CODE, self._here + operand).cast(DType.INT64)

    def _number(self, operand: Dim) -> Dim:
        return self.index(self._word(operand), OVERFLOW)

    def _value(self, operand: Dim) -> Expr:
        return self.let(_slot(self._number(operand)))

    def _address(self, operand: Dim) -> Expr:
        return self._value(operand) + self._value(operand + 1)

    def _pointer(self, address: Expr) -> ir.Address:
        return self.buffer_at(address, DType.UINT8), 0

    def _set(self, slot: Dim, value: Operand) -> None:
        self.emit(ir.Store(_FRAME, slot, as_expr(value)))

    def _advance(self, words: Dim) -> None:
        self.assign(self._next, as_expr(self._here + words))


def _slot(slot: Dim) -> Expr:
    return ir.Load(DType.INT64, _FRAME, slot)
