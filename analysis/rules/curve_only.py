"""What can be said of a sweep with no log from the server."""

from batchscope.analysis.curve import Curve
from batchscope.analysis.rules import healthy, undetermined
from batchscope.analysis.rules.base import Verdict
from batchscope.analysis.servers import HOW_TO_LOG
from batchscope.records.finding import Confidence
from batchscope.records.load import Level

_SHARE_KEPT = 0.7
_LEAST_MEASURABLE_BATCH = 0.25  # below it, replies arrive too nearly at once to show a batch
_COLLECT = (
    f"sweep again with the server's iteration log on, then run `diagnose analyze RUN LOG`. {HOW_TO_LOG}"
)


def describe(lightest: Level, top: Level, curve: Curve | None) -> Verdict:
    batch = f"on average {top.effective_batch:,.1f} of {top.concurrency:,} clients were generating"
    if curve is None:
        return undetermined.verdict(
            "one level cannot show whether throughput still rises",
            [batch],
            f"sweep --concurrency 1,{max(2, top.concurrency)},{2 * max(2, top.concurrency)}",
        )
    # Even a lone client spends part of its time on the first token, so the lightest level is the yardstick.
    expected = lightest.effective_batch / lightest.concurrency * top.concurrency
    if lightest.effective_batch >= _LEAST_MEASURABLE_BATCH and top.effective_batch < _SHARE_KEPT * expected:
        candidates = (
            "the KV pool, a batch size cap, the token budget, static batching, a front end, long prefills"
        )
        return undetermined.verdict(f"requests wait: {batch}", [f"candidates: {candidates}"], _COLLECT)
    if curve.flat:
        candidates = "a full device, the server's or the client's CPU, preemption"
        return undetermined.verdict("throughput is flat", [batch, f"candidates: {candidates}"], _COLLECT)
    return healthy.verdict(Confidence.LIKELY, "throughput still rises", [batch])
