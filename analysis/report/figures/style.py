"""What all figures share: colours, size, titles, legends and the marks on uncertain figures."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from batchscope.analysis.report.figures import dark, lettering
from batchscope.analysis.report.terms import notes_on
from batchscope.analysis.stats.curve import load_of
from batchscope.records.finding import Cause, Finding
from batchscope.records.load import Level

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#767676",
)
FAINT = "#e6e6e6"
# A phone shows this width at four fifths of its size.
_WIDTH_IN, _FRAME_IN, _PANEL_IN = 4.6, 0.7, 2.0
_TEXT_IN = _WIDTH_IN - 0.25
PANEL_WIDTH_IN = _WIDTH_IN - 1.0
_LINE_IN, _KEY_IN, _COLUMN_GAP_IN = 0.2, 0.38, 0.2
_TITLE_FONT = FontProperties(size=11, weight="bold")
_NOTE_FONT = FontProperties(size=9.5, style="italic")
_QUEUED = 0.8  # of the clients: a batch below it is held down
_MOST_NAMED_LOADS = 12
_MAKER = "batchscope"
_DPI = 150
_BACKING = {
    "facecolor": "white",
    "edgecolor": "none",
    "alpha": 0.75,
    "pad": 0.8,
}  # where a line crosses a label


class Chart(Figure):
    """A figure that shows itself in Jupyter with no help from pyplot."""

    title = ""

    def encode(self, kind: str) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a name's box shows in the figure itself
            self.savefig(
                stream := io.BytesIO(),
                format=kind,
                dpi=_DPI,
                metadata={"Date": None} if kind == "svg" else {"Software": _MAKER},
            )
        return dark.themed(stream.getvalue()) if kind == "svg" else stream.getvalue()

    @staticmethod
    def is_ours(png: bytes) -> bool:
        return f"Software\0{_MAKER}".encode() in png

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.encode("png"), {"width": round(100 * self.get_figwidth())}


def new_chart(
    title: str, panels: int = 1, *, shares_x: bool = True, stretch: float = 1.0
) -> tuple[Chart, list[Axes]]:
    heading = lettering.wrap_evenly(title, _TEXT_IN, _TITLE_FONT)
    height_in = _FRAME_IN + _LINE_IN * _count_lines(heading) + stretch * _PANEL_IN * panels
    chart = Chart(figsize=(_WIDTH_IN, height_in), layout="constrained")
    chart.title = title
    chart.suptitle(heading, x=0.015, ha="left", fontproperties=_TITLE_FONT, parse_math=False)
    every = list(chart.subplots(panels, sharex=shares_x, squeeze=False)[:, 0])
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color=FAINT)
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=lettering.FONT.get_size())
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
    return chart, every


def finish(chart: Chart, notes: Iterable[str]) -> Chart:
    """One legend for all panels, below them, with the notes as its heading. The figure grows to hold it."""
    named = {
        label: handle
        for axes in chart.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    panel_in = (chart.get_figheight() - 1.5 * _FRAME_IN) / len(
        [x for x in chart.axes if x.get_ylabel()] or [0]
    )
    for axes in chart.axes:
        axes.set_xlabel(lettering.wrap(axes.get_xlabel(), PANEL_WIDTH_IN), size=9.5, parse_math=False)
        axes.set_ylabel(lettering.wrap_evenly(axes.get_ylabel(), panel_in), size=9.5)
    chart.align_ylabels()
    note = lettering.wrap(" ".join(filter(None, [*notes, *notes_on(chart.title)])), _TEXT_IN, _NOTE_FONT)
    labels = [lettering.wrap(label, _TEXT_IN - _KEY_IN) for label in named]
    columns = _into_columns(labels)
    legend = chart.legend(
        named.values(),
        [""] * len(labels),  # matplotlib would leave out one that starts with an underscore
        loc="outside lower left",
        ncols=len(columns),
        columnspacing=1.4,
        markerscale=0.75,
        frameon=False,
        prop=lettering.FONT,
        title=note or None,
        title_fontproperties=_NOTE_FONT,
        alignment="left",
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    legend.get_title().set_parse_math(False)
    lines = max(sum(map(_count_lines, column)) for column in columns) + _count_lines(note)
    chart.set_figheight(chart.get_figheight() + _LINE_IN * lines)
    return chart


def _into_columns(labels: list[str]) -> list[list[str]]:
    """As many as fit, filled as matplotlib fills them."""
    for count in (3, 2):
        columns = [part.tolist() for part in np.array_split(np.array(labels, object), count) if len(part)]
        widths_in = [_KEY_IN + max(map(lettering.width_in, column)) for column in columns]
        if columns and sum(widths_in) + _COLUMN_GAP_IN * (len(columns) - 1) <= _TEXT_IN:
            return columns
    return [labels]


def _count_lines(text: str) -> int:
    return len(text.splitlines())


def styles() -> Iterator[tuple[str, str]]:
    """A colour and a marker for each of several lines, so that colour is never the only difference."""
    return zip(
        itertools.cycle((BLUE, ORANGE, GREEN, PINK, SKY, "black")), itertools.cycle("osD^v"), strict=False
    )


def caveats(levels: Sequence[Level], caption: str = "", *, simulated: bool = False) -> list[str]:
    return [
        caption and f"{caption}.",
        "Simulated." * (simulated or any(level.simulated for level in levels)),
        "Token counts are estimated." * any(level.output_tokens_estimated for level in levels),
        "Only requests that succeeded count." * any(level.is_failing for level in levels),
    ]


def mark_invalid(
    axes: Axes, levels: Sequence[Level], place: Callable[[Level], tuple[float | None, float | None]]
) -> None:
    mark_invalid_points(axes, [point for x in levels if not x.valid and None not in (point := place(x))])
    mark_failing_points(axes, [point for x in levels if x.is_failing and None not in (point := place(x))])


def mark_failing_points(axes: Axes, points: Sequence[tuple[float | None, float | None]]) -> None:
    if points:
        ring = {"color": RED, "markersize": 15, "fillstyle": "none", "markeredgewidth": 2}
        axes.plot(*zip(*points, strict=True), "v", label="over 10% failed", **ring)  # type: ignore[arg-type]


def mark_invalid_points(axes: Axes, points: Sequence[tuple[float | None, float | None]]) -> None:
    if points:
        axes.plot(
            *zip(*points, strict=True), "X", color=RED, markersize=11, label="invalid: load not delivered"
        )


def use_log(axis: Axis, values: Sequence[float]) -> tuple[float, float]:
    """With plain numbers at the ticks. Gives limits that leave room around the values."""
    positive = [max(value, 1e-3) for value in values]
    least, most = min(positive) / 1.6, max(positive) * 1.6
    decades = math.log10(most / least)
    assert axis.axes
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (least, most)})  # type: ignore[attr-defined]
    subs = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 3 else (1,)
    axis.set_major_locator(LogLocator(subs=subs) if decades > 0.8 else MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
    axis.set_minor_formatter(NullFormatter())
    return least, most


def name_points(
    axes: Axes, points: Iterable[tuple[float, float, str]], offset: tuple[int, int] = (0, 8)
) -> None:
    """Of points that crowd together, only the first is named. Set the limits first."""
    to_panel = axes.transScale + axes.transLimits
    taken: list[tuple[float, float]] = []
    for x, y, text in points:
        across, up = to_panel.transform((x, y))
        if all(abs(across - other[0]) > 0.14 or abs(up - other[1]) > 0.09 for other in taken):
            taken.append((across, up))
            side = "left" if across < 0.06 else "center"
            axes.annotate(
                text, (x, y), xytext=offset, textcoords="offset points", ha=side, fontsize=9.5, bbox=_BACKING
            )


def name_loads(levels: Sequence[Level]) -> str:
    """An open loop is drawn by its requests in flight, which do not show what was asked for."""
    loads = [load_of(level) for level in sorted(levels, key=lambda level: level.concurrency)]
    if not loads or loads[0].kind == "clients" or len(loads) > _MOST_NAMED_LOADS:
        return ""
    return f"From the left: {', '.join(f'{load.amount:,.8g}' for load in loads)} {loads[0].kind}."


def load_axis_name(levels: Sequence[Level]) -> str:
    return "Requests in flight" if levels and (levels[0].rate or levels[0].speedup) else "Clients"


def limit_label(finding: Finding | None) -> str | None:
    is_limit = finding and finding.cause not in (Cause.HEALTHY, Cause.UNDETERMINED)
    return f"{finding.cause} binds" if finding and is_limit else None


def is_queued(level: Level) -> bool:
    asking = level.concurrency - (level.thinking or 0)  # a client that pauses waits for nothing
    return level.effective_batch < min(_QUEUED * asking, asking - 1)
