"""How to enlarge a KV pool: lift the cap that sizes it, or give it more of the memory."""

import math
from dataclasses import replace
from functools import partial

from batchscope.analysis.causes.base import Fix
from batchscope.analysis.causes.kv_pool import BRIMMING, Pool
from batchscope.perf.deployment import GIB, Deployment


def enlarge(pool: Pool, needed_tokens: int | None = None) -> Fix:
    server, settings = pool.window.server, pool.window.settings
    cap, fraction, share = server.kv_cap, server.kv_fraction, settings.kv_fraction
    may_be_capped = pool.is_capped is None and server.reserves  # one that evicts is seldom given a cap
    if fraction is None or pool.is_capped or (may_be_capped and pool.is_small):
        tokens = max(needed_tokens or 0, 2 * (pool.tokens or 0)) or None
        otherwise = f"; if it is not set, raise {fraction.name}" if fraction and not pool.is_capped else ""
        return Fix(
            cap.advise() + otherwise,
            cap.name,
            None if settings.kv_block_cap else needed_tokens,
            cap.change(tokens),
            deployment=partial(_uncapped, pool, tokens if cap.takes_value else None, needed_tokens),
            lifts_batch=True,
        )
    name = fraction.name or ""
    now = f"{name} (it is {share:g}, {settings.origins['kv_fraction'].describe()})" if share else name
    advice = f"{fraction.advise().replace(name, now, 1)}, or {server.make_room}"
    if may_be_capped:
        advice += f"; if {cap.name} is set, remove it first, as the smaller one wins"
    if not share or share < server.highest_fraction:
        change = fraction.change(server.highest_fraction)
        return Fix(advice, name, None, change, partial(_with_highest_fraction, pool), lifts_batch=True)
    if share >= BRIMMING:
        advice = f"{server.make_room}; {now} can hardly go higher"
    return Fix(advice, name, deployment=partial(_uncapped, pool, None, None), lifts_batch=True)


def _with_highest_fraction(pool: Pool, before: Deployment) -> Deployment:
    """One that is not given is taken to be a usual default, a little lower."""
    fraction = pool.window.server.highest_fraction
    added = fraction - (pool.window.settings.kv_fraction or BRIMMING * fraction)
    added_tokens = added * before.card.memory_gib * GIB / before.token_bytes
    return replace(
        before, kv_fraction=fraction, kv_tokens=before.kv_tokens and before.kv_tokens + added_tokens
    )


def _uncapped(pool: Pool, tokens: int | None, needed_tokens: int | None, before: Deployment) -> Deployment:
    settings, now = pool.window.settings, before.kv_tokens or math.inf
    if tokens and pool.tokens:
        return replace(before, kv_tokens=now * tokens / pool.tokens)
    if settings.kv_blocks and settings.kv_blocks_uncapped:
        return replace(before, kv_tokens=now * settings.kv_blocks_uncapped / settings.kv_blocks)
    free_tokens = before.free_bytes / before.token_bytes
    # A capped pool that is larger than our guess of the memory shows only that the guess is wrong.
    return replace(before, kv_tokens=max(2 * now, free_tokens if free_tokens > now else needed_tokens or 0))
