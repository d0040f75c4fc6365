"""A prediction from its figures, and what it takes for granted."""

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from batchscope.analysis.causes.kv_pool import OF_THE_POOL, pool_of
from batchscope.analysis.diagnosis.judge import Verdict
from batchscope.analysis.diagnosis.observed import Observed
from batchscope.analysis.diagnosis.scenarios import Load
from batchscope.analysis.evidence.window import Window
from batchscope.analysis.stats.amounts import amount
from batchscope.perf.hints import Hints
from batchscope.perf.predict import pool_requests
from batchscope.records.finding import Cause, PredictedPoint, Prediction, Range

_LITTLE = 1.15


def of_ratios(
    throughput: Range,
    latencies: list[Range | None],
    now: float | None,
    *,
    stall_ms: Range | None,
    curve: list[PredictedPoint],
    assumptions: list[str],
    no_gain_from: list[str],
) -> Prediction:
    """`latencies` are the ratios of latency, TTFT and ITL. `now` is in output tokens/s."""
    ratio, (latency, ttft, itl) = rounded(throughput), (each and rounded(each) for each in latencies)
    rate = rounded(Range(*(now * end for end in structs.astuple(throughput)))) if now else None
    digits = 1 if (ratio.best or 0) >= 10 else 2
    low, high, best = (f"{each:.{digits}f}" for each in (ratio.low, ratio.high, ratio.best))
    parts = [f"{best} times the throughput ({low} to {high})"]
    if rate and now:
        parts[0] += f": {amount(rate.best or 0)} output tokens/s, from {amount(now)}"
    moved = {name: x for name, x in (("latency", latency), ("TTFT", ttft)) if x and not x.low < 1 < x.high}
    parts += [f"{name} {_change(each)}" for name, each in moved.items()]
    if moved and ratio.high <= _LITTLE:  # as under arrivals, where the wait is what changes
        parts.append(parts.pop(0))
    parts += ["requests will still arrive faster than they are served"] * (not latency)
    lead = "little: " * (ratio.high <= _LITTLE and not moved)
    if stall_ms := stall_ms and rounded(stall_ms, 2):
        pauses = f"{stall_ms.best:,g} ms ({stall_ms.low:,g} to {stall_ms.high:,g})"
        lead = f"the longest pauses between tokens fall to {pauses}; "
    return Prediction(
        summary=f"{lead}{'; '.join(parts)} (estimated)",
        throughput_ratio=ratio,
        output_tokens_per_s=rate,
        latency_ratio=latency,
        ttft_ratio=ttft,
        itl_ratio=itl,
        stall_ms=stall_ms,
        curve=[structs.replace(point, **structs.asdict(rounded(point))) for point in curve],
        assumptions=assumptions,
        no_gain_from=no_gain_from,
    )


def of_share(share: float | None) -> Prediction | None:
    """For a fault that the model does not cover. The share is itself rough, so the range is wide."""
    if not share or share >= 1:
        return None
    best = 1 / (1 - share)
    assumed = f"it costs {share:.0%} of each step, and the fix removes all of that"
    ratio = Range(math.sqrt(best), best * math.sqrt(_LITTLE * best), best)
    return of_ratios(
        ratio,
        [Range(1 / ratio.high, 1 / ratio.low, 1 / best), None, None],
        None,
        stall_ms=None,
        curve=[],
        assumptions=[assumed],
        no_gain_from=[],
    )


def lacking(missing: str, no_gain_from: list[str]) -> Prediction:
    return Prediction(
        summary=f"cannot be predicted without {missing}", missing=missing, no_gain_from=no_gain_from
    )


def rounded(exact: Range, digits: int = 3) -> Range:
    low, high, best = (float(f"{end:.{digits}g}") for end in (exact.low, exact.high, exact.best))
    return Range(low, high, best)


def _change(ratio: Range) -> str:
    best, low, high = (f"{max(-0.99, (end or 0) - 1):+.0%}" for end in (ratio.best, ratio.low, ratio.high))
    return f"{best} ({low} to {high})"


def assumptions(
    observed: Observed,
    hints: Hints | None,
    fixed: Load,
    verdicts: Sequence[Verdict],
    staying: Mapping[float | None, str],
) -> list[str]:
    """`staying` has the other limits in words, by the requests that they let run."""
    lengths, (after, demand) = observed.lengths, fixed
    engines = 1 if observed.window.beside else observed.engines
    load = (
        f"{demand.rate_per_s * engines:,.3g} requests keep arriving each second"
        if demand.rate_per_s
        else f"{demand.clients:,.0f} clients pause for {demand.think_s:,.1f} s between requests"
        if demand.think_s
        else f"{demand.clients:,.0f} requests stay in flight, each followed by another"
    )
    said = ["the fix above is made first"] * (len(verdicts) > 1)
    said.append(
        f"{load}, of {lengths.prompt:,.0f} tokens in and {lengths.output:,.0f} out"
        + ", which is a guess" * lengths.is_guessed
    )
    if observed.window.beside:
        name = observed.window.replica.name
        alike = f"each of the {observed.engines:,} replicas then has that load, and runs as {name} does"
        said.append(alike + " with the fix" * (not verdicts[-1].assessment.fix.like))
    said.append(_describe_basis(observed, hints))
    wanted = demand.clients or math.inf
    if after.max_batch_size < wanted < math.inf and (reason := staying.get(after.max_batch_size)):
        said.append(f"another limit stays: {reason}")
    if (held := pool_requests(after, demand)) < wanted < math.inf:
        said.append(f"the KV pool then holds about {max(1, held):,.0f} of them")
    if unseen := _unseen_limits(observed.window, verdicts[-1]):
        said.append(f"no limit that the evidence hides binds next: {', '.join(unseen)}")
    return said


def _describe_basis(observed: Observed, hints: Hints | None) -> str:
    if hints is None:
        return "that model does not fit on so many of that card, so a usual one stands in for it"
    subject = (hints.shape.name if hints.shape else "a usual model") + (
        f" on {hints.card.name}" if hints.card else ""
    )
    unknown = " and ".join(["--model"] * (not hints.shape) + ["--gpu"] * (not hints.card))
    fitted = ", fitted to this server's speed" if observed.tokens_per_s else ", as nothing here is timed"
    return f"steps grow as those of {subject} do{fitted}" + f"; {unknown} would narrow the range" * bool(
        unknown
    )


def _unseen_limits(window: Window, verdict: Verdict) -> list[str]:
    """They hide behind the one that binds now, and can take all of the gain."""
    server, settings, unseen = window.server, window.settings, []
    if verdict.cause not in OF_THE_POOL:
        if not (window.replica.pool_tokens or pool_of(window).peak):
            unseen.append("the KV pool")
        elif window.replica.reserves and not any(sample.kv_reserved is not None for sample in window.samples):
            unseen.append(f"KV room held for a large {server.output_field}")
    if Cause.BATCH_SIZE_CAP not in verdict.lifts and not settings.max_batch_size:
        unseen.append(server.max_batch_size.name or "the batch limit")
    if verdict.cause is not Cause.TOKEN_BUDGET_CAP and not settings.max_num_tokens:
        unseen.append(server.max_num_tokens.name or "the token budget")
    if verdict.cause is not Cause.STATIC_BATCHING and server.in_flight and not settings.policy:
        unseen.append("static batching")
    return unseen
