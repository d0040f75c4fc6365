"""Requests wait for a LoRA slot. The limit is on distinct adapters, so the batch can stop at any size."""

import math

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Capacity,
    Fix,
    Match,
    Missing,
    RuledOut,
    capacity,
    cause,
    counted,
    describe_batch,
    wanted,
)
from batchscope.analysis.evidence.window import Window, share_of, typical
from batchscope.records.finding import Cause, Confidence


@cause(Cause.ADAPTER_CAP, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    settings, knob = window.settings, window.server.max_adapters
    slots, adapters = settings.max_adapters, settings.adapters
    if not (settings.lora or adapters):
        return None
    if slots and adapters and adapters < slots:  # the base model may take one too
        return Assessment(
            RuledOut(f"{knob.name}: there are {slots:,} slots for {counted(adapters, 'adapter')}")
        )
    told_apart = [sample for sample in window.held if sample.deferred is not None]
    deferred = [s for s in told_apart if 2 * ((s.deferred or 0) - (s.transferring or 0)) > (s.waiting or 0)]
    evidence = [f"{knob.name} is {slots:,}{settings.source_of('max_adapters')}"] if slots else []
    if share_of(deferred, window.held) >= 0.5:
        sample = typical(deferred)
        effect = Capacity(sample.scheduled or 1)
        evidence.append(f"{sample.deferred:,} of {sample.waiting:,} wait for something other than room")
    elif told_apart:
        return None
    elif slots and adapters and adapters > slots:
        effect = _by_the_settings(window, slots / adapters)
        evidence.append(f"{adapters:,} adapters are served{settings.source_of('adapters')}")
    else:
        return Assessment(Missing(f"if more adapters are asked for than {knob.name} allows"))
    slots = slots or 1
    allows = f"a batch holds {counted(slots, 'adapter')}"
    if adapters:
        fix = Fix.of(knob, max(adapters, slots + 1), lifts_batch=True)
    else:
        fix = Fix.of(knob, 4 * slots, ", or as many adapters as are in use at once", lifts_batch=True)
    return Assessment(
        effect,
        describe_batch(window) if window.held else allows,
        evidence,
        fix,
        f"{window.server.scheduled_field} rises, and no request is deferred",
        Confidence.LIKELY,
        "max_adapters",
        allows=allows,
    )


def _by_the_settings(window: Window, share: float) -> Capacity:
    """That share of the load runs, if it is spread evenly. A batch that was seen may be of any size."""
    requests = share * wanted(window)
    bounds = (1, math.inf) if window.samples else (requests, requests)
    match = capacity(window, lambda _: bounds, is_inferred=True).match
    if match is Match.RULED_OUT:
        return Capacity(None, match)
    return Capacity(typical(window.held).scheduled if window.held else requests, match)
