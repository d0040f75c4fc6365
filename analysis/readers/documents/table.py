"""Tables of concurrency against throughput, with the levels as rows or as columns."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean

from batchscope.analysis.curve import Point, Series
from batchscope.analysis.readers.documents import numbers
from batchscope.analysis.readers.documents.document import Document
from batchscope.analysis.readers.documents.grid import Grid, Row, find_grids
from batchscope.analysis.readers.fields import MOST_COUNTED
from batchscope.errors import InputError

_CLIENTS = (
    r"concurren|\bconc\b|\bclients?\b|\busers?\b|\bvus?\b|simultaneous|in ?flight|\bstreams?\b|connections"
    r"|\bparallel(?:ism)?\b|\bthreads?\b|\bworkers?\b"
)
_WEAK_CLIENTS = r"^(?:[cnb]|bs|batch(?: ?size)?|(?:n|num|number of|#)? ?(?:requests|prompts)|load)$"
_RATE = r"(?:/|\bper )s(?:ec|econd)?\b|throughput|thpt|\btput\b|\b(?:o?tps|rps|qps)\b"
_EACH = r"(?:/|\bper )(?:user|client|request|req|stream|seq)|\beach\b|individual"
# The first that matches a heading names what it measures.
_MEASURES = {
    "ttft": r"ttft|first token",
    "itl": r"\bitl\b|tpot|\btbt\b|inter ?token|(?:/|\bper )(?:output )?tok",
    "rate": _RATE,
    "latency": r"latency|\be2e|response time|duration|\btime\b",
}
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0}
_HINT = re.compile(f"{_CLIENTS}|{_RATE}|latency")
_MOST_CELLS = 50_000


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]

    @cached_property
    def has_whole_number(self) -> bool:
        return any(map(str.isdecimal, self.cells))

    @cached_property
    def words(self) -> str:
        return _words(f"{self.heading} {next(filter(None, map(numbers.unit_of, self.cells)), '')}")

    @property
    def is_tail(self) -> bool:
        return bool(re.search(r"\bp ?(?:7\d|9\d)|9\d(?:th|%| ?pct| ?perc)|\b(?:max|min|std)\b", self.words))

    @cached_property
    def measure(self) -> str | None:
        return next((name for name, words in _MEASURES.items() if re.search(words, self.words)), None)


def read_tables(document: Document) -> list[Series]:
    text = document.text
    lines = text.split("\n")
    if all("{" in line for line in lines if line) or not _HINT.search(_words(text)):  # no header has a brace
        return []
    found = []
    for grid in find_grids(lines, _is_header):
        if len(grid.rows) * len(grid.rows[0].cells) > _MOST_CELLS:
            document.problems.append(
                f"the table at line {grid.rows[0].line} is skipped, as it has over {_MOST_CELLS:,} cells"
            )
        elif series := _Table(document, grid).series():
            found += series
            document.taken.update(range(grid.rows[0].line, grid.rows[-1].line + 1))
    return found


def _words(text: str) -> str:
    return re.sub(r"[_-]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text)).lower().strip()


def _is_clients(heading: str) -> bool:
    words = _words(heading)
    return (
        len(words) < 50
        and bool(re.search(_CLIENTS, words))
        and not re.search(f"{_RATE}|{_EACH}|tensor", words)
    )


def _level_in(heading: str) -> str | None:
    """The number in a heading such as "50 clients" or "tok/s, c=50"."""
    words = _words(heading)
    found = re.findall(r"(?<![\dp.])\d[\d,]*", words)
    return (
        found[0]
        if len(found) == 1 and len(words) < 60 and re.search(rf"{_CLIENTS}|\bc ?=|@|\bat \d", words)
        else None
    )


def _is_header(cells: list[str]) -> bool:
    if any("{" in cell for cell in cells):  # JSON, or code
        return False
    has_levels, names_clients = zip(*map(_as_heading, cells), strict=True)
    return sum(has_levels) > 1 or any(names_clients)


@lru_cache(maxsize=1024)  # a log's lines have most of their words in common
def _as_heading(cell: str) -> tuple[bool, bool]:
    """Whether it holds a level, and whether it may name the clients."""
    return _level_in(cell) is not None, _is_clients(cell) or bool(re.search(_WEAK_CLIENTS, _words(cell)))


class _Table:
    def __init__(self, document: Document, grid: Grid) -> None:
        self._document, self._grid = document, grid
        self._place = document.collector.origin(grid.rows[0].line).place
        self._mark = numbers.decimal_mark(cell for row in grid.rows for cell in row.cells)

    def series(self) -> list[Series]:
        header, *body = self._grid.rows
        levels = {index: level for index, cell in enumerate(header.cells) if (level := _level_in(cell))}
        plain = {index: cell for index, cell in enumerate(header.cells) if numbers.is_number(cell)}
        if len(levels) > 1 or (len(plain) > len(header.cells) // 2 - 1 and plain):
            levels = plain | levels
            clients, columns = _Column("", list(levels.values())), [_turned(row, levels) for row in body]
            context = " ".join(header.cells)
        else:
            columns = [_Column(cell, [_cell(row, i) for row in body]) for i, cell in enumerate(header.cells)]
            clients = max(columns, key=_likeness_to_clients)
            columns.remove(clients)
            context = ""
        if not any(column.measure for column in columns):  # the headings name what is compared
            about = _Column(f"{context} {self._grid.title}", [])
            if about.measure != "rate" and self._grid.delimiter == " ":  # any sentence splits so
                return []
            if about.measure != "rate":
                self._document.problems.append(
                    f"the table at line {header.line} has no throughput or latency heading"
                )
                return []
            columns = [
                _Column(c.heading + " (throughput)" * any(map(numbers.is_number, c.cells)), c.cells)
                for c in columns
            ]
        self._refuse_ragged_rows()
        return [
            series
            for name, rows in _groups(clients, columns).items()
            for series in self._build(clients, columns, name, rows)
        ]

    def _build(self, clients: _Column, columns: list[_Column], group: str, rows: list[int]) -> list[Series]:
        times = {
            name: next(
                (c for c in columns if c.measure == name and (name == "latency" or not c.is_tail)), None
            )
            for name in ("ttft", "itl", "latency")
        }
        rates = [column for column in columns if column.measure == "rate"]
        best = max(map(_preference, rates), default=None)
        rates = [column for column in rates if _preference(column) == best]
        found = []
        sources: list[_Column | None] = [*rates] or [None]  # with no rate, latencies give it
        for rate in sources:
            by_level: dict[int, list[Point]] = defaultdict(list)
            for row in rows:
                if point := self._point(row, clients, rate, times if len(rates) < 2 else {}):
                    by_level[point.concurrency].append(point)
                elif any(cells := [column.cells[row] for column in (clients, rate) if column]):
                    self._document.problems.append(
                        f"the table at line {self._grid.rows[0].line} has a level with no figure, which is "
                        f"left out: {' | '.join(cells)[:80]}"
                    )
            points = [
                Point(
                    level, fmean(p.throughput for p in same), same[0].ttft_s, same[0].itl_s, same[0].latency_s
                )
                for level, same in sorted(by_level.items())
            ]
            name = " ".join(filter(None, (group, rate.heading if rate and len(rates) > 1 else "")))
            unit = "requests/s" if rate is None or not _preference(rate)[0] else "tokens/s"
            if points and not any(point.throughput for point in points):
                found.append(Series(points, "", self._place, name))
            elif points := [point for point in points if point.throughput]:
                found.append(Series(points, unit, self._place, name))
        return found

    def _point(
        self, row: int, clients: _Column, rate: _Column | None, times: dict[str, _Column | None]
    ) -> Point | None:
        level = self._number(clients.cells[row], whole=True)
        ttft_s, itl_s, latency_s = (
            self._seconds(times.get(name), row) for name in ("ttft", "itl", "latency")
        )
        if not level or not 1 <= level <= MOST_COUNTED or level != int(level):
            return None
        if rate is None:
            throughput = level / latency_s if latency_s else None  # each client has one request in flight
        elif (throughput := self._number(rate.cells[row], column=rate)) and re.search(_EACH, rate.words):
            throughput *= level
        is_timed = rate is None and itl_s  # with the lengths, that gives the throughput
        return (
            Point(int(level), throughput or 0, ttft_s, itl_s, latency_s) if throughput or is_timed else None
        )

    def _seconds(self, column: _Column | None, row: int) -> float | None:
        if column is None or not (value := self._number(column.cells[row])):
            return None
        unit = numbers.unit_of(column.cells[row]) or next(
            (w for w in re.findall(r"\w+", column.words) if w in _SECONDS), ""
        )
        # With no unit, the field's habit: token times in ms, whole requests in s.
        return value * _SECONDS.get(unit, 1.0 if column.measure == "latency" else 1e-3)

    def _number(self, cell: str, *, whole: bool = False, column: _Column | None = None) -> float | None:
        may_be_grouped = self._mark is None and re.fullmatch(r"\d{1,3}[.,]\d{3}", cell)
        if whole and may_be_grouped and not cell.endswith(".000"):
            return float(re.sub("[.,]", "", cell))
        # Semicolons and tabs are what spreadsheets with decimal commas save, so only those leave it open.
        is_open = self._grid.delimiter == ";" or (self._grid.delimiter == "\t" and "," in cell)
        # Whatever prints three decimals prints them in every row.
        is_open |= bool(may_be_grouped and "." in cell and column and column.has_whole_number)
        try:
            return numbers.parse(cell, self._mark or (None if is_open else "."))
        except numbers.AmbiguousNumberError:
            line = next(row.line for row in self._grid.rows if cell in row.cells)
            raise InputError(
                f"{self._document.collector.origin(line).place}: {cell} may have a decimal mark or "
                "a thousands "
                "separator, and no other cell tells. Write the table without thousands separators, and with "
                "two decimals."
            ) from None

    def _refuse_ragged_rows(self) -> None:
        header, *body = self._grid.rows
        for row in body:
            if self._grid.delimiter == "," and any(map(numbers.is_number, row.cells[len(header.cells) :])):
                raise InputError(
                    f"{self._document.collector.origin(row.line).place} has {len(row.cells)} cells under "
                    f"{len(header.cells)} headings. Quote any number that holds a comma, or write it without."
                )


def _cell(row: Row, index: int) -> str:
    return row.cells[index] if index < len(row.cells) else ""


def _turned(row: Row, levels: dict[int, str]) -> _Column:
    label = " ".join(cell for index, cell in enumerate(row.cells) if index not in levels)
    return _Column(label, [_cell(row, index) for index in levels])


def _likeness_to_clients(column: _Column) -> tuple[bool, bool, bool, bool]:
    named = _is_clients(column.heading)
    candidate = named or bool(re.search(_WEAK_CLIENTS, _words(column.heading)))
    return candidate, len(set(column.cells)) > 1, "concurren" in column.words and named, named


def _preference(column: _Column) -> tuple[bool, bool, bool, bool]:
    """Output tokens for the whole server are what the curve should show."""
    words = column.words
    counts_requests = re.search(r"\b(?:rps|qps)\b|(?:req|infer|quer)\w{0,12} ?(?:/|per |throughput)", words)
    is_output = not re.search(r"input|prompt|prefill|\bpp\b", words)
    is_tokens = not counts_requests or "tok" in words
    return (
        is_tokens and is_output,
        is_output,
        not re.search(_EACH, words),
        bool(re.search("out|gen|decode", words.replace("throughput", ""))),
    )


def _groups(clients: _Column, columns: list[_Column]) -> dict[str, list[int]]:
    """Where levels repeat, the columns that take few values tell the runs apart."""
    count = len(clients.cells)
    labels = [c for c in columns if not c.measure and 1 < len(set(c.cells)) <= count // 2]
    groups: dict[str, list[int]] = defaultdict(list)
    repeats = len(set(clients.cells)) < count
    for row in range(count):
        groups[", ".join(f"{c.heading} {c.cells[row]}".strip() for c in labels if repeats)].append(row)
    return groups
