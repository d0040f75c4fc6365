"""Requests and KV blocks over time. A long log is drawn in bins, each with its mean and its extremes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.window import loaded, typical
from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.stats.curve import highest
from batchscope.analysis.stats.tally import Floats
from batchscope.records.finding import Finding
from batchscope.records.load import Level
from batchscope.records.server_log import Sample

LEAST_SAMPLES = 3
_BINS = 240
_THINNED_BINS = 80  # so that each mean has enough samples
_FEW_SAMPLES = 30
_NEARLY_EMPTY = 0.05
_TIME_UNITS = ((3 * 3600, 3600, "Hours"), (600, 60, "Minutes"), (0, 1, "Seconds"))


class _Binned(NamedTuple):
    mean: Floats
    least: Floats
    most: Floats


class _Bins:
    def __init__(self, replica: Replica) -> None:
        log = replica.log
        usual, extreme = (
            (log.spread, log.spikes + replica.samples) if log.spread else (replica.samples, log.spikes)
        )
        self._samples = usual + extreme
        # The second kind would pull a mean its way, so it counts only in a bin that has nothing else.
        self._weights = np.array([1.0] * len(usual) + [1e-9] * len(extreme))
        self.is_timed = (
            all(s.time_s is not None for s in self._samples) and len({s.time_s for s in self._samples}) > 2
        )
        places = np.array([s.time_s if self.is_timed else s.line for s in self._samples], dtype=float)
        self.start, self.span = float(places.min()), max(float(np.ptp(places)), 1e-9)
        count = _BINS if replica.log.thinning == 1 else _THINNED_BINS
        bins = np.minimum((places - self.start) / self.span * count, count - 1).astype(int)
        self._bins = np.unique(bins, return_inverse=True)[1]
        self.unit, self.name = next((unit, name) for above, unit, name in _TIME_UNITS if self.span > above)
        if not self.is_timed:
            self.start, self.unit, self.name = 0, 1, "Line of the log"
        self.x = (np.bincount(self._bins, places - self.start) / np.bincount(self._bins)) / self.unit

    def of(self, value: Callable[[Sample], float | None]) -> _Binned:
        values = np.array([value(sample) for sample in self._samples], dtype=float)
        least, most = np.full(len(self.x), np.nan), np.full(len(self.x), np.nan)
        np.fmin.at(least, self._bins, values)
        np.fmax.at(most, self._bins, values)
        weights = self._weights * np.isfinite(values)
        total = np.bincount(self._bins, weights)
        mean = np.bincount(self._bins, np.nan_to_num(values) * weights) / np.where(total, total, np.nan)
        return _Binned(mean, least, most)


def draw(replica: Replica, finding: Finding | None, levels: list[Level], caption: str = "") -> Chart:
    bins, samples = _Bins(replica), replica.samples
    has_pool = any(sample.kv_usage is not None for sample in samples)
    chart, (axes, *lower) = style.new_chart(
        _title(replica, levels), 2 if has_pool else 1, stretch=0.9 if has_pool else 1.2
    )
    lines: list[tuple[str, Callable[[Sample], float | None], str, str]] = [
        ("scheduled", lambda s: s.scheduled, "-", style.BLUE)
    ]
    if any(sample.waiting is not None for sample in samples):
        lines = [
            ("active", lambda s: s.active, ":", "black"),
            *lines,
            ("waiting", lambda s: s.waiting, "--", style.RED),
        ]
    most, marker = 1.0, "." if len(bins.x) <= _FEW_SAMPLES else ""
    for name, value, form, colour in lines:
        binned = bins.of(value)
        axes.plot(bins.x, binned.mean, form, color=colour, linewidth=1.4, marker=marker, label=name)
        axes.fill_between(bins.x, binned.least, binned.most, color=colour, alpha=0.16, linewidth=0.5)
        most = max(most, float(np.nanmax(binned.most)))
    if (cap := replica.settings.max_batch_size) and cap <= 1.1 * most:
        axes.axhline(cap, color=style.GREY, linewidth=1, label=f"batch limit {cap:,}")
    axes.set(ylabel="Requests", ylim=(0, 1.15 * most))
    axes.locator_params(axis="y", integer=True)
    if limit := style.limit_label(finding):
        waits = bins.of(lambda sample: bool(sample.waiting)).mean >= 0.5
        if waits.any():
            strip = {"transform": axes.get_xaxis_transform(), "color": style.ORANGE, "step": "mid"}
            axes.fill_between(bins.x, 0.96, 1, where=waits.tolist(), label=limit, **strip)  # type: ignore[arg-type]
    for level in levels if bins.is_timed else []:
        if not level.valid and bins.start <= level.end_s and level.start_s <= bins.start + bins.span:
            edges = ((time_s - bins.start) / bins.unit for time_s in (level.start_s, level.end_s))
            axes.axvspan(
                *edges, facecolor="none", edgecolor=style.RED, hatch="xx", alpha=0.3, label="invalid level"
            )
    for stretch in _unjudged(bins, levels):
        hatched = {"facecolor": "none", "edgecolor": style.GREY, "hatch": "...", "linewidth": 0}
        axes.axvspan(*stretch, alpha=0.6, zorder=0, label="warm-up or drain: not judged", **hatched)  # type: ignore[arg-type]
    if lower:
        _draw_pool(lower[0], bins, replica)
    chart.axes[-1].set(xlabel=bins.name, xlim=(bins.x[0], max(bins.x[-1], bins.x[0] + 1e-6)))
    is_binned = len(samples) > len(bins.x)
    unlogged = has_pool and replica.reserves and all(sample.kv_reserved is None for sample in samples)
    notes = [
        *style.caveats([], caption, simulated=replica.log.simulated),
        "Lines are means, and bands the extremes." * is_binned,
        "This server logs reserved blocks as free." * unlogged,
    ]
    return style.finish(chart, notes)


def _unjudged(bins: _Bins, levels: list[Level]) -> list[tuple[float, float]]:
    """The stretches around the levels' own. None if no level falls in the log, which is then judged whole."""
    end_s = bins.start + bins.span
    judged = sorted(
        (x.judged_from_s, x.full_load_end_s)
        for x in levels
        if bins.is_timed and bins.start <= x.full_load_end_s and x.judged_from_s <= end_s
    )
    edges = (np.array([bins.start, *itertools.chain(*judged), end_s]) - bins.start) / bins.unit
    return [(left, right) for left, right in edges.reshape(-1, 2).tolist() if judged and left < right]


def _title(replica: Replica, levels: list[Level]) -> str:
    """Of the level that is judged, if there is one: a warm-up may be busier than clients that pause."""
    top = highest(levels) if levels else None
    judged = replica.between(top.judged_from_s, top.full_load_end_s) if top else []
    if not (samples := [sample for sample in judged if sample.active] or loaded(replica.samples)):
        return "The server was idle"
    usual = typical(samples)
    if usual.waiting is None:
        return f"Under load, about {usual.scheduled:,} requests are scheduled"
    return f"Under load, {usual.scheduled:,} of {usual.active:,} active requests are scheduled"


def _draw_pool(axes: Axes, bins: _Bins, replica: Replica) -> None:
    total = replica.settings.kv_blocks or 100
    used = bins.of(lambda sample: sample.kv_usage)
    taken = total * (used.mean + np.nan_to_num(bins.of(lambda sample: sample.kv_reserved).mean))
    axes.fill_between(bins.x, 0, total * used.mean, color=style.SKY, linewidth=0, label="KV used")
    if any(sample.kv_reserved for sample in replica.samples):
        hatched = {"facecolor": "none", "edgecolor": style.GREEN, "hatch": "////", "linewidth": 0}
        axes.fill_between(bins.x, total * used.mean, taken, label="KV reserved", **hatched)  # type: ignore[arg-type]
    axes.fill_between(bins.x, taken, total, color=style.FAINT, linewidth=0, label="KV free")
    axes.fill_between(
        bins.x, total * used.mean, total * used.most, color=style.SKY, alpha=0.45, linewidth=0.5
    )
    if (peak := float(np.nanmax(used.most))) < _NEARLY_EMPTY:
        axes.text(0.5, 0.5, f"At most {peak:.1%} is used", transform=axes.transAxes, ha="center")
    axes.set(
        ylabel=f"Key-value (KV) cache, {'blocks' if replica.settings.kv_blocks else '%'}", ylim=(0, total)
    )
