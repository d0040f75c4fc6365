"""compute_saturated: nothing is misconfigured, and the device is full.

A step costs a fixed time, mostly for reading the weights, plus a time for each token. Batching spreads the
fixed part, so once that is a small share of a step, a larger batch only makes steps longer.
"""

from dataclasses import dataclass
from statistics import fmean, median

from batchscope.analysis.curve import is_flat
from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import rates
from batchscope.analysis.rules.base import Verdict, counted, inferred
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_SATURATED_FIXED_SHARE = 0.25
_FLATTENING_FIXED_SHARE = 0.5  # above it, steps have not grown enough to explain a flat curve
_FUTILE_SAVING = 0.09
_LIGHT_STEP_RATIO = 8  # a step this much smaller than a loaded one shows the fixed time
_LARGE_STEP_TOKENS = 1200  # no device is still bound by reading its weights at this size
_HUGE_STEP_TOKENS = 8000
_SUSTAINED_S = 3
_TIMED_SHARE = 0.8
_LEAST_COMPARED_BATCH = 4
_SETTLED = 1.5  # a rate is a mean over seconds, so it fits a batch that changed by less than this factor
_FULL_OF_PROMPTS = "the device is full of prompts: requests wait for their turn to prefill"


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
    light = period.server.light_step
    if not light or not loaded or len(loaded) < _TIMED_SHARE * len(period.samples):
        return None
    loaded_tokens = fmean(tokens for tokens, _ in loaded)
    if light[0] * _LIGHT_STEP_RATIO > loaded_tokens:
        return None
    return StepCost(*light, loaded_tokens, fmean(ms for _, ms in loaded))


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    """Snapshots in which requests wait for nothing but their turn to prefill."""
    held = [s for s in samples if s.tokens is None and s.waiting and not period.pool.is_full_at(s)]
    return held if (rates.tokens_per_step(held) or 0) >= _LARGE_STEP_TOKENS else []


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, tokens = typical(samples), rates.tokens_per_step(samples) or 0
    prompt_rate = fmean(sample.prompt_tokens_per_s or 0 for sample in samples)
    evidence = [
        f"it prefills {prompt_rate:,.0f} tokens/s while {sample.waiting:,} requests wait and the "
        "pool has room"
    ]
    if tokens < 1e6:
        evidence.append(
            f"by the rates, a step holds about {tokens:,.0f} tokens: a larger one would gain little"
        )
    verdict = full_device(inferred(period), _FULL_OF_PROMPTS, evidence)
    verdict.fix += ". Shorter prompts and a shared prefix that can be cached also help"
    verdict.samples = samples
    return verdict


def check(period: Period) -> Verdict | None:
    """For a period in which few requests wait."""
    curve, cost = period.server.curve, step_cost(period)
    # A measured rise outweighs the model: a CPU's matmuls keep gaining efficiency as batches grow.
    if curve and curve.still_climbs:
        return None
    if cost:
        limit = _FLATTENING_FIXED_SHARE if curve and curve.flat else _SATURATED_FIXED_SHARE
        if cost.fixed_share < limit:
            return _from_cost(period, cost)
    return _from_batch_sizes(period)


def check_curve(period: Period) -> Verdict | None:
    """The clients' curve is flat, and all of their requests run."""
    curve, clients = period.server.curve, period.server.intended_clients
    if (
        curve is None
        or not clients
        or step_cost(period)
        or period.level
        or period.most_scheduled < 0.9 * clients
    ):
        return None
    evidence = [
        f"all {period.most_scheduled:,} requests run at once",
        "a server bound by its CPU would look the same",
    ]
    return full_device(Confidence.POSSIBLE, "throughput is flat although no request waits", evidence)


def check_futile(period: Period, share_of_steps: float) -> Verdict | None:
    """Lifting a limit merges the steps in which it binds, which saves no more than their fixed time."""
    if cost := step_cost(period):
        return _from_cost(period, cost) if cost.fixed_share * share_of_steps < _FUTILE_SAVING else None
    # With no light step to compare, only steps so large that no device's fixed time could matter show it.
    samples = period.samples
    seconds = (samples[-1].time_s or 0) - (samples[0].time_s or 0)
    huge = [sample for sample in samples if (sample.context_tokens or 0) >= _HUGE_STEP_TOKENS]
    if period.has_steps or seconds < _SUSTAINED_S or len(huge) < _TIMED_SHARE * len(samples):
        return None
    rate = sum(sample.context_tokens or 0 for sample in samples[1:]) / seconds
    evidence = [
        f"steps of {typical(huge).context_tokens:,} prompt tokens follow each other, at {rate:,.0f} tokens/s"
    ]
    return full_device(inferred(period), _FULL_OF_PROMPTS, evidence)


def full_device(confidence: Confidence, summary: str, evidence: list[str]) -> Verdict:
    return Verdict(
        cause=Cause.COMPUTE_SATURATED,
        confidence=confidence,
        summary=summary,
        evidence=evidence,
        fix="no scheduler setting will help much. For more throughput use a faster or another device, or a "
        "smaller or quantized model, which `diagnose plan --measured` prices; for lower latency, send fewer "
        "clients",
        confirm="twice the clients raise latency far more than throughput",
    )


def _from_cost(period: Period, cost: StepCost) -> Verdict:
    curve = period.server.curve
    proven = curve is not None and curve.flat and cost.fixed_share < _SATURATED_FIXED_SHARE
    spread = (
        f"batching spreads the fixed part of a step, which is down to {cost.light_ms:,.1f} / "
        f"{cost.loaded_ms:,.1f} = {cost.fixed_share:.0%}"
    )
    confidence = Confidence.CERTAIN if proven else Confidence.LIKELY
    return full_device(
        confidence, "the device is full: a larger batch mostly makes steps longer", [cost.describe(), spread]
    )


def _from_batch_sizes(period: Period) -> Verdict | None:
    """Compare the output of the largest batch with that of one of about half its size."""
    rated = settled_rates(period.busy)
    top = max((batch for batch, _ in rated), default=0)
    below = max((batch for batch, _ in rated if _LEAST_COMPARED_BATCH <= batch <= top / 1.8), default=0)
    if not below:
        return None
    high, low = (
        median(rate for batch, rate in rated if 0.85 * size <= batch <= size) for size in (top, below)
    )
    if not is_flat(high / low, top / below) or high < low / _SETTLED:
        return None
    evidence = [f"{below:,} running requests gave {low:,.0f} tokens/s, and {top:,} gave {high:,.0f}"]
    return full_device(inferred(period), "the device is full: a larger batch gave no more output", evidence)


def settled_rates(samples: list[Sample]) -> list[tuple[int, float]]:
    rated: list[tuple[int, float]] = []
    before: Sample | None = None
    for sample in samples:
        step_ms = None if sample.context_requests else rates.step_ms(sample)
        if not step_ms:
            continue
        is_near = before and before.time_s and sample.time_s and 0 <= sample.time_s - before.time_s <= 15
        changed = before and max(before.scheduled, sample.scheduled) > _SETTLED * min(
            before.scheduled, sample.scheduled
        )
        if sample.step_ms or not (is_near and changed):
            rated.append((sample.scheduled, 1e3 * sample.scheduled / step_ms))
        before = sample
    return rated
