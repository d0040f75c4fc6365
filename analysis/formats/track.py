"""One engine's samples as they arrive: ranks counted once, and a long log thinned to a bounded size."""

from collections import deque
from collections.abc import Callable, Iterable

from batchscope.analysis.formats.skim import REQUEST_RUN
from batchscope.analysis.formats.spikes import Spikes, Spread
from batchscope.records.server_log import Event, Sample, ServerLog

_BURST = 64  # consecutive samples are kept together, since causes compare neighbours
_MOST_RECENT = 512
_LEAST_RECENT = 16
_MOST_EVENTS = 1000
_SAME_MOMENT_S = 2.0  # ranks log one step within this


class Track:
    def __init__(self, log: ServerLog) -> None:
        self.log = log
        self.evictions = 0  # warned of, and not yet counted in a sample
        self._recent: deque[Sample] = deque(maxlen=_MOST_RECENT)
        self._by_iteration: dict[int, Sample] = {}
        self._seen, self._stride = 0, 1
        self._spikes, self._spread = Spikes(), Spread()

    @property
    def last(self) -> Sample | None:
        return self._recent[-1] if self._recent else None

    def has(self, sample: Sample) -> bool:
        """Whether another rank, or a second copy of the line, gave this sample already."""
        last = self.last
        if last is None:
            return False
        if sample.iteration is None:
            return sample.time_s is not None and _same(last, sample) and sample.tokens is None
        earlier = last if sample.iteration == last.iteration else self._by_iteration.get(sample.iteration)
        if earlier is None or earlier.time_s is None or sample.time_s is None:
            return earlier is last
        return abs(earlier.time_s - sample.time_s) <= _SAME_MOMENT_S

    def add(self, sample: Sample) -> None:
        if self.evictions:
            sample.paused, self.evictions = max(sample.paused or 0, self.evictions), 0
        if self._keeps(self._seen):
            self.log.samples.append(sample)
        else:
            self._spikes.add([sample])
        if self._seen >= self._spread.next_index:
            self._spread.add(sample)
        self._seen += 1
        self._recent.append(sample)
        if sample.iteration is not None:
            if len(self._by_iteration) >= 2 * _MOST_RECENT:
                self._by_iteration = {s.iteration: s for s in self._recent if s.iteration is not None}
            self._by_iteration[sample.iteration] = sample

    def add_many(
        self, count: int, build: Callable[[int, int], list[Sample]], extremes: Iterable[int]
    ) -> None:
        """`build(start, end)` is asked only for those of the `count` samples that are kept or extreme."""
        self._spikes.add([sample for index in extremes for sample in build(index, index + 1)])
        done = 0
        while done < count:
            end = min(count, done + _BURST - self._seen % _BURST)
            if self._keeps(self._seen) or end > count - _LEAST_RECENT:
                for sample in build(done, end):
                    self.add(sample)
            else:
                while (index := done + max(0, self._spread.next_index - self._seen)) < end and (
                    one := build(index, index + 1)
                ):
                    self._spread.add(one[0])
                self._seen += end - done
                self._recent.clear()
            done = end

    def add_event(self, event: Event) -> None:
        events = self.log.events
        if len(events) >= _MOST_EVENTS:
            merged: dict[object, Event] = {}
            for index, old in enumerate(events):
                if (first := merged.setdefault((old.kind, index // 16), old)) is not old:
                    first.count += old.count
            events[:] = merged.values()
        events.append(event)

    def thin(self) -> None:
        """Drop every other burst."""
        log = self.log
        self._spikes.add([sample for index, sample in enumerate(log.samples) if index // _BURST % 2])
        log.samples = [sample for index, sample in enumerate(log.samples) if not index // _BURST % 2]
        log.thinning *= 2

    def skim(self, stride: int) -> None:
        """Only one in so many of its samples arrives. Those that came at a shorter stride are thinned."""
        if self._stride == 1 and self._seen <= REQUEST_RUN:
            self.log.thinning = max(self.log.thinning, stride)
        while self.log.thinning < stride:
            self.thin()
        self._stride, self.evictions = stride, 0

    def snapshot(self) -> ServerLog:
        self.log.recent = list(self._recent)
        if self.log.thinning > 1:
            self.log.spikes, self.log.spread = self._spikes.kept(), list(self._spread.kept)
        return self.log

    def _keeps(self, index: int) -> bool:
        return not index // _BURST % (self.log.thinning // self._stride)


def _same(one: Sample, other: Sample) -> bool:
    names = ("time_s", "scheduled", "waiting", "kv_usage", "output_tokens_per_s", "prompt_tokens_per_s")
    return all(getattr(one, name) == getattr(other, name) for name in names)
