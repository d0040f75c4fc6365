"""Line a server's log up with a load's levels. A log states no time zone, so its traffic must show it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec import structs

from batchscope.analysis.curve import highest
from batchscope.records.load import Level
from batchscope.records.server_log import Sample, ServerLog

FIRST_DATED_S = 1e8  # smaller times count from a start
_ZONES_S = sorted(range(-12 * 3600, 14 * 3600 + 1, 900), key=abs)
_ALIKE, _SPARE_REQUESTS = 1.5, 1  # how far a gauge may be from a level's mean
_FEWEST_AT_ANY_OFFSET = 3
_MOST_OFFSETS = 2000


def line_up(logs: list[ServerLog], levels: list[Level]) -> tuple[list[ServerLog], list[str]]:
    """The logs on the levels' clock, and a note for each file that does not match them."""
    by_source: dict[str, list[ServerLog]] = defaultdict(list)
    for log in logs:
        by_source[log.source].append(log)
    engines = len({(log.source, log.engine) for log in logs if log.samples})
    top, lined_up, notes = highest(levels), [], []
    for source, own in by_source.items():
        traffics = [_Traffic.of(log, engines) for log in own if any(x.active for x in log.samples)]
        if not traffics:
            lined_up += own
        elif top.start_s >= FIRST_DATED_S and (offset_s := _find_offset_s(traffics, levels)) is not None:
            lined_up += [_moved(log, offset_s) for log in own]
        elif any(traffic.may_be_of(top) for traffic in traffics):
            lined_up += map(_undated, own)
        else:
            lined_up += [
                structs.replace(log, samples=[], recent=[], spikes=[], spread=[], events=[], stages={})
                for log in own
            ]
            notes.append(
                f"{source} does not match this load: under no time zone or offset does it show the "
                f"{top.effective_batch:,.0f} running requests of the highest level. Only its settings are "
                "used. Analyze it alone, or give it to `diagnose sweep --server-log`"
            )
    return lined_up, notes


@dataclass(frozen=True)
class _Traffic:
    log: ServerLog
    engines: int  # that may share the load
    times_s: np.ndarray
    counts: np.ndarray  # running and present, a row a sample

    @classmethod
    def of(cls, log: ServerLog, engines: int) -> "_Traffic":
        timed = sorted((s.time_s, s.scheduled, s.active) for s in log.samples if s.time_s is not None)
        rows = np.array(timed, float).reshape(-1, 3)
        return cls(log, engines, rows[:, 0], rows[:, 1:])

    def during(self, level: Level, offset_s: float) -> np.ndarray:
        start_s = level.full_load_start_s or level.start_s
        first, last = self.times_s.searchsorted([start_s + offset_s, level.full_load_end_s + offset_s])
        return self.counts[first:last]

    def misfit(self, counts: np.ndarray, level: Level, *, needs_queue: bool) -> float:
        """How far the counts are from the level's, and infinite where they cannot be of it.

        Clients may queue before the engine, so fewer present is no contradiction unless `needs_queue`.
        """
        ordered = np.sort(counts, axis=0)
        lows, middles, highs = (ordered[len(ordered) * quarters // 4] for quarters in (1, 2, 3))
        shows_queue = (
            needs_queue and self.log.counts_queue and any(x.waiting is not None for x in self.log.samples[:1])
        )
        wanted = level.effective_batch, level.concurrency
        for low, high, mean, is_exact in zip(lows, highs, wanted, (True, shows_queue), strict=True):
            least = mean / self.engines / _ALIKE - _SPARE_REQUESTS if is_exact and not self.log.partial else 0
            if low > _ALIKE * mean + _SPARE_REQUESTS or high < least:
                return math.inf
        return float(np.abs(np.log((middles + 1) / (np.array(wanted) + 1))).sum())

    def misfit_at(self, offset_s: float, levels: list[Level], fewest: int, *, needs_queue: bool) -> float:
        top = highest(levels)
        at_top = self.during(top, offset_s)
        if np.count_nonzero(at_top[:, 1]) < fewest:
            return math.inf
        others = ((self.during(level, offset_s), level) for level in levels if level is not top)
        misfits = [self.misfit(counts, level, needs_queue=False) for counts, level in others if len(counts)]
        # A light level is short, and a second's error in a clock puts its neighbour's lines there.
        lighter = sum(min(each, 1.0) for each in misfits) / max(1, len(misfits))
        return self.misfit(at_top, top, needs_queue=needs_queue) + lighter

    def may_be_of(self, top: Level) -> bool:
        """With no times to go by, its loaded part must look like that level."""
        counts = np.array([(sample.scheduled, sample.active) for sample in self.log.samples])
        loaded = counts[2 * counts[:, 1] >= np.percentile(counts[:, 1], 99)]
        return self.misfit(loaded, top, needs_queue=len(self.times_s) > 0) < math.inf


def _find_offset_s(traffics: list[_Traffic], levels: list[Level]) -> float | None:
    """By how much the log's clock is ahead."""
    top = highest(levels)
    middle_s = ((top.full_load_start_s or top.start_s) + top.full_load_end_s) / 2
    busy_s = np.concatenate([traffic.times_s[traffic.counts[:, 1] > 0] for traffic in traffics])
    any_s = busy_s[:: len(busy_s) // _MOST_OFFSETS + 1] - middle_s
    # An offset that is no zone's is one of thousands, so it takes more samples and must fit in every way.
    tries = (
        (_ZONES_S, 1, True),
        (sorted(any_s.round(), key=abs), _FEWEST_AT_ANY_OFFSET, True),
        (_ZONES_S, 1, False),
    )
    for offsets_s, fewest, needs_queue in tries:
        misfits = {
            x: min(each.misfit_at(x, levels, fewest, needs_queue=needs_queue) for each in traffics)
            for x in offsets_s
        }
        if misfits and misfits[best_s := min(misfits, key=misfits.__getitem__)] < math.inf:
            return float(best_s)
    return None


def _moved(log: ServerLog, offset_s: float) -> ServerLog:
    def moved(samples: list[Sample]) -> list[Sample]:
        return [s if s.time_s is None else structs.replace(s, time_s=s.time_s - offset_s) for s in samples]

    if not offset_s:
        return log
    hours, seconds = divmod(round(abs(offset_s)), 3600)
    apart = f"{hours}:{seconds // 60:02}:{seconds % 60:02} {'ahead of' if offset_s > 0 else 'behind'} UTC"
    note = f"lined up with the load by its traffic{f': its clock is {apart}' * (hours < 24)}"
    lists = {name: moved(getattr(log, name)) for name in ("samples", "recent", "spikes", "spread")}
    return structs.replace(log, **lists, notes=[*log.notes, note])


def _undated(log: ServerLog) -> ServerLog:
    """Its gaps are kept, and none of it can be taken for a level's by the clock."""
    first_s = min((sample.time_s for sample in log.samples if sample.time_s), default=0)
    note = "all of this is judged: it resembles the highest level, but its times do not line up with it"
    moved = _moved(log, math.floor(first_s) - 1) if first_s >= FIRST_DATED_S else log
    return structs.replace(moved, notes=[*log.notes, *[note] * bool(log.samples)])
