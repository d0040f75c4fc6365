"""A level's figures by turn, and how much of its prompts a cache served or could have served."""

import numpy as np

from batchscope.analysis.stats import statistics
from batchscope.analysis.stats.full_load import Interval
from batchscope.analysis.stats.tally import Columns, Floats
from batchscope.records.load import Conversations, TurnFigures


def share_of_prompts(tokens: Floats, done: Columns) -> float | None:
    """Some servers leave out a count of 0, so one that is missing beside others is 0."""
    if np.isnan(tokens).all():
        return None
    return round(float(np.nansum(np.minimum(tokens, done.prompt_tokens)) / done.prompt_tokens.sum()), 4)


def describe_conversations(every: Columns, timed: Columns, window: Interval) -> Conversations | None:
    """`timed` are the completed requests that the level's figures are of."""
    if np.isnan(every.turn).all():
        return None
    numbers, which = np.unique(every.conversation, return_inverse=True)
    starts_s, ends_s = np.full(len(numbers), np.inf), np.zeros(len(numbers))
    np.minimum.at(starts_s, which, every.start_s)
    np.maximum.at(ends_s, which, every.end_s + every.think_s)
    groups = np.ceil(np.log2(timed.turn))  # 1, 2, 3 to 4, 5 to 8...
    is_counted = not np.isnan(timed.cached_tokens).all()
    return Conversations(
        count=len(numbers),
        live=round(window.mean_count(starts_s, ends_s), 1),
        turns=[_of_turns(timed.take(groups == group), is_counted) for group in np.unique(groups)],
    )


def _of_turns(some: Columns, is_counted: bool) -> TurnFigures:
    order = np.argsort(some.start_s)
    ttft_ms, latency_ms = (((to_s - some.start_s) * 1e3)[order] for to_s in (some.first_s, some.end_s))
    return TurnFigures(
        first_turn=int(some.turn.min()),
        last_turn=int(some.turn.max()),
        completed=len(order),
        mean_input_tokens=round(float(some.prompt_tokens.mean()), 1),
        prefix_hit_rate=(share_of_prompts(some.cached_tokens, some) or 0.0) if is_counted else None,
        prefix_hit_ceiling=share_of_prompts(some.reusable_tokens, some),
        ttft_ms=statistics.describe(ttft_ms[np.isfinite(ttft_ms)]),
        latency_ms=statistics.describe(latency_ms),
    )
