"""From regions to modules: rewrite, cut at the products, choose tiles, and compile in parallel."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import TypeVar

from byoc.generated import Argument, Generated, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.provisional import scope, track
from byoc_cutlass.instances import GemmProblem, Precision
from byoc_cutlass.kernels import CudaKernel, to_cuda
from byoc_cutlass.products import RESHAPES, Rewritten, rewrite_products
from byoc_cutlass.tiles import estimated_tile, measured_tiles
from core_ir.graph import Constant, Function, IRModule, Node, Origin, Value
from core_ir.provisional import Builder, post_order
from core_ir.types import Array

log = logging.getLogger("byoc.cutlass")

Key = TypeVar("Key")
Done = TypeVar("Done")
_VIEWS = ("Cast", "Transpose", *RESHAPES)
"""Doing one of these again in each kernel that reads it costs less than storing its result."""


@dataclass(frozen=True)
class TemplateCall:
    """A launch of a CUTLASS template, on these arguments."""

    problem: GemmProblem
    arguments: tuple[Argument, ...]
    origins: tuple[Origin, ...]

    def call(self, symbol: str) -> KernelCall:
        dims = tuple(size.dim for size in self.problem.sizes)
        return KernelCall(symbol, self.arguments, dims, self.origins)


class Cut:
    """A region as `steps`: launches of templates, and the generated kernels between them.

    Other ops are put off until a product or a result needs them, so that most of them fuse.
    """

    def __init__(self, rewritten: Rewritten) -> None:
        self.steps: list[TemplateCall | CudaKernel] = []
        self.constants: dict[str, Array] = {}
        self.baked = set(rewritten.baked)
        self._function = function = rewritten.function
        self._of_products = {origin for node in rewritten.problems for origin in node.origins}
        self._stored: dict[Value, Argument] = {p: Param(n) for n, p in enumerate(function.params)}
        self._results: dict[Value, Result] = {}
        copies = self._place_results()
        for node in function.nodes:
            if node in rewritten.problems:
                self._multiply(node, rewritten.problems[node])
        self._compute(list(self._results))
        for position, value in copies.items():
            self._copy(value, Result(position))

    def _place_results(self) -> dict[int, Value]:
        """Have each result computed in its own buffer. Returns those that must be copied there."""
        copies = {}
        for position, result in enumerate(self._function.results):
            value = self._unshaped(result)
            if value in self._function.producers and value not in self._results:
                self._results[value] = Result(position)
            else:
                copies[position] = value
        return copies

    def _multiply(self, node: Node, problem: GemmProblem) -> None:
        """Add a product's launch, after the kernels that compute its operands."""
        operands = [self._unshaped(value) for value in node.operands]
        self._compute(operands)
        arguments = (*map(self._argument, operands), self._allocate(node.output))
        self.steps.append(TemplateCall(problem, arguments, node.origins))

    def _compute(self, values: Sequence[Value]) -> None:
        """Add the kernels that put these values in memory, unless they are there."""
        wanted = dict.fromkeys(filter(self._is_pending, values))
        nodes = post_order(self._producers(list(wanted)), lambda n: self._producers(n.operands))
        if not nodes:
            return
        results = tuple(wanted | self._needed_later(nodes, wanted))
        params = tuple(dict.fromkeys(v for n in nodes for v in n.operands if v in self._stored))
        part = Function(self._function.name, params, tuple(nodes), results)
        self._generate(part, [self._allocate(value) for value in results])

    def _needed_later(self, nodes: list[Node], wanted: dict[Value, None]) -> dict[Value, None]:
        """The values of `nodes` to store too, since other nodes or the results need them."""
        inside = set(nodes)
        needed: dict[Value, None] = {}
        for value in (value for node in nodes for value in node.outputs):
            readers = self._function.readers.get(value, ())
            if value not in self._results and inside.issuperset(readers):
                continue
            while self._is_pending(value) and value not in wanted and value not in self._results:
                if (producer := self._function.producers[value]).op not in _VIEWS:
                    break
                (value,) = producer.operands
            if self._is_pending(value):
                needed[value] = None
        return needed

    def _copy(self, value: Value, result: Result) -> None:
        builder = Builder(self._function.origins[:1])
        copy = builder.add("Identity", value)
        params = [] if isinstance(value, Constant) else [value]
        self._generate(builder.function(self._function.name, params, [copy]), [result])

    def _generate(self, part: Function, results: Sequence[Argument]) -> None:
        """Lower a part of the region to CUDA kernels, which write these results."""
        outer: dict[Argument, Argument] = {Result(n): r for n, r in enumerate(results)}
        outer |= {Param(n): self._stored[param] for n, param in enumerate(part.params)}
        lowered = to_cuda(part)
        self.constants |= lowered.constants
        self.baked |= lowered.baked
        for kernel in lowered.kernels:
            arguments = tuple(outer.get(argument, argument) for argument in kernel.call.arguments)
            # A product's change of layout is credited to it only in a kernel that does no more.
            own = tuple(each for each in kernel.call.origins if each not in self._of_products)
            origins = own or kernel.call.origins
            call = replace(kernel.call, arguments=arguments, origins=origins, copies=None)
            self.steps.append(replace(kernel, call=call))

    def _is_pending(self, value: Value) -> bool:
        return value not in self._stored and not isinstance(value, Constant)

    def _producers(self, values: Sequence[Value]) -> list[Node]:
        return [self._function.producers[value] for value in values if self._is_pending(value)]

    def _unshaped(self, value: Value) -> Value:
        """The value under any reshapes, which has the same bytes."""
        while (node := self._function.producers.get(value)) and node.op in RESHAPES:
            (value,) = node.operands
        return value

    def _allocate(self, value: Value) -> Argument:
        self._stored[value] = self._results.get(value) or Temporary(value.type.nbytes)
        return self._stored[value]

    def _argument(self, value: Value) -> Argument:
        if not isinstance(value, Constant):
            return self._stored[value]
        self.constants[value.name] = value.data
        return NamedConstant(value.name)


def generate(module: IRModule, arch: str, precision: Precision, tune: bool) -> Generated:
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
