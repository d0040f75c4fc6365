"""Print a diagnosis on stdout."""

import json
import shutil

import msgspec

from batchscope.analysis.render import render_finding, render_levels
from batchscope.workflows.analyze import Analysis

_WIDEST = 110


def print_json(analysis: Analysis, **extra: object) -> None:
    levels = {} if analysis.levels is None else {"levels": analysis.levels}
    result = {**levels, "findings": analysis.findings, "simulated": analysis.simulated, **extra}
    print(json.dumps(msgspec.to_builtins(result), indent=2))


def print_text(analysis: Analysis) -> None:
    width = max(60, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
    parts = [render_levels(analysis.levels)] if analysis.levels else []
    print("\n\n".join(parts + [render_finding(finding, width) for finding in analysis.findings]))
