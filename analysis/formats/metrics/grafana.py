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

_TIME = re.compile(r'(?i)\s*"?\s*time(?:stamp)?(?: \(\w+\))?\s*"?\s*([,;\t])')
_NAMED = re.compile(r"([^{]*)\{(.*)\}\s*", re.DOTALL)
_LABEL = re.compile(r'(\w+) ?= ?"((?:[^"\\]|\\.)*)"')
_MOST_TITLE_LINES = 10
_FACTORS = {"k": 1e3, "m": 1e6, "mil": 1e6, "bil": 1e9, "tri": 1e12}
_DAYS_BEFORE_1970 = 25_569
_FIRST_MS = 1e11  # a larger time is in ms


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def find_header(lines: Sequence[str]) -> Header | None:
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        if found := _TIME.match(line):
            return Header(
                number, found[1], _cells(csv.reader([line], delimiter=found[1], skipinitialspace=True))[0]
            )
    return None


def split_name(legend: str) -> tuple[str, dict[str, str]]:
    """A legend that was left to Grafana is the series' name and labels."""
    if (found := _NAMED.fullmatch(legend)) is None:
        return legend, {}
    labels = {name: re.sub(r"\\(.)", r"\1", value) for name, value in _LABEL.findall(found[2])}
    return labels.pop("__name__", found[1].strip()), labels


def read_panel(text: str, header: Header, source: str) -> list[TimeSeries]:
    lines = itertools.islice(io.StringIO(text), header.line, None)
    rows = _cells(csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True))
    rows = [row for row in rows if row and any(map(str.isdigit, row[0])) and row != header.cells]
    width = len(header.cells)
    stamps, *columns = zip(*((row + [""] * width)[:width] for row in rows), strict=True) if rows else [()]
    times_s = _times_s(stamps)
    if [cell.lower() for cell in header.cells[1:]] == ["metric", "value"] and columns:
        values, rows_of = _values(columns[1]), defaultdict(list)
        for index, legend in enumerate(columns[0]):
            rows_of[legend].append(index)
        return [TimeSeries.of(source, *split_name(x), times_s[at], values[at]) for x, at in rows_of.items()]
    series, seen = [], Counter[str]()
    for legend, cells in zip(header.cells[1:], columns, strict=False):
        name, labels = split_name(legend)
        seen[legend] += 1
        # A fixed legend comes once for each replica, in the same order for each query.
        labels |= {"series": str(seen[legend])} if header.cells.count(legend) > 1 else {}
        series.append(TimeSeries.of(source, name, labels, times_s, _values(cells)))
    return series


def _cells(reader: Iterable[list[str]]) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise Unreadable(str(error)) from error


def _times_s(stamps: Sequence[str]) -> Floats:
    """A date that has no zone is taken as UTC, as a log's is."""
    import pandas  # it is slow to load

    if all(re.fullmatch(r"\d{9,13}(?:\.\d+)?", stamp) for stamp in stamps):
        times = np.array(stamps, float)
        return np.where(times > _FIRST_MS, times / 1e3, times)
    if all(re.fullmatch(r"[3-6]\d{4}(?:[.,]\d+)?", stamp) for stamp in stamps):  # a spreadsheet's days
        days = np.array([stamp.replace(",", ".") for stamp in stamps], float)
        return np.array(np.round((days - _DAYS_BEFORE_1970) * 86_400), float)
    is_day_first = any(re.match(r"\d\d?\.|(?:1[3-9]|[23]\d)[-/]", stamp) for stamp in stamps)
    dates = pandas.to_datetime(list(stamps), utc=True, format="mixed", dayfirst=is_day_first, errors="coerce")
    times_s = np.array((dates - pandas.Timestamp(0, tz="UTC")).total_seconds(), float)
    if np.isnan(times_s).mean() > 0.5:
        raise Unreadable(f"{stamps[int(np.isnan(times_s).argmax())][:40]!r} is not a date and time")
    if not np.isnan(times_s).any() and len(np.unique(times_s)) < len(set(stamps)) / 2:
        raise Unreadable("its times were rounded. Save it again, with Formatted data off")
    return times_s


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
