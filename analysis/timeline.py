"""Judge a long log in parts, to say when each cause held and for what share of the time."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from batchscope.analysis.clocks import FIRST_DATED_S
from batchscope.analysis.judge import judge
from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import Verdict
from batchscope.analysis.server import Server
from batchscope.records.finding import Cause, Span
from batchscope.records.server_log import Event, Sample

_SHORTEST_PART_S = 60
_FEWEST_SAMPLES = 6
_FEWEST_STEPS = 200
_UNTIMED_PART_SAMPLES = 2000
_MOST_PARTS = 120
_IDLE_GAP_S = 60
_LEADING_SHARE = 0.1  # a fault that held for less of the loaded time is listed after a clean bill
_LEAST_SHARE = 0.01
NO_FAULT = (Cause.HEALTHY, Cause.UNDETERMINED)


@dataclass
class Episode:
    """All the parts of a log that had one cause."""

    period: Period
    verdicts: list[Verdict]
    time_share: float | None = None
    spans: list[Span] = field(default_factory=list)


@dataclass
class _Part:
    index: int
    period: Period
    verdicts: list[Verdict]
    seconds: float


def episodes(server: Server) -> list[Episode]:
    """The most important first."""
    windows = _windows(server.samples)
    if len(windows) < 2:
        period = Period.loaded(server, server.samples, server.log.events)
        return [Episode(period, judge(period))]
    parts: dict[Cause, list[_Part]] = defaultdict(list)
    for index, (samples, events) in enumerate(zip(windows, _deal(server.log.events, windows), strict=True)):
        period = Period.loaded(server, samples, events)
        if period.samples:
            verdicts = judge(period)
            parts[verdicts[0].cause].append(_Part(index, period, verdicts, _busy_seconds(samples)))
    if not parts:
        period = Period.loaded(server, [], server.log.events)
        return [Episode(period, judge(period))]
    every = [part for group in parts.values() for part in group]
    total_s, last = sum(part.seconds for part in every), max(every, key=lambda part: part.index)
    peak = max(part.period.mean_active for part in every)
    loaded_s = sum(
        p.seconds for p in every if 2 * p.period.mean_active >= peak or p.verdicts[0].cause not in NO_FAULT
    )

    def importance(cause: Cause) -> tuple[int, float]:
        seconds = sum(part.seconds for part in parts[cause])
        if cause is Cause.ENGINE_STALLED and last.verdicts[0].cause is cause:
            return 0, -seconds
        if cause in NO_FAULT:
            seconds = sum(p.seconds for p in parts[cause] if 2 * p.period.mean_active >= peak)
            return 2, -seconds
        return 1 if seconds >= _LEADING_SHARE * loaded_s else 3 if Cause.HEALTHY in parts else 1, -seconds

    ranked = [_join(server, parts[cause], total_s) for cause in sorted(parts, key=importance)]
    return [
        e
        for e in ranked
        if e is ranked[0]
        or (e.time_share or 0) >= _LEAST_SHARE
        or e.verdicts[0].cause is Cause.ENGINE_STALLED
    ]


def _windows(samples: list[Sample]) -> list[list[Sample]]:
    fewest = max(
        _FEWEST_STEPS if samples and samples[0].iteration is not None else _FEWEST_SAMPLES,
        len(samples) // _MOST_PARTS,
    )
    windows: list[list[Sample]] = [[]]
    for sample in samples:
        window = windows[-1]
        if len(window) >= fewest:
            start_s = window[0].time_s
            untimed = start_s is None or sample.time_s is None
            enough = len(window) >= (
                _UNTIMED_PART_SAMPLES if sample.iteration is not None else 5 * _FEWEST_SAMPLES
            )
            if enough if untimed else abs((sample.time_s or 0) - (start_s or 0)) >= _SHORTEST_PART_S:
                windows.append([])
        windows[-1].append(sample)
    if len(windows) > 1 and 2 * len(windows[-1]) < len(windows[-2]):
        windows[-2:] = [windows[-2] + windows[-1]]
    return windows if len(windows) > 2 else [samples]


def _deal(events: list[Event], windows: list[list[Sample]]) -> list[list[Event]]:
    order = sorted(range(len(windows)), key=lambda index: windows[index][0].line)
    ends = [max(windows[index][0].line, windows[index][-1].line) for index in order]
    dealt: list[list[Event]] = [[] for _ in windows]
    for event in events:
        dealt[order[min(bisect_left(ends, event.line), len(ends) - 1)]].append(event)
    return dealt


def _busy_seconds(samples: list[Sample]) -> float:
    """A count of samples stands in where the log has no times."""
    gaps = [
        abs(sample.time_s - before.time_s)
        for before, sample in itertools.pairwise(samples)
        if sample.active
        and before.time_s is not None
        and sample.time_s is not None
        # Between two bursts of a thinned log, or around a pause, the gap is not this sample's.
        and (
            sample.iteration is None
            or before.iteration is None
            or (sample.iteration - before.iteration == 1 and before.active)
        )
    ]
    kept = [gap for gap in gaps if gap <= _IDLE_GAP_S]
    busy = sum(sample.active > 0 for sample in samples)
    return busy * sum(kept) / len(kept) if sum(kept) else busy if samples[0].time_s is None else 1e-3


def _join(server: Server, parts: list[_Part], total_s: float) -> Episode:
    busy = [sample for part in parts for sample in part.period.busy]
    period = Period.loaded(server, busy, [event for part in parts for event in part.period.events])
    verdicts = judge(period)
    if verdicts[0].cause is not parts[0].verdicts[0].cause:  # their loads differ too much to be one period
        fullest = max(parts, key=lambda part: part.period.mean_active)
        period, verdicts = fullest.period, fullest.verdicts
    runs = [
        [part for _, part in run]
        for _, run in itertools.groupby(enumerate(parts), lambda item: item[1].index - item[0])
    ]
    spans = [_span(run[0].period.busy[0], run[-1].period.busy[-1]) for run in runs]
    return Episode(period, verdicts, round(sum(part.seconds for part in parts) / total_s, 4), spans)


def _span(first: Sample, last: Sample) -> Span:
    lines = sorted((first.line, last.line))
    return Span(first_line=lines[0], last_line=lines[1], start=_clock(first.time_s), end=_clock(last.time_s))


def _clock(time_s: float | None) -> str | None:
    if time_s is None or not 0 <= time_s < 1e11:
        return None
    if time_s < FIRST_DATED_S:
        return f"+{int(time_s // 60)}:{int(time_s % 60):02}"
    return f"{datetime.fromtimestamp(time_s, UTC):%m-%d %H:%M:%S}"
