"""Collect a server's metrics, log and settings during a sweep, on the sweep's own clock.

While load runs, bytes are only put aside: parsing them would delay the clients' timestamps.
"""

import contextlib
import functools
import math
import tempfile
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from batchscope.analysis.evidence.input_file import InputFile
from batchscope.analysis.evidence.replica import host_of
from batchscope.analysis.formats.blocks import Decoder
from batchscope.analysis.servers import SERVERS
from batchscope.errors import BatchscopeError, InputError, ServerError, describe
from batchscope.loadgen.address import Address, parse_url
from batchscope.loadgen.target import Target
from batchscope.records.choices import WireProtocol
from batchscope.records.server_log import LAST_DATED_S, Life, Sample, ServerKind, ServerLog
from batchscope.records.settings import LoadSettings
from batchscope.runtime import now_s
from batchscope.terminal import notify
from batchscope.workflows.metrics_route import HOW_TO_WATCH_TRTLLM, TRTLLM_PATH, MetricsRoute, WouldDisturb
from batchscope.workflows.tail import Tail

_INTERVAL_S = 0.4
_LONG_RUN_S, _LONG_INTERVAL_S = 120, 2.0
_FIRST_SCRAPE_TIMEOUT_S, _SCRAPE_TIMEOUT_S, _STUCK_S = 15, 5, 1


class _Feed:
    """One source's bytes, each with the time at which it came."""

    def __init__(self, name: str, stack: contextlib.ExitStack, *, in_replies: bool) -> None:
        self.file, self._in_replies, self._decoder = InputFile(name), in_replies, Decoder()
        self._spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pieces: list[tuple[float, int]] = []
        self._lock = threading.Lock()
        self._last_lines: list[int] = []
        self._times_s: list[float] = []
        self._old_lines = 0
        self.latest = b""

    def put(self, data: bytes, time_s: float) -> None:
        with self._lock:
            self._spool.write(data)
            self.latest = data
            self._pieces.append((time_s, len(data)))

    def read_old(self, tail: Tail) -> None:
        """Of what a log held before the sweep, only the settings count."""
        while data := tail.read():
            self.file.add(self._decoder.decode(data))
        self.file.finish()
        self._old_lines = self.file.lines_read + self.file.lines_skipped

    def logs(self) -> list[ServerLog]:
        with self._lock:
            self._spool.seek(0)
            for time_s, size in self._pieces:
                self._parse(self._spool.read(size), time_s)
                time.sleep(0)  # under Locust a load may be running, in this thread
            self._pieces.clear()
            self._spool.seek(0)
            self._spool.truncate()
        self.file.finish()
        logs = self.file.logs
        latest = {host_of(log): log for log in logs}
        # An earlier start in the same file is not the server that was loaded.
        return [self._aligned(log) for log in logs if latest[host_of(log)] is log or not self._is_old(log)]

    def _parse(self, data: bytes, time_s: float) -> None:
        file = self.file
        file.metrics.clock_s = time_s
        file.add(self._decoder.decode(data, final=self._in_replies))
        if self._in_replies:
            file.finish()
        self._last_lines.append(file.lines_read + file.lines_skipped)
        self._times_s.append(time_s)

    def _is_old(self, log: ServerLog) -> bool:
        return bool(log.recent) and log.recent[-1].line <= self._old_lines

    def _aligned(self, log: ServerLog) -> ServerLog:
        """A line is read after it is written, so the least delay is the clocks' offset, zone and all."""

        def seen_s(sample: Sample) -> float:
            return self._times_s[min(bisect_left(self._last_lines, sample.line), len(self._times_s) - 1)]

        def moved(samples: list[Sample]) -> list[Sample]:
            new = (sample for sample in samples if sample.line > self._old_lines)
            return [
                structs.replace(s, time_s=seen_s(s) if s.time_s is None else s.time_s + offset_s) for s in new
            ]

        timed = [(s, s.time_s) for s in log.samples if s.line > self._old_lines and s.time_s is not None]
        offset_s = min((seen_s(sample) - time_s for sample, time_s in timed), default=0.0)
        if not any(time_s % 1 for _, time_s in timed):  # whole seconds must not come to look precise
            offset_s = round(offset_s)
        events = [event for event in log.events if event.line > self._old_lines]
        return structs.replace(
            log,
            samples=moved(log.samples),
            recent=moved(log.recent[-64:]),
            spikes=moved(log.spikes),
            spread=moved(log.spread),
            events=events,
        )


class _Scraper:
    def __init__(self, name: str, route: MetricsRoute, feed: _Feed) -> None:
        self.name, self._route, self.feed = name, route, feed
        self._missed: list[str] = []  # why, for each scrape
        self._asked_s = math.inf  # of the scrape that is under way

    def scrape(self, ticks: Iterator[None]) -> None:
        for _ in ticks:
            self._asked_s = now_s()
            try:
                status, body = self._route.get(_SCRAPE_TIMEOUT_S)
            except WouldDisturb as error:
                notify(f"warning: {error}")
                return
            except BatchscopeError as error:  # a busy server may miss a scrape
                self._missed.append(str(error))
                self.feed.latest = b""
                continue
            finally:
                self._asked_s = math.inf
            if status == 200:
                self.feed.put(body, now_s())
            elif (status < 500 and status != 429) or status == 501:
                return

    def warn_of_misses(self) -> None:
        is_stuck = now_s() - self._asked_s > _STUCK_S
        if missed := self._missed + ["It was still not answering at the end."] * is_stuck:
            notify(f"warning: {self._route.address.url} missed {len(missed):,} of its scrapes. {missed[0]}")


def _short_names(names: Sequence[str]) -> list[str]:
    """As little of each path as tells them apart, since a run folder is passed around."""
    parts = [Path(name).absolute().parts for name in names]
    depths = range(1, max(map(len, parts), default=0))
    depth = next((n for n in depths if len({each[-n:] for each in parts}) == len(set(parts))), 1)
    return [str(Path(*each[-depth:])) for each in parts]


class ServerWatch:
    def __init__(
        self, stack: contextlib.ExitStack, load: LoadSettings, target: Target, address: Address
    ) -> None:
        self._stack, self._address, self._target = stack, address, target
        self._feeds: list[_Feed] = []
        self._stopped = threading.Event()
        self._is_http = target.protocol is not WireProtocol.TRITON_GRPC
        self._life = Life(now_s(), now_s(), LAST_DATED_S)
        routes = {url: self._named_route(url) for url in load.metrics_urls} or self._own_route()
        self._scrapers = [
            _Scraper(name, route, self._feed(route.address.url, in_replies=True))
            for name, route in routes.items()
        ]
        self._tails: list[tuple[str, Tail, _Feed]] = []
        for name, shown in zip(load.server_logs, _short_names(load.server_logs), strict=True):
            tail, feed = Tail(Path(name)), self._feed(shown, in_replies=False)
            stack.callback(tail.close)
            feed.read_old(tail)
            self._tails.append((name, tail, feed))
        self._tail_lock = threading.Lock()
        scrapes = (functools.partial(each.scrape, self._ticks()) for each in self._scrapers)
        for work in (*scrapes, self._follow, self._fetch_settings):
            threading.Thread(target=self._quietly, args=(work,), daemon=True).start()
        stack.callback(self._stopped.set)

    def logs(self) -> list[ServerLog]:
        self._read_tails()
        logs = []
        for feed in list(self._feeds):
            try:
                logs += feed.logs()
            except (InputError, OSError) as error:  # the load's own figures are still worth having
                notify(f"warning: {feed.file.source} is left out from here on. {describe(error)}")
                self._feeds.remove(feed)
        # A log that the user named is of a server that is up, though it may have nothing to say.
        return [
            log if log.is_scraped or not log.life else structs.replace(log, life=self._life) for log in logs
        ]

    def running_and_waiting(self) -> tuple[int | None, int | None]:
        """By the latest scrapes alone, which is quick enough to ask while load runs."""
        samples = []
        for scraper in self._scrapers:
            file = InputFile(scraper.name)
            with contextlib.suppress(InputError):
                file.add(Decoder().decode(scraper.feed.latest, final=True))
                file.finish()
                samples += [log.recent[-1] for log in file.logs if log.recent]
        waiting = [each.waiting for each in samples if each.waiting is not None]
        return sum(each.scheduled for each in samples) if samples else None, sum(waiting) if waiting else None

    def warn_of_silence(self) -> None:
        """A source that the user named, and that gave nothing, is most likely the wrong one."""
        for scraper in self._scrapers:
            scraper.warn_of_misses()
        has_samples = any(log.samples or log.stages or log.router for log in self.logs())
        named = [(each.name, each.feed) for each in self._scrapers] + [
            (x, feed) for x, _, feed in self._tails
        ]
        for name, feed in named:
            if name and feed in self._feeds and not (feed.logs() and has_samples):
                notify(f"warning: {name} showed nothing of the server's batch during the sweep.")

    def _own_route(self) -> dict[str, MetricsRoute]:
        """A route that may disturb the server shows that here, before any load."""
        own, server = self._address, self._target.server
        path = own.parts.path + (TRTLLM_PATH if server is ServerKind.TRTLLM else "/metrics")
        route = MetricsRoute(replace(own, parts=own.parts._replace(path=path)), is_asked_for=False)
        if self._is_http and server in (ServerKind.TRTLLM, None):
            with contextlib.suppress(ServerError):  # the scrapes will say so
                if route.get(_SCRAPE_TIMEOUT_S)[0] == 404 and server:
                    notify(f"The server's metrics are not read. {HOW_TO_WATCH_TRTLLM}")
        return {"": route} if self._is_http else {}

    def _named_route(self, url: str) -> MetricsRoute:
        own = self._address
        parts = parse_url(url, "--metrics-url")
        # The key was meant for the server's own address.
        headers = own.headers if parts[:2] == own.parts[:2] else {}
        address = Address(parts._replace(path=parts.path or "/metrics"), headers, own.ca_file)
        route = MetricsRoute(address, is_asked_for=bool(parts.path))
        status = route.get(_FIRST_SCRAPE_TIMEOUT_S)[0]
        if status == 401 and not self._is_http and address.host == own.host:  # the gRPC server's other port
            address.headers = own.headers
            status = route.get(_FIRST_SCRAPE_TIMEOUT_S)[0]
        if status != 200:
            raise InputError(f"--metrics-url: {address.url} answered {status}.")
        return route

    def _feed(self, name: str, *, in_replies: bool) -> _Feed:
        self._feeds.append(_Feed(name, self._stack, in_replies=in_replies))
        return self._feeds[-1]

    def _quietly(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (BatchscopeError, ValueError):  # the spool closes when the sweep ends
            pass
        except OSError as error:
            notify(f"warning: the server's side is no longer recorded: {error.strerror}.")

    def _ticks(self) -> Iterator[None]:
        start_s = now_s()
        while not self._stopped.wait(_INTERVAL_S if now_s() - start_s < _LONG_RUN_S else _LONG_INTERVAL_S):
            yield

    def _follow(self) -> None:
        for _ in self._ticks() if self._tails else ():
            self._read_tails()

    def _read_tails(self) -> None:
        with self._tail_lock:
            for _, tail, feed in self._tails:
                while data := tail.read():
                    feed.put(data, now_s())

    def _fetch_settings(self) -> None:
        server = self._target.server
        for path in SERVERS[server].settings_paths if server and self._is_http else []:
            status, body = self._address.get(path)
            if status == 200:
                self._feed(self._address.url + path, in_replies=True).put(body, now_s())
                return
