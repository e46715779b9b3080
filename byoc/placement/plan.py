"""A placement as a JSON file, which people read, edit and commit, and the summary of a search."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from byoc.support.arguments import writing
from byoc.target import Target
from core_ir.errors import OptionError
from json_runtime.format.records import Natural
from json_runtime.system.files import opened, reason_of

FORMAT_VERSION = 1
_BEFORE_THE_BRACE = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"
"""The bytes of byte order marks and of white space."""


class StrictRecord(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A record that refuses unknown keys, so that a misspelt edit is not lost in silence."""


class Finalist(StrictRecord, frozen=True):
    """A placement of the whole model, and what a run of it takes."""

    name: str
    regions: Natural
    ms: float
    estimated: bool = False


class SearchOutcome(StrictRecord, frozen=True):
    """How a search ended. Nothing in it bears on a build."""

    machine: str
    threads: Natural
    chosen: str
    finalists: tuple[Finalist, ...]


class SearchSummary(msgspec.Struct, frozen=True):
    """What a report says of a search."""

    verdict: SearchOutcome
    seconds: float
    measured: int
    cached: int
    pruned: int
    """Counts of candidates: timed now, timed by an earlier search, and too slow to be worth it."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self.verdict) | msgspec.structs.asdict(self)
        fields["finalists"] = list(map(msgspec.structs.asdict, self.verdict.finalists))
        fields["notes"] = list(self.notes)
        del fields["verdict"]
        return fields


class Part(StrictRecord, frozen=True, kw_only=True):
    """Nodes that were timed together. Only `nodes` bears on a build."""

    ms: dict[str, float] = msgspec.field(default_factory=dict)
    """What they take as a model of their own, by target."""
    estimated: tuple[str, ...] = ()
    """The targets whose figure is a backend's estimate."""
    nodes: dict[str, str]
    """The target of each ONNX node."""

    def cost_text(self, target: str) -> str:
        return f"{'an estimated ' * (target in self.estimated)}{self.ms[target]:.3g} ms"


class Plan(StrictRecord, frozen=True, kw_only=True):
    """The target of every node of a model."""

    version: int
    host: str
    targets: tuple[str, ...] = ()
    """With their options. They serve a build that names no target."""
    shapes: dict[str, tuple[Natural, ...]] = msgspec.field(default_factory=dict)
    """They serve a build that gives no shape."""
    search: SearchOutcome | None = None
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        for target in (self.host, *self.targets):
            Target.of(target)
        counts = Counter(name for part in self.parts for name in part.nodes)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise ValueError(f"the node {twice[0]!r} is in two parts")

    @property
    def nodes(self) -> dict[str, str]:
        """The target of each node, by its name."""
        return {name: target for part in self.parts for name, target in part.nodes.items()}

    def save(self, path: Path) -> None:
        """Write it with a line for each node. If that fails, what was at `path` stays."""
        with writing(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n")


def read_plan(path: Path) -> Plan:
    """Read a plan's file: UTF-8, UTF-16 or UTF-32, with a byte order mark and any line ends."""
    try:
        with opened(path) as file:
            return _decoded(file.read())
    except OSError as error:
        problem = reason_of(error)
    except json.JSONDecodeError as error:
        problem = f"it is not JSON at line {error.lineno}, column {error.colno}: {error.msg}"
    except UnicodeDecodeError as error:
        problem = f"it is not Unicode text ({error.reason} at byte {error.start}): save it as UTF-8"
    except (OptionError, ValueError, msgspec.ValidationError, RecursionError) as error:
        problem = str(error)
    raise OptionError(f"cannot read the plan {path}: {problem}")


def check_destination(path: Path) -> None:
    """Check, before a long search, that a plan can be saved there and replaces no other file."""
    try:
        if not path.parent.is_dir():
            raise OSError("its folder does not exist")
        if path.exists():
            with opened(path) as file:
                if file.read(64).lstrip(_BEFORE_THE_BRACE)[:1] not in (b"{", b""):
                    raise OSError(f"{path.name} is not a plan, and would be lost")
    except OSError as error:
        raise OptionError(f"cannot write {path}: {reason_of(error)}") from None


def _decoded(data: bytes) -> Plan:
    if not data.strip(_BEFORE_THE_BRACE):
        raise ValueError("the file is empty")
    fields = json.loads(data, object_pairs_hook=_without_repeats)
    if not isinstance(fields, dict) or "version" not in fields:
        raise ValueError('it is not an object with a "version"')
    if fields["version"] != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {fields['version']!r}, and this byoc reads {FORMAT_VERSION}"
        )
    shapes = fields.get("shapes")
    for name, shape in shapes.items() if isinstance(shapes, dict) else ():
        try:  # msgspec's own message would not name the key
            msgspec.convert(shape, tuple[Natural, ...])
        except msgspec.ValidationError:
            raise ValueError(f"{shape!r} is not a shape for the input {name!r}") from None
    return msgspec.convert(fields, Plan)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"{twice[0]!r} is given twice in one object")
    return dict(pairs)
