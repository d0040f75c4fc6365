"""What each client feels: TTFT and ITL by load, and its speed against the server's throughput."""

from collections.abc import Callable

from matplotlib.axes import Axes

from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import load_of
from batchscope.records.finding import Finding
from batchscope.records.load import Level, Stats
from batchscope.records.slo import Slo

_PERCENTILES = (("p50", "o-", style.BLUE), ("p90", "s--", style.GREEN), ("p99", "^:", style.PINK))


def draw_percentiles(
    levels: list[Level], slo: Slo | None, finding: Finding | None, caption: str = ""
) -> Chart | None:
    levels = sorted((x for x in levels if x.ttft_ms.p50), key=lambda x: x.concurrency)
    if not levels:
        return None
    first, top = levels[0], levels[-1]

    def change(before: Stats, after: Stats) -> str:
        start = f"from {amount(before.p50 or 0)} to " * (len(levels) > 1)
        return f"{start}{amount(after.p50 or 0)} ms"

    has_gaps = bool(first.itl_ms.p50 and top.itl_ms.p50)  # one-token replies have none
    title = (
        f"The median wait {'goes' if levels[1:] else 'is'} {change(first.ttft_ms, top.ttft_ms)} "
        "for the first token" + f", and {change(first.itl_ms, top.itl_ms)} between tokens" * has_gaps
    )
    chart, panels = style.new_chart(title, 1 + has_gaps, stretch=0.9 if has_gaps else 1.2)
    _draw_panel(
        panels[0], levels, lambda x: x.ttft_ms, slo.ttft_ms if slo else None, "Time to first token, ms"
    )
    if has_gaps:
        _draw_panel(panels[1], levels, lambda x: x.itl_ms, slo.itl_ms if slo else None, "Between tokens, ms")
    right = 1.08 * top.concurrency
    panels[-1].set(xlabel=style.load_axis_name(levels), xlim=(0, right))
    panels[-1].locator_params(axis="x", integer=True)
    if (limit := style.limit_label(finding)) and style.is_queued(top):
        for axes in panels:
            axes.axvspan(top.effective_batch, right, color=style.ORANGE, alpha=0.13, linewidth=0, label=limit)
    of_means = "Between tokens, the SLO bounds each reply's mean." * bool(has_gaps and slo and slo.itl_ms)
    return style.finish(chart, [*style.caveats(levels, caption), style.name_loads(levels), of_means])


def _draw_panel(
    axes: Axes, levels: list[Level], stats: Callable[[Level], Stats], bound_ms: float | None, name: str
) -> None:
    shown = [bound_ms] if bound_ms else []
    for percentile, form, colour in _PERCENTILES:
        if points := [(x.concurrency, ms) for x in levels if (ms := getattr(stats(x), percentile))]:
            axes.plot(*zip(*points, strict=True), form, color=colour, label=percentile)
            shown += [ms for _, ms in points]
    if bound_ms:
        axes.axhline(bound_ms, color="black", linewidth=1, label="SLO")
    style.mark_invalid(axes, levels, lambda level: (level.concurrency, stats(level).p50))
    style.use_log(axes.yaxis, shown)
    axes.set_ylabel(name)


def draw_speed(
    levels: list[Level], slo: Slo | None, finding: Finding | None, caption: str = ""
) -> Chart | None:
    def place(level: Level) -> tuple[float, float]:
        return 1e3 / (level.itl_ms.mean or 1), level.output_tokens_per_s

    levels = sorted((level for level in levels if level.itl_ms.mean), key=lambda level: level.concurrency)
    if not levels:
        return None
    meeting = [level for level in levels if level.valid and (not level.goodput or level.goodput.meets_slo)]
    best = max(meeting or levels, key=lambda level: level.output_tokens_per_s)
    scope = (
        "At best" if not best.goodput else "Within the SLO" if meeting else "No level meets the SLO. At best"
    )
    speed, rate = place(best)
    each = _overall_speed(best)
    chart, (axes,) = style.new_chart(
        f"{scope}, {amount(rate)} tokens/s in all at {load_of(best)}: "
        + (f"{amount(each)} for a user, waits included" if each else f"a reply streams at {amount(speed)}"),
        stretch=1.2,
    )
    speeds, rates = zip(*map(place, levels), strict=True)
    axes.plot(speeds, rates, "o-", color=style.BLUE, label="once the reply has begun")
    if overall := [(x, level.output_tokens_per_s) for level in levels if (x := _overall_speed(level))]:
        axes.plot(*zip(*overall, strict=True), "D--", color=style.GREEN, markersize=4, label="waits included")
    queued = [place(level) for level in levels if style.is_queued(level)]
    if queued and (limit := style.limit_label(finding)):
        halo = {"color": style.ORANGE, "markersize": 22, "alpha": 0.3, "markeredgewidth": 0, "zorder": 1}
        axes.plot(*zip(*queued, strict=True), "o", label=limit, **halo)  # type: ignore[arg-type]
    if missed := [place(level) for level in levels if level.goodput and not level.goodput.meets_slo]:
        axes.plot(
            *zip(*missed, strict=True),
            "s",
            color=style.RED,
            markersize=12,
            fillstyle="none",
            label="misses the SLO",
        )
    least_speed = 1e3 / slo.itl_ms if slo and slo.itl_ms else 0
    if least_speed:
        axes.axvline(least_speed, color="black", linewidth=1, label="the SLO's least speed")
    style.mark_invalid(axes, levels, place)
    axes.set(xlabel="One user's tokens/s", ylabel="Output tokens/s in all")
    axes.set(
        xlim=(0, 1.12 * max(*speeds, *(x for x, _ in overall), least_speed)), ylim=(0, 1.2 * max(*rates, 1))
    )
    style.name_points(
        axes, [(*place(level), f"{load_of(level).amount:,.8g}") for level in reversed(levels)], (0, 12)
    )
    named = f"The numbers are {load_of(levels[0]).kind}."
    return style.finish(chart, [*style.caveats(levels, caption), named])


def _overall_speed(level: Level) -> float | None:
    """From sending to the last token. Where requests queue, a begun reply alone runs far faster."""
    if not (level.completed and level.latency_ms.mean):
        return None
    return 1e3 * level.output_tokens / level.completed / level.latency_ms.mean
