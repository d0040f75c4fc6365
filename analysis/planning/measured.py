"""A user's levels, tables and logs as measurements for the performance model."""

from collections.abc import Iterator
from dataclasses import replace

from batchscope.analysis.curve import Series
from batchscope.analysis.gain import deployments
from batchscope.analysis.gain.observed import Lengths, Observed
from batchscope.analysis.period import Period
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement
from batchscope.perf.predict import pool_requests, predict
from batchscope.perf.prior import PRIOR
from batchscope.records.load import Level

_QUEUED = 0.8  # of the clients that the model would have decoding: with fewer, a limit held the rest back


def of_levels(levels: list[Level], deployment: Deployment, demand: Demand) -> Iterator[MeasuredLoad]:
    """`demand` gives the prefix, and lengths where a level has none."""
    for level in levels:
        if not (level.valid and level.completed and level.output_tokens_per_s) or level.is_failing:
            continue
        prompt = Tokens.fixed(level.mean_input_tokens) if level.mean_input_tokens else demand.prompt
        load = replace(demand, prompt=prompt, output=Tokens.fixed(level.output_tokens / level.completed))
        if (level.rate or level.speedup) and not level.overloaded:
            load = replace(load, rate_per_s=level.output_tokens_per_s / load.output.mean)
            yield MeasuredLoad(deployment, load, None, level.ttft_ms.mean, level.itl_ms.mean)
        else:
            ttft_ms = None if level.overloaded else level.ttft_ms.mean
            load = replace(load, clients=level.concurrency)
            yield MeasuredLoad(deployment, load, level.output_tokens_per_s, ttft_ms, level.itl_ms.mean)


def of_table(table: Series, deployment: Deployment, demand: Demand) -> Iterator[MeasuredLoad]:
    for point in table.points:
        rate = point.throughput * (1 if table.unit == "tokens/s" else demand.output.mean)
        ttft_ms, tpot_ms = (seconds and 1e3 * seconds for seconds in (point.ttft_s, point.itl_s))
        yield MeasuredLoad(
            deployment, replace(demand, clients=point.concurrency), rate or None, ttft_ms, tpot_ms
        )


def of_log(period: Period, deployment: Deployment, lengths: Lengths) -> list[Measurement]:
    observed = Observed(period=period, level=None)
    if not observed.tokens_per_s:
        return []
    demand = observed.demand(lengths)
    deployment = deployments.with_seen_pool(deployment, period, demand)
    return observed.measurements(deployment, demand)


def pool_that_explains(loads: list[MeasuredLoad]) -> float | None:
    """In tokens, if clients queued where the known limits would have let them run."""
    for load in sorted(loads, key=lambda load: -(load.demand.clients or 0)):
        deployment, demand, output = load.deployment, load.demand, load.demand.output.mean
        if not (demand.clients and load.tpot_ms and (load.output_tokens_per_s or load.ttft_ms)):
            continue
        latency_ms = (load.ttft_ms or 0) + (output - 1) * load.tpot_ms
        decoding = (
            (load.output_tokens_per_s or 1e3 * demand.clients * output / latency_ms) * load.tpot_ms / 1e3
        )
        unlimited = predict(replace(deployment, kv_tokens=1e12), demand, PRIOR)
        if (
            decoding < _QUEUED * unlimited.output_tokens_per_s * unlimited.tpot_ms / 1e3
            and deployment.token_bytes
        ):
            one_each = replace(deployment, kv_tokens=1e9)
            return 1e9 * (decoding + 1) / pool_requests(one_each, demand)
    return None
