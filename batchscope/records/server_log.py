"""A server's log in common terms. What a source lacks is None, never 0."""

from enum import StrEnum

from msgspec import Struct, field

from batchscope.records.choices import Policy


class ServerKind(StrEnum):
    BATCHSCOPE = "batchscope"
    TRITON = "trtllm-triton"


class Sample(Struct, kw_only=True, gc=False):
    """One step. It has no field for why admission stopped: that is the key that the rules are tested by."""

    line: int
    iteration: int | None = None
    time_s: float | None = None
    step_ms: float | None = None
    active: int  # in the engine, scheduled or not
    scheduled: int
    context_requests: int | None = None
    context_tokens: int | None = None
    paused: int | None = None
    kv_blocks_used: int | None = None
    kv_blocks_reserved: int | None = None

    @property
    def kv_blocks_claimed(self) -> int | None:
        if self.kv_blocks_used is None or self.kv_blocks_reserved is None:
            return None
        return self.kv_blocks_used + self.kv_blocks_reserved

    @property
    def tokens(self) -> int | None:
        if self.context_requests is None or self.context_tokens is None:
            return None
        return self.context_tokens + self.scheduled - self.context_requests


class ServerSettings(Struct, kw_only=True):
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    kv_blocks: int | None = None
    kv_blocks_uncapped: int | None = None  # what memory allows; above kv_blocks when a token cap is set
    tokens_per_block: int | None = None
    policy: Policy | None = None
    chunked_prefill: bool | None = None
    pipelined: bool = False  # a step then shows only one of several batches in flight


class ServerLog(Struct, kw_only=True):
    """One start of one server."""

    source: str
    server: ServerKind
    settings: ServerSettings
    counts_queue: bool  # whether `active` includes the requests that queue beyond the batch cap
    simulated: bool = False
    samples: list[Sample] = field(default_factory=list)
