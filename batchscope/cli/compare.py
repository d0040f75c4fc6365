"""diagnose compare"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import ACCESS_FLAGS, Json, Replace, option, takes_flags
from batchscope.errors import GATE_FAILED
from batchscope.terminal import notify


@takes_flags("access_flags", ACCESS_FLAGS)
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(
            help="Runs, load tools' results, logs, folders, or a Prometheus. The first is the baseline."
        ),
    ],
    names: Annotated[
        str | None, option("What to call them.", "the setting that differs", "NAME,NAME,...")
    ] = None,
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression", help="Exit 1 if a run is worse by more than the noise and the tolerance."
        ),
    ] = False,
    tolerance: Annotated[
        str | None,
        option(
            "Bounds, as in throughput=10%,ttft=20%. Turns the gate on.",
            "throughput=5%,goodput=5%,ttft=25%,itl=10%,latency=10%",
            "LIST",
        ),
    ] = None,
    out: Annotated[
        Path | None, option("Also write a .html, .md or .csv file; - is Markdown on stdout.", None, "FILE")
    ] = None,
    replace: Replace = False,
    since: Annotated[
        list[str] | None,
        option("Where a run's time begins. Repeat it, to compare times of one source.", None, "TIME"),
    ] = None,
    until: Annotated[list[str] | None, option("Where each ends.", "where the next begins", "TIME")] = None,
    *,
    access_flags: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Set runs side by side: what differs, and whether by more than the noise.

    Example: diagnose compare runs/before runs/after --out fix.html
    """
    import msgspec

    from batchscope.analysis.compare import comparison, gate, page
    from batchscope.analysis.report.text import to_text
    from batchscope.cli.output import terminal_width
    from batchscope.workflows import compare as workflow
    from batchscope.workflows.destination import Destination

    usual: gate.Tolerances | None = {} if fail_on_regression else None
    tolerances = usual if tolerance is None else gate.parse_tolerances(tolerance)
    to = out and Destination.choose(out, None, workflow.FORMATS, replace=replace)
    if to:
        to.check(runs)
        to.check_beside_json(as_json)
    called = None if names is None else [name.strip() for name in names.split(",")]
    subjects = workflow.gather(runs, called, workflow.parse_ranges(since or [], until or [], **access_flags))
    result = comparison.compare(subjects, tolerances)
    if to:
        workflow.write(result, subjects, to)
    if as_json:
        print(json.dumps(msgspec.to_builtins(result), indent=2))
    elif not to or to.path:
        print(to_text(page.opening(result) + page.details(result), terminal_width()))
    if to and to.path:
        notify(f"Wrote {to.path}.")
    if result.regressions:
        notify("\n".join(f"Regression: {each}." for each in result.regressions))
        raise typer.Exit(GATE_FAILED)
