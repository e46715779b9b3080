"""Checks of what a caller passes. Each returns the value, or raises an error that names it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias, TypeVar

from core_ir.errors import OptionError
from json_runtime.system.files import reason_of, replacing

T = TypeVar("T")

PathLike: TypeAlias = str | os.PathLike[str]

# They are here so that the command can show them without importing the compiler.
DEFAULT_HOST, DEFAULT_FALLBACK, DEFAULT_EXECUTOR, DEFAULT_STRATEGY = "llvm", "ort", "auto", "greedy"
DEFAULT_ROUNDING = "onnx"


def of_type(name: str, value: T, kind: type | tuple[type, ...], expected: str) -> T:
    if not isinstance(value, kind):
        raise _wrong(name, expected, value)
    return value


def flag(name: str, value: bool) -> bool:
    """Check that an argument is a bool. Any word would count as true, "no" too."""
    return of_type(name, value, bool, "True or False")


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        known = ", ".join(map(repr, choices))
        raise OptionError(f"there is no {name} {value!r:.60}: the choices are {known}")
    return value


def integer(name: str, value: int, least: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise _wrong(name, f"an integer of at least {least}", value)
    return value


def seconds(name: str, value: float, may_be_zero: bool = False) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not (value > 0 or (may_be_zero and value == 0)):
        raise _wrong(name, f"a {'' if may_be_zero else 'positive '}number of seconds", value)
    return value


def path(name: str, value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise _wrong(name, "a path", value)
    return Path(os.fsdecode(value))


def optional_path(name: str, value: PathLike | None) -> Path | None:
    return None if value is None else path(name, value)


def _wrong(name: str, expected: str, value: object) -> OptionError:
    return OptionError(f"{name} must be {expected}, not {value!r:.60}")


@contextmanager
def writing(target: PathLike) -> Iterator[BinaryIO]:
    """Open a file that replaces `target` once it is whole. After a failure, the old one stays."""
    try:
        with replacing(path("the file to write", target)) as file:
            yield file
    except OSError as error:
        raise OptionError(f"cannot write {target}: {reason_of(error)}") from None
