"""compute_saturated: nothing is misconfigured, and the device is full.

A step costs a fixed time, mostly for reading the weights, plus a time for each token. Batching spreads the
fixed part, so once that is a small share of a step, a larger batch only makes steps longer.
"""

from dataclasses import dataclass
from statistics import fmean, median

from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import Verdict, counted
from batchscope.records.finding import Cause, Confidence

_SATURATED_FIXED_SHARE = 0.25
_FUTILE_SAVING = 0.09
_LIGHT_STEP_RATIO = 8  # a step this much smaller than a loaded one shows the fixed time


@dataclass(frozen=True)
class StepCost:
    light_tokens: int
    light_ms: float
    loaded_tokens: float
    loaded_ms: float

    @property
    def fixed_share(self) -> float:
        return min(1.0, self.light_ms / self.loaded_ms)

    def describe(self) -> str:
        return (
            f"a step of {counted(self.light_tokens, 'token')} takes {self.light_ms:,.1f} ms; loaded steps "
            f"average {self.loaded_tokens:,.0f} tokens and {self.loaded_ms:,.1f} ms"
        )


def step_cost(period: Period) -> StepCost | None:
    """None unless the log has step times, and light steps to compare the loaded ones with."""
    loaded = [(s.tokens, s.step_ms) for s in period.samples if s.tokens and s.step_ms]
    if not loaded:
        return None
    every = [(s.tokens, s.step_ms) for s in period.log.samples if s.tokens and s.step_ms]
    loaded_tokens, fewest = fmean(tokens for tokens, _ in loaded), min(tokens for tokens, _ in every)
    if fewest * _LIGHT_STEP_RATIO > loaded_tokens:
        return None
    light_ms = median(ms for tokens, ms in every if tokens == fewest)
    return StepCost(fewest, light_ms, loaded_tokens, fmean(ms for _, ms in loaded))


def is_saturated(period: Period, cost: StepCost) -> bool:
    """A measured rise outweighs the model: a CPU's matmuls keep gaining efficiency as batches grow."""
    return cost.fixed_share < _SATURATED_FIXED_SHARE and not (period.curve and period.curve.still_climbs)


def outweighs(cost: StepCost, share_of_steps: float) -> bool:
    """Lifting a limit merges the steps in which it binds, which saves no more than their fixed time."""
    return cost.fixed_share * share_of_steps < _FUTILE_SAVING


def describe(period: Period, cost: StepCost) -> Verdict:
    flat = period.curve is not None and period.curve.flat
    return Verdict(
        cause=Cause.COMPUTE_SATURATED,
        confidence=Confidence.CERTAIN if flat and is_saturated(period, cost) else Confidence.LIKELY,
        summary="the device is full: a larger batch mostly makes steps longer",
        evidence=[
            cost.describe(),
            f"batching spreads the fixed part of a step, which is down to {cost.light_ms:,.1f} / "
            f"{cost.loaded_ms:,.1f} = {cost.fixed_share:.0%}",
        ],
        fix="no scheduler setting will help much. For more throughput use a faster or another device, or a "
        "smaller or quantized model; for lower latency, send fewer clients",
        confirm="twice the clients raise latency far more than throughput",
    )
