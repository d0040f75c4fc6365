"""Name the runs of a comparison, and write it out."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchscope.analysis.compare import page
from batchscope.analysis.compare.comparison import Comparison
from batchscope.analysis.compare.names import against, by_settings
from batchscope.analysis.report.blocks import Block, Heading, Page, Pictures
from batchscope.analysis.report.csv_text import write_csv
from batchscope.analysis.report.subject import Subject
from batchscope.errors import InputError
from batchscope.loadgen.address import shown_name
from batchscope.records.choices import ReportFormat
from batchscope.workflows.destination import Destination
from batchscope.workflows.source_options import SourceOptions, parse_time
from batchscope.workflows.subjects import read_each_curve

FORMATS = (ReportFormat.HTML, ReportFormat.MARKDOWN, ReportFormat.CSV)
_MOST_RUNS = 12


def gather(
    sources: Sequence[str | Path | Subject],
    names: Sequence[str] | None,
    options: Sequence[SourceOptions] = (),
) -> list[Subject]:
    """With several `options`, each run has its own time, and one source may serve them all."""
    if len(options) > 1 and len(sources) not in (1, len(options)):
        raise InputError(f"Give one source for all {len(options)} times, or one for each.")
    count = max(len(sources), len(options))
    each_options = [*options] * (count // len(options)) if options else [SourceOptions()] * count
    found = [
        (source, run)
        for source, own in zip([*sources] * (count // max(1, len(sources))), each_options, strict=True)
        for run in ([source] if isinstance(source, Subject) else read_each_curve(source, own))
    ]
    if not 2 <= len(found) <= _MOST_RUNS:
        raise InputError(f"A comparison takes 2 to {_MOST_RUNS} runs, and these hold {len(found):,}.")
    if names is not None and not len(set(filter(None, names))) == len(names) == len(found):
        raise InputError(f"Give {len(found)} different names, one for each run.")
    own = _by_times(options) if len(sources) == 1 < len(options) == len(found) else _by_files(found)
    runs = [replace(run, source=name) for (_, run), name in zip(found, own, strict=True)]
    if several := next((run for run in runs if len(run.curves) > 1 or not run.findings), None):
        raise InputError(
            f"{several.source} is a tune, or holds several runs. "
            "Compare runs, or result files by their paths."
        )
    return [
        replace(run, name=name) for run, name in zip(runs, names or by_settings(runs) or own, strict=True)
    ]


def _by_times(options: Sequence[SourceOptions]) -> list[str]:
    is_in_order = len(options) == 2 and (options[0].since_s or 0) < (options[1].since_s or 0)
    return ["before", "after"] if is_in_order else [f"time {n}" for n in range(1, len(options) + 1)]


def _by_files(found: Sequence[tuple[str | Path | Subject, Subject]]) -> list[str]:
    counts = Counter(run.name for _, run in found)
    # Tools give every result one file name, so the folders must tell them apart.
    names = [
        run.name if counts[run.name] == 1 or source is run else shown_name(str(source))
        for source, run in found
    ]
    return [f"{name} #{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def parse_ranges(since: Sequence[str], until: Sequence[str], **flags: Any) -> list[SourceOptions]:
    """A time with no --until of its own lasts until the next one begins."""
    if len(until) not in (0, 1, len(since)):
        raise InputError("Give an --until for each --since, or one for the last.")
    now_s = time.time()
    starts: Sequence[str | None] = since or [None]
    ends: Sequence[str | None] = until
    if len(until) != len(starts):
        starts_s = [parse_time(each, "--since", now_s) for each in since]
        if starts_s != sorted(set(starts_s)):
            raise InputError("Give the earliest --since first, or an --until for each.")
        ends = [*starts[1:], until[0] if until else None]
    pairs = zip(starts, ends, strict=True)
    return [SourceOptions.parse(**flags, since=start, until=end, now_s=now_s) for start, end in pairs]


def write(comparison: Comparison, runs: list[Subject], to: Destination) -> None:
    to.check([file for run in runs for file in run.files])
    if to.format is ReportFormat.CSV:
        with to.open() as stream:
            write_csv(page.change_rows(comparison), stream)
        return

    from batchscope.analysis.compare.figures import draw_all  # matplotlib is slow to load

    charts = draw_all(runs)
    figures: list[Block] = [Heading("Figures"), Pictures(charts)] if charts else []
    title = against(f"{len(runs) - 1} runs" if runs[2:] else runs[1].name, runs[0].name)
    to.write_page(
        Page(f"Comparison: {title}", [*page.opening(comparison), *figures, *page.details(comparison)])
    )
