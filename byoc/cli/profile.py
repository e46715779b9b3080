"""`byoc profile`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from rich.filesize import decimal

import byoc
from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_section, show_table, show_warnings, working
from byoc.support.wording import tally

if TYPE_CHECKING:
    from byoc.tools.profile.attribution import Profile, RegionTime, StepTime

Timed = TypeVar("Timed", "RegionTime", "StepTime")


@click.command()
@click.argument("model", type=flags.FILE)
@flags.run_flags
@flags.keep_open
@flags.option("--runs", type=click.IntRange(min=1), default=20, help="How many to time.")
@flags.option(
    "--top",
    type=click.IntRange(min=0),
    default=15,
    help="How many regions and kernels to list, the slowest first. With 0, all in running order.",
)
@flags.option("--trace", type=flags.FILE, help="Save a run here, as JSON that Perfetto opens.")
@flags.build_flags
def profile(model: Path, top: int, trace: Path | None, as_json: bool, **options: Any) -> None:
    """Show where MODEL's time goes: by region and kernel, in copies and in hooks."""
    flags.refuse_overwriting("trace")
    with working(f"Profiling {model.name}"):
        result = byoc.profile(model, **options)
    if trace is not None:
        result.save_trace(trace)
    if as_json:
        show_json(result.to_dict())
    else:
        _show_profile(result, top)
    show_warnings(result.warnings)


def _show_profile(result: Profile, top: int) -> None:
    total = sum(step.seconds for step in result.steps)
    kernels = [step for step in result.steps if step.kind == "kernel"]
    timing = [">ms", ">%", ">GFLOP/s"]
    rows: list[tuple[object, ...]] = [
        (r.symbol, *_time_cells(r, total), _milliseconds(r.host_seconds), tally(r.ops))
        for r in _slowest(result.regions, top)
    ]
    show_table(["region", *timing, ">ms on host", "ops"], rows)
    _show_unlisted(result.regions, top, "regions")
    slowest = _slowest(kernels, top)
    rows = [(k.label, *_time_cells(k, total), k.count, tally(k.ops)) for k in slowest]
    show_section(["kernel of", *timing, ">calls", "ops"], rows)
    _show_unlisted(kernels, top, "kernels")
    overheads = _overhead_rows(result.steps, total)
    show_section(["copy or hook", "device", ">ms", ">%", ">calls", ">bytes"], overheads)
    inputs = ", ".join(f"{name} {type_}" for name, type_ in result.inputs.items())
    show(f"\nInputs: {inputs or 'none'}.")
    show(
        f"A run takes {result.seconds * 1e3:.3f} ms, and its steps {total * 1e3:.3f} ms when timed"
        f" one by one (executor {result.executor}, threads {result.threads},"
        f" medians of {result.runs})."
    )


def _slowest(items: Sequence[Timed], top: int) -> Sequence[Timed]:
    return sorted(items, key=lambda item: -item.seconds)[:top] if top else items


def _show_unlisted(items: Sequence[Timed], top: int, kind: str) -> None:
    if top and (rest := _slowest(items, len(items))[top:]):
        seconds = sum(item.seconds for item in rest)
        show(f"... and {len(rest)} more {kind}, which take {_milliseconds(seconds)} ms.")


def _overhead_rows(steps: Sequence[StepTime], total: float) -> Iterator[tuple[object, ...]]:
    groups: dict[tuple[str, str], list[StepTime]] = defaultdict(list)
    for step in steps:
        if step.kind != "kernel":
            groups[step.name, step.device].append(step)
    for where, group in groups.items():
        seconds, moved = sum(s.seconds for s in group), sum(s.bytes for s in group)
        amounts = sum(s.count for s in group), decimal(moved) if group[0].kind == "copy" else ""
        yield *where, _milliseconds(seconds), _percent(seconds, total), *amounts


def _time_cells(item: RegionTime | StepTime, total: float) -> tuple[str, str, str]:
    rate = "" if item.gflops is None else f"{item.gflops:.1f}"
    return _milliseconds(item.seconds), _percent(item.seconds, total), rate


def _milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f}"


def _percent(seconds: float, total: float) -> str:
    return f"{100 * seconds / (total or 1):.1f}"
