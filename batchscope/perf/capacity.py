"""What a deployment can hold, the most arrivals that it serves within an SLO, and what stops it there."""

import math
from collections.abc import Iterator
from dataclasses import replace

from batchscope.perf.cards import shipped_cards
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import GIB, Deployment, usual_kv_precision
from batchscope.perf.hints import MOST_GPUS
from batchscope.perf.percentiles import sample_requests
from batchscope.perf.predict import as_cached, predict
from batchscope.perf.prior import Constants
from batchscope.perf.shape import ModelShape
from batchscope.records.choices import Precision
from batchscope.records.finding import Cause
from batchscope.records.slo import Slo

_HALVINGS = 12
_LEAST_RATE_SHARE = 1e-3  # of the capacity; a server that misses the SLO there does so when idle too
_WORTH_RAISING = 1.05
_FLAT = 1.2  # twice the clients give less than this


def tp_sizes(shape: ModelShape) -> list[int]:
    """The powers of two that split its heads."""
    return [tp for tp in (1 << n for n in range(MOST_GPUS.bit_length())) if splits(shape, tp)]


def splits(shape: ModelShape, tp: int) -> bool:
    return all(not (g.heads % tp or max(g.kv_heads, tp) % min(g.kv_heads, tp)) for g in shape.attention)


def fits(deployment: Deployment, demand: Demand) -> bool:
    """The weights, and the longest request."""
    return min(deployment.free_bytes, deployment.pool_bytes) >= deployment.cache_bytes(demand.longest_tokens)


def why_it_does_not_fit(deployment: Deployment, demand: Demand) -> str:
    weights_gib = deployment.weights_bytes / GIB
    cache_gib = deployment.cache_bytes(demand.longest_tokens) / GIB
    room_gib = (deployment.free_bytes + deployment.weights_bytes) / GIB
    cache = f", and a request of {demand.longest_tokens:,.0f} tokens {cache_gib:,.1f}" * (
        weights_gib < room_gib
    )
    return f"the weights take {weights_gib:,.1f} GiB on each GPU{cache}, and {max(0, room_gib):,.1f} is free"


def what_would_fit(deployment: Deployment, demand: Demand) -> Iterator[str]:
    """As flags: more GPUs, fewer bits, and larger cards, each with the least of the first."""
    bare = replace(deployment, kv_tokens=None)
    narrower = [
        each
        for each in (Precision.FP8, Precision.INT4)
        if replace(bare, precision=each).weight_bytes < bare.weight_bytes
    ]
    ways = {"": bare}
    ways |= {
        f"--quant {x} ": replace(bare, precision=x, kv_precision=usual_kv_precision(bare.shape, x))
        for x in narrower
    }
    larger = (card for card in shipped_cards() if card.memory_gib > 1.1 * bare.card.memory_gib)
    ways |= {f"--gpu {card.name} ": replace(bare, card=card) for card in larger}
    for flags, way in ways.items():
        if tp := next((tp for tp in tp_sizes(way.shape) if fits(replace(way, tp=tp), demand)), None):
            yield f"{flags}--tp {tp}"


def with_cached_prefixes(deployment: Deployment, demand: Demand) -> Demand:
    """A shared prefix hits only as often as the pool can keep them all."""
    if not demand.shared_tokens:
        return demand
    kept = deployment.pool_bytes / (demand.prefixes * deployment.cache_bytes(demand.shared_tokens))
    return replace(demand, hit_rate=demand.hit_rate * min(1.0, kept))


def share_within(deployment: Deployment, demand: Demand, constants: Constants, slo: Slo) -> dict[str, float]:
    """Of the requests: for each bound, and for "all" of them."""
    demand = as_cached(deployment, demand, constants)
    forecast = predict(deployment, demand, constants)
    if forecast.is_overloaded:
        return {"all": 0.0}
    return sample_requests(deployment, demand, constants, forecast).shares_within(slo)


def most_rate_per_s(
    deployment: Deployment, demand: Demand, constants: Constants, slo: Slo
) -> tuple[float, str]:
    """The highest rate that meets the SLO, which may be 0; and the bound that fails beyond it."""
    flooded = replace(demand, clients=None, rate_per_s=math.inf, has_turns=False)
    high = predict(deployment, flooded, constants).requests_per_s
    low = _LEAST_RATE_SHARE * high
    failing = "ttft" if slo.ttft_ms else "latency" if slo.latency_ms else "rate"

    def missed(rate_per_s: float) -> str | None:
        shares = share_within(
            deployment, replace(demand, clients=None, rate_per_s=rate_per_s), constants, slo
        )
        return (
            None if shares.pop("all") >= slo.share else min(shares, key=shares.__getitem__, default=failing)
        )

    if bound := missed(low):
        return 0.0, bound
    for _ in range(_HALVINGS):
        if bound := missed(middle := math.sqrt(low * high)):
            high, failing = middle, bound
        else:
            low = middle
    return low, failing


def binding_limit(deployment: Deployment, demand: Demand, constants: Constants) -> Cause:
    """The limit whose doubling shortens a request the most; or else whether the device has more to give."""
    now = predict(deployment, demand, constants)
    pool_tokens = deployment.pool_bytes / (deployment.token_bytes or 1)
    raised = {
        Cause.KV_POOL_EXHAUSTED: replace(deployment, kv_tokens=2 * pool_tokens),
        Cause.BATCH_SIZE_CAP: replace(deployment, max_batch_size=2 * deployment.max_batch_size),
        Cause.TOKEN_BUDGET_CAP: replace(deployment, max_num_tokens=2 * deployment.max_num_tokens),
    }

    def gain(cause: Cause) -> float:
        after = predict(raised[cause], demand, constants)
        return (
            after.requests_per_s / now.requests_per_s
            if now.is_overloaded
            else now.latency_ms / after.latency_ms
        )

    if gain(cause := max(raised, key=gain)) >= _WORTH_RAISING:
        return cause
    if now.is_overloaded:
        return Cause.COMPUTE_SATURATED
    clients = max(1.0, now.requests_per_s * now.latency_ms / 1e3)
    unlimited = replace(deployment, kv_tokens=math.inf, max_batch_size=math.inf)
    once, twice = (
        predict(unlimited, replace(demand, clients=n, rate_per_s=None, think_s=0), constants)
        for n in (clients, 2 * clients)
    )
    return Cause.COMPUTE_SATURATED if twice.requests_per_s < _FLAT * once.requests_per_s else Cause.HEALTHY
