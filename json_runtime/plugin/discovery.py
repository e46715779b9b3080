"""Finding runtimes and devices by name: those registered in this process, then those installed."""

import sys
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from typing import Generic, TypeVar, cast

from core_ir.errors import ArtifactError, PluginError, RunError
from json_runtime.device import Device
from json_runtime.format.artifact import Artifact
from json_runtime.module import Runtime

T = TypeVar("T")


class _Registry(Generic[T]):
    """The subclasses of `base`, which packages list in the entry-point group `byoc.<kind>s`."""

    def __init__(self, kind: str, base: type) -> None:
        self._kind, self._base, self._group = kind, base, f"byoc.{kind}s"
        self.registered: dict[str, type[T]] = {}

    def register(self, name: str, plugin: type[T]) -> None:
        self.registered[name] = self._checked(name, plugin)

    def unregister(self, name: str) -> None:
        if self.registered.pop(name, None) is None:
            raise PluginError(f"no {self._kind} called {name!r} was registered")

    @contextmanager
    def replaced(self, name: str, plugin: type[T]) -> Iterator[None]:
        before = dict(self.registered)
        self.register(name, plugin)
        try:
            yield
        finally:
            self.registered = before

    def find(self, name: str, package: str | None) -> type[T]:
        """Find a class by name. If it is missing, the error says to install `package`."""
        if name in self.registered:
            return self.registered[name]
        what = f"the {self._kind} {name!r}"
        match [entry for entry in _installed(self._group) if entry.name == name]:
            case []:
                source = f"the package {package}" if package else "the package that provides it"
                raise PluginError(f"the model needs {what}: install {source}")
            case [entry]:
                return self._checked(name, _imported(entry, what))
            case entries:
                rivals = " and ".join(sorted(map(_package, entries)))
                raise PluginError(f"{what} is provided by both {rivals}: uninstall one")

    def packages_of(self, names: Iterable[str]) -> dict[str, str]:
        """The installed package that provides each of these, where one does."""
        installed = {entry.name: entry for entry in _installed(self._group)}
        return {name: _package(installed[name]) for name in names if name in installed}

    def versions_of(self, names: Collection[str]) -> dict[str, str]:
        """The version of each installed package that provides one of these."""
        found = (entry.dist for entry in _installed(self._group) if entry.name in names)
        return {package.name: package.version for package in dict.fromkeys(found) if package}

    @contextmanager
    def loading(self, name: str, artifact: Artifact) -> Iterator[None]:
        """Add to a failure which version of the plugin's package the artifact was built with."""
        try:
            yield
        except (ArtifactError, PluginError, RunError) as error:
            if built := artifact.versions.get(package := artifact.packages.get(name, "")):
                installed = self.versions_of([name]).get(package, built)
                now = "" if installed == built else f", and {installed} is installed"
                error.args = (f"{error} (the artifact was built with {package} {built}{now})",)
            raise

    def _checked(self, name: str, plugin: object) -> type[T]:
        if not (isinstance(plugin, type) and issubclass(plugin, self._base)):
            raise PluginError(
                f"the {self._kind} {name!r} is {plugin!r}, not a subclass of {self._base.__name__}"
            )
        return cast(type[T], plugin)


RUNTIMES = _Registry[Runtime]("runtime", Runtime)
DEVICES = _Registry[Device]("device", Device)


def register_runtime(name: str, runtime: type[Runtime]) -> None:
    """Make a runtime known without installing it. It hides any other of the same name."""
    RUNTIMES.register(name, runtime)


def unregister_runtime(name: str) -> None:
    RUNTIMES.unregister(name)


def register_device(name: str, device: type[Device]) -> None:
    """Make a device known without installing it. It hides any other of the same name."""
    DEVICES.register(name, device)


def unregister_device(name: str) -> None:
    DEVICES.unregister(name)


def _installed(group: str) -> EntryPoints:
    """List a group's entry points, reading them again only when a folder on the path changes.
    Reading every package's list takes longer than loading a small model."""
    return _entry_points(group, tuple((folder, _modified(folder)) for folder in sys.path))


@lru_cache(maxsize=8)
def _entry_points(group: str, _folders: Hashable) -> EntryPoints:
    return entry_points(group=group)


def _modified(folder: str) -> int | None:
    with suppress(OSError):
        return Path(folder).stat().st_mtime_ns
    return None


def _package(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def _imported(entry: EntryPoint, what: str) -> object:
    try:
        return entry.load()
    except Exception as error:
        raise PluginError(
            f"{what} of the package {_package(entry)} fails to import: {error}"
        ) from error
