"""Tables of clients or of arrivals against throughput, with the levels as rows or as columns."""

import itertools
import math
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from batchscope.analysis.formats.documents import headings, numbers
from batchscope.analysis.formats.documents.document import Document
from batchscope.analysis.formats.documents.grid import Grid, Row, find_grids
from batchscope.analysis.formats.documents.headings import Column
from batchscope.analysis.formats.fields import MOST_COUNTED
from batchscope.analysis.stats.curve import Point, Series
from batchscope.errors import InputError

_MOST_CELLS = 50_000
_FALLEN = 0.8
_NEAR = 1.5


def read_tables(document: Document) -> list[Series]:
    text = document.text
    lines = text.split("\n")
    if all("{" in line for line in lines if line) or not headings.may_have_table(text):
        return []
    found = []
    for grid in find_grids(lines, headings.is_header):
        table = _Table(document, grid)
        if len(grid.rows) * len(grid.rows[0].cells) > _MOST_CELLS:
            table.report(f"is skipped, as it has over {_MOST_CELLS:,} cells")
        elif series := table.series():
            found += series
            document.taken.update(range(grid.rows[0].line, grid.rows[-1].last_line + 1))
    return found


class _Table:
    def __init__(self, document: Document, grid: Grid) -> None:
        self._document, self._grid = document, grid
        self._place = document.collector.origin(grid.rows[0].line).place
        self._is_by_rate = False
        self._mark = numbers.decimal_mark(cell for row in grid.rows for cell in row.cells)

    def report(self, problem: str) -> None:
        self._document.problems.append(f"the table at line {self._grid.rows[0].line} {problem}")

    def series(self) -> list[Series]:
        header, *body = self._grid.rows
        levels = {at: level for at, cell in enumerate(header.cells) if (level := headings.level_in(cell))}
        plain = {at: cell for at, cell in enumerate(header.cells) if numbers.is_number(cell)}
        if len(levels) > 1 or (len(plain) > len(header.cells) // 2 - 1 and plain):
            levels = plain | levels
            clients, columns = Column("", list(levels.values())), [_turned(row, levels) for row in body]
            context, sections = " ".join(header.cells), [""] * len(levels)
            is_by_clients = not plain or any(Column(cell, []).likeness_to_clients[0] for cell in header.cells)
            is_by_clients |= len(plain) < len(levels)
        else:
            columns = [Column(cell, [_cell(row, i) for row in body]) for i, cell in enumerate(header.cells)]
            clients = max(columns, key=lambda column: column.likeness_to_clients)
            columns.remove(clients)
            context, sections = "", [row.section for row in body]
            is_by_clients = clients.likeness_to_clients[0]
        is_sentence = self._grid.delimiter == " "  # or may be, as any splits so
        if not any(column.measure for column in columns):  # the headings name what is compared
            if (about := Column(f"{context} {self._grid.title}", [])).measure != "rate":
                if not is_sentence and is_by_clients:
                    self.report("has no throughput or latency heading")
                return []
            unit = " (throughput)" if about.to_per_second == 1 else f" ({about.heading})"
            columns = [
                Column(c.heading + unit * any(map(numbers.is_number, c.cells)), c.cells) for c in columns
            ]
        if not is_by_clients:
            if not clients.heading:  # the loads are the headings
                arrivals = (
                    clients
                    if Column(header.cells[0], []).is_of_arrivals and not levels.keys() - plain.keys()
                    else None
                )
            else:
                arrivals = next((column for column in (clients, *columns) if column.is_of_arrivals), None)
            if (
                arrivals is None
                or not any(map(numbers.is_number, arrivals.cells))
                or (is_sentence and len(body) < 2)
            ):
                return []
            clients, columns = arrivals, [column for column in (clients, *columns) if column is not arrivals]
            self._is_by_rate = True
        self._refuse_broken_rows()
        return [
            series
            for name, rows in self._groups(clients, [*columns, Column("", sections)]).items()
            for series in self._build(clients, columns, name, rows)
        ]

    def _groups(self, clients: Column, columns: list[Column]) -> dict[str, list[int]]:
        """The rows of each curve, which the columns that take few values tell apart."""
        by_row = (self._number(cell, whole=not self._is_by_rate) for cell in clients.cells)
        levels = {row: level for row, level in enumerate(by_row) if level}  # a row of totals has none
        count, repeats = len(levels), len(set(levels.values())) < len(levels)

        def tells_apart(column: Column) -> bool:
            values = [_label(column.cells[row]) for row in levels]
            is_result = column.measure or (column.gauge and not column.gauge.endswith("tokens"))
            if is_result or not 1 < (num_values := len(set(values))) < count:
                return False
            if column.names_the_subject and not all(
                re.fullmatch(r"[\d.,% ]*", cell) for cell in column.cells
            ):
                return True
            stretches = itertools.groupby(zip(values, levels.values(), strict=True), key=lambda pair: pair[0])
            spans = sorted(sorted(level for _, level in same) for _, same in stretches)
            overlap = any(one[-1] >= other[0] for one, other in itertools.pairwise(spans))
            return (overlap and len(spans) == num_values) or (repeats and num_values <= count // 2)

        labels = list(filter(tells_apart, columns))
        groups: dict[str, list[int]] = defaultdict(list)
        first_spellings: dict[tuple[str, ...], str] = {}
        for row in range(len(clients.cells)):
            names = [f"{column.heading} {column.cells[row]}".strip() for column in labels]
            name = first_spellings.setdefault(tuple(map(_label, names)), ", ".join(filter(None, names)))
            groups[name].append(row)
        return groups

    def _build(self, clients: Column, columns: list[Column], group: str, rows: list[int]) -> list[Series]:
        times = {
            name: next(
                (c for c in columns if c.measure == name and (name == "latency" or not c.is_tail)), None
            )
            for name in ("ttft", "itl", "latency")
        }
        rates = [column for column in columns if column.measure == "rate"]
        rates = [
            Column(f"{each.heading} per client", each.cells)
            if self._is_a_clients_speed(each, rates, times["itl"], clients, rows)
            else each
            for each in rates
        ]
        speed = next((x for x in rates if x.is_of_each_client and _preference(x)[0]), None)
        best = max(map(_preference, rates), default=None)
        rates = [column for column in rates if _preference(column) == best]
        found = []
        sources: list[Column | None] = [*rates] or [None]  # with no rate, latencies give it
        for rate in sources:
            by_level: dict[float, list[Point]] = defaultdict(list)
            without_figure: dict[float, str] = {}
            for row in rows:
                if point := self._point(row, clients, rate, times if len(rates) < 2 else {}):
                    each = speed and len(rates) < 2 and self._number(speed.cells[row])
                    by_level[point.load].append(
                        replace(point, client_speed=each or None, gauges=self._gauges(columns, row))
                    )
                elif any(cells := [column.cells[row] for column in (clients, rate) if column]):
                    without_figure[self._number(cells[0], whole=True) or 0] = cells[-1] if rate else ""
                    if by_level or self._grid.delimiter != " ":  # else it is likely a sentence
                        self.report(
                            f"has a level with no figure, which is left out: {' | '.join(cells)[:80]}"
                        )
            points = [
                replace(same[0], throughput=fmean(point.throughput for point in same))
                for _, same in sorted(by_level.items())
            ]
            name = " ".join(filter(None, (group, rate.heading if rate and len(rates) > 1 else "")))
            unit = "requests/s" if rate is None or not _preference(rate)[0] else "tokens/s"
            if points and not any(point.throughput for point in points):
                found.append(Series(points, "", self._place, name))
            elif points := [point for point in points if point.throughput]:
                found.append(Series(points, unit, self._place, name, _failure(points[-1], without_figure)))
        return found

    def _is_a_clients_speed(
        self, rate: Column, rates: list[Column], itl: Column | None, clients: Column, rows: list[int]
    ) -> bool:
        """Whatever its heading, it falls: beside a total, or as the time between tokens rises."""
        points = [self._point(row, clients, rate, {"itl": itl}) for row in rows]
        ordered = sorted(filter(None, points), key=lambda point: point.concurrency)
        if rate.is_of_each_client or rate.is_total or not rate.counts_tokens or not ordered:
            return False
        first, top = ordered[0], ordered[-1]
        is_one_stream = top.itl_s and 1 / _NEAR < top.throughput * top.itl_s < _NEAR
        has_total = any(other.is_total for other in rates)
        return top.throughput < _FALLEN * first.throughput and bool(is_one_stream or has_total)

    def _point(
        self, row: int, clients: Column, rate: Column | None, times: dict[str, Column | None]
    ) -> Point | None:
        level = self._number(clients.cells[row], whole=not self._is_by_rate)
        ttft_s, itl_s, latency_s = (
            self._seconds(times.get(name), row) for name in ("ttft", "itl", "latency")
        )
        if self._is_by_rate:
            return self._open_point(level, rate, row, ttft_s, itl_s, latency_s)
        if not level or not 1 <= level <= MOST_COUNTED or level != int(level):
            return None
        if rate is None:
            throughput = level / latency_s if latency_s else None  # each client has one request in flight
        else:
            scale = rate.to_per_second * (level if rate.is_of_each_client else 1)
            # Under a token a second for each client, "1.893" more likely stands for thousands.
            least = level / scale if rate.counts_tokens and re.search("tok|tps", rate.words) else 0
            throughput = scale * (self._number(rate.cells[row], column=rate, least=least) or 0)
        is_timed = rate is None and (itl_s or ttft_s)
        return (
            Point(int(level), throughput or 0, ttft_s, itl_s, latency_s) if throughput or is_timed else None
        )

    def _open_point(
        self, arrivals: float | None, rate: Column | None, row: int, *times_s: float | None
    ) -> Point | None:
        """Little's law gives the requests in flight."""
        ttft_s, itl_s, latency_s = times_s
        is_total = rate and not rate.is_of_each_client
        throughput = rate.to_per_second * (self._number(rate.cells[row]) or 0) if rate and is_total else 0
        if not (arrivals and (throughput or any(times_s))):
            return None
        counts_tokens = rate is not None and _preference(rate)[0]
        served = arrivals if counts_tokens else throughput or arrivals
        decoding = throughput * (itl_s or 0) * counts_tokens
        in_flight = served * latency_s if latency_s else decoding and decoding + served * (ttft_s or 0)
        return Point(
            math.ceil(min(in_flight, MOST_COUNTED)), throughput, ttft_s, itl_s, latency_s, rate=arrivals
        )

    def _gauges(self, columns: list[Column], row: int) -> dict[str, float]:
        found = {}
        for column in columns:
            is_count = column.gauge in ("running", "waiting", "prompt_tokens", "output_tokens")
            value = self._number(column.cells[row].rstrip("% "), whole=is_count) if column.gauge else None
            if column.gauge and value is not None and value <= MOST_COUNTED:
                is_share = column.gauge in ("hit_rate", "kv_usage")
                found[column.gauge] = (
                    min(1.0, value / (100 if column.is_percent else 1)) if is_share else value
                )
        return found

    def _seconds(self, column: Column | None, row: int) -> float | None:
        value = column and self._number(column.cells[row])
        return value * column.to_seconds(row) if column and value else None

    def _number(
        self, cell: str, *, whole: bool = False, column: Column | None = None, least: float = 0
    ) -> float | None:
        may_be_grouped = self._mark is None and re.fullmatch(r"\d{1,3}[.,]\d{3}", cell)
        if whole and may_be_grouped and not cell.endswith(".000"):
            return float(re.sub("[.,]", "", cell))
        # Semicolons and tabs are what spreadsheets with decimal commas save, so only those leave it open.
        is_open = self._grid.delimiter == ";" or (self._grid.delimiter == "\t" and "," in cell)
        if may_be_grouped and "." in cell:  # whatever prints three decimals prints them in every row
            is_open |= float(cell) < least or bool(column and column.has_whole_number)
        try:
            return numbers.parse(cell, self._mark or (None if is_open else "."))
        except numbers.AmbiguousNumberError:
            line = next(row.line for row in self._grid.rows if cell in row.cells)
            raise InputError(
                f"{self._document.collector.origin(line).place}: {cell} may have a decimal mark or a "
                "thousands separator, and no other cell tells. Write the table without thousands "
                "separators, and with two decimals."
            ) from None

    def _refuse_broken_rows(self) -> None:
        header, *body = self._grid.rows
        if self._document.is_cut and not any(self._document.lines[body[-1].last_line :]):
            raise InputError(
                f"The table at {self._place} runs past the file's first 128 KiB, where tables are read. "
                "Remove some of its rows or columns, or what stands above it."
            )
        for row in body:
            if self._grid.delimiter == "," and any(map(numbers.is_number, row.cells[len(header.cells) :])):
                raise InputError(
                    f"{self._document.collector.origin(row.line).place} has {len(row.cells)} cells under "
                    f"{len(header.cells)} headings. Quote any number that holds a comma, or write it without."
                )


def _failure(top: Point, without_figure: dict[float, str]) -> str | None:
    """A cell such as OOM, or 0, stands where a higher level's figure would be. An empty one was not run."""
    failed = [load for load, cell in without_figure.items() if load > top.load and re.search(r"\w", cell)]
    if failed:
        return f"the level at {min(failed):,g} has {without_figure[min(failed)][:20]!r} for its throughput"
    count = top.gauges.get("failed", 0)  # or a percentage, or a share
    return f"requests failed at the top level, {top.load:,g}" if count >= 5 or 0.05 <= count < 1 else None


def _label(cell: str) -> str:
    """Without what differs when one name is typed twice."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).rstrip(".")


def _cell(row: Row, index: int) -> str:
    return row.cells[index] if index < len(row.cells) else ""


def _turned(row: Row, levels: dict[int, str]) -> Column:
    label = " ".join([row.section, *(cell for index, cell in enumerate(row.cells) if index not in levels)])
    return Column(label.strip(), [_cell(row, index) for index in levels])


def _preference(column: Column) -> tuple[bool, bool, bool, bool]:
    """Output tokens for the whole server are what the curve should show."""
    is_output = not column.is_of_input
    return column.counts_tokens and is_output, is_output, not column.is_of_each_client, column.names_output
