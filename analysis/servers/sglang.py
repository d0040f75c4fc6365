"""SGLang."""

from collections.abc import Iterator
from dataclasses import replace

from batchscope.analysis.formats.log_reader import VERSION
from batchscope.analysis.formats.metrics.scrape import USUAL_HISTOGRAMS, Metrics
from batchscope.analysis.formats.options import (
    DEPLOYMENT,
    OFFLOADING,
    TRUE,
    Options,
    count,
    fraction,
    is_off,
    is_on,
    largest,
    listed,
    set_by,
    when,
)
from batchscope.analysis.servers.base import (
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
from batchscope.analysis.servers.knobs import VALUE, Knob, Values, raised, raised_fraction, removed
from batchscope.analysis.servers.sglang_log import SglangReader
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings

_GRAPHS = "--cuda-graph-max-bs"
_POOLS = {
    "window": Knob("--swa-full-tokens-ratio", "raise --swa-full-tokens-ratio"),
    "mamba": Knob("--max-mamba-cache-size", "raise --max-mamba-cache-size, or --mamba-full-memory-ratio"),
}


_OPTIONS = Options(
    [
        *DEPLOYMENT,
        ("disable_radix_cache", "prefix_cache", is_off),
        ("data_parallel_size dp_size dp", "replicas", count),
        ("attn_dp_size", "attention_ranks", count),
        ("enable_dp_attention", "dp_attention", is_on),
        ("max_running_requests", "max_batch_size", count),
        ("max_running_requests_cap", "running_cap", count),
        ("max_prefill_tokens", "max_num_tokens", count),
        ("chunked_prefill_size", "max_num_tokens", count),
        ("chunked_prefill_size", "chunked_prefill", lambda t: False if t == "-1" else count(t) and True),
        ("context_length context_len", "max_seq_len", count),
        ("mem_fraction_static mem_fraction mem_frac", "kv_fraction", fraction),
        ("max_total_tokens", "kv_token_cap", count),
        ("max_total_num_tokens", "kv_tokens", count),
        ("disable_cuda_graph", "graphs_off_by", when(TRUE, "--disable-cuda-graph")),
        ("disable_decode_cuda_graph", "graphs_off_by", when(TRUE, "--disable-decode-cuda-graph")),
        ("cuda_graph_backend_decode", "graphs_off_by", when(("disabled",), "--cuda-graph-backend-decode")),
        ("cuda_graph_max_bs", "graph_size_option", lambda _: "--cuda-graph-max-bs"),
        ("cuda_graph_max_bs cuda_graph_max_bs_decode cuda_graph_bs", "max_graph_batch_size", largest),
        ("disable_overlap_schedule disable_overlap", "overlap", is_off),
        ("speculative_algorithm speculative_algo", "speculation_by", set_by("--speculative-algorithm")),
        ("speculative_num_draft_tokens", "draft_tokens", lambda text: (count(text) or 1) - 1 or None),
        ("enable_lora", "lora", is_on),
        ("max_host_loras max_loaded_loras", "host_adapters", count),
        ("lora_paths", "adapters", listed),
        ("max_device_loras max_loras_per_batch", "max_adapters", count),
        ("max_loras_per_batch", "adapters_option", set_by("--max-loras-per-batch")),
        ("disaggregation_mode", "phase", lambda text: text if text in ("prefill", "decode") else None),
        *OFFLOADING,
    ]
)


_PHASES = {"prefill": "prefill", "decode": "decode"}
_METRICS = Metrics(
    "sglang[:_]",
    {
        "scheduled": "num_running_reqs",
        "queued": "num_queue_reqs",
        "kv_usage": "token_usage",
        "kv_tokens": "max_total_num_tokens",
        "output_rate": "gen_throughput",
        "evictions": "num_retracted_requests_total",
        "paused": "num_retracted_reqs",
        "finished": "num_requests_total",
        "prompt_tokens": "prompt_tokens_total",
        "queue_s": "queue_time_seconds_sum",
        **USUAL_HISTOGRAMS,
        "kv_queued": "num_decode_prealloc_queue_reqs",
        "transferring": "num_decode_transfer_queue_reqs num_prefill_inflight_queue_reqs",
        "steps": "cuda_graph_passes_total/decode_none cuda_graph_passes_total/decode_cuda_graph",
        "prefill_steps": "cuda_graph_passes_total/prefill_none cuda_graph_passes_total/prefill_cuda_graph",
        "computed_tokens": "realtime_tokens_total/prefill_compute",
        "cached_tokens": "realtime_tokens_total/prefill_cache",
        "output_tokens": "realtime_tokens_total/decode",
        "transfer_ms": "kv_transfer_latency_ms_sum",
        "transfers": "kv_transfer_latency_ms_count",
        "accepted_length": "spec_accept_length",
    },
    stated=lambda reading: {"phase": _PHASES.get(reading.labels.get("engine_type", ""))},
    legends=("num running requests", "number queued requests"),
)


def _defaults(settings: ServerSettings) -> Iterator[Default]:
    yield "max_adapters", 8, None
    if settings.speculation_by:
        yield "max_batch_size", 32 if is_before(settings, 0, 4, 5) else 48, "with speculative decoding"
    if settings.chunked_prefill is False:
        yield "max_num_tokens", 16_384, None


def _as_set(server: ServerDefinition, settings: ServerSettings) -> ServerDefinition:
    """From 1.0 it refuses the old names of its graphs' flags."""
    old_flag = settings.graph_size_option or settings.graphs_off_by == "--disable-cuda-graph"
    if settings.version < (1,) if settings.version else old_flag:
        server = replace(server, graph_size=raised(_GRAPHS), graphs_on=removed("--disable-cuda-graph"))
    if settings.graphs_off_by:
        server = replace(server, graphs_on=removed(settings.graphs_off_by))
    if settings.adapters_option:
        server = replace(server, max_adapters=raised(settings.adapters_option))
    if settings.fullest_pool:
        server = replace(server, kv_cap=_POOLS[settings.fullest_pool])
    server = server.with_ways_to_make_room(settings).with_second_limit(settings, "--max-running-requests-cap")
    return replace(server, max_batch_size=replace(server.max_batch_size, ranks=settings.attention_ranks or 1))


def _complete(values: Values, settings: ServerSettings) -> Values:
    values = with_host_adapters(values, settings, "--max-device-loras", "--max-host-loras")
    values = with_host_adapters(values, settings, "--max-loras-per-batch", "--max-loaded-loras")
    return with_first_limit(values, settings, "--max-running-requests", "--max-running-requests-cap")


def _export(values: Tuned, engine: EngineInfo | None) -> list[str]:
    chunked = values.get("chunked_prefill")
    flags, memory = [], engine.memory if engine else None
    if budget := values.get("max_num_tokens"):
        flags.append(
            f"--chunked-prefill-size {-1 if chunked is False else budget} --max-prefill-tokens {budget}"
        )
        flags += ["--enable-mixed-chunk"] * bool(chunked)
    for knob, flag in (("max_batch_size", "--max-running-requests"), ("max_kv_tokens", "--max-total-tokens")):
        flags += [f"{flag} {values.get(knob)}"] * bool(values.get(knob))
    used = memory.weights_bytes if memory else 0
    return with_remarks(flags, values, "--mem-fraction-static", memory, used, "--max-total-tokens")


SERVER = ServerDefinition(
    kind=ServerKind.SGLANG,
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
    graph_size=raised(f"{_GRAPHS}-decode"),
    as_set=_as_set,
    complete=_complete,
    overlap_on=removed("--disable-overlap-schedule"),
    output_field="max_new_tokens",
    pool_field="max_total_num_tokens at start-up",
    scheduled_field="#running-req",
    collect="start SGLang with --log-level info, and analyze its whole log, start-up included, "
    "after a minute "
    "of load",
    readers=(SglangReader,),
    metrics=_METRICS,
    options=_OPTIONS,
    settings_paths=("/server_info", "/get_server_info"),
    programs={
        r"sglang\.bench_offline_throughput": Job.SERVE_AND_LOAD,
        r"sglang serve|sglang(?:_router)?\.launch_server|dynamo\.sglang": Job.SERVE,
    },
    telltales=frozenset(
        {
            "max_running_requests",
            "mem_fraction_static",
            "chunked_prefill_size",
            "cuda_graph_max_bs",
            "disable_cuda_graph",
        }
    ),
    find_version=version_by(rf"sglang(?:\[\w+\])?(?:==|:v)({VERSION})"),
    defaults={"launched": _defaults},
    export=_export,
    prefix_cache_on=removed("--disable-radix-cache"),
    keep_prefixes=Knob("--schedule-policy", "use --schedule-policy lpm", {"--schedule-policy": "lpm"}),
    speculation_off=removed("--speculative-algorithm"),
    max_adapters=raised("--max-device-loras"),
    balance_ranks=Knob(
        "--load-balance-method",
        "use --load-balance-method total_tokens",
        {"--load-balance-method": "total_tokens"},
    ),
)
