"""Wording errors: naming the plugin that raised one, and the name that a user may have meant."""

import importlib
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from core_ir.errors import ByocError, OptionError, PluginError

_IMPORT_MACHINERY = ("<", *importlib.__path__)


@contextmanager
def blaming(name: str, doing: str, kind: str = "backend") -> Iterator[None]:
    """Turn what a backend, a runtime or a device raises into a `PluginError` that names it.

    A backend may refuse its options. The others may raise any error of ours.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, OptionError if kind == "backend" else ByocError):
            raise
        raise PluginError(f"the {kind} {name!r} failed while {doing}: {summary(error)}") from error


def summary(error: BaseException) -> str:
    """Describe an error in one line: ours by its message, any other with its type and place too."""
    if isinstance(error, ByocError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the one that caught it
    own = [frame for frame in frames if not frame.filename.startswith(_IMPORT_MACHINERY)]
    where = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{where}"


def nearest(
    wrong: object, names: Collection[str], count: int = 1, cutoff: float = 0.6
) -> list[str]:
    """The names that are spelt most like `wrong`. Case is ignored."""
    folded = {name.lower(): name for name in names}
    return [folded[near] for near in get_close_matches(str(wrong).lower(), folded, count, cutoff)]


def did_you_mean(names: Sequence[str]) -> str:
    """A sentence that offers these names, or "" if there are none."""
    return f"Did you mean {' or '.join(map(repr, names))}?" if names else ""


def suggest(wrong: object, names: Collection[str], listing: str) -> str:
    """A sentence that offers the nearest of `names`, or else all of them after `listing`."""
    return did_you_mean(nearest(wrong, names)) or f"{listing}: {', '.join(names)}."
