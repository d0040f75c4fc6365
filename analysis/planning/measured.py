"""A user's levels, tables and logs as measurements for the performance model."""

import math
from collections.abc import Iterator
from dataclasses import replace

from batchscope.analysis.diagnosis import deployments
from batchscope.analysis.diagnosis.observed import REFILL_STEPS, Lengths, Observed
from batchscope.analysis.evidence.window import Window
from batchscope.analysis.stats.curve import Series
from batchscope.perf.demand import Demand, Tokens
from batchscope.perf.deployment import Deployment
from batchscope.perf.fit import MeasuredLoad, Measurement, PerfModel
from batchscope.perf.predict import predict, step_of
from batchscope.perf.prior import PRIOR
from batchscope.perf.roofline import Step
from batchscope.perf.step_time import StepTime
from batchscope.records.load import Level

_QUEUED = 0.8  # of the clients that the model would have decoding: with fewer, a limit held the rest back


def of_levels(levels: list[Level], deployment: Deployment, demand: Demand) -> Iterator[MeasuredLoad]:
    """`demand` gives the prefix, and lengths where a level has none."""
    for level in levels:
        if not (level.valid and level.completed and level.output_tokens_per_s) or level.is_failing:
            continue
        prompt = Tokens.fixed(level.mean_input_tokens) if level.mean_input_tokens else demand.prompt
        load = replace(demand, prompt=prompt, output=Tokens.fixed(level.output_tokens / level.completed))
        load = replace(load, has_turns=False, think_s=level.mean_think_s)
        if level.conversations:
            load = replace(load, hit_rate=level.usual_hit_rate)
        if (level.rate or level.speedup) and not level.overloaded:
            load = replace(load, rate_per_s=level.output_tokens_per_s / load.output.mean)
            yield MeasuredLoad(deployment, load, None, level.ttft_ms.mean, level.itl_ms.mean)
        else:
            ttft_ms = None if level.overloaded else level.ttft_ms.mean
            load = replace(load, clients=level.concurrency)
            yield MeasuredLoad(deployment, load, level.output_tokens_per_s, ttft_ms, level.itl_ms.mean)


def of_table(table: Series, deployment: Deployment, demand: Demand) -> Iterator[MeasuredLoad]:
    for point in filter(lambda point: point.concurrency, table.points):
        rate = point.throughput * (1 if table.unit == "tokens/s" else demand.output.mean)
        ttft_ms, tpot_ms = (seconds and 1e3 * seconds for seconds in (point.ttft_s, point.itl_s))
        yield MeasuredLoad(
            deployment, replace(demand, clients=point.concurrency), rate or None, ttft_ms, tpot_ms
        )


def of_log(window: Window, deployment: Deployment, lengths: Lengths) -> list[Measurement]:
    observed = Observed(window=window)
    if not observed.tokens_per_s:
        return []
    demand = observed.demand(lengths)
    deployment = deployments.with_seen_pool(deployment, window, demand)
    return observed.measurements(deployment, demand)


def beats_the_card(deployment: Deployment, model: PerfModel) -> bool:
    time, step = StepTime(deployment, model.constants), Step(decodes=1, yields=1, graph_rows=1)
    return time.device_ms(step) < time.roofline.work(step).all_weights_ms


def batch_limit(loads: list[MeasuredLoad]) -> float | None:
    """The requests that ran, if clients queued where the known limits would have let them in."""
    for load in sorted(loads, key=lambda load: -(load.demand.clients or 0)):
        deployment, demand, output = load.deployment, load.demand, load.demand.output.mean
        if not (demand.clients and load.tpot_ms and (load.output_tokens_per_s or load.ttft_ms)):
            continue
        latency_ms = (load.ttft_ms or 0) + (output - 1) * load.tpot_ms
        rate = load.output_tokens_per_s or 1e3 * demand.clients * output / latency_ms
        decoding = rate * load.tpot_ms / 1e3
        expected = predict(replace(deployment, kv_tokens=math.inf), demand, PRIOR)
        # Clients that move in step wait for half of the others' prompts, with no limit at all.
        prefill_ms = StepTime(deployment, PRIOR).ms(step_of(deployment, demand, 0, demand.new_tokens))
        in_step_ms = demand.clients / 2 * prefill_ms
        waited_ms = 1e3 * (demand.clients - decoding) * output / rate
        if decoding < _QUEUED * expected.life.decodes and waited_ms > in_step_ms:
            return decoding * (1 + REFILL_STEPS / output)
    return None
