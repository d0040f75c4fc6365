"""The `diagnose` command, and its exit statuses."""

import io
import sys
from typing import Annotated

import typer

from batchscope import __version__
from batchscope.cli import bench
from batchscope.cli.analyze import analyze
from batchscope.cli.calibrate import calibrate
from batchscope.cli.compare import compare
from batchscope.cli.generate import generate
from batchscope.cli.init import init
from batchscope.cli.report import report
from batchscope.cli.serve import serve
from batchscope.cli.sweep import sweep
from batchscope.cli.tune import tune
from batchscope.errors import BatchscopeError, as_our_errors
from batchscope.terminal import notify, termination_as_interrupt

_INTERRUPTED = 130

# Plain help: rich's tables cut long flags short in an 80-column terminal.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (sweep, analyze, report, compare, tune, calibrate, serve, generate, init):
    app.command()(_command)
app.command(context_settings=bench.CONTEXT)(bench.bench)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"batchscope {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find the limit that starves an LLM server's batch, and the setting that lifts it."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    try:
        with termination_as_interrupt(), as_our_errors():
            app(prog_name="diagnose")
    except BatchscopeError as error:
        notify(f"error: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
