"""diagnose tune --launch, with the built-in engine's server standing in for a user's."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.errors import InputError, ServerError
from batchscope.workflows import sameness
from tests.support.in_process import diagnose_json
from tests.support.processes import COMMAND, has_ended, start, wait_until

pytestmark = pytest.mark.usefixtures("without_plots")

PYTHON = shlex.quote(sys.executable)
SERVE = f"{shlex.join(COMMAND)} serve --device sim --port {{port}} --max-num-tokens {{max_num_tokens}}"
LOAD = ["--concurrency", "8", "--requests", "16", "--isl", "256", "--osl", "4"]
SCRIPT = f"""import os, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support.servers import Completions, web
app = web.Application()
app.add_routes(Completions(token_s=float(os.environ["TOKEN_S"])).routes)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
"""


def invoke(*arguments):
    return CliRunner().invoke(app, ["tune", *map(str, arguments)])


def test_each_trial_gets_a_server_and_a_killed_tune_stops_it_and_resumes(tmp_path, monkeypatch):
    command = shlex.join(["sh", "-c", f'test "$HELD" = {{max_num_tokens}} && sleep 200; exec {SERVE}'])
    flags = [
        "tune",
        "--launch",
        command,
        "--max-num-tokens",
        "32,2048,4096000",
        *LOAD,
        "--out",
        str(tmp_path),
    ]
    with start(*flags, env=os.environ | {"HELD": "2048"}) as tune:
        second = tmp_path / "trial-2048" / "server.log"
        wait_until(lambda: second.exists() and psutil.Process(tune.pid).children(), 120)
        started = psutil.Process(tune.pid).children(recursive=True)
        tune.send_signal(signal.SIGTERM)
        assert tune.wait(60) == 130
    assert all(map(has_ended, started))

    for name in ("_LATENCY_CHANGE", "_TTFT_CHANGE"):  # a busy machine does change a server's speed
        monkeypatch.setattr(sameness, name, (1, 1e9))
    result = diagnose_json(*flags)
    small, large, huge = result["trials"]
    assert [trial["folder"] for trial in result["trials"]] == ["trial-32", "trial-2048-2", "trial-4096000"]
    assert small["completed"] == large["completed"] == 16
    for trial in (small, large):
        manifest = json.loads((tmp_path / trial["folder"] / "run" / "run.json").read_text())
        assert manifest["engine_info"]["max_num_tokens"] == trial["settings"]["max_num_tokens"]
    assert huge["outcome"] == "does_not_fit" and "No room for a KV pool" in huge["error"]
    assert result["simulated"] and result["recommended"]["max_batch_size"] is None
    assert "serve" not in (tmp_path / "tune.json").read_text().replace(
        "server", ""
    )  # a command may hold a key


def test_a_tune_goes_on_only_with_the_same_script_and_the_same_speed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.py").write_text(SCRIPT)
    monkeypatch.setenv("TOKEN_S", "0.01")
    flags = [
        "--launch",
        f"{PYTHON} server.py {{port}} {{max_num_tokens}}",
        *LOAD,
        "--out",
        "t",
        "--max-num-tokens",
    ]
    assert invoke(*flags, 1).exception is None
    monkeypatch.setenv("TOKEN_S", "0.04")
    assert "at max_num_tokens 1, mean latency was" in str(invoke(*flags, "1,2").exception)
    Path("server.py").write_text(SCRIPT + "# edited")
    assert "the file server.py has changed" in str(invoke(*flags, "1,2").exception)
    assert len(Path("t/trials.jsonl").read_text().splitlines()) == 1


def test_values_and_other_words_reach_the_program_as_they_are(tmp_path):
    script = (
        f"import sys; open({str(told := tmp_path / 'told')!r}, 'w').write(repr(sys.argv[1:])); sys.exit(1)"
    )
    echo = shlex.join([sys.executable, "-c", script])
    words = """--n={max_batch_size} '$(touch x); a b' '{"seqs": {max_batch_size}}' ${HOME} {port}"""
    result = invoke("--launch", f"{echo} {words}", "--max-batch-size", "7", "--out", tmp_path / "t", "--json")
    assert isinstance(result.exception, ServerError)
    (trial,) = json.loads(result.stdout)["trials"]
    assert trial["outcome"] == "failed" and "exited with status 1" in trial["error"]
    assert """['--n=7', '$(touch x); a b', '{"seqs": 7}', '${HOME}', """ in told.read_text()


def test_a_server_that_never_answers_is_stopped_with_its_workers(tmp_path, monkeypatch):
    log, monotonic, start_s = tmp_path / "trial-1" / "server.log", time.monotonic, time.monotonic()

    def once_both_have_started():
        return monotonic() if log.exists() and len(log.read_text().split()) > 1 else start_s

    monkeypatch.setattr(time, "monotonic", once_both_have_started)
    script = 'import os, time; os.fork(); os.write(1, b"%d\\n" % os.getpid()); time.sleep(200)'
    command = f"{PYTHON} -c '{script}' {{port}} {{max_num_tokens}}"
    result = invoke("--launch", command, "--max-num-tokens", 1, "--launch-timeout", 0.2, "--out", tmp_path)
    assert "not healthy after" in result.stdout
    ids = log.read_text().split()
    assert len(ids) == 2
    assert all(not psutil.pid_exists(int(each)) or has_ended(psutil.Process(int(each))) for each in ids)


def test_an_interrupt_just_as_the_server_starts_still_stops_it(tmp_path, monkeypatch):
    started, popen = [], subprocess.Popen

    def interrupted(*arguments, **options):
        started.append(process := popen(*arguments, **options))
        if len(started) == 1:
            signal.raise_signal(signal.SIGINT)
        return process

    monkeypatch.setattr("batchscope.workflows.tuning.tune.describe_environment", dict)
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    command = f"{PYTHON} -c 'import time; time.sleep(20)' {{port}} {{max_num_tokens}}"
    assert invoke("--launch", command, "--max-num-tokens", 1, "--out", tmp_path).exit_code == 130
    assert started[0].poll() == -signal.SIGTERM


def test_a_server_that_is_already_there_is_not_measured(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}"
        flags = ["--launch", "true {max_num_tokens}", "--max-num-tokens", 1, "--url", url, "--out", tmp_path]
        assert "already listens" in str(invoke(*flags).exception)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("true {port}", "has no {max_num_tokens}"),
        ("true {port} {max_num_tokens} {policy}", "Give its values with --policy"),
        ("true {port} {max-num-tokens}", "Did you mean {max_num_tokens}"),
        ("true {max_num_tokens}", "Give either --url"),
        ("true {port} {max_num_tokens} > log", "runs no shell"),
        ("A=1 true {port} {max_num_tokens}", "begin the command with `env`"),
        ("no-such-program {port} {max_num_tokens}", "not found"),
        ("true '{port}", "cannot be split"),
        ("", "is empty"),
    ],
)
def test_a_bad_command_is_refused_by_name(command, message, tmp_path):
    result = invoke("--launch", command, "--max-num-tokens", "1,2", "--out", tmp_path / "out")
    assert isinstance(result.exception, InputError) and message in str(result.exception)
    assert not (tmp_path / "out").exists()


def test_a_launched_server_and_its_workers_end_when_the_tune_is_killed(tmp_path):
    script = "import os, time; os.fork(); time.sleep(200)"
    command = f"{PYTHON} -c '{script}' {{port}} {{max_num_tokens}}"
    with start("tune", "--launch", command, "--max-num-tokens", 1, cwd=tmp_path) as tune:
        wait_until(lambda: len(psutil.Process(tune.pid).children(recursive=True)) == 3)  # with their keeper
        started = psutil.Process(tune.pid).children(recursive=True)
        tune.kill()
    wait_until(lambda: all(map(has_ended, started)))
