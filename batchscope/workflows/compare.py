"""Name the runs of a comparison, and write it out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from batchscope.analysis.compare import page
from batchscope.analysis.compare.comparison import Comparison
from batchscope.analysis.report.blocks import Block, Heading, Page, Pictures
from batchscope.analysis.report.csv_text import write_csv
from batchscope.analysis.report.subject import Subject
from batchscope.errors import InputError
from batchscope.loadgen.address import shown_name
from batchscope.records.choices import ReportFormat
from batchscope.workflows.destination import Destination
from batchscope.workflows.subjects import read_each_curve

FORMATS = (ReportFormat.HTML, ReportFormat.MARKDOWN, ReportFormat.CSV)
_MOST_RUNS = 12


def gather(
    sources: Sequence[str | Path | Subject], names: Sequence[str] | None, key_variable: str | None = None
) -> list[Subject]:
    found = [
        (source, run)
        for source in sources
        for run in ([source] if isinstance(source, Subject) else read_each_curve(source, key_variable))
    ]
    if not 2 <= len(found) <= _MOST_RUNS:
        raise InputError(f"A comparison takes 2 to {_MOST_RUNS} runs, and these hold {len(found):,}.")
    if names is None:
        counts = Counter(run.name for _, run in found)
        # Tools give every result one file name, so the folders must tell them apart.
        names = [
            run.name if counts[run.name] == 1 or source is run else shown_name(str(source))
            for source, run in found
        ]
        names = [
            f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)
        ]
    elif len(set(filter(None, names))) != len(found) or len(names) != len(found):
        raise InputError(f"Give {len(found)} different names, one for each run.")
    runs = [replace(run, name=name) for (_, run), name in zip(found, names, strict=True)]
    if several := next((run for run in runs if len(run.curves) > 1 or not run.findings), None):
        raise InputError(
            f"{several.name} is a tune, or holds several runs. Compare runs, or result files by their paths."
        )
    return runs


def write(comparison: Comparison, runs: list[Subject], to: Destination) -> None:
    to.check([file for run in runs for file in run.files])
    if to.format is ReportFormat.CSV:
        with to.open() as stream:
            write_csv(page.change_rows(comparison), stream)
        return

    from batchscope.analysis.compare.figures import draw_all  # matplotlib is slow to load

    charts = draw_all(runs)
    figures: list[Block] = [Heading("Figures"), Pictures(charts)] if charts else []
    title = f"{', '.join(run.name for run in runs[1:])} against {runs[0].name}"
    to.write_page(
        Page(f"Comparison: {title}", [*page.opening(comparison), *figures, *page.details(comparison)])
    )
