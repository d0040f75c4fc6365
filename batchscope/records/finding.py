"""A diagnosis."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    KV_POOL_EXHAUSTED = "kv_pool_exhausted"
    KV_OVER_RESERVED = "kv_over_reserved"
    PREEMPTION_THRASH = "preemption_thrash"
    BATCH_SIZE_CAP = "batch_size_cap"
    TOKEN_BUDGET_CAP = "token_budget_cap"
    STATIC_BATCHING = "static_batching"
    COMPUTE_SATURATED = "compute_saturated"
    HEALTHY = "healthy"
    UNDETERMINED = "undetermined"


class Confidence(StrEnum):
    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Finding(Struct, frozen=True, kw_only=True):
    cause: Cause
    confidence: Confidence
    summary: str
    basis: str  # how much evidence the confidence rests on
    at: str | None = None  # the file and line of a typical sample
    evidence: list[str]
    ruled_out: list[str] = []
    knob: str | None = None
    fix: str
    confirm: str | None = None
    simulated: bool = False
