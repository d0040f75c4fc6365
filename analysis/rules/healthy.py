"""healthy: the evidence shows no limit binding."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import compute
from batchscope.analysis.rules.base import Verdict, inferred, scheduled_of_active
from batchscope.records.finding import Cause, Confidence


def verdict(confidence: Confidence, reason: str, evidence: list[str]) -> Verdict:
    return Verdict(
        cause=Cause.HEALTHY,
        confidence=confidence,
        summary=f"no limit binds: {reason}",
        evidence=evidence,
        fix="nothing to change at this load; add clients to find the first limit",
    )


def describe(period: Period, waiting_share: float) -> Verdict:
    waited = f"requests waited in only {waiting_share:.1%} of the loaded samples"
    evidence = [waited if waiting_share else "no request waited"]
    if cost := compute.step_cost(period):
        evidence.append(cost.describe())
    if period.server.intended_clients is None:
        most = max(sample.active for sample in period.samples)
        evidence.append(
            f"at most {most:,} reached the engine at once; if more were sent, say how many with --concurrency"
        )
    return verdict(inferred(period), scheduled_of_active(period.typical), evidence)
