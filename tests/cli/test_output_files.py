"""No command harms a stored run, and a write that fails leaves the earlier file."""

import errno
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import batchscope
from batchscope.cli.main import app
from batchscope.engine.simulator.estimate import profile_for
from batchscope.engine.simulator.profile import write_profile
from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings

RUN = Path(__file__).parents[1] / "data" / "run-v1"
BENCH = ["bench", "--device", "sim", "--requests", "2"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def fill_the_disk(monkeypatch):
    def write_half(path, *_, **__):
        path.open("w").close()
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: [monkeypatch.setattr(Path, name, write_half) for name in ("write_text", "write_bytes")]


@pytest.mark.parametrize(
    "command",
    [
        [*BENCH, "--report-json"],
        [*BENCH, "--output-json"],
        [*BENCH, "--iteration-log"],
        ["serve", "--device", "sim", "--port", "0", "--iteration-log"],
        ["calibrate", "--device", "sim", "--replace", "--out"],
    ],
    ids=" ".join,
)
def test_a_stored_runs_file_is_no_output(tmp_path, command):
    before = contents(run := shutil.copytree(RUN, tmp_path / "run"))
    (link := tmp_path / "link").symlink_to(run / "levels.jsonl")
    for path in (run / "run.json", link):
        assert "part of a stored run" in str(CliRunner().invoke(app, [*command, str(path)]).exception)
    assert contents(run) == before


@pytest.mark.parametrize("flag", ["--report-json", "--output-json"])
def test_a_full_disk_leaves_benchs_earlier_file(tmp_path, fill_the_disk, flag):
    (path := tmp_path / "kept.json").write_text("earlier")
    fill_the_disk()
    assert "No space left" in str(CliRunner().invoke(app, [*BENCH, flag, str(path)]).exception)
    assert contents(tmp_path) == {path: b"earlier"}


def test_a_full_disk_leaves_the_earlier_profile(tmp_path, fill_the_disk):
    (path := tmp_path / "card.yaml").write_text("earlier")
    fill_the_disk()
    with pytest.raises(InputError, match="No space left"):
        write_profile(profile_for(EngineSettings()), path)
    assert contents(tmp_path) == {path: b"earlier"}


def test_a_full_disk_leaves_the_earlier_reports_figures(tmp_path, fill_the_disk, monkeypatch):
    monkeypatch.setattr("batchscope.analysis.figures.style.Chart.encode", lambda *_: b"picture")
    (run := batchscope.load(RUN)).report(tmp_path / "report.md")
    before = contents(tmp_path)
    fill_the_disk()
    with pytest.raises(InputError, match="No space left"):
        run.report(tmp_path / "report.md")
    assert len(before) > 1 and contents(tmp_path) == before


@pytest.mark.parametrize("edit", ['"concurrency":0', '"concurrency":-1', '"failed":-1'])
def test_a_level_with_an_impossible_count_is_called_damaged(tmp_path, edit):
    levels = shutil.copytree(RUN, tmp_path / "run") / "levels.jsonl"
    levels.write_text(levels.read_text().replace("}\n", f",{edit}}}\n", 1))
    with pytest.raises(InputError, match=r"levels\.jsonl:1 is damaged"):
        batchscope.load(levels.parent)
