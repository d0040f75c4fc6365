"""Sort what one file says into logs: one for each start of each engine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from batchscope.analysis.formats.skim import Skim
from batchscope.analysis.formats.track import Track
from batchscope.records.server_log import Event, EventKind, Life, Sample, ServerKind, ServerLog, place
from batchscope.records.server_settings import Origin, Precedence, ServerSettings

MOST_SAMPLES = 16_000  # in all of a file's logs
FLEET_SAMPLES = 72_000  # where those are of many engines
_SAMPLES_EACH = 720  # of such an engine
_MOST_TRACKS = 1000
_FEWEST_SAMPLES = 128  # that thinning leaves an engine
_LIMITS = ("max_batch_size", "max_num_tokens", "kv_blocks", "tokens_per_block")
Values = Mapping[str, object]


@dataclass
class _Start:
    """A server process, from its start-up lines on. Its engines share those."""

    settings: ServerSettings = field(default_factory=ServerSettings)
    tracks: dict[str, list[Track]] = field(default_factory=dict)  # by engine, the last used last
    used: Track | None = None
    host: str = ""
    life: Life | None = None


class Collector:
    def __init__(self, source: str, *, thins: bool = True) -> None:
        self.source, self._thins = source, thins
        self.reversed_lines = 0
        self._starts: dict[tuple[ServerKind, str], _Start] = {}
        self._every_start: list[tuple[ServerKind, _Start]] = []
        self._tracks: list[Track] = []
        self._added = 0
        self.share_read = 1.0  # of the file, where its size is known
        self.skim = Skim(2 * MOST_SAMPLES)

    def origin(self, line: int, precedence: Precedence = Precedence.LOGGED) -> Origin:
        return Origin(place(self.source, line, self.reversed_lines), precedence)

    def start_up(self, server: ServerKind, host: str, values: Values, origin: Origin) -> bool:
        """Settings that a server prints as it starts: after samples, they mean that it started again."""
        values = {name: value for name, value in values.items() if value is not None}
        if not values:
            return False
        start = self._start(server, host)
        if start.used and start.used.last and len(self._tracks) < _MOST_TRACKS:
            del self._starts[server, host]
            self.skim.begin_run()
        return self.state(server, host, values, origin)

    def note_starting(self, server: ServerKind, host: str, time_s: float | None) -> None:
        start = self._start(server, host)
        if time_s is not None:
            start.life = Life(start.life.started_s if start.life else time_s, time_s)

    def note_stopping(self, host: str, time_s: float | None) -> bool:
        for server in ServerKind:
            if (start := self._starts.get((server, host))) and (life := start.life):
                start.life = Life(life.started_s, life.ready_s, life.stopped_s or time_s or life.ready_s)
        return True

    def state(self, server: ServerKind, host: str, values: Values, origin: Origin) -> bool:
        """Settings that a server may print at any time."""
        settings = self._start(server, host).settings
        for name, value in values.items():
            settings.state(name, value, origin)
        return any(value is not None for value in values.values())

    def settings(self, server: ServerKind, host: str) -> ServerSettings:
        return self._start(server, host).settings

    def add(
        self, server: ServerKind, host: str, engine: str, sample: Sample, stated: Values | None = None
    ) -> Track:
        """`stated` holds the settings that the sample's own line gave."""
        start, stated = self._start(server, host), stated or {}
        tracks = start.tracks.get(engine, [])
        fitting = [track for track in tracks if _agrees(track.log.settings, stated)]
        if track := next((track for track in reversed(fitting) if track.has(sample)), None):
            return track
        track = _continued(fitting, sample) or self._open(server, host, engine)
        if len(tracks) > 1 and track in tracks:
            tracks.remove(track)
            tracks.append(track)
        settings = track.log.settings
        for name, value in stated.items():
            if value is not None and getattr(settings, name) is None:
                settings.state(name, value, self.origin(sample.line))
        track.add(sample)
        start.used = track
        self._added += 1
        if self._thins and not self._added % 1024:
            self.bound()
        return track

    def track(self, server: ServerKind, host: str, engine: str | None = None) -> Track:
        """That engine's present track; with None, whichever logged last."""
        start = self._start(server, host)
        if engine is not None and start.tracks.get(engine):
            return start.tracks[engine][-1]
        if engine is None and start.used:
            return start.used
        return self._open(server, host, engine or "")

    def warn(self, server: ServerKind, host: str, event: Event, engine: str | None = None) -> bool:
        track = self.track(server, host, engine)
        track.add_event(event)
        if event.kind is EventKind.HANG:  # it names no engine, and one that hangs holds up the others
            for *_, other in self._start(server, host).tracks.values():
                if other is not track:
                    other.add_event(Event(kind=event.kind, line=event.line))
        if event.kind is EventKind.EVICTED:
            track.evictions += event.count
        return True

    def end_gap(self) -> None:
        """Lines were skipped, of engines that still run."""
        for start in self._starts.values():
            for *_, track in start.tracks.values():
                track.skim(self.skim.stride)

    def bound(self) -> None:
        """Thinning at once for the whole file saves building samples that would be dropped later."""
        allowed = max(MOST_SAMPLES, min(FLEET_SAMPLES, _SAMPLES_EACH * len(self._tracks)))
        most: float = allowed
        while sum(len(track.log.samples) for track in self._tracks) > most:
            most = max(allowed * self.share_read, _FEWEST_SAMPLES)
            longest = max(self._tracks, key=lambda track: len(track.log.samples))
            if len(longest.log.samples) <= _FEWEST_SAMPLES:
                break
            longest.thin()

    def logs(self) -> list[ServerLog]:
        """Can be called while reading goes on."""
        logs = []
        for server, start in self._every_start:
            tracks = [track for group in start.tracks.values() for track in group]
            for track in sorted(tracks, key=self._tracks.index):
                log = track.snapshot()
                log.life = start.life
                for name, origin in start.settings.origins.items():
                    if log.settings.precedence(name) is not Precedence.LOGGED:
                        log.settings.state(name, getattr(start.settings, name), origin)
                logs.append(log)
            if not tracks and start.settings.origins:
                logs.append(
                    ServerLog(
                        source=self.source,
                        server=server,
                        settings=start.settings,
                        life=start.life,
                        engine=start.host * bool(start.life),
                    )
                )
        for log in logs:
            log.reversed_lines = self.reversed_lines
        return logs

    def _start(self, server: ServerKind, host: str) -> _Start:
        if (server, host) not in self._starts and len(self._every_start) >= 2 * _MOST_TRACKS:
            host = ""
        if (start := self._starts.get((server, host))) is None:
            start = self._starts[server, host] = _Start(host=host)
            self._every_start.append((server, start))
        return start

    def _open(self, server: ServerKind, host: str, engine: str) -> Track:
        start = self._start(server, host)
        if start.used and not start.used.last:  # it holds only warnings, which name no engine
            track = start.used
            start.tracks = {}
        elif start.used and len(self._tracks) >= _MOST_TRACKS:
            note = f"the file holds over {_MOST_TRACKS:,} engines and restarts; later ones are judged as one"
            start.used.log.notes[:] = [note]
            return start.used
        else:
            track = Track(ServerLog(source=self.source, server=server))
            self._tracks.append(track)
        track.log.engine = " ".join(filter(None, (host, engine)))
        start.tracks.setdefault(engine, []).append(track)
        start.used = track
        return track


def _agrees(settings: ServerSettings, stated: Values) -> bool:
    return all(
        stated.get(name) is None or getattr(settings, name) in (None, stated[name]) for name in _LIMITS
    )


def _continued(tracks: list[Track], sample: Sample) -> Track | None:
    """Engines that share a file without a prefix differ by their counters, and a restart resets its own."""
    if not tracks or sample.iteration is None:
        return tracks[-1] if tracks else None
    best, least = None, math.inf
    for track in reversed(tracks):
        last = track.last
        if last is None or last.iteration is None:
            return track
        advance = sample.iteration - last.iteration
        if last.time_s is not None and sample.time_s is not None:
            elapsed_s = sample.time_s - last.time_s
            if elapsed_s <= 0 and advance == -1:  # exported newest first
                return track
            # A track that went quiet before another began has ended.
            if track is not tracks[-1] and advance > 1 and elapsed_s > 0 and _follows(tracks[-1], sample):
                continue
        if 0 < advance < least:
            best, least = track, advance
    return best


def _follows(track: Track, sample: Sample) -> bool:
    last = track.last
    return last is not None and (last.iteration or 0) < (sample.iteration or 0)
