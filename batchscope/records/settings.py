"""What a user can set. A field's name is its key in a scenario and, with dashes, its flag."""

import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from batchscope.records.choices import (
    Arrivals,
    Backend,
    Device,
    DriverKind,
    Dtype,
    Policy,
    Quant,
    RmsNorm,
    Search,
    WireProtocol,
)
from batchscope.records.slo import Slo

Positive = Annotated[int, Meta(ge=1, le=2**40)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
MOST_CLIENTS = 50_000
Clients = Annotated[int, Meta(ge=1, le=MOST_CLIENTS)]
Factor = Annotated[float, Meta(gt=0, le=1e6)]
Length = Annotated[int, Meta(ge=1, le=10_000_000)]


class EngineSettings(Struct, frozen=True, kw_only=True):
    device: Device = Device.AUTO
    model: str | None = None
    profile: str = "h100"
    random_weights: bool = False
    backend: Backend = Backend.AUTO
    rmsnorm: RmsNorm | None = None  # None is triton on a GPU, and torch on a CPU
    compile: bool = False
    dump_graph: str | None = None
    trust_remote_code: bool = False
    dtype: Dtype = Dtype.AUTO
    quant: Quant = Quant.NONE
    max_num_tokens: Positive = 8192
    max_batch_size: Positive = 2048
    max_kv_tokens: Count = 0  # 0 is no cap, so that a flag can lift a scenario's
    kv_fraction: Annotated[float, Meta(gt=0, lt=1)] | None = None
    tokens_per_block: Annotated[int, Meta(ge=1, le=4096)] = 32
    policy: Policy = Policy.GUARANTEED_NO_EVICT
    chunked_prefill: bool = True
    overlap: bool | None = None  # None is on, except on a CPU, where the host is the device
    cuda_graphs: bool = True
    fusion: bool = True
    prefix_cache: bool = True
    # Faults to reproduce. Each is off at 0.
    frontend_limit: Count = 0
    host_ms: Annotated[float, Meta(ge=0, le=60_000)] = 0.0
    stall_after: Count = 0

    @property
    def files(self) -> list[Path]:
        """Those that the engine may read. A shipped profile or a hub's model is none."""
        named = [Path(name) for name in (self.profile, self.model) if name and os.path.exists(name)]  # noqa: PTH110 - Path.exists raises on a long name
        within = (sorted(path.iterdir()) if path.is_dir() else [path] for path in named)
        return [file for files in within for file in files if file.is_file()]


class LoadSettings(Struct, frozen=True, kw_only=True):
    """None means "choose for the server and the level"."""

    # The levels: at most one of these three.
    concurrency: Annotated[tuple[Clients, ...], Meta(min_length=1)] | None = None
    rate: Annotated[tuple[Factor, ...], Meta(min_length=1)] | None = None
    speedup: Annotated[tuple[Factor, ...], Meta(min_length=1)] | None = None
    arrivals: Arrivals = Arrivals.POISSON
    burst_size: Annotated[float, Meta(ge=1, le=1e6)] = 8
    search: Search | None = None
    slo: str | None = None
    requests: Positive | None = None
    warmup: Count | None = None
    duration_s: Seconds | None = field(default=None, name="duration")
    stagger_s: Annotated[float, Meta(ge=0, le=1e9)] | None = field(default=None, name="stagger")
    # The target.
    url: str | None = None
    protocol: WireProtocol | None = None
    model: str | None = None
    stream: bool = True
    timeout_s: Seconds = field(default=600.0, name="timeout")
    stall_timeout_s: Seconds | None = field(default=None, name="stall_timeout")
    api_key_env: str | None = None
    header: tuple[str, ...] = ()
    extra_body: dict[str, Any] = {}
    ca_file: str | None = None
    metrics_url: str | tuple[str, ...] | None = None  # one for each replica
    server_log: str | tuple[str, ...] | None = None
    # The requests. A length is a count, or a distribution in words.
    isl: Length | str | None = None
    osl: Length | str | None = None
    prefix_tokens: Annotated[int, Meta(ge=0, le=10_000_000)] = 0
    prefixes: Positive = 1
    turns: Annotated[int, Meta(ge=1, le=10_000)] | str | None = None
    think_time: Annotated[float, Meta(ge=0, lt=1e6)] | str | None = None  # in seconds
    session_header: str | None = None
    dataset: str | None = None
    tokenizer: str | None = None
    seed: Count | None = None
    reuse_prompts: bool = False
    # The generator.
    max_connections: Positive | None = None
    driver: DriverKind = DriverKind.ASYNCIO
    processes: Annotated[int, Meta(ge=1, le=1024)] | None = None

    def __post_init__(self) -> None:
        for name in ("metrics_url", "server_log"):
            if len(given := _each(getattr(self, name))) < 2:  # so that one is stored as text
                structs.force_setattr(self, name, next(iter(given), None))

    @property
    def metrics_urls(self) -> tuple[str, ...]:
        return _each(self.metrics_url)

    @property
    def server_logs(self) -> tuple[str, ...]:
        return _each(self.server_log)

    @property
    def objective(self) -> Slo | None:
        return Slo.parse(self.slo) if self.slo else None


def _each(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, [given] if isinstance(given, str) else given or ())))


class Scenario(Struct, frozen=True, kw_only=True):
    """One sweep, as a scenario file and a run folder store it."""

    description: str = ""
    load: LoadSettings = field(default_factory=LoadSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
