"""A plan's curve with its ranges, or its deployments by cost."""

import numpy as np
from matplotlib.axes import Axes

from batchscope.analysis.planning.page import describe
from batchscope.analysis.report.figures import lettering, style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.stats.amounts import amount
from batchscope.records.planning import Plan, PlannedLevel, PlanResult

_MOST_PLANS = 12
_NAME_IN = 2.0
_PANELS = {
    "output_tokens_per_s": "Output tokens/s",
    "ttft_ms": "Mean time to first token, ms",
    "itl_ms": "Mean time between tokens, ms",
}


def draw(result: PlanResult) -> Chart | None:
    notes = ["Estimated.", f"{result.model}, {result.load}."]
    if result.deployment:
        return style.finish(_curve(result.deployment, result.levels), notes)
    return style.finish(_costs(result.plans[:_MOST_PLANS]), notes) if result.plans else None


def _curve(plan: Plan, levels: list[PlannedLevel]) -> Chart:
    top = max(level.output_tokens_per_s for level in levels)
    chart, panels = style.new_chart(
        f"{describe(plan)} should reach {amount(top)} tokens/s", len(_PANELS), stretch=0.75
    )
    levels = sorted(levels, key=lambda level: level.rate or level.concurrency or 0)
    for axes, (name, label) in zip(panels, _PANELS.items(), strict=True):
        _draw_panel(axes, levels, name)
        axes.set(ylabel=label, ylim=(0, None))
    panels[-1].set(xlabel="Requests a second" if levels[0].rate else "Clients", xlim=(0, None))
    return chart


def _draw_panel(axes: Axes, levels: list[PlannedLevel], name: str) -> None:
    loads = [level.rate or level.concurrency or 0 for level in levels]
    means = np.array([level.mean_of(name) for level in levels], dtype=float)  # what is None is not drawn
    ends = [level.ranges.get(name) for level in levels]
    lows, highs = np.array([(each.low, each.high) if each else (None, None) for each in ends], dtype=float).T
    axes.fill_between(loads, lows, highs, color=style.SKY, alpha=0.25, linewidth=0)
    axes.vlines(loads, lows, highs, color=style.SKY, label="9 times in 10")
    axes.plot(loads, means, "o-", color=style.BLUE, label="likeliest")
    if overloaded := [load for load, level in zip(loads, levels, strict=True) if level.overloaded]:
        axes.axvspan(overloaded[0], 1.05 * overloaded[-1], color=style.ORANGE, alpha=0.13, label="overloaded")
    if np.isnan(means).all():
        axes.set_yticks([])


def _costs(plans: list[Plan]) -> Chart:
    is_priced = all(plan.cost_per_million_output_tokens for plan in plans)
    chart, (axes,) = style.new_chart(f"{describe(plans[0])} meets the SLO", stretch=0.25 + 0.16 * len(plans))
    most = 0.0
    for row, plan in enumerate(plans):
        value = (is_priced and plan.cost_per_million_output_tokens) or plan.gpus
        low, high = (
            value * (count or plan.replicas) / plan.replicas
            for count in (plan.least_replicas, plan.most_replicas)
        )
        label = "checked card" if plan.checked else "unchecked card"
        axes.barh(row, value, color=style.SKY if plan.checked else "none", edgecolor=style.BLUE, label=label)
        axes.plot([low, high], [row, row], "|-", color="black", label="9 times in 10")
        most = max(most, high)
    names = [lettering.wrap(f"{plan.gpus:,} x {plan.gpu}, tp {plan.tp}", _NAME_IN) for plan in plans]
    axes.set_yticks(range(len(plans)), names, parse_math=False)
    axes.set(xlabel="Cost of a million output tokens" if is_priced else "GPUs", xlim=(0, 1.05 * most))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    return chart
