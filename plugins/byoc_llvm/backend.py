"""The `llvm` backend: it takes every op that has a definition."""

from dataclasses import dataclass
from typing import Literal

from byoc.backend import Backend, EachOp, Reject, Rule, Verdict
from byoc.generated import Generated
from byoc_llvm.cpu import LEVELS, find_cpu, native_level
from core_ir.graph import IRModule, Node
from core_ir.loops.ir import Kernel
from core_ir.types import DType
from json_runtime import RuntimeModule


class LlvmBackend(Backend):
    """Vectorised, threaded machine code for the CPU."""

    name = "llvm"
    host_runtime = "llvm"
    takes_symbolic_sizes = True

    @dataclass(frozen=True)
    class Options:
        cpu: Literal[
            "native", "avx512vnni", "avx512", "avx2vnni", "avx2", "sse2", "neondot", "neon"
        ] = "native"
        winograd: bool = True

    options: Options

    def rules(self) -> list[EachOp]:
        return [Rule.each_op(self._can_compile)]

    def codegen(self, module: IRModule) -> Generated:
        from byoc.provisional import widen_float16
        from byoc_llvm.codegen import generate

        return generate(widen_float16(module), self.options.cpu, self.options.winograd)

    def cache_key(self) -> str:
        return repr(find_cpu(self.options.cpu))

    def compile_program(self, function: Kernel) -> RuntimeModule:
        from byoc_llvm.codegen import compile_program

        return compile_program(function, self.options.cpu)

    def _can_compile(self, node: Node) -> Verdict:
        if node.foreign:
            return Reject(node.foreign.reason)
        if any(value.dtype == DType.FLOAT16 for value in (*node.operands, *node.outputs)):
            level = native_level() if self.options.cpu == "native" else LEVELS[self.options.cpu]
            return level.has_float16 or Reject("this CPU level cannot convert float16")
        return True
