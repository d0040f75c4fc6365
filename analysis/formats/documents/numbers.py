"""Numbers as people and spreadsheets write them in a table."""

import re
from collections.abc import Iterable

# U+FFFD is what is left of a no-break space, a micro sign or a plus-minus sign in a Windows code page.
_CELL = re.compile(
    r"[~\u2248]?\s*(\d{1,3}(?:[ '\u2019\xa0\u202f\u2009\ufffd_]\d{3})+(?:[.,]\d+)?|[\d.,]*\d\.?)"
    r"([eE][-+]?\d{1,2})?\s*+(k\b)?\s*+([A-Za-z\u03bc\ufffd/ .]{0,24}?)\s*+"
    r"(?:(?:[\u00b1(]|\ufffd(?!s)|\+/?-).{0,40})?",
    re.ASCII | re.IGNORECASE,
)
_GROUPED = r"[1-9]\d{{0,2}}(?:\{0}\d{{2,3}})*\{0}\d{{3}}"
_LONGEST_CELL = 80


class AmbiguousNumberError(ValueError):
    pass


def is_number(cell: str) -> bool:
    return len(cell) <= _LONGEST_CELL and _CELL.fullmatch(cell) is not None


def unit_of(cell: str) -> str:
    return found[4].strip().lower() if is_number(cell) and (found := _CELL.fullmatch(cell)) else ""


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that some cell can only mean as a decimal one; None if none shows it, or they disagree."""
    marks = set()
    for found in (_CELL.fullmatch(cell) for cell in cells if is_number(cell)):
        digits = found[1] if found else ""
        if last := next((character for character in reversed(digits) if character in ".,"), None):
            if not re.fullmatch(_GROUPED.format(last), digits):
                marks.add(last)
            elif digits.count(last) > 1:
                marks.add(",."[last == ","])
    return marks.pop() if len(marks) == 1 else None


def parse(cell: str, mark: str | None) -> float | None:
    """`mark` is the decimal mark, if it is known."""
    if not is_number(cell) or (found := _CELL.fullmatch(cell)) is None:
        return None
    digits = re.sub(r"[^\d.,]", "", found[1])
    mark = decimal_mark([cell]) or mark
    if mark is None and re.search("[.,]", digits):
        raise AmbiguousNumberError(cell)
    digits = digits.replace(",."[mark == ","], "").replace(",", ".")
    try:
        return float(digits + (found[2] or "")) * (1000 if found[3] else 1)
    except ValueError:
        return None
