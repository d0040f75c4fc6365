"""Means with intervals, and percentiles. Neighbouring requests are alike, so intervals come from slices."""

import math

import numpy as np

from batchscope.analysis.stats.tally import Floats, Mask
from batchscope.records.load import Stats

SLICES = 8
_STUDENT_T = 2.365  # two-sided 95%, for SLICES - 1 degrees of freedom
_Z95 = 1.96
_SHARES = np.array([0.5, 0.9, 0.99])
_MOST_RANK_ERROR = 0.25  # of the share above a percentile. Waves make slices differ by more than runs do
_LEAST_MS, _BIN_RATIO, _BINS = 1e-3, 1.0005, 50_000  # up to 20 hours


def half_width(slice_means: Floats) -> float | None:
    if len(slice_means) != SLICES or not np.isfinite(slice_means).all():
        return None
    return round(_STUDENT_T * float(np.std(slice_means, ddof=1)) / math.sqrt(SLICES), 3)


def describe(values: Floats, *, with_intervals: bool = True) -> Stats:
    """`values` are in the order of time. The intervals take ten times as long as the rest."""
    if not values.size:
        return Stats()
    percentiles = np.quantile(values, _SHARES)
    figures = [round(float(x), 3) for x in (values.mean(), *percentiles)]
    if len(values) < SLICES or not with_intervals:
        return Stats(*figures)
    parts = np.array_split(values, SLICES)
    ci95 = half_width(np.array([part.mean() for part in parts])) or 0
    others = (np.concatenate(parts[:at] + parts[at + 1 :]) for at in range(SLICES))
    by_time = _jackknife(np.array([np.quantile(each, _SHARES) for each in others]))
    # A percentile near the end rests on a few values, however alike the slices are.
    errors = _Z95 * np.sqrt(_SHARES * (1 - _SHARES) / len(values))
    lows = np.quantile(values, np.clip(_SHARES - errors, 0, 1), method="lower")
    highs = np.quantile(values, np.clip(_SHARES + errors, 0, 1), method="higher")
    by_rank = np.maximum(percentiles - lows, highs - percentiles)
    return Stats(*figures, *(round(float(x), 3) for x in (ci95, *np.maximum(by_time, by_rank))))


def share_half_width(flags: Mask) -> float:
    """`flags` are in the order of time. A share of 0 or 1 is not certain, so Wilson's interval bounds it."""
    count, share = len(flags), float(flags.mean())
    by_count = _Z95 * math.sqrt(share * (1 - share) * count + _Z95**2 / 4) / (count + _Z95**2)
    parts = np.array_split(flags, SLICES) if count >= SLICES else []
    return round(max(by_count, half_width(np.array([part.mean() for part in parts])) or 0), 4)


class Histogram:
    """For more values than memory holds. The mean is exact, and percentiles are within 0.05%."""

    def __init__(self) -> None:
        self._counts, self._sums = np.zeros((SLICES, _BINS)), np.zeros((SLICES, _BINS))

    def add(self, values_ms: Floats, slices: np.typing.NDArray[np.intp]) -> None:
        steps = np.log(np.maximum(values_ms, _LEAST_MS) / _LEAST_MS) / math.log(_BIN_RATIO)
        cells = slices * _BINS + np.minimum(steps, _BINS - 1).astype(np.intp)
        self._counts += np.bincount(cells, minlength=SLICES * _BINS).reshape(SLICES, -1)
        self._sums += np.bincount(cells, values_ms, SLICES * _BINS).reshape(SLICES, -1)

    def describe(self) -> Stats:
        if not self._counts.any():
            return Stats()
        counts, sums = self._counts.sum(axis=0), self._sums.sum(axis=0)
        percentiles = _quantiles(counts, sums, _SHARES)
        figures = [round(float(x), 3) for x in (sums.sum() / counts.sum(), *percentiles)]
        sizes = self._counts.sum(axis=1)
        if not sizes.all():
            return Stats(*figures)
        others = zip(counts - self._counts, sums - self._sums, strict=True)
        by_time = _jackknife(np.array([_quantiles(*each, _SHARES) for each in others]))
        # Between two kinds of step a percentile jumps, when their shares move a little.
        below = self._counts.cumsum(axis=1)[:, _bins(counts, _SHARES)] / sizes[:, None]
        errors = np.minimum(_half_widths(below), _MOST_RANK_ERROR * (1 - _SHARES))
        lows, highs = (_quantiles(counts, sums, _SHARES + sign * errors) for sign in (-1, 1))
        widths = np.max([by_time, percentiles - lows, highs - percentiles], axis=0)
        return Stats(
            *figures,
            *(round(float(x), 3) for x in (half_width(self._sums.sum(axis=1) / sizes) or 0, *widths)),
        )


def _half_widths(by_slice: Floats) -> Floats:
    return np.array([half_width(column) or 0.0 for column in by_slice.T])


def _jackknife(without_each_slice: Floats) -> Floats:
    """A slice's own p99 says little, as it may hold no stall or many. Leaving it out shows what it adds."""
    return (SLICES - 1) * _half_widths(without_each_slice)


def _bins(counts: Floats, shares: Floats) -> np.typing.NDArray[np.intp]:
    return np.asarray(np.searchsorted(counts.cumsum(), counts.sum() * shares))


def _quantiles(counts: Floats, sums: Floats, shares: Floats) -> Floats:
    bins = _bins(counts, shares)
    return sums[bins] / counts[bins]
