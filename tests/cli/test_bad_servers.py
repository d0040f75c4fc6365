"""Servers that misbehave. Each ends a sweep in bounded time, with the cause and the results so far."""

import asyncio
import contextlib
import json
import os

import pytest
from aiohttp import web
from typer.testing import CliRunner

from batchscope.cli.main import app
from batchscope.errors import ServerError
from batchscope.loadgen.address import Address, parse_url
from batchscope.workflows import server_watch
from tests.support.processes import diagnose
from tests.support.servers import Completions, answering, serving

pytestmark = pytest.mark.real_time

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

    def __init__(self, good, then):
        super().__init__(token_s=0)
        self._good, self._then = good, then

    async def complete(self, request):
        self._good -= 1
        return await (super().complete if self._good >= 0 else self._then)(request)


def sweep(url, tmp_path, *flags):
    result = CliRunner().invoke(app, ["sweep", "--url", url, *LOAD, "--out", str(tmp_path), *map(str, flags)])
    assert result.exception is None or hasattr(result.exception, "exit_status"), result.exception
    return getattr(result.exception, "exit_status", 0), result


FAULTS = {
    "wrong path": (answering(404), 2, "Check --model, and the path in --url"),
    "wrong model": (answering(400, b'{"error": "no model m"}'), 2, "HTTP 400: no model m"),
    "wrong key": (answering(401), 2, "Put the key in BATCHSCOPE_API_KEY"),
    "429": (answering(429), 3, "limits its load"),
    "hang before": (answering(delay_s=999), 3, "sent nothing to any client for 0.3 s"),
    "hang after headers": (streaming(then="hang"), 3, "sent nothing to any client for 0.3 s"),
    "hang in mid-stream": (streaming(EVENT, then="hang"), 3, "sent nothing to any client for 0.3 s"),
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
    assert (code, [level["completed"] for level in printed["levels"]]) == (status, [6])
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


def test_comments_that_keep_a_stream_alive_end_at_the_timeout(tmp_path):
    with serving(*Turning(0, streaming(b": wait\n\n", then="repeat", pause_s=0.02)).routes) as url:
        code, result = sweep(url, tmp_path, "--timeout", 0.2, "--requests", 1)
    assert (code, "no complete answer in 0.2 s (--timeout)" in str(result.exception)) == (3, True)


@pytest.mark.parametrize("flags", [["--protocol", "triton-grpc"], ["--driver", "locust", "--processes", 1]])
def test_a_hang_over_grpc_and_under_locust(tmp_path, flags):
    done = diagnose(
        "sweep", "--device", "sim", "--stall-after", 2, "--stall-timeout", 0.3, *LOAD, *flags, cwd=tmp_path
    )
    assert (done.returncode, "the server hangs" in done.stderr, "Traceback" in done.stderr) == (
        3,
        True,
        False,
    )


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


@pytest.mark.parametrize("driver", ["asyncio", "locust"])
def test_no_secret_reaches_a_file_or_the_terminal(tmp_path, driver):
    async def repeating(request):  # the message is cut short inside the second copy
        return web.Response(status=500, text=f"{request.headers['Authorization']}{'.' * 455}" * 2)

    (temporary := tmp_path / "tmp").mkdir()
    variables = os.environ | {"BATCHSCOPE_API_KEY": "sk-hush-" + "k" * 20, "TMPDIR": str(temporary)}
    secrets = ["--header", "X-Key: hush-too", "--extra-body", '{"auth": {"api_key": "hush-three"}}']
    with serving(*Turning(6, repeating).routes) as url:
        flags = ["--url", url, *LOAD, *secrets, "--driver", driver]
        done = diagnose("sweep", *flags, cwd=tmp_path, env=variables)
    files = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()).decode("latin-1")
    assert (done.returncode, "Bearer (hidden)" in files) == (3, True)
    assert "hush" not in files + done.stdout + done.stderr


@pytest.mark.parametrize("url", ["http://me:hush@127.0.0.1:1", "http://127.0.0.1:1/v1?key=hush"])
@pytest.mark.parametrize("flag", ["--url", "--metrics-url"])
def test_credentials_in_a_url_are_refused_unseen(tmp_path, flag, url):
    with serving(*Completions().routes) as good:
        code, result = sweep(good, tmp_path, flag, url)
    assert (code, "hush" in f"{result.output}{result.exception}", list(tmp_path.iterdir())) == (2, False, [])
