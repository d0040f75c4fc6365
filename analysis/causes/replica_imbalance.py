"""Replicas or ranks carry unequal load, or one is slower than its like.

A replica holds its arrivals times their stay. So one that holds too many gets more requests, or runs them
slower, or makes them wait. The last is a limit of its own, which another cause names.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist, fmean, median

import numpy as np

from batchscope.analysis.causes.base import Assessment, Branch, Fix, RuledOut, TimeLost, cause, counted
from batchscope.analysis.causes.cache_misses import Misses
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.fleet import Loads, differing_settings
from batchscope.analysis.evidence.names import are_ranks_of_one
from batchscope.analysis.evidence.replica import STEADY, Replica
from batchscope.analysis.evidence.window import MANY_SAMPLES, NEAR, Window
from batchscope.analysis.formats.metrics.time_series import Floats
from batchscope.analysis.servers import SERVERS
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Router, place

_BY_CHANCE = 0.003  # that random routing alone looks so uneven
_RENEWED_S = 5  # after which a batch holds other requests
_LEAST_BATCH = 4  # with fewer, a replica's rates may hold idle time
_FEWEST_SAMPLES = 3
_MOST_LISTED = 8
_BY_LOAD = "route by load (least requests or least tokens)"
_CONFIRM = "the replicas hold about as many requests each"


@cause(Cause.REPLICA_IMBALANCE, Branch.FLEET)
def assess(window: Window) -> Assessment | None:
    if not (loads := window.beside):
        router = window.replica.log.router
        return _by_the_router(window, router) if router else None
    is_lone, log = len(window.samples) < _FEWEST_SAMPLES, window.replica.log
    if (
        (is_lone or (log.partial and not window.is_long))
        and len(log.samples) >= MANY_SAMPLES
        and not window.level
    ):
        return None  # some moment of a long log always stands out
    if (
        is_lone
        and not log.is_scraped
        and len({x.log.source for x in loads.replicas}) == len(loads.replicas) == 2
    ):
        return None  # two pasted lines need not be of one fleet
    # One that makes requests wait has no room, and one that gives nothing has stalled.
    has_room = loads.is_settled & ~(loads["waiting"] > (1 - NEAR) * loads.active + 1)
    has_room &= ~((loads["output_tokens_per_s"] == 0) & (loads["running"] >= 1))
    has_room[window.row] = False
    if not (has_room.any() and loads.is_settled[window.row]):
        return None
    peers = np.flatnonzero(has_room)
    if _recomputes_more(window, loads, peers):
        return None
    if found := _slower(window, loads, peers) or _busier(window, loads, peers):
        return replace(found, confidence=Confidence.POSSIBLE) if is_lone else found
    own, mean = loads.active[window.row], loads.active.mean()
    return Assessment(RuledOut(f"imbalance: it holds {own:,.0f} requests, and the mean replica {mean:,.0f}"))


def _recomputes_more(window: Window, loads: Loads, peers: np.ndarray) -> bool:
    """Where most prompt work is of lost histories, the replica that meets the long ones only seems slow."""
    if (
        not (misses := Misses.of(window))
        or 2 * (misses.reasons.routing + misses.reasons.eviction) < 1 - misses.hit_rate
    ):
        return False
    prompts, outputs = (
        loads[name][window.row] / max(loads[name][peers].mean(), 1e-9)
        for name in ("prompt_tokens_per_s", "output_tokens_per_s")
    )
    return bool(outputs < STEADY <= prompts)


def _slower(window: Window, loads: Loads, peers: np.ndarray) -> Assessment | None:
    """A larger batch slows steps too, but then it gives more."""
    timed = peers[np.isfinite(loads.step_ms[peers]) & (loads["running"][peers] > 0)]
    if not len(timed):
        return None
    row, rates, running = window.row, loads["output_tokens_per_s"], loads["running"]
    peer = int(timed[loads.step_ms[timed].argsort()[len(timed) // 2]])
    peer_ms, other = float(loads.step_ms[peer]), loads.replicas[peer]
    if not loads.step_ms[row] >= STEADY * peer_ms or rates[row] >= STEADY * rates[peer]:
        return None
    times_ms = [(s.itl_ms or steps.step_ms(window, s), s) for s in window.samples if not s.context_requests]
    own = [(ms, sample) for ms, sample in times_ms if ms and math.isfinite(ms)]
    own = own or [(float(loads.step_ms[row]), window.typical)]  # its batch never stood still
    slow = [(ms, sample) for ms, sample in own if ms >= STEADY * peer_ms]
    if 2 * len(slow) <= len(own) or (window.held and _is_smaller(window.replica, other)):
        return None
    ratio = _ratio_throughout(window, other, lambda each: each.step_ms)
    if math.isnan(loads["itl_ms"][row]) or len(own) < _FEWEST_SAMPLES:
        # The batch behind a rate is known only at instants, where it varies by chance.
        noise = math.sqrt((1 / np.maximum(running[[row, peer]], 1e-9)).sum() / _independent_samples(window))
        is_idler = running[row] < _LEAST_BATCH and loads.active[row] <= loads.active[peer]
        if is_idler or not (
            math.log(ratio) > _deviations(_trials(window)) * noise or _is_busiest(window, peer)
        ):
            return None
    if ratio < STEADY:
        return None
    own_ms = median(ms for ms, _ in slow)
    evidence, advice = _why_slower(window, loads, peer)
    return Assessment(
        TimeLost(1 - peer_ms / own_ms),
        f"{window.replica.name} takes {own_ms:,.0f} ms a step, where {other.name} takes {peer_ms:,.0f}",
        [_describe_loads(loads.active), *evidence],
        Fix(advice, like=window.of_peer(peer)),
        "its steps take as long as the others'",
        samples=[sample for _, sample in slow],
    )


def _ratio_throughout(window: Window, peer: Replica, figure: Callable[[Loads], Floats]) -> float:
    """A window's samples were chosen for their load, so a difference must show in all of its time too."""
    assert window.context.fleet
    loads = window.context.fleet.throughout(window.busy)
    values = dict(zip(loads.replicas, figure(loads).tolist(), strict=True))
    own, theirs = values.get(window.replica, math.nan), values.get(peer, math.nan)
    return 1.0 if not own > 0 or math.isnan(theirs) else own / max(theirs, 1e-9)


def _independent_samples(window: Window) -> float:
    first_s, last_s = window.samples[0].time_s, window.samples[-1].time_s
    return min(len(window.samples), 1 + (last_s - first_s) / _RENEWED_S if first_s and last_s else math.inf)


def _trials(window: Window) -> float:
    """How many windows like this one may stand out by chance."""
    assert window.beside
    return len(window.beside.replicas) * (
        1 if window.level else len(window.replica.samples) / len(window.busy)
    )


def _deviations(trials: float) -> float:
    return NormalDist().inv_cdf(1 - _BY_CHANCE / trials)


def _why_slower(window: Window, loads: Loads, peer: int) -> tuple[list[str], str]:
    row, other, until = window.row, loads.replicas[peer], f". Until then, {_BY_LOAD}"
    ours, theirs = differing_settings([window.replica, other])
    if unlike := [f"{name} is {value}, not {theirs[name]}" for name, value in ours.items() if name in theirs]:
        return [f"its {'; its '.join(unlike)}"], f"give it the settings of {other.name}{until}"
    own_mhz, peer_mhz = (
        fmean([s.clock_mhz for s in gpus if s.clock_mhz] or [0])
        for gpus in (window.gpus, window.of_peer(peer).gpus)
    )
    if 0 < own_mhz < NEAR * peer_mhz:
        clocks = f"its GPUs run at {own_mhz:,.0f} MHz, and that one's at {peer_mhz:,.0f}"
        return [clocks], f"check its GPUs' cooling and power, or move it to other cards{until}"
    prompts, each = loads["prompt_tokens_per_s"], loads["kv_usage"] / np.maximum(loads["running"], 1e-9)
    if prompts[row] > 2 * prompts[peer] or each[row] > 2 * each[peer] > 0:
        return ["its requests are far longer"], "route by tokens, or give long prompts their own replicas"
    return (
        ["it gives no more tokens, so a larger batch does not explain that"],
        f"replace this replica, or find why it is slower: its GPUs' clocks, its CPU, its neighbours{until}",
    )


def _is_smaller(one: Replica, other: Replica) -> bool:
    pairs = zip(*((each.pool_tokens, each.settings.max_batch_size) for each in (one, other)), strict=True)
    return any(own and theirs and own < NEAR * theirs for own, theirs in pairs)


def _busier(window: Window, loads: Loads, peers: np.ndarray) -> Assessment | None:
    """Replicas of unlike sizes are meant to carry unlike loads."""
    row, active, running = window.row, loads.active, loads["running"]
    lightest = int(peers[active[peers].argmin()])
    own, other = window.replica, loads.replicas[lightest]
    if not _is_busiest(window, lightest) or running[row] < STEADY * running[lightest]:
        return None
    if _is_smaller(own, other) or (_is_smaller(other, own) and not window.held):
        return None
    if _ratio_throughout(window, other, lambda each: each.active) < STEADY:
        return None
    doubt = None if other.samples else f"{other.name} was up, and logged no request"
    if running[lightest] >= 1 and math.isnan(loads.step_ms[row]):
        doubt = "nothing here shows their speeds, and a slow replica would look the same"
    knob = window.server.balance_ranks if are_ranks_of_one(own.log, other.log) else None
    held = counted(active[row], "request")
    return Assessment(
        TimeLost(1 - active.mean() / active[row]),
        f"{own.name} holds {held} while {other.name} holds {active[lightest]:,.0f}",
        [_describe_loads(active), *filter(None, [doubt])],
        replace(Fix.of(knob) if knob else _rerouting(own.log.router), like=window),
        _CONFIRM,
        Confidence.LIKELY if doubt else Confidence.CERTAIN,
    )


def _is_busiest(window: Window, lightest: int) -> bool:
    assert window.beside
    least = _deviations(_trials(window)) / math.sqrt(_independent_samples(window))
    return _stands_out(window.beside.active, window.row, lightest, least)


def _stands_out(active: Floats, row: int, lightest: int, least_deviations: float = 0) -> bool:
    """It holds twice as many as the lightest, and random routing seldom puts either so far from the mean."""
    if active[row] < 2 * active[lightest] or active[row] < NEAR * active.max():
        return False
    # The root of a Poisson count varies by a half, whatever its mean.
    most, mean, least = np.sqrt(np.array([active[row], active.mean(), active[lightest]]) + 3 / 8)
    deviations = 2 * max(most - mean, mean - least) / math.sqrt(1 - 1 / len(active))
    return bool(deviations > max(least_deviations, _deviations(len(active))))


def _rerouting(router: Router | None) -> Fix:
    knob = router and SERVERS[router.server].balance_workers(router.policy)
    return (
        Fix.of(knob) if knob else Fix(f"{_BY_LOAD}, and check for sticky sessions or few, long connections")
    )


def _describe_loads(active: Floats) -> str:
    ordered = [f"{each:,.0f}" for each in sorted(active, reverse=True)]
    shown = ordered if len(ordered) <= _MOST_LISTED else [*ordered[: _MOST_LISTED - 2], "...", ordered[-1]]
    return f"the replicas hold {', '.join(shown)} requests"


def _by_the_router(window: Window, router: Router) -> Assessment | None:
    """No two replicas are in sight, so only the router's own counts can tell."""
    workers = {url: worker for url, worker in router.workers.items() if worker.scrapes}
    if len(workers) < 2 or (window.context.fleet and len(window.context.fleet.replicas) > 1):
        return None
    rates = np.array([worker.requests / max(1, worker.scrapes - 1) for worker in workers.values()])
    active = np.array([(worker.in_flight or 0) / worker.scrapes for worker in workers.values()])
    if (clients := window.context.clients) and (shares := active if active.any() else rates).any():
        active = clients * shares / shares.sum()
    busiest, lightest = int(active.argmax()), int(active.argmin())
    if not _stands_out(active, busiest, lightest):
        return None
    urls, is_routed = list(workers), rates[busiest] >= STEADY * rates[lightest]
    look = f"give the workers' own metrics, to see whether {urls[busiest]} is slow or full; and {_BY_LOAD}"
    return Assessment(
        TimeLost(1 - active.mean() / active[busiest]),
        f"the router keeps about {active[busiest]:,.0f} requests at {urls[busiest]}, and "
        f"{active[lightest]:,.0f} at {urls[lightest]}",
        [f"it sent them {workers[urls[busiest]].requests:,} and {workers[urls[lightest]].requests:,} in all"],
        replace(_rerouting(router) if is_routed else Fix(look), needs="the workers' own metrics or logs"),
        _CONFIRM,
        Confidence.LIKELY if is_routed else Confidence.POSSIBLE,
        at=place(router.source, workers[urls[busiest]].line, 0),
        basis="from the router's counts",
        replica=urls[busiest],
    )
