"""kv_over_reserved: the pool is ample, but promised to output that is not being written.

Few logs count the promised room. It is then known by elimination: on a server that reserves, requests wait
although the batch is below its limit, the steps are not full and little of the pool is written.
"""

from batchscope.analysis.period import Period, typical
from batchscope.analysis.rules import kv_pool
from batchscope.analysis.rules.base import Verdict, direct, inferred, power_of_two_from, scheduled_of_active
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import Sample

_LEAST_QUEUE_SHARE = 0.1  # of the batch; fewer in a snapshot may just have arrived
_LONGEST_PROMISE_TOKENS = 1 << 18


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    pool, settings = period.pool, period.settings
    if not period.server.reserves or pool.peak is None:
        return []
    if not period.counts_waiting:
        return _at_longest_promises(period, samples)
    held = [sample for sample in samples if period.holds_back(sample)]
    if any(sample.kv_reserved is not None for sample in held):
        return [sample for sample in held if sample.kv_reserved and not pool.has_room_beside(sample)]
    if not period.has_steps:
        held = [
            sample for sample in held if (sample.waiting or 0) > max(1, _LEAST_QUEUE_SHARE * sample.scheduled)
        ]
    # No request can be promised more than the longest sequence.
    fewest = (pool.tokens or 0) / (settings.max_seq_len or _LONGEST_PROMISE_TOKENS)
    return [s for s in held if s.scheduled + 1 > fewest and not _may_lack_tokens(period, s)]


def _at_longest_promises(period: Period, samples: list[Sample]) -> list[Sample]:
    """The batch is just as large as the pool allows if each request claims the longest sequence."""
    pool, longest = period.pool, period.settings.max_seq_len
    if (
        not pool.tokens
        or not longest
        or pool.is_full
        or not 1 < period.most_scheduled == pool.tokens // longest
    ):
        return []
    return [s for s in samples if s.scheduled == period.most_scheduled and period.may_hide_a_queue(s)]


def _may_lack_tokens(period: Period, sample: Sample) -> bool:
    """A whole prompt would take the step past a round size that no step has passed."""
    server = period.server
    if period.settings.max_num_tokens or not server.longest_prompt_tokens:
        return False
    return sample.generating + server.longest_prompt_tokens > power_of_two_from(server.most_tokens)


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, pool, settings = typical(samples), period.pool, period.settings
    evidence = [text for text in (pool.describe(), kv_pool.describe_use(period, sample)) if text]
    if sample.kv_reserved is None and pool.tokens:
        evidence.append(
            "the pool is all promised if each request claims about "
            f"{pool.tokens // sample.scheduled:,} tokens, "
            f"of which {round((sample.kv_usage or 0) * pool.tokens / sample.scheduled):,} are "
            "written (inferred)"
        )
    if settings.output_tokens:
        evidence.append(
            f"clients ask for {settings.output_tokens:,} tokens{settings.whence('output_tokens')}"
        )
    if sample.kv_reserved is not None:
        confidence = direct(period)
    elif sample.waiting is None:
        confidence = Confidence.POSSIBLE
        evidence.append("this source does not count waiting requests")
    elif settings.max_batch_size and (
        settings.output_tokens or (settings.max_num_tokens and settings.chunked_prefill)
    ):
        confidence = Confidence.LIKELY
    else:
        confidence = Confidence.POSSIBLE if not settings.max_batch_size else inferred(period)
        other = "a prompt too long for what is left of " + period.dialect.max_num_tokens.name
        unknown_cap = f"a limit of {period.most_scheduled:,} in {period.dialect.max_batch_size.name}"
        evidence.append(f"{other if settings.max_batch_size else unknown_cap} would look the same")
    field, policy = period.dialect.output_field, period.dialect.reserve_less
    return Verdict(
        cause=Cause.KV_OVER_RESERVED,
        confidence=confidence,
        summary=scheduled_of_active(sample),
        evidence=evidence,
        knob=field,
        fix=f"have clients send a {field} near the length that they need"
        + (f", or {policy.advise()}" if policy else ""),
        confirm=f"{period.dialect.scheduled_field} passes {period.most_scheduled:,}, and KV usage rises",
        samples=samples,
    )
