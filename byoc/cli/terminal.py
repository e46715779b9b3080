"""All that touches the terminal. Results go to standard output, and the rest to standard error."""

import json
import logging
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

import byoc
from byoc.support import progress

_PIPED_WIDTH = 120

log = logging.getLogger(__name__)


def printable(text: object) -> str:
    """Escape control characters, so that a model's names cannot move the cursor or set colours."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def console(*, stderr: bool = False) -> Console:
    """Make a console that reads no markup, so that names stay text."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def show(text: str) -> None:
    console().print(printable(text), soft_wrap=True)


def show_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2, default=repr))


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table. A header that starts with ">" is that of a column of numbers."""
    columns = [
        Column(h.lstrip(">"), justify="right" if h[0] == ">" else "left", overflow="fold")
        for h in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    terminal = console()
    with terminal.capture() as drawn:
        terminal.print(table)
    click.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def show_section(
    headers: Iterable[str],
    rows: Iterable[Iterable[object]],
    most: int | None = None,
    rest: str = "",
) -> None:
    """Print a blank line and a table, if it has rows. `rest` ends the note on any beyond `most`."""
    rows = list(rows)
    if shown := rows[:most]:
        show("")
        show_table(headers, shown)
    if count := len(rows) - len(shown):
        show(f"... and {count} more{rest}.")


def show_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        _show_on_stderr("warning", "bold yellow", message)


def show_error(error: Exception) -> None:
    if error.__cause__ is not None:
        log.info("%s", "".join(traceback.format_exception(error.__cause__)).rstrip())
    _show_on_stderr("error", "bold red", str(error))


def _show_on_stderr(label: str, style: str, message: str) -> None:
    text = Text.assemble((f"{label}: ", style), printable(message))
    console(stderr=True).print(text, soft_wrap=True)


@contextmanager
def working(title: str) -> Iterator[None]:
    """Show progress, and no warning: the command shows those that its result lists."""
    with _progress_bar(title), warnings.catch_warnings(action="ignore", category=byoc.ByocWarning):
        yield


@contextmanager
def _progress_bar(title: str) -> Iterator[None]:
    """Show a progress bar while the work lasts, if standard error is a terminal."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(
        *columns,
        BarColumn(),
        TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task(printable(title), total=None)

    def listener(doing: str, done: int, total: int) -> None:
        description = printable(f"{title}: {doing} {done}/{total}")
        # A bar that is full would count as finished, and stop its clock.
        bar.update(task, description=description, completed=done, total=total + 1)

    with bar, progress.listening(listener):
        yield


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        where = progress.current_scope() or record.name
        line = f"{record.relativeCreated / 1e3:7.2f}s [{where}] {record.getMessage()}"
        click.echo(printable(line), file=sys.stderr)


@contextmanager
def logging_at(level: int) -> Iterator[None]:
    """Show the log lines of the compiler and its plugins, each with its context."""
    root, handler = logging.getLogger(), _LogHandler()
    before = root.level
    root.addHandler(handler)
    root.setLevel(level)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(before)
