"""Find the tables in a text, and split them into cells: CSV, TSV, Markdown, or aligned with spaces."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_DELIMITERS = ("|", "\t", ";", ",", "  ", " ")
_RULE = re.compile(r"[\s|+:=,;\"\u2500-\u257f-]*")
_LONGEST_ROW = 4000
_MOST_SUBHEADINGS = 12  # rows of units, rules and empty rows between a header and its figures


@dataclass
class Row:
    line: int
    cells: list[str]


@dataclass
class Grid:
    title: str
    delimiter: str
    rows: list[Row]  # the header first


def find_grids(lines: list[str], is_header: Callable[[list[str]], bool]) -> Iterator[Grid]:
    index = 0
    while index < len(lines):
        line, index = lines[index], index + 1
        if len(line) > _LONGEST_ROW:
            continue
        line = _plain(line)
        for delimiter in filter(line.__contains__, _DELIMITERS):
            header = _split(line, delimiter)
            if len(header) < 2 or not is_header(header):
                continue
            rows, end = _rows_from(lines, index, delimiter, header)
            if rows:
                title = " ".join(lines[max(0, index - 4) : index - 1])[-300:]
                yield Grid(title, delimiter, [Row(index, header), *rows])
                index = end
                break


def _rows_from(lines: list[str], start: int, delimiter: str, header: list[str]) -> tuple[list[Row], int]:
    rows: list[Row] = []
    end = start
    for index in range(start, len(lines)):
        if not rows and index - start > _MOST_SUBHEADINGS:
            break
        line = lines[index][:_LONGEST_ROW]
        cells = _split(_plain(line), delimiter)
        if _RULE.fullmatch(line) or cells == header or (line.startswith("#") and delimiter != "|"):
            continue
        has_figures = any(re.match(r"\W{0,2}\d", cell) for cell in cells)
        if len(cells) < 2 or (delimiter.isspace() and delimiter != "\t" and len(cells) != len(header)):
            break
        if not has_figures:
            if rows:  # the next table's header
                break
            continue
        rows.append(Row(index + 1, cells))
        end = index + 1
    return rows, end


def _plain(line: str) -> str:
    return line.replace("\u2502", "|").replace("\u2503", "|").lstrip("\ufeff")


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        cells = line.strip().removeprefix("|").removesuffix("|").split("|")
    elif delimiter in ("  ", " "):
        cells = re.split(rf"{delimiter}\s*", line.strip())
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            return []
    return [cell.strip().strip("*`'\"=#").strip() for cell in cells]
