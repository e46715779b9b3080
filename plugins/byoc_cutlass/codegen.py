"""From regions to modules: rewrite, cut at the products, choose tiles, and compile in parallel."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace

from byoc.generated import Argument, Generated, KernelCall, NamedConstant, Param, Result, Temporary
from byoc.provisional import scope, track
from byoc_cutlass.instances import Instance, Launches, Precision
from byoc_cutlass.kernels import CudaKernel, to_cuda
from byoc_cutlass.layouts import BFLOAT16_CAST, RESHAPES, with_defined_casts
from byoc_cutlass.problems import GemmProblem, Problem
from byoc_cutlass.products import Rewritten, nbytes_of, rewrite_products
from byoc_cutlass.tiles import estimated_tile, measured_tiles, narrow_tile
from core_ir.dim import Dim
from core_ir.graph import Constant, Function, IRModule, Node, Origin, Value
from core_ir.provisional import Builder, post_order
from core_ir.types import Array
from json_runtime import RuntimeModule

log = logging.getLogger("byoc.cutlass")

_VIEWS = ("Cast", BFLOAT16_CAST, "Transpose", *RESHAPES)
"""Doing one of these again in each kernel that reads it costs less than storing its result."""


@dataclass(frozen=True)
class TemplateCall:
    """A problem for a template, on these arguments: its operands, and then its result."""

    problem: Problem
    arguments: tuple[Argument, ...]
    nbytes: tuple[Dim, ...]
    origins: tuple[Origin, ...]

    def calls(self, launches: Launches) -> Iterator[KernelCall]:
        arguments = *self.arguments, Temporary(launches.scratch_bytes)
        nbytes = *self.nbytes, launches.scratch_bytes
        for instance, blocks, buffers, scalars in launches.each:
            dims = blocks, *scalars, *(nbytes[n] for n in buffers)
            yield KernelCall(
                instance.symbol, tuple(arguments[n] for n in buffers), dims, self.origins
            )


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

    def _multiply(self, node: Node, problem: Problem) -> None:
        """Add a product's launch, after the kernels that compute its operands."""
        operands = [self._unshaped(value) for value in node.operands]
        self._compute(operands)
        arguments = (*map(self._argument, operands), self._allocate(node.output))
        self.steps.append(TemplateCall(problem, arguments, nbytes_of(node), node.origins))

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
        lowered = to_cuda(with_defined_casts(part))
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
    launches = _launches(list(problems), arch, tune)
    instances = {
        each.instance.symbol: each.instance for it in launches.values() for each in it.each
    }
    kernels = {step.symbol: step for step in steps if isinstance(step, CudaKernel)}
    log.info("%d steps, of %d instances and %d kernels", len(steps), len(instances), len(kernels))

    def calls(step: TemplateCall | CudaKernel) -> list[KernelCall]:
        return (
            [step.call] if isinstance(step, CudaKernel) else [*step.calls(launches[step.problem])]
        )

    return Generated(
        [*_compiled(instances, arch, "templates"), *_compiled(kernels, arch, "kernels")],
        constants={name: data for cut in cuts.values() for name, data in cut.constants.items()},
        calls={name: [c for step in cut.steps for c in calls(step)] for name, cut in cuts.items()},
        baked=frozenset(n for cut in cuts.values() for n in cut.baked if n in module.constants),
    )


def _cut(region: Function, precision: Precision) -> Cut:
    with scope("region", region.name):
        return Cut(rewrite_products(region, precision))


def _launches(problems: Sequence[Problem], arch: str, tune: bool) -> dict[Problem, Launches]:
    products = [problem for problem in problems if isinstance(problem, GemmProblem)]
    if tune:
        tiles = measured_tiles(products, arch)
    else:
        tiles = {problem: estimated_tile(problem, arch) for problem in products}
    return {
        it: it.launches(tiles[it], narrow_tile(it), arch)
        if isinstance(it, GemmProblem)
        else it.launches(arch)
        for it in problems
    }


def _compiled(
    kernels: Mapping[str, Instance | CudaKernel], arch: str, what: str
) -> list[RuntimeModule]:
    """Compile kernels on every core. NVRTC releases the interpreter's lock."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        context = copy_context()  # which says whether the cache may be used
        modules = pool.map(lambda it: context.copy().run(it.module, arch), kernels.values())
        return [next(modules) for _ in track(kernels, f"Compiling {what}")]
