"""Line a server's log up with a load's levels. A log states no time zone, so its traffic must show it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np
from msgspec import structs

from batchscope.analysis.stats.curve import highest
from batchscope.records.load import Level
from batchscope.records.server_log import FIRST_DATED_S, Life, Sample, ServerLog

_ZONES_S = list(range(-12 * 3600, 14 * 3600 + 1, 900))
_ALIKE, _SPARE_REQUESTS = 1.5, 1  # how far a gauge may be from a level's mean
_EDGE_S = 30  # before and after a run, in which its traffic must be absent at least once
_FEWEST_AT_ANY_OFFSET = 3
_MOST_OFFSETS = 2000


class _Fit(Flag):
    WITHIN = auto()  # no more requests than the load had, as in one replica's log
    BATCH = auto()
    QUEUE = auto()
    EDGES = auto()  # the traffic comes with the run and goes with it
    COUNTS = WITHIN | BATCH | QUEUE


def line_up(logs: list[ServerLog], levels: list[Level]) -> tuple[list[ServerLog], list[str]]:
    """The logs on the levels' clock, and a note for each file that does not match them."""
    by_source: dict[str, list[ServerLog]] = defaultdict(list)
    for log in logs:
        by_source[log.source].append(log)
    engines = len({(log.source, log.engine) for log in logs if log.samples})
    top, lined_up, notes = highest(levels), [], []
    for source, own in by_source.items():
        traffics = [_Traffic.of(log, engines) for log in own if any(x.active for x in log.samples)]
        offsets_s = _find_offsets_s(traffics, levels) if traffics and top.start_s >= FIRST_DATED_S else []
        if not traffics:
            lined_up += own
        elif len(offsets_s) == 1:
            lined_up += [_moved(log, offsets_s[0]) for log in own]
        elif not offsets_s and any(traffic.resembles(top) for traffic in traffics):
            lined_up += map(_undated, own)
        else:
            lined_up += map(_settings_alone, own)
            why = f"at no offset of its clock does it show the {top.effective_batch:,.0f} running requests"
            why = (
                f"{len(offsets_s):,} stretches of it look alike"
                if offsets_s
                else f"{why} of the highest level"
            )
            notes.append(
                f"{source} does not match this load: {why}. Only its settings are used. Give just the run's "
                "part of it, or follow it with `diagnose sweep --server-log`"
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

    def fit_at(self, offset_s: float, levels: list[Level], fewest: int) -> _Fit:
        def between(start_s: float, end_s: float) -> np.ndarray:
            first, last = self.times_s.searchsorted([start_s + offset_s, end_s + offset_s])
            return self.counts[first:last]

        top = highest(levels)
        loaded = between(top.full_load_start_s or top.start_s, top.full_load_end_s)
        if np.count_nonzero(loaded[:, 1]) < fewest:
            return _Fit(0)
        start_s, end_s = min(x.start_s for x in levels), max(x.end_s for x in levels)
        sides = between(start_s - _EDGE_S, start_s), between(end_s, end_s + _EDGE_S)
        # An idle server may log nothing. What is there on both sides is other people's traffic.
        dips = np.array([side.min(axis=0) if len(side) else (0, 0) for side in sides])
        present = np.median(loaded[:, 1])
        has_edges = present - dips[:, 1].max() >= min(present, top.concurrency) / 2
        fits = (self._fit(counts, top) for counts in (loaded, loaded - dips.min(axis=0) * has_edges))
        return max(fits, key=lambda fit: fit.value) | (_Fit.EDGES if has_edges else _Fit(0))

    def resembles(self, top: Level) -> bool:
        """With no times to go by, its loaded part must look like that level."""
        counts = np.array([(sample.scheduled, sample.active) for sample in self.log.samples])
        loaded = counts[2 * counts[:, 1] >= np.percentile(counts[:, 1], 99)]
        return (_Fit.COUNTS if len(self.times_s) else _Fit.BATCH) in self._fit(loaded, top)

    def _fit(self, counts: np.ndarray, level: Level) -> _Fit:
        ordered, wanted = np.sort(counts, axis=0), np.array([level.effective_batch, level.concurrency])
        lows, highs = ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]
        if (lows > _ALIKE * wanted + _SPARE_REQUESTS).any():
            return _Fit(0)
        has_batch, has_queue = (highs >= wanted / self.engines / _ALIKE - _SPARE_REQUESTS) | self.log.partial
        hides_queue = not self.log.counts_queue or self.log.samples[0].waiting is None
        if not has_batch:
            return _Fit.WITHIN
        return _Fit.COUNTS if has_queue or hides_queue else _Fit.WITHIN | _Fit.BATCH


def _find_offsets_s(traffics: list[_Traffic], levels: list[Level]) -> list[float]:
    """By how much the log's clock may be ahead, on the strongest evidence that there is."""
    top = highest(levels)
    middle_s = ((top.full_load_start_s or top.start_s) + top.full_load_end_s) / 2
    busy_s = np.concatenate([traffic.times_s[traffic.counts[:, 1] > 0] for traffic in traffics])
    any_s = np.unique((busy_s[:: len(busy_s) // _MOST_OFFSETS + 1] - middle_s).round()).tolist()
    # The more offsets are tried, the more must agree for a match to be no chance.
    for offsets_s, fewest, needed in (
        (_ZONES_S, 1, _Fit.COUNTS | _Fit.EDGES),
        ([0], 1, _Fit.COUNTS),
        (any_s, _FEWEST_AT_ANY_OFFSET, _Fit.COUNTS | _Fit.EDGES),
        (_ZONES_S, 1, _Fit.WITHIN | _Fit.EDGES),
        ([0], 1, _Fit.BATCH),
    ):
        found = [x for x in offsets_s if any(needed in each.fit_at(x, levels, fewest) for each in traffics)]
        if 0 in found:
            return [0]
        if found:  # offsets that are close together are one stretch of the log
            gaps = np.flatnonzero(np.diff(found) > top.end_s - top.start_s) + 1
            return [float(np.median(stretch)) for stretch in np.split(np.array(found), gaps)]
    return []


def _settings_alone(log: ServerLog) -> ServerLog:
    return structs.replace(log, samples=[], recent=[], spikes=[], spread=[], events=[], stages={}, life=None)


def _moved(log: ServerLog, offset_s: float) -> ServerLog:
    def moved(samples: list[Sample]) -> list[Sample]:
        return [s if s.time_s is None else structs.replace(s, time_s=s.time_s - offset_s) for s in samples]

    if not offset_s:
        return log
    hours, seconds = divmod(round(abs(offset_s)), 3600)
    apart = f"{hours}:{seconds // 60:02}:{seconds % 60:02} {'ahead of' if offset_s > 0 else 'behind'} UTC"
    note = f"lined up with the load by its traffic{f': its clock is {apart}' * (hours < 24)}"
    lists = {name: moved(getattr(log, name)) for name in ("samples", "recent", "spikes", "spread")}
    life = log.life and Life(*(x and x - offset_s for x in structs.astuple(log.life)))
    return structs.replace(log, **lists, life=life, notes=[*log.notes, note])


def _undated(log: ServerLog) -> ServerLog:
    """Its gaps are kept, and none of it can be taken for a level's by the clock."""
    first_s = min((sample.time_s for sample in log.samples if sample.time_s), default=0)
    note = "all of this is judged: it resembles the highest level, but its times do not line up with it"
    moved = _moved(log, math.floor(first_s) - 1) if first_s >= FIRST_DATED_S else log
    return structs.replace(moved, notes=[*log.notes, *[note] * bool(log.samples)])
