"""diagnose tune on the simulator."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.errors import InputError
from batchscope.workflows.tuning import engine_trials, tune
from tests.support.reading import settings_of

SMALL = ["--concurrency", 16, "--requests", 64, "--isl", 300, "--osl", 20]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "draws" not in request.fixturenames:
        request.getfixturevalue("without_plots")


@pytest.fixture
def draws():
    pass


def invoke(*arguments):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)])


def run(*arguments):
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.exception or result.stderr
    return json.loads(result.stdout)


def by_budget(result, key):
    return {trial["settings"]["max_num_tokens"]: trial[key] for trial in result["trials"]}


def test_both_sides_of_the_optimum_show(draws, tmp_path):
    flags = ["--max-num-tokens", "64,2048,930000,4096000", "--concurrency", 40, "--isl", 1000, "--osl", 50]
    flags += ["--requests", 120, "--out", "tuned"]
    result = run(*flags)
    rates, limits = by_budget(result, "output_tokens_per_s"), by_budget(result, "limit")
    assert result["recommended"]["max_num_tokens"] == 2048
    assert rates[64] < 0.6 * rates[2048] and 0 < rates[930_000] < 0.95 * rates[2048]
    assert (limits[64], limits[930_000]) == ("token_budget_cap", "kv_pool_exhausted")
    assert by_budget(result, "outcome")[4_096_000] == "does_not_fit" and rates[4_096_000] == 0
    level_keys = {
        "concurrency",
        "completed",
        "failed",
        "output_tokens",
        "effective_batch",
        "ttft_ms",
        "itl_ms",
    }
    assert all(level_keys <= trial.keys() and trial["simulated"] for trial in result["trials"])
    assert not result["estimated"] and by_budget(result, "output_tokens_per_s_range")[2048] is None
    assert (tmp_path / "tuned" / "tune.png").read_bytes().startswith(b"\x89PNG")

    text = " ".join(invoke(*flags).stdout.split())
    for words in (
        "These figures are simulated.",
        "the KV pool holds",
        "4,096,000 does not fit in memory",
    ):
        assert words in text
    assert "Recommended (simulated): max_num_tokens 2,048" in text


def test_a_knob_that_is_not_the_limit_is_said_to_be_and_the_smallest_wins():
    result = run("--max-num-tokens", "409600,4096,40960", "--max-kv-tokens", 1280, *SMALL)
    (effect,) = result["knobs"]
    assert not effect["is_limit"] and "max_num_tokens is not the limit" in effect["summary"]
    assert "kv_pool_exhausted: change --max-kv-tokens" in effect["summary"]
    assert result["recommended"]["max_num_tokens"] == 4096


def test_every_combination_runs_and_each_knob_is_judged(draws):
    result = run("--max-batch-size", "2,16,64", "--max-kv-tokens", "0,640", *SMALL)
    assert len({json.dumps(trial["settings"]) for trial in result["trials"]}) == 6
    assert (result["recommended"]["max_batch_size"], result["recommended"]["max_kv_tokens"]) == (16, 0)
    assert [(each["knob"], each["is_limit"]) for each in result["knobs"]] == [
        ("max_batch_size", True),
        ("max_kv_tokens", True),
    ]


def test_a_best_value_at_the_end_of_the_list_is_pointed_out():
    assert "try larger ones too" in run("--max-num-tokens", "32,64", *SMALL)["knobs"][0]["summary"]


def test_the_slo_outranks_throughput():
    flags = ["--max-batch-size", "8,64", "--concurrency", 64, "--requests", 192, "--isl", 500, "--osl", 40]
    assert run(*flags)["recommended"]["max_batch_size"] == 64
    assert run(*flags, "--slo", "itl=12ms")["recommended"]["max_batch_size"] == 8
    hopeless = run(*flags, "--slo", "itl=1ms")
    assert (hopeless["recommended"], hopeless["config"]) == (None, {})
    assert "No trial meets the SLO" in hopeless["reason"]


def test_an_open_loops_tie_goes_to_latency_before_size(tmp_path):
    rows = "".join(f"2023-11-16 18:{second // 60:02}:{second % 60:02}.0,3000,10\n" for second in range(100))
    (trace := tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    result = run("--dataset", trace, "--max-num-tokens", "64,4096,8192")
    assert set(by_budget(result, "completed").values()) == {100}
    assert result["trials"][0]["end_s"] - result["trials"][0]["start_s"] == pytest.approx(99.4, abs=0.3)
    assert result["recommended"]["max_num_tokens"] == 4096
    assert "The arrivals set the throughput" in result["knobs"][0]["summary"]


def test_a_budget_that_refuses_the_long_prompts_is_not_recommended():
    flags = [
        "--no-chunked-prefill",
        "--isl",
        "100:1,3000:1",
        "--osl",
        10,
        "--concurrency",
        4,
        "--duration",
        2,
    ]
    result = run("--max-num-tokens", "50,200,4096", *flags)
    assert by_budget(result, "outcome") == {50: "refused", 200: "ran", 4096: "ran"}
    assert by_budget(result, "failed")[200] > 0 and "chunked prefill off" in by_budget(result, "error")[200]
    assert result["recommended"]["max_num_tokens"] == 4096


def test_text_prompts_get_the_length_that_their_characters_suggest(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "characters " * 40}) + "\n")
    result = run("--dataset", path, "--max-num-tokens", 512, "--concurrency", 1, "--requests", 1)
    assert result["trials"][0]["mean_input_tokens"] == 110


def test_each_servers_lines_read_back_as_the_recommendation():
    lists = ["--max-num-tokens", 512, "--max-batch-size", 24, "--max-kv-tokens", 6400, "--kv-fraction", 0.5]
    config = run(*lists, "--policy", "max_utilization", *SMALL)["config"]
    for server, program in (
        ("vllm", "vllm serve m "),
        ("sglang", "python -m sglang.launch_server --model-path m "),
        ("batchscope", "diagnose serve "),
    ):
        read = settings_of(program + config[server][0])
        assert (read.max_num_tokens, read.max_batch_size) == (512, 24) and read.chunked_prefill is not False
        cap = 6400 + 16 * (server == "vllm")  # it keeps a block for itself
        assert read.kv_token_cap == cap or read.kv_block_cap * read.tokens_per_block == cap
    # Half of the 63 GiB that is left, with the 15 of the weights, is 0.58 of the card.
    assert "--mem-fraction-static 0.58" in config["sglang"][0]
    assert "--gpu-memory-utilization 0.6" in config["vllm"][0]
    build, triton = settings_of(*config["trtllm-triton"][:2]), settings_of(*config["trtllm-triton"][2:])
    assert (build.max_num_tokens, build.max_batch_size, triton.kv_token_cap) == (512, 24, 6400)
    assert (triton.kv_fraction, triton.policy, triton.chunked_prefill) == (0.5, "max_utilization", True)
    assert yaml.safe_load("\n".join(config["trtllm"])) == {
        "max_num_tokens": 512,
        "max_batch_size": 24,
        "enable_chunked_prefill": True,
        "kv_cache_config": {"max_tokens": 6400, "free_gpu_memory_fraction": 0.5},
        "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
    }


def test_an_interrupted_tune_goes_on_where_it_stopped(tmp_path, monkeypatch):
    ran, run_trial = [], engine_trials.EngineTrials.run

    def interrupt_the_third(self, settings):
        ran.append(settings.max_num_tokens)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run_trial(self, settings)

    monkeypatch.setattr(tune.EngineTrials, "run", interrupt_the_third)
    flags = ["--max-num-tokens", "64,128,256", *SMALL]
    stopped = invoke(*flags)
    assert stopped.exit_code == 130 and "goes on from them" in stopped.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    with (folder / "trials.jsonl").open("a") as stream:
        stream.write('{"concurrency": 16, "ra')  # as a kill leaves it
    assert run(*flags)["folder"] == f"runs/{folder.name}"
    assert len(run("--max-num-tokens", "128,512", *SMALL, "--out", folder)["trials"]) == 2
    assert ran == [64, 128, 256, 256, 512]
    assert run(*flags)["folder"] != f"runs/{folder.name}"  # a finished one is not taken up unasked
    assert "--seed has changed" in str(invoke(*flags, "--seed", 5, "--out", folder).exception)


def test_a_changed_dataset_does_not_resume(tmp_path):
    flags = [
        "--dataset",
        path := tmp_path / "a.jsonl",
        "--max-num-tokens",
        64,
        "--concurrency",
        1,
        "--out",
        "t",
    ]
    path.write_text('{"prompt": "one", "output_tokens": 2}\n')
    run(*flags)
    path.write_text('{"prompt": "two", "output_tokens": 2}\n')
    assert "the dataset has changed" in str(invoke(*flags).exception)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-num-tokens", "4,096"], "Bad value for --max-num-tokens"),
        (["--max-num-tokens", "0,512"], "Bad value for --max-num-tokens"),
        (["--max-num-tokens", ","], "is empty"),
        (["--kv-fraction", "null"], "--kv-fraction"),
        (["--policy", "fastest"], "not one of guaranteed_no_evict"),
        (["--url", "http://127.0.0.1:1"], "give --launch"),
        (["--speedup", 2], "every request has a time"),
        (["--slo", "fast"], "Bad term in the SLO"),
        (["--profile", "a99"], "one of: h100, h200, b200"),
        (["--verify"], "--verify needs a device like the profile's"),
        (["--verify", "--device", "cpu"], "these trials are real"),
        (["--prefix-tokens", 500], "must be below"),
        (["--max-batch-size", ",".join(map(str, range(1, 1002)))], "at most 1,000"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    result = invoke(*arguments)
    assert isinstance(result.exception, InputError) and message in str(result.exception)
    assert result.stdout == "" and not list(tmp_path.glob("runs/*"))


def test_an_open_loop_that_keeps_up_is_tuned_for_latency():
    flags = ["--profile", "a100", "--rate", 1, "--requests", 100, "--isl", "100-4000", "--osl", "10-300"]
    result = run("--max-num-tokens", "96,4096", *flags)
    rates, latencies = by_budget(result, "output_tokens_per_s"), by_budget(result, "latency_ms")
    assert rates[96] == pytest.approx(rates[4096], rel=0.01)
    assert latencies[4096]["mean"] < 0.95 * latencies[96]["mean"]
    assert result["recommended"]["max_num_tokens"] == 4096  # though a tie would go to the smaller
    low, high = by_budget(result, "output_tokens_per_s_range")[4096]
    assert result["estimated"] and low < rates[4096] <= high


def test_no_fix_is_advised_that_other_trials_have_tried():
    text = invoke("--max-num-tokens", "512,2048", "--rate", 200, "--isl", 2000, "--duration", 1).stdout
    assert "token_budget_cap" in text
    assert "change --max-num-tokens" not in text
    assert ("What still binds" in text) == ("max_num_tokens 2,048." in text)
    assert "try larger" not in invoke("--max-batch-size", "4,32", *SMALL).stdout


def test_prompts_that_are_too_long_are_not_blamed_on_the_front_end():
    flags = ["--isl", "500-3000", "--no-chunked-prefill", "--requests", 300]
    (trial,) = run("--max-num-tokens", 512, *flags)["trials"]
    assert (trial["limit"], trial["failed"] > 250) == ("undetermined", True)
