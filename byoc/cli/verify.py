"""`byoc verify`."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import byoc
from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_section, show_table, show_warnings, working
from byoc.running.comparison import Verdict, worst

if TYPE_CHECKING:
    from byoc.tools.verify import Finding, Verification


@click.command()
@click.argument("model", type=flags.FILE)
@flags.run_flags
@flags.keep_open
@flags.option("--seed", type=click.IntRange(min=0), default=0, help="For other seeded values.")
@flags.option(
    "--reference",
    type=click.Choice(["auto", "onnxruntime", "evaluator"]),
    default="auto",
    help="What to compare with. auto is onnxruntime where that can run the model.",
)
@flags.option(
    "-o",
    "--reproducers",
    type=flags.FOLDER,
    default="reproducers",
    metavar="DIR",
    help="Each fault gets a new folder in here, with a model, its inputs and a test.",
)
@flags.option(
    "--timeout",
    type=float,
    default=300,
    metavar="SECONDS",
    help="A build and run that takes longer is a hang.",
)
@flags.build_flags
def verify(model: Path, as_json: bool, **options: Any) -> None:
    """Check MODEL's results against a reference, and narrow a fault down to its node."""
    with working(f"Verifying {model.name}"):
        result = byoc.verify(model, **options)
    show_warnings(result.warnings)
    if as_json:
        show_json(result.to_dict())
    else:
        _show_verification(result)
    click.get_current_context().exit(0 if result.passed else 1)


def _show_verification(result: Verification) -> None:
    numbers = [">error", ">tolerance"]
    show_table(["target", "regions", *numbers], _target_rows(result))
    rows = ((name, v.status, *_error_cells(v)) for name, v in result.outputs.items())
    show_section(["output", "is", *numbers], rows)
    for finding in result.findings:
        show(f"\n{finding}{_reproducer_hint(finding)}")
    verdicts = [*result.outputs.values(), *(region.verdict for region in result.regions)]
    if any(verdict.status == "rounding" for verdict in verdicts):
        show("\nWhere it says rounding, the reference moves as much when its floats are nudged.")
    inputs = ", ".join(f"{name} {type_}" for name, type_ in result.inputs.items())
    outcome = "Passed" if result.passed else "Failed"
    show(f"\n{outcome} against {result.reference}. Inputs: {inputs or 'none'}.")


def _target_rows(result: Verification) -> Iterator[tuple[str, ...]]:
    by_target: dict[str, list[Verdict]] = defaultdict(list)
    for region in result.regions:
        by_target[region.target].append(region.verdict)
    for target, verdicts in by_target.items():
        counts = Counter(verdict.status for verdict in verdicts)
        largest = worst(verdicts)
        yield (
            target,
            ", ".join(f"{n} {status}" for status, n in counts.items()),
            *_error_cells(largest),
        )


def _error_cells(verdict: Verdict) -> list[str]:
    return ["" if x is None else f"{x:.1e}" for x in (verdict.error, verdict.tolerance)]


def _reproducer_hint(finding: Finding) -> str:
    if finding.reproducer is None:
        return ""
    doubt = "" if finding.reproduces else ", though its model did not fail when it was read back"
    return f"\nTo reproduce it{doubt}:\n    pytest {shlex.quote(str(finding.reproducer))}"
