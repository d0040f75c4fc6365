"""A prediction from its figures."""

import math

from batchscope.records.finding import Prediction, Range

_LITTLE = 1.15
_RUN_TO_RUN = 1.07  # two runs of one load differ by about this much, mostly by their ramp and drain


def of_ratios(
    low: float, high: float, now: float, assumptions: list[str], stall_ms: Range | None = None
) -> Prediction:
    """`now` is in output tokens/s."""
    ratio, rate = widened(low, high, now)
    summary = (
        f"{ratio.low:g} to {ratio.high:g} times the throughput: "
        f"{rate.low:,.8g} to {rate.high:,.8g} output tokens/s, from {now:,.{0 if now >= 20 else 1}f}"
    )
    if stall_ms:
        summary = (
            f"the longest pauses between tokens fall to {stall_ms.low:,g} to {stall_ms.high:,g} ms; {summary}"
        )
    elif ratio.high <= _LITTLE:
        summary = f"little: {summary}"
    return Prediction(
        summary=f"{summary} (estimated)",
        throughput_ratio=ratio,
        output_tokens_per_s=rate,
        stall_ms=stall_ms,
        assumptions=assumptions,
    )


def widened(low: float, high: float, now: float) -> tuple[Range, Range]:
    """The ratio and the rate, with room for noise."""
    ratio = outwards(min(low, high) / _RUN_TO_RUN, max(low, high) * _RUN_TO_RUN)
    return ratio, outwards(ratio.low * now, ratio.high * now, digits=3)


def lacking(missing: str) -> Prediction:
    return Prediction(summary=f"cannot be predicted without {missing}", missing=missing)


def outwards(low: float, high: float, digits: int = 2) -> Range:
    def unit(value: float) -> float:
        return math.pow(10, math.floor(math.log10(max(value, 1e-9))) + 1 - digits)

    ends = math.floor(low / unit(low)) * unit(low), math.ceil(high / unit(high)) * unit(high)
    return Range(*(float(f"{end:.{digits}g}") for end in ends))
