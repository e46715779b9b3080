"""`byoc.verify`: check a model whole, then region by region, and then pass by pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from byoc.backend import tolerance_of
from byoc.building.build import Build
from byoc.building.strategy import require_everything
from byoc.building.warnings import warnings_of
from byoc.driver import configure
from byoc.frontend.source import Source
from byoc.passes import SIMPLIFY
from byoc.report import warn_of
from byoc.running.arrays import Inputs
from byoc.running.loading import Devices, LoadOptions
from byoc.running.workload import Workload, sizes_of
from byoc.support import arguments, progress
from byoc.support.isolation import LONGEST_WAIT
from byoc.support.wording import and_more
from byoc.target import Target
from byoc.tools.verify.narrowing import BackendUnderTest, Cutter, RegionBisector
from byoc.tools.verify.reference import (
    EVALUATOR,
    ONNXRUNTIME,
    Reference,
    compared,
    expected_of,
    expected_of_model,
    judged,
)
from byoc.tools.verify.reproducer import write_reproducer
from byoc.tools.verify.result import Finding, RegionCheck, Verdict, Verification, worst
from byoc.tools.verify.runner import Runner
from core_ir.graph import CALL, Function, IRModule, Node, Origin
from core_ir.rewrite import origins_of
from core_ir.types import Array, DType

__all__ = ["Verification", "verify"]


def verify(
    model: Source,
    targets: Iterable[Target | str] = (),
    *,
    inputs: Inputs | None = None,
    seed: int = 0,
    reference: str = "auto",
    reproducers: arguments.PathLike | None = None,
    timeout: float = 300,
    threads: int | None = None,
    devices: Devices | None = None,
    simulate: bool = False,
    keep_open: bool = False,
    **options: Any,
) -> Verification:
    """Build a model as `partition_and_build` does, compare it with a reference, and narrow down
    each backend's first fault. Backends generate and run their code in a forked process.

    Args:
        inputs: Arrays by name, or an .npz file. Without them, values are drawn from `seed`.
        reference: "onnxruntime" or "evaluator". "auto" is the first where it can run the model.
        reproducers: The folder in which each fault gets a new one, with a model, inputs and a test.
        timeout: The seconds after which one build and run counts as a hang.
        threads, devices: As in `load`.
        simulate: Give each device the option `simulate=True`.
        keep_open: Compile for any value of the sizes that `shapes` leaves open. By default the
            inputs' shapes fix them.
        options: The others of `partition_and_build`.
    """
    arguments.choice("reference", reference, ["auto", ONNXRUNTIME, EVALUATOR])
    folder = arguments.optional_path("reproducers", reproducers)
    build, loading = configure(targets, **options), LoadOptions.of(threads, devices, simulate)
    runner = Runner(build, loading, min(arguments.seconds("timeout", timeout), LONGEST_WAIT))
    work = Workload.of(model, build, inputs, keep_open, seed)
    module = work.simplified(build)
    partitioned = build.partition(module)
    require_everything(partitioned, build.require)
    warnings = warnings_of(partitioned, build.target_set)
    precision = _coarsest_precision(build, partitioned.module)
    expected, reference = expected_of_model(reference, model, work.module, work.feeds, warnings)
    names = module.output_names or [result.name for result in module.main.results]
    warnings += _unjudged(dict(zip(names, expected, strict=True)))

    walk = RegionWalk(partitioned.module, work.feeds, build, runner, reference, folder)
    try:
        got = runner.run(partitioned, work.feeds, is_whole=True)
        walk.function(partitioned.module.main, list(work.feeds.values()))
    finally:
        runner.start_afresh()

    findings = list(walk.findings.values())
    if isinstance(got, Verdict):
        verdicts = [got] * len(names)
    elif findings:
        verdicts = [compared(*pair, precision) for pair in zip(got, expected, strict=True)]
    else:
        verdicts = judged(module, work.feeds, got, expected, precision)
    outputs = dict(zip(names, verdicts, strict=True))
    if not findings and not all(verdict.passes for verdict in verdicts):
        findings = [_unexplained(work, outputs, expected, precision)]
    warnings += _untried(build, partitioned.module, walk)
    warn_of(warnings)
    checks = list(walk.checks.values())
    return Verification(reference, work.types, outputs, checks, findings, warnings)


def _coarsest_precision(build: Build, partitioned: IRModule) -> str:
    used = [
        build.target_set.backends[str(region.target)].precision for region in partitioned.regions
    ]
    return max(["fp32", *used], key=lambda precision: tolerance_of(DType.FLOAT32, precision))


def _unjudged(expected: Mapping[str, Array]) -> Iterator[str]:
    for name, array in expected.items():
        if array.dtype.kind == "f" and (count := np.isnan(array).sum()):
            yield (
                f"on these inputs the reference gives NaN for {count} of the {array.size} elements"
                f" of {name!r}, so those are not checked"
            )


def _untried(build: Build, partitioned: IRModule, walk: RegionWalk) -> Iterator[str]:
    used = {region.target for region in partitioned.regions}
    for target in build.target_set.targets:
        if target.name not in used:
            yield f"the target {target.name!r} took no node, so nothing is known of it"
    if missed := [r.name for r in partitioned.regions if r.name not in walk.checks]:
        yield f"the region {missed[0]}{and_more(missed)} did not run alone on these inputs"


def _unexplained(
    work: Workload, outputs: Mapping[str, Verdict], expected: list[Array], precision: str
) -> Finding:
    """The model is wrong, and each of its regions is right."""
    name, verdict = next(item for item in outputs.items() if not item[1].passes)
    cause = "Each region is right by itself, but the model as a whole fails."
    if verdict.status != "wrong":
        return Finding(verdict.status, None, f"{cause}\n{verdict.details}")
    for step, module in _stages(work.module):
        got, _ = expected_of(module, work.feeds, EVALUATOR)
        if not all(v.passes for v in judged(module, work.feeds, got, expected, precision)):
            cause = f"No backend is to blame: the model differs from the reference after {step}."
            break
    return Finding("wrong", None, f"{cause}\nThe output {name!r} {verdict.details}")


def _stages(module: IRModule) -> Iterator[tuple[str, IRModule]]:
    yield "its import", module
    for simplification in SIMPLIFY:
        module = simplification(module)
        yield f"the pass {simplification.__name__}", module


class RegionWalk(Reference):
    """The first fault of each backend is narrowed down. One that hangs is not tried again."""

    def __init__(
        self,
        partitioned: IRModule,
        feeds: dict[str, Array],
        build: Build,
        runner: Runner,
        reference: str,
        folder: Path | None,
    ) -> None:
        super().__init__(partitioned.functions, sizes_of(partitioned, feeds))
        self.checks: dict[str, RegionCheck] = {}
        self.findings: dict[str, Finding] = {}
        self._suspects = {
            name: BackendUnderTest.of(name, build, runner) for name in build.target_set.backends
        }
        self._reference, self._folder = reference, folder
        self._calls: Counter[str] = Counter()
        self._progress = progress.track(partitioned.regions, "Checking regions")

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        if node.op != CALL:
            return super().node(node, arrays)
        region = self.callees[node.attrs["callee"]]
        cutter = Cutter(region, [array for array in arrays if array is not None], self.sizes)
        self._calls[region.name] += 1
        if self._calls[region.name] == 1:
            next(self._progress)
        if self._is_due(region):
            self._check(
                region, RegionBisector(self._suspects[str(region.target)], cutter, self._reference)
            )
        else:
            whole = cutter.piece(cutter.flat.nodes)
            expected = expected_of(whole.module, whole.feeds, self._reference)
            cutter.known |= zip(whole.outputs, expected.arrays, strict=True)
        return [cutter.known[value] for value in region.results]

    def _is_due(self, region: Function) -> bool:
        """In a loop, at the trips 1, 2, 4, 8 and so on."""
        finding = self.findings.get(str(region.target))
        return self._calls[region.name].bit_count() == 1 and not (
            finding and finding.status == "hang"
        )

    def _check(self, region: Function, inquiry: RegionBisector) -> None:
        if (verdict := inquiry.check()) is None:
            return
        target = inquiry.suspect.name
        if not verdict.passes and target not in self.findings:
            self.findings[target] = self._finding(region, inquiry, verdict)
        if earlier := self.checks.get(region.name):
            verdict = worst([earlier.verdict, verdict])
        names = _names(region.origins)
        self.checks[region.name] = RegionCheck(
            region.name, target, *names, inquiry.reference, verdict
        )

    def _finding(self, region: Function, inquiry: RegionBisector, verdict: Verdict) -> Finding:
        fault = inquiry.narrowed(verdict)
        nodes, verdict = fault.piece.nodes, fault.verdict
        claimed, *others = (n for n, parts in inquiry.cutter.parts.items() if {*parts} & {*nodes})
        rule = None if others else claimed.attrs.get("rule")
        details = ("Its result " if verdict.status == "wrong" else "") + verdict.details
        names = *_names(origins_of(nodes)), [node.op.rpartition("::")[2] for node in nodes]
        finding = Finding(verdict.status, region.target, details, region.name, rule, *names)
        if self._folder is None:
            return finding
        summary = str(finding).partition("\n")[0]
        test, reproduces = write_reproducer(inquiry, fault, summary, self._folder)
        return replace(finding, reproducer=test, reproduces=reproduces)


def _names(origins: Sequence[Origin]) -> tuple[list[str], list[str]]:
    return [origin.node for origin in origins], [origin.op for origin in origins]
