"""One process's part of a level while it runs: what is left to send, and how the process itself fares."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec import structs

from batchscope.loadgen.drivers.requester import Requester
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.workloads.clients import Client
from batchscope.records.load import Audit, Failure, Plan, RequestRecord
from batchscope.runtime import now_s, raise_open_files_limit

TICK_S = 0.02
_TIMER_GRAIN_S = 0.001
_LONGEST_SLEEP_S = 0.25
_OTHER_FILES = 48
_MOST_OPEN_REQUESTS = 25_000  # of an open loop; one address has about 28,000 ports to call from
# A level stops after this many failures in a row, for each client, of the kinds that a dead server gives.
_HOPELESS_FAILURES_PER_CLIENT = 3
_HANG_WEIGHT = 1.5  # each takes long, so two will do
_LEAST_OPEN_CLIENTS = 10
_SHORTEST_FAILURE_S = 0.05
OnRecord = Callable[[RequestRecord], None]


class Driver(Protocol):
    def run(self, plan: Plan, on_record: OnRecord) -> Audit:
        """Start requests until a bound of the plan is reached, then let those in flight finish."""

    def spread(self) -> int | None:
        """Use more processes from now on, and give their number. None if it cannot."""


def merge_audits(audits: Sequence[Audit], lost: int = 0) -> Audit:
    workers, audits = len(audits) + lost, audits or [Audit()]
    return Audit(
        cpu_cores=max(audit.cpu_cores for audit in audits),
        mean_lag_ms=max(audit.mean_lag_ms for audit in audits),
        max_lag_ms=max(audit.max_lag_ms for audit in audits),
        open_files_limit=min(filter(None, (audit.open_files_limit for audit in audits)), default=None),
        connection_limit=min(filter(None, (audit.connection_limit for audit in audits)), default=None),
        workers=max(1, workers),
        lost_workers=lost,
        hung=sum(audit.hung for audit in audits),
        gave_up=all(audit.gave_up for audit in audits),
    )


class LoopMeter:
    """Fed by a timer, whose lateness is what every token's timestamp suffers too."""

    def __init__(self) -> None:
        self._start_s, self._start_cpu_s = now_s(), time.process_time()
        self._squares_s2 = self._longest_s = 0.0

    def woke(self, due_s: float) -> None:
        lag_s = max(0.0, now_s() - due_s - _TIMER_GRAIN_S)
        self._squares_s2 += lag_s * max(lag_s, TICK_S)  # a long stall holds up more events
        self._longest_s = max(self._longest_s, lag_s)

    def audit(self, connection_limit: int | None = None) -> Audit:
        elapsed_s = max(now_s() - self._start_s, 1e-6)
        return Audit(
            cpu_cores=round((time.process_time() - self._start_cpu_s) / elapsed_s, 3),
            mean_lag_ms=round(1e3 * self._squares_s2 / elapsed_s, 3),
            max_lag_ms=round(1e3 * self._longest_s, 3),
            open_files_limit=raise_open_files_limit(),
            connection_limit=connection_limit,
        )


class Progress:
    def __init__(self, plan: Plan, requester: Requester) -> None:
        self._plan, self._deadlines, load = plan, requester.deadlines, requester.load
        self.clients = range(plan.part, plan.concurrency or 0, plan.parts)
        files = raise_open_files_limit()
        self.connections = max(1, (files or 1 << 20) - _OTHER_FILES)
        if load.max_connections:
            self.connections = min(self.connections, max(1, plan.share_of(load.max_connections)))
        elif not plan.concurrency:
            self.connections = min(self.connections, _MOST_OPEN_REQUESTS)
        self._lacked_connections = self._has_record = self._has_completed = False
        self._chose_stagger = load.stagger_s is None and not requester.workload.usual_pause_s
        self._failure_streak = 0.0
        self._left: float = math.inf
        if plan.requests and plan.concurrency:
            # In proportion to the clients, so that workers run out together.
            rounds, extra = divmod(plan.requests, plan.concurrency)
            self._left = rounds * len(self.clients) + plan.share_of(extra)
        elif plan.requests:
            self._left = plan.share_of(plan.requests)
        self._left -= len(self.clients)  # each client's first request is its own
        self.begin(now_s())

    def begin(self, start_s: float) -> None:
        self.start_s, self.meter, self._hung = start_s, LoopMeter(), 0

    def pauses_s(self, client: int) -> Iterator[float]:
        """To sleep before its first request. The first may be 0, so that replies are still read."""
        due_s = self.start_s + self._plan.stagger_s * client / (self._plan.concurrency or 1)
        while True:
            # Our own stagger is to be shorter than a request, so the first to end shows that it is over.
            is_over = self._has_record and self._chose_stagger
            yield 0.0 if is_over else min(TICK_S, max(0.0, due_s - now_s()))
            if is_over or due_s - now_s() < _TIMER_GRAIN_S:
                return

    def sleeps_s(self, due_s: float) -> Iterator[float]:
        """Until then, or the level's end. The last may be 0, so that replies are still read."""
        while due_s - now_s() > _LONGEST_SLEEP_S and not self._is_over:
            yield _LONGEST_SLEEP_S
        yield 0.0 if self._is_over else max(0.0, due_s - now_s())

    def later_steps(self, client: Client) -> Iterator[Job | float]:
        """What it sends after its first request, and the seconds that it sleeps in between."""
        while client.goes_on:
            if client.ready_s - now_s() > _TIMER_GRAIN_S and not self._plan.is_warmup:
                yield from self.sleeps_s(client.ready_s)
            if self._is_over or not self.take_arrival():
                return
            yield client.job()

    def take_arrival(self) -> bool:
        self._left -= 1
        return self._left >= 0 and not self.is_hopeless

    @property
    def _is_over(self) -> bool:
        is_late = now_s() >= self.start_s + (self._plan.duration_s or math.inf)
        return is_late or self._left <= 0 or self.is_hopeless

    def lacks_connection(self) -> None:
        self._lacked_connections = True

    def count(self, record: RequestRecord) -> float:
        """Gives the seconds that its client should pause: a server that sheds load must not be hammered."""
        self._has_record = True
        self._has_completed |= record.failure is None
        if record.failure is Failure.TIMEOUT and self._deadlines.is_silent:
            self._failure_streak += _HANG_WEIGHT
            self._hung += 1
        elif record.failure is Failure.CONNECTION or (
            record.failure is Failure.REFUSED and not self._has_completed
        ):
            self._failure_streak += 1
        else:
            self._failure_streak = 0
        return max(0.0, _SHORTEST_FAILURE_S - (record.end_s - record.start_s)) if record.failure else 0.0

    @property
    def is_hopeless(self) -> bool:
        return self._failure_streak >= _HOPELESS_FAILURES_PER_CLIENT * (
            len(self.clients) or _LEAST_OPEN_CLIENTS
        )

    def audit(self) -> Audit:
        audit = self.meter.audit(self.connections if self._lacked_connections else None)
        return structs.replace(audit, hung=self._hung, gave_up=self.is_hopeless)
