"""Cut a replica's log where its load steps, and a long stretch into parts, so that each is judged apart."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

from batchscope.analysis.evidence.replica import Replica
from batchscope.analysis.evidence.window import NEAR, Context, Window, loaded
from batchscope.analysis.stats.curve import IN_FLIGHT, Point, Series
from batchscope.records.server_log import Sample

_PART_S = 60
_PART_SNAPSHOTS, _PART_STEPS = 6, 200  # at least
_MOST_PARTS, _MOST_PARTS_OF_A_FLEET = 120, 6000
_PLATEAU_READINGS = 3
_LEAST_CURVE_BATCH = 8  # a smaller one stays level for a while by chance


def windows_of(replica: Replica, context: Context) -> list[Window]:
    """In order of time. There is always one, if only of the settings."""
    samples = replica.samples
    plateaus = _plateaus(samples)
    in_fleet = sum(len(each.samples) for each in context.fleet.replicas) if context.fleet else 0
    shortest = max(len(samples) // _MOST_PARTS, in_fleet // _MOST_PARTS_OF_A_FLEET)
    starts = [0, *(start for start, _ in plateaus[1:]), len(samples)]
    parts: list[tuple[list[Sample], list[Sample]]] = []  # all its samples, and those under load
    for (start, end), plateau in itertools.zip_longest(itertools.pairwise(starts), plateaus):
        steady = set(map(id, samples[slice(*plateau)])) if plateau else None
        for part in _parts(samples[start:end], shortest):
            level = [sample for sample in part if steady and id(sample) in steady]
            parts.append((part, loaded(level or part)))
    curve = _curve(replica, [samples[start:end] for start, end in plateaus])
    peak = max((sample.active for _, under_load in parts for sample in under_load), default=0)
    windows = []
    for part, under_load in filter(lambda each: each[1], parts):
        load = max(sample.active for sample in under_load)
        own = context
        if 2 * load < peak or (plateaus and load < NEAR * peak):  # what is said of the load is of its top
            own = replace(
                context, series=None, clients=None, own_clients=None if plateaus else context.clients and load
            )
        if curve and not own.series:
            own = replace(own, series=curve.up_to(load))
        windows.append(Window(replica, own, under_load, [sample for sample in part if sample.active]))
    return _with_events(windows or [Window(replica, context)])


def _plateaus(samples: list[Sample]) -> list[tuple[int, int]]:
    """Where each load of a stepped test begins and ends. There are none unless they are most of the log."""
    readings = list(_readings(samples))
    runs: list[list[tuple[int, int, int]]] = []
    for reading in readings:
        if runs and NEAR * runs[-1][0][0] <= reading[0] <= runs[-1][0][0] / NEAR:
            runs[-1].append(reading)
        else:
            runs.append([reading])
    runs = [run for run in runs if len(run) >= _PLATEAU_READINGS and run[0][0]]
    loads = [run[0][0] for run in runs]
    is_most = sum(map(len, runs)) >= 2 / 3 * sum(bool(load) for load, _, _ in readings)
    is_stepped = is_most and len(runs) <= _MOST_PARTS and runs and min(loads) < NEAR**2 * max(loads)
    return [(run[0][1], run[-1][2]) for run in runs] if is_stepped else []


def _readings(samples: list[Sample]) -> Iterator[tuple[int, int, int]]:
    """The load in each second, with the range of its samples. A client is absent between its requests."""

    def second(index: int) -> float:
        sample = samples[index]
        if sample.time_s is not None:
            return sample.time_s // 1
        return index if sample.iteration is None else index // _PART_STEPS

    for _, same in itertools.groupby(range(len(samples)), second):
        indices = list(same)
        yield max(samples[index].active for index in indices), indices[0], indices[-1] + 1


def _parts(samples: list[Sample], shortest: int) -> list[list[Sample]]:
    """A long queue is cut out first, so that its start is exact and a short incident is not averaged away."""
    if len(even := _even_parts(samples, shortest)) == 1 or samples[0].iteration is not None:
        return even
    edges = [0]
    for start, end in _long_queues(samples):
        if start - edges[-1] >= _PLATEAU_READINGS:
            edges += [start, end]
        else:  # too little lies between the two
            edges[max(1, len(edges) - 1) :] = [end]
    if len(edges) > 1 and len(samples) - edges[-1] < _PLATEAU_READINGS:
        edges.pop()
    spans = itertools.pairwise([*edges, len(samples)])
    return [part for start, end in spans for part in _even_parts(samples[start:end], shortest)]


def _long_queues(samples: list[Sample]) -> list[tuple[int, int]]:
    runs, start = [], 0
    for is_queue, run in itertools.groupby(samples, lambda s: (s.waiting or 0) > (1 - NEAR) * s.active):
        end = start + sum(1 for _ in run)
        lasted_s = (samples[end - 1].time_s or 0) - (samples[start].time_s or 0)
        runs += [(start, end)] * (is_queue and end - start >= _PLATEAU_READINGS and lasted_s >= _PART_S)
        start = end
    return sorted(sorted(runs, key=lambda run: run[0] - run[1])[: _MOST_PARTS // 4])


def _even_parts(samples: list[Sample], shortest: int) -> list[list[Sample]]:
    has_steps = bool(samples) and samples[0].iteration is not None
    fewest = max(_PART_STEPS if has_steps else _PART_SNAPSHOTS, shortest)
    parts: list[list[Sample]] = [[]]
    for sample in samples:
        if len(part := parts[-1]) >= fewest:
            start_s, now_s = part[0].time_s, sample.time_s
            if (
                len(part) >= 10 * fewest
                if start_s is None or now_s is None
                else abs(now_s - start_s) >= _PART_S
            ):
                parts.append([])
        parts[-1].append(sample)
    if len(parts) > 1 and 2 * len(parts[-1]) < len(parts[-2]):
        parts[-2:] = [parts[-2] + parts[-1]]
    return parts if len(parts) > 2 else [samples]


def _curve(replica: Replica, plateaus: list[list[Sample]]) -> Series | None:
    """A stepped test's log holds its own curve."""
    points = {}
    for samples in plateaus:
        rated = [sample for sample in samples if id(sample) in replica.mean_batches]
        if rate := fmean([sample.output_tokens_per_s or 0 for sample in rated] or [0]):
            load = round(median(sample.active for sample in rated))
            points[load] = Point(load, rate)
    return (
        Series([points[load] for load in sorted(points)], counts=IN_FLIGHT)
        if max(points, default=0) >= _LEAST_CURVE_BATCH
        else None
    )


def _with_events(windows: list[Window]) -> list[Window]:
    ends = sorted(
        (max(s.line for s in window.busy or [Sample(line=0, scheduled=0)]), at)
        for at, window in enumerate(windows)
    )
    for event in windows[0].replica.log.events:
        windows[ends[min(bisect_left(ends, (event.line, 0)), len(ends) - 1)][1]].events.append(event)
    return windows
