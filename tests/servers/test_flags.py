"""The flags that batchscope advises and exports, given to the real servers."""

import dataclasses
import json
import re
import subprocess

import pytest

import batchscope
from batchscope.analysis.servers import SERVERS
from batchscope.analysis.servers.changes import completed
from batchscope.analysis.servers.knobs import Knob
from batchscope.records.server_log import ServerKind
from batchscope.records.server_settings import ServerSettings
from tests.servers.recipes import Setup
from tests.servers.rig import running

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1200), pytest.mark.usefixtures("without_plots")]

HELP = {
    "vllm": "vllm serve --help=all",
    "sglang": "sglang serve --model-path tiny --help",
    "llamacpp": "llama-server --help",
    "ollama": "ollama serve --help",
}
LOAD = {"concurrency": 4, "requests": 8, "isl": 100, "osl": 8}
TUNES = {
    "unchunked": {"max_num_tokens": 512, "chunked_prefill": False},
    "capped-pool": {"max_kv_tokens": 5000, "max_batch_size": 4096},
    "small-budget": {"max_num_tokens": 64, "max_batch_size": 128, "kv_fraction": 0.8},
}


@pytest.mark.parametrize("name", HELP)
def test_the_server_has_each_setting_that_a_fix_sets(name, prepare):
    server, kind = prepare(Setup(name)), ServerKind(name)
    shown = subprocess.run(
        HELP[name].split(), cwd=server.folder, env=server.environment, capture_output=True, text=True
    )
    knobs = (getattr(SERVERS[kind], field.name) for field in dataclasses.fields(SERVERS[kind]))
    changes = [knob.change(64) for knob in knobs if isinstance(knob, Knob) and knob.sets and not knob.where]
    advised = {flag for change in changes for flag in completed(change, SERVERS[kind], ServerSettings()).set}
    assert advised and advised <= set(re.findall(r"--[\w-]+|[A-Z_]+", shown.stdout))


@pytest.mark.parametrize("tune", TUNES)
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_the_flags_that_a_tune_exports_start_the_server(name, tune, prepare, tmp_path):
    server = prepare(Setup(name, {"--max-total-tokens": "20000"} if name == "sglang" else {}))
    batchscope.tune(**TUNES[tune], **LOAD, out=tmp_path / "tune")
    lines = json.loads((tmp_path / "tune" / "result.json").read_text())["config"][name]
    server.script.write_text(" ".join([server.launch.command, *lines]))
    with running(server):
        run = batchscope.sweep(url=server.url, **LOAD, out=tmp_path / "run")
    assert run.levels.completed[0] == LOAD["requests"]


def test_a_tune_launches_a_server_with_settings_of_its_own(prepare, tmp_path, monkeypatch):
    server = prepare(Setup("llamacpp"))
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("PATH", server.environment["PATH"])
    command = server.launch.command.replace('"$PORT"', "{port}") + " --parallel {slots} {unified}"
    values = {"slots": [1, 4], "unified": ["", "--kv-unified"]}
    run = batchscope.tune(
        launch=command, values=values, concurrency=4, requests=8, isl=16, osl=24, out=tmp_path
    )
    batches = run.trials.groupby("values.slots").effective_batch
    assert list(run.trials.outcome) == ["ran"] * 4
    assert batches.min()[4] > 2 * batches.max()[1]
    assert run.recommended.keys() == values.keys()
