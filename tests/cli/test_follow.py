"""`analyze` on inputs that keep giving: a growing file, a pipe and a metrics URL."""

import contextlib
import itertools
import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.lines import vllm_metrics, vllm_run
from tests.support.processes import diagnose, diagnose_json, start

HEALTHY = "\n".join(vllm_run(*[(9, 0, 5)] * 3)) + "\n"
FULL = "\n".join(vllm_run(*[(14, 50, 99)] * 8, start=100)) + "\n"
FOLLOW = ("--follow", "--interval", "0.05")


def following(*arguments):
    return start("analyze", *arguments, *FOLLOW)


def read_until(stream, words):
    assert any(words in line for line in stream), f"{words} never came"


@contextlib.contextmanager
def metrics_server(replies):
    """Gives each (status, body) in turn, and records what it was asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            status, body = next(replies)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def scrapes(running, waiting, usage):
    return ((200, vllm_metrics(running, waiting, usage, tokens=99 * n)) for n in itertools.count())


@pytest.mark.parametrize("change", ["append", "rotate", "truncate"])
def test_a_growing_log_is_reported_as_it_changes_and_summed_up_on_ctrl_c(tmp_path, change):
    path = tmp_path / "server.log"
    path.write_text(HEALTHY + "\n" * 2000)
    with following(path) as process:
        read_until(process.stdout, "healthy")
        if change == "rotate":
            path.rename(tmp_path / "server.log.1")
        with path.open("a" if change == "append" else "w") as file:
            file.write(FULL)
        read_until(process.stdout, "kv_pool_exhausted: 14 of 64")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "lines read 11" in process.stderr.read()


def test_a_pipe_is_followed_to_its_end():
    with following("-", "--json") as process:
        process.stdin.write(HEALTHY)
        process.stdin.flush()
        read_until(process.stderr, "healthy")
        output, _ = process.communicate(FULL)
    assert (process.returncode, json.loads(output)["findings"][0]["cause"]) == (0, "kv_pool_exhausted")


def test_a_gate_ends_the_watch():
    with metrics_server(scrapes(14, 50, 0.99)) as (address, _):
        done = diagnose("analyze", f"http://{address}", *FOLLOW, "--fail-on", "kv_pool_exhausted")
    assert (done.returncode, "--fail-on: found kv_pool_exhausted" in done.stderr) == (1, True)


def test_a_url_is_watched_for_a_time_and_its_secrets_are_not_shown():
    with metrics_server(scrapes(9, 0, 0.1)) as (address, asked):
        done = diagnose("analyze", f"http://me:hush@{address}/?key=hush", *FOLLOW, "--duration", "0.5")
    assert (done.returncode, "hush" in done.stdout + done.stderr) == (0, False)
    assert f"http://{address}/metrics" in done.stdout
    assert set(asked) == {("/metrics?key=hush", "Basic bWU6aHVzaA==")}


def test_a_url_is_read_once_without_follow():
    with metrics_server(scrapes(14, 50, 0.99)) as (address, asked):
        result = diagnose_json("analyze", f"http://{address}/metrics")
    assert (result["findings"][0]["cause"], len(asked)) == ("kv_pool_exhausted", 1)


def test_a_named_pipe_without_a_writer_does_not_outlast_the_duration(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    done = diagnose("analyze", path, *FOLLOW, "--duration", 0.1)
    assert (done.returncode, "lines read 0" in done.stderr) == (2, True)


def test_a_server_that_stops_answering_leaves_what_was_read():
    errors = itertools.cycle([(429, ""), (404, ""), (401, ""), (503, "")])
    replies = itertools.chain(itertools.islice(scrapes(14, 50, 0.99), 3), errors)
    with metrics_server(replies) as (address, _):
        done = diagnose("analyze", f"http://{address}", *FOLLOW, "--json")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["cause"]) == (3, "kv_pool_exhausted")


@pytest.mark.parametrize(
    ("status", "words"), [(501, "needs --metrics"), (302, "answered 302"), (200, "--log-verbose")]
)
def test_a_url_with_no_metrics_exits_2(status, words):
    with metrics_server(itertools.repeat((status, "hello"))) as (address, asked):
        done = diagnose("analyze", f"http://{address}")
    assert (done.returncode, words in done.stderr, len(asked)) == (
        2,
        True,
        2,
    )  # and whether it is a Prometheus
