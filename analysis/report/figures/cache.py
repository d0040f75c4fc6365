"""The prefix cache's hit rate against the live conversations, with its ceiling and its cliff."""

from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.records.finding import PrefixCache
from batchscope.records.load import Level


def draw(levels: list[Level], cache: PrefixCache | None) -> Chart | None:
    points = sorted(
        (level.conversations.live, 100 * level.prefix_hit_rate, 100 * (level.prefix_hit_ceiling or 0))
        for level in levels
        if level.conversations and level.prefix_hit_rate is not None and level.valid
    )
    if not points:
        return None
    live, hits, ceilings = zip(*points, strict=True)
    chart, (axes,) = style.new_chart(
        f"With {live[-1]:,.0f} conversations, the cache serves {hits[-1]:.0f}% of the prompts' tokens, "
        f"of {ceilings[-1]:.0f}% that it could"
    )
    axes.plot(live, ceilings, "s--", color=style.GREY, label="ceiling")
    axes.plot(live, hits, "o-", color=style.BLUE, label="hit rate")
    if cache and (cliff := cache.cliff_conversations) and cliff <= 2 * live[-1]:
        axes.axvline(cliff, color=style.ORANGE, label=f"cliff, estimated: {cliff:,.0f}")
    axes.set(xlabel="Live conversations", ylabel="% of the prompts' tokens", xlim=(0, None), ylim=(-3, 103))
    return style.finish(chart, style.caveats(levels))
