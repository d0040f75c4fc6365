"""When an open loop's requests are due."""

import random
from collections.abc import Iterator

from batchscope.records.choices import Arrivals

_SCALED_TOGETHER = 100_000
_FEWEST_BURSTS = 4


def offsets_s(kind: Arrivals, rate: float, burst_size: float, seed: int, count: int) -> Iterator[float]:
    """Seconds from the start. Chance places the requests, but they come at exactly the rate in all."""
    rng = random.Random(seed)
    for first in range(0, count, _SCALED_TOGETHER):
        gaps = _gaps(kind, burst_size, rng, min(_SCALED_TOGETHER, count - first))
        offset_s, scale = first / rate, len(gaps) / rate / sum(gaps)
        for gap in gaps:
            yield offset_s
            offset_s += gap * scale


def _gaps(kind: Arrivals, burst_size: float, rng: random.Random, count: int) -> list[float]:
    if kind is Arrivals.CONSTANT:
        return [1.0] * count
    gaps, in_burst = [], 0
    for _ in range(count):  # a burst's size is geometric, and bursts arrive as a Poisson process
        in_burst += 1
        goes_on = (
            kind is Arrivals.BURSTY and in_burst < count // _FEWEST_BURSTS and rng.random() >= 1 / burst_size
        )
        gaps.append(0.0 if goes_on else rng.expovariate(1))
        in_burst *= goes_on
    return gaps
