"""What the evidence shows of a server's load and of its speed, in the performance model's terms."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, linear_regression, median

from batchscope.analysis.curve import Point, Series
from batchscope.analysis.period import Period
from batchscope.analysis.pool import share_each
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, TimedStep
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import PRIOR
from batchscope.records.load import Level
from batchscope.records.server_log import Sample

_USUAL_PROMPT_RATIO, _USUAL_OUTPUT_TOKENS = 4, 200
_TIMED_SHARE = 0.5
_LIGHTER = 1.5  # a batch must be this many times smaller to show how steps grow
_LEAST_COUNTED_S = 5
_IDLE_GAPS = 8
_FEW_RATES = 3
_NEAR_THE_PEAK, _LULL = 0.9, 0.2
_EXPLAINED = 1.15  # known limits that allow up to so many times the batch are what holds it
_REFILL_STEPS = 2.5  # for which a place in a full batch does not decode


@dataclass(frozen=True)
class Lengths:
    prompt: float
    output: float
    is_guessed: bool = False


@dataclass(frozen=True, kw_only=True)
class Observed:
    """Of one engine. It has a period of its log, a level of a sweep, or both."""

    period: Period | None
    level: Level | None
    levels: list[Level] = field(default_factory=list)  # all of the sweep's
    table: Series | None = None
    shared_tokens: int = 0  # of each prompt, that the prefix cache serves

    @cached_property
    def samples(self) -> list[Sample]:
        return self.period.samples if self.period else []

    @cached_property
    def engines(self) -> int:
        """That share the clients' load."""
        return max(self.period.server.num_engines, self.period.settings.replicas or 1) if self.period else 1

    @cached_property
    def batch(self) -> float | None:
        """The places in the batch that were taken."""
        level, period = self.level, self.period
        if level and level.itl_ms.mean and not (period and period.num_evictions):
            decoding = level.output_tokens_per_s * level.itl_ms.mean / 1e3 / self.engines
            return max(1.0, decoding * (1 + _REFILL_STEPS / self.lengths.output))
        if self.samples:
            return max(1.0, fmean(sample.scheduled for sample in self._rated or self.samples))
        return level and max(1.0, level.effective_batch / self.engines)

    @cached_property
    def tokens_per_s(self) -> float | None:
        if self.level and self.level.output_tokens_per_s:
            return self.level.output_tokens_per_s / self.engines
        if self._rated:
            return fmean(sample.output_tokens_per_s or 0 for sample in self._rated)
        if self._steps and (step_ms := self._mean_step_ms):
            return 1e3 * self._outputs / len(self._steps) / step_ms or None
        return self.table and self._rate_of(self.table.top, self.batch or 1)

    @cached_property
    def lengths(self) -> Lengths:
        level, period = self.level, self.period
        if level and level.completed and level.mean_input_tokens:
            return Lengths(level.mean_input_tokens, level.output_tokens / level.completed)
        prompt = period and period.settings.prompt_tokens
        output = period and (period.settings.generated_tokens or period.settings.output_tokens)
        if level and level.completed:
            output = level.output_tokens / level.completed
        ratio, context = self._prompt_ratio, self._context_tokens
        if (started := self._prompts_started) and period and period.is_long:
            prompt = sum(sample.context_tokens or 0 for sample in self.samples) / started
        # Any two of these give the others, as a running request has half of its output.
        if ratio and (prompt or context or output):
            output = prompt / ratio if prompt else context / (ratio + 0.5) if context else output
            prompt = ratio * (output or 0)
        elif context and output and not prompt:
            prompt = max(context / 8, context - output / 2)
        if prompt and output:
            return Lengths(prompt, max(2, output))
        ratio = ratio or _USUAL_PROMPT_RATIO
        output = output or (
            prompt / ratio if prompt else context / (ratio + 0.5) if context else _USUAL_OUTPUT_TOKENS
        )
        return Lengths(ratio * output, max(2, output), is_guessed=True)

    @cached_property
    def clients(self) -> float | None:
        """The requests that want to be in the engine at once."""
        if period := self.period:
            return max(period.demand or 0, period.server.intended_clients or 0, self._typical_active) or None
        return self.level and self.level.concurrency

    def demand(self, lengths: Lengths) -> Demand:
        shared = min(self.shared_tokens, lengths.prompt - 1)
        rate_per_s = self._rate_per_s(lengths)
        return Demand(
            prompt=Tokens.fixed(lengths.prompt),
            output=Tokens.fixed(lengths.output),
            clients=None if rate_per_s else self.clients,
            rate_per_s=rate_per_s,
            hit_rate=shared / lengths.prompt,
            shared_tokens=shared,
        )

    def as_it_ran(self, deployment: Deployment, demand: Demand) -> MeasuredLoad:
        """The load under judgement. Unless the budget explains its batch, a limit of that size stands in."""
        level, batch = self.level, self.batch or math.inf
        clients = max(self.clients or 1, self.batch or 1)
        closed = replace(demand, clients=clients, rate_per_s=None)
        life = predict(deployment, closed, PRIOR).life
        is_budget = life.mixed_share == 1 and life.decodes <= _EXPLAINED * batch
        if batch < _NEAR_THE_PEAK * clients and not is_budget:
            deployment = replace(deployment, max_batch_size=batch, kv_tokens=math.inf)
        gap_ms = level.itl_ms.p50 if level and not self._timed else None
        return MeasuredLoad(deployment, closed, self.tokens_per_s, median_gap_ms=gap_ms)

    def others(self, deployment: Deployment, demand: Demand) -> list[Measurement]:
        """Single steps, and the lightest load."""
        return [*self._timed_steps(deployment, demand), *self._light_loads(deployment, demand)[:1]]

    def _light_loads(self, deployment: Deployment, demand: Demand) -> list[MeasuredLoad]:
        def at(clients: float) -> Demand:
            return replace(demand, clients=clients, rate_per_s=None)

        most, loads = (self.batch or 0) / _LIGHTER, []
        for level in sorted(self.levels, key=lambda level: level.concurrency):
            is_light = level.concurrency <= max(1, most) and level is not self.level
            if is_light and level.completed and not (level.rate or level.speedup):
                figures = level.output_tokens_per_s, level.ttft_ms.mean, None, level.itl_ms.p50
                loads.append(MeasuredLoad(deployment, at(level.concurrency), *figures))
        if self.table and (point := self.table.points[0]).concurrency <= most:
            ttft_ms, rate = point.ttft_s and 1e3 * point.ttft_s, self._rate_of(point, point.concurrency)
            loads.append(
                MeasuredLoad(deployment, at(point.concurrency), rate and rate * self.engines, ttft_ms)
            )
        # Under arrivals a light batch comes and goes, and its rate holds idle time.
        settled = _settled(self.period.server.samples) if self.period and demand.clients else []
        light = [sample for sample in settled if sample.scheduled <= most and not sample.waiting]
        least = min((sample.scheduled for sample in light), default=0)
        if len(rates := [s.output_tokens_per_s or 0 for s in light if s.scheduled == least]) > 1:
            loads.append(MeasuredLoad(deployment, at(least), median(rates)))
        return loads

    def _timed_steps(self, deployment: Deployment, demand: Demand) -> list[TimedStep]:
        """The mean step of each size."""
        by_size = defaultdict(list)
        for sample in self._timed:
            by_size[round(math.log(sample.tokens or 1, 4)), bool(sample.context_tokens)].append(sample)
        means = [
            map(
                fmean,
                zip(*((s.generating, s.context_tokens or 0, s.step_ms or 0) for s in same), strict=True),
            )
            for same in by_size.values()
        ]
        steps = [TimedStep(deployment, step_of(deployment, demand, n, tokens), ms) for n, tokens, ms in means]
        if self._timed and self.period and (light := self.period.server.light_step):
            steps.append(TimedStep(deployment, step_of(deployment, demand, light[0], 0), light[1]))
        return steps

    def _rate_of(self, point: Point, batch: float) -> float | None:
        if self.table and self.table.unit == "tokens/s":
            return point.throughput / self.engines
        if point.itl_s:
            return batch / point.itl_s
        return None if self.lengths.is_guessed else point.throughput * self.lengths.output / self.engines

    def _rate_per_s(self, lengths: Lengths) -> float | None:
        """None for a closed loop."""
        if level := self.level:
            is_open = level.rate or level.speedup
            return is_open and level.sent / max(level.full_load_end_s - level.start_s, 1e-6) / self.engines
        if not (self.period and self.tokens_per_s) or self.period.server.intended_clients:
            return None
        growth_per_s = _backlog_growth(self.period.busy)
        return None if growth_per_s is None else self.tokens_per_s / lengths.output + growth_per_s

    @cached_property
    def _typical_active(self) -> int:
        return self.period.typical.active if self.period and self.samples else 0

    @cached_property
    def _rated(self) -> list[Sample]:
        loaded = set(map(id, self.samples))
        rated = [s for s in _settled(self.period.server.samples) if id(s) in loaded] if self.period else []
        return rated[len(rated) > _FEW_RATES :]  # the first may hold the prompts of all the clients

    @cached_property
    def _steps(self) -> list[Sample]:
        is_each_step = self.period and self.period.has_steps
        return [s for s in self.samples if s.tokens and s.context_tokens is not None] if is_each_step else []

    @cached_property
    def _timed(self) -> list[Sample]:
        timed = [step for step in self._steps if step.step_ms]
        return timed if len(timed) >= _TIMED_SHARE * len(self.samples) else []

    @cached_property
    def _mean_step_ms(self) -> float:
        return (
            fmean(step.step_ms or 0 for step in self._timed) if self._timed else _counted_step_ms(self._steps)
        )

    @cached_property
    def _outputs(self) -> int:
        return sum(step.generating for step in self._steps) + self._prompts_started

    @cached_property
    def _prompts_started(self) -> int:
        """The last prompt of a full step is most likely cut, and goes on in the next."""
        if not (period := self.period):
            return 0
        settings = period.settings
        budget = (
            math.inf
            if settings.chunked_prefill is False
            else settings.max_num_tokens or period.server.most_tokens
        )
        return sum(
            (sample.context_requests or 0)
            - (budget - (sample.tokens or 0) < (settings.tokens_per_block or 1))
            for sample in self.samples
            if sample.context_requests
        )

    @cached_property
    def _prompt_ratio(self) -> float | None:
        """Prompt tokens computed for each output token."""
        if not (period := self.period):
            return None
        if self._steps and period.is_long and self._outputs:  # a few say nothing of how often prompts come
            return sum(step.context_tokens or 0 for step in self._steps) / self._outputs or None
        rated = [
            each for each in period.busy if each.prompt_tokens_per_s is not None and each.output_tokens_per_s
        ]
        rated = [each for each in self._rated if each.prompt_tokens_per_s is not None] or rated
        if not rated:
            return None
        return (
            fmean(s.prompt_tokens_per_s or 0 for s in rated)
            / fmean(s.output_tokens_per_s or 0 for s in rated)
            or None
        )

    @cached_property
    def _context_tokens(self) -> float | None:
        shares = [share_each(sample) for sample in self.samples if sample.kv_usage and sample.scheduled]
        return fmean(shares) * (self.period.pool.tokens or 0) if self.period and shares else None


def _backlog_growth(busy: list[Sample]) -> float | None:
    """In requests a second. None for a closed loop, which holds at one number what arrivals let wander."""
    timed = [(s.time_s, s.active) for s in busy if s.time_s is not None and s.scheduled]
    peak = max((active for _, active in timed), default=0)
    near = [index for index, (_, active) in enumerate(timed) if active >= _NEAR_THE_PEAK * peak]
    if not near:
        return None
    # What came before the last lull is another load, such as a warm-up.
    start = next((index + 1 for index in range(near[0], -1, -1) if timed[index][1] <= _LULL * peak), 0)
    times_s, actives = zip(*timed[start : near[-1] + 1], strict=True)
    if 2 * len(near) > len(actives) or times_s[0] == times_s[-1]:
        return None
    return max(0.0, linear_regression(times_s, actives).slope)


def _settled(samples: list[Sample]) -> list[Sample]:
    """A rate is a mean since the one before, so it is its batch's only if that hardly changed meanwhile."""
    kept, since = [], []
    for sample in samples:
        since.append(sample.scheduled)
        if sample.output_tokens_per_s is not None:
            if sample.output_tokens_per_s and 0 < max(since) <= _LIGHTER * min(since):
                kept.append(sample)
            since = [sample.scheduled]
    # The first of them may have begun before the load did.
    return kept[1:] if len(kept) > 1 and kept[0] is samples[0] else kept


def _counted_step_ms(steps: list[Sample]) -> float:
    """Whole-second timestamps give the mean step, by how far the counter moves between them. Else 0."""
    ticks = [(s.time_s, s.iteration) for s in steps if s.time_s is not None and s.iteration is not None]
    firsts = [next(same) for _, same in itertools.groupby(ticks, key=lambda tick: tick[0])][1:]
    gaps = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(firsts)]
    usual_s = median([seconds for seconds, _ in gaps] or [0])  # a far longer gap holds idle time
    busy = [(seconds, count) for seconds, count in gaps if 0 < seconds <= _IDLE_GAPS * usual_s and count > 0]
    total_s = sum(seconds for seconds, _ in busy)
    return 1e3 * total_s / sum(count for _, count in busy) if total_s >= _LEAST_COUNTED_S else 0.0
