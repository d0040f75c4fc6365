"""A plan's curve with its ranges, or its deployments by cost."""

from batchscope.analysis.figures import style
from batchscope.analysis.figures.style import Chart
from batchscope.analysis.figures.words import amount
from batchscope.analysis.planning.page import describe
from batchscope.records.planning import Plan, PlannedLevel, PlanResult
from batchscope.terminal import printable

_MOST_PLANS = 12
_PANELS = {"output_tokens_per_s": "Output tokens/s", "ttft_ms": "Mean TTFT, ms", "itl_ms": "Mean ITL, ms"}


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
    for axes, (name, label) in zip(panels, _PANELS.items(), strict=True):
        ranged = sorted(
            ((x.rate or x.concurrency or 0, x.ranges[name]) for x in levels if name in x.ranges),
            key=lambda pair: pair[0],
        )
        loads, ranges = [load for load, _ in ranged], [each for _, each in ranged]
        lows, highs = [each.low for each in ranges], [each.high for each in ranges]
        axes.fill_between(loads, lows, highs, color=style.SKY, alpha=0.25, linewidth=0)
        axes.vlines(loads, lows, highs, color=style.SKY, label="9 times in 10")
        axes.plot(loads, [each.best or 0 for each in ranges], "o-", color=style.BLUE, label="likeliest")
        axes.set(ylabel=label, ylim=(0, None))
    panels[-1].set(xlabel="Requests a second" if levels[0].rate else "Clients", xlim=(0, None))
    return chart


def _costs(plans: list[Plan]) -> Chart:
    is_priced = all(plan.cost_per_million_output_tokens for plan in plans)
    chart, (axes,) = style.new_chart(f"{describe(plans[0])} meets the SLO", stretch=0.25 + 0.13 * len(plans))
    most = 0.0
    for row, plan in enumerate(plans):
        value = (is_priced and plan.cost_per_million_output_tokens) or plan.gpus
        low, high = (
            value * (count or plan.replicas) / plan.replicas
            for count in (plan.least_replicas, plan.most_replicas)
        )
        label = "checked card" if plan.checked else "unchecked card"
        axes.barh(row, value, color=style.SKY if plan.checked else "white", edgecolor=style.BLUE, label=label)
        axes.plot([low, high], [row, row], "|-", color="black", label="9 times in 10")
        most = max(most, high)
    names = [printable(f"{plan.gpus:,} x {plan.gpu}, tp {plan.tp}") for plan in plans]
    axes.set_yticks(range(len(plans)), names, parse_math=False)
    axes.set(xlabel="Cost of a million output tokens" if is_priced else "GPUs", xlim=(0, 1.05 * most))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    return chart
