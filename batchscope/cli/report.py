"""diagnose report"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from batchscope.cli.flags import HINT_FLAGS, SOURCE_FLAGS, Json, Replace, option, takes_flags
from batchscope.records.choices import ReportFormat
from batchscope.terminal import notify


@takes_flags("source_flags", SOURCE_FLAGS)
@takes_flags("hint_flags", HINT_FLAGS)
def report(
    paths: Annotated[
        list[str],
        typer.Argument(
            help="A run folder, a tune folder, and whatever analyze reads, in any mix; - is stdin."
        ),
    ],
    out: Annotated[
        Path | None,
        option("A .html, .ipynb, .md, .csv or .json (Perfetto) file; - is stdout.", "report.html", "FILE"),
    ] = None,
    form: Annotated[
        ReportFormat | None, typer.Option("--format", help="Overrides the file's ending. On stdout it is md.")
    ] = None,
    table: Annotated[
        str | None,
        option(
            "For CSV: levels, trials, requests, iterations, samples, conversations or replicas.",
            "the first it has",
            "NAME",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, metavar="N", help="How many clients the load meant to run."),
    ] = None,
    *,
    source_flags: dict[str, Any],
    hint_flags: dict[str, Any],
    replace: Replace = False,
    as_json: Json = False,
) -> None:
    """Write one page to attach: the verdict, then the figures. Or export the data.

    Example: diagnose report runs/before --out report.html
    """
    import msgspec

    from batchscope.perf.hints import Hints
    from batchscope.workflows import report as workflow
    from batchscope.workflows.destination import SUFFIXES, Destination
    from batchscope.workflows.source_options import SourceOptions
    from batchscope.workflows.subjects import read_subject

    usual = form or (ReportFormat.CSV if table else ReportFormat.HTML)
    out = out or Path(next(f"report{suffix}" for suffix, each in SUFFIXES.items() if each is usual))
    to = Destination.choose(out, usual if table and str(out) == "-" else form, replace=replace)
    to.check_beside_json(as_json)
    part = {name: source_flags.get(name) for name in ("since", "until", "label")}
    sources = workflow.Sources(paths, {"concurrency": concurrency, **part, **hint_flags})
    workflow.check(sources, to, table)
    subject = read_subject(
        paths, concurrency, options=SourceOptions.parse(**source_flags), hints=Hints.parse(**hint_flags)
    )
    figures = workflow.write(subject, sources, to, table)
    if as_json:
        result = {
            "report": str(to.path),
            "format": to.format,
            "figures": figures,
            "findings": subject.findings,
        }
        print(json.dumps(msgspec.to_builtins(result | {"simulated": subject.simulated}), indent=2))
    elif to.path:
        notify(f"Wrote {to.path}" + f", with these figures: {', '.join(figures)}" * bool(figures) + ".")
