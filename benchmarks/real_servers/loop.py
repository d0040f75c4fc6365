"""Start a server with a fault, sweep it, apply the first fix literally, restart it, and sweep it again."""

import os
import tempfile
from pathlib import Path

from msgspec import structs

from batchscope.records.finding import Change
from benchmarks.real_servers.measure import Measured, ServedNothing, anonymous, measure
from benchmarks.real_servers.recording import Attempt, Case, Recording, Store
from benchmarks.real_servers.score import answers
from tests.servers.install import VERSIONS
from tests.servers.recipes import Setup, UnknownSetting
from tests.servers.rig import DidNotStart, prepared, running

_KEPT_ERROR_CHARACTERS = 600


def close_the_loop(case: Case, store: Store) -> None:
    """What the store holds is not measured again, so after a cause changes only its new advice is."""
    if case.name not in store.names() or store.read(case.name).case != case:
        measured, server = _run(case, case.setup), case.setup.server
        store.write_evidence(case.name, measured.evidence)
        measured_on = f"{server} {VERSIONS[server]}, on {os.cpu_count()} cores"
        store.write(Recording(case=case, measured_on=measured_on, figures=measured.figures))
    for answer in list(answers(store, case.name)):  # the sweep's comes first, and has the launch command
        if answer.finding and answer.finding.change:
            _try(store, case, answer.finding.change, answer.finding.command)
    recording = store.read(case.name)
    if case.cure and not any(each.helps(recording.figures) for each in recording.attempts):
        _try(store, case, case.cure, None)


def _try(store: Store, case: Case, change: Change, command: str | None) -> None:
    recording = store.read(case.name)
    if recording.attempt_of(change):
        return
    try:
        attempt = Attempt(change=change, figures=_run(case, case.setup.changed(change), command).figures)
    except (UnknownSetting, DidNotStart, ServedNothing) as error:
        attempt = Attempt(change=change, error=str(error)[-_KEPT_ERROR_CHARACTERS:])
    store.write(structs.replace(recording, attempts=[*recording.attempts, attempt]))


def _run(case: Case, setup: Setup, command: str | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        server = prepared(setup, Path(scratch, "server"))
        if command:
            server.script.write_text(command + "\n")
        try:
            with running(server):
                return measure(server, case, server.log.read_bytes())
        except (DidNotStart, ServedNothing) as error:
            raise type(error)(anonymous(str(error).encode(), server).decode()) from None
