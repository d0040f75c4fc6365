"""A batch must drain before the next one starts."""

import math
from statistics import fmean

from batchscope.analysis.causes.base import (
    Assessment,
    Branch,
    Capacity,
    Fix,
    Match,
    RuledOut,
    cause,
    describe_batch,
    wanted,
)
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, Confidence

_MEAN_FILL = 0.6  # of a static batch, as its requests end one by one


@cause(Cause.STATIC_BATCHING, Branch.UNDERFILLED)
def assess(window: Window) -> Assessment | None:
    knob, settings, top = window.server.in_flight, window.settings, window.most_scheduled
    if knob is None:
        return None
    # Equal requests in a full pool also start and end together, but their batch never dwindles.
    draining = [s for s in window.held if not s.context_requests and s.scheduled <= NEAR**2 * top]
    if settings.policy is Policy.STATIC_BATCH:
        found = f"the server runs static batches{settings.source_of('policy')}"
        # A few lines, or one for each whole batch, cannot show the draining.
        is_unseen = (
            not (window.is_long and any(sample.generating for sample in window.samples))
            and not window.shows_queue
        )
        binds = window.held or (is_unseen and window.demand != 1 and settings.max_batch_size != 1)
        match = (Match.SHOWN if draining or is_unseen else Match.INFERRED) if binds else Match.RULED_OUT
    elif settings.policy:
        return Assessment(RuledOut(f"static batching: the policy is {settings.policy}"))
    elif window.replica.mixes_prefill_and_decode and window.has_steps:
        return Assessment(RuledOut("static batching: prompts join running batches"))
    elif (
        draining
        and window.has_steps
        and not window.num_evictions
        and any(s.context_requests for s in window.samples)
    ):
        found, match = "no step mixes a new prompt with running requests", Match.SHOWN
    else:
        return None
    allows = "a request that arrives waits until the running batch has drained"
    mean = (
        fmean(s.scheduled for s in window.samples)
        if window.held
        else _MEAN_FILL * min(wanted(window), settings.max_batch_size or math.inf)
    )
    return Assessment(
        Capacity(max(1.0, mean) if match is not Match.RULED_OUT else None, match),
        describe_batch(window) if window.held else allows,
        [found] + [f"there is room for more: other steps ran {top:,}"] * bool(draining),
        Fix.of(knob, lifts_batch=True),
        "prompts join running batches",
        Confidence.CERTAIN if settings.policy else Confidence.LIKELY,
        "policy",
        allows=allows,
    )
