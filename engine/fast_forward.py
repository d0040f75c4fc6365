"""A simulated core that runs stretches of like decode steps without visiting each request in each.

Its steps, times and tokens equal those of `step`, which a test checks.
"""

import copy
from collections import Counter

from msgspec import Struct

from batchscope.engine.core import EngineCore, Launched
from batchscope.engine.executors.simulated import SimulatedExecutor
from batchscope.records.iteration import Iteration

_LEAST_STEPS = 3  # fewer do not repay the look at each request


class SkippedSteps(Struct):
    """Each of the requests got a token at each of the times."""

    request_ids: list[int]
    times_s: list[float]
    iterations: list[Iteration]


class FastForwardCore(EngineCore):
    executor: SimulatedExecutor

    def fast_forward(self, until_s: float) -> SkippedSteps | None:
        """Finish steps until one ends at `until_s` or later, or the batch would change."""
        if self._ahead is None or self._stall_after or self.clock.now_s() >= until_s:
            return None
        first, clock, block = self._ahead, self.clock, self.info.tokens_per_block
        if (most := self.scheduler.steady_steps(first.plan)) < _LEAST_STEPS:
            return None
        new_blocks = Counter(-chunk.end % block for chunk in first.plan.generation)  # by step, modulo a block
        skipped = SkippedSteps([sequence.id for sequence in first.plan.yielding], [], [])
        launched, plan = first, first.plan
        for number in range(most):
            if grown := new_blocks[number % block]:
                reserved = plan.kv_blocks_reserved and plan.kv_blocks_reserved - grown
                plan = copy.copy(plan)
                plan.kv_blocks_free, plan.kv_blocks_reserved = plan.kv_blocks_free - grown, reserved
            self._num_steps += 1
            start_s = clock.now_s()
            self._pay_host_ms()
            self._ahead = Launched(plan, start_s, self.executor.repeat(launched.pending))
            skipped.iterations.append(self._finish(launched, self.executor.collect(launched.pending)))
            skipped.times_s.append(clock.now_s())
            launched = self._ahead
            if clock.now_s() >= until_s:
                break
        self.scheduler.repeat(plan, self.executor.count_up(launched.pending, len(skipped.times_s)))
        return skipped
