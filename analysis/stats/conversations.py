"""A level's figures by turn, and how much of its prompts a cache served or could have served."""

import numpy as np
from numpy.typing import NDArray

from batchscope.analysis.stats import statistics
from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.tally import Columns, Floats
from batchscope.records.load import Conversations, TurnFigures

_SAMPLED_TOKENS, _QUANTILES = 400, 21
_TEMPLATE_TOKENS = 16  # around a message
_LARGEST_BLOCK_TOKENS = 256  # a larger divisor of the counts means that they are all alike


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
    groups = np.ceil(np.log2(timed.turn))  # 1, 2, 3 to 4, 5 to 8...
    is_counted = not np.isnan(timed.cached_tokens).all()
    replies, turns = _partly_missed(timed) if is_counted else (None, None)
    return Conversations(
        count=len(numbers),
        live=round(window.mean_count(starts_s, ends_s), 1),
        turns=[_of_turns(timed.take(groups == group), is_counted) for group in np.unique(groups)],
        mean_think_s=round(float(np.minimum(every.think_s, window.seconds).mean()), 4),
        shared_tokens=round(float(timed.shared_tokens.sum()) / max(1, len(groups)), 1),
        cache_tokens=_cache_tokens(every.take(every.done), admitted_s),
        missed_replies=replies,
        missed_turns=turns,
    )


def _previous(done: Columns) -> NDArray[np.intp]:
    """The place of each request's turn before, or -1."""
    order = np.lexsort((done.turn, done.conversation))
    previous = np.full(len(order), -1)
    follows = np.diff(done.conversation[order]) == 0
    previous[order[1:][follows]] = order[:-1][follows]
    return previous


def _cache_tokens(done: Columns, admitted_s: Floats) -> list[int]:
    """A cache drops what was used longest ago, from its end. So it keeps a token if it has room for those
    before it, and for all that other conversations used meanwhile.
    """
    previous = _previous(done)
    has_previous = previous >= 0
    histories = np.maximum(np.nan_to_num(done.reusable_tokens) - done.shared_tokens, 0) * has_previous
    if not histories.any():
        return []
    sizes = done.prompt_tokens + done.tokens - done.shared_tokens
    replaced_s = np.full(len(previous), np.inf)
    replaced_s[previous[has_previous]] = admitted_s[has_previous]
    ends = np.cumsum(histories)
    places = (np.arange(_SAMPLED_TOKENS) + np.random.default_rng(0).random(_SAMPLED_TOKENS)) / _SAMPLED_TOKENS
    turns = np.searchsorted(ends, places * ends[-1], "right")
    needs = places * ends[-1] - (ends - histories)[turns]
    for turn in np.unique(turns):
        now_s, left_s = admitted_s[turn], done.end_s[previous[turn]]
        needs[turns == turn] += sizes[
            (admitted_s < now_s) & (replaced_s >= now_s) & (done.end_s > left_s)
        ].sum()
    return [round(each) for each in np.quantile(needs, np.linspace(0, 1, _QUANTILES)).tolist()]


def _partly_missed(timed: Columns) -> tuple[float | None, float | None]:
    cached, previous = np.nan_to_num(timed.cached_tokens), _previous(timed)
    slack = np.gcd.reduce(cached.astype(np.int64)) + _TEMPLATE_TOKENS  # only whole blocks are kept
    missed = np.maximum(np.nan_to_num(timed.reusable_tokens) - cached, 0)
    replies = np.where(previous >= 0, timed.tokens[previous], timed.tokens.mean()) * (timed.turn > 1)
    is_reply = missed <= replies + min(slack, _LARGEST_BLOCK_TOKENS)
    # A prompt that changes at one place is found up to there at every turn.
    has_moved = (previous >= 0) & (timed.turn > 2) & (cached != cached[previous])
    is_older = ~is_reply & has_moved & (cached > timed.shared_tokens + _TEMPLATE_TOKENS)
    return share_of_prompts(missed * is_reply, timed), share_of_prompts(missed * is_older, timed)


def _of_turns(some: Columns, is_counted: bool) -> TurnFigures:
    ttft_ms, latency_ms = some.waits_ms()
    return TurnFigures(
        first_turn=int(some.turn.min()),
        last_turn=int(some.turn.max()),
        completed=len(latency_ms),
        mean_input_tokens=round(float(some.prompt_tokens.mean()), 1),
        prefix_hit_rate=(share_of_prompts(some.cached_tokens, some) or 0.0) if is_counted else None,
        prefix_hit_ceiling=share_of_prompts(some.reusable_tokens, some),
        ttft_ms=statistics.describe(ttft_ms[np.isfinite(ttft_ms)]),
        latency_ms=statistics.describe(latency_ms),
    )
