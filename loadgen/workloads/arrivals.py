"""When an open loop's requests are due."""

import itertools
import random
from collections.abc import Iterator

from batchscope.records.choices import Arrivals


def offsets_s(kind: Arrivals, rate: float, burst_size: float, seed: int) -> Iterator[float]:
    """Seconds from the start, for ever. Every kind has the same mean rate."""
    if kind is Arrivals.CONSTANT:
        yield from (index / rate for index in itertools.count())
    rng, offset_s = random.Random(seed), 0.0
    size = burst_size if kind is Arrivals.BURSTY else 1
    while True:
        yield offset_s
        if rng.random() < 1 / size:  # so a burst's size is geometric, and bursts arrive as a Poisson process
            offset_s += rng.expovariate(rate / size)
