"""AIPerf's line for each request, profile_export.jsonl. It lacks the load, so it only adds to a summary."""

import re
from collections import Counter
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from batchscope.analysis.formats.load_tools.result import Figure, Timing

SIGN = re.compile(rb'\s*\{\s*"metadata"\s*:\s*\{(?=[^{}]*"request_start_ns")[^{}]*\}\s*,\s*"metrics"')


class _Value(Struct):
    value: Figure


class _Metrics(Struct):
    request_latency: _Value | None = None
    time_to_first_token: _Value | None = None
    output_sequence_length: _Value | None = None


class _Metadata(Struct):
    request_start_ns: Annotated[float, Meta(ge=0, le=1e19)]
    benchmark_phase: str = "profiling"


class _Error(Struct):
    code: int | None = None


class _Record(Struct):
    metadata: _Metadata
    metrics: _Metrics
    error: _Error | None = None


_DECODER = msgspec.json.Decoder(_Record)


class Records:
    def __init__(self) -> None:
        self.timings: list[Timing] = []
        self._statuses: Counter[int | None] = Counter()  # of the requests that failed

    def add(self, block: bytes) -> None:
        for line in filter(None, block.splitlines()):
            try:
                record = _DECODER.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue  # the count then differs from the summary's, and no interval is given
            metrics, ttft = record.metrics, record.metrics.time_to_first_token
            if record.metadata.benchmark_phase != "profiling":
                continue
            if record.error:
                self._statuses[record.error.code] += 1
            elif (latency := metrics.request_latency) and (tokens := metrics.output_sequence_length):
                start_s = record.metadata.request_start_ns / 1e9
                self.timings.append(
                    Timing(start_s, ttft.value if ttft else None, latency.value, tokens.value)
                )

    @property
    def problems(self) -> list[str]:
        if self.timings or not self._statuses:
            return []
        ((status, _),) = self._statuses.most_common(1)
        how = f", most with status {status}" if status else ""
        return [
            f"all {self._statuses.total():,} of AIPerf's requests failed{how}, so that run has no figures"
        ]
