"""What holds of every answer, whichever cause leads it."""

import pytest

from batchscope.analysis.causes import frontend_serialized
from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.window import Context, Window
from batchscope.analysis.report.terminal import render_finding
from batchscope.perf.cards import find_card
from batchscope.perf.hints import Hints
from batchscope.perf.models import find_shape
from batchscope.records.load import Audit, Goodput, Stats
from batchscope.workflows.analyze import analyze
from benchmarks.false_alarms import alarms
from benchmarks.real_servers.recording import RECORDINGS, Store
from tests.support.lines import tgi_request, vllm_run
from tests.support.reading import findings_of, only_log, read, top
from tests.support.records import level

H100 = Hints(shape=find_shape("llama-3.1-8b"), card=find_card("h100"))


def recorded(name):
    with Store(RECORDINGS / "h100").evidence(name) as files:
        return analyze(files["sweep"], hints=H100).findings[0]


@pytest.mark.parametrize("name", ["seqs24--short", "blocks1024--long", "eager--few", "default--chat"])
def test_the_breakdown_sums_to_one_down_to_the_cards_limit(name):
    finding = recorded(name)
    shares = {each.part: each.share for each in finding.breakdown}
    assert sum(shares.values()) == pytest.approx(1) and min(shares.values()) >= 0
    assert shares["roofline"] == pytest.approx(finding.card_limit.share, abs=0.002)
    assert "unexplained" in shares


def test_a_fault_takes_the_share_that_its_real_fix_saved():
    finding = recorded("seqs24--short")
    assert finding.breakdown[0].part == "batch_size_cap"
    assert finding.breakdown[0].share == pytest.approx(1 - 3361 / 10612, abs=0.05)


def test_with_no_model_or_card_the_rest_is_unexplained():
    finding = top(*vllm_run(*[(16, 48, 5)] * 4))
    assert [each.part for each in finding.breakdown] == ["batch_size_cap", "unexplained"]
    assert finding.card_limit is None


@pytest.mark.parametrize("running", [7, 30, 31, 32, 33, 100])
def test_the_cause_does_not_turn_on_the_size_of_the_batch(running):
    assert top(*vllm_run(*[(running, 70, 8)] * 5)).cause == "batch_size_cap"


def test_the_fix_that_gains_most_comes_first():
    def causes(cap):
        launch = f"vllm serve m --max-num-seqs {cap} --no-enable-prefix-caching"
        load = "vllm bench serve --random-prefix-len 2000 --random-input-len 100 --random-output-len 200"
        rows = vllm_run(*[(cap, 64 - cap, 10)] * 5, prompt=315.0 * cap)
        return [each.cause for each in findings_of(launch, load, *rows)[:2]]

    assert causes(8) == ["batch_size_cap", "prefix_cache_missed"]
    assert causes(56)[0] == "prefix_cache_missed"


def test_each_load_of_a_stepped_test_is_judged_apart():
    steps = [(4, 0, 2)] * 12 + [(16, 0, 4)] * 12 + [(32, 96, 8)] * 4
    first, last = findings_of(*vllm_run(*steps, prompt=100))
    assert (first.cause, first.spans[0].first_line, last.cause) == ("batch_size_cap", 25, "healthy")


def test_an_empty_queue_at_an_implausible_speed_is_not_healthy():
    def cause(tokens_per_s):
        logs = read(*vllm_run(*[(8, 0, 2)] * 4, prompt=50, output=tokens_per_s)).logs
        return diagnose(Evidence(logs, hints=H100))[0].cause

    assert (cause(1100), cause(120)) == ("healthy", "undetermined")


@pytest.mark.parametrize("seed", range(6))
def test_a_nearly_idle_server_under_random_arrivals_has_no_fault(seed):
    assert set().union(*alarms(seed).values()) == set()


def test_a_missed_slo_is_not_nothing_to_change():
    def finding(share):
        goodput = Goodput(requests_per_s=share, output_tokens_per_s=share, share=share, meets_slo=share == 1)
        levels = [level(n, 50 * n, goodput=goodput, itl_ms=Stats(mean=20, p50=20)) for n in (1, 8)]
        return diagnose(Evidence(levels=levels))[0]

    assert finding(1).cause == "healthy"
    assert finding(0.2).cause == "compute_saturated" and "20% of the requests" in finding(0.2).summary


@pytest.mark.parametrize(("peak_batch", "is_blamed"), [(32, False), (11, True)])
def test_a_few_low_gauges_do_not_outweigh_what_the_clients_saw(peak_batch, is_blamed):
    (log,) = read(*vllm_run(*[(11, 0, 2)] * 3)).logs
    top = level(32, 2800, 21, steady=True, peak_batch=peak_batch, audit=Audit(delivered_concurrency=32))
    window = Window(Replica(log), Context(level=top, clients=32), log.samples, log.samples)
    found = frontend_serialized.assess.assess(window)
    assert (window.lacks_requests(0.7), bool(found and "11 of 32" in found.summary)) == (is_blamed, is_blamed)


def test_an_unknown_server_gets_no_other_servers_flag():
    finding = diagnose(Evidence(levels=[level(1, 50), level(16, 200, 4), level(64, 201, 4)]))[0]
    assert (finding.cause, finding.server, finding.knob, finding.change) == (
        "batch_size_cap",
        None,
        None,
        None,
    )


def test_a_healthy_finding_names_no_fault():
    finding = top("vllm serve m --max-num-seqs 64", *vllm_run(*[(8, 0, 1)] * 6, prompt=100))
    assert (finding.cause, finding.next_limit, finding.predicted_gain) == ("healthy", None, None)


def test_a_finding_is_short_unless_more_is_asked_for():
    finding = top("vllm serve m --max-num-seqs 16", *vllm_run(*[(16, 48, 5)] * 4))
    brief, whole = (render_finding(finding, 160, verbose=each).splitlines() for each in (False, True))
    assert [line.split()[0] for line in brief[:4]] == ["batch_size_cap:", "fix", "run", "gain"]
    assert len(brief) <= 8 and set(brief) < set(whole)


def test_a_tables_gauges_are_read_as_a_logs():
    rows = ["clients,tokens/s,running,waiting,KV usage %", "8,400,8,0,30", "64,900,21,43,99%"]
    assert top(*rows).cause == "kv_pool_exhausted"


def test_llamacpps_timings_give_its_speed():
    (sample,) = only_log(
        "slot print_timing: id  0 | task 7 |",
        "prompt eval time =   500.00 ms /   200 tokens (2.50 ms per token)",
        "       eval time =  4000.00 ms /   100 tokens (40.00 ms per token)",
        "slot      release: id  0 | task 7 | stop processing: n_tokens = 300, truncated = 0",
    ).samples
    assert (sample.step_ms, sample.output_tokens_per_s) == (40, 25)


@pytest.mark.parametrize("lines", [5, 30])
def test_a_slow_server_is_not_healthy_however_long_its_log(lines):
    rows = vllm_run(*[(8 + n % 2, 0, 1) for n in range(lines)], prompt=24, output=12)
    assert "slower than is plausible" in top(*rows).summary


def test_a_tables_speed_and_tgis_must_be_plausible_too():
    slow = tgi_request(200, 0.002, 180).replace("30ms", "900ms")
    for text in ("clients,tokens/s,ITL (ms)\n1,0.5,2000\n8,3.7,2100", f"{slow}\nab -c 1 http://tgi/generate"):
        assert "slower than is plausible" in top(text).summary


def test_a_server_that_only_prefills_is_not_called_slow():
    assert "plausible" not in top(*vllm_run(*[(2, 0, 3)] * 4, prompt=30_000, output=1)).summary


def test_under_arrivals_a_fix_that_only_lowers_latency_is_named():
    rows = vllm_run(*[(7 + n * 7 % 3, 0, 1) for n in range(30)], prompt=600, output=300)
    finding = diagnose(Evidence(read("vllm serve m --enforce-eager", *rows).logs, hints=H100))[0]
    assert finding.cause == "host_bound" and finding.predicted_gain.summary.startswith("latency -")


def test_a_batch_limit_that_would_bind_next_is_lifted_with_the_first():
    launch = "vllm serve m --gpu-memory-utilization 0.25 --max-num-seqs 40"
    (finding,) = findings_of(launch, *vllm_run((30, 70, 97), (29, 71, 99), (30, 70, 98)))
    assert finding.command == "vllm serve m --gpu-memory-utilization 0.95 --max-num-seqs 128"
    assert "--max-num-seqs" not in finding.predicted_gain.no_gain_from


def test_a_later_command_keeps_the_earlier_fix():
    findings = findings_of("vllm serve m --enforce-eager --max-num-seqs 4", *vllm_run(*[(4, 60, 1)] * 5))
    assert [each.command for each in findings] == [
        "vllm serve m --enforce-eager --max-num-seqs 64",
        "vllm serve m --max-num-seqs 64",
    ]


def test_a_fix_raises_the_limits_that_go_with_it():
    launch = "vllm serve m --max-num-seqs 8 --max-cudagraph-capture-size 8"
    assert top(launch, *vllm_run(*[(8, 56, 1)] * 5)).command == launch.replace(" 8", " 64")
    launch = "vllm serve m --enable-lora --max-loras 1 --max-cpu-loras 2 --lora-modules a=a b=b c=c"
    rows = vllm_run((5, 40, 9), (7, 38, 9), more="Deferred: 37 reqs, ")
    assert top(launch, *rows).change.set == {"--max-loras": "3", "--max-cpu-loras": "3"}


@pytest.mark.parametrize(
    ("last_row", "words"),
    [
        ("64,5400,11,0", "still rises"),
        ("64,,,", "still rises"),
        ("64,OOM,,", "at 64 has 'OOM'"),
        ("64,0,,", "at 64 has '0'"),
        ("64,5400,11,45%", "requests failed at the top level"),
        ("64,900,71,0", "throughput falls"),
    ],
)
def test_a_table_whose_top_level_failed_or_fell_says_so(last_row, words):
    rows = ["clients,tokens/s,ITL (ms),errors", "1,140,7,0", "8,1040,7.6,0", "32,3400,9.2,0", last_row]
    assert words in top(*rows).summary


def test_token_times_too_short_for_ms_are_in_seconds():
    (table,) = read("clients,tokens/s,TTFT,ITL", "1,140,0.025,0.007", "64,1042,13.8,0.0076").tables
    assert (table.top.ttft_s, table.top.itl_s) == (13.8, 0.0076)


@pytest.mark.parametrize("launch", ["", "vllm serve m --max-num-seqs 12"])
def test_one_reading_above_the_limit_does_not_hide_it(launch):
    finding = top(launch, *vllm_run(*[(12, 24, 3)] * 8, (14, 22, 3), *[(12, 24, 3)] * 8))
    assert (finding.cause, finding.warnings) == ("batch_size_cap", [])
