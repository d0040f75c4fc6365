"""The rig itself, with a small server that needs no install."""

import shlex
import sys
from pathlib import Path

import psutil
import pytest

from tests.servers import install, recipes, rig
from tests.support.processes import has_ended

SERVER = """
import http.server, os, socket, time
if worker := os.fork():
    print(os.getpid(), worker, flush=True)
    http.server.test(http.server.SimpleHTTPRequestHandler, port=int(os.environ["PORT"]), bind="127.0.0.1")
time.sleep(200)
"""
WORKER_LISTENS = SERVER.replace("time.sleep", 'held = socket.create_server(("127.0.0.2", 0)); time.sleep')


@pytest.fixture
def small(tmp_path, monkeypatch):
    def prepare(script):
        launch = recipes.Launch(shlex.join([sys.executable, "-Sc", script]), {}, Path(), health="/")
        monkeypatch.setitem(recipes._RECIPES, "small", lambda *_: launch)
        return rig.prepared(recipes.Setup("small"), tmp_path / "server")

    return prepare


def test_a_server_ends_with_its_workers(small):
    with rig.running(small(SERVER)) as server:
        processes = [psutil.Process(int(each)) for each in server.log.read_text().split()[:2]]
        assert processes[1].environ()["DO_NOT_TRACK"] == "1"
    assert all(map(has_ended, processes))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a second loopback address")
def test_a_workers_port_is_checked_too(small, monkeypatch):
    monkeypatch.setattr(rig, "_is_loopback", lambda address: address == "127.0.0.1")
    with pytest.raises(rig.NotOnLoopback, match=r"127\.0\.0\.2"), rig.running(small(WORKER_LISTENS)):
        pass


def test_only_loopback_addresses_pass():
    addresses = ["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::", "192.0.2.1"]
    assert list(map(rig._is_loopback, addresses)) == [True] * 3 + [False] * 3


def test_a_failed_start_quotes_the_log(small):
    with pytest.raises(rig.DidNotStart, match="ZeroDivisionError"), rig.running(small("1 / 0")):
        pass


def test_a_server_that_cannot_be_installed_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(install.Unavailable, match=r"micromamba|Linux on x86-64"):
        install.installed("ollama")
