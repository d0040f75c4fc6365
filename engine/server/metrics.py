"""The engine's Prometheus metrics. docs/engine.md lists them."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batchscope.engine.server.messages import Idle, Progress, Stalled
from batchscope.records.iteration import EngineInfo, Iteration, Limit

_LAST_STEP_GAUGES = {
    "active_requests": "Requests in the engine, scheduled or not.",
    "scheduled_requests": "Requests in the last step.",
    "waiting_requests": "Requests that the last step left out.",
    "context_requests": "Requests that prefilled in the last step.",
    "generation_requests": "Requests that decoded in the last step.",
    "kv_blocks_reserved": "Free blocks that are reserved for running requests.",
}
_COUNTERS = {
    "context_tokens": "Tokens prefilled, recomputed ones included.",
    "cached_tokens": "Prompt tokens taken from the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "paused_requests": "Evictions of a running request.",
    "step_seconds": "Time spent in steps.",
}


class Metrics(Collector):
    """Keeps plain numbers and builds the families only when scraped: a step must stay cheap."""

    def __init__(self, info: EngineInfo) -> None:
        self.frontend_queued_requests = 0
        self._info = info
        self._last: Iteration | Stalled | None = None  # None while idle, so that gauges never go stale
        self._kv_blocks_free = info.memory.kv_blocks
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        self._steps = Counter(dict.fromkeys(map(str, Limit), 0))
        self._requests = Counter(stop=0, length=0, abort=0)

    def observe(self, event: Progress) -> None:
        if isinstance(event, Idle):
            self._last, self._kv_blocks_free = None, event.kv_blocks_free
            return
        if isinstance(event, Stalled):
            self._last, self._kv_blocks_free = event, event.kv_blocks_free
            return
        iteration = self._last = event.step.iteration
        self._kv_blocks_free = iteration.kv_blocks_free
        self._steps[iteration.stopped_by] += 1
        self._totals["context_tokens"] += iteration.context_tokens
        self._totals["cached_tokens"] += iteration.cached_tokens
        self._totals["generated_tokens"] += len(event.step.outputs)
        self._totals["paused_requests"] += iteration.paused_requests
        self._totals["step_seconds"] += iteration.step_ms / 1e3

    def count_request(self, outcome: str) -> None:
        self._requests[outcome] += 1

    def collect(self) -> Iterator[Metric]:
        info, total = self._info, self._info.memory.kv_blocks
        labels = {"model": info.model, "simulated": str(info.simulated).lower()}
        names, values = list(labels), list(labels.values())

        gauges = [(name, text, getattr(self._last, name, 0)) for name, text in _LAST_STEP_GAUGES.items()]
        gauges += [
            ("frontend_queued_requests", "Requests held before the engine.", self.frontend_queued_requests),
            ("kv_blocks_used", "Blocks that requests hold.", total - self._kv_blocks_free),
            ("kv_blocks_free", "Blocks that no request holds, reserved ones included.", self._kv_blocks_free),
            ("kv_blocks_max", "Blocks in the pool.", total),
            ("tokens_per_block", "Tokens in a block.", info.tokens_per_block),
            ("max_batch_size", "The cap on requests in a step.", info.max_batch_size),
            ("max_num_tokens", "The cap on tokens in a step.", info.max_num_tokens),
        ]
        for name, text, value in gauges:
            gauge = GaugeMetricFamily(f"batchscope_{name}", text, labels=names)
            gauge.add_metric(values, value)
            yield gauge
        for name, text in _COUNTERS.items():
            counter = CounterMetricFamily(f"batchscope_{name}", text, labels=names)
            counter.add_metric(values, self._totals[name])
            yield counter
        for name, text, label, counts in (
            ("steps", "Steps, by why admission stopped.", "stopped_by", self._steps),
            ("requests", "Requests that ended, by how.", "outcome", self._requests),
        ):
            counter = CounterMetricFamily(f"batchscope_{name}", text, labels=[*names, label])
            for key, count in counts.items():
                counter.add_metric([*values, key], count)
            yield counter
