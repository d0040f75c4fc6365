"""What can be said of a sweep with no log from the server."""

from batchscope.analysis.curve import Curve
from batchscope.analysis.rules import undetermined
from batchscope.analysis.rules.base import Verdict
from batchscope.analysis.servers import HOW_TO_LOG
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Level

_MOST_GENERATING = 0.7
_COLLECT = (
    f"sweep again with the server's iteration log on, then run `diagnose analyze RUN LOG`. {HOW_TO_LOG}"
)


def describe(top: Level, curve: Curve | None) -> Verdict:
    batch = f"on average {top.effective_batch:,.1f} of {top.concurrency:,} clients were generating"
    if top.effective_batch < _MOST_GENERATING * top.concurrency:
        candidates = (
            "the KV pool, a batch size cap, the token budget, static batching, a front end, long prefills"
        )
        return undetermined.verdict(f"requests wait: {batch}", [f"candidates: {candidates}"], _COLLECT)
    if curve is None:
        return undetermined.verdict(
            "one level cannot show whether throughput still rises",
            [batch],
            f"sweep --concurrency {top.concurrency},{2 * top.concurrency}",
        )
    if curve.flat:
        candidates = "a full device, the server's CPU, preemption"
        return undetermined.verdict(
            "throughput is flat, and tokens come more slowly", [batch, f"candidates: {candidates}"], _COLLECT
        )
    return Verdict(
        cause=Cause.HEALTHY,
        confidence=Confidence.LIKELY,
        summary="no limit binds: throughput still rises",
        evidence=[batch],
        fix="nothing to change at this load; add clients to find the first limit",
    )
