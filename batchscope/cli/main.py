"""The `diagnose` command, and its exit statuses."""

import io
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from batchscope import __version__
from batchscope.cli import bench
from batchscope.cli.analyze import analyze
from batchscope.cli.calibrate import calibrate
from batchscope.cli.compare import compare
from batchscope.cli.generate import generate
from batchscope.cli.init import init
from batchscope.cli.plan import plan
from batchscope.cli.report import report
from batchscope.cli.serve import serve
from batchscope.cli.sweep import sweep
from batchscope.cli.tune import tune
from batchscope.errors import BatchscopeError, InputError, as_our_errors
from batchscope.signals import termination_as_interrupt
from batchscope.terminal import notify

_INTERRUPTED = 130


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser would keep a repeated flag's last value, and drop the others."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            has_one_meaning = getattr(flag, "is_flag", False) and not flag.secondary_opts
            if count > 1 and not (flag.multiple or has_one_meaning or ctx.resilient_parsing):
                hint = ", with commas between its values" * ("," in (flag.metavar or ""))
                names = " or ".join(flag.opts + flag.secondary_opts)
                raise InputError(f"{names} is given {count} times. Give it once{hint}.")
        return super().parse_args(ctx, args)


# Plain help: rich's tables cut long flags short in an 80-column terminal.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (sweep, analyze, plan, report, compare, tune, calibrate, serve, generate, init):
    app.command(cls=_Command)(_command)
app.command(cls=_Command, context_settings=bench.CONTEXT)(bench.bench)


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
