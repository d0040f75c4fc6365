"""What rules may ask of a server: how it admits requests, and how it spells its settings."""

from dataclasses import dataclass

from batchscope.records.server_log import ServerKind


@dataclass(frozen=True)
class Knob:
    name: str
    change: str  # an instruction; {value} stands for the advised value

    def advise(self, value: object = None) -> str:
        return self.change.format(value=value)


def _raised(name: str, after: str = "") -> Knob:
    return Knob(name, f"raise {name} to {{value}}{after}")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    title: str
    reserves: bool  # by default, it holds KV room for output that is not yet written
    waits_only_at_cap: bool = False
    runs_on_cpus: bool = False
    kv_cap: Knob
    kv_fraction: Knob | None  # None where the cap alone sizes the pool
    make_room: str = ""  # for the pool, other than by its fraction
    max_batch_size: Knob
    max_num_tokens: Knob
    chunking: Knob  # bounds how long a prompt can stall decoding
    in_flight: Knob | None = None
    reserve_less: Knob | None = None
    admit_fewer: Knob | None = None  # ends evictions, as the first thing to try
    no_evict: Knob | None = None
    frontend: Knob | None = None
    graphs_on: Knob | None = None
    graph_size: Knob | None = None
    graph_padding: Knob | None = None
    overlap_on: Knob | None = None
    # What the log calls these.
    output_field: str = "max_tokens"
    pool_field: str
    scheduled_field: str
    collect: str


_PBTXT = "tensorrt_llm/config.pbtxt"
_YAML = "the --extra_llm_api_options YAML"
_SCRAPE = "`diagnose analyze --follow http://HOST:PORT/metrics`"

DIALECTS = {
    ServerKind.TRITON: Dialect(
        title="Triton with TensorRT-LLM",
        reserves=True,
        kv_cap=Knob("max_tokens_in_paged_kv_cache", f"remove max_tokens_in_paged_kv_cache from {_PBTXT}"),
        kv_fraction=Knob(
            "kv_cache_free_gpu_mem_fraction", f"raise kv_cache_free_gpu_mem_fraction in {_PBTXT}"
        ),
        make_room="free memory by rebuilding the engine with a lower --max_num_tokens",
        max_batch_size=Knob(
            "max_batch_size",
            "rebuild the engine with trtllm-build --max_batch_size {value} (max_batch_size in config.pbtxt "
            "does not set this limit)",
        ),
        max_num_tokens=Knob(
            "max_num_tokens", "rebuild the engine with trtllm-build --max_num_tokens {value}"
        ),
        chunking=Knob(
            "enable_chunked_context",
            f"set enable_chunked_context to true in {_PBTXT}, on an engine built with "
            "--use_paged_context_fmha enable --max_num_tokens {value}",
        ),
        in_flight=Knob(
            "gpt_model_type",
            f"set gpt_model_type to inflight_fused_batching in {_PBTXT}, on an engine built with a "
            "paged KV cache",
        ),
        reserve_less=Knob(
            "batch_scheduler_policy",
            f"set batch_scheduler_policy to max_utilization in {_PBTXT} (a decoupled model also needs "
            "enable_chunked_context)",
        ),
        no_evict=Knob(
            "batch_scheduler_policy", f"set batch_scheduler_policy to guaranteed_no_evict in {_PBTXT}"
        ),
        frontend=Knob(
            "bls_instance_count",
            "raise bls_instance_count (instance_group.count in tensorrt_llm_bls/config.pbtxt) to {value}, or "
            "send requests to the ensemble model",
        ),
        pool_field='"Max KV cache blocks"',
        scheduled_field='"Scheduled Requests"',
        collect="run `tritonserver --log-verbose=1`, and analyze the whole log after a minute of load",
    ),
    ServerKind.TRTLLM: Dialect(
        title="trtllm-serve",
        reserves=True,
        kv_cap=Knob("kv_cache_config.max_tokens", f"remove kv_cache_config.max_tokens from {_YAML}"),
        kv_fraction=Knob(
            "kv_cache_config.free_gpu_memory_fraction",
            f"raise kv_cache_config.free_gpu_memory_fraction in {_YAML}",
        ),
        make_room="free memory with a lower max_num_tokens or kv_cache_config.dtype: fp8",
        max_batch_size=_raised("max_batch_size"),
        max_num_tokens=_raised("max_num_tokens"),
        chunking=Knob(
            "enable_chunked_prefill",
            f"set enable_chunked_prefill: true and max_num_tokens: {{value}} in {_YAML}",
        ),
        in_flight=Knob(
            "scheduler_config.capacity_scheduler_policy",
            f"set scheduler_config.capacity_scheduler_policy to GUARANTEED_NO_EVICT in {_YAML}",
        ),
        reserve_less=Knob(
            "scheduler_config.capacity_scheduler_policy",
            f"set scheduler_config.capacity_scheduler_policy to MAX_UTILIZATION in {_YAML}",
        ),
        no_evict=Knob(
            "scheduler_config.capacity_scheduler_policy",
            "set scheduler_config.capacity_scheduler_policy to GUARANTEED_NO_EVICT",
        ),
        graphs_on=Knob("cuda_graph_config", f"set cuda_graph_config with enable_padding: true in {_YAML}"),
        graph_size=_raised("cuda_graph_config.max_batch_size", ", with enable_padding: true"),
        graph_padding=Knob(
            "cuda_graph_config.enable_padding", f"set cuda_graph_config.enable_padding: true in {_YAML}"
        ),
        overlap_on=Knob("disable_overlap_scheduler", f"remove disable_overlap_scheduler from {_YAML}"),
        pool_field="maxNumBlocks",
        scheduled_field="the count of scheduled requests",
        collect=f"set `enable_iter_perf_stats: true` in {_YAML}, and run {_SCRAPE} under load",
    ),
    ServerKind.VLLM: Dialect(
        title="vLLM",
        reserves=False,
        kv_cap=Knob("--num-gpu-blocks-override", "remove --num-gpu-blocks-override"),
        kv_fraction=Knob("--gpu-memory-utilization", "raise --gpu-memory-utilization"),
        make_room="make room with an fp8 KV cache (--kv-cache-dtype), quantized weights or more GPUs",
        max_batch_size=_raised("--max-num-seqs"),
        max_num_tokens=_raised("--max-num-batched-tokens"),
        chunking=Knob(
            "--enable-chunked-prefill",
            "pass --enable-chunked-prefill (in vLLM 0.4.2 and later) with --max-num-batched-tokens {value}",
        ),
        admit_fewer=Knob("--max-num-seqs", "lower --max-num-seqs to {value}"),
        graphs_on=Knob("--enforce-eager", "remove --enforce-eager"),
        graph_size=_raised("--max-cudagraph-capture-size"),
        overlap_on=Knob("--async-scheduling", "remove --no-async-scheduling"),
        pool_field='"GPU KV cache size" at start-up',
        scheduled_field='"Running"',
        collect="start vLLM without --disable-log-stats, and analyze its whole log, start-up "
        "included, after a "
        f"minute of load; or run {_SCRAPE}",
    ),
    ServerKind.SGLANG: Dialect(
        title="SGLang",
        reserves=True,
        kv_cap=Knob("--max-total-tokens", "remove --max-total-tokens"),
        kv_fraction=Knob("--mem-fraction-static", "raise --mem-fraction-static"),
        make_room="make room with an fp8 KV cache (--kv-cache-dtype), quantized weights or more GPUs",
        max_batch_size=_raised(
            "--max-running-requests",
            " (speculative decoding lowers its default, data-parallel ranks divide it, and a Mamba model's "
            "--max-mamba-cache-size bounds it)",
        ),
        max_num_tokens=_raised("--chunked-prefill-size", ", and --max-prefill-tokens with it"),
        chunking=Knob(
            "--enable-mixed-chunk", "pass --enable-mixed-chunk with --chunked-prefill-size {value}"
        ),
        reserve_less=Knob(
            "--schedule-conservativeness", "lower --schedule-conservativeness and leave out ignore_eos"
        ),
        admit_fewer=Knob(
            "--schedule-conservativeness",
            "raise --schedule-conservativeness to about 1.3, or lower --max-running-requests to {value}",
        ),
        graphs_on=Knob("--disable-cuda-graph", "remove --disable-cuda-graph"),
        graph_size=_raised("--cuda-graph-max-bs", " (--cuda-graph-max-bs-decode from 1.0)"),
        overlap_on=Knob("--disable-overlap-schedule", "remove --disable-overlap-schedule"),
        output_field="max_new_tokens",
        pool_field="max_total_num_tokens at start-up",
        scheduled_field="#running-req",
        collect="start SGLang with --log-level info, and analyze its whole log, start-up included, "
        "after a minute "
        "of load",
    ),
    ServerKind.TGI: Dialect(
        title="TGI",
        reserves=True,
        kv_cap=Knob(
            "--max-batch-total-tokens", "remove --max-batch-total-tokens, so that memory sizes the pool"
        ),
        kv_fraction=Knob("--cuda-memory-fraction", "raise --cuda-memory-fraction if it is below 1"),
        make_room="make room with a lower --max-batch-prefill-tokens, an fp8 KV cache or more GPUs",
        max_batch_size=_raised("--max-batch-size"),
        max_num_tokens=_raised("--max-batch-prefill-tokens"),
        chunking=Knob("--max-batch-prefill-tokens", "on TGI 3, lower --max-batch-prefill-tokens to {value}"),
        frontend=_raised("--max-concurrent-requests"),
        graphs_on=Knob("--cuda-graphs", "remove --cuda-graphs 0"),
        graph_size=Knob("--cuda-graphs", "extend the list in --cuda-graphs up to {value}"),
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
        kv_cap=Knob("--ctx-size", "raise --ctx-size, or lower --parallel"),
        kv_fraction=None,
        max_batch_size=_raised(
            "--parallel", ", and --ctx-size in proportion: the slots divide it among them"
        ),
        max_num_tokens=_raised("--batch-size"),
        chunking=Knob("--batch-size", "lower --batch-size to {value}"),
        in_flight=Knob("--cont-batching", "remove --no-cont-batching"),
        frontend=_raised("--threads-http"),
        pool_field="n_ctx at start-up",
        scheduled_field="llamacpp:requests_processing",
        collect=f"start llama-server with --metrics, and run {_SCRAPE} under load",
    ),
    ServerKind.BATCHSCOPE: Dialect(
        title="the built-in engine",
        reserves=True,
        runs_on_cpus=True,
        kv_cap=Knob("--max-kv-tokens", "remove --max-kv-tokens (0 lifts a scenario's cap)"),
        kv_fraction=Knob("--kv-fraction", "raise --kv-fraction"),
        make_room="free memory by lowering --max-num-tokens",
        max_batch_size=_raised("--max-batch-size"),
        max_num_tokens=_raised("--max-num-tokens"),
        chunking=Knob("--max-num-tokens", "lower --max-num-tokens to {value}, with chunked prefill on"),
        in_flight=Knob("--policy", "use --policy guaranteed_no_evict"),
        reserve_less=Knob("--policy", "use --policy max_utilization"),
        no_evict=Knob("--policy", "use --policy guaranteed_no_evict"),
        frontend=Knob("--frontend-limit", "raise --frontend-limit to {value}, or remove it"),
        graphs_on=Knob("--no-cuda-graphs", "remove --no-cuda-graphs"),
        overlap_on=Knob("--no-overlap", "remove --no-overlap"),
        pool_field="the KV pool in the start-up memory budget",
        scheduled_field="scheduled_requests",
        collect="run `diagnose serve --iteration-log FILE`, and analyze the file after a minute of load",
    ),
}

HOW_TO_LOG = "\n".join(f"For {dialect.title}, {dialect.collect}." for dialect in DIALECTS.values())
