"""What a search says of itself, in a plan's file and in a build's report."""

from __future__ import annotations

from typing import Any

import msgspec

from json_runtime.format.records import Natural


class StrictRecord(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A misspelt key is an error, or an edit would be lost in silence."""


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
