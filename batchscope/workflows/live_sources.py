"""Inputs that keep giving: a growing file, a pipe, a metrics URL."""

import base64
import http.client
import os
import queue
import stat
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO, Protocol

from batchscope.analysis.readers.input_file import STDIN, InputFile, read_input_file
from batchscope.analysis.readers.text import BLOCK_BYTES, GZIP_MAGIC, Decoder
from batchscope.errors import InputError, ServerError

_TIMEOUT_S = 10
_LARGEST_REPLY_BYTES = 1 << 26
_MOST_QUEUED_READS = 256


class LiveSource(Protocol):
    file: InputFile
    has_ended: bool  # its writer has closed it

    def poll(self) -> None:
        """Read whatever is new into `file`."""


def follow_path(path: Path) -> LiveSource:
    try:
        if path == STDIN:
            return Pipe(sys.stdin.fileno(), "stdin")
        if not stat.S_ISREG(path.stat().st_mode):
            return Pipe(os.open(path, os.O_RDONLY), str(path))
        with path.open("rb") as stream:
            is_archive = stream.read(2) == GZIP_MAGIC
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
        self._path, self._decoder = path, Decoder()
        self._stream: IO[bytes] = path.open("rb")

    def poll(self) -> None:
        # A last line with no newline is taken at once from a script, and from a log when it stops growing.
        is_first = self._stream.tell() == 0
        self._drain(whole=is_first)
        try:
            status = self._path.stat()
            rotated = status.st_ino != os.fstat(self._stream.fileno()).st_ino
            if rotated or status.st_size < self._stream.tell():
                stream = self._path.open("rb")
                self._stream.close()
                self._stream, self._decoder = stream, Decoder()
                self._drain(whole=False)
        except FileNotFoundError:
            pass  # between a rotation's two steps
        self.file.finish()

    def _drain(self, *, whole: bool) -> None:
        data = self._stream.read(BLOCK_BYTES)
        whole |= not data
        while not self._decoder.is_binary:
            following = self._stream.read(BLOCK_BYTES) if len(data) == BLOCK_BYTES else b""
            block = self._decoder.decode(data, final=whole and not following)
            self.file.add(b"" if self._decoder.is_binary else block)
            if not (data := following):
                break


class Pipe:
    def __init__(self, descriptor: int, name: str) -> None:
        self.file, self.has_ended = InputFile(name), False
        self._decoder = Decoder()
        self._reads: queue.Queue[bytes] = queue.Queue(_MOST_QUEUED_READS)
        threading.Thread(target=self._read, args=(descriptor,), daemon=True).start()

    def poll(self) -> None:
        while not self.has_ended and not self._reads.empty():
            parts = [self._reads.get() for _ in range(self._reads.qsize())]
            self.has_ended = not parts[-1]
            self.file.add(self._decoder.decode(b"".join(parts), final=self.has_ended))
            if len(parts) < _MOST_QUEUED_READS // 2:  # else the writer is ahead, with a backlog to give
                break
            time.sleep(0.01)
        self.file.finish()

    def _read(self, descriptor: int) -> None:
        try:
            while data := os.read(descriptor, 1 << 16):
                self._reads.put(data)
        finally:
            self._reads.put(b"")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Only the address that the user named is contacted."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class MetricsUrl:
    has_ended = False

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError("it has no host")
        except ValueError as error:
            raise InputError(f"That is not a valid URL: {error}.") from error
        credentials, _, address = parts.netloc.rpartition("@")
        parts = parts._replace(netloc=address, path="/metrics" if parts.path in ("", "/") else parts.path)
        self._request = urllib.request.Request(parts.geturl())
        if credentials:
            token = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
            self._request.add_header("Authorization", f"Basic {token}")
        self.file = InputFile(parts._replace(query="", fragment="").geturl())  # a query may hold a key
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler({}))

    def poll(self) -> None:
        name = self.file.source
        try:
            with self._opener.open(self._request, timeout=_TIMEOUT_S) as reply:
                body = reply.read(_LARGEST_REPLY_BYTES)
        except urllib.error.HTTPError as error:
            if error.code in (404, 501):
                raise InputError(
                    f"{name} answered {error.code}. llama-server needs --metrics, SGLang "
                    "--enable-metrics, and "
                    "Triton serves them on port 8002."
                ) from error
            raise (ServerError if error.code >= 500 else InputError)(
                f"{name} answered {error.code}."
            ) from error
        except (http.client.InvalidURL, UnicodeError) as error:
            raise InputError(f"{name} is not a valid URL.") from error
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"Cannot read {name}: {getattr(error, 'reason', error)}.") from error
        self.file.metrics.clock_s = time.time()
        self.file.add(Decoder().decode(body, final=True))
        self.file.finish()
