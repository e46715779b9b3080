"""The `Options` dataclass of a backend, a device or a search: describing it, and filling it in."""

import dataclasses
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from core_ir.errors import OptionError
from json_runtime.plugin.errors import suggest

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SCALARS = (bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of an `Options` dataclass."""

    name: str
    default: object
    hint: Any

    @property
    def choices(self) -> tuple[Any, ...]:
        """What it takes: types, and single values such as None."""
        return _choices(self.hint)

    @property
    def type(self) -> str:
        return " | ".join(c.__name__ if isinstance(c, type) else repr(c) for c in self.choices)

    @property
    def is_scalar(self) -> bool:
        """Whether each of its values can be written as text."""
        return all(c in _SCALARS or not callable(c) for c in self.choices)

    def convert(self, given: object) -> object:
        """The value for `given`, which may be its spelling. Raises `ValueError` if it has none."""
        for choice in sorted(self.choices, key=lambda choice: choice is str):
            if choice not in _SCALARS:
                if str(given) == str(choice):
                    return choice
            elif isinstance(given, str) or type(given) is choice:
                with suppress(KeyError, ValueError):
                    return _TRUTH[str(given).lower()] if choice is bool else choice(given)
        with suppress(msgspec.ValidationError, TypeError):
            return msgspec.convert(given, self.hint, strict=False)
        raise ValueError(f"{self.name} must be {self.type}, not {given!r}")


def describe(options: type) -> tuple[Option, ...]:
    """The fields of an `Options` dataclass."""
    hints = get_type_hints(options)
    return tuple(Option(f.name, f.default, hints[f.name]) for f in dataclasses.fields(options))


def fill(options: type[T], given: object, owner: str) -> T:
    """Make an `Options` dataclass from values or their spellings. Errors start with `owner`."""
    if not isinstance(given, Mapping):
        raise OptionError(f"{owner}: the options must be a dict, not {given!r:.60}")
    known = {option.name: option for option in describe(options)}
    for name in (name for name in given if name not in known):
        hint = suggest(name, known, "It has") if known else "It has no options."
        raise OptionError(f"{owner} has no option {name!r}. {hint}")
    try:
        return options(**{name: known[name].convert(value) for name, value in given.items()})
    except ValueError as error:
        raise OptionError(f"{owner}: {error}") from None


def _choices(hint: object) -> tuple[object, ...]:
    if get_origin(hint) in (Union, types.UnionType):
        return tuple(choice for member in get_args(hint) for choice in _choices(member))
    if get_origin(hint) is Literal:
        return get_args(hint)
    return (None if hint is types.NoneType else hint,)
