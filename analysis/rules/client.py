"""client_limited: fewer requests reach the server than the client means to keep in flight."""

import math

from batchscope.analysis.curve import highest
from batchscope.analysis.period import Period
from batchscope.analysis.rules import frontend, undetermined
from batchscope.analysis.rules.base import Verdict, counted
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Audit, Level

_MOST_CLIENTS = 0.7
_OTHER_FILES = 100
_USUAL_LIMITS = {
    100: "100 is the default limit on connections in aiohttp (TCPConnector) and httpx (Limits)",
    32: "32 is the most threads that Python's default ThreadPoolExecutor starts",
    10: "10 is the default size of a requests or urllib3 connection pool",
    5: "5 is the default max_ongoing_requests of a Ray Serve deployment, if one stands before the engine",
    6: "6 is a browser's limit on HTTP/1.1 connections to one host",
}


def check(period: Period) -> Verdict | None:
    server, clients = period.server, period.server.intended_clients
    if not clients or clients < 2 or not period.samples or not period.counts_waiting or server.log.partial:
        return None
    most = max(sample.active for sample in period.samples)
    if period.level:  # our own load, whose requests are known to have been sent
        present = _mean_present(period)
        if present >= _MOST_CLIENTS * clients:
            return None
        if most == 1:
            return frontend.one_at_a_time(period, clients)
        if period.level.audit and most < _MOST_CLIENTS * clients and len(period.samples) > 2:
            return frontend.held_before_engine(period, most, clients)
        return undetermined.upstream(present, clients)
    # Where the curve goes on rising, the log is of a lower level of it.
    if most >= _MOST_CLIENTS * clients or (server.curve and server.curve.still_climbs):
        return None
    if most == 1:
        return frontend.one_at_a_time(period, clients)
    origin = period.settings.whence("clients") if not server.clients else ""
    evidence = [f"the load means to keep {clients:,} in flight{origin}, and none waits in the server"]
    is_pinned = most in _USUAL_LIMITS and period.typical.active >= 0.95 * most
    alike = "clients that pause between requests, or a proxy before the engine, would look the same"
    evidence.append(_USUAL_LIMITS[most] if is_pinned else alike)
    return Verdict(
        cause=Cause.CLIENT_LIMITED,
        confidence=Confidence.LIKELY if is_pinned and most > 10 else Confidence.POSSIBLE,
        summary=f"at most {most:,} of {clients:,} requests reached the server",
        evidence=evidence,
        fix="change nothing on the server. Raise the client's limit on connections or workers to "
        f"{clients:,}, and "
        "check its CPU; `diagnose sweep --url URL` shows what the server does under the whole load",
        confirm=f"running + waiting requests reach {clients:,}",
    )


def undelivered(invalid: list[Level]) -> Verdict:
    top = highest(invalid)
    audit = top.audit or Audit()
    knob: str | None
    knob, fix = (
        "--processes",
        "spread the load with --driver locust --processes N, on cores that the server does not use",
    )
    if audit.lost_workers:
        knob, fix = None, "find why the worker ended, in its own log, and sweep again"
    elif audit.connection_limit:
        by_files = (audit.open_files_limit or math.inf) < 2 * audit.connection_limit + _OTHER_FILES
        knob = "ulimit -n" if by_files else "--max-connections"
        fix = f"raise {knob} above {top.concurrency + by_files * _OTHER_FILES:,}"
    load = (
        f"{top.rate:g} requests/s"
        if top.rate
        else "the trace"
        if top.speedup
        else f"{top.concurrency:,} clients"
    )
    more = f", nor {counted(len(invalid) - 1, 'other level')}" * (len(invalid) > 1)
    return Verdict(
        cause=Cause.CLIENT_LIMITED,
        confidence=Confidence.CERTAIN,
        summary=f"the generator did not deliver {load}{more}",
        evidence=[*audit.problems, "an invalid level's figures say nothing of the server's limits"],
        knob=knob,
        fix=fix,
        confirm="no level is marked invalid",
    )


def undelivered_by(tool: str, invalid: list[Level]) -> Verdict:
    top = highest(invalid)
    more = f", nor {counted(len(invalid) - 1, 'other level')}" * (len(invalid) > 1)
    return Verdict(
        cause=Cause.CLIENT_LIMITED,
        confidence=Confidence.LIKELY,
        summary=f"{tool} did not deliver {top.concurrency:,} clients{more}",
        evidence=[
            *(top.audit or Audit()).problems,
            "clients that are set to pause between requests would look the same",
            "the run's drain cannot explain that; the level says nothing of the server's limits",
        ],
        fix=f"change nothing on the server. Give {tool} more processes, on cores that the server does not "
        "use; or run `diagnose sweep --url URL`",
        confirm="no level is marked invalid",
    )


def rule_out(period: Period) -> str | None:
    clients, text = period.server.intended_clients, "the client and the front end"
    if not period.samples:
        return None
    if period.level and clients and (present := _mean_present(period)) >= _MOST_CLIENTS * clients:
        return f"{text}: on average {min(present, clients):,.0f} of {clients:,} were in the engine"
    if not period.level and 2 * sum(bool(sample.waiting) for sample in period.samples) > len(period.samples):
        return f"{text}: {max(sample.active for sample in period.samples):,} requests reached the engine"
    return None


def _mean_present(period: Period) -> float:
    """Requests in the engine, averaged over time where that is known, so that idle gaps count."""
    timed = [(s.active, s.step_ms) for s in period.samples if s.step_ms is not None]
    level = period.level
    if level is None or len(timed) < len(period.samples) or level.full_load_end_s <= level.start_s:
        return period.mean_active
    request_seconds = period.server.log.thinning * sum(active * step_ms for active, step_ms in timed) / 1e3
    return min(level.concurrency, request_seconds / (level.full_load_end_s - level.start_s))
