"""Print a diagnosis."""

import json
import shutil
from pathlib import Path
from typing import TextIO

import msgspec

from batchscope.analysis.render import render_finding, render_levels
from batchscope.records.finding import Finding
from batchscope.terminal import notify, printable
from batchscope.workflows.analyze import Analysis

_WIDEST = 110
_MOST_UNREAD_NAMED = 5


def print_json(analysis: Analysis, **extra: object) -> None:
    levels = {} if analysis.levels is None else {"levels": analysis.levels}
    extra |= {"search": analysis.found} if analysis.found else {}
    result = {**levels, "findings": analysis.findings, "simulated": analysis.simulated, **extra}
    print(json.dumps(msgspec.to_builtins(result), indent=2))


def print_text(analysis: Analysis) -> None:
    parts = [render_levels(analysis.levels)] if analysis.levels else []
    parts += [analysis.found.summary] if analysis.found else []
    print("\n\n".join(parts + [render_finding(finding, terminal_width()) for finding in analysis.findings]))


def print_sweep(caption: str, analysis: Analysis, folder: Path) -> None:
    print(printable(f"\n{caption}\n"))
    print_text(analysis)
    print(printable(f"\nRun folder: {folder}"), flush=True)


def print_finding(finding: Finding, lead: str, stream: TextIO) -> None:
    print(f"{lead}{render_finding(finding, terminal_width())}\n", file=stream, flush=True)


def print_line_counts(analysis: Analysis) -> None:
    """A folder may hold many files that say nothing, and those share a line."""
    unread = [file for file in analysis.files if not file.lines_read and not file.problems]
    unread = unread if len(unread) > _MOST_UNREAD_NAMED else []
    for file in analysis.files:
        if file not in unread:
            problems = "".join(f"; {problem}" for problem in file.problems[:3])
            notify(f"{file.source}: lines read {file.lines_read:,}, skipped {file.lines_skipped:,}{problems}")
    if unread:
        notify(
            f"{len(unread):,} other files: lines read 0, skipped "
            f"{sum(file.lines_skipped for file in unread):,}"
        )


def terminal_width() -> int:
    return max(60, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
