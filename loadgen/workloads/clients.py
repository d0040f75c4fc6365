"""Who sends a level's requests: clients, each in one conversation at a time."""

import heapq
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from batchscope.loadgen.protocols.base import Job, Prompt
from batchscope.loadgen.workloads.conversation import Conversation
from batchscope.loadgen.workloads.lengths import Pauses
from batchscope.records.load import Plan, RequestRecord


@dataclass(eq=False, slots=True)
class Client:
    number: int
    crowd: "Clients"
    conversation: Conversation | None = None
    ready_s: float = 0.0
    prepared: Job | None = None

    @property
    def goes_on(self) -> bool:
        """By itself, and not at the next arrival."""
        plan = self.crowd.plan
        return bool(self.conversation and self.conversation.next_row) if plan.speedup else not plan.rate

    def job(self) -> Job:
        if job := self.prepared:
            self.prepared = None
            return job
        if not (self.conversation and self.conversation.next_row):
            self.conversation = next(self.crowd.conversations)
        return self.conversation.job()

    def hear(self, answer: Prompt, record: RequestRecord) -> None:
        """Notes in the record for how long it will pause."""
        assert self.conversation
        self.conversation.hear(answer, record)
        crowd, row = self.crowd, self.conversation.next_row
        speedup, think_s = crowd.plan.speedup or 1, 0.0
        if crowd.pauses:
            think_s = crowd.pauses.draw_s(crowd.rng)
        elif row and row.think_s is not None:
            think_s = row.think_s / speedup
        elif row and row.offset_s:
            think_s = max(0.0, row.offset_s / speedup - (record.end_s - record.start_s))
        record.think_s = 0.0 if crowd.plan.speedup and not row else round(think_s, 6)
        self.ready_s = record.end_s + record.think_s
        if not row:
            self.conversation = None
        if crowd.plan.rate and crowd.has_turns:
            heapq.heappush(crowd.waiting, (self.ready_s, self.number, self))


@dataclass(eq=False)
class Clients:
    plan: Plan
    conversations: Iterator[Conversation]
    has_turns: bool
    pauses: Pauses | None
    rng: random.Random
    under_way: Callable[[int], Conversation] | None = None  # the one that a numbered client begins in
    waiting: list[tuple[float, int, Client]] = field(default_factory=list)  # for an arrival
    _numbered: dict[int, Client] = field(default_factory=dict)

    def numbered(self, number: int) -> Client:
        if number not in self._numbered:
            self._numbered[number] = Client(number, self, self.under_way(number) if self.under_way else None)
        return self._numbered[number]

    def ahead(self) -> Client | None:
        """The next to arrive, with its request made so that it leaves on time. None if that is still open."""
        if self.plan.rate and self.has_turns:
            return None
        client = self.arriving(0)
        client.prepared = client.job()
        return client

    def arriving(self, due_s: float) -> Client:
        """The one that has been ready for longest, or else a new one."""
        if self.waiting and self.waiting[0][0] <= due_s:
            return heapq.heappop(self.waiting)[2]
        if not self.has_turns:
            return Client(0, self)
        number = self.plan.part + len(self._numbered) * self.plan.parts
        self._numbered[number] = Client(number, self)
        return self._numbered[number]
