"""What a window's samples show of the load and of the speed. What they do not show is None."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, linear_regression, median
from typing import NamedTuple

from batchscope.analysis.evidence.steps import batch_behind, prompt_share
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.server_log import EventKind, Sample

_TIMED_SHARE = 0.5
_LEAST_COUNTED_S = 5
_IDLE_GAPS = 8
_FEW_RATES = 3
_LULL = 0.2  # of the peak load


class MeanStep(NamedTuple):
    decodes: float
    prompt_tokens: float
    ms: float


@dataclass(frozen=True)
class Rates:
    window: Window

    @cached_property
    def batch(self) -> float | None:
        samples = self._rated or self.window.samples
        return fmean(sample.scheduled for sample in samples) if samples else None

    @cached_property
    def tokens_per_s(self) -> float | None:
        if self._rated:
            return fmean(sample.output_tokens_per_s or 0 for sample in self._rated)
        step_ms = fmean(s.step_ms or 0 for s in self._timed) if self._timed else _counted_step_ms(self._steps)
        return 1e3 * self._outputs / len(self._steps) / step_ms if step_ms and self._outputs else None

    @cached_property
    def prompt_tokens(self) -> float | None:
        if not (self.window.is_long and self._prompts_started):
            return self.window.settings.prompt_tokens
        return sum(sample.context_tokens or 0 for sample in self.window.samples) / self._prompts_started

    @cached_property
    def prompt_ratio(self) -> float | None:
        """Prompt tokens computed for each output token. A few steps say nothing of how often prompts come."""
        if self._steps and self.window.is_long and self._outputs:
            prompt_tokens = sum(step.context_tokens or 0 for step in self._steps)
            return prompt_tokens / (1 + self.evictions_each()) / self._outputs or None
        if self.window.is_long and any(sample.steps > 1 for sample in self.window.samples):
            share = prompt_share(self.window.samples)  # each line of decoding stands for many steps
            return share / (1 - share) if share and share < 1 else None
        rated = [s for s in self._rated or self.window.busy if s.prompt_tokens_per_s is not None]
        output = sum(sample.output_tokens_per_s or 0 for sample in rated)
        return sum(sample.prompt_tokens_per_s or 0 for sample in rated) / output or None if output else None

    @cached_property
    def context_tokens(self) -> float | None:
        shares = [
            (sample.kv_usage or 0) / sample.scheduled
            for sample in self.window.samples
            if sample.kv_usage and sample.scheduled
        ]
        return fmean(shares) * tokens if shares and (tokens := self.window.replica.pool_tokens) else None

    def evictions_each(self, output_tokens: float = 1) -> float:
        """For each request. Only snapshots need its length."""
        window = self.window
        evictions = sum(sample.paused or 0 for sample in window.busy) * window.replica.log.thinning
        if self._steps:  # each evicted request is started again
            evictions = sum(step.paused or 0 for step in self._steps)
            return evictions / max(1, self._prompts_started - evictions)
        if len(window.samples) == 1:  # a lone scrape counts both since the server's start
            finished = sum(event.finished or 0 for event in window.events_of(EventKind.EVICTED))
            return (window.num_evictions or 0) / finished if finished else 0.0
        times_s = [sample.time_s for sample in window.busy if sample.time_s is not None] or [0]
        requests = (max(times_s) - min(times_s)) * (self.tokens_per_s or 0) / output_tokens
        return evictions / requests if requests else 0.0

    @cached_property
    def backlog_growth_per_s(self) -> float | None:
        return backlog_growth(
            [(s.time_s, s.active) for s in self.window.busy if s.time_s is not None and s.scheduled]
        )

    @cached_property
    def mean_steps(self) -> list[MeanStep]:
        """One of each size that was timed: on the device, where the log gives that."""
        by_size = defaultdict(list)
        for step in self._timed:
            size = round(math.log(step.tokens or 1, 4)), bool(step.context_tokens)
            by_size[size].append(
                (step.generating, step.context_tokens or 0, step.device_ms or step.step_ms or 0)
            )
        means = [MeanStep(*map(fmean, zip(*same, strict=True))) for same in by_size.values()]
        earlier = (s for s in self.window.replica.samples if s.tokens and s.step_ms and not s.context_tokens)
        lightest = sorted((s.tokens or 0, s.device_ms or s.step_ms or 0) for s in earlier) if means else []
        times_ms = [ms for tokens, ms in lightest if tokens == lightest[0][0]]
        return [*means, MeanStep(lightest[0][0], 0, median(times_ms))] if lightest else means

    def lightest_rate(self, most: float) -> tuple[int, float] | None:
        """The smallest batch that ran steadily, up to that size, and its output tokens a second."""
        light = [
            s for s in self._settled(self.window.replica.samples) if s.scheduled <= most and not s.waiting
        ]
        least = min((sample.scheduled for sample in light), default=0)
        rates = [sample.output_tokens_per_s or 0 for sample in light if sample.scheduled == least]
        return (least, median(rates)) if len(rates) > 1 else None

    def _settled(self, samples: list[Sample]) -> list[Sample]:
        return [s for s in samples if s.output_tokens_per_s and batch_behind(self.window, s)]

    @cached_property
    def _rated(self) -> list[Sample]:
        rated = self._settled(self.window.samples)
        return rated[len(rated) > _FEW_RATES :]  # the first may hold the prompts of all the clients

    @cached_property
    def _steps(self) -> list[Sample]:
        samples = self.window.samples if self.window.has_steps else []
        return [sample for sample in samples if sample.tokens and sample.context_tokens is not None]

    @cached_property
    def _timed(self) -> list[Sample]:
        timed = [step for step in self._steps if step.step_ms]
        return timed if len(timed) >= _TIMED_SHARE * len(self.window.samples) else []

    @cached_property
    def _outputs(self) -> int:
        return sum(step.generating for step in self._steps) + self._prompts_started

    @cached_property
    def _prompts_started(self) -> int:
        """The last prompt of a full step is most likely cut, and goes on in the next."""
        settings = self.window.settings
        budget = settings.max_num_tokens or self.window.replica.most_tokens
        full = math.inf if settings.chunked_prefill is False else budget - (settings.tokens_per_block or 1)
        return sum(
            s.context_requests - ((s.tokens or 0) > full) for s in self.window.samples if s.context_requests
        )


def backlog_growth(timed: Sequence[tuple[float, float]]) -> float | None:
    """In requests a second. None for a closed loop, which holds at one number what arrivals let wander."""
    peak = max((active for _, active in timed), default=0)
    near = [index for index, (_, active) in enumerate(timed) if active >= NEAR * peak]
    if not near:
        return None
    # What came before the last lull is another load, such as a warm-up.
    start = next((index + 1 for index in range(near[0], -1, -1) if timed[index][1] <= _LULL * peak), 0)
    times_s, actives = zip(*timed[start : near[-1] + 1], strict=True)
    if 2 * len(near) > len(actives) or times_s[0] == times_s[-1]:
        return None
    return max(0.0, linear_regression(times_s, actives).slope)


def _counted_step_ms(steps: list[Sample]) -> float:
    """Whole-second timestamps give the mean step, by how far the counter moves between them. Else 0."""
    ticks = [(s.time_s, s.iteration) for s in steps if s.time_s is not None and s.iteration is not None]
    firsts = [next(same) for _, same in itertools.groupby(ticks, key=lambda tick: tick[0])][1:]
    gaps = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(firsts)]
    usual_s = median([seconds for seconds, _ in gaps] or [0])  # a far longer gap holds idle time
    busy = [(seconds, count) for seconds, count in gaps if 0 < seconds <= _IDLE_GAPS * usual_s and count > 0]
    total_s = sum(seconds for seconds, _ in busy)
    return 1e3 * total_s / sum(count for _, count in busy) if total_s >= _LEAST_COUNTED_S else 0.0
