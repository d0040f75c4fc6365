"""Fewer requests reach the server than the client means to keep in flight."""

import math

from batchscope.analysis.causes.base import (
    MOST_CLIENTS,
    Assessment,
    Branch,
    Capacity,
    Fix,
    Missing,
    RuledOut,
    cause,
    counted,
)
from batchscope.analysis.evidence.window import NEAR, Context, Window
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Audit, Level

_OTHER_FILES = 100
_USUAL_LIMITS = {
    100: "100 is the default limit on connections in aiohttp (TCPConnector) and httpx (Limits)",
    32: "32 is the most threads that Python's default ThreadPoolExecutor starts",
    10: "10 is the default size of a requests or urllib3 connection pool",
    5: "5 is the default max_ongoing_requests of a Ray Serve deployment, if one stands before the engine",
    6: "6 is a browser's limit on HTTP/1.1 connections to one host",
}
_UNCHANGED = "change nothing on the server"


@cause(Cause.CLIENT_LIMITED, Branch.UPSTREAM)
def assess(window: Window) -> Assessment | None:
    level, clients, most = window.level, window.clients or 0, window.most_active
    if level and not level.valid:
        return _undelivered(level, window.context)
    if level and (capped := _capped(window, level)):
        return capped
    if not window.lacks_requests(MOST_CLIENTS):
        is_seen = not window.is_from_clients and (window.held or (window.samples and clients))
        if not is_seen or most < MOST_CLIENTS * clients:
            return None
        arrived = counted(min(most, clients or most), "request")
        return Assessment(RuledOut(f"the client and the front end: {arrived} reached the engine"))
    if level or most == 1:
        return Assessment(Missing("if the load generator cannot keep up"))
    origin = window.settings.source_of("clients") * (not window.context.clients)
    is_pinned = most in _USUAL_LIMITS and window.typical.active >= NEAR * most
    return Assessment(
        Capacity(most),
        f"at most {most:,} of {clients:,} requests reached the server",
        [
            f"the load means to keep {clients:,} in flight{origin}, and none waits in the server",
            _USUAL_LIMITS[most]
            if is_pinned
            else "clients that pause between requests, or a proxy before the engine, would look the same",
        ],
        _fix(
            f"{_UNCHANGED}. Raise the client's limit on connections or workers to {clients:,}, and "
            "check its CPU"
        ),
        f"running + waiting requests reach {clients:,}",
        Confidence.LIKELY if is_pinned and most > 10 else Confidence.POSSIBLE,
    )


def _fix(advice: str, knob: str | None = None) -> Fix:
    return Fix(advice, knob, lifts_batch=True)


def _capped(window: Window, level: Level) -> Assessment | None:
    """A slow server fills a tool's cap too, so this holds only where the server shows no limit."""
    rate, sent = level.capped_rate, level.requests_per_s
    if (
        not (rate and sent)
        or sent >= MOST_CLIENTS * rate
        or window.held
        or (window.curve and not window.curve.still_climbs)
    ):
        return None
    needed = math.ceil(level.concurrency * rate / sent)
    return Assessment(
        Capacity(level.concurrency),
        f"{window.context.tool} was asked for {rate:g} requests a second, and sent {sent:.3g}",
        [f"it keeps at most {level.concurrency:,} in flight, and the others wait in the client"],
        Fix(
            f"{_UNCHANGED}. Raise the tool's --max-concurrency to {needed:,} or more, or remove it",
            "--max-concurrency",
        ),
        f"it sends {rate:g} a second",
        Confidence.LIKELY,
        basis=f"{window.context.tool}'s own figures",
    )


def _undelivered(level: Level, context: Context) -> Assessment:
    audit, tool = level.audit or Audit(), context.tool
    fix = _fix(
        "send the load from more --processes, on cores that the server does not use; Locust's workers can "
        "be on other machines",
        "--processes",
    )
    if tool:
        fix = _fix(
            f"{_UNCHANGED}. Give {tool} more processes, on cores that the server does not use; or run "
            "`diagnose sweep --url URL`"
        )
    elif audit.lost_workers:
        fix = _fix("find why the worker ended, in its own log, and sweep again")
    elif audit.connection_limit:
        by_files = (audit.open_files_limit or math.inf) < 2 * audit.connection_limit + _OTHER_FILES
        knob = "ulimit -n" if by_files else "--max-connections"
        fix = _fix(f"raise {knob} above {level.concurrency + by_files * _OTHER_FILES:,}", knob)
    load = "the trace" if level.speedup else str(context.load)
    load = f"{level.rate:g} requests/s" if level.rate else load
    return Assessment(
        Capacity(audit.delivered_concurrency),
        f"{tool or 'the generator'} did not deliver {load}",
        [
            *audit.problems,
            *["clients that are set to pause between requests would look the same"] * bool(tool),
            "an invalid level's figures say nothing of the server's limits",
        ],
        fix,
        "no level is marked invalid",
        Confidence.LIKELY if tool else Confidence.CERTAIN,
        basis=f"{tool}'s own figures" if tool else "the generator's own audit",
    )
