"""Run `diagnose` as a user does."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked import Forked

COMMAND = [sys.executable, "-m", "batchscope"]
_TIMEOUT_S = 280
_READ_AT_START = {name: os.environ.get(name) for name in ("PYTHONPATH", "PYTHONIOENCODING")}


def overridden(usual, flags):
    """The usual flags with their values, less those that `flags` gives again."""
    kept, is_kept = [], True
    for word in usual:
        is_kept = word not in flags if str(word).startswith("--") else is_kept
        kept += [word] * is_kept
    return list(map(str, (*kept, *flags)))


@contextlib.contextmanager
def start(*arguments, **options):
    """Gives the process, and kills it if it outlasts the block. The options are `Forked`'s."""
    arguments, variables = list(map(str, arguments)), options.get("env", os.environ)
    if all(variables.get(name) == value for name, value in _READ_AT_START.items()):
        process = Forked(arguments, **options)
    else:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([*COMMAND, *arguments], text=True, **pipes, **options)
    with process:
        try:
            yield process
        finally:
            process.kill()


def diagnose(*arguments, input=None, **options):
    with start(*arguments, **options) as process:
        outputs = process.communicate(input, _TIMEOUT_S)
    return subprocess.CompletedProcess(process.args, process.returncode, *outputs)


def diagnose_json(*arguments, **options):
    done = diagnose(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


@dataclass
class Server:
    process: Forked | subprocess.Popen | None
    url: str
    startup: str
    grpc_url: str | None = None

    def open(self, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return urllib.request.urlopen(urllib.request.Request(self.url + path, data), timeout=120)
        except urllib.error.HTTPError as response:
            return response

    def call(self, path, body=None):
        with self.open(path, body) as response:
            return response.status, json.load(response)

    def events(self, path, body):
        with self.open(path, body) as response:
            assert response.headers["Content-Type"] == "text/event-stream"
            payloads = [line[6:].strip() for line in response if line.startswith(b"data: ")]
        return ["[DONE]" if payload == b"[DONE]" else json.loads(payload) for payload in payloads]

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"batchscope_{name}" and labels.items() <= sample.labels.items()
        )
        return value


@contextlib.contextmanager
def serve(*flags):
    with start("serve", "--port", 0, *flags) as process:
        try:
            startup = ""
            while not (ready := re.search(r"Serving .* at (http://\S+)(?: and (grpc://\S+))?", startup)):
                line = process.stderr.readline()
                assert line, startup
                startup += line
            yield Server(process, ready[1], startup, ready[2])
        finally:
            process.terminate()
            process.communicate(timeout=_TIMEOUT_S)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # a container may have nothing to reap orphans
    except psutil.NoSuchProcess:
        return True
