"""Requests are present and nothing advances."""

import itertools
from dataclasses import replace
from functools import lru_cache

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Fix,
    TimeLost,
    cause,
    counted,
)
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind, Sample

FIX = (
    "no batching setting causes this. Run `py-spy dump --pid PID` on each engine and worker process to see "
    "where it waits (often a collective, a compilation or a transfer), then restart the server"
)
_CRAWL_TOKENS_PER_S = 0.05  # for each request
_LEAST_WRITTEN = 0.002  # of the pool, which logs round
_LEAST_FINAL_S = 8  # at the log's end: one of vLLM's intervals, allowing for its jitter
_LEAST_PASSING_S = 30  # where the engine went on afterwards
_LEAST_PASSING_SAMPLES = 3


@cause(Cause.ENGINE_STALLED, Branch.STALLED)
def assess(window: Window) -> Assessment | None:
    replica, log = window.replica, window.replica.log
    frozen = [sample for sample in window.busy if id(sample) in _stalled(replica)]
    if hangs := window.events_of(EventKind.HANG):
        last_progress = max((s.line for s in replica.samples if s.active and _advances(s, None)), default=0)
        hangs = [event for event in hangs if event.line > last_progress]
    if not frozen and not (hangs and (window.busy or not replica.samples)):
        return None
    evidence = [f"the server warns of a hang at {replica.place(hang.line)}" for hang in hangs[:1]]
    found = Assessment(
        TimeLost(1),
        "the server reports that a step does not end",
        evidence,
        Fix(FIX),
        "tokens are generated again",
        Confidence.POSSIBLE,
    )
    if not frozen:
        return found.reported(window, hangs)
    last, is_stale = frozen[-1], log.is_scraped and not log.counts_queue
    if last.scheduled:
        evidence.append(f"{last.scheduled:,} count as running, but no token was computed")
    else:
        evidence.append(
            "none is running: the first in the queue may never fit, or may wait for a KV transfer"
        )
    if last.kv_usage is not None:
        evidence.append(f"KV usage stays at {last.kv_usage:.1%}, so no prompt is being written either")
    if log.is_scraped and last.time_s is None:
        evidence.append("the scrapes have no times, so one that was given twice would look the same")
    if is_stale:
        evidence.append("these gauges keep the last step's values, so an idle server may look the same")
    return replace(
        found,
        summary=(
            f"{counted(last.active, 'request')} {'is' if last.active == 1 else 'are'} present and "
            "nothing advances"
        ),
        confidence=Confidence.LIKELY if hangs or (len(frozen) > 1 and not is_stale) else Confidence.POSSIBLE,
        samples=frozen,
    )


def _advances(sample: Sample, before: Sample | None) -> bool:
    if sample.tokens is not None and sample.output_tokens_per_s is None:
        return sample.scheduled > 0 and not (
            sample.context_tokens == 0 and (sample.step_ms or 0) > 1e3 * _LEAST_PASSING_S
        )
    if sample.output_tokens_per_s is None:
        return sample.scheduled > 0 or (sample.prompt_tokens_per_s is None and not sample.waiting)
    # A long prompt may be counted only when it is done, but its blocks show at once.
    writes = (
        before is not None
        and before.active > 0
        and (sample.kv_usage or 0) > (before.kv_usage or 0) + _LEAST_WRITTEN
    )
    moves = sample.output_tokens_per_s > _CRAWL_TOKENS_PER_S * sample.scheduled
    return moves or bool(sample.prompt_tokens_per_s) or writes


@lru_cache(maxsize=2)
def _stalled(replica: Replica) -> set[int]:
    """The ids of the samples of each stall that lasts to the log's end, or long enough to be no hiccup."""
    samples = replica.samples
    stalls: set[int] = set()
    pairs = zip([None, *samples], samples, strict=False)
    for is_stuck, group in itertools.groupby(
        pairs, lambda pair: pair[1].active > 0 and not _advances(pair[1], pair[0])
    ):
        if not is_stuck:
            continue
        run = list(group)
        start, end = run[0][0] or run[0][1], run[-1][1]
        seconds = end.time_s - start.time_s if end.time_s and start.time_s and run[0][0] else None
        if end is samples[-1]:
            lasts = (
                seconds is None
                or seconds >= _LEAST_FINAL_S
                or (len(run) >= _LEAST_PASSING_SAMPLES and end.tokens is not None)
            )
        else:
            seconds = end.time_s - start.time_s if end.time_s and start.time_s else None
            lasts = len(run) >= _LEAST_PASSING_SAMPLES if seconds is None else seconds >= _LEAST_PASSING_S
        stalls.update(id(sample) for _, sample in run if lasts)
    return stalls
