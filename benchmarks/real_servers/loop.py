"""Start a server with a fault, sweep it, apply the first fix literally, restart it, and sweep it again."""

import os
import tempfile
from pathlib import Path

from msgspec import structs

from batchscope.records.finding import Change
from benchmarks.real_servers.measure import Measured, ServedNothing, anonymous, measure, measure_fleet
from benchmarks.real_servers.recording import Attempt, Case, Recording, Store
from benchmarks.real_servers.score import Answer, answers
from tests.servers.fleet import running_fleet
from tests.servers.install import VERSIONS, Unavailable
from tests.servers.recipes import UnknownSetting
from tests.servers.rig import DidNotStart, prepared, running

_KEPT_ERROR_CHARACTERS = 600


def close_the_loop(case: Case, store: Store) -> None:
    """What the store holds is not measured again, so after a cause changes only its new advice is."""
    if case.name not in store.names() or store.read(case.name).case != case:
        if case.dataset and not case.dataset.exists():
            raise Unavailable(f"there is no {case.dataset}")
        measured = _run(case, Change())
        store.write_evidence(case.name, measured.evidence)
        servers = dict.fromkeys(each.server for each in (*case.replicas, case.setup))
        measured_on = f"{', '.join(f'{x} {VERSIONS[x]}' for x in servers)}, on {os.cpu_count()} cores"
        store.write(
            Recording(case=case, measured_on=measured_on, figures=measured.figures, ports=measured.ports)
        )
        if live := measured.from_prometheus:
            print(Answer(store.read(case.name), "Prometheus, live", live), flush=True)
    if case.crosses_cliff:
        return
    for answer in list(answers(store, case.name)):  # the sweep's comes first, and has the launch command
        if answer.finding and answer.finding.change:
            _try(store, case, answer.finding.change, answer.finding.command)
    recording = store.read(case.name)
    if case.cure and (case.replicas or not any(each.helps(recording.figures) for each in recording.attempts)):
        _try(store, case, case.cure, None)


def _try(store: Store, case: Case, change: Change, command: str | None) -> None:
    recording = store.read(case.name)
    if recording.attempt_of(change):
        return
    try:
        attempt = Attempt(change=change, figures=_run(case, change, command).figures)
    except (UnknownSetting, DidNotStart, ServedNothing) as error:
        attempt = Attempt(change=change, error=str(error)[-_KEPT_ERROR_CHARACTERS:])
    store.write(structs.replace(recording, attempts=[*recording.attempts, attempt]))


def _run(case: Case, change: Change, command: str | None = None) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        if case.replicas:
            return _run_fleet(case, change, Path(scratch))
        server = prepared(case.setup.changed(change), Path(scratch, "server"))
        if command:
            server.script.write_text(command + "\n")
        try:
            with running(server):
                return measure(server, case, server.log.read_bytes())
        except (DidNotStart, ServedNothing) as error:
            raise type(error)(anonymous(str(error).encode(), server).decode()) from None


def _run_fleet(case: Case, change: Change, folder: Path) -> Measured:
    is_routers = change.where is not None or (case.at_fault is None and change == case.cure)
    replicas = [
        x.changed(change) if case.at_fault in (n, None) and not is_routers else x
        for n, x in enumerate(case.replicas)
    ]
    with running_fleet(case.setup.changed(change) if is_routers else case.setup, replicas, folder) as fleet:
        return measure_fleet(fleet, case)
