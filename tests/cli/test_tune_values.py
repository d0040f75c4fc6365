"""diagnose tune: places of any name in --launch, and flags that vLLM accepts."""

import json
import shlex
import sys

import pytest
from msgspec import structs
from typer.testing import CliRunner

import batchscope
from batchscope.cli.main import app
from batchscope.errors import InputError
from batchscope.workflows.tuning.launched_trials import LaunchedTrials
from tests.support.tuning import trial_of


def invoke(*arguments):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)])


def test_each_value_reaches_the_program_as_it_was_typed(tmp_path):
    told = tmp_path / "told"
    script = f"import json, sys; print(json.dumps(sys.argv[2:]), file=open({str(told)!r}, 'a')); sys.exit(1)"
    command = shlex.join([sys.executable, "-Sc", script]) + " {port} {eager} '' --spec={spec} {n}"
    lists = ["eager=,--enforce-eager", 'spec={"a": [1,2], "b": "../x"}', "n=010"]
    invoke("--launch", command, *(f"--values={each}" for each in lists), "--out", tmp_path / "t")
    rest = ["", '--spec={"a": [1,2], "b": "../x"}', "010"]
    assert list(map(json.loads, told.read_text().splitlines())) == [rest, ["--enforce-eager", *rest]]
    assert len(list(tmp_path.glob("t/trial-*/server.log"))) == 2


def test_the_best_values_are_recommended_reported_and_kept(tmp_path, monkeypatch):
    usual, ran = trial_of({"concurrency": "2", "requests": 4, "osl": "4"}), []

    def run(self, settings):
        ran.append(values := settings.values)
        rate = 100.0 * min(values["rate"], 16) * (2 if values["dtype"] == "fp8" else 1)
        return structs.replace(usual, settings=settings, output_tokens_per_s=rate)

    monkeypatch.setattr(LaunchedTrials, "run", run)
    values = {"rate": [64, 0, 16], "dtype": ["auto", "fp8"]}
    for _ in range(2):
        tuned = batchscope.tune(launch="true {port} {rate} {dtype}", values=values, out=tmp_path)
    assert len(ran) == 6 and tuned.recommended == {"rate": 16, "dtype": "fp8"}
    assert list(tuned.trials["values.rate"]) == [0, 0, 16, 16, 64, 64]
    text = " ".join(tuned.report(tmp_path / "r.md").read_text().split())
    assert "With dtype auto, throughput is 50% of that at fp8" in text and "no cap" not in text
    (tmp_path / "result.json").unlink()
    assert len(batchscope.load(tmp_path).trials["values.dtype"]) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--values a=1", "give --launch 'COMMAND {a}'"),
        ("--launch 'true {port} {a}' --values a", "takes a name and its values"),
        ("--launch 'true {port} {a}' --values a=", "is empty"),
        ("--launch 'true {port} {a}' --values a=1 --values a=2", "given twice"),
        ("--launch 'true {port}' --values port=1", "is not port"),
        ("--launch 'true {port} {a} {b}' --values a=1", "Give its values with --values b="),
        ("--launch 'true {port} {a}' --values a=1 --values b=1", "has no {b}"),
        ("--launch 'true {port} {slot}' --values slots=1", "Did you mean {slots}"),
    ],
)
def test_bad_values_are_refused_by_name(flags, message, tmp_path):
    error = invoke(*shlex.split(flags), "--out", tmp_path / "t").exception
    assert isinstance(error, InputError) and message in str(error)


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        (
            "--max-num-tokens 2048 --no-chunked-prefill",
            "--max-num-batched-tokens 2048 --no-enable-chunked-prefill --max-model-len 2048",
        ),
        ("--max-kv-tokens 20000", "--block-size 16 --num-gpu-blocks-override 1251 --max-model-len 20000"),
        ("--max-batch-size 4096", "--max-num-batched-tokens 4096 --max-num-seqs 4096"),
    ],
)
def test_vllms_flags_come_with_those_that_it_needs_to_start(flags, line, tmp_path):
    result = invoke(*flags.split(), "--concurrency", 2, "--requests", 2, "--json", "--out", tmp_path)
    assert json.loads(result.stdout)["config"]["vllm"] == [line]
