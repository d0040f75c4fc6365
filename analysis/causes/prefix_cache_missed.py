"""Prefixes that could be reused are computed again.

A low hit rate is a fault only if prompts share prefixes: the load says so, or the cache once served them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from batchscope.analysis.causes.base import (
    MAJOR,
    NOTABLE,
    Assessment,
    Branch,
    Fix,
    Missing,
    RuledOut,
    TimeLost,
    cause,
)
from batchscope.analysis.causes.cache_misses import Misses
from batchscope.analysis.causes.curves import beaten_by_another_curve, switched
from batchscope.analysis.causes.kv_advice import enlarge
from batchscope.analysis.causes.kv_pool import OF_THE_POOL, pool_of
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.analysis.servers import SERVERS
from batchscope.perf.demand import Demand
from batchscope.records.finding import Cause, Confidence
from batchscope.records.server_log import EventKind

_TURNED_ON = switched(r"prefix|radix|\bapc\b|prompt.?cach", on=True)
_UNCHANGED = "keep the start of each prompt the same, with no time or id in it"
_ROOM = 1.25  # a level sees only some of the lengths and pauses that there are
_ROUND_TOKENS = 1000
_STICKY = "route each conversation to one replica, by its prefix or its session's id"
_CONFIRM = "the cache's hit rate rises, and TTFT falls"


@cause(Cause.PREFIX_CACHE_MISSED, Branch.WASTED_WORK)
def assess(window: Window) -> Assessment | None:
    settings, server, hit_rate = window.settings, window.server, steps.hit_rate(window.samples)
    if redone := window.events_of(EventKind.PROMPT_REDONE):
        return Assessment(
            TimeLost(None),
            "the server computes whole prompts again, though it had their start",
            ["a model with sliding windows or recurrent layers resumes only from a checkpoint, and had none"],
            Fix.of(server.keep_prefixes or server.prefix_cache_on),
            "the warnings stop, and TTFT falls",
            Confidence.LIKELY,
        ).reported(window, redone)
    if found := beaten_by_another_curve(
        window, _TURNED_ON, "with the prefix cache", Fix.of(server.prefix_cache_on)
    ):
        return found
    prefill = _prefill_share(window)
    if misses := Misses.of(window):
        return _of_conversations(misses, prefill)
    if window.level and window.level.conversations:
        return None
    shared, source = _shared_share(window, prefill)
    if settings.prefix_cache is False:
        return _turned_off(window, shared, source, prefill)
    if not shared or hit_rate is None:
        return None
    lost = prefill and prefill * (shared - hit_rate) / (1 - min(hit_rate, NEAR))
    if hit_rate >= shared / 2 or (lost is not None and lost < NOTABLE):
        return Assessment(RuledOut(f"the prefix cache: it serves {hit_rate:.0%} of the prompts' tokens"))
    fix = _why_it_misses(window)
    return Assessment(
        TimeLost(lost),
        f"the prefix cache serves {hit_rate:.0%} of the prompts' tokens, where it could serve {shared:.0%}",
        [source],
        replace(fix, demand=_with_hits(shared, hit_rate), lifts_batch=False),
        _CONFIRM,
        Confidence.LIKELY if settings.shared_tokens else Confidence.POSSIBLE,
    )


def _of_conversations(misses: Misses, prefill: float | None) -> Assessment:
    window, reasons, computed = misses.window, misses.reasons, max(1e-6, 1 - misses.hit_rate)
    regained = reasons._replace(
        cache_off=max(0.0, reasons.cache_off - misses.evicted(window.engines)),
        changed=reasons.changed - misses.replies,
    )
    missed = misses.gap - misses.replies
    ttft_ms, latency_ms = misses.level.ttft_ms.mean, misses.level.latency_ms.mean
    if prefill is not None and ttft_ms and latency_ms:  # users wait for prompts on an idle device too
        prefill = max(prefill, ttft_ms / latency_ms)
    lost = prefill and prefill * missed / computed
    if missed < NOTABLE * computed or (lost is not None and lost < NOTABLE):
        return Assessment(RuledOut(f"the prefix cache: it {misses.served}"))
    hit_rate = misses.hit_rate + max(regained)
    cached = partial(replace, hit_rate=hit_rate, shared_tokens=misses.conversations.shared_tokens)
    evidence = [
        f"the server computes {computed / max(1e-3, 1 - misses.ceiling):,.1f} times the tokens that are new"
    ]
    is_off, is_sure = window.settings.prefix_cache is False, not misses.is_inferred
    if reasons.cache_off:
        why, fix, is_sure = (
            "is off" if is_off else "seems to be off",
            Fix.of(window.server.prefix_cache_on),
            is_off,
        )
        evidence += [f"the prefix cache is off{window.settings.source_of('prefix_cache')}"] * is_off
    elif regained.eviction == max(regained):
        why, fix = "evicts conversations between their turns", _keeping(misses)
        cached = partial(cached, hits_by_pool=misses.hits_by_pool())
    elif regained.routing == max(regained):
        router = window.replica.log.router
        knob = router and SERVERS[router.server].route_by_prefix(router.policy)
        why, fix = "misses turns that go to another replica", Fix.of(knob) if knob else Fix(_STICKY)
    else:
        why = "gets prompts whose earlier turns have changed"
        fix = Fix(f"{_UNCHANGED}. A gateway or a chat template may rewrite them")
    if not (is_sure or reasons.cache_off):
        evidence.append(
            "the pool's size would make the reason sure: give each replica's --metrics-url or --server-log"
        )
    return Assessment(
        TimeLost(lost),
        f"the prefix cache {why}: it {misses.served}",
        evidence,
        replace(fix, demand=cached),
        _CONFIRM,
        Confidence.CERTAIN if is_off else Confidence.LIKELY if is_sure else Confidence.POSSIBLE,
        "prefix_cache" if is_off else None,
    )


def _keeping(misses: Misses) -> Fix:
    """Room for every live conversation."""
    window, talks = misses.window, misses.conversations
    if window.server.has_slots:
        return Fix.of(window.server.max_batch_size, math.ceil(talks.live / window.engines))
    needed = _ROOM * max(misses.needed_tokens, misses.room_tokens or 0) + talks.shared_tokens
    tokens = _ROUND_TOKENS * math.ceil(needed / _ROUND_TOKENS)
    fix = enlarge(pool_of(window), tokens)
    return replace(
        fix,
        also_lifts=OF_THE_POOL,
        advice=f"to keep these conversations, a pool needs about {tokens:,} tokens: {fix.advice}",
    )


def _why_it_misses(window: Window) -> Fix:
    """Routing scatters prefixes, a busy pool evicts them, and otherwise the prompts must have changed."""
    pool, unchanged = pool_of(window), _UNCHANGED
    if window.beside:
        return Fix(f"{_STICKY}; and {unchanged}")
    if window.server.has_slots or (pool.peak and pool.usage < MAJOR):
        return Fix(unchanged)
    fix = enlarge(pool)
    return replace(fix, advice=f"so that prefixes stay cached, {fix.advice}; and {unchanged}")


def _turned_off(
    window: Window, shared: float | None, source: str, prefill: float | None
) -> Assessment | None:
    settings = window.settings
    evidence = [f"the prefix cache is off{settings.source_of('prefix_cache')}"]
    evidence += [f"prompts take about {prefill:.0%} of the device's time"] if prefill else []
    is_shared = bool(shared or settings.shares_prefixes)
    if settings.shares_prefixes is False and not shared:
        return Assessment(RuledOut("the prefix cache: it is off, but these prompts share nothing"))
    if not is_shared and (prefill or 0) < 0.5:
        return Assessment(Missing("if prompts share a prefix, as the cache is off"))
    if shared and prefill is not None and shared * prefill < NOTABLE:
        return None
    return Assessment(
        TimeLost(prefill and prefill * (shared or 0.5)),
        "prompts share a prefix, and each computes it again"
        if is_shared
        else "prompts fill the device, and none of them is cached",
        [*evidence, source or "this is a fault only if the prompts share prefixes, which nothing here shows"],
        Fix.of(
            window.server.prefix_cache_on,
            demand=_with_hits(shared, 0) if shared else None,
            needs=(
                "the length of the shared prefix: sweep with --prefix-tokens, or give the load tool's command"
            ),
        ),
        _CONFIRM,
        Confidence.LIKELY if is_shared else Confidence.POSSIBLE,
        "prefix_cache",
    )


def _shared_share(window: Window, prefill: float | None) -> tuple[float | None, str]:
    """Of a prompt's tokens, and how that is known."""
    settings, level = window.settings, window.level
    prompt = level.mean_input_tokens if level else None
    if tokens := settings.shared_tokens:
        prompt = prompt or tokens + (settings.prompt_tokens or tokens)
        source = f"{tokens:,} tokens of each prompt are shared{settings.source_of('shared_tokens')}"
        return min(0.99, tokens / prompt), source
    lighter = window.context.series.lighter if window.context.series else []
    if best := max((point.gauges.get("hit_rate", 0) for point in lighter), default=0):
        return best, f"the table has {best:.0%} at a lighter load"
    if settings.shares_prefixes:  # by how much is not said, and half is the least that is worth such a load
        repeats = f"the load repeats its prefixes{settings.source_of('shares_prefixes')}"
        return None if settings.prefix_cache is False else 0.5, repeats
    samples = window.samples if settings.shares_prefixes is None else []
    # A cache that is warming up has its best rate at the end.
    best = window.replica.best_hit_rate_until(samples[len(samples) // 2].line if samples else 0)
    # With room in the pool, a fall may only be other traffic. It is named if prompts then slow the rest.
    is_felt = pool_of(window).usage >= 0.5 or (prefill or 0) >= MAJOR
    return (best, f"it served {best:.0%} earlier") if best >= 0.5 and is_felt else (None, "")


def _prefill_share(window: Window) -> float | None:
    """Of the device's time. The fixed part of a step is spent in any case."""
    fixed, prompts = steps.fixed_cost(window), steps.prompt_share(window.samples)
    if fixed is None or prompts is None or window.replica.log.partial:
        return None
    return (1 - fixed.share) * prompts


def _with_hits(shared: float, now: float) -> Callable[[Demand], Demand]:
    def cached(before: Demand) -> Demand:
        hit_rate = shared if before.hit_rate or not now else (shared - now) / (1 - now)
        return replace(before, hit_rate=hit_rate, shared_tokens=hit_rate * before.prompt.mean)

    return cached
