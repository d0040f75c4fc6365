"""The asyncio driver against scripted servers."""

import asyncio
import socket
import ssl
import threading

import pytest
import trustme
from aiohttp import web

from batchscope.errors import InputError
from batchscope.loadgen.drivers.asyncio_driver import run_level
from batchscope.loadgen.drivers.requester import Requester, Setup
from batchscope.loadgen.target import Target, discover
from batchscope.records.choices import Arrivals, WireProtocol
from batchscope.records.load import Plan
from batchscope.records.settings import LoadSettings
from tests.support.servers import DONE, Completions, answering, serving


def load_url(url, plan, **settings):
    target = Target(base_url=url, protocol=WireProtocol.OPENAI_COMPLETIONS, model="m")
    requester, records = Requester(Setup(LoadSettings(url=url, isl=4, osl=2, **settings), target, 0)), []
    audit = run_level(requester, Plan(level=0, **plan), records.append)
    return records, audit


def load(handler, plan=None, **settings):
    with serving(web.post("/v1/completions", handler)) as url:
        return load_url(url, plan or {"concurrency": 1, "requests": 1}, **settings)[0]


def test_exactly_the_asked_number_of_clients_is_in_flight():
    in_flight, most, all_in, ports = 0, 0, asyncio.Event(), set()

    async def handler(request):
        nonlocal in_flight, most
        in_flight += 1
        most = max(most, in_flight)
        ports.add(request.transport.get_extra_info("peername")[1])
        if in_flight == 150:
            all_in.set()
        await all_in.wait()
        in_flight -= 1
        return web.Response(body=DONE)

    records = load(handler, {"concurrency": 150, "requests": 400})
    assert (most, len(records), {record.failure for record in records}) == (150, 400, {None})
    assert len(ports) < 400  # connections are kept
    assert all(record.output_tokens_estimated and record.input_tokens_estimated for record in records)


async def cut(request):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(b'data: {"choices":[{"text":"a"}]}\n\n')
    request.transport.close()
    return response


async def hang_up(request):
    await asyncio.sleep(1)
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize(
    ("handler", "failure", "words"),
    [
        (answering(400), "refused", "HTTP 400: why"),
        (answering(307, headers={"Location": "/elsewhere"}), "refused", "HTTP 307"),
        (answering(429), "http_error", "HTTP 429: why"),
        (answering(500), "http_error", "HTTP 500: why"),
        (answering(200), "stream_error", "why"),
        (answering(200, b"data: [DONE]\n\n"), "cut_stream", "before its last token"),
        (answering(200, DONE, delay_s=9), "timeout", "in 2 s"),
        (cut, "cut_stream", "closed in mid-reply"),
        (hang_up, "connection", "without an answer"),
    ],
)
def test_failures_are_counted_by_kind_and_not_retried(request, handler, failure, words):
    if takes_time := failure in ("timeout", "connection"):
        request.getfixturevalue("virtual_clock")
    calls = []

    async def counted(request):
        calls.append(request)
        return await handler(request)

    (record,) = load(counted, timeout_s=2 if takes_time else 200)
    assert (record.failure, words in record.error, len(calls)) == (failure, True, 1)


def raw_server(reply):
    """Answers one request a connection with these bytes, and closes it."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection:
                if connection.recv(65536):
                    connection.sendall(reply)

    threading.Thread(target=serve, daemon=True).start()
    return listener


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(DONE), DONE), None),  # as llama.cpp closes
        (b"HTTP/1.0 200 OK\r\n\r\n" + DONE, None),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + DONE, None),
        (b"SSH-2.0-OpenSSH\r\n", "stream_error"),
    ],
)
def test_servers_that_close_each_connection(virtual_clock, reply, failure):
    with raw_server(reply) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        records, _ = load_url(url, {"concurrency": 1, "requests": 6})
    # Only the first reuse can meet a closing connection.
    assert [record.failure for record in records][2:] == [failure] * 4
    assert sum(record.resent for record in records) <= 1


def test_a_duration_bounds_an_unlimited_level(virtual_clock):
    records = load(answering(200, DONE, delay_s=0.01), {"concurrency": 2, "duration_s": 0.1})
    assert {record.client for record in records} == {0, 1}
    assert len(records) <= 24


@pytest.mark.parametrize("plan", [{"concurrency": 2}, {"rate": 200}])
def test_a_level_that_only_fails_gives_up(virtual_clock, plan):
    assert len(load(answering(404), plan | {"requests": 10_000})) < 1000


def test_clients_start_in_turn(virtual_clock):
    records = load(
        answering(200, DONE, 0.01), {"concurrency": 3, "requests": 3, "stagger_s": 0.6}, stagger_s=0.6
    )
    starts = sorted(record.start_s for record in records)
    assert starts[2] - starts[0] > 0.3


def test_an_open_loop_counts_from_when_a_request_was_due(virtual_clock):
    with serving(web.post("/v1/completions", answering(200, DONE, 0.1))) as url:
        records, audit = load_url(
            url, {"rate": 100, "requests": 5}, arrivals=Arrivals.CONSTANT, max_connections=1
        )
    assert [record.start_s - records[0].start_s for record in records] == pytest.approx(
        [0, 0.01, 0.02, 0.03, 0.04], abs=0.003
    )
    assert records[-1].send_delay_ms > 300
    assert records[-1].chunks_ms[0] > records[-1].send_delay_ms
    assert audit.connection_limit == 1


def test_keys_headers_and_fields_are_sent_and_a_key_is_not_repeated(monkeypatch):
    monkeypatch.setenv("BATCHSCOPE_API_KEY", "sk-hush-hush")
    monkeypatch.setenv("TEAM", "blue")
    server = Completions()
    keyed = {"api_key_env": "BATCHSCOPE_API_KEY"}
    load(server.complete, **keyed, header=("X-Team: ${TEAM}",), extra_body={"ignore_eos": None, "top_k": 3})
    assert (server.headers[0]["Authorization"], server.headers[0]["X-Team"]) == (
        "Bearer sk-hush-hush",
        "blue",
    )
    assert ("ignore_eos" in server.bodies[0], server.bodies[0]["top_k"]) == (False, 3)
    assert load(answering(401, b"bad key sk-hush-hush"), **keyed)[0].error == "HTTP 401: bad key (hidden)"


@pytest.mark.parametrize("header", ["no colon", "X: a\r\nY: b", "X: ${NOT_SET_ANYWHERE}"])
def test_a_bad_header_is_refused(header):
    with pytest.raises(InputError, match=r"Header 1|NOT_SET_ANYWHERE"):
        load(answering(), header=(header,))


def test_tls_with_ones_own_authority(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    with serving(*Completions().routes, tls=context) as url:
        with pytest.raises(InputError, match=r"not trusted.*--ca-file"):
            discover(url, LoadSettings())
        assert discover(url, LoadSettings(ca_file=ca_file)).model == "m"
        assert load_url(url, {"concurrency": 1, "requests": 1}, ca_file=ca_file)[0][0].output_tokens == 2
        assert load_url(url, {"concurrency": 1, "requests": 1})[0][0].failure == "connection"
