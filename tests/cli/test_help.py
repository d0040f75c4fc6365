"""Help, completion, and the files that come with the package."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.errors import InputError
from batchscope.workflows.scenario import settle
from tests.support.processes import diagnose

GROUP = typer.main.get_command(app)
SCENARIOS = Path(__file__).parents[2] / "scenarios"


@pytest.mark.parametrize("name", GROUP.commands)
def test_each_commands_help_has_an_example_that_it_accepts(name):
    command = GROUP.commands[name]
    examples = [line.partition("Example: ")[2] for line in command.help.splitlines() if "Example: " in line]
    assert examples
    for example in examples:
        program, called, *arguments = shlex.split(example)
        assert (program, called) == ("diagnose", name)
        command.make_context(name, arguments)
    assert "Example: diagnose" in CliRunner().invoke(app, [name, "--help"]).stdout


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (
            "sweep --concurrency 1 --concurrency=50",
            "2 times. Give it once, with commas",
        ),
        ("sweep --stream --no-stream", "--stream or --no-stream is given 2 times"),
        ("compare a b --tolerance ttft=5% --tolerance itl=5%", "--tolerance is given 2 times"),
        ("bench --requests 1 --num_requests 2", "--requests is given 2 times"),
        ("bench --device sim --compare overlap,no-overlap", "overlap is given twice"),
    ],
)
def test_a_repeated_flag_is_refused(typed, words):
    assert words in str(CliRunner().invoke(app, typed.split()).exception)


def test_a_flag_that_is_meant_to_repeat_keeps_every_value():
    typed = ["--header", "A: 1", "--header", "B: 2", "--json", "--json"]
    assert list(GROUP.commands["sweep"].make_context("sweep", typed).params["header"]) == ["A: 1", "B: 2"]


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "batchscope", "sweep", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"numpy", "pandas", "matplotlib", "aiohttp", "torch", "locust", "yaml", "asyncio"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("diagnose s", ["sweep", "serve"]),
        ("diagnose sweep --max-n", ["--max-num-tokens"]),
        ("diagnose serve --device c", ["cuda", "cpu"]),
    ],
)
def test_the_shell_completes(typed, offered):
    asked = {"_DIAGNOSE_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert diagnose(env=os.environ | asked).stdout.split() == offered


def test_init_keeps_a_changed_file_unless_told(tmp_path):
    def init(*flags):
        return json.loads(CliRunner().invoke(app, ["init", str(tmp_path), "--json", *flags]).stdout)

    assert len(list((tmp_path / "notebooks").glob("*.ipynb"))) == 0 < len(init()["written"])
    (mine := tmp_path / "scenarios" / "llm.py").write_text("mine")
    assert (init()["kept"], mine.read_text()) == ([str(mine)], "mine")
    assert (init("--replace")["kept"], mine.read_text()) == ([], (SCENARIOS / "llm.py").read_text())


def test_a_shipped_scenario_is_found_by_name_unless_the_user_has_that_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("kv-cap", "scenarios/kv-cap.yaml"):
        assert settle(Path(name), {}, {}).engine.max_kv_tokens == 2560
    Path("kv-cap").write_text("description: mine")
    assert settle(Path("kv-cap"), {}, {}).description == "mine"
    with pytest.raises(InputError, match="Did you mean causes/healthy"):
        settle(Path("causes/helthy"), {}, {})
    with pytest.raises(InputError, match=r"Cannot read chat\.yaml"):
        settle(Path("chat.yaml"), {}, {})
