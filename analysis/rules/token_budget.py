"""token_budget_cap: steps are full of tokens, so prompts wait for their turn to prefill."""

from statistics import fmean

from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import compute, rates
from batchscope.analysis.rules.base import (
    Ceiling,
    Verdict,
    counted,
    direct,
    from_setting,
    inferred,
    power_of_two_from,
    scheduled_of_active,
)
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind, Sample
from batchscope.records.server_settings import Authority

_NEAR_CEILING = 0.7
_SMALLEST_PLAUSIBLE_BUDGET = 64
_SMALL_BUDGET = 2048  # above it, a step is long enough that the device sets the pace
_TINY_BUDGET = 256
_SHORT_STEP_MS = 100
_USUAL_BLOCK = 64
_STEADY = 0.25
_COMPUTE_BOUND_RATIO = 2  # computing then takes longer than reading the weights, which it overlaps


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    if period.events_of(EventKind.BUDGET_FULL) and not period.events_of(EventKind.POOL_FULL):
        return [sample for sample in samples if period.holds_back(sample)]
    static = period.batches_are_static
    steps = [
        s for s in samples if s.tokens is not None and not s.paused and (s.context_requests or not static)
    ]
    if budget := period.settings.max_num_tokens:
        full = [step for step in steps if _fills(period, step, budget)]
    else:
        full = _at_unstated_ceiling(period, steps)
    return full + _full_snapshots(period, [sample for sample in samples if sample.tokens is None])


def _fills(period: Period, step: Sample, budget: int) -> bool:
    settings, held, pool = period.settings, period.holds_back(step), period.pool
    spare = budget - (step.tokens or 0)
    # Chunks are cut at block boundaries, so this is as full as a step gets.
    block = settings.tokens_per_block or min(_USUAL_BLOCK, max(1, budget // 8))
    if settings.chunked_prefill is not False and spare < block:
        if step.context_tokens:
            is_cut = not spare or step.context_tokens % block == 0  # else whole prompts just happened to fit
            return step.waiting != 0 or (is_cut and budget <= _SMALL_BUDGET)
        return held and pool.has_room_beside(step)
    # Without chunking, a prompt enters whole or not at all.
    too_long = not settings.chunked_prefill and spare < max(1, period.server.longest_prompt_tokens)
    return (
        held
        and too_long
        and pool.has_room_beside(step)
        and not (pool.is_full_at(step) and not period.is_long)
    )


def _at_unstated_ceiling(period: Period, steps: list[Sample]) -> list[Sample]:
    """The largest step seen stands in for a budget that the log does not give."""
    pool, most, block = period.pool, period.server.most_tokens, period.settings.tokens_per_block or 1
    if not period.counts_waiting:
        # With no queue in sight, only prompts that are cut to one round size show a budget.
        budget = power_of_two_from(max(1, most))
        cut = [step for step in steps if step.context_tokens and budget - (step.tokens or 0) < _USUAL_BLOCK]
        shared = len({step.context_tokens for step in cut}) > 1 or any(step.generating for step in cut)
        return cut if len(cut) > 2 and shared and budget > _USUAL_BLOCK else []
    least = min(_NEAR_CEILING * most, most - block + 1)
    full = [step for step in steps if period.holds_back(step) and (step.tokens or 0) >= least]
    prefills = [step for step in full if step.context_tokens]
    if period.has_steps:
        if not period.is_long:
            recurs = len(prefills) > 1 and len(prefills) == len(period.samples) and not pool.is_full
            return [] if (pool.is_tight or pool.is_small) and not recurs else prefills
        # Running requests alone can use a small budget up.
        crowded = [
            s
            for s in full
            if not s.context_tokens and most - s.scheduled < block and period.server.longest_prompt_tokens
        ]
        return [step for step in prefills + crowded if not pool.is_full_at(step)]
    # A server that logs its prefill batches alone logs small ones as well, so theirs must be of a round size.
    is_round = most >= _TINY_BUDGET and (most % _TINY_BUDGET == 0 or power_of_two_from(most) < 1.1 * most)
    return [step for step in prefills if is_round and not pool.is_full_at(step)]


def _full_snapshots(period: Period, snapshots: list[Sample]) -> list[Sample]:
    held = [s for s in snapshots if period.holds_back(s) and not period.pool.is_full_at(s)]
    tokens, budget = rates.tokens_per_step(held), period.settings.max_num_tokens
    if budget and (crowded := [sample for sample in held if sample.scheduled >= 0.9 * budget]):
        return crowded
    if tokens is None:
        return []
    if budget:
        step_ms = fmean(rates.step_ms(sample) or 1e9 for sample in held)
        is_short = budget < _SMALL_BUDGET or step_ms <= _SHORT_STEP_MS
        return held if tokens >= _NEAR_CEILING * budget and is_short else []
    # Steps that all hold one small, round number of tokens.
    size = power_of_two_from(int(min(tokens, 1e9) * 0.9))
    sizes = [rates.tokens_per_step([sample]) or 0 for sample in held]
    steady = sum(abs(each - size) <= _STEADY * size for each in sizes) >= max(2, 0.7 * len(sizes))
    return held if steady and _SMALLEST_PLAUSIBLE_BUDGET <= size < _SMALL_BUDGET else []


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, settings, knob = typical(samples), period.settings, period.dialect.max_num_tokens
    budget, tokens, context = settings.max_num_tokens, sample.tokens, sample.context_tokens or 0
    if tokens is None:
        tokens = round(min(rates.tokens_per_step(samples) or sample.scheduled, 1e9))
        step = f"by the rates, a step held about {counted(tokens, 'token')}"
    else:
        step = (
            f"the step held {context:,} prompt + {tokens - context:,} generation = {counted(tokens, 'token')}"
        )
    largest = budget or max(period.server.most_tokens, tokens)
    if budget:
        evidence = [f"{step}, of a budget of {budget:,}{settings.whence('max_num_tokens')}"]
    else:
        evidence = [f"{step}; the budget is not given, and steps keep coming to about {largest:,}"]
    value = power_of_two_from(max(4 * largest, 2 * sample.active))
    fix = knob.advise(value)
    if settings.chunked_prefill is False:
        evidence.append("chunked prefill is off, so a prompt waits until it fits in one step")
        fix += ", or turn chunked prefill on"
    elif budget and sample.tokens and 0 < budget - tokens < (block := settings.tokens_per_block or 1):
        evidence.append(
            f"prompts are cut at blocks of {block:,}, so the other {budget - tokens:,} cannot be used"
        )
    cost = compute.step_cost(period)
    if cost and sample.step_ms and sample.step_ms >= _COMPUTE_BOUND_RATIO * cost.light_ms:
        evidence.append(
            f"that step took {sample.step_ms / cost.light_ms:.1f} times as long as a light one, so the "
            "device is already busy: expect a lower TTFT, but perhaps no more throughput"
        )
    elif cost is None and tokens > _SMALL_BUDGET:
        evidence.append(
            "steps this large keep most devices busy: expect a lower TTFT, but perhaps no more throughput"
        )
    return Verdict(
        cause=Cause.TOKEN_BUDGET_CAP,
        confidence=direct(period) if budget and sample.waiting is not None else inferred(period),
        summary=scheduled_of_active(sample) if sample.waiting else "prompts are cut to fit full steps",
        evidence=evidence,
        knob=knob.name,
        value=value,
        fix=f"{fix}; a larger budget takes memory from the KV pool, and lengthens the steps that prefill",
        change=knob.change(value),
        confirm=f"steps that prefill hold over {largest:,} tokens, and TTFT falls",
        samples=samples,
    )


def check_warnings(period: Period) -> Verdict | None:
    if not (events := period.events_of(EventKind.BUDGET_FULL)):
        return None
    budget, knob = period.settings.max_num_tokens, period.dialect.max_num_tokens
    value = budget and power_of_two_from(4 * budget)
    return Verdict(
        cause=Cause.TOKEN_BUDGET_CAP,
        confidence=Confidence.LIKELY,
        summary="the server left requests out of a step that had no tokens to spare",
        evidence=[f"the budget is {budget:,}{period.settings.whence('max_num_tokens')}"] if budget else [],
        knob=knob.name,
        value=value,
        fix=knob.advise(value or "several prompts' length"),
        change=knob.change(value),
        confirm="the warnings stop, and TTFT falls",
        at=period.server.place(events[0].line),
        basis=f"{counted(sum(event.count for event in events), 'warning')} seen",
    )


def rule_out(period: Period) -> str | None:
    sizes = sorted(s.tokens for s in period.samples if s.tokens is not None)
    name, budget = period.dialect.max_num_tokens.name, period.settings.max_num_tokens
    if len(sizes) < len(period.samples):
        tokens = rates.tokens_per_step(period.samples)
        is_light = tokens is not None and 2 * tokens < (budget or 2 * _TINY_BUDGET)
        return f"{name}: by the rates, a step held about {tokens:,.0f} tokens" if is_light else None
    if not sizes:
        return None
    usual = sizes[len(sizes) // 2]
    largest = budget or max(period.server.most_tokens, _SMALLEST_PLAUSIBLE_BUDGET)
    # Unless prompts are known to be chunked, a near-empty step may still lack room for a whole one.
    prompt = 0 if period.settings.chunked_prefill else period.server.longest_prompt_tokens
    if max(2 * usual, usual + prompt) > largest:
        return None
    step = f"{'a typical' if len(sizes) > 1 else 'this'} step held {counted(usual, 'token')}"
    return f"{name}: the limit is {budget:,}, and {step}" if budget else f"{name}: {step}"


def ceiling(period: Period) -> Ceiling | None:
    """Over a request's life, each of its prompt and output tokens takes a place in some step."""
    settings, demand, knob = period.settings, period.demand, period.dialect.max_num_tokens
    budget, prompt, output = settings.max_num_tokens, settings.prompt_tokens, settings.output_tokens
    if budget is None:
        return None
    evidence = [f"{knob.name} is {budget:,}{settings.whence('max_num_tokens')}"]
    requests, tokens_each = budget, 1.0
    if prompt and output:
        tokens_each = (prompt + output) / output
        requests = max(1, int(budget / tokens_each))
        evidence.append(
            f"requests of {prompt:,} prompt and {output:,} output tokens fill it at {budget:,} x "
            f"{output:,} / "
            f"{prompt + output:,} = {requests:,}"
        )
    value = power_of_two_from(max(4 * budget, int((demand or 0) * tokens_each)))
    summary = f"a budget of {budget:,} tokens a step keeps at most {counted(requests, 'request')} running"
    verdict = from_setting(
        period,
        "max_num_tokens",
        Cause.TOKEN_BUDGET_CAP,
        summary,
        knob.name,
        knob.advise(value),
        knob.change(value),
    )
    verdict.evidence, verdict.value = evidence, value
    verdict.confirm = "TTFT falls, and more requests run at once"
    chosen = settings.authority("max_num_tokens") is not Authority.DEFAULT and budget <= _SMALL_BUDGET
    wanted = min(demand, settings.max_batch_size or demand) if demand else None
    return Ceiling(
        requests=requests,
        verdict=verdict,
        binds=chosen and (requests < wanted if wanted else budget <= _TINY_BUDGET),
    )
