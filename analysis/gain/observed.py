"""One engine's load and speed in the performance model's terms, from its log, a sweep and a table."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from batchscope.analysis import ceilings
from batchscope.analysis.curve import Point, Series
from batchscope.analysis.gain.logged import LIGHTER, Logged
from batchscope.analysis.period import Period
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, TimedStep
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import PRIOR
from batchscope.records.finding import Cause
from batchscope.records.load import Level

_USUAL_PROMPT_RATIO, _USUAL_OUTPUT_TOKENS = 4, 200
_HELD_BACK = 0.9  # of the clients: a batch below it has met a limit, even if no queue is seen
_EXPLAINED = 1.15  # a budget that allows up to so many times the batch is what holds it
_STATIC_FILL = 0.6  # of a static batch, as its requests end one by one
REFILL_STEPS = 2.5  # for which a place in a full batch does not decode


@dataclass(frozen=True)
class Lengths:
    prompt: float
    output: float
    is_guessed: bool = False

    @classmethod
    def of(
        cls,
        prompt: float | None,
        output: float | None,
        ratio: float | None,
        context: float | None,
        guess: float,
    ) -> "Lengths":
        """Any two give the others: a running request has half of its output. `guess` scales a guess."""
        if not ratio and output and (prompt or context):
            return cls(prompt or max((context or 0) / 8, (context or 0) - output / 2), output)
        is_guessed, known_ratio = not (ratio and (prompt or context or output)), ratio
        ratio = ratio or guess * _USUAL_PROMPT_RATIO
        usual = _USUAL_OUTPUT_TOKENS * (guess if known_ratio else 1)
        output = prompt / ratio if prompt else context / (ratio + 0.5) if context else output or usual
        return cls(max(1, ratio * output), max(2, output), is_guessed)


@dataclass(frozen=True, kw_only=True)
class Observed:
    """It has a period, a level, or both."""

    period: Period | None
    level: Level | None
    levels: list[Level] = field(default_factory=list)  # all of the sweep's
    table: Series | None = None
    shared_tokens: int = 0  # of each prompt, that the prefix cache serves
    is_front_end: bool = False  # the front end is at fault, so a loaded level may time it and not the engine
    evictions_each: float = 0.0  # for each request, as a scrape beside the log counted them

    @cached_property
    def logged(self) -> Logged | None:
        return Logged(self.period) if self.period else None

    @cached_property
    def engines(self) -> int:
        """That share the clients' load."""
        return max(self.period.server.num_engines, self.period.settings.replicas or 1) if self.period else 1

    @cached_property
    def batch(self) -> float | None:
        """The places in the batch that were taken."""
        level, logged = self.level, self.logged.batch if self.logged else None
        if level and level.itl_ms.mean and not (self.period and self.period.num_evictions):
            decoding = level.output_tokens_per_s * level.itl_ms.mean / 1e3 / self.engines
            return max(1.0, decoding * (1 + REFILL_STEPS / self.lengths.output))
        if logged or level:
            return max(1.0, logged or (level.effective_batch / self.engines if level else 0))
        return self._batch_by_settings()

    def _batch_by_settings(self) -> float | None:
        if not (self.period and self.clients):
            return None
        allowed = [
            ceiling.requests
            or _STATIC_FILL * min(self.clients, self.period.settings.max_batch_size or math.inf)
            for ceiling in ceilings.binding(self.period)
            if ceiling.verdict.cause not in (Cause.HOST_BOUND, Cause.PREFILL_INTERFERENCE)
        ]
        return max(1.0, min(allowed)) if allowed else None

    @cached_property
    def tokens_per_s(self) -> float | None:
        if self.level and self.level.output_tokens_per_s:
            return self.level.output_tokens_per_s / self.engines
        if self.logged and self.logged.tokens_per_s:
            return self.logged.tokens_per_s
        return self._rate_of(self.table.top, self.batch or 1) if self.table else None

    @cached_property
    def lengths(self) -> Lengths:
        return self.lengths_guessing(1)

    def lengths_guessing(self, guess: float) -> Lengths:
        level, logged = self.level, self.logged
        output = level.output_tokens / level.completed if level and level.completed else None
        if level and level.mean_input_tokens and output:
            return Lengths(level.mean_input_tokens, output)
        if not logged:
            return Lengths.of(None, output, None, None, guess)
        settings = logged.period.settings
        output = output or settings.generated_tokens or settings.output_tokens
        return Lengths.of(logged.prompt_tokens, output, logged.prompt_ratio, logged.context_tokens, guess)

    @cached_property
    def clients(self) -> int | None:
        """The requests that want to be in the engine at once."""
        if period := self.period:
            seen = period.typical.active if period.samples else 0
            return max(period.demand or 0, period.server.intended_clients or 0, seen) or None
        return self.level.concurrency if self.level else None

    @property
    def hides_its_queue(self) -> bool:
        period = self.period
        if not (period and period.samples) or self.level or period.server.intended_clients:
            return False
        may_hide = self.clients == period.typical.scheduled and period.may_hide_a_queue(period.typical)
        return may_hide or self.is_front_end  # the engine never sees what the front end holds back

    def demand(self, lengths: Lengths) -> Demand:
        shared, rate_per_s = min(self.shared_tokens, max(0, lengths.prompt - 1)), self._rate_per_s(lengths)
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
        logged, batch, clients = self.logged, self.batch or math.inf, max(self.clients or 1, self.batch or 1)
        evictions = self.evictions_each or (logged.evictions_each(demand.output.mean) if logged else 0)
        closed = replace(demand, clients=clients, rate_per_s=None, evictions_each=evictions)
        life, samples = predict(deployment, closed, PRIOR).life, self.period.samples if self.period else []
        is_budget = life.gaps.mixed_share == 1 and life.decodes <= _EXPLAINED * batch
        has_queue = 2 * sum(bool(sample.waiting) for sample in samples) > len(samples)
        if batch < (1 if has_queue else _HELD_BACK) * clients and not is_budget:
            deployment = replace(deployment, max_batch_size=batch, kv_tokens=math.inf)
        gap_ms = self.level.itl_ms.p50 if self.level else None
        return MeasuredLoad(deployment, closed, self.tokens_per_s, median_gap_ms=gap_ms)

    def measurements(self, deployment: Deployment, demand: Demand) -> list[Measurement]:
        """Single steps say the most, as they need no model of the schedule. Else two loads do."""
        if self.logged and (steps := self.logged.mean_steps):
            device = replace(deployment, overlap=True, host_ms=0)
            return [
                TimedStep(device, step_of(device, demand, decodes, tokens), ms)
                for decodes, tokens, ms in steps
            ]
        is_slowed = self.is_front_end and (self.batch or 0) >= _HELD_BACK * (self.clients or 0)
        ran = None if is_slowed else self.as_it_ran(deployment, demand)
        return list(filter(None, [ran, self._lightest(deployment, demand)]))

    def _lightest(self, deployment: Deployment, demand: Demand) -> MeasuredLoad | None:
        def load(clients: float, *figures: float | None) -> MeasuredLoad:
            return MeasuredLoad(deployment, replace(demand, clients=clients, rate_per_s=None), *figures)

        most = (self.batch or 0) / LIGHTER
        for level in sorted(self.levels, key=lambda level: level.concurrency):
            is_light = level.concurrency <= max(1, most) and level is not self.level
            if is_light and level.completed and not (level.rate or level.speedup):
                return load(
                    level.concurrency, level.output_tokens_per_s, level.ttft_ms.mean, None, level.itl_ms.p50
                )
        if self.table and (point := self.table.points[0]).concurrency <= most:
            rate = self._rate_of(point, point.concurrency / self.engines)
            return load(point.concurrency, rate and rate * self.engines, point.ttft_s and 1e3 * point.ttft_s)
        # Under arrivals a light batch comes and goes, and its rate holds idle time.
        found = self.logged.lightest_rate(most) if self.logged and demand.clients else None
        return load(*found) if found else None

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
        if not (self.logged and self.tokens_per_s) or self.logged.period.server.intended_clients:
            return None
        growth_per_s = self.logged.backlog_growth_per_s
        return None if growth_per_s is None else self.tokens_per_s / lengths.output + growth_per_s
