"""A trace of lengths and times in a table, perhaps as a spreadsheet saved it."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from batchscope.errors import InputError
from batchscope.loadgen.workloads.rows import MOST_TOKENS, Row

_COLUMNS = {
    "time": ("timestamp", "time", "arrivaltime"),
    "input": ("contexttokens", "inputtokens", "inputlength", "prompttokens", "requesttokens"),
    "output": ("generatedtokens", "outputtokens", "outputlength", "responsetokens"),
    "session": ("session", "sessionid", "conversation", "conversationid"),
    "turn": ("turn",),
    "kept": ("reusableprefixtokens", "reusabletokens"),
    "think": ("thinks", "thinktime", "thinktimes"),
}
_MOST_TITLE_ROWS = 10
_LATEST_S = 1e12
_LOCAL_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4} \d\d?:\d\d:\d\d([.,]\d{1,6})?( [AP]M)?", re.ASCII)
_DAY_NUMBERS = range(43_831, 54_789)  # a spreadsheet's, for 2020 to 2049
LONGEST_HEADER = 1 << 16
SECONDS = re.compile(r"[0-9]{1,19}(?:[.,][0-9]+)?")


class _Clock:
    """A trace's times, perhaps as a spreadsheet saved them."""

    def __init__(self) -> None:
        self._orders = ["%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y"]  # those that fit every date so far
        self._firsts_s: dict[str, float] = {}
        self._first_number: float | None = None
        self._may_be_days, self._has_fraction = True, False

    def read(self, cell: str, place: str) -> float:
        if cell[4:5] != "-" and (found := _LOCAL_TIME.fullmatch(cell)):
            return self._read_local(found, place)
        if (time_s := parse_time_s(cell, place)) >= _LATEST_S:
            raise InputError(f"{place}: {cell[:40]} is too late for a time in seconds. Is it in ms?")
        if self._may_be_days:
            self._first_number = self._first_number or time_s
            self._may_be_days = int(time_s) in _DAY_NUMBERS and abs(time_s - self._first_number) < 31
            self._has_fraction |= not time_s.is_integer()
        return time_s

    def refuse_day_numbers(self, path: Path) -> None:
        if self._may_be_days and self._has_fraction:
            raise InputError(
                f"{path}: a time such as {self._first_number} may be seconds, or a spreadsheet's count of "
                "days. Write the times like 2024-05-10 09:30:00.25, or as seconds from 0."
            )

    def _read_local(self, found: re.Match[str], place: str) -> float:
        """Only the gaps matter, so the order of day and month may stay open while it changes none."""
        text = found[0].replace(found[1], "/", 2).replace(",", ".")
        clock = ("%I" if found[3] else "%H") + ":%M:%S" + ".%f" * bool(found[2]) + " %p" * bool(found[3])
        times_s = {}
        for order in self._orders:
            with contextlib.suppress(ValueError):
                times_s[order] = datetime.strptime(text, f"{order} {clock}").replace(tzinfo=UTC).timestamp()
        self._orders, self._firsts_s = list(times_s), self._firsts_s or times_s
        gaps_s = {round(time_s - self._firsts_s[order], 6) for order, time_s in times_s.items()}
        if len(gaps_s) != 1:
            raise InputError(
                f"{place}: which is the day in {found[0]!r} is unclear. Write it like 2024-05-10 09:30:00.25."
            )
        return next(iter(self._firsts_s.values())) + gaps_s.pop()


def trace_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    head = list(itertools.islice(lines, _MOST_TITLE_ROWS))
    for delimiter, (index, line) in itertools.product(",;\t", enumerate(head)):
        cells = next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter), [])
        names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
        at = {key: names.index(n) for key, known in _COLUMNS.items() for n in known if n in names}
        if {"input", "output"} <= at.keys() and "{" not in line:
            table = csv.reader(itertools.chain(head[index:], lines), delimiter=delimiter)
            try:
                header, clock = next(table), _Clock()
                for row in (row for row in table if any(map(str.strip, row)) and row != header):
                    yield _trace_row(row, at, len(header), clock, f"{path}:{index + table.line_num}")
            except csv.Error as error:
                raise InputError(f"{path}:{index + table.line_num} is not CSV: {error}.") from error
            clock.refuse_day_numbers(path)
            return
    raise InputError(
        f"{path} is neither JSON with a request in each entry, nor a table with the columns TIMESTAMP, "
        "ContextTokens and GeneratedTokens."
    )


def _trace_row(cells: list[str], at: dict[str, int], width: int, clock: _Clock, place: str) -> Row:
    if len(cells) <= max(at.values()) or any(map(str.strip, cells[width:])):
        raise InputError(f"{place} has {len(cells)} cells under {width} headings.")
    cell = {key: cells[index].strip() for key, index in at.items()}
    row = Row(
        input_tokens=_count(cell["input"], place),
        output_tokens=_count(cell["output"], place),
        offset_s=clock.read(cell["time"], place) if "time" in cell else None,
    )
    if session := cell.get("session"):
        row.session, row.is_whole = session, True
        row.kept_tokens = _count(cell["kept"], place) if cell.get("kept") else None
        if (think := cell.get("think")) and not SECONDS.fullmatch(think):
            raise InputError(f"{place}: {think[:40]!r} is not a pause in seconds.")
        row.think_s = float(think.replace(",", ".")) if think else None
        row.turn = _count(cell["turn"], place) if cell.get("turn") else 0
    return row


def _count(cell: str, place: str) -> int:
    """It is whole, so a mark before three digits groups thousands."""
    found = re.fullmatch(r"([0-9]{1,7}|[0-9]{1,3}(?:[^\w-][0-9]{3}){1,2})(?:[.,]0{1,2})?", cell)
    if not found or (count := int(re.sub(r"\D", "", found[1]))) > MOST_TOKENS:
        raise InputError(f"{place}: {cell[:40]!r} is not a count of tokens, up to {MOST_TOKENS:,}.")
    return count


def parse_time_s(cell: str, place: str) -> float:
    if SECONDS.fullmatch(cell):
        return float(cell.replace(",", "."))
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise InputError(
            f"{place}: {cell[:40]!r} is neither seconds nor a time like 2024-05-10 09:30:00.25."
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
