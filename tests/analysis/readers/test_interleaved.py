"""Replicas whose lines share a file are told apart, and one replica's lines are not."""

import csv
import io
import json
import textwrap
from pathlib import Path

import pytest

from batchscope.analysis.formats import blocks
from batchscope.workflows.analyze import analyze
from tests.support import lines
from tests.support.fleets import Pod, log_lines
from tests.support.reading import findings_of, read
from tests.support.records import triton_line

PODS = Path(__file__).parents[4] / "shared" / "inputs" / "pods"
FULL, ROOMY = "llm-7d9f-x2k4a", "llm-7d9f-q8m1b"
ENTRIES = list(log_lines(Pod(FULL, 12).during(0, running=10, waiting=16, kv=0.99), Pod(ROOMY, 12)))


def as_csv(rows, delimiter=","):
    csv.writer(stream := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return stream.getvalue()


def each_line(spell):
    return lambda entries: "\n".join(spell(*entry) for entry in entries)


def number(pod):
    return int(pod == FULL)


def fluent_bit(pod, time, line):
    kubernetes = {"namespace_name": "prod", "pod_name": pod, "host": "gpu-1", "container_name": "vllm"}
    return json.dumps({"date": time.timestamp(), "log": line, "stream": "stderr", "kubernetes": kubernetes})


def loki(entries):
    streams = [
        {
            "stream": {"app": "llm", "pod": pod},
            "values": [[f"{t.timestamp():.0f}000000000", x] for p, t, x in entries if p == pod],
        }
        for pod in (FULL, ROOMY)
    ]
    return json.dumps({"status": "success", "data": {"resultType": "streams", "result": streams}})


EXPORTS = {
    "cloudwatch": each_line(lambda pod, time, line: f"{time.isoformat()} ecs/llm/{pod} {line}"),
    "logcli": each_line(lambda pod, time, line: f'{time:%FT%TZ} {{app="llm", pod="{pod}"}} {line}'),
    "journald": each_line(lambda pod, time, line: f"{time:%b %d %T} gpu1 {pod}[81{number(pod)}]: {line}"),
    "stern": each_line(lambda pod, time, line: f"prod {pod} vllm {time:%FT%T.%fZ} {line}"),
    "swarm": each_line(lambda pod, _, line: f"llm.{number(pod)}.{pod}@node-1    | {line}"),
    "wrapped": each_line(lambda pod, _, line: textwrap.fill(f"[pod/{pod}/vllm] {line}", 100)),
    "fluent-bit": each_line(fluent_bit),
    "journald-json": each_line(
        lambda pod, time, line: json.dumps(
            {
                "__CURSOR": f"s=a;i={time:%M%S}{pod[-1]}",
                "CONTAINER_NAME": pod,
                "MESSAGE": list(f"\x1b[1m{line}".encode()),
            }
        )
    ),
    "csv": lambda entries: as_csv(
        [("@timestamp", "@message", "@logStream"), *((t, x, p) for p, t, x in entries)]
    ),
    "csv-of-json": lambda entries: as_csv(
        [("time", "message"), *((x[1], fluent_bit(*x)) for x in entries)], ";"
    ),
    "titled-csv": lambda entries: as_csv(
        [("Logs", "", ""), ("when", "line", "pod"), *((t, x, p) for p, t, x in entries)], ";"
    ),
    "tsv": lambda entries: as_csv([(time, "info", pod, line) for pod, time, line in entries], "\t"),
    "aws-json": lambda entries: json.dumps(
        {
            "events": [
                {"logStreamName": p, "timestamp": int(1e3 * t.timestamp()), "message": x}
                for p, t, x in entries
            ]
        },
        indent=2,
    ),
    "insights-json": lambda entries: json.dumps(
        {
            "results": [
                [{"field": "@message", "value": x}, {"field": "@logStream", "value": p}]
                for p, _, x in entries
            ]
        }
    ),
    "loki-json": loki,
    "tags": each_line(
        lambda pod, _, line: json.dumps({"message": line, "tags": ["env:prod", f"pod_name:{pod}"]})
    ),
}
BY_NUMBER = {
    "slurm": each_line(lambda pod, _, line: f" {number(pod)}: {line}"),
    "ray": each_line(lambda pod, _, line: f"(ServeReplica:llm pid=400{number(pod)}, ip=10.0.0.4) {line}"),
    "syslog": each_line(lambda pod, time, line: f"{time:%b %d %T} gpu1 python[81{number(pod)}]: {line}"),
}


@pytest.mark.parametrize("order", [1, -1], ids=["oldest-first", "newest-first"])
@pytest.mark.parametrize("export", EXPORTS | BY_NUMBER)
def test_the_starved_pod_is_named(export, order):
    first, second = findings_of((EXPORTS | BY_NUMBER)[export](ENTRIES[::order]))
    assert (first.cause, first.summary, second.cause) == (
        "kv_pool_exhausted",
        "10 of 26 requests were running",
        "healthy",
    )
    assert FULL in first.replica if export in EXPORTS else first.replica.endswith("1")


@pytest.mark.parametrize(
    "spell",
    [
        lambda n, line: json.dumps(
            {"log": line, "trace_id": f"ab-{n}", "offset": 300 * n, "size": len(line) + n % 2}
        ),
        lambda n, line: f"vllm.log{'.1' * (n < 6)}:{n}:{line}",
        lambda n, line: json.dumps({"msg": line, "thread": f"pool-{n % 3}", "host": "gpu1"}),
        lambda n, line: f'[{n % 3}] kube.llm-0: {{"log"=>"{line}"}}',
        lambda n, line: f"Sep 21 14:{n:02}:00 gpu1 python[{800 + n // 6}]: {line}",
        lambda n, line: f"{('stdout', 'stderr')[n % 2]} {('INFO', 'WARN')[n % 2]} {line}",
        lambda n, line: line if n else f"See my-log: {line}",
    ],
    ids=["ids-and-sizes", "grep", "threads", "index", "restarts", "levels", "prose"],
)
def test_one_replica_stays_one(spell):
    own = [line for pod, _, line in ENTRIES if pod == FULL]
    assert [len(log.samples) for log in read(*map(spell, range(12), own)).logs] == [12]


def test_a_loggers_name_parts_no_start_from_its_samples():
    start = "INFO vllm.entry non-default args: {'max_num_seqs': 8}"
    (log,) = read(start, *(f"vllm.loggers {line}" for line in lines.vllm_run(*[(8, 9, 5)] * 3))).logs
    assert (log.settings.max_batch_size, len(log.samples)) == (8, 3)


def test_the_headings_of_tail_name_replicas():
    text = [f"==> logs/{pod}.log <==\n{line}\n" for pod, _, line in ENTRIES]
    assert findings_of(*text)[0].replica == f"{FULL}.log"


def test_ranks_on_two_machines_are_one_engine():
    text = [f"{rank}: node-{rank} {lines.trtllm(n, 8, rank=rank)}" for n in range(9) for rank in (0, 1)]
    assert [len(log.samples) for log in read(*text).logs] == [9]


def test_a_servers_own_json_names_no_replica():
    assert len(read(*(triton_line(iteration=n, used=n % 3).partition("] ")[2] for n in range(20))).logs) == 1


def test_a_pod_for_prefills_and_one_for_decodes_are_two():
    text = [f"a-1 | {lines.sglang_prefill(1, 900, 0, 0)}", f"b-1 | {lines.sglang_decode(9, 0, 0.1)}"] * 2
    assert [log.engine for log in read(*text).logs] == ["a-1", "b-1"]


def test_a_pod_that_comes_late_in_a_long_file_is_another(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    text = EXPORTS["stern"](sorted(ENTRIES))
    assert [len(log.samples) for log in read(text).logs] == [12, 12]


@pytest.mark.parametrize("block_bytes", [700, 1 << 21])
def test_newest_first_keeps_each_starts_settings_and_the_files_lines(monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    start = "INFO 09-20 {} [utils.py:1] non-default args: {{'max_num_seqs': {}}}"
    text = [start.format("09:59:00", 8), *lines.vllm_run(*[(8, 40, 10)] * 4)]
    text += [start.format("10:05:00", 64), *lines.vllm_run(*[(48, 0, 40)] * 4, start=400)]
    first, second = findings_of(*text[::-1])
    assert (first.cause, first.evidence[0], second.cause) == (
        "batch_size_cap",
        "--max-num-seqs is 8 (set at log:10)",
        "healthy",
    )
    assert (first.spans[0].first_line, first.spans[0].last_line) == (6, 9)


@pytest.mark.parametrize("path", sorted(PODS.glob("pods-*")), ids=lambda path: path.stem)
def test_outside_examples(path):
    analysis = analyze([path])
    fault = "engine_stalled" if "hung" in path.name else "kv_pool_exhausted"
    assert [row.causes for row in analysis.overview.replicas] == [[fault], ["healthy"]]
