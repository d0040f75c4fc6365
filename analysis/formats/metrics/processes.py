"""Follow each scraped process by its counters.

Counters that fall belong to another process. If the earlier one never comes back, it was restarted. If it
does, the scrapes come through a load balancer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from batchscope.analysis.formats.collector import Collector
from batchscope.analysis.formats.metrics.scrape import PROGRESS, Metrics, Readings, add_reading
from batchscope.analysis.formats.track import Track
from batchscope.records.server_log import Event, Router, ServerKind, Stage

_COUNTERS = (*PROGRESS, "request_s", "served")
_SETTLED_SCRAPES = 3  # in a row, after which a process is taken to answer alone
_MOST_BEHIND = 64  # processes behind one address that are remembered
_BALANCED = (
    "these metrics come through a load balancer, from {count} or more replicas in turn. "
    "Name each replica's own address, to see them all at once"
)
_Counters = dict[tuple[str, str], float]  # by engine and concept


@dataclass(eq=False)
class _Process:
    key: str
    started_s: float | None
    first_source: str
    scrapes: int = 0
    totals: list[tuple[Track, Event]] = field(default_factory=list)  # of its first scrape
    readings: Readings = field(default_factory=dict)
    counters: _Counters = field(default_factory=dict)
    tracks: dict[Track, str] = field(default_factory=dict)  # each with its engine

    def growth_to(self, counters: _Counters, started_s: float | None) -> float | None:
        """None if those cannot be its own."""
        # The machine's boot time, which a start is counted from, may jitter by a whole second.
        if started_s and self.started_s and round(abs(started_s - self.started_s), 2) not in (0, 1):
            return None
        steps = [counters[name] - self.counters[name] for name in counters.keys() & self.counters.keys()]
        return None if any(step < 0 for step in steps) else sum(steps)


@dataclass
class _Target:
    processes: list[_Process] = field(default_factory=list)  # the last to answer is last
    answers_in_a_row: int = 0
    behind: list[_Process] = field(default_factory=list)  # a load balancer


class Processes:
    def __init__(self, collector: Collector, metrics: Mapping[ServerKind, Metrics]) -> None:
        self._collector, self._metrics = collector, metrics
        self._targets: dict[tuple[ServerKind, str], _Target] = {}
        self._in_other_files: dict[tuple[ServerKind, str], _Process] = {}
        self._count = 0

    def follow(self, other: "Processes") -> None:
        last = {key: target.processes[-1] for key, target in other._targets.items()}
        self._in_other_files = other._in_other_files | last

    def add(self, server: ServerKind, name: str, readings: Readings) -> dict[Track, str]:
        """One scrape of the target with that name. Gives the tracks that took it, each with its engine."""
        counters = {
            (engine, concept): reading.values[concept]
            for engine, reading in readings.items()
            for concept in _COUNTERS
            if concept in reading.values
        }
        target = self._targets.setdefault((server, name), _Target())
        started_s = next(iter(readings.values())).started_s
        process = _recognised(target, counters, started_s) or self._begin(server, name, counters, started_s)
        _note_answer(target, process)
        tracks = self._add_readings(server, process, readings)
        process.readings |= readings
        process.counters |= counters
        _forget_totals(process)
        for each in target.behind or [process]:
            self._describe(each, name, target.behind)
        return tracks

    def _begin(self, server: ServerKind, name: str, counters: _Counters, started_s: float | None) -> _Process:
        self._count += 1
        process = _Process(f"{name} #{self._count}", started_s, self._collector.source)
        other = self._in_other_files.pop((server, name), None)
        if other and counters and (grown := other.growth_to(counters, started_s)) is not None:
            process.first_source = other.first_source
            if not grown:  # else it may yet be another start, whose rates would be wrong
                process.readings = dict(other.readings)
        return process

    def _add_readings(self, server: ServerKind, process: _Process, readings: Readings) -> dict[Track, str]:
        collector, metrics = self._collector, self._metrics[server]
        if metrics.routes:
            log = collector.track(server, process.key, "").log
            log.router = log.router or Router(server=server, source=collector.source)
            metrics.routes(log.router, readings, process.readings)
            return {}
        tracks: dict[Track, str] = {}
        shared: list[Stage] = []  # that stand around all of a server's engines
        for engine, reading in readings.items():
            before, stages = process.readings.get(engine), metrics.stages(reading)
            settings = collector.settings(server, process.key)
            if any(not name.startswith("stage") and not name.endswith("_info") for name in reading.values):
                key = server, process.key, engine
                track = add_reading(collector, key, reading, before, metrics.stated(reading))
                track.log.stages |= {stage.name: stage for stage in stages}
                tracks[track], settings = engine, track.log.settings
                stages *= any(name.startswith("stage") for name in reading.values)
            shared += stages
            if reading.info and not (before and process.tracks and before.info == reading.info):
                line = min(line for name, line in reading.lines.items() if name.endswith("_info"))
                for name, value in metrics.settings(reading).items():
                    settings.state(name, value, collector.origin(line))
        if shared and not tracks:
            tracks[collector.track(server, process.key, "metrics")] = "metrics"
        for track in tracks:
            track.log.stages |= {stage.name: stage for stage in shared}
        process.tracks |= tracks
        return tracks

    def _describe(self, process: _Process, name: str, behind: list[_Process]) -> None:
        backend = f"backend={behind.index(process) + 1}" if behind else ""
        for track, engine in process.tracks.items():
            track.log.engine = " ".join(filter(None, [name, backend, engine]))
            if process.first_source != self._collector.source:
                track.log.continues = process.first_source
            if behind:
                track.log.notes[:] = [_BALANCED.format(count=len(behind))]


def _forget_totals(process: _Process) -> None:
    """A first scrape counts events since the start. They may be long past, once later ones can tell."""
    process.scrapes += 1
    if process.scrapes == 1:
        process.totals = [(track, event) for track in process.tracks for event in track.log.events]
    elif process.scrapes == _SETTLED_SCRAPES:
        for track, event in process.totals:
            track.log.events.remove(event)


def _recognised(target: _Target, counters: _Counters, started_s: float | None) -> _Process | None:
    """Of several that fit, the one that has least to catch up."""
    is_settled = target.answers_in_a_row >= _SETTLED_SCRAPES and not target.behind
    fitting = {}
    for process in reversed(target.processes):
        if (grown := process.growth_to(counters, started_s)) is not None:
            if is_settled and process is target.processes[-1]:
                return process
            fitting[process] = grown
    return min(fitting, key=fitting.__getitem__, default=None)


def _note_answer(target: _Target, process: _Process) -> None:
    if target.processes[-1:] == [process]:
        target.answers_in_a_row += 1
        if target.answers_in_a_row > _MOST_BEHIND and not target.behind:
            target.processes = [process]
        return
    if process in target.processes:
        since = target.processes[target.processes.index(process) :]
        for each in (each for each in since if each not in target.behind):
            target.behind.append(each)
            for sample in (sample for track in each.tracks for sample in track.log.samples):
                # Until now, a rate may have been taken between two processes.
                sample.output_tokens_per_s = sample.prompt_tokens_per_s = sample.paused = None
        target.processes.remove(process)
    target.processes = [*target.processes[1 - _MOST_BEHIND :], process]
    target.answers_in_a_row = 1
