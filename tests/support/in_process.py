"""Run `diagnose` in the test's own process, where it can share a virtual clock with its server.

The engine's front end and core are then threads. Their code, and the sockets between them, are the usual.
"""

import asyncio
import contextlib
import io
import json
import os
import random
import signal
import subprocess
import sys
import threading
import types
from importlib import import_module
from unittest import mock

from batchscope.cli import main
from batchscope.engine.server import app, core_link, core_process
from batchscope.engine.server.spawn import Addresses
from batchscope.records.access import Access
from batchscope.records.choices import LogFormat
from batchscope.runtime import run_network_loop
from batchscope.workflows import session
from tests.support.processes import Server
from tests.support.virtual_time import virtual_time


def diagnose(*arguments, cwd="."):
    arguments, status = list(map(str, arguments)), 0
    with (
        contextlib.chdir(cwd),
        mock.patch.object(sys, "argv", ["diagnose", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main.main()
        except SystemExit as end:
            status = end.code
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def diagnose_json(*arguments, **options):
    done = diagnose(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def on_virtual_clock():
    """Sweeps and servers in this block run on one virtual clock, as does the simulated engine."""
    no_collector = types.SimpleNamespace(collect=bool, freeze=bool)
    same_prompts = types.SimpleNamespace(randbits=random.Random(0).getrandbits)  # at each run of a test
    with (
        mock.patch.multiple(session, spawn_server=_spawn_server, secrets=same_prompts),
        mock.patch.multiple(app, gc=no_collector),
        mock.patch.multiple(core_process, gc=no_collector, exit_with_parent=bool),
        mock.patch.multiple(core_link, start_child=_start_core, stop_child=_stop_core),
        virtual_time(),
    ):
        yield


@contextlib.contextmanager
def serve(*flags):
    """`diagnose serve`, on the virtual clock."""

    def run(on_ready):
        def say(line):
            if line.startswith("Serving"):
                on_ready(line.rpartition(" at ")[2])

        with mock.patch.object(import_module("batchscope.cli.serve"), "notify", say):
            main.app(["serve", "--port", "0", *map(str, flags)], standalone_mode=False)

    with _front_end(run) as url:
        yield Server(None, url, "")


@contextlib.contextmanager
def _spawn_server(settings, log_path, *, grpc=False):
    assert not grpc, "gRPC needs the wall clock"

    def run(on_ready):
        run_network_loop(app.serve(settings, Access(), log_path, LogFormat.JSONL, on_ready))

    with _front_end(run) as url:
        yield Addresses(url)


@contextlib.contextmanager
def _front_end(run):
    """Gives the URL that `run` passes to its argument."""
    settled, urls, errors = threading.Event(), [], []

    def on_ready(url, *_):
        urls.append(url)
        settled.set()

    def work():
        try:
            run(on_ready)
        except Exception as error:
            errors.append(error)
        finally:
            settled.set()

    thread = threading.Thread(target=work, daemon=True)
    thread.handlers = {}
    thread.start()
    settled.wait()
    try:
        if urls:
            yield urls[0]
    finally:
        if not errors:
            thread.handlers[signal.SIGTERM]()
        thread.join()
    if errors:
        raise errors[0]


async def _start_core(module, descriptor, settings_json, **_):
    arguments = str(os.dup(int(descriptor))), settings_json
    thread = threading.Thread(target=core_process.main, args=arguments, daemon=True)
    thread.start()
    return thread


async def _stop_core(thread):
    """It ends when it finds its link closed."""
    while not thread.has_run:
        await asyncio.sleep(0.01)
