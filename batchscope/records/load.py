"""What the load generator was to send, and what it measured: each request, and each level in sum."""

import itertools
import math
from enum import StrEnum

from msgspec import Struct, structs

from batchscope.records.settings import Count, Positive

_FAILING_SHARE = 0.1
RAMP_ROUNDS = 2  # of a request and its pause. A closed loop whose clients take longer to start ramps slowly


class Failure(StrEnum):
    CONNECTION = "connection"
    TIMEOUT = "timeout"
    REFUSED = "refused"  # a 4xx that the request earned: sending it again cannot help
    HTTP_ERROR = "http_error"
    STREAM_ERROR = "stream_error"
    CUT_STREAM = "cut_stream"


class Plan(Struct, frozen=True, kw_only=True):
    """One level's load. It has clients, a rate, or the speed of a trace."""

    level: int
    concurrency: int | None = None
    rate: float | None = None
    speedup: float | None = None
    requests: int | None = None
    duration_s: float | None = None
    stagger_s: float = 0.0
    is_warmup: bool = False
    first_row: int = 0  # of the dataset, counting on through its laps
    opens: "Plan | None" = None  # the level whose conversations this warm-up begins
    added_tokens: int = 0  # what the server adds to a prompt, such as a chat template
    # Of the workers that share the load, this is for one.
    part: int = 0
    parts: int = 1

    def share_of(self, total: int) -> int:
        return len(range(self.part, total, self.parts))


class RequestRecord(Struct, kw_only=True, gc=False):
    level: int  # position in the sweep: a concurrency may be listed twice
    client: int
    start_s: float  # when it was meant to leave
    end_s: float
    chunks_ms: list[float]  # when each chunk with text arrived, from start_s; none if it was not streamed
    input_tokens: int | None
    output_tokens: int
    output_tokens_estimated: bool = False  # the server gave no count
    failure: Failure | None = None
    error: str | None = None
    send_delay_ms: float = 0.0
    input_tokens_estimated: bool = False
    asked_input_tokens: int | None = None
    asked_output_tokens: int | None = None
    resent: bool = False  # the server had closed the connection that it was first written to
    cached_tokens: int | None = None  # of the prompt, by the server's count
    reusable_tokens: int | None = None  # of the prompt, that it had been sent before
    shared_tokens: int = 0  # of those, that other conversations begin with too
    shared_key: int = 0  # tells such beginnings apart
    unstreamed_tokens: int = 0  # of the output: reasoning that the server counted and did not send
    reasoning_chunks: int = 0  # that came before the answer
    conversation: int | None = None
    turn: int | None = None  # from 1
    think_s: float = 0.0  # for which its client then meant to pause

    @property
    def streamed_tokens(self) -> int:
        return self.output_tokens - self.unstreamed_tokens

    @property
    def first_answer_ms(self) -> float | None:
        return next(iter(self.chunks_ms[self.reasoning_chunks :]), None)

    @property
    def gap_scale(self) -> float:
        """Chunks are not tokens. Scaled so, the gaps between them average (last - first) / (tokens - 1)."""
        return (len(self.chunks_ms) - 1) / max(self.streamed_tokens - 1, 1)

    @property
    def gaps_ms(self) -> list[float]:
        scale = self.gap_scale
        return [(after - before) * scale for before, after in itertools.pairwise(self.chunks_ms)]

    @property
    def mean_itl_ms(self) -> float | None:
        if len(self.chunks_ms) < 2 or self.streamed_tokens < 2:
            return None
        return (self.chunks_ms[-1] - self.chunks_ms[0]) / (self.streamed_tokens - 1)


class Stats(Struct, frozen=True):
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    ci95: float | None = None  # half the width of the mean's 95% interval
    p50_ci95: float | None = None
    p90_ci95: float | None = None
    p99_ci95: float | None = None


class Audit(Struct, frozen=True, kw_only=True):
    """How the generator fared. Of several workers, the worst."""

    cpu_cores: float = 0.0
    mean_lag_ms: float = 0.0  # that an event waited for the loop
    max_lag_ms: float = 0.0
    open_files_limit: int | None = None
    connection_limit: int | None = None  # where it was below what the load needed
    workers: int = 1
    lost_workers: int = 0
    delivered_concurrency: float | None = None
    late_share: float | None = None  # of an open loop's requests
    resent: int = 0
    hung: int = 0  # requests that timed out while no client got a token
    gave_up: bool = False  # on a server that had stopped answering
    problems: list[str] = []  # why the level is invalid


class Goodput(Struct, frozen=True, kw_only=True):
    share: float  # of the requests, failed ones included
    requests_per_s: float
    output_tokens_per_s: float
    meets_slo: bool
    share_ci95: float | None = None
    requests_per_s_ci95: float | None = None


class TurnFigures(Struct, frozen=True, kw_only=True):
    """Of the requests that were one of these turns of their conversations."""

    first_turn: int
    last_turn: int
    completed: int
    mean_input_tokens: float
    prefix_hit_rate: float | None
    prefix_hit_ceiling: float | None
    ttft_ms: Stats
    latency_ms: Stats


class Conversations(Struct, frozen=True, kw_only=True):
    count: int  # that had a turn in the level
    live: float  # at once
    turns: list[TurnFigures]
    mean_think_s: float | None = None  # with none counted as longer than the level
    shared_tokens: float = 0.0  # of the mean prompt, in a beginning that most of them have
    # Beside those, the room that keeps none, a twentieth, ... and all of the histories until their use.
    cache_tokens: list[int] = []
    # Shares of the prompts' tokens, missed by turns that found all but the last reply, or only an older turn.
    missed_replies: float | None = None
    missed_turns: float | None = None


def are_failing(failed: int, completed: int) -> bool:
    """So many that the others' figures mean little."""
    return failed > _FAILING_SHARE * (failed + completed)


class Level(Struct, frozen=True, kw_only=True):
    """docs/metrics.md defines each figure."""

    concurrency: Positive
    rate: float | None = None
    speedup: float | None = None
    valid: bool = True
    completed: Count
    failed: Count
    failures: dict[Failure, Count]
    mean_input_tokens: float | None
    input_tokens_estimated: bool = False
    output_tokens: Count
    output_tokens_estimated: bool
    output_tokens_per_s: float
    output_tokens_per_s_ci95: float | None = None
    overall_output_tokens_per_s: float | None = None
    requests_per_s: float | None = None
    effective_batch: float
    effective_batch_estimated: bool = False
    decoding: float | None = None
    peak_batch: int | None = None
    ttft_ms: Stats
    itl_ms: Stats
    latency_ms: Stats
    least_ttft_ms: float | None = None
    goodput: Goodput | None = None
    steady: bool = False
    overloaded: bool = False
    unfinished: bool = False
    start_s: float
    full_load_start_s: float | None = None
    full_load_end_s: float  # when the first client ran out of requests
    end_s: float
    audit: Audit | None = None
    simulated: bool
    capped_rate: float | None = None  # that another tool was asked for, and its limit on clients cut
    first_answer_ms: Stats | None = None  # where replies reason first
    unstreamed_tokens: Count = 0
    prefix_hit_rate: float | None = None
    prefix_hit_ceiling: float | None = None
    thinking: float = 0.0  # the mean number of a closed loop's clients that were pausing
    conversations: Conversations | None = None

    def __post_init__(self) -> None:
        """Equal requests end in waves, which widen the intervals of slices in time but not that of latencies.

        In a closed loop, throughput is the clients' tokens over their latency, so it is as certain as that.
        Mean ITL is the latency after the first token, over the tokens after it. Narrowing here gives a figure
        one interval, wherever the level comes from and is shown.
        """
        latency, ttft, itl, ci95 = self.latency_ms, self.ttft_ms, self.itl_ms, self.output_tokens_per_s_ci95
        if not latency.mean or latency.ci95 is None:
            return
        if ci95 and not (self.rate or self.speedup or self.thinking):
            implied = round(self.output_tokens_per_s * latency.ci95 / latency.mean, 3)
            structs.force_setattr(self, "output_tokens_per_s_ci95", min(ci95, implied))
        streamed = self.output_tokens - self.unstreamed_tokens
        if itl.ci95 and ttft.ci95 is not None and streamed > self.completed > 0:
            implied = round(math.hypot(latency.ci95, ttft.ci95) / (streamed / self.completed - 1), 3)
            structs.force_setattr(self, "itl_ms", structs.replace(itl, ci95=min(itl.ci95, implied)))

    @property
    def sent(self) -> int:
        return self.completed + self.failed

    @property
    def mean_think_s(self) -> float:
        if self.thinking and self.conversations and self.conversations.mean_think_s:
            return self.conversations.mean_think_s
        return self.thinking / self.requests_per_s if self.requests_per_s else 0.0

    @property
    def judged_from_s(self) -> float:
        """The server's samples before it are of a lighter load."""
        if self.full_load_start_s is None or self.rate or self.speedup:
            return (self.overloaded and self.full_load_start_s) or self.start_s
        round_s = (self.latency_ms.mean or 0) / 1e3 + self.mean_think_s
        if self.full_load_start_s - self.start_s <= RAMP_ROUNDS * round_s:
            return self.start_s
        return self.full_load_start_s - round_s * (not self.steady)

    @property
    def usual_hit_rate(self) -> float:
        """Where the server does not count its hits, it is taken to have them all."""
        return (self.prefix_hit_ceiling or 0.0) if self.prefix_hit_rate is None else self.prefix_hit_rate

    @property
    def is_failing(self) -> bool:
        return are_failing(self.failed, self.completed)
