"""healthy: the evidence shows no limit binding."""

from batchscope.analysis.rules.base import Verdict
from batchscope.records.finding import Cause, Confidence


def verdict(confidence: Confidence, reason: str, evidence: list[str]) -> Verdict:
    return Verdict(
        cause=Cause.HEALTHY,
        confidence=confidence,
        summary=f"no limit binds: {reason}",
        evidence=evidence,
        fix="nothing to change at this load; add clients to find the first limit",
    )
