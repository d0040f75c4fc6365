"""What is told of a fleet beside its findings. A figure that no source shows is None."""

from msgspec import Struct

from batchscope.records.finding import Cause


class ReplicaRow(Struct, frozen=True, kw_only=True):
    """Its means under the load that was judged."""

    name: str
    sources: list[str]
    phase: str | None = None
    running: float | None = None
    waiting: float | None = None
    output_tokens_per_s: float | None = None
    step_ms: float | None = None
    kv_usage: float | None = None
    prefix_hit_rate: float | None = None
    routed_requests: int | None = None  # as its router counts them
    is_healthy: bool | None = None  # in its router's eyes
    settings: dict[str, str] = {}  # those that differ among the replicas
    causes: list[Cause] = []


class Wait(Struct, frozen=True):
    """As the server timed it. The percentiles are interpolated between a histogram's bounds."""

    mean: float | None = None
    p50: float | None = None
    p99: float | None = None


class Episode(Struct, frozen=True, kw_only=True):
    start: str
    end: str
    start_s: float
    end_s: float
    cause: Cause
    replicas: list[str]
    running: float | None = None  # in those replicas together
    waiting: float | None = None
    ttft_ms: Wait = Wait()
    itl_ms: Wait = Wait()
    latency_ms: Wait = Wait()
