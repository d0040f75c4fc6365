"""diagnose analyze"""

from pathlib import Path
from typing import Annotated

import typer

from batchscope.cli.flags import Json
from batchscope.terminal import notify


def analyze(
    paths: Annotated[list[Path], typer.Argument(help="Logs, folders of logs, or a run folder; - is stdin.")],
    as_json: Json = False,
) -> None:
    """Name the limit that binds, from an iteration log or a run folder.

    Example: diagnose analyze triton.log
    """
    from batchscope.cli.output import print_json, print_text
    from batchscope.workflows import analyze as workflow

    analysis = workflow.analyze(paths)
    for file in analysis.files:
        notify(f"{file.source}: lines read {file.lines_read:,}, skipped {file.lines_skipped:,}")
    (print_json if as_json else print_text)(analysis)
