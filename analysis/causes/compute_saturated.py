"""Nothing is misconfigured, and the device is full.

Batching spreads the fixed part of a step. Once that is small, a larger batch only makes steps longer.
"""

import math
from statistics import fmean

from batchscope.analysis.causes.base import (
    FULL_DEVICE,
    Assessment,
    Branch,
    Fix,
    TimeLost,
    cause,
)
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.records.finding import Cause, Confidence

_ADVICE = (
    "no scheduler setting will add much throughput. For more, use a faster or another device, or a smaller "
    "or quantized model, which `diagnose plan --measured` prices; for lower latency, send fewer clients"
)
_LEAST_BATCH = 4  # with fewer, the device may idle between requests
_CONFIRM = "twice the clients raise latency far more than throughput"


@cause(Cause.COMPUTE_SATURATED, Branch.DEVICE)
def assess(window: Window) -> Assessment | None:
    """Its effect is the share of a step that no larger batch can save."""
    fixed, curve = steps.fixed_cost(window), window.curve
    # A measured rise outweighs the arithmetic: a CPU's matmuls keep gaining efficiency as batches grow.
    if curve and curve.still_climbs and not window.held:
        return None
    if curve and curve.has_fallen:  # a full device keeps its throughput
        return None
    is_flat = curve is not None and curve.flat and not window.held
    is_busy = window.held or (window.busy and fmean(sample.active for sample in window.busy) >= _LEAST_BATCH)
    is_borne_out = bool(is_flat and fixed and fixed.is_measured)
    if fixed and is_busy and fixed.share < (2 * FULL_DEVICE if is_borne_out else FULL_DEVICE):
        return _by_the_fixed_part(window, fixed, is_flat=is_flat)
    series = window.context.series
    has_only_times = window.is_from_clients and series is not None and not series.unit
    if has_only_times or (is_flat and not (is_borne_out and window.has_steps) and _all_run(window)):
        summary = "throughput is flat: the added requests run and do not queue, but each runs slower"
        evidence = ["a server bound by its CPU would look the same"]
        return Assessment(TimeLost(None), summary, evidence, Fix(_ADVICE), _CONFIRM, Confidence.POSSIBLE)
    return None


def _by_the_fixed_part(window: Window, fixed: steps.FixedCost, *, is_flat: bool) -> Assessment:
    summary, advice = "the device is full: a larger batch mostly makes steps longer", _ADVICE
    if (steps.prompt_share(window.samples) or 0) >= NEAR:
        summary = "the device is full of prompts"
        advice += ". Shorter prompts, or a shared prefix that can be cached, also help"
    if not (fixed.is_measured or window.is_long):
        confidence = Confidence.POSSIBLE
    else:
        confidence = Confidence.CERTAIN if is_flat and window.has_steps else Confidence.LIKELY
    share = f"{fixed.share:.0%}" if fixed.is_measured else f"about {fixed.share:.0%}"
    evidence = [fixed.evidence, f"batching spreads the fixed part of a step, which is down to {share}"]
    return Assessment(TimeLost(1 - fixed.share), summary, evidence, Fix(advice), _CONFIRM, confidence)


def _all_run(window: Window) -> bool:
    if window.samples:
        return window.most_scheduled >= NEAR * (window.clients or 0) and (
            window.counts_waiting or bool(window.clients)
        )
    # A table of each client's speed is taken at its word, unless the total never rose.
    series, slots = window.context.series, window.settings.max_batch_size
    assert series
    rose = max(point.throughput for point in series.points) >= STEADY * series.points[0].throughput
    return (rose and bool(series.top.client_speed)) or (
        window.server.has_slots and (slots or 0) >= (window.clients or math.inf)
    )
