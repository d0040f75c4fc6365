"""No command harms a stored run, and a write that fails leaves the earlier file."""

import errno
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import batchscope
from batchscope.cli.main import app
from batchscope.engine.simulator.device import device_for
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


def error_of(*arguments):
    return str(CliRunner().invoke(app, list(map(str, arguments))).exception or "")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((["report", RUN, "--out"], name) for name in ("README.md", "a.html", "a.csv", "a.json")),
        *(
            (["report", RUN, "--table", table, "--out"], "a.csv")
            for table in ("requests", "iterations", "samples")
        ),
        (["report", RUN.with_name("formats-v1") / "tune", "--out"], "a.csv"),
        *((["compare", RUN, RUN, "--out"], name) for name in ("a.md", "a.html", "a.csv")),
        *(([*BENCH, flag], "a.json") for flag in ("--report-json", "--output-json")),
    ],
)
def test_only_an_earlier_output_is_replaced_unasked(tmp_path, monkeypatch, command, name):
    monkeypatch.setattr(
        "batchscope.analysis.report.figures.style.Chart.encode", lambda *_: b"Software\0batchscope"
    )
    (path := tmp_path / name).write_text("# Mine\n")
    assert ("pass --replace" in error_of(*command, path), contents(tmp_path)) == (True, {path: b"# Mine\n"})
    assert error_of(*command, path, "--replace") == error_of(*command, path) == ""
    assert path.read_text() != "# Mine\n"


def test_an_edited_report_and_a_picture_of_the_users_are_kept(tmp_path):
    command = ("compare", RUN, RUN, "--out", page := tmp_path / "c.md")
    assert error_of(*command) == error_of(*command) == ""
    (picture := tmp_path / "c_figures" / "latency.png").write_bytes(b"mine")
    assert "latency.png exists" in error_of(*command) and picture.read_bytes() == b"mine"
    page.write_text(edited := page.read_text().replace("\n", "\nMy note\n", 1))
    assert "c.md exists" in error_of(*command) and page.read_text() == edited


@pytest.mark.parametrize("command", [["compare", "before", "after"], ["report", "after"]])
def test_a_file_in_an_input_folder_is_never_replaced(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in ("before", "after"):
        Path(name).mkdir()
        Path(name, "results.csv").write_text("concurrency,tokens/s\n2,70\n16,190\n")
    Path("after/notes.md").write_text("Mine")
    before = contents(tmp_path)
    for flags in ([], ["--replace"]):
        assert "one of the inputs" in error_of(*command, "--out", "after/results.csv", *flags)
    assert "pass --replace" in error_of(*command, "--out", "after/notes.md")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("flag", ["--report-json", "--output-json"])
def test_a_full_disk_leaves_benchs_earlier_file(tmp_path, fill_the_disk, flag):
    (path := tmp_path / "kept.json").write_text("earlier")
    fill_the_disk()
    assert "No space left" in str(CliRunner().invoke(app, [*BENCH, "--replace", flag, str(path)]).exception)
    assert contents(tmp_path) == {path: b"earlier"}


def test_a_full_disk_leaves_the_earlier_profile(tmp_path, fill_the_disk):
    (path := tmp_path / "card.yaml").write_text("earlier")
    fill_the_disk()
    with pytest.raises(InputError, match="No space left"):
        write_profile(device_for(EngineSettings()).measured, path)
    assert contents(tmp_path) == {path: b"earlier"}


def test_a_full_disk_leaves_the_earlier_reports_figures(tmp_path, fill_the_disk, monkeypatch):
    monkeypatch.setattr("batchscope.analysis.report.figures.style.Chart.encode", lambda *_: b"picture")
    (run := batchscope.load(RUN)).report(tmp_path / "report.md")
    before = contents(tmp_path)
    fill_the_disk()
    with pytest.raises(InputError, match="No space left"):
        run.report(tmp_path / "report.md", replace=True)
    assert len(before) > 1 and contents(tmp_path) == before


@pytest.mark.parametrize("edit", ['"concurrency":0', '"concurrency":-1', '"failed":-1'])
def test_a_level_with_an_impossible_count_is_called_damaged(tmp_path, edit):
    levels = shutil.copytree(RUN, tmp_path / "run") / "levels.jsonl"
    levels.write_text(levels.read_text().replace("}\n", f",{edit}}}\n", 1))
    with pytest.raises(InputError, match=r"levels\.jsonl:1 is damaged"):
        batchscope.load(levels.parent)
