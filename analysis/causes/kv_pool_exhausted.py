"""Requests wait because the KV pool is too small, whatever share of it reads as used."""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Capacity,
    Match,
    Missing,
    TimeLost,
    cause,
    counted,
    describe_batch,
)
from batchscope.analysis.causes.kv_advice import enlarge
from batchscope.analysis.causes.kv_pool import Pool, pool_of
from batchscope.analysis.evidence.window import NEAR, Window, typical
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind


@cause(Cause.KV_POOL_EXHAUSTED, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    pool, effect = pool_of(window), pool_of(window).capacity
    if (effect is None or effect.match is not Match.SHOWN) and (warned := _from_warnings(window, pool)):
        return warned
    if effect is None:
        return None if window.server.has_slots else Assessment(Missing("as the pool's use is not given"))
    if pool.is_mostly_unwritten and effect.match is not Match.RULED_OUT:
        return None
    if effect.match is Match.RULED_OUT and pool.peak and pool.usage:
        effect = effect._replace(requests=pool.most_requests(pool.peak))
    requests, demand = effect.requests or 1, window.demand
    if effect.match is not Match.RULED_OUT and pool.peak:  # those that ran are what it held
        requests = typical(window.fullest).scheduled or 1
    # Where no request showed its size, the count rests on a stated or a usual one.
    is_seen = pool.peak or window.held or not pool.tokens
    each = "like these" if is_seen else f"of {(pool.tokens or 0) / requests:,.0f} tokens"
    allows = f"the KV pool holds at most {counted(int(requests), 'request')} {each}"
    evidence, needed = pool.describe_use(), None
    if demand and demand > requests:
        needed = pool.tokens and math.ceil(pool.tokens * demand / requests)
        size = f" ({needed:,} tokens)" if needed else ""
        evidence.append(
            f"to run all {demand:,} takes {'about' if window.replica.reserves else 'at least'} "
            f"{demand / requests:,.1f} times this pool{size}"
        )
    if window.num_evictions:
        evidence.append(f"{counted(window.num_evictions, 'eviction')} also show that it ran out")
    otherwise = None
    if effect.match is Match.OPEN:
        otherwise = "if the first in the queue is long" if pool.peak else "if requests are long"
    elif pool.peak and pool.usage < NEAR and not window.num_evictions:
        otherwise = f"the KV pool's size: usage peaks at {pool.describe_share(pool.usage)}"
    return Assessment(
        effect,
        describe_batch(window, allows),
        evidence,
        enlarge(pool, needed),
        f"{window.server.pool_field} rises, and {window.server.scheduled_field} passes {requests:,.0f}",
        setting="kv_token_cap" if pool.is_capped and window.settings.kv_token_cap else "kv_tokens",
        allows=allows,
        otherwise=otherwise,
    )


def _from_warnings(window: Window, pool: Pool) -> Assessment | None:
    """The server says itself that the pool ran out. A total since its start says nothing of this window."""
    events = window.events_of(EventKind.POOL_FULL)
    if not (window.is_long or (window.replica.log.is_scraped and window.samples)):
        events += [x for x in window.events_of(EventKind.EVICTED) if x.finished is None]
    if not events:
        return None
    effect: Capacity | TimeLost = Capacity(window.most_scheduled or None)
    evidence, fix = [pool.describe() or "the log does not give the pool's size"], enlarge(pool)
    if window.server.has_slots:  # there a request fails, and does not wait for room
        effect, fix = TimeLost(1), replace(fix, deployment=None, lifts_batch=False)
        evidence.append("the smaller batches that it retries with are a symptom, not a batch limit")
    summary = "the server found no room in its KV pool"
    found = Assessment(effect, summary, evidence, fix, "the warnings stop", Confidence.LIKELY)
    return found.reported(window, events)
