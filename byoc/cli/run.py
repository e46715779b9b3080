"""`byoc run`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_table, show_warnings, working
from byoc.running.inputs import LoadOptions, read_arrays, seeded_arrays, write_arrays
from byoc.running.state import split_state
from byoc.support.timing import time_call
from core_ir.types import Array, TensorType
from json_runtime import Artifact
from json_runtime.format.archive import is_artifact
from json_runtime.format.artifact import read_artifact
from json_runtime.format.program import Input
from json_runtime.format.sizes import SizeResolver, symbols_in

_VALUES_SHOWN = 6


@click.command()
@click.argument("model", type=flags.FILE, metavar="MODEL_OR_ARTIFACT")
@flags.option("-o", "--output", type=flags.FILE, help="Save the outputs here, as an .npz file.")
@flags.run_flags
@flags.build_flags
def run(
    model: Path,
    inputs: Path | None,
    output: Path | None,
    threads: int | None,
    devices: dict[str, dict[str, str]],
    simulate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run an artifact once, or build a model and run that.

    The inputs' shapes fix the sizes that --shape leaves open. Any that are still open are 1.
    A state is read from the inputs, and saved with the outputs, under the names of its inputs.
    """
    flags.refuse_overwriting("output")
    load_options = LoadOptions.of(threads, devices, simulate)
    feeds = None if inputs is None else read_arrays(inputs)
    artifact = _read_or_build(model, feeds or {}, options)
    with load_options.load(artifact) as loaded:
        feeds = _seeded_inputs(loaded.inputs) if feeds is None else feeds
        feeds, state = split_state(loaded, feeds)
        arrays, seconds = time_call(partial(loaded.run, feeds, state=state))
        results = {spec.name: array for spec, array in zip(loaded.outputs, arrays, strict=True)}
        results.update(state or {})
    if output is not None:
        write_arrays(output, results)
    if as_json:
        outputs = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape}
            for name, array in results.items()
        ]
        show_json({"outputs": outputs, "seconds": seconds, "threads": loaded.threads})
        return
    rows = ((name, TensorType.of(array), _preview(array)) for name, array in results.items())
    show_table(["output", "type", "values"], rows)
    show(f"\nThe run on {inputs or 'seeded inputs'} took {seconds * 1e3:.2f} ms.")


def _read_or_build(model: Path, feeds: dict[str, Array], options: dict[str, Any]) -> Artifact:
    if is_artifact(model):
        refuse_build_flags(options)
        return read_artifact(model)
    from byoc.driver import configure
    from byoc.frontend.source import with_open_sizes_of_one

    build = configure(**options)
    build = build.fitted_to({name: array.shape for name, array in feeds.items()})
    if not build.strategy.plan:
        build = build.fitted_to(with_open_sizes_of_one(model, build.shapes))
    with working(f"Building {model.name}"):
        artifact = build.compile(build.read(model))
    show_warnings(artifact.report.warnings)
    return artifact


def refuse_build_flags(options: dict[str, Any]) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        is_given = context.get_parameter_source(flag.name or "") is ParameterSource.COMMANDLINE
        if is_given and flag.name in options:
            raise click.UsageError(f"{flag.opts[-1]} is for a model: an artifact is built already")


def _seeded_inputs(inputs: Sequence[Input]) -> dict[str, Array]:
    """Make seeded arrays for the inputs that have no default, with open sizes of 1."""
    ones = SizeResolver(
        dict.fromkeys(symbols_in(size for spec in inputs for size in spec.shape), 1)
    )
    return seeded_arrays({spec.name: ones.type(spec) for spec in inputs if spec.default is None})


def _preview(array: Array) -> str:
    values = array.flat[:_VALUES_SHOWN].tolist()
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
    return ", ".join(shown + ["..."] * (array.size > _VALUES_SHOWN))
