"""batch_size_cap: the batch is as large as the server allows, and more requests want in."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules import kv_pool
from batchscope.analysis.rules.base import Verdict, counted, power_of_two_from, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample


def explains(period: Period, sample: Sample) -> bool:
    cap = period.settings.max_batch_size
    if cap is None or sample.scheduled < cap:
        return False
    demand = _demand(period, sample)
    return demand is None or demand > cap


def describe(period: Period, sample: Sample) -> Verdict:
    cap, demand, knob = sample.scheduled, _demand(period, sample), period.dialect.max_batch_size
    evidence = [f"the batch is at its limit of {cap:,}"]
    if demand is None:
        summary = f"the batch is full at {counted(cap, 'request')}"
        evidence.append("this log does not count the requests that queue beyond the limit")
        confidence = Confidence.LIKELY if period.is_long else Confidence.POSSIBLE
        value = f"{power_of_two_from(4 * cap)} or more"
    else:
        summary = (
            scheduled_of_active(sample) if period.log.counts_queue else f"{cap:,} of {demand:,} clients ran"
        )
        evidence.append(f"{demand:,} - {cap:,} = {demand - cap:,} more wait for a place in it")
        confidence = Confidence.CERTAIN if period.is_long else Confidence.LIKELY
        value = str(power_of_two_from(demand))
    fix = knob.advise(value)
    if period.pool_peak:
        capacity = int(period.pool_capacity(sample))
        evidence.append(f"the KV pool would hold at most {capacity:,} such requests")
        if capacity < (demand or 2 * cap):
            fix += f". The pool binds next, so also {kv_pool.advise_larger_pool(period)[1]}"
    return Verdict(
        cause=Cause.BATCH_SIZE_CAP,
        confidence=confidence,
        summary=summary,
        evidence=evidence,
        knob=knob.name,
        fix=fix,
        confirm=f"{period.dialect.scheduled_field} rises above {cap:,}",
    )


def rule_out(period: Period) -> str | None:
    cap = period.settings.max_batch_size
    if cap is None or period.most_scheduled >= cap:
        return None
    name = period.dialect.max_batch_size.name
    return f"{name}: the limit is {cap:,}, and at most {period.most_scheduled:,} ran"


def _demand(period: Period, sample: Sample) -> int | None:
    if period.log.counts_queue:
        return sample.active
    return period.level.concurrency if period.level else None
