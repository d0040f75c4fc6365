"""The driver against a scripted server on loopback."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from batchscope.errors import InputError, ServerError
from batchscope.loadgen.driver import ClosedLoop, open_session
from batchscope.loadgen.prompts import Prompts
from batchscope.loadgen.target import discover

DONE = b'data: {"choices":[{"text":"a","finish_reason":"length"}]}\n\n'


def against(routes, use, timeout_s=30):
    async def main():
        app = web.Application()
        app.add_routes(routes)
        async with LoopbackServer(app, host="127.0.0.1") as server, open_session(timeout_s) as session:
            return await use(session, str(server.make_url("")))

    return asyncio.run(main())


def load(handler, timeout_s=30, **shape):
    async def use(session, url):
        target = await discover(session, url + "/v1/completions", None, "m")
        loop = ClosedLoop(session, target, Prompts(4, 0))
        return await loop.run(level=0, max_tokens=1, on_record=lambda _: None, **shape)

    return against([web.post("/v1/completions", handler)], use, timeout_s)


def test_exactly_the_asked_number_of_clients_is_in_flight():
    in_flight, most, all_in = 0, 0, asyncio.Event()

    async def handler(request):
        nonlocal in_flight, most
        in_flight += 1
        most = max(most, in_flight)
        if in_flight == 150:  # above aiohttp's default limit of 100 connections
            all_in.set()
        await all_in.wait()
        in_flight -= 1
        return web.Response(body=DONE)

    records = load(handler, concurrency=150, requests=400)
    assert (most, len(records), {record.failure for record in records}) == (150, 400, {None})
    assert all(record.output_tokens_estimated for record in records)


async def cut(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b'data: {"choices":[{"text":"a"}]}\n\n')
    request.transport.close()
    return response


def answering(status, body=b'{"error":"why"}', delay_s=0, **more):
    async def handler(request):
        await asyncio.sleep(delay_s)
        return web.Response(status=status, body=body, **more)

    return handler


@pytest.mark.parametrize(
    ("handler", "failure", "words"),
    [
        (answering(400), "refused", "HTTP 400: why"),
        (answering(307, headers={"Location": "/elsewhere"}), "refused", "HTTP 307"),
        (answering(429), "http_error", "HTTP 429: why"),
        (answering(500), "http_error", "HTTP 500: why"),
        (answering(200), "stream_error", "without a finish_reason"),
        (answering(200, DONE, delay_s=3), "timeout", "in 1 s"),
        (cut, "connection", "closed in mid-stream"),
    ],
)
def test_failures_are_counted_by_kind(handler, failure, words):
    (record,) = load(handler, timeout_s=1, concurrency=1, requests=1)
    assert (record.failure, words in record.error) == (failure, True)


def test_a_duration_bounds_an_unlimited_level():
    records = load(answering(200, DONE, delay_s=0.01), concurrency=2, duration_s=0.1)
    assert {record.client for record in records} == {0, 1}
    assert len(records) <= 24


def test_a_level_that_only_fails_gives_up():
    assert len(load(answering(404), concurrency=2, requests=1000)) < 10


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/models", b'{"data":[{"id":"llama"}]}', ("openai-completions", "llama")),
        ("/v2/health/ready", b"", ("triton-generate", "ensemble")),
    ],
)
def test_the_protocol_and_model_are_detected(path, body, expected):
    target = against(
        [web.get(path, answering(200, body))], lambda session, url: discover(session, url, None, None)
    )
    assert (target.protocol, target.model) == expected


def test_an_unknown_server_asks_for_the_protocol():
    with pytest.raises(InputError, match="Give --protocol"):
        against([], lambda session, url: discover(session, url, None, None))


def test_a_gateway_whose_server_is_down_counts_as_unreachable():
    with pytest.raises(ServerError, match="answered 502"):
        against(
            [web.get("/v1/models", answering(502))],
            lambda session, url: discover(session, url + "/v1/completions", None, "m"),
        )
