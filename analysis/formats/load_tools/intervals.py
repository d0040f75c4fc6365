"""95% intervals from each request's times, by slices of the run as a sweep's are."""

import itertools

import numpy as np
from msgspec import structs

from batchscope.analysis.formats.load_tools.result import Timing
from batchscope.analysis.stats import statistics
from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.tally import Floats
from batchscope.records.load import Level, Stats

_LEAST_ROUNDS = 2  # within one round of requests, the slices would all hold the same ones


def with_intervals(level: Level, timings: list[Timing]) -> Level:
    """The figures stay the tool's own."""
    if len(timings) < statistics.SLICES:
        return level
    start_s, ttft_ms, latency_ms, tokens = np.array(sorted(timings, key=lambda x: x.start_s), float).T
    itl_ms = (latency_ms - ttft_ms) / np.where(tokens > 1, tokens - 1, np.nan)
    end_s = start_s + latency_ms / 1e3
    from_s = np.minimum(start_s + np.nan_to_num(ttft_ms) / 1e3, end_s - 1e-3)
    edges_s = np.linspace(start_s[0], start_s[-1], statistics.SLICES + 1).tolist()
    rates = tokens / np.maximum(end_s - from_s, 1e-3)
    means = [Interval(*pair).mean_count(from_s, end_s, rates) for pair in itertools.pairwise(edges_s)]
    is_long = len(timings) >= _LEAST_ROUNDS * level.concurrency and start_s[-1] > end_s.min()
    return structs.replace(
        level,
        output_tokens_per_s_ci95=statistics.half_width(np.array(means)) if is_long else None,
        ttft_ms=_with_interval(level.ttft_ms, ttft_ms),
        itl_ms=_with_interval(level.itl_ms, itl_ms),
        latency_ms=_with_interval(level.latency_ms, latency_ms),
    )


def _with_interval(stats: Stats, values_ms: Floats) -> Stats:
    ci95 = statistics.describe(values_ms[np.isfinite(values_ms)]).ci95
    return structs.replace(stats, ci95=ci95) if stats.mean else stats
