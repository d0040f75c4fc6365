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


def gauges(prefix, labels, **values):
    return "".join(f"{prefix}{name}{{{labels}}} {value}\n" for name, value in values.items())


def batches(text):
    return [(log.samples[-1].scheduled, log.samples[-1].waiting) for log in read(text).logs]


@pytest.mark.parametrize(
    "labels",
    [
        ('model_name="llama,eu"', 'model_name="llama,us"'),
        ('model_name="m",replica="a"', 'model_name="m",replica="b"'),
        ('route="/v1/{model}/chat",pod="a",', 'route="/v1/{model}/chat",pod="b",'),
    ],
)
def test_any_label_that_tells_batches_apart_tells_engines_apart(labels):
    text = gauges("vllm:num_requests_", labels[0], running=24, waiting=30)
    assert batches(text + gauges("vllm:num_requests_", labels[1], running=12, waiting=0)) == [
        (24, 30),
        (12, 0),
    ]


def test_an_empty_priority_is_the_total():
    text = "".join(
        gauges("sglang:", f'priority="{priority}"', num_running_reqs=running, num_queue_reqs=queued)
        for priority, running, queued in (("0", 24, 12), ("", 32, 20), ("10", 8, 8))
    )
    assert batches(text) == [(32, 20)]


def test_a_series_without_the_rank_joins_the_only_rank():
    text = gauges("trtllm_num_", 'model_name="m"', requests_running=100)
    assert batches(text + gauges("trtllm_num_", 'dp_rank="0",model_name="m"', scheduled_requests=20)) == [
        (20, 80)
    ]


def test_rates_leave_out_cached_prompts_and_the_polling_scheduler():
    def scrape(at):
        text = f"# 2026-09-20 {lines.clock(at)}\n" + lines.vllm_metrics(8, 0, 0.1, tokens=100 * at)
        text += gauges("vllm:", 'model_name="org/model"', prompt_tokens_total=9000 * at)
        text += gauges("vllm:", 'source="local_compute"', prompt_tokens_by_source_total=90 * at)
        for name, component, cores in (("", "a", 0.5), ("", "b", 0.1), ("scheduler_", "c", 1)):
            text += f'sglang:{name}process_cpu_seconds_total{{component="{component}"}} {cores * at}\n'
        return text

    sample = only_log(scrape(10), scrape(20)).samples[-1]
    assert (sample.prompt_tokens_per_s, sample.frontend_cores) == (90, 0.5)
