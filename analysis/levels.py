"""Sum up a level's requests. docs/sweep.md defines each figure."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from batchscope.analysis import statistics
from batchscope.analysis.audit import judge_delivery
from batchscope.analysis.statistics import SLICES, Histogram
from batchscope.analysis.tally import Columns, Floats, Mask, Tally
from batchscope.records.load import Audit, Goodput, Level, Plan, RequestRecord, Stats
from batchscope.records.slo import Slo

_CHUNKS_AT_ONCE = 200_000
_PEAK_SHARE = 0.03  # of the time; a briefer peak is one request ending as another begins


@dataclass(frozen=True)
class Window:
    start_s: float
    end_s: float

    @property
    def seconds(self) -> float:
        return max(self.end_s - self.start_s, 1e-6)

    def mean_count(self, from_s: Floats, to_s: Floats) -> float:
        """How many of these spans were open at once, on average."""
        overlaps_s = np.minimum(to_s, self.end_s) - np.maximum(from_s, self.start_s)
        return float(overlaps_s[overlaps_s > 0].sum()) / self.seconds


def summarize_level(
    plan: Plan,
    tally: Tally,
    records: Iterable[RequestRecord],
    audit: Audit,
    slo: Slo | None,
    *,
    simulated: bool,
) -> Level:
    """`records` are the tally's own again: it does not keep their chunks."""
    every = tally.columns()
    whole = Window(float(every.start_s.min()), float(every.end_s.max()))
    full, in_full = _full_load(every, plan)
    is_steady = bool((in_full & every.done).any()) and 2 * int(in_full.sum()) >= (
        plan.concurrency or tally.count
    )
    window, counted = (full, every.take(in_full)) if is_steady else (whole, every)
    done, timed = every.take(every.done), counted.take(counted.done)
    order = np.argsort(timed.start_s)
    latency_ms, ttft_ms = (((to_s - timed.start_s) * 1e3)[order] for to_s in (timed.end_s, timed.first_s))
    latency = statistics.describe(latency_ms)
    in_flight = full.mean_count(every.sent_s, every.end_s)
    total_tokens = int(done.tokens.sum())
    overall = total_tokens / whole.seconds

    is_streamed = bool(np.isfinite(done.first_s).any())
    if is_streamed:
        slice_rates, itl = _token_timeline(records, window)
        tokens_per_s, ci95 = (
            float(slice_rates.mean()),
            statistics.half_width(slice_rates) if is_steady else None,
        )
        batch = full.mean_count(done.first_s, done.last_s)
    else:
        tokens_per_s, ci95 = (
            _whole_reply_rate(plan, timed, done, window, latency) if is_steady else (overall, None)
        )
        itl, batch = Stats(), min(in_flight, tokens_per_s * _least_seconds_per_token(done))
    audit = judge_delivery(plan, structs.replace(audit, resent=tally.resent), counted, in_flight, latency)
    requests_per_s = tokens_per_s * len(done.tokens) / total_tokens if total_tokens else 0.0
    least_ttft_s = float(np.nanmin(done.first_s - done.sent_s)) if is_streamed else None
    return Level(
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
        effective_batch=round(batch, 3),
        effective_batch_estimated=not is_streamed,
        running=round(batch if least_ttft_s is None else _running(done, full, least_ttft_s), 3),
        peak_batch=_peak(done, full) if is_streamed else None,
        ttft_ms=statistics.describe(ttft_ms[np.isfinite(ttft_ms)]),
        itl_ms=itl,
        latency_ms=latency,
        least_ttft_ms=None if least_ttft_s is None else round(least_ttft_s * 1e3, 3),
        goodput=_goodput(slo, counted, requests_per_s, tokens_per_s) if slo else None,
        steady=is_steady,
        start_s=whole.start_s,
        full_load_start_s=full.start_s,
        full_load_end_s=full.end_s,
        end_s=whole.end_s,
        audit=audit,
        simulated=simulated,
    )


def _full_load(every: Columns, plan: Plan) -> tuple[Window, Mask]:
    """From the end of the ramp-up to the start of the drain, and the requests that started in it."""
    if plan.concurrency:
        _, clients = np.unique(every.client, return_inverse=True)
        first_starts, last_ends = np.full(clients.max() + 1, np.inf), np.zeros(clients.max() + 1)
        np.minimum.at(first_starts, clients, every.start_s)
        np.maximum.at(last_ends, clients, every.end_s)
        start_s, end_s = float(first_starts.max()), float(last_ends.min())
    else:
        start_s, end_s = float(every.end_s.min()), float(every.start_s.max())
    if end_s <= start_s:
        return Window(float(every.start_s.min()), float(every.end_s.max())), np.zeros(len(every.client), bool)
    has_ramp = plan.concurrency != 1
    return Window(start_s, end_s), (every.start_s > start_s if has_ramp else True) & (every.start_s <= end_s)


def _token_timeline(records: Iterable[RequestRecord], window: Window) -> tuple[Floats, Stats]:
    """Tokens a second in each slice of the window, and the gaps between tokens in it."""
    tokens, gaps = np.zeros(SLICES), Histogram()
    for batch in _batches(records):
        sizes = np.array([len(record.chunks_ms) for record in batch])
        counts = np.array([record.output_tokens for record in batch])
        chunks_ms = np.fromiter(itertools.chain.from_iterable(record.chunks_ms for record in batch), float)
        offsets_s = np.repeat([record.start_s - window.start_s for record in batch], sizes) + chunks_ms / 1e3
        inside = (offsets_s >= 0) & (offsets_s <= window.seconds + 1e-5)  # chunks are stored to 10 us
        slices = np.clip(offsets_s / window.seconds * SLICES, 0, SLICES - 1).astype(np.intp)
        tokens += np.bincount(slices[inside], np.repeat(counts / sizes, sizes)[inside], SLICES)
        # Chunks are not tokens. Scaled so, a request's gaps average (last - first) / (tokens - 1).
        scales = np.repeat((sizes - 1) / np.maximum(counts - 1, 1), sizes)
        inside[np.cumsum(sizes) - sizes] = False
        gaps.add((np.diff(chunks_ms, prepend=0) * scales)[inside], slices[inside])
    return tokens * SLICES / window.seconds, gaps.describe()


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


def _whole_reply_rate(
    plan: Plan, timed: Columns, done: Columns, window: Window, latency: Stats
) -> tuple[float, float | None]:
    """A closed loop's replies come in waves, which a window's edges would cut. Little's law has no edges."""
    if not plan.concurrency:
        ended = done.take((done.end_s > window.start_s) & (done.end_s <= window.end_s))
        tokens, _ = np.histogram(ended.end_s, SLICES, (window.start_s, window.end_s), weights=ended.tokens)
        return float(tokens.sum()) / window.seconds, statistics.half_width(tokens * SLICES / window.seconds)
    served_s = max(float((timed.end_s - timed.sent_s).sum()), 1e-6)
    rate = window.mean_count(done.sent_s, done.end_s) * float(timed.tokens.sum()) / served_s
    return rate, round(
        rate * latency.ci95 / latency.mean, 3
    ) if latency.ci95 is not None and latency.mean else None


def _least_seconds_per_token(done: Columns) -> float:
    """Some first request waited for no other, so it shows what the server takes once a request runs."""
    if not done.tokens.any():
        return 0.0
    paces_s = ((done.end_s - done.sent_s) / np.maximum(done.tokens, 1))[done.tokens > 0]
    return float(paces_s.min())


def _running(done: Columns, window: Window, least_ttft_s: float) -> float:
    """A request is taken to have run from the quickest TTFT before its first token."""
    return window.mean_count(done.first_s - least_ttft_s, done.last_s)


def _peak(done: Columns, window: Window) -> int:
    streamed = np.isfinite(done.first_s)
    times_s = np.concatenate([done.first_s[streamed], done.last_s[streamed]])
    order = np.argsort(times_s, kind="stable")
    counts = np.cumsum(np.where(order < streamed.sum(), 1, -1), dtype=np.int32)[:-1]
    held_s = np.diff(np.clip(times_s[order], window.start_s, window.end_s))
    seconds_at_least = np.bincount(counts, held_s, 2)[:0:-1].cumsum()[::-1]  # for counts from 1 up
    return int((seconds_at_least >= _PEAK_SHARE * max(seconds_at_least[0], 1e-9)).sum())


def _goodput(slo: Slo, counted: Columns, requests_per_s: float, tokens_per_s: float) -> Goodput:
    good = counted.done
    for limit_ms, seconds in (
        (slo.ttft_ms, counted.first_s - counted.start_s),
        (slo.itl_ms, (counted.last_s - counted.first_s) / np.maximum(counted.tokens - 1, 1)),
        (slo.latency_ms, counted.end_s - counted.start_s),
    ):
        good = good & (seconds * 1e3 <= limit_ms) if limit_ms else good
    share = float(good.mean())
    return Goodput(
        share=round(share, 4),
        requests_per_s=round(requests_per_s * int(good.sum()) / max(1, int(counted.done.sum())), 3),
        output_tokens_per_s=round(
            tokens_per_s * counted.tokens[good].sum().item() / max(1, np.nansum(counted.tokens).item()), 3
        ),
        meets_slo=share >= slo.share,
    )
