"""Each server's log lines, old and new, in common terms."""

import json

import pytest

from batchscope.records.choices import Policy
from batchscope.records.server_log import EventKind
from tests.support import lines
from tests.support.reading import only_log, read, settings_of

STATES = "states = {'num_ctx_requests': 1, 'num_ctx_tokens': 90, 'num_generation_tokens': 16}"
STATISTICS = {
    "iteration": 7,
    "scheduled": 5,
    "waiting": 44,
    "kv_usage": 0.8,
    "tokens": 204,
    "step_ms": 14.5,
}
SAMPLES = {
    "vllm-v0": (
        lines.vllm_v0(14, 3, 50, 98.2),
        {"scheduled": 14, "waiting": 53, "swapped": 3, "kv_usage": 0.982, "output_tokens_per_s": 410.5},
    ),
    "vllm-v1": (
        "(APIServer pid=41) " + lines.vllm(14, 50, 98.2, more="Deferred: 2 reqs, Preemptions: 4, "),
        {"scheduled": 14, "waiting": 50, "paused": 4, "kv_usage": 0.982, "prompt_tokens_per_s": 900},
    ),
    "vllm-step": (
        "Engine 000: Iteration(77): 1 context requests, 512 context tokens, 13 generation requests, 13 "
        "generation tokens, iteration elapsed time: 21.40 ms, GPU KV cache usage: 61.0%",
        {"iteration": 77, "scheduled": 14, "waiting": None, "tokens": 525, "step_ms": 21.4, "kv_usage": 0.61},
    ),
    "sglang-decode": (
        lines.sglang_decode(14, 30, 0.91, output=610.2),
        {"scheduled": 14, "waiting": 30, "kv_usage": 0.91, "graph": True, "output_tokens_per_s": 610.2},
    ),
    "sglang-prefill": (
        lines.sglang_prefill(2, 900, 12, 30),
        {"scheduled": 14, "waiting": 30, "context_requests": 2, "tokens": 900, "graph": None},
    ),
    "sglang-old": (
        "[10:00:01 TP0] Prefill batch. #new-seq: 2, #new-token: 900, #cached-token: 40, cache hit rate: "
        "4.20%, #running-req: 12, #queue-req: 30",
        {"scheduled": 14, "waiting": 30, "kv_usage": None},
    ),
    "sglang-hybrid": (
        "[2026-09-20 10:00:02] Decode batch [123], #running-req: 14, #full token: 9100, full token usage: "
        "0.31, #swa token: 900, swa token usage: 0.97, gen throughput (token/s): 610.20, #queue-req: 30, ",
        {"scheduled": 14, "waiting": 30, "kv_usage": 0.97},
    ),
    "trtllm-seconds": (
        "[05/06/2025-10:00:01] [TRT-LLM] [I] iter = 310, global_rank = 0, rank = 0, currank_total_requests = "
        f"0/0, elapsed_time = 0.0123s, timestamp = 2025-05-06 10:00:01, num_scheduled_requests: 13, {STATES}",
        {"iteration": 310, "scheduled": 13, "waiting": None, "step_ms": 12.3, "tokens": 102},
    ),
    "trtllm-padded": (
        lines.trtllm(310, 13),
        {"scheduled": 13, "tokens": 13, "kv_usage": 0.412, "step_ms": 12.3, "device_ms": 11.8},
    ),
    "trtllm-no-device-time": (lines.trtllm(310, 13).replace("11.8ms", "N/A"), {"device_ms": None}),
    "trtllm-serve": (json.dumps([lines.trtllm_statistics()]), STATISTICS),
    "trtllm-serve-pretty": (json.dumps([lines.trtllm_statistics()], indent=2), STATISTICS),
    "trtllm-bench": (str(lines.trtllm_statistics()), STATISTICS),
    "llamacpp-slots": (
        json.dumps(
            [{"id": n, "n_ctx": 512, "is_processing": n < 3, "params": {"seed": 1}} for n in range(4)]
        ),
        {"scheduled": 3, "waiting": None},
    ),
    "llamacpp-old-slots": (
        json.dumps([{"id": n, "n_ctx": 512, "state": n % 2} for n in range(4)]),
        {"scheduled": 2},
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_line_gives_its_sample(name):
    text, expected = SAMPLES[name]
    log = only_log(text)
    (sample,) = log.samples
    assert name.startswith(log.server)
    assert {key: getattr(sample, key) for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[TensorRT-LLM][INFO] TRTGptModel maxNumSequences: 128\n"
            "[TensorRT-LLM][INFO] TRTGptModel maxNumTokens: 8192\n"
            "[TensorRT-LLM][INFO] Capacity Scheduler Policy: MAX_UTILIZATION\n"
            "[TensorRT-LLM][INFO] Number of blocks in KV cache primary pool: 64\n"
            "[TensorRT-LLM][INFO] Number of tokens per block: 64.",
            {
                "max_batch_size": 128,
                "max_num_tokens": 8192,
                "policy": Policy.MAX_UTILIZATION,
                "kv_tokens": 4096,
            },
        ),
        (  # the first pool is built for profiling
            "[MemUsageChange] Allocated 0.50 GiB for max tokens in paged KV cache (4096).\n"
            "[MemUsageChange] Allocated 50 GiB for max tokens in paged KV cache (409600).",
            {"kv_tokens": 409_600},
        ),
        (
            json.dumps(
                {"version": "0.11.0", "build_config": {"max_batch_size": 8, "max_num_tokens": 512}}, indent=1
            ),
            {"max_batch_size": 8, "max_num_tokens": 512},
        ),
        (
            "INFO 09-20 10:00:00 [kv_cache_utils.py:1] GPU KV cache size: 33,600 tokens, Maximum concurrency "
            "for 8,192 tokens per request: 4.10x",
            {"kv_tokens": 33_600, "max_seq_len": 8192, "max_batch_size": None},
        ),
        (
            "INFO 09-20 10:00:00 api_server.py:1] vLLM API server version 0.6.1\n"
            "INFO 09-20 10:00:00 api_server.py:2] args: Namespace(host=None, max_num_seqs=64, block_size=16, "
            "enforce_eager=True, max_num_batched_tokens=None)\n"
            "INFO 09-20 10:00:09 gpu_executor.py:1] # GPU blocks: 2100, # CPU blocks: 2048",
            {"version": (0, 6, 1), "max_batch_size": 64, "cuda_graphs": False, "kv_tokens": 33_600},
        ),
        (
            "INFO 09-20 10:00:00 [utils.py:1] non-default args: {'model': 'm', 'max_num_seqs': 12}",
            {"max_batch_size": 12},
        ),
        (
            "[2025-09-20 10:00:00 TP0] max_total_num_tokens=10000, chunked_prefill_size=8192, "
            "max_prefill_tokens=16384, max_running_requests=48, context_len=8192, available_gpu_mem=6.10 GB",
            {"kv_tokens": 10_000, "max_num_tokens": 8192, "max_batch_size": 48},
        ),
        (
            "2025-01-20T10:00:00Z INFO text_generation_launcher: Default `max_batch_prefill_tokens` to 4096\n"
            "2025-01-20T10:00:09.1Z  INFO text_generation_router_v3: Setting max batch total tokens to 52000",
            {"max_num_tokens": 4096, "kv_tokens": 52_000},
        ),
        (
            "llama_context: n_ctx         = 8192\nsrv  init: initializing slots, n_slots = 4",
            {"kv_tokens": 8192, "max_batch_size": 4},
        ),
        ('{"default_generation_settings":{"n_ctx":1024},"total_slots":2}', {"max_batch_size": 2}),
    ],
)
def test_start_up_lines_give_settings(text, expected):
    settings = settings_of(text)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_vllms_warning_stands_for_fifty_preemptions():
    warning = (
        "WARNING 09-20 10:00:05 scheduler.py:1] Sequence group a1 is preempted by PreemptionMode.RECOMPUTE "
        "mode because there is not enough KV cache space. total_num_cumulative_preemption={}"
    )
    events = only_log(*map(warning.format, (1, 51, 51, 101))).events
    assert [(event.kind, event.count) for event in events] == [(EventKind.EVICTED, n) for n in (1, 50, 50)]


def test_ranks_count_once():
    ranks = [lines.sglang_decode(8, 3, 0.5, at=at, rank=f" TP{rank}") for at in (0, 1) for rank in (1, 0, 2)]
    assert len(only_log(*ranks).samples) == 2
    assert len(only_log(*(lines.trtllm(n, 4, rank=rank) for n in (1, 2) for rank in (0, 1))).samples) == 2
    retractions = [lines.sglang_retraction(3).replace("TP0", f"TP{rank}") for rank in range(4)]
    assert sum(event.count for event in only_log(*retractions).events) == 3


@pytest.mark.parametrize(
    "line",
    [
        lambda engine, at: lines.vllm(10 + engine, 0, 5, at=at, engine=engine),
        lambda engine, at: f"vllm-{engine}  | {lines.vllm(10 + engine, 0, 5, at=at)}",
        lambda engine, at: f"[pod/llm-{engine}/vllm] {lines.vllm(10 + engine, 0, 5, at=at)}",
        lambda engine, at: f"llm-7d9f-abcd{engine} vllm {lines.vllm(10 + engine, 0, 5, at=at)}",
        lambda engine, at: f"(ServeReplica:llm pid=7{engine}) {lines.vllm(10 + engine, 0, 5, at=at)}",
        lambda engine, at: lines.sglang_decode(10 + engine, 0, 0.1, at=at, rank=f" DP{engine} TP{engine}"),
    ],
    ids=["engines", "compose", "kubernetes", "stern", "ray", "data-parallel"],
)
def test_engines_are_kept_apart(line):
    logs = read(*(line(engine, at) for at in (0, 10) for engine in (0, 1))).logs
    assert [[sample.scheduled for sample in log.samples] for log in logs] == [[10, 10], [11, 11]]


def test_a_restart_has_its_own_settings():
    start = "INFO 09-20 10:00:00 [kv_cache_utils.py:1] GPU KV cache size: {} tokens"
    logs = read(
        start.format("4,096"), lines.vllm(2, 9, 95), start.format("90,000"), lines.vllm(11, 0, 9, at=99)
    ).logs
    assert [(log.settings.kv_tokens, len(log.samples)) for log in logs] == [(4096, 1), (90_000, 1)]


def test_tgis_request_times_show_who_ran_and_who_waited():
    # Four arrive together, and run two at a time.
    log = only_log(
        *(lines.tgi_request(at, queue_s, 10) for at, queue_s in ((10, 0), (10, 0), (20, 10), (20, 10)))
    )
    assert (log.samples[0].scheduled, log.samples[0].waiting) == (2, 2)
    assert log.stages["the queue"].queue_s == 20


def test_a_real_llama_server(samples):
    folder = samples / "llamacpp"
    for name in ("server.log", "server_lv4.log"):
        log = only_log((folder / name).read_text())
        assert (log.settings.max_batch_size, max(sample.scheduled for sample in log.samples)) == (2, 2)
    assert only_log((folder / "props.json").read_text()).settings.max_batch_size == 2
    assert only_log((folder / "slots_midload.json").read_text()).samples[0].scheduled == 2
    assert only_log((folder / "metrics_midload.txt").read_text()).samples[0].waiting > 0
    assert only_log((folder / "metrics_idle_after.txt").read_text()).samples[0].active == 0
