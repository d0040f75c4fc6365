"""preemption_thrash: admitted requests are evicted, and their work is done again."""

from batchscope.analysis.period import Period
from batchscope.analysis.pool import share_each
from batchscope.analysis.rules import kv_pool
from batchscope.analysis.rules.base import Verdict, counted, direct
from batchscope.records.finding import Cause
from batchscope.records.server_log import EventKind

_LEAST_EVICTIONS = 3  # one or two show a full pool, not a cycle
_MANY_AT_ONCE = 10
_LEAST_REDONE_SHARE = 0.1  # of the tokens computed, or of the requests served
_LEAST_BATCH_SHARE = 0.02  # evicted between two snapshots, on average
_HEADROOM = 0.8  # requests go on growing after they are admitted


def check(period: Period) -> Verdict | None:
    evictions, warnings = period.num_evictions or 0, period.events_of(EventKind.EVICTED)
    swapped = [
        s
        for s in period.samples
        if (s.swapped or 0) >= max(_LEAST_EVICTIONS, _LEAST_REDONE_SHARE * s.scheduled)
    ]
    cost = _describe_cost(period, evictions) if evictions >= _LEAST_EVICTIONS else None
    if cost is None and (not swapped or 4 * len(swapped) < len(period.samples)):
        return None
    evidence = [text for text in (cost, period.pool.describe()) if text]
    if swapped:
        worst = max(swapped, key=lambda sample: sample.swapped or 0)
        evidence.append(f"{worst.swapped:,} requests sat evicted beside {worst.scheduled:,} running")
    dialect, (knob, fix, change) = period.dialect, kv_pool.advise_larger_pool(period)
    if other := dialect.admit_fewer or dialect.no_evict:
        fewer = (
            int(_HEADROOM * period.typical.scheduled) or 1 if period.samples else "fewer than now run at once"
        )
        fix += (
            f". To {other.advise(fewer)} also ends the evictions, but it runs fewer requests at once and can "
            "lower throughput"
        )
    samples = swapped or [sample for sample in period.samples if sample.paused]
    return Verdict(
        cause=Cause.PREEMPTION_THRASH,
        confidence=direct(period),
        summary=f"running requests were evicted {evictions:,} times"
        if cost
        else "running requests are being evicted",
        evidence=evidence,
        knob=knob.name,
        fix=fix,
        change=change,
        confirm="no request is evicted, and throughput rises",
        samples=None if warnings else samples or None,
        at=period.server.place(warnings[-1].line) if warnings else None,
        basis=f"{counted(len(warnings), 'report')} of evictions seen" if warnings else None,
    )


def rule_out(period: Period) -> str | None:
    return "preemption: no request was evicted" if period.num_evictions == 0 else None


def _describe_cost(period: Period, evictions: int) -> str | None:
    """None if the evictions are too few to matter."""
    warnings, pool = period.events_of(EventKind.EVICTED), period.pool
    text = "each loses its KV and prefills again"
    if finished := sum(event.finished or 0 for event in warnings):
        share = evictions / finished
        return (
            f"{text}: {share:.2g} times for each of {finished:,} requests"
            if share >= _LEAST_REDONE_SHARE
            else None
        )
    if period.has_steps and pool.tokens and period.is_long:
        # A request's last block is half full on average.
        half_block = (period.settings.tokens_per_block or 0) / 2
        redone = sum((s.paused or 0) * (share_each(s) * pool.tokens - half_block) for s in period.samples)
        computed = sum(sample.tokens or 0 for sample in period.samples)
        if redone < _LEAST_REDONE_SHARE * computed:
            return None
        return (
            f"{text}: about {redone / max(1, computed):.0%} of the tokens computed, by the "
            "batch's mean length"
        )
    if len(warnings) == 1 and evictions < _MANY_AT_ONCE:
        return None
    if period.is_long and evictions < _LEAST_BATCH_SHARE * sum(
        s.scheduled for s in period.samples if s.tokens is None
    ):
        return None
    return text
