"""Means with intervals, and percentiles. Neighbouring requests are alike, so intervals come from slices."""

import math

import numpy as np

from batchscope.analysis.tally import Floats
from batchscope.records.load import Stats

SLICES = 8
_STUDENT_T = 2.365  # two-sided 95%, for SLICES - 1 degrees of freedom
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
    means = [part.mean() for part in np.array_split(values, SLICES)] if len(values) >= SLICES else []
    figures = (round(float(x), 3) for x in (values.mean(), *np.percentile(values, _PERCENTILES)))
    return Stats(*figures, ci95=half_width(np.array(means)))  # type: ignore[misc]


class Histogram:
    """For more values than memory holds. The mean is exact, and percentiles are within 0.05%."""

    def __init__(self) -> None:
        self._counts, self._sums = np.zeros(_BINS), np.zeros(_BINS)
        self._slice_counts, self._slice_sums = np.zeros(SLICES), np.zeros(SLICES)

    def add(self, values_ms: Floats, slices: np.typing.NDArray[np.intp]) -> None:
        steps = np.log(np.maximum(values_ms, _LEAST_MS) / _LEAST_MS) / math.log(_BIN_RATIO)
        bins = np.minimum(steps, _BINS - 1).astype(np.intp)
        self._counts += np.bincount(bins, minlength=_BINS)
        self._sums += np.bincount(bins, values_ms, _BINS)
        self._slice_counts += np.bincount(slices, minlength=SLICES)
        self._slice_sums += np.bincount(slices, values_ms, SLICES)

    def describe(self) -> Stats:
        if not (total := self._counts.sum()):
            return Stats()
        bins = np.searchsorted(self._counts.cumsum(), total * np.array(_PERCENTILES) / 100)
        p50, p90, p99 = (round(float(x), 3) for x in self._sums[bins] / self._counts[bins])
        ci95 = half_width(self._slice_sums / self._slice_counts) if self._slice_counts.all() else None
        return Stats(round(float(self._sums.sum() / total), 3), p50, p90, p99, ci95)
