"""A level's figures by turn, and how much of its prompts a cache served or could have served."""

import numpy as np
from numpy.typing import NDArray

from batchscope.analysis.stats import statistics
from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.tally import Columns, Floats
from batchscope.records.load import Conversations, TurnFigures

_SAMPLED_TOKENS, _QUANTILES = 400, 21
_TELLING_COUNTS = 4
_TEMPLATE_TOKENS = 16  # around a message
_USUAL_BLOCK_TOKENS, _LARGEST_BLOCK_TOKENS = 64, 2304  # models with recurrent layers have large ones


def share_of_prompts(tokens: Floats, done: Columns) -> float | None:
    """Some servers leave out a count of 0, so one that is missing beside others is 0."""
    if np.isnan(tokens).all():
        return None
    return round(float(np.nansum(np.minimum(tokens, done.prompt_tokens)) / done.prompt_tokens.sum()), 4)


def describe_conversations(
    every: Columns, timed: Columns, admitted_s: Floats, window: Interval
) -> Conversations | None:
    """`timed` are the completed requests that the figures are of. `admitted_s` is of all that completed."""
    if np.isnan(every.turn).all():
        return None
    numbers, which = np.unique(every.conversation, return_inverse=True)
    starts_s, ends_s = np.full(len(numbers), np.inf), np.zeros(len(numbers))
    np.minimum.at(starts_s, which, every.start_s)
    np.maximum.at(ends_s, which, every.end_s + every.think_s)
    done = every.take(every.done)
    is_counted = not np.isnan(timed.cached_tokens).all()
    replies, turns = _partly_missed(timed) if is_counted else (None, None)
    return Conversations(
        count=len(numbers),
        live=round(window.mean_count(starts_s, ends_s), 1),
        turns=[
            _of_turns(done.take(_groups(done) == group), timed.take(_groups(timed) == group), is_counted)
            for group in np.unique(_groups(done))
        ],
        mean_think_s=round(float(np.minimum(every.think_s, window.seconds).mean()), 4),
        shared_tokens=round(float(_common_tokens(timed).sum()) / max(1, len(timed.turn)), 1),
        cache_tokens=_cache_tokens(done, admitted_s),
        missed_replies=replies,
        missed_turns=turns,
    )


def _previous(owners: Floats, times_s: Floats) -> NDArray[np.intp]:
    """For each, the place of its owner's last before it, or -1."""
    order = np.lexsort((times_s, owners))
    previous = np.full(len(order), -1)
    follows = np.diff(owners[order]) == 0
    previous[order[1:][follows]] = order[:-1][follows]
    return previous


def _common_tokens(done: Columns) -> Floats:
    """A beginning that most prompts have is never the least recently used."""
    keys, counts = np.unique(done.shared_key, return_counts=True)
    return done.shared_tokens * np.isin(done.shared_key, keys[2 * counts > counts[keys != 0].sum()])


def _cache_tokens(done: Columns, admitted_s: Floats) -> list[int]:
    """A cache drops what was used longest ago, from its end. So it keeps a token if it has room for those
    before it, and for all that others used meanwhile. A rarer shared beginning counts as a conversation.
    """
    own, rare = done.shared_tokens, done.shared_tokens > _common_tokens(done)
    owners, used_s, left_s, sizes, reused = (
        np.concatenate([of_turns, of_beginnings[rare]])
        for of_turns, of_beginnings in (
            (done.conversation, -1 - done.shared_key),
            (admitted_s, admitted_s),
            (done.end_s, done.end_s + 1e-5),  # a beginning is dropped after what follows it
            (done.prompt_tokens + done.tokens - own, own),
            (np.maximum(np.nan_to_num(done.reusable_tokens) - own, 0), own),
        )
    )
    previous = _previous(owners, used_s)
    has_previous = previous >= 0
    if not (histories := reused * has_previous).any():
        return []
    replaced_s = np.full(len(previous), np.inf)
    replaced_s[previous[has_previous]] = used_s[has_previous]
    ends = np.cumsum(histories)
    places = (np.arange(_SAMPLED_TOKENS) + np.random.default_rng(0).random(_SAMPLED_TOKENS)) / _SAMPLED_TOKENS
    uses = np.searchsorted(ends, places * ends[-1], "right")
    needs = places * ends[-1] - (ends - histories)[uses]
    for use in np.unique(uses):
        is_newer = (used_s < used_s[use]) & (replaced_s >= used_s[use]) & (left_s > left_s[previous[use]])
        needs[uses == use] += sizes[is_newer].sum()
    return [round(each) for each in np.quantile(needs, np.linspace(0, 1, _QUANTILES)).tolist()]


def _partly_missed(timed: Columns) -> tuple[float | None, float | None]:
    cached, previous = np.nan_to_num(timed.cached_tokens), _previous(timed.conversation, timed.start_s)
    has_own = cached > timed.shared_tokens + _TEMPLATE_TOKENS
    # Only whole blocks are kept. A few counts, or those of one shared beginning, do not show their size.
    most = _LARGEST_BLOCK_TOKENS if has_own.sum() >= _TELLING_COUNTS else _USUAL_BLOCK_TOKENS
    block_tokens = min(most, np.gcd.reduce(cached.astype(np.int64)))
    missed = np.maximum(np.nan_to_num(timed.reusable_tokens) - cached, 0)
    replies = np.where(previous >= 0, timed.tokens[previous], timed.tokens.mean()) * (timed.turn > 1)
    is_reply = missed <= replies + block_tokens + _TEMPLATE_TOKENS
    # A prompt that changes at one place is found up to there at every turn.
    has_moved = (previous >= 0) & (timed.turn > 2) & (cached != cached[previous])
    is_older = ~is_reply & has_moved & has_own
    return share_of_prompts(missed * is_reply, timed), share_of_prompts(missed * is_older, timed)


def _groups(some: Columns) -> Floats:
    """Turns 1, 2, 3 to 4, 5 to 8..."""
    return np.ceil(np.log2(some.turn))


def _of_turns(done: Columns, timed: Columns, is_counted: bool) -> TurnFigures:
    """As in a level, counts and lengths are of all, and hits and times of those at full load."""
    ttft_ms, latency_ms = timed.waits_ms()
    has_hits = is_counted and bool(latency_ms.size)
    return TurnFigures(
        first_turn=int(done.turn.min()),
        last_turn=int(done.turn.max()),
        completed=len(done.turn),
        mean_input_tokens=round(float(done.prompt_tokens.mean()), 1),
        prefix_hit_rate=(share_of_prompts(timed.cached_tokens, timed) or 0.0) if has_hits else None,
        prefix_hit_ceiling=share_of_prompts(timed.reusable_tokens, timed),
        ttft_ms=statistics.describe(ttft_ms[np.isfinite(ttft_ms)]),
        latency_ms=statistics.describe(latency_ms),
    )
