"""kv_over_reserved: the pool is ample, but promised to output that is not being written."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import kv_pool
from batchscope.analysis.rules.base import Verdict, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample


def explains(period: Period, sample: Sample) -> bool:
    """Only where the log counts reserved blocks: without them, other limits look the same."""
    return (
        bool(sample.kv_blocks_reserved)
        and period.holds_back(sample)
        and not period.pool_has_room_beside(sample)
    )


def describe(period: Period, sample: Sample) -> Verdict:
    peak, knob = period.pool_peak, period.dialect.evict
    assert peak
    return Verdict(
        cause=Cause.KV_OVER_RESERVED,
        confidence=Confidence.CERTAIN if period.is_long else Confidence.POSSIBLE,
        summary=scheduled_of_active(sample),
        evidence=[
            kv_pool.describe_pool(period),
            kv_pool.describe_use(sample, peak.total),
            f"no more than {peak.used:,} blocks were ever written",
        ],
        knob=knob.name,
        fix=f"have clients send a max_tokens near the length that they need, or {knob.advise()}",
        confirm=f"{period.dialect.scheduled_field} nears {sample.active:,}",
    )


def rule_out(period: Period) -> str | None:
    return None  # kv_pool speaks for the pool
