"""Regions as C loops, for every op that has a definition."""

from dataclasses import replace

from byoc.codegen.c.body import index_dtype_of
from byoc.codegen.c.compiler import Library, compile_unit
from byoc.codegen.c.cortex_m import CPUS
from byoc.codegen.c.syntax import pointer_type
from byoc.codegen.c.unit import Signature, TranslationUnit
from byoc.generated import Generated
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.cpu.module import lower_module
from core_ir.errors import PluginError
from core_ir.graph import IRModule
from core_ir.loops.analysis import parallel_loop, without_dead_code, written_in
from core_ir.loops.ir import Kernel
from json_runtime.module import RuntimeModule


def to_c_loops(
    module: IRModule, *flags: str, saves_memory: bool = False, cpu: str = "any"
) -> Generated:
    """Do a whole `codegen`: fuse, schedule, render as C, and compile with these flags."""
    if cpu not in CPUS:
        raise PluginError(f"cpu must be one of {', '.join(CPUS)}, not {cpu!r}")
    machine = Machine(
        vector_bytes=0,
        registers=16,
        cache_bytes=256 * 1024,
        saves_memory=saves_memory,
        instruction_sets=CPUS[cpu],
    )
    lowered, unit = lower_module(module, machine), TranslationUnit()
    prefix = f"{module.regions[0].target}"
    symbols = lowered.symbols(lambda kernel: add_kernel(unit, prefix, kernel))
    return lowered.generated(compile_unit(unit, Library(flags=flags, reentrant=True)), symbols)


def compile_kernel(kernel: Kernel, *flags: str) -> RuntimeModule:
    """Render one scalar kernel as C, and compile it to a module."""
    unit = TranslationUnit()
    add_kernel(unit, "kernel", kernel)
    (module,) = compile_unit(unit, Library(flags=flags, reentrant=True))
    return module


def add_kernel(unit: TranslationUnit, prefix: str, kernel: Kernel) -> str:
    """Render a scalar kernel, and return its symbol."""
    kernel = replace(kernel, body=without_dead_code(kernel.body))
    written = set(written_in(kernel.body))
    pointers = {b.name: pointer_type(b.dtype, is_written=b in written) for b in kernel.buffers}
    overlapping = {buffer.name for buffer in kernel.overlapping}
    signature = Signature(pointers, kernel.sizes, overlapping=overlapping, is_raw=kernel.is_raw)
    body = unit.body(signature)
    body.index_dtype = index_dtype_of(kernel)
    if loop := parallel_loop(kernel):
        body.loop(loop, "begin", "end")
        return unit.add(prefix, signature, body, tasks=loop.extent)
    body.block(kernel.body)
    return unit.add(prefix, signature, body)
