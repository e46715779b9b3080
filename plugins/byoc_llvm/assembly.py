"""Writing LLVM's assembly language: typed values, a function's text, and each primitive's code."""

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from byoc.provisional import ByteDot
from byoc_llvm.cpu import Level
from core_ir.provisional import Scalar
from core_ir.types import DType

_FLOATS = {DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}
_CONVERTED_AS = {
    **dict.fromkeys([DType.INT8, DType.UINT8, DType.INT16, DType.UINT16], DType.INT32),
    DType.UINT32: DType.INT64,
}
"""Floats reach these types through a wider signed one, and so wrap as they do in NumPy."""
_PAIR_SUMS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}
_BYTE_PAIR_SUMS = {256: "llvm.x86.avx2.pmadd.ub.sw", 512: "llvm.x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Type:
    dtype: DType
    lanes: int = 1

    @property
    def element(self) -> str:
        if self.dtype == DType.BOOL:
            return "i1"
        return _FLOATS.get(self.dtype, f"i{self.bits}")

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def suffix(self) -> str:
        """How the name of an overloaded intrinsic spells it."""
        element = f"f{self.bits}" if self.dtype.is_float else self.element
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    @property
    def in_memory(self) -> "Type":
        """The type in memory: a bool is a bit in a register, and a byte there."""
        return Type(DType.UINT8, self.lanes) if self.dtype == DType.BOOL else self

    def of(self, dtype: DType) -> "Type":
        return Type(dtype, self.lanes)

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"


@dataclass(frozen=True)
class LlvmValue:
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


INDEX = Type(DType.INT64)


def constant(type_: Type, value: Scalar) -> LlvmValue:
    """A constant with exactly this value in every lane."""
    text = f"0x{struct.pack('>d', value).hex()}" if type_.dtype.is_float else str(int(value))
    return LlvmValue(type_, text if type_.lanes == 1 else f"splat ({type_.element} {text})")


class FunctionText:
    """The body of one function, and the declarations that it needs."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.block = "entry"
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def named(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = self.fresh("%t")
        self.do(f"{name} = {instruction}")
        return name

    def value(self, type_: Type, instruction: str) -> LlvmValue:
        return LlvmValue(type_, self.named(instruction))

    def allocate(self, type_: object, alignment: int) -> str:
        """Add an `alloca` to the entry block, and return its name."""
        name = self.fresh("%slot")
        self._allocations.append(f"  {name} = alloca {type_}, align {alignment}")
        return name

    def call(self, result: Type, function: str, *arguments: object) -> LlvmValue:
        return self.value(result, self._call(str(result), function, arguments))

    def call_void(self, function: str, *arguments: object) -> None:
        self.do(self._call("void", function, arguments))

    def start(self, label: str) -> None:
        """Begin a basic block."""
        self._lines.append(f"{label}:")
        self.block = label

    def __str__(self) -> str:
        return "\n".join(["entry:", *self._allocations, *self._lines])

    def _call(self, result: str, function: str, arguments: tuple[object, ...]) -> str:
        types = (str(a.type) if isinstance(a, LlvmValue) else str(a).split()[0] for a in arguments)
        self.declarations[f"declare {result} @{function}({', '.join(types)})"] = None
        return f"call {result} @{function}({', '.join(map(str, arguments))})"


Rule = Callable[..., LlvmValue]


def apply(f: FunctionText, function: str, result: Type, operands: list[LlvmValue]) -> LlvmValue:
    """Apply a function to operands that all have the result's lanes."""
    if function == "cast":
        return cast(f, operands[0], result.dtype)
    if function == "bitcast":
        return f.value(result, f"bitcast {operands[0]} to {result}")
    return _RULES.get(function, partial(_libm, function))(f, *operands)


def cast(f: FunctionText, x: LlvmValue, dtype: DType) -> LlvmValue:
    source, result = x.type.dtype, x.type.of(dtype)
    if source == dtype:
        return x
    if dtype == DType.BOOL:
        return _RULES["ne"](f, x, constant(x.type, 0))
    if DType.FLOAT16 in (source, dtype) and DType.FLOAT32 not in (source, dtype):
        return cast(f, cast(f, x, DType.FLOAT32), dtype)  # all else needs a support library
    if source.is_float and dtype.is_integer:
        wide = x.type.of(_CONVERTED_AS.get(dtype, dtype))
        converted = f.value(wide, f"fpto{'si' if wide.dtype.is_signed else 'ui'} {x} to {wide}")
        return cast(f, f.value(wide, f"freeze {converted}"), dtype)  # out of range is no poison
    if source.is_float:
        opcode = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
    elif dtype.is_float:
        opcode = "sitofp" if source.is_signed else "uitofp"
    elif result.element == x.type.element:
        return LlvmValue(result, x.name)
    elif dtype.itemsize < source.itemsize:
        opcode = "trunc"
    else:
        opcode = "sext" if source.is_signed else "zext"
    return f.value(result, f"{opcode} {x} to {result}")


def _by_kind(x: LlvmValue, floating: str, signed: str, unsigned: str) -> str:
    """Choose by whether `x` is a float, a signed integer or an unsigned one."""
    return floating if x.type.dtype.is_float else signed if x.type.dtype.is_signed else unsigned


def _binary(floating: str, integer: str, f: FunctionText, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    return f.value(a.type, f"{_by_kind(a, floating, integer, integer)} {a}, {b.name}")


def _compare(codes: str, f: FunctionText, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    opcode = "fcmp" if a.type.dtype.is_float else "icmp"
    return f.value(a.type.of(DType.BOOL), f"{opcode} {_by_kind(a, *codes.split())} {a}, {b.name}")


def _select(f: FunctionText, condition: LlvmValue, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    return f.value(a.type, f"select {condition}, {a}, {b}")


def _intrinsic(name: str, f: FunctionText, *operands: LlvmValue) -> LlvmValue:
    return f.call(operands[0].type, f"llvm.{name}.{operands[0].type.suffix}", *operands)


def _extreme(codes: str, f: FunctionText, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """A min or max that passes NaN on. Against a constant, it folds to one instruction."""
    result = _select(f, _compare(codes, f, b, a), b, a)
    return _select(f, _compare("uno - -", f, b, b), b, result) if a.type.dtype.is_float else result


def _divide(operation: str, f: FunctionText, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """A division or a remainder. Integers do not trap: on 0, or on -1 with the lowest dividend."""
    opcode = _by_kind(a, "f", "s", "u") + operation
    if a.type.dtype.is_float:
        return _binary(opcode, "", f, a, b)
    zero, one = constant(a.type, 0), constant(a.type, 1)
    by_zero = _RULES["eq"](f, b, zero)
    a, b = _select(f, by_zero, zero, a), _select(f, by_zero, one, b)
    if a.type.dtype.is_signed:
        by_minus_one = _RULES["eq"](f, b, constant(a.type, -1))
        a, b = _select(f, by_minus_one, _negate(f, a), a), _select(f, by_minus_one, one, b)
    return _binary("", opcode, f, a, b)


def _negate(f: FunctionText, x: LlvmValue) -> LlvmValue:
    if x.type.dtype.is_float:
        return f.value(x.type, f"fneg {x}")
    return _binary("", "sub", f, constant(x.type, 0), x)


def _absolute(f: FunctionText, x: LlvmValue) -> LlvmValue:
    if x.type.dtype.is_float:
        return _intrinsic("fabs", f, x)
    return _select(f, _RULES["lt"](f, x, constant(x.type, 0)), _negate(f, x), x)


def _shift(
    signed: str, unsigned: str, f: FunctionText, x: LlvmValue, count: LlvmValue
) -> LlvmValue:
    """A shift. One by the width or more shifts every bit out, where LLVM's would be poison."""
    opcode = _by_kind(x, "", signed, unsigned)
    fits = _compare("- ult ult", f, count, constant(x.type, x.type.bits))
    emptied = constant(x.type, 0)
    if opcode == "ashr":
        emptied = _binary("", opcode, f, x, constant(x.type, x.type.bits - 1))
    return _select(f, fits, _binary("", opcode, f, x, count), emptied)


def _mul_q31(f: FunctionText, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    product = _RULES["mul"](f, cast(f, a, DType.INT64), cast(f, b, DType.INT64))
    rounded = _RULES["add"](f, product, constant(product.type, 2**30))
    return cast(f, _binary("", "lshr", f, rounded, constant(product.type, 31)), a.type.dtype)


def _shr_round(f: FunctionText, x: LlvmValue, count: LlvmValue) -> LlvmValue:
    """A shift to the right, plus the last bit that it drops."""
    kept, longer = (_binary("", "ashr", f, v, count) for v in (x, _RULES["add"](f, x, x)))
    return _RULES["add"](f, kept, _RULES["and"](f, longer, constant(x.type, 1)))


def _libm(name: str, f: FunctionText, *operands: LlvmValue) -> LlvmValue:
    """Call the C library, lane by lane."""
    type_ = operands[0].type
    if type_.lanes == 1:
        return f.call(type_, name + ("f" if type_.dtype == DType.FLOAT32 else ""), *operands)
    result = LlvmValue(type_, "poison")
    for lane in range(type_.lanes):
        scalars = (f.value(Type(type_.dtype), f"extractelement {x}, i32 {lane}") for x in operands)
        result = f.value(type_, f"insertelement {result}, {_libm(name, f, *scalars)}, i32 {lane}")
    return result


_RULES: dict[str, Rule] = {
    "add": partial(_binary, "fadd", "add"),
    "sub": partial(_binary, "fsub", "sub"),
    "mul": partial(_binary, "fmul", "mul"),
    "and": partial(_binary, "", "and"),
    "or": partial(_binary, "", "or"),
    "xor": partial(_binary, "", "xor"),
    "not": lambda f, x: _binary("", "xor", f, x, constant(x.type, -1)),
    "div": partial(_divide, "div"),
    "rem": partial(_divide, "rem"),
    "neg": _negate,
    "abs": _absolute,
    "shl": partial(_shift, "shl", "shl"),
    "shr": partial(_shift, "ashr", "lshr"),
    "mul_q31": _mul_q31,
    "shr_round": _shr_round,
    "lt": partial(_compare, "olt slt ult"),
    "le": partial(_compare, "ole sle ule"),
    "eq": partial(_compare, "oeq eq eq"),
    "ne": partial(_compare, "une ne ne"),
    "min": partial(_extreme, "olt slt ult"),
    "max": partial(_extreme, "ogt sgt ugt"),
    "select": _select,
    "fma": partial(_intrinsic, "fmuladd"),
    "sqrt": partial(_intrinsic, "sqrt"),
    "floor": partial(_intrinsic, "floor"),
    "ceil": partial(_intrinsic, "ceil"),
    "round": partial(_intrinsic, "nearbyint"),
}


def byte_dot_of(level: Level) -> ByteDot:
    """The kind of dot product of bytes that a level has."""
    if level.dot_intrinsic is None:
        return ByteDot(DType.UINT8, length=2)
    return ByteDot(DType.UINT8 if level.architecture == "x86_64" else DType.INT8, length=4)


def byte_dot(
    f: FunctionText, level: Level, a: LlvmValue, b: LlvmValue, total: LlvmValue
) -> LlvmValue:
    """Emit the loop IR's `byte_dot`, exactly. That rules out x86's `pmaddubsw`, which saturates."""
    words, right = total.type, _reinterpreted(f, b, DType.INT8)
    if level.dot_intrinsic:
        name = level.dot_intrinsic.format(bits=words.bits * words.lanes)
        return f.call(words, name, total, _reinterpreted(f, a, DType.INT8), right)
    sums = _pair_sums(f, level, _reinterpreted(f, a, DType.INT16), cast(f, right, DType.INT16))
    return f.value(words, f"add {total}, {sums.name}")


def small_byte_dot(
    f: FunctionText, level: Level, a: LlvmValue, b: LlvmValue, total: LlvmValue
) -> LlvmValue:
    """Emit the loop IR's `small_byte_dot`. Such bytes cannot saturate `pmaddubsw`."""
    if level.dot_intrinsic:
        return byte_dot(f, level, a, b, total)
    pairs = [_reinterpreted(f, x, DType.INT16) for x in (a, b)]
    type_ = pairs[0].type
    if "avx2" in level.features:
        name = _BYTE_PAIR_SUMS[type_.bits * type_.lanes]
        sums = f.call(type_, name, *(_reinterpreted(f, x, DType.INT8) for x in (a, b)))
        return _RULES["add"](f, total, _pair_sums(f, level, sums, constant(type_, 1)))
    eight = constant(type_, 8)
    for on_top in ([_binary("", "shl", f, x, eight) for x in pairs], pairs):
        halves = (_binary("", "ashr", f, x, eight) for x in on_top)
        total = _RULES["add"](f, total, _pair_sums(f, level, *halves))
    return total


def bfloat16_dot(f: FunctionText, a: LlvmValue, b: LlvmValue, total: LlvmValue) -> LlvmValue:
    """Emit the loop IR's `bfloat16_dot`, as `vdpbf16ps`."""
    sums, pairs = total.type, f"<{2 * total.type.lanes} x bfloat>"
    name = f"llvm.x86.avx512bf16.dpbf16ps.{sums.bits * sums.lanes}"
    f.declarations[f"declare {sums} @{name}({sums}, {pairs}, {pairs})"] = None
    left, right = (f.named(f"bitcast {x} to {pairs}") for x in (a, b))
    return f.value(sums, f"call {sums} @{name}({total}, {pairs} {left}, {pairs} {right})")


def _pair_sums(f: FunctionText, level: Level, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    """Multiply int16s, and add each two neighbouring products as an int32."""
    words = Type(DType.INT32, a.type.lanes // 2)
    if level.architecture == "x86_64":
        return f.call(words, _PAIR_SUMS[words.bits * words.lanes], a, b)
    products = f.value(a.type, f"mul {a}, {b.name}")  # that of two bytes fits 16 bits
    return f.call(words, f"llvm.aarch64.neon.saddlp.{words.suffix}.{a.type.suffix}", products)


def _reinterpreted(f: FunctionText, x: LlvmValue, dtype: DType) -> LlvmValue:
    narrow = Type(dtype, x.type.lanes * x.type.dtype.itemsize // dtype.itemsize)
    return f.value(narrow, f"bitcast {x} to {narrow}")
