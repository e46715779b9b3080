"""`byoc build` and `byoc export-c`, and the tables of a build's report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.filesize import decimal

import byoc
from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_section, show_table, show_warnings, working
from byoc.support.wording import tally
from core_ir.types import HOST

if TYPE_CHECKING:
    from byoc.placement.plan import SearchSummary
    from byoc.report import RejectionGroup, Report
    from json_runtime.format.artifact import MemoryUsage

_MOST_REASONS = 12
_EXPORT_DEFAULTS = {"host": "c", "fallback": "none", "executor": "aot"}


@click.command()
@click.argument("model", type=flags.FILE)
@flags.option("-o", "--output", type=flags.FILE, help="Save the artifact here.")
@flags.build_flags
def build(model: Path, output: Path | None, as_json: bool, **options: Any) -> None:
    """Compile MODEL, and show what runs where."""
    flags.refuse_overwriting("output")
    with working(f"Building {model.name}"):
        artifact = byoc.partition_and_build(model, **options)
    show_warnings(artifact.report.warnings)
    if output is not None:
        artifact.save(output)
    if as_json:
        show_json(artifact.report.to_dict())
        return
    _show_report(artifact.report)
    show(f"Saved {output} ({decimal(output.stat().st_size)})." if output else "Not saved: add -o.")


@click.command("export-c", context_settings={"default_map": _EXPORT_DEFAULTS})
@click.argument("model", type=flags.FILE)
@flags.option("-o", "--output", required=True, type=flags.FOLDER, help="The folder to write to.")
@flags.option("--name", default="model", help="The prefix of every symbol.")
@flags.option("--packed", is_flag=True, help="Add an entry point with the uniform signature.")
@flags.build_flags
def export_c(model: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Write MODEL as a library of C99. Its sizes must be fixed."""
    with working(f"Exporting {model.name}"):
        exported = byoc.export_c(model, output, **options)
    show_warnings(exported.warnings)
    metadata = exported.metadata
    if as_json:
        show_json(metadata)
        return
    show(
        f"Wrote {output / metadata['name']}.h and {len(metadata['sources'])} C files: "
        f"{metadata['workspace_bytes']} bytes of workspace, "
        f"{metadata['constant_bytes']} of constants."
    )


def show_reasons(
    title: str, reasons: list[RejectionGroup], most: int | None = _MOST_REASONS
) -> None:
    rows = ((each.target, len(each.nodes), each.subject, each.reason) for each in reasons)
    show_section([title, ">nodes", "ops", "reason"], rows, most, " reasons, which --json lists")


def _show_report(report: Report) -> None:
    from byoc.report import by_reason

    has_device = any(region.device != HOST for region in report.regions)
    where = ["target", "device"] if has_device else ["target"]
    show_table([*where, ">regions", ">nodes", "ops"], _placement_rows(report, has_device))
    show_reasons("declined by", by_reason(report.rejected))
    copies = ((copy.value, copy.source, copy.target, copy.bytes) for copy in report.copies)
    show_section(["copy of", "from", "to", ">bytes"], copies)
    if report.search:
        _show_search(report.search)
    host, *devices = report.functions["main"].items()
    show(f"\nExecutor {report.executor}, {_describe_memory(host[1])}.")
    for name, usage in devices:
        show(f"Device {name}: {_describe_memory(usage)}.")


def _describe_memory(usage: MemoryUsage) -> str:
    workspace = usage.workspace_bytes
    planned = "planned as it runs" if workspace is None else decimal(workspace)
    return f"workspace {planned}, constants {decimal(usage.constant_bytes)}"


def _placement_rows(report: Report, with_device: bool) -> Iterator[tuple[object, ...]]:
    regions = Counter((region.target, region.device) for region in report.regions)
    ops: dict[str, dict[str, str]] = defaultdict(dict)
    for region in report.regions:
        ops[region.target].update(zip(region.nodes, region.ops, strict=True))
    for (target, device), count in regions.items():
        where = (target, device) if with_device else (target,)
        yield *where, count, len(ops[target]), tally(ops[target].values())


def _show_search(summary: SearchSummary) -> None:
    verdict = summary.verdict
    rows = [
        (each.name, each.regions, f"{each.ms:.4g}", "estimated" if each.estimated else "measured")
        for each in verdict.finalists
    ]
    show_section(["placement", ">regions", ">ms", "time is"], rows)
    tie = ", the simplest of a tie" if verdict.chosen != verdict.finalists[0].name else ""
    show(
        f"\nThe search chose {verdict.chosen!r}{tie}, for threads={verdict.threads} on"
        f" {verdict.machine}. It took {summary.seconds:.1f} s: {summary.measured} candidates were"
        f" timed, {summary.cached} were in the cache and {summary.pruned} were pruned."
    )
    for note in summary.notes:
        show(f"Note: {note}.")
