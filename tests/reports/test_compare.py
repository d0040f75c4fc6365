"""diagnose compare. Judged figures are written into copies of a run, so that none depends on timing."""

import csv
import itertools
import json
from pathlib import Path

import pytest

from batchscope.errors import InputError
from tests.reports.support import run

RESULTS = Path(__file__).parents[1] / "data" / "results"
MISSED = {"share": 0, "requests_per_s": 0, "output_tokens_per_s": 0, "meets_slo": False}


def compare(*arguments, status=0):
    return json.loads(run("compare", *arguments, "--json", status=status))


def at_16(result, metric="throughput"):
    (change,) = (x for x in result["changes"] if (x["load"], x["metric"]) == (16, metric))
    return change


@pytest.fixture
def made(fixed, copy_of):
    def make(name, rate=1000.0, ci95=30.0, ttft=100.0, load=None, **more):
        def level(stored):
            stored |= {
                "output_tokens_per_s": 1000.0,
                "output_tokens_per_s_ci95": 0.0,
                "latency_ms": {"mean": 500.0},
            }
            if stored["concurrency"] == 16:
                figures = {"output_tokens_per_s": rate, "output_tokens_per_s_ci95": ci95}
                stored |= (
                    figures | {"ttft_ms": {"mean": ttft, "ci95": 3.0, "p99": 200.0, "p99_ci95": 9.0}} | more
                )

        return copy_of(fixed, name, level=level, load=load)

    return make


def test_a_fix_shows_its_setting_its_gain_and_each_runs_cause(starved, fixed):
    result = compare(starved, fixed, "--out", "fix.md")
    assert result["settings"]["max_kv_tokens"] == [192, 0]
    assert set(result["settings"]) == {"max_kv_tokens", "kv_tokens"}
    assert at_16(result)["change"] > 0.3
    assert result["runs"][0]["findings"][0]["cause"] == "kv_pool_exhausted"
    assert (result["warnings"], result["regressions"], result["simulated"]) == ([], None, True)
    assert "fix_figures/throughput.png" in Path("fix.md").read_text()


@pytest.mark.parametrize(
    ("rate", "ci95", "noise", "verdict"),
    [
        (1049, 40, 50, "within_noise"),
        (1051, 40, 50, "better"),
        (949, 40, 50, "worse"),
        (960, None, 56.2, "within_noise"),
        (900, None, 53.7, "worse"),
    ],
)
def test_a_difference_is_judged_against_both_runs_intervals(made, rate, ci95, noise, verdict):
    change = at_16(compare(made("a"), made("b", rate, ci95)))
    assert (change["noise"], change["verdict"]) == (pytest.approx(noise, abs=0.1), verdict)
    assert change["noise_assumed"] == (ci95 is None)


def test_a_figure_has_the_interval_that_its_sweep_gave_it(starved, fixed):
    result, (_, level) = compare(starved, fixed), json.loads(run("analyze", fixed, "--json"))["levels"]
    assert at_16(result)["value_ci95"] == level["output_tokens_per_s_ci95"]
    for name, figure in itertools.product(("ttft", "itl", "latency"), ("", "p50_", "p90_", "p99_")):
        assert (
            at_16(result, f"{name}_{figure}".rstrip("_"))["value_ci95"]
            == level[f"{name}_ms"][f"{figure}ci95"]
        )


@pytest.mark.parametrize(
    ("osl", "p99_ms", "verdict"), [(8, 37.0, "within_noise"), (8, 43.0, "worse"), ("4-12", 37.0, "worse")]
)
def test_with_replies_of_one_length_a_percentile_must_double(made, osl, p99_ms, verdict):
    """Such clients keep their first pattern, so a run's own interval is narrow and says little."""
    before, after = (
        made(name, load={"osl": osl}, itl_ms={"mean": 10.0, "p99": x, "p99_ci95": 0.1})
        for name, x in (("a", 21.0), ("b", p99_ms))
    )
    assert at_16(compare(before, after), "itl_p99")["verdict"] == verdict


def test_stalls_that_go_away_show_in_the_tail_where_the_mean_stays(made):
    stalls, none = (
        {"itl_ms": {"mean": 30.0, "ci95": 5.0, "p99": x, "p99_ci95": x / 3}} for x in (746.0, 87.0)
    )
    result = compare(made("a", **stalls), made("b", **none))
    assert [at_16(result, metric)["verdict"] for metric in ("itl", "itl_p99")] == ["within_noise", "better"]
    assert "b has a p99 inter-token latency (ITL) of 87 ms against 746" in result["summary"][0]


@pytest.mark.parametrize(
    ("other", "told"),
    [
        ({"rate": 1200, "ttft": 10}, ["(TTFT) of 10 ms against 100", "gives 1,200"]),
        ({"rate": 3000, "ttft": 50}, ["gives 3,000", "Better at one load or more: TTFT."]),
        ({"rate": 3000, "ttft": 200}, ["gives 3,000", "(TTFT) of 200 ms"]),
        ({"rate": 1010, "ttft": 400}, ["(TTFT) of 400 ms", "gives 1,010"]),
        ({"ttft": 10, "failed": 16}, ["fails 33.3% of the requests", "gives 1,000", "(TTFT) of 10 ms"]),
        ({}, ["which is within the noise"]),
    ],
)
def test_the_largest_change_leads_and_the_largest_the_other_way_follows(made, other, told):
    summary = [line for line in compare(made("a"), made("b", **other))["summary"] if "Estimated" not in line]
    assert [words for words, line in zip(told, summary, strict=True) if words not in line] == []


def test_of_several_runs_the_one_that_changed_most_leads(made):
    assert "c gives 400" in compare(made("a"), made("b", 1200), made("c", 400))["summary"][0]


def test_runs_are_named_by_the_setting_that_differs(starved, fixed):
    result = compare(starved, fixed)
    named = [(each["name"], each["source"]) for each in result["runs"]]
    assert named == [("max_kv_tokens=192", "starved"), ("max_kv_tokens=0", "fixed")]
    assert {change["run"] for change in result["changes"]} == {"max_kv_tokens=0"}
    assert [each["name"] for each in compare(starved, fixed, "--names", "x,y")["runs"]] == ["x", "y"]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--max-num-seqs 32", ["max_batch_size=default", "max_batch_size=32"]),
        ("--quantization fp8", ["precision=default", "precision=fp8"]),
        ("--max-num-seqs 32 --max-num-batched-tokens 64 --enforce-eager", ["a.sh", "b.sh"]),
        ("--max-num-seqs 32 --max-num-batched-tokens 64", ["a.sh", "b.sh"]),  # too long for a phone's line
        ("--port 1", ["a.sh", "b.sh"]),
    ],
)
def test_a_flag_of_one_launch_names_both_unless_there_are_many(flags, names):
    Path("a.sh").write_text("vllm serve org/model --max-model-len 512\n")
    Path("b.sh").write_text(f"vllm serve org/model --max-model-len 512 {flags}\n")
    assert [each["name"] for each in compare("a.sh", "b.sh")["runs"]] == names


def test_waves_do_not_hide_a_loss_that_the_latencies_show(made):
    steady = {"latency_ms": {"mean": 500.0, "ci95": 5.0}}
    assert at_16(compare(made("a", ci95=400, **steady), made("b", 700, 400, **steady)))["verdict"] == "worse"


def test_steady_runs_still_have_some_noise_and_a_lower_latency_is_better(made):
    result = compare(made("a", ci95=0), made("b", 1045, 0, ttft=80))
    assert (at_16(result)["verdict"], at_16(result, "ttft")["verdict"]) == ("within_noise", "better")


def test_repeats_of_a_load_widen_its_noise(made):
    twice = made("twice", 800, 1)
    with (twice / "levels.jsonl").open("a") as levels:
        levels.write((made("again", 1000, 1) / "levels.jsonl").read_text().splitlines()[1] + "\n")
    change = at_16(compare(made("a", ci95=0), twice))
    assert (change["value"], change["noise"], change["verdict"]) == (900, 200, "within_noise")


@pytest.mark.parametrize(
    ("other", "flags", "regression"),
    [
        ({"rate": 900}, [], None),
        ({"rate": 900}, ["--fail-on-regression"], "throughput is 10.0% worse"),
        ({"rate": 955}, ["--fail-on-regression"], None),
        ({"rate": 900}, ["--tolerance", "15%"], None),
        ({"rate": 900, "ci95": 200}, ["--fail-on-regression"], None),
        ({"rate": 900}, ["--tolerance", "ttft=20%"], "throughput is 10.0% worse"),
        ({"ttft": 120}, ["--fail-on-regression"], None),
        ({"ttft": 950}, ["--fail-on-regression"], "ttft is 850.0% worse"),
        ({"ttft": 150}, ["--tolerance", "ttft=60%"], None),
        (
            {"ttft_ms": {"mean": 100.0, "p99": 900.0, "p99_ci95": 9.0}},
            ["--fail-on-regression"],
            "ttft_p99 is 350",
        ),
        ({"goodput": MISSED}, ["--fail-on-regression"], "slo is 100.0% worse"),
        ({"overloaded": True}, ["--fail-on-regression"], "is overloaded"),
        ({"unfinished": True}, ["--fail-on-regression"], "no valid throughput at 16"),
        ({"load": {"osl": 4}}, ["--fail-on-regression"], "cannot be held against the baseline: osl is 4"),
        ({"ttft": 150}, ["--tolerance", "throughput=5%, ttft=20%"], "ttft is 50.0% worse"),
        (
            {"valid": False, "audit": {"problems": ["late"]}},
            ["--fail-on-regression"],
            "no valid throughput at 16",
        ),
        ({"concurrency": 8}, ["--fail-on-regression"], "no valid throughput at 16"),
        (
            {"failed": 16, "failures": {"timeout": 16}},
            ["--fail-on-regression"],
            "33.3% of the requests failed",
        ),
    ],
)
def test_the_gate(made, other, flags, regression):
    result = compare(made("a"), made("b", **other), *flags, status=int(bool(regression)))
    assert [regression in each for each in result["regressions"] or []] == [True] * bool(regression)
    assert any("gate cannot see" in each for each in result["warnings"]) == ("ci95" in other)


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"load": {"osl": "4-12"}}, "osl is 4-12, not 8"),
        ({"load": {"prefix_tokens": 16}}, "prefix_tokens is 16, not 0"),
        ({"load": {"dataset": "/home/a/chat.jsonl"}}, "dataset is chat.jsonl, not none"),
        ({"mean_input_tokens": 400}, "prompts average 220 tokens, not 40"),
        ({"concurrency": 8}, "ran it: 8 clients, 16 clients"),
    ],
)
def test_an_unfair_comparison_is_warned_of(made, other, warning):
    (found,) = compare(made("a"), made("b", **other))["warnings"]
    assert warning in found


def test_two_tools_results_for_one_server_agree_and_each_is_diagnosed():
    result = compare(RESULTS / "aiperf", RESULTS / "guidellm/concurrent.json", "--fail-on-regression")
    assert [each["findings"][0]["cause"] for each in result["runs"]] == ["batch_size_cap"] * 2
    assert at_16(result)["verdict"] == "within_noise"
    assert any("measured by GuideLLM, and the baseline by AIPerf" in each for each in result["warnings"])
    figures = json.loads(run("report", RESULTS / "aiperf", "--out", "r.md", "--json"))["figures"]
    assert figures == ["throughput", "latency", "speed"]


def test_a_file_with_two_runs_is_compared_with_itself_and_stays_simulated():
    result = compare(RESULTS / "bench.json")
    assert result["settings"] == {"max_batch_size": [4, 16]}
    assert [each["simulated"] for each in result["runs"]] == [True, True]
    assert all("(simulated)" in each["findings"][0]["summary"] for each in result["runs"])


def test_tables_with_one_file_name_are_told_apart_and_exported(made):
    for folder, rate in (("x", 190), ("y", 950)):
        Path(folder).mkdir()
        Path(folder, "r.csv").write_text(f"concurrency,tokens/s\n2,70\n16,{rate}\n")
    text = run("compare", "x/r.csv", "y/r.csv", "--out", "c.csv")
    assert "At 16 clients, y/r.csv gives 950 tokens/s against 190 for x/r.csv: x5.0" in text
    rows = list(csv.DictReader(Path("c.csv").read_text().splitlines()))
    assert [(row["load"], row["verdict"]) for row in rows] == [("2", "within_noise"), ("16", "better")]
    assert any("is simulated and" in each for each in compare("x/r.csv", made("a"))["warnings"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a", "takes 2 to 12 runs, and these hold 1"),
        ("a a --names x,x", "2 different names"),
        ("a a --names x", "2 different names"),
        ("a a --tolerance speed=5%", "Bad term"),
        ("a a --tolerance 5", "Bad term"),
        ("a a --out c.ipynb", "one of .html, .md, .csv"),
        ("launch.sh a --fail-on-regression", "no regression can be judged"),
        ("a TUNE", "is a tune"),
    ],
)
def test_refusals(made, tuned, arguments, message):
    made("a")
    Path("launch.sh").write_text("vllm serve org/model --max-num-seqs 32\n")
    with pytest.raises(InputError, match=message):
        run("compare", *(tuned if word == "TUNE" else word for word in arguments.split()))
