"""Find the {...} records in a log, across lines that a terminal or a paste has wrapped."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_OPENING = re.compile(r"\{\s{0,8}(?:\\{0,8}\"|\\{0,8}$)")
_MOST_LINES = 64  # a record wrapped at 20 columns still fits


@dataclass(slots=True)
class LoggedObject:
    line: int
    num_lines: int
    text: str  # from its opening brace; it may be cut short


def find_objects(lines: Iterable[str]) -> Iterator[LoggedObject]:
    """A record runs until its braces balance, or until another begins: then it was cut short."""
    current: LoggedObject | None = None
    depth = 0
    for number, line in enumerate(lines, 1):
        opening = _OPENING.search(line)
        if current and opening and (current.text[-2:] + line[: opening.start()]).endswith('":'):
            opening = None  # the value of one of the open record's keys
        if current and (opening or current.num_lines >= _MOST_LINES):
            yield current
            current = None
        if opening:
            line = line[opening.start() :]
            current, depth = LoggedObject(number, 1, line), 0
        elif current:
            current.text += line
            current.num_lines += 1
        depth += line.count("{") - line.count("}")
        if current and depth <= 0:
            yield current
            current = None
    if current:
        yield current
