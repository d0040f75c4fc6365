"""What the client's side shows: how throughput grew with the clients, in a sweep or a user's table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from batchscope.records.load import Level

# Throughput that grows as clients ** 0.25 gains 19% when they double.
_FLAT_EXPONENT = 0.25
_CLIMBING_EXPONENT = 0.5  # 41%
_STEEP_EXPONENT = 0.7
# Across a wider gap, a rise may have ended long before the top.
_WIDEST_LOCAL_STEP = 4
# Levels closer than this differ by less than a run's noise.
_LEAST_STEP = 1.4
_DIP = 1.15
_FALLEN = 0.8
IN_FLIGHT = "requests in flight"


class Load(NamedTuple):
    kind: str
    amount: float

    def __str__(self) -> str:
        return f"{self.amount:,.8g} {'client' if self == ('clients', 1) else self.kind}"


def load_of(level: Level) -> Load:
    if level.speedup:
        return Load("x speed", level.speedup)
    return Load("req/s", level.rate) if level.rate else Load("clients", level.concurrency)


def highest(levels: list[Level]) -> Level:
    """Of equal levels, the last that ran."""
    return max(reversed(levels), key=lambda level: level.concurrency)


def is_flat(gain: float, step: float) -> bool:
    """Whether `step` times the requests gave about no more throughput."""
    return gain < math.pow(step, _FLAT_EXPONENT)


@dataclass(frozen=True)
class Point:
    concurrency: int
    throughput: float
    ttft_s: float | None = None
    itl_s: float | None = None
    latency_s: float | None = None
    client_speed: float | None = None  # in the series' unit
    gauges: Mapping[str, float] = field(default_factory=dict)  # of the server, and the load's lengths
    rate: float | None = None  # of arrivals. The concurrency is then what the times imply, or 0

    @property
    def load(self) -> float:
        return self.rate or self.concurrency


@dataclass(frozen=True)
class Series:
    points: list[Point]  # never empty, and by rising load
    unit: str = "tokens/s"  # none for a table of times alone
    place: str | None = None
    name: str = ""
    failure: str | None = None  # of the top level or of one above it, in words
    counts: str = "clients"  # what the points' concurrency is of

    @classmethod
    def of(cls, levels: list[Level]) -> Self | None:
        points = [
            Point(x.concurrency, x.output_tokens_per_s, _seconds(x.ttft_ms.mean), _seconds(x.itl_ms.mean))
            for x in sorted(levels, key=lambda level: level.concurrency)
            if x.output_tokens_per_s
        ]
        are_clients = not any(x.rate or x.speedup or x.thinking for x in levels)
        return cls(points, counts="clients" if are_clients else IN_FLIGHT) if points else None

    @property
    def top(self) -> Point:
        return self.points[-1]

    @property
    def lighter(self) -> list[Point]:
        """Than the top, by more than a run's noise."""
        return [point for point in self.points if point.load * _LEAST_STEP <= self.top.load]

    def up_to(self, clients: float) -> "Series | None":
        points = [point for point in self.points if point.concurrency <= clients]
        return replace(self, points=points) if points else None

    @property
    def curve(self) -> "Curve | None":
        if not ((lower := self.lighter) and self.unit):
            return None
        # A rise out of a dip is no rise.
        best = max(reversed(lower), key=lambda point: point.throughput)
        return Curve(
            best if best.throughput > _DIP * lower[-1].throughput else lower[-1],
            self.top,
            self.unit,
            self.place,
            self.counts,
        )


@dataclass(frozen=True)
class Curve:
    """The top of a series."""

    lower: Point
    top: Point
    unit: str
    place: str | None
    counts: str

    @property
    def gain(self) -> float:
        return self.top.throughput / self.lower.throughput

    @property
    def step(self) -> float:
        return self.top.load / self.lower.load

    @property
    def flat(self) -> bool:
        return is_flat(self.gain, self.step)

    @property
    def has_fallen(self) -> bool:
        return self.gain < _FALLEN

    @property
    def still_climbs(self) -> bool:
        least = _CLIMBING_EXPONENT if self.step <= _WIDEST_LOCAL_STEP else _STEEP_EXPONENT
        return math.log(self.gain, self.step) >= least

    def describe(self) -> str:
        load = "requests/s" if self.top.rate else self.counts
        form = ",.0f" if self.lower.throughput >= 20 else ".3g"
        return (
            f"from {self.lower.load:,.8g} to {self.top.load:,.8g} {load}, throughput went from "
            f"{self.lower.throughput:{form}} to {self.top.throughput:{form}} {self.unit} "
            f"(x{self.gain:.2f}{f', {self.place}' if self.place else ''})"
        )


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1e3
