"""A tune's picture: throughput against the swept setting, against TTFT and against ITL."""

import itertools
import math
import textwrap
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from batchscope.analysis.tuning.render import describe_settings, describe_value, swept, value_of
from batchscope.records.slo import Slo
from batchscope.records.tune import Grid, Outcome, Trial, TuneResult
from batchscope.terminal import printable

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_MARKERS = "osD^v"
_WARNING_COLOUR = "#d55e00"
_MOST_NAMED_LINES = 8
_LABEL_GAP = 0.09  # of a panel's size


def plot_tune(result: TuneResult, grid: Grid, slo: Slo | None, path: Path) -> None:
    main, *others = swept(grid)
    lines: dict[str, list[Trial]] = {}
    for trial in result.trials:
        lines.setdefault(describe_settings(trial.settings, others), []).append(trial)
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    kind = "estimated by simulation" if result.estimated else "simulated" if result.simulated else "measured"
    chosen = result.recommended and f"Recommended: {describe_settings(result.recommended, list(grid))}"
    figure.suptitle(f"{chosen or 'No setting is recommended'} ({kind})")
    figure.supxlabel(textwrap.fill(printable(result.caption), 170), fontsize="small", parse_math=False)
    by_knob, by_ttft, by_itl = figure.subplots(1, 3, sharey=True)
    ends = [max(t.output_tokens_per_s_range or [t.output_tokens_per_s]) for t in result.trials]
    by_knob.set(ylabel=f"Output tokens/s, {kind}", ylim=(0, 1.15 * max(*ends, 1)))
    by_knob.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))

    values = grid[main]
    _draw(by_knob, result, lines, lambda trial: values.index(getattr(trial.settings, main)), is_curve=True)
    by_knob.set_xticks(range(len(values)), list(map(describe_value, values)), rotation=30, ha="right")
    by_knob.set(xlabel=main, xlim=(-0.5, len(values) - 0.5))
    for outcome, words in (
        (Outcome.DOES_NOT_FIT, "does not fit"),
        (Outcome.REFUSED, "refused"),
        (Outcome.FAILED, "failed"),
    ):
        if places := [values.index(getattr(t.settings, main)) for t in result.trials if t.outcome is outcome]:
            marker = "X" if outcome is Outcome.DOES_NOT_FIT else "x"
            by_knob.plot(places, [0] * len(places), marker, color=_WARNING_COLOUR, clip_on=False, label=words)

    panels: list[tuple[Axes, str, Callable[[Trial], float | None]]] = [
        (by_ttft, "TTFT, p99, ms", lambda trial: trial.ttft_ms.p99),
        (by_itl, "ITL, p99, ms", lambda trial: trial.itl_ms.p99),
    ]
    for axes, title, latency_ms in panels:
        axes.set_xlabel(title)
        if points := _draw(axes, result, lines, latency_ms):
            bound_ms = slo.ttft_ms if slo and axes is by_ttft else None
            _label_latencies(axes, points, main, bound_ms)
    entries = [axes.get_legend_handles_labels() for axes in (by_knob, by_ttft)]
    if named := {
        label: handle for handles, labels in entries for handle, label in zip(handles, labels, strict=True)
    }:
        figure.legend(named.values(), named, loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)


def _draw(
    axes: Axes,
    result: TuneResult,
    lines: dict[str, list[Trial]],
    place: Callable[[Trial], float | None],
    *,
    is_curve: bool = False,
) -> list[tuple[float, Trial]]:
    drawn = []
    styles = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS), strict=False)
    for (name, trials), (colour, marker) in zip(lines.items(), styles, strict=False):
        points = [(x, t) for t in trials if t.outcome is Outcome.RAN and (x := place(t)) is not None]
        xs, label = [x for x, _ in points], name if len(lines) <= _MOST_NAMED_LINES else ""
        axes.plot(
            xs,
            [t.output_tokens_per_s for _, t in points],
            marker=marker,
            color=colour,
            label=label,
            linewidth=1.5 if is_curve else 0.4,
        )
        if is_curve and len(lines) == 1 and result.estimated and points:
            low, high = zip(*(t.output_tokens_per_s_range or (0, 0) for _, t in points), strict=True)
            axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0, label="estimated range")
        drawn += points
    for x, trial in drawn:
        if trial.settings == result.recommended:
            axes.plot(
                x, trial.output_tokens_per_s, "ko", markersize=14, fillstyle="none", label="recommended"
            )
        elif not trial.valid:
            axes.plot(x, trial.output_tokens_per_s, "P", color=_WARNING_COLOUR, label="not delivered")
    axes.spines[["top", "right"]].set_visible(False)
    return drawn


def _label_latencies(
    axes: Axes, points: list[tuple[float, Trial]], knob: str, bound_ms: float | None
) -> None:
    times_ms = [max(ms, 1e-3) for ms, _ in points] + ([bound_ms] if bound_ms else [])
    least_ms, most_ms = min(times_ms) / 1.6, max(times_ms) * 1.6
    decades = math.log10(most_ms / least_ms)
    axes.set(xscale="log", xlim=(least_ms, most_ms))
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if decades < 1.5 else (1, 3) if decades < 3 else (1,))
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    if bound_ms:
        axes.axvline(bound_ms, linestyle="--", color="grey", label="the SLO's bound on TTFT")
    to_panel = axes.transScale + axes.transLimits
    taken: list[complex] = []
    for ms, trial in points:  # of points that crowd together, only the first is named
        spot = complex(*to_panel.transform((ms, trial.output_tokens_per_s)))
        if all(abs(spot - other) > _LABEL_GAP for other in taken):
            taken.append(spot)
            text, at = value_of(knob, trial), (ms, trial.output_tokens_per_s)
            axes.annotate(text, at, xytext=(0, 10), textcoords="offset points", ha="center", fontsize="small")
