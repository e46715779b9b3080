"""`byoc plugins` and `byoc new-plugin`: list the installed backends, or scaffold one."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_table
from byoc.support.templates import render_templates
from core_ir.errors import OptionError
from json_runtime.native import C_FOLDER, c_headers

if TYPE_CHECKING:
    from byoc.registry import Plugin

_TEMPLATES = Path(__file__).with_name("templates")


@click.command()
@flags.as_json
def plugins(as_json: bool) -> None:
    """List the installed backends, and say why any cannot be used."""
    from byoc import registry

    entries = [_plugin_json(plugin) for plugin in registry.plugins()]
    if as_json:
        show_json(entries)
    else:
        show_table(["backend", "package", "version", "status", "options"], map(_table_row, entries))


def _plugin_json(plugin: Plugin) -> dict[str, Any]:
    from json_runtime.plugin.options import describe

    backend, reason = plugin.backend, plugin.why_unusable()
    options = describe(backend.Options) if backend else ()
    return {
        "name": plugin.name,
        "package": plugin.package,
        "version": plugin.version,
        "available": not reason,
        "reason": reason,
        "host": bool(backend and backend.host_runtime),
        "options": {o.name: {"type": o.type, "default": o.default} for o in options},
    }


def _table_row(entry: dict[str, Any]) -> list[str]:
    ready = "ready, can be the host" if entry["host"] else "ready"
    options = (f"{name}: {o['type']} = {o['default']!r}" for name, o in entry["options"].items())
    return [
        entry["name"],
        entry["package"] or "(this process)",
        entry["version"] or "",
        ready if entry["available"] else f"unavailable: {entry['reason']}",
        "\n".join(options),
    ]


@click.command("new-plugin")
@click.argument("name")
@flags.option(
    "--kind",
    type=click.Choice(["json", "c", "json-c"]),
    default="json",
    help="A JSON graph with kernels in Python, calls of a C library, or a JSON graph run by C.",
)
@flags.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The package's root.  [default: byoc-NAME]",
)
def new_plugin(name: str, kind: str, output: Path | None) -> None:
    """Write an installable package with a working backend called NAME."""
    _check_name(name)
    root = output or Path(f"byoc-{name}")
    files = {root / path: text for path, text in _render_templates(name, kind).items()}
    try:
        if existing := [path for path in files if path.exists()]:
            raise OptionError(f"{existing[0]} exists already: choose another folder with -o")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            show(f"Wrote {path}")
    except OSError as error:
        raise OptionError(f"cannot write {error.filename or root}: {error.strerror}") from None
    show(f"\nNext:\n    cd {shlex.quote(str(root))}\n    pip install -e '.[test]'\n    pytest")


def _check_name(name: str) -> None:
    """Check that a backend's name is free, and is valid in Python, in C and on PyPI."""
    from byoc import registry

    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
        raise OptionError(
            f"cannot call a backend {name!r}: use ASCII letters and digits, starting with a letter,"
            " with single underscores between them"
        )
    ours = [p.name for p in registry.plugins() if p.package == registry.DISTRIBUTION]
    if name.lower() in ours or f"byoc-{name.lower()}" == registry.DISTRIBUTION:
        raise OptionError(f"the name {name!r} is taken by {registry.DISTRIBUTION}")


def _render_templates(name: str, kind: str) -> dict[Path, str]:
    """Fill in a scaffold's templates, by path. A common one and the kind's are joined."""
    capitalised = "".join(word.capitalize() for word in name.split("_"))
    files: dict[Path, str] = {}
    for folder in (_TEMPLATES / "common", _TEMPLATES / kind):
        for path, text in render_templates(folder, name=name, Name=capitalised).items():
            files[path] = files.get(path, "") + text
    if kind == "json-c":  # pip builds a package where byoc is not installed, so it gets a copy
        copied = c_headers() | {
            path.name: path.read_bytes() for path in sorted(C_FOLDER.glob("*.c"))
        }
        files |= {Path(f"byoc_{name}/byoc", file): data.decode() for file, data in copied.items()}
    return files
