"""kv_pool_exhausted: requests wait because the KV pool is too small, whatever share of it reads as used.

A no-evict policy holds room for output that is not yet written, and logs that room as free. So this rule
does not wait for a full pool: it takes the steps that no other limit explains, if the pool is tight
or capped.
"""

import math

from batchscope.analysis.period import Period, PoolPeak
from batchscope.analysis.rules.base import Verdict, counted, scheduled_of_active
from batchscope.analysis.servers import Knob
from batchscope.records.choices import Policy
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_DWINDLED = 0.8


def explains(period: Period, sample: Sample) -> bool:
    peak = period.pool_peak
    if peak is None or not period.holds_back(sample):
        return False
    if sample.paused or period.pool_is_full:
        return True
    # The pool has been seen to hold many more requests and blocks, and no promises are logged to explain it.
    dwindled = (
        sample.kv_blocks_reserved is None
        and sample.scheduled < _DWINDLED * period.most_scheduled
        and (sample.kv_blocks_used or 0) < _DWINDLED * peak.used
    )
    return (period.pool_is_tight or period.pool_is_capped) and not dwindled


def describe(period: Period, sample: Sample) -> Verdict:
    peak = period.pool_peak
    assert peak
    knob, fix = advise_larger_pool(period)
    evidence = [describe_pool(period)]
    if period.num_pauses or period.settings.policy is Policy.MAX_UTILIZATION or sample.kv_blocks_used is None:
        evidence.append(f"up to {peak.used:,} blocks ({peak.used / peak.total:.0%}) were in use")
        # Nothing is reserved, so the log shows only how far requests had grown, not how far they will.
        bound = "at least"
        blocks_each = max((s.kv_blocks_used or 0) / s.scheduled for s in period.samples if s.scheduled)
    else:
        evidence.append(describe_use(sample, peak.total))
        bound, blocks_each = "about", _promised_blocks_each(period, sample, peak, evidence)
    needed = math.ceil(sample.active * round(blocks_each, 1))
    block = period.settings.tokens_per_block
    evidence.append(
        f"to run all {sample.active:,} takes {bound} {sample.active:,} x {round(blocks_each, 1):,g} = "
        f"{needed:,} blocks" + (f" ({needed * block:,} tokens)" if block else "")
    )
    confidence = Confidence.CERTAIN if period.is_long and period.pool_is_full else Confidence.LIKELY
    if not period.pool_is_tight and sample.kv_blocks_reserved is None:
        confidence = Confidence.POSSIBLE
        budget = period.dialect.max_num_tokens.name
        evidence.append(
            f"so little is written that unchunked prompts as long as {budget} would look the same"
        )
    return Verdict(
        cause=Cause.KV_POOL_EXHAUSTED,
        confidence=confidence,
        summary=scheduled_of_active(sample),
        evidence=evidence,
        knob=knob.name,
        fix=fix,
        confirm=f"{period.dialect.pool_field} rises above {counted(peak.total, 'block')}, and "
        f"{period.dialect.scheduled_field} above {sample.scheduled:,}",
    )


def rule_out(period: Period) -> str | None:
    peak = period.pool_peak
    if peak is None or period.pool_is_tight or (period.pool_is_capped and period.held):
        return None
    if any(not period.pool_has_room_beside(sample) for sample in period.held):
        return None
    return f"the KV pool's size: at most {peak.used:,} of {peak.total:,} blocks were in use"


def describe_pool(period: Period) -> str:
    settings = period.settings
    blocks, block, uncapped = settings.kv_blocks or 0, settings.tokens_per_block, settings.kv_blocks_uncapped
    text = f"the KV pool is {counted(blocks, 'block')}"
    if block:
        text += f" x {block} tokens = {blocks * block:,} tokens"
        if uncapped and uncapped > blocks:
            text += f", set by {period.dialect.kv_cap.name}; memory has room for {uncapped * block:,}"
    return text


def advise_larger_pool(period: Period) -> tuple[Knob, str]:
    cap, fraction = period.dialect.kv_cap, period.dialect.kv_fraction
    knob = cap if period.pool_is_capped else fraction
    if period.settings.kv_blocks_uncapped:  # the log says which of the two sized the pool
        return knob, knob.advise()
    if period.pool_is_capped:
        return knob, f"{knob.advise()}; if it is not set, raise {fraction.name}"
    return knob, f"{knob.advise()}; if {cap.name} is set, remove it first, as the smaller one wins"


def describe_use(sample: Sample, total: int) -> str:
    used = sample.kv_blocks_used or 0
    text = f"{used:,} blocks ({used / total:.0%}) are in use"
    if used == total:
        return text
    if reserved := sample.kv_blocks_reserved:
        left = total - used - reserved
        return f"{text} and {reserved:,} more are promised to output not yet written, leaving {left:,}"
    if sample.kv_blocks_reserved is None:
        return (
            f"{text}, but a no-evict policy also holds room for output not yet written, and logs it as free"
        )
    return text


def _promised_blocks_each(period: Period, sample: Sample, peak: PoolPeak, evidence: list[str]) -> float:
    if sample.kv_blocks_claimed is not None:
        return sample.kv_blocks_claimed / sample.scheduled
    # If s equal requests of R blocks fit and s + 1 do not, then s x R <= pool < (s + 1) x R.
    least, most = peak.total // (sample.scheduled + 1) + 1, peak.total // sample.scheduled
    if least > most or period.most_scheduled > sample.scheduled:  # the requests are not equal
        return peak.total / sample.scheduled
    span = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    evidence.append(
        f"{sample.scheduled:,} fit and {sample.scheduled + 1:,} do not if each request claims {span} blocks "
        "for its prompt + max_tokens (inferred, for equal requests)"
    )
    return most
