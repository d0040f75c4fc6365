"""Speculative decoding costs more than it gives at this load.

A step verifies every draft token and keeps only some. That is nearly free until the tokens set its time.
"""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import (
    MAJOR,
    NOTABLE,
    Assessment,
    Branch,
    Fix,
    Missing,
    RuledOut,
    TimeLost,
    cause,
)
from batchscope.analysis.causes.curves import beaten_by_another_curve, switched
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Cause, Confidence

_DRAFT_COST = 0.05  # of a step, to make each draft token
_POOR_ACCEPTANCE = 0.25  # of the drafts. A draft model may cost far more than that
_TURNED_OFF = switched(r"spec|mtp|eagle|draft|n-?gram|medusa", on=False)
_CONFIRM = "throughput rises at the same load"


@cause(Cause.SPECULATION_WASTED, Branch.WASTED_WORK)
def assess(window: Window) -> Assessment | None:
    knob, length = window.server.speculation_off, steps.accepted_length(window)
    fix = Fix.of(
        knob, after=", or draft fewer tokens: speculative decoding pays at small batches and high acceptance"
    )
    if found := beaten_by_another_curve(window, _TURNED_OFF, "without speculative decoding", fix):
        return found
    if length is None:
        is_on = window.settings.speculation_by or window.settings.draft_tokens
        return Assessment(Missing("if few of the draft tokens are accepted")) if is_on else None
    batch, drafts = window.typical.scheduled, window.settings.draft_tokens or max(1, math.ceil(length - 1))
    slowdown = (
        (1 + _DRAFT_COST * drafts)
        * (steps.RIDGE_TOKENS + batch * (1 + drafts))
        / (steps.RIDGE_TOKENS + batch)
    )
    if (share := 1 - length / slowdown) < NOTABLE / 2 and length - 1 > _POOR_ACCEPTANCE * drafts:
        return Assessment(RuledOut(f"speculation: a request gains {length:.2f} tokens a step"))
    return Assessment(
        TimeLost(share if share > 0 else None),
        f"a step verifies {batch * (1 + drafts):,} tokens and keeps {batch * length:,.0f}",
        [
            f"each of {batch:,} requests drafts {drafts:,} tokens, and gains {length:.2f} where it would "
            "gain 1 without"
        ],
        replace(fix, deployment=lambda before: replace(before, draft_tokens=0)),
        _CONFIRM,
        Confidence.LIKELY if share >= MAJOR else Confidence.POSSIBLE,
    )
