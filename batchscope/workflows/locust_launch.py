"""Run a sweep's load from a Locust master and its workers on this machine."""

import os
import socket
import tempfile
from pathlib import Path

import msgspec

from batchscope.children import require_posix, run_child
from batchscope.errors import InputError, ServerError
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import Scenario

SCENARIO_VARIABLE = "BATCHSCOPE_LOCUST_SCENARIO"
_LOCUSTFILE = Path(__file__).parents[1] / "cli" / "locustfile.py"


def run_with_locust(scenario: Scenario, run: RunFolder) -> None:
    require_posix()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "error")
        arguments = [
            *("--locustfile", _LOCUSTFILE, "--for-sweep", report, f"--out={run.path}"),
            *("--headless", "--only-summary", "--skip-log-setup", "--exit-code-on-error", 0),
            *("--processes", scenario.load.processes or os.cpu_count() or 1),
            *("--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port),
        ]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
        # Headers may hold keys, which belong in no file and on no command line.
        variables[SCENARIO_VARIABLE] = msgspec.json.encode(scenario).decode()
        with run_child("batchscope.cli.locust_main", *map(str, arguments), env=variables) as master:
            status = master.wait()
        if report.exists():
            message = report.read_text() or "Locust could not write its error: the disk may be full."
            raise (InputError if status == InputError.exit_status else ServerError)(message)
    if status or not run.read_levels():
        raise ServerError(f"Locust ended with status {status} before the sweep did.")
