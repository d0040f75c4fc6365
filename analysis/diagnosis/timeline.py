"""Join an engine's windows by their cause, to say when each held and for what share of the time."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from msgspec import structs

from batchscope.analysis.causes.base import NOTABLE
from batchscope.analysis.diagnosis.judge import Judgement, Verdict
from batchscope.analysis.diagnosis.no_fault import conclude
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import Cause, Span
from batchscope.records.server_log import FIRST_DATED_S, LAST_DATED_S, Sample

NO_FAULT = (Cause.HEALTHY, Cause.UNDETERMINED)
_IDLE_GAP_S = 60
_INCIDENT_S = 120  # a queue that lasts so long is told, however long the log


@dataclass(frozen=True)
class JoinedWindows:
    judgement: Judgement
    time_share: float | None = None
    spans: list[Span] = field(default_factory=list)


def verdict_of(judgement: Judgement) -> Verdict:
    return judgement.faults[0] if judgement.faults else conclude(judgement)


def join_by_cause(windows: list[Window]) -> list[JoinedWindows]:
    """The one under the heaviest load comes first, unless the engine ended in a stall."""
    if len(windows) == 1:
        judgement = Judgement(windows[0])
        is_logged = windows[0].busy and not windows[0].is_from_clients
        return [
            JoinedWindows(judgement, None, [_span(windows, [verdict_of(judgement)])] if is_logged else [])
        ]
    verdicts = [verdict_of(Judgement(window)) for window in windows]
    by_cause: dict[Cause, list[int]] = defaultdict(list)
    for index, verdict in enumerate(verdicts):
        by_cause[verdict.cause].append(index)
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
        busy_s = sum(seconds[at] for at in indices)
        share = round(busy_s / sum(seconds), 4)
        is_incident = (
            cause not in NO_FAULT and busy_s >= _INCIDENT_S and any(windows[at].held for at in indices)
        )
        if share >= NOTABLE**2 or is_incident or cause is Cause.ENGINE_STALLED:
            runs = [
                [at for _, at in run]
                for _, run in itertools.groupby(enumerate(indices), lambda x: x[1] - x[0])
            ]
            spans = [_span([windows[at] for at in run], [verdicts[at] for at in run]) for run in runs]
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
    return (
        joined if not heaviest.is_from_clients and verdict_of(joined).cause is cause else Judgement(heaviest)
    )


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
    kept = [gap for gap in gaps if gap <= max(_IDLE_GAP_S, 2 * min(gaps))]
    busy = len(samples)
    return busy * sum(kept) / len(kept) if sum(kept) else busy if samples[0].time_s is None else 1e-3


def _span(windows: list[Window], verdicts: list[Verdict]) -> Span:
    """From the first to the last sample that shows it, where a verdict names those."""
    window, log = windows[0], windows[0].replica.log
    first, last = (
        (
            (verdicts[at].window is windows[at] and verdicts[at].assessment.samples)
            or windows[at].held
            or windows[at].busy
        )[at]
        for at in (0, -1)
    )
    lines = sorted(map(log.line_in_file, (first.line, last.line)))
    is_dated = all(FIRST_DATED_S <= (sample.time_s or 0) < LAST_DATED_S for sample in (first, last))
    return Span(
        first_line=lines[0],
        last_line=lines[1],
        start=clock(first.time_s),
        end=clock(last.time_s),
        start_s=first.time_s if is_dated else None,
        end_s=last.time_s if is_dated else None,
        replicas=[log.replica] * window.context.is_one_of_several,
    )


def join_spans(spans: list[Span]) -> list[Span]:
    """Those of several replicas that overlap in time become one."""
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start_s or 0):
        last = joined[-1] if joined else None
        if (
            last
            and last.end_s
            and span.start_s
            and span.start_s <= last.end_s + _IDLE_GAP_S * (span.replicas != [])
        ):
            later = max(last, span, key=lambda each: each.end_s or 0)
            replicas = list(dict.fromkeys([*last.replicas, *span.replicas]))
            joined[-1] = structs.replace(last, end=later.end, end_s=later.end_s, replicas=replicas)
        else:
            joined.append(span)
    return joined


def clock(time_s: float | None) -> str | None:
    if time_s is None or not 0 <= time_s < LAST_DATED_S:
        return None
    if time_s < FIRST_DATED_S:
        return f"+{int(time_s // 60)}:{int(time_s % 60):02}"
    return f"{datetime.fromtimestamp(time_s, UTC):%m-%d %H:%M:%S}"
