"""What the evidence shows of a server's step times, from its log or else from its clients."""

import itertools
import math
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from batchscope.analysis.curve import Point
from batchscope.analysis.period import Period
from batchscope.analysis.pool import share_each
from batchscope.analysis.rules.compute import settled_rates
from batchscope.records.load import Level
from batchscope.records.server_log import Sample

_TIMED_SHARE = 0.5
_LARGEST_SHARE = 0.75  # of the largest prefill: steps at least this large stand for it
_LIGHTER = 1.5  # a batch must be this many times smaller to show how steps grow
_USUAL_BLOCK = 64
_LEAST_COUNTED_S = 5
_IDLE_GAPS = 8


class Step(NamedTuple):
    size: float  # in requests for a decode, and in tokens for a prefill
    ms: float
    decodes: float = 0  # of a prefill's tokens


@dataclass(frozen=True, kw_only=True)
class Pace:
    batch: float  # output tokens in the mean step under load
    step_ms: float  # that step's time
    light: Step | None = None
    decode: Step | None = None  # the mean loaded step that only decodes
    prefill: Step | None = None  # a large one
    prompt_ratio: float | None = None  # prompt tokens computed for each output token
    output_tokens: float | None = None  # of a request
    context_tokens: float | None = None  # of a running request

    @property
    def tokens_per_s(self) -> float:
        return 1e3 * self.batch / self.step_ms


def of_period(period: Period) -> Pace | None:
    """None if nothing in the evidence is timed."""
    level = period.level
    pace = (
        _of_steps(period) or _of_snapshots(period) or (level and of_level(level, None)) or _of_table(period)
    )
    if pace is None:
        return None
    settings, sample = period.settings, period.typical if period.samples else None
    prompt, output = settings.prompt_tokens, settings.generated_tokens or settings.output_tokens
    context = share_each(sample) * (period.pool.tokens or 0) if sample else 0
    pace = replace(
        pace,
        light=_light_step(period, pace.batch),
        prompt_ratio=prompt / output
        if pace.prompt_ratio is None and prompt and output
        else pace.prompt_ratio,
        output_tokens=pace.output_tokens or output,
        context_tokens=context or pace.context_tokens or prompt,
    )
    if level and level.completed and level.output_tokens_per_s and period.server.num_engines == 1:
        batch = level.output_tokens_per_s * pace.step_ms / 1e3  # so that the gain is over what the user saw
        return replace(pace, batch=batch, output_tokens=level.output_tokens / level.completed)
    return pace


def of_level(level: Level, lightest: Level | None) -> Pace | None:
    batch = level.effective_batch
    if not (level.completed and level.output_tokens_per_s and batch):
        return None
    prompt, output = level.mean_input_tokens, level.output_tokens / level.completed
    light = None
    if lightest and lightest.itl_ms.p50 and _LIGHTER * lightest.effective_batch <= batch:
        light = Step(lightest.effective_batch, lightest.itl_ms.p50)
    return Pace(
        batch=batch,
        step_ms=1e3 * batch / level.output_tokens_per_s,
        light=light,
        prompt_ratio=prompt and prompt / output,
        output_tokens=output,
        context_tokens=prompt and prompt + output / 2,
    )


def _of_steps(period: Period) -> Pace | None:
    steps = [sample for sample in period.samples if sample.tokens and sample.context_tokens is not None]
    timed = [step for step in steps if step.step_ms]
    if timed and len(timed) >= _TIMED_SHARE * len(period.samples):
        steps, step_ms = timed, fmean(step.step_ms or 0 for step in timed)
    else:
        timed, step_ms = [], _counted_step_ms(steps)
    prompts = sum(_prompts_ended(period, step) for step in steps)
    if not step_ms or not (outputs := sum(step.generating for step in steps) + prompts):
        return None
    decodes, most = [s for s in timed if not s.context_tokens], max(s.context_tokens or 0 for s in steps)
    large = [step for step in timed if most and (step.context_tokens or 0) >= _LARGEST_SHARE * most]
    # A few steps say nothing of how often prompts come. Under a tight budget, none is seen to end.
    shows_mix = period.is_long and most
    return Pace(
        batch=outputs / len(steps),
        step_ms=step_ms,
        decode=mean_step(decodes) if decodes else None,
        prefill=mean_step(large) if large else None,
        prompt_ratio=sum(step.context_tokens or 0 for step in steps) / outputs if shows_mix else None,
        output_tokens=outputs / prompts if shows_mix and prompts else None,
    )


def _counted_step_ms(steps: list[Sample]) -> float:
    """Whole-second timestamps give the mean step, by how far the counter moves between them. Else 0."""
    ticks = [(s.time_s, s.iteration) for s in steps if s.time_s is not None and s.iteration is not None]
    firsts = [next(same) for _, same in itertools.groupby(ticks, key=lambda tick: tick[0])][1:]
    gaps = [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(firsts)]
    usual_s = median([seconds for seconds, _ in gaps] or [0])  # a far longer gap holds idle time
    busy = [(seconds, count) for seconds, count in gaps if 0 < seconds <= _IDLE_GAPS * usual_s and count > 0]
    total_s = sum(seconds for seconds, _ in busy)
    return 1e3 * total_s / sum(count for _, count in busy) if total_s >= _LEAST_COUNTED_S else 0.0


def mean_step(steps: list[Sample]) -> Step:
    columns = [(step.tokens or 0, step.step_ms or 0, step.generating) for step in steps]
    return Step(*map(fmean, zip(*columns, strict=True)))


def _prompts_ended(period: Period, step: Sample) -> int:
    """The last prompt of a full step is most likely cut."""
    settings = period.settings
    spare = (settings.max_num_tokens or period.server.most_tokens) - (step.tokens or 0)
    is_cut = settings.chunked_prefill is not False and spare < (settings.tokens_per_block or _USUAL_BLOCK)
    return max(0, (step.context_requests or 0) - is_cut)


def _of_snapshots(period: Period) -> Pace | None:
    rated = _past_the_ramp(period)
    if not rated:
        timed = [(s.scheduled, ms) for s in period.samples if s.scheduled and (ms := s.step_ms)]
        return Pace(batch=fmean(n for n, _ in timed), step_ms=fmean(ms for _, ms in timed)) if timed else None
    batch, rate = fmean(s.scheduled for s in rated), fmean(s.output_tokens_per_s or 0 for s in rated)
    prompt_rate = fmean(s.prompt_tokens_per_s or 0 for s in rated)
    return Pace(batch=batch, step_ms=1e3 * batch / rate, prompt_ratio=prompt_rate / rate or None)


def _past_the_ramp(period: Period) -> list[Sample]:
    """A rate is a mean since the one before, so it is not the load's if the batch was far smaller since."""
    loaded, kept, least = set(map(id, period.samples)), [], math.inf
    for sample in period.server.samples:
        least = min(least, sample.scheduled)
        if sample.output_tokens_per_s is not None:
            if id(sample) in loaded and sample.output_tokens_per_s and 0 < sample.scheduled <= 2 * least:
                kept.append(sample)
            least = sample.scheduled
    return kept


def _of_table(period: Period) -> Pace | None:
    """The log gives the batch, and the table's top how fast it ran."""
    curve, batch = period.server.curve, fmean([s.scheduled for s in period.samples] or [0])
    if curve is None or not batch or not (step_ms := _point_ms(period, curve.top, batch)):
        return None
    return Pace(batch=batch, step_ms=step_ms)


def _point_ms(period: Period, point: Point, batch: float) -> float | None:
    server = period.server
    if point.itl_s:
        return 1e3 * point.itl_s
    is_one_engine = server.num_engines == 1 and (server.settings.replicas or 1) == 1
    is_in_tokens = server.curve is not None and server.curve.unit == "tokens/s"
    return 1e3 * batch / point.throughput if is_one_engine and is_in_tokens and point.throughput else None


def _light_step(period: Period, batch: float) -> Step | None:
    server, found = period.server, []
    rated = [(size, rate) for size, rate in settled_rates(server.samples) if size]
    if rated and _LIGHTER * (least := min(rated)[0]) <= batch:
        found.append(Step(least, median(1e3 * size / rate for size, rate in rated if size == least)))
    point = server.lightest
    if (
        point
        and _LIGHTER * point.concurrency <= batch
        and (ms := _point_ms(period, point, point.concurrency))
    ):
        found.append(Step(point.concurrency, ms))
    return min(found, key=lambda step: step.size, default=None)
