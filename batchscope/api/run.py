"""A sweep, a tune or a diagnosis of files, with its data as pandas frames and its figures."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from batchscope.analysis.report import rows
from batchscope.analysis.report.html import to_fragment
from batchscope.analysis.report.subject import Subject, Value
from batchscope.analysis.report.text import to_text
from batchscope.analysis.report.verdict import config_blocks, opening
from batchscope.api.finding import WIDTH, Finding, shown
from batchscope.api.options import PathLike, as_name, checked
from batchscope.errors import InputError, as_our_errors
from batchscope.records.fleet import Episode
from batchscope.workflows import report
from batchscope.workflows.destination import Destination

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FigureKind = Literal["throughput", "latency", "speed", "cache", "activity", "waterfall", "tuning", "replicas"]
TableName = Literal["levels", "trials", "requests", "conversations", "iterations", "samples", "replicas"]


class Run:
    """What `sweep`, `tune`, `analyze` and `load` give. A frame for which it has no data is empty."""

    def __init__(self, _subject: Subject, _sources: report.Sources) -> None:
        self._subject, self._sources = _subject, _sources

    @cached_property
    def findings(self) -> list[Finding]:
        """The most important first. Of a tune, that of the recommended trial."""
        result = self._subject.tune
        chosen = (
            [t.finding for t in result.trials if t.finding and t.settings == result.recommended]
            if result
            else []
        )
        return shown(self._subject.findings or chosen)

    @property
    def recommended(self) -> dict[str, Value] | None:
        """A tune's choice for each setting that it swept, as keywords for `sweep`."""
        result = self._subject.tune
        if not (result and result.recommended):
            return None
        return {knob: rows.plain(result.recommended.given[knob]) for knob in result.grid}

    @property
    def simulated(self) -> bool:
        return self._subject.simulated

    @property
    def folder(self) -> Path | None:
        """The run's, or else the tune's."""
        return self._subject.folder

    @cached_property
    def levels(self) -> "DataFrame":
        """A row for each level of load."""
        return self._frame("levels")

    @cached_property
    def trials(self) -> "DataFrame":
        """A row for each of a tune's trials."""
        return self._frame("trials")

    @cached_property
    def requests(self) -> "DataFrame":
        """A row for each measured request of a sweep."""
        return self._frame("requests")

    @cached_property
    def conversations(self) -> "DataFrame":
        """A row for each conversation, of its turns within a level."""
        return self._frame("conversations")

    @cached_property
    def iterations(self) -> "DataFrame":
        """A row for each step of the built-in engine during a sweep."""
        return self._frame("iterations")

    @cached_property
    def samples(self) -> "DataFrame":
        """What any server's log or metrics showed, in common terms. A long log is thinned."""
        return self._frame("samples")

    @cached_property
    def replicas(self) -> "DataFrame":
        """A row for each replica: its load, its speed, and the settings that differ."""
        return self._frame("replicas")

    @property
    def timeline(self) -> list[Episode]:
        """What held when, on which replicas, and what users waited."""
        return self._subject.overview.timeline

    def figure(self, kind: FigureKind, index: int = 0) -> "Figure":
        """A new matplotlib figure. `index` chooses among several engines or curves."""
        from batchscope.analysis.report.charts import KINDS

        if checked("kind", kind, str) not in KINDS:
            raise InputError(f"There is no figure {kind!r}. The figures are {', '.join(KINDS)}.")
        if not (charts := KINDS[kind].draw(self._subject)):
            raise InputError(
                f"This run has no data for the {kind} figure. {KINDS[kind].how_to_collect(self._subject)}"
            )
        if not 0 <= checked("index", index, int) < len(charts):
            raise InputError(f"The index of this run's {kind} figure goes from 0 to {len(charts) - 1}.")
        return charts[index]

    @as_our_errors()
    def report(self, out: PathLike, *, table: TableName | None = None, replace: bool = False) -> Path:
        """Write a .html, .ipynb, .md, .csv or .json (Perfetto) file, as `diagnose report` does."""
        table, replace = checked("table", table, str | None), checked("replace", replace, bool)
        to = Destination.choose(Path(as_name(out)), None, replace=replace)
        report.check(self._sources, to, table)
        report.write(self._subject, self._sources, to, table)
        return Path(out)

    def __str__(self) -> str:
        return to_text(opening(self._subject) + config_blocks(self._subject), WIDTH)

    def __repr__(self) -> str:
        return f"<Run {self._subject.name!r}: {', '.join(each.cause for each in self.findings)}>"

    def _repr_html_(self) -> str:
        return to_fragment(opening(self._subject) + config_blocks(self._subject))

    def _frame(self, name: TableName) -> "DataFrame":
        return to_frame(rows.TABLES[name](self._subject))


def to_frame(table: rows.Rows) -> "DataFrame":
    import pandas

    frame = pandas.DataFrame.from_records(list(table.rows), columns=table.columns)
    # A figure that no row has must still be a column of numbers.
    blank = [
        name for name in frame if len(frame) and name not in rows.TEXT_COLUMNS and frame[name].isna().all()
    ]
    return frame.astype(dict.fromkeys(blank, float))
