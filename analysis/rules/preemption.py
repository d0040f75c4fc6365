"""preemption_thrash: admitted requests are evicted, and their work is done again."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import kv_pool
from batchscope.analysis.rules.base import Verdict
from batchscope.records.finding import Cause, Confidence

_LEAST_PAUSES = 3  # one or two show a full pool, not a cycle
_LEAST_REDONE_SHARE = 0.1


def check(period: Period) -> Verdict | None:
    pauses, redone = period.num_pauses, _tokens_evicted(period)
    computed = sum(sample.tokens or 0 for sample in period.samples)
    if not pauses or pauses < _LEAST_PAUSES or redone is None or redone < _LEAST_REDONE_SHARE * computed:
        return None
    pool_knob, pool_fix = kv_pool.advise_larger_pool(period)
    cost = f"each loses its KV and prefills again: about {redone:,.0f} tokens by the batch's mean length"
    return Verdict(
        cause=Cause.PREEMPTION_THRASH,
        confidence=Confidence.CERTAIN if period.is_long else Confidence.LIKELY,
        summary=f"running requests were evicted {pauses:,} times",
        evidence=[
            f"{cost}, beside {computed:,} computed in all" if period.is_long else cost,
            kv_pool.describe_pool(period),
        ],
        knob=pool_knob.name,
        fix=f"{pool_fix}. To {period.dialect.no_evict.advise()} also ends the evictions, but it runs fewer "
        "requests at once and can lower throughput",
        confirm=f"{period.dialect.paused_field} stays 0, and throughput rises",
    )


def rule_out(period: Period) -> str | None:
    return "preemption: no request was paused" if period.num_pauses == 0 else None


def _tokens_evicted(period: Period) -> float | None:
    block = period.settings.tokens_per_block
    if block is None or period.settings.kv_blocks is None:
        return None
    # A request's last block is half full on average.
    return sum(
        sample.paused * (sample.kv_blocks_used / sample.scheduled - 0.5) * block
        for sample in period.samples
        if sample.paused and sample.kv_blocks_used and sample.scheduled
    )
