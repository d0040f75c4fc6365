"""What `diagnose bench` measures. docs/engine.md defines each figure."""

from typing import Literal

from msgspec import Struct

from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Level
from batchscope.records.settings import Factor


class Served(Struct, gc=False):
    """One request of a run."""

    input_tokens: int
    start_s: float
    tokens: list[int] = []
    times_s: list[float] = []  # when each token reached the host


class PeakRates(Struct, frozen=True):
    memory_tb_per_s: Factor
    matmul_tflop_per_s: Factor


class Bound(Struct, frozen=True, kw_only=True):
    """An estimate of the most that any schedule could get from this device for these requests."""

    output_tokens_per_s: float
    bound_by: Literal["memory", "matmuls"]
    ceilings: PeakRates


class Performance(Struct, frozen=True, kw_only=True):
    """This and the next two have the keys of trtllm-bench's report."""

    request_throughput_req_s: float
    system_output_throughput_tok_s: float
    system_total_throughput_tok_s: float
    total_latency_ms: float
    avg_request_latency_ms: float
    output_throughput_per_user_tok_s: float
    output_throughput_per_gpu_tok_s: float
    request_latency_percentiles_ms: dict[str, float]


class StreamingMetrics(Struct, frozen=True, kw_only=True):
    avg_ttft_ms: float
    avg_tpot_ms: float
    token_output_speed_tok_s: float
    ttft_percentiles: dict[str, float]
    tpot_percentiles: dict[str, float]


class RequestInfo(Struct, frozen=True, kw_only=True):
    num_requests: int
    avg_input_length: float
    avg_output_length: float
    avg_num_concurrent_requests: float


class StepTotals(Struct, frozen=True, kw_only=True):
    count: int
    graphed: int
    device_busy_share: float
    cached_tokens: int
    paused_requests: int


class BenchRun(Level, frozen=True, kw_only=True):
    label: str  # the settings that set it apart in a comparison
    settings: EngineInfo
    performance: Performance
    streaming_metrics: StreamingMetrics
    request_info: RequestInfo
    steps: StepTotals
    limit: Bound | None
    share_of_limit: float | None
