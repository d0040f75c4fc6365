"""Figures of servers that were only watched, at the loads that two of them happened to share.

Moments are matched within a tenth in their load, and each such load weighs the same on both sides. A fix
shows as more throughput from as many requests in flight or, where arrivals stay the same, as fewer in flight.
"""

import math
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from batchscope.analysis.evidence.replica import STEADY
from batchscope.analysis.formats.metrics.time_series import Floats
from batchscope.analysis.report.subject import Subject
from batchscope.analysis.stats.curve import Load

IN_FLIGHT, SERVED = "in flight", "tokens/s served"
_MATCHED_BY = {IN_FLIGHT: "in_flight", SERVED: "throughput"}
_CLOSE = 1.1
_FEWEST_MOMENTS = 3
_MOST_LOADS = 3  # of a kind: the highest, each about twice the one before
_AVERAGED, _ENOUGH_AVERAGES = 4, 30  # a count is of an instant, and a rate of the time before it
_Z95 = 1.96

Moments = dict[str, Floats]  # by metric


class Estimate(NamedTuple):
    value: float
    ci95: float


Estimates = dict[Load, dict[str, Estimate]]


def is_watched(subject: Subject) -> bool:
    return not (subject.levels or subject.tables) and bool(subject.overview.fleets)


def matched(one: Subject, other: Subject) -> tuple[Estimates, Estimates]:
    sides, found = (moments_of(one), moments_of(other)), (Estimates(), Estimates())
    for kind, by in _MATCHED_BY.items():
        strata = [np.round(np.log(side[by]) / math.log(_CLOSE)) for side in sides]
        shared, groups = np.intersect1d(strata[0], strata[1]), defaultdict(list)
        for stratum in shared:
            groups[(shared[-1] - stratum) // round(math.log(2, _CLOSE))].append(
                [each == stratum for each in strata]
            )
        for group in [groups[key] for key in sorted(groups)[:_MOST_LOADS]]:
            weights = np.array([min(each.sum() for each in pair) for pair in group], float)
            if weights.sum() < _FEWEST_MOMENTS:
                continue
            estimates = [
                {
                    name: x
                    for name, values in side.items()
                    if (x := _estimate([values[pair[at]] for pair in group], weights))
                }
                for at, side in enumerate(sides)
            ]
            load = Load(kind, float(f"{sum(each.pop(by).value for each in estimates) / 2:.3g}"))
            for side, each in zip(found, estimates, strict=True):
                side[load] = {name: x for name, x in each.items() if name != "prompts"}
    return dict(sorted(found[0].items())), dict(sorted(found[1].items()))


def prompt_ratio(subject: Subject) -> float | None:
    """Prompt tokens computed for each output token."""
    moments = moments_of(subject)
    return (
        float(np.nansum(moments["prompts"]) / moments["throughput"].sum()) or None
        if len(moments["prompts"])
        else None
    )


def moments_of(subject: Subject) -> Moments:
    """Of its busiest fleet as a whole, while the load was steady."""
    fleet = max(
        subject.overview.fleets,
        key=lambda each: np.nansum(each.signals["output_tokens_per_s"]) / max(1, len(each.moments)),
    )
    table = fleet.signals
    rates = table["output_tokens_per_s"]
    running, waiting, output = (np.nansum(x, axis=0) for x in (table["running"], table["waiting"], rates))
    with np.errstate(all="ignore"):
        timed = {
            name: np.nansum(table[f"{name}_ms"] * rates, axis=0)
            / np.nansum(rates * np.isfinite(table[f"{name}_ms"]), axis=0)
            for name in ("ttft", "itl", "latency")
        }
        timed["itl"] = np.where(np.isfinite(timed["itl"]), timed["itl"], 1e3 * running / output)
    moments = {
        "in_flight": running + waiting,
        "waiting": waiting,
        "throughput": output,
        "prompts": np.nansum(table["prompt_tokens_per_s"], axis=0),
        **timed,
    }
    active = moments["in_flight"]
    earlier = np.append(active[:1], active[:-1])
    is_steady = (
        (np.maximum(active, earlier) <= STEADY * np.minimum(active, earlier) + 1)
        & (active > 0)
        & (output > 0)
    )
    is_steady &= ~(np.isnan(rates) & (table["running"] > 0)).any(axis=0)
    size = _AVERAGED if is_steady.sum() >= _AVERAGED * _ENOUGH_AVERAGES else 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of a figure that is not given
        return {
            name: np.nanmean(x[is_steady][: is_steady.sum() // size * size].reshape(-1, size), axis=1)
            for name, x in moments.items()
        }


def _estimate(strata: list[Floats], weights: Floats) -> Estimate | None:
    known = [(values[np.isfinite(values)], weight) for values, weight in zip(strata, weights, strict=True)]
    if not (known := [(values, weight) for values, weight in known if len(values)]):
        return None
    values = np.concatenate([values for values, _ in known])
    shares = np.concatenate([np.full(len(values), weight / len(values)) for values, weight in known])
    shares /= shares.sum()
    mean = float(shares @ values)
    within = np.concatenate([values - values.mean() for values, _ in known])
    freedom = len(values) - len(known)
    deviation = math.sqrt(within @ within / freedom) if freedom >= _FEWEST_MOMENTS else float(values.std())
    # Neighbouring moments are alike, so only every other one counts.
    return Estimate(mean, _Z95 * deviation * math.sqrt(2 * shares @ shares))
