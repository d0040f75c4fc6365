"""Join an engine's windows by their cause, to say when each held and for what share of the time."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from batchscope.analysis.causes.base import NOTABLE
from batchscope.analysis.diagnosis.judge import Judgement
from batchscope.analysis.diagnosis.no_fault import conclude
from batchscope.analysis.evidence.clocks import FIRST_DATED_S
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import Cause, Span
from batchscope.records.server_log import Sample

NO_FAULT = (Cause.HEALTHY, Cause.UNDETERMINED)
_IDLE_GAP_S = 60


@dataclass(frozen=True)
class JoinedWindows:
    judgement: Judgement
    time_share: float | None = None
    spans: list[Span] = field(default_factory=list)


def cause_of(judgement: Judgement) -> Cause:
    return (judgement.faults[0] if judgement.faults else conclude(judgement)).cause


def join_by_cause(windows: list[Window]) -> list[JoinedWindows]:
    """The one under the heaviest load comes first, unless the engine ended in a stall."""
    if len(windows) == 1:
        return [JoinedWindows(Judgement(windows[0]))]
    by_cause: dict[Cause, list[int]] = defaultdict(list)
    for index, window in enumerate(windows):
        by_cause[cause_of(Judgement(window))].append(index)
    seconds = [_busy_seconds(window.busy) for window in windows]
    peak = max(window.mean_active for window in windows)

    def importance(cause: Cause) -> tuple[bool, bool, float]:
        has_ended = cause is Cause.ENGINE_STALLED and by_cause[cause][-1] == len(windows) - 1
        counted = [
            at for at in by_cause[cause] if cause not in NO_FAULT or 2 * windows[at].mean_active >= peak
        ]
        return not has_ended, cause in NO_FAULT, -sum(seconds[at] for at in counted)

    found = []
    for cause in sorted(by_cause, key=importance):
        indices = by_cause[cause]
        share = round(sum(seconds[at] for at in indices) / sum(seconds), 4)
        if share >= NOTABLE**2 or cause is Cause.ENGINE_STALLED:
            runs = [
                [windows[at] for _, at in run]
                for _, run in itertools.groupby(enumerate(indices), lambda x: x[1] - x[0])
            ]
            spans = [_span(run[0].busy[0], run[-1].busy[-1]) for run in runs]
            found.append(JoinedWindows(_joined([windows[at] for at in indices], cause), share, spans))
    return found


def _joined(windows: list[Window], cause: Cause) -> Judgement:
    """Unlike loads have no common mean, so only those near the heaviest are joined."""
    heaviest = max(windows, key=lambda window: window.mean_active)
    alike = [window for window in windows if window.mean_active >= NEAR**3 * heaviest.mean_active]
    joined = Judgement(
        replace(
            heaviest,
            samples=[sample for window in alike for sample in window.samples],
            busy=[sample for window in alike for sample in window.busy],
            events=[event for window in alike for event in window.events],
        )
    )
    return joined if not heaviest.is_from_clients and cause_of(joined) is cause else Judgement(heaviest)


def _busy_seconds(samples: list[Sample]) -> float:
    """A count of samples stands in where the log has no times."""
    gaps = [
        abs(sample.time_s - before.time_s)
        for before, sample in itertools.pairwise(samples)
        if before.time_s is not None
        and sample.time_s is not None
        # Between two bursts of a thinned log, or around a pause, the gap is not this sample's.
        and (
            sample.iteration is None or before.iteration is None or (sample.iteration - before.iteration == 1)
        )
    ]
    kept = [gap for gap in gaps if gap <= _IDLE_GAP_S]
    busy = len(samples)
    return busy * sum(kept) / len(kept) if sum(kept) else busy if samples[0].time_s is None else 1e-3


def _span(first: Sample, last: Sample) -> Span:
    lines = sorted((first.line, last.line))
    return Span(first_line=lines[0], last_line=lines[1], start=_clock(first.time_s), end=_clock(last.time_s))


def _clock(time_s: float | None) -> str | None:
    if time_s is None or not 0 <= time_s < 1e11:
        return None
    if time_s < FIRST_DATED_S:
        return f"+{int(time_s // 60)}:{int(time_s % 60):02}"
    return f"{datetime.fromtimestamp(time_s, UTC):%m-%d %H:%M:%S}"
