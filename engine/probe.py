"""Time steps of one shape, as the real scheduler and executor run them back to back."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from batchscope.engine.core import EngineCore
from batchscope.engine.scheduling.plan import StepPlan, StepResult
from batchscope.engine.scheduling.request import Request
from batchscope.engine.simulator.profile import MeasuredStep

_SETTLING_STEPS = 1  # the first finds the device idle, and may compile or allocate
_LEAST_TIMED_STEPS, _MOST_TIMED_STEPS = 3, 48
_IDLE_STEPS = 8
_MOST_STEPS = _MOST_TIMED_STEPS + _IDLE_STEPS + 8  # with those that settle and drain
LEAST_STEPS = _SETTLING_STEPS + _LEAST_TIMED_STEPS + 1
_HOST_BOUND_SHARE = 0.9
_HEAD_TOKENS = 4


class Shape(NamedTuple):
    decodes: int = 0
    decode_context: int = 0
    prompts: int = 0
    new_tokens: int = 0
    seen_tokens: int = 0  # of each prompt, before this step; a whole number of blocks
    prefixes: int = 0  # that the decodes share
    prefix_tokens: int = 0  # a whole number of blocks

    @property
    def tokens(self) -> int:
        return self.decodes + self.prompts * self.new_tokens


class _Timing(NamedTuple):
    step_ms: float
    host_ms: float
    result: StepResult
    decode_context: int


class _TimedExecutor:
    """Tells the time that the host spends waiting from the time that it works."""

    def __init__(self, core: EngineCore) -> None:
        self._inner, self._clock = core.executor, core.clock
        self.device_name, self.dtype, self.memory = core.info.device_name, core.info.dtype, core.info.memory
        self.max_graph_batch_size = core.info.max_graph_batch_size
        self.waited_s, self.result, self.decode_context = 0.0, StepResult([], 0.0), 0

    def launch(self, plan: StepPlan) -> tuple[Any, int]:
        return self._inner.launch(plan), plan.generation[0].end if plan.generation else 0

    def collect(self, step: tuple[Any, int]) -> StepResult:
        start_s = self._clock.now_s()
        self.result, self.decode_context = self._inner.collect(step[0]), step[1]
        self.waited_s = self._clock.now_s() - start_s
        return self.result


class Probe:
    def __init__(self, core: EngineCore) -> None:
        assert core.info.prefix_cache, "a prompt's earlier tokens come from it"
        self._info, self._executor = core.info, _TimedExecutor(core)
        # One scheduler for all shapes: its cache then walks the pool, which fills with real values.
        self._core = EngineCore(core.info, self._executor, core.clock)
        self._ids = itertools.count()

    def fits(self, shape: Shape) -> bool:
        info, pool = self._info, self._core.scheduler.pool
        spread = (shape.decode_context - shape.prefix_tokens) if shape.prefixes else 0
        decode, prompt = shape.decode_context + spread + _MOST_STEPS, shape.seen_tokens + shape.new_tokens + 1
        blocks = shape.decodes * pool.blocks_for(decode) + shape.prompts * pool.blocks_for(prompt)
        return (
            blocks <= pool.num_blocks
            and max(decode, prompt) <= info.max_seq_len
            and shape.tokens <= info.max_num_tokens
            and shape.decodes + shape.prompts <= info.max_batch_size
        )

    def measure(self, shape: Shape, seconds: float, *, with_idle: bool) -> MeasuredStep:
        """`with_idle` also runs it without overlap."""
        seen = self._tokens(shape.seen_tokens)
        if seen:
            self._pretend([Request(next(self._ids), [*seen, 0], 1)])
        decodes = [Request(next(self._ids), prompt, _MOST_STEPS) for prompt in self._decodes_prompts(shape)]
        self._pretend(decodes)

        def add_prompts() -> None:
            for _ in range(shape.prompts):
                self._core.scheduler.add(Request(next(self._ids), seen + self._tokens(shape.new_tokens), 1))

        timed = serial = self._run(add_prompts, self._info.overlap, _MOST_TIMED_STEPS, seconds)
        if self._info.overlap:
            serial = self._run(add_prompts, False, _IDLE_STEPS, seconds) if with_idle else []
        for request in decodes:
            self._core.scheduler.abort(request.id)
        return _sum_up(shape, timed, serial, is_overlapped=self._info.overlap)

    def _decodes_prompts(self, shape: Shape) -> Iterator[list[int]]:
        """Those that share prefixes differ in length and come in no order, as real ones do."""
        prefixes = [self._tokens(shape.prefix_tokens) for _ in range(shape.prefixes)]
        own, rng = shape.decode_context - shape.prefix_tokens, random.Random(0)
        for number in range(shape.decodes):
            if not prefixes:
                yield self._tokens(own)
                continue
            # The first has the mean length, and each pair after it too.
            change = (number + 1) // 2 * own // shape.decodes * (-1) ** number
            yield rng.choice(prefixes) + self._tokens(own + change)

    def _pretend(self, requests: list[Request]) -> None:
        """Take their prompts as computed. Their next tokens differ, or all would choose the same experts."""
        if not requests:
            return
        scheduler, limits = self._core.scheduler, self._core.scheduler.limits
        scheduler.limits = dataclasses.replace(limits, max_num_tokens=limits.kv_tokens)
        for request in requests:
            scheduler.add(request)
        plan = scheduler.schedule()
        scheduler.complete(plan, self._tokens(_HEAD_TOKENS + len(plan.yielding))[_HEAD_TOKENS:])
        scheduler.limits = limits

    def _run(
        self, add_prompts: Callable[[], None], overlap: bool, most: int, seconds: float
    ) -> list[_Timing]:
        core, executor = self._core, self._executor
        timings: list[_Timing] = []
        core.info = structs.replace(self._info, overlap=overlap)
        deadline_s = core.clock.now_s() + seconds
        if overlap:
            add_prompts()
            core.launch_ahead()
        while len(timings) < _SETTLING_STEPS + most:
            add_prompts()
            start_s = core.clock.now_s()
            core.step()
            end_s = core.clock.now_s()
            step_ms = (end_s - start_s) * 1e3
            host_ms = step_ms - executor.waited_s * 1e3
            timings.append(_Timing(step_ms, host_ms, executor.result, executor.decode_context))
            if end_s > deadline_s and len(timings) >= _SETTLING_STEPS + _LEAST_TIMED_STEPS:
                break
        if overlap:
            core.info = structs.replace(self._info, overlap=False)
            core.step()  # the one in flight
        return timings[_SETTLING_STEPS:]

    def _tokens(self, count: int) -> list[int]:
        """No two lists begin alike, and their tokens vary: a GPU runs cooler, and faster, on equal rows."""
        number, size = next(self._ids), self._info.vocab_size
        starts = np.full(count, number)
        starts[:_HEAD_TOKENS] = [number // size**place for place in range(min(count, _HEAD_TOKENS))]
        tokens: list[int] = ((starts + np.arange(count) * 7919) % size).tolist()
        return tokens


def _sum_up(
    shape: Shape, timed: list[_Timing], serial: list[_Timing], *, is_overlapped: bool
) -> MeasuredStep:
    device_ms, host_ms = median(t.result.device_ms for t in timed), median(t.host_ms for t in timed)
    context, graph_rows = round(median(t.decode_context for t in timed)), timed[-1].result.graph_rows
    decodes = (shape.decodes, context) if shape.prompts else (0, 0)
    sizes = (shape.prompts, shape.new_tokens, shape.seen_tokens + shape.new_tokens)
    return MeasuredStep(
        *(sizes if shape.prompts else (shape.decodes, 1, context)),
        _rounded(device_ms),
        *decodes,
        prefixes=shape.prefixes,
        prefix_tokens=shape.prefix_tokens,
        graph_rows=graph_rows or 0,
        host_ms=_rounded(host_ms),
        idle_ms=_rounded(median(t.step_ms for t in serial) - device_ms) if serial else None,
        waits_for_host=is_overlapped and not graph_rows and host_ms > _HOST_BOUND_SHARE * device_ms,
    )


def _rounded(ms: float) -> float:
    return max(0.001, round(ms, 3))
