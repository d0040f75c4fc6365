"""Write a run as a page, a notebook, a table or a trace."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchscope.analysis.report import rows
from batchscope.analysis.report.csv_text import write_csv
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.report.trace import has_trace, write_trace
from batchscope.errors import InputError
from batchscope.records.choices import ReportFormat
from batchscope.workflows.destination import Destination


@dataclass(frozen=True)
class Sources:
    """What a subject was read from, for a notebook to read again."""

    names: Sequence[str | Path]
    keywords: Mapping[str, object] = field(default_factory=dict)  # of `analyze`

    @property
    def are_files(self) -> bool:
        paths = [Path(name) for name in self.names]
        return bool(paths) and all(str(x) != "-" and (os.path.isfile(x) or os.path.isdir(x)) for x in paths)  # noqa: PTH112, PTH113 - Path's raise on a long name


def check(sources: Sources, to: Destination, table: str | None) -> None:
    """All that can be refused before the inputs are read."""
    to.check(sources.names)
    if table and to.format is not ReportFormat.CSV:
        raise InputError("A table is chosen only for CSV. Name a .csv file.")
    if table and table not in rows.TABLES:
        raise InputError(f"There is no table {table!r}. The tables are {', '.join(rows.TABLES)}.")
    if to.format is ReportFormat.NOTEBOOK and not sources.are_files:
        raise InputError("A notebook reads its inputs again when it runs, so they must be files or folders.")


def write(subject: Subject, sources: Sources, to: Destination, table: str | None) -> list[str]:
    """Gives the kinds of figure that it drew."""
    to.check(subject.files)
    if to.format is ReportFormat.CSV:
        _write_table(subject, to, table)
        return []
    if to.format is ReportFormat.PERFETTO:
        if not has_trace(subject):
            raise InputError("A trace needs a run folder, or a log whose lines have times.")
        with to.open() as stream:
            write_trace(subject, stream)
        return []

    from batchscope.analysis.report import charts, notebook, page  # matplotlib is slow to load

    drawn = charts.draw_all(subject)
    if to.format is ReportFormat.NOTEBOOK:
        with to.open() as stream:
            folder = (to.path.parent if to.path else Path()).resolve()
            paths = [os.path.relpath(Path(name).resolve(), folder) for name in sources.names]
            stream.write(notebook.to_notebook(subject, drawn, paths, sources.keywords, folder))
    else:
        to.write_page(page.report_page(subject, drawn))
    return [name for name, some in drawn.items() if some]


def _write_table(subject: Subject, to: Destination, table: str | None) -> None:
    names = rows.available(subject)
    if (chosen := table or next(iter(names), None)) not in names:
        others = (
            f"It has {', '.join(names)}." if names else "A run folder, a tune or a server's log has some."
        )
        raise InputError(f"{subject.name} has no {table or 'records'} to put in a table. {others}")
    assert chosen
    with to.open() as stream:
        write_csv(rows.TABLES[chosen](subject), stream)
