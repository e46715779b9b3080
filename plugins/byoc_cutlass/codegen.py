"""From regions to modules and calls: rewrite, cut, choose tiles, and compile on every core."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from byoc.generated import Generated, KernelCall
from byoc.provisional import scope, track
from byoc_cutlass.cutting import Cut, TemplateCall
from byoc_cutlass.instances import Precision
from byoc_cutlass.kernels import CudaKernel
from byoc_cutlass.products import rewrite_products
from byoc_cutlass.tiles import estimated_tile, measured_tiles
from core_ir.graph import Function, IRModule

log = logging.getLogger("byoc.cutlass")

Key = TypeVar("Key")
Done = TypeVar("Done")


def generate(module: IRModule, arch: str, precision: Precision, tune: bool) -> Generated:
    """Do the backend's `codegen`."""
    cuts = {region.name: _cut(region, precision) for region in module.regions}
    steps = [step for cut in cuts.values() for step in cut.steps]
    problems = dict.fromkeys(step.problem for step in steps if isinstance(step, TemplateCall))
    if tune:
        tiles = measured_tiles(problems, arch)
    else:
        tiles = {problem: estimated_tile(problem, arch) for problem in problems}
    instances = dict.fromkeys(problem.instance(tile) for problem, tile in tiles.items())
    kernels = {step.symbol: step for step in steps if isinstance(step, CudaKernel)}
    log.info("%d launches of %d instances and %d kernels", len(steps), len(instances), len(kernels))

    code = _on_every_core(lambda instance: instance.compile(arch), list(instances), "templates")
    others = _on_every_core(lambda symbol: kernels[symbol].module(arch), list(kernels), "kernels")
    launches = {p: p.module(tile, code[p.instance(tile)], arch) for p, tile in tiles.items()}

    def call(step: TemplateCall | CudaKernel) -> KernelCall:
        if isinstance(step, CudaKernel):
            return step.call
        (symbol,) = launches[step.problem].symbols
        return step.call(symbol)

    return Generated(
        [*launches.values(), *others.values()],
        constants={name: data for cut in cuts.values() for name, data in cut.constants.items()},
        calls={name: [call(step) for step in cut.steps] for name, cut in cuts.items()},
        baked=frozenset(n for cut in cuts.values() for n in cut.baked if n in module.constants),
    )


def _cut(region: Function, precision: Precision) -> Cut:
    with scope("region", region.name):
        return Cut(rewrite_products(region, precision))


def _on_every_core(compile_: Callable[[Key], Done], keys: list[Key], what: str) -> dict[Key, Done]:
    """Compile each key on a pool of threads. NVRTC releases the interpreter's lock."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        context = copy_context()  # which says whether the cache may be used
        compiled = pool.map(lambda key: context.copy().run(compile_, key), keys)
        return dict(zip(track(keys, f"Compiling {what}"), compiled, strict=True))
