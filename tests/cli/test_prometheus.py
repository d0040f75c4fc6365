"""`analyze`, `report` and `compare` of a Prometheus that is scripted. tests/servers has a real one."""

import itertools
import json
import re
import time
import urllib.request

import pytest
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

import batchscope
from batchscope.workflows import prometheus
from tests.support import lines
from tests.support.fleets import START_S, Pod, log_lines
from tests.support.in_process import diagnose, diagnose_json
from tests.support.processes import start, wait_until
from tests.support.prometheus import Prometheus
from tests.support.servers import answering, serving

TOKEN = "s3cr3t-t0ken-value"
HOUR = ("--since", START_S, "--until", START_S + 3585)
ODD = '<b x=1>"a" \\ $x$'


def incident(name="a-0", **options):
    return Prometheus(Pod(name).during(80, 120, running=12, waiting=40, kv=0.99), Pod("a-1"), **options)


@pytest.mark.parametrize("most_points", [11_000, 50])
def test_the_story_is_told_however_small_the_pages(most_points):
    with serving(*incident(most_points=most_points).routes) as url:
        text = " ".join(diagnose("analyze", url, *HOUR).stdout.split())
    assert (
        "14:33:20 kv_pool_exhausted on a-0 for 10 min, with 12 running and 40 waiting users waited 15" in text
    )


def test_a_fault_that_held_throughout_is_told_without_histograms_too():
    server = Prometheus(Pod("a-0").during(0, running=12, waiting=40, kv=0.99))
    server.series = [each for each in server.series if "_seconds" not in each[0]["__name__"]]
    with serving(*server.routes) as url:
        texts = [diagnose("analyze", url, *HOUR).stdout, diagnose("report", url, *HOUR, "--out", "-").stdout]
    for text in texts:
        assert "kv_pool_exhausted for 59 min, with 12 running and 40 waiting" in text
        assert "users waited" not in text


def test_a_bare_url_is_found_to_be_one():
    pod = Pod("a-0")
    pod.times_s += int(time.time()) - 3600 - START_S
    with serving(*Prometheus(pod).routes, web.get("/metrics", answering(body=b"go_goroutines 9"))) as url:
        assert diagnose_json("analyze", url)["replicas"][0]["name"] == "a-0"


def test_the_token_and_the_tenant_are_sent_and_labels_stay_text(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", TOKEN)
    server = incident(ODD, warnings=[f"no store for {TOKEN}"])
    flags = ("--api-key-env", "KEY", "--header", "X-Scope-OrgID: team-a", "--label", "job!=a\\}")
    with serving(*server.routes) as url:
        done = diagnose("report", url, *HOUR, *flags, "--out", tmp_path / "r.html", "--json")
    assert {(x.headers["Authorization"], x.headers["X-Scope-OrgID"]) for x in server.asked} == {
        (f"Bearer {TOKEN}", "team-a")
    }
    assert r'job!="a\x5c}"' in server.asked[0].query["match[]"]
    page, result = (tmp_path / "r.html").read_text(), json.loads(done.stdout)
    assert (result["findings"][0]["replica"], "replicas" in result["figures"]) == (ODD, True)
    assert (
        "no store for (hidden)" in page
        and "<b x" not in page
        and TOKEN not in page + done.stdout + done.stderr
    )


@pytest.mark.parametrize(
    ("status", "body", "exit_status", "words"),
    [
        (401, f"no org id for {TOKEN}", 2, "401: no org id for (hidden). Name its token"),
        (
            422,
            '{"status":"error","errorType":"execution","error":"too many samples"}',
            2,
            "execution: too many samples",
        ),
        (503, "<html>", 3, "answered 503."),
        (200, "<html>", 3, "is not Prometheus's"),
        (
            200,
            '{"status":"success","data":[]}',
            2,
            "has no series of a known server from 2026-09-21 14:13:20",
        ),
    ],
)
def test_what_goes_wrong_is_told_as_what_it_is(monkeypatch, status, body, exit_status, words):
    monkeypatch.setattr(prometheus, "_RETRY_PAUSES_S", (0, 0))
    monkeypatch.setenv("KEY", TOKEN)
    with serving(web.get("/api/v1/{route}", answering(status, body.encode()))) as url:
        done = diagnose("analyze", url, *HOUR, "--api-key-env", "KEY")
    assert (done.returncode, words in done.stderr) == (exit_status, True), done.stderr


def test_a_busy_moment_is_waited_out(monkeypatch):
    monkeypatch.setattr(prometheus, "_RETRY_PAUSES_S", (0, 0))
    server, turns = incident(), itertools.cycle([429, 502, None])

    async def answer(request):
        return web.Response(status=status) if (status := next(turns)) else await server.answer(request)

    with serving(web.get("/api/v1/{route}", answer)) as url:
        assert diagnose_json("analyze", url, *HOUR)["findings"][0]["replica"] == "a-0"


def test_jobs_with_no_points_are_told_with_the_warning():
    with serving(*incident(warnings=["all stores are down"]).routes) as url:
        done = diagnose("analyze", url, "--since", "1h")
    assert (done.returncode, "gave no points" in done.stderr, "stores are down" in done.stderr) == (
        2,
        True,
        True,
    )


def test_a_partial_reply_does_not_pass_the_gate():
    with serving(*Prometheus(Pod("a-0"), warnings=["a store is down"]).routes) as url:
        done = diagnose("compare", url, *HOUR, "--since", START_S + 1800, "--fail-on-regression")
    assert (done.returncode, "a store is down" in done.stdout) == (1, True)


def changes_of(result):
    return {(x["load_unit"], x["metric"]): x["verdict"] for x in result["changes"]}


def test_two_times_are_compared_at_like_throughput():
    pod = Pod("a-0").during(0, 120, running=12, waiting=40).during(120, running=12)
    with serving(*Prometheus(pod).routes) as url:
        result = diagnose_json("compare", url, *HOUR, "--since", START_S + 1800)
    assert "(TTFT) of 70 ms" in result["summary"][0] and "holds 12" in " ".join(result["summary"])
    assert result["runs"][0]["findings"][0]["cause"] == "batch_size_cap"
    assert [changes_of(result)["tokens/s served", x] for x in ("in_flight", "ttft", "itl")] == [
        "better",
        "better",
        "within_noise",
    ]


@pytest.mark.parametrize(
    ("after", "verdict", "exit_status"),
    [
        (Pod("a", running=14, seed=1), "within_noise", 0),  # more traffic
        (Pod("a", seed=1).during(0, slowdown=1.4), "worse", 1),
        (Pod("a", running=300, seed=1), None, 1),
    ],
)
def test_two_logs_are_compared_at_like_load(tmp_path, after, verdict, exit_status):
    for name, pod in (("before", Pod("a")), ("after", after)):
        pod.means = pod.batch  # long requests, so that a rate follows its gauge
        (tmp_path / name).write_text("\n".join(line for *_, line in log_lines(pod)))
    done = diagnose(
        "compare", "before", "after", "--fail-on-regression", "--json", "--out", "c.html", cwd=tmp_path
    )
    assert (changes_of(json.loads(done.stdout)).get(("in flight", "throughput")), done.returncode) == (
        verdict,
        exit_status,
    )


def test_the_python_api():
    with serving(*incident().routes) as url:
        run = batchscope.analyze(url, since=str(START_S), until="2026-09-21 15:13", label={"job": "vllm"})
    assert (list(run.replicas.waiting), run.timeline[1].replicas) == ([40, 0], ["a-0"])
    image = run.figure("replicas").axes[1].images[0].get_array()
    assert (image[0, 45:55].min(), image[0, :35].max(), image[1].max()) == (40, 0, 0)


def test_a_watch_exports_its_findings_and_outlives_a_replica():
    counts, is_down = iter(range(10**6)), []

    async def full(_):
        return web.Response(text=lines.vllm_metrics(14, 50, 0.99, tokens=99 * next(counts)))

    async def other(_):
        return web.Response(
            text=lines.vllm_metrics(14, 0, 0.1, tokens=99 * next(counts)), status=503 if is_down else 200
        )

    def exported(name):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return [x for family in families for x in family.samples if x.name == f"batchscope_{name}"]

    with serving(web.get("/a/metrics", full), web.get("/b/metrics", other)) as url:
        flags = ("--follow", "--interval", 0.05, "--export-port", 0)
        with start("analyze", f"{url}/a/metrics", f"{url}/b/metrics", *flags) as process:
            address = re.search(r"http://127\.0\.0\.1:\d+/metrics", process.stderr.readline())[0]
            wanted = ("kv_pool_exhausted", f"{url}/a")
            wait_until(
                lambda: wanted in [(x.labels["cause"], x.labels["replica"]) for x in exported("finding")]
            )
            is_down.append(next(counts))
            wait_until(lambda: next(counts) and [x.value for x in exported("source_up")] == [1, 0])
            assert exported("replica_waiting_requests")[0].value == 50


def test_an_idle_fleets_small_pools_are_sized_in_tokens_and_not_by_requests_that_never_came():
    pods = [Pod(f"a-{n}", running=0) for n in range(2)]
    server = Prometheus(*pods)
    for labels, times_s, zeros in (next(pod.series()) for pod in pods):
        pool = {"__name__": "vllm:cache_config_info", "block_size": "16", "num_gpu_blocks": "200"}
        server.series.append((labels | pool, times_s, zeros + 1))
    with serving(*server.routes) as url:
        (finding,) = diagnose_json("analyze", url, *HOUR)["findings"]
    assert finding["summary"] == "the KV pool holds at most 6 requests of 512 tokens"
    assert finding["basis"] == "from settings alone, as no request was active"
