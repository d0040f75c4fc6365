"""A Locust master's side: share a level among the workers, and merge their records on one clock."""

import itertools
from typing import Any

import gevent
import gevent.queue
import msgspec
from locust.runners import STATE_MISSING, STATE_RUNNING, MasterRunner

from batchscope.errors import InputError, ServerError
from batchscope.loadgen.drivers.locust_worker import ANSWER, ASK, RECORDS
from batchscope.loadgen.drivers.progress import OnRecord, merge_audits
from batchscope.loadgen.drivers.requester import Setup
from batchscope.records.load import Audit, Plan, RequestRecord
from batchscope.runtime import now_s
from batchscope.terminal import notify

_PINGS = 5
_POLL_S = 0.1
_LEAD_S = 0.1  # for a plan to reach the workers before it starts
_LOCAL = "local"


class Workers:
    """Without workers, Locust's one process plays both parts."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.on_record: OnRecord | None = None
        self._question_ids = itertools.count()
        self._answers: dict[int, gevent.queue.Queue] = {}
        self._offsets_s: dict[str, float] = {}  # of each enrolled worker's clock from ours
        self._lanes = 0
        self._failure: BaseException | None = None
        runner.register_message(ANSWER, self._on_answer)
        runner.register_message(RECORDS, self._on_records)

    @property
    def alive(self) -> list[str]:
        if not isinstance(self.runner, MasterRunner):
            return [_LOCAL]
        return [node.id for node in self.runner.clients.all if node.state != STATE_MISSING]

    @property
    def enrolled(self) -> list[str]:
        return list(self._offsets_s)

    def reset(self) -> None:
        self._offsets_s, self._lanes, self._failure = {}, 0, None

    def enrol(self, setup: Setup) -> list[str]:
        """Set up the workers that are new, and give them."""
        new = [worker for worker in self.alive if worker not in self._offsets_s]
        self._lanes = self._lanes or len(new)
        shared = {"setup": msgspec.json.encode(setup), "lanes": self._lanes}
        self.ask("set_up", {w: shared | {"lane": lane} for lane, w in enumerate(new, len(self._offsets_s))})
        self._offsets_s |= dict.fromkeys(new, 0.0)
        self.compare_clocks(new)
        return new

    def compare_clocks(self, workers: list[str]) -> None:
        """The quickest round trip bounds the error best."""
        for worker in workers:
            trips = []
            for _ in range(_PINGS):
                sent_s = now_s()
                for their_s in self.ask("time", {worker: {}}).values():
                    trips.append((now_s() - sent_s, their_s - (sent_s + now_s()) / 2))
            self._offsets_s[worker] = min(trips, default=(0, 0.0))[1]

    def on_their_clock(self, worker: str, time_s: float) -> float:
        return time_s + self._offsets_s[worker]

    def ask(self, name: str, arguments: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Each worker's answer. One that is lost meanwhile has none."""
        question_id, values = next(self._question_ids), {}
        answers = self._answers[question_id] = gevent.queue.Queue()
        try:
            for worker, own in arguments.items():
                self.runner.send_message(ASK, {"id": question_id, "name": name, "arguments": own}, worker)
            waiting = set(arguments)
            while waiting & set(self.alive):
                if self._failure:
                    raise self._failure
                try:
                    worker, answer = answers.get(timeout=_POLL_S)
                except gevent.queue.Empty:
                    continue
                if "error" in answer:
                    raise InputError(f"On a Locust worker: {answer['error']}")
                waiting.discard(worker)
                values[worker] = answer["value"]
        finally:
            del self._answers[question_id]
        return values

    def _on_answer(self, msg: Any, **_: object) -> None:
        if (answers := self._answers.get(msg.data["id"])) is not None:
            answers.put((msg.node_id, msg.data))

    def _on_records(self, msg: Any, **_: object) -> None:
        offset_s = self._offsets_s.get(msg.node_id, 0.0)
        try:
            for record in msgspec.msgpack.decode(msg.data, type=list[RequestRecord]):
                record.start_s, record.end_s = (
                    round(record.start_s - offset_s, 6),
                    round(record.end_s - offset_s, 6),
                )
                if self.on_record:
                    self.on_record(record)
        except OSError as error:  # a full disk; Locust would only log it
            self._failure = error


class LocustDriver:
    def __init__(self, workers: Workers, setup: Setup) -> None:
        self._workers, self._setup = workers, setup

    def run(self, plan: Plan, on_record: OnRecord) -> Audit:
        workers = self._workers
        if workers.runner.user_classes:
            self._show_users(plan.concurrency or len(workers.alive))
        workers.enrol(self._setup)
        sharing = [worker for worker in workers.enrolled if worker in workers.alive][: plan.concurrency]
        if not sharing:
            raise ServerError("No Locust worker is left.")
        workers.compare_clocks(sharing)
        start_s, workers.on_record = now_s() + _LEAD_S, on_record
        parts = {
            worker: {
                "plan": msgspec.to_builtins(plan) | {"part": part, "parts": len(sharing)},
                "start_s": workers.on_their_clock(worker, start_s),
            }
            for part, worker in enumerate(sharing)
        }
        try:
            audits = workers.ask("run", parts)
        finally:
            workers.on_record = None
        return audit_of(audits, [worker for worker in sharing if worker not in audits])

    def spread(self) -> None:
        """Its workers are the user's to start."""

    def _show_users(self, count: int) -> None:
        runner = self._workers.runner
        while runner.state != STATE_RUNNING:
            gevent.sleep(_POLL_S)
        if runner.target_user_count != count:
            runner.start(count, count)


def audit_of(answers: dict[str, Any], lost: list[str]) -> Audit:
    for worker in lost:
        notify(f"warning: the Locust worker {worker} was lost.")
    return merge_audits([msgspec.convert(answer, Audit) for answer in answers.values()], len(lost))
