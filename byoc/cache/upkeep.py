"""The cache's folder: finding it, measuring it, bounding its size and clearing it."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from core_ir.errors import OptionError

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
class CacheUsage:
    files: int
    bytes: int


def size_limit() -> int:
    """In bytes."""
    given = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,12}", given):
        raise OptionError(f"{_LIMIT_VARIABLE} must be a whole number of megabytes, not {given!r}")
    return int(given) * 10**6


def make_room(nbytes: int) -> bool:
    """Call it before writing an entry. It refuses one that would push out most of the others."""
    limit, blocks = size_limit(), _blocks(nbytes)
    if nbytes > limit // 2:
        return False
    with (cache_folder() / _TALLY).open("ab", buffering=0) as tally:
        tally.write(bytes(blocks))
        if tally.tell() * _BLOCK_BYTES > limit // _SLACK:
            tally.truncate(0)
            _trim((limit - limit // _SLACK) // _BLOCK_BYTES - blocks)
    return True


def usage() -> dict[str, CacheUsage]:
    """Of each folder and file at the top of the cache, whoever made it."""
    sizes = {part.name: [stat.st_size for _, stat in _files(part)] for part in _parts()}
    return {
        name: CacheUsage(len(each), sum(each)) for name, each in sizes.items() if name != _TALLY
    }


def clear() -> None:
    """A build that is running merely misses."""
    for part in _parts():
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part, ignore_errors=True)
        try:
            for path, _ in _files(part):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise OptionError(f"cannot remove {error.filename}: {error.strerror}") from None


def _trim(most_blocks: int) -> None:
    """Remove the shelves' entries that were used longest ago."""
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
    """No link is followed, and another process may remove a file at any moment."""
    paths = [part]
    if part.is_dir() and not part.is_symlink():
        paths = [Path(folder, name) for folder, _, names in os.walk(part) for name in names]
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            yield path, path.lstat()


def cache_folder() -> Path:
    """The folder of every cache. It may not exist yet, and anything in it may go at any time."""
    if (root := cache_home()) is None:
        raise OptionError("this user has no home folder for the cache: set XDG_CACHE_HOME")
    return root / "byoc"


def cache_home() -> Path | None:
    """A container may run as a user that has no home."""
    choices = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")  # noqa: PTH111
    return next(filter(Path.is_absolute, map(Path, choices)), None)
