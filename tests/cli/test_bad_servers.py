"""Servers that misbehave. Each ends a sweep in bounded time, with the cause and the results so far."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from typer.testing import CliRunner

import batchscope
from batchscope.cli.main import app
from batchscope.errors import ServerError
from batchscope.loadgen.address import Address, parse_url
from batchscope.workflows import server_watch
from tests.support.lines import vllm_metrics
from tests.support.processes import overridden
from tests.support.servers import Completions, answering, serving

pytestmark = pytest.mark.usefixtures("virtual_clock", "without_plots")

EVENT = b'data: {"choices":[{"text":" a"}]}\n\n'
LOAD = ["--concurrency", "1,2", "--requests", "6", "--warmup", "0", "--isl", "4", "--osl", "3", "--json"]


def streaming(*parts, then=None, pause_s=0):
    """It sends the parts, and then the last again and again, or hangs, or cuts the connection."""

    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for part in parts:
                await response.write(part)
            while then == "repeat":
                await response.write(parts[-1])
                await asyncio.sleep(pause_s)
        if then == "hang":
            await asyncio.Event().wait()
        if then == "cut":
            request.transport.abort()
        return response

    return handler


def counting(text, tokens):
    usage = {"prompt_tokens": 0, "completion_tokens": tokens}
    return (
        b"data: %b\n\n"
        % json.dumps({"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage}).encode()
    )


async def dropping(request):
    request.transport.abort()
    return web.Response()


class Turning(Completions):
    """A good server for some requests, and then another."""

    def __init__(self, good, then, **more):
        super().__init__(**{"token_s": 0} | more)
        self._good, self._then = good, then

    async def complete(self, request):
        self._good -= 1
        return await (super().complete if self._good >= 0 else self._then)(request)


def sweep(url, tmp_path, *flags):
    result = CliRunner().invoke(app, ["sweep", *overridden(["--url", url, *LOAD, "--out", tmp_path], flags)])
    assert result.exception is None or hasattr(result.exception, "exit_status"), result.exception
    return getattr(result.exception, "exit_status", 0), result


PINGS = {
    "comment": b": ping\n\n",
    "blank": b"\n",
    "event": b"event: ping\ndata: ping\n\n",
    "no choice": b'data: {"choices":[]}\n\n',
    "no delta": b'data: {"choices":[{"delta":{}}]}\n\n',
}
NO_TEXT = b'data: {"choices":[{"text":""}]}\n\n'
FAULTS = {
    "wrong path": (answering(404), 2, "Check --model, and the path in --url"),
    "wrong model": (answering(400, b'{"error": "no model m"}'), 2, "HTTP 400: no model m"),
    "wrong key": (answering(401), 2, "name that with --api-key-env"),
    "429": (answering(429), 3, "limits its load"),
    "hang before": (answering(delay_s=999), 3, "sent no token to any client for 0.3 s"),
    "hang after headers": (streaming(then="hang"), 3, "sent no token to any client for 0.3 s"),
    "hang in mid-stream": (streaming(EVENT, then="hang"), 3, "sent no token to any client for 0.3 s"),
    **{
        f"keep-alive {name}": (
            streaming(EVENT, ping, then="repeat", pause_s=0.02),
            3,
            "no token to any client",
        )
        for name, ping in PINGS.items()
    },
    "no first token": (streaming(NO_TEXT, then="repeat", pause_s=0.02), 3, "no token to any client"),
    "endless events": (
        streaming(EVENT, then="repeat", pause_s=1e-4),
        3,
        "does not end: it ran far past the 3",
    ),
    "endless line": (streaming(b"x" * 65536, then="repeat"), 3, "does not end"),
    "malformed": (streaming(EVENT, b"data: {oops\n\n"), 3, "malformed event: {oops"),
    "absurd count": (streaming(b'data: {"usage":{"completion_tokens":-1}}\n\n'), 3, "malformed event"),
    "a web page": (answering(body=b"<html>Sign in</html>"), 3, "malformed event: <html>Sign in"),
    "only comments": (answering(body=b": wait\n\n"), 3, "ended before its last token"),
    "too many tokens": (answering(body=counting(" a", 2000)), 3, "counts 2,000 tokens, where 3 were asked"),
    "empty replies": (answering(body=counting("", 0)), 3, "All 6 replies were empty"),
    "cut": (streaming(EVENT, then="cut"), 3, "closed in mid-reply"),
    "dropped": (dropping, 3, "closed the connection without an answer"),
}


@pytest.mark.parametrize(("handler", "status", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_from_the_second_level_on(tmp_path, handler, status, words):
    with serving(*Turning(6, handler).routes) as url:
        code, result = sweep(url, tmp_path, "--stall-timeout", 0.3)
    printed = json.loads(result.stdout)
    assert (code, [x["completed"] for x in printed["levels"] if not x["unfinished"]]) == (status, [6])
    assert words in printed["error"] == str(result.exception)


@pytest.mark.parametrize(
    ("handler", "words"),
    [(streaming(EVENT, then="hang"), "the server hangs"), (dropping, "may have restarted")],
)
def test_a_level_is_given_up_once_the_server_has_stopped_serving(tmp_path, handler, words):
    with serving(*Turning(3, handler).routes) as url:
        code, result = sweep(url, tmp_path, "--stall-timeout", 0.3, "--requests", 10_000)
    assert (code, words in str(result.exception)) == (3, True)
    assert 3 < len((tmp_path / "requests.jsonl").read_text().splitlines()) < 10


def test_a_count_of_zero_beside_text_is_no_count(tmp_path):
    with serving(*Turning(0, answering(body=EVENT * 2 + counting(" a", 0))).routes) as url:
        level = json.loads(sweep(url, tmp_path)[1].stdout)["levels"][0]
    assert (level["output_tokens"], level["output_tokens_estimated"], level["mean_input_tokens"]) == (
        18,
        True,
        4,
    )


def test_a_long_queue_is_no_hang(tmp_path):
    with serving(*Completions(slots=1, token_s=0.03).routes) as url:
        code, result = sweep(url, tmp_path, "--concurrency", 20, "--stall-timeout", 1)
    (level,) = json.loads(result.stdout)["levels"]
    assert (code, level["failed"], level["latency_ms"]["p99"] > 1000) == (0, 0, True)


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (streaming(then="hang"), "engine_stalled"),
        (answering(500), "undetermined"),
        (dropping, "undetermined"),
    ],
)
def test_a_server_that_stops_as_the_last_level_ends_leaves_that_level_unfinished(tmp_path, handler, cause):
    with serving(*Turning(10, handler).routes) as url:
        code, result = sweep(url, tmp_path, "--stall-timeout", 0.3)
    printed = json.loads(result.stdout)
    levels = [(level["completed"], level["failed"], level["unfinished"]) for level in printed["levels"]]
    assert (code, levels, printed["findings"][0]["cause"]) == (3, [(6, 0, False), (4, 2, True)], cause)


def test_a_server_that_hangs_once_is_measured_to_the_end_and_still_fails_the_sweep(tmp_path):
    class Once(Completions):
        async def complete(self, request):
            if len(self.bodies) == 2:
                self.bodies.append(None)
                await asyncio.Event().wait()
            return await super().complete(request)

    with serving(*Once().routes) as url:
        code, result = sweep(url, tmp_path, "--stall-timeout", 0.3)
    printed = json.loads(result.stdout)
    assert (code, [(x["completed"], x["unfinished"]) for x in printed["levels"]]) == (
        3,
        [(5, False), (6, False)],
    )
    assert (printed["findings"][0]["cause"], "To go on" in result.stderr) == ("engine_stalled", False)


def test_a_soak_that_ends_in_a_crash_keeps_its_figures_and_metrics_and_is_diagnosed(tmp_path):
    server = Turning(64, dropping, slots=2, token_s=0.02, owner="vllm")

    async def metrics(request):
        return web.Response(
            text=vllm_metrics(server.running, server.waiting, 0.99, tokens=len(server.bodies))
        )

    with serving(*server.routes, web.get("/metrics", metrics)) as url:
        code, _ = sweep(url, tmp_path, "--concurrency", 8, "--requests", 10_000)
    run = batchscope.load(tmp_path)
    (level,) = run.levels.itertuples()
    assert (code, level.unfinished, level.completed, round(level.effective_batch)) == (3, True, 64, 2)
    assert "stopped serving" in run.findings[0].summary and run.findings[1].cause == "kv_pool_exhausted"
    assert len(run.samples) > 2


@pytest.mark.parametrize("metrics", [answering(delay_s=999), streaming(b"#", then="repeat", pause_s=0.02)])
def test_metrics_that_stall_or_drip_cost_only_a_warning(tmp_path, monkeypatch, metrics):
    monkeypatch.setattr(server_watch, "_SCRAPE_TIMEOUT_S", 0.1)
    with serving(*Completions(token_s=0.04).routes, web.get("/metrics", metrics)) as url:
        code, result = sweep(url, tmp_path)
        with pytest.raises(ServerError, match=r"no complete answer in 0\.1 s"):
            Address(parse_url(url)).get("/metrics", timeout_s=0.1)
    assert (code, len(json.loads(result.stdout)["levels"]), "of its scrapes" in result.stderr) == (0, 2, True)


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions", "/metrics"])
def test_a_redirect_is_not_followed(tmp_path, monkeypatch, path):
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "sk-hush-key")
    reached = []

    async def elsewhere(request):
        reached.append(request.path)
        return web.Response()

    with serving(web.route("*", path, elsewhere)) as other:
        kept = [route for route in Completions(token_s=0.03).routes if route.path != path]
        with serving(*kept, web.route("*", path, answering(307, headers={"Location": other + path}))) as url:
            code, result = sweep(url, tmp_path)
    assert (code, reached) == (0 if path == "/metrics" else 2, [])
    assert code == 0 or "Redirects are not followed" in str(result.exception)


@pytest.mark.parametrize("url", ["http://me:hush@127.0.0.1:1", "http://127.0.0.1:1/v1?key=hush"])
@pytest.mark.parametrize("flag", ["--url", "--metrics-url"])
def test_credentials_in_a_url_are_refused_unseen(tmp_path, flag, url):
    with serving(*Completions().routes) as good:
        code, result = sweep(good, tmp_path, flag, url)
    assert (code, "hush" in f"{result.output}{result.exception}", list(tmp_path.iterdir())) == (2, False, [])
