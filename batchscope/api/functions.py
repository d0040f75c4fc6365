"""The commands, as functions that give a Run."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.api.options import (
    PathLike,
    SweepOptions,
    TuneOptions,
    as_access,
    as_flags,
    as_labels,
    as_name,
    as_time,
    checked,
)
from batchscope.api.run import Run
from batchscope.errors import InputError, as_our_errors
from batchscope.loadgen.address import shown_name
from batchscope.perf.hints import Hints
from batchscope.records.run_folder import RunFolder
from batchscope.records.tune import KNOBS, TuneFolder, Value
from batchscope.workflows.report import Sources
from batchscope.workflows.source_options import SourceOptions
from batchscope.workflows.subjects import read_subject


@as_our_errors()
def sweep(
    *,
    scenario: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    **options: Unpack[SweepOptions],
) -> Run:
    """Load `url`, or else the built-in engine, at each level, as `diagnose sweep` does.

    Each flag is a keyword: `sweep(url="http://127.0.0.1:8000", concurrency=[1, 50, 100], isl=512)`.
    """
    from batchscope.workflows import sweep as workflow
    from batchscope.workflows.resume import settle_sweep

    flags, resume = as_flags(options, SweepOptions.__annotations__), checked("resume", resume, bool)
    settled, folder = settle_sweep(_path(scenario), *flags, _path(out), resume=resume)
    return load(workflow.sweep(settled, folder, resume=resume).folder)


@as_our_errors()
def tune(
    *,
    scenario: PathLike | None = None,
    out: PathLike | None = None,
    verify: bool = False,
    launch: str | None = None,
    values: Mapping[str, Iterable[Value]] | None = None,
    launch_timeout: float = 1200,
    **options: Unpack[TuneOptions],
) -> Run:
    """Try lists of settings under one load, as `diagnose tune` does.

    Each flag is a keyword: `tune(max_num_tokens=[512, 2048, 8192], isl=2000, slo="ttft=2s")`.
    `values` fills the other places of `launch`: `values={"dtype": ["auto", "fp8"]}`.
    """
    from batchscope.workflows.tuning import tune as workflow
    from batchscope.workflows.tuning.request import settle_tune

    load_flags, engine_flags = as_flags(options, TuneOptions.__annotations__)
    launch, verify = checked("launch", launch, str | None), checked("verify", verify, bool)
    launch_timeout = checked("launch_timeout", launch_timeout, float)
    given = {knob: engine_flags.pop(knob) for knob in KNOBS if knob in engine_flags}
    lists = {knob: ",".join(map(str, x)) if isinstance(x, list) else str(x) for knob, x in given.items()}
    places = checked("values", values, dict[str, list[Value]] | None) or {}
    others = [(name, list(map(str, each))) for name, each in places.items()]
    request = settle_tune(_path(scenario), lists, load_flags, engine_flags, launch, others)
    return load(workflow.tune(request, _path(out), verify=verify, launch_timeout_s=launch_timeout)[1].path)


@as_our_errors()
def analyze(
    *paths: PathLike,
    text: str | None = None,
    concurrency: int | None = None,
    api_key_env: str | None = None,
    model: PathLike | None = None,
    gpu: PathLike | None = None,
    tp: int | None = None,
    quant: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    label: Mapping[str, str] | Iterable[str] | None = None,
    header: Mapping[str, str] | Iterable[str] | None = None,
    ca_file: PathLike | None = None,
) -> Run:
    """Diagnose logs, metrics, configs, tables, load tools' results and folders, as `diagnose analyze` does.

    `text` is pasted lines. `concurrency` is how many clients the load meant to run. `api_key_env` names
    the variable with a metrics URL's key. `model`, `gpu`, `tp` and `quant` narrow the range of a gain.
    Of a Prometheus: `analyze(url, since="12h", label={"namespace": "prod"})`.
    """
    text, concurrency = checked("text", text, str | None), checked("concurrency", concurrency, int | None)
    if concurrency is not None and concurrency < 1:
        raise InputError(f"concurrency must be 1 or more, not {concurrency!r}.")
    names = list(map(as_name, paths))
    pasted = None if text is None else parse_lines(text.splitlines(), "pasted text")
    told: dict[str, Any] = {"model": model, "gpu": gpu, "quant": quant}
    told = {name: checked(name, value, str | None) for name, value in told.items()}
    told["tp"] = checked("tp", tp, int | None)
    part: dict[str, Any] = {
        "since": as_time("since", since),
        "until": as_time("until", until),
        "label": as_labels(label),
    }
    options = SourceOptions.parse(**part, **as_access(api_key_env, header, ca_file))
    subject = read_subject(names, concurrency, pasted, options, Hints.parse(**told))
    # The working folder may change before a report is asked for.
    kept = [str(Path(name).absolute()) if os.path.lexists(name) else name for name in names]
    return Run(subject, Sources([] if pasted else kept, {"concurrency": concurrency, **told, **part}))


@as_our_errors()
def load(folder: PathLike) -> Run:
    """Open the folder that a sweep or a tune left."""
    path = Path(as_name(folder))
    if not (RunFolder(path).exists() or TuneFolder(path).exists()):
        raise InputError(
            f"{shown_name(as_name(folder))} is not a run folder or a tune folder. `analyze` reads others."
        )
    return analyze(path)


def _path(name: PathLike | None) -> Path | None:
    return None if name is None else Path(as_name(name))
