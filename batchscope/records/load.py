"""What the load generator measured: each request, and each level in sum."""

from enum import StrEnum

from msgspec import Struct


class Failure(StrEnum):
    CONNECTION = "connection"
    TIMEOUT = "timeout"
    REFUSED = "refused"  # a 4xx that the request earned: sending it again cannot help
    HTTP_ERROR = "http_error"
    STREAM_ERROR = "stream_error"


class RequestRecord(Struct, kw_only=True, gc=False):
    level: int  # position in the sweep: a concurrency may be listed twice
    client: int
    start_s: float
    end_s: float
    chunks_ms: list[float]  # when each chunk with text arrived, from start_s
    input_tokens: int | None
    output_tokens: int
    output_tokens_estimated: bool = False  # the server gave no count, so events were counted
    failure: Failure | None = None
    error: str | None = None


class Stats(Struct, frozen=True):
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None


class Level(Struct, frozen=True, kw_only=True):
    concurrency: int
    completed: int
    failed: int
    failures: dict[Failure, int]
    mean_input_tokens: float | None
    output_tokens: int
    output_tokens_estimated: bool
    output_tokens_per_s: float
    effective_batch: float
    ttft_ms: Stats
    itl_ms: Stats
    latency_ms: Stats
    start_s: float
    full_load_end_s: float  # when the first client ran out of requests
    end_s: float
    simulated: bool
