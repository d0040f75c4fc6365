"""Tunes that go wrong: what they say, their status, and what a second try makes of their folder."""

import errno
import json
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import batchscope
from batchscope.cli.main import app
from batchscope.errors import InputError, ServerError
from batchscope.workflows.tuning import tune
from tests.support.processes import COMMAND, overridden

LOAD = ["--concurrency", 2, "--requests", 4, "--isl", 8, "--osl", 2, "--out", "t"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("batchscope.analysis.report.figures.style.Chart.encode", lambda *_: b"")


def invoke(*arguments):
    return CliRunner().invoke(app, ["tune", *overridden(LOAD, arguments)])


def failing(*lines):
    Path("server.py").write_text(f"raise SystemExit({chr(10).join(lines)!r})")
    program = shlex.join([sys.executable, "server.py"])
    return "--launch", f"{program} {{port}} {{max_num_tokens}}", "--max-num-tokens", 1


def test_a_url_with_a_password_is_refused_before_anything_is_stored(tmp_path):
    result = invoke(*failing("x"), "--metrics-url", "http://me:hush@127.0.0.1:1")
    assert "must not hold credentials" in str(result.exception) and not (tmp_path / "t").exists()


def test_refused_trials_exit_2_and_run_again_once_the_server_is_mended(monkeypatch):
    serve = f"exec {shlex.join(COMMAND)} serve --device sim --max-kv-tokens $POOL --port {{port}}"
    command = shlex.join(["sh", "-c", f"{serve} --max-num-tokens {{max_num_tokens}}"])
    flags = ["--launch", command, "--max-num-tokens", 64, "--isl", 100, "--json"]
    monkeypatch.setenv("POOL", "64")
    refused = invoke(*flags)
    assert isinstance(refused.exception, InputError) and '"outcome": "refused"' in refused.stdout
    monkeypatch.setenv("POOL", "0")
    assert [trial["completed"] for trial in json.loads(invoke(*flags).stdout)["trials"]] == [4]


@pytest.mark.parametrize(
    ("lines", "outcome", "quoted"),
    [
        (["INFO 01-05 If you run out of memory, lower it", "ERROR no tokenizer"], "failed", "no tokenizer"),
        (["W0105 10:00:00 failed to allocate; trying less", "no tokenizer"], "failed", "no tokenizer"),
        (["torch.OutOfMemoryError: 2 GiB", "INFO shutting down"], "does_not_fit", "2 GiB"),
    ],
)
def test_only_an_error_says_that_a_server_does_not_fit(lines, outcome, quoted):
    (trial,) = json.loads(invoke(*failing(*lines), "--json").stdout)["trials"]
    assert (trial["outcome"], quoted in trial["error"]) == (outcome, True)


def test_a_tune_that_learnt_nothing_gives_its_folder_to_a_corrected_command():
    assert isinstance(invoke(*failing("a typo")).exception, ServerError)
    assert invoke("--max-num-tokens", 64).exit_code == 0
    assert list(batchscope.load("t").trials.max_num_tokens) == [64]
    assert "holds another tune" in str(invoke(*failing("a typo")).exception)


def test_an_unfinished_tune_opens_with_its_trials_so_far(monkeypatch, tmp_path):
    run_trial = tune.EngineTrials.run

    def interrupt_the_last(self, settings):
        if settings.max_num_tokens == 256:
            raise KeyboardInterrupt
        return run_trial(self, settings)

    monkeypatch.setattr(tune.EngineTrials, "run", interrupt_the_last)
    assert invoke("--max-num-tokens", 64).exit_code == 0
    assert invoke("--max-num-tokens", "64,128,256").exit_code == 130
    run = batchscope.load("t")
    assert (list(run.trials.max_num_tokens), run.recommended, run.simulated) == ([64, 128], None, True)
    assert "The tune is unfinished" in run.report(tmp_path / "report.md").read_text()


def test_a_plot_that_cannot_be_written_costs_only_a_warning(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("batchscope.analysis.report.figures.style.Chart.encode", fail)
    result = invoke("--max-num-tokens", 64)
    assert (result.exit_code, "Recommended" in result.stdout, "no plot" in result.stderr) == (0, True, True)
    assert batchscope.load("t").recommended == {"max_num_tokens": 64}


def test_analyze_points_to_report_for_a_tune():
    invoke("--max-num-tokens", 64)
    assert "`diagnose report` shows" in str(CliRunner().invoke(app, ["analyze", "t"]).exception)
