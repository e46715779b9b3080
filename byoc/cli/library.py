"""`byoc export-lib`."""

from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

import byoc
from byoc.cli import flags
from byoc.cli.run import refuse_build_flags
from byoc.cli.terminal import show, show_json, show_table, show_warnings, working
from json_runtime.format.archive import is_artifact


@click.command("export-lib", context_settings={"default_map": {"fallback": "none"}})
@click.argument("model", type=flags.FILE, metavar="MODEL_OR_ARTIFACT")
@flags.option("-o", "--output", required=True, type=flags.FOLDER, help="The folder to write to.")
@flags.option("--name", default="model", help="The prefix of every symbol and file.")
@flags.device
@flags.build_flags
def export_lib(
    model: Path,
    output: Path,
    name: str,
    devices: dict[str, dict[str, str]],
    as_json: bool,
    **options: Any,
) -> None:
    """Write a model or an artifact as a native library, which needs no Python."""
    if is_artifact(model):
        refuse_build_flags(options)
        options = {}
    with working(f"Exporting {model.name}"):
        exported = byoc.export_lib(model, output, name=name, devices=devices, **options)
    if isinstance(exported.artifact, byoc.BuiltArtifact):
        show_warnings(exported.artifact.report.warnings)
    metadata = exported.metadata
    if as_json:
        show_json(metadata)
        return
    show_table(["file", ">size"], ((file, decimal(n)) for file, n in metadata["files"].items()))
    needs = ", ".join([metadata["architecture"], *metadata["cpu_features"]])
    show(f"\nWrote {output}. It runs on Linux, on a CPU with {needs}.")
