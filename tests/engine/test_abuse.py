"""The server's limits, its key, and clients that misbehave."""

import asyncio
import contextlib
import gzip
import http.client
import json
import os
import socket
from urllib.parse import urlsplit

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from batchscope.engine.server import guards
from batchscope.records.json_shape import json_shape
from benchmarks import soak
from tests.engine.clients import COMPLETIONS, LONG, TRITON, connect, open_stream, post_and_hold
from tests.support import in_process
from tests.support.processes import diagnose, diagnose_json, serve, wait_until

KEY = {"Authorization": "Bearer sk-right"}
SHORT = {"prompt": [10], "max_tokens": 1}


@pytest.fixture(scope="module")
def server():
    with serve("--device", "sim", "--grpc-port", 0, "--max-open-requests", 3) as server:
        yield server


@pytest.fixture
def impatient(virtual_clock):
    with in_process.serve("--device", "sim", "--client-timeout", 1) as server:
        yield server


def ask(server, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)) as link:
        link.request("GET" if body is None else "POST", path, body, headers or {})
        reply = link.getresponse()
        return reply.status, reply.read().decode(), reply.headers


def nested(depth):
    return b'{"prompt": "[[[\\"{", "max_tokens": 1, "user": %b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1))


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"{", {"Content-Length": str(17 << 20)}, 413, "over 16 MiB"),  # refused before it is sent
        (gzip.compress(b" " * (17 << 20)), {"Content-Encoding": "gzip"}, 413, "over 16 MiB"),
        (b"not gzip", {"Content-Encoding": "gzip"}, 400, "gzip"),
        (nested(64), {}, 200, "choices"),
        (nested(65), {}, 400, "nested more than 64 deep"),
        (nested(1_000_000), {}, 400, "nested more than 64 deep"),
        (b'{"prompt": [%b[]]}' % (b"[]," * 200_000), {}, 400, "values, and the model's context 131072"),
        (json.dumps({"prompt": "a," * 200_000, "max_tokens": 1}), {}, 200, "choices"),
    ],
    ids=range(8),
)
def test_each_limit_on_a_body(server, body, headers, status, words):
    answer = ask(server, COMPLETIONS, body, headers)
    assert (answer[0], words in answer[1]) == (status, True)


def test_a_body_must_come_in_time(impatient):
    status, text, _ = ask(impatient, COMPLETIONS, b"{", {"Content-Length": "2"})
    assert (status, "over 1 s to send" in text) == (408, True)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (b"1", (0, 1)),
        (b'{"a": [1, 2, {"b": "]]],{"}]}', (3, 6)),
        (b'["\\\\", ["\\"[["]]', (2, 4)),
        (b'["%b", [[]]]' % (b"[" * (3 << 20)), (3, 5)),
    ],
    ids=range(4),
)
def test_a_json_texts_shape_leaves_out_its_strings(text, shape):
    assert json_shape(text) == shape


def test_a_full_server_answers_429_until_a_request_ends(server):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(post_and_hold(server, {"prompt": [1], "max_tokens": LONG}))
        wait_until(lambda: server.metric("active_requests") == 3)
        status, text, headers = ask(server, COMPLETIONS, json.dumps(SHORT))
        assert (status, "at most 3 open requests" in text, headers["Retry-After"]) == (429, True, "1")
        assert server.call("/health")[0] == 200
        with open_stream(server) as stream:
            stream.send()
            assert "at most 3 open requests" in str(stream.receive())
    wait_until(lambda: server.metric("active_requests") == 0)
    assert server.call(COMPLETIONS, SHORT)[0] == 200


def test_a_budget_is_returned_after_an_error_and_not_taken_by_a_refusal():
    budget = guards.Budget(10, "tokens")
    with pytest.raises(guards.Overloaded, match="at most 10 tokens"), budget.holding(6), budget.holding(5):
        pass
    assert budget.used == 0


@contextlib.contextmanager
def unread_grpc_stream(server):
    request = service_pb2.ModelInferRequest(model_name="ensemble")
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1, 1], contents={"bytes_contents": [b"a"]})
    request.inputs.add(
        name="max_tokens", datatype="INT32", shape=[1, 1], contents={"int_contents": [131_000]}
    )
    request.inputs.add(name="stream", datatype="BOOL", shape=[1, 1], contents={"bool_contents": [True]})
    # Probing would widen the window until the client's own buffer held the reply.
    with grpc.insecure_channel(urlsplit(server.grpc_url).netloc, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        yield
        with pytest.raises(grpc.RpcError, match="too slowly"):
            list(call)


def unread_http_stream(server):
    return post_and_hold(server, {"prompt": [1], "max_tokens": 131_000, "stream": True})


@pytest.mark.parametrize("unread_stream", [unread_http_stream, unread_grpc_stream])
def test_a_client_that_does_not_read_is_dropped_and_holds_nobody_up(tmp_path, unread_stream):
    (profile := tmp_path / "quick.yaml").write_text(
        "{format_version: 1, device: quick, model: llama-3.1-8b, memory_gib: 80, runtime_gib: 1, steps: ["
        "{requests: 1, new_tokens: 1, context: 1, ms: 0.01}, "
        "{requests: 9, new_tokens: 1, context: 1, ms: 0.01}]}"
    )
    flags = ("--device", "sim", "--profile", profile, "--client-timeout", 0.5, "--no-prefix-cache")
    with serve(*flags, "--grpc-port", 0) as server, unread_stream(server):
        while not server.metric("requests_total", outcome="abort"):
            # In one write, so that this client cannot be too slow in its turn.
            with post_and_hold(server, SHORT) as link, http.client.HTTPResponse(link) as reply:
                reply.begin()
                assert json.load(reply)["choices"][0]["text"] == " t11"
            assert server.metric("generated_tokens_total") < 131_000
        wait_until(lambda: server.metric("kv_blocks_used") == 0)


def test_idle_connections_are_closed_and_a_waiting_request_is_not(impatient):
    address, head = urlsplit(impatient.url), b"GET /health HTTP/1.1\r\nHost: x\r\n"
    with contextlib.ExitStack() as stack:
        stack.enter_context(post_and_hold(impatient, {"prompt": [1], "max_tokens": LONG}))
        wait_until(lambda: impatient.metric("active_requests") == 1)
        links = [
            stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=30))
            for _ in range(3)
        ]
        for link, sent in zip(links, (b"", head, head + b"\r\n"), strict=True):
            link.sendall(sent)
        replies = [stack.enter_context(link.makefile("rb")).read() for link in links]  # to the end
        assert [reply[:12] for reply in replies] == [b"", b"", b"HTTP/1.1 200"]
        assert impatient.metric("active_requests") == 1
    wait_until(lambda: impatient.metric("active_requests") == 0)


def test_idle_grpc_connections_are_closed_and_a_client_goes_on():
    states = []
    with (
        serve("--device", "sim", "--grpc-port", 0, "--client-timeout", 1) as server,
        socket.create_connection(("127.0.0.1", urlsplit(server.grpc_url).port), timeout=30) as silent,
        silent.makefile("rb") as reply,
        grpc.insecure_channel(urlsplit(server.grpc_url).netloc) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live
        channel.subscribe(states.append)
        wait_until(lambda: grpc.ChannelConnectivity.IDLE in states)
        channel.unsubscribe(states.append)
        reply.read()  # to the end
        assert stub.ServerLive(service_pb2.ServerLiveRequest()).live


def test_a_short_soak_returns_every_block_and_logs_nothing():
    with serve("--device", "sim", "--max-kv-tokens", 8192, "--policy", "max_utilization") as server:
        outcomes = asyncio.run(soak.abuse(server.url, 1000, seed=0))
        assert set(outcomes) == {"good", "left", "bad", "half sent", "too large", "not HTTP"}
        wait_until(lambda: not soak.held(server.url))
        assert server.metric("requests_total", outcome="abort") > 0
        server.process.terminate()
        assert server.process.stderr.read() == ""


def test_a_key_guards_all_but_health(tmp_path):
    with serve("--device", "sim", "--grpc-port", 0, "--api-key", "sk-right") as server:
        posts = (COMPLETIONS, json.dumps(SHORT)), (TRITON, json.dumps({"text_input": "a", "max_tokens": 1}))
        for path, data in (*posts, ("/v1/models", None), ("/metrics", None)):
            tries = ({}, {"Authorization": "Bearer sk-wrong\xe9"}, {"Authorization": "Basic sk-right"}, KEY)
            assert [ask(server, path, data, headers)[0] for headers in tries] == [401, 401, 401, 200]
        assert ask(server, "/health")[0] == 200
        with connect(server) as client, pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.get_model_metadata("ensemble")
        with open_stream(server) as stream:
            assert "API key is missing" in str(stream.receive())
        load = (
            "--url",
            server.grpc_url,
            "--metrics-url",
            server.url,
            "--concurrency",
            1,
            "--requests",
            1,
            "--osl",
            2,
        )
        keyed = os.environ | {"BATCHSCOPE_API_KEY": "sk-right"}
        named = ("--api-key-env", "BATCHSCOPE_API_KEY")
        assert diagnose_json("sweep", *load, *named, cwd=tmp_path, env=keyed)["levels"][0]["completed"] == 1
        assert "Put its key in" in diagnose("analyze", server.url).stderr
        assert diagnose_json("analyze", server.url, *named, env=keyed)["simulated"]
        assert "sk-right" not in server.startup


def test_it_listens_on_loopback_unless_told_otherwise(server):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", urlsplit(server.url).port))
    with serve("--device", "sim", "--host", "127.0.0.2") as other:
        assert (urlsplit(other.url).hostname, other.call("/health")[0]) == ("127.0.0.2", 200)


@pytest.mark.parametrize("flag", ["--api-key", "--host"])
def test_an_empty_key_or_host_opens_nothing(flag):
    done = diagnose("serve", "--device", "sim", flag, "")
    assert (done.returncode, f"{flag} is empty" in done.stderr) == (2, True)


@pytest.fixture
def full_device(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import itertools\n"
        "from batchscope.engine.executors.simulated import SimulatedExecutor as Executor\n"
        "launch, steps = Executor.launch, itertools.count()\n"
        "def failing(self, plan):\n"
        "    if next(steps) == 1:\n"
        "        raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB.')\n"
        "    return launch(self, plan)\n"
        "Executor.launch = failing\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.parametrize("command", [["bench"], ["tune", "--max-num-tokens", "64,128"]])
def test_running_out_of_memory_in_the_commands_own_process_is_named(full_device, tmp_path, command):
    done = diagnose(*command, "--device", "sim", "--requests", 20, cwd=tmp_path)
    assert (done.returncode, "ran out of memory" in done.stderr) == (3, True)
    assert "Traceback" not in done.stderr


def test_running_out_of_memory_fails_open_requests_and_health(full_device):
    with serve("--device", "sim") as server:
        status, body = server.call(COMPLETIONS, {"prompt": [1], "max_tokens": 50})
        assert (status, "ran out of memory" in body["error"]["message"]) == (503, True)
        with contextlib.suppress(OSError):  # it may have stopped listening already
            assert server.call("/health")[0] == 503
        assert (server.process.wait(30), "Traceback" in server.process.stderr.read()) == (3, False)
