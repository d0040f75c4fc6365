"""The verdict when few requests wait inside the engine: healthy, unless something else shows."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import compute, healthy, undetermined
from batchscope.analysis.rules.base import Verdict, scheduled_of_active
from batchscope.records.finding import Confidence
from batchscope.records.server_log import Sample

_MOST_CLIENTS = 0.7
_FLATTENING_FIXED_SHARE = 0.5  # above it, steps have not grown enough to explain a flat curve


def describe(period: Period, sample: Sample, waiting_share: float) -> Verdict:
    cost = compute.step_cost(period)
    if cost and compute.is_saturated(period, cost):
        return compute.describe(period, cost)
    level, present = period.level, _mean_present(period)
    if level and level.concurrency > 1 and present < _MOST_CLIENTS * level.concurrency:
        return undetermined.upstream(present, level.concurrency)
    if period.curve and period.curve.flat:
        if cost and cost.fixed_share < _FLATTENING_FIXED_SHARE:
            return compute.describe(period, cost)
        return undetermined.flat_without_waiting(cost.describe() if cost else None)
    evidence = [
        f"requests waited in only {waiting_share:.1%} of the loaded steps"
        if waiting_share
        else "no request waited"
    ]
    if cost:
        evidence.append(cost.describe())
    confidence = Confidence.LIKELY if period.is_long else Confidence.POSSIBLE
    return healthy.verdict(confidence, scheduled_of_active(sample), evidence)


def rule_out_upstream(period: Period) -> str | None:
    present = _mean_present(period)
    if period.level and present >= _MOST_CLIENTS * period.level.concurrency:
        clients = period.level.concurrency
        return f"the client and the front end: on average {present:,.0f} of {clients:,} were in the engine"
    if not period.level and 2 * len(period.held) > len(period.samples):
        most = max(sample.active for sample in period.samples)
        return f"the client and the front end: {most:,} requests reached the engine"
    return None


def _mean_present(period: Period) -> float:
    """Requests in the engine, averaged over time where that is known, so that idle gaps count."""
    timed = [(s.active, s.step_ms) for s in period.samples if s.step_ms is not None]
    level = period.level
    if level is None or len(timed) < len(period.samples) or level.full_load_end_s <= level.start_s:
        return period.mean_active
    request_seconds = sum(active * step_ms for active, step_ms in timed) / 1e3
    return min(level.concurrency, request_seconds / (level.full_load_end_s - level.start_s))
