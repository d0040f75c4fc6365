"""Print and write benchmark runs."""

import itertools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from batchscope.analysis.report.bench import render_runs
from batchscope.engine.iteration_log import IterationLog
from batchscope.errors import BatchscopeError, InputError
from batchscope.records.choices import LogFormat
from batchscope.records.output_file import refuse_if_foreign, refuse_if_input, refuse_if_stored, replacing
from batchscope.workflows.bench import Measured

_REPORT = re.compile(rb'(?s)\{\s+"concurrency": \d+,\s+"rate": null,.*"share_of_limit": ')
_TOKENS = re.compile(rb'\[\{"label":"base","tokens":')


class Files(NamedTuple):
    report: Path | None
    tokens: Path | None
    log: Path | None

    def check(self, inputs: list[str | Path | None], *, replace: bool) -> None:
        """Before the run, so that neither its results nor the user's files are lost."""
        paths = list(filter(None, self))
        for path, other in itertools.combinations(paths, 2):
            if path.resolve() == other.resolve() or (
                path.is_file() and other.exists() and path.samefile(other)
            ):
                raise InputError(f"{path} is given twice, among the output files.")
        for path in paths:
            if str(path) == "-":
                raise InputError("An output file cannot be -. --json prints the report.")
            refuse_if_stored(path)
            refuse_if_input(path, inputs)
            real = path.resolve()
            if real.is_dir() or not real.parent.is_dir():
                raise InputError(
                    f"Cannot write {path}: {'it is a' if real.is_dir() else 'there is no such'} folder."
                )
            if not os.access(real if real.exists() else real.parent, os.W_OK):
                raise InputError(f"Cannot write {path}: permission denied.")
        for output, opening in ((self.report, _REPORT), (self.tokens, _TOKENS)):
            if output and not replace:
                refuse_if_foreign(output, opening.match)


def report(
    results: Iterable[Measured], labels: list[str], files: Files, *, as_json: bool, streaming: bool
) -> None:
    """The runs that finished are reported even when a later one fails."""
    done: list[Measured] = []
    try:
        done.extend(results)
    finally:
        if done:
            runs = [each.run for each in done]
            first, *others = msgspec.to_builtins(runs)
            document = json.dumps(first | {"compared": others, "unfinished": labels[len(runs) :]}, indent=2)
            print(document if as_json else render_runs(runs, streaming=streaming), flush=True)
            _write(files, document, done)


def _write(files: Files, document: str, done: list[Measured]) -> None:
    def write_report(path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(document + "\n")

    def write_tokens(path: Path) -> None:
        tokens = [{"label": each.run.label, "tokens": [one.tokens for one in each.served]} for each in done]
        with replacing(path) as draft:
            draft.write_bytes(msgspec.json.encode(tokens))

    def write_log(path: Path) -> None:
        with IterationLog.open(path, LogFormat.JSONL) as log:
            for each in done:
                log.begin(each.run.settings)
                for step in each.steps:
                    log.write(step)

    problems = []
    for path, write in zip(files, (write_report, write_tokens, write_log), strict=True):
        try:
            if path:
                write(path)
        except BatchscopeError as error:
            problems.append(str(error))
    if problems:
        raise InputError(" ".join(problems))
