"""A fix as data, and the launch command with that fix."""

import json
import subprocess

import pytest
from typer.testing import CliRunner

from batchscope.analysis.servers import SERVERS
from batchscope.analysis.servers.changes import completed, corrected
from batchscope.cli.main import app
from batchscope.records.finding import Change
from batchscope.records.server_log import ServerKind
from tests.support.reading import only_log, settings_of

SEQS = Change(set={"--max-num-seqs": "64"})
SECRET = "zq81Canary7x3Zk9"


def fixed(script, change):
    log = only_log(script)
    server = SERVERS[log.server]
    return corrected(log.settings.command, completed(change, server, settings_of(script)), server)


@pytest.mark.parametrize(
    ("script", "change", "command"),
    [
        ("vllm serve m --max-num-seqs 4 --port 1", SEQS, "vllm serve m --max-num-seqs 64 --port 1"),
        ("vllm serve m --max_num_seqs=4 --max-num-seqs 2", SEQS, "vllm serve m --max-num-seqs 64"),
        (
            "vllm serve m \\\n  --port 1 > log 2>&1",
            SEQS,
            "vllm serve m --port 1 --max-num-seqs 64 > log 2>&1",
        ),
        ("N=4\nvllm serve $MODEL --max-num-seqs $N", SEQS, "vllm serve $MODEL --max-num-seqs 64"),
        (
            "vllm serve m --max-num-seqs 4 --max-num-batched-tokens 32",
            SEQS,
            "vllm serve m --max-num-seqs 64 --max-num-batched-tokens 64",
        ),
        (
            """vllm serve m --hf-overrides '{"a": "$(b); c"}'""",
            SEQS,
            """vllm serve m --hf-overrides '{"a": "$(b); c"}' --max-num-seqs 64""",
        ),
        (
            "vllm serve --enforce-eager m --port 1",
            Change(remove=["--enforce-eager"]),
            "vllm serve m --port 1",
        ),
        (
            "vllm serve --num-gpu-blocks-override 64 m",
            Change(remove=["--num-gpu-blocks-override"]),
            "vllm serve m",
        ),
        (
            "llama-server -m m.gguf -np 2 -c 4096",
            Change(set={"--parallel": "8"}),
            "llama-server -m m.gguf --parallel 8 --ctx-size 16384",
        ),
        (
            "export OLLAMA_NUM_PARALLEL=1\nollama serve",
            Change(set={"OLLAMA_NUM_PARALLEL": "8"}),
            "OLLAMA_NUM_PARALLEL=8 ollama serve",
        ),
        (
            "sudo OLLAMA_NUM_PARALLEL=1 ollama serve",
            Change(set={"OLLAMA_NUM_PARALLEL": "8"}),
            "sudo OLLAMA_NUM_PARALLEL=8 ollama serve",
        ),
        (
            "docker run -e OLLAMA_NUM_PARALLEL=1 -p 1:1 ollama/ollama",
            Change(set={"OLLAMA_NUM_PARALLEL": "8"}),
            "docker run -e OLLAMA_NUM_PARALLEL=8 -p 1:1 ollama/ollama",
        ),
        (
            "sglang serve --model-path m",
            Change(set={"--cuda-graph-max-bs-decode": "64"}),
            "sglang serve --model-path m --cuda-graph-max-bs-decode 64",
        ),
        (
            "python -m sglang.launch_server --model-path m --cuda-graph-max-bs 8",
            Change(set={"--cuda-graph-max-bs": "64"}),
            "python -m sglang.launch_server --model-path m --cuda-graph-max-bs 64",
        ),
    ],
)
def test_the_command_is_corrected_and_the_rest_stays(script, change, command):
    assert fixed(script, change) == command


def test_there_is_no_command_unless_the_fix_alters_it():
    assert fixed("vllm serve m --port 1", Change(remove=["--enforce-eager"])) is None
    assert (
        fixed("trtllm-serve m --port 1", Change(set={"kv_cache_config.max_tokens": "1"}, where="x")) is None
    )
    assert only_log("vllm serve m --max-num-seqs 4 ...").settings.command is None


def test_the_terminal_and_the_json_hold_the_fix(tmp_path):
    (script := tmp_path / "launch.sh").write_text("vllm serve m --max-num-seqs 4")
    arguments = ["analyze", str(script), "--concurrency", "50"]
    finding = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["findings"][0]
    assert finding["change"] == {"set": {"--max-num-seqs": "64"}, "remove": [], "where": None}
    assert (finding["server"], finding["command"]) == (ServerKind.VLLM, "vllm serve m --max-num-seqs 64")
    assert "  run       vllm serve m --max-num-seqs 64\n" in CliRunner().invoke(app, arguments).stdout


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve m --api-key {}",
        "vllm serve org/m --api-key first {}",
        "vllm serve m --hf-token={}",
        "HF_TOKEN={} vllm serve m",
        "export TEAM={}\nvllm serve m",
        "KEY={}\nvllm serve m --api-key $KEY",
        "vllm serve m --api-key ${{KEY:-{}}}",
        "docker run -e ANYTHING={} vllm/vllm-openai --model m",
        "vllm serve https://user:{}@host/m",
        """vllm serve m --model-loader-extra-config '{{"secret": "{}"}}'""",
    ],
)
@pytest.mark.parametrize("secret", [SECRET, "plainword"])
def test_a_secret_in_the_command_is_never_shown(script, secret, tmp_path):
    (path := tmp_path / "launch.sh").write_text(script.format(secret) + " --max-num-seqs 4")
    shown = CliRunner().invoke(app, ["analyze", str(path), "--concurrency", "50", "--json"]).stdout
    assert secret not in shown
    # A shell refuses the command until the user has supplied what was hidden.
    command = json.loads(shown)["findings"][0]["command"]
    pasted = subprocess.run(["/bin/sh", "-c", command], env={"PATH": str(tmp_path)}, capture_output=True)
    assert b"parameter" in pasted.stderr
