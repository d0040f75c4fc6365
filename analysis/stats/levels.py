"""Sum up a level's requests. docs/metrics.md defines each figure."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import structs

from batchscope.analysis.stats import statistics
from batchscope.analysis.stats.audit import judge_delivery
from batchscope.analysis.stats.backlog import judge_backlog
from batchscope.analysis.stats.conversations import describe_conversations, share_of_prompts
from batchscope.analysis.stats.full_load import Interval, full_load, is_steady_state
from batchscope.analysis.stats.statistics import SLICES, Histogram
from batchscope.analysis.stats.tally import Columns, Floats, Tally
from batchscope.records.load import RAMP_ROUNDS, Audit, Goodput, Level, Plan, RequestRecord, Stats
from batchscope.records.slo import Slo

_CHUNKS_AT_ONCE = 200_000
_YARDSTICKS = 16
_OPENING_RECORDS = 500  # they are stored as they end, so the first that were sent may lie this far in
_PEAK_SHARE = 0.03  # of the time; a briefer peak is one request ending as another begins


def summarize_level(
    plan: Plan,
    tally: Tally,
    records: Iterable[RequestRecord],
    audit: Audit,
    slo: Slo | None,
    *,
    simulated: bool,
    earlier: Iterable[RequestRecord] = (),
) -> Level:
    """`records` are the tally's own again: it does not keep their chunks.

    A level that began under another's load may have no request that did not queue. Give it the run's records
    from their start, as `earlier`.
    """
    every = tally.columns()
    done, whole = every.take(every.done), Interval.around(every)
    is_streamed = bool(np.isfinite(done.first_s).any())
    admitted_s = _admitted_s(done, earlier)
    full, in_full = full_load(every, plan, done.end_s - admitted_s)
    is_steady = is_steady_state(every, in_full, plan)
    window, counted = (full, every.take(in_full)) if is_steady else _last_of_a_slow_ramp(every, plan, full)
    # One round still has a stretch of full load, unless clients whose requests failed cut it short.
    loaded = full if is_steady or (plan.concurrency and not tally.failures) else whole
    timed = counted.take(counted.done)
    ttft_ms, latency_ms = timed.waits_ms()
    latency, ttft = statistics.describe(latency_ms), statistics.describe(ttft_ms[np.isfinite(ttft_ms)])
    in_flight = loaded.mean_count(every.sent_s, every.end_s)
    running = loaded.mean_count(admitted_s, done.end_s)
    total_tokens = int(done.tokens.sum())
    overall = total_tokens / whole.seconds
    tokens_per_s, ci95 = (
        _token_rate(done, admitted_s, window) if window != whole or is_steady else (overall, None)
    )
    itl, arrived = _token_gaps(records, window) if is_streamed else (Stats(), None)
    is_overloaded = bool(plan.rate and judge_backlog(every, plan.rate).grows)
    if is_overloaded and is_steady and arrived is not None:  # its requests speed up in the drain
        tokens_per_s, ci95 = float(arrived.mean()), statistics.half_width(arrived)
    thinking = loaded.mean_count(every.end_s, every.end_s + every.think_s) if plan.concurrency else 0.0
    audit = judge_delivery(
        plan, structs.replace(audit, resent=tally.resent), counted, in_flight, thinking, ttft, latency
    )
    reasons = (timed.answer_s != 0).any() or timed.unstreamed_tokens.any()
    answer_ms = ttft_ms + 1e3 * timed.answer_s[np.argsort(timed.start_s)] if reasons else None
    requests_per_s = tokens_per_s * len(done.tokens) / total_tokens if total_tokens else 0.0
    least_ttft_s = float(np.nanmin(done.first_s - done.sent_s)) if is_streamed else None
    level = Level(
        concurrency=plan.concurrency or max(1, round(in_flight)),
        rate=plan.rate,
        speedup=plan.speedup,
        valid=not audit.problems,
        completed=tally.completed,
        failed=tally.failures.total(),
        failures=dict(tally.failures),
        mean_input_tokens=tally.input_tokens / tally.completed if tally.completed else None,
        input_tokens_estimated=tally.input_estimated,
        output_tokens=total_tokens,
        output_tokens_estimated=tally.output_estimated,
        output_tokens_per_s=round(tokens_per_s, 3),
        output_tokens_per_s_ci95=ci95,
        overall_output_tokens_per_s=round(overall, 3),
        requests_per_s=round(requests_per_s, 3),
        effective_batch=round(running, 3),
        effective_batch_estimated=not is_streamed,
        decoding=round(loaded.mean_count(done.decoding_s, done.last_s), 3) if is_streamed else None,
        peak_batch=_peak(done, loaded) if is_streamed else None,
        ttft_ms=ttft,
        itl_ms=itl,
        latency_ms=latency,
        least_ttft_ms=None if least_ttft_s is None else round(least_ttft_s * 1e3, 3),
        steady=is_steady and not is_overloaded,
        overloaded=is_overloaded,
        start_s=whole.start_s,
        full_load_start_s=full.start_s,
        full_load_end_s=full.end_s,
        end_s=whole.end_s,
        audit=audit,
        simulated=simulated,
        first_answer_ms=None if answer_ms is None else statistics.describe(answer_ms[np.isfinite(answer_ms)]),
        unstreamed_tokens=int(done.unstreamed_tokens.sum()),
        prefix_hit_rate=share_of_prompts(timed.cached_tokens, timed),
        prefix_hit_ceiling=share_of_prompts(timed.reusable_tokens, timed),
        thinking=round(thinking, 3),
        conversations=describe_conversations(every, timed, admitted_s, loaded),
    )
    return structs.replace(level, goodput=_goodput(slo, counted, level)) if slo else level


def _last_of_a_slow_ramp(every: Columns, plan: Plan, full: Interval) -> tuple[Interval, Columns]:
    """With no steady state the whole level counts, unless most of it had far fewer clients."""
    whole, done = Interval.around(every), every.take(every.done)
    if not (plan.concurrency and len(done.end_s)):
        return whole, every
    round_s = float((done.end_s - done.start_s + done.think_s).mean())
    window = Interval(full.start_s - round_s, full.end_s)
    is_slow = full.start_s - whole.start_s > RAMP_ROUNDS * round_s
    if not (is_slow and (done.start_s >= window.start_s).any()):
        return whole, every
    return window, every.take(every.start_s >= window.start_s)


def _admitted_s(done: Columns, earlier: Iterable[RequestRecord]) -> Floats:
    """When each request stopped queueing, at the earliest.

    The first requests, and the quickest, waited for no other. One with n times their tokens takes at most n
    times as long, to its first token or, where replies come whole, to its end. Cached tokens may be free.
    """
    opening = Tally()
    for record in itertools.islice(earlier, _OPENING_RECORDS):
        if not record.failure:
            opening.add(record)
    seen_s, sizes = _first_seen(done)
    yardsticks = _yardsticks(done.sent_s, seen_s, sizes)
    if opening.count:
        first = opening.columns()
        yardsticks += _yardsticks(first.sent_s, *_first_seen(first))
    least_s = seen_s - done.sent_s
    for taken_s, known in yardsticks:
        times = functools.reduce(np.maximum, map(np.divide, sizes, known), np.ones(1))
        np.minimum(least_s, taken_s * times, out=least_s)
    return seen_s - least_s


def _yardsticks(sent_s: Floats, seen_s: Floats, sizes: list[Floats]) -> list[tuple[float, list[float]]]:
    taken_s = seen_s - sent_s
    chosen = {*np.argsort(sent_s)[:_YARDSTICKS], *np.argsort(taken_s)[:_YARDSTICKS]}
    return [(taken_s[index], [size[index] for size in sizes]) for index in chosen]


def _first_seen(done: Columns) -> tuple[Floats, list[Floats]]:
    """When each request was first seen to run, and the measures of its work until then."""
    is_whole = np.isnan(done.first_s)
    sizes = [done.prompt_tokens, np.where(is_whole, np.maximum(done.tokens, 1), 1)]
    sizes += (
        np.maximum(done.prompt_tokens - np.nan_to_num(spared), 1)
        if (spared > 0).any()
        else done.prompt_tokens
        for spared in (done.cached_tokens, done.reusable_tokens)
    )
    return np.where(is_whole, done.end_s, done.decoding_s), sizes


def _token_rate(done: Columns, admitted_s: Floats, window: Interval) -> tuple[float, float | None]:
    """Tokens are spread over their request's time in the server: they come in waves, which edges cut."""
    from_s = np.minimum(admitted_s, done.end_s - 1e-6)
    rates = done.tokens / (done.end_s - from_s)
    edges_s = np.linspace(window.start_s, window.end_s, SLICES + 1).tolist()
    means = np.array(
        [Interval(*pair).mean_count(from_s, done.end_s, rates) for pair in itertools.pairwise(edges_s)]
    )
    return float(means.mean()), statistics.half_width(means)


def _token_gaps(records: Iterable[RequestRecord], window: Interval) -> tuple[Stats, Floats]:
    """With them, the tokens a second that arrived in each slice."""
    gaps, arrived = Histogram(), np.zeros(SLICES)
    for batch in _batches(records):
        sizes = np.array([len(record.chunks_ms) for record in batch])
        counts = np.array([record.output_tokens for record in batch])
        chunks_ms = np.fromiter(itertools.chain.from_iterable(record.chunks_ms for record in batch), float)
        offsets_s = np.repeat([record.start_s - window.start_s for record in batch], sizes) + chunks_ms / 1e3
        inside = (offsets_s >= 0) & (offsets_s <= window.seconds + 1e-5)  # chunks are stored to 10 us
        slices = np.clip(offsets_s / window.seconds * SLICES, 0, SLICES - 1).astype(np.intp)
        arrived += np.bincount(slices[inside], np.repeat(counts / sizes, sizes)[inside], SLICES)
        inside[np.cumsum(sizes) - sizes] = False
        scales = np.repeat([record.gap_scale for record in batch], sizes)
        gaps.add((np.diff(chunks_ms, prepend=0) * scales)[inside], slices[inside])
    return gaps.describe(), arrived * SLICES / window.seconds


def _batches(records: Iterable[RequestRecord]) -> Iterator[list[RequestRecord]]:
    batch, size = [], 0
    for record in records:
        if record.chunks_ms and not record.failure:
            batch.append(record)
            size += len(record.chunks_ms) + 10  # for the record itself
        if size >= _CHUNKS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _peak(done: Columns, window: Interval) -> int:
    streamed = np.isfinite(done.first_s)
    times_s = np.concatenate([done.decoding_s[streamed], done.last_s[streamed]])
    order = np.argsort(times_s, kind="stable")
    counts = np.cumsum(np.where(order < streamed.sum(), 1, -1), dtype=np.int32)[:-1]
    held_s = np.diff(np.clip(times_s[order], window.start_s, window.end_s))
    seconds_at_least = np.bincount(counts, held_s, 2)[:0:-1].cumsum()[::-1]  # for counts from 1 up
    return int((seconds_at_least >= _PEAK_SHARE * max(seconds_at_least[0], 1e-9)).sum())


def _goodput(slo: Slo, counted: Columns, level: Level) -> Goodput:
    """Under a backlog that grows, the requests that kept the SLO did so only because the level was short."""
    good = counted.done & (not level.overloaded)
    for limit_ms, seconds in (
        (slo.ttft_ms, counted.first_s - counted.start_s),
        (slo.itl_ms, counted.itl_s),
        (slo.latency_ms, counted.end_s - counted.start_s),
    ):
        good = good & (seconds * 1e3 <= limit_ms) if limit_ms else good
    share, ci95 = float(good.mean()), statistics.share_half_width(good[np.argsort(counted.start_s)])
    served = max(1, int(counted.done.sum()))
    # A window may by chance hold more than its share of the arrivals.
    sent_per_s = (level.requests_per_s or 0) * len(good) / served
    offered_per_s = min(sent_per_s, level.rate or math.inf)
    good_tokens = counted.tokens[good].sum().item() / max(1, np.nansum(counted.tokens).item())
    rate_error = 0 if level.rate else (level.output_tokens_per_s_ci95 or 0) / (level.output_tokens_per_s or 1)
    return Goodput(
        share=round(share, 4),
        share_ci95=ci95,
        requests_per_s=round(offered_per_s * share, 3),
        requests_per_s_ci95=round(offered_per_s * math.hypot(ci95, share * rate_error), 3),
        output_tokens_per_s=round(
            level.output_tokens_per_s * good_tokens * offered_per_s / (sent_per_s or 1), 3
        ),
        meets_slo=share >= slo.share and (level.steady or not level.rate),
    )
