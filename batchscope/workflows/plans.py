"""How much load a level gets where the user does not say."""

import math

from msgspec import structs

from batchscope.analysis.stats.backlog import Backlog, judge_backlog
from batchscope.analysis.stats.tally import Tally
from batchscope.loadgen.workloads.workload import Workload
from batchscope.records.load import Level, Plan
from batchscope.records.settings import MOST_CLIENTS, LoadSettings
from batchscope.records.slo import Slo
from batchscope.terminal import notify
from batchscope.workflows import search

LEAST_GAP_S = 0.0006  # between two starts: about what a request costs the client and the server to begin
ROUNDS_AT_LEAST = 4  # in a level's time. Clients that pause start over one of them
_ROUNDS, _LEAST_REQUESTS = 3, 8
_CPU_ROUNDS, _CPU_LEAST_REQUESTS = 2, 4
_OPEN_LOOP_S = 20
_LONGER = 3
_LONG_ENOUGH_S, _LONG_ENOUGH_LATENCIES, _LONGEST_S = 150, 10, 1500  # past these it is not run again
_MOST_SEARCHED = 4096
_MOST_OPENING_TURNS = 8


def next_value(load: LoadSettings, done: list[Level]) -> float | None:
    """The next level's clients, rate or speed. None when the sweep is over."""
    stated = load.rate or load.concurrency or load.speedup or ()
    if load.search is None:
        return stated[len(done)] if len(done) < len(stated) else None
    if not done:
        return min(stated, default=1)
    most = max(stated) if len(stated) > 1 else max((_MOST_SEARCHED, *stated))
    return search.next_load(load.search, done, min(most, MOST_CLIENTS), load.objective or Slo())


def longer_plan(load: LoadSettings, plan: Plan, level: Level, tally: Tally) -> Plan | None:
    """An open loop whose length the user left open runs again, until it is steady or plainly overloaded."""
    if (
        not (plan.rate and plan.requests)
        or load.requests
        or load.duration_s
        or not level.valid
        or level.is_failing
    ):
        return None
    backlog, seconds = judge_backlog(tally.columns(), plan.rate), plan.requests / plan.rate
    served_s = ((level.latency_ms.mean or 0) - (level.ttft_ms.mean or 0)) / 1e3
    is_long = seconds >= min(max(_LONG_ENOUGH_S, _LONG_ENOUGH_LATENCIES * served_s), _LONGEST_S)
    is_lost = (
        backlog.grows and seconds >= _LONGER * _OPEN_LOOP_S and _mostly_misses(level, load.objective or Slo())
    )
    if backlog in (Backlog.STEADY, Backlog.DIVERGING) or is_long or is_lost:
        return None
    return structs.replace(plan, requests=_LONGER * plan.requests)


def _mostly_misses(level: Level, slo: Slo) -> bool:
    """Wherever it might settle, it would miss the SLO there too."""
    pairs = (
        (level.ttft_ms.p50, slo.ttft_ms),
        (level.itl_ms.mean, slo.itl_ms),
        (level.latency_ms.p50, slo.latency_ms),
    )
    return any(usual_ms and bound_ms and usual_ms > bound_ms for usual_ms, bound_ms in pairs)


def confirming_plan(load: LoadSettings, plan: Plan, earlier: Level) -> Plan:
    """For a load that a search measures a second time. A queue near its limit wanders for minutes."""
    times = _LONGER**2 if plan.rate and not (load.requests or load.duration_s) else _LONGER
    requests = plan.requests and max(times * plan.requests, 2 * earlier.sent)
    return structs.replace(plan, requests=requests, duration_s=plan.duration_s and times * plan.duration_s)


def opening_plan(load: LoadSettings, plan: Plan, workload: Workload, service_s: float) -> Plan | None:
    """Turns of each conversation that is under way when the level begins, so that caches hold it.

    Of several replicas, each may come to have a copy. That takes more than one turn.
    """
    if not workload.has_turns or plan.speedup or load.warmup == 0:
        return None
    live = math.ceil((plan.rate or 0) * (service_s + workload.usual_pause_s))
    clients = plan.concurrency or max(1, min(live, plan.requests or live, MOST_CLIENTS))
    sources = max(len(load.metrics_urls), len(load.server_logs))
    return Plan(
        level=plan.level,
        concurrency=clients,
        requests=clients * (min(2 * sources, _MOST_OPENING_TURNS) if sources > 1 and plan.concurrency else 1),
        stagger_s=LEAST_GAP_S * clients,
        is_warmup=True,
        opens=plan,
    )


def repeating_plan(level: Level, first_row: int) -> Plan:
    """The start of a finished level, with the same lengths and arrivals."""
    plan = Plan(level=0, rate=level.rate, speedup=level.speedup, requests=level.sent, first_row=first_row)
    if level.rate or level.speedup:
        return structs.replace(plan, duration_s=_OPEN_LOOP_S)
    requests = min(level.sent, max(_LEAST_REQUESTS, _ROUNDS * level.concurrency))
    return structs.replace(plan, concurrency=level.concurrency, requests=requests)


def plan_level(load: LoadSettings, level: int, value: float, *, replays: bool, on_cpu: bool) -> Plan:
    """`value` is the level's clients, its rate, or the speed of the trace that it replays."""
    plan = Plan(level=level, requests=load.requests, duration_s=load.duration_s)
    if replays:
        return structs.replace(plan, speedup=value)
    is_bounded = load.requests or load.duration_s
    if load.rate:
        timed = math.ceil(value * (load.duration_s or _OPEN_LOOP_S))
        bounds = [load.requests, load.duration_s and timed] if is_bounded else [max(_LEAST_REQUESTS, timed)]
        return structs.replace(plan, rate=value, requests=int(min(filter(None, bounds))))
    clients = int(value)
    rounds, least = (_CPU_ROUNDS, _CPU_LEAST_REQUESTS) if on_cpu else (_ROUNDS, _LEAST_REQUESTS)
    requests = load.requests if is_bounded else max(least, rounds * clients)
    if requests and requests < clients:
        notify(f"{requests:,} requests cannot occupy {clients:,} clients: sending {clients:,}.")
    return structs.replace(plan, concurrency=clients, requests=requests and max(requests, clients))
