"""Where a build is: the context of log lines, and the progress of long loops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

Listener = Callable[[str, int, int], None]
"""Called with what is being done, how many steps are finished and how many there are."""

_scopes: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("scopes", default=())
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def scope(kind: str, name: str) -> Iterator[None]:
    """Mark the work inside as that of a pass, a function or a region."""
    token = _scopes.set((*_scopes.get(), (kind, name)))
    try:
        yield
    finally:
        _scopes.reset(token)


def current_scope() -> str:
    """The open scopes, as log lines show them: "pass=codegen region=llvm_3f2a"."""
    return " ".join(f"{kind}={name}" for kind, name in _scopes.get())


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Iterate, and tell whoever listens how far the loop has come."""
    listener = _listener.get() or (lambda *_: None)
    for done, item in enumerate(items):
        listener(description, done, len(items))
        yield item
    listener(description, len(items), len(items))


_is_trial: ContextVar[bool] = ContextVar("is_trial", default=False)


@contextmanager
def trying() -> Iterator[None]:
    """Mark builds of which hundreds may fail, so that a failure leaves no files to look at."""
    token = _is_trial.set(True)
    try:
        yield
    finally:
        _is_trial.reset(token)


def is_trial() -> bool:
    return _is_trial.get()
