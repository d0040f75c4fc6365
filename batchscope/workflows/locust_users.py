"""Measure a test whose users Locust itself paces. Each count of users that is asked for is a level."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

import gevent
from msgspec import structs

from batchscope.analysis.stats.tally import Tally
from batchscope.loadgen.drivers.locust_master import Workers, audit_of
from batchscope.loadgen.drivers.locust_worker import held_back_s
from batchscope.records.load import Audit, Failure, Plan, RequestRecord
from batchscope.runtime import now_s
from batchscope.workflows.session import Session, hang_error, outage_error

_POLL_S = 0.1
_GRACE_S = 2  # on Ctrl-C, workers quit just before the master does
_HOPELESS_FAILURES = 10  # with no success yet


@dataclass
class _Level:
    start_s: float
    target: int
    from_byte: int
    users: int = 1  # the most that were spawned, up to the target
    full_from_s: float = math.inf
    ended_at_full_load: int = 0
    tally: Tally = field(default_factory=Tally)
    audit: Audit = field(default_factory=Audit)
    lost: list[str] = field(default_factory=list)


class UserLevels:
    def __init__(self, session: Session, workers: Workers) -> None:
        self._session, self._workers = session, workers
        self._levels: list[_Level] = []
        self._num_closed, self._is_stopping = 0, False
        self._seen_s: dict[str, float] = {}
        self._polled_s = self._freed_s = now_s()

    @property
    def is_settled(self) -> bool:
        """The level under way has had a round at full load, and those before it are stored."""
        return len(self._levels) == self._num_closed + 1 and (
            self._levels[-1].ended_at_full_load >= self._levels[-1].users
        )

    def run(self) -> None:
        """Until --duration or --requests ends it, or it is killed."""
        workers = self._workers
        workers.on_record = self._add
        while not self._is_over():
            self._follow_users()
            new = workers.enrol(self._session.setup)
            workers.ask("free", {worker: {"requests": self._session.load.requests} for worker in new})
            self._seen_s |= dict.fromkeys(workers.alive, now_s())
            for worker in [worker for worker, seen_s in self._seen_s.items() if now_s() - seen_s > _GRACE_S]:
                self._levels[-1].lost.append(worker)
                del self._seen_s[worker]
            if self._num_closed + 1 < len(self._levels) and self._has_drained(self._num_closed):
                self._close_next()
            gevent.sleep(_POLL_S)

    def finish(self) -> None:
        if self._levels:
            self._audit(self._levels[-1])
        self._is_stopping = True
        self._workers.ask("drain", {worker: {} for worker in self._workers.enrolled})
        self._workers.on_record = None
        while self._num_closed < len(self._levels):
            self._close_next()
        if measured := tuple(level.concurrency for level in self._session.levels):
            self._session.store_levels(structs.replace(self._session.load, concurrency=measured))
        if hung := sum(level.audit.hung for level in self._levels):
            raise hang_error(hung)

    def _is_over(self) -> bool:
        load, tallies = self._session.load, [level.tally for level in self._levels]
        ended = sum(tally.count for tally in tallies)
        return (
            ended >= (load.requests or math.inf)
            or (ended >= _HOPELESS_FAILURES and not any(tally.completed for tally in tallies))
            or any(
                now_s() - level.full_from_s >= (load.duration_s or math.inf) for level in self._levels[-1:]
            )
        )

    def _follow_users(self) -> None:
        """Users that come are a level's ramp-up, and those that leave are the drain of the one before."""
        runner = self._workers.runner
        target, users = runner.target_user_count, runner.user_count
        if not self._levels or (target != self._levels[-1].target and users <= target):
            # Those that come may have sent their first requests since the last poll.
            is_rise = bool(self._levels) and target > self._levels[-1].target
            start_s = self._polled_s if is_rise else now_s()
            self._levels.append(_Level(start_s, target, self._session.run.requests_bytes))
            for ended in self._levels[-2:-1]:
                self._audit(ended)
        level, self._polled_s = self._levels[-1], now_s()
        level.users = max(level.users, min(level.target, users))
        if users == level.target:
            level.full_from_s = min(level.full_from_s, max(now_s(), self._freed_s + held_back_s(users - 1)))
        self._session.doing = f"{users:,} of {target:,} users" if users != target else f"users: {users:,}"

    def _has_drained(self, index: int) -> bool:
        workers, end_s = self._workers, self._levels[index + 1].start_s
        oldest = workers.ask("oldest", {worker: {} for worker in workers.enrolled})
        return all(sent_s >= workers.on_their_clock(worker, end_s) for worker, sent_s in oldest.items())

    def _close_next(self) -> None:
        index, level = self._num_closed, self._levels[self._num_closed]
        self._num_closed += 1
        if not level.tally.count:
            return
        if not any(other.tally.completed for other in self._levels):
            self._session.check_server(level.tally, level.audit)
        if level is self._levels[-1] and level.tally.outage > level.users:  # a stop fails one each
            raise outage_error(level.tally)
        # A user that was spawned just before the stop sent a request, but was never polled.
        users = max(level.users, min(level.target, len(set(level.tally.columns().client))))
        plan = Plan(level=index, concurrency=min(users, level.tally.count))
        summary = self._session.summarize(
            plan, level.tally, level.audit, level.from_byte, began_idle=not index
        )
        self._session.finish_level(plan, summary, level.tally)

    def _audit(self, level: _Level) -> None:
        answers = self._workers.ask("audit", {worker: {} for worker in self._workers.enrolled})
        level.audit = audit_of(answers, level.lost)

    def _add(self, record: RequestRecord) -> None:
        record.level = max(0, bisect_right(self._levels, record.start_s, key=lambda level: level.start_s) - 1)
        level = self._levels[record.level]
        if self._is_stopping and record.failure is Failure.TIMEOUT and not level.tally.completed:
            return  # replies that only outlasted our stop would read as a hang
        self._session.keep(record)
        level.tally.add(record)
        level.ended_at_full_load += record.start_s >= level.full_from_s
