"""The flags that commands share. Those of a build are named after `partition_and_build`'s."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from byoc.cli.terminal import logging_at
from byoc.support.arguments import (
    DEFAULT_EXECUTOR,
    DEFAULT_FALLBACK,
    DEFAULT_HOST,
    DEFAULT_STRATEGY,
)
from byoc.target import parse_options

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)


def _pairs(items: tuple[str, ...], form: str) -> dict[str, str]:
    """Split at the last "=", since a name in a model may hold one."""
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = item.rpartition("=")
        if not equals:
            raise click.BadParameter(f"expected {form}, not {item!r}")
        if name in pairs:
            raise click.BadParameter(f"{name!r} is given twice")
        pairs[name] = value
    return pairs


def _shapes(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    shapes = {}
    for name, sizes in _pairs(items, "NAME=1,128").items():
        if not re.fullmatch(r"(\d{1,18}([,x]\d{1,18})*)?", sizes.replace(" ", "")):
            raise click.BadParameter(f"the sizes of {name!r} must be like 1,128, not {sizes!r}")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes


def _pins(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    return _pairs(items, "NODE=TARGET")


def _devices(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    devices: dict[str, dict[str, str]] = {}
    for item in items:
        if not re.match(r"[^:=]+:\w+=", item):
            raise click.BadParameter(f"expected NAME:KEY=VALUE, not {item!r}")
        name, options = parse_options("device", item)
        devices.setdefault(name, {}).update(options)
    return devices


def _fallback(_: click.Context, __: click.Parameter, name: str) -> str | None:
    return None if name.lower() == "none" else name


def _verbose(context: click.Context, _: click.Parameter, count: int) -> None:
    if count:  # on the root, which lasts until an error has been shown
        context.find_root().with_resource(logging_at(logging.INFO if count == 1 else logging.DEBUG))


_BUILD_FLAGS = (
    click.option(
        "-t",
        "--target",
        "targets",
        multiple=True,
        metavar="NAME[:KEY=VALUE,...]",
        help="A backend to offer nodes to. Repeat it, in order of priority.",
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_shapes,
        metavar="NAME=1,128",
        help="The shape of an input whose sizes the model leaves open.",
    ),
    click.option(
        "--pin",
        multiple=True,
        callback=_pins,
        metavar="NODE=TARGET",
        help="Put this ONNX node on this target, or fail.",
    ),
    click.option(
        "--host",
        default=DEFAULT_HOST,
        show_default=True,
        metavar="TARGET",
        help="Takes what no target takes.",
    ),
    click.option(
        "--fallback",
        default=DEFAULT_FALLBACK,
        show_default=True,
        callback=_fallback,
        metavar="TARGET",
        help="Takes what the host lacks. With 'none', the build fails instead.",
    ),
    click.option(
        "--executor",
        default=DEFAULT_EXECUTOR,
        show_default=True,
        metavar="NAME",
        help="graph, vm, aot or debug. auto is graph where it can be, and else vm.",
    ),
    click.option(
        "--strategy",
        default=DEFAULT_STRATEGY,
        show_default=True,
        metavar="NAME[:KEY=VALUE,...]",
        help="greedy goes by priority. search measures; it takes budget, timeout, threads, inputs.",
    ),
    click.option("--plan", type=FILE, help="Place the nodes as this plan says."),
    click.option("--save-plan", type=FILE, help="Write the placement here, as a plan."),
    click.option("--freeze", is_flag=True, help="Turn inputs that have defaults into constants."),
    click.option(
        "--strict", is_flag=True, help="Fail if a backend does, instead of trying the next target."
    ),
    click.option(
        "--require", metavar="TARGET", help="Fail unless it takes everything. Implies --strict."
    ),
    click.option(
        "--no-cache",
        "cache",
        flag_value=False,
        default=True,
        help="Neither read nor write the compile cache.",
    ),
    click.option(
        "--dump-ir",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Write the IR after each pass, and each backend's source.",
    ),
)

_RUN_FLAGS = (
    click.option("-i", "--inputs", type=FILE, help="An .npz file. Without it, seeded values."),
    click.option("--threads", type=int, help="How many. By default, one for each usable core."),
    click.option(
        "--device",
        "devices",
        multiple=True,
        callback=_devices,
        metavar="NAME:KEY=VALUE,...",
        help="Options for one of the model's devices.",
    ),
    click.option("--simulate", is_flag=True, help="Give each device the option simulate=true."),
)

keep_open = click.option(
    "--keep-open",
    is_flag=True,
    help="Compile for any value of the sizes that --shape leaves open, not for the inputs' alone.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
verbose = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=_verbose,
    help="Log each step, and show a plugin's traceback. Twice for more.",
)


def build_flags(command: Command) -> Command:
    return _with(_BUILD_FLAGS, command)


def run_flags(command: Command) -> Command:
    return _with(_RUN_FLAGS, command)


def _with(flags: Sequence[Callable[[Command], Command]], command: Command) -> Command:
    for flag in reversed(flags):
        command = flag(command)
    return command


def refuse_overwriting(output: str) -> None:
    """The file of this parameter must be none of the command's other files."""
    context = click.get_current_context()
    files = {p: context.params[str(p.name)] for p in context.command.params if p.type is FILE}
    flag = next(param for param in files if param.name == output)
    written = files.pop(flag)
    for other in filter(None, files.values()) if written else ():
        if _is_same_file(written, other):
            raise click.BadParameter(f"it would overwrite {other}", param=flag)


def _is_same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:  # two that are both yet to be written
        return os.path.realpath(a) == os.path.realpath(b)
