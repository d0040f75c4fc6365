"""Heat maps of the replicas over time: their load, their queues and their steps."""

import itertools
import math
import warnings
from datetime import UTC, datetime

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from batchscope.analysis.diagnosis.timeline import clock
from batchscope.analysis.evidence.fleet import SIGNALS, Fleet
from batchscope.analysis.formats.metrics.time_series import Floats
from batchscope.analysis.report.blocks import one_line
from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.records.finding import Finding
from batchscope.records.server_log import FIRST_DATED_S

_BINS, _MOMENTS_A_BIN = 120, 6
_LEAST_MOMENTS = 3
_MOST_OVER_USUAL = 4
_MOST_LABELS, _LONGEST_LABEL = 10, 16


def can_draw(fleet: Fleet) -> bool:
    return len({each.name for each in fleet.replicas}) > 1 and len(fleet.moments) >= _LEAST_MOMENTS


def draw(fleet: Fleet, finding: Finding | None) -> Chart:
    names = list(dict.fromkeys(each.name for each in fleet.replicas))
    first, last = fleet.moments[[0, -1]].tolist()
    means = dict(zip(SIGNALS, _binned(fleet, names, first, last), strict=True))
    with np.errstate(all="ignore"):
        implied_ms = np.where(
            means["running"] >= 1, 1e3 * means["running"] / means["output_tokens_per_s"], math.nan
        )
    step_ms = np.where(np.isnan(means["itl_ms"]), implied_ms, means["itl_ms"])
    panels = {
        "Running": means["running"],
        "Waiting": means["waiting"],
        "Step, ms": step_ms,
        "Key-value cache used, %": 100 * means["kv_usage"],
    }
    panels = {title: x for title, x in panels.items() if title == "Running" or (x[np.isfinite(x)] > 0).any()}
    concerned = [name for name in (finding.replicas if finding else []) if name in names]
    is_marked = finding and style.limit_label(finding) and 0 < len(concerned) < len(names)
    title = (
        f"{finding.cause} on {len(concerned):,} of {len(names):,} replicas" if finding and is_marked else None
    )
    chart, every = style.new_chart(
        title or f"{len(names):,} replicas over time",
        len(panels),
        stretch=min(1.2, 0.25 + 0.095 * len(names)),
    )
    short = _shorten(names)
    labelled: list[int] = []  # those that have the finding come first, and no two may touch
    for row in (*map(names.index, concerned if is_marked else []), *range(len(names))):
        labelled += [row] * all(abs(row - other) >= len(names) / _MOST_LABELS for other in labelled)
    for axes, (title, values) in zip(every, panels.items(), strict=True):
        known = values[np.isfinite(values)]
        top = most = 100 if "%" in title else known.max(initial=1)
        if values is step_ms:  # a step across an idle time would leave all others one colour
            top = min(most, _MOST_OVER_USUAL * float(np.median(known))) or most
        image = axes.imshow(
            values,
            cmap="viridis",
            vmin=0,
            vmax=top,
            aspect="auto",
            interpolation="none",
            extent=(first, last, len(names) - 0.5, -0.5),
        )
        chart.colorbar(
            image,
            ax=axes,
            pad=0.02,
            aspect=8,
            ticks=MaxNLocator(2),
            format="{x:,.6g}",
            extend="max" if top < most else "neither",
        )
        axes.set_title(title, loc="left", fontsize=9.5)
        axes.grid(visible=False)
        labels = [short[row] + " *" * bool(is_marked and names[row] in concerned) for row in labelled]
        axes.set_yticks(labelled, labels, parse_math=False)
    _label_time(chart, fleet, first, last)
    notes = ["* has the finding." * bool(is_marked), "Blank is idle or not known."]
    return style.finish(chart, [*style.caveats([], simulated=fleet.replicas[0].log.simulated), *notes])


def _binned(fleet: Fleet, names: list[str], first: float, last: float) -> Floats:
    """By signal, name and bin. A replica's starts share its row."""
    table = fleet.at(np.linspace(first, last, _BINS * _MOMENTS_A_BIN))
    table = table.reshape(*table.shape[:2], _BINS, _MOMENTS_A_BIN)
    rows = [[row for row, each in enumerate(fleet.replicas) if each.name == name] for name in names]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of a bin with no value
        return np.stack([np.nanmean(table[:, own], axis=(1, 3)) for own in rows], axis=1)


def _label_time(chart: Chart, fleet: Fleet, first: float, last: float) -> None:
    axes = [each for each in chart.axes if each.images][-1]
    axes.set_xticks(np.linspace(first, last, 11)[1::4])
    if fleet.is_timed and first >= FIRST_DATED_S:
        form = "%m-%d\n%H:%M" if last - first > 86_400 else "%H:%M" if last - first > 600 else "%H:%M:%S"
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda time_s, _: f"{datetime.fromtimestamp(time_s, UTC):{form}}")
        )
    else:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.set_xlabel(f"Time, from {clock(first)}" if fleet.is_timed else "Line of the log")


def _shorten(names: list[str]) -> list[str]:
    """Keeps the part in which they differ, which is mostly the end."""
    names, dots = [one_line(name).removeprefix("http://") for name in names], "\N{HORIZONTAL ELLIPSIS}"
    if max(map(len, names)) <= _LONGEST_LABEL:
        return names
    ends = zip(*map(reversed, names), strict=False)
    tail = len(list(itertools.takewhile(lambda letters: len(set(letters)) == 1, ends)))
    if tail > _LONGEST_LABEL // 2:
        names = [name[:-tail] + dots for name in names]
    return [name if len(name) <= _LONGEST_LABEL else dots + name[1 - _LONGEST_LABEL :] for name in names]
