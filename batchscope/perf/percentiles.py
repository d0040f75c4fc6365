"""How single requests' times spread around a forecast's means."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import Array
from batchscope.perf.predict import Forecast, predict
from batchscope.perf.prior import Constants
from batchscope.records.slo import Slo

_REQUESTS = 2000


class Requests(NamedTuple):
    """A sample, the same in each call."""

    ttft_ms: Array
    tpot_ms: Array
    latency_ms: Array
    gaps_ms: Array  # between tokens, of all the requests together

    def shares_within(self, slo: Slo) -> dict[str, float]:
        """For each bound, and for "all" of them."""
        times = {"ttft": (self.ttft_ms, slo.ttft_ms), "itl": (self.tpot_ms, slo.itl_ms)}
        times["latency"] = self.latency_ms, slo.latency_ms
        kept = {name: ms <= bound for name, (ms, bound) in times.items() if bound}
        return {
            name: float(each.mean()) for name, each in (kept | {"all": np.all([*kept.values()], 0)}).items()
        }


def sample_requests(
    deployment: Deployment, demand: Demand, constants: Constants, forecast: Forecast
) -> Requests:
    life, draws = forecast.life, _draws()
    prompts, outputs = _drawn(demand.prompt, draws[0]), _drawn(demand.output, draws[1])
    own_ms = life.prefill_ms / (1 + life.prompts_ahead)
    # A prompt takes a step at least, and then time by its length.
    floor_ms = min(own_ms, life.gaps.decode_ms)
    ttft_ms = floor_ms + (own_ms - floor_ms) * prompts / demand.prompt.mean
    ttft_ms += forecast.ttft_ms - forecast.queue_ms - life.prefill_ms - life.joining_ms * (draws[2] - 0.5)
    waits_for_prompts = life.prompts_ahead / (1 + life.prompts_ahead)
    variation = 0.0
    if demand.clients:  # the same few are always ahead
        ttft_ms += forecast.queue_ms + (life.prefill_ms - own_ms) * (
            1 + (2 * draws[3] - 1) * (1 - waits_for_prompts)
        )
    else:
        ttft_ms += _waits(life.prefill_ms - own_ms, waits_for_prompts, draws[3])
        ttft_ms += _waits(forecast.queue_ms, forecast.queued_share, draws[3])
        # Arrivals make the batch wander, the more so as a larger one also leaves more slowly.
        alone = Demand(prompt=demand.prompt, output=demand.output, clients=1)
        crowding = max(0.0, 1 - predict(deployment, alone, constants).tpot_ms / forecast.tpot_ms)
        variation = crowding * math.sqrt(demand.prompt.variability / life.decodes / (1 - crowding))
    tpot_ms = forecast.tpot_ms * np.exp(variation * _normal() - variation**2 / 2)
    gaps = life.gaps
    gaps_ms = np.where(draws[4] < gaps.mixed_share, gaps.mixed_ms, gaps.decode_ms) * tpot_ms / gaps.mean_ms
    return Requests(ttft_ms, tpot_ms * (outputs > 1), ttft_ms + tpot_ms * (outputs - 1), gaps_ms)


def _waits(mean_ms: float, share: float, draws: Array) -> Array:
    """That share of the requests wait, for times that fall off exponentially."""
    return mean_ms / share * np.log(np.maximum(1, share / draws)) if share > 1e-9 else 0 * draws


def _drawn(lengths: Tokens, draws: Array) -> Array:
    return np.asarray(np.take(lengths.values, (draws * len(lengths.values)).astype(int)), dtype=float)


@functools.cache
def _draws() -> Array:
    """Rows of evenly spaced shares, each in an order of its own."""
    return np.random.default_rng(0).permuted(
        np.tile((np.arange(_REQUESTS) + 0.5) / _REQUESTS, (6, 1)), axis=1
    )


@functools.cache
def _normal() -> Array:
    return np.array([NormalDist().inv_cdf(share) for share in _draws()[5]])
