"""Offer a load to an engine in this process, on that engine's clock."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import Struct, structs

from batchscope.engine.core import EngineCore
from batchscope.engine.fast_forward import FastForwardCore
from batchscope.engine.scheduling.limits import RequestRefused, check_token_ids
from batchscope.engine.scheduling.request import Request, Sequence
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.workloads.clients import Clients
from batchscope.records.iteration import Iteration
from batchscope.records.load import Failure, RequestRecord

_ANYONE = -1  # the client of an arrival
_REFUSAL_S = 0.05  # taken off a client's --duration for each, or refusals alone would never end a level


class Sent(Struct, gc=False):
    client: int
    start_s: float
    input_tokens: int
    times_s: list[float]  # of each token
    entered_s: float = 0.0
    refusal: str | None = None
    sequence: Sequence | None = None
    cached_tokens: int = 0
    job: Job | None = None  # of a conversation's turn, less its prompt
    think_s: float = 0.0

    def record(self, level: int, *, every_token: bool = False, is_delayed: bool = False) -> RequestRecord:
        """A tally reads only the first token's time and the last's."""
        start_s, job = self.start_s, self.job
        times_s = self.times_s if every_token else self.times_s[:1] + self.times_s[-1:]
        return RequestRecord(
            level=level,
            client=self.client,
            start_s=start_s,
            end_s=times_s[-1] if times_s else max(start_s, self.entered_s),
            chunks_ms=[(time_s - start_s) * 1e3 for time_s in times_s],
            input_tokens=self.input_tokens,
            output_tokens=len(self.times_s),
            failure=Failure.REFUSED if self.refusal else None,
            error=self.refusal,
            send_delay_ms=(self.entered_s - start_s) * 1e3 if is_delayed else 0.0,
            cached_tokens=self.cached_tokens,
            reusable_tokens=job.reusable_tokens if job else None,
            shared_tokens=job.shared_tokens if job else 0,
            shared_key=job.shared_key if job else 0,
            conversation=job.conversation if job else None,
            turn=job.turn if job else None,
            think_s=self.think_s,
        )

    @property
    def tokens(self) -> list[int]:
        assert self.sequence, "the load must keep them"
        return self.sequence.tokens[self.input_tokens :][: len(self.times_s)]


@dataclass
class InProcessLoad:
    """An open loop has `times_s`. In a closed one each client sends its next request as its last one ends."""

    core: EngineCore
    requests: Iterator[Request]  # their ids are replaced by their places in `sent`
    clients: int = 0
    times_s: Iterable[float] = ()  # from the start
    stagger_s: float = 0.0
    duration_s: float = math.inf  # for which clients send
    connections: float = math.inf
    checks_token_ids: bool = False
    keeps_tokens: bool = False
    on_finished: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.sent: list[Sent] = []
        self.lacked_connections = False
        self._outside: deque[tuple[int, Request]] = deque()
        self._pausing: list[tuple[float, int]] = []  # when each client sends again

    def steps(self) -> Iterator[Iteration]:
        core, clock, sent = self.core, self.core.clock, self.sent
        start_s = clock.now_s()
        self._stop_s = start_s + self.duration_s
        arrivals, never = self._arrivals(start_s), (math.inf, 0)
        arrival = next(arrivals, never)
        while True:
            now_s = clock.now_s()
            while arrival[0] <= now_s:
                self._send(arrival[1], arrival[0])
                arrival = next(arrivals, never)
            while self._pausing and self._pausing[0][0] <= now_s:
                due_s, client = heapq.heappop(self._pausing)
                self._send(client, due_s)
            if self._outside:
                self._let_in(now_s)
            next_s = min([arrival, *self._pausing[:1]])[0]
            if not core.busy:
                if next_s == math.inf:
                    return
                clock.sleep_until(next_s)
            elif isinstance(core, FastForwardCore) and (skipped := core.fast_forward(next_s)):
                for number in skipped.request_ids:
                    sent[number].times_s += skipped.times_s
                yield from skipped.iterations
            else:
                step = core.step()
                now_s = clock.now_s()
                for output in step.outputs:
                    sent[output.request_id].times_s.append(now_s)
                    if output.finish_reason:
                        sent[output.request_id].cached_tokens = output.cached_tokens
                        self._finish(sent[output.request_id], now_s)
                yield step.iteration

    def _arrivals(self, start_s: float) -> Iterator[tuple[float, int]]:
        """Each with its client."""
        if self.clients:
            return ((start_s + self.stagger_s * each / self.clients, each) for each in range(self.clients))
        return ((start_s + time_s, _ANYONE) for time_s in self.times_s)

    def _send(self, client: int, start_s: float) -> None:
        if request := next(self.requests, None):
            self._outside.append((len(self.sent), request))
            self.sent.append(Sent(max(0, client), start_s, len(request.prompt), []))

    def _finish(self, sent: Sent, now_s: float) -> None:
        self.on_finished()
        if self.clients and now_s < self._stop_s:
            self._send(sent.client, now_s)

    def _let_in(self, now_s: float) -> None:
        scheduler = self.core.scheduler
        most = min(self.connections, self.core.info.frontend_limit or math.inf)
        while self._outside and scheduler.num_requests < most:
            number, request = self._outside.popleft()
            sent = self.sent[number]
            sent.entered_s = now_s
            try:
                scheduler.limits.check(len(request.prompt), request.max_tokens)
                if self.checks_token_ids:
                    check_token_ids(request.prompt, self.core.info.vocab_size)
                sequence = scheduler.add(structs.replace(request, id=number))
                sent.sequence = sequence if self.keeps_tokens else None
            except RequestRefused as error:
                sent.refusal = str(error)
                self._stop_s -= _REFUSAL_S / (self.clients or 1)
                self._finish(sent, now_s)
        self.lacked_connections |= bool(self._outside) and most == self.connections


@dataclass(kw_only=True)
class InProcessTalks(InProcessLoad):
    """Its requests come from clients that hear each reply, and may then pause."""

    requests: Iterator[Request] = field(default_factory=lambda: iter(()))
    crowd: Clients
    most_requests: float = math.inf
    stop_token_ids: frozenset[int] = frozenset()
    keeps_tokens: bool = True  # until they are heard
    keeps_replies: bool = False

    def _send(self, client: int, start_s: float) -> None:
        if client == _ANYONE:
            client = self.crowd.arriving(start_s).number
        try:
            job = self.crowd.numbered(client).job() if len(self.sent) < self.most_requests else None
        except StopIteration:  # of conversations
            return
        if job is None:
            self._pausing.clear()
            return
        prompt = job.prompt
        assert isinstance(prompt, list)
        self._outside.append(
            (len(self.sent), Request(0, prompt, job.max_tokens, stop_token_ids=self.stop_token_ids))
        )
        self.sent.append(Sent(client, start_s, len(prompt), [], job=replace(job, prompt="")))

    def _finish(self, sent: Sent, now_s: float) -> None:
        self.on_finished()
        client, record = self.crowd.numbered(sent.client), sent.record(0)
        client.hear([] if sent.refusal else sent.tokens, record)
        sent.think_s, sent.sequence = record.think_s, sent.sequence if self.keeps_replies else None
        if client.goes_on and client.ready_s < self._stop_s:
            heapq.heappush(self._pausing, (max(now_s, client.ready_s), sent.client))
