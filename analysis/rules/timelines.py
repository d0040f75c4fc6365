"""What a sweep's own timings show with nothing from the server: a queue, or a full device."""

from batchscope.analysis.curve import Series
from batchscope.analysis.rules import compute, curve_only, healthy, undetermined
from batchscope.analysis.rules.base import Verdict, counted, power_of_two_from
from batchscope.analysis.servers import DIALECTS
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Level
from batchscope.records.server_log import ServerKind

_QUEUED_SHARE = 0.2  # of the clients
_LEAST_MEASURABLE_BATCH = 0.25  # below it, replies arrive too nearly at once to show a batch
_LEVEL_SHARE = 0.8  # a batch whose mean is this near its peak sits at a limit
_PREFILL_SHARE = 0.6  # of the time
_SLOWED = 2
_ROUNDS = 10  # requests a client, so that the drain is a small part
_COLLECT = "sweep again with --metrics-url URL or --server-log FILE"
_COLLECT_BESIDE = "analyze this again beside the server's log and launch command"


def describe(
    lightest: Level, top: Level, series: Series | None, server: ServerKind | None, tool: str | None = None
) -> Verdict:
    """`tool` is the one that measured the levels, if they are from its result file."""
    running, peak = _running(top, lightest), top.peak_batch or 0
    measurable = (
        lightest.effective_batch if lightest.decoding is None else lightest.decoding
    ) >= _LEAST_MEASURABLE_BATCH
    scales = series and series.curve and series.curve.gain >= _LEVEL_SHARE * series.curve.step
    if (
        measurable
        and not scales
        and max(running, peak) <= min((1 - _QUEUED_SHARE) * top.concurrency, top.concurrency - 0.9)
    ):
        verdict = _queue(lightest, top, running, server, _COLLECT_BESIDE if tool else _COLLECT)
    else:
        verdict = _no_queue(top, series, measurable)
        if tool and verdict.cause is not Cause.HEALTHY:
            verdict = _mostly_drain(top, series) or verdict
    verdict.evidence.insert(0, describe_batch(top))
    return verdict


def describe_batch(level: Level) -> str:
    text = f"on average {level.effective_batch:,.1f} of {level.concurrency:,} clients were generating"
    return text + " (estimated from the quickest replies)" * level.effective_batch_estimated


def _running(top: Level, lightest: Level) -> float:
    if top.audit or top.requests_per_s is not None:
        return top.effective_batch
    # The first run folders left prefill out of it, where even a lone client spends part of its time.
    return top.effective_batch * lightest.concurrency / max(lightest.effective_batch, 1e-6)


def _queue(lightest: Level, top: Level, running: float, server: ServerKind | None, collect: str) -> Verdict:
    evidence = []
    if top.least_ttft_ms is not None and top.ttft_ms.mean:
        evidence.append(
            f"TTFT averages {top.ttft_ms.mean:,.0f} ms, and the quickest took {top.least_ttft_ms:,.0f}"
        )
    slowed = (top.itl_ms.mean or 0) >= _SLOWED * (lightest.itl_ms.mean or float("inf"))
    prefill_ms = lightest.least_ttft_ms or (lightest.concurrency == 1 and lightest.ttft_ms.mean) or 0
    if slowed and (top.requests_per_s or 0) * prefill_ms / 1e3 >= _PREFILL_SHARE:
        evidence.append("prefills follow each other with hardly a break, and slow the running requests")
        return compute.full_device(Confidence.POSSIBLE, "requests wait for their turn to prefill", evidence)
    peak = top.peak_batch or 0
    if running < _LEVEL_SHARE * peak:
        summary = f"requests queue, and the number that run wanders below {peak:,}"
        candidates = ["kv_pool_exhausted", "static_batching", "token_budget_cap"]
        return undetermined.verdict(summary, evidence, collect, candidates)
    cap = max(
        1, peak if peak >= _LEVEL_SHARE * running and top.steady and peak > running + 0.5 else round(running)
    )
    evidence.append(
        f"a KV pool or a front end that holds {counted(cap, 'request')} would look the same; a pool holds "
        "more of them when --isl and --osl are smaller"
    )
    knob, value = DIALECTS[server].max_batch_size if server else None, power_of_two_from(top.concurrency)
    advice = knob.advise(value) if knob else f"raise the server's limit on running requests to {value}"
    return Verdict(
        cause=Cause.BATCH_SIZE_CAP,
        confidence=Confidence.POSSIBLE,
        summary=f"the server runs about {cap:,} of {top.concurrency:,} requests at once, and the rest queue",
        evidence=evidence,
        knob=knob.name if knob else None,
        value=value,
        fix=f"{advice}. To be sure of the limit first, {collect}",
        change=knob.change(value) if knob else None,
        confirm=f"the effective batch rises above {cap:,}",
    )


def _mostly_drain(top: Level, series: Series | None) -> Verdict | None:
    """Other tools' throughput includes the drain, so too few requests flatten a curve that still rises."""
    in_flight = (top.requests_per_s or 0) * (top.latency_ms.mean or 0) / 1e3
    if top.rate or not (series and series.curve) or in_flight >= _LEVEL_SHARE * top.effective_batch:
        return None
    return undetermined.verdict(
        "the top level is too short to show whether throughput still rises",
        [f"its throughput includes the drain, and with that only {in_flight:,.1f} requests were in flight"],
        f"run it again with {_ROUNDS * top.concurrency:,} requests or more",
    )


def _no_queue(top: Level, series: Series | None, measurable: bool) -> Verdict:
    curve = series.curve if series else None
    if series is None or (curve is None and (top.concurrency == 1 or not measurable)):
        return curve_only.one_level(top.concurrency)
    if curve is None:
        return healthy.verdict(
            Confidence.POSSIBLE,
            "the requests run at once",
            ["one level cannot show whether throughput still rises"],
        )
    if not measurable or curve.still_climbs or curve.has_fallen:
        return curve_only.describe(series)
    if not curve.flat:
        return healthy.verdict(
            Confidence.POSSIBLE, "the requests run at once, and throughput still rises a little", []
        )
    summary = "throughput is flat: the added clients run and do not queue, but each runs slower"
    return compute.full_device(
        Confidence.POSSIBLE, summary, ["a server bound by its CPU would look the same"]
    )
