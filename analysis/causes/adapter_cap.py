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
    counted_apart = [sample for sample in window.held if sample.deferred is not None]
    deferred = [
        s for s in counted_apart if 2 * ((s.deferred or 0) - (s.transferring or 0)) > (s.waiting or 0)
    ]
    evidence = [f"{knob.name} is {slots:,}{settings.source_of('max_adapters')}"] if slots else []
    if share_of(deferred, window.held) >= 0.5:
        sample = typical(deferred)
        effect = Capacity(sample.scheduled or 1)
        evidence.append(
            f"{sample.deferred:,} of the {sample.waiting:,} that wait are deferred, which is not for "
            "want of room"
        )
    elif slots and adapters and adapters > slots and not counted_apart:
        share = slots / adapters
        effect = capacity(
            window,
            lambda s: (1, math.inf) if window.samples else (share * wanted(window),) * 2,
            is_inferred=True,
        )
        effect = effect._replace(
            requests=typical(window.held).scheduled if window.held else share * wanted(window)
        )
        evidence.append(f"{adapters:,} adapters are served{settings.source_of('adapters')}")
    else:
        return (
            None
            if counted_apart
            else Assessment(Missing(f"if more adapters are asked for than {knob.name} allows"))
        )
    value = max(adapters or 0, 4 * (slots or 1) * (not adapters), (slots or 1) + 1)
    allows = f"a batch holds {counted(slots or 1, 'adapter')}"
    return Assessment(
        effect if effect.match is not Match.RULED_OUT else effect._replace(requests=None),
        describe_batch(window, typical(window.held)) if window.held else allows,
        evidence,
        Fix.of(
            knob,
            value,
            ", or as many adapters as are in use at once" * (not adapters),
            deployment=lambda before: before,
            lifts_batch=True,
        ),
        f"{window.server.scheduled_field} rises, and no request is deferred",
        Confidence.LIKELY,
        "max_adapters",
        allows=allows,
    )
