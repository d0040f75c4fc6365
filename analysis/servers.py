"""What rules may ask of a server: how it admits requests, and how it spells its settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batchscope.analysis.knobs import VALUE, Knob, Values, chosen, lowered, raised, raised_fraction, removed
from batchscope.analysis.readers.options import GRAPH_MODE
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings


def _rebuilt(name: str, after: str = "") -> Knob:
    advice = f"rebuild the engine with {_BUILD} --{name} {VALUE}{after}"
    return Knob(name, advice, {f"--{name}": VALUE}, where=_BUILD)


def _policy(name: str) -> Knob:
    return Knob("--policy", f"use --policy {name}", {"--policy": name})


def _with_second_limit(dialect: "Dialect", settings: ServerSettings, name: str) -> "Dialect":
    """It is the one to raise where it is the lower."""
    is_lower = settings.running_cap and settings.running_cap == settings.max_batch_size
    return replace(dialect, max_batch_size=raised(name)) if is_lower else dialect


def _with_room(dialect: "Dialect", settings: ServerSettings) -> "Dialect":
    """Only the ways that are not yet taken."""
    ways = ["an fp8 KV cache (--kv-cache-dtype)"] * (not settings.kv_precision)
    ways += ["quantized weights"] * (not settings.precision)
    return replace(dialect, make_room=f"make room with {', '.join(ways)}{' or ' * bool(ways)}more GPUs")


def _with_first_limit(values: Values, settings: ServerSettings, first: str, second: str) -> Values:
    """The second may not pass it."""
    wanted, limit = int(values.get(second) or 0), settings.uncapped_batch_size
    is_over = limit and wanted > limit * (settings.attention_ranks or 1)
    return values | {first: str(wanted)} if is_over else values


def _vllm_as_set(dialect: "Dialect", settings: ServerSettings) -> "Dialect":
    if settings.kv_sized_in_bytes and not settings.kv_block_cap:
        dialect = replace(dialect, kv_cap=removed("--kv-cache-memory-bytes"))
    if settings.graphs_off_by == GRAPH_MODE:  # its other keys must stay
        dialect = replace(dialect, graphs_on=Knob(GRAPH_MODE, f"remove cudagraph_mode from {GRAPH_MODE}"))
    elif settings.graphs_off_by:
        dialect = replace(dialect, graphs_on=removed(settings.graphs_off_by, " 0 (-O0)"))
    return _with_second_limit(_with_room(dialect, settings), settings, "--max-num-active-seqs")


def _complete_vllm(values: Values, settings: ServerSettings) -> Values:
    """It refuses a budget below its batch limit."""
    values = _with_first_limit(values, settings, "--max-num-seqs", "--max-num-active-seqs")
    batch = int(values.get("--max-num-seqs") or 0)
    is_over = batch > (settings.max_num_tokens or batch)
    return values | {"--max-num-batched-tokens": str(batch)} if is_over else values


def _sglang_as_set(dialect: "Dialect", settings: ServerSettings) -> "Dialect":
    """From 1.0 it refuses the old names of its graphs' flags."""
    old_flag = settings.graph_size_option or settings.graphs_off_by == "--disable-cuda-graph"
    if settings.version < (1,) if settings.version else old_flag:
        dialect = replace(
            dialect, graph_size=raised(_SGLANG_GRAPHS), graphs_on=removed("--disable-cuda-graph")
        )
    if settings.graphs_off_by:
        dialect = replace(dialect, graphs_on=removed(settings.graphs_off_by))
    if settings.fullest_pool:
        dialect = replace(dialect, kv_cap=_SGLANG_POOLS[settings.fullest_pool])
    dialect = _with_second_limit(_with_room(dialect, settings), settings, "--max-running-requests-cap")
    return replace(
        dialect, max_batch_size=replace(dialect.max_batch_size, ranks=settings.attention_ranks or 1)
    )


def _complete_sglang(values: Values, settings: ServerSettings) -> Values:
    return _with_first_limit(values, settings, "--max-running-requests", "--max-running-requests-cap")


def _llamacpp_as_set(dialect: "Dialect", settings: ServerSettings) -> "Dialect":
    """Automatic slots share the context, and a number of slots ends that."""
    advice = (
        f"raise --parallel to {VALUE}, with --kv-unified so that each slot may still use the whole context"
    )
    shared = Knob("--parallel", advice, {"--parallel": VALUE, "--kv-unified": None})
    return replace(dialect, max_batch_size=shared) if settings.kv_shared_by_slots else dialect


def _complete_tgi(values: Values, settings: ServerSettings) -> Values:
    largest = int(values.get("--cuda-graphs") or 0)
    return (
        {"--cuda-graphs": ",".join(str(1 << n) for n in range(largest.bit_length()))} if largest else values
    )


def _complete_llamacpp(values: Values, settings: ServerSettings) -> Values:
    slots, tokens, slots_now = values.get("--parallel"), settings.kv_token_cap, settings.max_batch_size
    if slots and tokens and slots_now:
        return values | {"--ctx-size": str(tokens * int(slots) // slots_now)}
    return values


@dataclass(frozen=True, kw_only=True)
class Dialect:
    title: str
    reserves: bool  # by default, it holds KV room for output that is not yet written
    most_reserved_tokens: int | None = None  # for a request, however many it asks for
    waits_only_at_cap: bool = False
    runs_on_cpus: bool = False
    chunks_by_block: bool = False  # a step takes whole blocks of a prompt, or none of it
    mixes_steps: bool = True  # by default, decodes go on in a step that prefills
    kv_cap: Knob
    kv_fraction: Knob | None  # None where the cap alone sizes the pool
    highest_fraction: float = 0.95  # that leaves room for activations
    make_room: str = ""  # for the pool, other than by its fraction
    max_batch_size: Knob
    max_num_tokens: Knob
    chunking: Knob  # bounds how long a prompt can stall decoding
    in_flight: Knob | None = None
    reserve_less: Knob | None = None
    admit_fewer: Knob | None = None  # ends evictions, and lowers throughput
    no_evict: Knob | None = None
    frontend: Knob | None = None
    graphs_on: Knob | None = None
    graph_size: Knob | None = None
    graph_padding: Knob | None = None
    overlap_on: Knob | None = None
    # The advice for the options and the version that were seen.
    as_set: Callable[["Dialect", ServerSettings], "Dialect"] = lambda dialect, settings: dialect
    # A change's values as this server needs them.
    complete: Callable[[Values, ServerSettings], Values] = lambda values, settings: values
    # What the log calls these.
    output_field: str = "max_tokens"
    pool_field: str
    scheduled_field: str
    collect: str


_PBTXT = "tensorrt_llm/config.pbtxt"
_BUILD = "trtllm-build"
_MODELFILE = "the Modelfile"
_YAML = "the --extra_llm_api_options YAML"
_TRTLLM_POLICY = "scheduler_config.capacity_scheduler_policy"
_PADDING = "cuda_graph_config.enable_padding"
_SGLANG_GRAPHS = "--cuda-graph-max-bs"
_SGLANG_POOLS = {
    "window": Knob("--swa-full-tokens-ratio", "raise --swa-full-tokens-ratio"),
    "mamba": Knob("--max-mamba-cache-size", "raise --max-mamba-cache-size, or --mamba-full-memory-ratio"),
}
_SCRAPE = "`diagnose analyze --follow http://HOST:PORT/metrics`"

DIALECTS = {
    ServerKind.TRITON: Dialect(
        title="Triton with TensorRT-LLM",
        chunks_by_block=True,
        reserves=True,
        kv_cap=removed("max_tokens_in_paged_kv_cache", where=_PBTXT),
        kv_fraction=raised_fraction("kv_cache_free_gpu_mem_fraction", where=_PBTXT),
        make_room="free memory by rebuilding the engine with a lower --max_num_tokens",
        max_batch_size=_rebuilt(
            "max_batch_size", " (max_batch_size in config.pbtxt does not set this limit)"
        ),
        max_num_tokens=_rebuilt("max_num_tokens"),
        chunking=chosen(
            "enable_chunked_context",
            "true",
            _PBTXT,
            ", on an engine built with --use_paged_context_fmha enable --max_num_tokens {value}",
        ),
        in_flight=chosen(
            "gpt_model_type", "inflight_fused_batching", _PBTXT, ", on an engine built with a paged KV cache"
        ),
        reserve_less=chosen(
            "batch_scheduler_policy",
            "max_utilization",
            _PBTXT,
            " (a decoupled model also needs enable_chunked_context)",
        ),
        no_evict=chosen("batch_scheduler_policy", "guaranteed_no_evict", _PBTXT),
        frontend=Knob(
            "bls_instance_count",
            "raise bls_instance_count (instance_group.count in tensorrt_llm_bls/config.pbtxt) to {value}, or "
            "send requests to the ensemble model",
            {"bls_instance_count": VALUE},
            where="tensorrt_llm_bls/config.pbtxt",
        ),
        pool_field='"Max KV cache blocks"',
        scheduled_field='"Scheduled Requests"',
        collect="run `tritonserver --log-verbose=1`, and analyze the whole log after a minute of load",
    ),
    ServerKind.TRTLLM: Dialect(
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
        no_evict=chosen(_TRTLLM_POLICY, "GUARANTEED_NO_EVICT", _YAML),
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
        collect=f"set `enable_iter_perf_stats: true` in {_YAML}, and run {_SCRAPE} under load",
    ),
    ServerKind.VLLM: Dialect(
        title="vLLM",
        reserves=False,
        kv_cap=removed("--num-gpu-blocks-override"),
        kv_fraction=raised_fraction("--gpu-memory-utilization"),
        max_batch_size=raised("--max-num-seqs"),
        max_num_tokens=raised("--max-num-batched-tokens"),
        chunking=Knob(
            "--enable-chunked-prefill",
            "pass --enable-chunked-prefill (in vLLM 0.4.2 and later) with --max-num-batched-tokens {value}",
            {"--enable-chunked-prefill": None, "--max-num-batched-tokens": VALUE},
            ("--no-enable-chunked-prefill",),
        ),
        admit_fewer=lowered("--max-num-seqs"),
        graphs_on=removed("--enforce-eager"),
        graph_size=raised("--max-cudagraph-capture-size"),
        overlap_on=Knob(
            "--async-scheduling", "remove --no-async-scheduling", removes=("--no-async-scheduling",)
        ),
        frontend=raised("--max-num-queued-reqs", ", or remove it: it counts the running requests too"),
        as_set=_vllm_as_set,
        complete=_complete_vllm,
        pool_field='"GPU KV cache size" at start-up',
        scheduled_field='"Running"',
        collect="start vLLM without --disable-log-stats, and analyze its whole log, start-up "
        "included, after a "
        f"minute of load; or run {_SCRAPE}",
    ),
    ServerKind.SGLANG: Dialect(
        title="SGLang",
        most_reserved_tokens=4096,
        mixes_steps=False,
        reserves=True,
        kv_cap=removed("--max-total-tokens"),
        kv_fraction=raised_fraction("--mem-fraction-static"),
        highest_fraction=0.9,
        max_batch_size=raised(
            "--max-running-requests",
            " (speculative decoding lowers its default, data-parallel ranks divide it, and a Mamba model's "
            "--max-mamba-cache-size bounds it)",
        ),
        max_num_tokens=Knob(
            "--chunked-prefill-size",
            "raise --chunked-prefill-size to {value}, and --max-prefill-tokens with it",
            {"--chunked-prefill-size": VALUE, "--max-prefill-tokens": VALUE},
        ),
        chunking=Knob(
            "--enable-mixed-chunk",
            "pass --enable-mixed-chunk with --chunked-prefill-size {value}",
            {"--enable-mixed-chunk": None, "--chunked-prefill-size": VALUE},
        ),
        reserve_less=Knob(
            "--schedule-conservativeness",
            "lower --schedule-conservativeness and leave out ignore_eos",
            {"--schedule-conservativeness": "0.3"},
        ),
        admit_fewer=Knob(
            "--schedule-conservativeness",
            "raise --schedule-conservativeness to about 1.3, or lower --max-running-requests to {value}",
            {"--schedule-conservativeness": "1.3"},
        ),
        graphs_on=removed("--disable-decode-cuda-graph"),
        graph_size=raised(f"{_SGLANG_GRAPHS}-decode"),
        as_set=_sglang_as_set,
        complete=_complete_sglang,
        overlap_on=removed("--disable-overlap-schedule"),
        output_field="max_new_tokens",
        pool_field="max_total_num_tokens at start-up",
        scheduled_field="#running-req",
        collect="start SGLang with --log-level info, and analyze its whole log, start-up included, "
        "after a minute "
        "of load",
    ),
    ServerKind.TGI: Dialect(
        title="TGI",
        mixes_steps=False,
        reserves=True,
        kv_cap=removed("--max-batch-total-tokens", ", so that memory sizes the pool"),
        kv_fraction=raised_fraction("--cuda-memory-fraction", " if it is below 1"),
        highest_fraction=1.0,
        make_room="make room with a lower --max-batch-prefill-tokens, an fp8 KV cache or more GPUs",
        max_batch_size=raised("--max-batch-size"),
        max_num_tokens=raised("--max-batch-prefill-tokens"),
        chunking=lowered("--max-batch-prefill-tokens", before="on TGI 3, "),
        frontend=raised("--max-concurrent-requests"),
        graphs_on=removed("--cuda-graphs", " 0"),
        graph_size=Knob(
            "--cuda-graphs", "extend the list in --cuda-graphs up to {value}", {"--cuda-graphs": VALUE}
        ),
        complete=_complete_tgi,
        output_field="max_new_tokens",
        pool_field="tgi_batch_max_total_tokens",
        scheduled_field="tgi_batch_current_size",
        collect=f"run {_SCRAPE} under load, with TGI's start-up log as a second path",
    ),
    ServerKind.LLAMACPP: Dialect(
        title="llama.cpp",
        reserves=False,
        waits_only_at_cap=True,
        runs_on_cpus=True,
        kv_cap=Knob("--ctx-size", "raise --ctx-size, or lower --parallel", {"--ctx-size": VALUE}),
        kv_fraction=None,
        max_batch_size=raised("--parallel", ", and --ctx-size in proportion: the slots divide it among them"),
        max_num_tokens=raised("--batch-size"),
        chunking=lowered("--batch-size"),
        in_flight=Knob("--cont-batching", "remove --no-cont-batching", removes=("--no-cont-batching",)),
        as_set=_llamacpp_as_set,
        complete=_complete_llamacpp,
        frontend=raised("--threads-http"),
        pool_field="n_ctx at start-up",
        scheduled_field="llamacpp:requests_processing",
        collect=f"start llama-server with --metrics, and run {_SCRAPE} under load",
    ),
    ServerKind.OLLAMA: Dialect(
        title="Ollama",
        reserves=False,
        waits_only_at_cap=True,
        runs_on_cpus=True,
        kv_cap=Knob("OLLAMA_CONTEXT_LENGTH", "raise OLLAMA_CONTEXT_LENGTH", {"OLLAMA_CONTEXT_LENGTH": VALUE}),
        kv_fraction=None,
        max_batch_size=raised("OLLAMA_NUM_PARALLEL", ": each slot takes the memory of a whole context"),
        max_num_tokens=raised("num_batch", where=_MODELFILE),
        chunking=Knob("num_batch", "lower num_batch to {value}", {"num_batch": VALUE}, where=_MODELFILE),
        pool_field="the KV cache's size as the model loads",
        scheduled_field="a sweep's effective batch",
        collect="analyze its whole log after a minute of load, or run `diagnose sweep --url URL`",
    ),
    ServerKind.BATCHSCOPE: Dialect(
        title="the built-in engine",
        chunks_by_block=True,
        reserves=True,
        runs_on_cpus=True,
        kv_cap=Knob(
            "--max-kv-tokens", "remove --max-kv-tokens (0 lifts a scenario's cap)", {"--max-kv-tokens": "0"}
        ),
        kv_fraction=raised_fraction("--kv-fraction"),
        make_room="free memory by lowering --max-num-tokens",
        max_batch_size=raised("--max-batch-size"),
        max_num_tokens=raised("--max-num-tokens"),
        chunking=Knob(
            "--max-num-tokens",
            "lower --max-num-tokens to {value}, with chunked prefill on",
            {"--max-num-tokens": VALUE, "--chunked-prefill": None},
            ("--no-chunked-prefill",),
        ),
        in_flight=_policy("guaranteed_no_evict"),
        reserve_less=_policy("max_utilization"),
        no_evict=_policy("guaranteed_no_evict"),
        frontend=raised("--frontend-limit", ", or remove it"),
        graphs_on=removed("--no-cuda-graphs"),
        overlap_on=removed("--no-overlap"),
        pool_field="the KV pool in the start-up memory budget",
        scheduled_field="scheduled_requests",
        collect="run `diagnose serve --iteration-log FILE`, and analyze the file after a minute of load",
    ),
}

HOW_TO_LOG = "\n".join(f"For {dialect.title}, {dialect.collect}." for dialect in DIALECTS.values())
