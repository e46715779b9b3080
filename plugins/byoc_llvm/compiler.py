"""LLVM itself: from text to an object file, and from an object file to addresses."""

import hashlib
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, Self

import llvmlite
import llvmlite.binding as llvm

from byoc_llvm.cpu import Cpu, Level

TOOLCHAIN = (
    llvmlite.__version__,
    llvm.llvm_version_info,
    hashlib.sha256(Path(__file__).read_bytes()).hexdigest(),
)
"""What an object file depends on besides the arguments of `compile_object`."""


def function_attributes(cpu: Cpu) -> str:
    bits = 8 * cpu.level.vector_bytes
    features = ",".join(f"+{feature}" for feature in cpu.level.features)
    return (
        f'"target-cpu"="{cpu.level.llvm_cpu}" "target-features"="{features}" '
        f'"tune-cpu"="{cpu.tuning}" '
        f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    )


def compile_object(text: str, level: Level, *, optimise: bool = True) -> bytes:
    machine = _target_machine(level, optimise)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = level.triple, str(machine.target_data)
        module.verify()
        if optimise:
            _optimise(module, machine)
        return bytes(machine.emit_object(module))


class JitLibrary:
    """Object files, linked into this process until `close`.

    Each has a JIT of its own, since one keeps some kilobytes of every object that it has linked.
    """

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        self._trackers: list[Any] = []
        self._addresses: dict[str, int] = {}

    def link(self, code: bytes, symbols: Collection[str]) -> Self:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._trackers.append(tracker := builder.link(self._jit, f"byoc{len(self._trackers)}"))
        self._addresses |= {symbol: int(tracker[symbol]) for symbol in symbols}
        return self

    def address(self, symbol: str) -> int:
        return self._addresses[symbol]

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().close()
        self._jit.close()


def _optimise(module: Any, machine: Any) -> None:
    """Run LLVM's passes, but not unrolling or vectorising: the schedules have done those better."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    with llvm.create_pass_builder(machine, options) as builder:
        builder.getModulePassManager().run(module, builder)


@cache
def _target_machine(level: Level, optimise: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(level.triple).create_target_machine(
        cpu=level.llvm_cpu, opt=2 if optimise else 0, reloc="pic", codemodel="small"
    )
