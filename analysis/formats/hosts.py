"""Tell apart the replicas whose lines share a file, whichever collector put them there.

A field around a line names its replica if lines of one kind come with several values of it. One that follows
from the line itself, as a logger's name or a rank's machine does, names none. Nor does one that never recurs.
"""

import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from batchscope.analysis.formats.envelope import (
    CLOCK,
    NUMBER,
    WORD,
    Fields,
    fields_of,
    finder_of,
    without_rotation,
)

# Keys that say where a line is from, the most telling first.
_SOURCES = [
    re.compile(rf"(?i)(?:^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(?:{words})(?:[\W_]?(?:name|id|path|arn))?$")
    for words in (
        "pod|replica",
        "instance|task|stream|alloc",
        "container|unit|service|identifier|file|source|tag",
        "host|node|ip",
        "pid|port",
    )
]
_NAME = re.compile(r"[A-Za-z].*[-/\d].*|[\da-f-]{12,}|\d+(?:\.\d+){3}.*")  # a logger's has dots alone
_NO_SOURCE = re.compile(
    r"(?i)logger|thread|trace|span|request|partition|shard|index|splunk|level|severity|status|type"
)
_HASH = re.compile(r"[\da-f-]{24,}")
_FILE_HEADING = re.compile(rb"(?m)^==> (.{1,200}) <==$")  # of tail and head
_RANK = re.compile(r"(?:TP|PP|(?i:rank)\W{0,3})[1-9]\d*")
_MOST_LEARNED, _LEARNED_ONE_BY_ONE = 4000, 64
_MOST_UNREPEATED = 200  # as when each pod gives its last line
_MOST_HOSTS = 1000  # readers keep some state for each
_MOST_WRAPPED = 2  # lines above a record's that may hold its prefix


class Seen(NamedTuple):
    line: str
    marker: str
    is_sample: bool


class _Row(NamedTuple):
    fields: Fields
    marker: str
    ranks: tuple[str, ...]
    is_sample: bool


@dataclass
class _Block:
    data: bytes
    numbers: Sequence[int]
    headings: list[tuple[int, str]]  # the files that its lines are from, each with its first line

    @cached_property
    def lines(self) -> list[bytes]:
        return self.data.split(b"\n")


class Hosts:
    def __init__(self) -> None:
        self.keys: list[str] = []
        self.header: list[str] = []  # the file's first lines, which may name columns
        self._blocks: deque[_Block] = deque()
        self._rows: list[_Row] = []
        self._chosen_at, self._heading = 0, ""
        self._names: set[str] = set()

    @property
    def are_named(self) -> bool:
        return bool(self.keys or self._heading)

    @property
    def is_learning(self) -> bool:
        return len(self._rows) < _MOST_LEARNED

    def add(self, data: bytes, numbers: Sequence[int]) -> None:
        headings, index, at = [(0, self._heading)], 0, 0
        for found in _FILE_HEADING.finditer(data) if b"==> " in data else ():
            index, at = index + data.count(b"\n", at, found.start()), found.start()
            self._heading = without_rotation("_".join(found[1].decode(errors="replace").split()))
            headings.append((numbers[index], self._heading))
        if numbers:
            self._blocks.append(_Block(data, numbers, headings))

    def forget_before(self, number: int) -> None:
        while self._blocks and self._blocks[0].numbers[-1] < number:
            self._blocks.popleft()

    def line(self, number: int, marker: str) -> str:
        """With the lines above it, where wrapping parted a record from its time."""
        if (block := self._block_of(number)) is None:
            return ""
        index, finder = bisect_left(block.numbers, number), finder_of(marker)
        text = own = block.lines[index].decode(errors="replace")
        for above in reversed(block.lines[max(0, index - _MOST_WRAPPED) : index]):
            if CLOCK.search(text) or finder.search(more := above.decode(errors="replace")):
                break
            text = more + text
        return text if CLOCK.search(text) else own

    def learn(self, lines: Iterable[Seen]) -> None:
        for line, marker, is_sample in lines:
            if not self.is_learning:
                break
            head = line[: found.start()] if (found := finder_of(marker).search(line)) else line
            ranks = tuple(_RANK.findall(head[-200:]))
            self._rows.append(_Row(fields_of(line, marker, self.header), marker, ranks, is_sample))
        count = len(self._rows)
        if count > self._chosen_at and (count < _LEARNED_ONE_BY_ONE or count > 1.25 * self._chosen_at):
            self.keys, self._chosen_at = _choose_keys(self._rows), count

    def name(self, number: int, marker: str) -> str:
        if not self.are_named or (block := self._block_of(number)) is None:
            return ""
        fields = fields_of(self.line(number, marker), marker, self.header) if self.keys else {}
        heading = block.headings[bisect_left(block.headings, (number, "")) - 1][1]
        name = " ".join(
            [heading, *(_spelled(key, fields[key]) for key in self.keys if key in fields)]
        ).strip()
        if len(self._names) < _MOST_HOSTS:
            self._names.add(name)
        return name if name in self._names else ""

    def _block_of(self, number: int) -> _Block | None:
        return next((each for each in self._blocks if each.numbers[-1] >= number), None)


def _spelled(key: str, value: str) -> str:
    if WORD in key:
        return value
    label = (
        "process" if NUMBER in key else ("pod", "instance", "unit", "host", "process", "field")[_rank(key)]
    )
    return f"{label}={value}"


def _rank(key: str) -> int:
    return next((rank for rank, words in enumerate(_SOURCES) if words.search(key)), len(_SOURCES))


def _choose_keys(rows: list[_Row]) -> list[str]:
    """The most telling one, with any other that alternates under it."""
    usual = [row for row in rows if row.is_sample] or rows
    counts: dict[str, int] = defaultdict(int)
    for key in (key for row in usual for key in row.fields):
        counts[key] += 1
    standing = {key: _standing(key, rows) for key, count in counts.items() if 2 * count > len(usual)}
    ranked = sorted((key for key in standing if standing[key]), key=lambda key: standing[key] or ())
    chosen = ranked[:1]
    for key in ranked[1:]:
        is_sure = _rank(key) < len(_SOURCES) or WORD in key or NUMBER in key
        # Words have no keys to say which is the replica's, and a second replica may come late in the file.
        if (WORD in key and WORD in chosen[0]) or (is_sure and _alternates(key, usual, chosen)):
            chosen.append(key)
    return sorted(chosen, key=list(counts).index)


def _standing(key: str, rows: list[_Row]) -> tuple[int, ...] | None:
    """The lowest is the most telling. None if it names no replica."""
    rows = [row for row in rows if key in row.fields]
    values, rank = {row.fields[key] for row in rows}, _rank(key)
    repeats = 2 * len(values) <= len(rows)
    if all(map(str.isdigit, values)):  # a counter or an hour only goes on
        is_id = rank < len(_SOURCES) or NUMBER in key or WORD in key
        return (1, rank) if is_id and repeats and _alternates(key, rows, []) else None
    is_name = all(map(_NAME.fullmatch, values)) if WORD in key else rank < len(_SOURCES)
    if not (repeats or (is_name and len(values) <= _MOST_UNREPEATED)):
        return None
    by_kind: dict[Hashable, set[str]] = defaultdict(set)
    for row in rows:
        by_kind[row.ranks, row.marker].add(row.fields[key])
        if is_name and row.is_sample:  # a server for prefills and one for decodes share no kind of line
            by_kind[row.ranks].add(row.fields[key])
    if any(len(seen) > 1 for seen in by_kind.values()):
        if is_name:
            return 0, all(map(_HASH.fullmatch, values)), rank, -len(values)
        return None if _NO_SOURCE.search(key) else (2, -len(values))
    return (3, rank) if is_name and len(values) == 1 else None


def _alternates(key: str, rows: list[_Row], under: list[str]) -> bool:
    """Whether a value comes back after another, among lines that are otherwise alike."""
    last: dict[Hashable, str | None] = {}
    seen: set[Hashable] = set()
    for row in rows:
        kind, value = (row.ranks, row.marker, *map(row.fields.get, under)), row.fields.get(key)
        if (kind, value) in seen and last[kind] != value:
            return True
        last[kind] = value
        seen.add((kind, value))
    return False
