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
    FRONTEND_SERIALIZED = "frontend_serialized"
    CLIENT_LIMITED = "client_limited"
    PREFILL_INTERFERENCE = "prefill_interference"
    HOST_BOUND = "host_bound"
    PREFIX_CACHE_MISSED = "prefix_cache_missed"
    REPLICA_IMBALANCE = "replica_imbalance"
    SPECULATION_WASTED = "speculation_wasted"
    ADAPTER_CAP = "adapter_cap"
    WEIGHTS_OFFLOADED = "weights_offloaded"
    KV_TRANSFER_BOUND = "kv_transfer_bound"
    INTERCONNECT_BOUND = "interconnect_bound"
    DEVICE_THROTTLED = "device_throttled"
    COMPUTE_SATURATED = "compute_saturated"
    ENGINE_STALLED = "engine_stalled"
    HEALTHY = "healthy"
    UNDETERMINED = "undetermined"


class Confidence(StrEnum):
    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Span(Struct, frozen=True, kw_only=True):
    """A stretch of a log. The times are as the log wrote them, and null if it has none."""

    first_line: int
    last_line: int
    start: str | None
    end: str | None
    start_s: float | None = None  # Unix time, where the log has dates
    end_s: float | None = None
    replicas: list[str] = []  # where there are several


class NextLimit(Struct, frozen=True, kw_only=True):
    cause: Cause
    requests: int | None  # about how many can run before it binds
    knob: str | None
    summary: str


class Range(Struct, frozen=True):
    low: float
    high: float
    best: float | None = None  # the likeliest; findings stored by the first release have none


class PredictedPoint(Range, frozen=True, kw_only=True):
    """In output tokens/s."""

    concurrency: int


class Prediction(Struct, frozen=True, kw_only=True):
    """An estimate of what the fix gives. It has either its ranges or `missing`."""

    summary: str
    throughput_ratio: Range | None = None  # after the fix, over now
    output_tokens_per_s: Range | None = None
    latency_ratio: Range | None = None  # of the means; null under more arrivals than it will then serve
    ttft_ratio: Range | None = None
    itl_ratio: Range | None = None
    stall_ms: Range | None = None  # the longest pause between tokens, where that is what the fix is for
    curve: list[PredictedPoint] = []  # at rising loads, up to this one; for a fix that lets more run
    assumptions: list[str] = []
    no_gain_from: list[str] = []  # knobs whose rise alone changes nothing
    missing: str | None = None


class Change(Struct, frozen=True, kw_only=True):
    """A fix, as the server spells it: flags, VARIABLES, or keys of a file."""

    set: dict[str, str | None] = {}  # a switch has no value
    remove: list[str] = []
    where: str | None = None  # the file or the command, unless it is the one that launches the server


class Part(Struct, frozen=True):
    """Of the time that the server spends on a token."""

    part: str
    share: float


class CardLimit(Struct, frozen=True, kw_only=True):
    """An estimate of the most that any server could get from the card under this load."""

    output_tokens_per_s: float
    share: float  # of it that was reached
    summary: str


class PrefixCache(Struct, frozen=True, kw_only=True):
    """Shares of the prompts' tokens. The four reasons are estimates, and add up to what was missed."""

    hit_rate: float
    ceiling: float
    cache_off: float
    eviction: float
    routing: float
    changed: float
    live_conversations: float
    cliff_conversations: float | None  # with more, the pools lose a tenth of the histories
    summary: str


class Finding(Struct, frozen=True, kw_only=True):
    cause: Cause
    confidence: Confidence
    summary: str
    basis: str  # how much evidence the confidence rests on
    at: str | None = None  # the file and line of a typical sample
    server: str | None = None
    replica: str | None = None  # where there are several, and it does not hold on all
    replicas: list[str] = []  # all on which it held
    time_share: float | None = None  # of the busy time, in a log long enough to be judged in parts
    spans: list[Span] = []
    evidence: list[str]
    warnings: list[str] = []  # the part of the evidence that is about the input itself
    ruled_out: list[str] = []
    knob: str | None = None
    value: int | None = None  # for the knob, where arithmetic gives one
    fix: str
    change: Change | None = None  # the first thing that `fix` advises, if that is a setting of the server
    command: str | None = None  # the launch command that was read, with that change
    predicted_gain: Prediction | None = None
    confirm: str | None = None
    next_limit: NextLimit | None = None
    breakdown: list[Part] = []  # the first finding of a load has it
    card_limit: CardLimit | None = None
    prefix_cache: PrefixCache | None = None  # under a sweep of conversations
    simulated: bool = False
