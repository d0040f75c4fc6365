"""diagnose analyze"""

import contextlib
import difflib
import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from batchscope.cli.flags import HINT_FLAGS, SOURCE_FLAGS, Json, Verbose, option, takes_flags
from batchscope.errors import GATE_FAILED, InputError
from batchscope.records.finding import Cause, Finding
from batchscope.terminal import notify

_INTERVAL_S = 2.0
_LONGEST_S = 1e9


@takes_flags("source_flags", SOURCE_FLAGS)
@takes_flags("hint_flags", HINT_FLAGS)
def analyze(
    paths: Annotated[
        list[str],
        typer.Argument(
            help="Logs, metrics, configs, tables, folders, a run, metrics URLs or a Prometheus; - is stdin."
        ),
    ],
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, metavar="N", help="How many clients the load meant to run."),
    ] = None,
    *,
    source_flags: dict[str, Any],
    hint_flags: dict[str, Any],
    fail_on: Annotated[
        list[str] | None, option("Exit 1 if any finding has one of these causes.", None, "CAUSE,...")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep reading, and report each change.")
    ] = False,
    interval: Annotated[float | None, option("With --follow, seconds between readings.", "2", "S")] = None,
    duration: Annotated[
        float | None, option("With --follow, stop after this many seconds.", None, "S")
    ] = None,
    export_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, metavar="N", help="With --follow, serve the findings as Prometheus metrics."
        ),
    ] = None,
    export_host: Annotated[str | None, option("The address to serve them on.", "127.0.0.1", "HOST")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Name the limit that binds, from whatever you have of a server.

    Example: diagnose analyze server.log launch.sh
    """
    gate = _parse_causes(fail_on or [])
    for name, seconds in (("--interval", interval), ("--duration", duration)):
        if seconds is not None and not follow:
            raise InputError(f"{name} needs --follow.")
        if seconds is not None and not 0 < seconds < _LONGEST_S:
            raise InputError(f"{name} must be a number of seconds above 0, not {seconds:g}.")
    for is_wrong, message in (
        (export_port is not None and not follow, "--export-port needs --follow."),
        (export_host is not None and export_port is None, "--export-host needs --export-port."),
        (export_host == "", "--export-host must be an address, such as 127.0.0.1 or 0.0.0.0."),
        (follow and "until" in source_flags, "--follow goes on from now. Leave out --until."),
    ):
        if is_wrong:
            raise InputError(message)

    from batchscope.cli.output import print_finding, print_json, print_line_counts, print_text
    from batchscope.perf.hints import Hints
    from batchscope.workflows.source_options import SourceOptions

    hints, options, ended_by = Hints.parse(**hint_flags), SourceOptions.parse(**source_flags), None
    if follow:
        from batchscope.workflows import follow as watcher
        from batchscope.workflows.exporter import exporting

        def report(finding: Finding) -> None:
            print_finding(finding, f"{datetime.now():%H:%M:%S} ", sys.stderr if as_json else sys.stdout)

        with contextlib.ExitStack() as stack:
            exporter = (
                None
                if export_port is None
                else stack.enter_context(exporting(export_host or "127.0.0.1", export_port))
            )
            watch = watcher.Watch(
                interval or _INTERVAL_S, duration, concurrency, gate, options, hints, exporter
            )
            outcome = watcher.follow(paths, watch, report)
        analysis, ended_by = outcome.analysis, outcome.ended_by
    else:
        from batchscope.workflows import analyze as workflow

        analysis = workflow.analyze(paths, concurrency, options, hints)
    print_line_counts(analysis)
    if as_json:
        inputs = [
            {"source": file.source, "lines_read": file.lines_read, "lines_skipped": file.lines_skipped}
            for file in analysis.files
        ]
        print_json(analysis, inputs=inputs)
    else:
        print_text(analysis, verbose=verbose)
    if ended_by:
        raise ended_by
    if tripped := [finding.cause for finding in analysis.findings if finding.cause in gate]:
        notify(f"--fail-on: found {', '.join(dict.fromkeys(tripped))}")
        raise typer.Exit(GATE_FAILED)


def _parse_causes(lists: list[str]) -> set[Cause]:
    names = [name.strip() for text in lists for name in text.split(",")]
    known = [cause.value for cause in Cause]
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The causes are {', '.join(known)}."
            raise InputError(f"--fail-on: {name!r} is not a cause. {hint}")
    return set(map(Cause, names))
