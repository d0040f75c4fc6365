import itertools

from typer.testing import CliRunner

from batchscope.cli.main import app


def run(*arguments, status=0):
    """Raises what the command would print as its error."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stdout


def texts(figure):
    """Its title, legend and notes."""
    (legend,) = figure.legends
    return " ".join(
        [figure.title, *(x.get_text() for x in (legend.get_title(), *legend.get_texts()))]
    ).replace("\n", " ")


def faults_of(figure):
    """Words that leave the frame or run into others, and panels that were squeezed."""
    figure.draw_without_rendering()
    (legend,) = figure.legends
    words = [*figure.texts, legend.get_title(), *legend.get_texts()]
    for axes in figure.axes:
        words.append(axes._left_title)
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = [x for x in axis.get_major_ticks(len(axis.get_majorticklocs())) if axis.get_ticklabels()]
            words += [
                axis.label,
                *(x.label1 for x in ticks if low <= x.get_loc() <= high and x.label1.get_visible()),
            ]
    boxes = [(x.get_text(), x.get_window_extent().padded(-1)) for x in words if x.get_text()]
    frame = figure.bbox
    return [
        *(f"cut: {text}" for text, box in boxes if frame.count_contains(box.corners()) < 4),
        *(f"{a} hits {b}" for (a, one), (b, two) in itertools.combinations(boxes, 2) if one.overlaps(two)),
        *("squeezed" for axes in figure.axes if axes.get_ylabel() and axes.bbox.height < 0.8 * figure.dpi),
    ]
