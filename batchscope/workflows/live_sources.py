"""Inputs that keep giving: a growing file, a pipe, a metrics URL, a Prometheus."""

import os
import queue
import re
import stat
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from batchscope.analysis.evidence.input_file import STDIN, InputFile, read_input_file
from batchscope.analysis.formats.blocks import BLOCK_BYTES, Decoder
from batchscope.analysis.formats.metrics.saved import SavedSeries
from batchscope.analysis.servers import METRICS
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import Address
from batchscope.records.text import is_compressed
from batchscope.workflows.metrics_route import MetricsRoute
from batchscope.workflows.prometheus import Prometheus
from batchscope.workflows.source_options import SourceOptions
from batchscope.workflows.tail import Tail

_TIMEOUT_S = 10
_MOST_QUEUED_READS = 256


class LiveSource(Protocol):
    file: InputFile
    has_ended: bool  # its writer has closed it

    def poll(self) -> None:
        """Read whatever is new into `file`."""


def follow_path(path: Path) -> LiveSource:
    try:
        if path == STDIN:
            return Pipe(sys.stdin.fileno, "stdin")
        if not stat.S_ISREG(path.stat().st_mode):
            return Pipe(lambda: os.open(path, os.O_RDONLY), str(path))
        with path.open("rb") as stream:
            is_archive = is_compressed(stream)
        return Archive(path) if is_archive else GrowingFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class Archive:
    has_ended = False

    def __init__(self, path: Path) -> None:
        self.file = read_input_file(path)

    def poll(self) -> None:
        pass


class GrowingFile:
    has_ended = False

    def __init__(self, path: Path) -> None:
        self.file = InputFile(str(path))
        self._tail, self._decoder, self._is_new = Tail(path), Decoder(), True

    def poll(self) -> None:
        grew = False
        while not self._decoder.is_binary and (data := self._tail.read()):
            block, grew = self._decoder.decode(data), True
            is_whole = self._is_new and len(data) < BLOCK_BYTES  # a script's last line may have no newline
            block += self._decoder.decode(b"", final=True) if is_whole else b""
            self.file.add(b"" if self._decoder.is_binary else block)
        if not grew:  # a log's last line is taken when it stops growing
            self.file.add(self._decoder.decode(b"", final=True))
        self._is_new = False
        self.file.finish()


class Pipe:
    def __init__(self, open_it: Callable[[], int], name: str) -> None:
        """It is opened on the reader's thread, since opening a named pipe waits for a writer."""
        self._error: OSError | None = None
        self.file, self.has_ended = InputFile(name), False
        self._decoder = Decoder()
        self._reads: queue.Queue[bytes] = queue.Queue(_MOST_QUEUED_READS)
        threading.Thread(target=self._read, args=(open_it,), daemon=True).start()

    def poll(self) -> None:
        while not self.has_ended and not self._reads.empty():
            parts = [self._reads.get() for _ in range(self._reads.qsize())]
            self.has_ended = not parts[-1]
            self.file.add(self._decoder.decode(b"".join(parts), final=self.has_ended))
            if len(parts) < _MOST_QUEUED_READS // 2:  # else the writer is ahead, with a backlog to give
                break
            time.sleep(0.01)
        self.file.finish()
        if self._error:
            raise InputError(f"Cannot read {self.file.source}: {self._error.strerror}.")

    def _read(self, open_it: Callable[[], int]) -> None:
        try:
            descriptor = open_it()
            while data := os.read(descriptor, 1 << 16):
                self._reads.put(data)
        except OSError as error:
            self._error = error
        finally:
            self._reads.put(b"")


def open_url(url: str, options: SourceOptions, usual_span_s: float) -> LiveSource:
    """A server's metrics, or else a Prometheus that has them. It has been polled once."""
    address = options.address_of(url)
    history = PrometheusUrl(address, options, usual_span_s)
    is_a_query = address.query and re.search(r"/api/v1/query(?:_range)?$", address.parts.path)
    may_be_history = not (is_a_query or address.parts.path.endswith(("/metrics", "/federate")))
    if not (may_be_history and (options.has_range or options.matchers)):
        scraped = MetricsUrl(address)
        try:
            scraped.poll()
        except InputError:
            if not (may_be_history and history.server.answers()):
                raise
        else:
            if scraped.file.logs or not (may_be_history and history.server.answers()):
                return scraped
    history.poll()
    return history


class PrometheusUrl:
    """Each poll replaces the last, with a time of the same length that ends now."""

    has_ended = False

    def __init__(self, address: Address, options: SourceOptions, usual_span_s: float) -> None:
        self.server, self._until_s = Prometheus(address, options.matchers), options.until_s
        self._since_s, self._span_s = options.since_s, usual_span_s
        self.file = InputFile(self.server.address.url)

    def poll(self) -> None:
        end_s = self._until_s or time.time()
        if self._since_s:
            self._span_s, self._since_s = end_s - self._since_s, None
        series = self.server.read(end_s - self._span_s, end_s)
        self.file.saved = SavedSeries(self.file.source, METRICS, series=series, warnings=self.server.warnings)


class MetricsUrl:
    has_ended = False

    def __init__(self, address: Address) -> None:
        whole = replace(address, parts=address.parts._replace(path=address.parts.path or "/metrics"))
        self._route = MetricsRoute(whole, is_asked_for=bool(address.parts.path))
        self.file, self._has_answered = InputFile(whole.url), False

    def poll(self) -> None:
        status, body = self._route.get(_TIMEOUT_S)
        hint = " Put its key in a variable, and name that with --api-key-env NAME." * (status in (401, 403))
        answer = f"{self.file.source} answered {status}.{hint}"
        if status != 200 and (self._has_answered or status == 429):  # so the URL is right, and it may pass
            raise ServerError(answer)
        if status in (404, 501):
            raise InputError(
                f"{answer} llama-server needs --metrics, SGLang --enable-metrics, and Triton serves them on "
                "port 8002."
            )
        if status != 200:
            raise (ServerError if status >= 500 else InputError)(answer)
        self._has_answered = True
        self.file.metrics.clock_s = time.time()
        self.file.add(Decoder().decode(body, final=True))
        self.file.finish()
