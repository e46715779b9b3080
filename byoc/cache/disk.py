"""The cache's folder: storing values by key, bounding its size, measuring and clearing it.

Each entry is a file that is whole or absent, so builds that run at once need no lock.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
from zlib_ng.zlib_ng import crc32

from byoc.support.progress import setting
from core_ir.errors import OptionError

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHECKSUM_BYTES = 4
_is_enabled: ContextVar[bool] = ContextVar("cache_is_enabled", default=True)
_LIMIT_VARIABLE = "BYOC_CACHE_MB"
_DEFAULT_MB = 5000
_BLOCK_BYTES = 4096
"""What a file takes of the disk at least."""
_TALLY = ".written"
"""It has a byte for each block written since the last trim. Processes can append with no lock."""
_SLACK = 8
"""A trim leaves one part in so many free, and the next is due once that has been written."""
_ENTRY_OR_DRAFT = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")


@dataclass(frozen=True)
class DiskCache:
    """A store for one kind of entry. Keys and values are whatever msgspec can encode.

    A key must hold all that its value depends on. An entry may be gone at any time.
    """

    name: str
    """Of its folder, which `byoc cache info` shows."""

    def get(self, key: object, kind: type[T], make: Callable[[], T]) -> T:
        """Return the value stored under this key, or else call `make` and store its result."""
        if (value := self.recall(key, kind)) is None:
            self.remember(key, value := make())
        return value

    def recall(self, key: object, kind: type[T]) -> T | None:
        """Read and decode an entry. None if it is absent or damaged."""
        if (body := self.read(key)) is None:
            return None
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except msgspec.DecodeError:
            return None

    def remember(self, key: object, value: object) -> None:
        self.write(key, memoryview(msgspec.msgpack.encode(value)))

    def read(self, key: object) -> memoryview | None:
        if not is_enabled():
            return None
        path = self._path(key)
        try:
            stored = memoryview(path.read_bytes())
        except OSError:
            return None
        body, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _checksum(path, body):
            log.info("the cache's entry %s is damaged, and will be made again", path)
            return None
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            os.utime(path)
        return body

    def write(self, key: object, body: memoryview) -> None:
        if not is_enabled():
            return
        path = self._path(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            # It holds machine code, which nobody else should be able to replace.
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            if make_room(body.nbytes + _CHECKSUM_BYTES):
                with draft.open("wb") as file:
                    file.writelines([body, _checksum(path, body)])
                draft.replace(path)
        except OSError as error:
            _complain_once(cache_folder(), error.strerror)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _path(self, key: object) -> Path:
        return cache_folder() / self.name / key_of(key)


def key_of(facts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic")).hexdigest()


def enabled_if(is_wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Turn every cache off inside a block, unless `is_wanted`."""
    return setting(_is_enabled, is_wanted and _is_enabled.get())


def is_enabled() -> bool:
    return _is_enabled.get() and size_limit() > 0 and cache_home() is not None


def cache_folder() -> Path:
    """The folder of every cache. It may not exist yet, and anything in it may go at any time."""
    if (root := cache_home()) is None:
        raise OptionError("this user has no home folder for the cache: set XDG_CACHE_HOME")
    return root / "byoc"


def cache_home() -> Path | None:
    """The user's folder for caches. None for a user with no home, as in some containers."""
    choices = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")  # noqa: PTH111
    return next(filter(Path.is_absolute, map(Path, choices)), None)


def size_limit() -> int:
    """The most bytes that the cache may hold."""
    given = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,12}", given):
        raise OptionError(f"{_LIMIT_VARIABLE} must be a whole number of megabytes, not {given!r}")
    return int(given) * 10**6


def make_room(nbytes: int) -> bool:
    """Evict old entries to fit a new one. False if it would push out most of the others."""
    limit, blocks = size_limit(), _blocks(nbytes)
    if nbytes > limit // 2:
        return False
    with (cache_folder() / _TALLY).open("ab", buffering=0) as tally:
        tally.write(bytes(blocks))
        if tally.tell() * _BLOCK_BYTES > limit // _SLACK:
            tally.truncate(0)
            _trim((limit - limit // _SLACK) // _BLOCK_BYTES - blocks)
    return True


@dataclass(frozen=True)
class CacheUsage:
    files: int
    bytes: int


def usage() -> dict[str, CacheUsage]:
    """Measure each folder and file at the top of the cache, whoever made it."""
    sizes = {part.name: [stat.st_size for _, stat in _files(part)] for part in _parts()}
    return {
        name: CacheUsage(len(each), sum(each)) for name, each in sizes.items() if name != _TALLY
    }


def clear() -> None:
    """Delete everything in the cache. A build that is running merely misses."""
    for part in _parts():
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part, ignore_errors=True)
        try:
            for path, _ in _files(part):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise OptionError(f"cannot remove {error.filename}: {error.strerror}") from None


def _checksum(path: Path, body: memoryview) -> bytes:
    """The CRC of an entry's name and body. With the name, one cannot pass for another."""
    return crc32(body, crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES)


@cache
def _complain_once(folder: Path, why: str | None) -> None:
    log.warning("cannot write to the cache in %s: %s", folder, why)


def _trim(most_blocks: int) -> None:
    """Remove the least recently used entries, down to this many blocks."""
    files = [file for part in _parts() for file in _files(part)]
    excess = sum(_blocks(stat.st_size) for _, stat in files) - most_blocks
    for path, stat in sorted(files, key=lambda file: file[1].st_mtime_ns):
        if excess > 0 and _ENTRY_OR_DRAFT.fullmatch(path.name):
            path.unlink(missing_ok=True)
            excess -= _blocks(stat.st_size)


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES)


def _parts() -> list[Path]:
    try:
        return sorted(cache_folder().iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise OptionError(f"cannot read {cache_folder()}: {error.strerror}") from None


def _files(part: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """List the files under a path. It follows no link, and skips files removed meanwhile."""
    paths = [part]
    if part.is_dir() and not part.is_symlink():
        paths = [Path(folder, name) for folder, _, names in os.walk(part) for name in names]
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield path, path.lstat()
