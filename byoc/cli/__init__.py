"""The `byoc` command. Each subcommand imports the compiler only if it needs it."""

import sys
from typing import Any

import click

from core_ir.errors import ByocError

try:  # which fails on any system but Linux, and so comes before the subcommands
    import json_runtime.system  # noqa: F401
except ByocError as error:
    sys.exit(f"error: {error}")

from byoc.cli.build import build, export_c
from byoc.cli.cache import cache
from byoc.cli.explain import explain
from byoc.cli.library import export_lib
from byoc.cli.plugins import new_plugin, plugins
from byoc.cli.profile import profile
from byoc.cli.run import run
from byoc.cli.terminal import show_error
from byoc.cli.verify import verify


class _ErrorReportingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ByocError as error:
            show_error(error)
            ctx.exit(1)


@click.group(
    cls=_ErrorReportingGroup,
    commands=[
        build,
        run,
        explain,
        verify,
        profile,
        export_c,
        export_lib,
        plugins,
        new_plugin,
        cache,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="byoc-compiler", message="byoc %(version)s")
def main() -> None:
    """Compile ONNX models across the backends that you bring, and run them."""
