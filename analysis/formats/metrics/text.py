"""Prometheus text, a scrape or many. It is read as a log is, since pasted scrapes are cut and wrapped too."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import NUMBER
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.metrics.engines import Engines, Series, target_of
from batchscope.analysis.formats.metrics.processes import Processes
from batchscope.analysis.formats.metrics.scrape import CPU, STARTED, Metrics, Reading, Readings
from batchscope.analysis.formats.normalize import GAP
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.formats.skim import Skim
from batchscope.records.server_log import ServerKind

# Quotes are gone by now, so a value ends at the next name, and may hold braces in pairs.
_LABELS = r"\{((?:[^{}]{1,4000}+|\{[^{}]{0,200}+\}){0,20}+)\}"
_VALUE = rf"(?:{_LABELS})?({NUMBER})(?![\d.])(?:{GAP}(\d{{13}}))?"
_NEXT_LABEL = re.compile(r",(?=\w+=)|,$")
_OF_THE_PROCESS = pattern(f"({CPU}|{STARTED}){_VALUE}")
_MOST_SERIES = 100_000  # in a scrape
_LEAST_SCRAPES_READ = 4000


@dataclass
class _Scrape:
    seen: set[tuple[str, str]] = field(default_factory=set)
    series: list[Series[float]] = field(default_factory=list)
    # By the name and the target, and then by all the labels.
    of_processes: dict[tuple[str, str], dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    time_s: float | None = None
    is_skipped: bool = False  # counters lose nothing by it


class PrometheusReader(LogReader):
    def __init__(self, collector: Collector, metrics: Mapping[ServerKind, Metrics]) -> None:
        super().__init__(collector)
        self._metrics = metrics
        self.clock_s: float | None = None  # when the text now being read was fetched
        self._scrape, self._skim = _Scrape(), Skim(_LEAST_SCRAPES_READ)
        self._engines, self.processes = Engines(collector.source), Processes(collector, metrics)

    def markers(self) -> Iterator[Marker]:
        yield from (Marker(name, self._read_process) for name in (CPU, STARTED))
        for server, metrics in self._metrics.items():
            line = pattern(f"{metrics.prefix}({'|'.join(metrics.families)}){_VALUE}")
            read = functools.partial(self._read, server, line)
            for prefix in metrics.prefixes:
                yield from (Marker(prefix + family, read, is_weak=True) for family in metrics.families)

    def finish(self) -> None:
        scrape, self._scrape = self._scrape, _Scrape()
        targets: dict[tuple[ServerKind, str], Readings] = defaultdict(dict)
        for (server, target, engine), concepts in self._engines.sort(scrape.series).items():
            reading = targets[server, target][engine] = _reading(concepts)
            reading.time_s, reading.cpu_s = scrape.time_s or self.clock_s, scrape.of_processes[CPU, target]
            reading.started_s = min(scrape.of_processes[STARTED, target].values(), default=None)
        for (server, target), readings in targets.items():
            self.processes.add(server, target, readings)

    def _read(self, server: ServerKind, line: re.Pattern[str], record: Record) -> bool:
        if (found := record.match(line)) is None:
            return False
        self._note(found, record)
        if self._scrape.is_skipped:
            return True
        family, labels = found[1], _parse_labels(found[2] or "")
        if concept := self._metrics[server].concept_of(family, labels):
            self._scrape.series.append(Series(server, concept, family, labels, float(found[3]), record.line))
        return True

    def _read_process(self, record: Record) -> bool:
        found = record.match(_OF_THE_PROCESS)
        if found and not record.before.endswith("scheduler_"):  # which polls, and so always takes a core
            self._note(found, record)
            labels = found[2] or ""
            self._scrape.of_processes[found[1], target_of(_parse_labels(labels))][labels] = float(found[3])
        return found is not None

    def _note(self, found: re.Match[str], record: Record) -> None:
        """A series that comes again starts the next scrape."""
        series, time_ms = (found[1], found[2] or ""), found[4]
        if series in self._scrape.seen or len(self._scrape.seen) == _MOST_SERIES:
            self.finish()
            self._skim.expect(1, self.collector.share_read)
            self._scrape.is_skipped = self._skim.skips(1)
        self._scrape.seen.add(series)
        if self._scrape.time_s is None and not self._scrape.is_skipped:
            self._scrape.time_s = int(time_ms) / 1e3 if time_ms else record.time_s


def _parse_labels(text: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in _NEXT_LABEL.split(text) if each)
    return {name.strip(GAP): value for name, _, value in pairs}


def _reading(concepts: dict[str, list[Series[float]]]) -> Reading:
    reading = Reading(labels=next(iter(concepts.values()))[0].labels)
    for concept, parts in concepts.items():
        reading.values[concept], reading.lines[concept] = sum(part.value for part in parts), parts[0].line
        if concept.endswith("_info"):  # its value may be a timestamp, and then older ones linger
            reading.info |= max(reversed(parts), key=lambda part: part.value).labels
    return reading
