"""Getting the outcomes of trials: from memory, from the store, or else from a worker."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

from byoc.cache import cache_folder
from byoc.placement.targets import TargetSet
from byoc.search import worker
from byoc.search.settings import Search
from byoc.search.store import MeasurementStore, code_of, keys_of
from byoc.search.timing import machine, run_trial, survey
from byoc.search.trial import Dropped, Outcome, Setup, Trial
from byoc.search.worker import LocalPlugins
from byoc.support import progress
from byoc.support.isolation import LONGEST_WAIT
from core_ir.errors import ByocError, OptionError, PluginError
from core_ir.types import HOST

log = logging.getLogger(__name__)

_Answer: TypeAlias = tuple[tuple[str, int], dict[int, Any]]
_IN_FLIGHT = 64
"""The jobs that an executor is given at a time. Each holds a copy of its weights."""


@dataclass(frozen=True)
class _PendingTrial:
    task: worker.Task
    keys: dict[int, str]
    """Of the entries that are not known yet, by position."""


class Measurer:
    def __init__(self, setup: Setup, target_set: TargetSet, search: Search, strict: bool) -> None:
        self._setup, self._target_set, self._search, self._strict = (
            setup,
            target_set,
            search,
            strict,
        )
        self._plugins = LocalPlugins.of(target_set.backends)
        self._known: dict[str, Outcome] = {}
        self.store = MeasurementStore(
            cache_folder() / "measurements.sqlite" if setup.cache else None
        )
        self.machine = (
            machine() if search.executor is None else _machine_of(search.executor, search.timeout)
        )
        self.measured = self.cached = 0

    def outcomes(
        self, trials: Sequence[Trial], doing: str, deadline: float = math.inf
    ) -> list[list[Outcome | None]]:
        """For each entry of each trial. Nothing is begun after the deadline: that gives None."""
        keys = [keys_of(trial, self._setup, self.machine, self._code) for trial in trials]
        jobs: list[_PendingTrial] = []
        asked: set[str] = set()
        for trial, own in zip(trials, keys, strict=True):
            if new := {i: k for i, k in enumerate(own) if k not in asked and not self._recall(k)}:
                jobs.append(_PendingTrial(partial(run_trial, self._setup, trial), new))
                asked.update(new.values())
        with closing(self._answers(jobs, deadline)) as answers:
            for job, (where, outcomes) in zip(progress.track(jobs, doing), answers, strict=False):
                if where != self.machine:
                    raise OptionError(
                        f"the executor's workers are not alike, so their times do not compare:"
                        f" {self.machine} and {where}"
                    )
                for position, outcome in outcomes.items():
                    self._record(job.keys[position], outcome)
                self.measured += len(outcomes)
                log.debug("%s", outcomes)
        log.info("%s: %d trials, %d of them new", doing, len(trials), len(jobs))
        return [[self._known.get(key) for key in own] for own in keys]

    def close(self) -> None:
        if self._search.executor is None:
            worker.dismiss()

    @cached_property
    def _code(self) -> dict[str, object]:
        """For each backend, what stands for its code, its options and its device's hardware."""
        backends = self._target_set.backends
        devices = sorted({backend.device for backend in backends.values()} - {HOST})
        task = partial(survey, devices, self._setup.loading.devices)
        jobs = [_PendingTrial(task, dict(enumerate(devices)))] if devices else []
        answers = (answer for _, answer in self._answers(jobs, math.inf))
        hardware = {devices[at]: found for answer in answers for at, found in answer.items()}
        return {
            name: (code_of(backend, self._plugins.digest), hardware.get(backend.device))
            for name, backend in backends.items()
        }

    def _record(self, key: str, outcome: Outcome) -> None:
        if self._strict and isinstance(outcome, Dropped) and outcome.kind == "uncompiled":
            raise PluginError(outcome.reason)
        self._known[key] = outcome
        self.store.put(key, outcome)

    def _recall(self, key: str) -> bool:
        if key not in self._known and (outcome := self.store.get(key)):
            self._known[key] = outcome
            self.cached += 1
        return key in self._known

    def _answers(self, jobs: list[_PendingTrial], deadline: float) -> Generator[_Answer]:
        """In the order of the jobs."""
        if (executor := self._search.executor) is None:
            for job in jobs:
                if time.monotonic() >= deadline:
                    return
                yield _answer(*self._packed(job))
            return
        for start in range(0, len(jobs), _IN_FLIGHT):
            if time.monotonic() >= deadline:
                return
            yield from self._answers_from(executor, jobs[start : start + _IN_FLIGHT], deadline)

    def _answers_from(
        self, executor: Executor, jobs: list[_PendingTrial], deadline: float
    ) -> Iterator[_Answer]:
        futures = []
        try:
            for job in jobs:
                futures.append(executor.submit(_answer, *self._packed(job)))
            for future in futures:
                if time.monotonic() >= deadline and not future.done():
                    return
                yield future.result()
        except ByocError:
            raise
        except Exception as error:
            raise OptionError(f"the search's executor failed: {error!r}") from error
        finally:
            for future in futures:
                future.cancel()

    def _packed(self, job: _PendingTrial) -> tuple[bytes, list[int], float]:
        """As bytes, so that no plugin's code runs before it is in a process that may die."""
        data = pickle.dumps((self._plugins, job.task), pickle.HIGHEST_PROTOCOL)
        return data, list(job.keys), self._search.timeout


def _answer(job: bytes, wanted: list[int], timeout: float) -> _Answer:
    return machine(), worker.run(job, wanted, timeout)


def _machine_of(executor: Executor, timeout: float) -> tuple[str, int]:
    try:
        return executor.submit(machine).result(min(timeout, LONGEST_WAIT))
    except TimeoutError:
        raise OptionError(f"the search's executor ran nothing in {timeout:g} s") from None
    except Exception as error:
        raise OptionError(f"the search's executor failed: {error!r}") from error
