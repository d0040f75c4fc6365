"""Watch growing logs and metrics URLs, and say whenever the diagnosis changes."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.errors import BatchscopeError, ServerError
from batchscope.perf.hints import Hints
from batchscope.records.finding import Cause, Finding
from batchscope.records.server_log import ServerLog
from batchscope.terminal import notify
from batchscope.workflows.analyze import Analysis, Inputs, conclude
from batchscope.workflows.live_sources import LiveSource, MetricsUrl, follow_path

_WINDOW_S = 60  # what "now" means
_POLLS_TO_TRIP = 3  # so that a burst of arrivals does not end the watch
_FAILURES_TO_GIVE_UP = 5


@dataclass(frozen=True)
class Watch:
    interval_s: float
    duration_s: float | None
    clients: int | None
    stop_on: Collection[Cause]
    key_variable: str | None
    hints: Hints = field(default_factory=Hints)


@dataclass(frozen=True)
class Outcome:
    analysis: Analysis
    ended_by: BaseException | None = None  # to be raised once the analysis has been shown


def follow(names: Sequence[str], watch: Watch, on_change: Callable[[Finding], None]) -> Outcome:
    """The diagnosis of all that was read or, if a cause in `stop_on` ended the watch, of that moment."""
    inputs = Inputs.gather(names, hints=watch.hints)
    urls = (MetricsUrl(url, watch.key_variable) for url in inputs.urls)
    sources: list[LiveSource] = [*map(follow_path, inputs.paths), *urls]
    files = [source.file for source in sources]
    start_s, shown, tripped, failures = time.monotonic(), None, 0, 0
    ended_by: BaseException | None = None
    for source in sources:
        source.poll()  # a server that is not there at the start is an error at once
    notify(f"Following {', '.join(file.source for file in files)}. Press Ctrl-C to stop.")
    try:
        while True:
            logs = _present([log for file in files for log in file.logs])
            tables = [table for file in files for table in file.tables]
            findings = diagnose(Evidence(logs, tables=tables, clients=watch.clients, hints=watch.hints))
            if findings and (findings[0].cause, findings[0].knob) != shown:
                shown = findings[0].cause, findings[0].knob
                on_change(findings[0])
            # Settings alone may suggest a cause, but the watch is for what the load shows.
            is_loaded = any(sample.active for log in logs for sample in log.samples)
            holds = is_loaded and any(finding.cause in watch.stop_on for finding in findings)
            tripped = tripped + 1 if holds else 0
            if tripped >= _POLLS_TO_TRIP:
                return Outcome(Analysis(findings, None, files))
            left_s = (watch.duration_s or float("inf")) - (time.monotonic() - start_s)
            if left_s <= 0 or (not inputs.urls and any(source.has_ended for source in sources)):
                break
            time.sleep(min(watch.interval_s, left_s))
            failures = _poll(sources, failures)
    except (KeyboardInterrupt, BatchscopeError, OSError) as error:
        ended_by = error
        if not any(file.lines_read for file in files):
            raise
    return Outcome(conclude(inputs, files, watch.clients), ended_by)


def _poll(sources: list[LiveSource], failures: int) -> int:
    """Gives the count of failed polls in a row."""
    failed = None
    for source in sources:
        try:
            source.poll()
        except ServerError as error:
            failed = error
    if failed and failures + 1 >= _FAILURES_TO_GIVE_UP:
        raise failed
    if failed:
        notify(f"warning: {failed}")
    return failures + 1 if failed else 0


def _present(logs: list[ServerLog]) -> list[ServerLog]:
    """The last minute of each engine's latest start, and all the settings."""
    latest = {(log.source, log.server, log.engine): log for log in logs if log.is_observed}
    present = [log for log in logs if not log.is_observed]
    for log in latest.values():
        now_s = log.recent[-1].time_s if log.recent else None
        samples = [
            s for s in log.recent if now_s is None or s.time_s is None or now_s - s.time_s <= _WINDOW_S
        ]
        events = [event for event in log.events if not samples or event.line >= samples[0].line]
        present.append(structs.replace(log, samples=samples, events=events, thinning=1))
    return present
