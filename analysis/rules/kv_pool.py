"""kv_pool_exhausted: requests wait because the KV pool is too small, whatever share of it reads as used.

A no-evict policy holds room for output that is not yet written, and logs that room as free. So there this
rule does not wait for a full pool: it takes the steps that no other limit explains, if the pool is tight
or small.
"""

import math

from batchscope.analysis.knobs import Knob
from batchscope.analysis.period import Period, typical
from batchscope.analysis.pool import share_each
from batchscope.analysis.rules.base import Ceiling, Verdict, counted, from_setting, scheduled_of_active
from batchscope.records.finding import Cause, Change, Confidence
from batchscope.records.server_log import EventKind, Sample

_DWINDLED = 0.8
_BRIMMING = 0.95
_HIGHEST_FRACTION = 0.95
_REFILLING = 0.6  # usage dips to this between evictions, or as a large request leaves
_SHORT_REQUEST_TOKENS = 512
_HUGE_BUDGET = 32_768
_RECURRING_SHARE = 0.25
_GENEROUS_OUTPUT_TOKENS = 2048


def claim(period: Period, samples: list[Sample]) -> list[Sample]:
    pool = period.pool
    if not period.counts_waiting:
        return [s for s in samples if (s.kv_usage or 0) >= _BRIMMING and period.may_hide_a_queue(s)]
    held = [sample for sample in samples if period.holds_back(sample)]
    if pool.peak is None:
        ran_out = period.num_evictions or period.events_of(EventKind.POOL_FULL)
        return held if ran_out or (period.server.reserves and pool.is_small) else []
    if period.server.reserves:
        if pool.is_full:
            return held
        return [s for s in held if (pool.is_tight or pool.is_small) and not _has_dwindled(period, s)]
    if period.has_steps and period.settings.max_num_tokens and period.settings.chunked_prefill:
        return held  # nothing else is left
    recurs = period.num_evictions or sum(map(pool.is_full_at, held)) >= max(1, _RECURRING_SHARE * len(held))
    return [s for s in held if s.paused or pool.is_full_at(s) or (recurs and (s.kv_usage or 0) >= _REFILLING)]


def _has_dwindled(period: Period, sample: Sample) -> bool:
    """The pool has held many more requests and tokens, and no logged promises explain why it does not."""
    if sample.kv_reserved is not None or (period.settings.max_num_tokens and period.settings.chunked_prefill):
        return False
    fewer = sample.scheduled < _DWINDLED * period.most_scheduled
    return fewer and (sample.kv_usage or 0) < _DWINDLED * period.pool.peak_usage


def describe(period: Period, samples: list[Sample]) -> Verdict:
    sample, pool, settings = typical(samples), period.pool, period.settings
    evidence = [text for text in [pool.describe()] if text]
    each, bound = 0.0, "about"
    if pool.peak and (not period.server.reserves or sample.kv_usage is None):
        evidence.append(
            f"KV usage peaks at {pool.describe_share(pool.peak_usage)}, or {pool.peak_each:.1%} for "
            "each request"
        )
        # Nothing is reserved, so the log shows only how far requests had grown, not how far they will.
        each, bound = max(map(share_each, samples)), "at least"
    elif pool.peak:
        evidence.append(describe_use(period, sample))
        each = _promised_share_each(period, sample, evidence)
    needed = None
    if each and sample.waiting:
        needed = _describe_need(period, sample.active, each, bound, evidence)
    if settings.max_num_tokens and settings.max_num_tokens > _HUGE_BUDGET and not pool.is_capped:
        budget = f"{period.dialect.max_num_tokens.name} of {settings.max_num_tokens:,}"
        evidence.append(f"the memory for a {budget}{settings.whence('max_num_tokens')} comes out of the pool")
    confidence = Confidence.CERTAIN if period.is_long and pool.is_full else Confidence.LIKELY
    if sample.waiting is None:
        confidence = Confidence.POSSIBLE
        evidence.append("this source does not count waiting requests")
    elif pool.peak and not pool.is_tight and sample.kv_reserved is None and not settings.chunked_prefill:
        confidence = Confidence.POSSIBLE
        budget = period.dialect.max_num_tokens.name
        evidence.append(
            f"so little is written that unchunked prompts as long as {budget} would look the same"
        )
    if period.num_evictions:
        evidence.append(f"{counted(period.num_evictions, 'eviction')} also show that it ran out")
    knob, fix, change = advise_larger_pool(period, needed)
    return Verdict(
        cause=Cause.KV_POOL_EXHAUSTED,
        confidence=confidence,
        summary=scheduled_of_active(sample),
        evidence=evidence,
        knob=knob.name,
        value=needed if knob is period.dialect.kv_cap and not settings.kv_block_cap else None,
        fix=fix,
        change=change,
        confirm=f"{period.dialect.pool_field} rises, and {period.dialect.scheduled_field} passes "
        f"{sample.scheduled:,}",
        samples=samples,
    )


def check_warnings(period: Period) -> Verdict | None:
    """The server says itself that the pool ran out. A total since its start says nothing of this period."""
    events = period.events_of(EventKind.POOL_FULL)
    if not period.is_long:
        events += [event for event in period.events_of(EventKind.EVICTED) if event.finished is None]
    if not events:
        return None
    knob, fix, change = advise_larger_pool(period)
    total = sum(event.count for event in events)
    evidence = [text for text in [period.pool.describe()] if text]
    if period.dialect.waits_only_at_cap:
        evidence.append("the smaller batches that it retries with are a symptom, not a batch limit")
    return Verdict(
        cause=Cause.KV_POOL_EXHAUSTED,
        confidence=Confidence.LIKELY,
        summary="the server found no room in its KV pool",
        evidence=evidence or ["the log does not give the pool's size"],
        knob=knob.name,
        fix=fix,
        change=change,
        confirm="the warnings stop",
        at=period.server.place(events[0].line),
        basis=f"{counted(total, 'warning' if events[0].kind is EventKind.POOL_FULL else 'eviction')} seen",
    )


def rule_out(period: Period) -> str | None:
    pool = period.pool
    if pool.peak is None or pool.is_tight or pool.is_full or (pool.is_small and period.held):
        return None
    if period.num_evictions or any(not pool.has_room_beside(sample) for sample in period.held):
        return None
    return f"the KV pool's size: usage peaks at {pool.describe_share(pool.peak_usage)}"


def ceiling(period: Period) -> Ceiling | None:
    pool, settings, demand = period.pool, period.settings, period.demand
    stated = (settings.prompt_tokens or 0) + (settings.output_tokens or 0)
    if pool.peak and pool.peak_usage:
        requests, kind = int(pool.capacity(pool.peak)), "like these"
    elif pool.tokens and (stated or period.dialect.kv_fraction):
        each = stated or min(_SHORT_REQUEST_TOKENS, settings.max_seq_len or _SHORT_REQUEST_TOKENS)
        requests, kind = max(1, pool.tokens // each), f"of {each:,} tokens"
    else:
        return None
    knob, fix, change = advise_larger_pool(period, demand and demand * stated)
    name = "kv_token_cap" if pool.is_capped and settings.kv_token_cap else "kv_tokens"
    summary = f"the KV pool holds at most {counted(requests, 'request')} {kind}"
    verdict = from_setting(period, name, Cause.KV_POOL_EXHAUSTED, summary, knob.name, fix, change)
    verdict.evidence = [text for text in [pool.describe()] if text]
    verdict.confirm = f"{period.dialect.pool_field} rises"
    if demand and stated and knob is period.dialect.kv_cap:
        verdict.value = demand * stated
        verdict.evidence.append(
            f"to run all {demand:,} takes {demand:,} x {stated:,} = {verdict.value:,} tokens"
        )
    output = settings.output_tokens or 0
    generous = output >= max(_GENEROUS_OUTPUT_TOKENS, 3 * (settings.prompt_tokens or 0))
    if period.server.reserves and generous and not pool.is_small and not pool.peak:
        verdict.cause, verdict.knob, verdict.value = Cause.KV_OVER_RESERVED, period.dialect.output_field, None
        verdict.fix = f"have clients ask for fewer than {output:,} tokens if they need fewer, or {fix}"
        verdict.change = None
    if demand:
        binds = requests < demand and (bool(stated) or pool.is_small)
    else:
        binds = pool.is_small and bool(period.dialect.kv_fraction)
    return Ceiling(requests=requests, verdict=verdict, binds=binds)


def advise_larger_pool(period: Period, needed_tokens: int | None = None) -> tuple[Knob, str, Change | None]:
    knob, fix = _larger_pool(period)
    dialect, tokens = period.dialect, period.pool.tokens
    if knob is dialect.kv_cap:
        tokens = max(needed_tokens or 0, 2 * (tokens or 0))
        return knob, fix, knob.change(tokens or None)
    has_room = (period.settings.kv_fraction or 0) < dialect.highest_fraction
    return knob, fix, knob.change(dialect.highest_fraction) if has_room else None


def _larger_pool(period: Period) -> tuple[Knob, str]:
    pool, cap, fraction = period.pool, period.dialect.kv_cap, period.dialect.kv_fraction
    if fraction is None or pool.is_capped:
        return cap, cap.advise()
    share = period.settings.kv_fraction
    now = f" (it is {share:g}, {period.settings.origins['kv_fraction'].describe()})" if share else ""
    larger = (
        f"{fraction.advise().replace(fraction.name, fraction.name + now, 1)}, or {period.dialect.make_room}"
    )
    if share and share >= _HIGHEST_FRACTION:
        larger = f"{period.dialect.make_room}; {fraction.name}{now} can hardly go higher"
    # A server that evicts is seldom given a cap: a small pool there is what its weights left over.
    if pool.is_capped is False or not period.dialect.reserves:
        return fraction, larger
    if pool.is_small:
        return cap, f"{cap.advise()}; if it is not set, raise {fraction.name}"
    return fraction, f"{larger}; if {cap.name} is set, remove it first, as the smaller one wins"


def describe_use(period: Period, sample: Sample) -> str:
    usage, describe_share = sample.kv_usage or 0, period.pool.describe_share
    text = f"KV usage is {describe_share(usage)}"
    if sample.kv_reserved:
        return f"{text}, with another {describe_share(sample.kv_reserved)} promised to output not yet written"
    if sample.kv_reserved is None and usage < _BRIMMING:
        return f"{text}, but the server also holds room for output not yet written, and logs it as free"
    return text


def _promised_share_each(period: Period, sample: Sample, evidence: list[str]) -> float:
    if sample.kv_reserved is not None:
        return ((sample.kv_usage or 0) + sample.kv_reserved) / sample.scheduled
    if not (total := period.settings.kv_blocks):
        return 1 / sample.scheduled
    # If s equal requests of R blocks fit and s + 1 do not, then s x R <= pool < (s + 1) x R.
    least, most = total // (sample.scheduled + 1) + 1, total // sample.scheduled
    if least > most or period.most_scheduled > sample.scheduled:  # the requests are not equal
        return 1 / sample.scheduled
    span = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    evidence.append(
        f"{sample.scheduled:,} fit and {sample.scheduled + 1:,} do not if each request claims {span} blocks "
        "for its prompt + max_tokens (inferred, for equal requests)"
    )
    return most / total


def _describe_need(period: Period, active: int, each: float, bound: str, evidence: list[str]) -> int | None:
    """Gives the tokens that all the requests would take, if the pool's size is known."""
    text = f"to run all {active:,} takes {bound}"
    blocks, block = period.settings.kv_blocks, period.settings.tokens_per_block
    if blocks and block:
        blocks_each = round(each * blocks, 1)
        needed = math.ceil(active * blocks_each)
        evidence.append(
            f"{text} {active:,} x {blocks_each:,g} = {needed:,} blocks ({needed * block:,} tokens)"
        )
        return needed * block
    tokens = period.pool.tokens and math.ceil(active * each * period.pool.tokens)
    evidence.append(
        f"{text} {active * each:,.1f} times this pool" + (f" ({tokens:,} tokens)" if tokens else "")
    )
    return tokens
