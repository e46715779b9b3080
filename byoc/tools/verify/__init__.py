"""`byoc.verify`: check a model whole, then region by region, and then pass by pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from byoc.backend import steps_allowed, tolerance_of
from byoc.building.build import Build
from byoc.building.strategy import require_everything
from byoc.building.warnings import warnings_of
from byoc.driver import configure
from byoc.frontend.source import Source
from byoc.passes import SIMPLIFY
from byoc.placement.partition import with_origins
from byoc.placement.place import place
from byoc.report import warn_of
from byoc.running.comparison import Status, Verdict, worst
from byoc.running.inputs import Devices, Inputs, LoadOptions
from byoc.running.workload import Workload, sizes_of
from byoc.support import arguments, progress
from byoc.support.isolation import LONGEST_WAIT
from byoc.support.wording import and_more, tally
from byoc.target import Target
from byoc.tools.verify.narrowing import RegionBisector, RegionCall
from byoc.tools.verify.reference import (
    EVALUATOR,
    FLOAT16_PRECISION,
    ONNXRUNTIME,
    Reference,
    compare_all,
    compare_allowing_rounding,
    run_reference,
    run_reference_on_file,
)
from byoc.tools.verify.runner import BackendUnderTest, Runner
from core_ir.dim import Symbol
from core_ir.errors import OptionError, UnsupportedError
from core_ir.graph import CALL, Function, IRModule, Node
from core_ir.ops.quantisation import ONNX
from core_ir.rewrite import inline_fused, map_functions, origins_of
from core_ir.types import Array, DType, Origin, TensorType
from json_runtime.format.records import described

__all__ = ["Verification", "verify"]

_VERBS = {
    "wrong": "gives a wrong result for",
    "error": "fails on",
    "crash": "crashes the process on",
    "hang": "hangs on",
}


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
    each backend's first fault. Backends generate and run their code in a child process.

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
    build, load_options = configure(targets, **options), LoadOptions.of(threads, devices, simulate)
    runner = Runner(build, load_options, min(arguments.seconds("timeout", timeout), LONGEST_WAIT))
    work = Workload.of(model, build, inputs, keep_open, seed)
    module = work.simplified(build)
    partitioned = build.partition(module)
    require_everything(partitioned, build.require)
    warnings = warnings_of(partitioned, build.target_set)
    precision, steps = _loosest_tolerances(build, partitioned.module)
    if build.rounding != ONNX:  # the file does not say how it rounds, and the simplified IR does
        if reference == ONNXRUNTIME:
            raise OptionError(f"onnxruntime cannot be the reference of rounding={build.rounding!r}")
        work, reference = replace(work, module=module), EVALUATOR
    expected, reference = run_reference_on_file(reference, model, work.module, work.feeds, warnings)
    names = module.output_names or [result.name for result in module.main.results]
    warnings += _nan_warnings(dict(zip(names, expected, strict=True)))

    backends = {name: BackendUnderTest(name, build, runner) for name in build.target_set.backends}
    sizes = sizes_of(partitioned.module, work.feeds)
    checker = RegionChecker(partitioned.module, sizes, backends, reference, folder)
    try:
        got = runner.run(partitioned, work.feeds, is_whole=True)
        checker.function(partitioned.module.main, list(work.feeds.values()))
    finally:
        runner.stop()

    findings = list(checker.findings.values())
    if isinstance(got, Verdict):
        verdicts = [got] * len(names)
    elif findings:
        verdicts = compare_all(got, expected, precision)
    else:
        verdicts = compare_allowing_rounding(module, work.feeds, got, expected, precision, steps)
    outputs = dict(zip(names, verdicts, strict=True))
    if not findings and not all(verdict.passes for verdict in verdicts):
        findings = [_whole_model_finding(build, work, outputs, expected, precision)]
    unstable = (name for name, v in outputs.items() if v.details == FLOAT16_PRECISION)
    warnings += [f"the output {name!r} {FLOAT16_PRECISION}" for name in unstable]
    warnings += _coverage_warnings(build, partitioned.module, checker.checks)
    warn_of(warnings)
    checks = list(checker.checks.values())
    return Verification(reference, work.input_types, outputs, checks, findings, warnings)


def _loosest_tolerances(build: Build, partitioned: IRModule) -> tuple[str, int]:
    """The coarsest precision and the largest quantised tolerance of the backends that are used."""
    used = [build.target_set.backends[str(region.target)] for region in partitioned.regions]
    precisions = ["fp32", *(backend.precision for backend in used)]
    coarsest = max(precisions, key=lambda precision: tolerance_of(DType.FLOAT32, precision))
    return coarsest, max(map(steps_allowed, used), default=0)


def _nan_warnings(expected: Mapping[str, Array]) -> Iterator[str]:
    for name, array in expected.items():
        if array.dtype.kind == "f" and (count := np.isnan(array).sum()):
            yield (
                f"on these inputs the reference gives NaN for {count} of the {array.size} elements"
                f" of {name!r}, so those are not checked"
            )


def _coverage_warnings(
    build: Build, partitioned: IRModule, checked: Container[str]
) -> Iterator[str]:
    used = {region.target for region in partitioned.regions}
    for target in build.target_set.targets:
        if target.name not in used:
            yield f"the target {target.name!r} took no node, so nothing is known of it"
    if missed := [r.name for r in partitioned.regions if r.name not in checked]:
        yield f"the region {missed[0]}{and_more(missed)} did not run alone on these inputs"


def _whole_model_finding(
    build: Build,
    work: Workload,
    outputs: Mapping[str, Verdict],
    expected: list[Array],
    precision: str,
) -> Finding:
    """Explain a wrong model whose regions are all right, by what changed its meaning, if any."""
    name, verdict = next(item for item in outputs.items() if not item[1].passes)
    cause = "Each region is right by itself, but the model as a whole fails."
    if verdict.status != "wrong":
        return Finding(verdict.status, None, f"{cause}\n{verdict.details}")
    for blame, module in _after_each_step(build, work.module):
        got, _ = run_reference(module, work.feeds, EVALUATOR)
        verdicts = compare_allowing_rounding(module, work.feeds, got, expected, precision, 0)
        if not worst(verdicts).passes:
            cause = blame
            break
    return Finding("wrong", None, f"{cause}\nThe output {name!r} {verdict.details}")


def _after_each_step(build: Build, module: IRModule) -> Iterator[tuple[str, IRModule]]:
    """Yield a model after each pass, and placed with each rewrite alone, with whom that blames."""
    ours = "No backend is to blame: the model differs from the reference after"
    yield f"{ours} its import.", module
    for simplification in SIMPLIFY:
        module = simplification(module)
        yield f"{ours} the pass {simplification.__name__}.", module
    for candidate in (candidate for tier in build.target_set.tiers for candidate in tier):
        for rewrite in candidate.rewrites:
            targets = (replace(candidate, rewrites=(rewrite,)),)
            alone = replace(build.target_set, targets=targets, pins={})
            with suppress(UnsupportedError):
                blame = f"The rewrite {rewrite.name!r} of {candidate.name!r} changes the results."
                yield blame, map_functions(place(with_origins(module), alone), inline_fused)


class RegionChecker(Reference):
    """Evaluates a partitioned model with the reference, and checks each region on its backend.

    The first fault of each backend is bisected. One that hangs is not tried again.
    """

    def __init__(
        self,
        partitioned: IRModule,
        sizes: Mapping[Symbol, int],
        backends: Mapping[str, BackendUnderTest],
        reference: str,
        folder: Path | None,
    ) -> None:
        super().__init__(partitioned.functions, dict(sizes))
        self.checks: dict[str, RegionCheck] = {}
        self.findings: dict[str, Finding] = {}
        self._backends, self._reference, self._folder = backends, reference, folder
        self._calls: Counter[str] = Counter()
        self._progress = progress.track(partitioned.regions, "Checking regions")

    def node(self, node: Node, arrays: Sequence[Array | None]) -> list[Array]:
        if node.op != CALL:
            return super().node(node, arrays)
        region = self.callees[node.attrs["callee"]]
        call = RegionCall(region, [x for x in arrays if x is not None], self.sizes, self._reference)
        self._calls[region.name] += 1
        if self._calls[region.name] == 1:
            next(self._progress)
        finding = self.findings.get(target := str(region.target))
        # In a loop, it is checked at the trips 1, 2, 4, 8 and so on.
        if self._calls[region.name].bit_count() == 1 and not (finding and finding.status == "hang"):
            self._check(region, RegionBisector(self._backends[target], call))
        return [call.values[value] for value in region.results]

    def _check(self, region: Function, bisector: RegionBisector) -> None:
        if (verdict := bisector.check()) is None:
            return
        target, reference = bisector.backend.name, bisector.call.reference
        if not verdict.passes and target not in self.findings:
            self.findings[target] = self._finding(region, bisector, verdict)
        if earlier := self.checks.get(region.name):
            verdict = worst([earlier.verdict, verdict])
        names = _nodes_and_ops(region.origins)
        self.checks[region.name] = RegionCheck(region.name, target, *names, reference, verdict)

    def _finding(self, region: Function, bisector: RegionBisector, verdict: Verdict) -> Finding:
        """Bisect a region's fault, describe it, and save a reproducer if there is a folder."""
        model, verdict = bisector.bisect(verdict)
        nodes = model.nodes
        claimed, *others = (n for n, parts in bisector.call.parts.items() if {*parts} & {*nodes})
        rule = None if others else claimed.attrs.get("rule")
        details = ("Its result " if verdict.status == "wrong" else "") + verdict.details
        names = *_nodes_and_ops(origins_of(nodes)), [node.op.rpartition("::")[2] for node in nodes]
        finding = Finding(verdict.status, region.target, details, region.name, rule, *names)
        if self._folder is None:
            return finding
        summary = str(finding).partition("\n")[0]
        test, fails = bisector.write_reproducer(model, summary, self._folder)
        return replace(finding, reproducer=test, reproduces=fails)


def _nodes_and_ops(origins: Sequence[Origin]) -> tuple[list[str], list[str]]:
    return [origin.node for origin in origins], [origin.op for origin in origins]


@dataclass(frozen=True)
class RegionCheck:
    """A region that was run by itself, on the reference's inputs."""

    symbol: str
    target: str
    nodes: list[str]
    ops: list[str]
    reference: str
    """What it was compared with: the evaluator stands in where onnxruntime lacks an op."""
    verdict: Verdict


@dataclass(frozen=True)
class Finding:
    """A fault, narrowed down as far as it would go."""

    status: Status
    target: str | None
    """None if no single backend is to blame."""
    details: str
    region: str | None = None
    rule: str | None = None
    """The backend's rule that matched the nodes, if they are a composite."""
    nodes: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    offered_as: list[str] = field(default_factory=list)
    """The ops that the backend was handed: many of the file's nodes may be one Gelu."""
    reproducer: Path | None = None
    """The pytest file, which lies beside its model and inputs."""
    reproduces: bool = False
    """Whether that model, read back and built afresh, was seen to fail."""

    def __str__(self) -> str:
        if self.target is None:
            return self.details
        nodes = described(list(map(Origin, self.nodes, self.ops)), str(self.region))
        rule = f", in its rule {self.rule!r}" if self.rule else ""
        if sorted(self.offered_as) != sorted(self.ops):
            nodes += f" (offered as {tally(self.offered_as)})"
        return f"The backend {self.target!r} {_VERBS[self.status]} {nodes}{rule}.\n{self.details}"


@dataclass(frozen=True)
class Verification:
    reference: str
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, Verdict]
    """Of the whole model, by name."""
    regions: list[RegionCheck]
    findings: list[Finding]
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        """So that `assert byoc.verify(...)` means what it says."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, ready for `json.dumps`."""
        regions = [asdict(region) for region in self.regions]
        return {
            "passed": self.passed,
            "reference": self.reference,
            "inputs": {name: list(type_.shape) for name, type_ in self.inputs.items()},
            "outputs": [{"name": name, **asdict(v)} for name, v in self.outputs.items()],
            "regions": [region | region.pop("verdict") for region in regions],
            "findings": [
                asdict(f) | {"reproducer": f.reproducer and str(f.reproducer)}
                for f in self.findings
            ],
            "warnings": list(self.warnings),
        }
