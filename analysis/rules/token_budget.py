"""token_budget_cap: steps are full of tokens, so prompts wait for their turn to prefill."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import compute
from batchscope.analysis.rules.base import Verdict, counted, power_of_two_from, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_NEAR_CEILING = 0.75
_SMALLEST_PLAUSIBLE_BUDGET = 64
_COMPUTE_BOUND_RATIO = 2  # computing then takes longer than reading the weights, which it overlaps


def explains(period: Period, sample: Sample) -> bool:
    settings, tokens, held = period.settings, sample.tokens, period.holds_back(sample)
    if tokens is None or sample.paused or (period.batches_are_static and not sample.context_requests):
        return False
    block = settings.tokens_per_block or 1
    if settings.max_num_tokens is None:
        # The largest step seen stands in for a budget that the log does not give.
        full_tokens = min(_NEAR_CEILING * period.most_tokens, period.most_tokens - block + 1)
        at_ceiling = bool(sample.context_tokens) and tokens >= full_tokens
        pool_explains = (
            period.pool_is_full if period.is_long else period.pool_is_tight or period.pool_is_capped
        )
        return held and at_ceiling and not pool_explains
    spare = settings.max_num_tokens - tokens
    # Chunks are cut at block boundaries, so this is as full as a step gets.
    if settings.chunked_prefill is not False and spare < block:
        return bool(sample.context_tokens) or (held and period.pool_has_room_beside(sample))
    # Without chunking, a prompt enters whole or not at all.
    too_long = not settings.chunked_prefill and spare < max(1, period.longest_prompt_tokens)
    return held and too_long and period.pool_has_room_beside(sample)


def describe(period: Period, sample: Sample) -> Verdict:
    budget, knob = period.settings.max_num_tokens, period.dialect.max_num_tokens
    tokens, context = sample.tokens or 0, sample.context_tokens or 0
    step = f"the step held {context:,} prompt + {tokens - context:,} generation = {counted(tokens, 'token')}"
    if budget:
        evidence = [f"{step}, of a budget of {budget:,}"]
        confidence = Confidence.CERTAIN if period.is_long else Confidence.LIKELY
    else:
        evidence = [f"{step}; the log does not give the budget, and no step held over {period.most_tokens:,}"]
        confidence = Confidence.LIKELY if period.is_long else Confidence.POSSIBLE
    ceiling = budget or period.most_tokens
    fix = knob.advise(power_of_two_from(max(4 * ceiling, 2 * sample.active)))
    if period.settings.chunked_prefill is False:
        evidence.append("chunked prefill is off, so a prompt waits until it fits in one step")
        fix += ", or turn chunked prefill on"
    elif budget and 0 < budget - tokens < (block := period.settings.tokens_per_block or 1):
        evidence.append(
            f"prompts are cut at blocks of {block:,}, so the other {budget - tokens:,} cannot be used"
        )
    cost = compute.step_cost(period)
    if cost and sample.step_ms and sample.step_ms >= _COMPUTE_BOUND_RATIO * cost.light_ms:
        evidence.append(
            f"that step took {sample.step_ms / cost.light_ms:.1f} times as long as a light one, so the "
            "device is already busy: expect a lower TTFT, but perhaps no more throughput"
        )
    return Verdict(
        cause=Cause.TOKEN_BUDGET_CAP,
        confidence=confidence,
        summary=scheduled_of_active(sample)
        if period.holds_back(sample)
        else "prompts are cut to fit full steps",
        evidence=evidence,
        knob=knob.name,
        fix=f"{fix}; a larger budget takes memory from the KV pool, and lengthens the steps that prefill",
        confirm=f"steps that prefill hold over {ceiling:,} tokens, and TTFT falls",
    )


def rule_out(period: Period) -> str | None:
    sizes = sorted(s.tokens for s in period.samples if s.tokens is not None)
    if not sizes:
        return None
    typical, name = sizes[len(sizes) // 2], period.dialect.max_num_tokens.name
    budget = period.settings.max_num_tokens
    ceiling = budget or max(period.most_tokens, _SMALLEST_PLAUSIBLE_BUDGET)
    # Unless prompts are known to be chunked, a near-empty step may still lack room for a whole one.
    prompt = 0 if period.settings.chunked_prefill else period.longest_prompt_tokens
    if max(2 * typical, typical + prompt) > ceiling:
        return None
    step = f"{'a typical' if len(sizes) > 1 else 'this'} step held {counted(typical, 'token')}"
    return f"{name}: the limit is {budget:,}, and {step}" if budget else f"{name}: {step}"
