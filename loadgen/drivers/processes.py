"""The default driver: one event loop, or one in each of several child processes."""

import contextlib
import os
import secrets
import socket
import tempfile
import time
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import psutil
from msgspec import structs

from batchscope.children import require_posix, run_child
from batchscope.errors import BatchscopeError, ServerError
from batchscope.loadgen.drivers.asyncio_driver import run_level
from batchscope.loadgen.drivers.progress import OnRecord, merge_audits
from batchscope.loadgen.drivers.requester import Requester, Setup
from batchscope.records.load import Audit, Plan
from batchscope.runtime import now_s
from batchscope.terminal import stderr_for_child

_GROWTH = 4  # a process that is fully busy does not show by how much it falls short
_LEAD_S = 0.01  # for the start to reach every process


class ProcessDriver(contextlib.ExitStack):
    def __init__(self, setup: Setup, requester: Requester) -> None:
        super().__init__()
        self._setup, self._requester = setup, requester
        self._links: list[Connection] = []

    def run(self, plan: Plan, on_record: OnRecord) -> Audit:
        load = self._setup.load
        if (load.processes or 1) > 1 and not self._links:
            self._start(load.processes or 1)
        if not self._links:
            return run_level(self._requester, plan, on_record)
        links = self._links[: plan.concurrency][: load.max_connections]
        for part, link in enumerate(links):
            _send(link, structs.replace(plan, part=part, parts=len(links)))
        for link in links:
            _receive(link)  # it has connected to the server
        start_s, audits = now_s() + _LEAD_S, list[Audit]()
        for link in links:
            _send(link, start_s)
        while links:
            for link in cast(list[Connection], wait(links)):
                if isinstance(message := _receive(link), Audit):
                    audits.append(message)
                    links.remove(link)
                else:
                    for record in message:
                        on_record(record)
        return merge_audits(audits)

    def spread(self) -> int | None:
        load, now = self._setup.load, max(1, len(self._links))
        more = min(_GROWTH * now, _usable_cores())
        if load.processes or more <= now or os.name != "posix":
            return None
        if not load.reuse_prompts:  # new processes would make the same prompts again, which a cache holds
            self._setup = structs.replace(self._setup, prompt_seed=secrets.randbits(48))
        self._start(more)
        return more

    def _start(self, count: int) -> None:
        require_posix("--processes")
        self.close()
        with tempfile.TemporaryFile() as heard:
            heard.truncate(8)  # for one float
            self._links = [self._start_one(heard.fileno()) for _ in range(count)]
        epoch_s, dataset = now_s() - time.perf_counter(), self._requester.workload.dataset
        for lane, link in enumerate(self._links):
            _send(link, (epoch_s, (self._setup, lane, count, dataset)))

    def _start_one(self, heard_file: int) -> Connection:
        ours, theirs = socket.socketpair()
        link = self.enter_context(Connection(ours.detach()))
        with theirs:
            files = theirs.fileno(), heard_file
            module, stderr = f"{__package__}.process_main", self.enter_context(stderr_for_child())
            self.enter_context(run_child(module, *map(str, files), pass_fds=files, stderr=stderr))
        return link


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _send(link: Connection, message: object) -> None:
    with contextlib.suppress(ConnectionError):  # the next answer that is waited for says why
        link.send(message)


def _receive(link: Connection) -> Any:
    try:
        message = link.recv()
    except (EOFError, ConnectionError):
        raise ServerError(
            "One of the processes that send the load ended. If memory ran out, give fewer --processes."
        ) from None
    if isinstance(message, BatchscopeError):
        raise message
    return message
