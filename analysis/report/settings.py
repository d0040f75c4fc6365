"""The settings that may be shown, each by its name here. So a new one that holds a secret stays out."""

from collections.abc import Iterable
from enum import Enum
from pathlib import PurePath

from batchscope.analysis.evidence.merge import merge
from batchscope.analysis.report.subject import Settings, Value
from batchscope.analysis.servers import SERVERS
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind, ServerLog
from batchscope.records.server_settings import Precedence
from batchscope.records.settings import EngineSettings, LoadSettings

_LOAD = """
isl osl prefix_tokens prefixes turns think_time arrivals requests duration_s warmup slo protocol stream
max_connections driver seed reuse_prompts
""".split()  # noqa: SIM905
_SERVER = """
replicas max_batch_size max_num_tokens max_seq_len max_input_len kv_tokens kv_blocks tokens_per_block
kv_token_cap kv_block_cap kv_fraction policy chunked_prefill cuda_graphs max_graph_batch_size
overlap speculative draft_tokens frontend_limit tp precision kv_precision prefix_cache lora
""".split()  # noqa: SIM905
# These follow from other settings, though a launch may also give the first and the last.
FOLLOWING = ("kv_token_cap", "kv_tokens", "kv_blocks", "kv_blocks_uncapped", "max_graph_batch_size")
# A launch that lacks one of these leaves it at its default.
CHOSEN = [name for name in _SERVER if name not in ("kv_tokens", "kv_blocks")]
_ENGINE = """
max_num_tokens max_batch_size max_kv_tokens policy chunked_prefill cuda_graphs fusion prefix_cache
random_weights frontend_limit host_ms stall_after
""".split()  # noqa: SIM905
_IN_EFFECT = (
    "model",
    "dtype",
    "quant",
    "max_seq_len",
    "tokens_per_block",
    "overlap",
    "backend",
    "rmsnorm",
    "compile",
)
_SERVERS_OWN = {
    *_SERVER,
    *_ENGINE,
    *_IN_EFFECT,
    "device",
    "kv_blocks_uncapped",
    "tp_size",
    "pp_size",
    "server_version",
}


def of_load(load: LoadSettings) -> Settings:
    unused = ["arrivals"] * (not load.rate) + ["prefixes"] * (not load.prefix_tokens)
    shown = _take(load, (name for name in _LOAD if name not in unused))
    # Names alone: a field of the body may hold a prompt, and a path a user's name.
    named = {
        "dataset": load.dataset and PurePath(load.dataset).name,
        "extra_body": ", ".join(load.extra_body),
    }
    return shown | {name: value for name, value in named.items() if value}


def of_engine(asked: EngineSettings | None, info: EngineInfo) -> Settings:
    memory = info.memory
    pool = {"kv_tokens": memory.kv_blocks * info.tokens_per_block, "kv_fraction": memory.kv_fraction}
    stated = _take(info, (name for name in _ENGINE if hasattr(info, name))) | _take(
        asked, _ENGINE if asked else ()
    )
    return (
        of_kind(ServerKind.BATCHSCOPE)
        | {"device": info.device_name}
        | _take(info, _IN_EFFECT)
        | stated
        | pool
    )


def of_kind(kind: ServerKind | None) -> Settings:
    return {"server": SERVERS[kind].title} if kind and kind is not ServerKind.ANY else {}


def of_logs(logs: list[ServerLog]) -> Settings:
    """What the files state, not the defaults that we assume. Where starts differ, the last one's."""
    shown: Settings = {}
    for log in sorted(merge(logs), key=lambda log: bool(log.samples)):
        settings = log.settings
        stated = (name for name in _SERVER if settings.precedence(name) is not Precedence.DEFAULT)
        shown |= of_kind(log.server) | _take(settings, stated)
        if settings.version:
            shown["server_version"] = ".".join(map(str, settings.version))
        if settings.kv_blocks and settings.tokens_per_block:
            shown["kv_tokens"] = settings.kv_tokens or settings.kv_blocks * settings.tokens_per_block
            shown.pop("kv_blocks", None)
    return shown


def split(settings: Settings) -> tuple[Settings, Settings]:
    """Another tool's, into the load's and the server's."""
    server = {name: value for name, value in settings.items() if name in _SERVERS_OWN}
    return {name: value for name, value in settings.items() if name not in server}, server


def describe(value: Value | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not known" if value is None else value if isinstance(value, str) else f"{value:,.12g}"


def _take(record: object, names: Iterable[str]) -> Settings:
    values = {name.removesuffix("_s"): getattr(record, name) for name in names}
    return {name: x.value if isinstance(x, Enum) else x for name, x in values.items() if x is not None}
