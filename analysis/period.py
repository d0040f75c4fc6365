"""The loaded part of a stretch of log, and the facts about it that several rules need."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median_high
from typing import Self

from batchscope.analysis.pool import Pool
from batchscope.analysis.server import Server
from batchscope.analysis.servers import Dialect
from batchscope.records.choices import Policy
from batchscope.records.load import Level
from batchscope.records.server_log import Event, EventKind, Sample
from batchscope.records.server_settings import ServerSettings

MANY_SAMPLES = 20  # enough to show a pattern
_DWINDLED = 0.75


@dataclass(frozen=True)
class Period:
    server: Server
    samples: list[Sample] = field(default_factory=list)  # none is idle; empty if only settings are known
    events: list[Event] = field(default_factory=list)
    busy: list[Sample] = field(default_factory=list)  # with the lightly loaded ones too
    level: Level | None = None  # the sweep level that these steps served

    @classmethod
    def loaded(cls, server: Server, samples: list[Sample], events: list[Event]) -> Self:
        """Of `samples`, those with at least half the peak load."""
        busy = [sample for sample in samples if sample.active]
        # Not the maximum: a brief spike is not the load.
        peak = sorted(sample.active for sample in busy)[len(busy) * 99 // 100] if busy else 0
        return cls(server, [sample for sample in busy if 2 * sample.active >= peak], events, busy)

    @property
    def settings(self) -> ServerSettings:
        return self.server.settings

    @property
    def dialect(self) -> Dialect:
        return self.server.dialect

    @property
    def is_long(self) -> bool:
        return len(self.samples) >= MANY_SAMPLES

    @cached_property
    def has_steps(self) -> bool:
        """Whether each sample is one step, so that its waiting is a step's and not seconds'."""
        return bool(self.samples) and all(sample.iteration is not None for sample in self.samples)

    @cached_property
    def counts_waiting(self) -> bool:
        return any(sample.waiting is not None for sample in self.samples)

    @cached_property
    def demand(self) -> int | None:
        """How many requests want to run at once, if that is known."""
        seen = self.typical.active if self.samples else 0
        if self.samples and self.server.log.counts_queue and not self.server.log.partial:
            return seen
        clients = self.server.intended_clients or self.settings.clients
        return max(clients, seen) if clients else None

    def may_hide_a_queue(self, sample: Sample) -> bool:
        if self.server.log.counts_queue and sample.waiting is not None:
            return False
        clients = self.server.intended_clients
        return clients is None or clients > sample.active

    def holds_back(self, sample: Sample) -> bool:
        """Whether a request sat out although the batch had room for it."""
        return bool(sample.waiting) and 0 < sample.scheduled < (self.settings.max_batch_size or sample.active)

    @cached_property
    def held(self) -> list[Sample]:
        return [sample for sample in self.samples if self.holds_back(sample)]

    @cached_property
    def typical(self) -> Sample:
        return typical(self.samples)

    @cached_property
    def mean_active(self) -> float:
        return fmean(sample.active for sample in self.samples)

    @cached_property
    def most_scheduled(self) -> int:
        return max((sample.scheduled for sample in self.samples), default=0)

    @cached_property
    def num_evictions(self) -> int | None:
        counts = [sample.paused for sample in self.busy if sample.paused is not None]
        warned = self.events_of(EventKind.EVICTED)
        if not counts and not warned:
            return None
        return max(sum(counts) * self.server.log.thinning, sum(event.count for event in warned))

    def events_of(self, kind: EventKind) -> list[Event]:
        return [event for event in self.events if event.kind is kind]

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.server, self.samples)

    @cached_property
    def batches_are_static(self) -> bool:
        if self.settings.policy:
            return self.settings.policy is Policy.STATIC_BATCH
        if self.num_evictions or not self.has_steps or self.server.mixes_prefill_and_decode:
            return False
        # Equal requests in a full pool also start and end together, but their batch never dwindles.
        refills = any(sample.context_requests for sample in self.samples)
        least = _DWINDLED * self.most_scheduled
        return refills and any(not s.context_requests and s.scheduled <= least for s in self.held)


def typical(samples: list[Sample]) -> Sample:
    """A middling sample under full load. Advice is sized from it, so it must not come from the drain."""
    full_load = median_high(sample.active for sample in samples)
    loaded = sorted(
        (s for s in samples if s.active >= full_load), key=lambda s: (s.scheduled, s.kv_usage or 0)
    )
    return loaded[len(loaded) // 2]
