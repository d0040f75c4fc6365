"""The steady state of a deployment under a load, from the life of its mean request.

While a request is in the server, each of the others has one prompt computed. Those that come ahead of it
lengthen its wait for a first token, and the rest lengthen its decode steps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.perf.prior import Constants
from batchscope.perf.roofline import Step
from batchscope.perf.step_time import StepTime

_JOINING_STEPS = 1.5  # the rest of the step under way, and the one that was planned meanwhile
_MOST_IDLE = 0.05  # of a request's steps, for which a bunch holds it up
_PASSES = 3
_BUSIEST = 0.98  # with prompts; a queue's formula has no end at 1


class Gaps(NamedTuple):
    """Between a request's steps."""

    decode_ms: float
    mixed_ms: float  # of one that holds a prompt
    mixed_share: float

    @property
    def mean_ms(self) -> float:
        return self.decode_ms + self.mixed_share * (self.mixed_ms - self.decode_ms)


class Life(NamedTuple):
    """Of the mean request, once there is room for it."""

    joining_ms: float
    prefill_ms: float  # its own prompt's steps, and those of prompts ahead of it
    prompts_ahead: float
    decode_ms: float
    decodes: float  # in each of its steps
    gaps: Gaps

    @property
    def ms(self) -> float:
        return self.joining_ms + self.prefill_ms + self.decode_ms


class Forecast(NamedTuple):
    """Means, over all replicas. Under more arrivals than it can serve, TTFT has no bound."""

    requests_per_s: float
    output_tokens_per_s: float
    ttft_ms: float
    tpot_ms: float
    latency_ms: float
    batch: float
    queue_ms: float  # the part of TTFT spent waiting for room
    queued_share: float  # of requests
    life: Life

    @property
    def is_overloaded(self) -> bool:
        return math.isinf(self.ttft_ms)

    @property
    def median_gap_ms(self) -> float:
        gaps = self.life.gaps
        return gaps.mixed_ms if gaps.mixed_share > 0.5 else gaps.decode_ms


def pool_requests(deployment: Deployment, demand: Demand, pool_share: float = 1.0) -> float:
    """How many the KV pool holds. Half of one is lost to rounding down."""
    held = demand.prompt.mean + demand.output.weighted_mean if deployment.reserves else demand.context_tokens
    shared_bytes = deployment.token_bytes * min(demand.shared_tokens, _least_window(deployment))
    own_bytes = max(deployment.cache_bytes(held) - shared_bytes, 1)
    pool_bytes = pool_share * deployment.pool_bytes
    # With more prefixes than requests, each request has its own.
    return (
        max(
            (pool_bytes - demand.prefixes * shared_bytes) / own_bytes, pool_bytes / (own_bytes + shared_bytes)
        )
        - 0.5
    )


def _least_window(deployment: Deployment) -> float:
    return min(group.window_tokens or math.inf for group in deployment.shape.attention)


def as_cached(deployment: Deployment, demand: Demand, constants: Constants) -> Demand:
    """With more live conversations than the pools hold, each is taken to be evicted before its next turn."""
    if demand.hits_by_pool:
        sizes, rates = zip(*demand.hits_by_pool, strict=True)
        hit_rate = float(np.interp(deployment.pool_bytes / deployment.token_bytes, sizes, rates))
        return replace(demand, hit_rate=hit_rate, hits_by_pool=())
    if not demand.has_turns:
        return demand
    kept = replace(demand, has_turns=False)
    live = demand.clients or 0.0
    if not live:
        forecast = predict(deployment, kept, constants)
        live = forecast.requests_per_s * (forecast.latency_ms / 1e3 + demand.think_s)
    if live <= deployment.replicas * pool_requests(deployment, demand, constants.pool_share):
        return kept
    return replace(kept, hit_rate=min(demand.hit_rate, demand.shared_tokens / demand.prompt.mean))


def predict(deployment: Deployment, demand: Demand, constants: Constants) -> Forecast:
    demand = as_cached(deployment, demand, constants)
    if not (demand.clients and demand.think_s):
        return _without_pauses(deployment, demand, constants)
    from scipy.optimize import brentq

    def at(in_flight: float) -> Forecast:
        return _without_pauses(deployment, replace(demand, clients=max(1.0, in_flight)), constants)

    def excess(in_flight: float) -> float:
        """By Little's law, the clients in flight are to the others as the latency is to the pause."""
        return in_flight * (1 + 1e3 * demand.think_s / at(in_flight).latency_ms) - (demand.clients or 0)

    in_flight = brentq(excess, 0, demand.clients, xtol=1e-6, rtol=1e-5)
    busy, share = at(in_flight), min(1.0, in_flight)
    return busy._replace(
        requests_per_s=share * busy.requests_per_s,
        output_tokens_per_s=share * busy.output_tokens_per_s,
        batch=share * busy.batch,
    )


def _without_pauses(deployment: Deployment, demand: Demand, constants: Constants) -> Forecast:
    replica = _Replica(deployment, demand, constants)
    front_ms = constants.slowdown * (
        constants.front_end_ms + constants.front_end_token_ms * demand.prompt.mean
    )
    held = pool_requests(deployment, demand, constants.pool_share)
    most = max(1.0, min(deployment.max_batch_size, deployment.max_num_tokens, held))
    if demand.clients:
        replicas = min(deployment.replicas, max(1.0, demand.clients))
        clients = max(1.0, demand.clients / replicas)
        life = replica.life(min(clients, most) - 1, waiting=max(0.0, clients - most))
        per_ms = min(clients / (front_ms + life.ms), most / life.ms)
        queue_ms, queued_share = max(0.0, clients / per_ms - front_ms - life.ms), float(clients > most)
    else:
        replicas, life = deployment.replicas, replica.life(most - 1)
        per_ms, most_per_ms = (demand.rate_per_s or 0) / replicas / 1e3, most / life.ms
        if per_ms >= most_per_ms:
            per_ms, queue_ms, queued_share = most_per_ms, math.inf, 1.0
        else:
            life = replica.life_under(per_ms, most - 1)
            # Sakasegawa's approximation for a queue with many servers.
            queued_share = (per_ms / most_per_ms) ** (math.sqrt(2 * (most + 1)) - 1)
            queue_ms = queued_share / (most_per_ms - per_ms) * demand.output.variability / 2
    ttft_ms = front_ms + queue_ms + life.joining_ms + life.prefill_ms
    return Forecast(
        requests_per_s=1e3 * per_ms * replicas,
        output_tokens_per_s=1e3 * per_ms * replicas * demand.output.mean,
        ttft_ms=ttft_ms,
        tpot_ms=life.decode_ms / replica.later_tokens,
        latency_ms=ttft_ms + life.decode_ms,
        batch=per_ms * replicas * (life.decode_ms + life.prefill_ms / (1 + life.prompts_ahead)),
        queue_ms=queue_ms,
        queued_share=queued_share,
        life=life,
    )


def step_of(deployment: Deployment, demand: Demand, decodes: float, prompt_tokens: float) -> Step:
    """A step of so many of this load's tokens."""
    position = demand.prompt.mean * demand.hit_rate + demand.prompt.weighted_mean * (1 - demand.hit_rate) / 2
    ended = prompt_tokens / demand.new_tokens
    prompts = prompt_tokens and max(1.0, ended)
    tokens = decodes * (1 + deployment.draft_tokens) + prompt_tokens
    return Step(
        decodes=decodes,
        kv_tokens=decodes * demand.context_tokens,
        reread_kv_tokens=max(0, decodes - demand.prefixes) * demand.shared_tokens,
        prompts=prompts,
        prompt_tokens=prompt_tokens,
        prompt_kv_tokens=prompts * position,
        prompt_pairs=prompt_tokens * position,
        yields=decodes + ended,
        graph_rows=tokens * (round(tokens) <= deployment.max_graph_tokens),
    )


class _Replica:
    def __init__(self, deployment: Deployment, demand: Demand, constants: Constants) -> None:
        self._deployment, self._demand, self._constants = deployment, demand, constants
        self._time = StepTime(deployment, constants)
        self.later_tokens = max(demand.output.mean - 1, 1e-3)
        tokens_a_step = sum(deployment.acceptance**n for n in range(1 + deployment.draft_tokens))
        self._steps = self.later_tokens / tokens_a_step
        self._rows = (1 + deployment.draft_tokens) * deployment.mixed_steps  # of the budget, for each decode

    def life_under(self, per_ms: float, most_others: float) -> Life:
        """By Little's law, a request meets as many others as arrive during its life."""
        from scipy.optimize import brentq

        def excess(others: float) -> float:
            return others - per_ms * self.life(others).ms

        is_full = excess(most_others) <= 0
        return self.life(most_others if is_full else brentq(excess, 0, most_others, xtol=1e-6, rtol=1e-6))

    def life(self, others: float, waiting: float = 0) -> Life:
        deployment, steps, prompt = self._deployment, self._steps, self._demand.new_tokens
        joining_steps, bunched = _JOINING_STEPS * min(1.0, others), 0.0
        if self._demand.clients:  # those that start together keep ending, and so starting, together
            bunching_steps = min(self._constants.bunching_steps * math.log2(1 + others), _MOST_IDLE * steps)
            # A queue fills at once the places that a bunch leaves.
            joining_steps = max(joining_steps, bunching_steps - waiting * steps / (1 + others))
            bunched = min(1.0, self._constants.bunching_share) * others
        budget = deployment.max_num_tokens * deployment.attention_ranks
        if not deployment.chunked_prefill:
            budget = max(budget, math.ceil(prompt) + 1)
        full_steps = (1 + others) * (prompt + steps * self._rows) / budget
        if deployment.mixed_steps and full_steps > steps + joining_steps + max(1, prompt / budget):
            return self._life_in_full_steps(others, budget)

        ahead, decodes, window = bunched, 1 + others, steps + joining_steps
        for _ in range(_PASSES):
            room = max(1.0, budget - decodes * self._rows)
            if deployment.mixed_steps:  # prompts that find no room in its other steps must come ahead
                ahead = max(ahead, others - window * room / prompt)
            prefill_steps = max(1.0, (1 + ahead) * prompt / room)
            decodes = 1 + others * steps / (window + prefill_steps * deployment.mixed_steps)
            prefill_ms = prefill_steps * self._ms(decodes - 1 - ahead, (1 + ahead) * prompt / prefill_steps)
            groups_a_step = (others - ahead) / (1 + ahead) / window
            gaps = self._gaps(decodes, groups_a_step, (others - ahead) * prompt / window, room)
            life = Life(joining_steps * gaps.mean_ms, prefill_ms, ahead, steps * gaps.mean_ms, decodes, gaps)
            busy = min(_BUSIEST, others * prefill_ms / (1 + ahead) / life.ms)  # the time spent on prompts
            met = busy if self._demand.clients else self._demand.prompt.variability / 2 * busy / (1 - busy)
            ahead = min(others, bunched + met)
            if not others:  # a lone request meets nothing that another pass would correct
                break
        return life

    def _gaps(self, decodes: float, groups: float, prompt_tokens: float, room: float) -> Gaps:
        """So many groups of prompts come for each decode step, with so many tokens."""
        decode_ms, met = self._ms(decodes, 0), -math.expm1(-groups)
        if not (chunks := max(met, prompt_tokens / room)):
            return Gaps(decode_ms, decode_ms, 0)
        chunk_ms = self._ms(decodes, prompt_tokens / chunks)
        if self._deployment.mixed_steps:
            return Gaps(decode_ms, chunk_ms, min(1.0, chunks))
        return Gaps(decode_ms, decode_ms + chunks * chunk_ms / met, met)  # a group's chunks fall in one gap

    def _life_in_full_steps(self, others: float, budget: float) -> Life:
        """The budget sets how many requests start in a step."""
        steps, prompt = self._steps, self._demand.new_tokens
        started = budget / (prompt + steps * self._rows)
        step_ms, waiting_steps = self._ms(started * steps, started * prompt), (1 + others) / started - steps
        ahead = max(0.0, started * waiting_steps - 1)
        return Life(
            0, waiting_steps * step_ms, ahead, steps * step_ms, started * steps, Gaps(step_ms, step_ms, 1)
        )

    def _ms(self, decodes: float, prompt_tokens: float) -> float:
        decodes = max(0.0, decodes) * (self._deployment.mixed_steps or not prompt_tokens)
        return self._time.ms(step_of(self._deployment, self._demand, decodes, prompt_tokens))
