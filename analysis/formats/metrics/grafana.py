"""A Grafana panel's data as CSV: a column of times, and a column or a run of rows for each series."""

import csv
import io
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from batchscope.analysis.formats.documents import numbers
from batchscope.analysis.formats.metrics.replies import Unreadable
from batchscope.analysis.formats.metrics.time_series import Floats, TimeSeries
from batchscope.records.server_log import LAST_DATED_S

_TIME = re.compile(r"(?i)time(?:stamp)?(?: \(\w+\))?")
_NAMED = re.compile(r"([^{]*)\{(.*)\}\s*", re.DOTALL)
_LABEL = re.compile(r'\b(\w+) ?= ?"((?:[^"\\]|\\.)*)"')
_MOST_TITLE_LINES = 10
_FACTORS = {"k": 1e3, "m": 1e6, "mil": 1e6, "bil": 1e9, "tri": 1e12}
_DAYS_BEFORE_1970, _LAST_DAY = 25_569, 100_000
_NUMBER = re.compile(r"\d{1,15}(?:[.,]\d{1,15})?", re.ASCII)
_DATED = re.compile(r"^\D*\d.*\D\d\d?:\d\d|^\d{4}-\d\d-\d\d$")


class Header(NamedTuple):
    line: int
    delimiter: str
    time_column: int
    legends: list[str]  # of the other columns

    @property
    def has_a_row_for_each_point(self) -> bool:
        return [legend.lower() for legend in self.legends] == ["metric", "value"]


def find_header(lines: Sequence[str]) -> Header | None:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in "\t;," if "time" in line.lower() else "":
            (cells,) = _cells(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            column = next((at for at, cell in enumerate(cells) if _TIME.fullmatch(cell)), None)
            if column is not None and cells[1:]:
                return Header(number, delimiter, column, cells[:column] + cells[column + 1 :])
    return None


def split_name(legend: str) -> tuple[str, dict[str, str]]:
    """A legend that was left to Grafana is the series' name and labels."""
    if (found := _NAMED.fullmatch(legend)) is None:
        return legend, {}
    labels = {name: re.sub(r"\\(.)", r"\1", value) for name, value in _LABEL.findall(found[2])}
    return labels.pop("__name__", found[1].strip()), labels


def read_panel(text: str, header: Header, source: str, notes: list[str]) -> list[TimeSeries]:
    lines = itertools.islice(io.StringIO(text), header.line, None)
    rows = _cells(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True))
    width = len(header.legends) + 1
    rows = [
        row
        for row in ((row + [""] * width)[:width] for row in rows)
        if any(map(str.isdigit, row[header.time_column]))
    ]
    columns = list(zip(*rows, strict=True))
    if not columns:
        return []
    times_s = _times_s(columns.pop(header.time_column), notes)
    if header.has_a_row_for_each_point:
        values, rows_of = _values(columns[1]), defaultdict(list)
        for index, legend in enumerate(columns[0]):
            rows_of[legend].append(index)
        return [TimeSeries.of(source, *split_name(x), times_s[at], values[at]) for x, at in rows_of.items()]
    series, seen, counts = [], Counter[str](), Counter(header.legends)
    for legend, cells in zip(header.legends, columns, strict=True):
        name, labels = split_name(legend)
        seen[legend] += 1
        # A fixed legend comes once for each replica, in the same order for each query.
        labels |= {"series": str(seen[legend])} if counts[legend] > 1 else {}
        series.append(TimeSeries.of(source, name, labels, times_s, _values(cells)))
    return series


def _cells(reader: Iterable[list[str]]) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise Unreadable(str(error)) from error


def _times_s(stamps: Sequence[str], notes: list[str]) -> Floats:
    """A date that has no zone is taken as UTC, as a log's is."""
    counts = np.array([x.replace(",", ".") if _NUMBER.fullmatch(x) else "nan" for x in stamps], float)
    if np.isfinite(counts).mean() > 0.5:
        in_days = np.round((counts - _DAYS_BEFORE_1970) * 86_400)  # as a spreadsheet counts
        return np.where(counts < _LAST_DAY, in_days, np.where(counts > LAST_DATED_S, counts / 1e3, counts))
    has_year_last = any(re.match(r"\d\d?[-./]", stamp) for stamp in stamps)
    is_dotted = has_year_last and "." in stamps[0][:3]
    readings = [
        _dates_s(stamps, is_day_first=x)
        for x in ((True,) if is_dotted else (False, True)[: 1 + has_year_last])
    ]
    if np.isnan(readings[0]).mean() > 0.5:
        raise Unreadable(f"{stamps[int(np.isnan(readings[0]).argmax())][:40]!r} is not a date and time")
    times_s = min(readings, key=lambda each: np.nanmax(each) - np.nanmin(each))
    if (
        len(readings) > 1
        and np.nanmax(abs(readings[0] - readings[1]))
        and np.nanstd(readings[0] - readings[1]) < 1
    ):
        notes.append(f"{stamps[0][:10]!r} is read with the month first")
    return times_s


def _dates_s(stamps: Sequence[str], *, is_day_first: bool) -> Floats:
    import pandas  # it is slow to load

    dated = [stamp if _DATED.search(stamp) else "" for stamp in stamps]
    try:
        dates = pandas.to_datetime(dated, utc=True, format="mixed", dayfirst=is_day_first, errors="coerce")
        return np.array((dates - pandas.Timestamp(0, tz="UTC")).total_seconds(), float)
    except (ValueError, OverflowError) as error:
        raise Unreadable("a date is out of range") from error


def _values(cells: Sequence[str]) -> Floats:
    try:
        return np.array([cell or "nan" for cell in cells], float)
    except ValueError:  # they were formatted, or a spreadsheet saved them
        distinct = {cell: cell.replace("%", "") for cell in set(cells)}
        mark = numbers.decimal_mark(distinct.values())
        parsed = {cell: _value(text, mark) / (100 if "%" in cell else 1) for cell, text in distinct.items()}
        return np.array([parsed[cell] for cell in cells])


def _value(text: str, mark: str | None) -> float:
    try:
        value = numbers.parse(text.strip(), mark)
    except numbers.AmbiguousNumberError:
        raise Unreadable(
            f"the mark in {text!r} may be a decimal one or not. Save it with Formatted data off"
        ) from None
    return (
        math.nan
        if value is None
        else value * _FACTORS.get(numbers.unit_of(text.strip()).partition(" ")[0], 1)
    )
