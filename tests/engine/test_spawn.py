"""The server as a child of a sweep or of Locust."""

import contextlib
import os
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest

from batchscope.engine.server.spawn import spawn_server
from batchscope.errors import InputError
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings
from tests.support.processes import has_ended, wait_until

PATCH = "from gevent import monkey; monkey.patch_all()"
PARENT = """
import sys, time, urllib.request
from batchscope.engine.server.spawn import spawn_server
from batchscope.records.choices import Device
from batchscope.records.settings import EngineSettings

with spawn_server(EngineSettings(device=Device.SIM), sys.argv[1]) as addresses:
    try:
        print("ready", flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        print(urllib.request.urlopen(addresses.url + "/health").status)
"""


@contextlib.contextmanager
def parent_of_a_server(preamble, log_path):
    command = [sys.executable, "-c", preamble + PARENT, log_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as parent:
        try:
            assert parent.stdout.readline() == "ready\n"
            family = psutil.Process(parent.pid).children(recursive=True)
            assert len(family) == 2
            yield parent
            wait_until(lambda: all(map(has_ended, family)))
        finally:
            parent.kill()


def test_the_server_is_ready_inside_the_block_and_gone_after_it(tmp_path):
    with spawn_server(EngineSettings(device=Device.SIM), tmp_path / "steps.jsonl") as addresses:
        assert addresses.grpc_url is None
        with urllib.request.urlopen(addresses.url + "/health") as response:
            assert response.status == 200
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(addresses.url + "/health")


def test_a_bad_setting_is_raised_in_the_parent(tmp_path):
    settings = EngineSettings(device=Device.SIM, profile="missing")
    with pytest.raises(InputError, match="missing"), spawn_server(settings, tmp_path / "steps.jsonl"):
        pass


@pytest.mark.parametrize("preamble", ["", PATCH], ids=["plain", "gevent"])
def test_ctrl_c_reaches_the_parent_alone(tmp_path, preamble):
    with parent_of_a_server(preamble, tmp_path / "steps.jsonl") as parent:
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal sends it
        assert (parent.stdout.readline(), parent.wait(30)) == ("200\n", 0)


@pytest.mark.parametrize("preamble", ["", PATCH], ids=["plain", "gevent"])
def test_the_server_ends_with_a_killed_parent(tmp_path, preamble):
    with parent_of_a_server(preamble, tmp_path / "steps.jsonl") as parent:
        parent.kill()
