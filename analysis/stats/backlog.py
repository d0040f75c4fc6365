"""Whether an open loop's number in flight has settled.

That number is the rate times the latency. The latency is what is watched, since it is free of the arrivals'
own chance. Only requests that end before the last arrival count: the drain speeds up the others.
"""

import itertools
from enum import Enum, auto

import numpy as np

from batchscope.analysis.stats.tally import Columns

_FLAT = 0.05  # of the latency, from the level's second quarter to its last
_NOTHING_S = 0.01  # a busy client's own timing wanders by as much
_SETTLING_LATENCIES = 6  # a batch that grows towards a steady size needs several
_PLAIN_SHORTFALL = 0.2  # of the requests offered
_FIRST_REQUESTS = 4
_CONGESTED = 3  # times the first requests' latency


class Backlog(Enum):
    STEADY = auto()
    UNCLEAR = auto()  # nothing shows a growth, and a longer level might
    GROWING = auto()
    DIVERGING = auto()  # so fast that no longer level can settle

    @property
    def grows(self) -> bool:
        return self in (Backlog.GROWING, Backlog.DIVERGING)


def judge_backlog(every: Columns, rate: float) -> Backlog:
    done, start_s, end_s = every.take(every.done), every.start_s.min(), every.start_s.max()
    if not len(done.end_s) or done.end_s.min() >= end_s:
        return Backlog.UNCLEAR
    edges_s = np.linspace(done.end_s.min(), end_s, 5)
    quarters = [done.take((a <= done.end_s) & (done.end_s <= b)) for a, b in itertools.pairwise(edges_s)]
    if not all(len(quarter.end_s) for quarter in quarters):
        return Backlog.UNCLEAR
    first, second, third, last = (_latency_s(quarter, done.tokens.mean()) for quarter in quarters)
    flat_s = max(_FLAT * second, _NOTHING_S, _chance_s(quarters[1], quarters[3]))
    earliest = done.take(done.start_s <= np.sort(done.start_s)[:_FIRST_REQUESTS][-1])
    unloaded_s = max(_latency_s(earliest, done.tokens.mean()), _NOTHING_S)
    ended, came = (np.histogram(times_s, edges_s)[0] for times_s in (every.end_s, every.start_s))
    offered, seconds = rate * (end_s - edges_s[2]), end_s - start_s  # the first is in half of that time
    # A chance surplus of arrivals is not the load's doing, and the number in flight wanders by its root.
    shortfall = min(came[2:].sum(), offered) - ended[2:].sum()
    if last - second > flat_s and last > third > first and shortfall > np.sqrt(2 * rate * second):
        is_plain = shortfall > max(_PLAIN_SHORTFALL * offered, 3 * np.sqrt(offered))
        is_long = seconds >= _SETTLING_LATENCIES * unloaded_s
        return Backlog.DIVERGING if is_plain and is_long else Backlog.GROWING
    is_flat = max(second, third, last) - min(second, third, last) <= 2 * flat_s
    has_kept_up = (ended[1:] + ended[:-1]).max() > offered
    if not has_kept_up and last > _CONGESTED * unloaded_s and last > first + flat_s and shortfall > 0:
        return Backlog.GROWING  # by fits and starts, as it does just past the capacity
    # The nearer a server is to its capacity, the more it slows requests and the longer it takes to settle.
    is_long = seconds >= _SETTLING_LATENCIES * last * max(1, last / unloaded_s)
    return Backlog.STEADY if is_long and (is_flat or has_kept_up) else Backlog.UNCLEAR


def _latency_s(requests: Columns, tokens: float) -> float:
    """Of a reply of that many tokens, so that the luck of the lengths does not show."""
    waited_s = np.nan_to_num(requests.first_s - requests.start_s)
    per_token_s = (requests.end_s - requests.start_s - waited_s).sum() / max(1, requests.tokens.sum())
    return float(waited_s.mean() + per_token_s * tokens)


def _chance_s(*parts: Columns) -> float:
    """Twice the error that unlike prompts give the difference of two mean waits."""
    waits_s = (np.nan_to_num(part.first_s - part.start_s) for part in parts)
    # From neighbours' differences, which a trend does not widen.
    return 2 * float(np.sqrt(sum((np.diff(x) ** 2).sum() / 2 / len(x) ** 2 for x in waits_s)))
