"""Requests' times, from the buckets of a server's histograms."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchscope.analysis.formats.metrics.engines import Series
from batchscope.analysis.formats.metrics.scrape import HISTOGRAMS
from batchscope.analysis.formats.metrics.time_series import Floats, TimeSeries, usual_gap
from batchscope.records.server_log import Histogram

BUCKET = "_bucket"
MOST_ROWS = 9000  # of one histogram, over all the engines. Each has some 25 buckets


def histograms_of(
    engine: Mapping[str, list[Series[TimeSeries]]], of_target: Sequence[TimeSeries], engines: int
) -> dict[str, Histogram]:
    """The buckets of one engine are those with its labels."""
    own = engine["scheduled"][0].labels if "scheduled" in engine else {}
    found = {}
    for name, (_, count) in HISTOGRAMS.items():
        buckets = [
            each
            for each in of_target
            if each.name.endswith(BUCKET)
            and each.name.removesuffix(BUCKET) + "_count"
            in {part.value.name for part in engine.get(count, [])}
            and all(each.labels.get(label, value) == value for label, value in own.items())
        ]
        if histogram := _histogram(buckets, MOST_ROWS // max(1, engines)):
            found[name] = histogram
    return found


def _histogram(buckets: list[TimeSeries], most_rows: int) -> Histogram | None:
    by_bound = defaultdict(list)
    for each in buckets:
        try:
            by_bound[float(each.labels.get("le", ""))].append(each)
        except ValueError:
            return None
    if math.inf not in by_bound:
        return None
    times_s = np.unique(np.concatenate([each.times_s for each in by_bound[math.inf]]))
    times_s = np.unique(np.append(times_s[:: len(times_s) // max(2, most_rows) + 1], times_s[-1]))
    bounds_s = sorted(by_bound)
    counts = np.array([sum(_growth(each, times_s) for each in by_bound[bound]) for bound in bounds_s])
    return Histogram(bounds_s=bounds_s, times_s=times_s.tolist(), counts=counts.T.tolist())


def _growth(counter: TimeSeries, times_s: Floats) -> Floats:
    """Between each two times. One that falls has begun again."""
    steps = np.diff(counter.values, prepend=counter.values[0])
    grown = np.cumsum(np.where(steps < 0, counter.values, steps))
    return np.diff(np.array(np.interp(times_s, counter.times_s, grown), float))


def quantiles_ms(
    histograms: Iterable[Histogram], start_s: float, end_s: float, shares: Sequence[float]
) -> list[float] | None:
    """Between the bounds they are interpolated, as Prometheus does. None if the rows are too long to tell."""
    within: list[tuple[Floats, Floats]] = []
    for histogram in histograms:
        times_s = np.array(histogram.times_s)
        first = int(times_s.searchsorted(start_s - min(usual_gap(times_s), (end_s - start_s) / 10)))
        if rows := histogram.counts[first : max(first, int(times_s.searchsorted(end_s, "right")) - 1)]:
            within.append((np.array(histogram.bounds_s), np.sum(rows, axis=0)))
    if not (total := sum(counts[-1] for _, counts in within)):
        return None
    bounds_s = np.unique(np.concatenate([[0], *(bounds[:-1] for bounds, _ in within)]))
    counts = sum(np.interp(bounds_s, np.append(0, b[:-1]), np.append(0, c[:-1])) for b, c in within)
    return [1e3 * float(np.interp(share * total, counts, bounds_s)) for share in shares]
