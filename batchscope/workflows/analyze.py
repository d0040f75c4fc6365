"""Diagnose logs and run folders."""

import os
from dataclasses import dataclass
from pathlib import Path

from batchscope.analysis.diagnosis import diagnose
from batchscope.analysis.readers.log_file import STDIN, LogFile, read_log_file
from batchscope.analysis.servers import HOW_TO_LOG
from batchscope.errors import InputError
from batchscope.records.finding import Finding
from batchscope.records.load import Level
from batchscope.records.run_folder import RunFolder


@dataclass(frozen=True)
class Analysis:
    findings: list[Finding]
    levels: list[Level] | None  # None without a run folder
    files: list[LogFile]

    @property
    def simulated(self) -> bool:
        return any(finding.simulated for finding in self.findings)


def analyze(paths: list[Path]) -> Analysis:
    runs: list[RunFolder] = []
    file_paths: list[Path] = []
    for path in paths:
        if "{" in str(path) and not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a long name
            raise InputError("That looks like a log line, not a path. Run `diagnose analyze -` and paste it.")
        _gather(path, runs, file_paths)
    if len(runs) > 1:
        raise InputError(f"Give one run folder at a time, not {len(runs)}. The last is {runs[-1].path}.")
    levels = None
    for run in runs:
        run.read_manifest()  # refuses a format that is newer than ours
        levels = run.read_levels()
        if run.iterations_path.exists():
            file_paths.append(run.iterations_path)

    files = [read_log_file(path) for path in {path.resolve(): path for path in file_paths}.values()]
    logs = [log for file in files for log in file.logs]
    if not logs and not levels:
        if runs:
            raise InputError(f"{runs[0].path} holds no finished level and no iteration.")
        skipped = sum(file.lines_skipped for file in files)
        raise InputError(
            f"No iteration line in {', '.join(map(str, paths))} ({skipped:,} lines skipped). {HOW_TO_LOG}"
        )
    return Analysis(diagnose(logs, levels or []), levels, files)


def _gather(path: Path, runs: list[RunFolder], files: list[Path]) -> None:
    if path == STDIN or not path.is_dir():
        files.append(path)
    elif (run := RunFolder(path)).exists():
        runs.append(run)
    else:
        try:
            children = sorted(path.iterdir())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        for child in children:
            # A link to a folder may loop, and a pipe or device may never end.
            if not child.name.startswith(".") and (
                child.is_file() or (child.is_dir() and not child.is_symlink())
            ):
                _gather(child.absolute() if child == STDIN else child, runs, files)
