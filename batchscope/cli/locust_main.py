"""The master and workers of `diagnose sweep --driver locust`. As a library, Locust reads no locust.conf."""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path

import gevent
import gevent.socket
import msgspec
from locust.env import Environment

from batchscope.errors import BatchscopeError, InputError, ServerError, describe
from batchscope.loadgen.drivers.locust_master import LocustDriver, Workers
from batchscope.loadgen.drivers.locust_worker import Worker, let_grpc_yield
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import Scenario
from batchscope.terminal import printable
from batchscope.workflows.locust_launch import SCENARIO_VARIABLE
from batchscope.workflows.session import open_session
from batchscope.workflows.sweep import Levels

_LOOPBACK = "127.0.0.1"
_JOIN_S, _POLL_S = 60, 0.05


def _work(port: int) -> None:
    environment = Environment()
    runner = environment.create_worker_runner(_LOOPBACK, port)
    Worker(environment)
    runner.greenlet.join()


def _lead(scenario: Scenario, run: RunFolder, port: int, num_workers: int) -> None:
    runner = Environment().create_master_runner(_LOOPBACK, port)
    workers = Workers(runner)
    with gevent.Timeout(_JOIN_S, ServerError(f"Locust's workers did not start in {_JOIN_S} s.")):
        while len(workers.alive) < num_workers:
            gevent.sleep(_POLL_S)
    let_grpc_yield(scenario.load)
    with open_session(scenario, run) as session:
        # Python would raise it in whichever greenlet is running.
        gevent.signal_handler(signal.SIGTERM, gevent.getcurrent().throw, SystemExit(1))
        try:
            Levels(session, LocustDriver(workers, session.setup)).run()
        finally:
            runner.quit()


def _exit_with_parent() -> None:
    """`diagnose sweep` holds our stdin open, and the system closes it however that process ends."""
    gevent.socket.wait_read(0)
    os._exit(1)


def main(run: RunFolder, error_file: Path) -> int:
    scenario = msgspec.json.decode(os.environ[SCENARIO_VARIABLE], type=Scenario)
    num_workers = scenario.load.processes or os.cpu_count() or 1
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    is_worker = any(gevent.fork() == 0 for _ in range(num_workers))
    gevent.spawn(_exit_with_parent)
    if is_worker:
        _work(port)
        return 0
    try:
        _lead(scenario, run, port, num_workers)
    except (BatchscopeError, OSError) as error:
        with contextlib.suppress(OSError):
            error_file.write_text(printable(describe(error)))
        return getattr(error, "exit_status", InputError.exit_status)
    return 0


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1])), Path(sys.argv[2])))
