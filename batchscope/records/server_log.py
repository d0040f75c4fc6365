"""What is known of one server, in common terms. What a source lacks is None, never 0."""

from datetime import UTC, datetime
from enum import StrEnum, auto

from msgspec import Struct, field

from batchscope.records.server_settings import ServerSettings

FIRST_DATED_S, LAST_DATED_S = 5e8, 1e11  # smaller times count from a start


class ServerKind(StrEnum):
    BATCHSCOPE = "batchscope"
    TRITON = "trtllm-triton"
    TRTLLM = "trtllm"
    VLLM = "vllm"
    SGLANG = "sglang"
    TGI = "tgi"
    LLAMACPP = "llamacpp"
    OLLAMA = "ollama"
    DYNAMO = "dynamo"
    SGLANG_ROUTER = "sglang-router"
    ANY = "any"  # an unknown server; what clients ask and GPUs show holds for any


class Sample(Struct, kw_only=True, gc=False, omit_defaults=True):
    """One step, or a snapshot of gauges with the rates since the one before.

    It has no field for why admission stopped: that is the key that the diagnosis is tested by.
    """

    line: int
    iteration: int | None = None
    time_s: float | None = None
    scheduled: int
    waiting: int | None = None
    paused: int | None = None  # evictions since the sample before
    swapped: int | None = None  # of those waiting, how many were evicted
    deferred: int | None = None  # of those, how many wait for something other than room
    transferring: int | None = None  # of those, how many wait for their KV to arrive or leave
    transfer_ms: float | None = None  # that one such move takes
    kv_usage: float | None = None  # the share of the pool that is written
    kv_reserved: float | None = None  # the share that is reserved but not written
    kv_claimed_tokens: int | None = None  # the most that the batch may come to write
    graph: bool | None = None  # whether a CUDA graph ran
    accepted_length: float | None = None  # tokens that a request gains in a step, with speculation
    # A step's own figures.
    tokens: int | None = None
    context_requests: int | None = None
    context_tokens: int | None = None
    cached_tokens: int | None = None  # of its prompts, beside those that it computed
    step_ms: float | None = None
    device_ms: float | None = None
    micro_batch: int | None = None
    # A snapshot's.
    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    mean_step_tokens: float | None = None
    hit_rate: float | None = None  # of the prefix cache
    looked_up_tokens: float | None = None  # that the rate is of, where it is from counters
    frontend_cores: float | None = None
    steps: int = 1  # that it stands for, in a log whose other lines are single steps
    # The means of what the server timed since the snapshot before.
    ttft_ms: float | None = None
    itl_ms: float | None = None
    latency_ms: float | None = None
    requests_per_s: float | None = None  # that ended

    @property
    def active(self) -> int:
        return self.scheduled + (self.waiting or 0)

    @property
    def generating(self) -> int:
        return max(0, self.scheduled - (self.context_requests or 0))


class EventKind(StrEnum):
    EVICTED = auto()
    POOL_FULL = auto()
    BUDGET_FULL = auto()
    FRONTEND_FULL = auto()
    PROMPT_REDONE = auto()  # though its start had been computed before
    HANG = auto()
    CRASH = auto()


class Event(Struct, kw_only=True, gc=False):
    """A warning, or a counter's total since the start."""

    kind: EventKind
    line: int
    count: int = 1
    finished: int | None = None  # requests that ended over the same time


class Role(StrEnum):
    FRONTEND = auto()
    ENGINE = auto()
    WHOLE = auto()  # spans the front end and the engine


class Stage(Struct, kw_only=True):
    """A part of a request's path, with its times summed over all requests."""

    name: str
    role: Role
    line: int
    knob: str | None = None  # sets how many requests it handles at once
    queue_s: float | None = None
    total_s: float | None = None  # queueing included
    pending: int | None = None
    requests: int | None = None


POWER_CAP = "its power cap"


class GpuSample(Struct, kw_only=True, gc=False, omit_defaults=True):
    place: str  # file:line
    gpu: str = ""
    busy_share: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    slowed_by: str | None = None  # as the driver reports
    time_s: float | None = None
    pod: str | None = None  # that uses it
    uuid: str | None = None
    nodes: tuple[str, ...] = ()  # its machine's names


class Worker(Struct, kw_only=True):
    """A replica as its router sees it, summed over the scrapes at which it was healthy."""

    line: int
    scrapes: int = 0
    requests: int = 0
    in_flight: int | None = None
    is_healthy: bool = True  # at the last scrape


class Router(Struct, kw_only=True):
    server: ServerKind
    source: str
    policy: str | None = None
    workers: dict[str, Worker] = field(default_factory=dict)  # by URL


class Histogram(Struct, kw_only=True):
    """Of requests' times. Row n counts those up to each bound, between times_s[n] and times_s[n + 1]."""

    bounds_s: list[float]
    times_s: list[float]
    counts: list[list[float]]


class Life(Struct, frozen=True):
    """An idle server logs nothing, so only its start and its end show when it was up."""

    started_s: float
    ready_s: float
    stopped_s: float | None = None


class ServerLog(Struct, kw_only=True):
    """One start of one engine, or settings with no observation."""

    source: str
    server: ServerKind
    engine: str = ""  # tells it from others in the same source
    settings: ServerSettings = field(default_factory=ServerSettings)
    counts_queue: bool = True  # whether `waiting` includes the requests that queue beyond the batch cap
    is_scraped: bool = False
    partial: bool = False  # the counts are pieced together from requests' own lines, so they may be low
    simulated: bool = False
    samples: list[Sample] = field(default_factory=list)
    thinning: int = 1  # how many logged samples each kept one stands for
    recent: list[Sample] = field(default_factory=list)  # the last samples, never thinned
    spikes: list[Sample] = field(default_factory=list)  # the extremes of those that thinning dropped
    spread: list[Sample] = field(default_factory=list)  # of a thinned log, single samples at random gaps
    events: list[Event] = field(default_factory=list)
    stages: dict[str, Stage] = field(default_factory=dict)
    gpus: list[GpuSample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    replica: str = ""  # its name, the same in all its starts and sources
    life: Life | None = None
    router: Router | None = None
    histograms: dict[str, Histogram] = field(default_factory=dict)
    continues: str | None = None  # the first file with scrapes of this process, if that is another
    reversed_lines: int = 0  # so many of the file's first lines were newest first, and are numbered backwards

    @property
    def is_observed(self) -> bool:
        return bool(self.samples or self.events or self.stages)

    def line_in_file(self, line: int) -> int:
        return _line_in_file(line, self.reversed_lines)

    def place(self, line: int) -> str:
        return place(self.source, line, self.reversed_lines)


def place(source: str, line: int, reversed_lines: int) -> str:
    """A series over time has no lines, so its Unix times stand in for them."""
    if FIRST_DATED_S <= line < LAST_DATED_S:
        return f"{source} at {datetime.fromtimestamp(line, UTC):%m-%d %H:%M:%S}"
    return f"{source}:{_line_in_file(line, reversed_lines)}"


def _line_in_file(line: int, reversed_lines: int) -> int:
    return reversed_lines + 1 - line if 0 < line <= reversed_lines else line
