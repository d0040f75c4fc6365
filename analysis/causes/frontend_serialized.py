"""Something on the server, before or after the engine, lets few requests through."""

import math
from dataclasses import replace

from batchscope.analysis.causes.base import (
    MAJOR,
    MOST_CLIENTS,
    NOTABLE,
    Assessment,
    Branch,
    Capacity,
    Fix,
    Match,
    Missing,
    RuledOut,
    cause,
    counted,
    power_of_two_from,
    wanted,
)
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.analysis.servers.knobs import Knob, raised
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind, Role, Stage

_WORKERS = 8  # that tokenize. Each is a process, and metrics do not say how many there are
_LONG_WAIT_S = 1
_LOOK = "look for a lock, a limit on workers or a blocking call between the clients and the engine"


@cause(Cause.FRONTEND_SERIALIZED, Branch.UPSTREAM)
def assess(window: Window) -> Assessment | None:
    found = _in_a_stage(window) or _refusing(window) or _by_its_limit(window)
    if found and isinstance(found.effect, Capacity) and found.effect.match is Match.SHOWN:
        return found
    if found := _by_what_is_missing(window) or found:
        return found
    if (share := _share_outside_engine(list(window.replica.log.stages.values()))) is None:
        return None
    return Assessment(RuledOut(f"the front end: it adds {max(0, share):.1%} to a request's time"))


def _fix(window: Window, knob: Knob | None) -> Fix:
    """It makes room for the whole load."""
    if knob is None:
        return Fix(_LOOK, lifts_batch=True)
    settings = window.settings
    guess = max(settings.clients or settings.max_batch_size or 0, 4 * (settings.frontend_limit or 0))
    requests = max(window.clients or guess, 2 * window.most_active, _WORKERS)
    return Fix.of(knob, power_of_two_from(requests), lifts_batch=True)


def _in_a_stage(window: Window) -> Assessment | None:
    stages = list(window.replica.log.stages.values())
    fronts = [stage for stage in stages if stage.knob or stage.role is Role.FRONTEND]
    if not fronts:
        return None
    slowest, fullest = max(fronts, key=lambda x: x.queue_s or 0), max(fronts, key=lambda x: x.pending or 0)
    each_s = (slowest.queue_s or 0) / slowest.requests if slowest.requests else 0
    if slowest.queue_s and (share := _share_outside_engine(stages) or 0) >= MAJOR:
        worst, found = slowest, f"{share:.0%} of a request's time is spent outside the engine, mostly there"
    elif each_s >= _LONG_WAIT_S:
        worst, found = slowest, f"a request spends {each_s:,.1f} s there on average"
    elif (fullest.pending or 0) >= max(_WORKERS // 2, window.mean_active):
        worst, found = fullest, f"{fullest.pending:,} requests are pending there"
    else:
        return None
    knob = window.server.frontend
    if not worst.knob:
        fix = Fix("run more front ends, or give them a faster tokenizer and more cores", lifts_batch=True)
    elif knob and knob.name == worst.knob:  # each instance holds a request for its whole life
        fix = _fix(window, knob)
    else:
        where = f"{worst.name}/config.pbtxt" if worst.knob[0] != "-" else None
        fix = Fix.of(raised(worst.knob, " or more", where), _WORKERS, lifts_batch=True)
    return Assessment(
        Capacity(None),
        f"requests queue at {worst.name}, outside the engine",
        [found],
        fix,
        f"the queue at {worst.name} stays short",
        Confidence.LIKELY,
        at=window.replica.place(worst.line),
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


def _refusing(window: Window) -> Assessment | None:
    events = window.events_of(EventKind.FRONTEND_FULL)
    knob = window.server.frontend
    limit = window.settings.frontend_limit
    refused = sum(event.count for event in events)
    if not knob or not refused or refused < NOTABLE**2 * sum(event.finished or 0 for event in events):
        return None
    return Assessment(
        Capacity(limit),
        "the server refuses requests before they reach the engine",
        [f"{knob.name} is {limit:,}{window.settings.source_of('frontend_limit')}"] if limit else [],
        _fix(window, knob),
        "no request is refused",
        Confidence.LIKELY,
    ).reported(window, events, "refusal")


def _by_its_limit(window: Window) -> Assessment | None:
    settings, knob, limit = window.settings, window.server.frontend, window.settings.frontend_limit
    if settings.frontend_knob:
        knob = raised(settings.frontend_knob, where="the proxy's configuration")
    present = window.most_scheduled if window.is_from_clients else window.most_active
    if not (limit and knob) or settings.uses_frontend is False or present > limit:  # so the clients bypass it
        return None
    is_optional = bool(settings.frontend_optional) and not settings.uses_frontend
    if window.samples:
        usual = window.typical.scheduled if window.is_from_clients else window.typical.active
        binds = usual >= max(1, int(NEAR * limit)) and (
            (window.clients or math.inf) > limit or bool(window.level and window.level.is_failing)
        )
    else:
        binds = wanted(window) > limit
    allows = f"{knob.name} lets {counted(limit, 'request')} at a time reach the engine"
    evidence = [f"{knob.name} is {limit:,}{settings.source_of('frontend_limit')}"]
    if is_optional:
        evidence.append("it does not bind requests that are sent to the ensemble")
    if binds:
        effect = Capacity(limit, Match.INFERRED if is_optional and not window.samples else Match.SHOWN)
    else:
        effect = Capacity(None if is_optional else limit, Match.RULED_OUT)
    return Assessment(
        effect,
        allows,
        evidence,
        _fix(window, knob),
        f"{window.server.scheduled_field} rises above {limit:,}",
        Confidence.CERTAIN if window.clients else Confidence.POSSIBLE,
        "frontend_limit",
        allows=allows,
    )


def _by_what_is_missing(window: Window) -> Assessment | None:
    """A sweep's own requests are known to have been sent, and hardly a client sends one at a time."""
    clients, most = window.clients or 0, window.most_active
    if not window.lacks_requests(MOST_CLIENTS):
        return None
    is_audited = window.level and window.level.audit and len(window.samples) > 2
    if most >= MOST_CLIENTS * clients or not (most == 1 or is_audited):
        return Assessment(Missing("if a proxy or the server's front end holds the others"))
    fix = _fix(window, window.server.frontend)
    return Assessment(
        Capacity(most),
        f"at most {most:,} of {clients:,} requests reached the engine at once",
        [
            "the generator kept them all in flight"
            if is_audited
            else "a client that awaits each request before the next would look the same"
        ],
        replace(fix, advice=f"{fix.advice}. If that is not it, {_LOOK}") if fix.knob else fix,
        f"{window.server.scheduled_field} rises above {most:,}",
        Confidence.LIKELY if window.is_long else Confidence.POSSIBLE,
    )
