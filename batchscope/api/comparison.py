"""Runs side by side."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from batchscope.analysis.compare import comparison, gate, page
from batchscope.analysis.report.html import to_fragment
from batchscope.analysis.report.subject import Subject, Value
from batchscope.analysis.report.text import to_text
from batchscope.api.finding import WIDTH
from batchscope.api.options import PathLike, as_name, checked
from batchscope.api.run import Run, to_frame
from batchscope.errors import InputError, as_our_errors
from batchscope.workflows import compare as workflow
from batchscope.workflows.destination import Destination

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Comparison:
    """What `compare` gives."""

    def __init__(self, _runs: list[Subject], _result: comparison.Comparison) -> None:
        self._runs, self._result = _runs, _result

    @cached_property
    def changes(self) -> "DataFrame":
        """A row for each figure, at each load that a run shares with the baseline."""
        return to_frame(page.change_rows(self._result))

    @property
    def settings(self) -> dict[str, list[Value | None]]:
        """Those that differ, with each run's value."""
        return self._result.settings

    @property
    def warnings(self) -> list[str]:
        return self._result.warnings

    @property
    def regressions(self) -> list[str] | None:
        """None unless a tolerance was given."""
        return self._result.regressions

    def figure(self, kind: Literal["throughput", "latency"] = "throughput") -> "Figure":
        from batchscope.analysis.compare.figures import draw_all

        if checked("kind", kind, str) not in (charts := draw_all(self._runs)):
            raise InputError(f"There is no figure {kind!r}. These runs have {', '.join(charts) or 'none'}.")
        return charts[kind]

    @as_our_errors()
    def report(self, out: PathLike, *, replace: bool = False) -> Path:
        """Write a .html, .md or .csv file."""
        replace = checked("replace", replace, bool)
        to = Destination.choose(Path(as_name(out)), None, workflow.FORMATS, replace=replace)
        workflow.write(self._result, self._runs, to)
        return Path(out)

    def __str__(self) -> str:
        return to_text(page.opening(self._result) + page.details(self._result), WIDTH)

    def __repr__(self) -> str:
        return f"<Comparison {self._result.summary[0]!r}>"

    def _repr_html_(self) -> str:
        return to_fragment(page.opening(self._result) + page.details(self._result))


@as_our_errors()
def compare(
    *runs: Run | PathLike, names: Sequence[str] | None = None, tolerance: str | None = None
) -> Comparison:
    """Set runs beside the first, as `diagnose compare` does. A tolerance is like "throughput=5%,ttft=20%".

    For two times of one source, give `analyze(source, since=..., until=...)` of each.
    """
    tolerances = None if tolerance is None else gate.parse_tolerances(str(tolerance))
    names = checked("names", names, list[str] | None)
    subjects = workflow.gather(
        [run._subject if isinstance(run, Run) else as_name(run) for run in runs], names
    )
    return Comparison(subjects, comparison.compare(subjects, tolerances))
