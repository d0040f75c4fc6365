"""Hand-sized logs and levels."""

import json

from batchscope.records.load import Level, Stats


def triton_line(active=48, scheduled=6, context=0, context_tokens=0, used=43, blocks=64, cap=128, **more):
    fields = {
        "Active Request Count": active,
        "Iteration Counter": more.pop("iteration", 910),
        "Max Request Count": cap,
        "Runtime CPU Memory Usage": 51200,
        "Timestamp": more.pop("timestamp", "07-12-2024 09:15:02"),
        "Context Requests": context,
        "Generation Requests": scheduled - context,
        "MicroBatch ID": more.pop("micro_batch", 0),
        "Paused Requests": more.pop("paused", 0),
        "Scheduled Requests": scheduled,
        "Total Context Tokens": context_tokens,
        "Free KV cache blocks": blocks - used,
        "Max KV cache blocks": blocks,
        "Tokens per KV cache block": 64,
        "Used KV cache blocks": used,
        **more,
    }
    message = json.dumps(fields, separators=(",", ":"))
    return f"I0712 09:15:02.104511 1 model_instance_state.cc:969] {json.dumps(message)}"


def level(concurrency, tokens_per_s, effective_batch=None, **more):
    fields = {
        "concurrency": concurrency,
        "completed": 100,
        "failed": 0,
        "failures": {},
        "mean_input_tokens": 128,
        "output_tokens": 12800,
        "output_tokens_estimated": False,
        "output_tokens_per_s": tokens_per_s,
        "effective_batch": effective_batch or concurrency,
        "ttft_ms": Stats(),
        "itl_ms": Stats(),
        "latency_ms": Stats(),
        "start_s": 0,
        "full_load_end_s": 1,
        "end_s": 1,
        "simulated": False,
    }
    return Level(**fields | more)
