"""Triton's iteration line, one at a time and in bulk, and the built-in engine's own log."""

import json

import pytest

from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.formats import blocks, collector
from batchscope.analysis.formats.hosts import Hosts
from batchscope.analysis.servers import triton_bulk
from batchscope.errors import InputError
from batchscope.records.server_log import Sample
from tests.support.reading import only_log, read
from tests.support.records import triton_line
from tests.support.simulation import Simulation

LINE = triton_line()
PREFIX, _, ESCAPED = LINE.partition("] ")


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        f"{PREFIX}] {json.loads(ESCAPED)}",
        f"2024-07-12T09:15:02Z I 1 model_instance_state.cc:969] {ESCAPED}",
        json.dumps(json.loads(json.loads(ESCAPED)), indent=2),
        json.dumps(json.loads(json.loads(ESCAPED)), sort_keys=True),
        LINE.replace("Scheduled", "\x1b[01;31m\x1b[KScheduled\x1b[m\x1b[K"),
    ],
    ids=["escaped", "plain", "iso", "pretty", "reordered", "grep-colours"],
)
def test_each_form_of_the_line(line):
    log = only_log(line)
    assert log.samples == [
        Sample(
            line=1,
            iteration=910,
            time_s=1720775702.0,
            scheduled=6,
            waiting=42,
            paused=0,
            kv_usage=43 / 64,
            tokens=6,
            context_requests=0,
            context_tokens=0,
            micro_batch=0,
        )
    ]
    assert (log.settings.max_batch_size, log.settings.kv_blocks, log.settings.tokens_per_block) == (
        128,
        64,
        64,
    )


def test_restarts_are_kept_apart_and_ranks_count_once():
    lines = [triton_line(iteration=n) for n in (5, 5, 6, 6, 1, 2)] + [triton_line(iteration=3, blocks=900)]
    assert [[s.iteration for s in log.samples] for log in read(*lines).logs] == [[5, 6], [1, 2], [3]]


def test_step_times_come_only_from_consecutive_precise_timestamps():
    times = {1: "02.100000", 2: "02.112500", 4: "02.140000"}
    lines = [triton_line(iteration=n, timestamp=f"07-12-2024 09:15:{time}") for n, time in times.items()]
    samples = Replica(only_log(*lines)).samples
    assert [sample.step_ms for sample in samples] == [None, pytest.approx(12.5, abs=0.01), None]


def varied_lines(count, first=0):
    return [
        triton_line(
            iteration=n,
            active=5 + n % 120,
            scheduled=1 + n % 11,
            used=n % 64,
            timestamp=f"07-12-2024 09:{n // 6000:02}:{n // 100 % 60:02}.{n % 100:02}0000",
        )
        for n in range(first, first + count)
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines,
        lambda lines: [line.replace('"{', "{").replace("\\", "")[:-1] for line in lines],
        lambda lines: [json.dumps({"log": line}) for line in lines],
        lambda lines: [line for line in lines for _ in range(2)],
        lambda lines: [part for line in lines for part in (line, "I0712 09:15:02.1 1 other.cc:1] {a:1}")],
        lambda lines: [line[:300] if n % 7 == 3 else line for n, line in enumerate(lines)],
        lambda lines: [*lines[:100], lines[100][:90], lines[100][90:], *lines[101:]],
        lambda lines: [*lines, "[TensorRT-LLM][INFO] TRTGptModel maxNumTokens: 512", *varied_lines(100, 300)],
        lambda lines: lines + varied_lines(100),
    ],
    ids=["clean", "plain", "json", "ranks", "noise", "cut", "wrapped", "start-up", "restart"],
)
def test_the_bulk_reader_agrees_with_the_scanner(monkeypatch, change):
    lines = change(varied_lines(300))
    assert triton_bulk.split_block("\n".join([*lines, ""]).encode(), 1, Hosts())
    in_bulk = read(*lines)
    monkeypatch.setattr(triton_bulk, "split_block", lambda *_: None)
    scanned = read(*lines)
    assert (in_bulk.logs, in_bulk.lines_read) == (scanned.logs, scanned.lines_read)


def test_hosts_with_the_same_counters_are_kept_apart():
    logs = read(*(f"{host}  | {line}" for line in varied_lines(300) for host in ("a-1", "b-1"))).logs
    assert [(log.engine, len(log.samples)) for log in logs] == [("a-1", 300), ("b-1", 300)]


def test_the_size_of_a_block_changes_nothing(monkeypatch):
    lines = [part for line in varied_lines(60) for part in (line[:200], line[200:])]
    whole = read(*lines)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    in_blocks = read(*lines)
    assert (in_blocks.logs, in_blocks.lines_read) == (whole.logs, 120)


def test_a_long_log_is_thinned_evenly_and_keeps_its_end(monkeypatch):
    monkeypatch.setattr(collector, "MOST_SAMPLES", 1000)
    file = read(*varied_lines(10_000))
    (log,) = file.logs
    assert (file.lines_read, log.thinning, log.recent[-1].iteration) == (10_000, 16, 9999)
    assert [sample.iteration for sample in log.samples[::64]] == list(range(0, 10_000, 1024))


def test_both_formats_of_the_engines_log_agree():
    run = Simulation(20, (100, 20), max_kv_tokens=1024)
    ours, triton = (only_log(*run.lines(form)) for form in ("jsonl", "triton"))
    assert len(ours.samples) == len(run.iterations)
    for name in ("iteration", "waiting", "scheduled", "context_requests", "tokens", "paused", "kv_usage"):
        assert [getattr(s, name) for s in ours.samples] == [getattr(s, name) for s in triton.samples]
    assert (ours.simulated, triton.simulated) == (True, True)


def test_the_engines_own_lines_survive_wrapping():
    lines = Simulation(2, (10, 2)).lines("jsonl")
    clean = only_log(*lines)
    for width in range(20, 200):
        log = only_log(*(line[at : at + width] for line in lines for at in range(0, len(line), width)))
        assert (log.settings.policy, len(log.samples)) == (clean.settings.policy, len(clean.samples)), width


def test_the_engines_log_reads_the_same_after_a_trip_through_other_tools():
    lines = Simulation(2, (10, 2)).lines("jsonl")
    rewritten = [json.loads(line, parse_int=str, parse_float=str) for line in lines]
    assert read(*map(json.dumps, rewritten)).logs == read(*lines).logs


def test_a_newer_iteration_log_is_refused():
    with pytest.raises(InputError, match="log:1 has format version 2"):
        read('{"batchscope_iteration_log":2}')
