"""Provoke each cause that a setting can fix, apply the advice, and find the outcome in the range."""

from pathlib import Path
from statistics import fmean, median

import pytest

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.report.terminal import render_finding
from batchscope.engine.iteration_log import triton_line
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause
from batchscope.workflows.analyze import analyze
from benchmarks.real_servers.gains import pairs
from benchmarks.real_servers.recording import RECORDINGS, Store
from benchmarks.simulated import own_lines
from tests.support.in_process import diagnose_json
from tests.support.reading import findings_of, top
from tests.support.simulation import PLAIN, Simulation
from tests.support.tuning import trial_of

SCENARIOS = Path(__file__).parents[2] / "scenarios" / "causes"
H100 = Store(RECORDINGS / "h100")


def assert_predicted(finding, before, after, widest=1.8):
    ratio, rate = finding.predicted_gain.throughput_ratio, finding.predicted_gain.output_tokens_per_s
    assert ratio.low <= after / before <= ratio.high
    assert ratio.low <= ratio.best <= ratio.high <= widest * ratio.low  # a wide one would prove nothing
    assert rate.low <= after <= rate.high
    assert finding.predicted_gain.assumptions and finding.predicted_gain.missing is None


@pytest.mark.parametrize(
    ("cause", "knob", "fixed"),
    [
        ("kv_pool_exhausted", "--max-kv-tokens", {"max_kv_tokens": 0}),
        ("preemption_thrash", "--max-kv-tokens", {"max_kv_tokens": 0}),
        ("batch_size_cap", "--max-batch-size", "max_batch_size"),
        ("token_budget_cap", "--max-num-tokens", "max_num_tokens"),
        ("static_batching", "--policy", {"policy": "guaranteed_no_evict"}),
        ("frontend_serialized", "--frontend-limit", "frontend_limit"),
        ("host_bound", None, {"host_ms": 0}),
    ],
)
def test_the_fix_gives_what_was_predicted(cause, knob, fixed):
    before = trial_of(scenario=SCENARIOS / f"{cause}.yaml")
    finding = before.finding
    assert (finding.cause, finding.knob) == (cause, knob)
    after = trial_of(
        scenario=SCENARIOS / f"{cause}.yaml", **{fixed: finding.value} if isinstance(fixed, str) else fixed
    )
    assert after.output_tokens_per_s > 1.3 * before.output_tokens_per_s
    assert_predicted(finding, before.output_tokens_per_s, after.output_tokens_per_s)


def test_overlap_hides_the_host_as_predicted():
    before, after = (trial_of({"concurrency": 16}, host_ms=5, overlap=overlap) for overlap in (False, True))
    assert (before.limit, before.finding.knob) == (Cause.HOST_BOUND, "--no-overlap")
    assert_predicted(before.finding, before.output_tokens_per_s, after.output_tokens_per_s)


def test_more_connections_give_what_was_predicted():
    scenario = SCENARIOS / "client_limited.yaml"
    light, before = trial_of({"concurrency": 1}, scenario), trial_of(scenario=scenario)
    finding = diagnose(Evidence(levels=[light, before]))[0]
    assert (finding.cause, finding.knob) == (Cause.CLIENT_LIMITED, "--max-connections")
    after = trial_of({"max_connections": 33}, scenario)
    assert_predicted(finding, before.output_tokens_per_s, after.output_tokens_per_s)


def test_a_lower_max_tokens_gives_what_was_predicted():
    before, after = (Simulation(32, (64, 96), unused_max_tokens=unused) for unused in (60_000, 32))
    finding = before.findings()[0]
    assert (finding.cause, finding.knob) == (Cause.KV_OVER_RESERVED, "max_tokens")
    assert_predicted(finding, before.tokens_per_s, after.tokens_per_s)


def test_chunks_shorten_the_stalls_as_predicted():
    scenario = SCENARIOS / "prefill_interference.yaml"
    before = trial_of({"requests": 80}, scenario)
    assert before.limit is Cause.PREFILL_INTERFERENCE
    after = trial_of({"requests": 80}, scenario, chunked_prefill=True, max_num_tokens=before.finding.value)
    assert_predicted(before.finding, before.output_tokens_per_s, after.output_tokens_per_s)
    stall_ms = before.finding.predicted_gain.stall_ms
    assert stall_ms.low <= after.itl_ms.p99 <= stall_ms.high < before.itl_ms.p99 / 3


def test_the_clients_timings_alone_give_a_range():
    levels = [trial_of({"concurrency": clients}, max_batch_size=8) for clients in (1, 64)]
    finding = diagnose(Evidence(levels=levels))[0]
    assert finding.cause is Cause.BATCH_SIZE_CAP
    assert_predicted(
        finding, levels[1].output_tokens_per_s, trial_of({"concurrency": 64}).output_tokens_per_s
    )


def test_the_gain_of_lifting_the_next_limit_too_is_predicted():
    before = trial_of(max_kv_tokens=2560, max_batch_size=24)
    batch = int(before.finding.change.set["--max-batch-size"])
    after = trial_of(max_kv_tokens=0, max_batch_size=batch)
    assert before.finding.knob == "--max-kv-tokens"
    assert_predicted(before.finding, before.output_tokens_per_s, after.output_tokens_per_s)


def test_a_limit_that_stays_bounds_the_gain():
    before, after = (trial_of(max_kv_tokens=6144, max_batch_size=batch) for batch in (8, 128))
    assert_predicted(before.finding, before.output_tokens_per_s, after.output_tokens_per_s)
    assert "the KV pool then holds about" in " ".join(before.finding.predicted_gain.assumptions)


@pytest.mark.parametrize(
    "settings",
    [{"max_num_tokens": 64, "tokens_per_block": 64}, {"max_num_tokens": 256, "chunked_prefill": False}],
)
def test_of_two_limits_the_one_whose_fix_gains_more_comes_first(settings):
    before, in_flight = (
        Simulation(16, (256, 64), policy=policy, **settings)
        for policy in (Policy.STATIC_BATCH, Policy.GUARANTEED_NO_EVICT)
    )
    finding = before.findings()[0]
    raised = Simulation(16, (256, 64), policy=Policy.STATIC_BATCH, **settings | {"max_num_tokens": 4096})
    assert finding.cause is Cause.TOKEN_BUDGET_CAP
    assert in_flight.tokens_per_s < 1.1 * before.tokens_per_s < raised.tokens_per_s


def test_the_prompts_work_counts_where_a_tight_budget_hides_their_ends():
    load = {"rounds": 2, "tokens_per_block": 64, "profile": PLAIN}
    before = Simulation(8, (4000, 64), max_num_tokens=64, **load)
    finding = before.findings()[0]
    assert finding.cause is Cause.TOKEN_BUDGET_CAP
    after = Simulation(8, (4000, 64), max_num_tokens=finding.value, **load)
    gain = finding.predicted_gain
    assert gain.throughput_ratio.low <= after.tokens_per_s / before.tokens_per_s <= gain.throughput_ratio.high
    assert not any("a guess" in each for each in gain.assumptions)


def hidden_limits(finding):
    return [each.partition(": ")[2] for each in finding.predicted_gain.assumptions if "hides" in each]


def test_limits_that_the_log_hides_are_named_among_the_assumptions():
    run = Simulation(32, (64, 96), max_batch_size=2, max_kv_tokens=48_000, unused_max_tokens=18_000)
    whole = run.findings()[0]
    assert whole.predicted_gain.throughput_ratio.low <= 1 and not hidden_limits(whole)
    lines = own_lines(run.info, run.iterations, hidden=("kv_blocks_reserved",))
    assert hidden_limits(top(*lines)) == ["KV room held for a large max_tokens"]
    starved = Simulation(40, (128, 128), max_kv_tokens=1280).findings("triton")[0]
    assert hidden_limits(starved) == ["max_num_tokens, static batching"]


def test_an_open_loop_gains_no_more_than_arrives():
    load = {"rate": 25, "requests": 500}
    before, after = trial_of(load, max_kv_tokens=2560), trial_of(load)
    assert_predicted(before.finding, before.output_tokens_per_s, after.output_tokens_per_s)


def test_whole_second_timestamps_give_the_step_time_by_the_counter():
    before = Simulation(40, (128, 128), max_kv_tokens=1280)
    finding = findings_of(*(triton_line(step).partition("] ")[2] for step in before.loaded))[0]
    assert_predicted(finding, before.tokens_per_s, Simulation(40, (128, 128)).tokens_per_s)


def test_a_lone_line_gives_a_wide_range_and_says_what_will_not_help():
    before, after = Simulation(40, (128, 128), max_kv_tokens=1280), Simulation(40, (128, 128))
    gain = top(triton_line(before.loaded[50])).predicted_gain
    assert gain.throughput_ratio.low < after.tokens_per_s / before.tokens_per_s < gain.throughput_ratio.high
    assert gain.output_tokens_per_s is None and "nothing here is timed" in gain.assumptions[1]
    assert gain.no_gain_from == ["max_num_tokens", "max_batch_size"]


def test_settings_alone_need_the_clients_and_nothing_else():
    command = "vllm serve Qwen/Qwen3-32B --max-num-seqs 2"
    assert "--concurrency" in top(command).predicted_gain.missing
    gain = top(command, clients=16).predicted_gain
    assert 4 < gain.throughput_ratio.best < 8 and "Qwen3-32B" in gain.assumptions[1]


def test_a_rate_that_averages_over_the_ramp_is_not_the_loads():
    prefill = "[2025-03-24 02:56:25] Prefill batch. #new-seq: 2, #new-token: 258, #cached-token: 0, "
    decode = "[2025-03-24 02:56:41] Decode batch. #running-req: 32, #token: 7352, token usage: 0.01, "
    lines = [
        "python -m sglang.launch_server --model-path m --max-running-requests 32",
        prefill + "token usage: 0.00, #running-req: 0, #queue-req: 0",
        decode + "gen throughput (token/s): 39.33, #queue-req: 68",
    ]
    assert top(*lines).predicted_gain.output_tokens_per_s is None
    later = decode.replace(":41", ":42") + "gen throughput (token/s): 3200, #queue-req: 68"
    assert "from 3,200" in top(*lines, later).predicted_gain.summary


def test_there_is_no_prediction_without_a_fix():
    assert trial_of({"concurrency": 8}).finding.predicted_gain is None


def test_a_second_fix_is_priced_on_top_of_the_first():
    first, second = findings_of("vllm serve llama-3.1-8b --max-num-seqs 4 --enforce-eager", clients=32)
    assert (first.cause, second.cause) == (Cause.BATCH_SIZE_CAP, Cause.HOST_BOUND)
    assert (
        first.predicted_gain.throughput_ratio.best > 5
        and 1.2 < second.predicted_gain.throughput_ratio.best < 2.6
    )
    assert second.predicted_gain.assumptions[0] == "the fix above is made first"


def test_the_gains_of_a_real_vllm_on_an_h100():
    found = list(pairs(H100, "h100"))
    assert len(found) >= 30 and fmean(abs(each.error) for each in found) < 0.07
    assert fmean(each.predicted.low <= each.gain <= each.predicted.high for each in found) >= 0.9
    assert median(each.predicted.high / each.predicted.low for each in found) <= 1.5


def test_under_arrivals_a_log_gives_their_rate_and_the_fall_of_the_wait():
    with H100.evidence("seqs24--open") as kinds:
        gain = analyze(kinds["log"]).findings[0].predicted_gain
    assert gain.throughput_ratio.best == pytest.approx(1.45, rel=0.05) and gain.ttft_ratio.high < 0.1
    assert "keep arriving" in gain.assumptions[0]


def test_a_slow_stage_after_the_engine_is_not_taken_for_slow_steps():
    with Store(RECORDINGS / "cpu").evidence("triton-post-closed-grpc") as kinds:
        findings = analyze(kinds["sweep"]).findings
    (gain,) = (each.predicted_gain for each in findings if each.cause is Cause.FRONTEND_SERIALIZED)
    assert gain.throughput_ratio.low < 6.61 < gain.throughput_ratio.high


def test_hints_that_cannot_be_true_are_said_to_be_so_and_do_not_spoil_the_gain():
    with H100.evidence("seqs24--decode") as kinds:
        found = diagnose_json("analyze", *kinds["log"], "--model", "Llama-3.1-405B", "--gpu", "l4")
    gain = found["findings"][0]["predicted_gain"]
    assert "does not fit" in gain["assumptions"][1] and gain["throughput_ratio"]["best"] == pytest.approx(
        3.13, rel=0.15
    )


def test_hints_narrow_the_range_and_are_not_asked_for_again():
    with H100.evidence("eager--few") as kinds:
        plain, told = (
            diagnose_json("analyze", *kinds["sweep"], *flags)["findings"][0]["predicted_gain"]
            for flags in ([], ["--model", "Llama-3.1-8B", "--gpu", "H100", "--tp", 1])
        )
    wide, narrow = plain["throughput_ratio"], told["throughput_ratio"]
    assert wide["low"] < narrow["low"] < 2.6 < narrow["high"] < wide["high"]
    assert "--gpu would narrow" in plain["assumptions"][1] and "--" not in told["assumptions"][1]


def test_the_founding_incident(cases):
    finding = analyze(
        [cases / "trtllm-triton-01" / name for name in ("server.log", "launch.sh", "sweep.csv")]
    ).findings[0]
    assert finding.predicted_gain.throughput_ratio.low >= 3
    assert "raising max_num_tokens or max_batch_size instead gives nothing" in render_finding(finding, 200)
