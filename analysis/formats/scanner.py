"""Find the records in a normalized log by their markers, a block at a time."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from ahocorasick_rs import AhoCorasick
from msgspec import Struct

from batchscope.analysis.formats import prefixes
from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.hosts import Hosts, Seen
from batchscope.analysis.formats.normalize import GAP, normalize, normalize_lines

_LONGEST_RECORD = 1 << 15  # a server's dump of its arguments runs to many kB
_LONGEST_PREFIX = 300
_LONGEST_HEAD = 4096  # from an object's brace to its marker
_MOST_INSIDE = 8  # markers in a weak one's record, so that no text is read over and over
_PROBED_BYTES = 1 << 19
_BRACE = re.compile(r"[{}]")


@dataclass
class Record:
    text: str  # from its marker or its opening brace. Unless a brace closes it, later lines follow
    before: str  # from the record before it, or a few lines
    column: int  # how much of its line stands before it
    line: int
    length: int  # of the text that is its own: a handler raises it as it reads
    marker: str
    find_host: Callable[[int, str], str]

    @cached_property
    def time_s(self) -> float | None:
        return prefixes.last_time_s(self.before)

    @cached_property
    def host(self) -> str:
        return self.find_host(self.line, self.marker)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text):
            self.length = max(self.length, found.end())
        return found


class Marker(Struct, frozen=True):
    text: str
    read: Callable[[Record], bool]  # False if the record is not what the marker promised
    in_object: bool = False  # the record is the {...} around the marker, whatever the order of its keys
    is_weak: bool = False  # it also occurs inside other records, so it does not end the one before
    run: int = 0  # of a line that gives samples: a long log is skimmed in runs of so many


@cache
def pattern(text: str) -> re.Pattern[str]:
    """A pattern for normalized text, written with its natural spaces."""
    return re.compile(normalize(text), re.ASCII)


@cache
def _searcher(texts: tuple[str, ...]) -> AhoCorasick:
    return AhoCorasick(list(map(normalize, texts)))


class Scanner:
    def __init__(self, markers: Iterable[Marker], collector: Collector) -> None:
        self._markers, self._collector = list(markers), collector
        self._search = _searcher(tuple(marker.text for marker in self._markers))
        self._text = ""
        self._starts: list[int] = []  # of each line in the text
        self._numbers: list[int] = []
        self._done = 0  # records that start before this offset have been given out
        self.hosts = Hosts()

    def has_samples(self, data: bytes) -> bool:
        text = "".join(normalize_lines(data[:_PROBED_BYTES]))
        found = self._search.find_matches_as_indexes(text, overlapping=True)
        return any(self._markers[index].run for index, _, _ in found)

    def add(self, data: bytes, line_numbers: Sequence[int]) -> None:
        self.hosts.add(data, line_numbers)
        lines = normalize_lines(data)
        starts = itertools.accumulate(map(len, lines), initial=len(self._text))
        self._starts += itertools.islice(starts, len(line_numbers))
        self._numbers += line_numbers
        # A block may begin with a number, and the one before may have ended with one.
        joint = GAP if data.endswith(b"\n") and lines[-2:-1] and lines[-2][-1:].isdigit() else ""
        self._text += "".join(lines) + joint

    def scan(self, whole_to_line: int | None, before_record: Callable[[int], None]) -> list[int]:
        """Read each record that cannot grow any more, and give the lines that those took.

        Text up to `whole_to_line` is known to be whole; None means that all of it is.
        """
        text, limit = self._text, self._limit(whole_to_line)
        hits, skim = self._hits(), self._collector.skim
        ends = [start for start, marker, _ in hits if not marker.is_weak] + [len(text) + 1]
        skim.expect(sum(marker.run > 0 for _, marker, _ in hits), self._collector.share_read)
        unlearned = [hit for hit in hits if hit[0] < limit] if self.hosts.is_learning else []

        def find_host(line: int, marker: str) -> str:
            if unlearned:  # metrics never ask, and so never pay
                self.hosts.learn(self._seen(start, each) for start, each, _ in unlearned)
                unlearned.clear()
            return self.hosts.name(line, marker)

        previous_end, is_in_gap = 0, False
        taken: list[int] = []
        for number, (start, marker, is_object) in enumerate(hits):
            if start >= limit:
                break
            if marker.run and whole_to_line is not None:  # a log's end is always read
                if skim.skips(marker.run):
                    is_in_gap = True
                    continue
                if is_in_gap:
                    self._collector.end_gap()
                    is_in_gap = False
            longest = _LONGEST_HEAD if marker.is_weak else _LONGEST_RECORD
            end = min(ends[bisect_right(ends, start)], start + longest, len(text))
            if marker.is_weak and number + _MOST_INSIDE < len(hits):
                end = min(end, hits[number + _MOST_INSIDE][0])
            closed = _closing(text, start, end) if is_object else None
            index = bisect_right(self._starts, start) - 1
            reach = max(min(previous_end, start), start - _LONGEST_PREFIX)
            record = Record(
                text=text[start : closed or end],
                before=text[reach:start],
                column=start - self._starts[index],
                line=self._numbers[index],
                length=closed - start if closed else 1,
                marker=marker.text,
                find_host=find_host,
            )
            before_record(record.line)
            if marker.read(record):
                previous_end = max(previous_end, start + record.length)
                taken += self._numbers[
                    index : bisect_right(self._starts, start + record.length - 1, index + 1)
                ]
        if is_in_gap:
            self._collector.end_gap()
        self._forget(limit)
        return taken

    def _seen(self, start: int, marker: Marker) -> Seen:
        line = self._numbers[bisect_right(self._starts, start) - 1]
        return Seen(self.hosts.line(line, marker.text), marker.text, marker.run > 0)

    def _limit(self, whole_to_line: int | None) -> int:
        index = len(self._numbers) if whole_to_line is None else bisect_right(self._numbers, whole_to_line)
        whole = self._starts[index] if index < len(self._starts) else len(self._text)
        return max(whole, len(self._text) - _LONGEST_RECORD, self._done)

    def _hits(self) -> list[tuple[int, Marker, bool]]:
        """Each record's start, its marker, and whether it is an object. The earlier marker wins a start."""
        text, done, markers = self._text, self._done, self._markers
        hits: dict[int, tuple[int, bool]] = {}
        floors: dict[int, int] = {}
        for index, at, end in self._search.find_matches_as_indexes(text[done:], overlapping=True):
            start, opening = done + at, None
            if markers[index].in_object:
                opening = _opening(text, max(floors.get(index, 0), start - _LONGEST_HEAD), start)
                start, floors[index] = start if opening is None else opening, done + end
            if start >= done and (start not in hits or index < hits[start][0]):
                hits[start] = index, opening is not None
        return [(start, markers[index], is_object) for start, (index, is_object) in sorted(hits.items())]

    def _forget(self, limit: int) -> None:
        cut = max(0, limit - _LONGEST_HEAD)
        index = max(0, bisect_right(self._starts, cut) - 1)
        self._text, self._done = self._text[cut:], limit - cut
        # Empty lines share an offset with the next, and would pile up.
        kept = dict(zip(self._starts[index:], self._numbers[index:], strict=True))
        self._starts, self._numbers = [max(0, start - cut) for start in kept], list(kept.values())
        self.hosts.forget_before(self._numbers[0] if self._numbers else 0)


def _opening(text: str, floor: int, at: int) -> int | None:
    """The brace that encloses `at`."""
    depth = 0
    while (opening := text.rfind("{", floor, at)) >= 0:
        depth += text.count("}", opening, at) - 1
        if depth < 0:
            return opening
        at = opening
    return None


def _closing(text: str, start: int, end: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, start, end):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return None
