"""batch_size_cap: the batch is as large as the server allows, and more requests want in.

Most logs do not give the limit. It then shows as a plateau: while requests wait and the pool has room, the
batch keeps returning to one size and never passes it.
"""

from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import rates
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
from batchscope.records.server_log import Sample
from batchscope.records.server_settings import Authority

_NEAR = 0.9  # a snapshot may be taken after requests have ended and before others take their places
_PLATEAU_SHARE = 0.4
_TINY_CAP = 2
_PROMPT_BOUND_TOKENS = 1500  # steps this large are paced by their prompts, and hold a steady batch too
_BEYOND_ANY_PROMISE_TOKENS = 32_768
_LITTLE_USED = 0.5
_MOST_RANKS = 16
_USUAL_SEQUENCE_TOKENS = 4096
_LARGE_ROUND_CAP = 64  # a batch seldom comes to such a size by chance
_FULL_STEP = 0.85  # of the token budget


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    if period.dialect.waits_only_at_cap and any(sample.waiting for sample in samples):
        return [sample for sample in samples if sample.waiting and sample.scheduled]
    cap = period.settings.max_batch_size
    if cap is None or period.most_scheduled < _NEAR * cap:
        cap = _plateau(period)
    if cap is None:
        return []
    return [
        sample
        for sample in samples
        if (sample.waiting or period.may_hide_a_queue(sample)) and _is_at(period, sample, cap)
    ]


def _is_at(period: Period, sample: Sample, cap: int) -> bool:
    if sample.scheduled >= cap or (period.has_steps and period.counts_waiting):
        return sample.scheduled >= cap
    return sample.scheduled >= max(1, int(_NEAR * cap)) and not period.pool.is_full_at(sample)


def _plateau(period: Period) -> int | None:
    server, pool, top = period.server, period.pool, period.most_scheduled
    cap, authority = period.settings.max_batch_size, period.settings.authority("max_batch_size")
    if not top or authority is Authority.LOGGED:
        return None
    # Ranks may divide a limit that was asked for among them.
    if cap and authority is Authority.ASKED and (cap % top or cap > _MOST_RANKS * top or top <= _TINY_CAP):
        return None
    waiting = [sample for sample in period.samples if sample.waiting]
    at_top = [s for s in waiting if s.scheduled == top and not _is_full_of_prompts(period, s)]
    near = [sample for sample in waiting if sample.scheduled >= _NEAR * top]
    recurs = len(at_top) >= min(2, len(waiting)) or (_is_round(top) and top >= _LARGE_ROUND_CAP)
    if not at_top or not recurs or len(near) < _PLATEAU_SHARE * len(waiting):
        return None
    never_leaves = _is_round(top) and len(at_top) == len(waiting) > 1
    # A pool that evicts lets its batch wander.
    if never_leaves and top >= _LARGE_ROUND_CAP and len(at_top) > 3 and not server.reserves:
        return top
    if all(map(pool.is_full_at, at_top)) or 2 * sum(map(pool.is_full_at, near)) > len(near):
        return None
    tokens, budget = rates.tokens_per_step(near) or 0, period.settings.max_num_tokens
    if budget and tokens >= _FULL_STEP * budget:
        return None
    if tokens >= max(_PROMPT_BOUND_TOKENS, 8 * top) and not never_leaves:
        return None
    if server.reserves or pool.peak is None:
        return top if _promises_cannot_explain(period, at_top) else None
    nothing_admitted = all(sample.prompt_tokens_per_s == 0 for sample in at_top)
    steady = len(at_top) > 1 and len(at_top) >= _PLATEAU_SHARE * len(near)
    return top if _is_round(top) or nothing_admitted or steady else None


def _is_full_of_prompts(period: Period, step: Sample) -> bool:
    """Such a step stopped for want of tokens, however many requests it held."""
    tokens = step.context_tokens
    return tokens is not None and tokens == period.server.most_tokens and tokens % 256 == 0


def _promises_cannot_explain(period: Period, at_top: list[Sample]) -> bool:
    """They would hold a batch at one size too, but at any size, and only in a pool that they can fill."""
    pool, top = period.pool, period.most_scheduled
    tokens_each = (pool.tokens or 0) / top
    if any(sample.kv_reserved is not None for sample in at_top):
        return all(map(pool.has_room_beside, at_top))
    if pool.tokens and pool.peak is None:
        return _is_round(top) and tokens_each > 1.5 * (period.settings.max_seq_len or _USUAL_SEQUENCE_TOKENS)
    if (most := period.dialect.most_reserved_tokens) and (1 - pool.peak_usage) * tokens_each > 2 * most:
        return True
    unfillable = tokens_each > _BEYOND_ANY_PROMISE_TOKENS and top > 8
    if pool.peak_usage < _LITTLE_USED and (_is_round(top) or unfillable):
        return True
    return _refilled(at_top, pool.peak_usage)


def _refilled(at_top: list[Sample], peak_usage: float) -> bool:
    """Requests of different sizes took the freed places, and the batch still came to the same size."""
    admissions = {(s.context_requests, s.context_tokens) for s in at_top if s.context_requests}
    return len(admissions) >= 3 and peak_usage < 0.8


def _is_round(count: int) -> bool:
    """As limits that people set, and servers' defaults, are."""
    return count.bit_count() == 1 or count % 16 == 0 or count % 10 == 0 or count in (3, 5, 6, 12, 24)


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, settings, knob = typical(samples), period.settings, period.dialect.max_batch_size
    stated = settings.max_batch_size is not None and period.most_scheduled >= _NEAR * settings.max_batch_size
    cap = (stated and settings.max_batch_size) or period.most_scheduled
    if stated:
        evidence = [f"the batch is at its limit of {cap:,}{settings.whence('max_batch_size')}"]
    elif period.dialect.waits_only_at_cap:
        evidence = [f"this server makes a request wait only when every slot is busy, and {cap:,} were"]
    else:
        evidence = [f"the batch keeps reaching {cap:,} and never passes it, so that is taken as its limit"]
    demand = sample.active if sample.waiting else period.demand
    demand = max(demand or 0, period.demand or 0) or None
    confidence = direct(period) if stated or period.dialect.waits_only_at_cap else inferred(period)
    if demand is None or demand <= cap:
        summary, confidence = f"the batch is full at {counted(cap, 'request')}", inferred(period)
        evidence.append("this source does not count the requests that queue beyond the limit")
        value = None
    else:
        summary = scheduled_of_active(sample) if sample.waiting else f"{cap:,} of {demand:,} clients ran"
        least = "at least " * period.server.log.partial
        evidence.append(f"{least}{demand:,} - {cap:,} = {demand - cap:,} more wait for a place in it")
        value = power_of_two_from(demand) * knob.ranks
    if not stated and not period.is_long and len(samples) > 2 and _is_round(cap):
        confidence = Confidence.LIKELY
    advised = value or power_of_two_from(4 * cap) * knob.ranks
    return Verdict(
        cause=Cause.BATCH_SIZE_CAP,
        confidence=confidence,
        summary=summary,
        evidence=evidence,
        knob=knob.name,
        value=value,
        fix=knob.advise(advised if value and period.is_long else f"{advised} or more"),
        change=knob.change(advised),
        confirm=f"{period.dialect.scheduled_field} rises above {cap:,}",
        samples=samples,
    )


def rule_out(period: Period) -> str | None:
    cap, name = period.settings.max_batch_size, period.dialect.max_batch_size.name
    if cap is None or not period.samples or period.most_scheduled >= _NEAR * cap or period.server.log.partial:
        return None
    return f"{name}: the limit is {cap:,}, and at most {period.most_scheduled:,} ran"


def ceiling(period: Period) -> Ceiling | None:
    cap, demand, knob = period.settings.max_batch_size, period.demand, period.dialect.max_batch_size
    if cap is None:
        return None
    value = power_of_two_from(demand) * knob.ranks if demand and demand > cap else None
    advised = value or power_of_two_from(max(4 * cap, 16)) * knob.ranks
    fix, change = knob.advise(f"{advised} or more"), knob.change(advised)
    summary = f"{knob.name} lets {counted(cap, 'request')} run at once"
    verdict = from_setting(period, "max_batch_size", Cause.BATCH_SIZE_CAP, summary, knob.name, fix, change)
    verdict.value, verdict.confirm = value, f"{period.dialect.scheduled_field} rises above {cap:,}"
    verdict.evidence.append(f"{knob.name} is {cap:,}{period.settings.whence('max_batch_size')}")
    return Ceiling(requests=cap, verdict=verdict, binds=demand > cap if demand else cap <= _TINY_CAP)
