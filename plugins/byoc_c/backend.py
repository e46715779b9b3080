"""The `c` backend: it takes every op that has a definition."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from byoc.backend import Backend, EachOp, Reject, Rule
from byoc.codegen.c import Library, compile_kernel, compile_library, missing_compiler, to_c_loops
from byoc.generated import Generated
from core_ir.graph import IRModule
from core_ir.loops.ir import Kernel
from json_runtime import RuntimeModule


class CBackend(Backend):
    """Portable C99, compiled with `$CC`."""

    name = "c"
    host_runtime = "c"
    takes_symbolic_sizes = True

    @dataclass(frozen=True)
    class Options:
        flags: str = ""
        """For the compiler, after its defaults."""
        saves_memory: bool = False
        """Make no padded or packed copies of activations: slower, in a smaller workspace."""
        cpu: Literal["any", "cortex-m3", "cortex-m4", "cortex-m55"] = "any"
        """Write quantised layers for this core and in portable C, and leave the others out."""

        def __post_init__(self) -> None:
            shlex.split(self.flags)

    options: Options

    @classmethod
    def unavailable(cls) -> str | None:
        return missing_compiler()

    def rules(self) -> list[EachOp]:
        return [Rule.each_op(lambda node: Reject(node.foreign.reason) if node.foreign else True)]

    def codegen(self, module: IRModule) -> Generated:
        from byoc.provisional import widen_float16

        module = widen_float16(module)
        options = self.options
        return to_c_loops(module, *self._flags, saves_memory=options.saves_memory, cpu=options.cpu)

    def compile_program(self, function: Kernel) -> RuntimeModule:
        return compile_kernel(function, *self._flags)

    def host_modules(self) -> list[RuntimeModule]:
        flags = ["-pthread", *self._flags]
        pool = Library(sources=[Path(__file__).with_name("pool.c")], flags=flags)
        return [compile_library(pool, runtime="c")]

    @property
    def _flags(self) -> list[str]:
        return shlex.split(self.options.flags)
