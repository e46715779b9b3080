"""The `llvm` backend: it takes every op that has a definition."""

from dataclasses import dataclass
from typing import Literal

from byoc.backend import Backend, EachOp, Reject, Rule, Verdict
from byoc.generated import Generated
from byoc_llvm.cpu import BFLOAT16, LEVELS, find_cpu, native_features, native_level
from core_ir.errors import OptionError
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
            "native",
            "avx512bf16",
            "avx512vnni",
            "avx512",
            "avx2vnni",
            "avx2",
            "sse2",
            "neondot",
            "neon",
        ] = "native"
        winograd: bool = True
        precision: Literal["fp32", "bf16"] = "fp32"
        """With bf16, the factors of float32 products and convolutions are rounded to bfloat16."""

        def __post_init__(self) -> None:
            has = native_features() if self.cpu == "native" else LEVELS[self.cpu].features
            if self.precision == "bf16" and BFLOAT16 not in has:
                lacking = "this CPU" if self.cpu == "native" else f"the level {self.cpu}"
                raise OptionError(
                    f"precision=bf16 needs AVX-512's bfloat16 instructions, which {lacking} lacks."
                    f" To build for a CPU that has them, add cpu={BFLOAT16}"
                )

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.precision = self.options.precision

    def rules(self) -> list[EachOp]:
        return [Rule.each_op(self._can_compile)]

    def codegen(self, module: IRModule) -> Generated:
        from byoc.provisional import merge_sibling_products, widen_float16
        from byoc_llvm.codegen import generate

        module, options = widen_float16(merge_sibling_products(module)), self.options
        return generate(module, options.cpu, options.winograd, options.precision == "bf16")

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
