"""Admitted requests are evicted, and their work is done again."""

from dataclasses import replace

from batchscope.analysis.causes.base import (
    MAJOR,
    NOTABLE,
    Assessment,
    Branch,
    RuledOut,
    TimeLost,
    cause,
)
from batchscope.analysis.causes.kv_advice import enlarge
from batchscope.analysis.causes.kv_pool import pool_of, share_each
from batchscope.analysis.evidence.window import MANY_SAMPLES, NEAR, Window, share_of
from batchscope.records.finding import Cause
from batchscope.records.server_log import EventKind

_LEAST_EVICTIONS = 3  # one or two show a full pool, not a cycle


@cause(Cause.PREEMPTION_THRASH, Branch.WASTED_WORK)
def assess(window: Window) -> Assessment | None:
    evictions, warnings, pool = window.num_evictions, window.events_of(EventKind.EVICTED), pool_of(window)
    swapped = [s for s in window.samples if (s.swapped or 0) >= max(_LEAST_EVICTIONS, NOTABLE * s.scheduled)]
    if share_of(swapped, window.samples) >= MAJOR:
        worst = max(swapped, key=lambda sample: sample.swapped or 0)
        share = (worst.swapped or 0) / worst.active
        found = f"{worst.swapped:,} requests sat evicted beside {worst.scheduled:,} running"
    elif (evictions or 0) >= _LEAST_EVICTIONS and (share := _redone_share(window, evictions or 0)) >= NOTABLE:
        found = f"each loses its KV and prefills again: about {share:.0%} of the work"
    else:
        return Assessment(RuledOut("preemption: no request was evicted")) if evictions == 0 else None
    fix = enlarge(pool)
    if other := window.server.admit_fewer:
        fewer = max(1, int(NEAR**2 * window.typical.scheduled)) if window.samples else "fewer than now run"
        advice = f"{fix.advice}. To {other.advise(fewer)} also ends the evictions, but can lower throughput"
        fix = replace(fix, advice=advice)
    return Assessment(
        TimeLost(share),
        f"running requests were evicted {evictions:,} times"
        if evictions
        else "running requests are being evicted",
        list(filter(None, [found, pool.describe()])),
        fix,
        "no request is evicted, and throughput rises",
        samples=swapped or [sample for sample in window.samples if sample.paused],
    ).reported(window, warnings, "eviction")


def _redone_share(window: Window, evictions: int) -> float:
    """Of the tokens where steps count them, and otherwise of the requests."""
    tokens, samples = window.replica.pool_tokens, window.samples
    if window.has_steps and tokens and window.is_long:
        unused = (window.settings.tokens_per_block or 0) / 2  # of a request's last block
        redone = sum((s.paused or 0) * (share_each(s) * tokens - unused) for s in samples)
        return min(NEAR, redone / max(1, sum(sample.tokens or 0 for sample in samples)))
    served = sum(event.finished or 0 for event in window.events_of(EventKind.EVICTED))
    # With no count of them, a batch is taken to turn over once in a pattern's worth of samples.
    served = served or window.most_scheduled * max(1, len(samples) // MANY_SAMPLES)
    return evictions / (evictions + served) if served else MAJOR * (evictions >= MANY_SAMPLES / 2)
