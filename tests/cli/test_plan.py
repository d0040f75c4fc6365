"""diagnose plan, and batchscope.plan."""

import json
import shlex
import subprocess
import sys

import pytest

import batchscope
from batchscope.analysis.servers import SERVERS
from benchmarks.real_servers.recording import RECORDINGS, Store
from tests.perf.test_shapes import LLAMA
from tests.support.in_process import diagnose, diagnose_json, serve
from tests.support.reading import settings_of

SMALL = ("--model", "llama-3.1-8b", "--gpu", "h100")
SERVICE = ("--rate", 40, "--slo", "ttft=1s,itl=50ms", "--isl", 1000, "--osl", 250)
H100 = Store(RECORDINGS / "h100")


def plan(*arguments):
    return diagnose_json("plan", *arguments)


def test_a_curve_has_a_levels_keys_and_ranges_around_them():
    result = plan(*SMALL, "--concurrency", "1,64,2000", "--isl", 1000, "--osl", 1000, "--price", 3.6)
    assert result["estimated"] and result["deployment"]["checked"]
    assert [level["limit"] for level in result["levels"]] == ["healthy", "healthy", "kv_pool_exhausted"]
    for level in result["levels"]:
        rate = level["output_tokens_per_s"]
        assert (level["completed"], level["failed"], level["output_tokens"]) == (0, 0, 0)
        assert level["cost_per_million_output_tokens"] == pytest.approx(1000 / rate, rel=1e-3)
        assert level["effective_batch"] <= min(level["concurrency"], result["deployment"]["kv_requests"])
        for name, ends in level["ranges"].items():
            best = rate if name == "output_tokens_per_s" else level[name]["mean"]
            assert ends["low"] < ends["best"] == pytest.approx(best, rel=1e-3) and best < ends["high"]
        assert all(
            level[x]["p50"] <= level[x]["p90"] <= level[x]["p99"] for x in ("ttft_ms", "itl_ms", "latency_ms")
        )


def test_an_overloaded_rate_has_no_wait_and_serves_what_it_can():
    light, heavy = plan(*SMALL, "--rate", "5,500", "--isl", 1000, "--osl", 100)["levels"]
    assert (light["overloaded"], light["output_tokens_per_s"]) == (False, 500)
    assert heavy["overloaded"] and heavy["ttft_ms"]["mean"] is None and heavy["requests_per_s"] < 40


@pytest.mark.parametrize("model", ["Llama-3.3-70B", "Qwen3-30B-A3B", "gpt-oss-120b"])
def test_a_search_lists_the_cheapest_first_and_each_has_just_enough_replicas(model):
    prices = {"h100": 2.5, "b200": 7.0}
    plans = plan("--model", model, *SERVICE, "--price", "H100-SXM=2.5, b200=$7")["plans"]
    costs = [each["cost_per_million_output_tokens"] for each in plans]
    assert costs == sorted(costs) and {each["gpu"] for each in plans} == set(prices)
    for each in plans:
        assert each["gpus"] == each["tp"] * each["replicas"]
        assert each["cost_per_million_output_tokens"] == pytest.approx(
            prices[each["gpu"]] * each["gpus"] / 36, rel=1e-4
        )
        assert each["least_replicas"] <= each["replicas"] <= each["most_replicas"]

    def share(replicas):
        flags = {"gpu": plans[0]["gpu"], "tp": plans[0]["tp"], "replicas": replicas, "isl": 1000, "osl": 250}
        return batchscope.plan(model=model, rate=50, slo="ttft=1s,itl=50ms", **flags).levels.slo_share[0]

    assert share(needed := plans[0]["replicas"]) >= 0.95 and (needed == 1 or share(needed - 1) < 0.95)


def test_a_search_says_why_each_card_is_left_out():
    result = plan("--model", "Llama-3.3-70B", "--gpu", "l40s,rtx-4000-ada", "--rate", 1, "--slo", "itl=5ms")
    slow, small = (each["reason"] for each in result["rejected"])
    assert not result["plans"] and "misses the bound on itl" in slow and "the weights take 16.4 GiB" in small


def test_what_is_said_to_fit_does():
    refused = diagnose("plan", "--model", "Llama-3.3-70B", "--gpu", "l40s")
    assert refused.returncode == 2 and "does not fit: the weights take 131.4 GiB" in refused.stderr
    ways = refused.stderr.strip().rstrip(".").rpartition(": ")[2].split("; ")
    assert ways[:2] == ["--tp 4", "--quant fp8 --tp 2"]
    for way in ways:
        card = ["--gpu", "l40s"] * ("--gpu" not in way)
        assert plan("--model", "Llama-3.3-70B", *card, *way.split(), "--concurrency", 1)["levels"]


def test_the_launch_commands_say_what_was_planned(tmp_path):
    (folder := tmp_path / "my model; $x").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA | {"max_position_embeddings": 1 << 20}))
    flags = "--gpu", "l4", "--tp", 2, "--quant", "fp8", "--max-num-tokens", 2048
    for server, line in plan("--model", folder / "config.json", *flags)["deployment"]["launch"].items():
        read = settings_of(line)
        assert str(folder) in shlex.split(line)
        assert (read.tp, read.precision, read.kv_precision, read.max_num_tokens) == (2, "fp8", "fp8", 2048)
        assert read.max_seq_len * 65_536 < 2 * (0.9 * 22 - 4.2) * 2**30, "it must fit the pool"
        assert {word[2:].replace("-", "_") for word in line.split() if word[:2] == "--"} <= SERVERS[
            server
        ].options.names
    assert "${INT4_CHECKPOINT:?}" in plan(*SMALL, "--quant", "int4")["deployment"]["launch"]["vllm"]


def test_a_users_card_is_unchecked_and_so_has_wider_ranges(tmp_path):
    rates = "memory_gib: 79.18, memory_tb_per_s: 3.35, bf16_tflop_per_s: 989"
    (path := tmp_path / "cards.yaml").write_text(f"cards: [{{name: twin, {rates}}}]")
    ours, theirs = plan(*SMALL), plan("--model", "llama-3.1-8b", "--gpu", path)
    known, guessed = (each["levels"][0]["ranges"]["itl_ms"] for each in (ours, theirs))
    assert guessed["low"] < known["low"] and guessed["best"] == known["best"]
    assert "twin has not been checked" in diagnose("plan", "--model", "llama-3.1-8b", "--gpu", path).stdout


@pytest.mark.parametrize("evidence", ["sweep", "log"])
@pytest.mark.parametrize(
    ("measured", "asked"), [("seqs24--short", "default--decode"), ("moe-seqs16--chat", "moe--short")]
)
def test_a_capped_servers_figures_give_a_sound_ones_under_another_load(evidence, measured, asked):
    truth = H100.read(asked)
    with H100.evidence(measured) as kinds:
        paths = [word for path in kinds[evidence] for word in ("--measured", path)]
        result = plan(*paths, "--gpu", "h100", *truth.case.load.split())
    ends = result["levels"][-1]["ranges"]["output_tokens_per_s"]
    assert ends["low"] < truth.figures.output_tokens_per_s < ends["high"] < 1.6 * ends["low"]


def test_a_log_of_one_card_is_not_taken_for_another_with_its_memory():
    with H100.evidence("default--chat") as kinds:
        result = plan("--measured", kinds["log"][0], "--gpu", "a100", "--concurrency", 1)
    assert "on 1 x h100" in result["measured"][0] and result["levels"][0]["itl_ms"]["mean"] > 8


@pytest.mark.parametrize(
    "table",
    [
        "concurrency,output tokens/s,TTFT (ms),TPOT (ms)\n1,110,40,9.0\n64,3620,260,16.6",
        "concurrency,ttft_ms,itl_ms\n1,40,9.0\n64,260,16.6",
        "Results\n\nUsers;Mean TTFT (s);Mean TPOT (ms)\n1;0,04;9,0\n\n64;0,26;16,6",
    ],
)
def test_a_table_is_met_with_or_without_its_throughput(tmp_path, table):
    (path := tmp_path / "levels.csv").write_text(table)
    levels = plan(*SMALL, "--measured", path, "--isl", 500, "--osl", 250, "--concurrency", "1,64")["levels"]
    assert [level["itl_ms"]["mean"] for level in levels] == pytest.approx([9.0, 16.6], rel=0.03)


def test_a_queue_in_a_table_is_named_and_bounds_only_a_plan_that_asks_for_it(tmp_path):
    (path := tmp_path / "levels.csv").write_text("clients,ttft_ms,tpot_ms\n1,30,6.5\n200,20000,10")
    measured = *SMALL, "--measured", path, "--isl", 1000, "--osl", 500, "--concurrency", 100
    free, capped = plan(*measured), plan(*measured, "--max-batch-size", 40)
    assert free["levels"][0]["effective_batch"] > 90 and "only about 40 requests" in free["notes"][0]
    assert capped["levels"][0]["effective_batch"] == pytest.approx(40, abs=2)


def swept(folder, *flags):
    with serve("--device", "sim", *flags) as server:
        load = "--concurrency", "1,32", "--isl", 256, "--osl", 32
        return diagnose_json("sweep", "--url", server.url, *load, "--out", folder)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(("--max-kv-tokens", 2560), "KV pool holds at most 8"), (("--max-batch-size", 8), "8")],
)
def test_a_measured_fault_is_named_and_never_handed_on(virtual_clock, without_plots, tmp_path, fault, words):
    swept(tmp_path / "before", *fault)
    truth = swept(tmp_path / "after")["levels"][-1]["output_tokens_per_s"]
    measured = *SMALL, "--measured", tmp_path / "before"
    curve, search = plan(*measured, "--concurrency", 32), plan(*measured, "--rate", 100, "--slo", "ttft=1s")
    usual = plan(*SMALL, "--isl", 256, "--osl", 32)["deployment"]["launch"]
    assert curve["deployment"]["launch"] == search["plans"][0]["launch"] == usual
    assert curve["notes"][0] == search["notes"][0] and words in curve["notes"][0]
    assert "not this limit" in curve["notes"][0]
    ends = curve["levels"][0]["ranges"]["output_tokens_per_s"]
    assert ends["low"] < truth < ends["high"]
    assert not plan(*SMALL, "--measured", tmp_path / "after", "--concurrency", 32)["notes"]


@pytest.mark.parametrize(("quant", "precision"), [("none", "bf16"), ("fp8", "fp8")])
def test_a_run_says_what_was_measured(virtual_clock, without_plots, tmp_path, quant, precision):
    assert "h100" in swept(tmp_path, "--quant", quant)["findings"][0]["card_limit"]["summary"]
    measured = "--measured", tmp_path, "--concurrency", 64
    assert plan(*measured)["deployment"]["gpu"] == "h100"
    for asked in ([], ["--gpu", "l40s"], ["--tp", 2], ["--quant", "int4"]):
        assert f"in {precision} on 1 x h100" in plan(*measured, *asked)["measured"][0]
    assert "1 x h200" in plan(*measured, "--measured-gpu", "h200")["measured"][0]


def test_what_a_plan_asks_about_is_not_taken_for_what_was_measured():
    with H100.evidence("default--few") as kinds:
        asked = ([], ["--draft-tokens", 3, "--acceptance", 0.8], ["--quant", "fp8"])
        results = [plan("--measured", kinds["log"][0], "--concurrency", 4, *flags) for flags in asked]
    plain, drafting, narrow = (each["levels"][0]["output_tokens_per_s"] for each in results)
    assert drafting > 1.8 * plain and narrow > 1.25 * plain


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("clients,ttft ms,tpot ms\n1,0.03,0.0065\n64,0.2,0.012", "faster than"),
        ("clients,P99 TTFT (ms),P99 TPOT (ms)\n1,30,6.5\n64,900,40", "mean TTFT and TPOT"),
    ],
)
def test_a_table_that_cannot_be_the_means_is_refused(tmp_path, table, message):
    (path := tmp_path / "levels.csv").write_text(table)
    assert message in diagnose("plan", *SMALL, "--measured", path).stderr


def test_a_full_device_stays_full_and_its_itl_within_a_full_batchs():
    levels = plan(*SMALL, "--isl", 1000, "--osl", 250, "--rate", "2,20,21.5,30")["levels"]
    assert [level["limit"] for level in levels] == ["healthy", *["compute_saturated"] * 3]
    assert levels[2]["ranges"]["itl_ms"]["high"] <= levels[3]["ranges"]["itl_ms"]["high"]


def test_prefixes_that_the_pool_cannot_keep_do_not_hit():
    few, many = (plan(*SMALL, "--isl", 1000, "--prefix-tokens", 900, "--prefixes", n) for n in (10, 10**6))
    assert few["levels"][0]["prefix_hit_rate"] == 0.9 and many["levels"][0]["prefix_hit_rate"] < 0.01


def test_a_dataset_gives_the_lengths(tmp_path):
    rows = [{"input_length": 100 * n, "output_length": 10 * n, "timestamp": n} for n in (1, 2, 6)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "300 tokens in and 30 out" in plan(*SMALL, "--dataset", path)["load"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "h100"], "Give --model"),
        (["--model", "qwen3-8b"], "Give --gpu: h100, h200"),
        (["--model", "qwen3-8b", "--gpu", "v100"], "'v100' is not one of"),
        (["--model", "qwen3-8b", "--gpu", "h100,l4"], "A curve is of one --gpu"),
        (["--model", "llama-3.1-405b", "--gpu", "l4", *SERVICE], "--gpu b200 --tp 8"),
        ([*SMALL, "--tp", 3], "These do: 1, 2, 4, 8"),
        ([*SMALL, "--tp", 16], "links between machines"),
        ([*SMALL, "--quant", "int8"], "--quant int8 is not modelled"),
        ([*SMALL, "--kv-dtype", "int4"], "give bf16 or fp8"),
        ([*SMALL, "--expert-parallel"], "need experts"),
        ([*SMALL, "--draft-tokens", 3], "--acceptance"),
        ([*SMALL, "--price", "2,5"], "Bad --price"),
        ([*SMALL, "--price", "h100=2,H100=9"], "two for h100"),
        ([*SMALL, "--rate", 5, "--concurrency", 4], "one of --concurrency and --rate."),
        ([*SMALL, "--price", "l4=1"], "not among the cards"),
        ([*SMALL, "--prefix-hit-rate", 80], "--prefix-hit-rate"),
        ([*SMALL, "--prefix-tokens", 128], "part of --isl"),
        ([*SMALL, "--rate", 5, "--arrivals", "bursty"], "not modelled"),
        ([*SMALL, "--rate", "5,6", "--slo", "ttft=1s"], "takes one --rate"),
        ([*SMALL, "--measured-gpu", "l4"], "describe what --measured names"),
        ([*SMALL, "--measured", __file__], "nothing that is timed"),
        ([*SMALL, "--isl", 900_000], "a request of 900,128 tokens"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    done = diagnose("plan", *arguments)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_a_report_has_a_plot_keeps_names_as_text_and_spares_other_files(tmp_path):
    (config := tmp_path / "<b>.json").write_text(json.dumps(LLAMA))
    curve, search = tmp_path / "curve.html", tmp_path / "search.md"
    assert diagnose("plan", "--model", config, "--gpu", "h100", "--out", curve).returncode == 0
    assert "<svg" in curve.read_text() or "<img" in curve.read_text()
    assert "&lt;b&gt;" in curve.read_text() and "<b>.json" not in curve.read_text()
    found = batchscope.plan(model="qwen3-8b", rate=40, slo="ttft=1s", price={"h100": 2.5, "l4": 0.5})
    assert found.report(search) and (tmp_path / "search_figures" / "plan.png").exists()
    assert found.plans.gpus[0] == found.to_dict()["plans"][0]["gpus"] and "Cheapest" in str(found)
    curve.write_text("mine")
    assert diagnose("plan", *SMALL, "--out", curve).returncode == 2 and curve.read_text() == "mine"


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_a_plan_with_no_notes_has_a_report(tmp_path, suffix):
    curve = batchscope.plan(model="qwen3-8b", gpu="h100", isl=1000, osl=250, concurrency=16)
    assert not curve.to_dict()["notes"]
    assert "vllm serve" in curve.report(tmp_path / f"plan.{suffix}").read_text()
    assert "vllm serve" in curve._repr_html_()


def test_it_loads_no_torch_and_asks_no_hub():
    code = (
        "import batchscope, sys; batchscope.plan(model='openai/gpt-oss-20b', gpu='l4'); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "batchscope.perf.predict" in loaded and not {"torch", "huggingface_hub"} & set(loaded)
