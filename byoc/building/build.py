"""The stages of a build, for `partition_and_build` and for the tools that go their own way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from byoc.backend import Backend
from byoc.building.generation import CodegenError, by_target, compile_on_host, generate
from byoc.building.recovery import Culprit, exclusions_of, failures_of, find_culprits
from byoc.building.strategy import Strategy, require_everything
from byoc.building.warnings import floats_between_integers, warnings_of
from byoc.cache.disk import enabled_if
from byoc.frontend.source import Shapes, Source
from byoc.generated import Generated
from byoc.passes import SIMPLIFY
from byoc.passes.decoders import recognise_decoders
from byoc.passes.manager import PassManager
from byoc.passes.quantised import group_quantised, set_rounding
from byoc.passes.state import check_state, mark_state, successors
from byoc.placement.partition import Partitioned, with_origins
from byoc.placement.reading import read_for_targets, wanted_apart, wanted_long_hand
from byoc.placement.replay import PartitionInput
from byoc.placement.targets import TargetSet
from byoc.program import choose_executor, link
from byoc.report import Report, report_of
from byoc.support import progress
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.graph import IRModule
from core_ir.ops.quantisation import ONNX
from json_runtime import Artifact
from json_runtime.execute.model import DYNAMIC_EXECUTORS
from json_runtime.plugin.errors import blaming


@dataclass(frozen=True, eq=False)
class BuiltArtifact(Artifact):
    """An artifact, with what only the build that made it knows."""

    lowered: Mapping[str, IRModule] = field(repr=False)
    """What each target's codegen received."""
    generated: Mapping[str, Generated] = field(repr=False)
    """What it returned."""
    report: Report = field(repr=False)


@dataclass(frozen=True)
class Build:
    """The options and stages of one build: `read`, `partition` and `finish`.

    `compile` is the last two. No stage raises a warning: they are in the report.
    """

    target_set: TargetSet
    executor: str = "auto"
    shapes: Shapes = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    strategy: Strategy = field(default_factory=Strategy)
    freeze: bool = False
    rounding: str = ONNX
    strict: bool = False
    require: str | None = None
    cache: bool = True
    pass_manager: PassManager = field(default_factory=PassManager)

    def fitted_to(self, inputs: Shapes) -> Build:
        """Copy the build, with these shapes for the inputs that were given none.
        What a plan leaves open stays so, since fixing a size folds away nodes that it places.
        So does a state, whose next value may have another shape."""
        plan = self.strategy.plan
        fixed = {name: shape for name, shape in inputs.items() if not plan or name in plan.shapes}
        fixed = {name: x for name, x in fixed.items() if not any(successors(name, self.state))}
        return replace(self, shapes={**fixed, **self.shapes})

    def greedy_with(self, target_set: TargetSet) -> Build:
        """Make a greedy build on other targets, for a tool's comparisons. It writes no file."""
        return Build(target_set, self.executor, cache=self.cache)

    def read(self, model: Source) -> IRModule:
        return self.simplified(self.pass_manager.step("import", partial(self.imported, model)))

    def imported(self, model: Source) -> IRModule:
        read = partial(self.strategy.read, model, self.shapes, self.freeze)
        needs_fixed_sizes = self.executor not in ("auto", *DYNAMIC_EXECUTORS)
        return mark_state(read_for_targets(read, self.target_set, needs_fixed_sizes), self.state)

    def simplified(self, module: IRModule) -> IRModule:
        """Simplify. The passes that join nodes are told which the targets want left apart."""
        planned = self.strategy.plan.nodes if self.strategy.plan else {}
        sparing: dict[object, list[object]] = {
            recognise_decoders: [partial(wanted_long_hand, self.target_set, planned)],
        }
        if self.rounding == ONNX:
            sparing[group_quantised] = [partial(wanted_apart, self.target_set)]
        for simplification in progress.track(SIMPLIFY, "Simplifying"):
            module = self.pass_manager.run(simplification, module, *sparing.get(simplification, ()))
        if self.rounding != ONNX:
            module = self.pass_manager.run(set_rounding, module, self.rounding)
        check_state(module)
        return module

    def partition(self, module: IRModule) -> Partitioned:
        named, executor = with_origins(module), choose_executor(module, self.executor)
        partition_input = PartitionInput(
            named, self.target_set, executor, self.shapes, self.strict, self.pass_manager
        )
        with enabled_if(self.cache):
            partitioned = self.strategy.partition(partition_input)
        warnings = (*partitioned.warnings, *floats_between_integers(named))
        return replace(partitioned, warnings=warnings)

    def compile(self, module: IRModule) -> BuiltArtifact:
        return self.compile_with_fallback(module)[1]

    def compile_with_fallback(self, module: IRModule) -> tuple[Partitioned, BuiltArtifact]:
        """Partition and finish a module, moving nodes that fail to compile to the next target.
        A strict build fails instead."""
        build = replace(self, executor=choose_executor(module, self.executor))
        failed: CodegenError | None = None
        culprits: list[Culprit] = []
        while True:
            try:
                partitioned = build._partition_after(failed, module)
                require_everything(partitioned, self.require)
                return partitioned, build.finish(partitioned, culprits)
            except CodegenError as error:
                if self.strict:
                    raise
                failed = error
            with enabled_if(self.cache):
                culprits += find_culprits(failed, build.target_set)
            exclusions = {**self.target_set.exclusions, **exclusions_of(culprits)}
            build = replace(build, target_set=replace(self.target_set, exclusions=exclusions))

    def finish(self, partitioned: Partitioned, culprits: Sequence[Culprit] = ()) -> BuiltArtifact:
        """Generate and link exactly this placement. A backend that fails is an error."""
        with enabled_if(self.cache):
            lowered = by_target(partitioned.module, self.target_set)
            generated = {
                name: generate(name, self.target_set.backends[name], regions, self.pass_manager)
                for name, regions in lowered.items()
            }
            artifact = self._link(partitioned.module, generated)
        failures = failures_of(culprits)
        warnings = [*(f.warning for f in failures), *warnings_of(partitioned, self.target_set)]
        report = report_of(artifact, partitioned, failures, warnings)
        return BuiltArtifact(**vars(artifact), lowered=lowered, generated=generated, report=report)

    def _partition_after(self, failed: CodegenError | None, module: IRModule) -> Partitioned:
        """Partition. If that fails only because of a backend's failure, blame the backend."""
        try:
            return self.partition(module)
        except (OptionError, UnsupportedError) as error:
            if failed is None:
                raise
            raise PluginError(f"{failed}\nWithout it, {error}") from failed.__cause__

    def _link(self, partitioned: IRModule, generated: Mapping[str, Generated]) -> Artifact:
        host = self.target_set.host
        with blaming(host.name, "preparing its runtime"):
            modules = list(host.backend.host_modules())
        runtime = self.target_set.host_runtime
        # Only aot insists on it. Under the other executors, such a host's Program is interpreted.
        cannot = type(host.backend).compile_program is Backend.compile_program
        if cannot and self.executor != "aot":
            return link(partitioned, generated, runtime, self.executor, modules)
        compile_ = partial(compile_on_host, host.backend, self.pass_manager)
        launchers = {
            name: compile_(f"{name}_launcher", kernel)
            for name in generated
            if (kernel := self.target_set.backends[name].native_launcher())
        }
        machine = partial(compile_, "program")
        return link(partitioned, generated, runtime, self.executor, modules, machine, launchers)
