"""GuideLLM's JSON report, benchmarks.json."""

from typing import Generic, TypeVar

from msgspec import Struct, field

from batchscope.analysis.formats.load_tools.result import Figure, Result, Timing, known, stats
from batchscope.analysis.formats.load_tools.summary import AT_THE_CAP, Summary, Unusable
from batchscope.records.load import Stats

TOOL = "GuideLLM"
SIGNS = (rb'"guidellm_version"\s*:|"generative_benchmark"|"measure_start_time"\s*:',)
_CLOSED = ("synchronous", "concurrent")
_ARRIVALS = ("poisson", "constant")
_T = TypeVar("_T")


class _Percentiles(Struct):
    p50: Figure
    p90: Figure
    p99: Figure


class _Spread(Struct):
    mean: Figure
    min: Figure
    max: Figure
    percentiles: _Percentiles

    def stats(self, scale: float = 1.0) -> Stats:
        each = self.percentiles
        return stats(*(scale * value for value in (self.mean, each.p50, each.p90, each.p99)))


class _Mean(Struct):
    mean: Figure


class _Successful(Struct, Generic[_T]):
    successful: _T


class _Total(Struct):
    total: _Mean  # with the requests that the run's end cut off


class _Counts(Struct):
    successful: Figure
    errored: Figure
    incomplete: Figure = 0


class _Metrics(Struct):
    request_totals: _Counts
    request_concurrency: _Total
    output_tokens_per_second: _Total
    request_latency: _Successful[_Spread]  # in seconds
    time_to_first_token_ms: _Successful[_Spread]
    inter_token_latency_ms: _Successful[_Spread]  # its "time per output token" includes the first
    prompt_token_count: _Successful[_Mean]
    output_token_count: _Successful[_Spread]


class _Request(Struct, gc=False):
    request_start_time: Figure | None = None
    request_latency: Figure | None = None
    time_to_first_token_ms: Figure | None = None
    output_tokens: Figure | None = None


class _Strategy(Struct):
    type_: str
    max_concurrency: Figure | None = None
    streams: Figure | None = None
    rate: Figure | None = None
    rampup_duration: Figure | None = None


class _Profile(Struct):
    kind: str | None = None
    type_: str | None = None  # in older versions


class _Backend(Struct):
    model: str | None = None
    target: str | None = None


class _Config(Struct):
    strategy: _Strategy
    run_id: str | None = None
    profile: _Profile = field(default_factory=_Profile)
    backend: _Backend = field(default_factory=_Backend)


class _Benchmark(Struct):
    config: _Config
    metrics: _Metrics
    start_time: Figure
    duration: Figure
    warmup_duration: float | None = None
    requests: _Successful[list[_Request] | None] | None = None

    def result(self, source: str) -> Result:
        config, summary = self.config, self._summary()
        return Result(
            source=source,
            tool=TOOL,
            model=config.backend.model,
            figures=summary,
            timings=self._timings(),
            load=known(arrivals=config.strategy.type_ if summary.rate else None),
            series_id=config.run_id,
            target=config.backend.target or "",
        )

    def _summary(self) -> Summary:
        metrics, strategy, counts = self.metrics, self.config.strategy, self.metrics.request_totals
        if counts.incomplete and not counts.successful + counts.errored:
            raise Unusable("a benchmark stopped before any request had ended; give it more time")
        ttft, itl = metrics.time_to_first_token_ms.successful, metrics.inter_token_latency_ms.successful
        latency, lengths = metrics.request_latency.successful, metrics.output_token_count.successful
        # A sweep's rates lie between its two closed loops, and make one curve with them.
        is_sweep = "sweep" in (self.config.profile.kind, self.config.profile.type_)
        rate = strategy.rate if strategy.type_ in _ARRIVALS and not is_sweep else None
        limit = int(strategy.streams or strategy.max_concurrency or 0)
        in_flight = metrics.request_concurrency.total.mean
        # The other strategies' limit is only a cap, and often far above the load.
        has_clients = strategy.type_ in _CLOSED or in_flight >= AT_THE_CAP * limit
        # After a warm-up the queue is already there, so even the quickest request may have waited.
        began_empty = not self.warmup_duration
        return Summary(
            completed=int(counts.successful),
            failed=int(counts.errored),
            duration_s=self.duration,
            output_tokens=counts.successful * lengths.mean,
            input_tokens=counts.successful * metrics.prompt_token_count.successful.mean,
            ttft_ms=ttft.stats(),
            itl_ms=itl.stats(),
            latency_ms=latency.stats(1e3),
            clients=(has_clients and limit) or None,
            rate=rate or None,
            is_paced=bool(strategy.rampup_duration),
            start_s=self.start_time,
            least_ttft_ms=(began_empty and ttft.min) or None,
            least_latency_ms=latency.min * 1e3 if began_empty else None,
            most_latency_ms=latency.max * 1e3,
            least_output_tokens=lengths.min,
            stated_tokens_per_s=metrics.output_tokens_per_second.total.mean,
            stated_in_flight=in_flight,
            stated_decode_ms=itl.mean * max(0.0, lengths.mean - 1),
        )

    def _timings(self) -> list[Timing]:
        """The file also lists those of the warm-up and the cool-down, which its figures leave out."""
        return [
            Timing(start_s, each.time_to_first_token_ms, latency_s * 1e3, each.output_tokens or 0)
            for each in (self.requests and self.requests.successful) or []
            if (start_s := each.request_start_time)
            and (latency_s := each.request_latency)
            and self.start_time - latency_s <= start_s <= self.start_time + self.duration
        ]


class Report(Struct):
    benchmarks: list[_Benchmark]

    def results(self, source: str) -> list[Result | Unusable]:
        found: list[Result | Unusable] = []
        for benchmark in self.benchmarks:
            try:
                found.append(benchmark.result(source))
            except Unusable as error:
                found.append(error)
        return found or [Unusable("it holds no benchmark")]
