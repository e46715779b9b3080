"""Running a partitioned model on the reference, and checking each region on the way."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from byoc.building.build import Build
from byoc.running.workload import sizes_of
from byoc.support import progress
from byoc.tools.verify.narrowing import BackendUnderTest, RegionBisector
from byoc.tools.verify.pieces import Cutter
from byoc.tools.verify.reference import Reference, expected_of
from byoc.tools.verify.reproducer import write_reproducer
from byoc.tools.verify.result import Finding, RegionCheck, Verdict, worst
from byoc.tools.verify.runner import Runner
from core_ir.graph import CALL, Function, IRModule, Node, Origin
from core_ir.rewrite import origins_of
from core_ir.types import Array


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
