import gzip
import json
import textwrap

import msgspec
import pytest

from batchscope.analysis.readers.log_file import parse_log, read_log_file
from batchscope.errors import InputError
from batchscope.records.server_log import Sample, ServerSettings
from tests.support.records import triton_line
from tests.support.simulation import Simulation

LINE = triton_line()
PREFIX, _, ESCAPED = LINE.partition("] ")
SAMPLE = Sample(
    line=1,
    iteration=910,
    time_s=1720775702.0,
    active=48,
    scheduled=6,
    context_requests=0,
    context_tokens=0,
    paused=0,
    kv_blocks_used=43,
)
SETTINGS = ServerSettings(max_batch_size=128, kv_blocks=64, tokens_per_block=64)


def assert_reads_as_clean(file):
    (log,) = file.logs
    (sample,) = log.samples
    assert (msgspec.structs.replace(sample, line=1), log.settings) == (SAMPLE, SETTINGS)


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"{PREFIX}] {json.loads(ESCAPED)}",
        f"2024-07-12T09:15:02Z I 1 model_instance_state.cc:969] {ESCAPED}",
        f"triton-1  | {LINE}",
        json.dumps({"log": LINE + "\n", "stream": "stderr"}),
        json.dumps(json.loads(json.loads(ESCAPED)), indent=2),
        f"It prints {{this}}:\n```\n{LINE}\n```\nAny idea? }}",
        "\n".join(textwrap.wrap(LINE, 70)),
    ],
    ids=["escaped", "plain", "iso", "compose", "docker-json", "pretty", "prose", "word-wrapped"],
)
def test_each_form_of_tritons_line(text):
    assert_reads_as_clean(parse_log(text.split("\n"), "log"))


def test_a_line_wrapped_at_any_column():
    for width in range(20, len(LINE)):
        assert_reads_as_clean(parse_log([LINE[at : at + width] for at in range(0, len(LINE), width)], "log"))


def test_a_line_cut_anywhere_never_gives_a_wrong_number():
    for length in range(len(LINE)):
        *cut, whole = (
            s
            for log in parse_log([LINE[:length], triton_line(iteration=911)], "log").logs
            for s in log.samples
        )
        assert (whole.iteration, whole.line) == (911, 2)
        for sample in cut:
            assert all(
                value in (None, getattr(SAMPLE, name))
                for name, value in msgspec.structs.asdict(sample).items()
            )


@pytest.mark.parametrize(
    "data",
    [
        (LINE + "\r\n").encode("utf-8-sig"),
        (LINE + "\r\n").encode("utf-16"),
        LINE.encode("utf-16-le"),
        LINE.encode("utf-16-be"),
        gzip.compress(LINE.encode()),
        b"caf\xe9 \x00\xff\r" + LINE.encode(),
        LINE.replace("Scheduled", "\x1b[01;31m\x1b[KScheduled\x1b[m\x1b[K").encode(),
    ],
    ids=["bom-crlf", "utf16", "utf16le", "utf16be", "gzip", "stray-bytes", "grep-colours"],
)
def test_each_way_of_saving_it(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    assert_reads_as_clean(read_log_file(tmp_path / "log"))


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LINE.encode())[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*log\.gz"):
        read_log_file(tmp_path / "log.gz")


def test_lines_are_counted():
    file = parse_log(["starting", LINE[:99], LINE[99:], '{"other": 1}', ""], "log")
    assert (file.lines_read, file.lines_skipped) == (2, 3)


def test_restarts_are_kept_apart_and_ranks_count_once():
    lines = [triton_line(iteration=n) for n in (5, 5, 6, 6, 1, 2)] + [triton_line(iteration=3, blocks=900)]
    assert [[s.iteration for s in log.samples] for log in parse_log(lines, "log").logs] == [
        [5, 6],
        [1, 2],
        [3],
    ]


def test_step_times_come_only_from_consecutive_precise_timestamps():
    times = {1: "02.100000", 2: "02.112500", 4: "02.140000", 5: "03"}
    lines = [triton_line(iteration=n, timestamp=f"07-12-2024 09:15:{time}") for n, time in times.items()]
    samples = parse_log(lines, "log").logs[0].samples
    assert [sample.step_ms for sample in samples] == [None, pytest.approx(12.5, abs=0.01), None, None]


def test_both_formats_of_the_engines_log_agree():
    run = Simulation(20, (100, 20), max_kv_tokens=1024)
    ours, triton = (parse_log(run.lines(form), "log").logs[0] for form in ("jsonl", "triton"))
    names = (
        "iteration",
        "active",
        "scheduled",
        "context_requests",
        "context_tokens",
        "paused",
        "kv_blocks_used",
    )
    assert len(ours.samples) == len(run.iterations)
    for name in names:
        assert [getattr(s, name) for s in ours.samples] == [getattr(s, name) for s in triton.samples]
    assert (ours.simulated, triton.simulated) == (True, True)


def test_the_engines_own_lines_survive_wrapping():
    lines = Simulation(2, (10, 2)).lines("jsonl")
    (clean,) = parse_log(lines, "log").logs
    for width in range(20, 200):
        wrapped = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        (log,) = parse_log(wrapped, "log").logs
        assert (log.settings, len(log.samples)) == (clean.settings, len(clean.samples)), width


def test_the_engines_log_reads_the_same_after_a_trip_through_other_tools():
    lines = Simulation(2, (10, 2)).lines("jsonl")
    rewritten = [json.loads(line, parse_int=str, parse_float=str) for line in lines]
    del rewritten[0]["engine"]["model"]
    assert parse_log(map(json.dumps, rewritten), "log").logs == parse_log(lines, "log").logs


def test_a_newer_iteration_log_is_refused():
    with pytest.raises(InputError, match="log:1 has format version 2"):
        parse_log(['{"batchscope_iteration_log":2}'], "log")
