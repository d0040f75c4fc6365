"""A cause and a gain in words that need no manual."""

from batchscope.analysis.stats.amounts import amount
from batchscope.records.finding import Cause, Confidence, Finding, Prediction, Range

_KV = "the key-value (KV) cache, which holds each request's tokens,"
CAUSES = {
    Cause.KV_POOL_EXHAUSTED: f"{_KV} is too small",
    Cause.KV_OVER_RESERVED: f"{_KV} is taken up by room reserved for output",
    Cause.PREEMPTION_THRASH: f"{_KV} overflows, so work is thrown away and done again",
    Cause.BATCH_SIZE_CAP: "the limit on the batch's size lets too few requests run at once",
    Cause.TOKEN_BUDGET_CAP: "the limit on a step's tokens lets too few requests run at once",
    Cause.STATIC_BATCHING: "new requests wait until the whole batch before them has ended",
    Cause.FRONTEND_SERIALIZED: "the server's front end holds requests back from the engine",
    Cause.CLIENT_LIMITED: "the client, and not the server, holds the load back",
    Cause.PREFILL_INTERFERENCE: "long prompts stall the replies that are under way",
    Cause.HOST_BOUND: "the CPU sets the pace, and the device waits for it",
    Cause.PREFIX_CACHE_MISSED: "the server computes prompts again that it could have reused",
    Cause.REPLICA_IMBALANCE: "the replicas do not share the work evenly",
    Cause.SPECULATION_WASTED: "speculative decoding costs more than it saves",
    Cause.ADAPTER_CAP: "requests wait for a free slot for their LoRA adapter",
    Cause.WEIGHTS_OFFLOADED: "part of the model is not on the GPU, which slows every step",
    Cause.KV_TRANSFER_BOUND: "requests wait for their key-value (KV) cache to move between servers",
    Cause.INTERCONNECT_BOUND: "a slow link between the GPUs holds up every step",
    Cause.DEVICE_THROTTLED: "a GPU is throttled, and runs below its speed",
    Cause.COMPUTE_SATURATED: "the device itself is the limit, and not a setting",
    Cause.ENGINE_STALLED: "the engine stalled, with requests unanswered",
    Cause.HEALTHY: "nothing holds the server back at this load",
    Cause.UNDETERMINED: "the evidence does not show what limits the server",
}
_NOTICEABLE = 1.1


def what_is_wrong(finding: Finding, lead: str = "") -> str:
    is_guess = finding.confidence is Confidence.POSSIBLE and finding.cause is not Cause.UNDETERMINED
    text = lead + "it may be that " * is_guess + CAUSES[finding.cause]
    return text[0].upper() + text[1:]


def what_it_gives(gain: Prediction) -> str:
    """Each figure that should move, for the worse too. The ranges are in the prediction's own summary."""
    if not (ratio := gain.throughput_ratio):
        return f"it {gain.summary}" if gain.missing else gain.summary
    parts = []
    if gain.stall_ms:
        parts.append(f"pauses between tokens of at most about {_best(gain.stall_ms):,.0f} ms")
    if _moves(ratio):
        rate = f" ({amount(_best(after))} tokens/s)" if (after := gain.output_tokens_per_s) else ""
        parts.append(f"about {_best(ratio):,.{int(_best(ratio) < 10)}f} times the throughput{rate}")
    for wait, name in ((gain.latency_ratio, "a whole reply"), (gain.ttft_ratio, "the first token")):
        if wait and _moves(wait):
            times = _best(wait)
            change = f"{min(0.99, 1 - times):.0%} less" if times < 1 else f"{times:,.1f} times the"
            parts.append(f"{change} waiting for {name}")
    if not parts:
        return "little or nothing, by the estimate"
    *first, last = parts
    return f"by the estimate, {', '.join(first)}{' and ' * bool(first)}{last}"


def _best(estimate: Range) -> float:
    return estimate.best or (estimate.low + estimate.high) / 2


def _moves(ratio: Range) -> bool:
    return not 1 / _NOTICEABLE < _best(ratio) < _NOTICEABLE
