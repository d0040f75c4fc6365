"""The gain of a fix that lets more requests run at once."""

import math
from dataclasses import dataclass, field

from msgspec import structs

from batchscope.analysis import ceilings
from batchscope.analysis.gain import wording
from batchscope.analysis.gain.pace import Pace
from batchscope.analysis.gain.step_bounds import StepBounds
from batchscope.analysis.period import Period
from batchscope.analysis.pool import share_each
from batchscope.analysis.rules.base import Verdict
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, PredictedPoint, Prediction
from batchscope.records.load import Level

_USUAL_OUTPUT_TOKENS = 50
_JOINING_STEPS = 2  # in which a closed loop's client has no request in the batch
_HIGHEST_FRACTION = 0.95
_PACKED = 0.8  # of a pool or a budget, by requests of unequal sizes
_HALF_WRITTEN = 0.45  # a pool must have room for whole requests, and a log shows them half grown
_WITHOUT_A_GRAPH = 0.6  # of the throughput
_LEAST_RATIO = 0.85
_CURVE_STEPS = 8


@dataclass
class Room:
    """The requests that may run at once after the fix."""

    demand: int
    least: float
    most: float
    assumptions: list[str] = field(default_factory=list)
    slowdown: float = 1.0  # of the low end

    @classmethod
    def for_load(cls, demand: int, level: Level | None) -> "Room":
        if level and (level.rate or level.speedup):
            return cls(demand, demand, demand, ["requests keep arriving as in this run"])
        return cls(demand, demand, demand, [f"{demand:,} requests stay in flight, each followed by another"])

    def limit(self, least: float, most: float, assumption: str) -> None:
        if least < self.least:
            self.least, self.most = least, min(self.most, most)
            self.assumptions.append(assumption)


def room_after(period: Period, verdict: Verdict, pace: Pace, demand: int) -> Room:
    room, settings = Room.for_load(demand, period.level), period.settings
    if verdict.cause in ceilings.OF_THE_POOL:
        _limit_by_new_pool(room, period, verdict)
    for ceiling in ceilings.others(period, verdict):
        requests, found = ceiling.requests or 0, ceiling.verdict
        if found.cause is Cause.HOST_BOUND and requests < room.most:
            room.slowdown = _WITHOUT_A_GRAPH
            room.assumptions.append(f"at the low end, batches above {requests:,} run without a CUDA graph")
        elif found.cause in ceilings.OF_THE_POOL:
            is_promised = period.samples and period.typical.kv_reserved is not None
            least = requests * (_PACKED if is_promised else _HALF_WRITTEN)
            room.limit(least, requests / _HALF_WRITTEN, f"the KV pool holds about {requests:,} of them")
        elif found.cause not in (Cause.HOST_BOUND, Cause.TOKEN_BUDGET_CAP):
            room.limit(requests, requests, f"{found.knob} stays, and lets {requests:,} run")
    budget = verdict.value if verdict.cause is Cause.TOKEN_BUDGET_CAP else settings.max_num_tokens
    if budget and pace.prompt_ratio is not None:
        requests_fed = budget / (1 + pace.prompt_ratio)
        least = requests_fed * (_PACKED if settings.chunked_prefill else _HALF_WRITTEN)
        room.limit(least, math.inf, f"a budget of {budget:,} tokens feeds about {requests_fed:,.0f} of them")
    elif budget:
        room.limit(budget, budget, f"a budget of {budget:,} tokens lets that many run")
    if budget:
        _limit_by_entry(room, period, budget)
    if settings.policy is Policy.STATIC_BATCH and verdict.cause is not Cause.STATIC_BATCHING:
        room.limit(pace.batch, math.inf, "batches stay static, and at the low end they do not fill")
    if unseen := _unseen_limits(period, verdict, budget):
        room.assumptions.append(f"no limit that the evidence hides binds next: {', '.join(unseen)}")
    return room


def predict(pace: Pace, room: Room, level: Level | None, redone_share: float = 0.0) -> Prediction:
    """`redone_share` is of the prompt tokens: those that the fix may spare."""
    bounds, output, now = StepBounds(pace), pace.output_tokens or _USUAL_OUTPUT_TOKENS, pace.tokens_per_s

    def ratios(demand: float) -> tuple[float, float]:
        fewest = min(room.least, demand)
        least = max(fewest * output / (output + _JOINING_STEPS), min(pace.batch, fewest))
        most = max(min(room.most, demand), pace.batch)
        fastest_ms = bounds.fastest_ms(most, (pace.prompt_ratio or 0) * (1 - redone_share))
        low = max(_LEAST_RATIO, least / bounds.slowest_ms(least) * 1e3 / now) * room.slowdown
        return low, max(1.0, most / fastest_ms * 1e3 / now)

    low, high = ratios(room.demand)
    assumptions = room.assumptions + bounds.describe()
    if level and (level.rate or level.speedup):
        offered = level.output_tokens / max(level.full_load_end_s - level.start_s, 1e-6) / now
        return wording.of_ratios(
            min(low, _LEAST_RATIO * offered), min(high, max(1.0, offered)), now, assumptions
        )
    start = min(pace.batch, room.demand)
    loads = sorted(
        {math.ceil(room.demand - (room.demand - start) * n / _CURVE_STEPS) for n in range(_CURVE_STEPS + 1)}
    )
    rates = [wording.widened(*ratios(load), now)[1] for load in loads]
    curve = [PredictedPoint(rate.low, rate.high, load) for load, rate in zip(loads, rates, strict=True)]
    return structs.replace(wording.of_ratios(low, high, now, assumptions), curve=curve)


def redone_share(period: Period, verdict: Verdict) -> float:
    """Logs do not tell recomputed tokens from new ones, so with evictions any may be."""
    return float(verdict.cause is Cause.PREEMPTION_THRASH or bool(period.num_evictions))


def _unseen_limits(period: Period, verdict: Verdict, budget: int | None) -> list[str]:
    """They hide behind the one that binds now, and can take all of the gain."""
    dialect, unseen = period.dialect, []
    if verdict.cause not in ceilings.OF_THE_POOL:
        if not period.pool.tokens:
            unseen.append("the KV pool")
        elif period.server.reserves and period.typical.kv_reserved is None:
            unseen.append(f"KV room held for a large {dialect.output_field}")
    if verdict.cause is not Cause.BATCH_SIZE_CAP and not period.settings.max_batch_size:
        unseen.append(dialect.max_batch_size.name)
    if verdict.cause is not Cause.TOKEN_BUDGET_CAP and not budget:
        unseen.append(dialect.max_num_tokens.name)
    if verdict.cause is not Cause.STATIC_BATCHING and dialect.in_flight and not period.settings.policy:
        unseen.append("static batching")
    return unseen


def _limit_by_entry(room: Room, period: Period, budget: int) -> None:
    """A prompt enters only if its first block, or without chunking all of it, fits beside the decodes."""
    tokens = math.ceil(period.server.longest_prompt_tokens)
    if period.settings.chunked_prefill is not False:
        tokens = min(tokens, period.settings.tokens_per_block or 1)
    decodes = max(0, budget - tokens)
    assumption = f"a prompt needs {tokens:,} of the budget's tokens to enter beside the decodes"
    room.limit(decodes + 1, math.inf, assumption)


def _limit_by_new_pool(room: Room, period: Period, verdict: Verdict) -> None:
    settings, dialect, sample = period.settings, period.dialect, period.typical
    if verdict.cause is Cause.KV_OVER_RESERVED:
        room.assumptions.append(f"{dialect.output_field} is cut to about what replies need")
        if each := share_each(sample):
            room.limit(
                _HALF_WRITTEN * _PACKED / each, 1 / each, f"the pool then holds at most {1 / each:,.0f}"
            )
    elif verdict.knob != dialect.kv_cap.name or not (period.pool.is_capped or period.pool.is_small):
        is_lowered = dialect.admit_fewer and verdict.knob == dialect.admit_fewer.name
        growth = max(1, _HIGHEST_FRACTION / (settings.kv_fraction or 1))
        least = (verdict.value or _PACKED * sample.scheduled) if is_lowered else growth * sample.scheduled
        first = f"{verdict.knob} alone"
        room.limit(
            _PACKED * least, math.inf, f"the low end is for {first}, the high end for a pool that holds all"
        )
    elif settings.kv_blocks and settings.kv_blocks_uncapped:
        growth = settings.kv_blocks_uncapped / settings.kv_blocks
        least = growth * sample.scheduled * (_PACKED if period.server.reserves else _HALF_WRITTEN)
        most = growth * (period.most_scheduled + 1)
        room.limit(least, most, f"without the cap the pool is {growth:,.1f} times as large")
    else:
        tokens = f", about {verdict.value * room.most / sample.active:,.0f} tokens" if verdict.value else ""
        room.assumptions.append(f"memory has room for a pool that holds them all{tokens}")
