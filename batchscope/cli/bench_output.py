"""Print and write benchmark runs."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

import msgspec

from batchscope.analysis.render_bench import render_runs
from batchscope.engine.iteration_log import IterationLog
from batchscope.errors import InputError
from batchscope.records.bench import BenchRun
from batchscope.records.choices import LogFormat
from batchscope.workflows.bench import Measured


def report(
    results: Iterable[Measured],
    *,
    as_json: bool,
    streaming: bool,
    report_path: Path | None,
    tokens_path: Path | None,
    log_path: Path | None,
) -> None:
    """The runs that finished are reported even when a later one fails."""
    for path in filter(None, (report_path, tokens_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(
                f"Cannot write {path}: {'it is a' if path.is_dir() else 'there is no such'} folder."
            )
    runs: list[BenchRun] = []
    tokens = []
    with IterationLog.open(log_path, LogFormat.JSONL) if log_path else contextlib.nullcontext() as log:
        try:
            for result in results:
                runs.append(result.run)
                if tokens_path:
                    tokens.append(
                        {"label": result.run.label, "tokens": [each.tokens for each in result.served]}
                    )
                if log:
                    log.begin(result.run.settings)
                    for step in result.steps:
                        log.write(step)
        finally:
            if runs:
                first, *others = msgspec.to_builtins(runs)
                document = json.dumps(first | {"compared": others}, indent=2)
                print(document if as_json else render_runs(runs, streaming=streaming))
                if report_path:
                    report_path.write_text(document + "\n")
                if tokens_path:
                    tokens_path.write_bytes(msgspec.json.encode(tokens))
