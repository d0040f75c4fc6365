"""A sweep's picture: throughput and the effective batch against clients."""

import textwrap
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from batchscope.records.finding import Finding
from batchscope.records.load import Level
from batchscope.terminal import printable

_LINE_COLOUR = "#0072b2"
_INVALID_COLOUR = "#d55e00"
_MOST_LABELLED_POINTS = 8


def plot_sweep(levels: list[Level], finding: Finding, caption: str, path: Path) -> None:
    levels = sorted(levels, key=lambda level: level.concurrency)
    clients = [level.concurrency for level in levels]
    throughput = [level.output_tokens_per_s for level in levels]
    label = "simulated" if finding.simulated else "measured"
    estimated = " (token counts estimated)" if any(level.output_tokens_estimated for level in levels) else ""

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    figure.suptitle(textwrap.fill(f"{finding.cause}: {finding.summary}", 100), parse_math=False)
    figure.supxlabel(textwrap.fill(printable(caption), 140), fontsize="small", parse_math=False)
    panels = (
        (f"Output tokens/s{estimated}", throughput, throughput[0] / clients[0], "ideal scaling"),
        ("Requests generating at once", [level.effective_batch for level in levels], 1.0, "every client"),
    )
    for position, (title, values, ideal_slope, ideal_label) in enumerate(panels, 1):
        axes = figure.add_subplot(1, 2, position)
        right = clients[-1] * 1.1
        axes.plot([0, right], [0, ideal_slope * right], "--", color="grey", label=ideal_label)
        axes.plot(clients, values, "o-", color=_LINE_COLOUR, label=label)
        if invalid := [(x.concurrency, y) for x, y in zip(levels, values, strict=True) if not x.valid]:
            axes.plot(
                *zip(*invalid, strict=True), "X", color=_INVALID_COLOUR, markersize=11, label="not delivered"
            )
        if len(levels) <= _MOST_LABELLED_POINTS:
            for x, y in zip(clients, values, strict=True):
                # The lines rise to the right, so the space below a point is clear, except on the axis.
                offset = (18, 0) if y < 0.1 * max(values) else (0, -16)
                axes.annotate(f"{y:,.0f}", (x, y), xytext=offset, textcoords="offset points")
        # The ideal line may leave the frame: a plateau must stay readable.
        axes.set(
            title=title,
            xlabel="Requests in flight" if levels[0].rate or levels[0].speedup else "Clients",
            xlim=(0, right),
            ylim=(0, 1.4 * max(*values, 1)),
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)
