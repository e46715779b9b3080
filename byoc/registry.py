"""Finding backends: the installed ones, ours among them, and those registered in this process.

An entry point in the group `byoc.backends` names either a `Backend` subclass, or a module that
implements the hook `byoc_backends`. Whatever is wrong with one plugin stays with that plugin.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, is_dataclass, replace
from functools import cache
from importlib import metadata

import pluggy

from byoc.backend import API_VERSION, Backend, CustomOp
from byoc.support import arguments
from core_ir.errors import PluginError
from json_runtime import Runtime, register_runtime, unregister_runtime
from json_runtime.plugin.errors import suggest, summary
from json_runtime.plugin.options import describe

__all__ = ["find"]

GROUP = "byoc.backends"
DISTRIBUTION = "byoc-compiler"

hookimpl = pluggy.HookimplMarker("byoc")
_hookspec = pluggy.HookspecMarker("byoc")


class _Hooks:
    @_hookspec
    def byoc_backends(self) -> Iterable[type[Backend]]:
        """Return the backends that this plugin provides. Import no heavy library to do so."""
        return ()


@dataclass(frozen=True)
class Plugin:
    """One backend as it was found."""

    name: str
    package: str | None
    """None if it was registered in this process."""
    version: str | None
    backend: type[Backend] | None = None
    problem: str | None = None
    """What is wrong with the plugin. Exactly one of this and `backend` is set."""

    def why_unusable(self) -> str | None:
        if self.backend is None:
            return self.problem
        try:
            return self.backend.unavailable()
        except Exception as error:
            return f"its unavailable() failed: {summary(error)}"


_registered: dict[str, tuple[Plugin, tuple[str, ...]]] = {}
"""The in-process backends, each with the names of its runtimes."""


def plugins() -> list[Plugin]:
    """List every backend, usable or not. Of two with one name, the first has it."""
    return [*(plugin for plugin, _ in _registered.values()), *_installed()]


def find(name: str) -> Plugin:
    named = [plugin for plugin in plugins() if plugin.name == name]
    if not named:
        hint = suggest(name, sorted({plugin.name for plugin in plugins()}), "There are")
        raise PluginError(f"no backend called {name!r} is installed. {hint}")
    return next((plugin for plugin in named if plugin.backend), named[0])


def backend_class(name: str) -> type[Backend]:
    plugin = find(name)
    if (problem := plugin.why_unusable()) or plugin.backend is None:
        raise PluginError(f"the backend {name!r} cannot be used: {problem}")
    return plugin.backend


def register(backend: type[Backend], runtimes: Mapping[str, type[Runtime]] | None = None) -> None:
    """Add a backend, and the runtimes that its modules name, to this process alone.

    It replaces one that was registered under its name before, so a notebook's cell can run again.
    """
    runtimes = {} if runtimes is None else runtimes
    arguments.of_type("runtimes", runtimes, Mapping, "a dict of classes by name")
    plugin = _examined(backend, Plugin(getattr(backend, "__name__", repr(backend)), None, None))
    if problem := plugin.problem or _clash(plugin, _installed()):
        raise PluginError(f"cannot register the backend {plugin.name!r}: {problem}")
    if plugin.name in _registered:
        unregister(plugin.name)
    for name, runtime in runtimes.items():
        register_runtime(name, runtime)
    _registered[plugin.name] = plugin, tuple(runtimes)


def unregister(name: str) -> None:
    """Undo `register`."""
    if not isinstance(name, str) or name not in _registered:
        raise PluginError(f"no backend called {name!r} was registered in this process")
    for runtime in _registered.pop(name)[1]:
        unregister_runtime(runtime)


@cache
def _installed() -> tuple[Plugin, ...]:
    found: list[Plugin] = []
    for entry in sorted(metadata.entry_points(group=GROUP), key=_precedence):
        for plugin in _load(entry):
            clash = _clash(plugin, found) if plugin.backend else None
            found.append(replace(plugin, backend=None, problem=clash) if clash else plugin)
    return tuple(found)


def _precedence(entry: metadata.EntryPoint) -> tuple[bool, str, str]:
    """Sort our own entry points first, so that no package can take a built-in backend's name."""
    package = entry.dist.name if entry.dist else ""
    return package != DISTRIBUTION, package, entry.name


def _load(entry: metadata.EntryPoint) -> list[Plugin]:
    package, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.module, None)
    plugin = Plugin(entry.name, package, version)
    try:
        provided = _provided_by(entry.load())
    except (Exception, SystemExit) as error:
        return [replace(plugin, problem=f"it failed to load: {summary(error)}")]
    if not provided:
        return [replace(plugin, problem=f"{entry.value} provides no backend")]
    return [_examined(backend, plugin) for backend in provided]


def _provided_by(loaded: object) -> list[object]:
    if isinstance(loaded, type):
        return [loaded]
    manager = pluggy.PluginManager("byoc")  # one each: a hook call stops at the first that raises
    manager.add_hookspecs(_Hooks)
    manager.register(loaded)
    return [backend for backends in manager.hook.byoc_backends() for backend in backends]


def _examined(backend: object, plugin: Plugin) -> Plugin:
    """Check a class against the contract, and return the plugin with it or with the problem."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        return replace(plugin, problem=f"{backend!r} is not a subclass of byoc.Backend")
    name = getattr(backend, "name", None)
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        return replace(plugin, problem=f"its name must be an identifier, not {name!r}")
    try:
        _require_contract(backend)
    except Exception as error:
        return replace(plugin, name=name, problem=summary(error))
    return replace(plugin, name=name, backend=backend)


def _require_contract(backend: type[Backend]) -> None:
    if backend.api_version > API_VERSION:
        raise PluginError(
            f"it needs version {backend.api_version} of the plugin API, and this is version "
            f"{API_VERSION}: upgrade {DISTRIBUTION}"
        )
    if backend.__abstractmethods__:
        raise PluginError(f"it does not define {' or '.join(sorted(backend.__abstractmethods__))}")
    ops = backend.custom_ops
    if not (isinstance(ops, list | tuple) and all(isinstance(op, CustomOp) for op in ops)):
        raise PluginError("its custom_ops is not a list of CustomOp")
    if not is_dataclass(backend.Options):
        raise PluginError("its Options is not a dataclass")
    for option in describe(backend.Options):
        subject = f"its option {option.name!r}"
        if option.default is MISSING:
            raise PluginError(f"{subject} has no default")
        if option.name in ("name", "ops"):
            raise PluginError(f"{subject} has a name that Target keeps for itself")
        if not option.is_scalar:
            raise PluginError(f"{subject} is not a bool, int, float, str or Literal")


def _clash(plugin: Plugin, earlier: Iterable[Plugin]) -> str | None:
    """Say which earlier plugin already has this one's name, if any does."""
    holder = next((p for p in earlier if p.name == plugin.name and p.backend), None)
    return f"its name is taken by the package {holder.package}" if holder else None
