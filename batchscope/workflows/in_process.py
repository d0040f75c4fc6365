"""Offer a load to an engine in this process, on that engine's clock."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec import Struct, structs

from batchscope.engine.core import EngineCore
from batchscope.engine.fast_forward import FastForwardCore
from batchscope.engine.scheduling.limits import RequestRefused, check_token_ids
from batchscope.engine.scheduling.request import Request, Sequence
from batchscope.records.iteration import Iteration

_REFUSAL_S = 0.05  # taken off a client's --duration for each, or refusals alone would never end a level


class Sent(Struct, gc=False):
    client: int
    start_s: float
    input_tokens: int
    times_s: list[float]  # of each token
    entered_s: float = 0.0
    refusal: str | None = None
    sequence: Sequence | None = None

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

    def steps(self) -> Iterator[Iteration]:
        core, clock, sent = self.core, self.core.clock, self.sent
        start_s = clock.now_s()
        self._stop_s = start_s + self.duration_s
        firsts = (self.stagger_s * client / self.clients for client in range(self.clients))
        arrivals = iter(firsts if self.clients else self.times_s)
        clients = iter(range(self.clients))
        next_s = start_s + next(arrivals, math.inf)
        while True:
            now_s = clock.now_s()
            while next_s <= now_s:
                self._send(next(clients, 0), next_s)
                next_s = start_s + next(arrivals, math.inf)
            if self._outside:
                self._let_in(now_s)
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
                        self._finish(sent[output.request_id], now_s)
                yield step.iteration

    def _send(self, client: int, start_s: float) -> None:
        if request := next(self.requests, None):
            self._outside.append((len(self.sent), request))
            self.sent.append(Sent(client, start_s, len(request.prompt), []))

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
