"""What load tools' result files say."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from batchscope.cli import output
from batchscope.workflows.analyze import analyze
from tests.support.records import triton_line
from tests.support.results import (
    AIPERF,
    AIPERF_16,
    DATA,
    GUIDELLM,
    OTHER,
    SUMMARY,
    causes,
    load,
    trtllm_report,
    vllm_run,
)


def test_aiperfs_folder_is_one_curve_with_its_own_figures():
    analysis = analyze([AIPERF])
    (run,) = analysis.imported
    assert (run.tool, run.model, run.settings["osl"]) == ("AIPerf", "llama-3.1-8b", 32)
    assert [(level.concurrency, level.completed) for level in analysis.levels] == [(1, 10), (4, 32), (16, 64)]
    for level in analysis.levels:
        theirs = load(AIPERF / f"concurrency{level.concurrency}" / SUMMARY)
        assert [
            level.output_tokens_per_s,
            level.ttft_ms.p99,
            level.itl_ms.p50,
            level.decoding,
        ] == pytest.approx(
            [
                theirs["output_token_throughput"]["avg"],
                theirs["time_to_first_token"]["p99"],
                theirs["inter_token_latency"]["p50"],
                theirs["effective_decode_concurrency"]["avg"],
            ],
            rel=0.005,
        )
    (finding,) = analysis.findings
    assert (finding.cause, "4 of 16" in finding.summary) == ("batch_size_cap", True)
    assert not any(file.problems or file.series or file.logs for file in analysis.files)


def test_guidellms_report_is_one_curve_with_its_own_figures():
    path = GUIDELLM / "concurrent.json"
    levels = analyze([path]).levels
    assert [level.concurrency for level in levels] == [1, 4, 16]
    for level, benchmark in zip(levels, load(path)["benchmarks"], strict=True):
        theirs = benchmark["metrics"]
        assert level.output_tokens_per_s == theirs["output_tokens_per_second"]["total"]["mean"]
        assert level.latency_ms.mean == pytest.approx(1e3 * theirs["request_latency"]["successful"]["mean"])
        assert level.failed == 0  # some were cut off at the end


@pytest.mark.parametrize(
    "path",
    [
        AIPERF_16,
        OTHER / "unstreamed",
        OTHER / "0.5.0",
        *(GUIDELLM / f"{name}.json" for name in ("concurrent", "sweep", "poisson", "unstreamed", "0.5.4")),
    ],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_a_server_that_ran_four_at_once_is_found(path):
    analysis = analyze([path])
    assert causes(analysis) == ["batch_size_cap"]
    assert analysis.levels[-1].effective_batch == pytest.approx(4, abs=0.3)


def test_rates_stay_rates_except_within_a_sweep():
    assert [level.rate for level in analyze([GUIDELLM / "poisson.json"]).levels] == [5, 30]
    sweep = analyze([GUIDELLM / "sweep.json"]).levels
    assert [(level.concurrency, level.rate) for level in sweep] == [
        (1, None),
        (2, None),
        (4, None),
        (32, None),
    ]


def test_a_long_drain_is_neither_a_queue_nor_a_slow_client():
    analysis = analyze([OTHER / "drained"])
    assert load(OTHER / "drained" / SUMMARY)["effective_concurrency"]["avg"] < 10
    assert (causes(analysis), analysis.levels[0].effective_batch > 14) == (["healthy"], True)


def test_a_curve_that_the_drain_flattens_is_no_full_device(save):
    short = vllm_run(16, slots=16, num_prompts=16, completed=16, duration=1.9)
    short |= {"total_input_tokens": 200 * 16, "total_output_tokens": 101 * 16}
    (finding,) = analyze([save("runs.json", vllm_run(8, slots=16), short)]).findings
    assert (finding.cause, "160 requests" in finding.fix) == ("undetermined", True)


def test_a_load_that_the_tool_did_not_deliver_is_invalid():
    analysis = analyze([OTHER / "overloaded"])
    assert (causes(analysis), analysis.levels[0].valid) == (["client_limited"], False)
    assert analysis.findings[0].summary == "AIPerf did not deliver 400 clients"


def test_clients_that_are_set_to_pause_are_not_blamed(save):
    report = load(OTHER / "overloaded" / SUMMARY)
    report["input_config"]["datasets"][0]["turn_delay"] = {"mean": 900}
    (level,) = analyze([save(SUMMARY, report)]).levels
    assert (level.valid, level.concurrency) == (True, round(report["effective_concurrency"]["avg"]))


def test_too_few_in_flight_for_a_drain_to_explain_is_invalid(save):
    run = vllm_run(100, slots=100, max_concurrency=400, latencies=[1.02] * 800)
    assert causes(analyze([save("run.json", run)])) == ["client_limited"]


def test_intervals_come_only_from_every_requests_times():
    for path in (AIPERF, GUIDELLM / "concurrent.json"):
        *lower, top = analyze([path]).levels
        assert 0 < top.output_tokens_per_s_ci95 < 0.05 * top.output_tokens_per_s
        assert all(0 < stats.ci95 < stats.mean for stats in (top.ttft_ms, top.itl_ms, top.latency_ms))
        assert {(level.output_tokens_per_s_ci95, level.ttft_ms.ci95) for level in lower} == {(None, None)}


def test_each_curves_finding_names_it(capsys):
    analysis = analyze([OTHER / "rate", AIPERF])
    assert (analysis.levels, causes(analysis)) == (None, ["batch_size_cap", "healthy"])
    assert analysis.findings[0].summary.endswith("(curve 1, by clients)")
    assert analysis.findings[1].summary.endswith("(curve 2, by rate)")
    output.print_text(analysis)
    assert f"Curve 2: AIPerf, llama-3.1-8b, {OTHER / 'rate' / SUMMARY}\n" in capsys.readouterr().out


def test_one_curve_is_printed_once_and_is_the_jsons_levels(capsys):
    analysis = analyze([AIPERF])
    output.print_text(analysis)
    assert capsys.readouterr().out.count("ok/failed") == 1
    output.print_json(analysis)
    assert [level["concurrency"] for level in json.loads(capsys.readouterr().out)["levels"]] == [1, 4, 16]


def test_a_run_folder_keeps_its_levels_beside_a_result():
    alone, both = analyze([DATA.parent / "run-v1"]), analyze([DATA.parent / "run-v1", AIPERF])
    assert (both.levels, both.findings[:-1]) == (alone.levels, alone.findings)
    assert both.findings[-1].at == both.imported[0].source


def test_a_launch_command_names_the_knob(save):
    finding = analyze([AIPERF, save("launch.sh", "vllm serve m --max-num-seqs 4")]).findings[0]
    assert (finding.cause, finding.knob, finding.confidence) == ("batch_size_cap", "--max-num-seqs", "likely")


def vllm_lines(start_s, running, waiting):
    return [
        f"{datetime.fromtimestamp(start_s + index / 2, UTC):%Y-%m-%d %H:%M:%S.%f} INFO [loggers.py:1] "
        "Engine 000: Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: 640.0 tokens/s, "
        f"Running: {running} reqs, Waiting: {waiting} reqs, "
        f"GPU KV cache usage: {'99.0' if running == 4 else '5.0'}%"
        for index in range(6)
    ]


@pytest.mark.parametrize(("offset_s", "is_utc"), [(0, True), (7200, False)])
def test_a_log_is_judged_during_the_top_level_in_any_time_zone(save, offset_s, is_utc):
    start_s = analyze([AIPERF]).levels[-1].start_s + offset_s
    log = save("server.log", *vllm_lines(start_s - 30, 1, 0), *vllm_lines(start_s + 0.01, 4, 12))
    finding = analyze([AIPERF, log]).findings[0]
    assert (finding.cause, "at concurrency 16" in finding.basis) == ("kv_pool_exhausted", True)
    assert any("2:00:00 ahead of UTC" in line for line in finding.evidence) is not is_utc


def test_vllms_appended_runs_make_a_curve(save):
    analysis = analyze([save("runs.json", vllm_run(1), vllm_run(4), vllm_run(16))])
    assert [level.effective_batch for level in analysis.levels] == pytest.approx([1, 4, 4])
    top = analysis.levels[-1]
    assert (top.output_tokens_per_s, top.latency_ms.mean) == pytest.approx((4 * 101 / 1.02, 4080), abs=0.01)
    assert causes(analysis) == ["batch_size_cap"]


def test_vllms_details_give_percentiles_and_intervals(save):
    latencies = [1.0, 1.0, 1.0, 1.0, 1.04, 1.04, 1.04, 1.04]
    starts = [sum(latencies[:index]) for index in range(8)]
    run = vllm_run(1, latencies=latencies, start_times=starts, ttfts=[0.02] * 8, output_lens=[101] * 8)
    (level,) = analyze([save("run.json", run)]).levels
    assert (level.latency_ms.p50, level.latency_ms.p99, level.ttft_ms.ci95) == (1020, 1040, 0)
    assert level.latency_ms.ci95 == pytest.approx(17.9, abs=0.1)


def test_vllms_sweep_has_a_curve_for_each_setting_and_no_copies(save, tmp_path):
    for slots in (4, 16):
        runs = [vllm_run(clients, slots, max_num_seqs=slots) for clients in (1, 16)]
        save(f"{slots}/summary.json", runs)
        save(f"{slots}/run=0.json", runs[0])
    analysis = analyze([tmp_path])
    assert [len(run.levels) for run in analysis.imported] == [2, 2]
    assert (causes(analysis), analysis.findings[0].knob) == (["batch_size_cap", "healthy"], "--max-num-seqs")


def test_runs_before_and_after_a_fix_are_two_curves(save):
    runs = [
        vllm_run(clients, slots, date=f"20260105-{hour}{clients:02}00")
        for hour, slots in ((10, 4), (11, 16))
        for clients in (1, 16)
    ]
    imported = analyze([save("runs.json", *runs)]).imported
    assert [[round(level.effective_batch) for level in run.levels] for run in imported] == [[1, 4], [1, 16]]


def test_other_lengths_are_another_curve(save):
    analysis = analyze([save("runs.json", vllm_run(16), vllm_run(8, total_input_tokens=64 * 4000))])
    assert sorted(run.settings["isl"] for run in analysis.imported) == [200, 4000]
    assert any("isl=4000" in finding.summary for finding in analysis.findings)


def test_trtllm_benchs_report_gives_its_settings_too(save):
    analysis = analyze([save("report.json", trtllm_report())])
    (level,), settings = analysis.levels, analysis.imported[0].settings
    assert (level.concurrency, level.output_tokens_per_s, level.effective_batch) == (64, 800, 8)
    assert (settings["policy"], settings["kv_fraction"]) == ("guaranteed_no_evict", 0.9)
    assert (causes(analysis)[0], "max_batch_size" in analysis.findings[0].knob) == ("batch_size_cap", True)


def test_our_benchs_compared_runs_are_curves_of_their_own():
    analysis = analyze([DATA / "bench.json"])
    assert [run.levels[0].effective_batch for run in analysis.imported] == [4, 16]
    assert (causes(analysis), analysis.simulated) == (["batch_size_cap", "healthy"], True)
    assert analysis.findings[0].summary.endswith("(curve 1, max_batch_size=4)")


def test_no_prompt_key_header_url_or_command_gets_through(save):
    prompt = f"vllm serve m --max-num-seqs 1\n{triton_line()}"
    detailed = vllm_run(4, model_id="s3://HIDDEN/m", generated_texts=[prompt], label="HIDDEN")
    inputs = {"data": [{"session_id": "a", "payloads": [{"prompt": prompt}]}]}
    paths = [save("a.json", detailed), save("b.json", trtllm_report()), save("inputs.json", inputs)]
    analysis = analyze([AIPERF, GUIDELLM, *paths])
    shown = msgspec.json.encode([analysis.imported, analysis.findings]).decode().replace(str(DATA), "")
    for private in ("HIDDEN", "127.0.0.1", "aiperf profile", "/secret", "max_completion_tokens"):
        assert private not in shown
    assert not any(file.logs for file in analysis.files)


def test_sglangs_lines_are_one_curve_with_the_servers_limit(tmp_path):
    path = tmp_path / "runs.jsonl"
    path.write_text((DATA / "sglang.jsonl").read_text().replace('"api_key": null', '"api_key": "zq81Canary"'))
    analysis = analyze([path])
    theirs = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(x.concurrency, x.output_tokens_per_s, x.itl_ms.mean) for x in analysis.levels] == [
        pytest.approx((x["max_concurrency"], x["output_throughput"], x["mean_tpot_ms"]), rel=1e-3)
        for x in theirs
    ]
    assert analysis.findings[0].change.set == {"--max-running-requests": "64"}
    assert "Canary" not in repr(analysis)
