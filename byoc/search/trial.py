"""One job of measuring: a model, the placements of it to compare, and what comes of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from byoc.placement.targets import Exclusions
from byoc.running.loading import LoadOptions
from byoc.target import Target
from core_ir.dim import Symbol
from core_ir.graph import IRModule
from core_ir.types import Array


@dataclass(frozen=True)
class Setup:
    """What all the trials of one search share."""

    targets: tuple[Target, ...]
    host: Target
    fallback: Target | None
    pins: Mapping[str, str]
    exclusions: Exclusions
    executor: str
    loading: LoadOptions
    sizes: Mapping[Symbol, int]
    """The values at which symbolic sizes are timed."""
    cache: bool


@dataclass(frozen=True)
class Entry:
    targets: Mapping[str, str]
    """By the name of the ONNX node."""
    needs: str | None = None
    """A target that must take something, or the entry is not worth timing."""


@dataclass(frozen=True)
class Trial:
    """Its entries are timed by turns, so that a disturbance hits them all alike."""

    module: IRModule
    entries: tuple[Entry, ...]
    is_whole: bool = False
    feeds: Mapping[str, Array] | None = None
    cold_bytes: int = 0
    """Read before each run, in place of the weights that the rest of the model would read."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    is_estimate: bool = False
    is_disturbed: bool = False
    """Even its quickest run had to wait for a core."""


@dataclass(frozen=True)
class Dropped:
    kind: Literal["declined", "absent", "uncompiled", "failed"]
    """The target took nothing, its hardware is not there, its codegen raised, or something else
    went wrong."""
    reason: str = ""


Outcome: TypeAlias = Cost | Dropped
