"""The ways to read the evidence of a server, each with the performance model fitted to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from batchscope.analysis.causes.base import Fix
from batchscope.analysis.diagnosis import deployments
from batchscope.analysis.diagnosis.observed import Lengths, Observed
from batchscope.analysis.servers.changes import own_graph_limit
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, PerfModel
from batchscope.perf.hints import Hints
from batchscope.perf.predict import predict
from batchscope.perf.prior import PRIOR, SERVER_DEVIATIONS, Constants

Load = tuple[Deployment, Demand]
# Deviations, where another model or card stands for the server's.
_UNKNOWN = {"slowdown": 0.6, "matmul_efficiency": 0.3, "kv_efficiency": 0.5, "activation_passes": 0.9}
_ON_A_CPU = {"slowdown": 1.5, "matmul_efficiency": 0.7, "request_ms": 3.0}
_ANY_SPEED = {"slowdown": 2.0}
# A gain is between steady states, without the pauses that a benchmark's start adds to its TTFT.
_STEADY = PRIOR._replace(bunching_steps=0)
_GOOD_FIT = 1.5  # with it, no other model is tried
_BAD_FIT = 8
_PLAUSIBLE = 1.0  # a candidate whose misfit is larger by more is ruled out
_OTHER_LENGTHS = 4  # a guessed length may be this many times more, or less


@dataclass(frozen=True)
class Scenario:
    observed: Observed
    deployment: Deployment
    demand: Demand
    ran: MeasuredLoad
    model: PerfModel

    @classmethod
    def fitted(cls, observed: Observed, deployment: Deployment, lengths: Lengths, is_known: bool) -> Self:
        demand = observed.demand(lengths)
        deployment = deployments.with_seen_pool(deployment, observed.window, demand)
        ran = observed.as_it_ran(deployment, demand)
        prior = PerfModel(_STEADY, _deviations(observed, deployment, is_known))
        return cls(observed, deployment, demand, ran, prior.fit(observed.measurements(deployment, demand)))

    def after(self, fixes: Sequence[Fix], most_requests: float) -> Load:
        """`most_requests` is of the limits that the model does not know."""
        deployment, demand = self.ran.deployment, self.demand
        if any(fix.lifts_batch or (fix.like and not fix.like.held) for fix in fixes):
            deployment = self.deployment
        server, settings = self.observed.window.server, self.observed.window.settings
        can_rise = not own_graph_limit(server, settings) or (server.graph_size and server.graph_size.sets)
        if can_rise and deployment.max_graph_tokens >= min(
            deployment.max_batch_size, deployment.max_num_tokens
        ):
            # Servers capture graphs up to their limits, and so more of them when one is raised.
            deployment = replace(
                deployment, max_graph_tokens=max(deployment.max_graph_tokens, Deployment.max_graph_tokens)
            )
        for fix in fixes:
            deployment = fix.deployment(deployment) if fix.deployment else deployment
            demand = fix.demand(demand) if fix.demand else demand
        most = min(deployment.max_batch_size, most_requests, self.room_for_a_prompt(deployment))
        return replace(deployment, max_batch_size=most), demand

    def room_for_a_prompt(self, deployment: Deployment) -> float:
        """The most requests beside which one still enters, where a step takes whole blocks of it."""
        window = self.observed.window
        if not window.server.chunks_by_block:
            return math.inf
        tokens = math.ceil(self.observed.logged.prompt_tokens or window.replica.longest_prompt_tokens)
        tokens = min(tokens, window.settings.tokens_per_block or 1) if deployment.chunked_prefill else tokens
        return max(0, deployment.max_num_tokens - tokens) + 1

    def figures(self, load: Load | None, constants: Constants) -> list[float]:
        """Throughput, and mean latency, TTFT and ITL. With no load they are today's."""
        forecast = predict(*(load or (self.ran.deployment, self.ran.demand)), constants)
        observed = self.observed
        figures = [forecast.output_tokens_per_s, forecast.latency_ms, forecast.ttft_ms, forecast.tpot_ms]
        if load:
            return figures
        seen: list[float | None] = [None, None, None]
        if level := observed.level:
            seen = [level.latency_ms.mean, level.ttft_ms.mean, level.itl_ms.mean]
            if level.thinking and level.requests_per_s and level.audit:  # a short level misses long requests
                seen[0] = 1e3 * (level.audit.delivered_concurrency or 0) / level.requests_per_s
        elif self.demand.rate_per_s:  # by Little's law
            waiting = fmean([sample.waiting for sample in observed.window.busy if sample.waiting] or [0])
            added_ms = 1e3 * waiting / forecast.requests_per_s - forecast.queue_ms
            seen = [forecast.latency_ms + added_ms, forecast.ttft_ms + added_ms, None]
        if (
            self.demand.clients and observed.tokens_per_s and not self.demand.think_s
        ):  # by the same, and free of a level's ramp
            seen[0] = forecast.latency_ms * forecast.output_tokens_per_s / observed.tokens_per_s
        mean_per_s = (observed.tokens_per_s or forecast.output_tokens_per_s) / observed.window.output_ratio
        if (
            observed.is_uneven and (self.demand.clients or not level) and not self.demand.think_s
        ):  # the fleet's, by the same
            seen[0] = 1e3 * (observed.mean_clients or 0) * self.demand.output.mean / mean_per_s
            seen[1:] = seen[1:] if level else [math.nan] * 2
        if observed.is_peer:  # nothing has timed its prompts alone
            seen[1] = math.nan
        return [each or guess for each, guess in zip([mean_per_s, *seen], figures, strict=True)]


def scenarios(observed: Observed, hints: Hints) -> list[Scenario]:
    """The likeliest first."""
    lengths = observed.lengths
    is_known = bool(hints.shape and deployments.likely_cards(hints, observed.window))
    first, *others = deployments.candidates(hints, observed.window)
    usual = Scenario.fitted(observed, first, lengths, is_known)
    if is_known and usual.model.misfit > _BAD_FIT:  # so it is not what it is said to be
        usual, is_known = Scenario.fitted(observed, first, lengths, False), False
    others = [each for each in others if usual.model.misfit > _GOOD_FIT or each.card is not first.card]
    found = [usual, *(Scenario.fitted(observed, each, lengths, is_known) for each in others)]
    found.sort(key=lambda each: each.model.misfit + _PLAUSIBLE * (each is not usual))
    found = [each for each in found if each.model.misfit <= found[0].model.misfit + _PLAUSIBLE]
    for factor in (_OTHER_LENGTHS, 1 / _OTHER_LENGTHS) if lengths.is_guessed else ():
        found.append(
            Scenario.fitted(observed, found[0].deployment, observed.lengths_guessing(factor), is_known)
        )
    return found


def _deviations(observed: Observed, deployment: Deployment, is_known: bool) -> dict[str, float]:
    unused = ["pool_share", "bunching_steps"] + ["hop_ms"] * (deployment.tp == 1)
    unused += ["expert_efficiency"] * (not deployment.shape.experts)
    known = {name: value for name, value in SERVER_DEVIATIONS.items() if name not in unused}
    if is_known:
        return known
    if deployment.card is deployments.CPU:
        return known | _UNKNOWN | _ON_A_CPU
    # Unless it may be the host's or a CPU's, the measured speed alone says how fast the device is.
    has_graphs = deployment.max_graph_tokens >= (observed.batch or 0)
    is_devices = has_graphs and observed.tokens_per_s and not deployments.may_be_on_cpu(observed.window)
    return known | _UNKNOWN | (_ANY_SPEED if is_devices else {})
