"""CSV and the Perfetto trace."""

import csv
import io
import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

from batchscope.analysis.report.csv_text import write_csv
from batchscope.analysis.report.rows import Rows
from tests.reports.support import run
from tests.support import lines


def stored(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def table(*arguments):
    return list(csv.DictReader(io.StringIO(run("report", *arguments, "--out", "-", "--format", "csv"))))


def test_each_table_holds_what_is_stored(starved, tuned):
    levels, requests = stored(starved, "levels"), stored(starved, "requests")
    assert [float(row["ttft_ms_p99"]) for row in table(starved)] == [x["ttft_ms"]["p99"] for x in levels]
    rows = table(starved, "--table", "requests")
    assert [float(row["ttft_ms"]) for row in rows] == [x["chunks_ms"][0] for x in requests]
    steps = table(starved, "--table", "iterations")
    assert [row["stopped_by"] for row in steps] == [
        x["stopped_by"] for x in stored(starved, "iterations")[1:]
    ]
    trials = table(tuned)
    assert [(row["max_num_tokens"], row["recommended"]) for row in trials] == [
        ("64", "False"),
        ("2048", "True"),
    ]
    samples = table(starved, "--table", "samples")
    assert {row["simulated"] for row in rows + steps + trials + samples} == {"True"}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", '"=1'])
def test_no_cell_is_a_formula(text):
    write_csv(Rows(["a", "b", "c"], [(text, f"x;{text}", -1.5)]), stream := io.StringIO())
    _, (alone, joined, number) = csv.reader(io.StringIO(stream.getvalue()))
    assert (alone, number) == (f"'{text.strip()}", "-1.5")
    assert joined.startswith("x;'")


def test_a_servers_error_is_text_in_its_cell(hostile):
    errors = {row["error"] for row in table(hostile, "--table", "requests")} - {""}
    assert [error[:13] for error in errors] == ["'=cmd|<script"]
    assert "\x1b" not in errors.pop()


def trace(*paths):
    run("report", *paths, "--out", "trace.json")
    return json.loads(Path("trace.json").read_text())["traceEvents"]


def test_a_trace_has_every_step_and_request_and_no_slices_overlap(starved):
    events, steps, requests = trace(starved), stored(starved, "iterations")[1:], stored(starved, "requests")
    slices = [event for event in events if event["ph"] == "X"]
    kinds = Counter(each["name"] for each in slices)
    assert kinds["prefill"] + kinds["mixed"] + kinds["decode"] == len(steps)
    assert kinds["waiting and prefill"] == kinds["generating"] == len(requests)
    waits_us = sum(each["dur"] for each in slices if each["name"] == "waiting and prefill")
    assert waits_us / 1e3 == pytest.approx(sum(x["chunks_ms"][0] for x in requests), rel=1e-3)
    slices.sort(key=lambda each: (each["tid"], each["ts"]))
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    assert len({each["tid"] for each in slices}) <= 1 + 2 + 16
    waiting = [event["args"]["value"] for event in events if event["name"] == "waiting requests"]
    assert waiting == [count for count, _ in itertools.groupby(x["waiting_requests"] for x in steps)]
    assert all("simulated" in event["args"]["name"] for event in events if event["name"] == "process_name")
    assert {each["tid"] for each in slices} == {x["tid"] for x in events if x["name"] == "thread_name"}


def test_levels_whose_requests_end_among_each_other_give_the_same_trace(starved, copy_of):
    """As under Locust. Perfetto drops a slice that overlaps another in its row."""
    mixed = copy_of(starved, "mixed")
    records = (mixed / "requests.jsonl").read_text().splitlines(keepends=True)
    (mixed / "requests.jsonl").write_text("".join(records[::2] + records[1::2]))
    assert trace(mixed) == trace(starved)


def test_a_traces_groups_are_named_by_their_replicas_and_their_loads(starved, copy_of):
    def groups(*paths):
        return [event["args"]["name"] for event in trace(*paths) if event["name"] == "process_name"]

    by_rate = copy_of(starved, "rate", level=lambda x: x | {"rate": 10 * x["concurrency"]})
    assert groups(by_rate)[1:] == ["At 20 req/s, simulated", "At 160 req/s, simulated"]
    for name in ("a.log", "b.log"):
        Path(name).write_text("\n".join(lines.vllm_run((8, 0, 10), (8, 5, 20))) + "\n")
    assert [name[:5] for name in groups("a.log", "b.log")] == ["a.log", "b.log"]


def test_another_servers_snapshots_become_counters():
    Path("log").write_text("\n".join(lines.vllm_run((8, 0, 10), (8, 5, 20), (9, 5, 30))) + "\n")
    counted = [(x["ts"], x["args"]["value"]) for x in trace("log") if x["name"] == "scheduled requests"]
    assert [(ts - counted[0][0], value) for ts, value in counted] == [(0, 8), (20_000_000, 9)]
