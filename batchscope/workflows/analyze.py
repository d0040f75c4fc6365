"""Diagnose files, folders, run folders and metrics URLs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchscope.analysis.diagnosis import Evidence, diagnose, diagnose_curves
from batchscope.analysis.early_end import with_early_end
from batchscope.analysis.readers.input_file import STDIN, InputFile, read_input_file
from batchscope.analysis.readers.results.curves import Imported, curves
from batchscope.analysis.servers import HOW_TO_LOG
from batchscope.errors import InputError
from batchscope.records.finding import Finding
from batchscope.records.imported import ImportedRun
from batchscope.records.load import Level
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import LoadSettings
from batchscope.records.tune import TuneFolder
from batchscope.workflows import search
from batchscope.workflows.plans import next_value


@dataclass(frozen=True)
class Analysis:
    findings: list[Finding]
    levels: list[Level] | None  # a run folder's, or else those of the only imported curve
    files: list[InputFile]
    found: search.Found | None = None
    imported: list[ImportedRun] = field(default_factory=list)

    @property
    def simulated(self) -> bool:
        return any(finding.simulated for finding in self.findings)


@dataclass
class Inputs:
    """What the user named, with folders opened."""

    paths: list[Path] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    run: RunFolder | None = None

    @classmethod
    def gather(cls, names: Sequence[str | Path]) -> "Inputs":
        inputs = cls()
        for name in map(str, names):
            if name.startswith(("http://", "https://")):
                inputs.urls.append(name)
            elif any(sign in name for sign in ("{", ": ", "\n")) and not os.path.exists(name):  # noqa: PTH110 - Path.exists raises on a long name
                raise InputError(
                    "That looks like a log line, not a path. Run `diagnose analyze -` and paste it."
                )
            else:
                inputs._add(Path(name))
        inputs.paths = list({path.resolve(): path for path in inputs.paths}.values())
        return inputs

    def read(self) -> list[InputFile]:
        files: list[InputFile] = []
        for path in self.paths:
            files.append(read_input_file(path, files[-1] if files else None))
        if self.urls:
            from batchscope.workflows.live_sources import MetricsUrl

            for url in map(MetricsUrl, self.urls):
                url.poll()
                files.append(url.file)
        return files

    def _add(self, path: Path) -> None:
        if path == STDIN or not path.is_dir():
            self.paths.append(path)
        elif (run := RunFolder(path)).exists():
            if self.run:
                raise InputError(f"Give one run folder at a time, not {self.run.path} and {path}.")
            self.run = run
            run.read_manifest()  # refuses a format that is newer than ours
            self.paths += [run.iterations_path] if run.iterations_path.exists() else []
        elif (tune := TuneFolder(path)).exists():
            tune.read_manifest()  # refuses a format that is newer than ours
            raise InputError(f"{path} is a tune. `diagnose report` shows its trials, each with its limit.")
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
                    self._add(child.absolute() if child == STDIN else child)


def analyze(names: Sequence[str | Path], clients: int | None = None) -> Analysis:
    inputs = Inputs.gather(names)
    return conclude(inputs, inputs.read(), clients)


def conclude(inputs: Inputs, files: list[InputFile], clients: int | None) -> Analysis:
    levels = inputs.run.read_levels() if inputs.run else None
    logs = [log for file in files for log in file.logs]
    tables = [table for file in files for table in file.series]
    manifest = inputs.run.read_manifest() if inputs.run else None
    logs += inputs.run.read_server_logs() if inputs.run else []
    server, kind = (manifest.server, manifest.load.search) if manifest else (None, None)
    imported = imported_curves(files)
    runs = [curve.run for curve in imported]
    if imported and not inputs.run:
        levels = runs[0].levels if len(runs) == 1 else None
        return Analysis(diagnose_curves(imported, logs, clients), levels, files, imported=runs)
    findings = diagnose(Evidence(logs, levels or [], tables, clients, server))
    if findings and inputs.run and manifest and is_unfinished(inputs.run, manifest.load, levels or []):
        done = len(levels or [])
        findings = with_early_end(findings, done, (x for x in inputs.run.iter_requests() if x.level >= done))
    # The server's side is taken to be of the run folder.
    if findings := findings + diagnose_curves(imported, [], clients):
        found = search.conclude(kind, levels) if kind and levels else None
        return Analysis(findings, levels, files, found, runs)
    if inputs.run:
        raise InputError(f"{inputs.run.path} holds no finished level and no iteration.")
    raise InputError(_describe_nothing(files))


def is_unfinished(run: RunFolder, load: LoadSettings, levels: list[Level]) -> bool:
    return next_value(load, levels) is not None or run.has_requests_past(len(levels))


def imported_curves(files: list[InputFile]) -> list[Imported]:
    written = {file.source: file.tool_file for file in files if file.tool_file}
    timings = {source: each.timings for source, each in written.items() if each.timings}
    return curves([result for each in written.values() for result in each.results], timings)


def _describe_nothing(files: list[InputFile]) -> str:
    refused = [f"In {file.source}, {why}." for file in files if file.tool_file for why in file.problems]
    left_out = [f"{file.source} is left out: {file.left_out}." for file in files if file.left_out]
    if refused or left_out:
        return "\n".join(refused[:5] or left_out[:1])
    names = ", ".join(file.source for file in files[:5]) + (", ..." if len(files) > 5 else "")
    read, skipped = sum(file.lines_read for file in files), sum(file.lines_skipped for file in files)
    problems = [f"In {file.source}, {problem}." for file in files for problem in file.problems][:5]
    message = (
        f"No server's log line, metric, setting or table of results in {names or 'that folder'} "
        f"(lines read {read:,}, skipped {skipped:,})."
    )
    return "\n".join([message, *problems, HOW_TO_LOG])
