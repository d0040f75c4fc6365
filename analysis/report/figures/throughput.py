"""Throughput against the load, beside ideal scaling and what the fix should give."""

from matplotlib.axes import Axes

from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import Load, Series, highest, load_of
from batchscope.records.finding import Finding, Prediction
from batchscope.records.load import Level


def draw(series: Series, levels: list[Level], finding: Finding | None, caption: str = "") -> Chart:
    """`levels` are the series' own, or none if it is from a table."""
    clients, rates = [p.concurrency for p in series.points], [p.throughput for p in series.points]
    gain = finding.predicted_gain if finding and series.unit == "tokens/s" else None
    chart, (axes, *lower) = style.new_chart(
        _title(series, levels), 2 if levels else 1, stretch=0.9 if levels else 1.2
    )
    right, is_simulated = 1.08 * clients[-1], bool(finding and finding.simulated)
    if len(clients) > 1:
        axes.plot(
            [0, right], [0, right * rates[0] / clients[0]], "--", color=style.GREY, label="ideal scaling"
        )
    axes.plot(clients, rates, "o-", color=style.BLUE, label="simulated" if is_simulated else "measured")
    errors = {level.concurrency: level.output_tokens_per_s_ci95 or 0 for level in levels}
    bars = [errors.get(count, 0) for count in clients]
    axes.errorbar(clients, rates, bars, fmt="none", color=style.BLUE)
    tops = [rate + bar for rate, bar in zip(rates, bars, strict=True)]
    most = max(*tops, _draw_prediction(axes, gain, clients[-1]) if gain else 0)
    # The ideal line may leave the frame: a plateau must stay readable.
    axes.set(ylabel=f"Output {series.unit}", xlim=(0, right), ylim=(0, 1.2 * most))
    style.name_points(axes, list(zip(clients, tops, map(amount, rates), strict=True))[::-1])
    style.mark_invalid(axes, levels, lambda level: (level.concurrency, level.output_tokens_per_s))
    if lower:
        _draw_batch(lower[0], levels)
    if (limit := style.limit_label(finding)) and (
        len(clients) > 1 or (levels and style.is_queued(highest(levels)))
    ):
        start = _binds_from(series, levels, gain)
        for each in (axes, *lower):
            each.axvspan(start, right, color=style.ORANGE, alpha=0.13, linewidth=0, label=limit)
    chart.axes[-1].set_xlabel(style.load_axis_name(levels))
    chart.axes[-1].locator_params(axis="x", integer=True)
    estimated = "The batch is estimated." * any(level.effective_batch_estimated for level in levels)
    return style.finish(
        chart, [*style.caveats(levels, caption, simulated=is_simulated), estimated, style.name_loads(levels)]
    )


def _title(series: Series, levels: list[Level]) -> str:
    curve, rate = series.curve, f"{amount(series.top.throughput)} {series.unit}"
    served = [level for level in levels if level.output_tokens_per_s]
    load = load_of(highest(served)) if served else Load("clients", series.top.concurrency)
    if curve is None:
        return f"Throughput is {rate} at {load}"
    verb = "falls to" if curve.has_fallen else "stops at" if curve.flat else "rises to"
    return f"Throughput {verb} {rate} as the load grows to {load}"


def _draw_prediction(axes: Axes, gain: Prediction, clients: int) -> float:
    """Gives its highest point."""
    label = "after the fix (estimated)"
    if len(points := [point for point in gain.curve if point.concurrency <= clients]) > 1:
        loads, lows, highs = zip(*((p.concurrency, p.low, p.high) for p in points), strict=True)
        axes.fill_between(
            loads, lows, highs, facecolor="none", edgecolor=style.GREEN, hatch="///", label=label
        )
        return max(point.high for point in points)
    if rate := gain.output_tokens_per_s:
        axes.plot([clients] * 2, [rate.low, rate.high], "_-", color=style.GREEN, markersize=14, label=label)
        return rate.high
    return 0.0


def _draw_batch(axes: Axes, levels: list[Level]) -> None:
    points = sorted((level.concurrency, level.effective_batch) for level in levels)
    in_flight = sorted((level.concurrency, level.concurrency - level.thinking) for level in levels)
    axes.plot(*zip((0, 0), *in_flight, strict=True), "--", color=style.GREY, label="ideal scaling")
    axes.plot(*zip(*points, strict=True), "o-", color=style.BLUE)
    axes.set(ylabel="Effective batch", ylim=(0, 1.35 * max(1, *(batch for _, batch in points))))
    style.name_points(axes, [(x, y, f"{y:,.1f}") for x, y in reversed(points)])
    style.mark_invalid(axes, levels, lambda level: (level.concurrency, level.effective_batch))


def _binds_from(series: Series, levels: list[Level], gain: Prediction | None) -> float:
    """The batch that the limit allows; or else the last stretch of the curve, which is what was judged."""
    if levels and style.is_queued(top := highest(levels)):
        return top.effective_batch
    if gain and gain.curve:
        return gain.curve[0].concurrency
    curve = series.curve
    return curve.lower.concurrency if curve else series.points[-2].concurrency
