"""Find the tables in a text, and split them into cells: CSV, TSV, Markdown, or aligned with spaces."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_SAVED, _ALIGNED = ("\t", ";", ","), ("  ", " ")
_DELIMITERS = ("|", *_SAVED, *_ALIGNED)
_RULE = re.compile(r"[\s|+:=,;\"\u2500-\u257f-]*")
_FIGURE = re.compile(r"\W{0,2}\d")
_LONGEST_ROW = 4000
_MOST_SUBHEADINGS = 12  # rows of units, rules and empty rows between a header and its figures
_MOST_LABELS = 3  # rows without figures in a table's middle
_MOST_LINES_IN_ROW = 50


@dataclass
class Row:
    line: int
    cells: list[str]
    last_line: int
    section: str = ""  # the label above it


@dataclass
class Grid:
    title: str
    delimiter: str
    rows: list[Row]  # the header first


def find_grids(lines: list[str], is_header: Callable[[list[str]], bool]) -> Iterator[Grid]:
    index = 0
    while index < len(lines):
        start, index = index, index + 1
        if len(lines[start]) > _LONGEST_ROW:
            continue
        has_open_quote = lines[start].count('"') % 2  # so the delimiter may be on a later line
        for delimiter in _DELIMITERS:
            if delimiter not in _plain(lines[start]) and not (has_open_quote and delimiter in _SAVED):
                continue
            header = _row_at(lines, start, delimiter)
            if len(header.cells) < 2 or not is_header(header.cells):
                continue
            if body := _rows_under(header, lines, delimiter, is_header):
                title = " ".join(lines[max(0, start - 3) : start])[-300:]
                yield Grid(title, delimiter, [header, *body])
                index = body[-1].last_line
                break


def _rows_under(
    header: Row, lines: list[str], delimiter: str, is_header: Callable[[list[str]], bool]
) -> list[Row]:
    """A row of units is added to the header."""
    body: list[Row] = []
    labels: list[str] = []  # since the last row of figures
    headings, section = header.cells, ""
    for row in _rows_from(lines, header.last_line, delimiter):
        if not body and row.line - header.last_line > _MOST_SUBHEADINGS:
            break
        if delimiter in _ALIGNED and len(row.cells) == len(headings) + 1 and _is_index(row, header, lines):
            del row.cells[0]
        filled, is_as_wide = [cell for cell in row.cells if cell], len(row.cells) == len(headings)
        is_label = len(filled) == 1 and not re.fullmatch(r"[\d.,]+", filled[0])
        if row.cells == headings:
            section = f"from line {row.line}" if body else section
        elif (
            len(row.cells) > 1
            and not is_label
            and any(map(_FIGURE.match, filled))
            and (is_as_wide or delimiter not in _ALIGNED)
        ):
            if labels and not (_is_like(row, body[-1]) if body else is_as_wide):
                break
            row.section = section = labels[-1] if labels else section
            body.append(row)
            labels = []
        elif not body and is_as_wide and any(row.cells[1:]):
            header.cells = [
                f"{above} {cell}".strip() for above, cell in zip(header.cells, row.cells, strict=True)
            ]
        elif len(labels) == _MOST_LABELS or (len(filled) > 1 and (is_as_wide or is_header(row.cells))):
            break  # at the next table's header
        else:
            labels.append(" ".join(filled)[:80])
    return body


def _is_like(row: Row, other: Row) -> bool:
    """It has figures in the same columns, as far as both have cells there."""
    pairs = [pair for pair in itertools.zip_longest(row.cells, other.cells, fillvalue="") if all(pair)]
    kinds = [(bool(_FIGURE.match(one)), bool(_FIGURE.match(two))) for one, two in pairs]
    return len(row.cells) == len(other.cells) and kinds.count((True, True)) > 1


def _is_index(row: Row, header: Row, lines: list[str]) -> bool:
    """pandas prints its index under no heading."""
    return row.cells[0].isdecimal() and lines[header.line - 1].startswith(" " * len(row.cells[0]))


def _rows_from(lines: list[str], index: int, delimiter: str) -> Iterator[Row]:
    while index < len(lines):
        line, row = lines[index][:_LONGEST_ROW], _row_at(lines, index, delimiter)
        if any(row.cells) and not _RULE.fullmatch(line):
            if line.startswith("#") and delimiter != "|":
                row.cells = [line.strip("# ")]
            yield row
        index = row.last_line


def _row_at(lines: list[str], index: int, delimiter: str) -> Row:
    line, num_lines = _plain(lines[index][:_LONGEST_ROW]), 1
    if delimiter == "|":
        cells = line.strip().removeprefix("|").removesuffix("|").split("|")
    elif delimiter in _ALIGNED:
        cells = re.split(rf"{delimiter}\s*", line.strip())
    else:
        cells, num_lines = _saved_row(line, lines[index + 1 : index + _MOST_LINES_IN_ROW], delimiter)
    return Row(index + 1, [cell.strip().strip("*`'\"=#").strip() for cell in cells], index + num_lines)


def _saved_row(line: str, following: list[str], delimiter: str) -> tuple[list[str], int]:
    """A quoted cell may hold line breaks. A quote that is never closed ends with its line."""
    for is_strict, text in ((True, itertools.chain([line], following)), (False, iter([line]))):
        reader = csv.reader(
            (each[:_LONGEST_ROW].rstrip("\r") + "\n" for each in text),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=is_strict,
        )
        with contextlib.suppress(csv.Error):
            return [cell.replace("\n", " ") for cell in next(reader, [])], reader.line_num
    return [], 1


def _plain(line: str) -> str:
    return line.replace("\u2502", "|").replace("\u2503", "|").lstrip("\ufeff")
