"""Trials on a user's server: start it, wait for its health, load it, stop it."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from msgspec import structs

from batchscope.analysis.evidence.input_file import read_input_file
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import Address
from batchscope.loadgen.target import discover, split_url
from batchscope.records import stored
from batchscope.records.run_folder import RunFolder
from batchscope.records.settings import LoadSettings, Scenario
from batchscope.records.tune import Outcome, Trial, Tuned
from batchscope.workflows.resume import refuse_other_server
from batchscope.workflows.session import AllRefused
from batchscope.workflows.sweep import sweep
from batchscope.workflows.tuning import process_group
from batchscope.workflows.tuning.launch_command import PORT, LaunchCommand
from batchscope.workflows.tuning.server_output import ServerOutput, secrets_of

_POLL_S = 0.2
_HEALTH_PATHS = ("/health", "/v2/health/ready", "/v1/models")
_MOST_QUOTED = 300
_LONGEST_NAME = 100
_NO_MEMORY = re.compile(
    r"out ?of ?memory|No room for a KV pool|No available memory|not enough (gpu )?memory|failed to allocate|"
    r"larger than the available KV cache memory|std::bad_alloc",
    re.IGNORECASE,
)
# Servers give advice on memory, and recover from failed allocations, in starts that go well.
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARN(ING)?)\b|^[IW]\d{4} |\[[DIW]\]")
_LEVEL_CHARACTERS = 80  # of a line, within which its level stands


class LaunchedTrials:
    def __init__(self, command: LaunchCommand, load: LoadSettings, folder: Path, timeout_s: float) -> None:
        if os.name != "posix":
            raise InputError("--launch needs Linux or macOS. On Windows, use WSL.")
        self._command, self._load, self._folder, self._timeout_s = command, load, folder, timeout_s

    def run(self, settings: Tuned) -> Trial:
        return self._run(settings, self._load, self._folder)

    def repeat(self, earlier: Trial) -> Trial:
        with tempfile.TemporaryDirectory() as scratch:
            again = self._run(
                earlier.settings, structs.replace(self._load, requests=earlier.sent), Path(scratch)
            )
            folders = (self._folder, earlier), (Path(scratch), again)
            runs = [RunFolder(within / (trial.folder or "") / "run") for within, trial in folders]
            if all(run.exists() for run in runs):
                refuse_other_server(self._folder, runs[0].read_manifest(), runs[1].read_manifest())
            return again

    def _run(self, settings: Tuned, load: LoadSettings, within: Path) -> Trial:
        port = None if load.url else _free_port()
        load = structs.replace(load, url=load.url or f"http://127.0.0.1:{port}")
        assert load.url
        address = Address.of(split_url(load.url)[0], load)
        if _is_listening(address):
            raise InputError(
                f"Something already listens at {address.url}. Stop it: each trial starts its own."
            )
        name = re.sub(
            r"[^\w.-]+", "_", "-".join(["trial", *map(str, settings.given.values())]), flags=re.ASCII
        )
        folder = stored.unused(within / name[:_LONGEST_NAME])
        folder.mkdir()
        log_path = folder / "server.log"
        output = ServerOutput(log_path, secrets_of(self._command, address.secrets))
        try:
            with output.recording() as descriptor, contextlib.ExitStack() as stack:
                stack.callback(_wait_for_port, address)
                words = self._command.filled(settings.given | {PORT: port})
                server = stack.enter_context(process_group.running(words, descriptor))
                self._wait_for_health(server, address, load)
                if load.server_log is None and read_input_file(log_path).logs:
                    load = structs.replace(load, server_log=str(log_path))
                analysis = sweep(Scenario(load=load), folder / "run", is_trial=True).analysis
        except (ServerError, AllRefused) as error:
            outcome, reason = _explain(error, output)
            trial = Trial.unmeasured(settings, outcome, reason, load, simulated=False)
            return structs.replace(trial, folder=folder.name)
        assert analysis.levels
        return Trial.of(analysis.levels[0], settings, analysis.findings[0], folder=folder.name)

    def _wait_for_health(
        self, server: "subprocess.Popen[bytes]", address: Address, load: LoadSettings
    ) -> None:
        deadline_s = time.monotonic() + self._timeout_s
        while not _is_healthy(address, load):
            if (status := server.poll()) is not None:
                hint = " It must stay in the foreground." * (status == 0)
                raise ServerError(f"The server exited with status {status} before it was healthy.{hint}")
            if time.monotonic() > deadline_s:
                raise ServerError(
                    f"{address.url} was not healthy after --launch-timeout, {self._timeout_s:g} s."
                )
            time.sleep(_POLL_S)


def _wait_for_port(address: Address) -> None:
    """A container outlives its client, and the next trial needs the port and the device's memory."""
    deadline_s = time.monotonic() + process_group.GRACE_S
    while _is_listening(address) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)


def _is_healthy(address: Address, load: LoadSettings) -> bool:
    try:
        if address.parts.scheme.startswith("grpc"):
            discover(load.url or "", load)
            return True
        # The first route that it has decides. One that wants a key has a server behind it too.
        statuses = (address.get(path)[0] for path in _HEALTH_PATHS)
        return next((status for status in statuses if status != 404), 200) in (200, 401, 403)
    except ServerError:
        return False


def _is_listening(address: Address) -> bool:
    try:
        socket.create_connection((address.host, address.port), timeout=2).close()
    except OSError:
        return False
    return True


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _explain(error: Exception, output: ServerOutput) -> tuple[Outcome, str]:
    if isinstance(error, AllRefused):
        return Outcome.REFUSED, str(error)
    lines = [part.strip() for line in list(output.last_lines) for part in line.splitlines() if part.strip()]
    errors = (line for line in reversed(lines) if not _HARMLESS.search(line[:_LEVEL_CHARACTERS]))
    if found := next(filter(_NO_MEMORY.search, errors), None):
        return Outcome.DOES_NOT_FIT, output.secrets.hide(found)[:_MOST_QUOTED]
    last = f" Its log ends: {output.secrets.hide(lines[-1])[:_MOST_QUOTED]}" if lines else ""
    return Outcome.FAILED, f"{error}{last}"
