"""The limits that settings give by arithmetic: which of them bind, and which binds next."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import (
    batch_size,
    frontend,
    host,
    kv_pool,
    prefill,
    static_batching,
    token_budget,
)
from batchscope.analysis.rules.base import Ceiling, Verdict
from batchscope.records.finding import Cause, NextLimit

_RULES = (batch_size, frontend, kv_pool, token_budget, static_batching, host, prefill)
OF_THE_POOL = (Cause.KV_POOL_EXHAUSTED, Cause.KV_OVER_RESERVED, Cause.PREEMPTION_THRASH)
_HAVE_NO_NEXT = (Cause.COMPUTE_SATURATED, Cause.ENGINE_STALLED)
_STATIC_RANK = 1.5  # draining costs more than any limit but one request at a time


def binding(period: Period) -> list[Ceiling]:
    """The tightest first."""
    found = [ceiling for ceiling in _ceilings(period) if ceiling.binds]
    if demand := period.demand:
        for ceiling in found:
            ceiling.verdict.evidence.append(
                f"the load is {demand:,} requests at once{period.settings.whence('clients')}"
            )
    return sorted(found, key=lambda ceiling: (ceiling.doubtful, ceiling.requests or _STATIC_RANK))


def next_limit(period: Period, verdict: Verdict) -> NextLimit | None:
    """What binds once this verdict's limit is lifted; for no limit, what binds first as the load grows."""
    if verdict.cause in _HAVE_NO_NEXT:
        return None
    if not (left := others(period, verdict)):
        is_unlimited = verdict.cause in (Cause.HEALTHY, Cause.UNDETERMINED)
        return None if is_unlimited else _unknown_next(period, verdict)
    nearest = min(left, key=lambda ceiling: ceiling.requests or 0)
    found, demand = nearest.verdict, period.server.intended_clients or period.demand
    summary = found.summary
    if demand and (nearest.requests or 0) < demand:
        summary += f", and {demand:,} want to; so also {found.fix}"
    elif demand and verdict.cause is not Cause.HEALTHY:
        summary += f", which is enough for these {demand:,}"
    return NextLimit(cause=found.cause, requests=nearest.requests, knob=found.knob, summary=summary)


def others(period: Period, verdict: Verdict) -> list[Ceiling]:
    """The limits on the batch that remain once this verdict's is lifted."""
    every = [
        c for c in _ceilings(period) if not (c.doubtful and c.verdict.cause is Cause.FRONTEND_SERIALIZED)
    ]
    lifted = OF_THE_POOL if verdict.cause in OF_THE_POOL else (verdict.cause,)
    left = [ceiling for ceiling in every if ceiling.requests and ceiling.verdict.cause not in lifted]
    return [c for c in left if not c.doubtful or (c.requests or 0) >= period.most_scheduled]


def _unknown_next(period: Period, verdict: Verdict) -> NextLimit:
    unseen = "the batch limit" if verdict.cause in OF_THE_POOL else "the KV pool"
    summary = f"{unseen} or the device; {period.dialect.title}'s start-up lines and launch command would tell"
    return NextLimit(cause=Cause.UNDETERMINED, requests=None, knob=None, summary=summary)


def _ceilings(period: Period) -> list[Ceiling]:
    return [ceiling for rule in _RULES if (ceiling := rule.ceiling(period))]
