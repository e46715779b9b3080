"""Sending the plugins that only this process knows to a fresh interpreter."""

from __future__ import annotations

import hashlib
import logging
import pickle
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from byoc import registry
from byoc.backend import Backend
from byoc.cache.provenance import stamp_of
from core_ir.errors import PluginError
from core_ir.types import HOST
from json_runtime.plugin.discovery import DEVICES, RUNTIMES

log = logging.getLogger(__name__)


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

    @classmethod
    def for_devices(cls, backends: Mapping[str, Backend]) -> LocalPlugins | None:
        """Pickle the plugins if a backend has a device, or return None if a fork is to serve.

        A driver that a process has started, such as CUDA's, does not work in a child that it forks.
        """
        if all(backend.device == HOST for backend in backends.values()):
            return None
        try:
            return cls.of(backends)
        except PluginError as error:
            log.warning("using a forked process, in which a device may not start: %s", error)
            return None

    def register(self) -> ExitStack:
        """Register the plugins in this process, until the result is closed."""
        try:
            backends, runtimes, devices = pickle.loads(self.data)
        except Exception as error:
            raise PluginError(f"a worker cannot import a registered plugin: {error!r}") from error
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
            f"cannot send the class {kind.__name__} to a worker: {error}."
            " Make that object inside a method, or move the class to a module on the path"
        ) from error
