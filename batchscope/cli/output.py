"""Print a diagnosis."""

import json
import shutil
from pathlib import Path
from typing import TextIO

import msgspec

from batchscope.analysis.report.conversations import conversation_blocks
from batchscope.analysis.report.fleet import fleet_blocks
from batchscope.analysis.report.terminal import render_finding, render_levels
from batchscope.analysis.report.text import to_text
from batchscope.records.finding import Finding
from batchscope.terminal import notify, printable
from batchscope.workflows.analyze import Analysis

_WIDEST = 110
_MOST_UNREAD_NAMED = 5


def print_json(analysis: Analysis, **extra: object) -> None:
    levels = {} if analysis.levels is None else {"levels": analysis.levels}
    extra |= {"search": analysis.found} if analysis.found else {}
    extra |= {"imported": analysis.imported} if analysis.imported else {}
    result = {
        **levels,
        "findings": analysis.findings,
        "replicas": analysis.overview.replicas,
        "timeline": analysis.overview.timeline,
        "breakdown": analysis.breakdown,
        "simulated": analysis.simulated,
        **extra,
    }
    print(json.dumps(msgspec.to_builtins(result), indent=2))


def print_text(analysis: Analysis, *, verbose: bool = False) -> None:
    runs = analysis.imported
    is_imported = any(run.levels is analysis.levels for run in runs)
    parts = [render_levels(analysis.levels)] if analysis.levels and not is_imported else []
    for number, run in enumerate(runs, 1):
        caption = f"Curve {number}: " * (len(runs) > 1) + ", ".join(
            filter(None, [run.tool, run.model, run.source])
        )
        parts.append(f"{printable(caption)}\n{render_levels(run.levels)}")
    parts += [analysis.found.summary] if analysis.found else []
    blocks = conversation_blocks(analysis.levels or []) + fleet_blocks(
        analysis.overview, is_brief=not verbose
    )
    parts += filter(None, [to_text(blocks, terminal_width())])
    parts += [render_finding(finding, terminal_width(), verbose=verbose) for finding in analysis.findings]
    print("\n\n".join(parts))


def print_sweep(caption: str, analysis: Analysis, folder: Path, *, verbose: bool = False) -> None:
    print(printable(f"\n{caption}\n"))
    print_text(analysis, verbose=verbose)
    print(printable(f"\nRun folder: {folder}"), flush=True)


def print_finding(finding: Finding, lead: str, stream: TextIO) -> None:
    print(f"{lead}{render_finding(finding, terminal_width())}\n", file=stream, flush=True)


def print_line_counts(analysis: Analysis) -> None:
    """A folder may hold many files that say nothing, and those share a line."""
    beside = [file for file in analysis.files if file.left_out and not (file.lines_read or file.problems)]
    files = [file for file in analysis.files if file not in beside]
    unread = [file for file in files if not file.is_read and not file.problems]
    unread = unread if len(unread) > _MOST_UNREAD_NAMED else []
    for file in files:
        if file not in unread:
            problems = "".join(f"; {problem}" for problem in file.problems[:3])
            notify(f"{file.source}: {file.describe_reading()}{problems}")
    if beside and analysis.imported:
        notify(f"Left out, as by-products of a load tool: {len(beside):,} of {len(analysis.files):,} files")
    elif beside:
        notify(f"{beside[0].source} is left out: {beside[0].left_out}")
    if unread:
        notify(
            f"{len(unread):,} other files: lines read 0, skipped "
            f"{sum(file.lines_skipped for file in unread):,}"
        )


def terminal_width() -> int:
    return max(60, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
