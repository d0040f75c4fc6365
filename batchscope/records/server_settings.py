"""A server's limits in common terms, and where each value came from."""

from enum import IntEnum
from typing import Self

from msgspec import Struct, field, structs

from batchscope.records.choices import Policy, Precision


class Precedence(IntEnum):
    """A higher one overrides a lower one."""

    DEFAULT = 0
    ASKED = 1
    LOGGED = 2


class Origin(Struct, frozen=True):
    place: str  # file:line
    precedence: Precedence = field(name="authority")
    remark: str | None = None  # replaces the usual words before the place

    def describe(self) -> str:
        usual = "logged at" if self.precedence is Precedence.LOGGED else "set at"
        return f"{self.remark or usual} {self.place}"


class CommandLine(Struct, frozen=True, kw_only=True):
    """Each word is quoted for a shell. What may be a secret is replaced by a variable."""

    wrapper: tuple[str, ...]  # variables, and whatever runs the program
    arguments: tuple[str, ...]  # from the program on


class ServerSettings(Struct, kw_only=True, omit_defaults=True):
    version: tuple[int, ...] | None = None
    launched: bool | None = None  # all the options were seen, so one that is missing has its default
    engine_built: bool | None = None  # the same for a TensorRT engine's build
    command: CommandLine | None = None  # that launches the server or, for Triton, builds its engine
    model: str | None = None  # only a name that perf/models.yaml has, as others may be private
    model_digest: int | None = None  # tells any two models apart
    port: int | None = None
    card: str | None = None  # likewise, of perf/cards.yaml
    device_gib: int | None = None  # rounded down
    tp: int | None = None
    precision: Precision | None = None
    kv_precision: Precision | None = None
    prefix_cache: bool | None = None
    replicas: int | None = None  # data-parallel engines, which share the clients
    attention_ranks: int | None = None  # which divide the limits on the batch among them
    dp_attention: bool | None = None  # the data-parallel engines are such ranks
    max_batch_size: int | None = None
    running_cap: int | None = None  # a second limit on the batch
    uncapped_batch_size: int | None = None  # the first, where the second is the lower
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    max_input_len: int | None = None
    kv_tokens: int | None = None  # the pool as allocated
    kv_blocks: int | None = None
    kv_blocks_uncapped: int | None = None  # what memory allows; above kv_blocks when a cap is set
    kv_token_cap: int | None = None
    kv_block_cap: int | None = None
    kv_sized_in_bytes: bool | None = None  # so the fraction has no effect
    kv_shared_by_slots: bool | None = None
    fullest_pool: str | None = None  # of a hybrid model's, unless it is that of whole contexts
    kv_fraction: float | None = None
    tokens_per_block: int | None = None
    policy: Policy | None = None
    chunked_prefill: bool | None = None
    cuda_graphs: bool | None = None
    graphs_off_by: str | None = None  # the option, where a server has several
    graph_size_option: str | None = None
    max_graph_batch_size: int | None = None
    graph_sizes: tuple[int, ...] | None = None
    graph_padding: bool | None = None
    overlap: bool | None = None
    speculative: bool | None = None
    draft_tokens: int | None = None  # that a generating request adds to each step
    speculation_by: str | None = None  # the option
    lora: bool | None = None
    max_adapters: int | None = None  # in one batch
    adapters: int | None = None  # that it serves
    host_adapters: int | None = None  # that it keeps loaded, and so the most in a batch
    adapters_option: str | None = None
    offloaded_by: str | None = None  # the option that keeps weights on the host
    offloaded_gib: float | None = None  # of each GPU's weights
    host_share: float | None = None  # of the model
    gpu_layers: int | None = None
    layers: int | None = None
    nodes: int | None = None
    slow_link: str | None = None  # why its GPUs have no fast path to each other
    phase: str | None = None  # "prefill" or "decode", where other servers do the rest
    streaming: bool | None = None
    frontend_limit: int | None = None  # requests that the front end lets through at once
    frontend_knob: str | None = None  # its name, where a proxy sets it and not the server
    frontend_optional: bool | None = None  # clients may bypass it
    # What the clients ask for.
    clients: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None  # their max_tokens
    generated_tokens: int | None = None  # what they get, on average
    shared_tokens: int | None = None  # at the start of each prompt
    shares_prefixes: bool | None = None
    uses_frontend: bool | None = None
    origins: dict[str, Origin] = field(default_factory=dict)

    def state(self, name: str, value: object, origin: Origin) -> None:
        """Of two values with equal precedence, the later stands."""
        known = self.origins.get(name)
        if value is not None and (known is None or origin.precedence >= known.precedence):
            setattr(self, name, value)
            self.origins[name] = origin

    def state_unknown(self, name: str, origin: Origin) -> None:
        """It is set, but to what cannot be told. So it has no value, and no default either."""
        self.origins.setdefault(name, origin)

    def forget(self, name: str) -> None:
        setattr(self, name, None)
        self.origins.pop(name, None)

    def copy(self) -> Self:
        return structs.replace(self, origins=dict(self.origins))

    def precedence(self, name: str) -> Precedence | None:
        return origin.precedence if (origin := self.origins.get(name)) else None

    def source_of(self, name: str) -> str:
        """Words to put after a setting's value."""
        return f" ({origin.describe()})" if (origin := self.origins.get(name)) else ""
