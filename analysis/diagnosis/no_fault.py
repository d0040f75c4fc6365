"""What is said of a window in which no fault shows: the device is full, all is well, or it cannot be told."""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import (
    MAJOR,
    MOST_CLIENTS,
    Assessment,
    Branch,
    Fix,
    Match,
    Missing,
    TimeLost,
    describe_batch,
)
from batchscope.analysis.diagnosis import deployments
from batchscope.analysis.diagnosis.judge import Judgement, Verdict
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.evidence.window import NEAR, Window, typical
from batchscope.analysis.formats.metrics.scrape import SCRAPE
from batchscope.analysis.servers import SERVERS
from batchscope.analysis.stats.curve import load_of
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind, Role

_IMPLAUSIBLE = 2.5  # times the step that the model and the card should take
_SLOWEST_STEP_MS, _SLOWEST_CPU_STEP_MS = 200, 1000  # of any model
_PER_USER = "if these are each client's speeds, put 'per user' in the heading"
_ROUNDS = 10  # requests a client, so that the drain is a small part
_STEADY_ROUNDS = 3  # after a ramp-up, as in a sweep's own levels
_BUSY_S = 10  # of the engine, in which enough scrapes fall


def conclude(judgement: Judgement) -> Verdict:
    window, full = judgement.window, judgement.full_device
    found = _crashed(window) or _unseen(judgement) or _too_short(window)
    if not found and full:
        return full
    return found or _unexplained(judgement) or _missed_slo(window) or _healthy(window)


def undetermined(
    window: Window, summary: str, collect: str, candidates: list[str], *evidence: str
) -> Verdict:
    said = [*evidence, *(f"candidate: {candidate}" for candidate in candidates)]
    return Verdict(
        Cause.UNDETERMINED,
        Branch.DEVICE,
        Assessment(Missing(""), summary, said, Fix(collect), None, Confidence.POSSIBLE),
        window,
    )


def describe_candidate(verdict: Verdict) -> str:
    effect = verdict.assessment.effect
    condition = effect.condition if isinstance(effect, Missing) else verdict.assessment.otherwise
    return ", ".join(filter(None, [verdict.cause, condition]))


def _open(judgement: Judgement, *branches: Branch) -> list[str]:
    return [
        describe_candidate(x) for x in judgement.verdicts if x.branch in branches and x.match is Match.OPEN
    ]


def _to_collect(window: Window) -> str:
    """Not what was given already."""
    has_whole_log = window.samples and window.settings.launched and not window.replica.log.is_scraped
    if (
        has_whole_log
        and window.server.metrics
        and not (window.level or window.other or window.is_from_clients)
    ):
        return f"add its metrics under load, with {SCRAPE}"
    return window.server.collect


def _placed(verdict: Verdict, line: int, basis: str) -> Verdict:
    return replace(
        verdict, assessment=replace(verdict.assessment, at=verdict.window.replica.place(line), basis=basis)
    )


def _crashed(window: Window) -> Verdict | None:
    if window.held or not (crashes := window.events_of(EventKind.CRASH)):
        return None
    collect = (
        "read the first error above that line; if memory ran out, give the KV pool a smaller share of it"
    )
    found = undetermined(
        window, "the engine crashed, and no limit on batching showed before that", collect, []
    )
    return _placed(found, crashes[0].line, "the server reports a fatal error")


def _unseen(judgement: Judgement) -> Verdict | None:
    """Neither the engine's batch nor a curve is given."""
    window, limits = judgement.window, _open(judgement, Branch.UNDERFILLED)
    log, collect = window.replica.log, window.server.collect
    for stage in log.stages.values() if not window.shows_queue else []:
        queue_s, total_s = stage.queue_s or 0, stage.total_s
        if stage.role is Role.ENGINE and queue_s >= (MAJOR * total_s if total_s else 1):
            waited = f"{queue_s / total_s:.0%} of their time" if total_s else f"{queue_s:,.0f} s"
            summary = f"requests waited {waited} in {stage.name}, and nothing shows why"
            found = undetermined(window, summary, collect, limits)
            return _placed(found, stage.line, "from requests' times")
    if window.samples or window.context.series:
        return None
    if log.samples and not window.replica.samples:
        reason = "requests in the other micro-batches cannot be told from waiting ones"
        return undetermined(
            window, "the lines do not show all of the pipeline's micro-batches", collect, [], reason
        )
    if log.samples:
        return undetermined(
            window,
            "no request was active",
            "collect the same again while the server is under load",
            [],
            "an idle server shows no limit",
        )
    if log.router:
        summary = (
            f"the router's {len(log.router.workers):,} workers look even, but their batches are not shown"
        )
        return undetermined(window, summary, SERVERS[log.router.server].collect, ["healthy", *limits])
    seen = (
        "the engine's batch is not shown"
        if log.is_observed or log.gpus
        else "settings alone show nothing amiss"
    )
    return undetermined(window, seen, collect, ["healthy", *limits])


def _too_short(window: Window) -> Verdict | None:
    """Other tools' throughput includes the drain, so too few requests flatten a curve that still rises."""
    level, curve = window.level, window.curve
    if not (level and curve and window.context.tool) or curve.still_climbs or level.rate or window.held:
        return None
    in_flight = (level.requests_per_s or 0) * (level.latency_ms.mean or 0) / 1e3
    if not window.is_from_clients or in_flight >= NEAR**2 * level.effective_batch:
        return None
    return undetermined(
        window,
        "the top level is too short to show whether throughput still rises",
        f"run it again with {_ROUNDS * level.concurrency:,} requests or more",
        [],
        f"its throughput includes the drain, and with that only {in_flight:,.1f} requests were in flight",
    )


def _ended_too_soon(window: Window) -> Verdict | None:
    """Our own level was mostly ramp-up, or too few scrapes met a request. A longer one can tell."""
    level = window.level
    if not level or window.context.tool or not level.audit or level.overloaded:
        return None
    if level.steady and not (window.is_from_clients and window.replica.log.is_scraped):
        return None
    full_from_s = level.full_load_start_s or level.start_s
    round_s = (level.latency_ms.mean or 0) / 1e3 + level.mean_think_s
    full_s = max(_STEADY_ROUNDS * round_s, _BUSY_S / min(1, level.effective_batch or 1))
    if level.full_load_end_s - full_from_s >= full_s:
        return None
    needed_s = 5 * math.ceil((full_from_s - level.start_s + full_s) / 5)
    return undetermined(
        window,
        f"the test was too short to judge: its full load lasted {level.full_load_end_s - full_from_s:,.1f} s",
        f"run it for {needed_s:,} s or more, as with --duration {needed_s}",
        [],
        "too few scrapes of the server's metrics met a request"
        if level.steady
        else "most of its requests were of the ramp-up or the drain",
    )


def _unexplained(judgement: Judgement) -> Verdict | None:
    window, level, curve = judgement.window, judgement.window.level, judgement.window.curve
    collect, limits = _to_collect(window), _open(judgement, Branch.UNDERFILLED)
    slow = _open(judgement, Branch.SLOW_STEPS, Branch.WASTED_WORK)
    if window.held:
        sample = typical(window.held)
        others = ["a wait for something else, such as a grammar, an encoder, or room for a far longer prompt"]
        candidates = (
            limits + others if sample.scheduled else ["engine_stalled", "a request larger than the KV pool"]
        )
        return undetermined(
            window,
            f"{describe_batch(window)}, and the evidence does not show why",
            collect,
            candidates,
        )
    if level and window.context.engines > 1 and level.effective_batch < MOST_CLIENTS * level.concurrency:
        return undetermined(
            window,
            "requests wait, but not at a replica that is seen here",
            "sweep again with each replica's --metrics-url or --server-log",
            ["a limit of another replica", "replica_imbalance"],
        )
    if window.lacks_requests(MOST_CLIENTS):
        summary = (
            f"on average only {window.mean_present:,.0f} of the {window.clients:,} requests in flight were "
            "in the engine"
        )
        watch = (
            "watch the CPU use of the load generator and of the front end during the level; give each a core"
        )
        return _ended_too_soon(window) or undetermined(
            window, summary, watch, _open(judgement, Branch.UPSTREAM)
        )
    if level and level.overloaded:
        summary = f"the requests in flight kept rising at {load_of(level)}, and no limit was seen to bind"
        closed = "sweep it as a closed loop too, with --concurrency, to see which limit the backlog meets"
        return undetermined(
            window, summary, closed, ["compute_saturated", "a limit that a larger backlog would reach"]
        )
    series = window.context.series
    if series and series.failure:
        return undetermined(window, series.failure, f"find why from its errors, or {collect}", [])
    if curve and curve.has_fallen:
        causes = ["preemption_thrash", "host_bound, past the largest CUDA graph", "client_limited"]
        unit = [_PER_USER] if series and series.place else []
        return undetermined(window, "throughput falls as the load rises", collect, causes, *unit)
    if too_slow := _describe_slowness(window):
        wanted = "the launch command and " * (not window.settings.launched) + "`nvidia-smi -q` under load"
        return undetermined(
            window,
            "no request waits, but steps are slower than is plausible",
            f"give {wanted} too",
            ["host_bound", "weights_offloaded", *slow],
            too_slow,
        )
    if not window.samples:
        return _of_the_curve(window, limits)
    if (
        not window.counts_waiting
        and not (window.server.has_slots and window.settings.max_batch_size)
        and window.most_scheduled < NEAR * (window.clients or float("inf"))
    ):
        summary = f"{describe_batch(window)}, but this source does not show whether others waited"
        return undetermined(
            window,
            summary,
            f"say how many clients there were with --concurrency, or {collect}",
            ["healthy, if no more were sent", *limits],
        )
    if curve and curve.flat:
        noise = ["noise in short levels", "the client's or the front end's CPU", "host_bound", *slow]
        return _ended_too_soon(window) or undetermined(
            window,
            "throughput is flat although requests do not wait in the engine",
            "sweep again with more --requests and a level of 1 client, on a machine that runs nothing else",
            noise,
        )
    is_lone_client = window.is_from_clients and not curve and window.clients == 1
    return (_ended_too_soon(window) or _of_the_curve(window, limits)) if is_lone_client else None


def _of_the_curve(window: Window, limits: list[str]) -> Verdict | None:
    series, curve, collect = window.context.series, window.curve, window.server.collect
    assert series
    if not series.lighter:
        top = max(2, window.context.population or series.top.concurrency)
        return undetermined(
            window,
            "one level cannot show whether throughput still rises",
            f"run `diagnose sweep --url URL --concurrency 1,{top},{2 * top}`",
            [],
        )
    first, top_point = series.points[0], series.top
    if curve is None:
        before_s, after_s = first.ttft_s, top_point.ttft_s
        waits = [f"TTFT went from {before_s:,.3g} to {after_s:,.3g} s"] if before_s and after_s else []
        summary = "times alone do not show how many requests ran at once"
        advice = f"add a column of throughput, or {collect}"
        return undetermined(window, summary, advice, [*limits, "compute_saturated"], *waits)
    if curve.still_climbs:
        return None
    unit = [_PER_USER] if series.place else []
    streams = top_point.throughput / first.throughput * first.load
    if first.concurrency == 1 and streams < 1 + MAJOR:
        return undetermined(
            window,
            "throughput is flat from one request in flight on, as if they ran in turn",
            collect,
            [*limits, "frontend_serialized", "client_limited"],
            *unit,
        )
    worth = [f"the top is worth {streams:,.1f} {series.counts} at the first level's speed"] * (not first.rate)
    return undetermined(
        window,
        "throughput is flat" if curve.flat and curve.gain < STEADY else "throughput is levelling off",
        collect,
        [*limits, "compute_saturated", "client_limited"],
        *worth,
    )


def _describe_slowness(window: Window) -> str | None:
    """A fit would absorb a fault, so the measured step is held against the model's own."""
    step_ms, num_timed = steps.quickest_step_ms(window), len(steps.decode_times_ms(window))
    # In a longer log of a light load, a rate or two may hold idle time although the gauges agree.
    is_whole = window.level or window.is_from_clients or len(window.samples) == len(window.replica.samples)
    is_usual = num_timed > max(2, len(window.samples) / 2) or window.is_long
    if step_ms is None or window.replica.log.simulated or not (is_whole or is_usual):
        return None
    if (
        not window.level
        and (steps.step_tokens(window, window.samples) or 0) > steps.RIDGE_TOKENS + window.most_scheduled
    ):
        return None  # prompts take that time
    if (expected := deployments.usual_step_ms(window)) and step_ms > _IMPLAUSIBLE * expected:
        return (
            f"a step takes {step_ms:,.0f} ms, where this model on this card should take about {expected:,.0f}"
        )
    slowest_ms = _SLOWEST_CPU_STEP_MS if window.server.runs_on_cpus else _SLOWEST_STEP_MS
    is_too_slow = step_ms > slowest_ms and not expected
    return f"a request gets {1e3 / step_ms:,.1f} tokens a second" if is_too_slow else None


def _missed_slo(window: Window) -> Verdict | None:
    goodput = window.level.goodput if window.level else None
    if (
        goodput is None
        or goodput.meets_slo
        or goodput.share >= (window.context.slo.share if window.context.slo else NEAR)
    ):
        return None
    met = [x.concurrency for x in window.context.levels if x.goodput and x.goodput.meets_slo]
    advice = (
        f"it meets the SLO with {max(met):,} in flight, so add replicas to keep each there. Or "
        if met
        else ""
    )
    fix = Fix(
        f"{advice}use a faster device, more of them (--tp), or a smaller or quantized model, which "
        "`diagnose plan --measured` prices"
    )
    summary = f"no setting holds it back, but only {goodput.share:.0%} of the requests meet the SLO"
    found = Assessment(
        TimeLost(None),
        summary,
        ["the device is too slow for these bounds at this load"],
        fix,
        "the level meets the SLO",
        Confidence.POSSIBLE,
    )
    return Verdict(Cause.COMPUTE_SATURATED, Branch.DEVICE, found, window)


def _healthy(window: Window) -> Verdict:
    climbs = bool(window.curve and window.curve.still_climbs)
    is_logged = bool(window.samples) and not window.is_from_clients
    reason, evidence = "throughput still rises" if climbs else "the requests run at once", []
    if is_logged:
        reason = describe_batch(window)
        waited = sum(bool(sample.waiting) for sample in window.samples) / len(window.samples)
        evidence.append(
            f"requests waited in only {waited:.1%} of the loaded samples" if waited else "no request waited"
        )
        evidence += [fixed.evidence] if (fixed := steps.fixed_cost(window)) and fixed.is_measured else []
        if window.clients is None and window.most_active >= window.replica.most_active:
            evidence.append(
                f"at most {window.most_active:,} reached the engine at once; if more were sent, say how "
                "many with --concurrency"
            )
    elif not window.curve:
        evidence.append("one level cannot show whether throughput still rises")
    fix = Fix("nothing to change at this load; add clients to find the first limit")
    confidence = Confidence.LIKELY if window.is_long or climbs else Confidence.POSSIBLE
    return Verdict(
        Cause.HEALTHY,
        Branch.DEVICE,
        Assessment(TimeLost(0), f"no limit binds: {reason}", evidence, fix, None, confidence),
        window,
    )
