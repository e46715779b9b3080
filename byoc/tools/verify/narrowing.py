"""Checking one call of a region, and bisecting a fault in it down to the fewest nodes."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from byoc.passes.float16 import has_float16
from byoc.placement.outline import boundary, model_of
from byoc.running.allowance import UNBIASED, less_allowance
from byoc.running.comparison import Verdict, worst
from byoc.support.bisection import minimise
from byoc.tools.reproducer import save_first_failing, write_test
from byoc.tools.verify.reference import (
    EVALUATOR,
    Reference,
    compare_all,
    compare_allowing_rounding,
    run_reference,
)
from byoc.tools.verify.runner import BackendUnderTest, Outcome
from core_ir.dim import Symbol, evaluate
from core_ir.errors import ByocError
from core_ir.graph import FUSED, Function, IRModule, Node, Value
from core_ir.rewrite import parts_of
from core_ir.types import Array


@dataclass(frozen=True)
class SubModel:
    """Some nodes of a region as a model of their own, with the reference's values as inputs."""

    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    """The region's values that the module's results stand for."""
    module: IRModule
    feeds: dict[str, Array]


class Fault(NamedTuple):
    model: SubModel
    verdict: Verdict


class RegionCall:
    """One call of a region: the reference's values in it, and the sub-models cut from it."""

    def __init__(
        self,
        region: Function,
        arguments: Sequence[Array],
        sizes: Mapping[Symbol, int],
        reference: str,
    ) -> None:
        self.parts = {n: parts_of(n) if n.op == FUSED else [n] for n in region.nodes}
        """For each node that the backend was handed, those that its rule matched."""
        self.flat = replace(region, nodes=tuple(chain(*self.parts.values())))
        self.values: dict[Value, Array] = dict(zip(region.params, arguments, strict=True))
        """Those of parameters and results and, after `compute_inner_values`, all."""
        self._sizes, self._has_inner_values = sizes, len(self.flat.nodes) == 1
        self.whole = self.sub_model(self.flat.nodes)
        self.reference = self._compute(self.whole, reference)

    def sub_model(
        self, nodes: Sequence[Node], cut: Collection[Value] = (), shown: Collection[Value] = ()
    ) -> SubModel:
        """Make a model of some nodes, which also returns the values that are `shown` or `cut`.

        The readers of a value that is cut are fed the reference's in its place.
        """
        _, outputs = boundary(nodes, self.flat, {*self.flat.results, *cut, *shown})
        fed = {value: Value(value.name, value.type) for value in cut}
        severed = [replace(n, inputs=tuple(v and fed.get(v, v) for v in n.inputs)) for n in nodes]
        function = Function(self.flat.name, (), tuple(severed), outputs)
        module, (inputs, _) = model_of(severed, function), boundary(severed, function, set())
        originals = {stand_in: value for value, stand_in in fed.items()}
        arrays = [self.values[originals.get(value, value)] for value in inputs]
        for carrier in module.main.params[len(arrays) :]:  # of symbolic sizes, with no elements
            arrays.append(np.zeros([evaluate(dim, self._sizes) for dim in carrier.shape], bool))
        feeds = {param.name: x for param, x in zip(module.main.params, arrays, strict=True)}
        return SubModel(tuple(nodes), outputs, module, feeds)

    def expected(self, model: SubModel) -> list[Array]:
        return [self.values[value] for value in model.outputs]

    def compute_inner_values(self) -> None:
        """Run the reference for the values between nodes, which smaller sub-models need."""
        if not self._has_inner_values:
            model = self.sub_model(self.flat.nodes, shown=self.flat.readers)
            # onnxruntime would show rounded float16 values, but go on from the unrounded ones.
            self._compute(model, EVALUATOR if has_float16(model.module) else self.reference)
            self._has_inner_values = True

    def _compute(self, model: SubModel, reference: str) -> str:
        """Record the reference's results for a sub-model, and return which reference gave them."""
        arrays, used = run_reference(model.module, model.feeds, reference)
        self.values |= zip(model.outputs, arrays, strict=True)
        return used


class RegionBisector:
    """Checks one call of a region on its backend, and finds the smallest sub-model that fails."""

    def __init__(self, backend: BackendUnderTest, call: RegionCall) -> None:
        self.backend, self.call = backend, call
        self._suspects: list[list[Node]] = list(call.parts.values())
        self._between = [v for node in call.parts for v in node.outputs if v in call.flat.readers]
        """The values that pass from one of the nodes that the backend was handed to another."""
        self._cut: list[Value] = []

    def check(self) -> Verdict | None:
        """Run the region and judge its results. None if the backend does not take it alone."""
        whole = self.call.whole
        got = self.backend.run(whole.module, whole.feeds)
        if got is None or isinstance(got, Verdict):
            return got
        strict = worst(compare_all(got, self.call.expected(whole), self.backend.precision))
        if strict.passes:
            return strict
        self.backend.runner.stop()
        # The fewer roundings there are in a row, the smaller a fault that shows.
        if self._suspects[1:] and self._fails_in_one_node():
            return strict
        verdict = self._verdict(whole, got)
        if verdict.passes and self._suspects[1:] and self._fails_between_integers():
            return strict
        if verdict.passes and self._suspects[1:] and self._fails_on_its_own_values(got):
            return strict
        return verdict

    def bisect(self, verdict: Verdict) -> Fault:
        """Narrow down the fault that `check` found: by whole matches first, and then by nodes."""
        self.call.compute_inner_values()
        fault, test = Fault(self.call.whole, verdict), partial(self._fault_in, cut=self._cut)
        groups, fault = minimise(self._suspects, fault, lambda some: test([*chain(*some)]))
        if len(nodes := [*chain(*groups)]) < len(fault.model.nodes):
            fault = test(nodes) or fault
        return minimise(nodes, fault, test)[1]

    def write_reproducer(self, model: SubModel, summary: str, parent: Path) -> tuple[Path, bool]:
        """Save a sub-model with a test. Return the test, and whether the saved model fails."""
        expected = dict(zip(model.module.output_names, self.call.expected(model), strict=True))
        name, fails = f"{self.backend.name}_{model.nodes[-1].op}", partial(self._fails_as, model)
        path, failed = save_first_failing(parent, name, model.module, model.feeds, expected, fails)
        arguments = self.backend.verify_arguments(keep_open=bool(model.module.main.sizes))
        return write_test(path, summary, self.backend.name, *arguments), failed

    def _verdicts(self, model: SubModel, got: list[Array]) -> list[Verdict]:
        return self._compared(model, got, self.call.expected(model), self.backend.steps)

    def _compared(
        self, model: SubModel, got: list[Array], expected: list[Array], steps: int
    ) -> list[Verdict]:
        precision = self.backend.precision
        return compare_allowing_rounding(model.module, model.feeds, got, expected, precision, steps)

    def _verdict(self, model: SubModel, got: Outcome) -> Verdict:
        return got if isinstance(got, Verdict) else worst(self._verdicts(model, got))

    def _fault_in(self, nodes: Sequence[Node], cut: Collection[Value] = ()) -> Fault | None:
        """Run some nodes alone on the backend, and return their fault if they have one."""
        model = self.call.sub_model(nodes, cut)
        got = self.backend.run(model.module, model.feeds)
        if got is None or (verdict := self._verdict(model, got)).passes:
            return None
        self.backend.runner.stop()
        return Fault(model, verdict)

    def _fails_in_one_node(self) -> bool:
        """Look for a node or match that is wrong alone. One build tries all, each cut off."""
        self.call.compute_inner_values()
        groups = {v: parts for node, parts in self.call.parts.items() for v in node.outputs}
        model = self.call.sub_model(self.call.flat.nodes, self._between)
        if not isinstance(got := self.backend.run(model.module, model.feeds), list):
            return False
        for value, verdict in zip(model.outputs, self._verdicts(model, got), strict=True):
            if not verdict.passes and self._fault_in(groups[value]):
                self._suspects = [groups[value]]
                return True
        return False

    def _fails_between_integers(self) -> bool:
        """Look for a fault with each integer tensor replaced by the reference's.

        One level that rounds the other way disturbs all that follows, and could hide a fault in
        how nodes are fused.
        """
        cut = [value for value in self._between if not value.dtype.is_float]
        if cut and self._fault_in(self.call.flat.nodes, cut):
            self._cut = cut
        return bool(self._cut)

    def _fails_on_its_own_values(self, got: list[Array]) -> bool:
        """Look for a fault in how nodes pass their results on, which a wide allowance could hide.

        One build returns every value between nodes. Each node must be right for the operands that
        the backend gave it, and the region's results `got` must be near to those of that build.
        """
        if not (steps := self.backend.steps):
            return False
        nodes, whole = self.call.flat.nodes, self.call.whole
        shown = self.call.sub_model(nodes, shown=self._between)
        if not isinstance(seen := self.backend.run(shown.module, shown.feeds), list):
            return False
        own = copy(self.call)
        own.values = self.call.values | dict(zip(shown.outputs, seen, strict=True))
        apart = own.sub_model(nodes, self._between)
        expected, _ = run_reference(apart.module, apart.feeds, own.reference)
        if not worst(self._compared(apart, own.expected(apart), expected, steps)).passes:
            return True
        # They differ only if the backend fuses nodes, which rounds less often and adds no bias.
        results = own.expected(whole)
        got = less_allowance(whole.module, whole.feeds, got, results, steps, Reference, UNBIASED)
        return not worst(self._compared(whole, got, results, 0)).passes

    def _fails_as(self, model: SubModel, file: Path) -> bool:
        """Whether a saved file still means what the sub-model does, and the backend fails on it."""
        try:
            module = self.backend.build.read(file)
            meaning, _ = run_reference(module, model.feeds, self.call.reference)
        except ByocError:
            return False
        if not self._verdict(model, meaning).passes:
            return False
        got = self.backend.run(module, model.feeds)
        self.backend.runner.stop()
        return got is not None and not self._verdict(model, got).passes
