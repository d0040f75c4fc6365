"""All that is particular to one server: how to read it, how it schedules, and how it spells a fix."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

from batchscope.analysis.formats.log_reader import LogReader, parse_version
from batchscope.analysis.formats.metrics.scrape import Metrics
from batchscope.analysis.formats.options import Options
from batchscope.analysis.servers.knobs import VALUE, Knob, Values, raised
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings

IMAGE_TAG = r"[\w.-]{0,40}[:@]\S+"
# A setting, its value, and what to say of it if the default depends on something that is not known.
Default = tuple[str, object, str | None]
Tuned = dict[str, Any]  # by the built-in engine's names, with `chunked_prefill` beside a budget


class Job(Enum):
    SERVE = auto()
    SERVE_AND_LOAD = auto()  # an offline benchmark, which takes both kinds of flag
    BUILD = auto()
    FILL_TEMPLATE = auto()
    LOAD = auto()


@dataclass(frozen=True, kw_only=True)
class ServerDefinition:
    """What a server leaves out is as for one that is not known: its advice is then in general words."""

    kind: ServerKind
    title: str
    collect: str  # how to get evidence from it

    readers: tuple[type[LogReader], ...] = ()
    metrics: Metrics | None = None
    settings_paths: tuple[str, ...] = ()  # routes that serve its settings; the first to answer is read
    programs: Mapping[str, Job] = field(default_factory=dict)  # patterns for a command's words
    telltales: frozenset[str] = frozenset()  # options that are its own, where no program is named
    options: Options = field(default_factory=Options)
    build_options: Options | None = None  # where building an engine sets the limits
    environment_prefix: str | None = None  # of the variables that stand for its options
    find_version: Callable[[str], tuple[int, ...] | None] = lambda text: None
    # By the setting which says that all options were seen, the values of those that were left out.
    defaults: Mapping[str, Callable[[ServerSettings], Iterable[Default]]] = field(default_factory=dict)
    derive: Callable[[ServerSettings], None] = lambda settings: None  # what it makes of its settings

    reserves: bool = False  # by default, it holds KV room for output that is not yet written
    most_reserved_tokens: int | None = None  # for a request, however many it asks for
    has_slots: bool = False  # a request waits only when all of them are busy
    runs_on_cpus: bool = False
    chunks_by_block: bool = False  # a step takes whole blocks of a prompt, or none of it
    mixes_steps: bool = True  # by default, decodes go on in a step that prefills
    highest_fraction: float = 0.95  # of the memory, that leaves room for activations

    max_batch_size: Knob = Knob(None, f"raise the server's limit on running requests to {VALUE}")
    max_num_tokens: Knob = Knob(None, f"raise the server's limit on a step's tokens to {VALUE}")
    chunking: Knob = Knob(None, f"have the server prefill in chunks of {VALUE} tokens")
    kv_cap: Knob = Knob(None, "give the server's KV cache more memory")
    kv_fraction: Knob | None = None  # None where the cap alone sizes the pool
    make_room: str = ""  # for the pool, other than by its fraction
    in_flight: Knob | None = None  # None if it has no static batches
    reserve_less: Knob | None = None
    admit_fewer: Knob | None = None  # ends evictions, and lowers throughput
    frontend: Knob | None = None
    graphs_on: Knob | None = None
    graph_size: Knob | None = None
    graph_padding: Knob | None = None
    overlap_on: Knob | None = None
    prefix_cache_on: Knob = Knob(None, "turn the server's prefix cache on")
    keep_prefixes: Knob | None = None  # other than by a larger pool
    speculation_off: Knob = Knob(None, "turn speculative decoding off")
    max_adapters: Knob = Knob(None, f"let a batch hold {VALUE} adapters")
    balance_ranks: Knob | None = None
    balance_workers: Callable[[str | None], Knob | None] = lambda policy: None  # of a router
    route_by_prefix: Callable[[str | None], Knob | None] = lambda policy: None
    # The advice for the options and the version that were seen.
    as_set: Callable[["ServerDefinition", ServerSettings], "ServerDefinition"] = lambda server, _: server
    complete: Callable[[Values, ServerSettings], Values] = lambda values, _: values  # so that it starts
    export: Callable[[Tuned, EngineInfo | None], list[str]] | None = None  # a line with # is a remark

    # What its log calls these.
    output_field: str = "max_tokens"
    pool_field: str = "the KV cache's size"
    scheduled_field: str = "the effective batch"

    def with_second_limit(self, settings: ServerSettings, name: str) -> Self:
        """It is the one to raise where it is the lower."""
        is_lower = settings.running_cap and settings.running_cap == settings.max_batch_size
        return replace(self, max_batch_size=raised(name)) if is_lower else self

    def with_ways_to_make_room(self, settings: ServerSettings) -> Self:
        """Only those that are not yet taken."""
        ways = ["an fp8 KV cache (--kv-cache-dtype)"] * (not settings.kv_precision)
        ways += ["quantized weights"] * (not settings.precision)
        return replace(self, make_room=f"make room with {', '.join(ways)}{' or ' * bool(ways)}more GPUs")


def version_by(expression: str) -> Callable[[str], tuple[int, ...] | None]:
    def find(text: str) -> tuple[int, ...] | None:
        found = re.search(expression, text, re.ASCII)
        return parse_version(next(filter(None, found.groups()), "0")) if found else None

    return find


def is_before(settings: ServerSettings, *version: int) -> bool:
    """An unknown version is taken to be a recent one."""
    return settings.version is not None and settings.version < version


def with_first_limit(values: Values, settings: ServerSettings, first: str, second: str) -> Values:
    """The second may not pass it."""
    wanted, limit = int(values.get(second) or 0), settings.uncapped_batch_size
    is_over = limit and wanted > limit * (settings.attention_ranks or 1)
    return values | {first: str(wanted)} if is_over else values


def with_host_adapters(values: Values, settings: ServerSettings, in_batch: str, on_host: str) -> Values:
    """It refuses more in a batch than it keeps loaded."""
    wanted = int(values.get(in_batch) or 0)
    return values | {on_host: str(wanted)} if wanted > (settings.host_adapters or wanted) else values
