"""A real Prometheus, promtool, and real replicas behind a real router."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

import batchscope
from batchscope.workflows.exporter import exporting
from benchmarks.real_servers.fleets import KINDS, draw_fleets
from benchmarks.real_servers.measure import measure_fleet
from benchmarks.real_servers.recording import Recording, Store
from benchmarks.real_servers.score import Answer, answers
from tests.servers.fleet import prometheus_holding, promtool, running_fleet
from tests.servers.install import Unavailable, installed
from tests.servers.recipes import Setup
from tests.servers.rig import get, running
from tests.support.fleets import START_S, Pod, series_of
from tests.support.processes import wait_until

pytestmark = [pytest.mark.servers, pytest.mark.timeout(1200)]

MONITORING = Path(__file__).parents[2] / "monitoring"
ODD = 'a"0\\ {.*}'
POINTS = 13_000  # more than Prometheus gives at once


def needs(*names):
    try:
        return list(map(installed, names))
    except Unavailable as why:
        pytest.skip(f"it cannot be installed: {why}")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    needs("prometheus", "promtool")
    odd = Pod(ODD, POINTS, restarts_at=9000, labels={"job": "v(llm"})
    odd.during(3000, 3100, running=12, waiting=40, kv=0.99).during(6000, 6100, is_up=False)
    hung = Pod("a-1", POINTS, labels={"job": "v(llm"}).during(
        12_000, 12_010, running=12, slowdown=float("inf")
    )
    series = [series_of(odd, hung, buckets=False)]
    with running(prometheus_holding(series, tmp_path_factory.mktemp("history") / "server")) as server:
        yield server


def whole(server, **options):
    return batchscope.analyze(server.url, since=str(START_S), until=str(START_S + 15 * POINTS), **options)


def test_a_long_history_is_read_in_pages(history):
    run = whole(history)
    told = [
        (x.cause, round((x.start_s - START_S) / 15), x.replicas) for x in run.timeline if x.cause != "healthy"
    ]
    stalled_at = pytest.approx(12_000, abs=1)  # a counter stands still between two scrapes
    assert told == [("kv_pool_exhausted", 3000, [ODD]), ("engine_stalled", stalled_at, ["a-1"])]
    assert len(run.samples) == 2 * POINTS - 100


def test_a_label_is_text_to_prometheus(history):
    assert list(whole(history, label={"pod": ODD}).replicas.name) == [ODD]
    with pytest.raises(batchscope.InputError, match="has no series"):
        whole(history, label={"pod": '"} or up{a="'})


def test_the_alerts_fire_for_their_own_causes(tmp_path):
    needs("promtool")
    promtool("check", "rules", MONITORING / "alerts.yml", cwd=tmp_path)
    held = {
        'cause="engine_stalled",confidence="possible"': ["LlmEngineStalled"],
        'cause="replica_imbalance",confidence="likely"': ["LlmReplicasUneven"],
        'cause="batch_size_cap",confidence="certain"': ["LlmLimitBinds"],
        'cause="compute_saturated",confidence="likely"': ["LlmDevicesFull"],
        'cause="batch_size_cap",confidence="possible"': [],
        'cause="healthy",confidence="likely"': [],
    }
    tests = [
        {
            "input_series": [
                {"series": f"batchscope_finding{{{labels}}}", "values": "1x40"},
                {"series": "batchscope_last_diagnosis_timestamp_seconds", "values": "0+60x40"},
            ],
            "interval": "1m",
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "35m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
                }
            ],
        }
        for labels, names in held.items()
    ]
    (tmp_path / "test.yml").write_text(
        yaml.dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests})
    )
    promtool("test", "rules", "test.yml", cwd=tmp_path)


def test_each_query_of_the_dashboard_and_the_alerts_finds_the_exported_series(history, prepare, capsys):
    run = whole(history, label={"pod": ODD})
    with exporting("127.0.0.1", 0) as exporter:
        exporter.update(run.findings, run._subject.overview.replicas, {"a": True})
        target = re.findall(r"127\.0\.0\.1:\d+", capsys.readouterr().err)[-1]
        with running(prepare(Setup("prometheus", targets=(target,)))) as server:

            def found(query):
                return json.loads(get(server.port, f"/api/v1/query?{urlencode({'query': query})}")[1])[
                    "data"
                ]["result"]

            wait_until(lambda: found("up == 1"))
            panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
            queries = [panel["targets"][0]["expr"].replace("$replica", ".*") for panel in panels]
            queries += re.findall(r"batchscope_\w+", (MONITORING / "alerts.yml").read_text())
            assert [query for query in queries if not found(query)] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_fleet_is_judged_rightly_from_each_source(kind, tmp_path):
    needs("vllm", "configs", "router", "prometheus")
    (case,) = (each for each in draw_fleets(0) if each.name == f"fleet-vllm-{kind}")
    with running_fleet(case.setup, case.replicas, tmp_path) as fleet:
        measured = measure_fleet(fleet, case)
    store, recording = (
        Store(tmp_path),
        Recording(case=case, measured_on="", figures=measured.figures, ports=measured.ports),
    )
    store.write_evidence(case.name, measured.evidence)
    store.write(recording)
    given = [*answers(store, case.name), Answer(recording, "live", measured.from_prometheus)]
    assert [answer.is_right for answer in given] == [True] * 4, list(map(str, given))
