"""vLLM."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from batchscope.analysis.formats.log_reader import VERSION
from batchscope.analysis.formats.metrics.scrape import SCRAPE, USUAL_HISTOGRAMS, Metrics, Reading
from batchscope.analysis.formats.options import (
    DEPLOYMENT,
    OFFLOADING,
    Options,
    count,
    fraction,
    is_given,
    is_off,
    is_on,
    largest,
    listed,
    matching,
    set_by,
    sizes,
    when,
)
from batchscope.analysis.servers.base import (
    IMAGE_TAG,
    Default,
    Job,
    ServerDefinition,
    Tuned,
    is_before,
    version_by,
    with_first_limit,
    with_host_adapters,
)
from batchscope.analysis.servers.exports import with_remarks
from batchscope.analysis.servers.knobs import (
    VALUE,
    Knob,
    Values,
    lowered,
    raised,
    raised_fraction,
    removed,
)
from batchscope.analysis.servers.vllm_log import VllmReader
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import Precedence, ServerSettings

_GRAPH_MODE = "--compilation-config"
_BLOCK_TOKENS = 16
_MOST_SEQUENCES, _LEAST_BUDGET = 1024, 2048  # of its defaults, which depend on the card


def _graph_sizes(config: str) -> tuple[int, ...] | None:
    return sizes(found[1]) if (found := re.search(r"cudagraph_capture_sizes\W+([\d, ]+)", config)) else None


def _draft_tokens(config: str) -> int | None:
    return count(found[1]) if (found := re.search(r"num_speculative_tokens\W+(\d+)", config)) else None


_OPTIONS = Options(
    [
        *DEPLOYMENT,
        ("enable_prefix_caching", "prefix_cache", is_on),
        ("no_enable_prefix_caching", "prefix_cache", is_off),
        ("data_parallel_size dp", "replicas", count),
        ("max_num_seqs", "max_batch_size", count),
        ("max_num_active_seqs", "running_cap", count),
        ("max_num_queued_reqs", "frontend_limit", count),
        ("max_num_batched_tokens", "max_num_tokens", count),
        ("max_model_len max_seq_len", "max_seq_len", count),
        ("gpu_memory_utilization", "kv_fraction", fraction),
        ("num_gpu_blocks_override", "kv_block_cap", count),
        ("kv_cache_memory_bytes kv_cache_memory", "kv_sized_in_bytes", is_given),
        ("block_size", "tokens_per_block", count),
        ("enable_chunked_prefill chunked_prefill_enabled", "chunked_prefill", is_on),
        ("no_enable_chunked_prefill", "chunked_prefill", is_off),
        ("enforce_eager", "cuda_graphs", is_off),
        ("optimization_level o o0", "graphs_off_by", when(("", "0"), "--optimization-level")),
        ("compilation_config cc", "graphs_off_by", matching(r"cudagraph_mode\W+(?:none|0)\b", _GRAPH_MODE)),
        (
            "cudagraph_mode cc.cudagraph_mode compilation_config.cudagraph_mode",
            "graphs_off_by",
            matching(r"^(?:<\w+\.)?none\b", _GRAPH_MODE, unless="None"),
        ),
        (
            "max_cudagraph_capture_size max_capture_size cuda_graph_sizes",
            "max_graph_batch_size",
            largest,
        ),
        ("no_async_scheduling", "overlap", is_off),
        ("cudagraph_capture_sizes cc.cudagraph_capture_sizes", "graph_sizes", sizes),
        ("compilation_config cc", "graph_sizes", _graph_sizes),
        ("speculative_config sc", "draft_tokens", _draft_tokens),
        ("num_speculative_tokens num_spec_tokens spec_tokens", "draft_tokens", count),
        ("spec_method", "speculation_by", set_by("--spec-method")),
        ("speculative_model", "speculation_by", set_by("--speculative-model")),
        ("speculative_config sc", "speculation_by", set_by("--speculative-config")),
        ("enable_lora", "lora", is_on),
        ("max_loras max_lora", "max_adapters", count),
        ("max_cpu_loras", "host_adapters", count),
        ("lora_modules", "adapters", listed),
        ("kv_transfer_config", "phase", matching(r"kv_role\W+kv_producer", "prefill")),
        ("kv_transfer_config", "phase", matching(r"kv_role\W+kv_consumer", "decode")),
        ("kv_role", "phase", {"kv_producer": "prefill", "kv_consumer": "decode"}.get),
        ("is_prefill_worker", "phase", lambda text: (is_on(text) and "prefill") or None),
        *OFFLOADING,
    ]
)


def _settings_in(reading: Reading) -> dict[str, object]:
    values = {setting: value for _, setting, value in _OPTIONS.read(reading.info)}
    named = ",".join(reading.info.get(f"{state}_lora_adapters", "") for state in ("running", "waiting"))
    return values | {
        "kv_blocks": count(reading.info.get("num_gpu_blocks", "")),
        "lora": "max_adapters" in values or None,
        "adapters": len(set(named.split(",")) - {""}) or None,
    }


_METRICS = Metrics(
    "vllm[:_]",
    {
        "scheduled": "num_requests_running",
        "queued": "num_requests_waiting",
        "swapped": "num_requests_swapped",
        "kv_usage": "gpu_cache_usage_perc kv_cache_usage_perc",
        "evictions": "num_preemptions_total",
        "finished": "request_success_total",
        "refused": "admission_rejections_total",
        "prompt_tokens": "prompt_tokens_total",  # with those that the cache served
        "computed_tokens": "prompt_tokens_by_source_total/local_compute",
        "output_tokens": "generation_tokens_total",
        "queue_s": "request_queue_time_seconds_sum",
        **USUAL_HISTOGRAMS,
        "cache_info": "cache_config_info",
        "deferred": "num_requests_waiting_by_reason/deferred",
        "transferring": "num_requests_kv_fetch_by_stage/in_progress",
        "transfer_s": "nixl_xfer_time_seconds_sum",
        "transfers": "nixl_xfer_time_seconds_count",
        "steps": "iteration_tokens_total_count",
        "queried_tokens": "prefix_cache_queries_total gpu_prefix_cache_queries_total",
        "cached_tokens": "prefix_cache_hits_total gpu_prefix_cache_hits_total",
        "drafts": "spec_decode_num_drafts_total",
        "drafted_tokens": "spec_decode_num_draft_tokens_total",
        "accepted_tokens": "spec_decode_num_accepted_tokens_total",
        "lora_info": "lora_requests_info",
    },
    settings=_settings_in,
    legends=("num running", "num waiting", "gpu cache usage", "generation tokens/sec"),
)


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    longest = settings.max_seq_len
    yield "max_adapters", 1 if settings.lora else None, None
    yield "tokens_per_block", 16 if is_before(settings, 0, 30) else None, None
    if not is_before(settings, 0, 8):
        yield "max_batch_size", 256, "(1,024 on a GPU with 70 GiB or more, except the A100)"
        yield "chunked_prefill", True, None
        if not is_before(settings, 0, 36):
            yield "kv_fraction", 1.0, "on CUDA and ROCm" + " from 0.36" * (not settings.version)
        return
    yield "max_batch_size", 256, None
    chunked = settings.chunked_prefill
    if chunked is None and (longest or is_before(settings, 0, 5, 4)):
        chunked = not is_before(settings, 0, 5, 4) and (longest or 0) > 32_768
    yield "chunked_prefill", chunked, None
    if chunked:
        yield "max_num_tokens", 512 if is_before(settings, 0, 6, 5) else 2048, None
    elif longest:
        yield "max_num_tokens", max(longest, 2048), None


def _derive(settings: ServerSettings) -> None:
    """It captures decode steps only at the sizes that its batch limit allows."""
    if listed := settings.graph_sizes:
        usable = [size for size in listed if size <= (settings.max_batch_size or size)]
        is_asked = settings.precedence("graph_sizes") is Precedence.ASKED
        settings.state(
            "max_graph_batch_size",
            max(usable if usable and is_asked else listed),
            settings.origins["graph_sizes"],
        )


def _as_set(server: ServerDefinition, settings: ServerSettings) -> ServerDefinition:
    if settings.kv_sized_in_bytes and not settings.kv_block_cap:
        server = replace(server, kv_cap=removed("--kv-cache-memory-bytes"))
    if settings.graphs_off_by == _GRAPH_MODE:  # its other keys must stay
        server = replace(server, graphs_on=Knob(_GRAPH_MODE, f"remove cudagraph_mode from {_GRAPH_MODE}"))
    elif settings.graphs_off_by:
        server = replace(server, graphs_on=removed(settings.graphs_off_by, " 0 (-O0)"))
    if settings.precedence("graph_sizes") is Precedence.ASKED:
        advice = f"add {VALUE} to cudagraph_capture_sizes, and keep --max-num-seqs at least as high"
        server = replace(server, graph_size=Knob("cudagraph_capture_sizes", advice))
    if is_before(settings, 0, 8):  # the cache was off by default
        flag = "--enable-prefix-caching"
        server = replace(server, prefix_cache_on=Knob(flag, f"pass {flag}", {flag: None}))
    if settings.speculation_by:
        server = replace(server, speculation_off=removed(settings.speculation_by))
    return server.with_ways_to_make_room(settings).with_second_limit(settings, "--max-num-active-seqs")


def _complete(values: Values, settings: ServerSettings) -> Values:
    """It refuses a budget below its batch limit."""
    values = with_first_limit(values, settings, "--max-num-seqs", "--max-num-active-seqs")
    values = with_host_adapters(values, settings, "--max-loras", "--max-cpu-loras")
    batch = int(values.get("--max-num-seqs") or 0)
    is_over = batch > (settings.max_num_tokens or batch)
    return values | {"--max-num-batched-tokens": str(batch)} if is_over else values


def _export(values: Tuned, engine: EngineInfo | None) -> list[str]:
    """It refuses a budget below its batch limit, and a pool or a whole prefill below its longest request."""
    chunked = values.get("chunked_prefill")
    flags, budget, batch = [], values.get("max_num_tokens"), values.get("max_batch_size")
    longest = [budget] if budget and chunked is False else []
    if budget or (batch and batch > _LEAST_BUDGET):
        flags.append(f"--max-num-batched-tokens {budget or batch}")
    if chunked is not None:
        flags.append(f"--{'' if chunked else 'no-'}enable-chunked-prefill")
    if batch or (budget and budget < _MOST_SEQUENCES):
        flags.append(f"--max-num-seqs {min(batch or math.inf, budget or math.inf)}")
    if cap := values.get("max_kv_tokens"):
        blocks = -(-cap // _BLOCK_TOKENS) + 1  # it keeps one for itself
        flags.append(f"--block-size {_BLOCK_TOKENS} --num-gpu-blocks-override {blocks}")
        longest.append(cap)
    if longest:
        flags.append(f"--max-model-len {min(*longest, engine.max_seq_len if engine else math.inf)}")
    memory = engine.memory if engine else None
    used = memory.weights_bytes + memory.step_bytes + memory.other_bytes if memory else 0
    return with_remarks(flags, values, "--gpu-memory-utilization", memory, used, "--num-gpu-blocks-override")


SERVER = ServerDefinition(
    kind=ServerKind.VLLM,
    title="vLLM",
    kv_cap=removed("--num-gpu-blocks-override"),
    kv_fraction=raised_fraction("--gpu-memory-utilization"),
    max_batch_size=raised("--max-num-seqs"),
    max_num_tokens=raised("--max-num-batched-tokens"),
    chunking=Knob(
        "--enable-chunked-prefill",
        "set --max-num-batched-tokens to {value}, with --enable-chunked-prefill (the default from 0.8)",
        {"--enable-chunked-prefill": None, "--max-num-batched-tokens": VALUE},
        ("--no-enable-chunked-prefill",),
    ),
    admit_fewer=lowered("--max-num-seqs"),
    graphs_on=removed("--enforce-eager"),
    graph_size=raised("--max-cudagraph-capture-size"),
    overlap_on=Knob("--async-scheduling", "remove --no-async-scheduling", removes=("--no-async-scheduling",)),
    frontend=raised("--max-num-queued-reqs", ", or remove it: it counts the running requests too"),
    as_set=_as_set,
    complete=_complete,
    pool_field='"GPU KV cache size" at start-up',
    scheduled_field='"Running"',
    collect="start vLLM without --disable-log-stats, and analyze its whole log, start-up included, after a "
    f"minute of load; or run {SCRAPE}",
    readers=(VllmReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    programs={
        r"vllm bench throughput|benchmark_throughput\.py": Job.SERVE_AND_LOAD,
        rf"vllm serve|vllm\.entrypoints\S+|vllm-openai|dynamo\.vllm|vllm{IMAGE_TAG}": Job.SERVE,
    },
    telltales=frozenset(
        {"max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "enforce_eager"}
    ),
    find_version=version_by(rf"vllm(?:==|[\w-]{{0,20}}:v)({VERSION})"),
    defaults={"launched": _defaults},
    derive=_derive,
    export=_export,
    prefix_cache_on=removed("--no-enable-prefix-caching"),
    speculation_off=removed("--speculative-config"),
    max_adapters=raised("--max-loras"),
)
