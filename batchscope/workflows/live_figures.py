"""A load's figures over the last few seconds, from the requests that have ended."""

from collections import deque
from itertools import islice

import numpy as np
from msgspec import Struct

from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.statistics import describe
from batchscope.records.load import RequestRecord, Stats

_WINDOW_S = 5
_MOST_KEPT, _MOST_TIMED = 20_000, 200  # requests; this runs beside the load


class Figures(Struct, kw_only=True):
    output_tokens_per_s: float | None = None
    ttft_ms: Stats = Stats()
    itl_ms: Stats = Stats()


class LiveFigures:
    def __init__(self, since_s: float) -> None:
        self._records: deque[RequestRecord] = deque()
        self.error: str | None = None  # of the latest request
        self._level = 0
        self._known_from_s = since_s  # all that ended since are kept

    def add(self, record: RequestRecord) -> None:
        self.error = record.error if record.failure else None
        if record.failure:
            return
        records = self._records
        if not records or record.level > self._level:
            self._level, self._known_from_s = record.level, max(self._known_from_s, record.start_s)
        records.append(record)
        while len(records) > _MOST_KEPT or records[0].end_s < record.start_s - 2 * _WINDOW_S:
            self._known_from_s = records.popleft().end_s

    def at(self, time_s: float) -> Figures:
        if self.error or not self._records:
            return Figures()
        starts_s, ends_s, tokens = np.array([(x.start_s, x.end_s, x.output_tokens) for x in self._records]).T
        # The window ends a request's time ago: those in flight have not told of their tokens yet.
        until_s = time_s - float(np.percentile((ends_s - starts_s)[-_MOST_TIMED:], 95))
        window = Interval(max(self._known_from_s, until_s - _WINDOW_S), until_s)
        rates = tokens / np.maximum(ends_s - starts_s, 1e-6)
        latest = [
            x for x in islice(reversed(self._records), _MOST_TIMED) if x.level == self._level and x.chunks_ms
        ]
        ttfts_ms = np.array([x.chunks_ms[0] for x in latest])
        gaps_ms = np.array([gap for x in latest[: _MOST_TIMED // 4] for gap in x.gaps_ms])
        return Figures(
            output_tokens_per_s=window.mean_count(starts_s, ends_s, rates)
            if until_s > window.start_s
            else None,
            ttft_ms=describe(ttfts_ms, with_intervals=False),
            itl_ms=describe(gaps_ms, with_intervals=False),
        )
