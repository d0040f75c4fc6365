"""Prometheus text, a scrape or many. It is read as a log is, since pasted scrapes are cut and wrapped too."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchscope.analysis.readers.collector import Collector
from batchscope.analysis.readers.fields import NUMBER
from batchscope.analysis.readers.logs.base import LogReader
from batchscope.analysis.readers.logs.metric_names import METRICS
from batchscope.analysis.readers.logs.scrape import Reading, Readings, add_scrape
from batchscope.analysis.readers.scanner import Marker, Record, pattern
from batchscope.analysis.readers.squeeze import GAP
from batchscope.errors import InputError
from batchscope.records.server_log import ServerKind

_VALUE = rf"(?:\{{([^{{}}]{{0,4000}})\}})?({NUMBER})(?![\d.])(?:{GAP}(\d{{13}}))?"
_LABEL = re.compile(r"\b(\w+)=([^,]*)")
_CPU = pattern(rf"process_cpu_seconds_total{_VALUE}")
_ENGINE_LABELS = ("instance", "pod", "model", "model_name", "engine", "dp_rank")
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank")
_MOST_ENGINES = 2000  # each of Triton's models counts as one
_MOST_SERIES = 100_000  # any one that comes again shows the next scrape


@dataclass
class _Scrape:
    series: set[tuple[str, str]] = field(default_factory=set)
    readings: Readings = field(default_factory=dict)
    cpu_s: float | None = None
    time_s: float | None = None


class PrometheusReader(LogReader):
    def __init__(self, collector: Collector) -> None:
        super().__init__(collector)
        self.clock_s: float | None = None  # when the text now being read was fetched
        self._scrape = _Scrape()
        self._previous: Readings = {}
        self._in_other_files: Readings = {}
        self._engines: set[str] = set()

    def follow(self, other: "PrometheusReader") -> None:
        self._in_other_files = other._in_other_files | other._previous

    def markers(self) -> Iterator[Marker]:
        yield Marker("process_cpu_seconds_total", self._read_cpu)
        for server, (prefix, table) in METRICS.items():
            concepts = {name: concept for concept, names in table.items() for name in names.split()}
            families = sorted({name.partition("/")[0] for name in concepts}, key=len, reverse=True)
            read = functools.partial(
                self._read, server, concepts, pattern(f"{prefix}({'|'.join(families)}){_VALUE}")
            )
            stem, _, separators = prefix.rstrip("]").partition("[")
            for separator in separators or [""]:
                yield Marker(stem + separator, read, is_weak=True)

    def finish(self) -> None:
        scrape, self._scrape = self._scrape, _Scrape()
        for key, reading in scrape.readings.items():
            reading.time_s, reading.cpu_s = scrape.time_s or self.clock_s, scrape.cpu_s
            # Another file may be of another start, unless its counters stand just where these do.
            if (other := self._in_other_files.get(key)) and reading.stands_where(other):
                self._previous.setdefault(key, other)
        add_scrape(self.collector, scrape.readings, self._previous)
        self._previous |= scrape.readings

    def _read(
        self, server: ServerKind, concepts: dict[str, str], line: re.Pattern[str], record: Record
    ) -> bool:
        if (found := record.match(line)) is None:
            return False
        family, labels = found[1], dict(_LABEL.findall(found[2] or ""))
        names = (family, *(f"{family}/{value}" for value in labels.values()))
        concept = next((concepts[name] for name in names if name in concepts), None)
        self._note(family, found[2] or "", record, found[4])
        if concept is None:
            return True
        engine = " ".join(f"{name}={labels[name]}" for name in _ENGINE_LABELS if name in labels)
        self._engines.add(engine)
        if len(self._engines) > _MOST_ENGINES:
            raise InputError(
                f"{self.collector.source} has the metrics of over {_MOST_ENGINES:,} engines and models, "
                "which is the limit. Give those of one deployment."
            )
        reading = self._scrape.readings.setdefault((server, engine), Reading(labels=labels))
        # Series that differ by an outcome or a method add up. Ranks each report the same batch.
        ranks = tuple(labels.get(name) for name in _RANK_LABELS)
        if reading.ranks.setdefault(concept, ranks) == ranks:
            first = reading.families.setdefault(concept, family)  # a version may give both spellings
            reading.values[concept] = reading.values.get(concept, 0) + (
                float(found[3]) if first == family else 0
            )
            reading.lines.setdefault(concept, record.line)
            if concept == "cache_config" and reading.lines[concept] == record.line:
                reading.labels |= labels
        return True

    def _read_cpu(self, record: Record) -> bool:
        if found := record.match(_CPU):
            self._note("process_cpu_seconds_total", found[1] or "", record, found[3])
            self._scrape.cpu_s = float(found[2])
        return found is not None

    def _note(self, family: str, labels: str, record: Record, time_ms: str | None) -> None:
        """A series that comes again starts the next scrape."""
        if (family, labels) in self._scrape.series:
            self.finish()
        if len(self._scrape.series) < _MOST_SERIES:
            self._scrape.series.add((family, labels))
        if self._scrape.time_s is None:
            self._scrape.time_s = int(time_ms) / 1e3 if time_ms else record.time_s
