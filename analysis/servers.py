"""Each server's spelling of the settings that advice names."""

from dataclasses import dataclass

from batchscope.records.server_log import ServerKind


@dataclass(frozen=True)
class Knob:
    name: str
    change: str  # an instruction; {value} stands for the advised value

    def advise(self, value: object = None) -> str:
        return self.change.format(value=value)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    kv_cap: Knob
    kv_fraction: Knob
    max_batch_size: Knob
    max_num_tokens: Knob
    in_flight: Knob
    evict: Knob
    no_evict: Knob
    # What the log calls these.
    pool_field: str
    scheduled_field: str
    paused_field: str
    collect: str


_PBTXT = "tensorrt_llm/config.pbtxt"

DIALECTS = {
    ServerKind.BATCHSCOPE: Dialect(
        kv_cap=Knob("--max-kv-tokens", "remove --max-kv-tokens (0 lifts a scenario's cap)"),
        kv_fraction=Knob("--kv-fraction", "raise --kv-fraction, or free memory by lowering --max-num-tokens"),
        max_batch_size=Knob("--max-batch-size", "raise --max-batch-size to {value}"),
        max_num_tokens=Knob("--max-num-tokens", "raise --max-num-tokens to {value}"),
        in_flight=Knob("--policy", "use --policy guaranteed_no_evict"),
        evict=Knob("--policy", "use --policy max_utilization"),
        no_evict=Knob("--policy", "use --policy guaranteed_no_evict"),
        pool_field="the KV pool in the start-up memory budget",
        scheduled_field="scheduled_requests",
        paused_field="paused_requests",
        collect="run `diagnose serve --iteration-log FILE`, and analyze the file after a minute of load",
    ),
    ServerKind.TRITON: Dialect(
        kv_cap=Knob("max_tokens_in_paged_kv_cache", f"remove max_tokens_in_paged_kv_cache from {_PBTXT}"),
        kv_fraction=Knob(
            "kv_cache_free_gpu_mem_fraction",
            f"raise kv_cache_free_gpu_mem_fraction in {_PBTXT}, or free memory by rebuilding the engine "
            "with a lower --max_num_tokens",
        ),
        max_batch_size=Knob(
            "max_batch_size",
            "rebuild the engine with trtllm-build --max_batch_size {value} (max_batch_size in config.pbtxt "
            "does not set this limit)",
        ),
        max_num_tokens=Knob(
            "max_num_tokens", "rebuild the engine with trtllm-build --max_num_tokens {value}"
        ),
        in_flight=Knob("gpt_model_type", f"set gpt_model_type to inflight_fused_batching in {_PBTXT}"),
        evict=Knob("batch_scheduler_policy", f"set batch_scheduler_policy to max_utilization in {_PBTXT}"),
        no_evict=Knob(
            "batch_scheduler_policy", f"set batch_scheduler_policy to guaranteed_no_evict in {_PBTXT}"
        ),
        pool_field='"Max KV cache blocks"',
        scheduled_field='"Scheduled Requests"',
        paused_field='"Paused Requests"',
        collect="run `tritonserver --log-verbose=1`, and analyze the whole log after a minute of load",
    ),
}

HOW_TO_LOG = (
    f"For Triton with TensorRT-LLM, {DIALECTS[ServerKind.TRITON].collect}. "
    f"For the built-in engine, {DIALECTS[ServerKind.BATCHSCOPE].collect}."
)
