"""Inputs that keep giving: a growing file, a pipe, a metrics URL."""

import base64
import os
import queue
import stat
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol
from urllib.parse import quote, unquote_to_bytes, urlsplit

from batchscope.analysis.evidence.input_file import STDIN, InputFile, read_input_file
from batchscope.analysis.formats.blocks import BLOCK_BYTES, Decoder
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import Address, parse_url
from batchscope.records.settings import LoadSettings
from batchscope.records.text import is_compressed
from batchscope.workflows.metrics_route import MetricsRoute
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


class MetricsUrl:
    has_ended = False

    def __init__(self, url: str, key_variable: str | None = None) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise InputError("A URL must be an address such as http://127.0.0.1:8000.") from error
        credentials, _, host = parts.netloc.rpartition("@")
        bare = parse_url(parts._replace(netloc=host, query="").geturl(), "A URL")
        token = base64.b64encode(unquote_to_bytes(credentials)).decode()
        keyed = Address.of(bare.geturl(), LoadSettings(api_key_env=key_variable))
        address = Address(
            bare._replace(path=bare.path or "/metrics"),
            {"Authorization": f"Basic {token}"} if credentials else keyed.headers,
            query=quote(parts.query, safe="=&%+/:,[]"),
        )
        self._route = MetricsRoute(address, is_asked_for=bool(bare.path))
        self.file, self._has_answered = InputFile(address.url), False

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
