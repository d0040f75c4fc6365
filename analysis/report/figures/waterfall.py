"""A level's requests, a bar each, split at the first token."""

import numpy as np

from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart
from batchscope.analysis.stats.amounts import amount
from batchscope.analysis.stats.curve import load_of
from batchscope.analysis.stats.tally import Columns
from batchscope.records.load import Level

_MOST_ROWS = 80
_EXTREME_ROWS = 3
_MOST_LIVES = 20  # of a request, in a level: on a longer time axis its bar would be a dot


def draw(requests: Columns, level: Level) -> Chart:
    order = np.argsort(requests.start_s, kind="stable")
    start_s, first_s, end_s = (
        times[order] - requests.start_s.min()
        for times in (requests.start_s, requests.first_s, requests.end_s)
    )
    done, is_streamed = requests.done[order], np.isfinite(first_s)
    wait_s = np.where(is_streamed, first_s - start_s, 0)
    load = f"At {load_of(level)}"
    if is_streamed.any():
        share = wait_s.sum() / max((end_s - start_s)[is_streamed].sum(), 1e-9)
        title = f"{load}, {share:.0%} of a request's time goes on waiting for its first token"
    else:
        title = f"{load}, a request takes {amount(float(np.median(end_s - start_s)))} s"
    chart, (axes,) = style.new_chart(title, stretch=1.7)

    is_aligned = end_s.max() > _MOST_LIVES * np.median(end_s - start_s)
    if is_aligned:
        start_s, first_s, end_s = (times_s - start_s for times_s in (start_s, first_s, end_s))
    even = np.linspace(0, len(order) - 1, min(len(order), _MOST_ROWS)).round().astype(int)
    extremes = [np.argsort(values)[-_EXTREME_ROWS:] for values in (wait_s, end_s - start_s, ~done)]
    rows = np.unique(np.concatenate([even, *extremes]))
    bars = (
        ("waiting and prefill", style.ORANGE, done & is_streamed, start_s, first_s),
        ("generating", style.BLUE, done & is_streamed, first_s, end_s),
        ("whole reply", style.GREY, done & ~is_streamed, start_s, end_s),
        ("failed", "black", ~done, start_s, end_s),
    )
    thinnest_s = end_s.max() / 400
    for name, colour, which, from_s, to_s in bars:
        if (places := np.flatnonzero(which[rows])).size:
            left_s, width_s = from_s[rows[places]], np.maximum((to_s - from_s)[rows[places]], thinnest_s)
            axes.barh(places, width_s, 0.8, left_s, color=colour, linewidth=0, label=name)
    axes.grid(visible=False, axis="y")
    axes.set(
        xlabel="Seconds since each was sent" if is_aligned else "Seconds",
        ylabel="Requests, in the order sent",
        yticks=[],
        ylim=(len(rows), -1),
        xlim=(0, None),
    )
    thinned = f"{len(rows)} of {len(order):,} requests, the slowest among them." * (len(rows) < len(order))
    invalid = "Invalid: this load was not delivered." * (not level.valid)
    return style.finish(chart, [*style.caveats([level]), invalid, thinned])
