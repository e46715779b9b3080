"""From a kernel's PTX to the table that the engine runs: variables laid out, and calls inlined."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from byoc_cutlass.simulator import engine, instructions, ptx  # noqa: F401 - for its rules
from byoc_cutlass.simulator.assembler import (
    RULES,
    Address,
    Assembler,
    BranchTarget,
    Opcode,
    UnknownStatementError,
    bits_of,
)
from byoc_cutlass.simulator.engine import Flow, Space
from core_ir.errors import ArtifactError, UnsupportedError
from json_runtime.provisional import align_up

_SPACES = {
    "global": Space.CONST,  # kernels only keep tables there
    "const": Space.CONST,
    "shared": Space.SHARED,
    "local": Space.LOCAL,
    "param": Space.LOCAL,  # those of a call
}


@dataclass(frozen=True)
class Translation:
    """A kernel as the engine runs it: its table of micro-operations, and the memory it needs."""

    entry: str
    code: bytes
    statements: list[str]
    """The PTX that each micro-operation came from."""
    literals: bytes
    register_count: int
    parameters: list[slice]
    constants: bytes
    local_bytes: int
    static_shared_bytes: int
    most_threads: int | None


@functools.lru_cache(maxsize=128)
def translate(text: str, entry: str) -> Translation:
    module = ptx.parse(text)
    if entry not in module.functions:
        raise ArtifactError(f"the PTX has no kernel {entry!r}")
    return _Translator(module, entry).translation()


class _Translator:
    def __init__(self, module: ptx.PtxModule, entry: str) -> None:
        self._module, self._entry, self._asm = module, entry, Assembler()
        self._used = dict.fromkeys(Space, 0)
        self._constants = bytearray()
        self._calling = [entry]
        self._shared: dict[str, Address] = {}
        for variable in _static_shared(module, module.functions[entry]):
            self._shared[variable.name] = self._allocate(variable, Space.SHARED)
        self._asm.names.update({"%carry": None, **self._declared(module.variables)})
        self._globals = self._asm.names.maps[0]

    def translation(self) -> Translation:
        asm, kernel = self._asm, self._module.functions[self._entry]
        places = {p.name: self._allocate(p, Space.PARAM) for p in kernel.parameters}
        self._inline(kernel, places)
        asm.start("ret")
        asm.emit(None).flow = Flow.EXIT
        starts = [place.offset for place in places.values()]
        return Translation(
            self._entry,
            self._table(),
            [op.text for op in asm.code],
            np.array([(register, bits) for bits, register in asm.literals.items()], "u8").tobytes(),
            asm.register_count,
            [slice(at, at + p.nbytes) for at, p in zip(starts, kernel.parameters, strict=True)],
            bytes(self._constants),
            align_up(self._used[Space.LOCAL], 16),
            self._used[Space.SHARED],
            kernel.most_threads,
        )

    def _table(self) -> bytes:
        rows = [
            (
                op.handler,
                op.offset.place if isinstance(op.offset, BranchTarget) else op.offset,
                *(op.guard, op.flow, op.rounding, op.space, op.count),
                op.operands + (0,) * (engine.MOST_OPERANDS - len(op.operands)),
            )
            for op in self._asm.code
        ]
        return np.array(rows, engine.INSTRUCTION).tobytes()

    def _allocate(self, variable: ptx.PtxVariable, space: Space) -> Address:
        offset = align_up(self._used[space], variable.alignment)
        self._used[space] = offset + variable.nbytes
        if space == Space.CONST:
            size = variable.item_bytes
            values = (bits_of(value, "b64") % 256**size for value in variable.values)
            data = b"".join(value.to_bytes(size, "little") for value in values)
            self._constants[:] = self._constants.ljust(offset, b"\0")
            self._constants += data.ljust(variable.nbytes, b"\0")
        return Address(space, offset)

    def _declared(self, variables: Iterable[ptx.PtxVariable]) -> dict[str, Address]:
        """Lay out variables, and return their addresses."""
        try:
            return {
                v.name: self._shared.get(v.name) or self._allocate(v, _SPACES[v.space])
                for v in variables
            }
        except UnknownStatementError:
            raise UnsupportedError("the simulator lacks variables that hold addresses") from None

    def _inline(self, function: ptx.PtxFunction, parameters: Mapping[str, Address]) -> None:
        asm, outer, end = self._asm, self._asm.names, BranchTarget()
        asm.names = ChainMap({"ret": end, **parameters}, self._globals)
        self._scope(function.body)
        asm.names, end.place = outer, len(asm.code)

    def _scope(self, scope: ptx.PtxScope) -> None:
        asm = self._asm
        asm.names = asm.names.new_child(dict.fromkeys(scope.registers))
        asm.names.update(self._declared(scope.variables))
        asm.names.update({i.name: BranchTarget() for i in scope.items if isinstance(i, ptx.Label)})
        for item in scope.items:
            if isinstance(item, ptx.PtxScope):
                self._scope(item)
            elif isinstance(item, ptx.Label):
                asm.target(item.name).place = len(asm.code)
            else:
                self._statement(item)
        asm.names = asm.names.parents

    def _statement(self, statement: ptx.Statement) -> None:
        guard, text, operands = statement.guard, statement.text, statement.operands
        opcode = Opcode(statement.opcode)
        try:
            is_overwritten = bool(guard and operands and guard in operands[0].split("|"))
            self._asm.start(text, guard, is_overwritten=is_overwritten)
            if opcode.name in RULES:
                RULES[opcode.name](self._asm, opcode, operands)
            else:
                self._control(opcode, statement)
            if opcode.modifiers:
                raise UnknownStatementError
        except (UnknownStatementError, ValueError, IndexError):  # or other operands than expected
            raise UnsupportedError(
                f"the simulator lacks the instruction {statement.opcode}"
                f" as the kernel {self._entry} uses it: `{text}`"
            ) from None

    def _control(self, opcode: Opcode, statement: ptx.Statement) -> None:
        """Translate a branch, a return, an exit, a trap or a call."""
        opcode.take("uni")
        match opcode.name:
            case "bra" | "ret":
                op = self._asm.emit(None)
                label = statement.operands[0] if opcode.name == "bra" else "ret"
                op.flow, op.offset = Flow.BRANCH, self._asm.target(label)
            case "exit":
                self._asm.emit(None).flow = Flow.EXIT
            case "trap":
                self._asm.emit("trap")
            case "call" if statement.guard is None:
                self._call(statement.operands)
            case _:
                raise UnknownStatementError

    def _call(self, operands: list[str]) -> None:
        """Inline a call. The callee's parameters and results alias the caller's variables."""
        (name,) = (each for each in operands if not each.startswith("("))
        if name not in self._module.functions or name in self._calling:
            raise UnknownStatementError
        callee = self._module.functions[name]
        passed = [each for operand in operands if operand != name for each in ptx.elements(operand)]
        places = {}
        for variable, argument in zip(callee.results + callee.parameters, passed, strict=True):
            if not isinstance(place := self._asm.names.get(argument), Address):
                raise UnknownStatementError
            places[variable.name] = place
        self._calling.append(name)
        self._inline(callee, places)
        self._calling.pop()


def _static_shared(module: ptx.PtxModule, kernel: ptx.PtxFunction) -> list[ptx.PtxVariable]:
    """A kernel's shared variables, in order of address. Dynamic ones have no size, and go last."""
    shared = [v for v in module.variables + kernel.body.variables if v.space == "shared"]
    return sorted(shared, key=lambda variable: variable.nbytes == 0)
