"""Steps and requests on one time axis, in the JSON trace format that Perfetto opens."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import msgspec

from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.stats.curve import load_of
from batchscope.records.iteration import Iteration
from batchscope.records.load import RequestRecord

Event = dict[str, Any]
OPENING = '{"otherData":{"writer":"batchscope"},"displayTimeUnit":"ms","traceEvents":['
_FIRST_LEVEL_PID = 1000


class _Step(NamedTuple):
    time_s: float
    step_ms: float | None  # None for a snapshot
    counters: dict[str, float | None]
    facts: dict[str, Any]


def has_trace(subject: Subject) -> bool:
    return next(_events(subject), None) is not None


def write_trace(subject: Subject, stream: TextIO) -> None:
    """An event at a time, since a long run has millions."""
    stream.write(OPENING)
    for index, event in enumerate(_events(subject)):
        stream.write(("," if index else "") + "\n" + msgspec.json.encode(event).decode())
    stream.write("\n]}\n")


def _events(subject: Subject) -> Iterator[Event]:
    if subject.iterations:
        yield from _engine(1, "Engine" + " (simulated)" * subject.simulated, map(_own, subject.iterations()))
    for pid, replica in enumerate([] if subject.iterations else subject.servers, 1):
        log = replica.log
        is_one_of_several = any(each.name != replica.name for each in subject.servers)
        title = replica.name if is_one_of_several else replica.server.title
        notes = [log.engine, "simulated" * log.simulated, f"1 in {log.thinning} samples" * (log.thinning > 1)]
        name = ", ".join(filter(None, [title, *notes]))
        yield from _engine(pid, name, _sampled(replica))
    # Only the first chunk is needed, and a long run's would fill the memory.
    records = [
        msgspec.structs.replace(record, chunks_ms=record.chunks_ms[:1])
        for record in (subject.requests() if subject.requests else ())
    ]
    # Under Locust, a level's last requests end among those of the next.
    records.sort(key=lambda record: (record.level, record.start_s, record.client))
    for position, of_level in itertools.groupby(records, lambda record: record.level):
        level = subject.levels[position] if position < len(subject.levels) else None
        notes = [f"At {load_of(level)}", "invalid" * (not level.valid)] if level else ["Unfinished"]
        name = ", ".join(filter(None, [*notes, "simulated" * subject.simulated]))
        yield _named(_FIRST_LEVEL_PID + position, name)
        yield from _requests(_FIRST_LEVEL_PID + position, of_level)


def _own(step: Iteration) -> _Step:
    counters: dict[str, float | None] = {
        "scheduled requests": step.scheduled_requests,
        "waiting requests": step.waiting_requests,
        "KV blocks used": step.kv_blocks_used,
        "KV blocks reserved": step.kv_blocks_reserved,
    }
    names = (
        "iteration",
        "context_requests",
        "generation_requests",
        "context_tokens",
        "device_ms",
        "stopped_by",
    )
    return _Step(step.start_s, step.step_ms, counters, {name: getattr(step, name) for name in names})


def _sampled(replica: Replica) -> Iterator[_Step]:
    for sample in replica.samples:
        if sample.time_s is not None:
            usage = sample.kv_usage and round(100 * sample.kv_usage, 2)
            counters = {
                "scheduled requests": sample.scheduled,
                "waiting requests": sample.waiting,
                "KV used, %": usage,
            }
            facts = {
                "iteration": sample.iteration,
                "context_requests": sample.context_requests,
                "generation_requests": sample.generating,
            }
            yield _Step(sample.time_s, sample.step_ms, counters, facts)


def _engine(pid: int, name: str, steps: Iterator[_Step]) -> Iterator[Event]:
    shown: dict[str, float | None] = {}
    free_us = 0
    for index, step in enumerate(steps):
        if not index:
            yield _named(pid, name)
            yield _row(pid, pid, "steps")
        time_us = round(step.time_s * 1e6)
        for counter, value in step.counters.items():
            if value != shown.get(counter) and value is not None:
                shown[counter] = value
                yield {"ph": "C", "pid": pid, "ts": time_us, "name": counter, "args": {"value": value}}
        if step.step_ms:
            prefills, decodes = step.facts["context_requests"], step.facts["generation_requests"]
            kind = "mixed" if prefills and decodes else "prefill" if prefills else "decode"
            # Rounding can make neighbours overlap, and Perfetto drops slices that overlap without nesting.
            start_us = max(time_us, free_us)
            free_us = max(start_us, time_us + round(step.step_ms * 1e3))
            yield _slice(pid, pid, kind, start_us, free_us, step.facts)


def _requests(pid: int, records: Iterator[RequestRecord]) -> Iterator[Event]:
    """In the order of their starts, each takes the lowest row that is free."""
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for record in records:
        start_us, end_us = round(record.start_s * 1e6), round(record.end_s * 1e6)
        while busy and busy[0][0] <= start_us:
            heapq.heappush(free, heapq.heappop(busy)[1])
        is_new = not free
        row = len(busy) if is_new else heapq.heappop(free)
        heapq.heappush(busy, (end_us, row))
        tid = pid * 100_000 + row  # thread ids are the whole trace's
        if is_new:
            yield _row(pid, tid, "requests")
        facts = {name: getattr(record, name) for name in ("client", "input_tokens", "output_tokens")}
        if record.failure or not record.chunks_ms:
            kind = f"failed: {record.failure}" if record.failure else "whole reply"
            yield _slice(pid, tid, kind, start_us, end_us, facts)
        else:
            first_us = min(end_us, start_us + round(record.chunks_ms[0] * 1e3))
            yield _slice(pid, tid, "waiting and prefill", start_us, first_us, facts)
            yield _slice(pid, tid, "generating", first_us, end_us, facts)


def _named(pid: int, name: str) -> Event:
    return {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}


def _row(pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}


def _slice(pid: int, tid: int, name: str, start_us: int, end_us: int, facts: dict[str, Any]) -> Event:
    known = {key: value for key, value in facts.items() if value is not None}
    return {
        "ph": "X",
        "pid": pid,
        "tid": tid,
        "name": name,
        "ts": start_us,
        "dur": end_us - start_us,
        "args": known,
    }
