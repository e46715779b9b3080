"""Turning what a plugin's code raises into an error that names the plugin."""

from collections.abc import Iterator
from contextlib import contextmanager

from core_ir.errors import ByocError, PluginError


@contextmanager
def blaming(kind: str, name: str, action: str) -> Iterator[None]:
    try:
        yield
    except ByocError:
        raise
    except Exception as error:
        raise PluginError(f"the {kind} {name!r} failed to {action}: {error!r}") from error
