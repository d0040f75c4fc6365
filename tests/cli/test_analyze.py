import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchscope.records.run_folder import RunFolder
from tests.support.lines import vllm_metrics
from tests.support.processes import diagnose, diagnose_json
from tests.support.records import triton_line

STORED_RUN = Path(__file__).parents[1] / "data" / "run-v1"


@pytest.mark.parametrize(
    "path", ["trtllm-triton-01/server.log", "trtllm-triton-02/server.log", "trtllm-triton-02"]
)
def test_the_founding_incidents_lines_name_the_pool(cases, path):
    finding = diagnose_json("analyze", cases / path)["findings"][0]
    assert (finding["cause"], finding["knob"]) == ("kv_pool_exhausted", "max_tokens_in_paged_kv_cache")


def test_a_paste_on_stdin():
    done = diagnose("analyze", "-", input=f"look:\n{triton_line()}")
    assert done.stdout.startswith("kv_pool_exhausted: 6 of 48 requests were running")
    assert "at stdin:2, iteration 910" in done.stdout
    assert done.stderr == "stdin: lines read 1, skipped 1\n"


def test_a_line_given_as_an_argument_points_to_stdin():
    done = diagnose("analyze", triton_line())
    assert (done.returncode, "diagnose analyze -" in done.stderr) == (2, True)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    (tmp_path / "zoë.log").write_text(triton_line())
    done = diagnose("analyze", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "zo\\xeb.log:1" in done.stdout) == (0, True)


def test_a_starved_server_is_listed_before_a_healthy_one(tmp_path):
    (tmp_path / "a.log").write_text(triton_line(active=6))
    (tmp_path / "b.log").write_text(triton_line())
    result = diagnose_json("analyze", tmp_path, tmp_path / "b.log")
    assert [finding["cause"] for finding in result["findings"]] == ["kv_pool_exhausted", "healthy"]
    assert "levels" not in result


@pytest.mark.parametrize(
    ("name", "words"), [("notes.txt", "--log-verbose=1"), ("missing.log", "No such file")]
)
def test_nothing_readable_exits_2(tmp_path, name, words):
    (tmp_path / "notes.txt").write_text("the server is slow\n")
    done = diagnose("analyze", tmp_path / name, "--json")
    assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


def test_a_stored_run_of_format_1_opens_whole():
    result, run = diagnose_json("analyze", STORED_RUN), RunFolder(STORED_RUN)
    assert [(level["concurrency"], level["completed"]) for level in result["levels"]] == [(1, 6), (6, 6)]
    assert (result["findings"][0]["cause"], result["simulated"]) == ("kv_pool_exhausted", True)
    assert run.read_manifest().engine.max_kv_tokens == 64
    assert [record.output_tokens for record in run.iter_requests()] == [4] * 12


def test_half_a_last_line_is_dropped_and_other_damage_is_named(tmp_path):
    levels = Path(shutil.copytree(STORED_RUN, tmp_path / "run")) / "levels.jsonl"
    whole = levels.read_text()
    for cut in (len(whole) - 20, whole.rindex('},"itl_ms"') + 1):
        levels.write_text(whole[:cut])
        assert len(RunFolder(levels.parent).read_levels()) == 1
    levels.write_text("junk\n" + whole)
    assert "levels.jsonl:1 is damaged" in diagnose("analyze", levels.parent).stderr


def test_a_newer_run_folder_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 2}))
    done = diagnose("analyze", tmp_path)
    assert (done.returncode, "format version 2" in done.stderr) == (2, True)


def test_help_spells_every_flag_in_a_narrow_terminal():
    text = diagnose("sweep", "--help", env=os.environ | {"COLUMNS": "80"}).stdout
    assert all(name in text for name in ("--tokens-per-block", "--no-chunked-prefill", "guaranteed_no_evict"))


def test_help_loads_nothing_heavy():
    code = "import sys, batchscope.cli.main; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "numpy", "aiohttp", "matplotlib", "tokenizers"} & set(loaded)
    assert all(
        "Example: diagnose" in diagnose(command, "--help").stdout for command in ("sweep", "analyze", "serve")
    )


@pytest.mark.parametrize(
    ("causes", "status", "words"),
    [
        ("host_bound,kv_pool_exhausted", 1, "found kv_pool_exhausted"),
        ("host_bound", 0, "lines read 1"),
        ("kv_pool_exausted", 2, "Did you mean kv_pool_exhausted?"),
    ],
)
def test_fail_on(causes, status, words):
    done = diagnose("analyze", "-", "--fail-on", causes, input=triton_line())
    assert (done.returncode, words in done.stderr) == (status, True)


def test_a_model_repository(tmp_path):
    cap = 'parameters: { key: "max_tokens_in_paged_kv_cache" value: { string_value: "2560" } }'
    for name, text in (("tensorrt_llm", cap), ("preprocessing", "instance_group [ { count: 1 } ]")):
        (tmp_path / name / "1").mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").write_text(f'name: "{name}"\n{text}\n')
    (tmp_path / "tensorrt_llm/1/config.json").write_text('{"build_config": {"max_batch_size": 64}}')
    (tmp_path / "tensorrt_llm/1/rank0.engine").write_bytes(bytes(range(256)) * 99)
    (finding,) = diagnose_json("analyze", tmp_path)["findings"]
    assert (finding["cause"], finding["at"]) == (
        "kv_pool_exhausted",
        f"{tmp_path}/tensorrt_llm/config.pbtxt:2",
    )
    assert (finding["next_limit"]["cause"], finding["next_limit"]["requests"]) == ("batch_size_cap", 64)


@pytest.mark.parametrize(
    ("later_tokens", "cause"), [(500, "engine_stalled"), (900, "healthy"), (20, "healthy")]
)
def test_scrapes_in_two_files(tmp_path, later_tokens, cause):
    (tmp_path / "a").write_text(vllm_metrics(9, 0, 0.3, tokens=500))
    (tmp_path / "b").write_text(vllm_metrics(9, 0, 0.3, tokens=later_tokens))
    assert diagnose_json("analyze", tmp_path)["findings"][0]["cause"] == cause
