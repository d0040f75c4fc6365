"""frontend_serialized: something on the server, before or after the engine, lets few requests through."""

from batchscope.analysis.knobs import raised
from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import (
    Ceiling,
    Verdict,
    counted,
    direct,
    from_setting,
    inferred,
    power_of_two_from,
)
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind, Role, Stage

_LEAST_SHARE = 0.3  # of a request's time
_LEAST_PENDING = 4
_TINY_LIMIT = 2
_WORKERS = 8  # that tokenize. Each is a process, and metrics do not say how many there are


def check(period: Period) -> Verdict | None:
    return _backlog(period) or _refusals(period) or _at_limit(period)


def _backlog(period: Period) -> Verdict | None:
    stages = list(period.server.log.stages.values())
    fronts = [stage for stage in stages if stage.knob]
    worst = max(fronts, key=lambda stage: stage.queue_s or 0, default=None)
    share = _share_outside_engine(stages)
    if worst and share is not None and share >= _LEAST_SHARE and worst.queue_s:
        evidence = (
            f"{share:.0%} of a request's time is spent outside the engine, and it queues longest at "
            f"{worst.name}"
        )
    else:
        worst = max(fronts, key=lambda stage: stage.pending or 0, default=None)
        in_engine = period.typical.active if period.samples else 0
        if worst is None or (worst.pending or 0) < max(_LEAST_PENDING, in_engine):
            return None
        evidence = f"{worst.pending:,} requests are pending at {worst.name}"
    assert worst.knob
    knob, value = period.dialect.frontend, _advised(period, None)
    if knob and knob.name == worst.knob:  # each instance holds a request for its whole life
        fix = knob.advise(value or "the engine's batch size")
    else:
        knob = raised(worst.knob, where=f"{worst.name}/config.pbtxt" if worst.knob[0] != "-" else None)
        fix = knob.advise(f"{(value := _WORKERS)} or more")
    return Verdict(
        cause=Cause.FRONTEND_SERIALIZED,
        confidence=Confidence.LIKELY,
        summary=f"requests queue at {worst.name}, outside the engine",
        evidence=[evidence],
        knob=worst.knob,
        fix=fix,
        change=knob.change(value),
        confirm=f"the queue at {worst.name} stays short",
        at=period.server.place(worst.line),
        basis="from totals over all requests",
    )


def _share_outside_engine(stages: list[Stage]) -> float | None:
    whole_s = sum(stage.total_s or 0 for stage in stages if stage.role is Role.WHOLE)
    engine_s = sum(stage.total_s or 0 for stage in stages if stage.role is Role.ENGINE)
    if not whole_s:
        return None
    # A detokenizer's queue holds single tokens, whose waits overlap the engine's work. So compare the totals.
    queued_s = max((stage.queue_s or 0 for stage in stages if stage.knob), default=0)
    return min(1.0, queued_s / whole_s, 1 - engine_s / whole_s)


def _refusals(period: Period) -> Verdict | None:
    events = period.events_of(EventKind.FRONTEND_FULL)
    knob, limit = period.dialect.frontend, period.settings.frontend_limit
    refused = sum(event.count for event in events)
    if not knob or not refused or refused < 0.01 * sum(event.finished or 0 for event in events):
        return None
    value = _advised(period, limit)
    return Verdict(
        cause=Cause.FRONTEND_SERIALIZED,
        confidence=Confidence.LIKELY,
        summary="the server refuses requests before they reach the engine",
        evidence=[f"{knob.name} is {limit:,}{period.settings.whence('frontend_limit')}"] if limit else [],
        knob=knob.name,
        value=value,
        fix=knob.advise(value or "as many as there are clients"),
        change=knob.change(value),
        confirm="no request is refused",
        at=period.server.place(events[0].line),
        basis=f"{counted(refused, 'refusal')} seen",
    )


def _at_limit(period: Period) -> Verdict | None:
    """The engine never holds more than the front end lets through, and usually holds just that."""
    limit, clients, found = period.settings.frontend_limit, period.server.intended_clients, ceiling(period)
    if not found or not limit or not period.samples or (clients is not None and clients <= limit):
        return None
    if period.typical.active < max(1, int(0.9 * limit)):
        return None
    verdict = found.verdict
    verdict.confidence = direct(period) if clients else inferred(period)
    verdict.evidence.append(f"the engine never held more than {counted(limit, 'request')}")
    verdict.at = verdict.basis = None
    return verdict


def one_at_a_time(period: Period, clients: int) -> Verdict:
    knob = period.dialect.frontend
    fix = (
        "look for a lock, a single worker or a blocking call in whatever stands between the clients "
        "and the engine"
    )
    return Verdict(
        cause=Cause.FRONTEND_SERIALIZED,
        confidence=inferred(period),
        summary=f"of {clients:,} clients' requests, one at a time reached the engine",
        evidence=[
            "none waited in the engine",
            "a client that awaits each request before the next would look the same",
        ],
        knob=knob.name if knob else None,
        value=power_of_two_from(clients) if knob else None,
        fix=f"{knob.advise(power_of_two_from(clients))}. If that is not it, {fix}" if knob else fix,
        change=knob.change(power_of_two_from(clients)) if knob else None,
        confirm=f"{period.dialect.scheduled_field} rises above 1",
    )


def held_before_engine(period: Period, most: int, clients: int) -> Verdict:
    """For a sweep's own load, which is known to have been sent."""
    knob, value = period.dialect.frontend, power_of_two_from(clients)
    look = "look for a limit on requests or workers in whatever stands between the clients and the engine"
    return Verdict(
        cause=Cause.FRONTEND_SERIALIZED,
        confidence=inferred(period),
        summary=f"at most {most:,} of {clients:,} requests reached the engine at once",
        evidence=["the generator kept them all in flight, and none waited in the engine"],
        knob=knob.name if knob else None,
        value=value if knob else None,
        fix=f"{knob.advise(value)}. If that is not it, {look}" if knob else look,
        change=knob.change(value) if knob else None,
        confirm=f"{period.dialect.scheduled_field} rises above {most:,}",
    )


def rule_out(period: Period) -> str | None:
    share = _share_outside_engine(list(period.server.log.stages.values()))
    if share is None or share >= _LEAST_SHARE:
        return None
    return f"the front end: it adds {max(0.0, share):.1%} to a request's time"


def ceiling(period: Period) -> Ceiling | None:
    settings, knob, limit = period.settings, period.dialect.frontend, period.settings.frontend_limit
    demand = period.demand
    if name := settings.frontend_knob:
        knob = raised(name, where="the proxy's configuration")
    if limit is None or knob is None or settings.uses_frontend is False:
        return None
    if any(sample.active > limit for sample in period.samples):  # so the clients bypass it
        return None
    value = _advised(period, limit)
    summary = f"{knob.name} lets {counted(limit, 'request')} at a time reach the engine"
    fix = knob.advise(value or "the engine's batch size")
    verdict = from_setting(
        period, "frontend_limit", Cause.FRONTEND_SERIALIZED, summary, knob.name, fix, knob.change(value)
    )
    verdict.value, verdict.confirm = value, f"{period.dialect.scheduled_field} rises above {limit:,}"
    verdict.evidence = [f"{knob.name} is {limit:,}{settings.whence('frontend_limit')}"]
    doubtful = bool(settings.frontend_optional) and not settings.uses_frontend
    if doubtful:
        verdict.evidence.append("it does not bind requests that are sent to the ensemble")
    return Ceiling(
        requests=limit,
        verdict=verdict,
        binds=demand > limit if demand else limit <= _TINY_LIMIT,
        doubtful=doubtful,
    )


def _advised(period: Period, limit: int | None) -> int | None:
    wanted = period.server.intended_clients or period.settings.clients or period.settings.max_batch_size
    return power_of_two_from(wanted) if wanted and wanted > (limit or 0) else None
