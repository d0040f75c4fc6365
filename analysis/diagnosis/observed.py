"""One engine's load and speed in the performance model's terms, from its log, a sweep and a table."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from batchscope.analysis.causes.base import MOST_CLIENTS
from batchscope.analysis.evidence.rates import Rates, backlog_growth
from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.evidence.steps import hit_rate_under
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.analysis.stats.curve import Point, Series
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, TimedStep
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import PRIOR
from batchscope.records.load import Level

_USUAL_PROMPT_RATIO, _USUAL_OUTPUT_TOKENS = 4, 200
_EXPLAINED = 1.15  # a budget that allows up to so many times the batch is what holds it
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
    window: Window
    allowed: float | None = None  # the requests that its settings let run, where the batch was not seen
    is_front_end: bool = False  # the front end is at fault, so a loaded level may time it and not the engine
    is_peer: bool = False  # of a slow replica, which a light level timed too
    is_mean: bool = False  # the fleet's mean replica stands for it: their misses make replicas unlike

    @property
    def level(self) -> Level | None:
        return self.window.level

    @property
    def table(self) -> Series | None:
        series = self.window.context.series
        return series if series and series.place and series.unit and series.points[0].concurrency else None

    @property
    def engines(self) -> int:
        return self.window.engines

    @cached_property
    def logged(self) -> Rates:
        """Of the source that has rates: a lone scrape has none."""
        own, other = Rates(self.window), self.window.other and Rates(self.window.other)
        return other if other and other.tokens_per_s and not own.tokens_per_s and not self.level else own

    def evictions_each(self, output_tokens: float) -> float:
        sources = filter(None, [self.window, self.window.other])
        return max(Rates(each).evictions_each(output_tokens) for each in sources)

    @cached_property
    def batch(self) -> float | None:
        """The places in the batch that were taken."""
        level, logged = self.level, self.logged.batch
        if self.is_uneven:
            return logged or self.allowed
        if level and level.itl_ms.mean and not self.window.num_evictions:
            decoding = level.output_tokens_per_s * level.itl_ms.mean / 1e3 / self.engines
            return max(1.0, decoding * (1 + REFILL_STEPS / self.lengths.output))
        if level and (self.window.is_from_clients or not logged):
            return max(1.0, level.effective_batch / self.engines)
        return logged or self.allowed

    @cached_property
    def tokens_per_s(self) -> float | None:
        if self.level and self.level.output_tokens_per_s:
            return self.level.output_tokens_per_s * self.window.output_ratio / self.engines
        if self.logged.tokens_per_s:
            return self.logged.tokens_per_s
        return self._rate_of(self.table.top, self.batch or 1) if self.table else None

    @property
    def mean_tokens_per_s(self) -> float | None:
        """Of the fleet's mean replica."""
        return self.tokens_per_s and self.tokens_per_s / self.window.output_ratio

    @property
    def is_uneven(self) -> bool:
        """Then the clients' timings are not this replica's."""
        ratios = self.window.load_ratio, self.window.output_ratio
        return not (self.is_mean or all(NEAR**2 < x < NEAR**-2 for x in ratios))

    @cached_property
    def lengths(self) -> Lengths:
        return self.lengths_guessing(1)

    def lengths_guessing(self, guess: float) -> Lengths:
        level, logged = self.level, self.logged
        output = level.output_tokens / level.completed if level and level.completed else None
        if level and level.mean_input_tokens and output:
            return Lengths(level.mean_input_tokens, output)
        settings = logged.window.settings
        output = output or settings.generated_tokens or settings.output_tokens
        return Lengths.of(logged.prompt_tokens, output, logged.prompt_ratio, logged.context_tokens, guess)

    @cached_property
    def clients(self) -> int | None:
        """The requests that want to be in the engine at once."""
        window = self.window
        if self.is_mean:
            return math.ceil((window.context.clients or 1) / self.engines)
        if window.beside and window.shows_queue and not window.lacks_requests(MOST_CLIENTS):
            return math.ceil(window.mean_active)  # its share wanders, though the fleet's load is steady
        return (
            max(window.demand or 0, window.clients or 0, window.typical.active if window.samples else 0)
            or None
        )

    @property
    def mean_clients(self) -> float | None:
        """Of the fleet's mean replica."""
        window = self.window
        if not window.beside:
            return self.clients
        stated = window.context.clients or 0
        return max(1.0, float(window.beside.active.mean()), stated / self.engines)

    @property
    def hides_its_queue(self) -> bool:
        window = self.window
        if not window.samples or self.level or window.clients:
            return False
        may_hide = self.clients == window.typical.scheduled and window.may_hide_a_queue
        return may_hide or self.is_front_end  # the engine never sees what the front end holds back

    def demand(self, lengths: Lengths) -> Demand:
        """On the fleet's mean replica, which each is like once the fix is made."""
        settings = self.window.settings
        cached = (settings.shared_tokens or 0) * (settings.prefix_cache is not False) * bool(self.level)
        shared, rate_per_s = min(cached, max(0, lengths.prompt - 1)), self._rate_per_s(lengths)
        level, population = self.level, self.window.context.population
        clients = population / self.engines if population else self.mean_clients
        return Demand(
            prompt=Tokens.fixed(lengths.prompt),
            output=Tokens.fixed(lengths.output),
            clients=None if rate_per_s else clients,
            rate_per_s=rate_per_s,
            hit_rate=hit_rate_under(self.window, level)
            if level and level.conversations
            else shared / lengths.prompt,
            shared_tokens=shared,
            think_s=level.mean_think_s if level else 0,
        )

    def as_it_ran(self, deployment: Deployment, demand: Demand) -> MeasuredLoad:
        """The load under judgement. Unless the budget explains its batch, a limit of that size stands in."""
        batch, clients = self.batch or math.inf, max(self.clients or 1, self.batch or 1)
        evictions = self.evictions_each(demand.output.mean)
        closed = replace(demand, clients=clients, rate_per_s=None, think_s=0, evictions_each=evictions)
        life = predict(deployment, closed, PRIOR).life
        samples = self.window.samples * (not self.window.is_from_clients)
        is_budget = life.gaps.mixed_share == 1 and life.decodes <= _EXPLAINED * batch
        has_queue = 2 * sum(bool(sample.waiting) for sample in samples) > len(samples)
        if batch < (1 if has_queue else NEAR) * clients and not is_budget:
            deployment = replace(deployment, max_batch_size=batch, kv_tokens=math.inf)
        gap_ms = self.level.itl_ms.p50 if self.level and not self.is_uneven else None
        return MeasuredLoad(deployment, closed, self.tokens_per_s, median_gap_ms=gap_ms)

    def measurements(self, deployment: Deployment, demand: Demand) -> list[Measurement]:
        """Single steps say the most, as they need no model of the schedule. Else two loads do."""
        if steps := self.logged.mean_steps:
            device = replace(deployment, overlap=True, host_ms=0)
            return [
                TimedStep(device, step_of(device, demand, decodes, tokens), ms)
                for decodes, tokens, ms in steps
            ]
        is_slowed = self.is_front_end and (self.batch or 0) >= NEAR * (self.clients or 0)
        ran = None if is_slowed else self.as_it_ran(deployment, demand)
        return list(filter(None, [ran, self._lightest(deployment, demand)]))

    def _lightest(self, deployment: Deployment, demand: Demand) -> MeasuredLoad | None:
        def load(clients: float, *figures: float | None) -> MeasuredLoad:
            return MeasuredLoad(
                deployment, replace(demand, clients=clients, rate_per_s=None, think_s=0), *figures
            )

        most = (self.batch or 0) / STEADY
        for level in sorted(self.window.context.levels, key=lambda level: level.concurrency):
            is_light = level.concurrency <= max(1, most) and level is not self.level and not self.is_peer
            if is_light and level.completed and not (level.rate or level.speedup or level.thinking):
                return load(
                    level.concurrency, level.output_tokens_per_s, level.ttft_ms.mean, None, level.itl_ms.p50
                )
        for level in self.window.context.of_turns[:1] * (not self.is_peer):
            decoding = max(1.0, (level.decoding or 0) / self.engines)
            if decoding <= most and level.itl_ms.p50:  # its clients pause, so only its steps tell anything
                alike = replace(demand, prompt=Tokens.fixed(level.mean_input_tokens or 1))
                closed = replace(alike, clients=decoding, rate_per_s=None, think_s=0)
                return MeasuredLoad(deployment, closed, None, median_gap_ms=level.itl_ms.p50)
        if self.table and (point := self.table.points[0]).concurrency <= most:
            rate = self._rate_of(point, point.concurrency / self.engines)
            return load(point.concurrency, rate and rate * self.engines, point.ttft_s and 1e3 * point.ttft_s)
        # Under arrivals, or behind a router, a light batch comes and goes, and its rate holds idle time.
        found = self.logged.lightest_rate(most) if demand.clients and not self.window.beside else None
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
            sent_per_s = level.sent / max(level.full_load_end_s - level.start_s, 1e-6)
            has_drain = level.rate and level.full_load_end_s >= level.end_s
            return (level.rate or level.speedup) and ((has_drain and level.rate) or sent_per_s) / self.engines
        if not self.tokens_per_s or self.window.clients:
            return None
        growth_per_s = self._growth_per_s
        if growth_per_s is None:
            return None
        return (self.mean_tokens_per_s or 0) / lengths.output + growth_per_s

    @property
    def _growth_per_s(self) -> float | None:
        """Of the mean replica's backlog. A closed loop holds only the fleet's sum steady."""
        window = self.window
        if not (window.beside and (fleet := window.context.fleet)):
            return self.logged.backlog_growth_per_s
        growth_per_s = backlog_growth(fleet.totals(window.busy))
        return growth_per_s and growth_per_s / len(window.beside.replicas)
