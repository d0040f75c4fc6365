"""Prometheus text, a scrape or many. It is read as a log is, since pasted scrapes are cut and wrapped too."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.normalize import GAP
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.scrape import Metrics, Reading, Readings, add_scrape
from batchscope.analysis.formats.skim import Skim
from batchscope.errors import InputError
from batchscope.records.server_log import ServerKind

# Quotes are gone by now, so a value ends at the next name, and may hold braces in pairs.
_LABELS = r"\{((?:[^{}]{1,4000}+|\{[^{}]{0,200}+\}){0,20}+)\}"
_VALUE = rf"(?:{_LABELS})?({NUMBER})(?![\d.])(?:{GAP}(\d{{13}}))?"
_NEXT_LABEL = re.compile(r",(?=\w+=)|,$")
_CPU = pattern(rf"process_cpu_seconds_total{_VALUE}")
_ENGINE_LABELS = ("instance", "pod", "model", "model_name", "engine", "dp_rank")
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank")
_PRIORITY = "priority"  # its empty value is the total
_MOST_ENGINES = 2000  # each of Triton's models counts as one
_MOST_SERIES = 100_000  # in a scrape
_LEAST_SCRAPES_READ = 4000


class _Series(NamedTuple):
    server: ServerKind
    concept: str
    family: str
    labels: dict[str, str]
    value: float
    line: int


@dataclass
class _Scrape:
    seen: set[tuple[str, str]] = field(default_factory=set)
    series: list[_Series] = field(default_factory=list)
    cpu_s: dict[str, float] = field(default_factory=dict)
    time_s: float | None = None
    is_skipped: bool = False  # counters lose nothing by it


class PrometheusReader(LogReader):
    def __init__(self, collector: Collector, metrics: Mapping[ServerKind, Metrics]) -> None:
        super().__init__(collector)
        self._metrics = metrics
        self.clock_s: float | None = None  # when the text now being read was fetched
        self._scrape, self._skim = _Scrape(), Skim(_LEAST_SCRAPES_READ)
        self._previous: Readings = {}
        self._in_other_files: Readings = {}
        self._engines: set[str] = set()
        self._engine_labels = dict.fromkeys(_ENGINE_LABELS)

    def follow(self, other: "PrometheusReader") -> None:
        self._in_other_files = other._in_other_files | other._previous

    def markers(self) -> Iterator[Marker]:
        yield Marker("process_cpu_seconds_total", self._read_cpu)
        for server, metrics in self._metrics.items():
            prefix, table = metrics.prefix, metrics.names
            concepts = {name: concept for concept, names in table.items() for name in names.split()}
            families = sorted({name.partition("/")[0] for name in concepts}, key=len, reverse=True)
            read = functools.partial(
                self._read, server, concepts, pattern(f"{prefix}({'|'.join(families)}){_VALUE}")
            )
            stem, _, separators = prefix.rstrip("]").partition("[")
            for separator in separators or [""]:
                yield from (Marker(stem + separator + family, read, is_weak=True) for family in families)

    def finish(self) -> None:
        scrape, self._scrape = self._scrape, _Scrape()
        if not scrape.series:
            return
        readings = self._by_engine(scrape.series)
        for key, reading in readings.items():
            reading.time_s, reading.cpu_s = scrape.time_s or self.clock_s, scrape.cpu_s
            # Another file may be of another start, unless its counters stand just where these do.
            if (other := self._in_other_files.get(key)) and reading.stands_where(other):
                self._previous.setdefault(key, other)
        add_scrape(self.collector, self._metrics, readings, self._previous)
        self._previous |= readings

    def _by_engine(self, series: list[_Series]) -> Readings:
        """An engine has one batch, so any label that tells batches apart tells engines apart."""
        batches = [each for each in series if each.concept == "scheduled"]
        values: dict[tuple[ServerKind, str], set[str]] = defaultdict(set)
        for each in batches:
            for name, value in each.labels.items():
                values[each.server, name].add(value)
        varying = (name for (_, name), seen in values.items() if len(seen) > 1)
        self._engine_labels |= dict.fromkeys(n for n in varying if n not in (*_RANK_LABELS, _PRIORITY))
        engines = {(each.server, self._engine_of(each)) for each in batches}
        self._count(engines)

        @functools.cache
        def name_of(server: ServerKind, labels: tuple[str, ...]) -> str:
            """A series that lacks some of the labels is of the only engine that has the rest."""
            self._count({(server, labels)})
            whole = [other for kind, other in engines if kind is server and {*labels} <= {*other}]
            return " ".join(whole[0] if len(whole) == 1 else labels)

        totals = {each.family for each in series if each.labels.get(_PRIORITY) == ""}
        readings: Readings = {}
        for each in series:
            if not (each.family in totals and each.labels.get(_PRIORITY)):
                key = each.server, name_of(each.server, self._engine_of(each))
                _add(readings.setdefault(key, Reading(labels=each.labels)), each)
        return readings

    def _engine_of(self, series: _Series) -> tuple[str, ...]:
        return tuple(f"{name}={series.labels[name]}" for name in self._engine_labels if name in series.labels)

    def _count(self, engines: set[tuple[ServerKind, tuple[str, ...]]]) -> None:
        self._engines.update(" ".join(labels) for _, labels in engines)
        if len(self._engines) > _MOST_ENGINES:
            raise InputError(
                f"{self.collector.source} has the metrics of over {_MOST_ENGINES:,} engines and models, "
                "which is the limit. Give those of one deployment."
            )

    def _read(
        self, server: ServerKind, concepts: dict[str, str], line: re.Pattern[str], record: Record
    ) -> bool:
        if (found := record.match(line)) is None:
            return False
        self._note(found[1], found[2] or "", record, found[4])
        if self._scrape.is_skipped:
            return True
        pairs = (each.partition("=") for each in _NEXT_LABEL.split(found[2] or "") if each)
        family, labels = found[1], {name.strip(GAP): value for name, _, value in pairs}
        names = (family, *(f"{family}/{value}" for value in labels.values()))
        if concept := next((concepts[name] for name in names if name in concepts), None):
            self._scrape.series.append(_Series(server, concept, family, labels, float(found[3]), record.line))
        return True

    def _read_cpu(self, record: Record) -> bool:
        found = record.match(_CPU)
        if found and not record.before.endswith("scheduler_"):  # which polls, and so always takes a core
            self._note("process_cpu_seconds_total", found[1] or "", record, found[3])
            self._scrape.cpu_s[found[1] or ""] = float(found[2])
        return found is not None

    def _note(self, family: str, labels: str, record: Record, time_ms: str | None) -> None:
        """A series that comes again starts the next scrape."""
        if (family, labels) in self._scrape.seen or len(self._scrape.seen) == _MOST_SERIES:
            self.finish()
            self._skim.expect(1, self.collector.share_read)
            self._scrape.is_skipped = self._skim.skips(1)
        self._scrape.seen.add((family, labels))
        if self._scrape.time_s is None and not self._scrape.is_skipped:
            self._scrape.time_s = int(time_ms) / 1e3 if time_ms else record.time_s


def _add(reading: Reading, series: _Series) -> None:
    """Series that differ by an outcome or a method add up. Ranks each report the same batch."""
    concept, ranks = series.concept, tuple(series.labels.get(name) for name in _RANK_LABELS)
    if reading.ranks.setdefault(concept, ranks) != ranks:
        return
    # A version may give one figure in two spellings.
    if reading.families.setdefault(concept, series.family) == series.family or concept == "transferring":
        reading.values[concept] = reading.values.get(concept, 0) + series.value
    reading.lines.setdefault(concept, series.line)
    # An info series' value may be a timestamp, and then older ones linger.
    if concept.endswith("_info") and series.value >= reading.values.get(f"newest_{concept}", 0):
        reading.info |= series.labels
        reading.values[f"newest_{concept}"] = series.value
