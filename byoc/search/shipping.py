"""Taking the plugins that only this process knows, such as a notebook's, along to a worker."""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import cloudpickle

from byoc import registry
from byoc.cache.provenance import stamp_of
from core_ir.errors import PluginError
from json_runtime.plugin.discovery import DEVICES, RUNTIMES


@dataclass(frozen=True)
class LocalPlugins:
    data: bytes
    digest: str
    """Of that, and of the files from which the worker will import what it leaves out."""

    @classmethod
    def of(cls, backend_names: Iterable[str]) -> LocalPlugins:
        """These backends, if they are registered, and every runtime and device that is."""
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

    def register(self) -> ExitStack:
        """They stay registered until the result is closed."""
        backends, runtimes, devices = pickle.loads(self.data)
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
    """Whether it was loaded from a file that is not on the path, and cloudpickle must be told."""
    is_told = module.__name__ in ("__main__", *cloudpickle.list_registry_pickle_by_value())
    return not is_told and not _is_found(module.__name__)


def _is_found(module: str) -> bool:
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
            f"the search cannot send the class {kind.__name__} to its worker: {error}."
            " Make that object inside a method, or move the class to a module on the path"
        ) from error
