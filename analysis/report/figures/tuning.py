"""A tune's throughput against the swept setting, and against TTFT and ITL."""

from collections.abc import Callable

from matplotlib.axes import Axes

from batchscope.analysis.report.figures import lettering, style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.report.tuning import describe_settings, swept
from batchscope.analysis.tuning.values import describe_value, value_of
from batchscope.records.finding import Cause
from batchscope.records.slo import Slo
from batchscope.records.tune import Outcome, Trial, TuneResult

_MOST_LINES = 6  # one for each colour
_UNRUN = {
    Outcome.DOES_NOT_FIT: ("does not fit", "X"),
    Outcome.REFUSED: ("refused", "x"),
    Outcome.FAILED: ("failed", "+"),
}
_LIMIT_SHADES = {
    Cause.TOKEN_BUDGET_CAP: style.ORANGE,
    Cause.KV_POOL_EXHAUSTED: style.PINK,
    Cause.BATCH_SIZE_CAP: style.GREEN,
}


def draw(result: TuneResult, slo: Slo | None, caption: str = "") -> Chart:
    knobs = swept(result.grid)
    main, values = knobs[0], result.grid[knobs[0]]
    lines: dict[str, list[Trial]] = {}
    for trial in result.trials:
        lines.setdefault(describe_settings(trial.settings, knobs[1:]), []).append(trial)
    ranked = sorted(
        lines,
        key=lambda name: max((t.settings == result.recommended, t.output_tokens_per_s) for t in lines[name]),
    )
    left_out = f"The best {_MOST_LINES} of {len(lines):,} curves." * (len(lines) > _MOST_LINES)
    lines = {name: trials for name, trials in lines.items() if name in ranked[-_MOST_LINES:]}
    chosen = result.recommended and f"The best setting is {describe_settings(result.recommended, knobs)}"
    chart, (by_knob, by_ttft, by_itl) = style.new_chart(
        chosen or "No setting is recommended", 3, shares_x=False, stretch=1.1
    )
    most = max(max(t.output_tokens_per_s_range or [t.output_tokens_per_s]) for t in result.trials)
    for axes in chart.axes:
        axes.set(ylabel="Output tokens/s", ylim=(0, 1.2 * max(most, 1)))

    def position(trial: Trial) -> int:
        return values.index(trial.settings.given[main])

    ran = _draw_lines(by_knob, result, lines, position, 1.5)
    lettering.name_places(by_knob, [describe_value(main, value) for value in values], style.PANEL_WIDTH_IN)
    by_knob.set(xlabel=main, xlim=(-0.5, len(values) - 0.5))
    for outcome, (words, marker) in _UNRUN.items():
        if places := [position(trial) for trial in result.trials if trial.outcome is outcome]:
            by_knob.plot(places, [0] * len(places), marker, color=style.RED, clip_on=False, label=words)
    if len(lines) == 1:
        _mark_ranges_and_limits(by_knob, ran)

    panels: list[tuple[Axes, str, Callable[[Trial], float | None], float | None]] = [
        (
            by_ttft,
            "Time to first token, p99, ms",
            lambda trial: trial.ttft_ms.p99,
            slo.ttft_ms if slo else None,
        ),
        (by_itl, "Between tokens, p99, ms", lambda trial: trial.itl_ms.p99, None),  # the SLO bounds its mean
    ]
    for axes, name, latency_ms, bound_ms in panels:
        axes.set_xlabel(name)
        if points := _draw_lines(axes, result, lines, latency_ms, 0.4):
            if bound_ms:
                axes.axvline(bound_ms, color="black", linewidth=1, label="SLO")
            style.use_log(axes.xaxis, [ms for ms, _ in points] + ([bound_ms] if bound_ms else []))
            points.sort(key=lambda point: point[1].settings != result.recommended)
            style.name_points(
                axes, [(ms, t.output_tokens_per_s, value_of(main, t)) for ms, t in points], (0, 10)
            )
    estimated = "The profile is an estimate." * result.estimated
    return style.finish(chart, [*style.caveats(result.trials, caption), estimated, left_out])


def _draw_lines(
    axes: Axes,
    result: TuneResult,
    lines: dict[str, list[Trial]],
    place: Callable[[Trial], float | None],
    width: float,
) -> list[tuple[float, Trial]]:
    drawn = []
    for (name, trials), (colour, marker) in zip(lines.items(), style.styles(), strict=False):
        points = [(x, t) for t in trials if t.outcome is Outcome.RAN and (x := place(t)) is not None]
        xs, rates = [x for x, _ in points], [trial.output_tokens_per_s for _, trial in points]
        axes.plot(xs, rates, marker=marker, color=colour, label=name, linewidth=width)
        drawn += points
    for x, trial in drawn:
        point = x, trial.output_tokens_per_s
        if trial.settings == result.recommended:
            axes.plot(*point, "ko", markersize=14, fillstyle="none", label="recommended")
        elif not trial.valid:
            axes.plot(*point, "P", color=style.RED, markersize=11, label="invalid: load not delivered")
        elif trial.goodput and not trial.goodput.meets_slo:
            axes.plot(*point, "s", color=style.RED, markersize=12, fillstyle="none", label="misses the SLO")
    style.mark_failing_points(
        axes, [(x, trial.output_tokens_per_s) for x, trial in drawn if trial.is_failing]
    )
    return drawn


def _mark_ranges_and_limits(axes: Axes, points: list[tuple[float, Trial]]) -> None:
    for x, trial in points:
        if trial.output_tokens_per_s_range:
            ends = trial.output_tokens_per_s_range
            axes.plot([x, x], ends, "_-", color=style.BLUE, linewidth=0.8, label="estimated range")
        if trial.limit in _LIMIT_SHADES:
            shade = _LIMIT_SHADES[trial.limit]
            axes.axvspan(x - 0.5, x + 0.5, color=shade, alpha=0.18, linewidth=0, label=f"{trial.limit} binds")
