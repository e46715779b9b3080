"""The process in which trials run, so that a crash or a hang costs one entry and no more."""

from __future__ import annotations

import atexit
import os
import pickle
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, cast

from byoc.running.local_plugins import LocalPlugins
from byoc.search.timing import Dropped
from byoc.support.isolation import CrashError, Spawned, Tell
from byoc.support.progress import trying
from core_ir.errors import PluginError

Task: TypeAlias = Callable[[Collection[int], Callable[[int], None]], dict[int, Any]]
"""It answers for the entries at some positions, and announces each before it turns to that."""

_IDLE_SECONDS = 20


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
    _lock, _worker = threading.Lock(), Spawned(_in_worker, _IDLE_SECONDS)


_lock, _worker = threading.Lock(), Spawned(_in_worker, _IDLE_SECONDS)
os.register_at_fork(after_in_child=_reset_after_fork)
atexit.register(lambda: _worker.stop())
