"""Diagnose files, folders, run folders, metrics URLs and Prometheus servers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from msgspec import structs

from batchscope.analysis.diagnosis.breakdown import UNEXPLAINED
from batchscope.analysis.diagnosis.early_end import (
    Unfinished,
    diagnose_unfinished,
    marked_unfinished,
    with_hangs,
)
from batchscope.analysis.diagnosis.findings import diagnose, diagnose_curves, with_notes
from batchscope.analysis.diagnosis.oversized import with_oversized
from batchscope.analysis.diagnosis.overview import Overview
from batchscope.analysis.evidence.clocks import line_up
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import STDIN, InputFile, read_input_file
from batchscope.analysis.evidence.repeats import without_repeats
from batchscope.analysis.formats.load_tools.curves import Imported, curves
from batchscope.analysis.servers import HOW_TO_LOG
from batchscope.analysis.stats.curve import highest
from batchscope.errors import InputError
from batchscope.loadgen.address import shown_name
from batchscope.perf.hints import Hints
from batchscope.records.finding import Finding, Part
from batchscope.records.imported import ImportedRun
from batchscope.records.load import Level, Plan
from batchscope.records.run_folder import Manifest, RunFolder
from batchscope.records.server_log import ServerLog
from batchscope.records.settings import LoadSettings
from batchscope.records.slo import Slo
from batchscope.records.tune import TuneFolder
from batchscope.workflows import search
from batchscope.workflows.plans import next_value, plan_level
from batchscope.workflows.selection import select_logs
from batchscope.workflows.source_options import SourceOptions

_USUAL_SPAN_S = 3600  # of a Prometheus


@dataclass(frozen=True)
class Analysis:
    findings: list[Finding]
    levels: list[Level] | None  # a run folder's, or else those of the only imported curve
    files: list[InputFile]
    found: search.Found | None = None
    imported: list[ImportedRun] = field(default_factory=list)
    logs: list[ServerLog] = field(default_factory=list)  # beside a run folder, on its clock

    @property
    def breakdown(self) -> list[Part]:
        return next((each.breakdown for each in self.findings if each.breakdown), [Part(UNEXPLAINED, 1.0)])

    @cached_property
    def overview(self) -> Overview:
        return Overview(self.logs, self.findings, highest(self.levels) if self.levels else None)

    @property
    def simulated(self) -> bool:
        return any(finding.simulated for finding in self.findings)


@dataclass
class Inputs:
    """What the user named, with folders opened."""

    paths: list[Path] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    run: RunFolder | None = None
    options: SourceOptions = field(default_factory=SourceOptions)
    hints: Hints = field(default_factory=Hints)

    @classmethod
    def gather(
        cls, names: Sequence[str | Path], options: SourceOptions | None = None, hints: Hints | None = None
    ) -> "Inputs":
        inputs = cls(options=options or SourceOptions(), hints=hints or Hints())
        for name in map(str, names):
            if name.lower().startswith(("http://", "https://")):
                inputs.urls.append(name)
            elif any(sign in name for sign in ("{", ": ", "\n")) and not os.path.exists(name):  # noqa: PTH110 - Path.exists raises on a long name
                raise InputError(
                    "That looks like a log line, not a path. Run `diagnose analyze -` and paste it."
                )
            elif (shown := shown_name(name)) != name:
                raise InputError(
                    f"There is no file like {shown}. If it is an address, begin it with http:// or https://."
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
            from batchscope.workflows.live_sources import open_url

            files += (open_url(url, self.options, _USUAL_SPAN_S).file for url in self.urls)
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


def analyze(
    names: Sequence[str | Path],
    clients: int | None = None,
    options: SourceOptions | None = None,
    hints: Hints | None = None,
) -> Analysis:
    inputs = Inputs.gather(names, options, hints)
    return conclude(inputs, inputs.read(), clients)


def conclude(inputs: Inputs, files: list[InputFile], clients: int | None) -> Analysis:
    if inputs.run and (inputs.options.has_range or inputs.options.matchers):
        raise InputError(
            "A run folder has its own time and replicas. Leave out --since, --until and --label."
        )
    logs, notes = select_logs(files, inputs.options)
    tables = [table for file in files for table in file.tables]
    evidence = Evidence(logs, tables=tables, clients=clients, hints=inputs.hints)
    imported = imported_curves(files)
    runs = [curve.run for curve in imported]
    if inputs.run:
        analysis = _of_run(inputs.run, evidence, files)
        # The server's side is taken to be of the run folder.
        if findings := analysis.findings + diagnose_curves(imported, [], clients, inputs.hints):
            return replace(analysis, findings=with_notes(findings, notes), imported=runs)
        raise InputError(f"{inputs.run.path} holds no request and no iteration.")
    if findings := diagnose_curves(imported, logs, clients, inputs.hints) if imported else diagnose(evidence):
        findings = with_notes(findings, notes)
        return Analysis(findings, runs[0].levels if len(runs) == 1 else None, files, imported=runs, logs=logs)
    raise InputError(_describe_nothing(files))


def _of_run(run: RunFolder, evidence: Evidence, files: list[InputFile]) -> Analysis:
    manifest, finished = run.read_manifest(), run.read_levels()
    last = _read_unfinished(run, manifest, finished)
    levels = [*finished, *([last.level] if last and last.level else [])]
    own = [log for log in evidence.logs if log.source == str(run.iterations_path)]
    others = [log for log in evidence.logs if log.source != str(run.iterations_path)]
    others, unmatched = line_up(others, levels) if levels else (others, [])
    watched = run.read_server_logs()
    others, repeated = without_repeats(others, own + watched, levels)
    logs = own + others + watched
    evidence = replace(
        evidence,
        logs=logs,
        levels=finished,
        server=manifest.server,
        hints=evidence.hints.or_engine(manifest.engine_info).or_model(manifest.load.model),
        prefix_tokens=None if manifest.load.dataset else manifest.load.prefix_tokens,
        slo=manifest.load.objective,
    )
    findings = diagnose_unfinished(evidence, last) if last else diagnose(evidence)
    if (last and last.outage) or any(level.failed for level in levels):
        findings = with_oversized(
            findings, evidence, run.iter_requests(), manifest.engine_info, manifest.context_tokens
        )
    if findings and not last and next_value(manifest.load, finished) is not None:
        findings = marked_unfinished(
            findings, "levels are still to come: `diagnose sweep --resume` runs them"
        )
    findings = with_notes(with_hangs(findings, finished), unmatched + repeated)
    kind, slo = manifest.load.search, manifest.load.objective or Slo()
    found = search.conclude(kind, finished, slo) if kind and finished else None
    return Analysis(findings, levels, files, found, logs=logs)


def _read_unfinished(run: RunFolder, manifest: Manifest, finished: list[Level]) -> Unfinished | None:
    if not run.has_requests_past(len(finished)):
        return None
    load = manifest.load
    if (index := max((x.level for x in run.iter_requests()), default=-1)) < len(finished):
        return None  # a kill left only half of its first record
    plan = Plan(level=index)
    if value := next_value(load, finished):
        plan = plan_level(
            structs.replace(load, requests=None), index, value, replays=bool(load.speedup), on_cpu=False
        )
    return Unfinished.of(
        plan,
        lambda: (record for record in run.iter_requests() if record.level == index),
        load.objective,
        simulated=manifest.simulated,
        earlier=() if value else run.iter_requests(),  # Locust's users do not drain between levels
    )


def is_unfinished(run: RunFolder, load: LoadSettings, levels: list[Level]) -> bool:
    return next_value(load, levels) is not None or run.has_requests_past(len(levels))


def imported_curves(files: list[InputFile]) -> list[Imported]:
    written = {file.source: file.tool_file for file in files if file.tool_file}
    timings = {source: each.timings for source, each in written.items() if each.timings}
    return curves([result for each in written.values() for result in each.results], timings)


def _describe_nothing(files: list[InputFile]) -> str:
    refused = [
        f"In {file.source}, {why}." for file in files if file.tool_file or file.saved for why in file.problems
    ]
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
