"""Several runs' curves on shared axes."""

from typing import NamedTuple

from batchscope.analysis.report.figures import style
from batchscope.analysis.report.figures.style import Chart


class Dot(NamedTuple):
    load: float
    value: float
    ci95: float
    valid: bool


Lines = dict[str, list[Dot]]  # by the run's name


def draw(title: str, load_name: str, panels: dict[str, Lines], notes: list[str], *, is_log: bool) -> Chart:
    """`panels` are by their axis's name, and each lists every run."""
    chart, every = style.new_chart(title, len(panels), stretch=0.9 if len(panels) > 1 else 1.6)
    for axes, (axis_name, lines) in zip(every, panels.items(), strict=True):
        for (name, dots), (colour, marker) in zip(lines.items(), style.styles(), strict=False):
            if dots:
                loads, values, errors, _ = zip(*dots, strict=True)
                axes.plot(
                    loads, values, color=colour, marker=marker, label=f" {name}"
                )  # a leading _ would hide it
                axes.errorbar(loads, values, errors, fmt="none", color=colour)
        dots = [dot for some in lines.values() for dot in some]
        style.mark_invalid_points(axes, [(dot.load, dot.value) for dot in dots if not dot.valid])
        axes.set(ylabel=axis_name, xlim=(0, 1.08 * max(dot.load for dot in dots)))
        if is_log:
            style.use_log(axes.yaxis, [dot.value + side * dot.ci95 for dot in dots for side in (0, 1)])
        else:
            axes.set_ylim(0, 1.15 * max(1, *(dot.value + dot.ci95 for dot in dots)))
    every[-1].set_xlabel(load_name)
    return style.finish(chart, [*notes, "Bars are 95% intervals, where they are known."])
