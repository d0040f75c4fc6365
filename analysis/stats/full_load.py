"""The stretch of a level between its ramp-up and its drain."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from batchscope.analysis.stats.tally import Columns, Floats, Mask
from batchscope.records.load import Plan

_RAMP_PERCENTILE = 95  # of the requests' times in the server
_FEWEST_ARRIVALS = 5
_LEAST_ARRIVALS_SHARE = 0.25


@dataclass(frozen=True)
class Interval:
    start_s: float
    end_s: float

    @classmethod
    def around(cls, requests: Columns) -> Self:
        return cls(float(requests.start_s.min()), float(requests.end_s.max()))

    @property
    def seconds(self) -> float:
        return max(self.end_s - self.start_s, 1e-6)

    def mean_count(self, from_s: Floats, to_s: Floats, weights: Floats | float = 1.0) -> float:
        """How many of these spans were open at once, on average."""
        overlaps_s = np.minimum(to_s, self.end_s) - np.maximum(from_s, self.start_s)
        return float((overlaps_s * weights)[overlaps_s > 0].sum()) / self.seconds


def full_load(every: Columns, plan: Plan, served_s: Floats) -> tuple[Interval, Mask]:
    """The window, and the requests that started in it. With no such stretch, the whole level and none."""
    starts_s = every.start_s
    if plan.concurrency:
        _, clients = np.unique(every.client, return_inverse=True)
        first_starts, last_ends = np.full(clients.max() + 1, np.inf), np.zeros(clients.max() + 1)
        np.minimum.at(first_starts, clients, starts_s)
        np.maximum.at(last_ends, clients, every.end_s + every.think_s)
        last_ends = np.minimum(last_ends, every.end_s.max())
        start_s, end_s = float(first_starts.max()), float(last_ends.min())
    else:
        # Both edges are arrivals, so that even ones fill it exactly.
        ramp_s = np.percentile(served_s, _RAMP_PERCENTILE) if served_s.size else 0
        end_s = float(starts_s.max())
        start_s = float(starts_s[starts_s >= starts_s.min() + ramp_s].min(initial=end_s))
    if end_s <= start_s:
        return Interval.around(every), np.zeros(len(starts_s), bool)
    return Interval(start_s, end_s), ((starts_s > start_s) | (plan.concurrency == 1)) & (starts_s <= end_s)


def is_steady_state(every: Columns, in_full: Mask, plan: Plan) -> bool:
    fewest = (
        plan.concurrency / 2
        if plan.concurrency
        else max(_FEWEST_ARRIVALS, _LEAST_ARRIVALS_SHARE * len(in_full))
    )
    return bool((in_full & every.done).any()) and int(in_full.sum()) >= fewest
