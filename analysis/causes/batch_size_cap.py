"""The batch is as large as the server allows, and more requests want in.

Most logs do not give the limit. It then shows as a plateau: while requests wait, the batch stays at one size.
"""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Capacity,
    Fix,
    Match,
    Missing,
    capacity,
    cause,
    counted,
    describe_batch,
    power_of_two_from,
    wanted,
)
from batchscope.analysis.evidence.window import NEAR, Window, share_of
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_settings import Precedence

_LEVEL = 0.95  # of its top: in a large batch, some request has always just ended


@cause(Cause.BATCH_SIZE_CAP, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment:
    settings, knob, top = window.settings, window.server.max_batch_size, window.most_scheduled
    cap, name, is_flat = settings.max_batch_size, knob.name or "the batch limit", _is_plateau(window)
    is_default = settings.precedence("max_batch_size") is Precedence.DEFAULT
    if cap and top < NEAR * cap and ((window.server.has_slots and window.held) or (is_flat and is_default)):
        cap = None  # the batch says otherwise
    if window.server.has_slots and window.held:
        cap = cap or top
        effect = Capacity(cap)
        found = f"a request waits only when every slot is busy, and it has {counted(cap, 'slot')}"
        found += settings.source_of("max_batch_size") if cap == settings.max_batch_size else ""
    elif limit := cap:
        cap, effect = limit, capacity(window, lambda _: (limit, limit))
        found = f"{name} is {cap:,}{settings.source_of('max_batch_size')}"
    elif window.samples:
        effect = capacity(window, lambda _: (top, math.inf), is_inferred=is_flat)
        cap = top
        found = f"requests wait while the batch stands at {top:,}, so that is taken as its limit"
        effect = effect._replace(requests=top if effect.match is Match.INFERRED else None)
    else:
        return Assessment(Missing(f"set by {name}"))
    value = power_of_two_from(max(wanted(window), cap + 1)) * knob.ranks
    allows = f"{name} lets {counted(cap, 'request')} run at once"
    return Assessment(
        effect,
        describe_batch(window, allows),
        [found],
        Fix.of(
            knob,
            value,
            deployment=lambda before: replace(before, max_batch_size=value / knob.ranks),
            lifts_batch=True,
        ),
        f"{window.server.scheduled_field} rises above {cap:,}",
        Confidence.CERTAIN if effect.match is Match.SHOWN or window.held[1:] else Confidence.POSSIBLE,
        setting="max_batch_size",
        allows=allows,
        otherwise=f"set by {name}" if effect.match is Match.OPEN else _why_not(window, name, effect.requests),
    )


def _why_not(window: Window, name: str, cap: float | None) -> str | None:
    if cap and not window.samples and (window.demand or math.inf) <= cap:
        return f"{name}: the limit is {cap:,.0f}, and the load is {window.demand:,}"
    if cap and window.samples and window.most_scheduled < NEAR * cap and not window.replica.log.partial:
        return f"{name}: the limit is {cap:,.0f}, and at most {window.most_scheduled:,} ran"
    return None


def _is_plateau(window: Window) -> bool:
    """One reading shows it only at a size that people set, and that a batch seldom has by chance."""
    top, held = window.most_scheduled, window.held
    at_top = [sample for sample in held if sample.scheduled >= _LEVEL * top]
    if window.is_from_clients:
        return bool(at_top and window.level)
    recurs = len(at_top) > 1 or (top.bit_count() == 1 and top > 4)
    return bool(at_top) and recurs and share_of(at_top, held) >= 2 / 3
