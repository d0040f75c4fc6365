"""static_batching: a batch must drain before the next one starts."""

from batchscope.analysis.period import Period
from batchscope.analysis.rules.base import Verdict, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample


def explains(period: Period, sample: Sample) -> bool:
    if not period.batches_are_static or sample.context_requests or not period.holds_back(sample):
        return False
    # With no room for another request, in-flight batching would gain nothing.
    return period.pool_has_room_beside(sample)


def describe(period: Period, sample: Sample) -> Verdict:
    stated, knob = period.settings.policy is not None, period.dialect.in_flight
    evidence = (
        ["the server runs static batches"] if stated else ["no step mixes a new prompt with running requests"]
    )
    evidence.append(
        f"{sample.active:,} - {sample.scheduled:,} = {sample.active - sample.scheduled:,} wait until the "
        "running batch has drained"
    )
    if period.most_scheduled > sample.scheduled:
        evidence.append(f"there is room for more: other steps ran {period.most_scheduled:,}")
    return Verdict(
        cause=Cause.STATIC_BATCHING,
        confidence=Confidence.CERTAIN if stated and period.is_long else Confidence.LIKELY,
        summary=scheduled_of_active(sample),
        evidence=evidence,
        knob=knob.name,
        fix=knob.advise(),
        confirm=f"prompts join running batches, and {period.dialect.scheduled_field} "
        f"stays near {sample.active:,}",
    )


def rule_out(period: Period) -> str | None:
    if period.mixes_prefill_and_decode:
        return "static batching: prompts join running batches"
    if period.settings.policy and not period.batches_are_static:
        return f"static batching: the policy is {period.settings.policy}"
    return None
