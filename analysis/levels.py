"""Sum up a level's requests. docs/sweep.md defines each figure."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike

from batchscope.records.load import Level, RequestRecord, Stats


def summarize_level(records: list[RequestRecord], concurrency: int, *, simulated: bool) -> Level:
    done = [record for record in records if record.failure is None]
    start_s, end_s = min(r.start_s for r in records), max(r.end_s for r in records)
    last_end_s: dict[int, float] = {}
    for record in records:
        last_end_s[record.client] = max(record.end_s, last_end_s.get(record.client, start_s))
    full_load_end_s = min(last_end_s.values())

    streamed = [record for record in done if record.chunks_ms]
    generating_s = sum(
        max(0.0, min(r.start_s + r.chunks_ms[-1] / 1e3, full_load_end_s) - (r.start_s + r.chunks_ms[0] / 1e3))
        for r in streamed
    )
    input_tokens = [record.input_tokens for record in done if record.input_tokens is not None]
    output_tokens = sum(record.output_tokens for record in done)
    return Level(
        concurrency=concurrency,
        completed=len(done),
        failed=len(records) - len(done),
        failures=dict(Counter(record.failure for record in records if record.failure)),
        mean_input_tokens=float(np.mean(input_tokens)) if input_tokens else None,
        output_tokens=output_tokens,
        output_tokens_estimated=any(record.output_tokens_estimated for record in done),
        output_tokens_per_s=_rate(output_tokens, end_s - start_s),
        effective_batch=_rate(generating_s, full_load_end_s - start_s),
        ttft_ms=_stats([record.chunks_ms[0] for record in streamed]),
        itl_ms=_stats(np.concatenate([[], *map(_token_gaps_ms, streamed)])),
        latency_ms=_stats([(record.end_s - record.start_s) * 1e3 for record in done]),
        start_s=start_s,
        full_load_end_s=full_load_end_s,
        end_s=end_s,
        simulated=simulated,
    )


def _token_gaps_ms(record: RequestRecord) -> ArrayLike:
    """Chunks are not tokens. Scaled so, a request's gaps average (last - first) / (tokens - 1)."""
    if record.output_tokens < 2:
        return []
    return np.diff(record.chunks_ms) * (len(record.chunks_ms) - 1) / (record.output_tokens - 1)


def _rate(amount: float, duration_s: float) -> float:
    return round(amount / duration_s, 3) if duration_s > 0 else 0.0


def _stats(values: ArrayLike) -> Stats:
    array = np.asarray(values, dtype=float)
    if not array.size:
        return Stats()
    return Stats(*(round(float(x), 3) for x in (array.mean(), *np.percentile(array, [50, 90, 99]))))
