"""The flags that commands share. Those of a build are named after `partition_and_build`'s."""

import logging
import os
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, TypeAlias

import click

from byoc.cli.terminal import logging_at
from byoc.support import arguments
from byoc.target import parse_options

Flag: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def option(*names: str, **settings: Any) -> Flag:
    """Declare a flag. The help shows its default, if it takes a value and has one."""
    shows_default = "default" in settings and "flag_value" not in settings
    return click.option(*names, show_default=shows_default, **settings)


def _parse_pairs(items: tuple[str, ...], form: str) -> dict[str, str]:
    """Parse NAME=VALUE items. They split at the last "=", since a model's name may hold one."""
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = item.rpartition("=")
        if not equals:
            raise click.BadParameter(f"expected {form}, not {item!r}")
        if name in pairs:
            raise click.BadParameter(f"{name!r} is given twice")
        pairs[name] = value
    return pairs


def _parse_shapes(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    shapes = {}
    for name, sizes in _parse_pairs(items, "NAME=1,128").items():
        if not re.fullmatch(r"(\d{1,18}([,x]\d{1,18})*)?", sizes.replace(" ", "")):
            raise click.BadParameter(f"the sizes of {name!r} must be like 1,128, not {sizes!r}")
        shapes[name] = tuple(map(int, re.findall(r"\d+", sizes)))
    return shapes


def _parse_pins(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    return _parse_pairs(items, "NODE=TARGET")


def _parse_state(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    return _parse_pairs(items, "INPUT=OUTPUT")


def _parse_devices(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> object:
    devices: dict[str, dict[str, str]] = {}
    for item in items:
        if not re.match(r"[^:=]+:\w+=", item):
            raise click.BadParameter(f"expected NAME:KEY=VALUE, not {item!r}")
        name, options = parse_options("device", item)
        devices.setdefault(name, {}).update(options)
    return devices


def _parse_fallback(_: click.Context, __: click.Parameter, name: str) -> str | None:
    return None if name.lower() == "none" else name


def _start_logging(context: click.Context, _: click.Parameter, count: int) -> None:
    if count:  # on the root, which lasts until an error has been shown
        context.find_root().with_resource(logging_at(logging.INFO if count == 1 else logging.DEBUG))


def _stacked(*flags: Flag) -> Flag:
    """Join flags into one decorator, which lists them in this order."""
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


keep_open = option(
    "--keep-open",
    is_flag=True,
    help="Compile for any value of the sizes that --shape leaves open, not for the inputs' alone.",
)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON instead.")
device = option(
    "--device",
    "devices",
    multiple=True,
    callback=_parse_devices,
    metavar="NAME:KEY=VALUE,...",
    help="Options for one of the model's devices.",
)

build_flags = _stacked(
    option(
        "-t",
        "--target",
        "targets",
        multiple=True,
        metavar="NAME[:KEY=VALUE,...]",
        help="A backend to offer nodes to. Repeat it, in order of priority.",
    ),
    option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="NAME=1,128",
        help="The shape of an input whose sizes the model leaves open.",
    ),
    option(
        "--state",
        multiple=True,
        callback=_parse_state,
        metavar="INPUT=OUTPUT",
        help="An input that is the last run's output. * matches any text.",
    ),
    option(
        "--pin",
        multiple=True,
        callback=_parse_pins,
        metavar="NODE=TARGET",
        help="Put this ONNX node on this target, or fail.",
    ),
    option(
        "--host",
        default=arguments.DEFAULT_HOST,
        metavar="TARGET",
        help="Takes what no target takes.",
    ),
    option(
        "--fallback",
        default=arguments.DEFAULT_FALLBACK,
        callback=_parse_fallback,
        metavar="TARGET",
        help="Takes what the host lacks. With 'none', the build fails instead.",
    ),
    option(
        "--executor",
        default=arguments.DEFAULT_EXECUTOR,
        metavar="NAME",
        help="graph, vm, aot or debug. auto is graph where it can be, and else vm.",
    ),
    option(
        "--strategy",
        default=arguments.DEFAULT_STRATEGY,
        metavar="NAME[:KEY=VALUE,...]",
        help="greedy goes by priority. search measures; it takes budget, timeout, threads, inputs.",
    ),
    option("--plan", type=FILE, help="Place the nodes as this plan says."),
    option("--save-plan", type=FILE, help="Write the placement here, as a plan."),
    option("--freeze", is_flag=True, help="Turn inputs that have defaults into constants."),
    option(
        "--rounding",
        default=arguments.DEFAULT_ROUNDING,
        metavar="NAME",
        help="onnx, or tflite: quantised ops then give TensorFlow Lite's bits, in integers alone.",
    ),
    option(
        "--strict", is_flag=True, help="Fail if a backend does, instead of trying the next target."
    ),
    option(
        "--require", metavar="TARGET", help="Fail unless it takes everything. Implies --strict."
    ),
    option(
        "--no-cache",
        "cache",
        flag_value=False,
        default=True,
        help="Neither read nor write the compile cache.",
    ),
    option(
        "--dump-ir",
        type=FOLDER,
        metavar="DIR",
        help="Write the IR after each pass, and each backend's source.",
    ),
    as_json,
    option(
        "-v",
        "--verbose",
        count=True,
        expose_value=False,
        callback=_start_logging,
        help="Log each step, and show a plugin's traceback. Twice for more.",
    ),
)

run_flags = _stacked(
    option("-i", "--inputs", type=FILE, help="An .npz file. Without it, seeded values."),
    option("--threads", type=int, help="How many. By default, one for each usable core."),
    device,
    option("--simulate", is_flag=True, help="Give each device the option simulate=true."),
)


def refuse_overwriting(output: str) -> None:
    """Raise if the file of this parameter is also another of the command's files."""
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
