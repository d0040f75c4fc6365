"""compute_saturated: nothing is misconfigured, and the device is full.

A step costs a fixed time, mostly for reading the weights, plus a time for each token. Batching spreads the
fixed part, so once that is a small share of a step, a larger batch only makes steps longer.
"""

from dataclasses import dataclass
from statistics import fmean, median

from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import Verdict, counted
from batchscope.records.finding import Cause, Confidence

SATURATED_FIXED_SHARE = 0.25  # doubling the batch then gains at most 14%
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


def describe(period: Period, cost: StepCost) -> Verdict:
    share = cost.fixed_share
    flat = period.curve is not None and period.curve.flat
    return Verdict(
        cause=Cause.COMPUTE_SATURATED,
        confidence=Confidence.CERTAIN if flat and share < SATURATED_FIXED_SHARE else Confidence.LIKELY,
        summary="the device is full: steps grow as fast as the batch does",
        evidence=[
            cost.describe(),
            f"batching spreads only the fixed {cost.light_ms:,.1f} / {cost.loaded_ms:,.1f} = {share:.0%} "
            f"of a step, so twice the batch would gain an estimated {2 / (2 - share) - 1:.0%}",
        ],
        fix="no scheduler setting will help. For more throughput use a faster or another device, or a "
        "smaller or quantized model; for lower latency, send fewer clients",
        confirm="with twice the clients, ITL about doubles and throughput barely moves",
    )
