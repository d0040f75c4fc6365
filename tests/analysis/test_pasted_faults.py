"""Each cause as a few pasted lines or a setting show it, beside a near miss that does not."""

import pytest

from tests.support.lines import (
    llamacpp_metrics,
    sglang_decode,
    sglang_prefill,
    sglang_retraction,
    tgi_request,
    trtllm,
    vllm_metrics,
    vllm_run,
    vllm_v0,
)
from tests.support.reading import findings_of, top
from tests.support.records import triton_line

STUCK = {"prompt": 0, "output": 0}
PREFILLING = {"prompt": 9000, "output": 12}
TGI_LENGTHS = "".join(
    f"tgi_request_{name}_sum {100 * mean}\ntgi_request_{name}_count 100\n"
    for name, mean in (("input_length", 100), ("max_new_tokens", 7900), ("generated_tokens", 200))
)
TGI = "tgi_batch_current_size 12\ntgi_queue_size 50\ntgi_batch_max_total_tokens 100000\n"
TGI += "tgi_batch_current_max_tokens 96000\n"
CLIENT = "import httpx\nCONCURRENCY = 300"


def triton_times(queue_us):
    return [
        f'nv_inference_{name}_duration_us{{model="{model}",version="1"}} {value}'
        for name, model, value in (
            ("request", "tensorrt_llm_bls", 10**9 + queue_us),
            ("queue", "tensorrt_llm_bls", queue_us),
            ("request", "tensorrt_llm", 10**9),
        )
    ]


@pytest.mark.parametrize(
    ("lines", "cause", "knob"),
    [
        (vllm_run((14, 50, 98), (13, 51, 99), (15, 49, 97)), "kv_pool_exhausted", "--gpu-memory-utilization"),
        (vllm_run((14, 0, 98), (13, 0, 99), (15, 0, 97)), "healthy", None),
        ([TGI + TGI_LENGTHS], "kv_over_reserved", "max_new_tokens"),
        ([TGI], "kv_pool_exhausted", "--cuda-memory-fraction"),
        ([vllm_v0(20, 9, 30, 99.1, at) for at in (0, 5)], "preemption_thrash", "--gpu-memory-utilization"),
        (
            [
                line
                for at in range(3)
                for line in (sglang_decode(60, 9, 0.99, at=at), sglang_retraction(6, at))
            ],
            "preemption_thrash",
            "--mem-fraction-static",
        ),
        ([vllm_metrics(8, 0, 0.1, preemptions=40, finished=90_000)], "healthy", None),
        (vllm_run((32, 90, 11), (32, 88, 12), (31, 91, 12)), "batch_size_cap", "--max-num-seqs"),
        (vllm_run((32, 0, 11), (32, 0, 12), (32, 0, 12)), "healthy", None),
        (vllm_run((9, 55, 3), (64, 0, 12), (64, 0, 14)), "healthy", None),  # an opening burst
        (vllm_run(*[(256, 40, 93)] * 6), "batch_size_cap", "--max-num-seqs"),
        ([*vllm_run((30, 0, 9)), "vllm.v1.engine.exceptions.EngineDeadError"], "undetermined", None),
        (["vllm bench serve --request-rate 0.5 --max-concurrency 64", *vllm_run((6, 0, 9))], "healthy", None),
        (vllm_run((1, 0, 6, {"output": 41}), (2, 0, 12, {"prompt": 3200, "output": 9})), "healthy", None),
        (
            ["Setting max batch total tokens to 9000", *(tgi_request(at, 20, 4) for at in range(60))],
            "kv_pool_exhausted",
            "--max-batch-total-tokens",
        ),
        ([llamacpp_metrics(2, 6)], "batch_size_cap", "--parallel"),
        ([llamacpp_metrics(2, 0)], "healthy", None),
        (
            ["vllm serve m --max-num-batched-tokens 512", *vllm_run(*[(16, 80, 9, {"prompt": 14_000})] * 3)],
            "token_budget_cap",
            "--max-num-batched-tokens",
        ),
        (
            vllm_run((21, 80, 9), (17, 85, 7), (26, 77, 9), prompt=30_000, output=90),
            "compute_saturated",
            None,
        ),
        (
            vllm_run(*[(40, 0, 9)] * 4, output=1500) + vllm_run(*[(128, 0, 30)] * 4, start=100, output=1600),
            "compute_saturated",
            None,
        ),
        (
            vllm_run(*[(40, 0, 9)] * 4, output=1500) + vllm_run(*[(128, 0, 30)] * 4, start=100, output=4000),
            "healthy",
            None,
        ),
        (["llama-server -m m.gguf -np 8 -nocb"], "static_batching", "--cont-batching"),
        (triton_times(9 * 10**9), "frontend_serialized", "bls_instance_count"),
        (triton_times(10**6), "undetermined", None),
        (
            ["max_ongoing_requests: 5", *vllm_run(*[(5, 0, 1)] * 3)],
            "frontend_serialized",
            "max_ongoing_requests",
        ),
        (["max_ongoing_requests: 5", *vllm_run(*[(2, 0, 1)] * 3)], "healthy", None),
        ([CLIENT, *vllm_run(*[(100, 0, 20)] * 3)], "client_limited", None),
        ([CLIENT, *vllm_run(*[(290, 0, 60)] * 3)], "healthy", None),
        (
            vllm_run((30, 0, 20), (31, 0, 35, PREFILLING), (31, 0, 50, PREFILLING), (31, 0, 50)),
            "prefill_interference",
            "--max-num-batched-tokens",
        ),
        (vllm_run((30, 0, 20), (1, 0, 15, PREFILLING), (1, 0, 30, PREFILLING)), "healthy", None),
        (
            [sglang_prefill(1, 8192, 40, 0, at=at) for at in range(6)],
            "prefill_interference",
            "--enable-mixed-chunk",
        ),
        (
            [trtllm(n, 37, host_ms=31.0, device_ms=9.5) for n in range(3)],
            "host_bound",
            "cuda_graph_config.enable_padding",
        ),
        ([trtllm(n, 37) for n in range(3)], "undetermined", None),
        (
            [sglang_decode(8, 0, 0.1, output=800), sglang_decode(9, 0, 0.1, output=300, graph=False, at=1)],
            "host_bound",
            "--cuda-graph-max-bs-decode",
        ),
        (
            [sglang_decode(8, 0, 0.1, output=800), sglang_decode(9, 0, 0.1, output=880, graph=False, at=1)],
            "healthy",
            None,
        ),
        (vllm_run((9, 2, 30), (9, 4, 30, STUCK), (9, 7, 30, STUCK)), "engine_stalled", None),
        (vllm_run((9, 0, 30), (0, 0, 0, STUCK), (0, 0, 0, STUCK)), "healthy", None),
        ([vllm_metrics(9, 0, 0.3, tokens=500)] * 2, "engine_stalled", None),
        ([vllm_metrics(9, 0, 0.3, tokens=tokens) for tokens in (500, 900)], "healthy", None),
        (vllm_run((13, 40, 20), (19, 34, 31), (7, 46, 12)), "undetermined", None),
    ],
)
def test_the_first_cause_and_its_knob(lines, cause, knob):
    finding = top(*lines)
    assert (finding.cause, finding.knob) == (cause, knob)


def test_an_idle_tritons_stale_gauges_are_no_stall():
    def scrape(active):
        gauges = {"active": active, "scheduled": 1}
        return [
            *(f'nv_trt_llm_request_metrics{{request_type="{name}"}} {n}' for name, n in gauges.items()),
            'nv_trt_llm_general_metrics{general_type="iteration_counter"} 70',
        ]

    assert top(*scrape(0) * 3).cause != "engine_stalled"
    assert top(*scrape(1) * 3).cause == "engine_stalled"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("fill_template.py -i config.pbtxt max_tokens_in_paged_kv_cache:2560", "kv_pool_exhausted"),
        ("fill_template.py -i config.pbtxt max_tokens_in_paged_kv_cache:256000", "undetermined"),
        ("fill_template.py -i tensorrt_llm_bls/config.pbtxt bls_instance_count:1", "frontend_serialized"),
        ("pip install tensorrt_llm==0.9.0\ntrtllm-build --output_dir e", "batch_size_cap"),
        ("pip install tensorrt_llm==0.16.0\ntrtllm-build --output_dir e", "undetermined"),
        ("vllm serve m --max-num-seqs 16\nvllm bench serve --max-concurrency 64", "batch_size_cap"),
        ("vllm serve m --max-num-seqs 64\nvllm bench serve --max-concurrency 16", "undetermined"),
        ("vllm serve m --enforce-eager", "host_bound"),
    ],
)
def test_settings_alone_give_a_finding_at_low_confidence(text, cause):
    finding = top(text)
    assert (finding.cause, finding.confidence) == (cause, "possible")
    assert finding.at.startswith("log")


def test_a_batch_of_longest_reservations_shows_without_a_queue():
    start = "trtllm-serve m --max_seq_len 32768\nAllocated 55 GiB for max tokens in paged KV cache (400000)."
    assert top(start, trtllm(1, 12)).cause == "kv_over_reserved"
    assert top(start, trtllm(1, 11)).cause == "undetermined"
    assert top(start, trtllm(1, 12), clients=12).cause == "healthy"


def test_the_next_limit_and_the_value():
    finding = top(*vllm_run(*[(32, 68, 50)] * 3))
    assert (finding.cause, finding.value) == ("batch_size_cap", 128)
    assert (finding.next_limit.cause, finding.next_limit.requests) == ("kv_pool_exhausted", 64)


def test_undetermined_names_candidates_and_a_command():
    finding = top("tgi_batch_current_size 7\ntgi_queue_size 50")
    assert finding.cause == "undetermined"
    assert any(line.startswith("candidate: kv_pool_exhausted") for line in finding.evidence)
    assert "`diagnose analyze --follow http://HOST:PORT/metrics`" in finding.fix


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("clients,tok/s\n1,70\n8,520\n16,990", "healthy"),
        ("clients,tok/s\n1,73\n50,193\n100,194", "undetermined"),
        ("clients,tok/s,ITL ms\n1,70,14\n128,3000,42\n256,3100,82", "compute_saturated"),
        ("clients,tok/s,ITL ms\n1,70,14\n128,500,16\n256,505,16", "undetermined"),
    ],
)
def test_a_table_alone(table, cause):
    assert [finding.cause for finding in findings_of(table)] == [cause]


def test_a_table_gives_the_load_that_a_line_hides():
    finding = top(
        "clients,tok/s\n1,73\n50,193\n100,194", "", triton_line(active=8, scheduled=8, cap=8, blocks=6000)
    )
    assert (finding.summary, finding.value) == ("8 of 100 requests were running", 128)


def test_a_fraction_that_is_high_already_is_not_to_be_raised():
    lines = vllm_run((14, 50, 98), (13, 51, 99))
    assert top("vllm serve m --gpu-memory-utilization 0.5", *lines).fix.startswith("raise --gpu-memory")
    assert top("vllm serve m --gpu-memory-utilization 0.98", *lines).fix.startswith("make room")


def test_a_fault_of_an_earlier_start_says_so():
    start = "GPU KV cache size: 90,000 tokens"
    finding = top(start, *vllm_run(*[(8, 50, 5)] * 3), start, *vllm_run((58, 0, 30), start=99))
    assert "this is an earlier start: the latest runs from log:6" in finding.evidence
