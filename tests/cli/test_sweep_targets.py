"""`diagnose sweep` against each protocol, each shape of load, and servers that are not ours."""

import asyncio
import json
import resource
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from aiohttp import web

from batchscope.records.finding import Cause
from tests.support import lines, processes
from tests.support.in_process import diagnose, diagnose_json, serve
from tests.support.servers import Completions, answering, serving

pytestmark = pytest.mark.usefixtures("without_plots")

SCENARIOS = Path(__file__).parents[2] / "scenarios"
SMALL = ("--isl", 8, "--osl", 20)


@pytest.fixture(scope="module")
def engine():
    with processes.serve("--device", "sim", "--grpc-port", 0) as server:
        yield server


@pytest.mark.parametrize(
    ("protocol", "stream"),
    [
        (name, flag)
        for name in ("openai-chat", "triton-generate", "triton-grpc")
        for flag in ("--stream", "--no-stream")
    ],
)
def test_each_protocol_of_the_engine(engine, tmp_path, protocol, stream):
    url = engine.grpc_url if protocol == "triton-grpc" else engine.url
    result = processes.diagnose_json(
        "sweep", "--url", url, "--protocol", protocol, stream, *SMALL, "--concurrency", 2, "--out", tmp_path
    )
    (level,) = result["levels"]
    assert (level["completed"], level["output_tokens"], level["mean_input_tokens"]) == (8, 160, 8)
    assert (level["output_tokens_estimated"], level["simulated"]) == (False, True)
    assert (level["itl_ms"]["mean"] is None) == (stream == "--no-stream")


def test_an_input_that_a_grpc_model_lacks_is_named(engine, tmp_path):
    done = processes.diagnose(
        "sweep", "--url", engine.grpc_url, "--extra-body", '{"colour": 1}', "--out", tmp_path
    )
    assert (done.returncode, "has no input colour" in done.stderr) == (2, True)


def test_an_open_loop_with_an_slo(virtual_clock, tmp_path):
    flags = ("--rate", "20,40", "--requests", 30, "--arrivals", "bursty", "--slo", "latency=60s")
    with serve("--device", "sim") as engine:
        levels = diagnose_json("sweep", "--url", engine.url, *SMALL, *flags, "--out", tmp_path)["levels"]
    assert [(x["rate"], x["completed"], x["goodput"]["share"]) for x in levels] == [(20, 30, 1), (40, 30, 1)]


def test_a_trace_is_replayed_by_default(engine, tmp_path):
    (tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,10,3\n0.2,30,5\n")
    (level,) = diagnose_json("sweep", "--url", engine.url, "--dataset", "t.csv", cwd=tmp_path)["levels"]
    assert (level["speedup"], level["mean_input_tokens"], level["output_tokens"]) == (1, 20, 8)


def sweep(server, tmp_path, *flags, routes=(), run=diagnose, **options):
    with serving(*server.routes, *routes) as url:
        return run("sweep", "--url", url, *SMALL, "--out", tmp_path / "run", "--json", *flags, **options)


def test_a_search_for_the_highest_load_within_an_slo(virtual_clock, tmp_path):
    server = Completions(slots=3, token_s=0.03)
    done = sweep(
        server,
        tmp_path,
        "--search",
        "slo",
        "--slo",
        "ttft=400ms",
        "--warmup",
        0,
        "--requests",
        4,
        "--concurrency",
        2,
    )
    assert json.loads(done.stdout)["search"]["concurrency"] == 3
    assert len({body["prompt"] for body in server.bodies}) == len(server.bodies)
    assert "meets the SLO is concurrency 3" in diagnose("analyze", tmp_path / "run").stdout


def test_metrics_are_found_scraped_and_kept_with_the_run(virtual_clock, tmp_path):
    server = Completions(slots=2, token_s=0.02, owner="llamacpp")

    async def metrics(request):
        return web.Response(text=lines.llamacpp_metrics(server.running, server.waiting, len(server.bodies)))

    done = sweep(server, tmp_path, "--concurrency", 8, routes=[web.get("/metrics", metrics)])
    finding = json.loads(done.stdout)["findings"][0]
    assert (finding["cause"], finding["knob"], "/metrics:" in finding["at"]) == (
        "batch_size_cap",
        "--parallel",
        True,
    )
    assert diagnose_json("analyze", tmp_path / "run")["findings"][0] == finding


def test_a_servers_log_is_lined_up_whatever_its_clock_says(virtual_clock, tmp_path):
    log = tmp_path / "vllm.log"
    log.write_text("GPU KV cache size: 4,096 tokens\n" + "\n".join(lines.vllm_run(*[(1, 0, 1)] * 50)) + "\n")

    class Logging(Completions):
        async def complete(self, request):
            stamp = f"{datetime.fromtimestamp(time.time()) + timedelta(hours=5, minutes=30):%m-%d %H:%M:%S}"
            line = lines.vllm(self.running, self.waiting, 49 * self.running, prompt=len(self.bodies))
            with log.open("a") as file:
                file.write(line.replace("09-20 10:00:00", stamp) + "\n")
            await asyncio.sleep(0)
            return await super().complete(request)

    done = sweep(
        Logging(slots=2, token_s=0.02),
        tmp_path,
        "--concurrency",
        "1,8",
        "--requests",
        16,
        "--server-log",
        log,
    )
    (finding,) = json.loads(done.stdout)["findings"]
    assert (finding["cause"], "at concurrency 8" in finding["basis"]) == ("kv_pool_exhausted", True)
    assert "4,096 tokens (logged at vllm.log:1)" in finding["evidence"][0]


def test_secrets_go_to_the_server_alone(virtual_clock, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "sk-hush-key")
    server, scraped_with = Completions(), []
    secrets = ("--api-key-env", "BATCHSCOPE_API_KEY", "--header", "X-Key: hush-too")

    async def metrics(request):
        scraped_with.extend(request.headers.values())
        return web.Response()

    with serving(web.get("/metrics", metrics)) as other:
        done = sweep(server, tmp_path, "--concurrency", 1, *secrets, "--metrics-url", other)
    assert (server.headers[0]["Authorization"], server.headers[0]["X-Key"]) == (
        "Bearer sk-hush-key",
        "hush-too",
    )
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").iterdir()).decode("latin-1")
    assert scraped_with
    assert "hush" not in stored + done.stdout + done.stderr + "".join(scraped_with)
    assert "showed nothing of the server's batch" in done.stderr


def test_too_few_open_files_make_a_level_invalid(tmp_path):
    load = ("--concurrency", 100, "--requests", 150, "--processes", 1)
    done = sweep(Completions(), tmp_path, *load, run=processes.diagnose, limits={resource.RLIMIT_NOFILE: 64})
    result = json.loads(done.stdout)
    assert (result["levels"][0]["valid"], result["levels"][0]["failed"]) == (False, 0)
    assert (result["findings"][0]["cause"], result["findings"][0]["knob"]) == ("client_limited", "ulimit -n")


def test_a_field_that_the_server_refuses_gets_a_hint(tmp_path):
    server = Completions()
    server.routes[1] = web.post("/v1/completions", answering(400, b'{"error":"Unknown field ignore_eos"}'))
    done = sweep(server, tmp_path)
    assert (done.returncode, """--extra-body '{"ignore_eos": null}'""" in done.stderr) == (2, True)


@pytest.mark.parametrize("cause", sorted(Cause(path.stem) for path in SCENARIOS.glob("causes/*.yaml")))
def test_each_causes_scenario_provokes_it(virtual_clock, tmp_path, cause):
    scenario = SCENARIOS / "causes" / f"{cause}.yaml"
    done = diagnose("sweep", "--scenario", scenario, "--device", "sim", "--out", tmp_path, "--json")
    assert json.loads(done.stdout)["findings"][0]["cause"] == cause
    assert done.returncode == (3 if cause is Cause.ENGINE_STALLED else 0)
