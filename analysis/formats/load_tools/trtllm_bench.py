"""What trtllm-bench writes with --report_json."""

from msgspec import Struct, field

from batchscope.analysis.formats.load_tools.result import Figure, Result, known, stats
from batchscope.analysis.formats.load_tools.summary import Summary
from batchscope.records.choices import Policy
from batchscope.records.server_log import ServerKind

TOOL = "trtllm-bench"
SIGNS = (rb'"world_info"\s*:\s*\{|"avg_(?:request_latency_ms|num_concurrent_requests)"\s*:',)
_FROM_THE_START = 0.98  # a request that took this share of the run was sent when the run began


class _Breakdown(Struct):
    p50: Figure | None = None
    p90: Figure | None = None
    p99: Figure | None = None
    minimum: Figure | None = None
    maximum: Figure | None = None


class _Performance(Struct):
    total_latency_ms: Figure
    avg_request_latency_ms: Figure
    request_latency_percentiles_ms: _Breakdown = field(default_factory=_Breakdown)


class _Streaming(Struct):
    avg_ttft_ms: Figure | None = None
    avg_tpot_ms: Figure | None = None
    ttft_percentiles: _Breakdown = field(default_factory=_Breakdown)
    tpot_percentiles: _Breakdown = field(default_factory=_Breakdown)


class _Requests(Struct):
    num_requests: Figure
    avg_output_length: Figure
    avg_input_length: Figure = 0


class _World(Struct):
    tp_size: int | None = None
    pp_size: int | None = None
    max_batch_size: Figure | None = None
    max_num_tokens: Figure | None = None
    scheduling_policy: str | None = None
    kv_cache_percentage: Figure | None = None


class _Engine(Struct):
    model: str | None = None
    version: str | None = None
    backend: str | None = None
    dtype: str | None = None
    quantization: str | None = None


class Report(Struct, kw_only=True):
    performance: _Performance
    request_info: _Requests
    streaming_metrics: _Streaming | None = None
    world_info: _World = field(default_factory=_World)
    engine: _Engine = field(default_factory=_Engine)

    def results(self, source: str) -> list[Result]:
        overall, requests, world, engine = self.performance, self.request_info, self.world_info, self.engine
        streamed, count = self.streaming_metrics or _Streaming(), int(requests.num_requests)
        latency = overall.request_latency_percentiles_ms
        ttft, tpot = streamed.ttft_percentiles, streamed.tpot_percentiles
        max_batch_size = int(world.max_batch_size or 0) or None
        # Ranks that each take their own requests may each run a full batch.
        is_one_batch = (world.tp_size or 1) * (world.pp_size or 1) == 1
        summary = Summary(
            completed=count,
            failed=0,
            duration_s=overall.total_latency_ms / 1e3,
            output_tokens=count * requests.avg_output_length,
            input_tokens=count * requests.avg_input_length,
            ttft_ms=stats(streamed.avg_ttft_ms, ttft.p50, ttft.p90, ttft.p99),
            itl_ms=stats(streamed.avg_tpot_ms, tpot.p50, tpot.p90, tpot.p99),
            latency_ms=stats(overall.avg_request_latency_ms, latency.p50, latency.p90, latency.p99),
            # The report does not hold --concurrency.
            clients=count if (latency.maximum or 0) >= _FROM_THE_START * overall.total_latency_ms else None,
            least_ttft_ms=ttft.minimum or None,
            max_batch_size=max_batch_size if is_one_batch else None,
        )
        policy, share = (world.scheduling_policy or "").rpartition(".")[2].lower(), world.kv_cache_percentage
        server = known(
            max_batch_size=max_batch_size,
            max_num_tokens=int(world.max_num_tokens or 0) or None,
            policy=policy if policy in set(Policy) else None,
            kv_fraction=(share / 100 if share > 1 else share) if share else None,
            tp_size=world.tp_size,
            pp_size=world.pp_size,
            backend=engine.backend,
            dtype=engine.dtype,
            quant=engine.quantization,
            server_version=engine.version,
        )
        kind = ServerKind.TRTLLM
        return [
            Result(
                source=source, tool=TOOL, model=engine.model, figures=summary, server=server, server_kind=kind
            )
        ]
