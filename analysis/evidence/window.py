"""A steady load on one replica, as one source shows it. Every cause is judged from a window."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median_high

import numpy as np

from batchscope.analysis.evidence.fleet import Fleet, Loads
from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.formats.metrics.time_series import Floats
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.analysis.stats.curve import Curve, Load, Series, load_of
from batchscope.perf.hints import Hints
from batchscope.records.load import Level
from batchscope.records.server_log import Event, EventKind, GpuSample, Sample
from batchscope.records.server_settings import Precedence, ServerSettings
from batchscope.records.slo import Slo

NEAR = 0.9  # a gauge may be read after requests have ended, and before others take their places
MANY_SAMPLES = 20  # enough to show a pattern
SUSTAINED = 0.4  # of the samples. Any server makes a burst of arrivals wait for a few steps
_LEAST_QUEUED_SHARE = 0.04  # of the requests


@dataclass(frozen=True, kw_only=True)
class Context:
    """What is known beside a replica's own samples."""

    level: Level | None = None  # that its clients measured meanwhile
    levels: list[Level] = field(default_factory=list)  # the whole sweep
    series: Series | None = None  # up to this load
    tables: list[Series] = field(default_factory=list)  # all that were given
    tool: str | None = None  # that measured the levels, if we did not
    clients: int | None = None  # of all the engines
    population: int | None = None  # all the clients, where they pause. The levels then count those in flight
    of_turns: list[Level] = field(default_factory=list)  # valid levels of conversations, by their clients
    own_clients: int | None = None  # of this engine, where its load is not the one that was stated
    engines: int = 1  # that served the clients, where more did than are seen
    fleet: Fleet | None = None
    is_one_of_several: bool = False  # so a finding must say which replica it is about
    hints: Hints = field(default_factory=Hints)
    slo: Slo | None = None

    @property
    def load(self) -> Load | None:
        """The level's, as the user set it."""
        if self.population:
            return Load("clients", self.population)
        return load_of(self.level) if self.level else None


@dataclass(frozen=True, eq=False)
class Window:
    replica: Replica
    context: Context = field(default_factory=Context)
    samples: list[Sample] = field(default_factory=list)  # under load; none if only settings are known
    busy: list[Sample] = field(default_factory=list)  # with the lightly loaded ones too
    events: list[Event] = field(default_factory=list)
    is_from_clients: bool = False  # its one sample is what their timings imply
    other: "Window | None" = None  # the same load in a less detailed source

    @property
    def settings(self) -> ServerSettings:
        return self.replica.settings

    @property
    def server(self) -> ServerDefinition:
        return self.replica.server

    @property
    def level(self) -> Level | None:
        return self.context.level

    @cached_property
    def curve(self) -> Curve | None:
        return self.context.series.curve if self.context.series else None

    @property
    def is_long(self) -> bool:
        return len(self.samples) >= MANY_SAMPLES

    @cached_property
    def has_steps(self) -> bool:
        """Whether each sample is one step, so that its counts are exact."""
        return bool(self.samples) and all(sample.iteration is not None for sample in self.samples)

    @cached_property
    def counts_waiting(self) -> bool:
        return any(sample.waiting is not None for sample in self.samples)

    @property
    def shows_queue(self) -> bool:
        """All of it, and not only what requests' own lines imply."""
        log = self.replica.log
        return self.is_from_clients or (self.counts_waiting and log.counts_queue and not log.partial)

    @cached_property
    def engines(self) -> int:
        return max(
            self.context.engines, self.settings.replicas or 1, len(self.beside.replicas) if self.beside else 1
        )

    @property
    def engines_of_the_curve(self) -> int:
        """A curve that its own log gave is of this engine alone."""
        series = self.context.series
        return self.engines if self.level or (series and series.place is not None) else 1

    @cached_property
    def clients(self) -> int | None:
        """The requests that the load means to keep in this engine: its share of those in the fleet."""
        is_stated = self.settings.precedence("clients") is not Precedence.DEFAULT
        clients = self.context.clients or (self.settings.clients if is_stated else None)
        return self.context.own_clients or (
            clients and max(1, int(clients * self.load_ratio / self.engines + 1e-6))
        )

    @cached_property
    def demand(self) -> int | None:
        """How many requests want to run at once, if that is known."""
        seen = self.typical.active if self.samples else 0
        clients = self.clients or self.settings.clients
        return seen if self.shows_queue else max(clients, seen) if clients else None

    @cached_property
    def may_hide_a_queue(self) -> bool:
        if self.samples and self.counts_waiting and (self.replica.log.counts_queue or self.is_from_clients):
            return False
        if self.counts_waiting and self.most_active < NEAR * (self.settings.max_batch_size or 0):
            return False  # such a source leaves out only those beyond the batch limit
        return not (self.samples and self.clients) or (self.clients or 0) > self.typical.active

    @cached_property
    def held(self) -> list[Sample]:
        """The samples in which requests waited, if waiting was the rule."""
        samples = self.samples
        held = [sample for sample in samples if sample.waiting]
        # Bursts come and go in a batch that mostly runs them all.
        most_free = max((sample.scheduled for sample in samples if not sample.waiting), default=0)
        if share_of(held, samples) <= 0.5 and all(NEAR * sample.active <= most_free for sample in held):
            return []
        queued = sum((sample.waiting or 0) * sample.steps for sample in held)
        is_notable = queued >= _LEAST_QUEUED_SHARE * sum(sample.active * sample.steps for sample in samples)
        return held if is_notable and share_of(held, samples) >= SUSTAINED else []

    @property
    def fullest(self) -> list[Sample]:
        """Those that show best what limits the batch."""
        return self.held or self.samples

    @cached_property
    def typical(self) -> Sample:
        return typical(self.samples)

    @cached_property
    def mean_active(self) -> float:
        return fmean(sample.active for sample in self.samples) if self.samples else 0

    @cached_property
    def most_active(self) -> int:
        return max((sample.active for sample in self.samples), default=0)

    @cached_property
    def most_scheduled(self) -> int:
        peak = self.level.peak_batch if self.level and self.is_from_clients else None
        return max(peak or 0, largest([sample.scheduled for sample in self.samples]))

    @cached_property
    def mean_present(self) -> float:
        """Requests in the engine, with its idle time counted where the steps and the level show that."""
        level, steps = self.level, self.samples
        if not level or any(s.step_ms is None for s in steps) or level.full_load_end_s <= level.judged_from_s:
            return self.mean_active
        request_s = self.replica.log.thinning * sum(s.active * (s.step_ms or 0) for s in steps) / 1e3
        return min(level.concurrency, request_s / (level.full_load_end_s - level.judged_from_s))

    def lacks_requests(self, share: float) -> bool:
        """Whether under that share of the clients had a request in the engine."""
        if (self.clients or 0) < 2 or not self.counts_waiting or self.replica.log.partial or self.held:
            return False
        if self.other and self.other.shows_queue and not self.other.lacks_requests(share):
            return False
        if self.level:
            # A few readings of a gauge may all fall between the bursts in which the clients saw replies run.
            were_seen = (self.level.peak_batch or 0) >= share * self.level.concurrency
            if were_seen and self.level.steady and not (self.has_steps or self.is_long):
                return False
            return self.mean_present < share * (self.clients or 0) and not self.is_from_clients
        # Where the curve goes on rising, the log is of a lower level of it.
        is_at_cap = self.most_scheduled >= (self.settings.max_batch_size or math.inf)
        return self.most_active < share * (self.clients or 0) and not (
            is_at_cap or (self.curve and self.curve.still_climbs)
        )

    @cached_property
    def num_evictions(self) -> int | None:
        counts = [sample.paused for sample in self.busy if sample.paused is not None]
        warned = self.events_of(EventKind.EVICTED)
        if not counts and not warned:
            return None
        return max(sum(counts) * self.replica.log.thinning, sum(event.count for event in warned))

    @cached_property
    def gpus(self) -> list[GpuSample]:
        """Of its own time, where both have times."""
        every, times_s = self.replica.log.gpus, [s.time_s for s in self.busy if s.time_s is not None]
        if not (every and times_s and every[0].time_s):
            return every
        gpus, gpu_times_s = self.replica.gpus_in_order
        first, last = bisect_left(gpu_times_s, min(times_s)), bisect_right(gpu_times_s, max(times_s))
        return gpus[first:last]

    def events_of(self, kind: EventKind) -> list[Event]:
        return [event for event in self.events if event.kind is kind]

    @cached_property
    def beside(self) -> Loads | None:
        """The replicas that do the same work, this one too, at the same moments. None if it is alone."""
        fleet = self.context.fleet
        if fleet is None or len(fleet.replicas) < 2 or self.is_from_clients or not self.samples:
            return None
        loads = fleet.during(self.samples)
        return loads if len(loads.replicas) > 1 and self.replica in loads.replicas else None

    @cached_property
    def row(self) -> int:
        """Its own, in `beside`."""
        assert self.beside
        return self.beside.replicas.index(self.replica)

    @cached_property
    def load_ratio(self) -> float:
        """Its requests, over those of the mean replica."""
        return _over_mean(self.beside.active, self.row) if self.beside else 1.0

    @cached_property
    def output_ratio(self) -> float:
        if not self.beside:
            return 1.0
        rates = self.beside["output_tokens_per_s"]
        return _over_mean(self.beside["running"] if np.isnan(rates).any() else rates, self.row)

    def of_peer(self, row: int) -> "Window":
        assert self.beside
        assert self.context.fleet
        peer, moment_of = self.beside.replicas[row], self.context.fleet.moment_of
        moments = [moment_of(sample) or 0 for sample in self.samples]
        first, last = min(moments), max(moments)
        busy = [sample for sample in peer.samples if sample.active]
        within = [sample for sample in busy if first <= (moment_of(sample) or 0) <= last]
        within = within or sorted(busy, key=lambda sample: abs((moment_of(sample) or 0) - last))[:1]
        return Window(peer, replace(self.context, own_clients=None), within, within)


def _over_mean(values: Floats, row: int) -> float:
    return float(values[row] / values.mean()) if values[row] > 0 else 1.0


def share_of(some: list[Sample], every: list[Sample]) -> float:
    return sum(sample.steps for sample in some) / max(1, sum(sample.steps for sample in every))


def largest(counts: list[int]) -> int:
    """Of many, a lone one does not count: a gauge may be read as some requests end and others begin."""
    ordered = sorted(filter(None, counts), reverse=True)
    return ordered[2 * len(ordered) >= MANY_SAMPLES] if ordered else 0


def loaded(samples: list[Sample]) -> list[Sample]:
    """Those with at least half the peak load. The peak is not the maximum: a brief spike is not the load."""
    busy = sorted(sample.active for sample in samples if sample.active)
    return [sample for sample in samples if busy and 2 * sample.active >= busy[len(busy) * 99 // 100]]


def typical(samples: list[Sample]) -> Sample:
    """A middling sample under full load. Advice is sized from it, so it must not come from the drain."""
    full_load = median_high(sample.active for sample in samples)
    ordered = sorted(
        (s for s in samples if s.active >= full_load), key=lambda s: (s.scheduled, s.kv_usage or 0)
    )
    return ordered[len(ordered) // 2]
