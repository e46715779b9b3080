"""One run in the Trace Event format, which Perfetto and Chrome's tracing page open."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from byoc.report import ReportedRegion
from byoc.support.wording import tally
from byoc.tools.profile.accounts import Accounts
from core_ir.types import HOST
from json_runtime.execute.timeline import TimedStep

_PROCESS = 1


def trace_of(accounts: Accounts, regions: Sequence[ReportedRegion]) -> dict[str, Any]:
    """Each device has a track, on which a region's slice holds those of its steps."""
    devices = list(dict.fromkeys([HOST, *(step.device for step in accounts.steps.values())]))
    tracks = {device: number for number, device in enumerate(devices, 1)}
    events = [_label("process_name", tracks[HOST], "byoc")]
    events += [_label("thread_name", track, device) for device, track in tracks.items()]
    events += _slices(accounts, regions, tracks)
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _label(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": _PROCESS, "tid": track, "args": {"name": name}}


def _slices(
    accounts: Accounts, regions: Sequence[ReportedRegion], tracks: dict[str, int]
) -> Iterator[dict[str, Any]]:
    run = accounts.typical_run

    def around(spans: Sequence[TimedStep], kind: str, name: str, device: str) -> dict[str, Any]:
        # In eighths of a microsecond, which add up exactly: a slice must end within its parent.
        start, end = (round((t - run[0].start) * 8e6) / 8 for t in (spans[0].start, spans[-1].end))
        where = {"pid": _PROCESS, "tid": tracks[device], "ts": start, "dur": end - start}
        return {"ph": "X", "cat": kind, "name": name, **where}

    for owner, group in groupby(run, lambda span: accounts.owners.get(span.step)):
        spans = list(group)
        if owner is not None:
            region = regions[owner]
            facts = {"target": region.target, "ops": tally(region.ops)}
            yield around(spans, "region", region.symbol, region.device) | {"args": facts}
        for span in spans:
            step = accounts.steps[span.step]
            name = f"{tally(step.ops)}: {step.label}" if step.nodes else step.name
            known = {"symbol": step.name, "nodes": step.nodes, "GFLOP/s": step.gflops}
            known = {"bytes": step.bytes // step.count} if step.kind == "copy" else known
            args = {key: fact for key, fact in known.items() if fact and step.kind != "hook"}
            yield around([span], step.kind, name, step.device) | {"args": args}
