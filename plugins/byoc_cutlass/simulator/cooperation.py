"""The rules for instructions that reach beyond a thread: memory, barriers and a warp's work."""

from byoc_cutlass.simulator.assembler import (
    Assembler,
    MicroOp,
    Opcode,
    UnknownStatementError,
    bits_in,
    bits_of,
    rule,
)
from byoc_cutlass.simulator.engine import Flow, Space
from byoc_cutlass.simulator.ptx import elements

_CACHE_HINTS = {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"}
_SPACES = {space.name.lower(): space for space in Space} | {"shared::cta": Space.SHARED}


def _access(asm: Assembler, opcode: Opcode, name: str, address: str, values: str) -> MicroOp:
    """Add a load or a store, between an address and some registers."""
    base, space, offset = asm.address(address, _SPACES[opcode.take(*_SPACES) or "generic"])
    registers = [asm.operand(each, opcode.type) for each in elements(values)]
    op = asm.emit(name, base, *registers)
    op.space, op.offset, op.count = space, offset, len(registers)
    return op


@rule("ld st")
def _load_or_store(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    is_load, bits = opcode.name == "ld", bits_in(opcode.type)
    volatile = "volatile." if opcode.take("volatile") else ""
    opcode.ignore(_CACHE_HINTS if volatile else _CACHE_HINTS | {"v2", "v4"})
    address, values = operands[::-1] if is_load else operands
    kind = "s" if is_load and opcode.type.startswith("s") and bits < 64 else "b"
    _access(asm, opcode, f"{opcode.name}.{volatile}{kind}{bits}", address, values)


@rule("ldmatrix")
def _load_matrices(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    opcode.ignore({"sync", "aligned", "m8n8", "x1", "x2", "x4"})
    name = "ldmatrix.trans" if opcode.take("trans") else "ldmatrix"
    _access(asm, opcode, name, operands[1], operands[0]).flow = Flow.WITH_WARP


@rule("cp")
def _copy(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    """Translate `cp.async`, and the instructions that commit it and wait for it."""
    opcode.need("async")
    step = opcode.take("commit_group", "wait_group", "wait_all")
    if step in ("commit_group", "wait_all"):
        asm.emit("cp.async.commit_group")
    if step in ("wait_group", "wait_all"):
        asm.emit("cp.async.wait_group").offset = bits_of(operands[0], "u32") if operands else 0
    if step is None:
        opcode.ignore(_CACHE_HINTS | {"shared", "shared::cta", "global"})
        target, source, nbytes, *taken = operands
        addresses = [_sum(asm, each) for each in (target, source)]
        op = asm.emit("cp.async", *addresses, asm.operand(taken[0] if taken else nbytes))
        op.count = bits_of(nbytes, "u32")
        if op.count not in (4, 8, 16):
            raise UnknownStatementError


def _sum(asm: Assembler, address: str) -> int:
    """The register that holds an address: its base plus its offset."""
    base, _, offset = asm.address(address, Space.GENERIC)
    return asm.value("add.b64", base, asm.literal(offset)) if offset else base


@rule("mma")
def _multiply_matrices(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    opcode.ignore({"sync", "aligned"})
    shape, factors = opcode.need("m16n8k4", "m16n8k8", "m16n8k16"), opcode.types[1]
    if opcode.modifiers != ["row", "col"] or opcode.types != ["f32", factors, factors, "f32"]:
        raise UnknownStatementError
    opcode.ignore({"row", "col"})
    registers = [asm.operand(each, "f32") for operand in operands for each in elements(operand)]
    asm.emit(f"mma.{shape}.{factors}", *registers).flow = Flow.WITH_WARP


@rule("shfl")
def _shuffle(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    opcode.need("sync")
    results, *sources, members = operands
    result, is_in_range = [*results.split("|"), "_"][:2]
    registers = map(asm.operand, (members, result, is_in_range, *sources))
    name = f"shfl.{opcode.need('up', 'down', 'bfly', 'idx')}"
    asm.emit(name, *registers).flow = Flow.WITH_MEMBERS


@rule("bar barrier")
def _barrier(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    opcode.need("sync")
    opcode.ignore({"cta", "aligned"})
    (operand,) = operands  # a barrier for part of a block has two
    if opcode.take("warp"):
        asm.emit("bar.warp", asm.operand(operand)).flow = Flow.WITH_MEMBERS
    else:
        asm.emit(None).flow = Flow.BARRIER
