"""A backend's `Options` dataclass: describing it, and filling it from what a user wrote."""

import dataclasses
import difflib
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from core_ir.errors import OptionError, PluginError

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPES = (bool, int, float, str)


@dataclass(frozen=True)
class Option:
    name: str
    default: object
    choices: tuple[object, ...]
    """What it takes: the types bool, int, float and str, and single values such as None."""

    @property
    def type(self) -> str:
        return " | ".join(c.__name__ if isinstance(c, type) else repr(c) for c in self.choices)

    def convert(self, given: object) -> object:
        """The value for `given`, which may be its spelling. Raises `ValueError` if it has none."""
        for choice in sorted(self.choices, key=lambda choice: choice is str):
            if isinstance(choice, type):
                if (value := _as_type(choice, given)) is not None:
                    return value
            elif str(given) == str(choice):
                return choice
        raise ValueError(f"{self.name} must be {self.type}, not {given!r}")


def describe(options: type) -> tuple[Option, ...]:
    """The fields of an `Options` class. Raises `PluginError` if they break the contract."""
    if not dataclasses.is_dataclass(options):
        raise PluginError("its Options is not a dataclass")
    hints = get_type_hints(options)
    described = []
    for field in dataclasses.fields(options):
        if field.default is dataclasses.MISSING:
            raise PluginError(f"its option {field.name!r} has no default")
        if field.name in ("name", "ops"):
            raise PluginError(f"its option {field.name!r} has a name that Target keeps for itself")
        described.append(Option(field.name, field.default, _choices(field.name, hints[field.name])))
    return tuple(described)


def fill(options: type, given: Mapping[str, Any], target: str) -> object:
    """An instance of an `Options` class, with defaults for what is not given."""
    known = {option.name: option for option in describe(options)}
    for name in given:
        if name not in known:
            hint = suggest(name, known, "It has") if known else "It has no options."
            raise OptionError(f"target {target!r} has no option {name!r}. {hint}")
    try:
        return options(**{name: known[name].convert(value) for name, value in given.items()})
    except ValueError as error:
        raise OptionError(f"target {target!r}: {error}") from None


def suggest(wrong: str, names: Iterable[str], listing: str) -> str:
    """A sentence that offers the nearest of `names`, or else all of them after `listing`."""
    names = list(names)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"{listing}: {', '.join(names)}."


def _choices(name: str, hint: object) -> tuple[object, ...]:
    if get_origin(hint) in (Union, types.UnionType):
        return tuple(choice for member in get_args(hint) for choice in _choices(name, member))
    if get_origin(hint) is Literal:
        return get_args(hint)
    if hint is types.NoneType:
        return (None,)
    if hint not in _TYPES:
        raise PluginError(f"its option {name!r} is not a bool, int, float, str or Literal")
    return (hint,)


def _as_type(kind: type, given: object) -> object | None:
    if type(given) is not kind and not isinstance(given, str):
        return float(given) if kind is float and type(given) is int else None
    if kind is bool:
        return _TRUTH.get(str(given).lower())
    try:
        converted: object = kind(given)
    except ValueError:
        return None
    return converted
