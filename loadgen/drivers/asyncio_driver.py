"""Run a level from this process, on one event loop."""

import asyncio
from collections.abc import Callable

from batchscope.loadgen.drivers.asyncio_transports import GrpcTransport, HttpTransport
from batchscope.loadgen.drivers.progress import TICK_S, OnRecord, Progress
from batchscope.loadgen.drivers.requester import Requester
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.workloads.clients import Client
from batchscope.records.load import Audit, Plan
from batchscope.runtime import now_s, old_objects_frozen, run_network_loop

_OPEN_LOOP_CONNECTIONS = 16  # made ahead


def run_level(
    requester: Requester, plan: Plan, on_record: OnRecord, start_s: Callable[[], float] = now_s
) -> Audit:
    """`start_s` is asked once the first connections are made."""
    with old_objects_frozen():
        return run_network_loop(_LevelRun(requester, plan, on_record).run(start_s))


class _LevelRun:
    def __init__(self, requester: Requester, plan: Plan, on_record: OnRecord) -> None:
        self._requester, self._plan, self._on_record = requester, plan, on_record
        self._progress = Progress(plan, requester)
        self._connections = asyncio.Semaphore(self._progress.connections)
        self._clients = requester.workload.clients(plan)

    async def run(self, start_s: Callable[[], float]) -> Audit:
        progress, kind = self._progress, GrpcTransport if self._requester.grpc_protocol else HttpTransport
        self._transport = kind(self._requester)
        try:
            await self._transport.prepare(
                min(progress.connections, len(progress.clients) or _OPEN_LOOP_CONNECTIONS)
            )
            progress.begin(start_s())
            watcher = asyncio.create_task(self._watch_loop())
            try:
                await self._start_clients()
            finally:
                watcher.cancel()
            return progress.audit()
        except ExceptionGroup as group:  # such as a full disk
            raise group.exceptions[0] from None
        finally:
            await self._transport.close()

    async def _start_clients(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for client in self._progress.clients:
                for pause_s in self._progress.pauses_s(client):
                    await asyncio.sleep(pause_s)
                tasks.create_task(self._talk(self._clients.numbered(client)))
            if not self._plan.concurrency:
                await self._pace(tasks)

    async def _talk(self, client: Client, due_s: float | None = None) -> None:
        await self._send(client, client.job(), due_s)
        for step in self._progress.later_steps(client):
            await (self._send(client, step, None) if isinstance(step, Job) else asyncio.sleep(step))

    async def _pace(self, tasks: asyncio.TaskGroup) -> None:
        for offset_s in self._requester.workload.arrivals_s(self._plan):
            due_s, ahead = self._progress.start_s + offset_s, self._clients.ahead()
            for pause_s in self._progress.sleeps_s(due_s):
                await asyncio.sleep(pause_s)
            if not self._progress.take_arrival():
                return
            tasks.create_task(self._talk(ahead or self._clients.arriving(due_s), due_s))

    async def _send(self, client: Client, job: Job, due_s: float | None) -> None:
        start_s = now_s() if due_s is None else min(due_s, now_s())
        if self._connections.locked():
            self._progress.lacks_connection()
        async with self._connections:
            sent_s = now_s()
            reply, end_s = await self._transport.send(job)
        record = self._requester.record(self._plan, client, job, (start_s, sent_s, end_s), reply)
        self._on_record(record)
        if pause_s := self._progress.count(record):
            await asyncio.sleep(pause_s)

    async def _watch_loop(self) -> None:
        while True:
            due_s = now_s() + TICK_S
            await asyncio.sleep(TICK_S)
            self._progress.meter.woke(due_s)
            self._requester.deadlines.share()
