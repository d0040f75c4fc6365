"""diagnose bench, and the figures that it prints."""

import json
import re
from pathlib import Path

import pytest
from msgspec import structs
from typer.testing import CliRunner

from batchscope.analysis.stats.bench import summarize_run
from batchscope.cli.main import app
from batchscope.engine.build import build_core
from batchscope.engine.scheduling.request import Request
from batchscope.errors import InputError
from batchscope.records.bench import Served
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.support.models import save_random_llama
from tests.support.processes import diagnose_json


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "sim", *map(str, arguments)])


def bench(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.exception or result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def dataset(tmp_path):
    rows = [
        {"task_id": 0, "input_ids": [7] * 70, "output_tokens": 5},
        {"task_id": 1, "prompt": "t1 t2 t30", "output_tokens": 3},
        {"task_id": 2, "logits": [40, 41], "output_tokens": 1},
    ]
    (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_figures_follow_trtllm_benchs_definitions():
    core, _ = build_core(EngineSettings(device=Device.SIM), None, lambda _: None)
    core.scheduler.add(Request(0, [1], 1))
    step = structs.replace(core.step().iteration, start_s=0, step_ms=4000, scheduled_requests=2)
    served = [Served(10, 0, [1] * 3, [1, 1.5, 2]), Served(20, 0, [1] * 2, [2, 4]), Served(30, 2, [1], [3])]
    run = summarize_run("", core.info, 2, served, [step], None)
    assert structs.asdict(run.performance) == {
        "request_throughput_req_s": 0.75,
        "system_output_throughput_tok_s": 1.5,
        "system_total_throughput_tok_s": 16.5,
        "total_latency_ms": 4000,
        "avg_request_latency_ms": pytest.approx(7000 / 3),
        "output_throughput_per_user_tok_s": pytest.approx((3 / 2 + 2 / 4 + 1) / 3),
        "output_throughput_per_gpu_tok_s": 1.5,
        "request_latency_percentiles_ms": pytest.approx(
            {
                "p50": 2000,
                "p90": 4000,
                "p95": 4000,
                "p99": 4000,
                "minimum": 1000,
                "maximum": 4000,
                "average": 7000 / 3,
            }
        ),
    }
    streaming = run.streaming_metrics
    assert (streaming.avg_ttft_ms, streaming.avg_tpot_ms) == pytest.approx((4000 / 3, 2500 / 3))
    assert streaming.token_output_speed_tok_s == pytest.approx(2.5 / 3)
    assert (run.request_info.avg_num_concurrent_requests, run.itl_ms.mean) == (1.75, 1000)


def test_trtllm_benchs_spellings_dataset_and_labels(dataset, tmp_path):
    report, outputs, log = (tmp_path / name for name in ("report.json", "tokens.json", "steps.jsonl"))
    flags = (
        "--model llama-3.1-8b throughput --backend pytorch --num_requests 0 --concurrency -1 --eos_id -1 "
        "--tp 1 --pp 1 --max_batch_size 7 --max_num_tokens 99 --kv_cache_free_gpu_mem_fraction 0.5 "
        "--scheduler_policy max_utilization --disable_chunked_context --max_seq_len 75 "
        "--target_input_len 9 --streaming"
    )
    files = ["--dataset", dataset, "--report_json", report, "--output_json", outputs, "--iteration_log", log]
    printed = invoke(*flags.split(), *files).stdout
    run = json.loads(report.read_text())
    settings = run["settings"]
    assert [settings[key] for key in ("max_batch_size", "max_num_tokens", "policy", "chunked_prefill")] == [
        7,
        99,
        "max_utilization",
        False,
    ]
    assert settings["memory"]["kv_fraction"] == 0.5
    assert json.loads(outputs.read_text())[0]["tokens"] == [[8, 9, 10, 11, 12], [31, 32, 33], [42]]
    assert run["steps"]["cached_tokens"] == 0, "the warm-up left its prompts in the cache"
    assert len(log.read_text().splitlines()) == 1 + run["steps"]["count"] == 6
    assert "= PERFORMANCE OVERVIEW (simulated)" in printed
    for label, value in (
        ("Total Output Throughput (tokens/sec)", run["performance"]["system_output_throughput_tok_s"]),
        ("Average time-per-output-token [TPOT] (ms)", run["streaming_metrics"]["avg_tpot_ms"]),
        ("[Latency] P50    ", run["performance"]["request_latency_percentiles_ms"]["p50"]),
    ):
        assert re.search(rf"^{re.escape(label)}: +{value:.4f}$", printed, re.MULTILINE)


def test_a_closed_loop_keeps_its_clients_busy_and_leaves_out_the_wait_for_a_slot():
    run = bench("--concurrency", 4, "--requests", 20, "--osl", 50)
    assert (run["concurrency"], run["completed"], run["output_tokens"], run["simulated"]) == (
        4,
        20,
        1000,
        True,
    )
    assert run["effective_batch"] == pytest.approx(4, abs=0.1)
    assert run["latency_ms"]["p99"] < 0.25 * run["performance"]["total_latency_ms"]


def test_each_comparison_changes_the_base_alone():
    shape = ["--requests", 40, "--isl", 512, "--prefix-tokens", 480, "--no-prefix-cache"]
    base = bench(
        *shape,
        "--compare",
        "prefix-cache",
        "--compare",
        "max_batch_size=4,overlap=off,scheduler_policy=max_utilization",
    )
    cached, capped = base["compared"]
    assert [run["steps"]["cached_tokens"] for run in (base, cached, capped)] == [0, 39 * 480, 0]
    assert (capped["settings"]["overlap"], capped["effective_batch"]) == (False, 4)
    assert capped["output_tokens_per_s"] < base["output_tokens_per_s"] < cached["output_tokens_per_s"]
    assert capped["limit"] == base["limit"], "a starved batch must not lower the limit"


@pytest.mark.parametrize(("requests", "limit", "bound_by"), [(1, 205, "memory"), (1000, 23_640, "matmuls")])
def test_the_limit_is_the_cards_for_this_workload(requests, limit, bound_by):
    """15.0 GB of weights a step at 3.08 TB/s; about 28.4 GFLOP an output token at 672 TFLOP/s."""
    run = bench("--requests", requests)
    assert run["limit"]["output_tokens_per_s"] == pytest.approx(limit, rel=0.005)
    assert run["limit"]["bound_by"] == bound_by
    assert run["share_of_limit"] == pytest.approx(run["output_tokens_per_s"] / limit, rel=0.005)


def test_an_eos_id_ends_replies(dataset):
    assert bench("--dataset", dataset, "--eos-id", 9)["output_tokens"] == 2 + 3 + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compare", "overlp=false"], "Did you mean overlap"),
        (["--compare", "quant=int4"], "not one of none, fp8"),
        (["--compare", ""], "Bad value for --compare"),
        (["--max-kv-tokens", 64], "Request 1 cannot run. The request needs 256 tokens"),
        (["--max_seq_len", 200], "above --max-seq-len"),
        (["--tp", 2, "--pp", 1], "one device"),
        (["latency"], "only trtllm-bench's throughput mode"),
        (["--compare", "stall-after=3"], "a server's faults"),
        (["--eos-id", 128256], "outside the vocabulary"),
        (["--extra_llm_api_options", "x.yaml"], "no counterpart"),
        (["--report-json", "-"], "cannot be -"),
        (["--report-json", "same", "--iteration-log", "./same"], "given twice"),
        (["--quant", "fp8", "--profile", "a100"], "no fp8 matmuls"),
        (["--report-json", "no/such/folder.json"], "no such folder"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    result = invoke(*arguments)
    assert isinstance(result.exception, InputError) and message in str(result.exception)
    assert result.stdout == ""


def test_a_datasets_faults_are_named_by_their_entry(tmp_path):
    rows = [
        '{"prompt": ""}',
        '{"prompt": "a", "output_token": 1}',
        '{"input_ids": [128256], "output_tokens": 1}',
    ]
    (path := tmp_path / "data.jsonl").write_text("\n".join(rows))
    result = invoke("--dataset", path)
    assert (
        "1 of 2 entries have no output_tokens, and get the default --osl. The first is entry 2"
        in result.stderr
    )
    assert f"Entry 3 of {path} cannot run. Token id 128256 is outside" in str(result.exception)


def test_a_dataset_may_be_a_pipe(dataset):
    flags = ["--device", "sim", "--dataset", "/dev/stdin", "--compare", "no-overlap"]
    run = diagnose_json("bench", *flags, input=dataset.read_text())
    assert run["output_tokens"] == run["compared"][0]["output_tokens"] == 9


@pytest.mark.parametrize("flag", ["--report-json", "--output-json", "--iteration-log"])
def test_no_output_overwrites_the_dataset(dataset, flag):
    before = dataset.read_text()
    (link := dataset.with_name("link")).hardlink_to(dataset)
    assert "one of the inputs" in str(invoke("--dataset", dataset, "--replace", flag, link).exception)
    assert dataset.read_text() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_one_failed_write_loses_no_other_file(tmp_path):
    result = invoke("--requests", 2, "--report-json", "/dev/full", "--output-json", tmp_path / "tokens.json")
    assert "Cannot write /dev/full" in str(result.exception)
    assert len(json.loads((tmp_path / "tokens.json").read_text())[0]["tokens"]) == 2


def test_finished_runs_are_reported_when_a_later_one_fails():
    result = invoke("--requests", 2, "--compare", "max-kv-tokens=64", "--json")
    assert str(result.exception).startswith("In --compare max-kv-tokens=64: Request 1 cannot run")
    run = json.loads(result.stdout)
    assert (run["completed"], run["unfinished"]) == (2, ["max-kv-tokens=64"])


def test_a_real_model_gives_the_same_tokens_under_each_setting(tmp_path):
    checkpoint, _ = save_random_llama(tmp_path)
    shape = ["--requests", 6, "--concurrency", 4, "--isl", 80, "--prefix-tokens", 64, "--osl", "2-12"]
    others = [
        "--compare",
        "overlap",
        "--compare",
        "no-prefix-cache",
        "--output-json",
        tmp_path / "tokens.json",
    ]
    run = diagnose_json("bench", "--device", "cpu", "--model", checkpoint.folder, *shape, *others)
    base, *compared = (each["tokens"] for each in json.loads((tmp_path / "tokens.json").read_text()))
    assert compared == [base, base]
    assert (run["simulated"], run["output_tokens"]) == (False, sum(map(len, base)))
    assert [each["settings"]["overlap"] for each in (run, *run["compared"])] == [False, True, False]
