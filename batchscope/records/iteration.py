"""What the built-in engine says about itself: once at start-up, then once a step."""

from enum import StrEnum

from msgspec import Struct

from batchscope.records.choices import Backend, Device, Dtype, Policy, Quant, RmsNorm

ITERATION_LOG_VERSION = 1


class Limit(StrEnum):
    """Why admission stopped in a step."""

    NONE = "none"
    KV_BLOCKS = "kv_blocks"
    BATCH_SIZE = "batch_size"
    TOKEN_BUDGET = "token_budget"
    STATIC_BATCH = "static_batch"


class MemoryBudget(Struct, frozen=True, kw_only=True):
    total_bytes: int
    weights_bytes: int
    step_bytes: int  # kept free for the largest step, and for CUDA graphs
    other_bytes: int  # workspaces, the runtime, other processes
    kv_bytes: int
    kv_fraction: float
    kv_blocks: int
    kv_blocks_uncapped: int  # what kv_fraction alone would have given


class EngineInfo(Struct, frozen=True, kw_only=True):
    """The settings in effect, with every "auto" resolved."""

    model: str
    device: Device
    device_name: str
    simulated: bool
    dtype: Dtype
    vocab_size: int
    max_seq_len: int
    max_num_tokens: int
    max_batch_size: int
    tokens_per_block: int
    policy: Policy
    chunked_prefill: bool
    max_graph_batch_size: int  # 0 without CUDA graphs
    memory: MemoryBudget
    overlap: bool = False
    prefix_cache: bool = False
    quant: Quant = Quant.NONE
    frontend_limit: int = 0  # 0 is no limit
    window_tokens: int | None = None  # blocks further back are freed
    backend: Backend = Backend.NATIVE
    # These are autodeploy's.
    rmsnorm: RmsNorm | None = None
    compile: bool = False
    passes: dict[str, int] = {}  # the sites that each matched


class IterationLogHeader(Struct, frozen=True, kw_only=True):
    batchscope_iteration_log: int
    engine: EngineInfo


class Iteration(Struct, kw_only=True, gc=False):
    """One step. The limits are repeated in each, so that a line pasted alone can be diagnosed."""

    iteration: int
    start_s: float
    step_ms: float
    device_ms: float | None = None  # the device's own time; in the rest of step_ms it waits for the host
    active_requests: int
    scheduled_requests: int
    waiting_requests: int
    context_requests: int
    generation_requests: int
    context_tokens: int
    cached_tokens: int = 0  # of prompts, taken from the prefix cache and not among context_tokens
    paused_requests: int
    kv_blocks_used: int
    kv_blocks_free: int
    kv_blocks_reserved: int  # free, but reserved for scheduled requests
    tokens_per_block: int
    max_batch_size: int
    max_num_tokens: int
    stopped_by: Limit
    graph_batch_size: int | None  # rows of the CUDA graph that ran, padding included
    graph_padding: int = 0
    simulated: bool
