"""Replicas beside each other: what is an imbalance, and what is not."""

import pytest
from msgspec import structs

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.diagnosis.overview import Overview
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.analysis.evidence.repeats import without_repeats
from batchscope.records.run_folder import RunFolder
from batchscope.workflows.analyze import analyze
from benchmarks.real_servers.recording import RECORDINGS, Store
from tests.support import lines
from tests.support.fleets import Pod, log_lines
from tests.support.reading import findings_of, read


def steady(name, running, **state):
    return Pod(name, 12).during(0, running=running, **state)


def judged(*pods):
    return findings_of(*(f"{pod} | {line}" for pod, _, line in log_lines(*pods)))


def faults(findings):
    return [(x.cause, x.replica) for x in findings if x.cause != "healthy"]


def logs_of(**files):
    return [log for name, text in files.items() for log in parse_lines(text, name).logs]


def started(at, port=8000, more=""):
    head = f"INFO 09-20 {lines.clock(at)} [utils.py:1]"
    ready = f"INFO 09-20 {lines.clock(at + 20)} [kv.py:1] GPU KV cache size: 400,000 tokens"
    return [f"{head} non-default args: {{'port': {port}{more}}}", ready]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("count", "running"), [(2, 3), (4, 12), (20, 40)])
def test_random_loads_are_healthy(count, running, seed):
    (finding,) = judged(*(Pod(f"a-{n}", 120, running, seed=seed) for n in range(count)))
    assert (finding.cause, finding.replica, len(finding.replicas)) == ("healthy", None, count)


def test_each_replicas_own_curve_is_not_held_against_the_fleets_load():
    pods = (Pod(f"a-{n}", 40).during(0, 20, running=18).during(20, running=24) for n in range(12))
    assert faults(judged(*pods)) == []


@pytest.mark.parametrize("change", ["added", "drained"])
def test_a_replica_that_comes_or_goes_is_no_imbalance(change):
    pods = [Pod(f"a-{n}", 80, 30) for n in range(3)]
    if change == "added":
        pods[0].during(0, 40, is_up=False).during(40, 48, running=1)
    else:
        pods[0].during(32, 40, running=1).during(40, is_up=False)
    assert faults(judged(*pods)) == []


def test_a_slow_replica_and_the_gain_of_its_repair():
    first = judged(steady("a-0", 5), steady("a-1", 27, slowdown=5))[0]
    assert (first.cause, first.replica, "ms a step" in first.summary) == ("replica_imbalance", "a-1", True)
    gain, true = first.predicted_gain.throughput_ratio, 2 * 16 / 0.0216 / (5 / 0.0205 + 27 / 0.1135)
    assert gain.low < true < gain.high < 1.5 * gain.low


def test_a_slow_replica_shows_under_routing_by_load_too():
    assert faults(judged(steady("a-0", 16), steady("a-1", 16, slowdown=3))) == [("replica_imbalance", "a-1")]


def test_a_skew_hides_the_limit_that_an_even_share_would_not_meet():
    findings = judged(steady("a-0", 16, waiting=14), steady("a-1", 3), steady("a-2", 3))
    assert (faults(findings), "route by load" in findings[0].fix) == ([("replica_imbalance", "a-0")], True)
    assert findings[0].predicted_gain.throughput_ratio.best == pytest.approx(
        36 / 21.2 / (16 / 21.6 + 6 / 20.3), rel=0.1
    )


def test_a_capped_replica_is_no_imbalance():
    assert faults(judged(steady("a-0", 4, waiting=26), steady("a-1", 4))) == [("batch_size_cap", "a-0")]


def test_a_fault_of_all_names_none():
    (finding,) = judged(*(steady(f"a-{n}", 8, waiting=20) for n in range(6)))
    assert (finding.cause, finding.replica, len(finding.replicas)) == ("batch_size_cap", None, 6)


@pytest.mark.parametrize("loads", [(27, 5, 0, 0), (30, 30, 30, 0)])
def test_idle_ranks(loads):
    text = "".join(lines.vllm_metrics(x, 0, 0.1).replace('"0"', f'"{n}"') for n, x in enumerate(loads))
    assert findings_of(text)[0].cause == "replica_imbalance"


def test_sglangs_ranks_are_balanced_by_its_own_flag():
    text = [
        lines.sglang_decode(x, 0, 0.1, at=at, rank=f" DP{n}")
        for at in range(5)
        for n, x in enumerate((40, 2))
    ]
    first = findings_of(*text)[0]
    assert (first.replica, first.change.set) == ("DP0", {"--load-balance-method": "total_tokens"})


def test_prefill_and_decode_workers_are_not_compared():
    assert faults(judged(steady("a-decode-0", 60), steady("a-prefill-0", 2))) == []
    decode = lines.vllm_run(*[(60, 0, 30)] * 6)
    prefill = lines.vllm_run(*[(2, 0, 3)] * 6, prompt=40_000.0, output=20.0)
    assert "replica_imbalance" not in [x.cause for x in diagnose(Evidence(logs_of(a=decode, b=prefill)))]


def test_two_models_are_not_compared():
    busy, light = (
        started(0, more=f", 'model': '{x}'") + lines.vllm_run(*[(n, 0, 9)] * 6, start=30)
        for x, n in (("x", 60), ("y", 2))
    )
    assert faults(diagnose(Evidence(logs_of(a=busy, b=light)))) == []


@pytest.mark.parametrize(
    ("other", "is_idle"),
    [
        (started(5), True),
        ([*started(5), "INFO: Waiting for application shutdown."], False),
        (started(-300), False),  # an earlier attempt
        (started(-300) + lines.vllm_run(*[(3, 0, 9)] * 4, start=-200), False),  # before a restart
        (lines.vllm_run(*[(3, 0, 9)] * 2, start=10), False),  # it may have been scaled down
        (started(5) + lines.vllm_run(*[(40, 0, 9)] * 2, start=60), False),
    ],
)
def test_a_silent_replica_is_idle_only_if_it_was_up(other, is_idle):
    busy = started(0) + lines.vllm_run(*[(40, 0, 9)] * 12, start=60)
    assert faults(diagnose(Evidence(logs_of(a=busy, b=other)))) == [("replica_imbalance", "a")] * is_idle


def test_a_log_and_its_metrics_are_one_row_with_its_own_settings():
    def scrapes(running, waiting):
        return [
            f"# 2026-09-20 {lines.clock(at)}\n"
            + lines.vllm_metrics(running, waiting, 0.1, tokens=30 * running * at)
            for at in range(60, 120, 10)
        ]

    logs = logs_of(
        a=started(0, 8001, ", 'max_num_seqs': 4") + lines.vllm_run(*[(4, 26, 10)] * 6, start=60),
        b=started(0, 8002) + lines.vllm_run(*[(5, 0, 10)] * 6, start=60),
        **{"http://h:8002/metrics": scrapes(5, 0), "http://h:8001/metrics": scrapes(4, 26)},
    )
    rows = Overview(logs, diagnose(Evidence(logs))).replicas
    assert [(x.name, x.sources[0], x.waiting, round(x.step_ms), x.settings, x.causes) for x in rows] == [
        ("http://h:8001", "a", 26, 33, {"max_batch_size": "4"}, ["batch_size_cap"]),
        ("http://h:8002", "b", 0, 33, {"max_batch_size": "default"}, ["healthy"]),
    ]


@pytest.mark.parametrize("by_start_time", [True, False])
def test_scrapes_through_a_load_balancer_are_no_restarts(by_start_time):
    def scrape(at):
        n = at % 3
        tokens = 240 * at + (0 if by_start_time else (90_000, 500, 40_000)[n])
        start = f"process_start_time_seconds {17e8 + 0.37 * n}\n" * by_start_time
        return f"# 2026-09-20 {lines.clock(at)}\n{start}" + lines.vllm_metrics(8, 0, 0.1, tokens=tokens)

    logs = read(*map(scrape, range(30))).logs
    assert {s.output_tokens_per_s for log in logs for s in log.samples} == {None, 240}
    (finding,) = diagnose(Evidence(logs, clients=24))
    assert (finding.cause, len(finding.replicas), "load balancer" in finding.warnings[0]) == (
        "healthy",
        3,
        True,
    )


def router(*workers, policy="cache_aware"):
    text = f'smg_worker_selection_total{{policy="{policy}"}} 9\n'
    for n, (served, in_flight, health) in enumerate(workers):
        values = {"cb_outcomes_total": served, "requests_active": in_flight, "health": health}
        text += "".join(f'smg_worker_{name}{{worker="http://h:{n + 1}"}} {x}\n' for name, x in values.items())
    return text


def test_a_router_alone_shows_its_workers_and_a_skew():
    logs = read(router((300, 35, 1), (2, 0, 1), (0, 0, 0))).logs
    (finding,) = findings = diagnose(Evidence(logs))
    assert (finding.cause, finding.replica, finding.knob) == (
        "replica_imbalance",
        "http://h:1",
        "--balance-abs-threshold",
    )
    rows = Overview(logs, findings).replicas
    assert [(x.routed_requests, x.is_healthy) for x in rows] == [(300, True), (2, True), (0, False)]


def test_a_worker_that_is_down_is_no_skew():
    assert findings_of(router((300, 35, 1), (290, 33, 1), (0, 0, 0)))[0].cause == "undetermined"


@pytest.mark.parametrize(
    ("name", "count"), [("sglang-healthy-closed", 1), ("triton-post-closed", 1), ("fleet-vllm-capped", 3)]
)
def test_files_that_repeat_what_a_run_watched_add_no_replica_and_change_no_finding(name, count):
    with Store(RECORDINGS / "cpu").evidence(name) as files:
        alone, beside = analyze(files["sweep"]), analyze([x for each in files.values() for x in each])
    assert len(beside.overview.replicas) == count
    assert [(x.cause, x.replica) for x in beside.findings] == [(x.cause, x.replica) for x in alone.findings]


@pytest.mark.parametrize("source", ["b.prom", None], ids=["unnamed", "at-its-own-port"])
def test_a_replica_that_a_run_did_not_watch_is_kept_however_alike(source):
    with Store(RECORDINGS / "cpu").evidence("fleet-vllm-healthy") as files:
        run = RunFolder(files["sweep"][0])
        (first, second, *_), levels = run.read_server_logs(), run.read_levels()
    other = structs.replace(second, source=source or second.source)
    assert without_repeats([other], [first], levels) == ([other], [])
