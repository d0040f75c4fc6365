"""What a window shows of the engine's steps: their size, their time, and the part that batching spreads."""

import math
from statistics import fmean, median
from typing import NamedTuple

from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.load import Level
from batchscope.records.server_log import Sample

# A step of this many tokens computes for as long as it reads its weights, on the quickest cards.
RIDGE_TOKENS = 300
_LIGHTER = 8  # a step this many times smaller than a loaded one shows the fixed time


class FixedCost(NamedTuple):
    """A step costs a fixed time, mostly for reading the weights, and a time for each token."""

    share: float
    evidence: str
    is_measured: bool


def batch_behind(window: Window, sample: Sample) -> float | None:
    """The batch that produced a sample's rates, where that is known."""
    is_its_own = window.is_from_clients or (sample.step_ms and sample.output_tokens_per_s)
    return sample.scheduled if is_its_own else window.replica.mean_batches.get(id(sample))


def accepted_length(window: Window) -> float | None:
    lengths = [sample.accepted_length for sample in window.samples if sample.accepted_length]
    return fmean(lengths) if lengths else None


def step_ms(window: Window, sample: Sample) -> float | None:
    """By the rates, each running request gains a token a step, or its accepted drafts too."""
    if sample.step_ms is not None or not (batch := batch_behind(window, sample)):
        return sample.step_ms
    rate = sample.output_tokens_per_s
    return None if rate is None else 1e3 * batch * (sample.accepted_length or 1) / rate if rate else math.inf


def device_idles(step: Sample) -> bool:
    return bool(step.step_ms and step.device_ms and step.step_ms >= STEADY * step.device_ms)


def step_tokens(window: Window, samples: list[Sample]) -> float | None:
    """The mean over all of them, since a server may count a prompt only when its last chunk is done."""
    if counted := [tokens for s in samples if (tokens := s.mean_step_tokens or s.tokens)]:
        return fmean(counted)
    tokens_per_s = steps_per_s = 0.0
    rows = 1 + (window.settings.draft_tokens or 0) * bool(accepted_length(window))
    for sample in samples:
        if sample.prompt_tokens_per_s is not None and (batch := batch_behind(window, sample)):
            rounds_per_s = (sample.output_tokens_per_s or 0) / (sample.accepted_length or 1)
            tokens_per_s += sample.prompt_tokens_per_s + rows * rounds_per_s
            steps_per_s += rounds_per_s / batch
    if not tokens_per_s:
        return None
    return min(tokens_per_s / (steps_per_s or 1e-9), window.settings.max_num_tokens or 1e6)


def prompt_share(samples: list[Sample]) -> float | None:
    """Of the tokens that were computed."""
    rated = [
        (s.prompt_tokens_per_s, s.output_tokens_per_s or 0)
        for s in samples
        if s.prompt_tokens_per_s is not None
    ]
    stepped = [
        (s.context_tokens or 0, (s.tokens or s.steps * s.scheduled) - (s.context_tokens or 0))
        for s in samples
        if s.tokens or s.steps > 1
    ]
    prompt, output = (sum(pair[index] for pair in rated or stepped) for index in (0, 1))
    return prompt / (prompt + output) if prompt + output else None


def fixed_cost(window: Window) -> FixedCost | None:
    """Once it is a small share of a step, a larger batch only makes steps longer."""
    return _by_step_times(window) or _by_the_curve(window) or _by_size(window)


def _by_step_times(window: Window) -> FixedCost | None:
    timed = [(s.tokens, s.step_ms) for s in window.samples if s.tokens and s.step_ms]
    light = window.replica.light_step
    if not (light and timed) or len(timed) < NEAR**2 * len(window.samples):
        return None
    tokens, ms = (fmean(each) for each in zip(*timed, strict=True))
    if light[0] * _LIGHTER > tokens:
        return None
    light_step = f"a step of {light[0]:,} token{'s' * (light[0] > 1)} takes {light[1]:,.1f} ms"
    return FixedCost(
        min(1.0, light[1] / ms),
        f"{light_step}; loaded steps average {tokens:,.0f} tokens and {ms:,.1f} ms",
        True,
    )


def _by_the_curve(window: Window) -> FixedCost | None:
    series = window.context.series
    if not (series and window.samples and series.unit and series.points[0].concurrency):
        return None
    first, running = series.points[0], window.typical.scheduled * window.engines_of_the_curve
    sits_out = window.held and not window.server.mixes_steps  # of the steps that prefill, whatever their size
    if first.concurrency * _LIGHTER > running or sits_out:
        return None
    share = min(1.0, series.top.throughput / running / (first.throughput / first.concurrency))
    return FixedCost(
        share,
        f"each of {running:,} running requests has {share:.0%} of the speed at {first.concurrency:,}",
        True,
    )


def _by_size(window: Window) -> FixedCost | None:
    """A step reads only the experts that it uses, so theirs is paid off later."""
    samples, shape = window.samples, window.context.hints.shape
    counted = [sample for sample in samples if sample.tokens]
    if not (tokens := step_tokens(window, samples)):
        return None
    if counted:  # the lines between them stand for steps that only decode
        tokens = sum(s.tokens or s.steps * s.scheduled for s in samples) / sum(s.steps for s in samples)
    ridge = RIDGE_TOKENS * (
        math.sqrt(shape.experts.count / shape.experts.active) if shape and shape.experts else 1
    )
    size = f"about {tokens:,.0f}" if tokens < 1e5 else "many thousands of"
    return FixedCost(ridge / (ridge + tokens), f"a step holds {size} tokens on average", False)


def quickest_step_ms(window: Window) -> float | None:
    """Idle time and prompts only lengthen what rates imply, so this is the fairest to the server."""
    level, series = window.level, window.context.series
    if level and level.itl_ms.p50:
        return level.itl_ms.p50
    if times_ms := decode_times_ms(window):
        return (median if window.has_steps else min)(times_ms)
    return min(
        (1e3 * point.itl_s for point in (series.points if series else []) if point.itl_s), default=None
    )


def decode_times_ms(window: Window) -> list[float]:
    return [ms for s in window.samples if not s.context_requests and (ms := step_ms(window, s))]


def hit_rate(samples: list[Sample]) -> float | None:
    if cached := [(s.cached_tokens, s.context_tokens or 0) for s in samples if s.cached_tokens is not None]:
        return sum(hits for hits, _ in cached) / max(1, sum(map(sum, cached)))
    rates = [(s.hit_rate, s.looked_up_tokens or 1) for s in samples if s.hit_rate is not None]
    return fmean(*zip(*rates, strict=True)) if rates else None


def hit_rate_under(window: Window, level: Level) -> float:
    """By the replies' counts, or else by the replicas'. With neither, a cache is taken to hit all it can."""
    if window.settings.prefix_cache is False:
        return 0.0
    if level.prefix_hit_rate is not None:
        return level.prefix_hit_rate
    replicas = window.beside.replicas if window.beside else [window.replica]
    during = [s for x in replicas for s in x.samples if level.start_s <= (s.time_s or -1) <= level.end_s]
    seen = hit_rate(during or window.samples)
    return level.usual_hit_rate if seen is None else seen
