"""Where a build is: the context of log lines, and the progress of long loops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

Listener = Callable[[str, int, int], None]
"""Called with what is being done, how many steps are finished and how many there are."""

_scopes: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("scopes", default=())
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_is_trial: ContextVar[bool] = ContextVar("is_trial", default=False)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def scope(kind: str, name: str) -> AbstractContextManager[None]:
    """Mark the work inside as that of a pass, a function or a region."""
    return setting(_scopes, (*_scopes.get(), (kind, name)))


def current_scope() -> str:
    """The open scopes, as log lines show them: "pass=codegen region=llvm_3f2a"."""
    return " ".join(f"{kind}={name}" for kind, name in _scopes.get())


def listening(listener: Listener) -> AbstractContextManager[None]:
    """Send the progress of the work inside to `listener`."""
    return setting(_listener, listener)


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Iterate, and tell whoever listens how far the loop has come."""
    listener = _listener.get() or (lambda *_: None)
    for done, item in enumerate(items):
        listener(description, done, len(items))
        yield item
    listener(description, len(items), len(items))


def trying() -> AbstractContextManager[None]:
    """Mark builds of which hundreds may fail, so that a failure leaves no files to look at."""
    return setting(_is_trial, True)


def is_trial() -> bool:
    return _is_trial.get()
