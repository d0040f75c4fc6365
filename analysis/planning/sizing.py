"""A deployment's predicted levels, and the replicas that a rate needs."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from batchscope.analysis.diagnosis.wording import rounded
from batchscope.analysis.planning.launch import launch_commands
from batchscope.perf import capacity
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import GIB, Deployment
from batchscope.perf.fit import Array, PerfModel
from batchscope.perf.percentiles import sample_requests
from batchscope.perf.predict import as_cached, pool_requests, predict
from batchscope.perf.prior import Constants
from batchscope.records.finding import Cause, Range
from batchscope.records.load import Stats
from batchscope.records.planning import Plan, PlannedLevel
from batchscope.records.slo import Slo

_RANGED = {
    "output_tokens_per_s": "output_tokens_per_s",
    "ttft_ms": "ttft_ms",
    "itl_ms": "tpot_ms",
    "latency_ms": "latency_ms",
}
# What the doubt in the constants leaves out, as logarithms: for each of those figures, and then for any.
_NOISE = np.array([0.07, 0.5, 0.07, 0.07])
_EXPERTS_NOISE, _UNCHECKED_NOISE = 0.2, 0.25
_BLIND_SLOWDOWN = 0.2  # about what the constants' doubt comes to


@dataclass(frozen=True)
class Planner:
    deployment: Deployment
    demand: Demand  # its lengths
    model: PerfModel
    slo: Slo | None = None
    price: float | None = None  # of a GPU for an hour

    def level(self, *, clients: int | None = None, rate_per_s: float | None = None) -> PlannedLevel:
        deployment, constants = self.deployment, self.model.constants
        asked = replace(self.demand, clients=clients, rate_per_s=rate_per_s)
        demand = as_cached(deployment, asked, constants)
        forecast = predict(deployment, demand, constants)
        # Under overload the batch is full, as it is with more clients than it holds.
        shown = forecast._replace(ttft_ms=0, queue_ms=0) if forecast.is_overloaded else forecast
        requests, has_gaps = sample_requests(deployment, demand, constants, shown), demand.output.mean > 1
        return PlannedLevel(
            concurrency=clients
            or (
                None
                if forecast.is_overloaded
                else math.ceil(forecast.requests_per_s * forecast.latency_ms / 1e3)
            ),
            rate=rate_per_s,
            output_tokens_per_s=_figure(forecast.output_tokens_per_s),
            requests_per_s=_figure(forecast.requests_per_s),
            effective_batch=_figure(forecast.batch),
            ttft_ms=_stats(forecast.ttft_ms, requests.ttft_ms),
            itl_ms=_stats(forecast.tpot_ms, requests.gaps_ms) if has_gaps else Stats(),
            latency_ms=_stats(forecast.latency_ms, requests.latency_ms),
            prefix_hit_rate=round(demand.hit_rate, 4),
            overloaded=forecast.is_overloaded,
            limit=capacity.binding_limit(deployment, asked, constants),
            slo_share=capacity.share_within(deployment, demand, constants, self.slo)["all"]
            if self.slo
            else None,
            cost_per_million_output_tokens=self._cost(forecast.output_tokens_per_s),
            ranges={name: each for name, each in self.ranges(demand).items() if has_gaps or name != "itl_ms"},
        )

    def ranges(self, demand: Demand) -> dict[str, Range]:
        """A figure whose range has no upper end is left out."""

        def figures(constants: Constants) -> list[float]:
            forecast = predict(self.deployment, demand, constants)
            return [getattr(forecast, name) for name in _RANGED.values()]

        best, down, up = self.model.spread(figures)
        noise = np.hypot(_NOISE, self._other_noise)
        with np.errstate(invalid="ignore"):  # of a wait with no bound
            lows, highs = best * np.exp(-np.hypot(down, noise)), best * np.exp(np.hypot(up, noise))
        if demand.rate_per_s:  # what arrives is served, unless it is more than the server can
            most = predict(self.deployment, replace(demand, rate_per_s=math.inf), self.model.constants)
            least = most.output_tokens_per_s * math.exp(-self._doubt)
            lows[0], highs[0] = min(best[0], least), min(highs[0], demand.rate_per_s * demand.output.mean)
            highs[2] = min(highs[2], max(best[2], most.tpot_ms) * math.exp(self._doubt))  # a full batch's
        ends = zip(_RANGED, lows.tolist(), highs.tolist(), best.tolist(), strict=True)
        return {name: rounded(Range(*each), 4) for name, *each in ends if math.isfinite(each[1])}

    def plan(self) -> Plan:
        deployment, demand = self.deployment, self.demand
        held = max(1, round(pool_requests(deployment, demand, self.model.constants.pool_share)))
        return Plan(
            gpu=deployment.card.name,
            checked=deployment.card.checked,
            tp=deployment.tp,
            replicas=deployment.replicas,
            gpus=deployment.gpus,
            cost_per_hour=self.price and round(self.price * deployment.gpus, 4),
            weights_gib=round(deployment.weights_bytes / GIB, 2),
            kv_bytes_per_request=round(
                deployment.tp * deployment.cache_bytes(demand.prompt.mean + demand.output.mean)
            ),
            kv_requests=held,
            launch=launch_commands(deployment, demand.longest_tokens, held),
        )

    def sized(self, rate_per_s: float, headroom: float) -> Plan | str:
        """With the replicas that meet the SLO at more than that rate; or the bound that none would meet."""
        assert self.slo
        one, constants = replace(self.deployment, replicas=1), self.model.constants
        most_per_s, bound = capacity.most_rate_per_s(one, self.demand, constants, self.slo)
        if not most_per_s:
            return bound

        def replicas_at(each_per_s: float) -> int | None:
            return math.ceil(rate_per_s * (1 + headroom) / each_per_s) if each_per_s else None

        fast, slow = (
            constants._replace(slowdown=constants.slowdown * math.exp(sign * self._doubt)) for sign in (-1, 1)
        )
        least, most = (capacity.most_rate_per_s(one, self.demand, each, self.slo)[0] for each in (fast, slow))
        sized = replace(self, deployment=replace(one, replicas=replicas_at(most_per_s) or 1))
        limit = capacity.binding_limit(one, replace(self.demand, rate_per_s=1.01 * most_per_s), constants)
        return structs.replace(
            sized.plan(),
            cost_per_million_output_tokens=sized._cost(rate_per_s * self.demand.output.mean),
            least_replicas=replicas_at(least),
            most_replicas=replicas_at(most),
            most_rate=_figure(most_per_s * sized.deployment.replicas),
            bound=bound,
            limit=Cause.COMPUTE_SATURATED if limit is Cause.HEALTHY else limit,
            level=sized.level(rate_per_s=rate_per_s),
        )

    @property
    def _other_noise(self) -> float:
        """A fit to this very deployment takes it away."""
        if self.model.covariance is not None:
            return 0.0
        return math.hypot(
            _EXPERTS_NOISE * bool(self.deployment.shape.experts),
            _UNCHECKED_NOISE * (not self.deployment.card.checked),
        )

    @property
    def _doubt(self) -> float:
        return math.hypot(_BLIND_SLOWDOWN * (self.model.covariance is None), _NOISE[0], self._other_noise)

    def _cost(self, output_tokens_per_s: float) -> float | None:
        return self.price and _figure(self.price * self.deployment.gpus / 3600 / output_tokens_per_s * 1e6)


def _stats(mean_ms: float, sample_ms: Array) -> Stats:
    if not math.isfinite(mean_ms):
        return Stats()
    return Stats(*map(_figure, (mean_ms, *np.percentile(sample_ms, [50, 90, 99]))))


def _figure(value: float) -> float:
    return float(f"{value:.5g}")
