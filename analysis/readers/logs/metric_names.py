"""Each server's Prometheus metrics in common terms."""

from batchscope.records.server_log import ServerKind

# The concept, then its names over the versions. `name/value` stands for the series with that label value.
METRICS: dict[ServerKind, tuple[str, dict[str, str]]] = {
    ServerKind.VLLM: (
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
            "request_s": "e2e_request_latency_seconds_sum",
            "cache_config": "cache_config_info",
        },
    ),
    ServerKind.SGLANG: (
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
            "request_s": "e2e_request_latency_seconds_sum",
        },
    ),
    ServerKind.TGI: (
        "tgi_",
        {
            "scheduled": "batch_current_size",
            "queued": "queue_size",
            "kv_claimed_tokens": "batch_current_max_tokens",
            "kv_tokens": "batch_max_total_tokens",
            "steps": "batch_inference_count",
            "refused": "request_failure/overloaded",
            "finished": "request_success",
            "sum_prompt_tokens": "request_input_length_sum",
            "count_prompt_tokens": "request_input_length_count",
            "sum_output_tokens": "request_max_new_tokens_sum",
            "count_output_tokens": "request_max_new_tokens_count",
            "sum_generated_tokens": "request_generated_tokens_sum",
            "count_generated_tokens": "request_generated_tokens_count",
            "queue_s": "request_queue_duration_sum",
            "validation_s": "request_validation_duration_sum",
            "request_s": "request_duration_sum",
        },
    ),
    ServerKind.LLAMACPP: (
        "llamacpp[:_]",
        {
            "scheduled": "requests_processing",
            "queued": "requests_deferred",
            "kv_usage": "kv_cache_usage_ratio",
            "steps": "n_decode_total",  # the token counters move only when a request ends
        },
    ),
    ServerKind.TRITON: (
        "nv_",
        {
            "active": "trt_llm_request_metrics/active",
            "scheduled": "trt_llm_request_metrics/scheduled",
            "context_requests": "trt_llm_request_metrics/context",
            "max_batch_size": "trt_llm_request_metrics/max",
            "kv_blocks": "trt_llm_kv_cache_block_metrics/max",
            "kv_blocks_used": "trt_llm_kv_cache_block_metrics/used",
            "kv_blocks_free": "trt_llm_kv_cache_block_metrics/free",
            "tokens_per_block": "trt_llm_kv_cache_block_metrics/tokens_per",
            "context_tokens": "trt_llm_inflight_batcher_metrics/total_context_tokens "
            "trt_llm_v1_metrics/total_context_tokens",
            "paused": "trt_llm_inflight_batcher_metrics/paused_requests "
            "trt_llm_inflight_batcher_metrics/terminated_requests",
            "lockstep": "trt_llm_v1_metrics/empty_generation_slots "
            "trt_llm_v1_metrics/total_generation_tokens",
            "steps": "trt_llm_general_metrics/iteration_counter",
            # These say nothing of the engine's batch, but show a backlog at the Python models around it.
            "stage_total_us": "inference_request_duration_us",
            "stage_queue_us": "inference_queue_duration_us",
            "stage_pending": "inference_pending_request_count",
        },
    ),
    ServerKind.TRTLLM: (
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
            "request_s": "e2e_request_latency_seconds_sum",
        },
    ),
    ServerKind.BATCHSCOPE: (
        "batchscope_",
        {
            "scheduled": "scheduled_requests",
            "queued": "waiting_requests",
            "kv_blocks": "kv_blocks_max",
            "kv_blocks_used": "kv_blocks_used",
            "kv_blocks_reserved": "kv_blocks_reserved",
            "tokens_per_block": "tokens_per_block",
            "max_batch_size": "max_batch_size",
            "max_num_tokens": "max_num_tokens",
            "evictions": "paused_requests_total",
            "finished": "requests_total",
            "prompt_tokens": "context_tokens_total",
            "output_tokens": "generated_tokens_total",
        },
    ),
}
