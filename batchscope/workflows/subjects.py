"""Gather what a report or a comparison shows, from run folders, tune folders and files."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose, diagnose_curves
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import InputFile
from batchscope.analysis.report import settings
from batchscope.analysis.report.subject import Settings, Subject
from batchscope.errors import InputError
from batchscope.loadgen.address import shown_name
from batchscope.perf.hints import Hints
from batchscope.records.imported import ImportedRun
from batchscope.records.run_folder import RunFolder
from batchscope.records.tune import TuneFolder
from batchscope.workflows.analyze import Analysis, Inputs, analyze, conclude, imported_curves
from batchscope.workflows.sameness import DATASET
from batchscope.workflows.source_options import SourceOptions, spell_range

_MOST_NAMED = 3
_MOST_LISTED = 12


def read_subject(
    names: Sequence[str | Path],
    clients: int | None = None,
    pasted: InputFile | None = None,
    options: SourceOptions | None = None,
    hints: Hints | None = None,
) -> Subject:
    tunes = [folder for name in names if (folder := _tune_folder(name))]
    if len(tunes) > 1:
        raise InputError(f"Give one tune folder at a time, not {tunes[0].path} and {tunes[1].path}.")
    others, subject = [name for name in names if not _tune_folder(name)], None
    if others or pasted:
        inputs = Inputs.gather(others, options, hints)
        analysis = conclude(inputs, [*inputs.read(), *filter(None, [pasted])], clients)
        subject = _subject_of(analysis, _name(others) or "the pasted text", inputs.run)
    if tunes:
        return _with_tune(subject, tunes[0])
    if subject is None:
        raise InputError("Name a run folder, a tune folder, or a server's logs.")
    return subject


def _subject_of(analysis: Analysis, name: str, run: RunFolder | None) -> Subject:
    logs = analysis.logs
    read = [f"{f.source}: {f.describe_reading()}" for f in analysis.files if f.is_read]
    subject = Subject(
        name=name,
        findings=analysis.findings,
        tables=[table for file in analysis.files for table in file.series],
        search_summary=analysis.found.summary if analysis.found else None,
        logs=logs,
        partial_by=[warning for f in analysis.files if f.saved for warning in f.saved.warnings],
        files=[Path(f.source).absolute() for f in analysis.files if f.is_read],
        server_settings=settings.of_logs(logs),
        inputs=read[:_MOST_LISTED]
        + [f"and {len(read) - _MOST_LISTED:,} more files"] * (len(read) > _MOST_LISTED),
    )
    return _with_run(subject, run, analysis) if run else _with_imported(subject, analysis.imported)


def read_each_curve(name: str | Path, options: SourceOptions | None) -> list[Subject]:
    """A file that holds several runs gives a subject for each."""
    if _tune_folder(name):
        raise InputError(
            f"{name} is a tune, whose trials `diagnose report` sets side by side. Name runs here."
        )
    analysis = analyze([name], None, options)
    whole = _subject_of(analysis, _name([name]), Inputs.gather([name]).run)
    if options and options.since_s:
        whole = replace(
            whole, caption=f"{whole.name} {spell_range(options.since_s, options.until_s or time.time())}"
        )
    if len(whole.curves) > 1:
        bare = replace(whole, server_settings={})
        parts = [
            replace(_with_imported(bare, [each.run]), findings=diagnose_curves([each], [], None, Hints()))
            for each in imported_curves(analysis.files)
        ]
    elif not whole.curves and len(whole.tables) > 1:
        parts = [replace(whole, tables=[x], findings=diagnose(Evidence(tables=[x]))) for x in whole.tables]
    else:
        return [whole]
    return [
        replace(part, name=f"{whole.name} {(not part.curves and part.tables[0].name) or f'#{number}'}")
        for number, part in enumerate(parts, 1)
    ]


def _tune_folder(name: str | Path) -> TuneFolder | None:
    try:
        return folder if (folder := TuneFolder(Path(name))).exists() else None
    except OSError:  # too long for a name, which analyze explains
        return None


def _name(names: Sequence[str | Path]) -> str:
    shown = map(shown_name, map(str, names))
    short = [
        "stdin" if name == "-" else name if "://" in name else Path(name).absolute().name or name
        for name in shown
    ]
    return ", ".join(short) if len(short) <= _MOST_NAMED else f"{short[0]} and {len(short) - 1:,} more"


def _with_run(subject: Subject, run: RunFolder, analysis: Analysis) -> Subject:
    manifest = run.read_manifest()
    fixed = RunFolder(run.path.absolute())  # a notebook may change its folder before it asks for a frame
    model: Settings = {"model": manifest.load.model} if manifest.load.model else {}
    server = settings.of_kind(manifest.server) | model | subject.server_settings
    return replace(
        subject,
        caption=manifest.caption,
        description=manifest.description,
        curves={subject.name: analysis.levels} if analysis.levels else {},
        slo=manifest.load.objective,
        load_settings=settings.of_load(manifest.load),
        dataset_digest=manifest.fingerprints.get(DATASET),
        server_settings=settings.of_engine(manifest.engine, manifest.engine_info)
        if manifest.engine_info
        else server,
        environment=manifest.environment,
        inputs=[f"the run folder {run.path}, made {manifest.created}", *subject.inputs],
        folder=fixed.path,
        requests=fixed.iter_requests,
        iterations=fixed.iter_iterations if run.iterations_path.exists() else None,
    )


def _with_imported(subject: Subject, imported: list[ImportedRun]) -> Subject:
    if len(imported) > 1:
        curves = {f"curve {number} ({each.source})": each.levels for number, each in enumerate(imported, 1)}
        return replace(subject, curves=curves, tool=", ".join(dict.fromkeys(each.tool for each in imported)))
    for each in imported:
        load, server = settings.split(each.settings | ({"model": each.model} if each.model else {}))
        subject = replace(
            subject,
            caption=f"{each.model or 'A model'}, measured by {each.tool}",
            tool=each.tool,
            curves={each.source: each.levels},
            load_settings=load,
            server_settings=subject.server_settings | server,
        )
    return subject


def _with_tune(subject: Subject | None, folder: TuneFolder) -> Subject:
    manifest, result = folder.read_manifest(), folder.read_result()
    # A launched server's last words may hold its command line, and so a key.
    trials = [
        structs.replace(each, error=f"see {each.folder} in the tune's folder.")
        if each.error and each.folder
        else each
        for each in result.trials
    ]
    if subject is None:
        info = next((trial.engine for trial in trials if trial.engine), None)
        engine = settings.of_engine(manifest.engine, info) if info else {}
        varied = (*result.grid, "kv_tokens")
        subject = Subject(
            name=_name([folder.path]),
            caption=result.caption,
            folder=folder.path.absolute(),
            load_settings=settings.of_load(manifest.load),
            server_settings={name: value for name, value in engine.items() if name not in varied},
            environment=manifest.environment,
        )
    inputs = [*subject.inputs, f"the tune folder {folder.path}, made {manifest.created}"]
    return replace(
        subject, tune=structs.replace(result, trials=trials), tune_slo=manifest.load.objective, inputs=inputs
    )
