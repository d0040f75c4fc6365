"""What `diagnose plan` is asked, and what it answers. docs/plan.md defines each key."""

from typing import Annotated

from msgspec import Meta, Struct

from batchscope.records.finding import Cause, Range
from batchscope.records.load import Stats
from batchscope.records.settings import Length, Positive

Share = Annotated[float, Meta(ge=0, le=1)]


class PlanSettings(Struct, frozen=True, kw_only=True):
    """The flags other than the load's."""

    model: str | None = None
    gpu: str | None = None
    tp: Positive | None = None
    quant: str | None = None
    kv_dtype: str | None = None
    expert_parallel: bool = False
    dp_attention: bool = False
    replicas: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    max_batch_size: Positive | None = None
    max_num_tokens: Positive | None = None
    prefix_hit_rate: Share | None = None
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    acceptance: Share | None = None
    price: str | float | None = None
    headroom: Annotated[float, Meta(ge=0, le=10)] = 0.25
    measured: tuple[str, ...] = ()
    measured_model: str | None = None
    measured_gpu: str | None = None
    measured_tp: Positive | None = None
    measured_quant: str | None = None
    measured_isl: Length | None = None
    measured_osl: Length | None = None


class PlannedLevel(Struct, frozen=True, kw_only=True):
    """A level's keys, of a load that was never sent. Under overload the waits have no bound, and are null."""

    concurrency: int | None
    rate: float | None
    completed: int = 0
    failed: int = 0
    output_tokens: int = 0
    output_tokens_per_s: float
    requests_per_s: float
    effective_batch: float
    ttft_ms: Stats
    itl_ms: Stats
    latency_ms: Stats
    prefix_hit_rate: float
    overloaded: bool
    limit: Cause
    slo_share: float | None
    cost_per_million_output_tokens: float | None
    ranges: dict[str, Range]  # of throughput, and of the mean times

    def mean_of(self, name: str) -> float | None:
        figure: Stats | float = getattr(self, name)
        return figure.mean if isinstance(figure, Stats) else figure


class Plan(Struct, frozen=True, kw_only=True):
    gpu: str
    checked: bool  # predictions for this card have been held against measurements
    tp: int
    replicas: int
    gpus: int
    cost_per_hour: float | None = None
    cost_per_million_output_tokens: float | None = None
    weights_gib: float  # on each GPU
    kv_bytes_per_request: int  # over a replica's GPUs, of the mean request at its end
    kv_requests: int  # that a replica's pool holds
    launch: dict[str, str]  # by server, for each replica
    # Of a search.
    least_replicas: int | None = None  # if the model is as far off as it is one time in ten
    most_replicas: int | None = None  # null if the SLO is then missed at any rate
    most_rate: float | None = None
    bound: str | None = None  # of the SLO, that fails beyond that rate
    limit: Cause | None = None  # that binds there
    level: PlannedLevel | None = None  # at the rate asked for


class Rejected(Struct, frozen=True, kw_only=True):
    gpu: str
    reason: str


class PlanResult(Struct, frozen=True, kw_only=True):
    model: str
    quant: str
    kv_dtype: str
    load: str
    deployment: Plan | None = None
    levels: list[PlannedLevel] = []
    plans: list[Plan] = []  # the cheapest first
    rejected: list[Rejected] = []
    measured: list[str] = []  # how the fit meets each measurement
    notes: list[str] = []
    estimated: bool = True
