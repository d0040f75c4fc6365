"""Run a sweep's load from a Locust master and its workers on this machine."""

import os
import tempfile
from pathlib import Path

import msgspec

from batchscope.children import require_posix, run_child
from batchscope.errors import InputError, ServerError
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import Scenario

SCENARIO_VARIABLE = "BATCHSCOPE_LOCUST_SCENARIO"


def run_with_locust(scenario: Scenario, run: RunFolder) -> None:
    require_posix("--driver locust")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "error")
        variables = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
        # Headers may hold keys, which belong in no file and on no command line.
        variables[SCENARIO_VARIABLE] = msgspec.json.encode(scenario).decode()
        with run_child("batchscope.cli.locust_main", str(run.path), str(report), env=variables) as master:
            status = master.wait()
        if report.exists():
            message = report.read_text() or "Locust could not write its error: the disk may be full."
            raise (InputError if status == InputError.exit_status else ServerError)(message)
    if status or not run.read_levels():
        raise ServerError(f"Locust ended with status {status} before the sweep did.")
