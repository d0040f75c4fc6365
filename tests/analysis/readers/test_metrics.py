"""Prometheus text from each server."""

import pytest

from tests.support import lines
from tests.support.reading import only_log, read


def triton_metrics(family, label, **values):
    return "".join(
        f'nv_trt_llm_{family}_metrics{{{label}="{name}",model="tensorrt_llm",version="1"}} {value}\n'
        for name, value in values.items()
    )


TRITON = triton_metrics("request", "request_type", active=48, max=128, scheduled=6, context=0)
TRITON += triton_metrics("kv_cache_block", "kv_cache_block_type", max=64, free=16, used=48, tokens_per=64)


@pytest.mark.parametrize(
    ("text", "server", "expected"),
    [
        (lines.vllm_metrics(14, 50, 0.982), "vllm", (14, 50, 0.982)),
        (
            'vllm:num_requests_running{model_name="m"} 14.0\nvllm:num_requests_swapped{model_name="m"} 2.0\n'
            'vllm:num_requests_waiting{model_name="m"} 5e+01\nvllm:gpu_cache_usage_perc{model_name="m"} 0.5',
            "vllm",
            (14, 52, 0.5),
        ),
        (
            "\n".join(
                f'sglang:{name}{{model_name="m",tp_rank="{rank}"}} {value}'
                for name, value in (("num_running_reqs", 14), ("num_queue_reqs", 30), ("token_usage", 0.91))
                for rank in (0, 1)
            ),
            "sglang",
            (14, 30, 0.91),
        ),
        ("tgi_batch_current_size 4\ntgi_queue_size 60", "tgi", (4, 60, None)),
        (lines.llamacpp_metrics(2, 6), "llamacpp", (2, 6, None)),
        (TRITON, "trtllm-triton", (6, 42, 0.75)),
        (  # its "running" is all that are active
            "trtllm_num_requests_running 80\ntrtllm_num_requests_waiting 0\ntrtllm_num_scheduled_requests 3",
            "trtllm",
            (3, 77, None),
        ),
    ],
)
def test_one_scrape(text, server, expected):
    log = only_log(text)
    (sample,) = log.samples
    assert (log.server, (sample.scheduled, sample.waiting, sample.kv_usage)) == (server, expected)


def test_the_pools_size_comes_from_labels():
    info = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="2100",num_gpu_blocks_override="None"} 1.0'
    settings = only_log(info, lines.vllm_metrics(1, 0, 0.1)).settings
    assert (settings.kv_blocks, settings.tokens_per_block, settings.kv_block_cap) == (2100, 16, None)


def test_counters_are_differenced_between_scrapes():
    scrapes = [
        f"# 2025-01-20 10:00:{10 * n:02}\n" + lines.vllm_metrics(8, 2, 0.9, tokens=500 * n, preemptions=3 * n)
        for n in (1, 2)
    ]
    first, second = only_log(*scrapes).samples
    assert (first.paused, first.output_tokens_per_s) == (None, None)
    assert (second.paused, second.output_tokens_per_s) == (3, 50)


def test_counters_that_begin_again_mark_a_restart():
    logs = read(*(lines.vllm_metrics(8, 2, 0.9, tokens=tokens) for tokens in (500, 900, 20))).logs
    assert [len(log.samples) for log in logs] == [2, 1]
