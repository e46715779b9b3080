"""The instructions for `byte_dot`, each exact: x86's `pmaddubsw` would saturate."""

from byoc.provisional import ByteDot
from byoc_llvm.arithmetic import cast
from byoc_llvm.assembly import FunctionText, LlvmValue, Type
from byoc_llvm.cpu import Level
from core_ir.types import DType

_PAIR_SUMS = {
    128: "llvm.x86.sse2.pmadd.wd",
    256: "llvm.x86.avx2.pmadd.wd",
    512: "llvm.x86.avx512.pmaddw.d.512",
}


def byte_dot_of(level: Level) -> ByteDot:
    if level.dot_intrinsic is None:
        return ByteDot(DType.UINT8, length=2)
    return ByteDot(DType.UINT8 if level.architecture == "x86_64" else DType.INT8, length=4)


def byte_dot(
    f: FunctionText, level: Level, a: LlvmValue, b: LlvmValue, total: LlvmValue
) -> LlvmValue:
    words, right = total.type, _as(f, b, DType.INT8)
    if level.dot_intrinsic:
        name = level.dot_intrinsic.format(bits=words.bits * words.lanes)
        return f.call(words, name, total, _as(f, a, DType.INT8), right)
    sums = _pair_sums(f, level, _as(f, a, DType.INT16), cast(f, right, DType.INT16))
    return f.value(words, f"add {total}, {sums.name}")


def _pair_sums(f: FunctionText, level: Level, a: LlvmValue, b: LlvmValue) -> LlvmValue:
    words = Type(DType.INT32, a.type.lanes // 2)
    if level.architecture == "x86_64":
        return f.call(words, _PAIR_SUMS[words.bits * words.lanes], a, b)
    products = f.value(a.type, f"mul {a}, {b.name}")  # that of two bytes fits 16 bits
    return f.call(words, f"llvm.aarch64.neon.saddlp.{words.suffix}.{a.type.suffix}", products)


def _as(f: FunctionText, x: LlvmValue, dtype: DType) -> LlvmValue:
    narrow = Type(dtype, x.type.lanes * x.type.dtype.itemsize // dtype.itemsize)
    return f.value(narrow, f"bitcast {x} to {narrow}")
