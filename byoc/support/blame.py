"""What becomes of an exception in a backend's code."""

import importlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from core_ir.errors import ByocError, OptionError, PluginError

_MACHINERY = ("<", __file__, str(Path(__file__).with_name("registry.py")), *importlib.__path__)
"""The files through which a plugin is loaded and called."""

_is_trial: ContextVar[bool] = ContextVar("is_trial", default=False)


@contextmanager
def blaming(backend: str, doing: str) -> Iterator[None]:
    """Turn what a backend's code raises into a `PluginError` that names it."""
    try:
        yield
    except OptionError:
        raise
    except Exception as error:
        raise PluginError(
            f"the backend {backend!r} failed while {doing}: {summary(error)}"
        ) from error


def summary(error: BaseException) -> str:
    """Our own errors speak for themselves. Any other needs its type, and where it was raised."""
    if isinstance(error, ByocError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    where = [f" ({f.filename}:{f.lineno})" for f in frames if not f.filename.startswith(_MACHINERY)]
    return f"{type(error).__name__}: {error}{''.join(where[-1:])}"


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
