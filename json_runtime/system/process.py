"""This process: repairs after a `fork`, its usable cores, when it began, and deferring Ctrl-C."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 15 µs of enum lookups
import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_repairs: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_held: list[Callable[[], object]] = []
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def after_fork(owner: T, repair: Callable[[T], None]) -> None:
    """Call `repair(owner)` in each child, for as long as `owner` lives."""
    _repairs[owner] = repair


def new_lock() -> threading.Lock:
    """Make a lock that is free in a forked child, which lacks the thread that held it."""
    lock = threading.Lock()
    after_fork(lock, _free)
    return lock


def _free(lock: Any) -> None:
    # As `logging` does. `release` would miss a lock that a waiter had won but not yet marked.
    lock._at_fork_reinit()


def _libc_function(name: str) -> int:
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


class Mutex:
    """A lock for native code, which passes its address to the functions at `LOCK` and `UNLOCK`.

    Like one of `new_lock`, it is free in a forked child.
    """

    LOCK, UNLOCK = _libc_function("pthread_mutex_lock"), _libc_function("pthread_mutex_unlock")

    def __init__(self) -> None:
        self._state = (ctypes.c_int64 * 8)()  # all zeros is PTHREAD_MUTEX_INITIALIZER
        self.address = ctypes.addressof(self._state)
        after_fork(self, Mutex._clear)

    def _clear(self) -> None:
        ctypes.memset(self._state, 0, ctypes.sizeof(self._state))


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


os.register_at_fork(after_in_child=_repair_all)


def usable_cores() -> int:
    """The cores in this process's affinity mask, or its tightest CPU quota if that is less."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """The CPU quota, in cores, of this process's cgroup and of each above it that has one.

    A container may see its own cgroup at the root, and none of the folders that its path names.
    """
    try:
        memberships = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers:  # cgroup v2
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                text = " ".join((root / group / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _process_start_ns() -> int:
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return 0
    since_boot = (ticks + 1) * 10**9 // os.sysconf("SC_CLK_TCK")
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + since_boot


STARTED_NS = _process_start_ns()
"""Taken at import, so that a forked process has that of the one which imported its code."""


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """Defer Ctrl-C to `take_interrupt` or the end of the block. A second one is not deferred.

    Python may raise it between a device's hook and the note that it has to be undone. The second
    lets a driver that hangs still be left.
    """
    if not _is_main_thread() or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return

    def hold(number: int, frame: FrameType | None) -> None:
        if _held:
            take_interrupt()
        else:
            _held.append(partial(handler, number, frame))

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        take_interrupt()


def take_interrupt() -> None:
    """Raise the Ctrl-C that is being deferred, if any."""
    if _held and _is_main_thread():
        _held.pop()()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
