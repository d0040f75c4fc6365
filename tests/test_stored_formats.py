"""What a release stored opens whole. data/formats-v1 was written by that release, and is never remade."""

import json
import shutil
from pathlib import Path

import pytest

import batchscope
from batchscope.workflows.scenario import settle

V1 = Path(__file__).parent / "data" / "formats-v1"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_that_ended_in_a_crash():
    run, (stored,) = batchscope.load(V1 / "crashed-run"), lines_of(V1 / "crashed-run" / "levels.jsonl")
    assert run.levels.output_tokens_per_s[0] == stored["output_tokens_per_s"]
    assert run.levels.goodput_share[0] == stored["goodput"]["share"]
    assert len(run.requests) == len(lines_of(V1 / "crashed-run" / "requests.jsonl"))
    assert (len(run.samples) > 2, list(run.levels.unfinished)) == (True, [False, True])


def test_a_tune_opens_and_takes_another_trial(tmp_path):
    stored = lines_of(V1 / "tune" / "trials.jsonl")
    opened = batchscope.load(V1 / "tune")
    assert list(opened.trials.output_tokens_per_s) == [trial["output_tokens_per_s"] for trial in stored]
    assert opened.recommended == {"max_num_tokens": 2048}
    load = {"concurrency": 8, "requests": 32, "isl": 300, "osl": 10, "slo": "ttft=1s"}
    batchscope.tune(max_num_tokens=[64, 512, 2048], out=shutil.copytree(V1 / "tune", tmp_path / "t"), **load)
    assert lines_of(tmp_path / "t" / "trials.jsonl")[:-1] == stored


def test_an_iteration_log():
    assert len(batchscope.analyze(V1 / "iterations.jsonl").samples) == 4


def test_a_profile(tmp_path):
    run = batchscope.tune(profile=V1 / "profile.yaml", max_num_tokens=512, concurrency=1, out=tmp_path)
    assert run.trials.itl_ms_p50[0] == pytest.approx(6.1, rel=0.03)


def test_a_scenario():
    load = settle(V1 / "scenario.yaml", {}, {}).load
    assert (load.rate, load.duration_s, load.slo) == ((2, 8, 32), 30, "ttft=500ms,itl=50ms")
