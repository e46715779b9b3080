"""How a user names a backend for a build."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from core_ir.errors import OptionError


@dataclass(frozen=True, init=False)
class Target:
    """A backend by name, with its options. `ops` limits it to matches made of those ONNX ops."""

    name: str
    ops: tuple[str, ...] | None
    options: Mapping[str, Any] = field(hash=False)

    def __init__(self, name: str, ops: Iterable[str] | None = None, **options: Any) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise OptionError(f"{name!r} is not the name of a backend")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "ops", None if ops is None else _op_names(name, ops))
        object.__setattr__(self, "options", options)

    @classmethod
    def of(cls, target: Target | str) -> Target:
        """Take a target as it is, or parse "cutlass:arch=sm_90,ops=Conv,Relu"."""
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise OptionError(f"a target is a string or a byoc.Target, not {target!r}")
        if "," in (name := target.partition(":")[0]):
            raise OptionError(f"a target is one backend, not {name!r}: give each by itself")
        name, options = parse_options("target", target, reserved=("name", "self"))
        return cls(name, **options)

    def __str__(self) -> str:
        """The spelling that `of` reads."""
        options = {**self.options, **({} if self.ops is None else {"ops": ",".join(self.ops)})}
        listed = ",".join(f"{key}={value}" for key, value in options.items())
        return f"{self.name}:{listed}" if listed else self.name

    def allows(self, op: str) -> bool:
        """Whether `ops` lets this op through. An opaque one may be listed without its domain."""
        return self.ops is None or op in self.ops or op.rpartition("::")[2] in self.ops


def parse_options(kind: str, text: str, reserved: Iterable[str] = ()) -> tuple[str, dict[str, str]]:
    """Split "name:key=value,..." into its name and options. Errors call it a `kind`."""
    name, _, rest = text.partition(":")
    options: dict[str, str] = {}
    # A comma starts an option only before a `key=`, so that a value may hold commas.
    for item in re.split(r",(?=\s*\w+\s*=)", rest) if rest else ():
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not key.isidentifier() or key in reserved:
            raise OptionError(f"{kind} {text!r}: expected option=value, not {item!r}")
        if key in options:
            raise OptionError(f"{kind} {text!r}: {key!r} is given twice")
        options[key] = value
    return name.strip(), options


def _op_names(target: str, ops: Iterable[str]) -> tuple[str, ...]:
    if isinstance(ops, str):
        if "=" in ops:
            raise OptionError(f"target {target!r}: a comma must part the options in {ops!r}")
        return tuple(re.findall(r"[^\s,+]+", ops))
    names = tuple(ops) if isinstance(ops, Iterable) else (ops,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"target {target!r}: ops must be names of ONNX ops, not {ops!r}")
    return names
