"""The rule for each instruction: first those on registers, then memory, barriers and a warp's work.

The engine computes in 32 and 64 bits. Narrower integers are widened first, and only their low bits
are ever read. float16 is computed in float64 and rounded once.
"""

from collections.abc import Sequence

from byoc_cutlass.simulator.assembler import (
    Assembler,
    MicroOp,
    Opcode,
    UnknownStatementError,
    bits_in,
    bits_of,
    rule,
)
from byoc_cutlass.simulator.engine import SPACE_SHIFT, Flow, Rounding, Space
from byoc_cutlass.simulator.ptx import elements

_SIGNLESS = {"add", "sub", "neg", "mul.lo", "mad.lo", "and", "or", "xor", "not", "shl", "bfi"}
_SIGNLESS |= {"clz", "popc"}
_COMPARISONS = {
    "eq": ("eq", False),
    "lt": ("lt", False),
    "le": ("le", False),
    "gt": ("lt", True),
    "ge": ("le", True),
    "nan": ("nan", False),
}
"""The micro-operation of each, and whether its operands are swapped."""
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPPOSITES = {"neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "num": "nan"}
_CACHE_HINTS = {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B"}
_SPACES = {space.name.lower(): space for space in Space} | {"shared::cta": Space.SHARED}


@rule(
    "add sub mul mad fma div rem neg abs min max copysign rcp sqrt rsqrt ex2 lg2 sin cos tanh"
    " and or xor not shl shr bfe bfi clz popc addc subc madc"
)
def _arithmetic(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    """Translate an arithmetic or a logical instruction."""
    result, *sources = (asm.operand(each, opcode.type) for each in operands)
    if opcode.type.startswith("bf"):
        raise UnknownStatementError
    if opcode.type.startswith("f"):
        _real(asm, opcode, result, sources)
    elif opcode.name in ("addc", "subc", "madc") or "cc" in opcode.modifiers:
        _with_carry(asm, opcode, result, sources)
    elif opcode.name in ("mul", "mad"):
        _product(asm, opcode, result, sources)
    elif (opcode.name, opcode.type) == ("not", "pred"):
        asm.emit("xor.b32", result, *sources, asm.literal(1))
    elif opcode.name in _SIGNLESS:
        asm.emit(f"{opcode.name}.b{max(bits_in(opcode.type), 32)}", result, *sources)
    else:
        values = 1 if opcode.name in ("shr", "bfe") else 2  # the rest count bits
        type_, widened = _promoted(asm, opcode.type, sources[:values])
        asm.emit(f"{opcode.name}.{type_}", result, *widened, *sources[values:])


def _promoted(asm: Assembler, type_: str, values: Sequence[int]) -> tuple[str, list[int]]:
    """Widen values to a type that the engine computes in, and return that type with them."""
    if type_.startswith("bf"):
        raise UnknownStatementError
    type_ = type_.replace("b", "u")
    if bits_in(type_) >= 32:
        return type_, list(values)
    wider = "f64" if type_ == "f16" else f"{type_[0]}32"
    return wider, [asm.value(f"widen.{type_}", value) for value in values]


def _real(asm: Assembler, opcode: Opcode, result: int, sources: list[int]) -> None:
    """Translate an instruction on floats."""
    name = "fma" if opcode.name == "mad" else opcode.name
    name += ".NaN" if opcode.take("NaN") else ""
    opcode.ignore({"approx", "full"})  # the exact result is within their bounds
    rounding = opcode.rounding() or Rounding.NEAREST
    if opcode.type == "f16":
        asm.emit("mov.b32", result, _half(asm, name, sources))
    elif opcode.type == "f16x2":
        upper = [asm.value("shr.u32", source, asm.literal(16)) for source in sources]
        _pack(asm, result, [_half(asm, name, sources), _half(asm, name, upper)], 32)
    else:
        type_ = opcode.type
        if flushes := opcode.take("ftz"):
            sources = [asm.value(f"flush.{type_}", source) for source in sources]
        asm.emit(f"{name}.{type_}", result, *sources).rounding = rounding
        if flushes:
            asm.emit(f"flush.{type_}", result, result)
        if opcode.take("sat"):
            asm.emit(f"saturate.{type_}", result, result)


def _half(asm: Assembler, name: str, sources: list[int]) -> int:
    """Compute on float16s in float64, and round once."""
    return asm.value("from.f64.f16", asm.value(f"{name}.f64", *_promoted(asm, "f16", sources)[1]))


def _product(asm: Assembler, opcode: Opcode, result: int, sources: list[int]) -> None:
    """Translate an integer `mul` or `mad`: its low half, its high half, or all of it."""
    part, bits = opcode.need("lo", "hi", "wide"), bits_in(opcode.type)
    factors, addend = sources[:2], sources[2:]
    if part == "hi":
        type_, factors = _promoted(asm, opcode.type, factors)
        if bits == 16:
            high = asm.value("shr.u32", asm.value("mul.lo.b32", *factors), asm.literal(16))
        else:
            high = asm.value(f"mul.hi.{type_}", *factors)
        asm.emit(f"add.b{max(bits, 32)}", result, high, *(addend or [asm.literal(0)]))
        return
    if part == "wide":
        bits, factors = 2 * bits, [asm.value(f"widen.{opcode.type}", each) for each in factors]
    asm.emit(f"{opcode.name}.lo.b{max(bits, 32)}", result, *factors, *addend)


def _with_carry(asm: Assembler, opcode: Opcode, result: int, sources: list[int]) -> None:
    """Translate arithmetic with a carry, in 64 bits, of which bit 32 is the carry or the borrow."""
    if opcode.type != "u32":
        raise UnknownStatementError
    if opcode.name.startswith("mad"):
        product = "mul.hi.u32" if opcode.need("lo", "hi") == "hi" else "mul.lo.b32"
        sources = [asm.value(product, *sources[:2]), sources[2]]
    name, carry = "sub.b64" if opcode.name.startswith("sub") else "add.b64", asm.operand("%carry")
    total = asm.value(name, *(asm.value("widen.u32", source) for source in sources))
    if opcode.name.endswith("c"):
        total = asm.value(name, total, carry)
    asm.emit("mov.b32", result, total)
    if opcode.take("cc"):
        asm.emit("bfe.u64", carry, total, asm.literal(32), asm.literal(1))


@rule("dp4a dp2a")
def _dot_product(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    """Translate a dot product of four bytes, or two halves, with as many bytes."""
    result, a, b, total = (asm.operand(each, "b32") for each in operands)
    (of_a, of_b), bits = opcode.types, 8 if opcode.name == "dp4a" else 16
    first = 16 if bits == 16 and opcode.need("lo", "hi") == "hi" else 0
    for n in range(32 // bits):
        left = asm.value(f"bfe.{of_a}", a, asm.literal(n * bits), asm.literal(bits))
        right = asm.value(f"bfe.{of_b}", b, asm.literal(first + 8 * n), asm.literal(8))
        total = asm.value("mad.lo.b32", left, right, total)
    asm.emit("mov.b32", result, total)


@rule("setp")
def _compare(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    test = opcode.need(*_COMPARISONS, *_UNSIGNED, *_OPPOSITES, "ne", "equ")
    type_, sides = _promoted(asm, opcode.type, [asm.operand(o, opcode.type) for o in operands[1:3]])
    if opcode.take("ftz"):
        sides = [asm.value(f"flush.{type_}", side) for side in sides]
    holds = _test(asm, _UNSIGNED.get(test, test), type_, sides)
    logic = opcode.take("and", "or", "xor")
    other = asm.value("mov.b32", asm.operand(operands[3], "pred")) if logic else asm.literal(0)
    for position, result in enumerate(operands[0].split("|")):
        truth = _negation(asm, holds) if position else holds
        asm.emit(f"{logic or 'or'}.b32", asm.operand(result), truth, other)


def _test(asm: Assembler, test: str, type_: str, sides: list[int]) -> int:
    if test in _COMPARISONS:
        name, is_swapped = _COMPARISONS[test]
        return asm.value(f"{name}.{type_}", *(sides[::-1] if is_swapped else sides))
    if test == "ne" and type_.startswith("f"):  # which is false for a NaN
        return asm.value("or.b32", *(_test(asm, each, type_, sides) for each in ("lt", "gt")))
    opposite = {"ne": "eq", "equ": "ne"}.get(test) or _OPPOSITES[test]
    return _negation(asm, _test(asm, opposite, type_, sides))


def _negation(asm: Assembler, truth: int) -> int:
    return asm.value("xor.b32", truth, asm.literal(1))


@rule("selp")
def _select(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    registers = [asm.operand(each, opcode.type) for each in operands[:3]]
    asm.emit(f"selp.b{max(bits_in(opcode.type), 32)}", *registers, asm.operand(operands[3], "pred"))


@rule("mov")
def _move(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    bits = bits_in(opcode.type)
    results, sources = ([asm.operand(e, opcode.type) for e in elements(o)] for o in operands)
    if len(sources) > 1:
        _pack(asm, results[0], sources, bits)
    elif len(results) > 1:
        for position, result in enumerate(results):
            asm.emit("shr.u64", result, sources[0], asm.literal(position * bits // len(results)))
    else:
        asm.emit(f"mov.b{max(bits, 32)}", *results, *sources)


def _pack(asm: Assembler, result: int, parts: list[int], bits: int) -> None:
    """Concatenate the parts into one register, the first one lowest."""
    packed, width = parts[0], bits // len(parts)
    for position, part in enumerate(parts[1:], 1):
        where = asm.literal(position * width), asm.literal(width)
        packed = asm.value(f"bfi.b{max(bits, 32)}", part, packed, *where)
    asm.emit(f"mov.b{max(bits, 32)}", result, packed)


@rule("prmt shf")
def _rearrange(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    name, (result, low, high, control) = opcode.name, map(asm.operand, operands)
    if name == "shf":
        name = f"shf.{opcode.need('l', 'r')}"
        if opcode.need("wrap", "clamp") == "wrap":
            control = asm.value("and.b32", control, asm.literal(31))
    asm.emit(name, result, low, high, control)


@rule("cvt")
def _convert(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    target, source = opcode.types
    result, *values = (asm.operand(each, source) for each in operands)
    if target == "tf32":
        asm.emit(f"tf32.{opcode.need('rna', 'rn')}", result, *values)
    elif target in ("f16x2", "bf16x2", "bf16") and source == "f32":
        opcode.need("rn")
        name = f"from.f64.{target.removesuffix('x2')}"
        _pack(asm, result, [asm.value(name, asm.value("widen.f32", v)) for v in values[::-1]], 32)
    elif (target, source) == ("f32", "bf16"):
        asm.emit("shl.b32", result, *values, asm.literal(16))
    elif "bf16" in target + source:
        raise UnknownStatementError
    elif source.startswith("f"):
        _convert_real(asm, opcode, result, *values)
    elif target.startswith("f"):
        wide, name = asm.value(f"widen.{source}", *values), f"from.{source[0]}64.{target}"
        if target == "f16":
            wide, name = asm.value(f"from.{source[0]}64.f64", wide), "from.f64.f16"
        asm.emit(name, result, wide).rounding = opcode.rounding() or Rounding.NEAREST
    else:
        asm.emit(f"widen.{target}", result, asm.value(f"widen.{source}", *values))


def _convert_real(asm: Assembler, opcode: Opcode, result: int, value: int) -> None:
    target, source = opcode.types
    flushes = opcode.take("ftz")
    if flushes and source == "f32":
        value = asm.value("flush.f32", value)
    value = asm.value(f"widen.{source}", value)
    if (to_integer := opcode.rounding("i")) is not None:
        asm.emit("rint.f64", value, value).rounding = to_integer
    if opcode.take("sat") and target.startswith("f"):  # integers always saturate
        value = asm.value("saturate.f64", value)
    if target == "f16":
        opcode.take("rn")
    rounding = None if target == "f16" else opcode.rounding()
    asm.emit(f"from.f64.{target}", result, value).rounding = rounding or Rounding.NEAREST
    if flushes and target == "f32":
        asm.emit("flush.f32", result, result)


@rule("cvta")
def _convert_address(asm: Assembler, opcode: Opcode, operands: list[str]) -> None:
    result, address = map(asm.operand, operands)
    space = Space[opcode.need("global", "shared", "local", "param", "const").upper()]
    window = space << SPACE_SHIFT
    if opcode.take("to"):
        asm.emit("sub.b64", result, address, asm.literal(window))
    else:
        asm.emit("or.b64", result, address, asm.literal(window))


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
