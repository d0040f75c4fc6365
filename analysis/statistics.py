"""Means with intervals, and percentiles. Neighbouring requests are alike, so intervals come from slices."""

import math

import numpy as np

from batchscope.analysis.tally import Floats, Mask
from batchscope.records.load import Stats

SLICES = 8
_STUDENT_T = 2.365  # two-sided 95%, for SLICES - 1 degrees of freedom
_Z95 = 1.96
_PERCENTILES = (50, 90, 99)
_LEAST_MS, _BIN_RATIO, _BINS = 1e-3, 1.0005, 50_000  # up to 20 hours


def half_width(slice_means: Floats) -> float | None:
    if len(slice_means) != SLICES or not np.isfinite(slice_means).all():
        return None
    return round(_STUDENT_T * float(np.std(slice_means, ddof=1)) / math.sqrt(SLICES), 3)


def describe(values: Floats) -> Stats:
    """`values` are in the order of time."""
    if not values.size:
        return Stats()
    percentiles = np.percentile(values, _PERCENTILES)
    figures = [round(float(x), 3) for x in (values.mean(), *percentiles)]
    if len(values) < SLICES:
        return Stats(*figures)
    parts = np.array_split(values, SLICES)
    by_slice = np.array([(part.mean(), *np.percentile(part, _PERCENTILES)) for part in parts])
    ci95, *by_time = (half_width(column) or 0.0 for column in by_slice.T)
    # A percentile near the end rests on a few values, however alike the slices are.
    shares = np.array(_PERCENTILES) / 100
    errors = _Z95 * np.sqrt(shares * (1 - shares) / len(values))
    lows = np.quantile(values, np.clip(shares - errors, 0, 1), method="lower")
    highs = np.quantile(values, np.clip(shares + errors, 0, 1), method="higher")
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
        figures = [round(x, 3) for x in _figures(self._counts.sum(axis=0), self._sums.sum(axis=0))]
        if not self._counts.any(axis=1).all():
            return Stats(*figures)
        by_slice = np.array(list(map(_figures, self._counts, self._sums)))
        return Stats(*figures, *map(half_width, by_slice.T))


def _figures(counts: Floats, sums: Floats) -> list[float]:
    """A histogram's mean and percentiles."""
    bins = np.searchsorted(counts.cumsum(), counts.sum() * np.array(_PERCENTILES) / 100)
    return [float(sums.sum() / counts.sum()), *(sums[bins] / counts[bins]).tolist()]
