"""Values by key, each in a file that is whole or absent, so builds at once need no lock."""

import contextlib
import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
from zlib_ng.zlib_ng import crc32

from byoc.cache.upkeep import cache_folder, cache_home, make_room, size_limit

log = logging.getLogger(__name__)

T = TypeVar("T")
_CHECKSUM_BYTES = 4

_is_enabled: ContextVar[bool] = ContextVar("cache_is_enabled", default=True)


@contextlib.contextmanager
def enabled_if(is_wanted: bool) -> Iterator[None]:
    """Where it is not wanted, every cache is empty and stays so."""
    token = _is_enabled.set(is_wanted and _is_enabled.get())
    try:
        yield
    finally:
        _is_enabled.reset(token)


def is_enabled() -> bool:
    return _is_enabled.get() and size_limit() > 0 and cache_home() is not None


@dataclass(frozen=True)
class DiskCache:
    """One kind of entry. Keys and values are whatever msgspec can encode.

    A key must hold all that its value depends on. An entry may be gone at any time.
    """

    name: str
    """Of its folder, which `byoc cache info` shows."""

    def get(self, key: object, kind: type[T], make: Callable[[], T]) -> T:
        """What was remembered under this key, or else what `make` returns."""
        if (value := self.recall(key, kind)) is None:
            self.remember(key, value := make())
        return value

    def recall(self, key: object, kind: type[T]) -> T | None:
        """None if the entry is absent or damaged."""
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


def _checksum(path: Path, body: memoryview) -> bytes:
    """It covers the name, so that one entry cannot pass for another."""
    return crc32(body, crc32(path.name.encode())).to_bytes(_CHECKSUM_BYTES)


@cache
def _complain_once(folder: Path, why: str | None) -> None:
    log.warning("cannot write to the cache in %s: %s", folder, why)
