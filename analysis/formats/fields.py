"""A record's `key: value` and `key=value` fields, whatever their order."""

import functools
import re

from batchscope.analysis.formats.normalize import GAP, normalize
from batchscope.analysis.formats.scanner import Record

NUMBER = r"\d{1,18}(?:\.\d{0,20})?(?:[eE][-+]?\d{1,2})?"
_FIELD = re.compile(r"(?:^|(?<=[,{]))([^,:={}]{1,64})[:=]([^,{}]{0,64})([,{}]?)")
_NUMBER = re.compile(NUMBER, re.ASCII)
_LONGEST_LINE = 1500
_PLAIN_DIGITS = 15
MOST_COUNTED = 1e15  # a larger count is damage, and may not fit numpy's integers


class Fields:
    def __init__(self, record: Record, *, start: int = 0, most: int = _LONGEST_LINE) -> None:
        self._record, self._start = record, start
        self._text = record.text[start : start + most]
        # The first of two equal keys is the record's own.
        self._values = {key: (value, end) for key, value, end in reversed(_FIELD.findall(self._text))}

    def text(self, key: str) -> str | None:
        """It may be cut short, or run on into the next line."""
        found = self._values.get(_normalized(key))
        return found[0] if found else None

    def number(self, key: str, unit: str = "", *, may_end_line: bool = False) -> float | None:
        """A number counts only if something ends it: a line cut in the middle of 128 must not read as 12."""
        key = _normalized(key)
        if (found := self._values.get(key)) is None:
            return None
        value, end = found
        if unit:
            value = value.replace(GAP, "", 1) if unit in value.partition(GAP)[2][:24] else value
        if (number := _NUMBER.match(value)) is None:
            return None
        rest = value[number.end() :]
        if not (rest.startswith(unit) if unit else may_end_line or (not rest and end in (",", "}"))):
            return None
        if self._record.length < len(self._record.text):
            read_to = self._start + self._text.find(key) + len(key) + 1 + number.end()
            self._record.length = max(self._record.length, read_to)
        return float(number[0])

    def count(self, key: str, unit: str = "", *, may_end_line: bool = False) -> int | None:
        if (found := self._values.get(_normalized(key))) is None:
            return None
        value, end = found
        is_plain = len(value) <= _PLAIN_DIGITS and value.isdigit() and value.isascii() and end in (",", "}")
        if is_plain and not unit and self._record.length >= len(self._record.text):  # as in whole JSON
            return int(value)
        number = self.number(key, unit, may_end_line=may_end_line)
        return None if number is None or number > MOST_COUNTED else int(number)

    def flag(self, key: str) -> bool | None:
        value = (self.text(key) or "").lower()
        return True if value.startswith("true") else False if value.startswith("false") else None


def step_tokens(scheduled: int, context: int | None, context_tokens: int | None) -> int | None:
    if context is None or context_tokens is None:
        return None
    return context_tokens + max(0, scheduled - context)


def share(part: float | None, whole: float | None) -> float | None:
    return min(1.0, max(0.0, part / whole)) if part is not None and whole else None


_normalized = functools.cache(normalize)
