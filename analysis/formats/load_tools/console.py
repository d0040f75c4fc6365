"""What vLLM's and SGLang's load tools print: the load that they meant to offer, and each run's results."""

import functools
from collections.abc import Iterator

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.fields import MOST_COUNTED, NUMBER
from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.analysis.stats.curve import Point, Series
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Precedence

_LABELS = {
    "Maximum request concurrency:": "clients",
    "Max request concurrency:": "clients",
    "Max reqeuest concurrency:": "clients",  # as SGLang spelled it for some releases
    "Output token throughput (tok/s):": "throughput",
    "Mean TTFT (ms):": "ttft_ms",
    "Mean TPOT (ms):": "itl_ms",
    "Mean ITL (ms):": "itl_ms",
}
_VALUE = pattern(rf"[^:]*:({NUMBER})")
_MOST_RUNS = 1000


class LoadToolReader(LogReader):
    server = ServerKind.ANY

    def __init__(self, collector: Collector) -> None:
        super().__init__(collector)
        self._runs: list[dict[str, float]] = []
        self._first_line = 0

    def markers(self) -> Iterator[Marker]:
        for label, name in _LABELS.items():
            yield Marker(label, functools.partial(self._read, name), is_weak=True)

    @property
    def series(self) -> Series | None:
        points = {
            int(run["clients"]): Point(
                int(run["clients"]),
                run["throughput"],
                *(run.get(key) and run[key] / 1e3 for key in ("ttft_ms", "itl_ms")),
            )
            for run in self._runs
            if run["clients"] >= 1 and run.get("throughput")
        }
        place = self.collector.origin(self._first_line).place
        return Series([points[clients] for clients in sorted(points)], place=place) if points else None

    def _read(self, name: str, record: Record) -> bool:
        if (found := record.match(_VALUE)) is None or (value := float(found[1])) > MOST_COUNTED:
            return False
        if name == "clients" and len(self._runs) < _MOST_RUNS:
            self._runs.append({})
            self._first_line = self._first_line or record.line
            if value > (self.collector.settings(self.server, "").clients or 0):
                origin = self.collector.origin(record.line, Precedence.ASKED)
                self.collector.state(self.server, "", {name: int(value) or None}, origin)
        if self._runs:
            self._runs[-1].setdefault(name, value)
        return bool(self._runs)
