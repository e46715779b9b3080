"""Generating code and running it, in a process that a backend is free to crash."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from byoc.building.build import Build, BuiltArtifact
from byoc.placement.partition import Partitioned
from byoc.running.loading import LoadOptions
from byoc.support.isolation import CrashError, Forked, Tell
from byoc.support.progress import trying
from byoc.tools.verify.result import Verdict
from core_ir.errors import ByocError, OptionError
from core_ir.types import Array
from json_runtime.plugin.devices import start_devices

Outcome: TypeAlias = list[Array] | Verdict
"""The outputs, or why there are none."""

_MOST_BYTES_SENT = 32 << 20
"""A new child inherits a larger job, which is quicker than a copy and needs no memory."""


class _Job(NamedTuple):
    partitioned: Partitioned
    feeds: Mapping[str, Array]
    is_whole: bool


class Runner:
    def __init__(self, build: Build, loading: LoadOptions, timeout: float) -> None:
        self._build, self.loading, self.timeout = build, loading, timeout
        self._child = Forked(self._in_child)

    def run(
        self, partitioned: Partitioned, feeds: Mapping[str, Array], is_whole: bool = False
    ) -> Outcome:
        job = _Job(replace(partitioned, remarks=[]), feeds, is_whole)
        arrays = [*feeds.values(), *(c.data for c in partitioned.module.constants.values())]
        if sum(array.nbytes for array in arrays) > _MOST_BYTES_SENT:
            self.start_afresh()
        try:
            answer = self._child.call(job, self.timeout)
        except CrashError as crash:
            return Verdict("crash", details=f"It ended with: {crash}.")
        except TimeoutError:
            return Verdict("hang", details=f"It was stopped after {self.timeout:g} s.")
        if isinstance(answer, ByocError):
            raise answer
        if isinstance(answer, Verdict):
            self.start_afresh()
        return answer

    def start_afresh(self) -> None:
        """A backend that went wrong may have damaged its process."""
        self._child.stop()

    def _in_child(self, job: _Job, _: Tell) -> Outcome | ByocError:
        """An error is returned as it is if it is the user's, and as a verdict if a backend's."""
        build = self._build if job.is_whole else self._build.greedy_with(self._build.target_set)
        artifact = None
        try:
            with trying():
                artifact = build.finish(job.partitioned)
            loading = self.loading if job.is_whole else self.loading.narrowed_to(artifact)
            with loading.load(artifact) as model:
                return model.run(job.feeds)
        except OptionError as error:
            return error
        except ByocError as error:
            missing = artifact and self._why_no_device(artifact)
            return missing or Verdict("error", details=f"{type(error).__name__}: {error}")

    def _why_no_device(self, artifact: BuiltArtifact) -> ByocError | None:
        """That a machine has no GPU is not the fault of any node."""
        options = self.loading.narrowed_to(artifact).options_for(artifact)
        try:
            with ExitStack() as cleanup:
                start_devices(artifact, options, artifact.constants.bind({}), cleanup)
        except ByocError as error:
            return error
        return None
