"""The engine's step: schedule, launch, collect, account. It deals in token ids alone."""

from typing import Any

from msgspec import Struct

from batchscope.engine.clock import Clock
from batchscope.engine.executors.base import Executor
from batchscope.engine.scheduling.limits import Limits
from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.engine.scheduling.scheduler import Output, Scheduler
from batchscope.records.iteration import EngineInfo, Iteration


class Step(Struct):
    outputs: list[Output]
    iteration: Iteration


class Launched(Struct):
    plan: StepPlan
    start_s: float
    pending: Any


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
        self.clock = clock
        self._host_s = host_ms / 1e3
        self._stall_after = stall_after
        self._num_steps = 0
        self._ahead: Launched | None = None
        self._last_end_s = 0.0

    @property
    def busy(self) -> bool:
        """A step may be in flight though all its requests have ended."""
        return self._ahead is not None or self.scheduler.can_schedule

    @property
    def stalled(self) -> bool:
        return 0 < self._stall_after <= self._num_steps

    def step(self) -> Step:
        """Finish one iteration. With overlap, the next is launched first. The core must be busy."""
        assert not self.stalled, "a stalled engine takes no steps"
        launched, self._ahead = self._ahead or self._launch(), None
        self._num_steps += 1
        if self.info.overlap and self.scheduler.can_schedule and not self.stalled:
            self.launch_ahead()
        result = self.executor.collect(launched.pending)
        return Step(self.scheduler.complete(launched.plan, result.tokens), self._finish(launched, result))

    def launch_ahead(self) -> None:
        """Start the next iteration now, so that requests added from here on join the one after."""
        assert self._ahead is None
        self._ahead = self._launch()

    def _launch(self) -> Launched:
        start_s = self.clock.now_s()
        plan = self.scheduler.schedule()
        assert plan.generation or plan.context, "requests are present and none could be scheduled"
        self._pay_host_ms()
        return Launched(plan, start_s, self.executor.launch(plan))

    def _pay_host_ms(self) -> None:
        if self._host_s:
            self.clock.sleep_until(self.clock.now_s() + self._host_s)

    def _finish(self, launched: Launched, result: StepResult) -> Iteration:
        # Overlapped steps are timed from the end of the one before, so that step times add up.
        start_s, self._last_end_s = max(launched.start_s, self._last_end_s), self.clock.now_s()
        plan = launched.plan
        info, scheduled = self.info, len(plan.generation) + len(plan.context)
        context_tokens, rows = plan.context_tokens, result.graph_rows
        return Iteration(
            iteration=self._num_steps,
            start_s=round(start_s, 6),
            step_ms=round((self._last_end_s - start_s) * 1e3, 3),
            device_ms=round(result.device_ms, 3),
            active_requests=plan.num_active,
            scheduled_requests=scheduled,
            waiting_requests=plan.num_active - scheduled,
            context_requests=len(plan.context),
            generation_requests=len(plan.generation),
            context_tokens=context_tokens,
            cached_tokens=plan.cached_tokens,
            paused_requests=plan.num_paused,
            kv_blocks_used=info.memory.kv_blocks - plan.kv_blocks_free,
            kv_blocks_free=plan.kv_blocks_free,
            kv_blocks_reserved=plan.kv_blocks_reserved,
            tokens_per_block=info.tokens_per_block,
            max_batch_size=info.max_batch_size,
            max_num_tokens=info.max_num_tokens,
            stopped_by=plan.stopped_by,
            graph_batch_size=rows,
            graph_padding=rows - len(plan.generation) - context_tokens if rows else 0,
            simulated=info.simulated,
        )
