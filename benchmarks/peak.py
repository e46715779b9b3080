"""The most float32 arithmetic that one core of this machine can do: multiply-adds in registers."""

import ctypes

from byoc.support.timing import time_calls
from byoc_llvm.compiler import JitLibrary, compile_object
from byoc_llvm.cpu import native_level

SUMS = 12
STEPS = 2_000_000


def multiply_adds(lanes):
    """Write the LLVM text of a loop over sums that do not depend on one another."""
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"

    def for_each_sum(line):
        return "\n".join(line.replace("#", str(n)) for n in range(SUMS))

    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        define void @peak(ptr %memory) {{
        entry:
          %x = load volatile {vector}, ptr %memory, align 4
          {for_each_sum(f"%first# = load volatile {vector}, ptr %memory, align 4")}
          br label %loop
        loop:
          %step = phi i64 [0, %entry], [%next, %loop]
          {for_each_sum(f"%sum# = phi {vector} [%first#, %entry], [%new#, %loop]")}
          {for_each_sum(f"%new# = call {vector} {fma}({vector} %sum#, {vector} %x, {vector} %x)")}
          %next = add i64 %step, 1
          %done = icmp eq i64 %next, {STEPS}
          br i1 %done, label %end, label %loop
        end:
          {for_each_sum(f"store volatile {vector} %new#, ptr %memory, align 4")}
          ret void
        }}"""


def peak_gflops():
    level = native_level()
    lanes = level.vector_bytes // 4
    library = JitLibrary().link(compile_object(multiply_adds(lanes), level), ["peak"])
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("peak"))
    memory = (ctypes.c_float * lanes)(*[0.3] * lanes)
    seconds = min(time_calls(lambda: loop(memory), 50))
    return 2 * lanes * SUMS * STEPS / seconds / 1e9


if __name__ == "__main__":
    print(f"{peak_gflops():.0f} GFLOP/s")
