"""trtllm-serve."""

from collections.abc import Iterator

from batchscope.analysis.formats.log_reader import VERSION
from batchscope.analysis.formats.metrics.scrape import SCRAPE, USUAL_HISTOGRAMS, Metrics
from batchscope.analysis.formats.options import (
    DEPLOYMENT,
    ENGINE_LIMITS,
    UNSET,
    Options,
    count,
    fraction,
    is_off,
    is_on,
    largest,
    policy,
    when,
)
from batchscope.analysis.servers.base import Default, Job, ServerDefinition, Tuned, version_by
from batchscope.analysis.servers.exports import uncapped
from batchscope.analysis.servers.knobs import VALUE, Knob, chosen, raised, raised_fraction, removed
from batchscope.analysis.servers.trtllm_log import TrtllmReader
from batchscope.records.choices import Policy
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings

_YAML = "the --extra_llm_api_options YAML"
_TRTLLM_POLICY = "scheduler_config.capacity_scheduler_policy"
_PADDING = "cuda_graph_config.enable_padding"


_OPTIONS = Options(
    [
        *DEPLOYMENT,
        *ENGINE_LIMITS,
        ("max_tokens", "kv_token_cap", count),
        (
            "free_gpu_memory_fraction kv_cache_free_gpu_memory_fraction kv_cache_free_gpu_mem_fraction",
            "kv_fraction",
            fraction,
        ),
        ("enable_chunked_prefill enable_chunked_context", "chunked_prefill", is_on),
        ("capacity_scheduler_policy scheduler_policy", "policy", policy),
        ("max_draft_len num_nextn_predict_layers", "draft_tokens", count),
        ("disable_overlap_scheduler", "overlap", is_off),
        ("enable_overlap_scheduler", "overlap", is_on),
        ("use_cuda_graph", "cuda_graphs", is_on),
        ("cuda_graph_config", "cuda_graphs", when(UNSET, False)),
        (
            "cuda_graph_config.max_batch_size cuda_graph_config.batch_sizes cuda_graph_max_batch_size "
            "cuda_graph_batch_sizes",
            "max_graph_batch_size",
            largest,
        ),
        ("enable_padding padding_enabled cuda_graph_padding_enabled", "graph_padding", is_on),
        ("enable_block_reuse", "prefix_cache", is_on),
    ]
)


_METRICS = Metrics(
    "trtllm_",
    {
        "active": "num_requests_running",  # whatever its name says
        "queued": "num_requests_waiting",
        "scheduled": "num_scheduled_requests",
        "context_requests": "num_context_requests",
        "context_tokens": "total_context_tokens",
        "paused": "num_paused_requests",
        "max_batch_size": "max_num_active_requests",
        "kv_usage": "kv_cache_utilization",
        "kv_blocks": "kv_cache_max_blocks",
        "kv_blocks_used": "kv_cache_used_blocks",
        "kv_blocks_free": "kv_cache_free_blocks",
        "tokens_per_block": "kv_cache_tokens_per_block",
        "queue_s": "request_queue_time_seconds_sum",
        **USUAL_HISTOGRAMS,
        "accepted_length": "spec_decode_acceptance_length",
    },
)


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    yield "max_batch_size", 2048, None
    yield "max_num_tokens", 8192, None
    yield "tokens_per_block", 32, None
    yield "policy", Policy.GUARANTEED_NO_EVICT, None


def _export(values: Tuned, engine: EngineInfo | None) -> list[str]:
    chunked = values.get("chunked_prefill")
    lines = ["# in the --extra_llm_api_options YAML"]
    lines += [f"{name}: {values[name]}" for name in ("max_num_tokens", "max_batch_size") if name in values]
    if chunked is not None:
        lines.append(f"enable_chunked_prefill: {str(chunked).lower()}")
    pool = {"max_tokens": values.get("max_kv_tokens"), "free_gpu_memory_fraction": values.get("kv_fraction")}
    if pool := {key: value for key, value in pool.items() if value}:
        lines += ["kv_cache_config:", *(f"  {key}: {value}" for key, value in pool.items())]
    if policy := values.get("policy"):
        lines += ["scheduler_config:", f"  capacity_scheduler_policy: {policy.upper()}"]
    return lines + uncapped(values, "kv_cache_config.max_tokens")


SERVER = ServerDefinition(
    kind=ServerKind.TRTLLM,
    title="trtllm-serve",
    chunks_by_block=True,
    reserves=True,
    kv_cap=removed("kv_cache_config.max_tokens", where=_YAML),
    kv_fraction=raised_fraction("kv_cache_config.free_gpu_memory_fraction", where=_YAML),
    make_room="free memory with a lower max_num_tokens or kv_cache_config.dtype: fp8",
    max_batch_size=raised("max_batch_size", where=_YAML),
    max_num_tokens=raised("max_num_tokens", where=_YAML),
    chunking=Knob(
        "enable_chunked_prefill",
        f"set enable_chunked_prefill: true and max_num_tokens: {{value}} in {_YAML}",
        {"enable_chunked_prefill": "true", "max_num_tokens": VALUE},
        where=_YAML,
    ),
    in_flight=chosen(_TRTLLM_POLICY, "GUARANTEED_NO_EVICT", _YAML),
    reserve_less=chosen(_TRTLLM_POLICY, "MAX_UTILIZATION", _YAML),
    admit_fewer=chosen(_TRTLLM_POLICY, "GUARANTEED_NO_EVICT", _YAML),
    graphs_on=Knob(
        "cuda_graph_config",
        f"set cuda_graph_config with enable_padding: true in {_YAML}",
        {_PADDING: "true"},
        where=_YAML,
    ),
    graph_size=Knob(
        "cuda_graph_config.max_batch_size",
        "raise cuda_graph_config.max_batch_size to {value}, with enable_padding: true",
        {"cuda_graph_config.max_batch_size": VALUE, _PADDING: "true"},
        where=_YAML,
    ),
    graph_padding=chosen(_PADDING, "true", _YAML),
    overlap_on=removed("disable_overlap_scheduler", where=_YAML),
    pool_field="maxNumBlocks",
    scheduled_field="the count of scheduled requests",
    collect=f"set `enable_iter_perf_stats: true` in {_YAML}, and run {SCRAPE} under load",
    readers=(TrtllmReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    programs={"trtllm-bench": Job.SERVE_AND_LOAD, "trtllm-serve": Job.SERVE},
    telltales=frozenset(
        {
            "kv_cache_config",
            "cuda_graph_config",
            "scheduler_config",
            "enable_attention_dp",
            "pytorch_backend_config",
            "disable_overlap_scheduler",
            "print_iter_log",
            "enable_iter_perf_stats",
            "max_num_tokens",
        }
    ),
    find_version=version_by(
        rf"(?:tensorrt[-_]llm==|(?:-b|--branch|checkout) v(?=.{{0,120}}(?i:tensorrt))"
        rf"|llm/release:)({VERSION})"
    ),
    defaults={"launched": _defaults},
    export=_export,
    prefix_cache_on=chosen("kv_cache_config.enable_block_reuse", "true", _YAML),
    speculation_off=removed("speculative_config", where=_YAML),
)
