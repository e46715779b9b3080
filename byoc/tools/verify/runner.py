"""Generating code and running it, in a process that a backend is free to crash."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from byoc.backend import steps_allowed
from byoc.building.build import Build, BuiltArtifact
from byoc.placement.partition import Partitioned
from byoc.placement.targets import TargetSet
from byoc.running.comparison import Verdict
from byoc.running.inputs import LoadOptions
from byoc.running.local_plugins import LocalPlugins
from byoc.running.state import run_graph
from byoc.support.isolation import Child, CrashError, Forked, Spawned, Tell
from byoc.support.progress import trying
from byoc.target import Target
from byoc.tools.reproducer import Options
from core_ir.errors import ByocError, OptionError, UnsupportedError
from core_ir.graph import IRModule
from core_ir.types import HOST, Array
from json_runtime.plugin.devices import start_devices

Outcome: TypeAlias = list[Array] | Verdict
"""The outputs, or why there are none."""

_MOST_BYTES_SENT = 32 << 20
"""A newly forked child inherits a larger job, which is quicker than a copy and needs no memory."""


class _Job(NamedTuple):
    partitioned: Partitioned
    feeds: Mapping[str, Array]
    is_whole: bool


class Runner:
    """Generates code and runs it in a child, which a backend is free to crash."""

    def __init__(self, build: Build, load_options: LoadOptions, timeout: float) -> None:
        self.load_options, self.timeout = load_options, timeout
        self._child: Child[_Job, Outcome | ByocError] = Forked(_Worker(build, load_options))
        if plugins := LocalPlugins.for_devices(build.target_set.backends):
            self._child = Spawned(_FreshWorker(build, load_options, plugins))

    def run(
        self, partitioned: Partitioned, feeds: Mapping[str, Array], is_whole: bool = False
    ) -> Outcome:
        job = _Job(replace(partitioned, remarks=[]), feeds, is_whole)
        arrays = [*feeds.values(), *(c.data for c in partitioned.module.constants.values())]
        if isinstance(self._child, Forked) and sum(x.nbytes for x in arrays) > _MOST_BYTES_SENT:
            self.stop()
        try:
            answer = self._child.call(job, self.timeout)
        except CrashError as crash:
            return Verdict("crash", details=f"It ended with: {crash}.")
        except TimeoutError:
            return Verdict("hang", details=f"It was stopped after {self.timeout:g} s.")
        if isinstance(answer, ByocError):
            raise answer
        if isinstance(answer, Verdict):
            self.stop()
        return answer

    def stop(self) -> None:
        """End the child, which a faulty backend may have damaged. The next run starts one."""
        self._child.stop()


class _Worker:
    """The child's half of a `Runner`."""

    def __init__(self, build: Build, load_options: LoadOptions) -> None:
        self._build, self.load_options = build, load_options

    def __call__(self, job: _Job, _: Tell) -> Outcome | ByocError:
        """Build and run a job. A user's error is returned as it is, a backend's as a verdict."""
        build = self._build if job.is_whole else self._build.greedy_with(self._build.target_set)
        artifact = None
        try:
            with trying():
                artifact = build.finish(job.partitioned)
            options = self.load_options if job.is_whole else self.load_options.narrowed_to(artifact)
            with options.load(artifact) as model:
                return run_graph(model, artifact.program, job.feeds)
        except OptionError as error:
            return error
        except ByocError as error:
            missing = artifact and self._why_no_device(artifact)
            return missing or Verdict("error", details=f"{type(error).__name__}: {error}")

    def _why_no_device(self, artifact: BuiltArtifact) -> ByocError | None:
        """Return the error of a device that does not start, which is no fault of any node."""
        options = self.load_options.narrowed_to(artifact).device_options(artifact)
        try:
            with ExitStack() as cleanup:
                start_devices(artifact, options, artifact.constants.bind({}), cleanup)
        except ByocError as error:
            return error
        return None


class _FreshWorker:
    """A `_Worker` that pickles. Backends need not, so it makes them anew from their targets."""

    def __init__(self, build: Build, load_options: LoadOptions, plugins: LocalPlugins) -> None:
        target_set, self._plugins = build.target_set, plugins
        targets = [candidate.target for candidate in target_set.targets]
        fallback = target_set.fallback.target if target_set.fallback else None
        self._target_set = partial(TargetSet.of, targets, target_set.host.target, fallback)
        self._build = partial(
            Build, executor=build.executor, cache=build.cache, pass_manager=build.pass_manager
        )
        self._load_options = load_options
        self._worker: _Worker | None = None

    def __call__(self, job: _Job, tell: Tell) -> Outcome | ByocError:
        if self._worker is None:
            try:
                self._registration = self._plugins.register()  # kept until the process ends
                self._worker = _Worker(self._build(self._target_set()), self._load_options)
            except ByocError as error:
                return error
        return self._worker(job, tell)


class BackendUnderTest:
    """One backend of a build, as the only target, with a runner to try models on it."""

    def __init__(self, name: str, build: Build, runner: Runner) -> None:
        target_set = build.target_set
        first = next(c for tier in target_set.tiers for c in tier if c.name == name)
        targets = () if name == target_set.host.name else (first,)
        self.build = build.greedy_with(replace(target_set, targets=targets, pins={}))
        self.name, self.runner = name, runner
        self.precision = self.build.target_set.backends[name].precision
        self.steps = steps_allowed(self.build.target_set.backends[name])

    def run(self, module: IRModule, feeds: dict[str, Array]) -> Outcome | None:
        """Build and run a model, or return None if the backend takes none of it."""
        try:
            partitioned = self.build.partition(module)
        except UnsupportedError:
            return None
        is_taken = any(region.target == self.name for region in partitioned.module.regions)
        return self.runner.run(partitioned, feeds) if is_taken else None

    def verify_arguments(self, keep_open: bool) -> tuple[list[str], Options, Options]:
        """Spell this setup for `byoc.verify`: its targets, the host's options and its device's."""
        target_set, options = self.build.target_set, self.runner.load_options
        common = {
            "host": self._target_text(target_set.host.name),
            "executor": self.build.executor,
            "threads": options.threads,
            "timeout": self.runner.timeout,
            "keep_open": keep_open,
        }
        device = target_set.backends[self.name].device
        own = {
            "devices": {k: v for k, v in options.devices.items() if k == device},
            "simulate": options.simulate and device != HOST,
        }
        return [self._target_text(target.name) for target in target_set.targets], common, own

    def _target_text(self, name: str) -> str:
        """Spell a target with all its options, in whichever role they were given."""
        roles = [c.target for tier in self.build.target_set.tiers for c in tier if c.name == name]
        options = {key: value for role in roles for key, value in role.options.items()}
        return str(Target(name, roles[0].ops, **options))
