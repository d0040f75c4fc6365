"""Steps are full of tokens, so prompts wait for their turn to prefill."""

import math
from dataclasses import replace
from statistics import median

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Capacity,
    Fix,
    Match,
    Missing,
    capacity,
    cause,
    counted,
    describe_batch,
    power_of_two_from,
    wanted,
)
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window, share_of, typical
from batchscope.records.finding import Cause
from batchscope.records.server_log import EventKind, Sample
from batchscope.records.server_settings import Precedence

_SMALLEST_BUDGET = 48  # that anyone sets
_LEAST_DEFAULT_BUDGET = 2048
_FULL_STEP = 0.7  # of the budget, for a mean that token rates imply
_EXACT = 0.02  # a size that is this near to a round one
_USUAL_TOKENS_EACH = 5  # that a step holds for each running request, with its share of the prompts


@cause(Cause.TOKEN_BUDGET_CAP, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment:
    settings, knob, budget = window.settings, window.server.max_num_tokens, window.settings.max_num_tokens
    name, samples = knob.name or "the token budget", window.fullest
    tokens, warnings = steps.step_tokens(window, samples), window.events_of(EventKind.BUDGET_FULL)
    if counted_tokens := [sample.tokens for sample in samples if sample.tokens]:
        effect: Capacity | None = _of_steps(window)
    else:
        effect = _of_rates(window, tokens) if tokens else _of_settings(window)
    effect = Capacity(window.most_scheduled or None) if warnings else effect
    if effect is None:
        return Assessment(Missing(f"if prompts are long beside {name}"))
    size = budget or max(window.replica.most_tokens, round(tokens or 0), _SMALLEST_BUDGET)
    tokens = median(counted_tokens) if counted_tokens else tokens
    facts = [f"a step held about {counted(tokens, 'token')}"] if tokens else []
    facts += [f"{name} is {budget:,}{settings.source_of('max_num_tokens')}"] if budget else []
    otherwise = None
    if effect.match is Match.OPEN:
        otherwise = f"if prompts are long beside {name}"
    elif tokens and 2 * tokens <= size:
        otherwise = f"{name}: {', and '.join(facts)}"
    evidence = [", and ".join(facts if budget else [*facts, "the budget is not given"])]
    if settings.chunked_prefill is False:
        evidence.append("chunked prefill is off, so a prompt waits until it fits in one step")
    block, spare = settings.tokens_per_block or 1, (budget or 0) - (tokens or 0)
    if counted_tokens and window.server.chunks_by_block and 0 < spare < block:
        evidence.append(f"prompts are cut at blocks of {block:,}, so the other {spare:,.0f} cannot be used")
    if warnings:
        evidence.append("the server warns that a step had no tokens to spare")
    allows = f"a budget of {size:,} tokens keeps about {counted(effect.requests or 1, 'request')} running"
    unqueued = "prompts are cut to fit full steps" if samples else allows
    return Assessment(
        effect,
        describe_batch(window) if window.held else unqueued,
        evidence,
        _fix(window, size, is_seen=bool(tokens)),
        f"steps that prefill hold over {size:,} tokens, and TTFT falls",
        setting="max_num_tokens",
        allows=allows,
        otherwise=otherwise,
    ).reported(window, warnings)


def _fix(window: Window, budget: int, *, is_seen: bool) -> Fix:
    demand = window.demand or 0
    value = power_of_two_from(max(4 * budget, 2 * demand, 0 if is_seen else demand * _tokens_each(window)))
    return Fix.of(
        window.server.max_num_tokens,
        value,
        ", or turn chunked prefill on" if window.settings.chunked_prefill is False else "",
        deployment=lambda before: replace(before, max_num_tokens=value),
        lifts_batch=True,
    )


def _of_steps(window: Window) -> Capacity:
    """A full step lets in no more than it holds. The largest stands in for a budget that is not given."""
    settings, replica, budget = window.settings, window.replica, window.settings.max_num_tokens
    least = budget or max(replica.most_tokens, _SMALLEST_BUDGET)
    block = (settings.tokens_per_block or 1) if window.server.chunks_by_block else max(1, least // 8)
    # A prompt that is not chunked enters whole or not at all. An unknown budget is likely of a round size.
    rounding = 0 if budget else power_of_two_from(least) - least
    needed = block if settings.chunked_prefill else max(block, replica.longest_prompt_tokens - rounding)

    def bounds(step: Sample) -> tuple[float, float]:
        spare = least - (step.tokens or 0)
        if step.tokens is None or step.paused or spare >= needed:
            return math.inf, math.inf
        if not budget:
            return step.scheduled if replica.longest_prompt_tokens else math.inf, math.inf
        is_cut = spare < block or settings.chunked_prefill is False
        is_sure = is_cut and (step.waiting or step.context_tokens)
        return step.scheduled, step.scheduled if is_sure else math.inf

    samples = window.fullest
    near = max(block, (1 - NEAR) * least * bool(window.held))  # with no queue in sight, only a cut shows it
    at_top = [s for s in samples if s.context_tokens and s.tokens and least - s.tokens < near]
    is_inferred = share_of(at_top, samples) >= 0.5 and (len(at_top) > 2 or bool(window.held))
    found = capacity(window, bounds, is_inferred=is_inferred)
    return found._replace(
        requests=typical(samples).scheduled if found.match is not Match.RULED_OUT else _stated(window)
    )


def _of_rates(window: Window, tokens: float) -> Capacity | None:
    budget, samples = window.settings.max_num_tokens, window.fullest
    running = typical(samples).scheduled
    if budget:
        room = budget / tokens
        match = capacity(window, lambda s: (_FULL_STEP * room * s.scheduled,) * 2).match
        return Capacity(running * room, match)
    least = _LEAST_DEFAULT_BUDGET if window.settings.launched else _SMALLEST_BUDGET
    if tokens < _FULL_STEP * least or (steps.prompt_share(samples) or 0) < 0.5 or not window.held:
        return Capacity(None, Match.RULED_OUT)
    sizes = [size for sample in samples if (size := steps.step_tokens(window, [sample]))]
    if len(sizes) < 2:
        return None
    usual = median(sizes)
    if sum(abs(size / usual - 1) <= 1 - _FULL_STEP for size in sizes) < _FULL_STEP * len(sizes):
        return None
    # A batch limit gives steady steps too, but seldom of a size that people set. A cut prompt still waits.
    unit = power_of_two_from(usual) / 4
    is_set = (
        sum(abs(size / unit - round(size / unit)) <= _EXACT * size / unit for size in sizes) >= len(sizes) / 2
    )
    is_chance = running >= 8 and running.bit_count() == 1  # such a batch of round lengths has round steps
    return Capacity(max(0.5, running - (is_set and not is_chance)), Match.INFERRED)


def _of_settings(window: Window) -> Capacity | None:
    """A large budget fills the device before it holds anything back."""
    settings, requests = window.settings, _stated(window)
    if requests is None:
        return None
    is_default = settings.precedence("max_num_tokens") is Precedence.DEFAULT
    is_small = (settings.max_num_tokens or 0) <= _LEAST_DEFAULT_BUDGET and not is_default
    most = min(wanted(window), settings.max_batch_size or math.inf)
    if not is_small or requests >= most:
        return Capacity(requests, Match.RULED_OUT)
    is_known = settings.prompt_tokens and settings.output_tokens
    bounds = (requests, requests) if is_known else (requests / 2, math.inf)
    return Capacity(requests, capacity(window, lambda _: bounds, is_inferred=True).match)


def _stated(window: Window) -> float | None:
    budget = window.settings.max_num_tokens
    return budget and max(1.0, budget / _tokens_each(window))


def _tokens_each(window: Window) -> float:
    """Over a request's life, each of its prompt and output tokens takes a place in some step."""
    prompt = window.settings.prompt_tokens
    output = window.settings.output_tokens
    share = steps.prompt_share(window.samples)
    if prompt and output:
        return (prompt + output) / output
    return 1 / (1 - share) if share is not None and share < 1 and window.is_long else _USUAL_TOKENS_EACH
