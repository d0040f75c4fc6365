"""What a cause says of a window: the capacity that it allows, or the share of time that it costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from statistics import median
from typing import Any, NamedTuple, Self

from batchscope.analysis.evidence.window import NEAR, Window, share_of, typical
from batchscope.analysis.servers.knobs import Knob
from batchscope.perf.demand import Demand
from batchscope.perf.deployment import Deployment
from batchscope.records.finding import Cause, Change, Confidence
from batchscope.records.server_log import Event, Sample

NOTABLE = 0.1  # of the time: a smaller loss is not a finding
MAJOR = 0.3
MOST_CLIENTS = 0.7  # with fewer in the engine, something holds the rest back
FULL_DEVICE = 0.25  # the fixed part of a step is under this share of it
_ASSUMED_CLIENTS = 8  # where nothing gives the load


class Branch(Enum):
    STALLED = auto()
    FLEET = auto()
    UPSTREAM = auto()  # requests do not reach the engine
    UNDERFILLED = auto()  # they wait in it
    WASTED_WORK = auto()
    SLOW_STEPS = auto()
    DEVICE = auto()


class Match(IntEnum):
    """How well a limit explains the batch that ran."""

    RULED_OUT = auto()
    OPEN = auto()  # for all that is known, it may be what held the batch
    INFERRED = auto()  # its size is not given, but the batch behaves as under it
    SHOWN = auto()


class Capacity(NamedTuple):
    requests: float | None  # the most that it lets run
    match: Match = Match.SHOWN


class TimeLost(NamedTuple):
    share: float | None


class RuledOut(NamedTuple):
    reason: str


class Missing(NamedTuple):
    """It stays a candidate."""

    condition: str


@dataclass(frozen=True)
class Fix:
    advice: str
    knob: str | None = None
    value: int | None = None
    change: Change | None = None
    # What it does, in the performance model's terms.
    deployment: Callable[[Deployment], Deployment] | None = None
    demand: Callable[[Demand], Demand] | None = None
    lifts_batch: bool = False  # it may grow until the next limit
    also_lifts: tuple[Cause, ...] = ()  # limits that would bind next
    needs: str | None = None  # to be put in those terms
    bounds_pauses: bool = False  # that is its purpose, and it may cost throughput
    like: Window | None = None  # then every replica has an even share, and runs as this one does

    @property
    def is_modelled(self) -> bool:
        return bool(self.deployment or self.demand or self.lifts_batch or self.like)

    def then(self, step: Callable[[Deployment], Deployment] | None) -> Self:
        """With a further change to the deployment."""
        first = self.deployment
        if not (first and step):
            return replace(self, deployment=first or step)
        return replace(self, deployment=lambda before: step(first(before)))

    @classmethod
    def of(cls, knob: Knob, value: int | None = None, after: str = "", **effects: Any) -> Self:
        return cls(
            knob.advise(value) + after,
            knob.name,
            value if knob.takes_value or not knob.name else None,
            knob.change(value),
            **effects,
        )


@dataclass(frozen=True)
class Assessment:
    effect: Capacity | TimeLost | RuledOut | Missing
    summary: str = ""
    evidence: list[str] = field(default_factory=list)
    fix: Fix = field(default_factory=lambda: Fix(""))
    confirm: str | None = None
    confidence: Confidence = Confidence.CERTAIN  # at most: few samples lower it
    setting: str | None = None  # that it rests on
    is_suspected: bool = False  # nothing but that setting shows it
    # What else it rests on: the samples in which it held, or a place and its description.
    samples: list[Sample] | None = None
    at: str | None = None
    basis: str | None = None
    replica: str | None = None  # where that is not the window's own
    # Of a limit: its size in words, and why it is not what binds, or what would make it so.
    allows: str = ""
    otherwise: str | None = None

    def reported(self, window: Window, events: list[Event], noun: str = "warning") -> Self:
        """The server said so itself, if there are any."""
        if not events:
            return self
        basis = f"{counted(sum(event.count for event in events), noun)} seen"
        return replace(self, at=window.replica.place(events[0].line), basis=basis)


Assess = Callable[[Window], Assessment | None]  # None where the cause cannot apply


class CauseDefinition(NamedTuple):
    cause: Cause
    branch: Branch
    assess: Assess


def cause(name: Cause, branch: Branch) -> Callable[[Assess], CauseDefinition]:
    return lambda assess: CauseDefinition(name, branch, assess)


def suspected(
    setting: str, summary: str, evidence: list[str], fix: Fix, confirm: str, share: float | None = None
) -> Assessment:
    return Assessment(
        TimeLost(share), summary, evidence, fix, confirm, Confidence.POSSIBLE, setting, is_suspected=True
    )


def capacity(
    window: Window,
    bounds: Callable[[Sample], tuple[float, float]],
    *,
    is_inferred: bool = False,
    near: float = NEAR,
) -> Capacity:
    """`bounds` gives the least and the most requests that a limit may allow, beside a sample."""
    # With no look at the engine, the question is whether the last of the clients would fit.
    samples = window.fullest or [Sample(line=0, scheduled=wanted(window) - 1)]
    slack = 1 if window.has_steps or not window.samples else near
    lows, highs = zip(*map(bounds, samples), strict=True)

    def mostly_reaches(limits: tuple[float, ...]) -> bool:
        pairs = zip(samples, limits, strict=True)
        full = [s for s, limit in pairs if s.scheduled > limit - 1 or s.scheduled >= slack * limit]
        return share_of(full, samples) >= 0.5

    most = median(highs)
    requests = max(1.0, most) if math.isfinite(most) else None
    if not mostly_reaches(lows) or not (window.held or window.may_hide_a_queue):
        return Capacity(requests, Match.RULED_OUT)
    if mostly_reaches(highs) and (window.samples or _fits_the_curve(window, most)):
        return Capacity(requests)
    return Capacity(requests, Match.INFERRED if is_inferred else Match.OPEN)


def _fits_the_curve(window: Window, requests: float) -> bool:
    """Throughput rose until about that many ran, and no further than they can give."""
    if not (series := window.context.series) or not series.unit or not series.points[0].concurrency:
        return True
    first, below = series.points[0], series.up_to(requests * window.engines_of_the_curve)
    streams = (
        series.top.throughput
        / first.throughput
        * min(first.concurrency, requests * window.engines_of_the_curve)
    )
    return NEAR**2 * streams <= requests * window.engines_of_the_curve and not (
        below and below.curve and below.curve.flat
    )


def wanted(window: Window) -> int:
    if window.demand or not window.samples:
        return window.demand or _ASSUMED_CLIENTS
    return window.typical.active if window.held else 4 * window.most_scheduled


def describe_batch(window: Window, unseen: str = "") -> str:
    """`unseen` is said where no batch was."""
    if not window.samples:
        return unseen
    sample, level, population = typical(window.fullest), window.level, window.context.population
    present = sample.active if sample.waiting else max(window.demand or 0, sample.scheduled)
    pausing = level.thinking / population if level and population and level.concurrency < population else 0
    running = counted(sample.scheduled, "request")
    if present > sample.scheduled or not (sample.waiting is None or pausing):
        running = f"{sample.scheduled:,} of {present:,} requests"
    others = f", from {population:,} clients that paused {pausing:.0%} of the time" if pausing else ""
    return f"{running} {'was' if sample.scheduled == 1 else 'were'} running{others}"


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def power_of_two_from(value: float) -> int:
    return 1 << (max(1, math.ceil(value)) - 1).bit_length()
