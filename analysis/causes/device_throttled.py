"""Heat or a power cap holds a GPU's clocks down. One slow card paces all that share its model.

A healthy, busy card often sits at its power cap, so that counts only beside a clock that is far down.
"""

import itertools
import math
from statistics import median

from batchscope.analysis.causes.base import (
    MAJOR,
    Assessment,
    Branch,
    Fix,
    Missing,
    RuledOut,
    TimeLost,
    cause,
    counted,
)
from batchscope.analysis.evidence.window import Window
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import POWER_CAP, GpuSample

_QUERY = "nvidia-smi --query-gpu=clocks.sm,clocks.max.sm,utilization.gpu --format=csv"
_ADVICE = (
    "check the card's cooling, its power supply and its limit "
    "(`nvidia-smi -q -d POWER,TEMPERATURE,PERFORMANCE`), and that no clock is locked"
)
_SLOW_CLOCK = 0.6  # of the top one. Under its usual power cap, a healthy H100 falls to 0.67


@cause(Cause.DEVICE_THROTTLED, Branch.SLOW_STEPS)
def assess(window: Window) -> Assessment | None:
    every = window.gpus
    # An idle card lowers its clock by itself.
    busy = [s for s in every if (s.busy_share or 0) >= 0.5 or (s.busy_share is None and s.slowed_by)]
    top_mhz = window.replica.top_clock_mhz
    if not any(s.clock_mhz or s.slowed_by for s in busy):
        return Assessment(Missing(f"if `{_QUERY}` shows a low clock"))
    cards = [list(same) for _, same in itertools.groupby(sorted(busy, key=lambda s: s.gpu), lambda s: s.gpu)]
    slowest = min(cards, key=lambda samples: (not _is_hot(samples), _clock_mhz(samples) or math.inf))
    clock_mhz, reason = _clock_mhz(slowest), next(filter(None, (s.slowed_by for s in slowest)), None)
    share = 1 - clock_mhz / top_mhz if clock_mhz else None
    if not _is_hot(slowest) and (clock_mhz or math.inf) > _SLOW_CLOCK * top_mhz:
        reason = f"throttling: a busy GPU runs at {clock_mhz or 0:,.0f} MHz"
        return Assessment(RuledOut(reason)) if clock_mhz else None
    name = f"GPU {slowest[0].gpu}" if len(cards) > 1 else "the GPU"
    return Assessment(
        TimeLost(share or None),
        f"{name} runs at {clock_mhz:,.0f} MHz under load, and can run at {top_mhz:,.0f}"
        if share
        else f"{name} is slowed down under load",
        [
            f"the driver puts it down to {reason}"
            if reason
            else "the driver's reason is not given: query clocks_event_reasons.active too"
        ],
        Fix(_ADVICE),
        "the clock stays high under load",
        Confidence.LIKELY if reason or len(slowest) > 1 else Confidence.POSSIBLE,
        at=slowest[0].place,
        basis=f"{counted(len(slowest), 'reading')} of a busy GPU",
    )


def _clock_mhz(samples: list[GpuSample]) -> float | None:
    return median(clocks) if (clocks := [s.clock_mhz for s in samples if s.clock_mhz]) else None


def _is_hot(samples: list[GpuSample]) -> bool:
    return sum(s.slowed_by not in (None, POWER_CAP) for s in samples) >= MAJOR * len(samples)
