"""What the client's side of a sweep shows: how throughput grew at the top of the curve."""

import math
from dataclasses import dataclass
from typing import Self

from batchscope.records.load import Level

# Throughput that grows as clients ** 0.25 gains 19% when they double.
_FLAT_EXPONENT = 0.25
_CLIMBING_EXPONENT = 0.5  # 41%
# Across a wider gap, a rise may have ended long before the top.
_WIDEST_LOCAL_STEP = 4
# Levels closer than this differ by less than a run's noise.
_LEAST_STEP = 1.4


def highest(levels: list[Level]) -> Level:
    """Of equal levels, the last that ran."""
    return max(reversed(levels), key=lambda level: level.concurrency)


@dataclass(frozen=True)
class Curve:
    lower: Level
    top: Level

    @classmethod
    def of(cls, levels: list[Level]) -> Self | None:
        served = sorted((level for level in levels if level.output_tokens_per_s), key=lambda x: x.concurrency)
        lower = [level for level in served if level.concurrency * _LEAST_STEP <= served[-1].concurrency]
        return cls(lower[-1], served[-1]) if lower else None

    @property
    def gain(self) -> float:
        return self.top.output_tokens_per_s / self.lower.output_tokens_per_s

    @property
    def flat(self) -> bool:
        return math.log(self.gain, self._step) < _FLAT_EXPONENT

    @property
    def still_climbs(self) -> bool:
        return self._step <= _WIDEST_LOCAL_STEP and math.log(self.gain, self._step) >= _CLIMBING_EXPONENT

    @property
    def _step(self) -> float:
        return self.top.concurrency / self.lower.concurrency

    def describe(self) -> str:
        return (
            f"from {self.lower.concurrency:,} to {self.top.concurrency:,} clients, throughput went from "
            f"{self.lower.output_tokens_per_s:,.0f} to {self.top.output_tokens_per_s:,.0f} tokens/s "
            f"(x{self.gain:.2f})"
        )
