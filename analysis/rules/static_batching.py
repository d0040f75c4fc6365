"""static_batching: a batch must drain before the next one starts."""

from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules.base import (
    Ceiling,
    Verdict,
    direct,
    from_setting,
    inferred,
    scheduled_of_active,
)
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_ENOUGH_SNAPSHOTS = 4  # to show whether requests wait


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    if not period.batches_are_static or period.dialect.in_flight is None:
        return []
    # With no room for another request, in-flight batching would gain nothing.
    full = _steps_of_full_batches(period)
    return [
        sample
        for sample in samples
        if period.holds_back(sample)
        and not (sample.context_requests and period.is_long)
        and id(sample) not in full
        and period.pool.has_room_beside(sample)
    ]


def _steps_of_full_batches(period: Period) -> set[int]:
    """A batch that stopped forming with tokens to spare filled the pool, which stays so until one leaves."""
    budget, full, size = period.settings.max_num_tokens, set(), 0
    if budget is None or not period.is_long:
        return set()
    block = period.settings.tokens_per_block or 1
    spare_needed = block if period.settings.chunked_prefill else period.server.longest_prompt_tokens
    for sample in period.busy:
        if sample.context_requests:
            stopped_early = period.holds_back(sample) and budget - (sample.tokens or 0) >= spare_needed
            size = sample.scheduled if stopped_early else 0
        elif sample.scheduled == size:
            full.add(id(sample))
    return full


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, stated = typical(samples), period.settings.policy is not None
    evidence = [_stated(period) if stated else "no step mixes a new prompt with running requests"]
    evidence.append(f"{sample.waiting:,} wait until the running batch has drained")
    if period.most_scheduled > sample.scheduled:
        evidence.append(f"there is room for more: other steps ran {period.most_scheduled:,}")
    knob = period.dialect.in_flight
    assert knob
    return Verdict(
        cause=Cause.STATIC_BATCHING,
        confidence=direct(period) if stated else Confidence.LIKELY,
        summary=scheduled_of_active(sample),
        evidence=evidence,
        knob=knob.name,
        fix=knob.advise(),
        change=knob.change(),
        confirm=f"prompts join running batches, and {period.dialect.scheduled_field} stays near "
        f"{sample.active:,}",
        samples=samples,
    )


def check_stated(period: Period) -> Verdict | None:
    """A few lines, or a log with a line for each whole batch, cannot show the draining. The setting does."""
    shows_steps = period.is_long and any(sample.generating for sample in period.samples)
    log, found = period.server.log, ceiling(period)
    shows_queue = log.counts_queue and not log.partial and len(period.samples) >= _ENOUGH_SNAPSHOTS
    if found is None or shows_steps or (shows_queue and not period.has_steps):
        return None
    if not period.samples or period.settings.max_batch_size == 1:
        return None
    if period.pool.is_full and period.held:
        return None
    found.verdict.confidence = inferred(period)
    return found.verdict


def rule_out(period: Period) -> str | None:
    if period.dialect.in_flight is None or period.batches_are_static:
        return None
    if period.server.mixes_prefill_and_decode and period.has_steps:
        return "static batching: prompts join running batches"
    return f"static batching: the policy is {period.settings.policy}" if period.settings.policy else None


def ceiling(period: Period) -> Ceiling | None:
    knob = period.dialect.in_flight
    if period.settings.policy is not Policy.STATIC_BATCH or knob is None:
        return None
    summary = "a request that arrives waits until the running batch has drained"
    verdict = from_setting(
        period, "policy", Cause.STATIC_BATCHING, summary, knob.name, knob.advise(), knob.change()
    )
    verdict.evidence, verdict.confirm = [_stated(period)], "prompts join running batches"
    return Ceiling(requests=None, verdict=verdict, binds=period.demand != 1)


def _stated(period: Period) -> str:
    return f"the server runs static batches{period.settings.whence('policy')}"
