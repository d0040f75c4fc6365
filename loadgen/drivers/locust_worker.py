"""A Locust worker's side: send what the master asks for, and give it the raw records."""

import contextlib
import itertools
import math
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

import gevent
import msgspec
from gevent.event import Event
from gevent.lock import BoundedSemaphore
from gevent.pool import Group
from locust import User, task
from locust.stats import bucket_response_time

from batchscope.errors import BatchscopeError
from batchscope.loadgen.drivers.gevent_transports import GrpcTransport, HttpTransport
from batchscope.loadgen.drivers.progress import TICK_S, Progress
from batchscope.loadgen.drivers.requester import Requester, Setup
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.workloads.clients import Client
from batchscope.records.choices import WireProtocol
from batchscope.records.load import Plan, RequestRecord
from batchscope.records.settings import LoadSettings
from batchscope.runtime import now_s

ASK, ANSWER, RECORDS = "batchscope_ask", "batchscope_answer", "batchscope_records"
_FLUSH_S = 0.25
_DRAIN_S = 20
_CLIENT_IDS_PER_LANE = 1_000_000
_LEADERS, _HEAD_START_S = 3, 0.1


def held_back_s(users_before: int) -> float:
    """The first few users start apart: only a request that met no other shows how long a prefill takes."""
    return _HEAD_START_S * min(users_before, _LEADERS)


def let_grpc_yield(load: LoadSettings) -> None:
    if load.protocol is WireProtocol.TRITON_GRPC or (load.url or "").startswith("grpc"):
        with contextlib.suppress(ImportError):  # the missing extra is named later
            from grpc.experimental.gevent import init_gevent

            init_gevent()


def _log_all(entry: Any, times_ms: list[float]) -> None:
    """Locust's own `log` is too slow to call for each token."""
    entry.log(times_ms[0], 0)  # so the row's rate is that of requests
    entry.num_requests += len(times_ms) - 1
    entry.total_response_time += sum(times_ms) - times_ms[0]
    entry.min_response_time = min(entry.min_response_time, *times_ms)
    entry.max_response_time = max(entry.max_response_time, *times_ms)
    for whole_ms, count in Counter(map(round, times_ms[1:])).items():
        bucket = bucket_response_time(whole_ms)
        entry.response_times[bucket] = entry.response_times.get(bucket, 0) + count


class Worker:
    def __init__(self, environment: Any) -> None:
        self._environment, self._runner = environment, environment.runner
        self._records: list[RequestRecord] = []
        self._tasks = Group()
        self._users_may_send = Event()
        self._in_flight: dict[Any, float] = {}  # when each greenlet sent
        self._requests_left = math.inf  # for users to send
        self._freed_s = 0.0
        self._transport: HttpTransport | GrpcTransport | None = None
        self._answers: dict[str, Callable[..., Any]] = {
            "time": now_s,
            "set_up": self._set_up,
            "run": self._run,
            "free": self._free,
            "oldest": lambda: min(self._in_flight.values(), default=now_s()),
            "audit": self._audit,
            "drain": self._drain,
            "abort": self._abort,
        }
        self._runner.register_message(ASK, lambda msg, **_: self._tasks.spawn(self._answer, msg.data))
        environment.events.test_stop.add_listener(self._stop)

    def serve(self, user: "LlmUser") -> None:
        """One request of a user whom Locust itself paces. In a stepped run users only show the count."""
        if not self._users_may_send.wait(1):
            return
        user.client_id = user.client_id or next(self._client_ids)
        client = self._clients.numbered(user.client_id)
        ready_s = max(client.ready_s, self._freed_s + held_back_s(user.client_id % _CLIENT_IDS_PER_LANE - 1))
        while (left_s := ready_s - now_s()) > 0 and self._users_may_send.is_set():
            gevent.sleep(min(left_s, _FLUSH_S))
        if len(self._in_flight) >= self._requests_left:  # one of those may yet be lost with its user
            gevent.sleep(_FLUSH_S)
        elif self._users_may_send.is_set():
            self._send(client, client.job(), None)

    def _answer(self, question: dict[str, Any]) -> None:
        answer: dict[str, Any] = {"id": question["id"]}
        try:
            answer["value"] = msgspec.to_builtins(self._answers[question["name"]](**question["arguments"]))
        except BatchscopeError as error:
            answer["error"] = str(error)
        except Exception:  # the master would otherwise wait for ever
            answer["error"] = traceback.format_exc()
        self._flush()
        self._runner.send_message(ANSWER, answer)

    def _set_up(self, setup: bytes, lane: int, lanes: int) -> None:
        self._requester = Requester(msgspec.json.decode(setup, type=Setup), lane, lanes)
        self._transport = (GrpcTransport if self._requester.grpc_protocol else HttpTransport)(self._requester)
        self._client_ids = itertools.count(1 + lane * _CLIENT_IDS_PER_LANE)
        self._begin(Plan(level=0, part=lane, parts=lanes))
        self._tasks.spawn(self._tick)

    def _begin(self, plan: Plan) -> Progress:
        self._plan, self._progress = plan, Progress(plan, self._requester)
        self._connections = BoundedSemaphore(self._progress.connections)
        self._clients = self._requester.workload.clients(plan)
        return self._progress

    def _run(self, plan: dict[str, Any], start_s: float) -> object:
        progress, requests = self._begin(msgspec.convert(plan, Plan)), Group()
        gevent.sleep(max(0.0, start_s - now_s()))
        progress.begin(start_s)
        try:
            for client in progress.clients:
                for pause_s in progress.pauses_s(client):
                    gevent.sleep(pause_s)
                requests.spawn(self._talk, self._clients.numbered(client))
            for offset_s in [] if self._plan.concurrency else self._requester.workload.arrivals_s(self._plan):
                due_s, ahead = start_s + offset_s, self._clients.ahead()
                for pause_s in progress.sleeps_s(due_s):
                    gevent.sleep(pause_s)
                if not progress.take_arrival():
                    break
                requests.spawn(self._talk, ahead or self._clients.arriving(due_s), due_s)
            requests.join(raise_error=True)
        finally:
            requests.kill()
        return progress.audit()

    def _talk(self, client: Client, due_s: float | None = None) -> None:
        self._send(client, client.job(), due_s)
        for step in self._progress.later_steps(client):
            if isinstance(step, Job):
                self._send(client, step, None)
            else:
                gevent.sleep(step)

    def _free(self, requests: int | None) -> None:
        self._requests_left = requests or math.inf
        self._freed_s = now_s()
        self._users_may_send.set()

    def _audit(self) -> object:
        audit = self._progress.audit()
        self._progress.begin(now_s())
        return audit

    def _drain(self) -> None:
        self._users_may_send.clear()
        deadline_s = now_s() + _DRAIN_S
        while self._in_flight and now_s() < deadline_s:
            gevent.sleep(TICK_S)
        for greenlet in self._in_flight:  # they are recorded, so that the load that they were is not lost
            # Not `kill`, after which Locust could no longer find the user that the greenlet runs.
            gevent.get_hub().loop.run_callback(self._cut_off, greenlet)
        gevent.sleep(_FLUSH_S)

    def _cut_off(self, greenlet: Any) -> None:
        if greenlet in self._in_flight:
            greenlet.throw(TimeoutError("the test was stopped before it ended"))

    def _abort(self) -> None:
        for greenlet in [greenlet for greenlet in self._tasks if greenlet is not gevent.getcurrent()]:
            greenlet.kill()

    def _stop(self, **_: object) -> None:
        self._users_may_send.clear()
        self._tasks.kill()
        self._flush()
        if self._transport:
            self._transport.close()

    def _send(self, client: Client, job: Job, due_s: float | None) -> None:
        assert self._transport
        start_s = now_s() if due_s is None else min(due_s, now_s())
        if self._connections.locked():
            self._progress.lacks_connection()
        with self._connections:
            sent_s = now_s()
            self._in_flight[gevent.getcurrent()] = sent_s
            try:
                reply, end_s, reply_bytes = self._transport.send(job)
            finally:
                del self._in_flight[gevent.getcurrent()]
        record = self._requester.record(self._plan, client, job, (start_s, sent_s, end_s), reply)
        self._records.append(record)
        self._requests_left -= 1
        if not self._plan.is_warmup:
            self._show(record, reply_bytes)
        if pause_s := self._progress.count(record):
            gevent.sleep(pause_s)

    def _show(self, record: RequestRecord, reply_bytes: int) -> None:
        self._environment.events.request.fire(
            request_type="LLM",
            name="latency",
            response_time=(record.end_s - record.start_s) * 1e3,
            response_length=reply_bytes,
            exception=record.failure and f"{record.failure}: {record.error}",
            context={},
        )
        # These bypass the event, which would count each as a request in the total.
        if record.chunks_ms and not record.failure:
            self._environment.stats.get("TTFT", "LLM").log(record.chunks_ms[0], 0)
            if gaps_ms := record.gaps_ms:
                _log_all(self._environment.stats.get("ITL", "LLM"), gaps_ms)

    def _tick(self) -> None:
        flushed_s = now_s()
        while True:
            due_s = now_s() + TICK_S
            gevent.sleep(TICK_S)
            self._progress.meter.woke(due_s)
            if due_s - flushed_s > _FLUSH_S:
                flushed_s = due_s
                self._flush()

    def _flush(self) -> None:
        records, self._records = self._records, []
        if records:
            self._runner.send_message(RECORDS, msgspec.msgpack.encode(records))


class LlmUser(User):
    """A client that sends its next request when its last one ends."""

    worker: ClassVar[Worker]
    client_id = 0

    @task
    def generate(self) -> None:
        self.worker.serve(self)
