"""Measure a test whose users Locust itself paces. Each count of users that is asked for is a level."""

from bisect import bisect_right
from dataclasses import dataclass, field

import gevent

from batchscope.analysis.stats.tally import Tally
from batchscope.loadgen.drivers.locust_master import Workers, audit_of
from batchscope.records.load import Audit, Plan, RequestRecord
from batchscope.runtime import now_s
from batchscope.workflows.session import Session, hang_error, outage_error

_POLL_S = 0.1
_GRACE_S = 2  # on Ctrl-C, workers quit just before the master does


@dataclass
class _Level:
    start_s: float
    target: int
    from_byte: int
    users: int = 1  # the most that were spawned, up to the target
    tally: Tally = field(default_factory=Tally)
    audit: Audit = field(default_factory=Audit)
    lost: list[str] = field(default_factory=list)


class UserLevels:
    def __init__(self, session: Session, workers: Workers) -> None:
        self._session, self._workers = session, workers
        self._levels: list[_Level] = []
        self._seen_s: dict[str, float] = {}

    def run(self) -> None:
        """Until it is killed."""
        workers, runner = self._workers, self._workers.runner
        workers.on_record = self._add
        while True:
            if not self._levels or runner.target_user_count != self._levels[-1].target:
                self._levels.append(
                    _Level(now_s(), runner.target_user_count, self._session.run.requests_bytes)
                )
                for ended in self._levels[-2:-1]:
                    self._audit(ended)
            level = self._levels[-1]
            level.users = max(level.users, min(level.target, runner.user_count))
            workers.ask("free", {worker: {} for worker in workers.enrol(self._session.setup)})
            self._seen_s |= dict.fromkeys(workers.alive, now_s())
            for worker in [worker for worker, seen_s in self._seen_s.items() if now_s() - seen_s > _GRACE_S]:
                level.lost.append(worker)
                del self._seen_s[worker]
            gevent.sleep(_POLL_S)

    def finish(self) -> None:
        if self._levels:
            self._audit(self._levels[-1])
        self._workers.ask("drain", {worker: {} for worker in self._workers.enrolled})
        self._workers.on_record = None
        for index, level in enumerate(self._levels):
            if level.tally.count:
                if not any(other.tally.completed for other in self._levels):
                    self._session.check_server(level.tally, level.audit)
                if level is self._levels[-1] and level.tally.outage > level.users:  # a stop fails one each
                    raise outage_error(level.tally)
                plan = Plan(level=index, concurrency=level.users)
                summary = self._session.summarize(plan, level.tally, level.audit, level.from_byte)
                self._session.finish_level(plan, summary, level.tally)
        if hung := sum(level.audit.hung for level in self._levels):
            raise hang_error(hung)

    def _audit(self, level: _Level) -> None:
        answers = self._workers.ask("audit", {worker: {} for worker in self._workers.enrolled})
        level.audit = audit_of(answers, level.lost)

    def _add(self, record: RequestRecord) -> None:
        record.level = max(0, bisect_right(self._levels, record.start_s, key=lambda level: level.start_s) - 1)
        self._session.run.append_request(record)
        self._levels[record.level].tally.add(record)
