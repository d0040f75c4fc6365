"""Replicas or ranks carry unequal load, or one is slower than its like."""

import math
from statistics import fmean

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Fix,
    RuledOut,
    TimeLost,
    cause,
)
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import Cause, Confidence

_DEVIATIONS = 3  # of what random routing alone would give


@cause(Cause.REPLICA_IMBALANCE, Branch.FLEET)
def assess(window: Window) -> Assessment | None:
    if not (with_room := [peer for peer in window.peers if not peer.held and _is_set_alike(window, peer)]):
        return None
    if len(window.samples) < 3 and window.replica.log.source != with_room[0].replica.log.source:
        return None  # two pasted lines need not be of one fleet
    load, lightest = window.mean_active, min(with_room, key=lambda peer: peer.mean_active)
    least, name = lightest.mean_active, lightest.replica.log.engine or lightest.replica.log.source
    own_ms, peer_ms = steps.quickest_step_ms(window), steps.quickest_step_ms(lightest)
    if load < 2 * least or load - least < _DEVIATIONS * math.sqrt(load + least):
        return Assessment(RuledOut(f"imbalance: it holds {load:,.0f} requests, and {name} {least:,.0f}"))
    loads = sorted((each.mean_active for each in (window, *window.peers)), reverse=True)
    evidence = [
        "the replicas hold "
        f"{', '.join(f'{each:,.0f}' for each in loads[:8])}{', ...' * (len(loads) > 8)} requests"
    ]
    advice = (
        "route by load (least requests or least tokens), and check for sticky sessions or few, "
        "long connections"
    )
    if (
        own_ms
        and peer_ms
        and own_ms / peer_ms > 2 * (steps.RIDGE_TOKENS + load) / (steps.RIDGE_TOKENS + least)
    ):
        evidence.append(f"its steps take {own_ms:,.0f} ms, and that one's {peer_ms:,.0f}")
        advice = (
            f"find why this replica is slower (its GPU's clocks, its settings, its neighbours), and {advice}"
        )
    return Assessment(
        TimeLost(1 - fmean(loads) / max(loads)),
        f"one replica holds {load:,.0f} requests while {name} holds {least:,.0f}",
        evidence,
        Fix(advice),
        "the replicas hold about as many requests each",
        Confidence.CERTAIN if len(window.samples) > 2 else Confidence.POSSIBLE,
    )


def _is_set_alike(one: Window, other: Window) -> bool:
    """Where their limits differ, the lower one is the cause, and has a finding of its own."""
    pairs = zip(
        *((each.replica.pool_tokens, each.settings.max_batch_size) for each in (one, other)), strict=True
    )
    return all(not (own and theirs) or min(own, theirs) >= NEAR * max(own, theirs) for own, theirs in pairs)
