"""llama.cpp's server."""

import re
from collections.abc import Iterator
from dataclasses import replace

from batchscope.analysis.formats.metrics.scrape import SCRAPE, Metrics, Reading
from batchscope.analysis.formats.options import (
    TRUE,
    Options,
    count,
    is_off,
    is_on,
    matching,
    set_by,
    when,
)
from batchscope.analysis.servers.base import Default, Job, ServerDefinition, is_before, version_by
from batchscope.analysis.servers.knobs import (
    VALUE,
    Knob,
    Values,
    lowered,
    raised,
    removed,
)
from batchscope.analysis.servers.llamacpp_log import LlamacppReader
from batchscope.records.choices import Policy
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings

_AUTO_SLOTS_BUILD = 7000  # about then, in late 2025, the default went from 1 slot to 4
_build = version_by(r"(?i:llama)\S{0,40}[-_/]b(\d{4,5})\b|(?:-b|--branch|checkout) b(\d{4,5})\b")


_OPTIONS = Options(
    [
        ("parallel np n_parallel", "max_batch_size", lambda text: 4 if text == "-1" else count(text)),  # auto
        ("parallel np n_parallel", "kv_shared_by_slots", when(("-1",), True)),
        ("kv_unified kvu", "kv_shared_by_slots", is_on),
        ("ctx_size c n_ctx", "kv_token_cap", count),
        ("batch_size b batch", "max_num_tokens", count),
        ("no_cont_batching nocb", "policy", when(TRUE, Policy.STATIC_BATCH)),
        ("threads_http", "frontend_limit", count),
        ("no_cache_prompt", "prefix_cache", is_off),
        ("model_draft md spec_draft_model", "speculation_by", set_by("--model-draft")),
        ("spec_type", "speculation_by", set_by("--spec-type")),
        ("cpu_moe cmoe", "offloaded_by", set_by("--cpu-moe")),
        ("n_cpu_moe ncmoe", "offloaded_by", set_by("--n-cpu-moe")),
        ("override_tensor ot", "offloaded_by", matching("=cpu", "--override-tensor")),
        ("no_kv_offload nkvo", "offloaded_by", set_by("--no-kv-offload")),
        (
            "split_mode sm",
            "slow_link",
            when(("row", "tensor"), "--split-mode has them exchange data in every layer"),
        ),
        ("rpc", "slow_link", set_by("--rpc joins them over the network")),
    ]
)


def _slots(reading: Reading) -> dict[str, object]:
    """It defers a request only when no slot is free."""
    return {"max_batch_size": reading.count("scheduled") or None} if reading.count("queued") else {}


_METRICS = Metrics(
    "llamacpp[:_]",
    {
        "scheduled": "requests_processing",
        "queued": "requests_deferred",
        "kv_usage": "kv_cache_usage_ratio",
        "steps": "n_decode_total",  # the token counters move only when a request ends
    },
    stated=_slots,
)


def _find_version(text: str) -> tuple[int, ...] | None:
    return _build(text) or ((0,) if re.fullmatch(r"\S*/server", text) else None)  # its name until mid-2024


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    if settings.version is None:
        yield "max_batch_size", 1, "until late 2025 (4 since)"
    else:
        yield "max_batch_size", 1 if is_before(settings, _AUTO_SLOTS_BUILD) else 4, None
        is_auto = settings.max_batch_size is None and not is_before(settings, _AUTO_SLOTS_BUILD)
        yield "kv_shared_by_slots", is_auto or None, None
    yield "max_num_tokens", 2048, None


def _as_set(server: ServerDefinition, settings: ServerSettings) -> ServerDefinition:
    """Automatic slots share the context, and a number of slots ends that."""
    advice = (
        f"raise --parallel to {VALUE}, with --kv-unified so that each slot may still use the whole context"
    )
    shared = Knob("--parallel", advice, {"--parallel": VALUE, "--kv-unified": None})
    if settings.speculation_by:
        server = replace(server, speculation_off=removed(settings.speculation_by))
    return replace(server, max_batch_size=shared) if settings.kv_shared_by_slots else server


def _complete(values: Values, settings: ServerSettings) -> Values:
    slots, tokens, slots_now = values.get("--parallel"), settings.kv_token_cap, settings.max_batch_size
    if slots and tokens and slots_now:
        return values | {"--ctx-size": str(tokens * int(slots) // slots_now)}
    return values


SERVER = ServerDefinition(
    kind=ServerKind.LLAMACPP,
    title="llama.cpp",
    has_slots=True,
    runs_on_cpus=True,
    kv_cap=Knob("--ctx-size", "raise --ctx-size, or lower --parallel", {"--ctx-size": VALUE}),
    max_batch_size=raised("--parallel", ", and --ctx-size in proportion: the slots divide it among them"),
    max_num_tokens=raised("--batch-size"),
    chunking=lowered("--batch-size"),
    in_flight=Knob("--cont-batching", "remove --no-cont-batching", removes=("--no-cont-batching",)),
    as_set=_as_set,
    complete=_complete,
    frontend=raised("--threads-http"),
    pool_field="n_ctx at start-up",
    scheduled_field="llamacpp:requests_processing",
    collect=f"start llama-server with --metrics, and run {SCRAPE} under load",
    readers=(LlamacppReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    environment_prefix="llama_arg_",
    settings_paths=("/props",),
    programs={r"llama-server|llama\.cpp:server\S*|(?<=/)server(?= -)": Job.SERVE},
    telltales=frozenset({"ctx_size", "np", "ngl", "n_gpu_layers"}),
    find_version=_find_version,
    defaults={"launched": _defaults},
    prefix_cache_on=removed("--no-cache-prompt"),
    keep_prefixes=Knob(
        "--swa-full",
        "pass --swa-full for a model with sliding windows, or raise --ctx-checkpoints for a recurrent one",
        {"--swa-full": None},
    ),
)
