"""Fingerprinting the code that a backend runs: its source, the compiler's, and their libraries."""

import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from json_runtime.system.process import STARTED_NS

_MODULE = rb"[\w.]+(?: as \w+)?"
_IMPORT = re.compile(
    rb"(?m)^[ \t]*(?:from (\w+)[\w.]* import\b|import (%b(?:, ?%b)*)\s*(?:[#;]|$))"
    % (_MODULE, _MODULE)
)
_COMPILER = {"byoc", "core_ir", "json_runtime"}
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_FILES = 5000
_LISTED = re.compile(rb"(?:^|,)\s*(\w+)")
_watchers: dict[object, list[str]] = {}
"""For the whole process, since a codegen may work on threads of its own."""


class UnknownProvenanceError(Exception):
    """What some code depends on cannot be known, so what it makes must not be cached."""


def provenance(backend: type, distributions: Iterable[str]) -> list[object]:
    """Fingerprint the code behind a class and its distributions, for a cache key.

    The compiler and the packages of the class count by their files. So do those that they import,
    unless they lie in site-packages, where nothing changes but by being installed again.
    """
    own = {base.__module__.partition(".")[0] for base in backend.__mro__} - sys.stdlib_module_names
    own |= _COMPILER
    pending, digests = set(own), {}
    while pending:
        name = pending.pop()
        package = _source(name) if name in own else _imported(name)
        package.require_unchanged()
        digests[name] = package.digest
        pending |= package.imports - digests.keys()
    return [sys.version, platform.machine(), digests, [_versions(d) for d in distributions]]


def stamp_of(path: str) -> str:
    """A file's size and modification time, which tell it from its replacement."""
    stat = os.stat(path)  # noqa: PTH116
    return f"{stat.st_size} {stat.st_mtime_ns}"


@dataclass(frozen=True)
class _Package:
    roots: tuple[str, ...]
    digest: str
    imports: frozenset[str] = frozenset()

    def require_unchanged(self) -> None:
        """Raise if a file changed after this process began, which may have either version."""
        for root in self.roots:
            for path in _files(root):
                if os.stat(path).st_ctime_ns > STARTED_NS:  # noqa: PTH116
                    raise UnknownProvenanceError(f"{path} has changed since this process began")


@cache
def _source(name: str) -> _Package:
    """Fingerprint a package by the contents of its files, and find what it imports."""
    if not (roots := _roots(name)):
        raise UnknownProvenanceError(f"the module {name} has no source")
    digest, imports = hashlib.sha256(), set[str]()
    for root in roots:
        for count, path in enumerate(_files(root)):
            if count == _MOST_FILES:
                raise UnknownProvenanceError(f"{root} has too many files to watch")
            with Path(path).open("rb") as file:
                digest.update(os.fsencode(path.removeprefix(root)))
                digest.update(hashlib.file_digest(file, "sha256").digest())
            if path.endswith(".py"):
                imports.update(_imports(Path(path).read_bytes()))
    return _Package(roots, digest.hexdigest(), frozenset(imports - sys.stdlib_module_names))


def _imports(source: bytes) -> Iterator[str]:
    """Find the packages that source imports, inside functions too, which `sys.modules` misses."""
    for origin, listed in _IMPORT.findall(source):
        yield from (name.decode() for name in _LISTED.findall(origin or listed))


@cache
def _imported(name: str) -> _Package:
    """Fingerprint a dependency: by its source, by a stamp if it is installed, or as absent."""
    roots = _roots(name)
    if any(_INSTALLED.isdisjoint(Path(root).parts) for root in roots):
        return _source(name)
    if roots and (spec := find_spec(name)) and spec.origin:
        return _Package((spec.origin,), stamp_of(spec.origin))
    return _Package((), f"{len(roots)} folders")


def _roots(name: str) -> tuple[str, ...]:
    """Find the folders of a package, or the file of a module, without importing it."""
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return ()
    if spec is None:
        return ()
    if spec.submodule_search_locations is not None:
        return tuple(spec.submodule_search_locations)
    return (spec.origin,) if spec.origin and spec.has_location else ()


def _files(root: str) -> Iterator[str]:
    """List source files in a fixed order. It avoids `Path`, which is several times slower."""
    if not os.path.isdir(root):  # noqa: PTH112
        yield root
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(name for name in folders if _is_source(name))
        yield from (f"{folder}/{name}" for name in sorted(names) if _is_source(name))


def _is_source(name: str) -> bool:
    return name != "__pycache__" and not name.startswith(".")


@cache
def _versions(distribution: str) -> dict[str, str | None]:
    """The versions of a distribution and its requirements, such as tools that nothing imports."""
    required = metadata.requires(distribution) or ()
    names = [distribution, *(re.split(r"[^\w.-]", line)[0] for line in required)]
    return {name: _version(name) for name in names}


@cache
def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def outside_reads() -> Iterator[list[str]]:
    """Collect the reasons given to `reads_outside` during a block."""
    token = object()
    try:
        yield _watchers.setdefault(token, [])
    finally:
        del _watchers[token]


def reads_outside(reason: str) -> None:
    """Keep the regions being compiled out of the cache: they depend on what no key covers."""
    for reasons in list(_watchers.values()):
        reasons.append(reason)
