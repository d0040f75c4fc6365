"""The logs that some files give, within the time and the labels that were asked for."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from batchscope.analysis.diagnosis.timeline import clock
from batchscope.analysis.evidence.input_file import InputFile
from batchscope.analysis.evidence.names import labels_of
from batchscope.analysis.formats.gpus import DCGM_PREFIX
from batchscope.analysis.formats.metrics import ranges
from batchscope.analysis.formats.metrics.time_series import TimeSeries, usual_gap
from batchscope.analysis.servers import METRICS
from batchscope.errors import InputError
from batchscope.records.server_log import FIRST_DATED_S, Sample, ServerLog
from batchscope.workflows.source_options import SourceOptions, spell_range

_MISSED_SCRAPES = 4
_MOST_TOLD = 3
_COARSE_STEP_S = 100


class NothingSelected(InputError):
    pass


def select_logs(files: Sequence[InputFile], options: SourceOptions) -> tuple[list[ServerLog], list[str]]:
    """With notes on what they lack. Series are pooled, as each query or panel may have its own file."""
    series = [each for file in files if file.saved for each in file.saved.series]
    logs = [log for file in files for log in file.logs]
    if options.matchers:
        series, logs = _matching(series, logs, options)
    if options.has_range:
        series, logs = _within(series, logs, options.since_s or 0, options.until_s or math.inf)
    of_series = ranges.logs_of(series, METRICS) if series else []
    notes = [
        f"Prometheus warned, so data may be missing from {file.source}: {warning[:300]}"
        for file in files
        if file.saved
        for warning in file.saved.warnings[:_MOST_TOLD]
    ]
    return logs + of_series, notes + _describe_step(of_series) + _describe_gaps(of_series)


def _matching(
    series: list[TimeSeries], logs: list[ServerLog], options: SourceOptions
) -> tuple[list[TimeSeries], list[ServerLog]]:
    """GPUs have labels of their own, and are joined to the replicas that are left."""

    def accepts(labels: dict[str, str]) -> bool:
        return all(matcher.accepts(labels) for matcher in options.matchers)

    kept_series = [each for each in series if accepts(each.labels)]
    kept_logs = [log for log in logs if log.is_observed and accepts(labels_of(log))]
    if not (kept_series or kept_logs):
        raise NothingSelected(f"Nothing that was given has {', '.join(map(str, options.matchers))}.")
    gpus = [each for each in series if each.name.startswith(DCGM_PREFIX) and not accepts(each.labels)]
    return kept_series + gpus, kept_logs + [log for log in logs if not log.is_observed]


def _within(
    series: list[TimeSeries], logs: list[ServerLog], start_s: float, end_s: float
) -> tuple[list[TimeSeries], list[ServerLog]]:
    def inside(samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if start_s <= (sample.time_s or -1) < end_s]

    def cut_log(log: ServerLog) -> ServerLog:
        lists = {name: inside(getattr(log, name)) for name in ("samples", "recent", "spikes", "spread")}
        lines = [sample.line for sample in lists["samples"]]
        last = math.inf if log.samples[-1].line in lines[-1:] else max(lines)
        return structs.replace(log, **lists, events=[x for x in log.events if min(lines) <= x.line <= last])

    def cut_series(each: TimeSeries) -> TimeSeries:
        is_inside = (each.times_s >= start_s) & (each.times_s < end_s)
        return replace(each, times_s=each.times_s[is_inside], values=each.values[is_inside])

    kept_series = [each for each in map(cut_series, series) if len(each.times_s)]
    kept_logs = [cut_log(log) for log in logs if inside(log.samples)]
    if not (kept_series or kept_logs):
        times_s = [s.time_s or 0 for log in logs for s in log.samples]
        times_s += [float(time_s) for each in series for time_s in (*each.times_s[:1], *each.times_s[-1:])]
        dated_s = [time_s for time_s in times_s if time_s >= FIRST_DATED_S]
        has = (
            f"It runs {spell_range(min(dated_s), max(dated_s))}, taking a log's clock as that"
            if dated_s
            else "It has no dates"
        )
        raise NothingSelected(f"None of the evidence is between --since and --until. {has}.")
    return kept_series, kept_logs + [log for log in logs if not log.samples]


def _describe_step(logs: list[ServerLog]) -> list[str]:
    longest = max((log.samples for log in logs), key=len, default=[])
    step_s = usual_gap(np.array([sample.time_s or 0 for sample in longest]))
    note = f"the points are {step_s / 60:,.0f} min apart, so a shorter incident may be blurred or missed"
    return [note] * (step_s >= _COARSE_STEP_S)


def _describe_gaps(logs: list[ServerLog]) -> list[str]:
    """A replica that hangs or dies often stops answering its scrapes."""
    times: dict[str, list[float]] = defaultdict(list)
    for log in logs:
        labels = labels_of(log)
        times[labels.get("pod") or labels.get("instance") or log.source] += (
            s.time_s or 0 for s in log.samples
        )
    end_s = max((max(own) for own in times.values() if own), default=0)
    gaps = []
    for name, own in times.items():
        times_s = np.unique([*own, end_s])
        longest_s = _MISSED_SCRAPES * usual_gap(times_s[:-1]) or math.inf
        gaps += [
            (times_s[at + 1] - times_s[at], name, times_s[at])
            for at in np.flatnonzero(np.diff(times_s) > longest_s)
        ]
    told = [
        f"{name} has no data "
        + (
            f"after {clock(at_s)}"
            if at_s + gap_s >= end_s
            else f"from {clock(at_s)} to {clock(at_s + gap_s)}"
        )
        for gap_s, name, at_s in sorted(gaps, reverse=True)[:_MOST_TOLD]
    ]
    return told + [f"and there are {len(gaps) - _MOST_TOLD:,} shorter gaps"] * (len(gaps) > _MOST_TOLD)
