"""Each cause: a log that shows it, a near miss that does not, and proof that its fix helps."""

import random
import re
from collections import Counter

import msgspec
import pytest

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.report.terminal import render_finding
from batchscope.engine.scheduling.memory import describe_memory
from batchscope.records.choices import Policy
from batchscope.records.iteration import Limit
from batchscope.records.load import Failure
from benchmarks import diagnosis_accuracy as accuracy
from tests.support.reading import findings_of, read, settings_of, top
from tests.support.records import level, triton_line
from tests.support.simulation import Simulation


def varied(prompt=128):
    rng = random.Random(0)
    return lambda: (rng.randint(prompt // 2, prompt), rng.randint(16, 128))


FAULTS = {
    "kv_pool_exhausted": (
        {"max_kv_tokens": 2560},
        Limit.KV_BLOCKS,
        "--max-kv-tokens",
        "max_tokens_in_paged_kv_cache",
    ),
    "batch_size_cap": ({"max_batch_size": 8}, Limit.BATCH_SIZE, "--max-batch-size", "max_batch_size"),
    "token_budget_cap": (
        {"max_num_tokens": 64, "tokens_per_block": 16},
        Limit.TOKEN_BUDGET,
        "--max-num-tokens",
        "max_num_tokens",
    ),
    "static_batching": ({"policy": Policy.STATIC_BATCH}, Limit.STATIC_BATCH, "--policy", "gpt_model_type"),
    "preemption_thrash": (
        {"policy": Policy.MAX_UTILIZATION, "max_kv_tokens": 2560},
        Limit.KV_BLOCKS,
        "--max-kv-tokens",
        "max_tokens_in_paged_kv_cache",
    ),
}

RULED_OUT_AS = {
    "kv_pool_exhausted": "KV pool",
    "batch_size_cap": "max_batch_size",
    "token_budget_cap": "max_num_tokens",
    "static_batching": "static batching",
    "preemption_thrash": "preemption",
}


@pytest.fixture(scope="module")
def healthy():
    return Simulation(100, varied())


def test_a_healthy_run_rules_out_each_fault(healthy):
    ruled_out = " ".join(healthy.findings()[0].ruled_out).replace("-", "_")
    assert all(name in ruled_out for name in RULED_OUT_AS.values())


@pytest.mark.parametrize("cause", FAULTS)
def test_a_provoked_fault_is_named_from_either_log(cause, healthy):
    settings, limit, our_knob, triton_knob = FAULTS[cause]
    run = Simulation(100, varied(), **settings)
    assert Counter(step.stopped_by for step in run.loaded).most_common(1)[0][0] is limit
    assert healthy.tokens_per_s > 1.2 * run.tokens_per_s
    for log_format, knob in (("jsonl", our_knob), ("triton", triton_knob)):
        finding = run.findings(log_format)[0]
        assert (finding.cause, finding.knob) == (cause, knob)
        assert finding.summary.endswith("(simulated)")
        assert RULED_OUT_AS[cause] not in " ".join(finding.ruled_out).replace("-", "_")


@pytest.mark.parametrize(
    ("clients", "lengths", "settings", "cause"),
    [
        (100, (128, 128), {}, "healthy"),  # a burst of arrivals overflows the budget for a step
        (10, (128, 128), {"max_kv_tokens": 2560}, "healthy"),  # a full pool that nobody waits for
        (7, (128, 32), {"max_batch_size": 8}, "healthy"),
        (50, (128, 128), {"policy": Policy.MAX_UTILIZATION}, "healthy"),
        (1000, (128, 64), {}, "compute_saturated"),
        (50, (2048, 16), {}, "compute_saturated"),  # every step fills the budget, but more would not help
        # Equal requests in a full pool start and end together, as a static batch does.
        (50, (128, 128), {"max_kv_tokens": 2560}, "kv_pool_exhausted"),
        (50, (128, 128), {"max_kv_tokens": 2560, "policy": Policy.STATIC_BATCH}, "kv_pool_exhausted"),
        (50, (16, 16), {"max_kv_tokens": 2560, "unused_max_tokens": 600}, "kv_pool_exhausted"),
    ],
)
def test_near_misses(clients, lengths, settings, cause):
    run = Simulation(clients, lengths, **settings)
    assert (run.findings("jsonl")[0].cause, run.findings("triton")[0].cause) == (cause, cause)


def test_a_prompt_that_must_enter_whole_waits_for_the_budget():
    run = Simulation(20, (512, 32), max_num_tokens=512, chunked_prefill=False)
    finding = run.findings()[0]
    assert (finding.cause, "turn chunked prefill on" in finding.fix) == ("token_budget_cap", True)
    # Triton's log gives neither the budget nor the chunking, so the budget must stay a candidate.
    finding = run.findings("triton")[0]
    assert finding.cause == "undetermined"
    assert "max_num_tokens" in " ".join(finding.evidence)
    assert "max_num_tokens" not in " ".join(finding.ruled_out)


def test_an_ample_pool_that_is_all_reserved():
    run = Simulation(50, (16, 32), unused_max_tokens=100_000)
    (finding,) = run.findings()
    assert finding.cause == "kv_over_reserved"
    assert "KV pool" not in " ".join(finding.ruled_out)
    assert (
        Simulation(50, (16, 32), unused_max_tokens=100_000, policy=Policy.MAX_UTILIZATION).tokens_per_s
        > 3 * run.tokens_per_s
    )
    # Triton's line does not count reserved blocks.
    finding = run.findings("triton")[0]
    assert (finding.cause, finding.confidence) == ("kv_over_reserved", "possible")


def test_tritons_line_with_long_prompts():
    static = Simulation(16, varied(2048), policy=Policy.STATIC_BATCH, max_kv_tokens=2560)
    assert static.findings("triton")[0].cause == "kv_pool_exhausted"
    unchunked = Simulation(
        50, varied(2048), max_num_tokens=2048, chunked_prefill=False, max_kv_tokens=200_000
    )
    assert unchunked.findings("triton")[0].cause != "kv_pool_exhausted"
    assert Simulation(32, (128, 16), max_num_tokens=64).findings("triton")[0].cause == "token_budget_cap"


def test_a_batch_cap_is_sized_for_the_full_load_and_names_a_pool_that_binds_next():
    assert (
        Simulation(100, (128, 32), rounds=1, max_batch_size=10).findings()[0].fix
        == "raise --max-batch-size to 128"
    )
    finding = Simulation(50, (128, 128), max_batch_size=10, max_kv_tokens=2560).findings()[0]
    assert {finding.knob, finding.next_limit.knob} == {"--max-kv-tokens", "--max-batch-size"}
    assert "so also" in finding.next_limit.summary


def test_under_eviction_the_needed_pool_is_a_lower_bound_above_the_present_one():
    thrash, pool = Simulation(32, (32, 200), policy=Policy.MAX_UTILIZATION, max_kv_tokens=3200).findings()
    assert "can lower throughput" in thrash.fix
    assert (
        3200
        < int(re.search(r"at least .*\(([\d,]+) tokens", " ".join(pool.evidence))[1].replace(",", ""))
        <= 32 * 256
    )


def test_a_budget_that_blocks_leave_unused_says_so():
    finding = Simulation(32, (128, 32), max_num_tokens=64, tokens_per_block=64).findings()[0]
    assert "the other 63 cannot be used" in " ".join(finding.evidence)


@pytest.mark.parametrize(("clients", "lengths"), [(32, (4000, 8)), (256, (1024, 32))])
def test_a_budget_that_binds_on_a_full_device_is_told_of_and_not_advised(clients, lengths):
    run = Simulation(clients, lengths)
    (full,) = run.findings()
    assert full.cause == "compute_saturated" and "--max-num-tokens also binds" in " ".join(full.evidence)
    assert Simulation(clients, lengths, max_num_tokens=32768).tokens_per_s < 1.1 * run.tokens_per_s


def test_a_pool_that_memory_limits_names_the_fraction():
    finding = Simulation(100, (128, 128), kv_fraction=0.01).findings()[0]
    assert (finding.cause, finding.knob) == ("kv_pool_exhausted", "--kv-fraction")


def test_the_stop_reason_is_never_read():
    run = Simulation(50, varied(), max_kv_tokens=2560)
    honest = run.findings()
    for step in run.iterations:
        step.stopped_by = Limit.BATCH_SIZE
    assert run.findings() == honest


def test_idle_and_light_periods_do_not_dilute_the_loaded_one():
    light = [triton_line(active=n % 2, scheduled=n % 2, used=n % 2, iteration=n) for n in range(500)]
    finding = top(*light, *(triton_line(iteration=n) for n in range(500, 530)))
    assert (finding.cause, finding.basis) == ("kv_pool_exhausted", "in 30 of 30 loaded iterations")


@pytest.mark.parametrize(
    ("fields", "cause", "confidence"),
    [
        ({"active": 80, "scheduled": 3, "used": 16, "blocks": 40}, "kv_pool_exhausted", "likely"),
        ({"active": 80, "scheduled": 3, "used": 16, "blocks": 6000}, "kv_over_reserved", "possible"),
        ({"active": 80, "scheduled": 3, "used": 3, "blocks": 250}, "kv_pool_exhausted", "likely"),
        ({"active": 3, "scheduled": 3, "used": 39, "blocks": 40}, "healthy", "possible"),
        ({"active": 0, "scheduled": 1, "used": 0}, "healthy", "possible"),
        ({"active": 8, "scheduled": 8, "cap": 8, "blocks": 6000}, "batch_size_cap", "possible"),
        ({"context": 2, "context_tokens": 508, "blocks": 6000}, "token_budget_cap", "possible"),
        ({"paused": 1, "used": 64}, "kv_pool_exhausted", "likely"),
        ({"paused": 4, "used": 64}, "preemption_thrash", "likely"),
        ({"blocks": 6000, "Empty Generation Slots": 2}, "static_batching", "likely"),
        ({"active": 0, "scheduled": 0, "used": 0, "blocks": 6000}, "undetermined", "possible"),
        ({"active": 5, "scheduled": 0, "used": 0}, "engine_stalled", "possible"),
        ({"micro_batch": 1, "blocks": 6000}, "undetermined", "possible"),
    ],
)
def test_one_line(fields, cause, confidence):
    finding = top(triton_line(**fields))
    assert (finding.cause, finding.confidence) == (cause, confidence)


def test_any_counts_give_a_finding():
    rng = random.Random(0)
    names = ["active", "scheduled", "context", "context_tokens", "used", "blocks", "cap", "paused"]
    for _ in range(2000):
        fixed = {name: rng.choice([0, 1, 5, 64, 900]) for name in names}
        lines = [
            triton_line(**fixed | {rng.choice(names[:5]): rng.choice([0, 1, 7])}, iteration=n)
            for n in range(rng.choice([1, 2, 25]))
        ]
        assert findings_of(*lines)[0].summary


def test_the_rendered_finding():
    finding = top(triton_line(active=80, scheduled=3, used=16, blocks=40, cap=2048))
    gain = msgspec.structs.replace(finding.predicted_gain, summary="about ten times")
    finding = msgspec.structs.replace(finding, predicted_gain=gain)
    brief = render_finding(finding, 100).splitlines()
    assert brief == [
        "kv_pool_exhausted: 3 of 80 requests were running",
        "  fix       remove max_tokens_in_paged_kv_cache from tensorrt_llm/config.pbtxt; if it is not set,",
        "              raise kv_cache_free_gpu_mem_fraction",
        "  gain      about ten times",
        "            raising max_num_tokens or max_batch_size instead gives nothing",
        "  evidence  the KV pool is 40 blocks x 64 tokens = 2,560 tokens (logged at log:1)",
        "            KV usage is 16 blocks (40%), but the server also reserves room for output not yet",
        "              written, and logs it as free",
        "  likely    one iteration seen, at log:1, iteration 910",
    ]
    whole = render_finding(finding, 100, verbose=True).splitlines()
    assert set(brief) < set(whole)
    assert "  not this  max_batch_size: the limit is 2,048, and at most 3 ran" in whole
    assert any(line.startswith("  next      batch_size_cap: max_batch_size lets 2,048") for line in whole)
    assert "\x1b" not in render_finding(msgspec.structs.replace(finding, at="\x1b[2Jlog"), 100)


@pytest.mark.parametrize(
    ("levels", "cause", "words"),
    [
        ([level(1, 100), level(50, 4000), level(100, 7000)], "healthy", "still rises"),
        ([level(50, 193, 3), level(100, 194, 3)], "batch_size_cap", "of 100 requests"),
        (
            [level(1, 123, 0.6), level(16, 1940, 9.7)],
            "healthy",
            "still rises",
        ),  # a slow first token, no queue
        ([level(1, 500, 0.01), level(16, 7000, 0.02)], "healthy", "still rises"),
        ([level(1, 50, 0.5)], "undetermined", "one level"),
        ([level(100, 194), level(50, 193)], "compute_saturated", "flat"),
        ([level(100, 7000), level(100, 7100)], "healthy", "run at once"),
        (
            [level(1, 100), level(50, 4000, failed=30, failures={Failure.TIMEOUT: 30})],
            "undetermined",
            "30 of 130",
        ),
    ],
)
def test_a_sweep_with_no_log(levels, cause, words):
    (finding,) = diagnose(Evidence(levels=levels))
    assert (finding.cause, words in finding.summary) == (cause, True)


def window_of(run):
    return {"start_s": run.loaded[0].start_s, "full_load_end_s": run.loaded[-1].start_s}


def test_a_light_engine_under_a_flat_curve_is_neither_healthy_nor_full():
    run = Simulation(10, (128, 64))
    logs, top_level = read(*run.lines("jsonl")).logs, level(10, 1400, **window_of(run))
    assert diagnose(Evidence(logs, [top_level]))[0].cause == "healthy"
    assert diagnose(Evidence(logs, [level(5, 1400), top_level]))[0].cause == "undetermined"
    assert (
        "only 10 of the 100 requests"
        in diagnose(Evidence(logs, [level(100, 1400, **window_of(run))]))[0].summary
    )


def test_only_the_start_that_served_the_run_is_judged():
    before, after = Simulation(16, (128, 32), max_batch_size=4), Simulation(16, (128, 32))
    for step in before.iterations:
        step.start_s -= 3600
    logs = read(*before.lines("jsonl"), *after.lines("jsonl")).logs
    levels = [level(16, 1600, **window_of(after))]
    (finding,) = diagnose(Evidence(logs, levels))
    assert (finding.cause, finding.warnings) == (
        "healthy",
        ["left out: 1 of the server's starts, not logged during the run"],
    )
    assert "iteration" not in diagnose(Evidence(logs[:1], levels))[0].basis


def test_random_runs_agree_with_the_schedulers_record():
    runs = [accuracy.simulate(seed, seconds=15) for seed in range(100, 140)]
    causes = [diagnose(Evidence(accuracy.own_view(run)))[0].cause for run in runs]
    agreed = [cause in accuracy.AGREEING[run.record] for cause, run in zip(causes, runs, strict=True)]
    assert {run.record for run in runs} == set(Limit)
    assert sum(agreed) >= 38


def test_a_light_step_that_hides_a_prefills_launch_is_no_yardstick():
    run = Simulation(1000, (128, 16), rounds=2)
    lone, first_burst = run.iterations[15], run.iterations[16]
    assert (lone.scheduled_requests, first_burst.context_tokens) == (1, 8192)
    lone.step_ms = 44.0
    run.iterations = run.iterations[15:]
    assert any("a step of 1 token takes 5." in text for each in run.findings() for text in each.evidence)


@pytest.mark.parametrize("prefix", ["", "engine-1  | "])
@pytest.mark.parametrize("cap", [2560, 0])
def test_the_built_in_engines_console_is_its_own(prefix, cap):
    info = Simulation(1, (8, 2), max_kv_tokens=cap).info
    lines = [prefix + line for line in describe_memory(info).splitlines()]
    settings, finding = settings_of(*lines), top(*lines)
    assert (settings.kv_blocks, settings.kv_blocks_uncapped, settings.max_num_tokens, settings.card) == (
        info.memory.kv_blocks,
        info.memory.kv_blocks_uncapped,
        8192,
        "h100",
    )
    assert finding.server == "batchscope"
    assert finding.cause == ("kv_pool_exhausted" if cap else "undetermined")
    assert ("--max-kv-tokens" if cap else "diagnose serve --iteration-log") in finding.fix
