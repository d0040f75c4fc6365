"""Each server's lines, with invented numbers. `at` is in seconds after 10:00."""


def clock(at):
    return f"{10 + at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}"


def vllm(running, waiting, usage, *, prompt=900.0, output=None, at=0, engine=0, more=""):
    output = 30.0 * running if output is None else output
    return (
        f"INFO 09-20 {clock(at)} [loggers.py:123] Engine {engine:03}: Avg prompt throughput: {prompt:.1f} "
        f"tokens/s, Avg generation throughput: {output:.1f} tokens/s, Running: {running} reqs, Waiting: "
        f"{waiting} reqs, {more}GPU KV cache usage: {usage:.1f}%, Prefix cache hit rate: 3.0%"
    )


def vllm_run(*rows, start=0, **options):
    """A line in 10 s for each (running, waiting, usage), or with a fourth item of options."""
    return [
        vllm(*row[:3], at=start + 10 * index, **options | (row[3] if row[3:] else {}))
        for index, row in enumerate(rows)
    ]


def vllm_v0(running, swapped, pending, usage, at=0):
    return (
        f"INFO 09-20 {clock(at)} metrics.py:351] Avg prompt throughput: 900.0 tokens/s, Avg generation "
        f"throughput: 410.5 tokens/s, Running: {running} reqs, Swapped: {swapped} reqs, Pending: {pending} "
        f"reqs, GPU KV cache usage: {usage}%, CPU KV cache usage: 0.0%."
    )


def vllm_metrics(running, waiting, usage, *, tokens=1000, preemptions=0, finished=100):
    labels = '{engine="0",model_name="org/model"}'
    return (
        "# HELP vllm:num_requests_running Number of requests in model execution batches.\n"
        "# TYPE vllm:num_requests_running gauge\n"
        f"vllm:num_requests_running{labels} {running}.0\n"
        f"vllm:num_requests_waiting{labels} {waiting}.0\n"
        f"vllm:kv_cache_usage_perc{labels} {usage}\n"
        f"vllm:num_preemptions_total{labels} {preemptions}.0\n"
        f"vllm:generation_tokens_total{labels} {tokens}.0\n"
        f"vllm:request_success_total{labels} {finished}.0\n"
    )


def sglang_decode(running, queue, usage, *, output=None, graph=True, at=0, rank=" TP0"):
    output = 40.0 * running if output is None else output
    return (
        f"[2025-09-20 {clock(at)}{rank}] Decode batch. #running-req: {running}, #token: {int(usage * 1e5)}, "
        f"token usage: {usage:.2f}, cuda graph: {graph}, gen throughput (token/s): {output:.2f}, "
        f"#queue-req: {queue}"
    )


def sglang_prefill(new, tokens, running, queue, usage=0.2, at=0):
    return (
        f"[2026-09-20 {clock(at)}] Prefill batch, #new-seq: {new}, #new-token: {tokens}, #cached-token: 40, "
        f"token usage: {usage:.2f}, #running-req: {running}, #queue-req: {queue}, #pending-token: 14000, "
        "cuda graph: False, input throughput (token/s): 5200.00"
    )


def sglang_retraction(count, at=0):
    return (
        f"[2025-09-20 {clock(at)} TP0] KV cache pool is full. Retract requests. #retracted_reqs: {count}, "
        "#new_token_ratio: 0.3000 -> 0.7200"
    )


def trtllm(iteration, scheduled, host_ms=12.3, device_ms=11.8, rank=0):
    return (
        f"[06/06/2026-10:00:01] [TRT-LLM] [I] [_torch][RANK {rank}] iter = {iteration}, "
        f"global_rank = {rank}, rank = {rank}, num_scheduled_requests = {scheduled}, kv_cache_util = 0.412, "
        f"currank_total_requests = 0/90, host_step_time = {host_ms}ms, "
        f"prev_device_step_time = {device_ms}ms, timestamp = 2026-06-06 10:00:01, "
        "states = {'num_ctx_requests': 0, 'num_ctx_tokens': 0, 'num_generation_tokens': 64}"
    )


def trtllm_statistics(iteration=7, active=40, queued=9, scheduled=5):
    return {
        "cpuMemUsage": 0,
        "crossKvCacheStats": None,
        "inflightBatchingStats": {
            "microBatchId": 0,
            "numContextRequests": 1,
            "numCtxTokens": 200,
            "numGenRequests": scheduled - 1,
            "numPausedRequests": 0,
            "numScheduledRequests": scheduled,
        },
        "iter": iteration,
        "iterLatencyMS": 14.5,
        "kvCacheStats": {"freeNumBlocks": 20, "maxNumBlocks": 100, "tokensPerBlock": 32, "usedNumBlocks": 80},
        "maxNumActiveRequests": 64,
        "numActiveRequests": active,
        "numQueuedRequests": queued,
        "staticBatchingStats": {"emptyGenSlots": 0, "numContextRequests": 0, "numScheduledRequests": 0},
        "timestamp": "05-06-2025 10:00:01.250000",
    }


def tgi_request(at, queue_s, inference_s, validation="310.5µs"):
    return (
        f"2025-01-20T{clock(at)}.000000Z  INFO generate{{parameters=GenerateParameters {{ best_of: None, "
        f'max_new_tokens: Some(100) }} total_time="{queue_s + inference_s}s" validation_time="{validation}" '
        f'queue_time="{queue_s}s" inference_time="{inference_s}s" time_per_token="30ms" seed="None"}}: '
        "text_generation_router::server: router/src/server.rs:402: Success"
    )


def llamacpp_metrics(processing, deferred, decodes=50):
    return (
        f"llamacpp:n_decode_total {decodes}\nllamacpp:requests_processing {processing}\n"
        f"llamacpp:requests_deferred {deferred}\n"
    )
