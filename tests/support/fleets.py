"""Invented fleets over time, as the series that their Prometheus would hold."""

import csv
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any

import numpy as np

START_S = 1_790_000_000  # 09-21 14:13:20
OUTPUT_TOKENS, PROMPT_TOKENS, POOL_REQUESTS = 200, 450, 200
BOUNDS_S = {
    "time_to_first_token_seconds": "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 "
    "20 40 80 160 640",
    "inter_token_latency_seconds": "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 "
    "20 40 80",
    "e2e_request_latency_seconds": "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960",
}
Series = tuple[dict[str, str], Any, Any]  # labels, times and values


@dataclass
class Pod:
    """A vLLM whose counts are drawn around the means. `during` changes them for some of its points."""

    name: str
    points: int = 240
    running: float = 12
    step_s: float = 15
    seed: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    restarts_at: int | None = None

    def __post_init__(self) -> None:
        draw = np.random.default_rng([self.seed, *self.name.encode()])
        self.times_s = START_S + self.step_s * np.arange(self.points)
        self.means = np.full(self.points, float(self.running))
        self.batch, self.waiting = draw.poisson(self.means).astype(float), np.zeros(self.points)
        self.slowdown, self.kv = np.ones(self.points), self.batch / POOL_REQUESTS
        self.noise = draw.normal(1, 0.03, self.points)
        self.is_up = np.ones(self.points, bool)

    def during(
        self,
        first: int,
        last: int | None = None,
        *,
        running: float | None = None,
        waiting: float = 0,
        kv: float | None = None,
        slowdown: float = 1,
        is_up: bool = True,
    ) -> "Pod":
        part = slice(first, last)
        if running is not None:
            self.means[part] = self.batch[part] = running
        self.waiting[part], self.slowdown[part], self.is_up[part] = waiting, slowdown, is_up
        self.kv[part] = self.batch[part] / POOL_REQUESTS if kv is None else kv
        return self

    @property
    def itl_s(self) -> Any:
        return (0.02 + 1e-4 * self.means) * self.slowdown

    @property
    def tokens_per_s(self) -> Any:
        return self.means / self.itl_s * self.noise

    def series(self, *, buckets: bool = True) -> Iterator[Series]:
        tokens = self.tokens_per_s * self.step_s
        requests, itl_s = tokens / OUTPUT_TOKENS, np.nan_to_num(self.itl_s, posinf=0)
        ttft_s = 0.07 + self.waiting * self.step_s / np.maximum(requests, 1e-9)
        yield self._gauge("num_requests_running", self.batch)
        yield self._gauge("num_requests_waiting", self.waiting)
        yield self._gauge("kv_cache_usage_perc", self.kv)
        yield self._counter("num_preemptions_total", 0 * tokens)
        yield self._counter("generation_tokens_total", tokens.round())
        yield self._counter("prompt_tokens_total", (PROMPT_TOKENS * requests).round())
        yield self._counter("prefix_cache_queries_total", (PROMPT_TOKENS * requests).round())
        yield self._counter("prefix_cache_hits_total", (0.1 * PROMPT_TOKENS * requests).round())
        yield self._counter("request_success_total", requests.round())
        timed = [(requests, ttft_s), (tokens, itl_s), (requests, ttft_s + OUTPUT_TOKENS * itl_s)]
        for (name, bounds), (count, each_s) in zip(BOUNDS_S.items(), timed, strict=True):
            yield self._counter(f"{name}_count", count.round())
            yield self._counter(f"{name}_sum", count.round() * each_s)
            for bound in [*bounds.split(), "+Inf"] if buckets else []:
                yield self._counter(f"{name}_bucket", count.round() * (each_s <= float(bound)), le=bound)

    def _gauge(self, name: str, values: Any, **more: str) -> Series:
        labels = {"engine": "0", "model_name": "m", "job": "vllm", "pod": self.name, **self.labels, **more}
        return {"__name__": f"vllm:{name}", **labels}, self.times_s[self.is_up], values[self.is_up]

    def _counter(self, name: str, steps: Any, **more: str) -> Series:
        totals = np.cumsum(steps)
        if self.restarts_at:
            totals[self.restarts_at :] -= totals[self.restarts_at - 1]
        return self._gauge(name, totals, **more)


def series_of(*pods: Pod, buckets: bool = True) -> Iterator[Series]:
    return (series for pod in pods for series in pod.series(buckets=buckets))


def write_reply(series: Iterable[Series], stream: IO[str], **more: object) -> None:
    """As `query_range` gives it."""
    stream.write('{"status":"success","data":{"resultType":"matrix","result":[')
    for index, (labels, times_s, values) in enumerate(series):
        points = ",".join(map('[{:.13g},"{:.12g}"]'.format, times_s.tolist(), values.tolist()))
        stream.write(f'{"," * bool(index)}{{"metric":{json.dumps(labels)},"values":[{points}]}}')
    stream.write("]}" + "".join(f',"{key}":{json.dumps(value)}' for key, value in more.items()) + "}")


def write_panel(series: Iterable[Series], stream: IO[str]) -> None:
    """As Grafana saves series that are joined by time, with their own names as legends."""
    columns = {
        _spelled(labels): dict(zip(times_s.tolist(), values.tolist(), strict=True))
        for labels, times_s, values in series
    }
    writer = csv.writer(stream)
    writer.writerow(["Time", *columns])
    for time_s in sorted(set().union(*columns.values())):
        writer.writerow(
            [int(1e3 * time_s), *(f"{x[time_s]:.12g}" if time_s in x else "" for x in columns.values())]
        )


def log_lines(*pods: Pod) -> Iterator[tuple[str, datetime, str]]:
    """Each with its pod and its time, oldest first. An idle vLLM logs nothing."""
    rates = [pod.tokens_per_s for pod in pods]
    for at in range(pods[0].points):
        for pod, rate in zip(pods, rates, strict=True):
            if pod.is_up[at] and (pod.means[at] or pod.waiting[at]):
                time = datetime.fromtimestamp(pod.times_s[at], UTC)
                line = (
                    f"(APIServer pid=1) INFO {time:%m-%d %H:%M:%S} [loggers.py:271] Engine 000: Avg prompt "
                    f"throughput: {PROMPT_TOKENS / OUTPUT_TOKENS * rate[at]:.1f} tokens/s, Avg generation "
                    f"throughput: {rate[at]:.1f} tokens/s, Running: {pod.batch[at]:.0f} reqs, Waiting: "
                    f"{pod.waiting[at]:.0f} reqs, GPU KV cache usage: {100 * pod.kv[at]:.1f}%, Prefix cache "
                    "hit rate: 10.0%"
                )
                yield pod.name, time, line


def _spelled(labels: dict[str, str]) -> str:
    pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items() if key != "__name__")
    return f"{labels['__name__']}{{{pairs}}}"


def write_openmetrics(series: Iterable[Series], stream: IO[str]) -> None:
    """As `promtool` fills a Prometheus from."""
    for labels, times_s, values in series:
        head = _spelled(labels)
        stream.writelines(
            f"{head} {value:.12g} {time_s:.13g}\n"
            for time_s, value in zip(times_s.tolist(), values.tolist(), strict=True)
        )
    stream.write("# EOF\n")
