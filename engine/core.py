"""The engine's step: schedule, launch, collect, account. It deals in token ids alone."""

from typing import Any

from msgspec import Struct

from batchscope.engine.clock import Clock
from batchscope.engine.executors.base import Executor
from batchscope.engine.limits import Limits
from batchscope.engine.scheduler import Output, Scheduler
from batchscope.records.iteration import EngineInfo, Iteration


class Step(Struct):
    outputs: list[Output]
    iteration: Iteration


class EngineCore:
    def __init__(
        self,
        info: EngineInfo,
        executor: Executor[Any],
        clock: Clock,
        *,
        host_ms: float = 0,
        stall_after: int = 0,
    ) -> None:
        self.info = info
        self.executor = executor
        self.scheduler = Scheduler(Limits.of(info))
        self._clock = clock
        self._host_s = host_ms / 1e3
        self._stall_after = stall_after
        self._num_steps = 0

    @property
    def stalled(self) -> bool:
        return 0 < self._stall_after <= self._num_steps

    def step(self) -> Step:
        """Run one iteration. There must be a request to serve."""
        assert not self.stalled, "a stalled engine takes no steps"
        scheduler, pool = self.scheduler, self.scheduler.pool
        start_s = self._clock.now_s()
        plan = scheduler.schedule()
        scheduled = len(plan.generation) + len(plan.context)
        assert scheduled, "requests are present and none could be scheduled"
        if self._host_s:
            self._clock.sleep_until(self._clock.now_s() + self._host_s)
        launched_s = self._clock.now_s()
        pending = self.executor.launch(plan)
        active, free = scheduler.num_requests, pool.num_free  # before finished requests leave
        result = self.executor.collect(pending)
        device_s = self._clock.now_s() - launched_s
        outputs = scheduler.complete(plan, result.tokens)
        self._num_steps += 1
        iteration = Iteration(
            iteration=self._num_steps,
            start_s=round(start_s, 6),
            step_ms=round((self._clock.now_s() - start_s) * 1e3, 3),
            device_ms=round(device_s * 1e3, 3),
            active_requests=active,
            scheduled_requests=scheduled,
            waiting_requests=active - scheduled,
            context_requests=len(plan.context),
            generation_requests=len(plan.generation),
            context_tokens=plan.context_tokens,
            paused_requests=plan.num_paused,
            kv_blocks_used=pool.num_blocks - free,
            kv_blocks_free=free,
            kv_blocks_reserved=plan.kv_blocks_reserved,
            tokens_per_block=pool.tokens_per_block,
            max_batch_size=self.info.max_batch_size,
            max_num_tokens=self.info.max_num_tokens,
            stopped_by=plan.stopped_by,
            graph_batch_size=result.graph_batch_size,
            simulated=self.info.simulated,
        )
        return Step(outputs, iteration)
