"""Load tools' result files. tests/data/results/README.md says how the stored ones were made."""

import json
from pathlib import Path

import pytest

from batchscope.errors import InputError
from batchscope.workflows.analyze import analyze

DATA = Path(__file__).parents[1] / "data" / "results"
AIPERF, OTHER, GUIDELLM = DATA / "aiperf", DATA / "aiperf-other", DATA / "guidellm"
SUMMARY = "profile_export_aiperf.json"
AIPERF_16 = AIPERF / "concurrency16" / SUMMARY


def vllm_run(clients, slots=4, **changes):
    """By the keys in vLLM's source: 8 rounds of 101 tokens, after 20 ms of prefill and at 10 ms each."""
    running, count = min(clients, slots), 8 * clients
    run = {
        "date": "20260105-120000",
        "backend": "vllm",
        "label": None,
        "model_id": "m",
        "tokenizer_id": "m",
        "num_prompts": count,
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": clients,
        "duration": count / running * 1.02,
        "completed": count,
        "total_input_tokens": 200 * count,
        "total_output_tokens": 101 * count,
        "mean_ttft_ms": 20 + (clients / running - 1) * 1020,
        "mean_tpot_ms": 10.0,
        "median_tpot_ms": 10.0,
        "p99_tpot_ms": 11.0,
    }
    return run | changes


def trtllm_report(**changes):
    """64 requests sent at once, of which 8 run at a time for a second."""
    report = {
        "engine": {"model": "m", "model_path": "/secret/m", "backend": "Pytorch"},
        "world_info": {
            "tp_size": 1,
            "max_batch_size": 8,
            "max_num_tokens": 8192,
            "scheduling_policy": "GUARANTEED_NO_EVICT",
            "kv_cache_percentage": 90.0,
        },
        "request_info": {"num_requests": 64, "avg_input_length": 128.0, "avg_output_length": 100.0},
        "performance": {
            "total_latency_ms": 8000.0,
            "avg_request_latency_ms": 4500.0,
            "request_latency_percentiles_ms": {"p50": 5000, "p99": 8000, "minimum": 1000, "maximum": 8000},
        },
        "streaming_metrics": {
            "avg_ttft_ms": 3510.0,
            "avg_tpot_ms": 10.0,
            "ttft_percentiles": {"minimum": 10},
        },
    }
    return report | changes


def load(path):
    return json.loads(path.read_text())


def causes(analysis):
    return [finding.cause for finding in analysis.findings]


def refusal(path):
    with pytest.raises(InputError) as caught:
        analyze([path])
    return str(caught.value)
