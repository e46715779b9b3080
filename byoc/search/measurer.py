"""Getting the outcomes of trials: from memory, from the cache in SQLite, or from a worker.

Keys leave names and weights out, so repeated layers are measured once.
"""

import hashlib
import logging
import math
import pickle
import sqlite3
import time
import uuid
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

from byoc import registry
from byoc.backend import Backend
from byoc.cache import cache_folder
from byoc.cache.disk import key_of
from byoc.cache.provenance import UnknownProvenanceError, provenance
from byoc.generated import array_digest
from byoc.placement.targets import TargetSet
from byoc.running.local_plugins import LocalPlugins
from byoc.search import timing, worker
from byoc.search.settings import Search
from byoc.search.timing import Cost, Dropped, Entry, Outcome, Setup, Trial
from byoc.support import progress
from byoc.support.isolation import LONGEST_WAIT
from core_ir.errors import ByocError, OptionError, PluginError
from core_ir.graph import Constant, Value
from core_ir.structure import structure_digest
from core_ir.types import HOST
from json_runtime.plugin.errors import blaming

log = logging.getLogger(__name__)

_Answer: TypeAlias = tuple[tuple[str, int], dict[int, Any]]
_IN_FLIGHT = 64
"""The jobs that an executor is given at a time. Each holds a copy of its weights."""
_SCHEMA = "CREATE TABLE IF NOT EXISTS times (key TEXT PRIMARY KEY, seconds REAL, disturbed INTEGER)"
_BUSY_SECONDS = 30
_MOST_SHAPING_ELEMENTS = 64


@dataclass(frozen=True)
class _PendingTrial:
    task: worker.Task
    keys: dict[int, str]
    """Of the entries that are not known yet, by position."""


class Measurer:
    """Gives the outcomes of trials, and runs only those that are not known yet."""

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
        self.machine = _machine_of(search.executor, search.timeout)
        self.measured = self.cached = 0

    def outcomes(
        self, trials: Sequence[Trial], doing: str, deadline: float = math.inf
    ) -> list[list[Outcome | None]]:
        """Give the outcome of each entry of each trial, or None if the deadline came first."""
        keys = [_entry_keys(each, self._setup, self.machine, self._backend_keys) for each in trials]
        jobs: list[_PendingTrial] = []
        asked: set[str] = set()
        for trial, own in zip(trials, keys, strict=True):
            if new := {i: k for i, k in enumerate(own) if k not in asked and not self._is_known(k)}:
                jobs.append(_PendingTrial(partial(timing.run_trial, self._setup, trial), new))
                asked.update(new.values())
        with closing(self._run_jobs(jobs, deadline)) as answers:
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
            worker.stop()

    @cached_property
    def _backend_keys(self) -> dict[str, object]:
        """Map each backend to a key for its code, its options and its device's hardware."""
        backends = self._target_set.backends
        devices = sorted({backend.device for backend in backends.values()} - {HOST})
        task = partial(timing.identify_devices, devices, self._setup.load_options.devices)
        jobs = [_PendingTrial(task, dict(enumerate(devices)))] if devices else []
        answers = (answer for _, answer in self._run_jobs(jobs, math.inf))
        hardware = {devices[at]: found for answer in answers for at, found in answer.items()}
        return {
            name: (_backend_key(backend, self._plugins.digest), hardware.get(backend.device))
            for name, backend in backends.items()
        }

    def _record(self, key: str, outcome: Outcome) -> None:
        if self._strict and isinstance(outcome, Dropped) and outcome.kind == "uncompiled":
            raise PluginError(outcome.reason)
        self._known[key] = outcome
        self.store.put(key, outcome)

    def _is_known(self, key: str) -> bool:
        if key not in self._known and (outcome := self.store.get(key)):
            self._known[key] = outcome
            self.cached += 1
        return key in self._known

    def _run_jobs(self, jobs: list[_PendingTrial], deadline: float) -> Generator[_Answer]:
        """Run jobs, here or on the executor, and yield their answers in order."""
        if (executor := self._search.executor) is None:
            for job in jobs:
                if time.monotonic() >= deadline:
                    return
                yield _answer(*self._packed(job))
            return
        for start in range(0, len(jobs), _IN_FLIGHT):
            if time.monotonic() >= deadline:
                return
            yield from self._run_jobs_on(executor, jobs[start : start + _IN_FLIGHT], deadline)

    def _run_jobs_on(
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
        """Pickle a job, so that no plugin's code runs before it is in a process that may die."""
        data = pickle.dumps((self._plugins, job.task), pickle.HIGHEST_PROTOCOL)
        return data, list(job.keys), self._search.timeout


def _answer(job: bytes, wanted: list[int], timeout: float) -> _Answer:
    return timing.machine(), worker.run(job, wanted, timeout)


def _machine_of(executor: Executor | None, timeout: float) -> tuple[str, int]:
    if executor is None:
        return timing.machine()
    try:
        return executor.submit(timing.machine).result(min(timeout, LONGEST_WAIT))
    except TimeoutError:
        raise OptionError(f"the search's executor ran nothing in {timeout:g} s") from None
    except Exception as error:
        raise OptionError(f"the search's executor failed: {error!r}") from error


class MeasurementStore:
    """An SQLite file of times, and of the targets that took nothing.

    Neither a failure nor the absence of hardware need last, so it keeps no failure and no estimate.
    Several builds may use one file at once. One that cannot be used only costs time.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.problem: str | None = None

    def get(self, key: str) -> Outcome | None:
        match self._execute("SELECT * FROM times WHERE key = ?", key):
            case [(_, float(seconds), disturbed)]:
                return Cost(seconds, is_disturbed=bool(disturbed))
            case [(_, None, _)]:
                return Dropped("declined")
        return None

    def put(self, key: str, outcome: Outcome) -> None:
        statement = "INSERT OR REPLACE INTO times VALUES (?, ?, ?)"
        match outcome:
            case Cost(seconds, is_estimate=False):
                self._execute(statement, key, seconds, outcome.is_disturbed)
            case Dropped("declined"):
                self._execute(statement, key, None, False)

    def _execute(self, statement: str, *values: object) -> list[tuple[object, ...]]:
        if (path := self._path) is None:
            return []
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(_SCHEMA)
                return database.execute(statement, values).fetchall()
        except (OSError, sqlite3.OperationalError) as error:
            self._path, self.problem = None, f"cannot keep measurements in {path}: {error}"
        except sqlite3.DatabaseError:  # it is damaged
            with suppress(OSError):
                path.unlink()
        return []


def _backend_key(backend: Backend, local_plugins: str) -> str:
    """Make a key for a backend's code and options. `local_plugins` is for unpackaged code."""
    code: list[object]
    try:
        if (package := registry.find(backend.name).package) is None:
            code = [local_plugins, provenance(Backend, [registry.DISTRIBUTION])]
        else:
            code = provenance(type(backend), [registry.DISTRIBUTION, package])
    except (UnknownProvenanceError, OSError):
        return uuid.uuid4().hex  # so that no other search takes these times for its own
    with blaming(backend.name, "making its cache key"):
        return key_of([backend.name, repr(backend.options), backend.cache_key(), code])


def _entry_keys(trial: Trial, setup: Setup, where: object, code: Mapping[str, object]) -> list[str]:
    """Make a cache key for each entry of a trial. `code` has the backends' keys.

    Whole models are compared by small margins, so their times hold only beside the same rivals.
    """
    main = trial.module.main
    origins = (origin.node for function in main.with_bodies() for origin in function.origins)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(origins))}
    excluded = [
        (t, numbers[o.node]) for t, some in setup.exclusions for o in some if o.node in numbers
    ]
    always = {target.name for target in (setup.host, setup.fallback) if target}

    def placement(entry: Entry) -> list[object]:
        used = always.union(entry.targets.values())
        roles = [(t.name, t.ops) for t in (*setup.targets, setup.host) if t.name in used]
        nodes = [(entry.targets.get(name), setup.pins.get(name)) for name in numbers]
        return [entry.needs, nodes, roles, [code[name] for name in sorted(used)]]

    shared = [
        structure_digest(main, _describe, lambda origin: (numbers[origin.node], origin.op)),
        [(size.name, setup.sizes.get(size)) for size in main.sizes],
        sorted(excluded),
        trial.feeds and [array_digest(array) for array in trial.feeds.values()],
        trial.is_whole and list(map(placement, trial.entries)),
        (trial.cold_bytes, setup.executor, setup.load_options, where),
    ]
    digest = _digest(shared)
    return [_digest([digest, placement(entry)]) for entry in trial.entries]


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _describe(value: Value) -> tuple[str, bytes | None]:
    """Give a value's type, and its contents if it is small enough to shape the code."""
    limit = 1 if value.dtype.is_float else _MOST_SHAPING_ELEMENTS
    if isinstance(value, Constant) and value.data.size <= limit:
        return str(value.type), value.data.tobytes()
    return str(value.type), None
