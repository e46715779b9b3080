"""The process in which trials run, so that a crash or a hang costs one entry and no more."""

from __future__ import annotations

import atexit
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, cast

import cloudpickle

from byoc import registry
from byoc.cache.provenance import stamp_of
from byoc.search.timing import Dropped
from byoc.support.isolation import CrashError, Spawned, Tell
from byoc.support.progress import trying
from core_ir.errors import PluginError
from json_runtime.plugin.discovery import DEVICES, RUNTIMES

Task: TypeAlias = Callable[[Collection[int], Callable[[int], None]], dict[int, Any]]
"""It answers for the entries at some positions, and announces each before it turns to that."""


def run(job: bytes, wanted: Collection[int], timeout: float) -> dict[int, Any]:
    """Run a pickled pair of `LocalPlugins` and a `Task`. The entry that kills the worker is
    `Dropped`, and the rest start again. Jobs take turns, or they would slow each other down."""
    answers: dict[int, Any] = {}
    with _lock:
        while left := [position for position in wanted if position not in answers]:
            answers |= _attempt(job, left, timeout)
    return answers


def stop() -> None:
    """End this process's worker now. Left alone, it ends once it has been idle for a while."""
    with _lock:
        _worker.stop()


def _attempt(job: bytes, wanted: list[int], timeout: float) -> dict[int, Any]:
    """Run a job once in the worker. If that dies, answer for the entry that killed it alone."""
    for _ in range(2):  # one that was idle for too long has gone
        try:
            answers = _worker.call((job, wanted), timeout)
        except CrashError as crash:
            how = f"it crashed ({crash})"
        except TimeoutError:
            how = f"it hung for {timeout:g} s"
        else:
            if isinstance(answers, str):
                _worker.stop()
                raise PluginError(f"a worker of the search cannot start: {answers}")
            return answers
        if isinstance(culprit := _worker.news, int):
            return {culprit: Dropped("failed", how)}
    raise PluginError(f"a worker of the search ended before it measured anything: {how}")


def _in_worker(request: tuple[bytes, list[int]], tell: Tell) -> dict[int, Any] | str:
    """Run a job's task with its plugins, and return the answers or why it cannot begin."""
    job, wanted = request
    try:
        plugins, task = cast(tuple[LocalPlugins, Task], pickle.loads(job))
        registered = plugins.register()
    except Exception as error:
        return repr(error)
    with registered, trying():
        return task(wanted, tell)


def _reset_after_fork() -> None:
    global _lock, _worker
    _lock, _worker = threading.Lock(), Spawned(_in_worker)


_lock, _worker = threading.Lock(), Spawned(_in_worker)
os.register_at_fork(after_in_child=_reset_after_fork)
atexit.register(lambda: _worker.stop())


@dataclass(frozen=True)
class LocalPlugins:
    """The plugins that only this process knows, such as a notebook's, pickled for a worker."""

    data: bytes
    digest: str
    """Of that, and of the files from which the worker will import what it leaves out."""

    @classmethod
    def of(cls, backend_names: Iterable[str]) -> LocalPlugins:
        """Pickle these backends, if they are registered, and every runtime and device that is."""
        found = map(registry.find, backend_names)
        backends = [p.backend for p in found if p.backend and p.package is None]
        runtimes, devices = dict(RUNTIMES.registered), dict(DEVICES.registered)
        classes = [*backends, *runtimes.values(), *devices.values()]
        with ExitStack() as undo:
            for module in filter(_goes_by_value, _modules_of(classes)):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            for kind in classes:
                _require_pickles(kind)
            data = cloudpickle.dumps((backends, runtimes, devices))
        files = (getattr(module, "__file__", None) for module in _modules_of(classes))
        stamps = [stamp_of(file) for file in sorted(filter(None, files)) if Path(file).exists()]
        return cls(data, hashlib.sha256(data + repr(stamps).encode()).hexdigest())

    def register(self) -> ExitStack:
        """Register the plugins in this process, until the result is closed."""
        backends, runtimes, devices = pickle.loads(self.data)
        undo = ExitStack()
        for backend in backends:
            registry.register(backend)
            undo.callback(registry.unregister, backend.name)
        for name, runtime in runtimes.items():
            undo.enter_context(RUNTIMES.replaced(name, runtime))
        for name, device in devices.items():
            undo.enter_context(DEVICES.replaced(name, device))
        return undo


def _modules_of(classes: Iterable[type]) -> set[ModuleType]:
    names = {base.__module__ for kind in classes for base in kind.__mro__}
    return {sys.modules[name] for name in names - sys.stdlib_module_names if name in sys.modules}


def _goes_by_value(module: ModuleType) -> bool:
    """Whether cloudpickle must be told to copy a module, since its file is not on the path."""
    is_told = module.__name__ in ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return not is_told and not _is_importable(module.__name__)


def _is_importable(module: str) -> bool:
    path = None
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        finders = sys.meta_path if path is None else [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


def _require_pickles(kind: type) -> None:
    try:
        cloudpickle.dumps(kind)
    except Exception as error:
        raise PluginError(
            f"the search cannot send the class {kind.__name__} to its worker: {error}."
            " Make that object inside a method, or move the class to a module on the path"
        ) from error
