"""Offer a level's load to an engine in this process, on that engine's clock."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import Struct

from batchscope.engine.core import EngineCore
from batchscope.engine.limits import RequestRefused, check_token_ids
from batchscope.engine.request import Request
from batchscope.engine.simulator.coasting import CoastingCore
from batchscope.loadgen.protocols.base import Job
from batchscope.loadgen.workloads.workload import Workload
from batchscope.records.iteration import Iteration
from batchscope.records.load import Failure, Plan, RequestRecord

_BURST_STEPS = 64  # consecutive steps are kept together, since rules compare neighbours
_MOST_STEPS = 64 * _BURST_STEPS
_REFUSAL_S = 0.05  # taken off a client's --duration for each, or refusals alone would never end a level

Encode = Callable[[Job], list[int]]


class Sent(Struct, gc=False):
    client: int
    start_s: float
    prompt: list[int]  # emptied once the engine has it
    input_tokens: int
    max_tokens: int
    times_s: list[float]
    entered_s: float = 0.0
    refusal: str | None = None


class InProcessLevel:
    def __init__(
        self, core: EngineCore, workload: Workload, encode: Encode, plan: Plan, connections: int | None = None
    ) -> None:
        self._core, self._plan, self._connections = core, plan, connections
        self._most_in_engine = min(connections or math.inf, core.info.frontend_limit or math.inf)
        self._sent: list[Sent] = []
        self._outside: deque[int] = deque()
        self.steps: list[Iteration] = []
        self.thinning = 1  # how many steps each kept one stands for
        self._num_steps = 0
        self.lacked_connections = False
        self._has_users_ids = any(isinstance(row.prompt, list) for row in workload.rows)

        clients = plan.concurrency or 0
        self._left = (plan.requests or math.inf) - clients
        # A real engine would stand still while prompts are made, so those that can be are made ahead.
        jobs = ((encode(job), job.max_tokens) for job in workload.jobs(plan))
        ahead = 0 if core.info.simulated or not clients else plan.requests or clients
        self._jobs = itertools.chain(list(itertools.islice(jobs, ahead)), jobs)
        self._arrivals: Iterator[tuple[float, int, tuple[list[int], int]]]
        if clients:
            self._arrivals = ((plan.stagger_s * n / clients, n, next(self._jobs)) for n in range(clients))
        else:
            self._arrivals = (
                (at_s, 0, (encode(job), job.max_tokens)) for at_s, job in workload.arrivals(plan)
            )

    def run(self, on_finished: Callable[[], None]) -> None:
        core, clock, sent = self._core, self._core.clock, self._sent
        start_s = clock.now_s()
        self._stop_s = start_s + (self._plan.duration_s or math.inf)
        arrival = next(self._arrivals, None)
        while True:
            now_s = clock.now_s()
            while arrival and start_s + arrival[0] <= now_s:
                self._send(arrival[1], start_s + arrival[0], *arrival[2])
                arrival = next(self._arrivals, None)
            if self._outside:
                self._let_in(now_s, on_finished)
            if not core.busy:
                if arrival is None:
                    return
                clock.sleep_until(start_s + arrival[0])
                continue
            if self._coast(start_s + arrival[0] if arrival else math.inf):
                continue
            step = core.step()
            now_s = clock.now_s()
            self._keep(step.iteration)
            for output in step.outputs:
                sent[output.request_id].times_s.append(now_s)
                if output.finish_reason:
                    on_finished()
                    self._send_next(sent[output.request_id].client, now_s)

    def records(self, *, every_token: bool = True) -> Iterator[RequestRecord]:
        """A tally reads only the first token's time and the last's."""
        for sent in self._sent:
            start_s, times_s = (
                sent.start_s,
                sent.times_s if every_token else sent.times_s[:1] + sent.times_s[-1:],
            )
            yield RequestRecord(
                level=self._plan.level,
                client=sent.client,
                start_s=start_s,
                end_s=sent.times_s[-1] if sent.times_s else max(start_s, sent.entered_s),
                chunks_ms=[(time_s - start_s) * 1e3 for time_s in times_s],
                input_tokens=sent.input_tokens,
                output_tokens=len(sent.times_s),
                failure=Failure.REFUSED if sent.refusal else None,
                error=sent.refusal,
                send_delay_ms=(sent.entered_s - start_s) * 1e3 if self.lacked_connections else 0.0,
            )

    def _coast(self, until_s: float) -> bool:
        if not (isinstance(self._core, CoastingCore) and (coasted := self._core.coast(until_s))):
            return False
        for iteration in coasted.iterations:
            self._keep(iteration)
        for number in coasted.request_ids:
            self._sent[number].times_s += coasted.times_s
        return True

    def _send(self, client: int, start_s: float, prompt: list[int], max_tokens: int) -> None:
        self._outside.append(len(self._sent))
        self._sent.append(Sent(client, start_s, prompt, len(prompt), max_tokens, []))

    def _send_next(self, client: int, now_s: float) -> None:
        if self._plan.concurrency and self._left > 0 and now_s < self._stop_s:
            self._left -= 1
            self._send(client, now_s, *next(self._jobs))

    def _let_in(self, now_s: float, on_finished: Callable[[], None]) -> None:
        scheduler = self._core.scheduler
        while self._outside and scheduler.num_requests < self._most_in_engine:
            number = self._outside.popleft()
            sent = self._sent[number]
            prompt, sent.prompt, sent.entered_s = sent.prompt, [], now_s
            try:
                scheduler.limits.check(len(prompt), sent.max_tokens)
                if self._has_users_ids:
                    check_token_ids(prompt, self._core.info.vocab_size)
                scheduler.add(Request(number, prompt, sent.max_tokens))
            except RequestRefused as error:
                sent.refusal = str(error)
                on_finished()
                self._stop_s -= _REFUSAL_S / (self._plan.concurrency or 1)
                self._send_next(sent.client, now_s)
        self.lacked_connections |= bool(self._outside) and self._most_in_engine == self._connections

    def _keep(self, step: Iteration) -> None:
        if not self._num_steps // _BURST_STEPS % self.thinning:
            self.steps.append(step)
        self._num_steps += 1
        if len(self.steps) >= _MOST_STEPS:
            self.steps = [each for index, each in enumerate(self.steps) if not index // _BURST_STEPS % 2]
            self.thinning *= 2
