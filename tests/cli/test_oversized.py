"""Requests that are larger than the server's whole KV pool."""

import json

import pytest

from batchscope.records.load import are_failing
from tests.support.in_process import diagnose, diagnose_json, serve

pytestmark = pytest.mark.usefixtures("virtual_clock", "without_plots")
TURNS = ("--turns", 6, "--isl", 1500, "--osl", 16, "--think-time", 1, "--concurrency", 8)


def sweep(folder, load, *flags):
    with serve("--device", "sim", *flags) as server:
        return diagnose_json("sweep", "--url", server.url, *load, "--out", folder)


def as_another_servers(folder, context_tokens):
    """So that only the metrics give the pool."""
    manifest = json.loads((folder / "run.json").read_text())
    manifest["fingerprints"]["the model's context length"] = str(context_tokens)
    (folder / "run.json").write_text(json.dumps(manifest | {"engine_info": None}))


@pytest.mark.parametrize(
    ("load", "is_failing"),
    [
        (TURNS, True),
        (("--turns", 2, "--isl", "100-1600", "--osl", 16, "--concurrency", 1, "--requests", 100), False),
    ],
    ids=["many", "a few"],
)
def test_they_are_the_pools_fault(tmp_path, load, is_failing):
    result = sweep(tmp_path, load, "--max-kv-tokens", 2560)
    (level,), (finding,) = result["levels"], result["findings"]
    assert are_failing(level["failed"], level["completed"]) == is_failing
    assert (finding["cause"], finding["knob"]) == ("kv_pool_exhausted", "--max-kv-tokens")
    assert "larger than the whole KV pool (simulated)" in finding["summary"]
    assert diagnose("analyze", tmp_path, "--fail-on", "kv_pool_exhausted").returncode == 1


@pytest.mark.parametrize(("context_tokens", "cause"), [(8192, "kv_pool_exhausted"), (2048, "undetermined")])
def test_not_if_they_pass_the_models_context_too(tmp_path, context_tokens, cause):
    sweep(tmp_path, TURNS, "--max-kv-tokens", 2560)
    as_another_servers(tmp_path, context_tokens)
    assert [each["cause"] for each in diagnose_json("analyze", tmp_path)["findings"]] == [cause]


def test_refused_requests_that_fit_the_pool_are_not(tmp_path):
    sweep(tmp_path, TURNS, "--max-num-tokens", 2048, "--no-chunked-prefill")
    assert diagnose_json("analyze", tmp_path)["findings"][0]["cause"] == "undetermined"


def test_a_sweep_that_was_cut_short_still_says_so(tmp_path):
    sweep(tmp_path, TURNS, "--max-kv-tokens", 2560)
    (tmp_path / "levels.jsonl").write_text("")
    finding = diagnose_json("analyze", tmp_path)["findings"][0]
    assert finding["cause"] == "kv_pool_exhausted" and "unfinished" in finding["summary"]
