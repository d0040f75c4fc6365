"""Watch growing logs and metrics URLs, and say whenever the diagnosis changes."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import InputFile
from batchscope.analysis.formats.metrics.time_series import usual_gap
from batchscope.errors import BatchscopeError, ServerError
from batchscope.perf.hints import Hints
from batchscope.records.finding import Cause, Finding
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.terminal import notify
from batchscope.workflows.analyze import Analysis, Inputs, conclude
from batchscope.workflows.exporter import Exporter
from batchscope.workflows.live_sources import LiveSource, MetricsUrl, PrometheusUrl, follow_path, open_url
from batchscope.workflows.selection import NothingSelected, select_logs
from batchscope.workflows.source_options import SourceOptions

_WINDOW_S = 60  # what "now" means
_HISTORY_S = 300  # that a Prometheus is asked for, as its scrapes may be a minute apart
_FEWEST_SAMPLES = 4
_DOWN_S = 15
_POLLS_TO_TRIP = 3  # so that a burst of arrivals does not end the watch
_FAILURES_TO_GIVE_UP = 5
_MOST_AT_ONCE = 16


@dataclass(frozen=True)
class Watch:
    interval_s: float
    duration_s: float | None
    clients: int | None
    stop_on: Collection[Cause]
    options: SourceOptions = field(default_factory=SourceOptions)
    hints: Hints = field(default_factory=Hints)
    exporter: Exporter | None = None


@dataclass(frozen=True)
class Outcome:
    analysis: Analysis
    ended_by: BaseException | None = None  # to be raised once the analysis has been shown


def follow(names: Sequence[str], watch: Watch, on_change: Callable[[Finding], None]) -> Outcome:
    """The diagnosis of all that was read or, if a cause in `stop_on` ended the watch, of that moment."""
    # Only a Prometheus goes back to --since, and each poll moves that on.
    inputs = Inputs.gather(names, replace(watch.options, since_s=None), watch.hints)
    sources = list(map(follow_path, inputs.paths))
    for source in sources:
        source.poll()
    # A server that is not there at the start is an error at once.
    sources += (open_url(url, watch.options, _HISTORY_S) for url in inputs.urls)
    files, failures = [source.file for source in sources], dict.fromkeys(sources, 0)
    start_s, shown, tripped, present = time.monotonic(), None, 0, _Present()
    ended_by: BaseException | None = None
    notify(f"Following {', '.join(file.source for file in files)}. Press Ctrl-C to stop.")
    try:
        while True:
            logs = present.of(_selected(files, inputs.options), watch.interval_s)
            tables = [table for file in files for table in file.tables]
            findings = diagnose(Evidence(logs, tables=tables, clients=watch.clients, hints=watch.hints))
            if findings and (findings[0].cause, findings[0].knob, findings[0].replica) != shown:
                shown = findings[0].cause, findings[0].knob, findings[0].replica
                on_change(findings[0])
            # Settings alone may suggest a cause, but the watch is for what the load shows.
            is_loaded = any(sample.active for log in logs for sample in log.samples)
            now = Analysis(findings, None, files, logs=logs)
            if watch.exporter:
                is_up = {source.file.source: not count for source, count in failures.items()}
                watch.exporter.update(findings * is_loaded, now.overview.replicas, is_up)
            holds = is_loaded and any(finding.cause in watch.stop_on for finding in findings)
            tripped = tripped + 1 if holds else 0
            if tripped >= _POLLS_TO_TRIP:
                return Outcome(now)
            left_s = (watch.duration_s or float("inf")) - (time.monotonic() - start_s)
            if left_s <= 0 or (not inputs.urls and any(source.has_ended for source in sources)):
                break
            time.sleep(min(watch.interval_s, left_s))
            _poll(failures, gives_up=not watch.exporter)
    except (KeyboardInterrupt, BatchscopeError, OSError) as error:
        ended_by = error
        if not any(file.is_read for file in files):
            raise
    return Outcome(conclude(inputs, files, watch.clients), ended_by)


def _selected(files: list[InputFile], options: SourceOptions) -> list[ServerLog]:
    try:
        return select_logs(files, options)[0]
    except NothingSelected:  # as yet
        return []


def _poll(failures: dict[LiveSource, int], *, gives_up: bool) -> None:
    """Counts each source's failed polls in a row. One replica that is down does not end the watch."""
    urls = [source for source in failures if isinstance(source, MetricsUrl | PrometheusUrl)]
    for source in failures.keys() - urls:
        source.poll()
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:  # so that one that hangs does not hold up the rest
        polls = {source: pool.submit(source.poll) for source in urls}
    for source, poll in polls.items():
        error = poll.exception()
        if error and not isinstance(error, ServerError if gives_up else BatchscopeError):
            raise error
        failures[source] = failures[source] + 1 if error else 0
        if error and gives_up and min(failures[each] for each in urls) >= _FAILURES_TO_GIVE_UP:
            raise error
        if error and failures[source] < _FAILURES_TO_GIVE_UP:
            notify(f"warning: {error}")


class _Present:
    """The last minute of each engine's latest start, and all the settings."""

    def __init__(self) -> None:
        self._heard: dict[
            tuple[str, ServerKind, str], tuple[object, float]
        ] = {}  # each engine's last line, and when that came

    def of(self, logs: list[ServerLog], interval_s: float) -> list[ServerLog]:
        latest = {(log.source, log.server, log.engine): log for log in logs if log.is_observed}
        present, now_s, heard = [log for log in logs if not log.is_observed], time.monotonic(), {}
        for key, log in latest.items():
            last = [each[-1].line for each in (log.recent, log.events, list(log.stages.values())) if each]
            earlier = self._heard.get(key)
            heard[key] = earlier if earlier and earlier[0] == last else (last, now_s)
            if now_s - heard[key][1] <= 2 * max(_WINDOW_S, interval_s):  # else it is idle, or gone
                present.append(_last_minute(log))
        self._heard = heard
        # Scrapes share a clock, so one that has fallen behind is of a replica that is down.
        scraped = [log for log in present if log.is_scraped and log.samples]
        newest_s = max((log.samples[-1].time_s or 0 for log in scraped), default=0)
        return [log for log in present if not (log.is_scraped and log.samples and _is_behind(log, newest_s))]


def _is_behind(log: ServerLog, newest_s: float) -> bool:
    times_s = np.array([sample.time_s or 0 for sample in log.samples])
    return bool(times_s[-1] and newest_s - times_s[-1] > max(_DOWN_S, _FEWEST_SAMPLES * usual_gap(times_s)))


def _last_minute(log: ServerLog) -> ServerLog:
    now_s = log.recent[-1].time_s if log.recent else None
    samples = [s for s in log.recent if now_s is None or s.time_s is None or now_s - s.time_s <= _WINDOW_S]
    samples = max(samples, log.recent[-_FEWEST_SAMPLES:] * log.is_scraped, key=len)
    events = [event for event in log.events if not samples or event.line >= samples[0].line]
    return structs.replace(log, samples=samples, events=events, thinning=1)
