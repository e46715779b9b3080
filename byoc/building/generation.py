"""Asking each backend for its code."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from byoc.backend import Backend
from byoc.cache.regions import generate_missing
from byoc.generated import Generated
from byoc.passes.manager import PassManager
from byoc.placement.targets import TargetSet
from byoc.support import progress
from core_ir.errors import PluginError
from core_ir.graph import IRModule
from core_ir.loops.ir import Kernel
from core_ir.text import to_text
from json_runtime import RuntimeModule
from json_runtime.plugin.errors import blaming

log = logging.getLogger(__name__)


class CodegenError(PluginError):
    """A backend's `codegen` raised, on these regions."""

    def __init__(self, message: str, target: str = "", module: IRModule | None = None) -> None:
        super().__init__(message)
        self.target, self.module = target, module or IRModule({})


def by_target(partitioned: IRModule, target_set: TargetSet) -> dict[str, IRModule]:
    """Gather the regions into one module for each target. A target that took none is absent."""
    regions = partitioned.regions
    return {
        name: IRModule(functions)
        for name in target_set.backends
        if (functions := {region.name: region for region in regions if region.target == name})
    }


def generate(name: str, backend: Backend, module: IRModule, pass_manager: PassManager) -> Generated:
    """Get a backend's code for its regions, through the cache, and dump its sources."""
    pass_manager.dump(f"{name}/regions.ir", lambda: to_text(module, elide_constants=True))
    with progress.scope("pass", "codegen"), progress.scope("target", name):
        generated = generate_missing(backend, module, partial(checked_codegen, backend))
        log.info("%d regions, %d modules", len(module.regions), len(generated.modules))
    for file_name, text in _source_files(generated):
        pass_manager.dump(f"{name}/{file_name}", partial(str, text))
    return generated


def checked_codegen(backend: Backend, module: IRModule) -> Generated:
    """Call `backend.codegen`, and turn any failure or malformed result into a `CodegenError`."""
    try:
        with blaming(backend.name, "generating code"):
            generated = backend.codegen(module)
            if not isinstance(generated, Generated):
                raise PluginError(f"codegen must return a Generated, not {generated!r:.60}")
            dict(_source_files(generated))
    except PluginError as error:
        raise CodegenError(str(error), backend.name, module) from error.__cause__
    return generated


def compile_on_host(
    host: Backend, pass_manager: PassManager, name: str, kernel: Kernel
) -> RuntimeModule:
    """Have the host compile a kernel that is in no region, and dump its source under a name."""
    with blaming(host.name, f"compiling the {name}"):
        module = host.compile_program(kernel)
    for suffix, text in module.sources.items():
        pass_manager.dump(f"{host.name}/{name}.{suffix.lstrip('.')}", partial(str, text))
    return module


def _source_files(generated: Generated) -> Iterator[tuple[str, str]]:
    for module in generated.modules:
        for suffix, text in module.sources.items():
            stem = next(iter(module.symbols), "module")
            yield Path(f"{stem}.{suffix.lstrip('.')}").name, text
