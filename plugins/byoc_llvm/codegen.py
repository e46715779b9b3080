"""Regions to object files, one for each distinct kernel."""

import hashlib
import logging
from functools import cache, partial

from byoc.cache import DiskCache
from byoc.generated import Generated
from byoc.provisional import Machine, lower_module
from byoc_llvm.assembly import byte_dot_of
from byoc_llvm.compiler import TOOLCHAIN, compile_object
from byoc_llvm.cpu import LEVELS, Cpu, find_cpu
from byoc_llvm.render import ENTRY, render
from core_ir.graph import IRModule
from core_ir.loops.ir import Kernel
from json_runtime import RuntimeModule

log = logging.getLogger("byoc.llvm")

_OBJECTS = DiskCache("llvm")


def generate(
    module: IRModule, cpu_name: str, winograd: bool, in_bfloat16: bool = False
) -> Generated:
    """Do the backend's `codegen`: schedule for the CPU, and compile each distinct kernel."""
    cpu = find_cpu(cpu_name, in_bfloat16)
    level = cpu.level
    machine = Machine(
        level.vector_bytes,
        level.registers,
        cpu.cache_bytes,
        winograd,
        byte_dot=byte_dot_of(level),
        has_float16=level.has_float16,
        rounds_to_bfloat16=in_bfloat16,
    )
    lowered = lower_module(module, machine)
    compiled: dict[str, RuntimeModule] = {}
    symbols = lowered.symbols(lambda kernel: _compile_once(kernel, cpu, compiled))
    log.info("%d kernels, %d distinct, for %s", len(symbols), len(compiled), cpu.level.llvm_cpu)
    return lowered.generated(list(compiled.values()), symbols)


@cache
def compile_program(function: Kernel, cpu_name: str) -> RuntimeModule:
    """Compile the kernel that runs Programs, for every CPU of this one's architecture."""
    architecture = find_cpu(cpu_name).level.architecture
    *_, plainest = (name for name, level in LEVELS.items() if level.architecture == architecture)
    compiled: dict[str, RuntimeModule] = {}
    return compiled[_compile_once(function, find_cpu(plainest), compiled)]


def _compile_once(kernel: Kernel, cpu: Cpu, compiled: dict[str, RuntimeModule]) -> str:
    """Compile a kernel into `compiled`, unless it is there. Returns its symbol, a digest of it."""
    rendered = render(kernel, cpu)
    symbol = f"llvm_{hashlib.sha256(repr(rendered).encode()).hexdigest()[:16]}"
    if symbol not in compiled:
        text = rendered.text.replace(ENTRY, symbol)
        make = partial(compile_object, text, cpu.level)
        compiled[symbol] = RuntimeModule(
            runtime="llvm",
            data=_OBJECTS.get((text, cpu.level, TOOLCHAIN), bytes, make),
            symbols={symbol: len(kernel.buffers)},
            messages=rendered.messages,
            cpu_features=cpu.level.needs,
            sources={".ll": text},
        )
    return symbol
