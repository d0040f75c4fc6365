"""`diagnose sweep`, from the command line to the run folder."""

import contextlib
import json
import socket
from pathlib import Path

import pytest

from tests.support import in_process
from tests.support.processes import diagnose, diagnose_json, serve, start, wait_until

SCENARIO = Path(__file__).parents[2] / "scenarios" / "kv-cap.yaml"
TINY = ["--device", "sim", "--isl", "8", "--osl", "4"]
STATS = {"mean", "p50", "p90", "p99", "ci95", "p50_ci95", "p90_ci95", "p99_ci95"}


def test_a_sweep_gives_the_fixed_keys_and_a_whole_run_folder(tmp_path):
    flags = ["--concurrency", "1,6", "--requests", 12, "--isl", 40, "--osl", 32]
    result = diagnose_json("sweep", "--device", "sim", *flags, cwd=tmp_path, plots=True)
    assert result["simulated"] is True
    for level, concurrency in zip(result["levels"], (1, 6), strict=True):
        counts = [
            level[key] for key in ("concurrency", "completed", "failed", "output_tokens", "mean_input_tokens")
        ]
        assert counts == [concurrency, 12, 0, 12 * 32, 40]
        assert 0 < level["effective_batch"] <= concurrency
        assert level["output_tokens_per_s"] > 0
        assert set(level["ttft_ms"]) == set(level["itl_ms"]) == set(level["latency_ms"]) == STATS
    assert set(result["findings"][0]) >= {
        "cause",
        "confidence",
        "summary",
        "evidence",
        "knob",
        "fix",
        "ruled_out",
    }

    run = tmp_path / result["run_folder"]
    manifest = json.loads((run / "run.json").read_text())
    assert (manifest["format_version"], manifest["simulated"], manifest["load"]["isl"]) == (1, True, 40)
    assert len((run / "requests.jsonl").read_text().splitlines()) == 24
    assert json.loads((run / "findings.json").read_text()) == result["findings"]
    assert (run / "sweep.png").read_bytes().startswith(b"\x89PNG")
    again = diagnose_json("analyze", result["run_folder"], cwd=tmp_path)
    assert (again["levels"], again["findings"]) == (result["levels"], result["findings"])
    assert "These figures are simulated." in diagnose("analyze", run).stdout


@pytest.mark.parametrize(
    ("flags", "starved"), [([], True), (["--max-num-tokens", 409_600], True), (["--max-kv-tokens", 0], False)]
)
def test_only_lifting_the_cap_frees_the_founding_scenario(
    virtual_clock, without_plots, tmp_path, flags, starved
):
    smaller = ["--concurrency", 30, "--requests", 30, "--isl", 224, "--osl", 32]  # still 4 blocks a request
    result = in_process.diagnose_json(
        "sweep", "--scenario", SCENARIO, "--device", "sim", *smaller, *flags, "--out", tmp_path
    )
    steps = [json.loads(line) for line in (tmp_path / "iterations.jsonl").read_text().splitlines()[1:]]
    assert max(step["scheduled_requests"] for step in steps) == (10 if starved else 30)
    assert (result["findings"][0]["cause"] == "kv_pool_exhausted") == starved


def test_the_real_model_on_the_cpu(smol, tmp_path):
    done = diagnose(
        "sweep", "--device", "cpu", "--concurrency", "1,4", "--isl", 8, "--osl", 4, "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "SmolLM2-135M-Instruct on" in done.stdout
    assert "simulated" not in (done.stdout + done.stderr).lower()
    assert [json.loads(line)["output_tokens"] for line in (tmp_path / "levels.jsonl").open()] == [16, 32]


def test_fewer_requests_than_clients_are_raised_with_a_notice(tmp_path):
    done = diagnose(
        "sweep", *TINY, "--concurrency", 5, "--requests", 2, "--warmup", 0, "--out", tmp_path, "--json"
    )
    assert json.loads(done.stdout)["levels"][0]["completed"] == 5
    assert "2 requests cannot occupy 5 clients" in done.stderr


def test_a_sweep_that_only_failed_leaves_the_users_folder_empty(tmp_path):
    with serve("--device", "sim") as server:
        url = server.url + "/v2/models/missing/generate"
        done = diagnose("sweep", "--url", url, "--warmup", 0, "--out", tmp_path)
    assert (done.returncode, "HTTP 404" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_server_that_does_not_answer_exits_3(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = diagnose("sweep", "--url", f"127.0.0.1:{unheard.getsockname()[1]}", cwd=tmp_path)
    assert (done.returncode, "Cannot reach" in done.stderr) == (3, True)


@contextlib.contextmanager
def start_long_sweep(run, *flags):
    """Gives the process once its first level is stored, with a second of many seconds to come."""
    load = ["--concurrency", "200,1", "--requests", "200", "--isl", "8", "--osl", "16", "--out", str(run)]
    levels, requests = run / "levels.jsonl", run / "requests.jsonl"
    with start("sweep", *flags, *load) as process:
        wait_until(lambda: levels.exists() and len(requests.read_bytes().splitlines()) > 201)
        yield process


def test_a_server_that_dies_in_mid_level_exits_3(tmp_path):
    with serve("--device", "sim") as server, start_long_sweep(tmp_path, "--url", server.url) as process:
        server.process.kill()
        assert process.wait(60) == 3
        assert "went away" in process.stderr.read()
