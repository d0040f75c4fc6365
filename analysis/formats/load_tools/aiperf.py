"""AIPerf's summary, profile_export_aiperf.json."""

from pathlib import PurePath

from msgspec import Struct, field

from batchscope.analysis.formats.load_tools.result import Figure, Result, clock_s, known, stats
from batchscope.analysis.formats.load_tools.summary import Summary, Unusable
from batchscope.records.load import Stats

TOOL = "AIPerf"
SIGNS = (rb'"aiperf_version"\s*:|"benchmark_duration"\s*:\s*\{',)
_ARRIVALS = ("poisson", "constant", "gamma")


class _Metric(Struct):
    avg: Figure | None = None
    p50: Figure | None = None
    p90: Figure | None = None
    p99: Figure | None = None
    min: Figure | None = None
    max: Figure | None = None

    @property
    def stats(self) -> Stats:
        return stats(self.avg, self.p50, self.p90, self.p99)


class _Phase(Struct):
    name: str = ""
    kind: str = "profiling"
    exclude_from_results: bool = False
    type: str = "concurrency"
    concurrency: Figure | None = None
    rate: Figure | None = None
    concurrency_ramp: object = None
    prefill_concurrency: object = None

    @property
    def is_measured(self) -> bool:
        return not self.exclude_from_results and "warmup" not in (self.kind, self.name)


class _Loadgen(Struct):
    """Where versions that have no phases keep the load."""

    concurrency: Figure | None = None
    request_rate: Figure | None = None
    arrival_pattern: str | None = None
    request_rate_mode: str | None = None
    concurrency_ramp_duration: object = None
    prefill_concurrency: object = None

    @property
    def phase(self) -> _Phase:
        arrivals = self.arrival_pattern or self.request_rate_mode or "poisson"
        return _Phase(
            type=arrivals if self.request_rate else "concurrency",
            concurrency=self.concurrency,
            rate=self.request_rate,
            concurrency_ramp=self.concurrency_ramp_duration,
            prefill_concurrency=self.prefill_concurrency,
        )


class _Named(Struct):
    name: str


class _Models(Struct):
    items: list[_Named] = []


class _Endpoint(Struct):
    type: str | None = None
    urls: list[str] = []
    url: str | None = None
    model_names: list[str] = []


class _Dataset(Struct):
    type: str | None = None
    turn_delay: object = None


class _Conversation(Struct):
    turn: object = None


class _Input(Struct):
    file: object = None
    conversation: _Conversation = field(default_factory=_Conversation)


class _Config(Struct):
    models: _Models = field(default_factory=_Models)
    endpoint: _Endpoint = field(default_factory=_Endpoint)
    datasets: list[_Dataset] = []
    phases: list[_Phase] = []
    loadgen: _Loadgen = field(default_factory=_Loadgen)
    input: _Input = field(default_factory=_Input)

    @property
    def may_pause(self) -> bool:
        """Between a conversation's turns, or as a dataset of the user's says."""
        is_scripted = any(each.turn_delay or each.type == "file" for each in self.datasets)
        return is_scripted or bool(self.input.file or self.input.conversation.turn)


class Report(Struct, kw_only=True):
    input_config: _Config
    start_time: str | None = None
    request_count: _Metric | None = None  # of those that succeeded
    error_request_count: _Metric | None = None
    benchmark_duration: _Metric | None = None
    output_token_throughput: _Metric | None = None
    input_sequence_length: _Metric | None = None
    output_sequence_length: _Metric | None = None  # reasoning included
    request_latency: _Metric | None = None
    time_to_first_token: _Metric | None = None
    inter_token_latency: _Metric | None = None
    credit_to_start_latency: _Metric | None = None

    def results(self, source: str) -> list[Result]:
        if (phase := self._phase(source)) is None:
            return []
        config, completed = self.input_config, int(_mean(self.request_count))
        ttft, itl = self.time_to_first_token or _Metric(), self.inter_token_latency or _Metric()
        latency, lengths = self.request_latency or _Metric(), self.output_sequence_length or _Metric()
        is_open = phase.type in _ARRIVALS
        is_steady = is_open or phase.type == "concurrency"  # and not a trace, or users who think
        summary = Summary(
            completed=completed,
            failed=int(_mean(self.error_request_count)),
            duration_s=_mean(self.benchmark_duration),
            output_tokens=completed * _mean(lengths),
            input_tokens=completed * _mean(self.input_sequence_length),
            ttft_ms=ttft.stats,
            itl_ms=itl.stats,
            latency_ms=latency.stats,
            clients=(is_steady and int(phase.concurrency or 0)) or None,
            rate=(is_open and phase.rate) or None,
            is_paced=bool(phase.concurrency_ramp or phase.prefill_concurrency or config.may_pause),
            send_delay_ms=_mean(self.credit_to_start_latency),
            start_s=clock_s(self.start_time),
            least_ttft_ms=ttft.min,
            least_latency_ms=latency.min,
            most_latency_ms=latency.max,
            least_output_tokens=lengths.min,
            stated_tokens_per_s=_mean(self.output_token_throughput),
        )
        endpoint = config.endpoint
        models = [model.name for model in config.models.items] or endpoint.model_names
        return [
            Result(
                source=source,
                tool=TOOL,
                model=", ".join(models) or None,
                figures=summary,
                load=known(arrivals=phase.type if is_open else None),
                target=f"{endpoint.type} {endpoint.urls or endpoint.url}",
            )
        ]

    def _phase(self, source: str) -> _Phase | None:
        """None for a warm-up. A phase's own summary holds the whole config: only its folder names it."""
        phases = self.input_config.phases or [self.input_config.loadgen.phase]
        folder = PurePath(source).parent
        if folder.parent.name == "phases" and (own := [each for each in phases if each.name == folder.name]):
            return own[0] if own[0].is_measured else None
        measured = [phase for phase in phases if phase.is_measured]
        if len(measured) > 1:
            raise Unusable(f"it sums {len(measured)} loads; the phases/ folder beside it has each one's own")
        return measured[0] if measured else None


def _mean(metric: _Metric | None) -> float:
    return (metric.avg or 0.0) if metric else 0.0
