"""How much load a level gets where the user does not say."""

import math

from msgspec import structs

from batchscope.records.load import Plan
from batchscope.records.settings import LoadSettings
from batchscope.terminal import notify

LEAST_GAP_S = 0.0006  # between two starts: about what a request costs the client and the server to begin
_ROUNDS, _LEAST_REQUESTS = 3, 8
_CPU_ROUNDS, _CPU_LEAST_REQUESTS = 2, 4
_OPEN_LOOP_S = 20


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
