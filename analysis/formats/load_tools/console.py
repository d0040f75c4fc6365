"""What vLLM's and SGLang's load tools print: the load that they meant to offer, and each run's results."""

import functools
import math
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
    "Traffic request rate:": "rate",
    "Request rate configured (RPS):": "rate",
    "Successful requests:": "requests",
    "Total input tokens:": "prompt_tokens",
    "Total generated tokens:": "output_tokens",
    "Output token throughput (tok/s):": "throughput",
    "Mean TTFT (ms):": "ttft_ms",
    "Mean TPOT (ms):": "itl_ms",
    "Mean ITL (ms):": "itl_ms",
}
_OPENING = ("clients", "rate", "requests")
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
        """Of runs of both kinds, the closed ones."""
        points = [_point(run) for run in self._runs if run.get("throughput") and run.keys() & _OPENING]
        by_load = {each.load: each for each in [x for x in points if not x.rate] or points if each.load}
        place = self.collector.origin(self._first_line).place
        return Series([by_load[load] for load in sorted(by_load)], place=place) if by_load else None

    def _read(self, name: str, record: Record) -> bool:
        if (found := record.match(_VALUE)) is None or (value := float(found[1])) > MOST_COUNTED:
            return False
        has_ended = not self._runs or "throughput" in self._runs[-1]
        if name in _OPENING and has_ended and len(self._runs) < _MOST_RUNS:
            self._runs.append({})
            self._first_line = self._first_line or record.line
        if name == "clients" and value > (self.collector.settings(self.server, "").clients or 0):
            origin = self.collector.origin(record.line, Precedence.ASKED)
            self.collector.state(self.server, "", {name: int(value) or None}, origin)
        if self._runs and (name in _OPENING or name not in self._runs[-1]):
            self._runs[-1][name] = value
        return bool(self._runs)


def _point(run: dict[str, float]) -> Point:
    """With no limit and no rate, all the requests are sent at once."""
    requests, throughput, rate = run.get("requests"), run["throughput"], run.get("rate")
    ttft_s, itl_s = (run.get(key) and run[key] / 1e3 for key in ("ttft_ms", "itl_ms"))
    lengths = {
        key: run[key] / requests for key in ("prompt_tokens", "output_tokens") if requests and run.get(key)
    }
    if rate and not run.get("clients"):
        served = throughput / lengths["output_tokens"] if "output_tokens" in lengths else rate
        in_flight = throughput * (itl_s or 0) + served * (ttft_s or 0)
        return Point(
            math.ceil(min(in_flight, MOST_COUNTED)), throughput, ttft_s, itl_s, gauges=lengths, rate=rate
        )
    return Point(int(run.get("clients") or requests or 0), throughput, ttft_s, itl_s, gauges=lengths)
