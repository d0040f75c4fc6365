"""What a figure of a long log needs beside the bursts that thinning keeps: its extremes, and fair means."""

import itertools
import random
from collections.abc import Callable

from batchscope.records.server_log import Sample

_BINS = 400
_MOST_HELD = 16 * _BINS
_MOST_SPREAD = 8000
_HEIGHTS: tuple[Callable[[Sample], float], ...] = (
    lambda sample: sample.active,
    lambda sample: sample.waiting or 0,
    lambda sample: sample.scheduled,
    lambda sample: -sample.scheduled,
    lambda sample: sample.kv_usage or 0,
)


class Spikes:
    def __init__(self) -> None:
        self._held: list[Sample] = []

    def add(self, samples: list[Sample]) -> None:
        self._held += samples
        if len(self._held) > _MOST_HELD:
            self._held = self.kept()

    def kept(self) -> list[Sample]:
        """For each stretch of lines, the sample that is highest by each measure."""
        held = sorted(self._held, key=lambda sample: sample.line)
        if not held:
            return []
        first, width = held[0].line, (held[-1].line - held[0].line) // _BINS + 1
        bins = (list(group) for _, group in itertools.groupby(held, lambda s: (s.line - first) // width))
        tops = {id(top): top for samples in bins for top in (max(samples, key=key) for key in _HEIGHTS)}
        return sorted(tops.values(), key=lambda sample: sample.line)


class Spread:
    """Samples at random gaps. Bursts at even gaps can beat against a periodic load, as false waves."""

    def __init__(self) -> None:
        self.kept: list[Sample] = []
        self.next_index = 0
        self._mean_gap = 1
        self._random = random.Random(0)

    def add(self, sample: Sample) -> None:
        """The one at `next_index`."""
        self.kept.append(sample)
        if len(self.kept) > _MOST_SPREAD:
            self.kept, self._mean_gap = self.kept[::2], 2 * self._mean_gap
        self.next_index += self._random.randrange(1, 2 * self._mean_gap)
