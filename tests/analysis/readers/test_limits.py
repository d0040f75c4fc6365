"""Bombs and crafted files. benchmarks/hostile_inputs.py has what they cost."""

import gzip
import json
import random
from pathlib import Path

import pytest

from batchscope.analysis.evidence import input_file
from batchscope.analysis.formats import blocks, collector
from batchscope.analysis.formats.load_tools import result_file
from batchscope.errors import InputError
from batchscope.records import text as text_files
from batchscope.workflows.analyze import analyze
from tests.support import lines
from tests.support.reading import only_log, read, settings_of
from tests.support.results import DATA, vllm_run

LINE = lines.vllm(8, 30, 20.0) + "\n"
LAUGHS = "a0: &a0 {args: x}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.fixture
def read_bytes(tmp_path):
    def save_and_read(data):
        (tmp_path / "log").write_bytes(data)
        return input_file.read_input_file(tmp_path / "log")

    return save_and_read


def batches(file):
    return [(sample.line, sample.scheduled) for log in file.logs for sample in log.samples]


def test_an_endless_line_is_refused():
    with pytest.raises(InputError, match="/dev/zero:1 is over 64 MiB, the limit for a line"):
        analyze([Path("/dev/zero")])


def test_the_limit_is_on_each_line_and_one_within_it_is_read_to_its_end(read_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(input_file, "LONGEST_LINE_BYTES", 8192)
    long = [f"{'x' * 7000} {lines.vllm(n, 30, 20.0, at=n)}\n".encode() for n in (1, 2)]
    assert batches(read_bytes(b"".join(long))) == [(1, 1), (2, 2)]
    with pytest.raises(InputError, match="log:2 is over 8 KiB"):
        read_bytes(long[0] + b"x" * 2000 + long[1])


def test_the_hole_that_log_rotation_leaves_is_no_line(tmp_path):
    with (tmp_path / "log").open("wb") as stream:
        stream.seek(1 << 30)
        stream.write(LINE.encode())
    if (tmp_path / "log").stat().st_blocks > 1000:
        pytest.skip("this file system has no holes")
    assert batches(input_file.read_input_file(tmp_path / "log")) == [(1, 8)]


@pytest.mark.parametrize("unit", [b"\0", b"\n", LINE.encode()], ids=["zeros", "newlines", "a line"])
def test_a_gzip_bomb_is_refused_before_any_of_it_is_parsed(read_bytes, monkeypatch, unit):
    monkeypatch.setattr(input_file.InputFile, "add", lambda *_: pytest.fail("it was parsed"))
    with pytest.raises(InputError, match=r"log expands to over 200 times its size.*decompress it"):
        read_bytes(gzip.compress(unit * ((1 << 20) // len(unit))) * 40)


def test_an_ordinary_gzip_may_be_of_any_size_and_a_small_one_of_any_ratio(read_bytes, monkeypatch):
    assert batches(read_bytes(gzip.compress(b"x" * 200_000 + b"\n" + LINE.encode()))) == [(2, 8)]
    monkeypatch.setattr(text_files, "ALWAYS_EXPANDED_BYTES", 1000)
    rng = random.Random(0)
    rows = [(rng.randint(1, 99), 30, rng.uniform(0, 99)) for _ in range(200)]
    file = read_bytes(gzip.compress("\n".join(lines.vllm_run(*rows)).encode()))
    assert batches(file) == [(number, row[0]) for number, row in enumerate(rows, 1)]


def test_a_result_is_refused_past_its_size_its_depth_or_the_memory(read_bytes, monkeypatch):
    result = json.dumps(vllm_run(4)).encode()
    assert "nested past" in read_bytes(result[:-1] + b',"a":' + b"[" * 100_000).problems[0]
    monkeypatch.setattr(result_file, "_decode", lambda *_: bytearray(1 << 62))
    with pytest.raises(InputError, match="log does not fit in memory"):
        read_bytes(result)
    monkeypatch.setattr(result_file, "LARGEST_JSON_BYTES", 100)
    with pytest.raises(InputError, match="log is over 100 bytes, the limit for a result"):
        read_bytes(result)


def test_of_very_many_runs_only_the_last_are_decoded(monkeypatch):
    monkeypatch.setattr(result_file, "_MOST_RUNS", 3)
    file = read(json.dumps(vllm_run(1))[:-9], *(json.dumps(vllm_run(n)) for n in range(2, 9)))
    assert [result.figures.clients for result in file.tool_file.results] == [6, 7, 8]
    assert file.problems == ["only the last 3 runs are read"]


@pytest.mark.parametrize("value", ["nan", "inf", -1, 1e300])
def test_a_bench_report_with_an_impossible_figure_is_refused(value):
    report = json.loads((DATA / "bench.json").read_text()) | {"full_load_end_s": value}
    assert "full_load_end_s is negative, out of range" in read(json.dumps(report)).problems[0]


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        ("args: x\n" + LAUGHS, "is skipped, as its aliases add over 256 KiB"),
        ("args: &a [*a]", "line 1 is skipped, as an alias stands inside"),
        ("args: " + "[" * 70 + "]" * 70, "line 1 is skipped, as it is nested over 64 deep"),
        ('args: "\\UFFFFFFFF"', "line 1 is not valid YAML"),
        ("A=" + "a" * 9000 + "\nx --y" + " $A" * 9000, "variables and aliases add over 256 KiB"),
        ("users" + ",tps" * 900 + "\n" + "1,1\n" * 60, "line 1 is skipped, as it has over 50,000 cells"),
    ],
    ids=["laughs", "recursion", "depth", "escape", "variables", "cells"],
)
def test_a_document_past_a_limit_is_named_and_the_log_beside_it_is_read(document, problem):
    file = read(document, LINE)
    assert problem in file.problems[0]
    assert [scheduled for _, scheduled in batches(file)] == [8]


def test_a_yaml_tag_runs_nothing(tmp_path):
    manifest = f"max_num_seqs: 12\nx: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    assert settings_of(manifest).max_batch_size == 12
    assert not (tmp_path / "made").exists()


def test_numbers_that_a_script_multiplies_stay_in_range():
    script = "for i in {1..999999999}; do\n" * 600 + "curl -s http://h/generate &"
    assert only_log(script).settings.clients == 10**9
    assert settings_of(f"vllm serve m --max-model-len 1{'_000' * 120} --max-num-seqs 4").max_seq_len is None


def test_an_impossible_count_is_left_out():
    (table,) = read("clients,tok/s", "1e99,70", "8,90").series
    assert [point.concurrency for point in table.points] == [8]
    assert batches(read(lines.vllm("1e99", 30, 20.0, output=5), LINE)) == [(2, 8)]
    assert batches(read("vllm:num_requests_running 1e99")) == []
    assert read("Maximum request concurrency: 1e99", "Output token throughput (tok/s): 9").series == []
    result = vllm_run(4, duration=1e-6, mean_ttft_ms=1e15)
    assert "impossible number of requests" in read(json.dumps(result)).problems[0]


def test_a_flag_that_is_set_to_an_unknown_variable_counts_as_read():
    assert read("run --max-num-seqs $N").lines_read == 1


def test_a_hang_after_too_many_engines_is_still_reported(monkeypatch):
    monkeypatch.setattr(collector, "_MOST_TRACKS", 100)
    file = read(*(lines.vllm(8, 30, 20.0, engine=n) for n in range(105)), "Engine iteration timed out")
    assert [[event.kind for event in log.events] for log in file.logs] == [["hang"]] * 100


def test_metrics_of_too_many_engines_are_refused():
    with pytest.raises(InputError, match="log has the metrics of over 2,000 engines"):
        read(*(f'vllm:num_requests_running{{engine="{n}"}} 1' for n in range(2001)))


def test_empty_lines_do_not_pile_up_or_shift_a_record(read_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    file = read_bytes(b"a" + b"\n" * 20_000 + LINE.encode())
    assert batches(file) == [(20_001, 8)]
    assert len(file._scanner._starts) < 10
