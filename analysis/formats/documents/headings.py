"""What a table's headings say: which is the load, what each column measures, and in what unit."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache

from batchscope.analysis.formats.documents import numbers

_CLIENTS = (
    r"concurren|\bconc\b|\bclients?\b|\busers?\b|\bvus?\b|simultaneous|in ?flight|\bstreams?\b|connections"
    r"|\bparallel(?:ism)?\b|\bthreads?\b|\bworkers?\b"
)
_WEAK_CLIENTS = r"^(?:[cnb]|bs|batch(?: ?size)?|(?:n|num|number of|#)? ?(?:requests|prompts)|load)$"
_ARRIVALS = r"^(?:(?:request|req|arrival|offered|target) (?:rate|qps|rps|load)|rate|qps|rps)\b"
_SUBJECT = r"\b(?:model|server|engine|backend|framework|gpu|config|variant|quant|precision)"
_PER = r"(?:/ ?|\bper )"
_SECONDS_IN_RATE = {rf"{_PER}min(?:ute)?\b|\b[tr]pm\b": 60, rf"{_PER}h(?:r|our)?\b": 3600}
_RATE = "|".join(
    [rf"{_PER}s(?:ec|econd)?\b|throughput|thpt|\btput\b|\b(?:o?tps|rps|qps)\b", *_SECONDS_IN_RATE]
)
_EACH = rf"{_PER}(?:user|client|request|req|stream|seq|u\b)|\beach\b|individual|interactivity"
# The first that matches a heading names what it measures.
_MEASURES = {
    "ttft": r"ttft|first token",
    "itl": rf"\bitl\b|tpot|\btbt\b|inter ?token|{_PER}(?:output )?tok",
    "rate": _RATE,
    "latency": r"latency|\be2e|response time|duration|\btime\b",
}
# What people copy into a table from the server's log, or from their load. None of these is a rate or a time.
_GAUGES = {
    "hit_rate": r"\bhit",
    "kv_usage": r"\b(?:kv|cache|token)\b.{0,12}(?:usage|used|util|%)",
    "failed": r"^(?:\w+ )?(?:errors?|fail(?:ed|ures?)|timeouts?)\b",
    "accepted_length": r"accept\w* len",
    "waiting": r"^(?:\w+ )?(?:waiting|queued|pending|queue (?:size|depth|len))\w*(?: req\w*)?$",
    "running": r"^(?:\w+ )?running(?: req\w*)?$",
    "prompt_tokens": r"^(?:isl|(?:avg |mean )?(?:input|prompt) ?(?:len\w*|size|tokens))$",
    "output_tokens": r"^(?:osl|(?:avg |mean )?(?:output|gen\w*) ?(?:len\w*|size|tokens))$",
}
_SECONDS = {
    r"ns|nanos\w*": 1e-9,
    r"[u\u03bc\ufffd]s(?:ecs?)?|micros\w*": 1e-6,
    r"ms(?:ecs?)?|millis\w*": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins|minutes?": 60.0,
}
_HINT = re.compile(f"{_CLIENTS}|{_RATE}|{_ARRIVALS}|latency", re.MULTILINE)


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]

    @cached_property
    def has_whole_number(self) -> bool:
        return any(map(str.isdecimal, self.cells))

    @cached_property
    def words(self) -> str:
        return _words(f"{self.heading} {next(filter(None, map(numbers.unit_of, self.cells)), '')}")

    @cached_property
    def measure(self) -> str | None:
        if self.gauge:
            return None
        return next((name for name, words in _MEASURES.items() if self._has(words)), None)

    @cached_property
    def gauge(self) -> str | None:
        name = next((name for name, words in _GAUGES.items() if re.search(words, _words(self.heading))), None)
        return None if self._has(r"/ ?s|per s|\bms\b|ttft|latency") else name

    @cached_property
    def is_percent(self) -> bool:
        """Shares are written both ways, so the whole column decides."""
        is_over_1 = any(
            numbers.is_number(cell) and re.match(r"\s*(?:[2-9]|[1-9]\d)", cell) for cell in self.cells
        )
        return is_over_1 or "%" in "".join([self.heading, *self.cells])

    @property
    def is_tail(self) -> bool:
        return self._has(r"\bp ?(?:7\d|9\d)|9\d(?:th|%| ?pct| ?perc)|\b(?:max|min|std)\b")

    @property
    def is_of_each_client(self) -> bool:
        return self._has(_EACH)

    @property
    def is_total(self) -> bool:
        return self._has(r"total|aggregate|overall|combined|system|server")

    @property
    def counts_tokens(self) -> bool:
        return self._has("tok") or not self._has(
            r"\b(?:rps|qps|rpm)\b|(?:req|infer|quer)\w{0,12} ?(?:/|per |throughput)"
        )

    @property
    def is_of_input(self) -> bool:
        return self._has(r"input|prompt|prefill|\bpp\b")

    @property
    def names_output(self) -> bool:
        return self._has("out|gen|decode")

    @property
    def names_the_subject(self) -> bool:
        """Rows that differ in it are of different servers."""
        return bool(re.search(_SUBJECT, _words(self.heading)))

    @property
    def is_of_arrivals(self) -> bool:
        return bool(re.search(_ARRIVALS, _words(self.heading)))

    @property
    def likeness_to_clients(self) -> tuple[bool, bool, bool, bool]:
        named = _is_clients(self.heading)
        candidate = named or bool(re.search(_WEAK_CLIENTS, _words(self.heading)))
        return candidate, len(set(self.cells)) > 1, named and self._has("concurren"), named

    @property
    def to_per_second(self) -> float:
        seconds = next((seconds for words, seconds in _SECONDS_IN_RATE.items() if self._has(words)), 1)
        return (1000 if self._has(r"\bk ?(?:tok|tps)|thousand") else 1) / seconds

    def to_seconds(self, row: int) -> float:
        """With no unit it follows the field's habit: token times in ms, unless too short for any server."""
        unit = numbers.unit_of(self.cells[row])
        words = ["mins" if unit == "min" else unit, *re.findall(r"[\w\ufffd]+", self.words)]
        found = (size for word in words for names, size in _SECONDS.items() if re.fullmatch(names, word))
        return next(found, 1.0 if self.measure == "latency" or self._has_small_figure else 1e-3)

    @cached_property
    def _has_small_figure(self) -> bool:
        return any(re.match(r"0?[.,](?:[1-4]|0+[1-9])", cell) for cell in self.cells)

    def _has(self, words: str) -> bool:
        return bool(re.search(words, self.words))


def may_have_table(text: str) -> bool:
    return bool(_HINT.search(_words(text)))


def is_header(cells: list[str]) -> bool:
    if any("{" in cell for cell in cells):  # JSON, or code
        return False
    has_levels, names_load = zip(*map(_as_heading, cells), strict=True)
    return sum(has_levels) > 1 or any(names_load)


def level_in(heading: str) -> str | None:
    """The number in a heading such as "50 clients" or "tok/s, c=50"."""
    words = _words(heading)
    found = re.findall(r"(?<![\dp.])\d[\d,]*", words)
    is_level = len(found) == 1 and len(words) < 60 and re.search(rf"{_CLIENTS}|\bc ?=|@|\bat \d", words)
    return found[0] if is_level else None


def _words(text: str) -> str:
    return re.sub(r"[_-]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text)).lower().strip()


def _is_clients(heading: str) -> bool:
    words = _words(heading)
    return (
        len(words) < 50
        and bool(re.search(_CLIENTS, words))
        and not re.search(f"{_RATE}|{_EACH}|tensor", words)
    )


@lru_cache(maxsize=1024)  # a log's lines have most of their words in common
def _as_heading(cell: str) -> tuple[bool, bool]:
    """Whether it holds a level, and whether it may name the load."""
    names_load = _is_clients(cell) or bool(re.search(f"{_WEAK_CLIENTS}|{_ARRIVALS}", _words(cell)))
    return level_in(cell) is not None, names_load
