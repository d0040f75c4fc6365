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
from batchscope.analysis.evidence.window import NEAR, Window, share_of, typical
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_settings import Precedence

_LEVEL = 0.95  # of its top: in a large batch, some request has always just ended


@cause(Cause.BATCH_SIZE_CAP, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment:
    settings, knob, top = window.settings, window.server.max_batch_size, window.most_scheduled
    cap, name, is_flat = settings.max_batch_size, knob.name or "the batch limit", _is_plateau(window)
    if window.server.has_slots and window.held:
        cap = cap if cap and top >= NEAR * cap else top
        effect = Capacity(cap)
        found = f"this server makes a request wait only when every slot is busy, and {cap:,} were"
    elif cap and not (
        is_flat and top < NEAR * cap and settings.precedence("max_batch_size") is Precedence.DEFAULT
    ):
        limit = cap
        effect = capacity(window, lambda _: (limit, limit))
        found = f"{name} is {cap:,}{settings.source_of('max_batch_size')}"
    elif window.samples:
        effect = capacity(window, lambda _: (top, math.inf), is_inferred=is_flat)
        cap = top
        found = f"the batch keeps reaching {top:,} and never passes it, so that is taken as its limit"
        effect = effect._replace(requests=top if effect.match is Match.INFERRED else None)
    else:
        return Assessment(Missing(f"set by {name}"))
    value = power_of_two_from(max(wanted(window), cap + 1)) * knob.ranks
    if effect.match is Match.OPEN:
        otherwise: str | None = f"set by {name}"
    elif effect.requests and (window.demand or top or math.inf) <= cap and not window.samples:
        otherwise = f"{name}: the limit is {cap:,}, and the load is {window.demand:,}"
    else:
        is_clear = effect.requests and window.samples and top < NEAR * cap and not window.replica.log.partial
        otherwise = f"{name}: the limit is {cap:,}, and at most {top:,} ran" if is_clear else None
    allows = f"{name} lets {counted(cap, 'request')} run at once"
    return Assessment(
        effect,
        describe_batch(window, typical(window.held or window.samples)) if window.samples else allows,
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
        otherwise=otherwise,
    )


def _is_plateau(window: Window) -> bool:
    """One reading shows it only at a size that people set, and that a batch seldom has by chance."""
    top, held = window.most_scheduled, window.held
    at_top = [sample for sample in held if sample.scheduled >= _LEVEL * top]
    if window.is_from_clients:
        return bool(at_top and window.level)
    recurs = len(at_top) > 1 or (top.bit_count() == 1 and top > 4)
    return bool(at_top) and recurs and share_of(at_top, held) >= 2 / 3
