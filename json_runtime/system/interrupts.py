"""Holding Ctrl-C back while devices are switched on.

Python may raise `KeyboardInterrupt` between any two steps, such as a hook and the note that it has
to be undone. So a run that has devices takes it at points where their state is known.
"""

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 15 µs of enum lookups
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

_held: list[Callable[[], object]] = []


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """A second Ctrl-C is not held, so that a driver that hangs can still be left."""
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
    """Raise the one that is held back, if any."""
    if _held and _is_main_thread():
        _held.pop()()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
