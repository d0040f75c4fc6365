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
from batchscope.analysis.causes.curves import beaten_by_another_curve, switched
from batchscope.analysis.causes.kv_advice import enlarge
from batchscope.analysis.causes.kv_pool import pool_of
from batchscope.analysis.evidence import steps
from batchscope.analysis.evidence.window import NEAR, Window
from batchscope.perf.demand import Demand
from batchscope.records.finding import Cause, Confidence
from batchscope.records.load import Level
from batchscope.records.server_log import EventKind

_TURNED_ON = switched(r"prefix|radix|\bapc\b|prompt.?cach", on=True)
_UNCHANGED = "keep the start of each prompt the same, with no time or id in it"
_USUAL_BLOCK_TOKENS = 32
_ROOM = 1.5  # conversations differ in length, and those that have ended stay in the cache too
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
    shared, source = _shared_share(window, prefill)
    if settings.prefix_cache is False:
        return _turned_off(window, shared, source, prefill)
    if (level := window.level) and level.conversations and shared:
        is_counted = level.prefix_hit_rate is not None or hit_rate is not None
        return _of_conversations(window, level, shared, prefill) if is_counted else None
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


def _of_conversations(window: Window, level: Level, ceiling: float, prefill: float | None) -> Assessment:
    """A template may write the last reply anew, and a cache keeps whole blocks, so those may well miss."""
    assert level.conversations
    settings, pool, hit_rate = window.settings, pool_of(window), steps.hit_rate_under(window, level)
    prompt, output = level.mean_input_tokens or 1, level.output_tokens / level.completed
    live, own_tokens = level.conversations.live, max(1.0, prompt + output - (settings.shared_tokens or 0))
    held = pool.tokens and window.engines * (pool.tokens - (settings.shared_tokens or 0)) / own_tokens
    served = f"serves {hit_rate:.0%} of the prompts' tokens, where it could serve {ceiling:.0%}"
    cliff = (
        [f"the KV pool holds about {held:,.0f} such conversations, and {live:,.0f} were live"] if held else []
    )
    missed = ceiling - hit_rate - (output + (settings.tokens_per_block or _USUAL_BLOCK_TOKENS)) / prompt
    lost = prefill and prefill * (ceiling - hit_rate) / max(1e-6, 1 - hit_rate)
    if missed < NOTABLE * (1 - hit_rate) or (lost is not None and lost < NOTABLE):
        return Assessment(RuledOut("; ".join([f"the prefix cache: it {served}", *cliff])))
    times = (1 - hit_rate) / max(1e-3, 1 - ceiling)
    is_full = bool(held and live > NEAR**2 * held)
    if is_full or (not held and window.engines == 1 and hit_rate and not window.server.has_slots):
        fix = enlarge(pool, math.ceil(_ROOM * live * own_tokens / window.engines))
        fix = replace(fix, advice=f"so that conversations stay cached between their turns, {fix.advice}")
    elif window.engines > 1:
        fix = Fix("route each conversation to one replica, by its prefix or its session's id")
    elif not hit_rate and settings.prefix_cache is None:
        fix = Fix.of(window.server.prefix_cache_on)
    else:
        fix = Fix(_UNCHANGED + ". A chat template may rewrite earlier turns")
    return Assessment(
        TimeLost(lost),
        f"the prefix cache {served}",
        [
            *cliff,
            f"the server computes {times:,.1f} times the tokens that are new",
        ],
        replace(fix, demand=_with_turns_cached(ceiling), lifts_batch=False),
        _CONFIRM,
        Confidence.LIKELY if is_full or window.engines > 1 else Confidence.POSSIBLE,
    )


def _with_turns_cached(ceiling: float) -> Callable[[Demand], Demand]:
    return partial(replace, hit_rate=ceiling, has_turns=True)


def _why_it_misses(window: Window) -> Fix:
    """Routing scatters prefixes, a busy pool evicts them, and otherwise the prompts must have changed."""
    pool, unchanged = pool_of(window), _UNCHANGED
    if window.beside:
        return Fix(f"route each conversation to one replica, by its prefix or its session; and {unchanged}")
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
    has_turns = window.level and window.level.conversations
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
            demand=(_with_turns_cached(shared) if has_turns else _with_hits(shared, 0)) if shared else None,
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
    if level and level.conversations and (ceiling := level.prefix_hit_ceiling):
        return ceiling, f"{ceiling:.0%} of the prompts' tokens were sent in earlier turns"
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
    last = window.samples[-1].line if window.samples and settings.shares_prefixes is None else 0
    best = window.replica.best_hit_rate_until(last)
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
