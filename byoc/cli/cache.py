"""`byoc cache`."""

from dataclasses import asdict

import click
from rich.filesize import decimal

from byoc.cache import cache_folder
from byoc.cache import disk as upkeep
from byoc.cli import flags
from byoc.cli.terminal import show, show_json, show_table


@click.group()
def cache() -> None:
    """Look at the cache of compiled code and measurements, or empty it."""


@cache.command()
@flags.as_json
def info(as_json: bool) -> None:
    """Show where the cache is, and what it holds."""
    parts, limit = upkeep.usage(), upkeep.size_limit()
    total = sum(part.bytes for part in parts.values())
    if as_json:
        listed = {name: asdict(part) for name, part in parts.items()}
        show_json({"folder": str(cache_folder()), "bytes": total, "limit": limit, "parts": listed})
        return
    if parts:
        rows = [(name, part.files, decimal(part.bytes)) for name, part in parts.items()]
        show_table(["part", ">files", ">size"], rows)
        show("")
    show(f"{cache_folder()} holds {decimal(total)} of at most {decimal(limit)}.")


@cache.command()
def clear() -> None:
    """Remove all that the cache holds, measurements included."""
    total = sum(part.bytes for part in upkeep.usage().values())
    upkeep.clear()
    show(f"Removed {decimal(total)} from {cache_folder()}.")
