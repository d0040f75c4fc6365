"""Run a sweep's load from a Locust master and its workers on this machine."""

import os
import socket
import tempfile
from pathlib import Path

import msgspec

from batchscope.engine.server.child import require_posix, run_child
from batchscope.errors import InputError, ServerError
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import Scenario
from batchscope.workflows.session import Sweep, abandon, conclude

_LOCUSTFILE = Path(__file__).parents[1] / "cli" / "locustfile.py"


def sweep_with_locust(scenario: Scenario, out: Path | None) -> Sweep:
    require_posix()
    run = RunFolder.create(out)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    try:
        with tempfile.TemporaryDirectory() as folder:
            # Headers may hold keys, and a command line is there for any user to read.
            (path := Path(folder, "scenario.json")).write_bytes(msgspec.json.encode(scenario))
            arguments = [
                *("--locustfile", _LOCUSTFILE, "--for-sweep", path, f"--out={run.path}"),
                *("--headless", "--only-summary", "--skip-log-setup", "--exit-code-on-error", 0),
                *("--processes", scenario.load.processes or os.cpu_count() or 1),
                *("--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--master-port", port),
            ]
            with run_child("locust", *map(str, arguments)) as master:
                status = master.wait()
            if (report := path.with_name("error")).exists():
                raise (InputError if status == InputError.exit_status else ServerError)(report.read_text())
        if status or not run.read_levels():
            raise ServerError(f"Locust ended with status {status} before the sweep did.")
    except BaseException:
        abandon(run)
        raise
    return conclude(run)
