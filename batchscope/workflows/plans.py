"""How much load a level gets where the user does not say."""

import math

from msgspec import structs

from batchscope.records.load import Level, Plan
from batchscope.records.settings import MOST_CLIENTS, LoadSettings
from batchscope.terminal import notify
from batchscope.workflows import search

LEAST_GAP_S = 0.0006  # between two starts: about what a request costs the client and the server to begin
_ROUNDS, _LEAST_REQUESTS = 3, 8
_CPU_ROUNDS, _CPU_LEAST_REQUESTS = 2, 4
_OPEN_LOOP_S = 20
_MOST_SEARCHED = 4096


def next_value(load: LoadSettings, done: list[Level]) -> float | None:
    """The next level's clients, rate or speed. None when the sweep is over."""
    stated = load.rate or load.concurrency or load.speedup or ()
    if load.search is None:
        return stated[len(done)] if len(done) < len(stated) else None
    if not done:
        return min(stated, default=1)
    most = max(stated) if len(stated) > 1 else max((_MOST_SEARCHED, *stated))
    return search.next_load(load.search, done, min(most, MOST_CLIENTS))


def plan_level(load: LoadSettings, level: int, value: float, *, replays: bool, on_cpu: bool) -> Plan:
    """`value` is the level's clients, its rate, or the speed of the trace that it replays."""
    plan = Plan(level=level, requests=load.requests, duration_s=load.duration_s)
    if replays:
        return structs.replace(plan, speedup=value)
    is_bounded = load.requests or load.duration_s
    if load.rate:
        requests = load.requests if is_bounded else max(_LEAST_REQUESTS, math.ceil(value * _OPEN_LOOP_S))
        return structs.replace(plan, rate=value, requests=requests)
    clients = int(value)
    rounds, least = (_CPU_ROUNDS, _CPU_LEAST_REQUESTS) if on_cpu else (_ROUNDS, _LEAST_REQUESTS)
    requests = load.requests if is_bounded else max(least, rounds * clients)
    if requests and requests < clients:
        notify(f"{requests:,} requests cannot occupy {clients:,} clients: sending {clients:,}.")
    return structs.replace(plan, concurrency=clients, requests=requests and max(requests, clients))
