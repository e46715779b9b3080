"""`byoc plugins`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from byoc.cli import flags
from byoc.cli.terminal import show_json, show_table

if TYPE_CHECKING:
    from byoc.registry import Plugin


@click.command()
@flags.as_json
def plugins(as_json: bool) -> None:
    """List the installed backends, and say why any cannot be used."""
    from byoc import registry

    entries = [_entry(plugin) for plugin in registry.plugins()]
    if as_json:
        show_json(entries)
    else:
        show_table(["backend", "package", "version", "status", "options"], map(_row, entries))


def _entry(plugin: Plugin) -> dict[str, Any]:
    from byoc.support.options import describe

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


def _row(entry: dict[str, Any]) -> list[str]:
    ready = "ready, can be the host" if entry["host"] else "ready"
    options = (f"{name}: {o['type']} = {o['default']!r}" for name, o in entry["options"].items())
    return [
        entry["name"],
        entry["package"] or "(this process)",
        entry["version"] or "",
        ready if entry["available"] else f"unavailable: {entry['reason']}",
        "\n".join(options),
    ]
